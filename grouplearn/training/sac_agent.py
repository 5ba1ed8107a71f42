"""The agent and the evaluation policy for continuous actions.

Learners and replay buffers use normalized actions in [−1, 1], which are scaled to the environment's bounds.
"""

import math
from collections.abc import Sequence

import numpy as np

from grouplearn.envs.base import ActionBounds
from grouplearn.learners.architecture import ACTOR_LOG_TEMPERATURE
from grouplearn.learners.base import ActorCritic, Weights
from grouplearn.state import Array
from grouplearn.training.agent import Agent, AgentSetup, Info
from grouplearn.training.progress import Progress
from grouplearn.training.records import ActionRecord


class ActionScaler:
    """Maps normalized actions in [−1, 1] to the environment's `bounds`."""

    def __init__(self, bounds: ActionBounds) -> None:
        self._shape, self._dtype = bounds.shape, np.dtype(bounds.dtype)
        self._ranges = [(low, (high - low) / 2, high) for low, high in zip(bounds.low, bounds.high, strict=True)]

    def scale_action(self, action: Array) -> Array:
        """Return the normalized `action` with the range, shape and dtype of the action space."""
        components = action.tolist()  # for so few elements, a Python loop is faster than NumPy
        for index, (low, half_range, high) in enumerate(self._ranges):
            components[index] = min(low + half_range * (components[index] + 1), high)  # rounding could exceed `high`
        if math.isnan(sum(components)):  # otherwise the resulting error would be attributed to the environment
            raise FloatingPointError("The actor's action is NaN. Try a lower learner.lr.")
        return np.array(components, self._dtype).reshape(self._shape)


class ActorPolicy:
    """Takes the deterministic action of the actor in `learner`, scaled to `bounds`."""

    def __init__(self, learner: ActorCritic, bounds: ActionBounds) -> None:
        self._learner, self._scaler = learner, ActionScaler(bounds)

    def begin_episode(self, rng: np.random.Generator) -> None:
        """Do nothing: the policy is deterministic, so `rng` is unused."""

    def select_action(self, obs: Array, info: Info) -> Array:
        """Return the deterministic action for `obs`. `info` is unused."""
        return self._scaler.scale_action(self._learner.select_action(obs, None))

    def compute_q_value(self, obs: Array, action: Array) -> float:
        """Return the critics' value of the deterministic action for `obs`, which `action` is assumed to be.

        Under SAC, the value includes future entropy bonuses.
        """
        return self._learner.compute_q_value(obs, self._learner.select_action(obs, None).copy())


class SACAgent(Agent):
    """An actor-critic agent for actions within `bounds`. It runs SAC, or a plug-in algorithm such as TD3."""

    def __init__(self, setup: AgentSetup[ActorCritic], bounds: ActionBounds) -> None:
        super().__init__(setup)
        self._learner, self._scaler, self._action_size = setup.learners[0], ActionScaler(bounds), len(bounds.low)

    def load_pretrained_weights(self, learner_weights: Sequence[Weights]) -> None:
        """Load `learner_weights`. With `learn_temperature=false`, the configured temperature replaces the saved one."""
        (weights,) = learner_weights
        if not self.settings.algorithm.options.get("learn_temperature", True):
            weights = weights | {ACTOR_LOG_TEMPERATURE: self._learner.get_weights()[ACTOR_LOG_TEMPERATURE]}
        super().load_pretrained_weights([weights])

    def begin_acting(self, progress: Progress, rng: np.random.Generator) -> None:
        """Start an episode as the acting agent. `progress` has its update count, and exploration draws from `rng`."""
        self._progress, self._rng = progress, rng

    def select_action(self, obs: Array, info: Info) -> Array:
        """Sample the actor's action for `obs`, or a uniformly random one if it is untrained. `info` is unused."""
        if self._progress.updates[self.index] or self.settings.weights:
            self._normalized_action = self._learner.select_action(obs, self._rng).copy()
        else:  # an untrained actor would cover only a small region of the action space
            self._normalized_action = self._rng.uniform(-1, 1, self._action_size).astype(np.float32)
        return self._scaler.scale_action(self._normalized_action)

    def get_stored_action(self, action: Array) -> Array:
        """Return the normalized form of `action`, which `select_action` has just returned."""
        return self._normalized_action

    def end_acting(self) -> ActionRecord:
        """Return an empty record: continuous actions have no ε and no action counts."""
        return ActionRecord(epsilon=None, action_counts=[])
