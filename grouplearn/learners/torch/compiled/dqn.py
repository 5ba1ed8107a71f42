"""The learner for a plug-in algorithm with discrete actions on a compiled network."""

import numpy as np
import torch

from grouplearn.learners.architecture import Architecture
from grouplearn.learners.compiled.learner import CompiledLearner
from grouplearn.learners.torch.algorithm import ACTIVE_CONTEXT, is_overridden
from grouplearn.learners.torch.compiled.network import CompiledNetworkAdapter
from grouplearn.learners.torch.dqn import Minibatch, TorchDQN, validate_td_targets
from grouplearn.learners.torch.frame_source import attach_batch_frames
from grouplearn.learners.torch.learner import TorchQLearner
from grouplearn.replay.batch import Batch, find_illegal_actions
from grouplearn.settings import LearnerSettings
from grouplearn.state import Array


class CompiledNetworkQLearner(TorchQLearner):
    """Trains the network of `compiled_learner` by `algorithm`, as `architecture` and `config` describe."""

    def __init__(
        self,
        compiled_learner: CompiledLearner,
        architecture: Architecture,
        config: LearnerSettings,
        algorithm: TorchDQN,
    ) -> None:
        arena = compiled_learner.arena
        adapter = CompiledNetworkAdapter(arena)
        super().__init__(adapter, architecture, config, "cpu", algorithm=algorithm)
        self._minibatch = self._get_minibatch(config.batch_size)
        adapter.register_inputs(self._minibatch.obs)
        adapter.register_inputs(self._minibatch.next_obs)
        self._compiled_learner = compiled_learner
        self._has_custom_targets = is_overridden(algorithm, TorchDQN, "goals")
        self._has_custom_losses = is_overridden(algorithm, TorchDQN, "losses")
        arena.network["has_td_targets"] = self._has_custom_targets
        # Views of the arena, so that torch and the kernels write to the same memory.
        self._td_errors = torch.from_numpy(compiled_learner.get_td_errors())
        self._td_targets = arena.get_slice(arena.network["td_targets"], config.batch_size)
        self._metric_sums = torch.from_numpy(arena.network_table["metric_sums"][0])
        self._batch: Batch

    def compute_q_values(self, obs: Array) -> Array:
        """Return each action's Q-value for `obs`. The next call may overwrite the result."""
        outputs = self._compiled_learner.compute_q_values(obs)
        if self.outputs_per_action == 1:
            return outputs
        if not (self.has_custom_q_values or self._is_dueling):
            return np.add.reduce(outputs.reshape(-1, self.outputs_per_action), 1) / np.float32(self.outputs_per_action)
        with torch.no_grad():
            return self._reduce_outputs(self._arrange_outputs(torch.from_numpy(outputs[None]))).numpy()[0]

    def select_greedy_action(self, obs: Array) -> int:
        """Return the index of the action with the highest Q-value for `obs`."""
        if self.outputs_per_action == 1:
            return self._compiled_learner.select_greedy_action(obs)
        return super().select_greedy_action(obs)

    def update_networks(self, batch: Batch) -> None:
        """Take one gradient step on `batch`.

        The commonest plug-in overrides only `goals`. For vectors it gets a direct path, which saves a sixth of a step.
        """
        if self._has_custom_losses or not self._has_custom_targets or self._has_images:
            super().update_networks(batch)
            return
        arrays, minibatch = self._batch_inputs.arrays, self._minibatch
        arrays["obs"][:], arrays["next_obs"][:], arrays["action"][:] = batch.obs, batch.next_obs, batch.action
        arrays["reward"][:], arrays["discount"][:] = batch.reward, batch.discount
        if batch.next_mask.size:
            arrays["next_illegal"][:] = find_illegal_actions(batch.next_mask)
        token = ACTIVE_CONTEXT.set(self._context)
        try:
            with torch.set_grad_enabled(False):  # `no_grad` wraps this, and takes twice as long
                td_targets = self._algorithm.goals(minibatch, self.online, self.target, self._config)
        finally:
            ACTIVE_CONTEXT.reset(token)
        self._td_targets[:] = validate_td_targets(td_targets, minibatch.reward).numpy()
        self._compiled_learner.update_networks(batch)

    def _upload_transitions(self, batch: Batch) -> None:
        super()._upload_transitions(batch)
        self._batch = batch
        if self._has_images:
            attach_batch_frames(self._get_batch_tensors(len(batch.rows), "obs", "next_obs"), batch)

    def _compute_td_targets(self, batch: Minibatch) -> object:
        if self._has_custom_targets:
            return super()._compute_td_targets(batch)
        self._compiled_learner.compute_td_errors(self._batch)
        return torch.from_numpy(self._td_targets[: len(batch.reward)].copy())

    def _step_optimizer(self) -> None:
        if self._has_custom_losses:
            super()._step_optimizer()
        else:
            self._write_td_targets(self._config.batch_size)
            self._compiled_learner.update_networks(self._batch)

    def _evaluate_batch(self, row_count: int) -> None:
        if self._has_custom_losses:
            super()._evaluate_batch(row_count)
        else:
            self._write_td_targets(row_count)
            self._compiled_learner.compute_td_errors(self._batch)

    def _write_td_targets(self, row_count: int) -> None:
        """Put the algorithm's TD targets where the compiled loss reads them, unless the kernel computes them too."""
        if self._has_custom_targets:
            batch = self._get_minibatch(row_count)
            self._td_targets[:row_count] = validate_td_targets(self._compute_td_targets(batch), batch.reward).numpy()
