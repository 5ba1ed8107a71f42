"""Selects the defaults that depend on the environment's action space and id, and validates settings against them."""

import json
import re

from grouplearn.config.compose import Composer, ConfigData
from grouplearn.config.parse import parse_component
from grouplearn.envs.adapter.validation import wrap_env_errors
from grouplearn.envs.base import Spaces
from grouplearn.learners.algorithms import is_for_continuous_actions
from grouplearn.plugins.registry import add_import_path, resolve_component
from grouplearn.settings import AgentSettings, ComponentSpec, Condition
from grouplearn.training.factory import build_env_factory
from grouplearn.utils.errors import UsageError


def select_env_config_groups(overrides: ConfigData, composer: Composer) -> ConfigData:
    """Return the options that the environment determines for the config groups `actions`, `epsilon` and `task`.

    Groups that `overrides` sets are omitted. `composer` composes the environment's config.
    """
    choices, selected = composer.get_group_choices(overrides), {}
    add_import_path(composer.config_dir)
    env = parse_component("env", composer.compose_env_node(overrides))
    assert env is not None
    spaces = inspect_env_spaces(env, composer)
    is_continuous = all(own.is_continuous for own in spaces.list_agent_spaces(1))
    if "actions" in overrides:
        raise UsageError("actions cannot be set: it follows from the environment's action space.")
    if is_continuous:
        selected["actions"] = "continuous"
        if choices["env"] in (
            "gym",
            "pettingzoo",
        ):  # its file selects an ε schedule, and takes precedence over actions/
            selected["epsilon"] = "none"
    if env.kind == "gym" and choices["setup"] == "gym_code":
        name = re.sub(r"-v\d+$", "", env.options["id"])
        task_group, _, name = (f"task/continuous/{name}" if is_continuous else f"task/{name}").rpartition("/")
        if name in composer.get_group_options(task_group):
            selected["task"] = f"{task_group}/{name}".removeprefix("task/")
    return {group: option for group, option in selected.items() if group not in overrides}


def inspect_env_spaces(env: ComponentSpec, composer: Composer) -> Spaces:
    """Return the spaces of `env`. This may create the environment, so `composer` caches the result.

    A built-in environment is not created. Its result says only that one agent has Discrete actions.
    """
    cache_key = json.dumps(vars(env), sort_keys=True, default=str)
    if cache_key not in composer.spaces_cache:
        env_factory = build_env_factory(env)
        with wrap_env_errors(env):
            composer.spaces_cache[cache_key] = env_factory.inspect_spaces() or Spaces(obs_shape=(), actions=0)
    spaces: Spaces = composer.spaces_cache[cache_key]
    return spaces


def validate_action_space_settings(condition: Condition, overrides: ConfigData, composer: Composer) -> None:
    """Raise UsageError if an algorithm or a setting in `condition` or `overrides` does not apply to the action space.

    `composer` caches the environment's action type.
    """
    agent_spaces = inspect_env_spaces(condition.env, composer).list_agent_spaces(len(condition.agent_names))
    is_continuous = all(spaces.is_continuous for spaces in agent_spaces)
    if is_continuous and (key := next((key for key in overrides if key.partition(".")[0] == "decision"), None)):
        raise UsageError(f"{key} configures the votes on discrete actions, and does not apply to continuous ones.")
    if is_continuous and condition.is_voting:
        raise UsageError(f"sharing={condition.sharing.kind} votes on discrete actions, but env has continuous ones.")
    if is_continuous and condition.eval.epsilon:
        raise UsageError("eval.epsilon does not apply: there is no ε with continuous actions.")
    for name, settings, spaces in zip(condition.agent_names, condition.agent_settings, agent_spaces, strict=True):
        is_continuous = spaces.is_continuous
        action_type = "continuous" if is_continuous else "discrete"
        error_prefix = f"For {name}: " if condition.per_agent else ""
        algorithm = settings.algorithm
        if is_for_continuous_actions(resolve_component("algorithm", algorithm.kind)) != is_continuous:
            raise UsageError(
                f"{error_prefix}algorithm={algorithm.kind} is not for {action_type} actions, which this environment "
                f"has. Remove the override to use {'SAC' if is_continuous else 'DQN'}."
            )
        if spaces.action_sizes and settings.has_custom_algorithm and not condition.is_voting:
            raise UsageError(
                f"{error_prefix}algorithm={algorithm.kind} selects one Discrete action, and this environment's are "
                "MultiDiscrete. Use algorithm=dqn, or sharing=class_specific, whose voters take any algorithm."
            )
        if is_continuous:
            _validate_continuous_settings(settings, error_prefix)
        elif settings.epsilon.kind == "none":
            raise UsageError(f"{error_prefix}epsilon=none is for continuous actions. Discrete ones need an ε schedule.")


def _validate_continuous_settings(settings: AgentSettings, error_prefix: str) -> None:
    if settings.epsilon.kind != "none":
        raise UsageError(f"{error_prefix}epsilon does not apply: there is no ε with continuous actions. Remove it.")
    for key in ("double", "dueling"):
        if getattr(settings.learner, key):
            raise UsageError(
                f"{error_prefix}learner.{key} is a setting of DQN, and does not apply to continuous actions."
            )
    options = settings.algorithm.options
    if options.get("target_entropy") is not None and options.get("learn_temperature") is False:
        raise UsageError(
            f"{error_prefix}algorithm.target_entropy does not apply with algorithm.learn_temperature=false."
        )
