"""The first sections of the page: the design of the user's study, one table of its scores, and one figure."""

from grouplearn.report import comparisons, labels
from grouplearn.report.comparisons import Comparison
from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.scales import ScalesByTask
from grouplearn.report.data.task_results import TaskResults, split_by_env_options
from grouplearn.report.model import Figure, Panel, PanelGrid, Row, Section, Table
from grouplearn.report.plots import shared_axes
from grouplearn.report.sections import equal_budgets, multi_task
from grouplearn.report.stats import estimates
from grouplearn.utils.formatting import format_count

MAX_SMALL_STUDY_SERIES = 16  # with up to this many series, the summary also includes the papers' conditions
MAX_FIGURE_ROWS = 48  # per task, in a plot of scores
MAX_GRID_TASKS, GRID_COLUMN_COUNT = 24, 4  # in a figure with one panel per task
MAX_STACKED_TASKS = 6  # in a figure with one row of panels per task


def select_study_tasks(tasks: list[TaskResults], paper_conditions: set[ConditionResults]) -> list[TaskResults]:
    """Return the `tasks` to summarize, split by environment options.

    With over MAX_SMALL_STUDY_SERIES series and no --baseline, the only `paper_conditions` that are kept are those
    that the user's conditions are compared with.
    """
    if sum(len(task.series) for task in tasks) > MAX_SMALL_STUDY_SERIES and not tasks[0].has_named_baseline:
        tasks = [
            task.select_conditions(conditions)
            for task in tasks
            if (conditions := _select_study_conditions(task, paper_conditions))
        ]
    return [variant for task in tasks for variant in split_by_env_options(task) if variant.series]


def _select_study_conditions(task: TaskResults, paper_conditions: set[ConditionResults]) -> list[ConditionResults]:
    """Return the user's conditions of `task`, the nearest of `paper_conditions` to each, and their solo baselines."""
    user_conditions = [condition for condition in task.conditions if condition not in paper_conditions]
    candidates = [condition for condition in task.conditions if condition in paper_conditions]
    selected = set(user_conditions)
    for condition in user_conditions:
        row = task.setting_rows[condition]
        if same_roster := [other for other in candidates if task.setting_rows[other]["roster"] == row["roster"]]:
            selected.add(min(same_roster, key=lambda other: len(task.setting_rows[other].items() - row.items())))
    if task.has_solo_baselines:
        selected |= {solo for (condition, _), (solo, _) in task.baselines.items() if condition in selected}
    return [condition for condition in task.conditions if condition in selected]


def format_study_title(tasks: list[TaskResults]) -> str:
    """Return the page's title for a study of `tasks`."""
    task_label = tasks[0].name if len(tasks) == 1 else format_count(len(tasks), "task")
    if any(task.has_solo_baselines for task in tasks):
        return f"Alone and in groups, on {task_label}"
    names = list(dict.fromkeys(labels.format_setting_name(key) for task in tasks for key in task.varied_keys))
    return f"Varying {labels.format_list(names, max_count=3)} on {task_label}" if names else f"Scores on {task_label}"


def build_study_sections(tasks: list[TaskResults], user_scales: ScalesByTask | None) -> list[Section]:
    """Return the page's first sections for a study of `tasks`. `user_scales` comes from --scale."""
    table, figure = build_summary_table(tasks), build_summary_figure(tasks)
    summary_section = Section("Summary", [table, figure], summary_text=[_describe_study_design(tasks)])
    if len(tasks) == 1:
        if user_scales is not None:
            summary_section.summary_text.append(
                "--scale is not used, since scores are normalized only across two or more tasks."
            )
        return [summary_section, *equal_budgets.build_equal_budget_sections(tasks[0])]
    multi_task_section = multi_task.build_multi_task_section(tasks, user_scales)
    if not multi_task_section.items:
        summary_section.summary_text += multi_task_section.summary_text
        return [summary_section]
    multi_task_section.summary_text = summary_section.summary_text
    table.is_page_only = True
    return [multi_task_section, Section("Each task", [figure, table])]


def _describe_study_design(tasks: list[TaskResults]) -> str:
    """Return sentences with the numbers of conditions and seeds in `tasks`, and the settings that vary."""
    seed_counts = [
        len(condition.finished_runs) for task in tasks for condition in task.conditions if condition.finished_runs
    ]
    task_names = labels.format_list([task.name for task in tasks])
    seed_text = f"{labels.format_range(seed_counts)} seed{'s' if max(seed_counts) > 1 else ''}"
    text = f"{format_count(len(seed_counts), 'condition')} on {task_names}, with {seed_text}"
    text += " each." if len(seed_counts) > 1 else "."
    if descriptions := _describe_varied_settings(tasks):
        text += f" Varied settings: {labels.format_list(descriptions)}."
    if min(seed_counts) < estimates.MIN_SEED_COUNT and any(task.baseline_pairs for task in tasks):
        text += f" A comparison stays undecided until both sides have {estimates.MIN_SEED_COUNT} seeds."
    return text


def _describe_varied_settings(tasks: list[TaskResults]) -> list[str]:
    """Return the name of each setting that varies in `tasks`, with its values if they are short."""
    values_by_key: dict[str, dict[str, None]] = {}
    for task in tasks:
        for key in task.varied_keys:
            values_by_key.setdefault(key, {}).update((row[key], None) for row in task.setting_rows.values() if row[key])
    descriptions = []
    for key, values in values_by_key.items():
        name = labels.format_setting_name(key)
        show_values = len("".join(values)) < 60 and "null" not in values and not key.endswith((".weights", ".frozen"))
        descriptions.append(f"{name} ({', '.join(values)})" if show_values else name)
    return list(dict.fromkeys(descriptions))


def build_summary_table(tasks: list[TaskResults]) -> Table:
    """Return the final score of each series in `tasks`, with its difference from its baseline and a verdict."""
    table_comparisons = []
    reference_headings = comparisons.list_reference_headings(tasks)
    for task in tasks:
        for series in task.series:
            label, condition, agent = series
            scores = condition.get_metric_values("score", agent)
            cells: Row = {
                "Task": task.name,
                "Condition": label,
                "Runs": len(scores),
                "Score": estimates.estimate_mean(scores),
                **comparisons.build_identity_cells(series),
            }
            if baseline := task.baseline_pairs.get(series):
                baseline_scores = baseline.condition.get_metric_values("score", baseline.agent)
                test = estimates.compare_samples(scores, baseline_scores, series in task.paired_series)
                cells |= {"Against": baseline.label, "Difference": test.estimate}
                table_comparisons.append(Comparison(cells, test, [condition], [baseline.condition]))
            else:
                if series in task.baseline_pairs.values():
                    cells |= comparisons.build_baseline_cells("Against", "Difference", *reference_headings)
                table_comparisons.append(Comparison(cells))
    score_labels = " or ".join(sorted({task.score_label for task in tasks}))
    note = f"A run's score is its mean greedy {score_labels} after training. Brackets are 95% intervals over seeds."
    if any(task.has_teams for task in tasks):
        note += " A team's return is the mean of its agents' returns."
    if any(task.baseline_pairs for task in tasks):
        note += f" {comparisons.describe_baselines(tasks)} {comparisons.VERDICT_NOTE}"
    is_multi_task = len(tasks) > 1
    return Table(
        "summary",
        f"Scores after training on {'each task' if is_multi_task else tasks[0].name}",
        comparisons.build_comparison_rows(table_comparisons),
        note + _describe_common_settings(tasks),
        [condition for task in tasks for condition in task.conditions],
        is_expanded=True,
        csv_only_columns=(*comparisons.IDENTITY_HEADINGS, "Against", *(() if is_multi_task else ("Task",))),
        is_grouped=is_multi_task,
    )


def _describe_common_settings(tasks: list[TaskResults]) -> str:
    """Return a sentence with the most common settings, which the condition names of `tasks` omit."""
    clauses = [f"{', '.join(task.common_settings)} on {task.name}" for task in tasks if task.common_settings]
    return f" Unless a condition's name says otherwise: {'; '.join(clauses)}." if clauses else ""


def build_summary_figure(tasks: list[TaskResults]) -> Figure:
    """Return the figure of the learning curves and final scores of `tasks`, or of only one kind if both do not fit."""
    baseline_labels = {
        label: baseline for task in tasks for label, baseline in shared_axes.get_baseline_labels(task).items()
    }
    curve_note = shared_axes.format_curve_note(tasks)
    score_note = "Each point is one seed's score, and the bar is the 95% interval of their mean."
    is_grid = len(tasks) > 1 and len(baseline_labels) <= shared_axes.MAX_LINE_COUNT
    if is_grid:
        title, note, build_rows = "Learning curves on each task", curve_note, _build_task_grid
    elif all(len(task.series) <= shared_axes.MAX_LINE_COUNT for task in tasks):
        title, note = "Learning curves and scores after training", f"{curve_note} {score_note}"
        build_rows = _build_curve_and_score_panels
    else:
        title, note, build_rows = "Scores after training", score_note, _build_score_panels
        if any(len(task.series) > MAX_FIGURE_ROWS for task in tasks):
            note += f" Only a task's first {MAX_FIGURE_ROWS} rows are drawn: select others with --where."
    drawn_tasks = tasks[: MAX_GRID_TASKS if is_grid else MAX_STACKED_TASKS]
    if len(tasks) == 1:
        title += f" on {tasks[0].name}"
    if len(drawn_tasks) < len(tasks):
        note += f" Only {len(drawn_tasks)} of {format_count(len(tasks), 'task')} are drawn: select others with --where."
    return Figure(
        "summary",
        title,
        lambda: PanelGrid(build_rows(drawn_tasks), baseline_labels, has_shared_scale=not is_grid),
        note,
        [series.condition for task in drawn_tasks for series in task.series],
        extra_inputs=baseline_labels,
    )


def _build_task_grid(tasks: list[TaskResults]) -> list[list[Panel]]:
    """Return rows of panels, with one panel of learning curves for each of `tasks`."""
    panels: list[Panel] = [shared_axes.build_learning_panel(task, task.name) for task in tasks]
    column_count = 3 if len(panels) in (5, 6, 9) else GRID_COLUMN_COUNT
    return [panels[start : start + column_count] for start in range(0, len(panels), column_count)]


def _build_curve_and_score_panels(tasks: list[TaskResults]) -> list[list[Panel]]:
    return [
        [
            shared_axes.build_learning_panel(task, task.name if len(tasks) > 1 else ""),
            shared_axes.build_score_interval_plot(task, task.series),
        ]
        for task in tasks
    ]


def _build_score_panels(tasks: list[TaskResults]) -> list[list[Panel]]:
    panels = [shared_axes.build_score_interval_plot(task, task.series[:MAX_FIGURE_ROWS]) for task in tasks]
    for task, panel in zip(tasks, panels, strict=True):
        panel.title = task.name if len(tasks) > 1 else ""
    return [[panel] for panel in panels]
