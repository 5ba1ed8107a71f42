"""The network architecture and the initial weights, which the compiled and torch backends share."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from grouplearn.envs.base import Spaces
from grouplearn.learners.base import Weights
from grouplearn.learners.parameter_sharing import list_input_spaces
from grouplearn.settings import Condition, PositiveFloat, PositiveInt
from grouplearn.state import Array
from grouplearn.utils.errors import UsageError

LOG_TEMPERATURE = "log_temperature"
ACTOR_LOG_TEMPERATURE = f"actor.{LOG_TEMPERATURE}"  # its key in the merged weights of an actor and its critics
MIN_LARGE_IMAGE_SIZE = 36  # the minimum height and width for the default kernels 8, 4, 3


@dataclass
class StandardNetwork:
    """An MLP with the roster's hidden widths. For image observations, convolutional layers precede it."""

    activation: Literal["relu", "prelu"] = "relu"
    """Activation function of the dense hidden layers. PReLU has one slope per unit, initialized to 0."""
    init: Literal["glorot", "torch"] = "glorot"
    """Weight initialization: Glorot uniform with zero biases (as in Keras), or PyTorch's default."""
    kernels: tuple[PositiveInt, ...] = ()
    """Convolution kernel sizes. Empty: 8, 4, 3 for images of 36 pixels or more, otherwise 3."""
    strides: tuple[PositiveInt, ...] = ()
    """Convolution strides. Empty: 4, 2, 1 for images of 36 pixels or more, otherwise 1."""

    def resolve_convolutions(
        self, obs_shape: tuple[int, ...], channels: tuple[int, ...]
    ) -> tuple[tuple[int, int, int], ...]:
        """Return (channels, kernel size, stride) for each convolutional layer, or nothing for vector observations.

        Where `channels`, `kernels` or `strides` is empty, its default depends on the image size in `obs_shape`.
        """
        if len(obs_shape) == 1:
            if channels or self.kernels or self.strides:
                raise UsageError("roster.channels, network.kernels and network.strides need image observations.")
            return ()
        is_large = min(obs_shape[1:]) >= MIN_LARGE_IMAGE_SIZE
        channels = channels or ((32, 64, 64) if is_large else (16,))
        kernels = self.kernels or ((8, 4, 3) if is_large else (3,) * len(channels))
        strides = self.strides or ((4, 2, 1) if is_large else (1,) * len(channels))
        if not len(channels) == len(kernels) == len(strides):
            raise UsageError(
                f"roster.channels {channels}, network.kernels {kernels} and network.strides {strides} differ in length."
            )
        return tuple(zip(channels, kernels, strides, strict=True))


@dataclass
class NoisyNetwork:
    """NoisyNet (Fortunato et al. 2018): the dense layers have learned noise, which applies to training actions."""

    sigma: PositiveFloat = 0.5
    """Initial noise scale σ₀. Each layer divides it by the square root of its input size."""


@dataclass(frozen=True)
class Architecture:
    """The layer sizes of one network: a Q-network, an actor or a critic."""

    obs_shape: tuple[int, ...]
    action_count: int  # the number of Q-values, or an actor's number of action dimensions
    hidden_sizes: tuple[int, ...]
    convolutions: tuple[tuple[int, int, int], ...] = ()  # (channels, kernel size, stride) per layer
    has_prelu: bool = False
    is_dueling: bool = False
    is_actor: bool = False  # an actor outputs a mean and a log std per action dimension, and has a temperature
    action_input_size: int = 0  # a critic's action dimensions, which are extra inputs of its first dense layer
    outputs_per_action: int = 1  # of a Q-network. A distributional algorithm has several, such as quantiles
    head_sizes: tuple[int, ...] = ()  # for MultiDiscrete actions, the number of Q-values of each dimension
    message_size: int = 0  # with communication, the last elements of the observation are the received message

    @property
    def differentiable_input_size(self) -> int:
        """The number of trailing inputs whose gradient an update needs: a critic's action, or a message."""
        return self.action_input_size or self.message_size

    def has_same_spaces(self, other: "Architecture") -> bool:
        """Return whether the network `other` has the same inputs and actions as this one."""
        names = "obs_shape", "action_count", "head_sizes", "is_actor"
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def split_heads(self, q_values: Array) -> list[Array]:
        """Return the columns of the matrix `q_values` that belong to each head."""
        return np.hsplit(q_values, np.cumsum(self.head_sizes[:-1], dtype=int))

    def build_state_network(self, state_shape: tuple[int, ...], layer_sizes: tuple[int, ...]) -> "Architecture":
        """Return a mixer's network of states with `state_shape`: these convolutions, and then dense `layer_sizes`."""
        # Convolutions are always followed by a hidden layer.
        hidden_sizes = tuple(layer_sizes[:-1]) or (self.hidden_sizes[:1] if self.convolutions else ())
        return Architecture(state_shape, layer_sizes[-1], hidden_sizes, self.convolutions)

    @property
    def message_network(self) -> "Architecture":
        """The architecture of the network that computes the message that this Q-network's agent sends."""
        obs_size = self.obs_shape[0] - self.message_size
        return Architecture((obs_size,), self.message_size, self.hidden_sizes[:1], has_prelu=self.has_prelu)

    @property
    def critic(self) -> "Architecture":
        """The architecture of each of this actor's two critics."""
        return replace(self, action_count=1, is_actor=False, action_input_size=self.action_count)

    @property
    def learner_architectures(self) -> list["Architecture"]:
        """The architectures of all networks in the learner: this one and, for an actor, its two critics."""
        return [self, self.critic, self.critic] if self.is_actor else [self]

    @property
    def feature_map_shapes(self) -> list[tuple[int, ...]]:
        """The shape of the observation, followed by the output shape of each convolutional layer."""
        shapes = [self.obs_shape]
        for channels, kernel_size, stride in self.convolutions:
            shapes.append((channels, *((size - kernel_size) // stride + 1 for size in shapes[-1][1:])))
        return shapes

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The shape of the features that are flattened for the first dense layer."""
        return self.feature_map_shapes[-1]

    @property
    def dense_sizes(self) -> list[tuple[int, int]]:
        """The input size and the output size of each dense layer."""
        input_size = math.prod(self.feature_shape) + self.action_input_size
        q_output_size = (self.action_count + self.is_dueling) * self.outputs_per_action
        output_size = 2 * self.action_count if self.is_actor else q_output_size
        return list(pairwise([input_size, *self.hidden_sizes, output_size]))

    @property
    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each parameter, by its name in the torch network's `state_dict`."""
        shapes: dict[str, tuple[int, ...]] = {}
        in_channels = self.obs_shape[0]
        for index, (out_channels, kernel_size, _) in enumerate(self.convolutions):
            weight_shape = (out_channels, in_channels, kernel_size, kernel_size)
            shapes |= {f"conv.{index}.weight": weight_shape, f"conv.{index}.bias": (out_channels,)}
            in_channels = out_channels
        for index, (input_size, output_size) in enumerate(self.dense_sizes):
            shapes |= {f"dense.{index}.weight": (output_size, input_size), f"dense.{index}.bias": (output_size,)}
        if self.has_prelu:
            shapes |= {f"slope.{index}": (width,) for index, width in enumerate(self.hidden_sizes)}
        if self.is_actor:
            shapes[LOG_TEMPERATURE] = (1,)
        return shapes

    @property
    def parameter_count(self) -> int:
        """The number of trainable scalars."""
        return sum(math.prod(shape) for shape in self.parameter_shapes.values())

    @property
    def multiply_add_count(self) -> int:
        """The multiply-adds in one sample's forward pass: one per parameter, or per position for a convolution's."""
        repeated_uses = (
            math.prod(self.parameter_shapes[f"conv.{index}.weight"]) * (height * width - 1)
            for index, (_, height, width) in enumerate(self.feature_map_shapes[1:])
        )
        return self.parameter_count + sum(repeated_uses)


def initialize_weights(architecture: Architecture, init: str, rng: np.random.Generator) -> Weights:
    """Return initial weights for `architecture`, drawn from `rng` by the scheme `init` ("glorot" or "torch").

    Both backends call this function, so they start from identical weights.
    """
    shapes = architecture.parameter_shapes
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        if name.endswith(".weight"):
            fan_in, fan_out = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
            bound = math.sqrt(6 / (fan_in + fan_out) if init == "glorot" else 1 / fan_in)
            weights[name][:] = rng.uniform(-bound, bound, shape)
            if init == "torch":
                weights[name.replace("weight", "bias")][:] = rng.uniform(-bound, bound, shape[0])
    return weights


def build_architectures(condition: Condition, spaces: Spaces) -> list[list[Architecture]]:
    """Return, for each agent in `condition`, the architecture of each learner's Q-network or actor for `spaces`.

    A voting ensemble has one two-output network per action. Any other agent has one learner. Each has one
    output per action, until `factory.apply_output_size` gives it as many as the algorithm declares.
    """
    roster, agent_architectures = condition.roster, []
    message_size = condition.communication.options["size"] if condition.communication else 0
    agents = zip(condition.agent_settings, list_input_spaces(condition, spaces), strict=True)
    for index, (settings, agent_spaces) in enumerate(agents):
        obs_shape, action_count = agent_spaces.obs_shape, agent_spaces.actions
        architecture = Architecture(
            (obs_shape[0] + message_size, *obs_shape[1:]),
            2 if condition.is_voting else action_count,
            roster.hidden_sizes[index],
            is_dueling=settings.learner.dueling,
            is_actor=agent_spaces.is_continuous,
            head_sizes=() if condition.is_voting else agent_spaces.action_sizes,
            message_size=message_size,
        )
        if not settings.has_custom_network or settings.network.kind == "noisy":  # both have the roster's convolutions
            network = StandardNetwork() if settings.has_custom_network else StandardNetwork(**settings.network.options)
            convolutions = network.resolve_convolutions(obs_shape, roster.channels[index] if roster.channels else ())
            architecture = replace(architecture, convolutions=convolutions, has_prelu=network.activation == "prelu")
        if min(architecture.feature_shape) < 1:
            raise UsageError(f"network.kernels and network.strides do not fit images of shape {obs_shape}.")
        agent_architectures.append([architecture] * (action_count if condition.is_voting else 1))
    return agent_architectures
