"""Converts a composed config from plain data to typed dataclasses, validating each value."""

import dataclasses
import functools
import inspect
import json
import re
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from grouplearn.config.env_variants import resolve_env_overrides
from grouplearn.config.overrides import parse_override_values
from grouplearn.config.validation import apply_default_exploration
from grouplearn.plugins import file_tracking, registry
from grouplearn.settings import (
    Budget,
    ComponentSpec,
    Condition,
    EvaluationSettings,
    ExecutionSettings,
    LearnerSettings,
    ReplaySettings,
    Roster,
    RunConfig,
    TeamSettings,
    TrialSettings,
)
from grouplearn.training.callbacks import validate_callback_class
from grouplearn.training.sharing import has_capability
from grouplearn.utils.errors import UsageError, build_unknown_name_error

SECTIONS: dict[str, type] = {
    "roster": Roster,
    "learner": LearnerSettings,
    "replay": ReplaySettings,
    "train": Budget,
    "eval": EvaluationSettings,
}
QUOTED_LITERAL = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[-+]?\d+)?|true|false", re.IGNORECASE | re.ASCII)
OPTIONAL_COMPONENTS = ("solved", "callback", "mixer", "communication")
# Only interpolations read `setup` and `experiment` (see ignored_settings.py). Hydra validates `hydra`.
SKIPPED_SECTIONS = ("setup", "hydra", "experiment")

# Parameter names of Stable-Baselines3 and CleanRL, for suggestions in error messages.
KEY_BY_SB3_NAME = {
    "learning_rate": "learner.lr",
    "buffer_size": "replay.capacity",
    "learning_starts": "replay.warmup",
    "total_timesteps": "train.max_steps",
    "train_freq": "learner.update_every",
}


def get_field_names(cls: type) -> list[str]:
    """Return the field names of the dataclass `cls`."""
    return [field.name for field in dataclasses.fields(cls)]


def build_default_config() -> dict[str, Any]:
    """Return the base config, with every key at its default, so that overrides need no '+' prefix."""
    sections = {name: dataclasses.asdict(cls()) for name, cls in SECTIONS.items()}
    default_config: dict[str, Any] = json.loads(
        json.dumps(
            {"seed": 0, "dataset": None}
            | dict.fromkeys(OPTIONAL_COMPONENTS)
            | dataclasses.asdict(TeamSettings())
            | sections
            | dataclasses.asdict(ExecutionSettings())
        )
    )
    return default_config


def validate_seed(seed: object) -> int:
    """Return `seed` as an integer. Raise UsageError unless it is in the range 0 to 2^63 - 1."""
    seed = _unquote_literals(seed)
    if type(seed) is not int or not 0 <= seed < 2**63:
        raise UsageError(f"seed={seed}: a seed must be an integer from 0 to 2^63 - 1.")
    return seed


def parse_run_config(data: dict[str, Any]) -> RunConfig:
    """Return the run config for the composed config `data`.

    This validates each value separately. validation.py checks the combinations.
    """
    execution_keys, team_keys = get_field_names(ExecutionSettings), get_field_names(TeamSettings)
    valid_keys = [*execution_keys, *team_keys, *SECTIONS, *registry.BUILT_IN_COMPONENTS, "seed", "protocol", "dataset"]
    if unknown_keys := data.keys() - {*valid_keys, *SKIPPED_SECTIONS}:
        key = unknown_keys.pop()
        value = data[key]
        if "." in str(key):
            raise UsageError(f"A config file has the dotted key '{key}'. Nest it, as in `learner: {{lr: 0.001}}`.")
        raise _build_unknown_key_error(
            f"{key}.{next(iter(value))}" if value and isinstance(value, dict) else key, valid_keys
        )
    execution = _parse_dataclass(
        ExecutionSettings, {key: data[key] for key in execution_keys if key in data and key != "trial"}, ""
    )
    execution = dataclasses.replace(execution, trial=_parse_dataclass(TrialSettings, data.get("trial"), "trial."))
    registry.add_import_path(execution.config_dir)
    condition = Condition(
        **{group: parse_component(group, data.get(group)) for group in registry.BUILT_IN_COMPONENTS},  # type: ignore[arg-type]
        **{name: _parse_dataclass(cls, data.get(name), f"{name}.") for name, cls in SECTIONS.items()},
        **vars(_parse_dataclass(TeamSettings, {key: data[key] for key in team_keys if key in data}, "")),
        dataset=None if data.get("dataset") is None else str(data["dataset"]),
    )
    condition = resolve_env_overrides(condition, parse_component)
    # The decision rule applies only to a voting ensemble.
    if not has_capability(registry.resolve_component("sharing", condition.sharing.kind), "votes"):
        condition = dataclasses.replace(condition, decision=None)
    elif "explore" in (setup := data.get("setup", {})):
        sharing = apply_default_exploration(condition.sharing, setup["explore"])
        condition = dataclasses.replace(condition, sharing=sharing)
    return RunConfig(condition, validate_seed(data.get("seed")), str(data.get("protocol")), execution)


@functools.cache
def _get_type_adapter(cls: Any) -> TypeAdapter[Any]:
    # The class is wrapped in a list, because pydantic accepts no config for a bare dataclass.
    return TypeAdapter(list[cls], config=ConfigDict(strict=True, allow_inf_nan=False))


def _parse_dataclass[Settings](cls: type[Settings], node: object, prefix: str) -> Settings:
    """Return `node` as an instance of `cls`. Error messages put `prefix`, such as "learner.", before each key."""
    names = get_field_names(cls)
    if not isinstance(node, dict):
        raise UsageError(f"{prefix[:-1]} is a section, not a value. Set one of its keys, such as {prefix}{names[0]}.")
    if unknown_keys := node.keys() - set(names):
        raise _build_unknown_key_error(f"{prefix}{unknown_keys.pop()}", [prefix + name for name in names])
    # Accept integral floats, such as 1e5, for integer fields.
    node = {
        key: int(value) if isinstance(value, float) and value.is_integer() else value for key, value in node.items()
    }
    adapter = _get_type_adapter(cls)  # type: ignore[arg-type]  # mypy does not know that a class is hashable
    try:
        return adapter.validate_json(json.dumps([node], default=str))[0]
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        if isinstance(cause := error.get("ctx", {}).get("error"), UsageError):
            raise cause from None
        name = str(error["loc"][1])
        if name in node and repr(unquoted := _unquote_literals(node[name])) != repr(node[name]):
            return _parse_dataclass(cls, node | {name: unquoted}, prefix)
        if name not in node or node[name] == "???":
            raise UsageError(f"{prefix}{name} needs a value.") from None
        if error["type"] == "literal_error":
            valid_values = re.findall(r"\w+", error["ctx"]["expected"].replace(" or ", " ").lower())
            raise build_unknown_name_error(prefix + name, node[name], valid_values) from None
        problem = error["msg"].replace("Input", "it", 1).replace("valid array", "list, as in [1,2]")
        raise UsageError(f"{prefix}{name}={node[name]}: {problem[0].lower()}{problem[1:]}.") from None


def _unquote_literals(value: object) -> object:
    """Convert each string in `value` that represents a number or a Boolean, such as YAML's `lr: "0.001"`."""
    if isinstance(value, list):
        return [_unquote_literals(element) for element in value]
    if isinstance(value, str) and QUOTED_LITERAL.fullmatch(value):
        return parse_override_values("key", value)[0]
    return value


def _build_unknown_key_error(key: str, sibling_keys: list[str]) -> UsageError:
    """Return the error for the unknown `key`, with a suggestion. `sibling_keys` are the valid keys of its section."""
    all_keys = [f"{name}.{field}" for name, cls in SECTIONS.items() for field in get_field_names(cls)]
    if key == "roster.lr":
        return UsageError("roster.lr was replaced by a per-agent key, as in agents.a64.learner.lr=1e-4.")
    if key in ("weights", "frozen"):
        return UsageError(f"'{key}' is a per-agent key, as in agents.a64.{key}.")
    name = key.split(".")[-1]
    same_name_keys = [
        candidate
        for candidate in all_keys
        if candidate.split(".")[-1] == name or candidate == KEY_BY_SB3_NAME.get(name)
    ]
    if same_name_keys:
        return UsageError(f"Unknown key '{key}'. Did you mean '{same_name_keys[-1]}'?")
    section = key.partition(".")[0]
    if section in registry.BUILT_IN_COMPONENTS:
        return build_unknown_name_error("key", key, sibling_keys or [f"{section}.kind"])
    return build_unknown_name_error("key", key, [*sibling_keys, *all_keys, "experiment", "agents"])


def parse_component(group: str, node: object) -> ComponentSpec | None:
    """Return the spec for `node`, the config of the component in `group`, or None if an optional one is unset.

    A built-in component's options are validated and completed with defaults. A plug-in is imported, and its options are
    checked against its signature.
    """
    if node is None and group in OPTIONAL_COMPONENTS:
        return None
    if not isinstance(node, dict) or not node.keys() & {"kind", "_target_"}:
        if not registry.BUILT_IN_COMPONENTS[group]:
            raise UsageError(f"{group} needs a _target_. Select a file of your --config-dir, as in {group}=NAME.")
        raise UsageError(f"{group} needs a kind ({', '.join(registry.BUILT_IN_COMPONENTS[group])}) or a _target_.")
    options = {key: value for key, value in node.items() if key not in ("kind", "_target_", "_partial_")}
    kind = str(node.get("_target_", node.get("kind")))
    if file_tracking.is_user_component(ComponentSpec(kind)):
        file_tracking.install_audit_hook()  # before its module is imported, which may read files
    target = registry.resolve_component(group, kind)
    if (group, kind) == ("epsilon", "none") and options:
        raise UsageError(f"epsilon.{next(iter(options))} does not apply: there is no ε with continuous actions.")
    if "." not in kind:
        for key in options.keys() - set(get_field_names(target)):
            for other_kind in registry.BUILT_IN_COMPONENTS[group]:
                if key in get_field_names(registry.resolve_component(group, other_kind)):
                    choice = f"env={other_kind}" if group == "env" else f"{group}.kind={other_kind}"
                    raise UsageError(f"{group}.{key} is an option of {choice}, and a condition here has {kind}.")
        return ComponentSpec(kind, dataclasses.asdict(_parse_dataclass(target, options, f"{group}.")))
    # env.max_steps is valid for every environment, even if its constructor has no such parameter.
    arguments = {key: value for key, value in options.items() if (group, key) != ("env", "max_steps")}
    try:
        if group == "callback":
            validate_callback_class(target)
        inspect.signature(target).bind_partial(**arguments)
    except TypeError as error:
        raise UsageError(f"{group}._target_={kind}: {error}.") from None
    return ComponentSpec(kind, options)
