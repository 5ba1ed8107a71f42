"""Gives torch code, a partner's algorithm or a joint loss, the networks of a learner that is entirely compiled."""

import numpy as np

from grouplearn.learners.base import Learner
from grouplearn.learners.compiled.learner import CompiledLearner
from grouplearn.learners.torch.base import TorchLearnerBase
from grouplearn.learners.torch.dqn import TorchDQN
from grouplearn.learners.torch.sac import TorchSAC


def wrap_compiled_learner(learner: Learner) -> TorchLearnerBase:
    """Return a torch learner that shares the networks of the compiled `learner`. It must not be updated."""
    # Imported here, since each import compiles its kernels.
    if isinstance(learner, CompiledLearner):
        from grouplearn.learners.torch.compiled.dqn import CompiledNetworkQLearner

        return CompiledNetworkQLearner(learner, learner.arena.architecture, learner.arena.config, TorchDQN())

    from grouplearn.learners.compiled.actor_critic import CompiledSAC
    from grouplearn.learners.torch.compiled.sac import CompiledNetworkActorCritic

    assert isinstance(learner, CompiledSAC)
    arena = learner.arenas["actor"]
    return CompiledNetworkActorCritic(learner, arena.architecture, arena.config, TorchSAC(), np.random.default_rng(0))
