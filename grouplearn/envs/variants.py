"""Environment variants: the environments that `eval.env_overrides` derives from the training environment."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from grouplearn.plugins.registry import resolve_component
from grouplearn.settings import ComponentSpec, Condition
from grouplearn.state import flatten_dict
from grouplearn.utils.formatting import format_override_value

VARIANT_SCORE_PREFIX = "score/"
"""An agent's score on a variant is stored in result.json under this prefix followed by the variant's label."""


def merge_options(options: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` updated with `overrides`. Nested dicts, such as `kwargs`, are merged by key."""
    merged = dict(options)
    for key, value in overrides.items():
        is_nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge_options(merged[key], value) if is_nested else value
    return merged


def apply_env_overrides(env: ComponentSpec, overrides: Mapping[str, Any]) -> ComponentSpec:
    """Return the variant of `env` that has the options in `overrides`."""
    return ComponentSpec(env.kind, merge_options(env.options, overrides))


def list_variant_labels(condition: Condition) -> list[str]:
    """Return a unique label for each variant of `condition`, such as 'level=2-1' or 'kwargs.g=5,max_steps=100'."""
    labels = [format_variant_label(condition.env, overrides) for overrides in condition.eval.env_overrides]
    label_counts = Counter(labels)  # two of the user's maze layouts have the same name if they have the same size
    return [f"{label} #{index + 1}" if label_counts[label] > 1 else label for index, label in enumerate(labels)]


def format_variant_label(env: ComponentSpec, overrides: Mapping[str, Any]) -> str:
    """Return the validated `overrides` of `env` as KEY=VALUE pairs, sorted by key."""
    values = {key: value for name, option in overrides.items() for key, value in flatten_dict(option, name).items()}
    if env.kind == "maze":  # found through the registry, so that other environments' fingerprints omit the maze
        values["layout"] = resolve_component("env", env.kind).format_layout_name(values["layout"])
    return ",".join(
        f"{key}={value if isinstance(value, str) else format_override_value(value)}"
        for key, value in sorted(values.items())
    )


def build_variant_specs(condition: Condition) -> dict[str, ComponentSpec]:
    """Return the environment of each variant of `condition` by its label, in the order of `eval.env_overrides`."""
    specs = [apply_env_overrides(condition.env, overrides) for overrides in condition.eval.env_overrides]
    return dict(zip(list_variant_labels(condition), specs, strict=True))
