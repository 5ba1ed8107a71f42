"""Parses a stored condition into the current typed settings, and flattens settings into table columns.

Only built-in components are imported for this, never a plug-in that a run names.
"""

import dataclasses
import functools
import json
import re
from dataclasses import replace
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from grouplearn.plugins.registry import BUILT_IN_COMPONENTS, resolve_component
from grouplearn.settings import AGENT_SECTIONS, TEAM_NAME, AgentSettings, ComponentSpec, Condition
from grouplearn.state import flatten_dict
from grouplearn.store.labels import format_component_label
from grouplearn.utils.atomic_io import Json

UNKNOWN_KEY_ERROR_TYPE = "unexpected_keyword_argument"  # pydantic's error type
TRUSTED_PETTINGZOO_ID = re.compile(r"(mpe2|pettingzoo\.(atari|butterfly|classic|sisl))\.[a-z_]+_v\d+|\w+/[\w-]+")

SettingColumns = dict[str, Any]
"""Settings as JSON values, under their command-line keys, such as learner.lr."""


class UnknownSettingError(ValueError):
    """A stored condition has settings that this version lacks. The message lists their keys."""


@functools.cache
def _get_type_adapter() -> TypeAdapter[list[Condition]]:
    # The adapter is for a list because pydantic accepts no config for a bare dataclass.
    return TypeAdapter(list[Condition], config=ConfigDict(extra="forbid"))


def read_condition(stored: Json) -> Condition:
    """Parse `stored`, the `condition` entry of a run.json. Settings that are newer than the run get their defaults.

    Raise UnknownSettingError for a key that this version lacks, and ValidationError for any other invalid content.
    """
    try:
        condition = _apply_default_options(_get_type_adapter().validate_python([stored])[0])
    except ValidationError as error:
        locations = [detail["loc"][1:] for detail in error.errors() if detail["type"] == UNKNOWN_KEY_ERROR_TYPE]
        if locations:
            raise UnknownSettingError(", ".join(".".join(map(str, location)) for location in locations)) from None
        raise
    return replace(condition, per_agent=tuple(map(_apply_default_options, condition.per_agent)))


def _apply_default_options[Settings: (Condition, AgentSettings)](settings: Settings) -> Settings:
    """Return `settings` with a default for each option that one of its built-in components lacks."""
    components: dict[str, Any] = {
        group: ComponentSpec(component.kind, _fill_component_options(group, component))
        for group, component in vars(settings).items()
        if isinstance(component, ComponentSpec) and component.kind in BUILT_IN_COMPONENTS[group]
    }
    return replace(settings, **components)


def _fill_component_options(group: str, component: ComponentSpec) -> Json:
    """Return the options of `component`, a built-in of the config group `group`, with defaults for missing ones."""
    options, fields = dict(component.options), dataclasses.fields(resolve_component(group, component.kind))
    if unknown_names := options.keys() - {field.name for field in fields}:
        raise UnknownSettingError(", ".join(f"{group}.{name}" for name in sorted(unknown_names)))
    for field in fields:
        if field.metadata.get("same_results"):  # an option that affects no result is not part of a condition
            options.pop(field.name, None)
        elif field.default is not dataclasses.MISSING:
            options.setdefault(field.name, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            options.setdefault(field.name, field.default_factory())
    return options


def build_run_columns(condition: Condition) -> SettingColumns:
    """Return the settings of `condition` that apply to the whole run and cannot be set per agent."""
    sections = {name: value for name, value in vars(condition).items() if name not in (*AGENT_SECTIONS, "per_agent")}
    return _flatten_sections(sections)


def build_agent_columns(settings: AgentSettings) -> SettingColumns:
    """Return one agent's `settings` as columns, plus a column for each config group with its option's label."""
    columns = _flatten_sections({section: getattr(settings, section) for section in AGENT_SECTIONS})
    columns |= {
        group: format_component_label(group, component)
        for group, component in vars(settings).items()
        if isinstance(component, ComponentSpec)
    }
    return columns | {"weights": str(settings.weights or ""), "frozen": settings.frozen}


def build_columns_by_agent(condition: Condition) -> dict[str, SettingColumns]:
    """Return the setting columns of each agent of `condition`, by agent name."""
    return dict(zip(condition.agent_names, map(build_agent_columns, condition.agent_settings), strict=True))


def build_scored_columns(condition: Condition) -> dict[str, SettingColumns]:
    """Return the setting columns of each name in `condition.scored_names`.

    A team of simultaneous agents has the settings that are equal for all its agents.
    """
    columns_by_agent = build_columns_by_agent(condition)
    if not condition.is_simultaneous:
        return columns_by_agent
    first, *others = columns_by_agent.values()
    team_columns = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    return columns_by_agent | {TEAM_NAME: team_columns}


def build_condition_columns(condition: Condition) -> SettingColumns:
    """Return each setting of `condition` once: as KEY if it is equal for all agents, otherwise as agents.NAME.KEY."""
    columns_by_agent = build_columns_by_agent(condition)
    per_agent_keys = sorted(find_per_agent_keys(condition))
    excluded_keys = {*AGENT_SECTIONS, "weights", "frozen", *(key for _, key in per_agent_keys)}
    first_agent_columns = columns_by_agent[condition.agent_names[0]]
    return (
        build_run_columns(condition)
        | {key: value for key, value in first_agent_columns.items() if key not in excluded_keys}
        | {f"agents.{agent}.{key}": columns_by_agent[agent][key] for agent, key in per_agent_keys}
    )


def find_per_agent_keys(condition: Condition) -> set[tuple[str, str]]:
    """Return (agent name, key) for each setting that differs between the agents of `condition`.

    `weights` and `frozen` exist only per agent, so they are included whenever an agent sets them.
    """
    rows = [build_agent_columns(settings) for settings in condition.per_agent]
    keys = {key for row in rows for key in row if any(other_row.get(key) != row[key] for other_row in rows)}
    keys |= {key for row in rows for key in ("weights", "frozen") if row[key]}
    return {(agent, key) for agent, row in zip(condition.agent_names, rows, strict=False) for key in keys & row.keys()}


def _flatten_sections(sections: dict[str, object]) -> SettingColumns:
    """Return the fields of `sections`, which are dataclasses and components by name, under dotted keys."""
    columns: SettingColumns = {}
    for name, section in sections.items():
        if isinstance(section, ComponentSpec):
            columns |= flatten_dict({"_target_" if section.is_plugin else "kind": section.kind} | section.options, name)
        elif isinstance(section, str | bool):  # a top-level key, such as the dataset's id
            columns[name] = section
        elif section is not None:  # an absent component has no keys
            columns |= flatten_dict(vars(section), name)
    return dict(json.loads(json.dumps(columns, default=str)))


def list_env_imports(env: ComponentSpec) -> list[str]:
    """Return the import paths of the user code that creating `env` would import. Registered ids are not listed."""
    if env.is_plugin:
        return [env.kind]
    wrapper_paths = [str(wrapper.get("_target_")) for wrapper in env.options.get("wrappers", ())]
    env_id = env.options.get("id", "")
    is_user_code = not TRUSTED_PETTINGZOO_ID.fullmatch(env_id) if env.kind == "pettingzoo" else ":" in env_id
    return [env_id, *wrapper_paths] if is_user_code else wrapper_paths
