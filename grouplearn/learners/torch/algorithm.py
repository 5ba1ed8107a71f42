"""What every torch algorithm can do beside its arithmetic: query its partners and log metrics."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from numbers import Real

import torch
from torch import Tensor

from grouplearn.learners.base import MetricSum


class AlgorithmContext:
    """One learner's partners and logged metrics. It is kept outside the algorithm, whose attributes are checkpointed.

    Sums of tensors stay on `device`, so that logging never waits for a GPU.
    """

    def __init__(self, device: torch.device) -> None:
        self.get_partners: Callable[[], Mapping[str, object]] = dict
        self._device = device
        self._sums: dict[str, Tensor] = {}  # each metric's total and count

    def add_metric(self, name: str, value: object) -> None:
        """Add `value`, a number or a tensor of one element, to the metric `name`."""
        if not (isinstance(name, str) and name):
            raise TypeError(f"A metric's name must be a non-empty string, not {name!r}.")
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.detach().reshape(())
        elif not isinstance(value, Real):
            description = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise TypeError(f"The metric '{name}' must be one number, not {description}.")
        if name not in self._sums:
            self._sums[name] = torch.zeros(2, dtype=torch.float64, device=self._device)
        total, count = self._sums[name]
        total.add_(value)
        count.add_(1)

    def pop_metrics(self) -> dict[str, MetricSum]:
        """Return the total and the count of each metric that was logged since the last call, and reset them."""
        metrics = {}
        for name, sums in self._sums.items():
            total, count = sums.tolist()
            sums.zero_()
            if count:
                metrics[name] = MetricSum(total, int(count))
        return metrics


ACTIVE_CONTEXT: ContextVar[AlgorithmContext] = ContextVar("algorithm_context")
"""That of the learner that is calling its algorithm."""


class TorchAlgorithm[Partner]:
    """The base of `TorchDQN` and `TorchSAC`. Its members work inside the methods that the learner calls."""

    @property
    def partners(self) -> Mapping[str, Partner]:
        """The current networks of the group's other agents, by agent name. The caller's update never changes them."""
        return _get_context("partners").get_partners()  # type: ignore[return-value]

    def log_metric(self, name: str, value: float | Tensor) -> None:
        """Record `value`, a number or a tensor of one element, for this agent's metric `name`. The run stores means."""
        _get_context("log_metric").add_metric(name, value)


def is_overridden(algorithm: object, base: type, method_name: str) -> bool:
    """Return whether the method `method_name` of `algorithm` differs from that of the class `base`."""
    return getattr(getattr(algorithm, method_name), "__func__", None) is not getattr(base, method_name)


def _get_context(member: str) -> AlgorithmContext:
    if (context := ACTIVE_CONTEXT.get(None)) is None:
        raise RuntimeError(f"`{member}` works only in the methods that the learner calls, such as goals and losses.")
    return context
