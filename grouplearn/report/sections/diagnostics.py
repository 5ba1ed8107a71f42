"""The details section of one task: tables with a column for each setting that varies, and per-condition curves."""

import functools

from grouplearn.report import comparisons
from grouplearn.report.data import curves
from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.task_results import TaskResults, build_agent_rows
from grouplearn.report.model import Figure, PanelGrid, Row, Section, Table
from grouplearn.report.plots import learning_curves
from grouplearn.report.stats import estimates
from grouplearn.state import Array

PANEL_ROWS_PER_FIGURE, MAX_PANEL_ROW_COUNT = 4, 16
MAX_CONDITION_NAME_LENGTH = 140  # characters, in a row title
SCORE_NOTE = (
    "The score is the mean of the greedy episodes after training. The mean and the interquartile mean (IQM) have 95% "
    "intervals. The normalized area under the greedy curve (AUC) is over steps if the budget or the evaluation "
    f"interval is in steps, and otherwise over episodes. It needs {curves.MIN_EVALUATION_COUNT} evaluations in every "
    "run. Alternating agents with equal settings and equal roles are averaged per seed."
)
SOFT_VALUE_NOTE = (
    " SAC's critics also include future entropy, which the return does not, so it is part of their overestimation."
)


def build_section(task: TaskResults, paper_conditions: set[ConditionResults]) -> Section:
    """Return the details section of `task`. It has no curves for `paper_conditions`, which other sections show."""
    score_rows, overestimation_rows, compared_conditions, uncompared_count = [], [], [], 0
    pairs: list[tuple[Row, Array, Array]] = []
    paired_indices = set()
    for row, condition, agent in build_agent_rows(task.setting_rows):
        score_rows.append(row | _build_score_cells(condition, agent))
        overestimation_rows += _build_overestimation_rows(row, condition, agent)
        if (condition, agent) in task.baselines:
            baseline, baseline_agent = task.baselines[condition, agent]
            baseline_cells = {} if task.has_solo_baselines else {"Against": task.condition_names[baseline]}
            if task.paired_series:
                baseline_cells = {"Against": f"{baseline_agent} in {task.condition_names[baseline]}"}
            if baseline is condition:
                paired_indices.add(len(pairs))
            scores = condition.get_metric_values("score", agent)
            pairs.append((row | baseline_cells, scores, baseline.get_metric_values("score", baseline_agent)))
            compared_conditions += [condition, baseline]
        uncompared_count += task.is_missing_baseline(condition, agent)

    score_note = SCORE_NOTE + _describe_pretrained_agents(task)
    comparison_title = "Each group beside its solo run" if task.has_solo_baselines else "Against the baseline"
    comparison_note = comparisons.COMPARISON_NOTE
    if paired_indices:
        comparison_note += f" {comparisons.PAIRED_COMPARISON_NOTE}"
    if uncompared_count:
        baseline_type = "solo run with the same settings" if task.has_solo_baselines else "baseline"
        comparison_note += (
            f" This leaves out {uncompared_count} of the score table's rows, which lack a {baseline_type}."
        )
    overestimation_note = comparisons.OVERESTIMATION_NOTE
    name, slug, conditions = task.name, task.slug, task.conditions
    agent_settings = [settings for condition in conditions for settings in condition.settings.agent_settings]
    if any(settings.algorithm.kind == "sac" for settings in agent_settings):
        overestimation_note += SOFT_VALUE_NOTE
    if any(condition.settings.mixer for condition in conditions):
        overestimation_note += " Conditions with a mixer are omitted, since their agents' Q-values predict no return."
    comparison_rows = comparisons.build_effect_size_rows(pairs, paired_indices)
    items: list[Table | Figure] = [
        Table(f"scores_{slug}", f"Scores ({task.score_label}): {name}", score_rows, score_note, conditions),
        Table(
            f"comparisons_{slug}", f"{comparison_title}: {name}", comparison_rows, comparison_note, compared_conditions
        ),
        Table(
            f"overestimation_{slug}", f"Overestimation: {name}", overestimation_rows, overestimation_note, conditions
        ),
        *_build_curve_figures(task, [condition for condition in conditions if condition not in paper_conditions]),
    ]
    return Section(f"Details and diagnostics: {name}", items, display="folded")


def _build_overestimation_rows(row: Row, condition: ConditionResults, agent: str) -> list[Row]:
    """Return `row` with the overestimation of `agent`. A team has a row for each of its agents that measures one."""
    if not condition.settings.is_simultaneous:
        return [row | comparisons.build_overestimation_cells(condition, agent)]
    return [
        row | {"Agent": name} | comparisons.build_overestimation_cells(condition, name)
        for name in condition.settings.agent_names
        if len(condition.get_metric_values("overestimation_mean", name))
    ]


def _build_score_cells(condition: ConditionResults, agent: str) -> Row:
    scores = condition.get_metric_values("score", agent)
    row: Row = {
        "n": len(scores),
        "Mean": estimates.estimate_mean(scores),
        "SD": estimates.compute_sd(scores),
        "IQM": estimates.estimate_iqm(scores),
    }
    if not condition.stops_when_solved:  # with early stopping, the curves differ in length
        row["AUC"] = curves.compute_normalized_auc(condition, agent)
    if condition.settings.solved:
        row["Solved"] = int((condition.get_metric_values("solved_at") > 0).sum())
    if untrained_count := condition.count_untrained_runs(agent):
        row["Never updated"] = f"{untrained_count} of {len(scores)}"
    return row | {"Steps": estimates.compute_mean(condition.get_metric_values("env_steps"))}


def _describe_pretrained_agents(task: TaskResults) -> str:
    """Return a sentence for each id of pretrained weights in `task`, which names its agent and its path."""
    all_weights = {settings.weights for condition in task.conditions for settings in condition.settings.agent_settings}
    sentences = {
        f" {weights} is the agent {weights.agent} saved in {weights.path}." for weights in all_weights if weights
    }
    return "".join(sorted(sentences))


def _list_baselines(task: TaskResults, condition: ConditionResults) -> list[tuple[ConditionResults, str]]:
    """Return the baseline condition and agent of each agent of `condition` that has a baseline in `task`."""
    return [
        task.baselines[condition, agent] for agent in condition.agent_groups if (condition, agent) in task.baselines
    ]


def _build_curve_grid(task: TaskResults, conditions: list[ConditionResults]) -> PanelGrid:
    """Return a grid with a row for each of `conditions`, which shows its agents and their baselines in `task`."""
    rows = []
    for condition in conditions:
        series_list = [curves.Series(agent, condition, agent) for agent in condition.agent_groups]
        baselines = dict.fromkeys(_list_baselines(task, condition))
        series_list += [curves.Series(f"{agent}, baseline", baseline, agent) for baseline, agent in baselines]
        # An offline condition has no training curve, so its last baseline sets the window.
        logs = (series_list[-1].condition if condition.is_offline else condition).complete_episode_logs
        episode_count = max((len(log["episode"]) for log in logs.values()), default=0)
        rows.append(learning_curves.build_panel_row(series_list, window=max(1, episode_count // 10)))
    row_titles = [task.condition_names[condition][:MAX_CONDITION_NAME_LENGTH] for condition in conditions]
    return learning_curves.build_wide_grid(rows, row_titles)


def _build_curve_figures(task: TaskResults, conditions: list[ConditionResults]) -> list[Figure]:
    """Return figures of the first `MAX_PANEL_ROW_COUNT` of `conditions`, with `PANEL_ROWS_PER_FIGURE` in each."""
    note = f"{learning_curves.BANDS_NOTE} Training curves average over a tenth of the episodes."
    if len(conditions) > MAX_PANEL_ROW_COUNT:
        note += f" Only {MAX_PANEL_ROW_COUNT} of {len(conditions)} conditions are drawn: select others with --where."
    figures = []
    for number, start in enumerate(range(0, min(len(conditions), MAX_PANEL_ROW_COUNT), PANEL_ROWS_PER_FIGURE), 1):
        batch = conditions[start : start + PANEL_ROWS_PER_FIGURE]
        baselines = [baseline for condition in batch for baseline, _ in _list_baselines(task, condition)]
        name, title = f"curves_{task.slug}_{number}", f"Each condition's curves: {task.name}"
        if len(conditions) > PANEL_ROWS_PER_FIGURE:
            title += f", part {number}"
        build_panels = functools.partial(_build_curve_grid, task, batch)
        figures.append(Figure(name, title, build_panels, note, batch + baselines, is_expanded=False))
    return figures
