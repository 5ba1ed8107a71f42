"""Scores at equal budgets of steps, updates or processor time. A group's cost is the total over its agents."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.integrate import cumulative_trapezoid

from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.curves import Series, extract_full_greedy_curve
from grouplearn.state import Array
from grouplearn.store.stored_run import StoredRun, count_total_updates

COST_LABELS = {"env_steps": "steps", "total_updates": "updates", "cpu_seconds": "processor time"}
"""The label of each cost axis: a log column in which budgets can be matched."""
SCORE_WINDOW_FRACTION = 0.2  # a score averages this last fraction of the budget, as one evaluation episode is noisy
MIN_TRAINING_FRACTION = 0.5  # a verdict needs a budget that covers this fraction of one side's training
GROUP_COST_NOTE = "A group's cost includes the steps, updates and time of all its agents."
BUDGET_SCORE_NOTE = (
    f"A run's score at a budget is the mean of its greedy curve over the last fifth of that budget. {GROUP_COST_NOTE} "
    "Training used is the budget as a fraction of a condition's mean training length."
)
SMALL_BUDGET_WARNING = (
    f"There is no verdict where the shortest run limits the budget to under {MIN_TRAINING_FRACTION:.0%} of both sides' "
    "training. To compare there, give all runs one budget with train.episodes=null and train.max_steps or "
    "train.max_updates."
)


class RunCurve(NamedTuple):
    """One run's learning curve, which is piecewise linear through the points (`x`, `y`)."""

    x: Array
    y: Array

    def compute_span_means(self, starts: Array, ends: Array) -> Array:
        """Return the curve's mean over each span from `starts` to `ends`, which must lie within the range of `x`."""
        areas = cumulative_trapezoid(self.y, self.x, initial=0)

        def compute_area(limits: Array) -> Array:
            indices = np.searchsorted(self.x, limits, side="right") - 1
            remainders = (limits - self.x[indices]) * (self.y[indices] + np.interp(limits, self.x, self.y)) / 2
            return np.asarray(areas[indices] + remainders)

        return (compute_area(ends) - compute_area(starts)) / (ends - starts)


def _uses_gpu(runs: Iterable[StoredRun]) -> bool:
    return any(run.metadata["device"] != "cpu" for run in runs)


def _has_mixed_units(conditions: Iterable[ConditionResults], axis: str) -> bool:
    return axis == "env_steps" and len({condition.is_offline for condition in conditions}) > 1


@functools.lru_cache(maxsize=64)  # a baseline's curves are needed once for each condition that is compared with it
def compute_greedy_curves(series: Series, axis: str) -> list[RunCurve]:
    """Return the evaluation curve of each finished run of `series` over the log column `axis`.

    Each curve ends with the run's final score. The list is empty if `axis` does not measure the cost of every run.
    """
    _, condition, agent = series
    if axis == "cpu_seconds" and _uses_gpu(condition.finished_runs):
        return []
    curves = []
    for run in condition.finished_runs:
        log = condition.evaluation_logs.get(run.run_id)
        if log is None or np.isnan(log[axis]).any():
            return []
        agent_curves = [
            RunCurve(*extract_full_greedy_curve(log, name, axis, condition.score_column))
            for name in condition.list_averaged_agents(agent)
        ]
        curves.append(RunCurve(agent_curves[0].x, np.mean([curve.y for curve in agent_curves], 0)))
    return curves


def compute_budget_scores(curves: list[RunCurve], budgets: Array) -> Array:
    """Return the score of each of `curves` (rows) at each of `budgets` (columns), or NaN if it needs extrapolation."""
    starts = (1 - SCORE_WINDOW_FRACTION) * budgets
    scores = np.full((len(curves), len(budgets)), np.nan)
    for row, curve in zip(scores, curves, strict=True):
        is_covered = (curve.x[0] <= starts) & (budgets <= curve.x[-1]) & (budgets > 0)
        row[is_covered] = curve.compute_span_means(starts[is_covered], budgets[is_covered])
    # Round to float32, so that runs at a score ceiling tie exactly and are not ranked by rounding errors.
    return scores.astype(np.float32).astype(float)


class BudgetMatch(NamedTuple):
    """The scores of several series at the largest budget that all their runs reached."""

    budget: float
    curves: list[list[RunCurve]]  # for each series, one curve per run
    scores: list[Array]  # for each series, one score per run

    @property
    def training_fractions(self) -> list[float]:
        """For each series, the budget as a fraction of its runs' mean length on the budget's axis."""
        return [self.budget / float(np.mean([curve.x[-1] for curve in curves])) for curves in self.curves]


def is_budget_sufficient(training_fractions: Iterable[float]) -> bool:
    """Return whether a budget that covers these `training_fractions` of a pair is large enough for a verdict.

    One side suffices, since an equal budget is meant to truncate the more expensive one.
    """
    return max(training_fractions) >= MIN_TRAINING_FRACTION


def match_budgets(series_list: Iterable[Series], axis: str) -> BudgetMatch | None:
    """Return the scores of `series_list` at their largest common budget in the log column `axis`.

    Return None if any run lacks `axis` or was first evaluated too late, because dropping that run could bias one side.
    Also return None for the steps of online and offline runs together, which have different units.
    """
    series_list = list(series_list)
    if _has_mixed_units([series.condition for series in series_list], axis):
        return None
    curves_by_series = [compute_greedy_curves(series, axis) for series in series_list]
    if not all(curves_by_series):
        return None
    budget = min(curve.x[-1] for curves in curves_by_series for curve in curves)
    scores = [compute_budget_scores(curves, np.array([budget]))[:, 0] for curves in curves_by_series]
    return None if np.isnan(np.concatenate(scores)).any() else BudgetMatch(float(budget), curves_by_series, scores)


def have_equal_costs(conditions: Iterable[ConditionResults], axis: str) -> bool:
    """Return whether all finished runs of `conditions` have the same total in the log column `axis`, to within 1%."""
    totals = [
        log[axis][-1] for condition in conditions for log in condition.evaluation_logs.values() if log["finished"][-1]
    ]
    return not totals or bool(np.ptp(totals) <= 0.01 * max(totals))


def explain_match_failure(conditions: Sequence[ConditionResults], axis: str) -> str:
    """Return a clause with the reason why `match_budgets` returned None for `conditions` and `axis`."""
    runs = [run for condition in conditions for run in condition.finished_runs]
    if _has_mixed_units(conditions, axis):
        return "some runs are offline, and take no environment steps"
    if axis == "cpu_seconds" and any(run.result and run.result["run"].get(axis) is None for run in runs):
        return "some runs are from a version that did not record it"
    if axis == "cpu_seconds" and _uses_gpu(runs):
        return "some runs used a GPU, whose time it does not include"
    if axis == "total_updates" and any(not count_total_updates(run.result) for run in runs if run.result):
        return "some runs never updated"
    return "some runs were not evaluated early enough (see eval.every and eval.every_steps)"


def build_cost_warnings(conditions: Iterable[ConditionResults]) -> list[str]:
    """Return a warning that the costs exclude pretraining, if any of `conditions` has a pretrained agent."""
    if any(settings.weights for condition in conditions for settings in condition.settings.agent_settings):
        return ["The earlier training of a pretrained agent is not counted."]
    return []


def format_budget(budget: float, axis: str) -> str:
    """Format `budget` as seconds if `axis` is "cpu_seconds", and otherwise as an integer."""
    if axis == "cpu_seconds":
        return f"{budget:,.0f} s" if budget >= 100 else f"{budget:.3g} s"
    return f"{budget:,.0f}"
