"""The built-in QR-DQN on a compiled network, with a compiled loss. In torch, the loss is most of a step's time."""

import numpy as np

from grouplearn.learners.architecture import Architecture
from grouplearn.learners.compiled.learner import CompiledLearner
from grouplearn.learners.compiled.network import CompiledNetwork, Inputs
from grouplearn.learners.compiled.quantile_loss import add_quantile_losses
from grouplearn.learners.torch.compiled.dqn import CompiledNetworkQLearner
from grouplearn.learners.torch.qr_dqn import TorchQRDQN
from grouplearn.replay.batch import Batch, find_illegal_actions
from grouplearn.settings import LearnerSettings
from grouplearn.state import Array


class CompiledQuantileLearner(CompiledNetworkQLearner):
    """Gives the updates of its base class for `algorithm`, if `architecture` is not dueling.

    `compiled_learner` has the network, and `config` the agent's `learner` settings.
    """

    def __init__(
        self,
        compiled_learner: CompiledLearner,
        architecture: Architecture,
        config: LearnerSettings,
        algorithm: TorchQRDQN,
    ) -> None:
        super().__init__(compiled_learner, architecture, config, algorithm)
        self._kernels, self._kappa = CompiledNetwork(compiled_learner.arena), np.float32(algorithm.kappa)
        self._losses, self._metric_array = compiled_learner.get_td_errors(), self._metric_sums.numpy()

    def update_networks(self, batch: Batch) -> None:
        """Take one gradient step on `batch`."""
        inputs, quantiles, gradient = self._compute_gradient(batch)
        row_count, rows = len(quantiles), np.arange(len(quantiles))
        output_gradient = np.zeros((row_count, len(self._q_values), self.outputs_per_action), np.float32)
        output_gradient[rows, batch.action.astype(np.intp)] = gradient * (batch.weight[:, None] / row_count)
        self._kernels.run_backward(inputs, output_gradient.reshape(row_count, -1))
        self._kernels.step_optimizer()
        self._metric_array += quantiles.sum() / quantiles.size, self._losses @ batch.weight / row_count

    def compute_td_errors(self, batch: Batch) -> None:
        """Compute the loss of each row of `batch`, which stands in for its TD error."""
        self._compute_gradient(batch)

    def _compute_gradient(self, batch: Batch) -> tuple[Inputs, Array, Array]:
        """Store the losses of `batch`. Return the network's inputs, the taken actions' quantiles and their gradient."""
        size, rows = batch.layout.obs_size, np.arange(len(batch.rows))
        inputs: Inputs
        next_inputs: Inputs
        if batch.frames is None:
            inputs, next_inputs = (batch.obs.copy(),), (batch.next_obs.copy(),)
        else:
            inputs = batch.frames, batch.frame_indices[:, :size].copy()
            next_inputs = batch.frames, batch.frame_indices[:, size:].copy()
        next_quantiles = self._compute_quantiles(next_inputs, use_target=True)
        selection = self._compute_quantiles(next_inputs, use_target=False) if self._config.double else next_quantiles
        totals = selection.sum(2)
        if batch.next_mask.any():
            totals[find_illegal_actions(batch.next_mask)] = -np.inf
        targets = batch.reward[:, None] + batch.discount[:, None] * next_quantiles[rows, totals.argmax(1)]
        quantiles = self._compute_quantiles(inputs, use_target=False)[rows, batch.action.astype(np.intp)]
        losses, gradient = np.zeros((2, *quantiles.shape), np.float32)
        add_quantile_losses(quantiles, targets, self._kappa, losses, gradient)
        losses.sum(1, out=self._losses[: len(rows)])
        return inputs, quantiles, gradient

    def _compute_quantiles(self, inputs: Inputs, use_target: bool) -> Array:
        outputs = self._kernels.run_forward(inputs, use_target)
        return outputs.reshape(len(outputs), -1, self.outputs_per_action)
