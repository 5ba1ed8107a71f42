"""The learner protocols, which the compiled and torch backends implement."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from grouplearn.replay.batch import Batch
from grouplearn.replay.samplers import Sampler
from grouplearn.state import Array, Stateful

Weights = dict[str, Array]
"""Network parameters, with the names and shapes of the torch network's `state_dict`."""


class MetricSum(NamedTuple):
    """The `total` of `count` logged values of one metric."""

    total: float
    count: int  # type: ignore[assignment]


class Learner(Stateful, Protocol):
    """Online networks with their target networks and optimizers. It receives minibatches, and has no replay buffer.

    Both backends have the same checkpoint state. For each network it holds the `Weights` "online" and "target", the
    optimizer's moments "momentum" (`exp_avg`) and "square" (`exp_avg_sq`), and the update count "steps".
    """

    def update_networks(self, batch: Batch) -> None:
        """Take one gradient step on `batch`. `get_td_errors` then returns the TD errors from before the step."""

    def compute_td_errors(self, batch: Batch) -> None:
        """Compute the TD errors of `batch` for `get_td_errors`, without a gradient step."""

    def get_td_errors(self) -> Array:
        """Return the TD target minus Q(s, a) for each row of the latest batch. On a GPU, this call synchronizes."""

    def sync_target(self, tau: float = 1.0) -> None:
        """Apply a Polyak update with the coefficient `tau` to the target networks. The default is a hard update."""

    def pop_metrics(self) -> tuple[float, float]:
        """Return the batch means of Q(s, a) and of the loss, each summed over the updates since the last call."""

    def get_gradient_norm(self) -> float:
        """Return the L2 norm of the latest update's gradient before clipping: for SAC, the mean of the critics'."""

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the step size of every optimizer to `learning_rate`. It is not part of the checkpoint state."""

    def get_weights(self) -> Weights:
        """Return the parameters of the online networks."""

    def set_weights(self, weights: Weights) -> None:
        """Set the parameters of the online networks to `weights`."""


class QLearner(Learner, Protocol):
    """A learner for discrete actions, with one Q-network."""

    is_exploring: bool
    """Whether Q-values are being computed for training actions, to which the noise of a plug-in network applies."""

    def compute_q_values(self, obs: Array) -> Array:
        """Return the Q-value of each action at `obs`. The next call may overwrite the result."""

    def select_greedy_action(self, obs: Array) -> int:
        """Return the action with the highest Q-value at `obs`."""


class ActorCritic(Learner, Protocol):
    """A learner for continuous actions that are normalized to [−1, 1], with an actor and two critics."""

    def select_action(self, obs: Array, rng: np.random.Generator | None) -> Array:
        """Return an action for `obs`: sampled with `rng`, or deterministic if `rng` is None.

        The next call may overwrite the result.
        """

    def compute_q_value(self, obs: Array, action: Array) -> float:
        """Return the minimum of the two critics' Q(`obs`, `action`)."""


@runtime_checkable
class FusingLearner(Protocol):
    """A learner that can run all sampling and updates of an environment step in one compiled call."""

    def fuse_updates(self, sampler: Sampler, batch: Batch, update_count: int, tau: float) -> Callable[[], None] | None:
        """Return a compiled equivalent of `training.updates.run_updates`, or None if the arguments do not allow one.

        `sampler`, `batch`, `update_count` and `tau` are the arguments of that function.
        """


@runtime_checkable
class PluginLearner(Protocol):
    """A learner whose algorithm and networks may be plug-ins."""

    outputs_per_action: int
    has_custom_q_values: bool
    """Whether the algorithm reduces several outputs per action to a Q-value other than by their mean."""
    plugins: dict[str, object]
    """The algorithm, under "algorithm", and each network. Checkpoints store their attributes under these keys."""

    def allow_plugin_graphs(self) -> None:
        """Let a plug-in be replayed from CUDA graphs if it can be captured. No plug-in may change its Python state."""

    def pop_logged_metrics(self) -> dict[str, MetricSum]:
        """Return the sum of each metric that the algorithm has logged since the last call, and reset them."""


def merge_weights(networks: dict[str, Weights]) -> Weights:
    """Return the weights of `networks` in one dict, prefixed by network name, as in "actor.dense.0.weight"."""
    return {f"{network}.{name}": value for network, weights in networks.items() for name, value in weights.items()}


def select_network_weights(network: str, weights: Weights) -> Weights:
    """Return the weights of the network named `network` from `weights`, a result of `merge_weights`."""
    prefix = f"{network}."
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
