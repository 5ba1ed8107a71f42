"""The multi-task figure, which has one column of panels for each comparison point."""

import numpy as np

from grouplearn.report import labels
from grouplearn.report.data import budget_matching
from grouplearn.report.data.methods import TaskSuite
from grouplearn.report.data.scales import ScoreScale
from grouplearn.report.model import IntervalPlot, IntervalRow, Line, LinePlot, Panel, PanelGrid
from grouplearn.report.plots import shared_axes
from grouplearn.report.sections.multi_task_points import ComparisonPoint
from grouplearn.report.stats import stratified
from grouplearn.state import Array

BUDGET_FRACTIONS = np.linspace(0.05, 1, 20)
THRESHOLD_COUNT = 101
FIGURE_NOTE = (
    "From the top: the interquartile mean of the normalized scores; the probability of improvement over the baseline, "
    "with a dot for each task; the interquartile mean against the budget used; and the performance profile, which is "
    "the fraction of runs that score above each value. Bars and bands are 95% intervals, stratified by task."
)


def build_panel_grid(suite: TaskSuite, scales: list[ScoreScale], points: list[ComparisonPoint]) -> PanelGrid:
    """Return the panels that compare the methods of `suite` at each of `points`. `scales` has each task's scale."""
    rows: list[list[Panel | None]] = [[_build_iqm_panel(point) for point in points]]
    if suite.baselines:
        rows.append([_build_improvement_panel(point) for point in points])
    if len(suite.methods) <= shared_axes.MAX_LINE_COUNT:
        if any(point.axis for point in points):
            rows.append([_build_learning_panel(point, scales) if point.axis else None for point in points])
        # Outliers are excluded from the thresholds: one would stretch the axis, and is only a small step in a profile.
        all_scores = np.concatenate([scores for point in points for tasks in point.scores.values() for scores in tasks])
        low, high = np.quantile(all_scores, [0.02, 0.98])
        thresholds = np.linspace(np.clip(low, -0.5, 0), max(1, high) * 1.05, THRESHOLD_COUNT)
        rows.append([_build_profile_panel(point, thresholds) for point in points])
    return PanelGrid(rows, {label: suite.baselines.get(label) for label in suite.methods})


def _build_iqm_panel(point: ComparisonPoint) -> IntervalPlot:
    rows = [IntervalRow(label, iqm) for label, iqm in point.interquartile_means.items()]
    return IntervalPlot("Interquartile mean", rows, labels.capitalize_first_letter(point.name))


def _build_improvement_panel(point: ComparisonPoint) -> IntervalPlot:
    rows = [
        IntervalRow(label, test.estimate, point.compute_improvement_by_task(label))
        for label, test in point.improvements.items()
    ]
    return IntervalPlot("Probability of improvement", rows, x_range=(0, 1), reference=0.5)


def _build_learning_panel(point: ComparisonPoint, scales: list[ScoreScale]) -> LinePlot:
    """Plot each method's interquartile mean against the fraction of the budget of `point` that is used."""
    lines = []
    for method_index, label in enumerate(point.scores):
        scores_by_task = [
            scale.normalize_scores(
                budget_matching.compute_budget_scores(match.curves[method_index], BUDGET_FRACTIONS * match.budget)
            )
            for scale, match in zip(scales, point.budget_matches, strict=True)
        ]
        valid_indices = np.flatnonzero(~np.isnan(np.concatenate(scores_by_task)).any(0))
        estimates = [
            stratified.estimate_stratified_iqm([scores[:, index] for scores in scores_by_task])
            for index in valid_indices
        ]
        iqm, low, high = np.array(estimates, float).T
        band = None if np.isnan(low).any() else (low, high)
        lines.append(Line(label, label, BUDGET_FRACTIONS[valid_indices], iqm, band))
    return LinePlot("Fraction of the budget", "Interquartile mean", lines)


def _build_profile_panel(point: ComparisonPoint, thresholds: Array) -> LinePlot:
    """Plot each method's performance profile at `point`: the fraction of its runs above each of `thresholds`."""
    lines = []
    for label, scores_by_task in point.scores.items():
        fractions, band = stratified.compute_performance_profile(scores_by_task, thresholds)
        has_interval = min(map(len, scores_by_task)) >= stratified.MIN_SEEDS_PER_TASK
        lines.append(Line(label, label, thresholds, fractions, band if has_interval else None))
    return LinePlot("Normalized score", "Fraction of runs above", lines, (0, 1))
