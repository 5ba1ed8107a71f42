"""Builds panels that compare all the conditions of one task on the same axes."""

from dataclasses import replace

import numpy as np

from grouplearn.report.data import budget_matching
from grouplearn.report.data.budget_matching import RunCurve
from grouplearn.report.data.curves import MIN_EVALUATION_COUNT, Series
from grouplearn.report.data.task_results import TaskResults
from grouplearn.report.model import IntervalPlot, Line, LinePlot
from grouplearn.report.plots import learning_curves
from grouplearn.settings import TEAM_NAME

MAX_LINE_COUNT = 10  # more lines cannot be distinguished by color
SMOOTHED_POINT_COUNT, SMOOTHING_FRACTION = 60, 0.1
MEANS_NOTE = (
    "Lines are means over seeds, smoothed over a tenth of the shortest line, with 95% intervals. Each ends where its "
    "shortest run does."
)
SOLVED_NOTE = "Where runs stop when solved, a line is the fraction of the seeds that had solved the task by then."


def format_curve_note(tasks: list[TaskResults]) -> str:
    """Return the figure note that explains the lines in the curve panels of `tasks`."""
    return " ".join(dict.fromkeys(SOLVED_NOTE if _has_only_early_stopping(task) else MEANS_NOTE for task in tasks))


def get_baseline_labels(task: TaskResults) -> dict[str, str | None]:
    """Map each label of `task` to its baseline's label or to None, as `PanelGrid.baselines` requires."""
    baselines = task.baseline_pairs
    return {series.label: baselines[series].label if series in baselines else None for series in task.series}


def build_score_interval_plot(task: TaskResults, series_list: list[Series]) -> IntervalPlot:
    """Plot the final scores of `series_list`, which are series of `task`."""
    return learning_curves.build_score_panel(series_list, f"Greedy {task.score_label} after training")


def build_learning_panel(task: TaskResults, title: str = "") -> LinePlot:
    """Plot the curves of `task` under `title`, against episodes if all runs have such a budget, or else steps."""
    budgets = [series.condition.settings.train for series in task.series]
    uses_steps = _has_offline_runs(task) or any(budget.max_steps or budget.max_updates for budget in budgets)
    return build_curve_panel(task, "env_steps" if uses_steps else "episode", title)


def build_curve_panel(task: TaskResults, axis: str, title: str = "") -> LinePlot:
    """Plot the smoothed greedy curves of `task` against `axis`, under `title`.

    Plot training curves instead if any run has too few evaluations, or if the greedy curves of a series do not overlap.
    Offline runs have only greedy curves. If all runs stop when solved, plot the fraction of seeds solved.
    """
    if _has_only_early_stopping(task):  # a mean over the runs that are still training would be biased
        return replace(learning_curves.build_solved_panel(task.series, axis), title=title)
    curve_type = "Greedy"
    curves_by_label = {series.label: budget_matching.compute_greedy_curves(series, axis) for series in task.series}
    can_average = all(_can_average_curves(curves) for curves in curves_by_label.values() if curves)
    if not can_average and not _has_offline_runs(task):
        curve_type = "Training"
        curves_by_label = {series.label: _extract_training_curves(series, axis) for series in task.series}
    lines = build_smoothed_lines(curves_by_label)
    x_label, y_label = learning_curves.get_axis_label(axis, task.series), f"{curve_type} {task.score_label}"
    return LinePlot(x_label, y_label, learning_curves.clip_bands(lines, task.series), title=title)


def build_smoothed_lines(curves_by_label: dict[str, list[RunCurve]]) -> list[Line]:
    """Return the smoothed mean of each list of curves in `curves_by_label`, except those with no common x range."""
    spans = {label: span for label, curves in curves_by_label.items() if curves and (span := _find_common_span(curves))}
    # All the lines use one window, or the longer ones would be smoothed more.
    window = SMOOTHING_FRACTION * min((end for _, end in spans.values()), default=0)
    return [_build_smoothed_line(label, curves_by_label[label], *span, window) for label, span in spans.items()]


def _has_offline_runs(task: TaskResults) -> bool:
    return any(series.condition.is_offline for series in task.series)


def _has_only_early_stopping(task: TaskResults) -> bool:
    return all(series.condition.stops_when_solved for series in task.series)


def _can_average_curves(curves: list[RunCurve]) -> bool:
    return all(len(curve.x) >= MIN_EVALUATION_COUNT for curve in curves) and _find_common_span(curves) is not None


def _find_common_span(curves: list[RunCurve]) -> tuple[float, float] | None:
    """Return the x range that all of `curves` cover, or None if they do not overlap."""
    start, end = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    return (start, end) if start < end else None


def _extract_training_curves(series: Series, axis: str) -> list[RunCurve]:
    """Return each finished run's training curve against `axis`, or [] if any has no complete episode of the agent."""
    _, condition, agent = series
    curves, column = [], condition.score_column
    if condition.settings.is_simultaneous and agent != TEAM_NAME:  # its returns are a column of the team's rows
        agent, column = TEAM_NAME, f"reward_{agent}" if column == "reward" else column
    for run in condition.finished_runs:
        log = condition.complete_episode_logs.get(run.run_id)
        if log is None or not (is_acting := np.isin(log["agent"], condition.agent_groups[agent])).any():
            return []
        curves.append(RunCurve(log[axis][is_acting].astype(float), log[column][is_acting].astype(float)))
    return curves


def _build_smoothed_line(label: str, curves: list[RunCurve], start: float, end: float, window: float) -> Line:
    """Return the mean of `curves` from `start` to `end`, each smoothed by a centered moving mean of width `window`."""
    x = np.linspace(start, end, SMOOTHED_POINT_COUNT)
    window_starts, window_ends = np.maximum(x - window / 2, start), np.minimum(x + window / 2, end)
    y = np.array([curve.compute_span_means(window_starts, window_ends) for curve in curves])
    return learning_curves.build_mean_line(label, label, x, y)
