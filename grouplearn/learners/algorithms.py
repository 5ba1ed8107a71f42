"""The options of the built-in algorithms. Their common settings are in the config section `learner`."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval

from grouplearn.settings import PositiveFloat

MIN_LOG_STD, MAX_LOG_STD = -20.0, 2.0  # bounds on the log standard deviation of SAC's actor


@dataclass
class DQN:
    """Deep Q-learning, for discrete actions."""


@dataclass
class QRDQN:
    """Quantile regression DQN (Dabney et al. 2018). Its quantile Huber loss replaces `learner.loss`."""

    quantiles: Annotated[int, Interval(ge=2, le=1000)] = 32
    """Quantiles of the return that the network predicts for each action."""
    kappa: PositiveFloat = 1.0
    """Threshold of the quantile Huber loss."""


@dataclass
class SAC:
    """Soft actor-critic (Haarnoja et al. 2018), for continuous actions. Actions are random until the first update."""

    temperature: PositiveFloat = 1.0
    """Initial entropy coefficient: the weight of the policy's entropy relative to the reward."""
    learn_temperature: bool = True
    """Tune the temperature automatically, so that the entropy approaches `algorithm.target_entropy`."""
    target_entropy: float | None = None
    """Target entropy of actions that are normalized to [−1, 1]. null: −1 per action dimension."""

    continuous = True

    def get_target_entropy(self, action_size: int) -> float:
        """Return `target_entropy`, or its default for actions with `action_size` dimensions."""
        return -action_size if self.target_entropy is None else self.target_entropy


def is_for_continuous_actions(algorithm: object) -> bool:
    """Return the `continuous` flag of `algorithm`, a built-in or plug-in instance or class. Default: False."""
    return bool(getattr(algorithm, "continuous", False))
