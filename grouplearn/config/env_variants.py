"""Validates `eval.env_overrides`, and converts each entry to the canonical form that a condition stores."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from grouplearn.envs.adapter.validation import validate_boolean_arguments
from grouplearn.envs.variants import apply_env_overrides, merge_options
from grouplearn.plugins.registry import resolve_component
from grouplearn.settings import ComponentSpec, Condition
from grouplearn.utils.errors import UsageError
from grouplearn.utils.formatting import format_override_value

ComponentParser = Callable[[str, object], ComponentSpec | None]
"""The type of `parse.parse_component`."""

TYPE_KEYS = ("kind", "_target_", "_partial_")  # these select a component's type, and are not options


@contextmanager
def wrap_variant_errors(label: str) -> Iterator[None]:
    """Prefix the message of a UsageError with `label`, which names the entry of `eval.env_overrides` that caused it."""
    try:
        yield
    except UsageError as error:
        message = f"eval.env_overrides has {label}: {error}"
        raise type(error)(message).with_traceback(error.__traceback__) from error.__cause__


def resolve_env_overrides(condition: Condition, parse_component: ComponentParser) -> Condition:
    """Return `condition` with canonical `eval.env_overrides`, validated by `parse_component`.

    Raise UsageError for an entry that is invalid or repeats an earlier one.
    """
    entries: list[dict[str, Any]] = []
    for overrides in condition.eval.env_overrides:
        with wrap_variant_errors(format_override_value(overrides)):
            entry = parse_variant_overrides(condition.env, overrides, parse_component)
            if entry in entries:
                raise UsageError("It repeats an earlier entry.")
        entries.append(entry)
    return replace(condition, eval=replace(condition.eval, env_overrides=tuple(entries)))


def parse_variant_overrides(
    env: ComponentSpec, overrides: Mapping[str, Any], parse_component: ComponentParser
) -> dict[str, Any]:
    """Return `overrides` with dotted keys nested, and values as `parse_component` stores them in the options of `env`.

    A maze's path becomes its content, for example. Raise UsageError for an unknown option or an invalid value.
    """
    nested: dict[str, Any] = {}
    for key, value in overrides.items():
        name, *subkeys = key.split(".")
        for subkey in reversed(subkeys):
            value = {subkey: value}
        nested = merge_options(nested, {name: value})
    if not nested or {} in nested.values():
        raise UsageError("An entry must set at least one option of env, as in {max_steps:100}.")
    if type_keys := [key for key in TYPE_KEYS if key in nested]:
        raise UsageError(f"A variant changes the options of env={env.kind}, and cannot set {type_keys[0]}.")
    if "env" in nested and "env" not in env.options:
        raise UsageError("Write each option without the prefix 'env.', as in {max_steps:100}.")
    variant = parse_component("env", {"kind": env.kind} | apply_env_overrides(env, nested).options)
    assert variant is not None
    if variant.is_plugin:
        validate_boolean_arguments(resolve_component("env", variant.kind), variant.options, "env.")
    # A nested dict keeps only the keys that the entry sets.
    return {name: value if isinstance(value, dict) else variant.options[name] for name, value in nested.items()}
