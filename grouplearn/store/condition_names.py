"""Finds the settings in which conditions differ, and builds a unique display name for each condition from them."""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from grouplearn.envs.variants import list_variant_labels
from grouplearn.settings import Condition, SavedAgent
from grouplearn.store import layout
from grouplearn.store.conditions import (
    SettingColumns,
    build_columns_by_agent,
    build_condition_columns,
    find_per_agent_keys,
)
from grouplearn.store.labels import ABSENT_JOINT_LABELS
from grouplearn.utils.formatting import format_count, format_override_value

CONFIG_GROUPS = (
    *("roster", "selector", "algorithm", "epsilon", "sharing", "network", "decision", "solved", "callback"),
    *ABSENT_JOINT_LABELS,
)
LABELED_GROUPS = ("roster", "selector", "epsilon", "sharing")  # the config groups whose option is a stored label
# Each key is null or unused, depending on the setting that it maps to.
ENABLING_SETTINGS = {
    "replay.beta_steps": "replay.prioritized",
    "replay.capacity": "dataset",
    "replay.warmup": "dataset",
}
MAX_VARIANTS_LENGTH = 40  # characters; a longer list of environment variants is abbreviated
MAX_EXPLICIT_SETTINGS = 2  # if more settings vary, a name omits the values that most conditions have

SettingFormatter = Callable[[str, object], str]
"""Returns the display text for a setting's key and value."""


class LabeledCondition(NamedTuple):
    """A condition with its labels, as `build_labels` returns them."""

    condition: Condition
    labels: dict[str, str]
    overrides: Sequence[str] = ()  # those that requested the condition, if known


class ConditionNames(NamedTuple):
    """The display names of one task's conditions."""

    names: list[str]  # in the order of the conditions
    common_settings: list[str]  # the formatted settings that apply unless a name gives another value


def format_value(value: object) -> str:
    """Return a setting's `value` as display text: a string unchanged, and any other value in the override grammar."""
    return value if isinstance(value, str) else format_override_value(value)


def format_override(key: str, value: object) -> str:
    """Return `key` and `value` as KEY=VALUE."""
    return f"{key}={format_value(value)}"


def find_differing_settings(conditions: Sequence[LabeledCondition]) -> list[SettingColumns]:
    """Return one row for each of `conditions`, with its roster and the config groups and settings that vary.

    Every row has the same keys in the same order, except for keys that its condition lacks. A setting that differs
    between the agents of any condition appears as agents.NAME.KEY.
    """
    per_agent_keys = collect_per_agent_keys([labeled.condition for labeled in conditions])
    full_rows = [build_columns_with_groups(labeled) for labeled in conditions]
    # An absent selector or decision rule follows from the roster and the sharing rule, so it does not count as a value.
    groups = [
        group for group in CONFIG_GROUPS if group == "roster" or len({row[group] for row in full_rows} - {""}) > 1
    ]
    setting_keys = {key for row in full_rows for key in row if not key.startswith("agents.")} - set(CONFIG_GROUPS)
    keys = [key for key in [*groups, *find_varying_keys(full_rows, setting_keys)] if key not in per_agent_keys]
    rows = [{key: row[key] for key in keys if key in row} for row in full_rows]

    agent_tables = [build_columns_by_agent(labeled.condition) if per_agent_keys else {} for labeled in conditions]
    for agent in dict.fromkeys(agent for table in agent_tables for agent in table):
        rows_with_agent = [(row, table[agent]) for row, table in zip(rows, agent_tables, strict=True) if agent in table]
        for key in find_varying_keys([agent_columns for _, agent_columns in rows_with_agent], per_agent_keys):
            for row, agent_columns in rows_with_agent:
                if key in agent_columns:
                    row[f"agents.{agent}.{key}"] = agent_columns[key]
    return rows


def collect_per_agent_keys(conditions: Sequence[Condition]) -> set[str]:
    """Return the keys whose values differ between the agents of at least one of `conditions`."""
    return {key for condition in conditions for _, key in find_per_agent_keys(condition)}


def find_varying_keys(rows: Sequence[SettingColumns], candidate_keys: set[str]) -> list[str]:
    """Return those of `candidate_keys` whose values differ between `rows`, in order of first appearance.

    A component's option counts only if it differs between rows with the same component, because the component's name
    implies any other difference. The same holds for the keys of ENABLING_SETTINGS.
    """
    varying_keys = []
    for key in dict.fromkeys(key for row in rows for key in row if key in candidate_keys):
        parent_key = ENABLING_SETTINGS.get(key) or key.partition(".")[0]
        parent_values = [row.get(parent_key) if parent_key != key else None for row in rows]
        values = [repr(row[key]) if key in row else "" for row in rows]
        if len(set(zip(parent_values, values, strict=True))) > len(set(parent_values)):
            varying_keys.append(key)
    return varying_keys


def build_columns_with_groups(labeled: LabeledCondition) -> SettingColumns:
    """Return every setting of the condition `labeled`, and each config group's option, or "" if it has none."""
    columns = build_condition_columns(labeled.condition)
    for group in CONFIG_GROUPS:
        default = ({"solved": "never", "callback": "none"} | ABSENT_JOINT_LABELS).get(group, "")
        option = columns.get(f"{group}.kind") or columns.get(f"{group}._target_", default)
        columns[group] = labeled.labels[group] if group in LABELED_GROUPS else option
    columns["dataset"] = labeled.condition.dataset
    columns["eval.env_overrides"] = _format_variants(labeled.condition)
    if labeled.condition.dataset:  # these follow from the dataset, and so distinguish no conditions
        columns = {key: value for key, value in columns.items() if not key.startswith(("selector.", "epsilon."))}
        columns |= dict.fromkeys(("selector", "epsilon", "solved"), "")
        del columns["replay.capacity"], columns["replay.warmup"]
    return columns


def _format_variants(condition: Condition) -> str:
    """Return the labels of the environment variants of `condition` or, if they are long, their count and a checksum."""
    variant_labels = list_variant_labels(condition)
    text = f"[{'; '.join(variant_labels)}]"
    # The label of a user's maze gives only its size, so two different mazes may have the same one.
    if len(text) <= MAX_VARIANTS_LENGTH and "layout=own" not in text:
        return text
    checksum = zlib.crc32(repr(condition.eval.env_overrides).encode())
    return f"[{format_count(len(variant_labels), 'variant')} {checksum:08x}]"


def build_condition_names(
    conditions: Sequence[LabeledCondition], format_setting: SettingFormatter = format_override
) -> list[str]:
    """Return a unique name for each of `conditions`, with the settings that vary formatted by `format_setting`.

    If there are several tasks, a name starts with its task, and omits settings that differ only between tasks.
    """
    indices_by_task: dict[str, list[int]] = {}
    for index, task in enumerate(build_task_names([labeled.labels for labeled in conditions])):
        indices_by_task.setdefault(task, []).append(index)
    names = {}
    for task, indices in indices_by_task.items():
        names_within_task = build_names_within_task([conditions[index] for index in indices], format_setting).names
        for index, name in zip(indices, names_within_task, strict=True):
            names[index] = f"{task}: {name}" if len(indices_by_task) > 1 else name
    return [names[index] for index in range(len(conditions))]


def build_task_names(condition_labels: Sequence[dict[str, str]]) -> list[str]:
    """Return the task name for each of `condition_labels`. It includes the protocol if the task occurs with several."""
    pairs = [(labels["task"], labels["protocol"]) for labels in condition_labels]
    protocol_counts = Counter(task for task, _ in set(pairs))
    return [f"{task} ({protocol} protocol)" if protocol_counts[task] > 1 else task for task, protocol in pairs]


def build_names_within_task(
    conditions: Sequence[LabeledCondition], format_setting: SettingFormatter = format_override
) -> ConditionNames:
    """Return a unique name for each of `conditions`, which share a task, and the common settings that names omit.

    A name lists the roster, any pretrained or frozen agents, and the varying settings as `format_setting` formats them.
    """
    rows = [
        _select_name_settings(labeled, row)
        for labeled, row in zip(conditions, find_differing_settings(conditions), strict=True)
    ]
    common_values = _find_most_common_values(rows)
    weight_descriptions = _describe_initial_weights(conditions)

    def build_name(index: int, should_omit: Callable[[str, object], bool]) -> str:
        settings = [format_setting(key, value) for key, value in rows[index].items() if not should_omit(key, value)]
        return ", ".join([conditions[index].labels["roster"], *weight_descriptions[index], *settings])

    def is_common(key: str, value: object) -> bool:
        return key in common_values and common_values[key] == value

    def is_common_or_unused_budget(key: str, value: object) -> bool:
        return is_common(key, value) or (value is None and key.startswith("train."))

    # Each fallback gives a longer name than the previous one, and applies only to names that are still duplicates.
    fallbacks: list[Callable[[int], str]] = [
        lambda index: build_name(index, is_common),
        lambda index: build_name(index, lambda key, value: False),
        lambda index: f"{names[index]} #{index + 1}",
    ]
    names = [build_name(index, is_common_or_unused_budget) for index in range(len(rows))]
    for build_longer_name in fallbacks:
        name_counts = Counter(names)
        names = [build_longer_name(index) if name_counts[name] > 1 else name for index, name in enumerate(names)]
    common_settings = [format_setting(key, value) for key, value in common_values.items() if value is not None]
    return ConditionNames(names, common_settings)


def _select_name_settings(labeled: LabeledCondition, row: SettingColumns) -> SettingColumns:
    """Return `row` without the roster and initial weights, which every name has, or a solo agent's default sharing.

    It also omits the absence of a mixer and of messages, where neither can apply.
    """
    can_be_joint = labeled.condition.is_simultaneous or labeled.condition.is_voting
    is_solo_with_default_sharing = len(labeled.condition.agent_names) == 1 and row.get("sharing") == "shared"
    return {
        key: value
        for key, value in row.items()
        if key != "roster"
        and value != ""
        and (can_be_joint or key not in ABSENT_JOINT_LABELS)
        and not (key == "sharing" and is_solo_with_default_sharing)
        and not re.fullmatch(r"agents\.[^.]+\.(weights|frozen)", key)
    }


def _find_most_common_values(rows: list[SettingColumns]) -> SettingColumns:
    """Return each key's majority value in `rows`, if it has one. Return {} for up to MAX_EXPLICIT_SETTINGS keys."""
    keys = dict.fromkeys(key for row in rows for key in row)
    if len(keys) <= MAX_EXPLICIT_SETTINGS:
        return {}
    common_values = {}
    for key in keys:
        values = [row[key] for row in rows if key in row]
        ((most_common_repr, count),) = Counter(map(repr, values)).most_common(1)
        if count > len(values) / 2 and count > 1:
            common_values[key] = next(value for value in values if repr(value) == most_common_repr)
    # A solo agent's name omits sharing=shared, so any other common value would appear to apply to that agent too.
    if common_values.get("sharing") != "shared":
        common_values.pop("sharing", None)
    return common_values


def _describe_initial_weights(conditions: Sequence[LabeledCondition]) -> list[list[str]]:
    """Return, for each of `conditions`, a description of each agent that is pretrained or frozen."""
    agents_by_condition = [
        list(zip(labeled.condition.agent_names, labeled.condition.agent_settings, strict=True))
        for labeled in conditions
    ]
    sources = _describe_weight_sources(
        [settings.weights for agents in agents_by_condition for _, settings in agents if settings.weights]
    )
    descriptions_by_condition: list[list[str]] = [[] for _ in conditions]
    for descriptions, agents in zip(descriptions_by_condition, agents_by_condition, strict=True):
        for name, settings in agents:
            if saved_agent := settings.weights:
                saved_name = "" if saved_agent.agent == name else f" as {saved_agent.agent}"
                frozen = " and frozen" if settings.frozen else ""
                descriptions.append(f"{name} pretrained{saved_name}{sources[str(saved_agent)]}{frozen}")
            elif settings.frozen:
                descriptions.append(f"{name} untrained and frozen")
    return descriptions_by_condition


def _describe_weight_sources(saved_agents: Sequence[SavedAgent]) -> dict[str, str]:
    """Return, by agent id, the shortest suffix that distinguishes `saved_agents`: seed, directory or condition id."""

    def describe_seed(agent: SavedAgent) -> str:
        return "" if agent.seed is None else f" with seed {agent.seed}"

    def describe_directory(agent: SavedAgent) -> str:
        names = [
            name
            for name in PurePath(agent.path).parts
            if name != "runs" and not layout.RUN_NAME_PATTERN.fullmatch(name)
        ]
        return f"{describe_seed(agent)} in {names[-1] if names else agent.condition_id}"

    agents = {str(agent): agent for agent in saved_agents}
    for describe_source in (describe_seed, describe_directory):
        if len({(agent.agent, describe_source(agent)) for agent in agents.values()}) == len(agents):
            return {agent_id: describe_source(agent) for agent_id, agent in agents.items()}
    return {agent_id: f"{describe_seed(agent)} in condition {agent.condition_id}" for agent_id, agent in agents.items()}
