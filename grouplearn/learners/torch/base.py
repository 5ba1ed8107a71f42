"""The base class of the torch learners, which transfers inputs to the device and results back."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from grouplearn.learners.architecture import Architecture
from grouplearn.learners.base import MetricSum
from grouplearn.learners.torch.algorithm import ACTIVE_CONTEXT, AlgorithmContext
from grouplearn.learners.torch.executor import Executor
from grouplearn.learners.torch.input_buffer import Fields, InputBuffer
from grouplearn.learners.torch.trainable_network import Trainable, TrainableNetwork
from grouplearn.replay.batch import Batch
from grouplearn.replay.device_frames import get_images
from grouplearn.settings import LearnerSettings
from grouplearn.state import Array

PIXEL_SCALE = 1 / 255


class TorchLearnerBase:
    """Inputs are copied into fixed tensors and results stay on the device, so that the work can be graphed.

    On a GPU an update returns at once, and choosing an action waits only for the acting agent's own work.

    Args:
        architecture: Of the Q-network, or of the actor.
        config: The agent's `learner` settings.
        executor: Runs the computations.
        batch_fields: A subclass's inputs to an update, beside the observations, rewards, discounts and weights.
        step_fields: A subclass's inputs to choosing an action, beside the observation.
    """

    has_custom_q_values = False
    plugins: dict[str, object]
    """The objects that may be the user's, under the names that checkpoints store their attributes by."""

    def __init__(
        self,
        architecture: Architecture,
        config: LearnerSettings,
        executor: Executor,
        batch_fields: Fields,
        step_fields: Fields,
    ) -> None:
        self._config, self._executor = config, executor
        self.outputs_per_action = architecture.outputs_per_action
        self._context = AlgorithmContext(executor.device)
        self._partner_streams: list[torch.cuda.Stream] = []
        self._batch_views: dict[tuple[int, tuple[str, ...]], list[Tensor]] = {}
        device, shape, batch_size = executor.device, architecture.obs_shape, config.batch_size
        self._has_images = len(shape) == 3
        self._layout = torch.channels_last if architecture.convolutions else torch.contiguous_format
        fields = dict.fromkeys(("reward", "discount", "weight"), ((batch_size,), torch.float32)) | batch_fields
        if not self._has_images:
            fields |= dict.fromkeys(("obs", "next_obs"), ((batch_size, *shape), torch.float32))
        obs_dtype = torch.uint8 if self._has_images else torch.float32
        with executor.use_stream():
            self._batch_inputs = InputBuffer(fields, device)
            self._step_inputs = InputBuffer({"obs": ((1, *shape), obs_dtype)} | step_fields, device)
            if self._has_images:  # allocating these for each update would cost thousands of page faults on a CPU
                images = torch.empty((2 * batch_size, *shape), device=device, memory_format=self._layout)
                self._images = images.unflatten(0, (2, batch_size))
                self._batch_inputs.tensors |= {"obs": self._images[0], "next_obs": self._images[1]}
            self._td_errors = torch.zeros(batch_size, device=device)
            self._metric_sums = torch.zeros(2, dtype=torch.float64, device=device)

    def _make_trainable(self, network: nn.Module | Trainable, has_target: bool = True) -> Trainable:
        """Move a module `network` to the device, and give it an optimizer and, if `has_target`, a target network."""
        if not isinstance(network, nn.Module):
            return network
        with self._executor.use_stream():
            network.to(self._executor.device)
            if self._layout == torch.channels_last:
                network.to(memory_format=self._layout)
            return TrainableNetwork(network, self._config, bool(self._executor.stream), has_target)

    def _upload_batch(self, batch: Batch, **arrays: Array) -> None:
        """Copy `batch`, and `arrays` of the subclass's `batch_fields`, into the first rows of the fixed tensors."""
        arrays |= {"reward": batch.reward, "discount": batch.discount, "weight": batch.weight}
        if self._has_images:
            self._scale_images(get_images(batch))
        else:
            arrays |= {"obs": batch.obs, "next_obs": batch.next_obs}
        for name, array in arrays.items():
            self._batch_inputs.arrays[name][: len(array)] = array
        self._batch_inputs.upload_arrays()

    def _scale_images(self, images: Tensor) -> None:
        """Convert `images`, the uint8 obs and next_obs of a batch, to floats from 0 to 1 in the network's layout."""
        scaled = self._images[:, : images.shape[1]]
        stream, caller_stream = self._executor.stream, self._executor.caller_stream
        if stream and caller_stream:
            stream.wait_stream(caller_stream)  # on which the frame store gathered them
            images.record_stream(stream)
            torch.mul(images, PIXEL_SCALE, out=scaled)
        else:  # a channel at a time: one copy into the channels-last layout takes three times as long on a CPU
            for source, channel in zip(images.unbind(2), scaled.unbind(2), strict=True):
                channel.copy_(source)
            scaled.mul_(PIXEL_SCALE)

    def _get_batch_tensors(self, row_count: int, *names: str) -> list[Tensor]:
        """Return the first `row_count` rows of the batch tensors `names`."""
        if (row_count, names) not in self._batch_views:  # each slice costs as much as a small network's forward pass
            tensors = self._batch_inputs.tensors
            views = [tensors[name] if row_count == len(tensors[name]) else tensors[name][:row_count] for name in names]
            self._batch_views[row_count, names] = views
        return self._batch_views[row_count, names]

    def _run(self, function: Callable[..., None], *arguments: object) -> None:
        """Run `function(*arguments)` on the executor, in the algorithm's context and in order with its partners."""
        token = ACTIVE_CONTEXT.set(self._context)
        try:
            self._wait_for_partners()
            self._executor.run_computation(function, *arguments)
            for stream in self._partner_streams:  # their next update must not overwrite weights that are being read
                stream.wait_stream(torch.cuda.current_stream())
        finally:
            ACTIVE_CONTEXT.reset(token)

    def _wait_for_partners(self) -> None:
        for stream in self._partner_streams:
            torch.cuda.current_stream().wait_stream(stream)

    def connect_partners(self, get_partners: Callable[[], Mapping[str, "TorchLearnerBase"]]) -> None:
        """Let the algorithm query the learners that `get_partners` returns by name. It is called at the first query."""
        views: dict[str, object] = {}

        def get_views() -> Mapping[str, object]:
            if not views:
                partners = get_partners()
                views.update({name: partner.build_partner_view() for name, partner in partners.items()})
                self._partner_streams = [stream for other in partners.values() if (stream := other._executor.stream)]
                self._wait_for_partners()
            return views

        self._context.get_partners = get_views

    def build_partner_view(self) -> object:
        """Return what another agent's algorithm finds under this agent's name in `partners`."""
        raise NotImplementedError

    def allow_plugin_graphs(self) -> None:
        """Let a plug-in be replayed from CUDA graphs if it can be captured. No plug-in may change its Python state."""
        self._executor.allow_plugin_graphs()

    def pop_logged_metrics(self) -> dict[str, MetricSum]:
        """Return the sum of each metric that the algorithm has logged since the last call, and reset them."""
        with self._executor.use_stream():
            return self._context.pop_metrics()

    def _upload_step(self, **arrays: Array) -> None:
        """Copy `arrays`, the observation and any of the subclass's `step_fields`, into the fixed tensors."""
        for name, array in arrays.items():
            self._step_inputs.arrays[name][0] = array
        self._step_inputs.upload_arrays()

    def _get_observation(self) -> Tensor:
        """Return the uploaded observation as a float batch of one."""
        observation = self._step_inputs.tensors["obs"]
        return observation * PIXEL_SCALE if self._has_images else observation

    def get_td_errors(self) -> Array:
        """Return the TD target minus the Q-value for each row of the last batch. On a GPU this waits for them."""
        with self._executor.use_stream():
            return self._td_errors.cpu().numpy()

    def pop_metrics(self) -> tuple[float, float]:
        """Return the sums of each update's mean Q-value and mean loss since the last call, and reset them."""
        with self._executor.use_stream():
            q_sum, loss_sum = self._metric_sums.tolist()
            self._metric_sums.zero_()
        return q_sum, loss_sum
