"""The metrics that runs stored during training, as one curve and one mean per run."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from grouplearn.report.data.budget_matching import RunCurve
from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.settings import TEAM_NAME
from grouplearn.state import Array
from grouplearn.store.dataframes import build_metrics_frame

RUN_LEVEL = ""  # the agent of a metric that belongs to the whole run
MAX_SEPARATE_AGENT_COUNT = 6  # a larger team's metrics are averaged over its agents, within each run
MAX_MAGNITUDE = 1e100  # a larger value counts as infinite, because its variance could overflow


@dataclass
class MetricLog:
    """The values of one metric for one agent, or one set of identical agents, in a condition's finished runs."""

    means: dict[str, float] = field(default_factory=dict)  # by run id; a run without a finite value is absent
    curves: list[RunCurve] = field(default_factory=list)  # one for each element of `means`, over environment steps
    non_finite_run_count: int = 0  # the number of runs that logged NaN or infinity

    @property
    def sample(self) -> Array:
        """The mean of each run."""
        return np.array(list(self.means.values()))

    @property
    def mean_last_step(self) -> float | None:
        """The environment step of a run's last finite value, averaged over runs."""
        return float(np.mean([curve.x[-1] for curve in self.curves])) if self.curves else None

    def add_run(self, run_id: str, steps: Array, values: Array) -> None:
        """Add the run `run_id`, which logged `values` at `steps`. Its curve averages the values of one step."""
        is_finite = abs(values) <= MAX_MAGNITUDE
        self.non_finite_run_count += not is_finite.all()
        if is_finite.any():
            x, indices, counts = np.unique(steps[is_finite], return_inverse=True, return_counts=True)
            self.curves.append(RunCurve(x.astype(float), np.bincount(indices, values[is_finite]) / counts))
            # Rounding makes the means of a constant equal, whatever the number of values.
            self.means[run_id] = float(f"{values[is_finite].mean():.12g}")


MetricLogs = dict[str, dict[str, MetricLog]]
"""One condition's logs, by metric name and then by a key of `agent_groups` or RUN_LEVEL."""


def load_metric_logs(condition: ConditionResults) -> MetricLogs:
    """Return the metrics of the finished runs of `condition`. The values of identical agents are pooled per run."""
    frame = build_metrics_frame(condition.finished_runs)
    if frame.empty:
        return {}
    row_indices = defaultdict(list)
    for (metric, agent, run_id), indices in frame.groupby(["metric", "agent", "run_id"], sort=False).indices.items():
        if condition.settings.is_simultaneous and agent != RUN_LEVEL:
            name = _format_team_metric(metric, agent, condition.settings.agent_names)
            row_indices[name, TEAM_NAME, run_id].append(indices)
            continue
        first_agent = condition.find_agent_group(agent) or RUN_LEVEL
        row_indices[_swap_agent_names(metric, agent, first_agent), first_agent, run_id].append(indices)
    steps, values = frame["env_steps"].to_numpy(), frame["value"].to_numpy()
    logs: MetricLogs = {}
    for (metric, agent, run_id), index_arrays in row_indices.items():
        indices = np.concatenate(index_arrays)
        logs.setdefault(metric, {}).setdefault(agent, MetricLog()).add_run(run_id, steps[indices], values[indices])
    return logs


def _format_team_metric(metric: str, agent: str, agent_names: list[str]) -> str:
    """Return the name under which a team of the simultaneous `agent_names` reports the `metric` of `agent`."""
    if agent == TEAM_NAME:
        return metric
    if len(agent_names) <= MAX_SEPARATE_AGENT_COUNT:
        return f"{metric}/{agent}"
    family, separator, source = metric.rpartition("/")
    if separator and source in agent_names:  # as in td_error/SOURCE
        metric = f"{family}/{'own' if source == agent else 'teammates'}"
    return f"{metric}/all agents"


def _swap_agent_names(metric: str, agent: str, first_agent: str) -> str:
    """Return the name that `first_agent` has for the `metric` of the identical `agent`.

    In a name such as td_error/SOURCE, the two agents exchange roles, so that the values for an agent's own transitions
    are not pooled with those for its partner's.
    """
    family, separator, source = metric.rpartition("/")
    return f"{family}/{ {agent: first_agent, first_agent: agent}.get(source, source) }" if separator else metric
