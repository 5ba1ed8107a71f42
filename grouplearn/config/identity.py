"""Computes a condition's id: a hash of the settings that determine its results."""

import dataclasses
import hashlib
import json
from typing import Any

from grouplearn.plugins.registry import resolve_component
from grouplearn.settings import ComponentSpec, Condition


def hash_json(value: object, length: int) -> str:
    """Return the first `length` hex digits of the SHA-256 hash of `value`, serialized as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:length]


def compute_condition_id(condition: Condition) -> str:
    """Return the 12-digit hex id of `condition`. Stored runs are found by their id, so it must never change."""
    return hash_json(_build_identity(condition), 12)


def _build_identity(value: object, group: str = "") -> object:
    """Return `value` as the JSON data to hash. `group` is its config group, if it is a component."""
    if isinstance(value, ComponentSpec):
        options = (
            value.options
            if value.is_plugin
            else _select_identity_settings(resolve_component(group, value.kind), value.options)
        )
        return {"kind": value.kind, "options": options}
    if dataclasses.is_dataclass(value):
        return {
            name: _build_identity(item, name) for name, item in _select_identity_settings(value, vars(value)).items()
        }
    return [_build_identity(item) for item in value] if isinstance(value, tuple) else value


def _select_identity_settings(cls: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` without the unhashed fields of the dataclass `cls`, and its added fields at their defaults."""
    excluded_names = {
        field.name
        for field in dataclasses.fields(cls)
        if field.metadata.get("same_results")
        or (
            field.metadata.get("added")
            and _convert_tuples_to_lists(settings.get(field.name, field.default))
            == _convert_tuples_to_lists(field.default)
        )
    }
    return {name: value for name, value in settings.items() if name not in excluded_names}


def _convert_tuples_to_lists(value: object) -> object:
    """Return `value` with nested tuples converted to lists, as a JSON round trip would."""
    return [_convert_tuples_to_lists(item) for item in value] if isinstance(value, list | tuple) else value
