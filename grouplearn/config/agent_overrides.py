"""Builds one run config from its overrides, including the per-agent ones, `agents.NAME.KEY`.

An agent gets the settings that the entire run would have if its keys were given without the prefix. They are therefore
validated like any other key, and interpolated values, such as `learner.target`, are resolved per agent.
"""

from dataclasses import replace

from grouplearn.config import teams, validation
from grouplearn.config.compose import Composer, ConfigData
from grouplearn.config.env_defaults import inspect_env_spaces, select_env_config_groups, validate_action_space_settings
from grouplearn.config.parse import parse_run_config
from grouplearn.config.pretrained import PretrainedResolver
from grouplearn.settings import AGENT_SECTIONS, AgentSettings, RunConfig
from grouplearn.state import flatten_dict
from grouplearn.utils.errors import UsageError, build_unknown_name_error
from grouplearn.utils.formatting import format_override_value

# The keys that exist only under `agents.NAME`.
AGENT_KEYS = ("weights", "frozen")


def get_agent_name(key: str) -> str | None:
    """Return the agent name in a per-agent `key`, such as a16 in agents.a16.learner.lr, or None for any other key."""
    section, _, rest = key.partition(".")
    return rest.partition(".")[0] if section == "agents" else None


def find_overridden_agents(overrides: ConfigData, composer: Composer) -> set[str]:
    """Return the names of the agents that have per-agent settings in `overrides`, or in the files that they select.

    `composer` reads the files.
    """
    agent_names = {get_agent_name(path) for key, value in overrides.items() for path in flatten_dict(value, key)}
    return {name for name in agent_names if name} | set(composer.find_agents_in_files(overrides))


def build_run_config(overrides: ConfigData, composer: Composer, resolver: PretrainedResolver) -> RunConfig:
    """Return the validated, normalized run config for `overrides`, which has one value per key.

    `composer` composes the config files, and `resolver` finds pretrained agents. The keys of agents that are not in the
    roster are ignored, so that one sweep can contain both solo and group runs.
    """
    common_overrides = {key: value for key, value in overrides.items() if get_agent_name(key) is None}
    common_overrides = select_env_config_groups(common_overrides, composer) | common_overrides
    data = composer.compose_config(common_overrides)
    agent_overrides = flatten_dict(data.pop("agents", {}), "agents")  # those that config files set
    for key, value in overrides.items():
        if key not in common_overrides:
            agent_overrides |= flatten_dict(value, key)
    config = parse_run_config(data | {"config_dir": composer.config_dir})
    condition, overrides_by_agent = config.condition, _group_by_agent(agent_overrides)
    spaces = inspect_env_spaces(condition.env, composer)
    if spaces.agents:
        condition = teams.assign_roster(condition, spaces, overrides)
    validation.validate_roster(condition)
    continuous_names = teams.find_continuous_minority(spaces)
    if continuous_names or not overrides_by_agent.keys().isdisjoint(condition.agent_names):
        per_agent = []
        for name in condition.agent_names:
            inherited = (
                teams.select_continuous_overrides(common_overrides) if name in continuous_names else common_overrides
            )
            per_agent.append(
                _build_agent_settings(name, overrides_by_agent.get(name, {}), inherited, composer, resolver)
            )
        condition = replace(condition, per_agent=tuple(per_agent))
    validate_action_space_settings(condition, overrides, composer)
    teams.validate_team_settings(condition, spaces)
    validation.validate_condition(condition)
    used_keys = [key for key in overrides if get_agent_name(key) in (None, "", *condition.agent_names)]
    override_strings = tuple(f"{key}={format_override_value(overrides[key])}" for key in used_keys)
    return replace(config, condition=validation.normalize_condition(condition), overrides=override_strings)


def _group_by_agent(agent_overrides: ConfigData) -> dict[str, ConfigData]:
    """Return `agent_overrides` by agent name, without the `agents.NAME.` prefix. Reject keys that are not per-agent."""
    by_agent: dict[str, ConfigData] = {}
    for key, value in agent_overrides.items():
        name, _, subkey = key.partition(".")[2].partition(".")
        if not subkey:
            raise UsageError(f"{key} is a section, not a value. Set one of its keys, as in agents.a16.learner.lr=1e-3.")
        if (section := subkey.partition(".")[0]) not in AGENT_SECTIONS and subkey not in AGENT_KEYS:
            error = build_unknown_name_error("per-agent setting", section, [*AGENT_SECTIONS, *AGENT_KEYS])
            raise UsageError(f"{key} cannot be set per agent. {error}")
        by_agent.setdefault(name, {})[subkey] = value
    return by_agent


def _build_agent_settings(
    name: str,
    agent_overrides: ConfigData,
    common_overrides: ConfigData,
    composer: Composer,
    resolver: PretrainedResolver,
) -> AgentSettings:
    """Return the settings of the agent `name`, composed with `agent_overrides` on top of `common_overrides`."""
    # If the agent selects another option of a config group, it does not inherit the run's keys of that group.
    replaced_prefixes = tuple(f"{key}." for key in agent_overrides if composer.is_group(key))
    inherited = {key: value for key, value in common_overrides.items() if not key.startswith(replaced_prefixes)}
    try:
        data = composer.compose_config(inherited | agent_overrides)
        data.pop("agents", None)
        path, frozen = data.pop("weights", None), data.pop("frozen", False)
        settings = parse_run_config(data | {"config_dir": composer.config_dir}).condition.common_settings
        return replace(
            settings,
            weights=None if path is None else resolver.find_agent(str(path), name),
            frozen=_validate_frozen(frozen),
        )
    except UsageError as error:
        raise type(error)(f"agents.{name}: {error}").with_traceback(error.__traceback__) from error.__cause__


def _validate_frozen(frozen: object) -> bool:
    if not isinstance(frozen, bool):
        raise UsageError(f"frozen={frozen}: it should be true or false.")
    return frozen
