"""The conditions on one task: the settings in which they differ, their names, their order and their baselines."""

import copy
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from grouplearn.config.filters import Filter
from grouplearn.report import labels
from grouplearn.report.data.baselines import (
    Baselines,
    can_be_baseline,
    find_default_baselines,
    find_named_baselines,
    find_solo_baselines,
    find_team_baselines,
    is_solo,
    is_task_option,
    matches_baseline_filter,
)
from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.curves import Series
from grouplearn.store.condition_names import (
    CONFIG_GROUPS,
    build_names_within_task,
    build_task_names,
    collect_per_agent_keys,
    find_differing_settings,
    find_varying_keys,
    format_override,
    format_value,
)
from grouplearn.store.conditions import SettingColumns
from grouplearn.utils.formatting import build_natural_sort_key

SettingCells = dict[str, str]
"""Formatted values by setting key, with "" where a condition lacks the setting."""


class TaskResults:
    """The conditions whose scores are comparable: those with one task, one protocol and one score measure."""

    def __init__(self, name: str, slug: str, conditions: list[ConditionResults], baseline_filter: Filter) -> None:
        """Sort and name `conditions`, whose baselines are selected by `baseline_filter`, from --baseline.

        The task is displayed as `name`, and its filenames contain `slug`.
        """
        self.name, self.slug, self._baseline_filter = name, slug, baseline_filter
        self.setting_rows = _build_setting_rows(conditions)
        self.conditions = list(self.setting_rows)
        self.score_label = f"episode {conditions[0].columns['eval.measure']}"
        names, self.common_settings = build_names_within_task(
            [condition.labeled_condition for condition in self.conditions], labels.format_label
        )
        self.condition_names = dict(zip(self.conditions, names, strict=True))
        self.has_groups = any(map(has_alternating_agents, conditions))
        self.has_teams = all(condition.settings.is_simultaneous for condition in conditions)
        self._has_joint_voters = any(other.settings.is_voting and other.settings.is_joint for other in conditions)
        self.has_named_baseline = bool(baseline_filter)

    def select_conditions(self, conditions: Iterable[ConditionResults], name: str = "") -> "TaskResults":
        """Return this task with only `conditions`, renamed to `name` unless that is empty."""
        return TaskResults(name or self.name, self.slug, list(conditions), self._baseline_filter)

    def select_series(self, series: list[Series]) -> "TaskResults":
        """Return a copy of this task for plotting `series`, such as those of one agent of each team."""
        task = copy.copy(self)
        task.series = series
        return task

    @cached_property
    def _solo_baselines(self) -> Baselines:
        if self._baseline_filter or any(condition.settings.is_simultaneous for condition in self.conditions):
            return {}
        return find_solo_baselines(self.conditions)

    @property
    def has_solo_baselines(self) -> bool:
        """Whether agents in groups are compared with their solo runs."""
        return bool(self._solo_baselines)

    @cached_property
    def baselines(self) -> Baselines:
        """The baselines from --baseline, or else from independent learners, solo runs or the default conditions."""
        if self._baseline_filter:
            return find_named_baselines(self.conditions, self._baseline_filter)
        if self.has_teams:
            return find_team_baselines(self.conditions)
        return self._solo_baselines or find_default_baselines(self.conditions)

    def is_missing_baseline(self, condition: ConditionResults, agent: str) -> bool:
        """Return whether `agent` of `condition` has no baseline, although it is not a possible baseline itself."""
        if (condition, agent) in self.baselines:
            return False
        if self._baseline_filter:
            return not (
                can_be_baseline(condition, self._baseline_filter)
                and matches_baseline_filter(condition, agent, self._baseline_filter)
            )
        return self.has_solo_baselines and len(condition.settings.agent_names) > 1

    @cached_property
    def series(self) -> list[Series]:
        """A series for each agent with finished runs. Each baseline directly precedes those compared with it."""
        agents = _list_finished_agents(self.conditions)
        indices = {agent: index for index, agent in enumerate(agents)}
        agents.sort(key=lambda agent: (indices[self.baselines.get(agent) or agent], agent in self.baselines))
        series_labels = [self._format_series_label(*agent, include_partners=True) for agent in agents]
        if len(set(series_labels)) < len(series_labels):
            series_labels = [self._format_series_label(*agent, include_partners=False) for agent in agents]
        return [Series(label, *agent) for label, agent in zip(series_labels, agents, strict=True)]

    @cached_property
    def baseline_pairs(self) -> dict[Series, Series]:
        """The baseline of each series that has one."""
        by_agent = {(series.condition, series.agent): series for series in self.series}
        return {series: by_agent[self.baselines[key]] for key, series in by_agent.items() if key in self.baselines}

    @cached_property
    def paired_series(self) -> set[Series]:
        """The series whose baseline is another agent of the same runs."""
        return {series for series, baseline in self.baseline_pairs.items() if series.condition is baseline.condition}

    @property
    def varied_keys(self) -> list[str]:
        """The keys of the settings in which the conditions differ."""
        return [key for key in self.setting_rows[self.conditions[0]] if key != "roster" or self.has_multiple_rosters]

    @cached_property
    def has_multiple_rosters(self) -> bool:
        """Whether the conditions differ in their rosters."""
        return len({condition.labels["roster"] for condition in self.conditions}) > 1

    def _format_series_label(self, condition: ConditionResults, agent: str, include_partners: bool) -> str:
        """Label `agent` of `condition`: in a group, as "a16 with a64" if `include_partners`, else "a16 in a64_a16"."""
        roster = condition.labels["roster"]
        settings_suffix = self.condition_names[condition].removeprefix(roster)
        if not include_partners and has_alternating_agents(condition):
            return f"{agent} in {roster}{settings_suffix}"
        if self._has_joint_voters and is_solo(condition):  # otherwise only incidental settings would identify it
            return f"{roster} without voters{settings_suffix}"
        if settings_suffix and not self.has_multiple_rosters and not self.has_groups:
            return settings_suffix.removeprefix(", ")
        return format_agent_label(condition, agent, self.has_groups) + settings_suffix


def has_alternating_agents(condition: ConditionResults) -> bool:
    """Return whether `condition` has several agents that alternate by episode."""
    return len(condition.settings.agent_names) > 1 and not condition.settings.is_simultaneous


def _list_finished_agents(conditions: Iterable[ConditionResults]) -> list[tuple[ConditionResults, str]]:
    """Return (condition, agent) for the first agent of each agent group, in the `conditions` with finished runs."""
    return [
        (condition, agent) for condition in conditions if condition.finished_runs for agent in condition.agent_groups
    ]


def _format_setting_cells(settings: SettingColumns, keys: list[str]) -> SettingCells:
    return {key: format_value(settings.get(key, "")) for key in keys}


def _build_setting_rows(conditions: list[ConditionResults]) -> dict[ConditionResults, SettingCells]:
    """Return the roster and the differing settings of each of `conditions`, in natural sort order of those cells."""
    differing_settings = find_differing_settings([condition.labeled_condition for condition in conditions])
    keys = sorted(
        dict.fromkeys(key for settings in differing_settings for key in settings),
        key=lambda key: (key not in CONFIG_GROUPS, key.startswith("agents.")),
    )
    rows = zip(conditions, (_format_setting_cells(settings, keys) for settings in differing_settings), strict=True)
    return dict(sorted(rows, key=lambda item: [build_natural_sort_key(cell) for cell in item[1].values()]))


def build_agent_rows(
    setting_rows: dict[ConditionResults, SettingCells],
) -> list[tuple[SettingCells, ConditionResults, str]]:
    """Return (cells, condition, agent) for each agent with finished runs in the conditions of `setting_rows`.

    The cells add the agent's name, and the settings that differ between agents but not between conditions.
    """
    agents = _list_finished_agents(setting_rows)
    existing_keys = {key.split(".", 2)[2] for row in setting_rows.values() for key in row if key.startswith("agents.")}
    per_agent_keys = collect_per_agent_keys([condition.settings for condition in setting_rows])
    varying_keys = find_varying_keys([condition.agent_columns[agent] for condition, agent in agents], per_agent_keys)
    new_keys = [key for key in varying_keys if key not in existing_keys]
    rows = []
    for condition, agent in agents:
        agent_cells = {"Agent": agent} | _format_setting_cells(condition.agent_columns[agent], new_keys)
        rows.append((setting_rows[condition] | agent_cells, condition, agent))
    return rows


def format_agent_label(condition: ConditionResults, agent: str, has_groups: bool) -> str:
    """Label `agent` of `condition` as "a16 with a64". A solo agent is "a16 alone" if the study `has_groups`."""
    if condition.settings.is_simultaneous:
        return condition.labels["roster"]
    if partners := [name for name in condition.settings.agent_names if name != agent]:
        return f"{agent} with {labels.format_list(partners, max_count=3)}"
    return f"{condition.labels['roster']} alone" if has_groups else condition.labels["roster"]


def group_by_task(conditions: Iterable[ConditionResults], baseline_filter: Filter) -> list[TaskResults]:
    """Group `conditions` by task, protocol and score measure, sorted by name. `baseline_filter` is --baseline."""
    groups: dict[tuple[str, str, str], list[ConditionResults]] = {}
    for condition in conditions:
        key = condition.labels["task"], condition.labels["protocol"], condition.columns["eval.measure"]
        groups.setdefault(key, []).append(condition)
    names = build_task_names([group[0].labels for group in groups.values()])
    tasks, slug_counts = [], Counter[str]()
    for name, ((task, protocol, measure), group) in zip(names, groups.items(), strict=True):
        slug = re.sub(r"\W+", "_", f"{task}_{protocol}", flags=re.ASCII).lower()
        slug_counts[slug] += 1
        if slug_counts[slug] > 1:
            slug += f"_{slug_counts[slug]}"
        unique_name = f"{name}, by {measure}" if names.count(name) > 1 else name
        tasks.append(TaskResults(unique_name, slug, group, baseline_filter))
    return sorted(tasks, key=lambda task: task.name.lower())


def assign_file_slugs(tasks: list[TaskResults]) -> dict[TaskResults, str]:
    """Split `tasks` by environment options, and return each part with a unique slug for its filenames."""
    slugs: dict[TaskResults, str] = {}
    for task in tasks:
        parts = split_by_env_options(task)
        slugs |= {
            part: f"{task.slug}_env{number}" if len(parts) > 1 else task.slug for number, part in enumerate(parts, 1)
        }
    return slugs


def split_by_env_options(task: TaskResults) -> list[TaskResults]:
    """Split `task` into one task per combination of environment options, such as a map.

    It is not split if --baseline compares across combinations, or if any combination has only one condition. The
    latter does not apply to simultaneous agents, whose options set the number of agents and so the scale of returns.
    """
    keys = [key for key in task.varied_keys if is_task_option(key)]
    names = {
        condition: " ".join(
            [task.name, *(format_override(key.rpartition(".")[2], row[key]) for key in keys if row[key])]
        )
        for condition, row in task.setting_rows.items()
    }
    name_counts = Counter(names.values())
    has_baseline_across_options = task.has_named_baseline and any(
        names[condition] != names[baseline] for (condition, _), (baseline, _) in task.baselines.items()
    )
    has_single_condition = min(name_counts.values()) == 1 and not task.has_teams
    if len(name_counts) == 1 or has_single_condition or has_baseline_across_options:
        return [task]
    return [
        task.select_conditions((condition for condition in names if names[condition] == name), name)
        for name in name_counts
    ]
