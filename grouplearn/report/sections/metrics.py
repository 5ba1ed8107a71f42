"""The section on stored metrics: for each task, their curves and a table of their means."""

import functools
import textwrap
from typing import NamedTuple

import numpy as np

from grouplearn.report import comparisons, labels
from grouplearn.report.comparisons import Comparison
from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.curves import Series
from grouplearn.report.data.metric_logs import RUN_LEVEL, MetricLog, load_metric_logs
from grouplearn.report.data.task_results import TaskResults, assign_file_slugs
from grouplearn.report.model import Figure, Line, LinePlot, Panel, PanelGrid, Row, Section, Table
from grouplearn.report.plots import learning_curves, shared_axes
from grouplearn.report.stats import estimates
from grouplearn.utils.formatting import build_natural_sort_key, format_count

PANELS_PER_FIGURE, MAX_PANEL_COUNT, COLUMN_COUNT = 12, 48, 3
MAX_TITLE_LENGTH = 64  # characters of a metric's name, in a panel title
MAX_EXPANDED_ROWS = 40
MAX_STEP_RATIO = 1.25  # between the mean lengths of two compared logs, above which the table warns
VERDICTS = {"better": "higher", "worse": "lower"}  # the report does not know in which direction a metric improves
TABLE_NOTE = (
    "A run's value is the mean of all the values that it logged, up to the mean step in “Last step”. Brackets are 95% "
    "intervals over seeds. A mean that is equal in all runs has no interval."
)
FIGURE_NOTE = (
    f"{shared_axes.MEANS_NOTE} If the runs of a line have no range of steps in common, each is drawn as a thin line."
)


class TaskMetrics(NamedTuple):
    """The stored metrics of `task`, whose filenames contain `slug`."""

    task: TaskResults
    slug: str
    logs: dict[str, dict[Series, MetricLog]]  # by metric name, and then by series in the order of the table
    baselines: dict[Series, Series]  # those of `task`, and those of its run-level series

    @property
    def series(self) -> list[Series]:
        """The series that have any metric: those of agents in the order of `task`, and then the run-level ones."""
        logged = dict.fromkeys(series for logs in self.logs.values() for series in logs)
        return list(dict.fromkeys([*(series for series in self.task.series if series in logged), *logged]))


def build_metrics_section(tasks: list[TaskResults]) -> Section:
    """Return the curves and tables of the metrics stored in the runs of `tasks`. It has no items if there are none."""
    all_metrics = [
        metrics for task, slug in assign_file_slugs(tasks).items() if (metrics := _load_task_metrics(task, slug)).logs
    ]
    section = Section("Metrics")
    for metrics in all_metrics:
        figures, table = _build_figures(metrics), _build_table(metrics)
        for index, figure in enumerate(figures):
            figure.is_expanded = len(all_metrics) == 1 and index == 0
        table.is_expanded = len(all_metrics) == 1 and len(table.rows) <= MAX_EXPANDED_ROWS
        section.items += [*figures, table]
    if all_metrics:
        section.csv_exports["metrics_runs"] = [row for metrics in all_metrics for row in _build_run_rows(metrics)]
        families = sorted({name.partition("/")[0] or name for metrics in all_metrics for name in metrics.logs})
        names = labels.format_list([_shorten_name(family) for family in families], max_count=12)
        section.summary_text.append(f"Stored metrics, with curves and tables in the metrics_* files: {names}.")
    return section


def _shorten_name(name: str) -> str:
    """Return `name` on one line, with its middle omitted if it is longer than MAX_TITLE_LENGTH."""
    name, half_length = " ".join(name.split()), MAX_TITLE_LENGTH // 2 - 1
    return name if len(name) <= MAX_TITLE_LENGTH else f"{name[:half_length]}…{name[-half_length:]}"


def _load_task_metrics(task: TaskResults, slug: str) -> TaskMetrics:
    """Return the metrics of the finished runs of `task`, whose filenames contain `slug`."""
    series_by_condition: dict[ConditionResults, list[Series]] = {}
    for series in task.series:
        series_by_condition.setdefault(series.condition, []).append(series)
    run_series = {
        condition: Series(f"{task.condition_names[condition]} (whole run)", condition, RUN_LEVEL)
        for condition in series_by_condition
    }
    baselines = dict(task.baseline_pairs)
    for condition, agent_series in series_by_condition.items():
        candidates = {baselines[series].condition for series in agent_series if series in baselines} - {condition}
        if len(candidates) == 1:  # a group whose agents have different baselines has none as a whole
            baselines[run_series[condition]] = run_series[candidates.pop()]
    logs_by_condition = {condition: load_metric_logs(condition) for condition in series_by_condition}
    logs: dict[str, dict[Series, MetricLog]] = {}
    for series in [*task.series, *run_series.values()]:
        for name, logs_by_agent in logs_by_condition[series.condition].items():
            if series.agent in logs_by_agent:
                logs.setdefault(name, {})[series] = logs_by_agent[series.agent]
    return TaskMetrics(task, slug, {name: logs[name] for name in sorted(logs, key=build_natural_sort_key)}, baselines)


def _build_table(metrics: TaskMetrics) -> Table:
    """Return the mean of each metric for each series of `metrics`, with its difference from the baseline."""
    task = metrics.task
    reference_headings = comparisons.list_reference_headings([task])
    table_comparisons, is_complete = [], []
    for name, logs in metrics.logs.items():
        used_baselines = {metrics.baselines.get(series) for series in logs}
        for series, log in logs.items():
            sample = log.sample
            is_constant = len(set(sample)) == 1
            cells: Row = {
                "Metric": name,
                "Condition": series.label,
                "Runs": len(sample),
                "Last step": None if log.mean_last_step is None else round(log.mean_last_step),
                "Mean": estimates.Estimate(float(sample[0])) if is_constant else estimates.estimate_mean(sample),
                **comparisons.build_identity_cells(series),
                **dict.fromkeys(["Against", "Difference", *reference_headings, "p (Holm)", "Verdict"]),
            }
            baseline = metrics.baselines.get(series)
            if baseline and baseline in logs:
                test = _compare_logs(log, logs[baseline], series in task.paired_series)
                cells |= {"Against": baseline.label, "Difference": test.estimate}
                table_comparisons.append(Comparison(cells, test, [series.condition], [baseline.condition]))
                is_complete.append(_is_complete(series, log) and _is_complete(baseline, logs[baseline]))
            else:
                cells["Verdict"] = "baseline" if series in used_baselines else None
                table_comparisons.append(Comparison(cells))
                is_complete.append(True)
    rows = comparisons.build_comparison_rows(table_comparisons)
    for row, has_all_values in zip(rows, is_complete, strict=True):
        row["Verdict"] = VERDICTS.get(row["Verdict"], row["Verdict"]) if has_all_values else "undecided"
    note = TABLE_NOTE
    if any(comparison.test for comparison in table_comparisons):
        note += f" {comparisons.describe_baselines([task])} {comparisons.VERDICT_NOTE}"
    return Table(
        f"metrics_{metrics.slug}",
        f"Means of the metrics: {task.name}",
        rows,
        note,
        [series.condition for series in metrics.series],
        warnings=_build_warnings(metrics) + _build_length_warnings(metrics),
        csv_only_columns=(*comparisons.IDENTITY_HEADINGS, "Against"),
        is_page_only=True,
        is_grouped=True,
        has_arbitrary_scale=True,
    )


def _compare_logs(log: MetricLog, baseline_log: MetricLog, is_paired: bool) -> estimates.HypothesisTest:
    """Test the difference of the run means of `log` from `baseline_log`: with `is_paired`, in the runs of both."""
    if not is_paired:
        return estimates.estimate_difference(log.sample, baseline_log.sample)
    run_ids = [run_id for run_id in log.means if run_id in baseline_log.means]
    sample, baseline = (np.array([means[run_id] for run_id in run_ids]) for means in (log.means, baseline_log.means))
    return estimates.estimate_paired_difference(sample, baseline)


def _is_complete(series: Series, log: MetricLog) -> bool:
    """Return whether `log` can support a verdict on `series`: a diverged run may have had the most extreme values."""
    has_diverged = log.non_finite_run_count or series.condition.failed_count
    return not has_diverged and len(log.means) >= estimates.MIN_SEED_COUNT


def _build_warnings(metrics: TaskMetrics) -> list[str]:
    """Return warnings about the non-finite values in `metrics`, and about the finished runs that lack a metric."""
    non_finite_entries, missing_entries = [], []
    for name, logs in metrics.logs.items():
        for series, log in logs.items():
            run_count, subject = len(series.condition.finished_runs), f"{_shorten_name(name)} of {series.label}"
            if log.non_finite_run_count:
                non_finite_entries.append(f"{subject} in {log.non_finite_run_count} of {run_count} runs")
            elif len(log.means) < run_count:
                missing_entries.append(f"{subject} in {run_count - len(log.means)} of {run_count} runs")
    logged_conditions = {series.condition for series in metrics.series}
    absent_names = {
        metrics.task.condition_names[series.condition]: None
        for series in metrics.task.series
        if series.condition not in logged_conditions
    }
    return [
        *labels.build_list_warning("NaN and infinite values are excluded, and prevent a verdict", non_finite_entries),
        *labels.build_list_warning("Runs that did not log a metric are excluded from it", missing_entries),
        *labels.build_list_warning(
            "These conditions have no metrics (diagnostics=true adds the built-in ones)", list(absent_names)
        ),
    ]


def _build_length_warnings(metrics: TaskMetrics) -> list[str]:
    """Return a warning that names the series of `metrics` whose logs differ in length from their baselines'."""
    series_labels: dict[str, None] = {}
    for logs in metrics.logs.values():
        for series, log in logs.items():
            if (baseline := metrics.baselines.get(series)) and baseline in logs:
                steps = list(filter(None, [log.mean_last_step, logs[baseline].mean_last_step]))
                if steps and max(steps) > MAX_STEP_RATIO * min(steps):
                    series_labels[series.label] = None
    prefix = "These rows average over a different range of steps than their baselines, so compare the curves too"
    return labels.build_list_warning(prefix, list(series_labels))


def _build_run_rows(metrics: TaskMetrics) -> list[Row]:
    """Return each run's mean of each metric in `metrics`, for the user's analysis."""
    return [
        {"Task": metrics.task.name, "Metric": name, "Condition": series.label}
        | comparisons.build_identity_cells(series)
        | {"Seed": run.metadata["seed"], "Mean": log.means[run.run_id]}
        for name, logs in metrics.logs.items()
        for series, log in logs.items()
        for run in series.condition.finished_runs
        if run.run_id in log.means
    ]


def _build_figures(metrics: TaskMetrics) -> list[Figure]:
    """Return figures with one panel for each of the first MAX_PANEL_COUNT metrics, PANELS_PER_FIGURE in each."""
    all_series = metrics.series
    # Agents and whole runs each get the maximum number of lines, because a metric is rarely logged for both.
    agent_series = [series for series in all_series if series.agent != RUN_LEVEL][: shared_axes.MAX_LINE_COUNT]
    run_series = [series for series in all_series if series.agent == RUN_LEVEL][: shared_axes.MAX_LINE_COUNT]
    note = FIGURE_NOTE
    if len(agent_series) + len(run_series) < len(all_series):
        note += f" Only a panel's first {shared_axes.MAX_LINE_COUNT} lines are drawn: select others with --where."
    if len(metrics.logs) > MAX_PANEL_COUNT:
        note += f" Only {MAX_PANEL_COUNT} of {format_count(len(metrics.logs), 'metric')} are drawn. The table has all."
    figures: list[Figure] = []
    warnings = _build_warnings(metrics)
    for drawn_series, subject in ((agent_series, "Metrics"), (run_series, "Metrics of whole runs")):
        names = [name for name, logs in metrics.logs.items() if not logs.keys().isdisjoint(drawn_series)]
        names = names[:MAX_PANEL_COUNT]
        baseline_labels = {
            series.label: baseline.label if (baseline := metrics.baselines.get(series)) in drawn_series else None
            for series in drawn_series
        }
        for number, start in enumerate(range(0, len(names), PANELS_PER_FIGURE), 1):
            batch = {name: metrics.logs[name] for name in names[start : start + PANELS_PER_FIGURE]}
            figure = Figure(
                f"metrics_{metrics.slug}_curves_{len(figures) + 1}",
                f"{subject}: {metrics.task.name}" + (f", part {number}" if len(names) > PANELS_PER_FIGURE else ""),
                functools.partial(_build_grid, batch, baseline_labels),
                note,
                [series.condition for series in drawn_series],
                warnings,
                extra_inputs=[baseline_labels, list(batch)],
            )
            figures.append(figure)
    return figures


def _build_grid(logs_by_name: dict[str, dict[Series, MetricLog]], baseline_labels: dict[str, str | None]) -> PanelGrid:
    """Return a panel for each metric of `logs_by_name`, with the series whose labels are in `baseline_labels`."""
    panels: list[Panel] = []
    for name, logs in logs_by_name.items():
        drawn_logs = {series.label: log for series, log in logs.items() if series.label in baseline_labels}
        title = textwrap.fill(_shorten_name(name), MAX_TITLE_LENGTH // 2)
        x_label = learning_curves.get_axis_label("env_steps", list(logs))
        panels.append(LinePlot(x_label, "", _build_lines(drawn_logs), title=title, includes_bands=True))
    column_count = 2 if len(panels) == 4 else COLUMN_COUNT
    rows = [panels[start : start + column_count] for start in range(0, len(panels), column_count)]
    return PanelGrid(rows, baseline_labels, has_shared_scale=False)


def _build_lines(logs: dict[str, MetricLog]) -> list[Line]:
    """Return a mean line for each of `logs`, by label, or one line per run if its runs have no steps in common."""
    lines = shared_axes.build_smoothed_lines({label: log.curves for label, log in logs.items()})
    for line in lines:
        if line.band:  # where all runs are equal, the tie allowance would draw a band around a constant
            is_constant = np.ptp([np.interp(line.x, *curve) for curve in logs[line.label].curves], 0) == 0
            line.band = np.where(is_constant, line.y, line.band[0]), np.where(is_constant, line.y, line.band[1])
    averaged_labels = {line.label for line in lines}
    return lines + [
        Line(label, label, *curve, is_single_seed=True)
        for label, log in logs.items()
        if label not in averaged_labels
        for curve in log.curves[: learning_curves.MAX_SINGLE_SEED_LINES]
    ]
