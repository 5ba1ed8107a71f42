"""Collects a run's metrics from the diagnostics, the callback and plug-in algorithms, until the worker writes them."""

from numbers import Real
from typing import Any

import numpy as np

from grouplearn.learners.base import PluginLearner
from grouplearn.training.agent import Agent
from grouplearn.training.progress import Progress
from grouplearn.training.records import MetricRecord
from grouplearn.utils.errors import build_unknown_name_error


class MetricCollector:
    """Holds the metrics of `agents`, each labeled with the value that `progress` had when it was logged."""

    def __init__(self, agents: list[Agent], progress: Progress) -> None:
        self._progress = progress
        self._records: list[MetricRecord] = []
        self._logging_agents = [agent for agent in agents if agent.settings.has_custom_algorithm]

    def log_metric(self, name: str, value: Any, agent: str | None = None) -> None:
        """Record `value` for the metric `name` of the agent named `agent`, or of the whole run if that is None.

        Raises:
            TypeError: `value` is not a number, or an array or a tensor of one number.
            ValueError: `name` is not printable text that starts with a letter or a digit, or `agent` is unknown.
        """
        # A line break would split a row of the log, and a spreadsheet would read a leading = as a formula.
        if not (isinstance(name, str) and name[:1].isalnum() and name.isprintable()):
            raise ValueError(
                f"A metric's name must be printable text that starts with a letter or digit, not {name!r}."
            )
        if agent is not None and agent not in self._progress.agents:
            raise build_unknown_name_error(f"agent of the metric '{name}':", agent, self._progress.agents)
        if hasattr(value, "shape"):
            if np.prod(value.shape) != 1:
                raise TypeError(f"The metric '{name}' must be one number, not an array of shape {tuple(value.shape)}.")
            value = value.item()
        if not isinstance(value, Real):
            raise TypeError(f"The metric '{name}' must be one number, not {value!r:.80}.")
        self.add_record(name, float(value), agent or "")

    def add_record(self, name: str, value: float, agent: str) -> None:
        """Record `value` for the metric `name` of `agent`, without validation."""
        self._records.append(MetricRecord(agent, self._progress.steps, name, value))

    def pop_records(self) -> list[MetricRecord]:
        """Return the records since the last call, with the mean of each metric that an algorithm logged since then.

        Call this after each episode, since checkpoints hold no unwritten metrics.
        """
        for agent in self._logging_agents:
            sums: dict[str, tuple[float, int]] = {}
            for learner in agent.learners:
                assert isinstance(learner, PluginLearner)
                for name, (total, count) in learner.pop_logged_metrics().items():
                    previous_total, previous_count = sums.get(name, (0.0, 0))
                    sums[name] = previous_total + total, previous_count + count
            for name, (total, count) in sorted(sums.items()):  # a resumed run may first log them in another order
                self.log_metric(name, total / count, agent.name)
        records, self._records = self._records, []
        return records
