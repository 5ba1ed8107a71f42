"""The checkpoint state of components: its type, and functions that save and restore it."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeGuard

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
State = dict[str, Any]
"""Checkpoint state, like torch's `state_dict`: nested dicts and lists of arrays and JSON values."""
StatefulComponents = dict[str, Any]
"""Components by checkpoint key. NumPy random generators and `Stateful` objects are saved, and others are skipped."""


class Stateful(Protocol):
    """A component with checkpoint state. The methods correspond to torch's `state_dict` and `load_state_dict`."""

    def state(self) -> State:
        """Return the checkpoint state."""

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`."""


def has_state_methods(component: object) -> TypeGuard[Stateful]:
    """Return whether `component` has the methods `state` and `load`. A plug-in may use either name for data."""
    return callable(getattr(component, "state", None)) and callable(getattr(component, "load", None))


def save_components(components: StatefulComponents) -> State:
    """Return the state of each random generator and `Stateful` object in `components`, under its key."""
    return {
        key: component.bit_generator.state if isinstance(component, np.random.Generator) else component.state()
        for key, component in components.items()
        if isinstance(component, np.random.Generator) or has_state_methods(component)
    }


def load_components(components: StatefulComponents, state: State) -> None:
    """Restore `components` from the `state` that `save_components` returned."""
    for key, component_state in state.items():
        if isinstance(components[key], np.random.Generator):
            components[key].bit_generator.state = component_state
        else:
            components[key].load(component_state)


class StatefulContainer:
    """A `Stateful` object whose state consists only of the states of its components."""

    def get_stateful_components(self) -> StatefulComponents:
        """Return the components to save. Their keys are stored in checkpoints, so they must never change."""
        raise NotImplementedError

    def state(self) -> State:
        """Return the checkpoint state of all components."""
        return save_components(self.get_stateful_components())

    def load(self, state: State) -> None:
        """Restore all components from the checkpoint `state`."""
        load_components(self.get_stateful_components(), state)


def name_by_index(prefix: str, components: Sequence[object]) -> StatefulComponents:
    """Return `components` under keys made of `prefix` and the index, such as "agent0" and "agent1"."""
    return {f"{prefix}{index}": component for index, component in enumerate(components)}


def flatten_dict(node: Any, key: str) -> dict[str, Any]:
    """Return the leaves of the nested dict `node` by dotted path. Every path starts with `key`."""
    if not isinstance(node, dict):
        return {key: node}
    return {path: value for name, child in node.items() for path, value in flatten_dict(child, f"{key}.{name}").items()}
