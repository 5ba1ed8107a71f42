"""Builds panels of learning curves and final scores, aggregated over seeds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from grouplearn.report.data.condition_results import LogColumns
from grouplearn.report.data.curves import CurveExtractor, Series, make_greedy_extractor, make_training_extractor
from grouplearn.report.model import WIDE_FIGURE_WIDTH, IntervalPlot, IntervalRow, Line, LinePlot, Panel, PanelGrid
from grouplearn.report.stats import estimates, intervals
from grouplearn.state import Array

GRID_POINT_COUNT, MAX_SINGLE_SEED_LINES = 150, 10
AXIS_LABELS = {
    "episode": "Episode",
    "env_steps": "Environment steps",
    "own_steps": "The agent's own steps",
    "total_updates": "Updates of all agents",
    "cpu_seconds": "Processor seconds",
}
OFFLINE_AXIS_LABELS = {"episode": "Epoch", "env_steps": "Training steps"}
MIXED_AXIS_LABELS = {"episode": "Episode or epoch", "env_steps": "Environment or training steps"}
BANDS_NOTE = (
    "Lines are means over all seeds. They end where the median seed does, and a seed that ended earlier keeps its last "
    "value. Bands are pointwise 95% intervals. Each dot is one seed's score, beside the mean and its 95% interval."
)


def get_axis_label(axis: str, series_list: Sequence[Series]) -> str:
    """Return the label of the log column `axis`, whose unit depends on whether `series_list` trained offline."""
    is_offline = [series.condition.is_offline for series in series_list]
    if not any(is_offline):
        return AXIS_LABELS[axis]
    return (OFFLINE_AXIS_LABELS if all(is_offline) else MIXED_AXIS_LABELS).get(axis, AXIS_LABELS[axis])


def build_mean_line(label: str, agent: str, x: Array, y: Array) -> Line:
    """Return the line of `label` and `agent` through the mean of `y`, which has one row of values at `x` per seed.

    With two or more seeds, the line has a pointwise 95% confidence band.
    """
    band = intervals.compute_mean_interval(y.T) if len(y) > 1 else None
    return Line(label, agent, x, y.mean(0), band, np.median(y, 0))


def build_series_lines(series: Series, logs: dict[str, LogColumns], extract_curve: CurveExtractor) -> list[Line]:
    """Return the lines of `series`, from the curves that `extract_curve` returns for `logs`, which are keyed by run id.

    Finished runs are averaged into one line. Unfinished runs and runs that stop when solved get one line each, up to
    `MAX_SINGLE_SEED_LINES`.
    """
    label, condition, agent = series
    averaged_runs, single_runs = [], []
    for run in condition.finished_runs + condition.unfinished_runs:
        if run.run_id not in logs:
            continue
        curves = [extract_curve(logs[run.run_id], name) for name in condition.list_averaged_agents(agent)]
        if curves := [(x[~np.isnan(y)], y[~np.isnan(y)]) for x, y in curves if not np.isnan(y).all()]:
            if run.result and not condition.stops_when_solved:
                averaged_runs.append(curves)
            else:
                single_runs.append((label if run.result else f"{label} (unfinished)", curves))
    lines = []
    for run_label, curves in single_runs[:MAX_SINGLE_SEED_LINES]:
        x, y = _interpolate_on_grid([curves])
        lines.append(Line(run_label, agent, x, y[0], is_single_seed=True))
    if averaged_runs:
        lines.append(build_mean_line(label, agent, *_interpolate_on_grid(averaged_runs)))
    return lines


def _interpolate_on_grid(curves_by_run: list[list[tuple[Array, Array]]]) -> tuple[Array, Array]:
    """Return an x grid that ends where the median curve does, and one row per run with the mean of its curves there.

    A curve that ends earlier keeps its last value, since a mean of only the longest runs would have survivorship bias.
    """
    x_values = [x for curves in curves_by_run for x, _ in curves]
    start, end = max(x[0] for x in x_values), float(np.median([x[-1] for x in x_values]))
    grid = np.linspace(start, end, GRID_POINT_COUNT) if start <= end else np.empty(0)
    return grid, np.array([np.mean([np.interp(grid, x, y) for x, y in curves], 0) for curves in curves_by_run])


def clip_bands(lines: list[Line], series_list: list[Series]) -> list[Line]:
    """Return `lines` with each band clipped to the possible episode lengths, if those are what `series_list` scores."""
    if not lines or series_list[0].condition.score_column != "length":
        return lines
    envs = [series.condition.settings.env for series in series_list]
    # A plug-in's `max_steps` option is not necessarily a limit on the episode length.
    max_length = max(np.inf if env.is_plugin else env.options.get("max_steps") or np.inf for env in envs)
    return [
        replace(line, band=(np.maximum(line.band[0], 1), np.minimum(line.band[1], max_length))) if line.band else line
        for line in lines
    ]


def build_training_lines(series_list: list[Series], extract_curve: CurveExtractor) -> list[Line]:
    """Return the lines of `series_list` that `extract_curve` yields from their complete training episodes."""
    return [
        line
        for series in series_list
        for line in build_series_lines(series, series.condition.complete_episode_logs, extract_curve)
    ]


def build_training_panel(series_list: list[Series], axis: str, window: int) -> LinePlot:
    """Plot the training score of `series_list` against `axis`, as a moving mean over `window` episodes.

    All the series must have the same `eval.measure`.
    """
    condition = series_list[0].condition
    lines = build_training_lines(series_list, make_training_extractor(condition.score_column, axis, window))
    return LinePlot(AXIS_LABELS[axis], f"Training {condition.columns['eval.measure']}", clip_bands(lines, series_list))


def build_greedy_panel(series_list: list[Series], axis: str, window: int = 1) -> LinePlot:
    """Plot the evaluation score of `series_list` against `axis`, as a moving mean over `window` evaluations.

    All the series must have the same `eval.measure`.
    """
    condition = series_list[0].condition
    extract_curve = make_greedy_extractor(condition.score_column, axis, window)
    lines = [
        line
        for series in series_list
        for line in build_series_lines(series, series.condition.evaluation_logs, extract_curve)
    ]
    y_label = f"Greedy {condition.columns['eval.measure']}"
    return LinePlot(get_axis_label(axis, series_list), y_label, clip_bands(lines, series_list))


def build_solved_panel(series_list: list[Series], axis: str) -> LinePlot:
    """Plot, for each of `series_list`, the fraction of seeds that have solved the task against `axis`."""
    lines = []
    for label, condition, agent in series_list:
        run_ends = condition.get_final_counts(axis)
        if len(run_ends):
            solved_at = np.sort(run_ends[~np.isnan(condition.get_metric_values("solved_at"))])
            fractions = np.arange(len(solved_at) + 1) / len(run_ends)
            x, y = np.r_[0, solved_at, run_ends.max()], np.r_[fractions, fractions[-1]]
            lines.append(Line(label, agent, x, y, is_step_function=True))
    return LinePlot(AXIS_LABELS[axis], "Fraction of seeds solved", lines, (0, 1))


def build_score_panel(series_list: list[Series], x_label: str = "Score after training") -> IntervalPlot:
    """Plot each seed's final score, and their mean, for those of `series_list` with finished runs, over `x_label`."""
    rows = []
    for label, condition, agent in series_list:
        if condition.finished_runs:
            scores = condition.get_metric_values("score", agent)
            rows.append(IntervalRow(label, estimates.estimate_mean(scores), scores, agent))
    return IntervalPlot(x_label, rows)


def build_panel_row(series_list: list[Series], window: int) -> list[Panel]:
    """Return five panels of `series_list`: training and greedy curves against episodes and steps, and final scores.

    Training curves average over `window` episodes. If the runs stop when solved, the fraction of seeds solved replaces
    the greedy curves.
    """
    axes = ("episode", "env_steps")
    build_evaluation_panel = build_solved_panel if series_list[0].condition.stops_when_solved else build_greedy_panel
    return [
        *(build_training_panel(series_list, axis, window) for axis in axes),
        *(build_evaluation_panel(series_list, axis) for axis in axes),
        build_score_panel(series_list),
    ]


def build_wide_grid(rows: Sequence[Sequence[Panel]], row_titles: Sequence[str] = ()) -> PanelGrid:
    """Return a wide grid of `rows` under `row_titles`, colored by agent, in which all rows share their scales."""
    return PanelGrid(rows, shares_scale_across_rows=True, row_titles=row_titles, width=WIDE_FIGURE_WIDTH)
