"""Learning curves of single runs, extracted from their logs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from grouplearn.report.data.condition_results import ConditionResults, LogColumns
from grouplearn.state import Array

MIN_EVALUATION_COUNT = 4  # per run, for a greedy curve or its AUC, since each evaluation is a single episode

CurveExtractor = Callable[[LogColumns, str], tuple[Array, Array]]
"""Takes one run's log and an agent name, and returns the x and y values of that agent's curve."""


class Series(NamedTuple):
    """The agent named `agent` in `condition`, which tables and figures show as `label`."""

    label: str
    condition: ConditionResults
    agent: str


def compute_moving_mean(values: Array, window: int, mask: Array | None = None) -> Array:
    """Return, at each index, the mean of those of the last `window` `values` that `mask` selects, or NaN if none.

    By default, `mask` selects the values that are not NaN.
    """
    mask = ~np.isnan(values) if mask is None else mask
    sums, counts = np.cumsum(np.where(mask, values, 0), dtype=float), np.cumsum(mask, dtype=float)
    for cumulative in (sums, counts):
        cumulative[window:] = cumulative[window:] - cumulative[:-window]
    return np.divide(sums, counts, out=np.full(len(values), np.nan), where=counts > 0)


def compute_axis_values(log: LogColumns, agent: str, axis: str) -> Array:
    """Return the value of `axis` at the end of each training episode in `log`.

    `axis` is a column of `log`, or "own_steps" for the cumulative steps in which `agent` was the acting agent.
    """
    return np.cumsum(np.where(log["agent"] == agent, log["length"], 0)) if axis == "own_steps" else log[axis]


def make_training_extractor(column: str, axis: str, window: int) -> CurveExtractor:
    """Return an extractor of `column` against `axis`, averaged over the agent's episodes in the run's last `window`."""
    return lambda log, agent: (
        compute_axis_values(log, agent, axis),
        compute_moving_mean(log[column], window, log["agent"] == agent),
    )


def make_greedy_extractor(column: str, axis: str, window: int = 1) -> CurveExtractor:
    """Return an extractor of `column` against `axis`, averaged over the agent's last `window` periodic evaluations."""

    def extract_curve(log: LogColumns, agent: str) -> tuple[Array, Array]:
        is_periodic = (log["agent"] == agent) & ~log["final"]
        return log[axis][is_periodic], compute_moving_mean(log[column][is_periodic], window)

    return extract_curve


def extract_full_greedy_curve(log: LogColumns, agent: str, axis: str, column: str) -> tuple[Array, Array]:
    """Return `axis` and `column` for the periodic evaluations of `agent` in `log`, followed by its final score."""
    is_final = (log["agent"] == agent) & log["final"]
    end = log[axis][is_final][0]
    # A periodic evaluation at `end` is excluded, or the segment that leads to the final score would have zero width.
    is_earlier = (log["agent"] == agent) & ~log["final"] & (log[axis] < end)
    x = np.r_[log[axis][is_earlier], end].astype(float)
    return x, np.r_[log[column][is_earlier], log[column][is_final].mean()]


def compute_normalized_auc(condition: ConditionResults, agent: str) -> float | None:
    """Return the area under the greedy curve of `agent` divided by its width, averaged over the seeds of `condition`.

    Return None if any seed has fewer than `MIN_EVALUATION_COUNT` evaluations.
    """
    step_interval = condition.columns["eval.every_steps"]
    uses_step_axis = step_interval or condition.columns["train.max_steps"]
    extract_curve = make_greedy_extractor(condition.score_column, "env_steps" if uses_step_axis else "episode")

    def compute_run_auc(log: LogColumns, name: str) -> float:
        x, y = extract_curve(log, name)
        if len(x) < MIN_EVALUATION_COUNT:
            return np.nan
        # Evaluations wait for the end of an episode, so their steps differ between seeds. Both ends of the curve are
        # extended, so that every seed is integrated over the same range.
        if uses_step_axis:
            x, y = extract_full_greedy_curve(log, name, "env_steps", condition.score_column)
        if step_interval and step_interval < x[0]:
            x, y = np.r_[step_interval, x], np.r_[y[0], y]
        return float(np.trapezoid(y, x) / np.ptp(x))

    run_aucs = condition.compute_log_metric(condition.evaluation_logs, agent, compute_run_auc)
    return float(run_aucs.mean()) if len(run_aucs) == len(condition.finished_runs) else None
