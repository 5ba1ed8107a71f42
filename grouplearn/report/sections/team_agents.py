"""The section on the individual agents of simultaneous teams.

Each comparison is between one agent and the agent of the same name in other runs. A run therefore contributes one value
to a sample, and its agents are never pooled.
"""

import functools
import json
from dataclasses import replace

from grouplearn.report import comparisons
from grouplearn.report.comparisons import Comparison
from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.curves import Series
from grouplearn.report.data.task_results import TaskResults, assign_file_slugs
from grouplearn.report.model import WELCH_COLUMN, Figure, Panel, PanelGrid, Row, Section, Table
from grouplearn.report.plots import shared_axes
from grouplearn.report.stats import estimates
from grouplearn.utils.formatting import format_count

MAX_EXPANDED_ROWS = 40
MAX_PANEL_COUNT, COLUMN_COUNT = 6, 3
SAMPLE_NOTE = (
    "An agent's score is its own mean greedy {} after training. Each run gives one value per agent, and brackets are "
    "95% intervals over seeds. The rows of one condition come from the same runs, so they are not independent evidence."
)


def build_agents_section(tasks: list[TaskResults]) -> Section:
    """Return the scores and curves of each simultaneous agent in `tasks`. It has no items if there is none."""
    slugs = {task: slug for task, slug in assign_file_slugs(tasks).items() if task.has_teams and task.series}
    section = Section("Each agent")
    for task, slug in slugs.items():
        tables = [_build_score_table(task, slug), _build_teammates_table(task, slug)]
        for table in tables:
            table.is_expanded = len(table.rows) <= MAX_EXPANDED_ROWS
            table.is_page_only = len(slugs) > 1
        section.items += [_build_curve_figure(task, slug), *tables]
    return section


def _list_agent_names(task: TaskResults) -> list[str]:
    return list(dict.fromkeys(name for series in task.series for name in series.condition.settings.agent_names))


def _select_teams(task: TaskResults, agent: str) -> list[Series]:
    """Return the teams of `task` that have an agent named `agent`."""
    return [team for team in task.series if agent in team.condition.settings.agent_names]


def _format_size(condition: ConditionResults, agent: str) -> str:
    """Return the roster entry of `agent` in `condition`, such as a64."""
    return replace(condition.settings.roster, names=()).base_names[condition.settings.agent_names.index(agent)]


def _compare_agent(agent: str, team: Series, baseline: Series | None, is_baseline: bool = False) -> Comparison:
    """Return the row of `agent` in `team`, compared with the same agent in `baseline` if there is one."""
    condition = team.condition
    scores = condition.get_metric_values("score", agent)
    cells: Row = {
        "Agent": agent,
        "Condition": team.label,
        "Size": _format_size(condition, agent),
        "Runs": len(scores),
        "Score": estimates.estimate_mean(scores),
        **comparisons.build_identity_cells(team._replace(agent=agent)),
        **dict.fromkeys(["Against", "Difference", WELCH_COLUMN, "p (Holm)"]),
        "Verdict": "baseline" if is_baseline else None,
    }
    if baseline is None:
        return Comparison(cells)
    test = estimates.estimate_difference(scores, baseline.condition.get_metric_values("score", agent))
    cells |= {"Against": baseline.label, "Difference": test.estimate}
    return Comparison(cells, test, [condition], [baseline.condition])


def _build_score_table(task: TaskResults, slug: str) -> Table:
    """Return each agent's score in each team of `task`, against the team's baseline. Its filenames contain `slug`."""
    table_comparisons = []
    for agent in _list_agent_names(task):
        teams = _select_teams(task, agent)
        pairs = {team: baseline for team in teams if (baseline := task.baseline_pairs.get(team)) in teams}
        table_comparisons += [_compare_agent(agent, team, pairs.get(team), team in pairs.values()) for team in teams]
    note = SAMPLE_NOTE.format(task.score_label)
    if task.baseline_pairs:
        note += f" {comparisons.describe_baselines([task])} {comparisons.VERDICT_NOTE}"
    return Table(
        f"agents_{slug}",
        f"Each agent's score on {task.name}",
        comparisons.build_comparison_rows(table_comparisons),
        note,
        [team.condition for team in task.series],
        csv_only_columns=("Roster", "Condition id", "Against"),
        is_grouped=True,
    )


def _serialize_settings_without_sizes(condition: ConditionResults) -> str:
    columns = {key: value for key, value in condition.expanded_columns.items() if not key.startswith("roster.")}
    return json.dumps(columns, sort_keys=True)


def _build_teammates_table(task: TaskResults, slug: str) -> Table:
    """Return each agent of a mixed roster in `task`, against itself among teammates of its own size.

    All other settings of the two conditions are equal. The table's filenames contain `slug`.
    """
    settings = {team: _serialize_settings_without_sizes(team.condition) for team in task.series}
    uniform_teams, mixed_teams = {}, []
    for team in task.series:
        sizes = set(replace(team.condition.settings.roster, names=()).base_names)
        if len(sizes) == 1:
            uniform_teams[settings[team], sizes.pop()] = team
        else:
            mixed_teams.append(team)
    table_comparisons = [
        _compare_agent(agent, team, baseline)
        for agent in _list_agent_names(task)
        for team in mixed_teams
        if agent in team.condition.settings.agent_names
        and (baseline := uniform_teams.get((settings[team], _format_size(team.condition, agent))))
    ]
    return Table(
        f"teammates_{slug}",
        f"The effect of teammates of other sizes on {task.name}",
        comparisons.build_comparison_rows(table_comparisons),
        "Each agent of a mixed roster is compared with the same agent in a team whose agents all have its size, with "
        f"all other settings equal. {SAMPLE_NOTE.format(task.score_label)} {comparisons.VERDICT_NOTE}",
        [condition for row in table_comparisons for condition in (*row.conditions, *row.baseline_conditions)],
        csv_only_columns=("Roster", "Condition id"),
        is_grouped=True,
    )


def _build_curve_figure(task: TaskResults, slug: str) -> Figure:
    """Return a figure with a panel of learning curves for each agent of `task`. Its filenames contain `slug`."""
    agent_names, teams = _list_agent_names(task), task.series[: shared_axes.MAX_LINE_COUNT]
    baseline_labels = {
        team.label: baseline.label if (baseline := task.baseline_pairs.get(team)) else None for team in teams
    }
    drawn_names = [name for name in agent_names if not set(_select_teams(task, name)).isdisjoint(teams)]
    drawn_names = drawn_names[:MAX_PANEL_COUNT]
    note = shared_axes.format_curve_note([task])
    if len(drawn_names) < len(agent_names):
        note += f" Only {len(drawn_names)} of {format_count(len(agent_names), 'agent')} are drawn. The table has all."
    if len(teams) < len(task.series):
        note += f" Only the first {len(teams)} conditions are drawn: select others with --where."
    return Figure(
        f"agents_{slug}",
        f"Each agent's learning curve on {task.name}",
        functools.partial(_build_curve_grid, task, drawn_names, baseline_labels),
        note,
        [team.condition for team in teams],
        extra_inputs=baseline_labels,
    )


def _build_curve_grid(task: TaskResults, agent_names: list[str], baseline_labels: dict[str, str | None]) -> PanelGrid:
    """Return a panel for each of `agent_names`, with its curve in those teams of `task` that `baseline_labels` has."""
    panels: list[Panel] = []
    for agent in agent_names:
        series = [team._replace(agent=agent) for team in _select_teams(task, agent) if team.label in baseline_labels]
        panels.append(shared_axes.build_learning_panel(task.select_series(series), agent))
    rows = [panels[start : start + COLUMN_COUNT] for start in range(0, len(panels), COLUMN_COUNT)]
    return PanelGrid(rows, baseline_labels, has_shared_scale=False)  # adversaries' returns may have opposite signs
