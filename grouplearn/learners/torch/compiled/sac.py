"""The learner for a plug-in algorithm with continuous actions on compiled networks."""

import numpy as np
import torch

from grouplearn.learners.architecture import Architecture
from grouplearn.learners.compiled.actor_critic import CompiledSAC
from grouplearn.learners.compiled.sac import ACTOR_STAGE, CRITIC_STAGE, TARGET_STAGE, TD_ERROR_STAGE
from grouplearn.learners.torch.actor_critic import TorchActorCritic
from grouplearn.learners.torch.algorithm import is_overridden
from grouplearn.learners.torch.compiled.network import CompiledNetworkAdapter
from grouplearn.learners.torch.sac import TorchSAC
from grouplearn.replay.batch import Batch
from grouplearn.settings import LearnerSettings
from grouplearn.state import Array


class CompiledNetworkActorCritic(TorchActorCritic):
    """Trains the networks of `compiled_learner` by `algorithm`, as `architecture` and `config` describe.

    The updates' noise comes from `rng`.
    """

    def __init__(
        self,
        compiled_learner: CompiledSAC,
        architecture: Architecture,
        config: LearnerSettings,
        algorithm: TorchSAC,
        rng: np.random.Generator,
    ) -> None:
        networks = {name: CompiledNetworkAdapter(arena) for name, arena in compiled_learner.arenas.items()}
        super().__init__(networks, architecture, config, "cpu", False, algorithm, rng)
        self._compiled_learner = compiled_learner
        self._has_custom_exploration = is_overridden(algorithm, TorchSAC, "explore")
        self._has_custom_targets = is_overridden(algorithm, TorchSAC, "goals")
        self._has_custom_actor_loss = is_overridden(algorithm, TorchSAC, "actor_loss")
        # Views of the actor's arena, so that torch and the kernels write to the same memory.
        arena = compiled_learner.arenas["actor"]
        self._td_errors = torch.from_numpy(compiled_learner.get_td_errors())
        self._td_targets = arena.get_slice(arena.network["td_targets"], config.batch_size)
        self._metric_sums = torch.from_numpy(arena.network_table["metric_sums"][0])
        self._batch: Batch

    def select_action(self, obs: Array, rng: np.random.Generator | None) -> Array:
        """Return the action for `obs`, sampled with noise from `rng`, or the deterministic one if `rng` is None."""
        if rng and self._has_custom_exploration:
            return super().select_action(obs, rng)
        return self._compiled_learner.select_action(obs, rng)

    def _upload_transitions(self, batch: Batch) -> None:
        super()._upload_transitions(batch)
        self._batch = batch

    def _update_critics(self) -> None:
        self._run_stages(self._write_td_targets(self._config.batch_size) | TD_ERROR_STAGE | CRITIC_STAGE)

    def _update_actor(self) -> None:
        if self._has_custom_actor_loss:
            super()._update_actor()
        else:
            self._run_stages(ACTOR_STAGE)

    def _evaluate_batch(self, row_count: int) -> None:
        self._run_stages(self._write_td_targets(row_count) | TD_ERROR_STAGE)

    def _write_td_targets(self, row_count: int) -> int:
        """Put the algorithm's own TD targets in the arena. Return the stage that computes them if it has none."""
        if not self._has_custom_targets:
            return TARGET_STAGE
        self._td_targets[:row_count] = self._compute_td_targets(row_count).numpy()
        return 0

    def _run_stages(self, stages: int) -> None:
        self._compiled_learner.run_stages(self._batch, self._noise, stages)
