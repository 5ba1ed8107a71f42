"""The compiled DQN learners, which implement the `QLearner` protocol with an arena and its kernels."""

from collections.abc import Callable
from functools import partial

import numpy as np

from grouplearn.learners.architecture import Architecture
from grouplearn.learners.base import Weights
from grouplearn.learners.compiled.arena import Arena
from grouplearn.learners.compiled.image_arena import ImageArena
from grouplearn.replay.batch import Batch
from grouplearn.replay.samplers import Sampler
from grouplearn.replay.uniform import UniformSampler
from grouplearn.settings import LearnerSettings
from grouplearn.state import Array, State

# The trailing arguments of `dqn_on_vectors.update_network` for one update, with no sampling and no Polyak update.
NO_SAMPLING_ARGUMENTS = (np.zeros((1, 1), np.float32), np.zeros(1), 0, 0, 1, 0.0)


class CompiledLearner:
    """The base class of the learners for vectors and images. It trains the network in `arena`, from `weights`."""

    is_exploring = False  # the built-in network has no noise

    def __init__(self, arena: Arena, weights: Weights) -> None:
        self.arena = arena
        self._q_values = arena.get_slice(arena.layers[-1]["pre_activation"], arena.network["action_count"])
        self._td_errors = arena.get_slice(arena.network["td_errors"], arena.network["max_row_count"])
        self._metric_sums = arena.network_table["metric_sums"][0]
        self.set_weights(weights)
        self.sync_target()

    def select_greedy_action(self, obs: Array) -> int:
        """Return the action with the highest Q-value for `obs`."""
        raise NotImplementedError

    def update_networks(self, batch: Batch, is_training: bool = True) -> None:
        """Compute the TD errors of `batch` and, if `is_training`, take one gradient step."""
        raise NotImplementedError

    def compute_q_values(self, obs: Array) -> Array:
        """Return the Q-value of each action for `obs`. The next call may overwrite the result."""
        self.select_greedy_action(obs)
        return self._q_values

    def compute_td_errors(self, batch: Batch) -> None:
        """Compute the TD errors of `batch` without a gradient step."""
        self.update_networks(batch, is_training=False)

    def get_td_errors(self) -> Array:
        """Return the TD error of each row of the last batch."""
        return self._td_errors

    def sync_target(self, tau: float = 1.0) -> None:
        """Move the target network toward the online one by the fraction `tau`. A `tau` of 1 is a hard update."""
        self.arena.sync_target(tau)

    def pop_metrics(self) -> tuple[float, float]:
        """Return the mean Q-value and the mean loss, each summed over the updates since the last call."""
        q_sum, loss_sum = self._metric_sums.tolist()
        self._metric_sums.fill(0)
        return q_sum, loss_sum

    def get_gradient_norm(self) -> float:
        """Return the L2 norm of the latest update's gradient, before clipping."""
        return self.arena.get_gradient_norm()

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the optimizer's step size to `learning_rate`."""
        self.arena.network["lr"] = learning_rate

    def get_weights(self) -> Weights:
        """Return a copy of the online network's weights."""
        return self.arena.read_block("online")

    def set_weights(self, weights: Weights) -> None:
        """Overwrite the online network with `weights`."""
        self.arena.write_block("online", weights)

    def state(self) -> State:
        """Return the checkpoint state."""
        return self.arena.state()

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`."""
        self.arena.load(state)


class VectorLearner(CompiledLearner):
    """The learner for a dense network of `architecture`, initialized with `weights` and trained as `config` says."""

    def __init__(self, architecture: Architecture, weights: Weights, config: LearnerSettings) -> None:
        from grouplearn.learners.compiled import dqn_on_vectors  # importing it compiles it

        arena = Arena(architecture, config)
        super().__init__(arena, weights)
        self._action_kernel, self._update_kernel = dqn_on_vectors.select_greedy_action, dqn_on_vectors.update_network
        self._floats, self._network_table, self._layers = arena.floats, arena.network_table, arena.layers
        self._observation = arena.get_slice(arena.network["observation"], architecture.obs_shape[0])

    def select_greedy_action(self, obs: Array) -> int:
        """Return the action with the highest Q-value for `obs`."""
        self._observation[...] = obs
        action: int = self._action_kernel(self._floats, self._network_table, self._layers)
        return action

    def update_networks(self, batch: Batch, is_training: bool = True) -> None:
        """Compute the TD errors of `batch` and, if `is_training`, take one gradient step."""
        columns = batch.action_column, batch.mask_column
        self._update_kernel(
            self._floats, self._network_table, self._layers, batch.rows, *columns, is_training, *NO_SAMPLING_ARGUMENTS
        )

    def fuse_updates(self, sampler: Sampler, batch: Batch, update_count: int, tau: float) -> Callable[[], None] | None:
        """Return a function that runs `update_count` updates in compiled code, or None if they cannot be fused.

        Each update fills `batch` from `sampler`, takes a gradient step and applies a Polyak update with `tau`.
        """
        # A Polyak update with tau = 1 is not a bit-exact copy, so it cannot replace a hard update.
        if type(sampler) is not UniformSampler or sampler.feedback or tau == 1:
            return None
        buffer, row_count = sampler.buffer, len(batch.rows)
        tables = self._floats, self._network_table, self._layers
        update = partial(self._update_kernel, *tables, batch.rows, batch.action_column, batch.mask_column, True)

        def run_updates() -> None:
            remaining_count = update_count
            while remaining_count:
                batch_count = sampler.reserve_batches(row_count, remaining_count)
                update(buffer.table, sampler.uniforms, buffer.size, sampler.unused_count, batch_count, tau)
                remaining_count -= batch_count

        return run_updates


class ImageLearner(CompiledLearner):
    """The learner for a convolutional `architecture`, initialized with `weights` and trained as `config` says."""

    def __init__(self, architecture: Architecture, weights: Weights, config: LearnerSettings) -> None:
        from grouplearn.learners.compiled import dqn_on_images  # importing it compiles it

        arena = ImageArena(architecture, config)
        super().__init__(arena, weights)
        self._action_kernel, self._update_kernel = dqn_on_images.select_greedy_action, dqn_on_images.update_network
        self._tables = arena.tables
        self._observation = np.zeros(architecture.obs_shape, np.uint8)
        self._frame_indices = np.arange(len(self._observation), dtype=np.int32)[None]

    def select_greedy_action(self, obs: Array) -> int:
        """Return the action with the highest Q-value for `obs`."""
        self._observation[...] = obs
        action: int = self._action_kernel(*self._tables, self._observation, self._frame_indices)
        return action

    def update_networks(self, batch: Batch, is_training: bool = True) -> None:
        """Compute the TD errors of `batch` and, if `is_training`, take one gradient step."""
        if batch.frames is None:
            raise ValueError("The batch has no frames: a frame store on the CPU must assemble it.")
        frame_indices = batch.rows.view(np.int32)
        self._update_kernel(
            *self._tables, batch.frames, frame_indices, batch.rows, batch.action_column, batch.mask_column, is_training
        )


def build_compiled_learner(architecture: Architecture, weights: Weights, config: LearnerSettings) -> CompiledLearner:
    """Return the compiled DQN learner for `architecture`, with the initial `weights` and the settings `config`."""
    learner_class = ImageLearner if architecture.convolutions else VectorLearner
    return learner_class(architecture, weights, config)
