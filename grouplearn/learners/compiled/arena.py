"""A network's memory layout: one float32 array (the arena), and the tables of offsets by which kernels index it."""

import math

import numpy as np
from numba import from_dtype, types

from grouplearn.learners.architecture import LOG_TEMPERATURE, Architecture
from grouplearn.learners.base import Weights
from grouplearn.learners.compiled.delta_inputs import DIFFERENCE_SIZE, INPUTS_PER_DIFFERENCE
from grouplearn.learners.compiled.optimizer import apply_polyak_update
from grouplearn.learners.compiled.simd import CACHE_LINE_FLOATS, LANES
from grouplearn.learners.compiled.sparse_gemm import MAX_PANEL_WIDTH, PANEL_DEPTH
from grouplearn.settings import LearnerSettings
from grouplearn.state import Array, State

# A block holds one float per parameter. These blocks are checkpointed, and their keys must not change.
BLOCK_BY_CHECKPOINT_KEY = {"online": "online", "target": "target", "momentum": "exp_avg", "square": "exp_avg_sq"}


def build_fields(field_type: type, names: str) -> list[tuple[str, type]]:
    """Return record-dtype fields of `field_type` for the space-separated `names`."""
    return [(name, field_type) for name in names.split()]


# Offsets are in floats. Parameter offsets are relative to the start of a block, and all others to that of the arena.
LAYER_DTYPE = np.dtype(
    build_fields(np.int64, "input_count output_count stride")  # stride is output_count padded to LANES
    + build_fields(np.int64, "weight bias slope")  # parameters
    + build_fields(np.int64, "pre_activation activation")  # its outputs before and after the activation
)
NETWORK_DTYPE = np.dtype(
    build_fields(np.int64, "block_size online target gradient exp_avg exp_avg_sq")  # blocks
    + build_fields(np.int64, "observation zeros ones transposed packed td_targets td_errors")  # scratch buffers
    + build_fields(np.int64, "head_count head_bounds next_actions")  # each head's first output, then the last's end
    + build_fields(np.int64, "output_gradient spare_gradient")  # backpropagation alternates between these buffers
    + build_fields(np.int64, "reference differences is_delta_encoded difference_count")  # see delta_inputs.py
    + build_fields(np.int64, "log_temperature")  # an actor's only parameter outside its layers
    + build_fields(np.int64, "max_row_count action_count output_stride reward_column")
    # Options are run-time values, so that one compiled kernel serves every configuration.
    + build_fields(np.int64, "is_double is_dueling has_prelu uses_huber uses_rmsprop is_centered")
    + build_fields(np.int64, "has_td_targets")  # set if a plug-in algorithm writes td_targets instead of the kernel
    + build_fields(np.float64, "lr beta1 beta2 eps clip_norm")
    + build_fields(np.float64, "unclipped_norm")  # of the latest gradient, if clip_norm is set
    + build_fields(np.int64, "step_count")
    + [("metric_sums", np.float64, 2)]  # mean Q-value and mean loss, each summed over updates
)

# Numba argument types for entry points: those of `Arena.tables`, and that of a contiguous matrix.
NETWORK_TYPES = (types.float32[::1], from_dtype(NETWORK_DTYPE)[::1], from_dtype(LAYER_DTYPE)[::1])
MATRIX_TYPE = types.float32[:, ::1]


def pad_to_lanes(float_count: int) -> int:
    """Return `float_count` rounded up to a multiple of LANES."""
    return -(-float_count // LANES) * LANES


def allocate_aligned(float_count: int) -> Array:
    """Return `float_count` zeros that are aligned to a cache line, so that no SIMD vector straddles two lines."""
    buffer = np.zeros(float_count + CACHE_LINE_FLOATS, np.float32)
    return buffer[-buffer.ctypes.data // 4 % CACHE_LINE_FLOATS :][:float_count]


class OffsetAllocator:
    """A bump allocator of consecutive offset ranges, each padded to a multiple of LANES."""

    def __init__(self) -> None:
        self.end = 0

    def allocate_range(self, float_count: int) -> int:
        """Reserve `float_count` elements, and return their offset."""
        start, self.end = self.end, self.end + pad_to_lanes(float_count)
        return start


class Arena:
    """The memory of a dense network of `architecture`: parameters, gradient, optimizer state and activations.

    `config` gives the batch size and the options. `floats` is the arena, and `network` and `layers` hold its offsets.
    """

    def __init__(self, architecture: Architecture, config: LearnerSettings) -> None:
        self.architecture, self.config = architecture, config
        self.layers = np.zeros(len(architecture.dense_sizes), LAYER_DTYPE)
        self.network_table = np.zeros(1, NETWORK_DTYPE)  # entry points take the record as a one-row array
        self.network = self.network_table[0]
        self._set_options(config)
        parameter_allocator, arena_allocator = OffsetAllocator(), OffsetAllocator()
        self._allocate_layers(parameter_allocator, arena_allocator, config.batch_size)
        if architecture.is_actor:
            self.network["log_temperature"] = parameter_allocator.allocate_range(1)
        self._allocate_blocks(parameter_allocator.end, arena_allocator, config)
        self.floats = allocate_aligned(arena_allocator.end)
        self.get_slice(self.network["ones"], config.batch_size)[:] = 1
        head_bounds = np.cumsum([0, *(architecture.head_sizes or [architecture.action_count])])
        self.get_slice(self.network["head_bounds"], len(head_bounds))[:] = head_bounds
        # The first arguments of the entry points.
        self.tables: tuple[Array, ...] = (self.floats, self.network_table, self.layers)
        self._online, self._target = self.get_block("online"), self.get_block("target")
        self._views_by_block: dict[str, list[tuple[str, Array, tuple[int, ...]]]] = {}
        self._gradient = self.get_block("gradient")

    def sync_target(self, tau: float) -> None:
        """Move the target parameters toward the online ones by the fraction `tau`. A `tau` of 1 is a hard update."""
        if tau == 1:
            self._target[...] = self._online
        else:
            apply_polyak_update(self._target, self._online, tau)

    def get_gradient_norm(self) -> float:
        """Return the L2 norm of the latest update's gradient, before clipping."""
        if self.config.clip_norm:
            return float(self.network["unclipped_norm"])
        return math.sqrt(self._gradient @ self._gradient)

    def get_slice(self, offset: int, length: int) -> Array:
        """Return a view of `length` floats at `offset`."""
        return self.floats[offset : offset + length]

    def get_block(self, name: str) -> Array:
        """Return a view of the block `name`: online, target, gradient, exp_avg or exp_avg_sq."""
        return self.get_slice(self.network[name], self.network["block_size"])

    def read_block(self, block_name: str) -> Weights:
        """Return a copy of the block `block_name`, with the names and shapes of torch's `state_dict`."""
        if block_name not in self._views_by_block:  # finding the views takes longer than copying a small network
            shapes, views = self.architecture.parameter_shapes, self.get_parameter_views(self.get_block(block_name))
            self._views_by_block[block_name] = [(name, view, shapes[name]) for name, view in views.items()]
        return {name: view.copy().reshape(shape) for name, view, shape in self._views_by_block[block_name]}

    def write_block(self, block_name: str, weights: Weights) -> None:
        """Overwrite the block `block_name` with `weights`."""
        for name, view in self.get_parameter_views(self.get_block(block_name)).items():
            view[...] = weights[name].reshape(view.shape)

    def state(self) -> State:
        """Return the checkpoint state: both networks' weights, the optimizer's moments and its step count."""
        blocks = {key: self.read_block(block) for key, block in BLOCK_BY_CHECKPOINT_KEY.items()}
        return blocks | {"steps": int(self.network["step_count"])}

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`."""
        for key, block in BLOCK_BY_CHECKPOINT_KEY.items():
            self.write_block(block, state[key])
        self.network["step_count"] = state["steps"]

    def _set_options(self, config: LearnerSettings) -> None:
        network, architecture = self.network, self.architecture
        uses_rmsprop = config.optimizer != "adam"
        network["max_row_count"], network["action_count"] = config.batch_size, architecture.action_count
        network["head_count"] = len(architecture.head_sizes) or 1
        network["reward_column"] = 2 * architecture.obs_shape[0]
        # Without PReLU the kernels fuse ReLU into the first layer, which a single linear layer must not have.
        network["has_prelu"] = architecture.has_prelu or not architecture.hidden_sizes
        network["is_dueling"] = architecture.is_dueling
        network["is_double"] = config.double
        network["uses_huber"] = config.loss == "huber"
        network["uses_rmsprop"] = uses_rmsprop
        network["lr"], network["eps"], network["clip_norm"] = config.lr, config.eps, config.clip_norm or 0
        network["beta1"], network["beta2"] = (0, config.alpha) if uses_rmsprop else (config.beta1, config.beta2)
        network["is_centered"] = config.optimizer == "centered_rmsprop"

    def _get_dense_sizes(self) -> list[tuple[int, int]]:
        return self.architecture.dense_sizes

    def _allocate_layers(
        self, parameter_allocator: OffsetAllocator, arena_allocator: OffsetAllocator, row_count: int
    ) -> None:
        """Assign each layer's parameter offsets, and the offsets of its activations for `row_count` rows."""
        for layer, (input_count, output_count) in zip(self.layers, self._get_dense_sizes(), strict=True):
            stride = pad_to_lanes(output_count)
            layer["input_count"], layer["output_count"], layer["stride"] = input_count, output_count, stride
            layer["weight"] = parameter_allocator.allocate_range(input_count * stride)
            layer["bias"] = parameter_allocator.allocate_range(stride)
            layer["pre_activation"] = layer["activation"] = arena_allocator.allocate_range(row_count * stride)
        if self.architecture.has_prelu:  # PReLU's gradient needs the pre-activations
            for layer in self.layers[:-1]:
                layer["slope"] = parameter_allocator.allocate_range(layer["stride"])
                layer["activation"] = arena_allocator.allocate_range(row_count * layer["stride"])

    def _allocate_blocks(self, block_size: int, arena_allocator: OffsetAllocator, config: LearnerSettings) -> None:
        """Assign the offsets of the blocks, each of `block_size` floats, and of the scratch buffers."""
        network, row_count, strides = self.network, config.batch_size, self.layers["stride"]
        network["block_size"], network["output_stride"] = block_size, strides[-1]
        for block in (*BLOCK_BY_CHECKPOINT_KEY.values(), "gradient"):
            network[block] = arena_allocator.allocate_range(block_size)
        if config.target == "none":
            network["target"] = network["online"]
        input_count, max_stride = self.layers[0]["input_count"], strides.max()
        input_strides = np.array([pad_to_lanes(self.architecture.differentiable_input_size), *strides[:-1]])
        scratch_sizes = {
            "observation": self.architecture.obs_shape[0],
            "ones": row_count,
            "td_targets": row_count,
            "td_errors": row_count,
            "head_bounds": network["head_count"] + 1,
            "next_actions": network["head_count"] * row_count,
            "zeros": max(max_stride, input_strides[0]),
            "output_gradient": row_count * max_stride,
            "spare_gradient": row_count * max_stride,
            "reference": input_count,
            "differences": row_count * input_count // INPUTS_PER_DIFFERENCE * DIFFERENCE_SIZE,
            # This holds transposed weights, or activations, or a narrow layer's output gradient and weight gradient.
            "transposed": (input_strides * np.maximum(strides, pad_to_lanes(row_count))).max() + LANES * max_stride,
            # Allocate this last, so that SIMD loads past the end of any other matrix stay inside the arena.
            "packed": max(PANEL_DEPTH * MAX_PANEL_WIDTH, PANEL_DEPTH + LANES * max(max_stride, row_count)),
        }
        for name, float_count in scratch_sizes.items():
            network[name] = arena_allocator.allocate_range(float_count)

    def get_parameter_views(self, block: Array) -> Weights:
        """Return a view of each parameter in `block`, by name, with its elements in torch's order."""
        views = {}
        for index, layer in enumerate(self.layers):
            input_count, output_count, stride = layer["input_count"], layer["output_count"], layer["stride"]
            matrix = block[layer["weight"] :][: input_count * stride].reshape(input_count, stride)
            views[f"dense.{index}.weight"] = matrix[:, :output_count].T
            views[f"dense.{index}.bias"] = block[layer["bias"] :][:output_count]
            if self.architecture.has_prelu and index < len(self.layers) - 1:
                views[f"slope.{index}"] = block[layer["slope"] :][:output_count]
        if self.architecture.is_actor:
            views[LOG_TEMPERATURE] = block[self.network["log_temperature"] :][:1]
        return views
