"""The section that compares methods across tasks, and its tables."""

import functools

from grouplearn.report import comparisons, labels
from grouplearn.report.comparisons import Comparison
from grouplearn.report.data import budget_matching
from grouplearn.report.data.methods import TaskSuite, find_task_suite
from grouplearn.report.data.scales import ESTIMATED_SCALE_NOTE, USER_SCALE_NOTE, ScalesByTask, ScoreScale
from grouplearn.report.data.task_results import TaskResults
from grouplearn.report.model import WELCH_COLUMN, Figure, Row, Section, Table
from grouplearn.report.sections import multi_task_figure, multi_task_points
from grouplearn.report.sections.multi_task_points import ComparisonPoint
from grouplearn.report.stats import estimates
from grouplearn.report.table_formats import IMPROVEMENT_HEADING

SECTION_TITLE = "Across tasks"
NO_SUITE_NOTE = "Nothing is compared across tasks, since no two of them have the same conditions."
ROSTER_NAMES_ADVICE = " Where widths differ by task, give the agents the same roster.names on each."
COMPARISON_TABLE_NOTE = (
    "The interquartile mean is over the normalized scores of all runs, and every task has equal weight. The "
    "probability of improvement is that of a run scoring above a run of its baseline, on a random task. Tasks ahead "
    "counts the tasks where that probability is over 0.5. Intervals are 95% and stratified by task, so they apply to "
    "these tasks only."
)
IMPROVEMENT_VERDICT_NOTE = (
    "The probability of improvement is tested against 0.5. A verdict needs p (Holm) under 0.05, and "
    f"{estimates.MIN_SEED_COUNT} seeds on every task."
)
PAIRED_NOTE = "Where the baseline is an agent of the same runs, each run is compared only with itself."
EQUAL_BUDGET_NOTE = (
    "On each task, every condition gets the largest budget that all the runs reached. "
    f"{budget_matching.BUDGET_SCORE_NOTE} The table gives its minimum over the tasks."
)


def build_multi_task_section(tasks: list[TaskResults], user_scales: ScalesByTask | None) -> Section:
    """Return the comparison across `tasks`, with scores normalized by `user_scales` or else by estimated scales.

    If nothing can be compared, the section has no items, and its summary text gives the reason.
    """
    if not (suite := find_task_suite(tasks)):
        advice = "" if all(task.has_teams for task in tasks) else ROSTER_NAMES_ADVICE  # a team's names are fixed
        return Section(SECTION_TITLE, summary_text=[NO_SUITE_NOTE + advice])
    suite, scales = multi_task_points.resolve_scales(suite, user_scales)
    if len(suite.tasks) < 2:
        reasons = ["Too few tasks remain for a comparison across tasks.", *suite.exclusion_notes]
        return Section(SECTION_TITLE, summary_text=reasons)

    warnings = [*suite.exclusion_notes, *budget_matching.build_cost_warnings(suite.conditions)]
    final_point = multi_task_points.build_final_point(suite, scales)
    budget_points: list[ComparisonPoint] = []
    for axis, cost_label in budget_matching.COST_LABELS.items():
        if point := multi_task_points.build_equal_budget_point(axis, suite, scales):
            budget_points.append(point)
        else:
            reason = budget_matching.explain_match_failure(suite.conditions, axis)
            warnings.append(f"There is no comparison at equal {cost_label}, since {reason}.")
    # If each task's runs have equal lengths, the end of training would only repeat the comparison at equal steps.
    is_final_point_redundant = any(point.axis == "env_steps" for point in budget_points) and all(
        budget_matching.have_equal_costs([series.condition for series in task_series], "env_steps")
        for task_series in suite.series_by_task
    )
    main_points = budget_points if is_final_point_redundant else [final_point, *budget_points]

    scale_note = ESTIMATED_SCALE_NOTE if user_scales is None else USER_SCALE_NOTE
    note = f"The tasks are {labels.format_list([task.name for task in suite.tasks], max_count=12)}. {scale_note}"
    if suite.baselines:
        note += f" {comparisons.describe_baselines(suite.tasks)}"
    title = f"Across {len(suite.tasks)} tasks"
    table = build_comparison_table("across_tasks", title, suite, main_points, note)
    table.is_expanded = True
    table.warnings += warnings
    figure = Figure(
        "across_tasks",
        title,
        functools.partial(multi_task_figure.build_panel_grid, suite, scales, main_points),
        f"{multi_task_figure.FIGURE_NOTE} {note}",
        suite.conditions,
        warnings=warnings,
        extra_inputs=[scales, suite.baselines, list(suite.methods)],
    )
    items: list[Table | Figure] = [table, figure]
    if is_final_point_redundant:
        final_title = f"{title}, by the scores after training"
        items.append(build_comparison_table("across_tasks_final", final_title, suite, [final_point], note))
    items += [_build_per_task_table(suite, main_points), _build_scale_table(suite, scales, budget_points, scale_note)]
    per_run_rows = _build_per_run_rows(suite, [final_point, *budget_points])
    return Section(SECTION_TITLE, items, csv_exports={"across_tasks_runs": per_run_rows})


def build_comparison_table(name: str, title: str, suite: TaskSuite, points: list[ComparisonPoint], note: str) -> Table:
    """Return the IQM, probability of improvement and verdict of each method of `suite` at each of `points`.

    `name` is the stem of the table's files, `title` is its caption, and `note` is the start of its note.
    """
    table_comparisons = [_compare_method(label, suite, point) for point in points for label in point.scores]
    rows = comparisons.build_comparison_rows(table_comparisons, null_value=0.5)
    for row in rows:
        row.pop(WELCH_COLUMN, None)  # the stratified test has no Welch counterpart
    notes = [note, COMPARISON_TABLE_NOTE]
    if suite.paired_methods:
        notes.append(PAIRED_NOTE)
    if any(point.axis for point in points):
        notes.append(EQUAL_BUDGET_NOTE)
    if suite.baselines:
        notes.append(IMPROVEMENT_VERDICT_NOTE)
    csv_only = ("Runs", "Against", "Training fraction")
    table = Table(name, title, rows, " ".join(notes), suite.conditions, csv_only_columns=csv_only, is_grouped=True)
    if not all(comparison.has_sufficient_budget for comparison in table_comparisons):
        table.warnings.append(budget_matching.SMALL_BUDGET_WARNING)
    return table


def _compare_method(label: str, suite: TaskSuite, point: ComparisonPoint) -> Comparison:
    """Return the cells of the method `label` at `point`, and its test if it has a baseline."""
    training_fraction = float(point.get_training_fractions(label).min()) if point.axis else 1.0
    cells: Row = {
        "At": point.name,
        "Condition": label,
        "Runs": sum(map(len, point.scores[label])),
        "Training fraction": training_fraction,
        "Training used": f"{training_fraction:.0%}" if point.axis else None,
        "Interquartile mean": point.interquartile_means[label],
    }
    if not (baseline := point.baselines.get(label)):
        if label in point.baselines.values():
            cells |= comparisons.build_baseline_cells("Against", IMPROVEMENT_HEADING, "Tasks ahead")
        return Comparison(cells)
    test = point.improvements[label]
    won_task_count = (point.compute_improvement_by_task(label) > 0.5).sum()
    cells |= {
        "Against": baseline,
        IMPROVEMENT_HEADING: test.estimate,
        "Tasks ahead": f"{won_task_count} of {len(suite.tasks)}",
    }
    conditions, baseline_conditions = ([series.condition for series in suite.methods[key]] for key in (label, baseline))
    return Comparison(cells, test, conditions, baseline_conditions, point.has_sufficient_budget(label))


def _build_scale_table(suite: TaskSuite, scales: list[ScoreScale], points: list[ComparisonPoint], note: str) -> Table:
    """Return each task's minimum number of runs, its scale, and its budget at each of `points`."""
    rows = []
    for task_index, (task, scale) in enumerate(zip(suite.tasks, scales, strict=True)):
        row: Row = {
            "Task": task.name,
            "Runs": min(len(series.condition.finished_runs) for series in suite.series_by_task[task_index]),
            "Score at 0": scale.low,
            "Score at 1": scale.high,
        }
        for point in points:
            budget = point.budget_matches[task_index].budget
            if point.axis == "cpu_seconds":
                row["Processor seconds"] = budget
            elif point.axis:
                row[budget_matching.COST_LABELS[point.axis].capitalize()] = int(budget)
        rows.append(row)
    return Table("across_tasks_scales", "Each task's scale and equal budgets", rows, note, suite.conditions)


def _build_per_task_table(suite: TaskSuite, points: list[ComparisonPoint]) -> Table:
    """Return each task's probabilities of improvement at `points`. The main table has their means."""
    rows = [
        {"Task": task.name, "Condition": label, "Against": baseline}
        | {f"At {point.name}": float(point.compute_improvement_by_task(label)[task_index]) for point in points}
        for task_index, task in enumerate(suite.tasks)
        for label, baseline in suite.baselines.items()
    ]
    title = "The probability of improvement on each task"
    note = "The fraction of pairs of runs in which the condition scores above its baseline. A tie counts as half."
    if suite.paired_methods:
        note += f" {PAIRED_NOTE}"
    return Table("across_tasks_by_task", title, rows, note, suite.conditions, is_grouped=True)


def _build_per_run_rows(suite: TaskSuite, points: list[ComparisonPoint]) -> list[Row]:
    """Return each run's normalized score at each of `points`, for the user's analysis."""
    return [
        {
            "At": point.name,
            "Condition": label,
            "Task": task.name,
            "Seed": run.metadata["seed"],
            "Normalised score": score,
        }
        for point in points
        for label, method_series in suite.methods.items()
        for task, series, scores in zip(suite.tasks, method_series, point.scores[label], strict=True)
        for run, score in zip(series.condition.finished_runs, scores.tolist(), strict=True)
    ]
