"""Matching of methods across tasks.

Widths, settings and budgets may be specific to a task. A method is therefore identified by one agent, and by the
settings in which its condition differs from the other conditions on the same task.
"""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field

from grouplearn.report import labels
from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.curves import Series
from grouplearn.report.data.task_results import TaskResults, format_agent_label, has_alternating_agents
from grouplearn.settings import Budget
from grouplearn.store.condition_names import build_columns_with_groups, find_differing_settings

ANY_ROSTER = ""
KeysByRoster = dict[str, list[str]]
"""The keys of the settings that identify a method, by roster, or under ANY_ROSTER if no task has several rosters."""


@dataclass
class TaskSuite:
    """Methods and tasks such that every method has finished runs on every task."""

    tasks: list[TaskResults]
    methods: dict[str, list[Series]]  # by method label: one series per task
    exclusion_notes: list[str] = field(default_factory=list)  # sentences that name the excluded tasks and methods

    @property
    def baselines(self) -> dict[str, str]:
        """The label of each method's baseline, for the methods whose baseline is the same method on every task."""
        method_labels = {series: label for label, method_series in self.methods.items() for series in method_series}
        baselines = {}
        for label, method_series in self.methods.items():
            task_baselines = [
                task.baseline_pairs.get(series) for task, series in zip(self.tasks, method_series, strict=True)
            ]
            baseline_label, *other_labels = {method_labels.get(series) if series else None for series in task_baselines}
            if baseline_label and not other_labels:
                baselines[label] = baseline_label
        return baselines

    @property
    def paired_methods(self) -> set[str]:
        """The labels of the methods whose baseline is another agent of the same runs, on every task."""
        return {
            label
            for label in self.baselines
            if all(series in task.paired_series for task, series in zip(self.tasks, self.methods[label], strict=True))
        }

    @property
    def series_by_task(self) -> list[tuple[Series, ...]]:
        """For each task, one series per method."""
        return list(zip(*self.methods.values(), strict=True))

    @property
    def conditions(self) -> list[ConditionResults]:
        """The condition of each series, with repeats."""
        return [series.condition for method_series in self.methods.values() for series in method_series]


def find_task_suite(all_tasks: list[TaskResults]) -> TaskSuite | None:
    """Return the largest suite within `all_tasks`, or None if no two tasks have methods in common."""
    tasks = [_select_single_budget(task) for task in all_tasks]
    by_roster = any(task.has_multiple_rosters for task in tasks)  # otherwise the task determines the roster
    keys_by_task = [_find_varied_keys(task, by_roster) for task in tasks]
    # Also try without the settings that vary on only one task, so that such a sweep excludes only that task.
    suites = [
        _find_largest_suite(tasks, _select_common_keys(keys_by_task, min_task_count), by_roster)
        for min_task_count in (1, 2)
    ]
    suite = max(filter(None, suites), key=_compute_suite_rank, default=None)
    if suite is None:
        return None
    if excluded_tasks := [task.name for task in tasks if task not in suite.tasks]:
        suite.exclusion_notes.append(
            f"Excluded tasks that lack these conditions: {labels.format_list(excluded_tasks)}."
        )
    included_series = {series for method_series in suite.methods.values() for series in method_series}
    excluded_labels = dict.fromkeys(
        series.label for task in suite.tasks for series in task.series if series not in included_series
    )
    if excluded_labels:
        suite.exclusion_notes.append(
            f"Excluded conditions that were not run on every task: {'; '.join(excluded_labels)}."
        )
    if multi_budget_tasks := [task.name for task in suite.tasks if task not in all_tasks]:
        suite.exclusion_notes.append(
            f"Of several budgets on {labels.format_list(multi_budget_tasks)}, the one with the most conditions is "
            "used, or else the largest. To select another, use --where."
        )
    return suite


def _select_single_budget(task: TaskResults) -> TaskResults:
    """Restrict `task` to the training budget with the most conditions, or else the most steps.

    If budgets differ only between rosters, they belong to the study's design, and `task` itself is returned.
    """
    if not any(key.startswith("train.") for keys in _find_varied_keys(task, by_roster=True).values() for key in keys):
        return task
    by_budget: dict[Budget, list[ConditionResults]] = {}
    for condition in task.conditions:
        if condition.finished_runs:
            by_budget.setdefault(condition.settings.train, []).append(condition)
    return task.select_conditions(
        max(by_budget.values(), key=lambda group: (len(group), group[0].get_metric_values("env_steps").mean()))
    )


def _format_roster(condition: ConditionResults) -> str:
    """Return the roster of `condition` in a form that does not depend on the number of agents that a task has.

    For simultaneous agents, 3xa8 becomes "all a8", and a8_2xa64 becomes "a8 and the rest a64".
    """
    if not condition.settings.is_simultaneous:
        return condition.labels["roster"]
    first_sizes, _, last_sizes = condition.labels["roster"].rpartition("_")
    last_size = re.sub(r"^\d+x", "", last_sizes)
    return f"{first_sizes} and the rest {last_size}" if first_sizes else f"all {last_size}"


def _find_varied_keys(task: TaskResults, by_roster: bool) -> KeysByRoster:
    """Return the keys that vary among the finished conditions of `task`: within each roster, if `by_roster`."""
    groups: dict[str, list[ConditionResults]] = {}
    for condition in task.conditions:
        if condition.finished_runs:
            groups.setdefault(_format_roster(condition) if by_roster else ANY_ROSTER, []).append(condition)
    varied_keys = {}
    for roster, conditions in groups.items():
        rows = find_differing_settings([condition.labeled_condition for condition in conditions])
        varied_keys[roster] = list(dict.fromkeys(key for row in rows for key in row if key != "roster"))
    return varied_keys


def _select_common_keys(keys_by_task: list[KeysByRoster], min_task_count: int) -> KeysByRoster:
    """Return the keys that vary on at least `min_task_count` tasks."""
    task_counts = Counter(
        (roster, key) for task_keys in keys_by_task for roster, keys in task_keys.items() for key in keys
    )
    common_keys: KeysByRoster = {}
    for (roster, key), task_count in task_counts.items():
        if task_count >= min_task_count:
            common_keys.setdefault(roster, []).append(key)
    return common_keys


def _format_method_label(series: Series, keys: KeysByRoster, by_roster: bool, has_groups: bool) -> str:
    """Return a label for `series` that is equal on every task, from its agent and its values of `keys`."""
    _, condition, agent = series
    phrases = []
    if by_roster and condition.settings.is_simultaneous:
        phrases.append(_format_roster(condition))
    elif by_roster or has_alternating_agents(condition):
        phrases.append(format_agent_label(condition, agent, has_groups))
    settings = build_columns_with_groups(condition.labeled_condition) | condition.expanded_columns
    for key in keys.get(_format_roster(condition) if by_roster else ANY_ROSTER, []):
        value = settings.get(key, "")
        if key.startswith("agents.") and key.endswith(".weights"):  # the saved weights are specific to a task
            value = "pretrained" if value else ""
        if value != "":
            phrases.append(labels.format_label(key, value))
    return ", ".join(phrases) or ("this team" if condition.settings.is_simultaneous else "this agent")


def _find_largest_suite(tasks: list[TaskResults], keys: KeysByRoster, by_roster: bool) -> TaskSuite | None:
    """Return the highest-ranked suite within `tasks` when methods are identified by `keys`, or None."""
    has_groups = any(task.has_groups for task in tasks)
    methods: dict[TaskResults, dict[str, Series]] = {}
    for task in tasks:
        method_labels = [_format_method_label(series, keys, by_roster, has_groups) for series in task.series]
        methods[task] = {
            label: series
            for label, series in zip(method_labels, task.series, strict=True)
            if method_labels.count(label) == 1
        }
    pairwise_intersections = (
        tuple(label for label in first if label in second)
        for first, second in itertools.combinations(methods.values(), 2)
    )
    suites = []
    for common_labels in filter(None, dict.fromkeys(pairwise_intersections)):
        suite_tasks = [task for task in tasks if methods[task].keys() >= set(common_labels)]
        suite_methods = {label: [methods[task][label] for task in suite_tasks] for label in common_labels}
        suites.append(TaskSuite(suite_tasks, suite_methods))
    best_suite = max(suites, key=_compute_suite_rank, default=None)
    # A single common method is a coincidence, not a multi-task study, if any task also has other methods.
    if best_suite and len(best_suite.methods) == 1 and any(len(task.series) > 1 for task in tasks):
        return None
    return best_suite


def _compute_suite_rank(suite: TaskSuite) -> tuple[bool, bool, int]:
    """Return a sort key that prefers a suite with baselines, then one with several methods, then more series."""
    return bool(suite.baselines), len(suite.methods) > 1, len(suite.methods) * len(suite.tasks)
