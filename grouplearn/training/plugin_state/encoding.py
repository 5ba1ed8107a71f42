"""Serialization of the changes in an `ObjectGraph` as JSON values and bytes.

Decoding imports nothing and calls no constructor. It fills existing objects, and allocates instances of a fixed set of
classes and of user classes. A checkpoint can refer to a function or other code only if it is already in the graph.
"""

import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np

from grouplearn.replay.batch import MaskedObservation
from grouplearn.state import Array
from grouplearn.training.plugin_state.graph import (
    BOUND_METHODS,
    SCALAR_TYPES,
    Content,
    GlobalVariable,
    ObjectGraph,
    UserCode,
    is_torch_constant,
    write_attributes,
    write_payload,
)
from grouplearn.training.plugin_state.payloads import find_payload_type, parse_array, read_array
from grouplearn.training.plugin_state.views import MemoryOwners, build_view

# The supported values of a defaultdict's `default_factory`.
FACTORIES = {cls.__name__: cls for cls in (int, float, bool, str, list, set, dict, deque, Counter)}
DATA_CLASSES = (list, set, dict, tuple, frozenset, deque, OrderedDict, defaultdict, Counter, SimpleNamespace)
RNG_CLASSES = (np.random.Generator, np.random.RandomState, random.Random)
TORCH_PREFIXES = ("torch.nn.modules.", "torch.nn.parameter", "torch.optim.")

Record = dict[str, Any]
"""One object's attributes and payload, with its "path" if the graph has it, and otherwise its "class"."""


class UnsupportedValueError(Exception):
    """A value that a checkpoint cannot hold. The message names its attribute, `label`, and the type of `value`."""

    def __init__(self, label: str, value: object) -> None:
        super().__init__(f"`{label}`, of type {type(value).__qualname__}")


def _find_class(name: str, user_code: UserCode) -> Any:
    """Return the class `name` ("module:qualname") if it is already imported and allowed in checkpoints, or None."""
    module_name, _, qualified_name = name.partition(":")
    cls: Any = sys.modules.get(module_name)
    for attribute in qualified_name.split("."):
        cls = getattr(cls, "__dict__", {}).get(attribute)
    if not isinstance(cls, type) or _format_class(cls) != name:
        return None
    torch = sys.modules.get("torch")
    is_allowed = (
        cls in (*DATA_CLASSES, *RNG_CLASSES, np.ndarray, MaskedObservation)
        or (torch and cls in (torch.Tensor, torch.Generator, torch.Size))
        or module_name.startswith(TORCH_PREFIXES)
        or (module_name.startswith("grouplearn.") and issubclass(cls, tuple))
        or user_code.has_module(module_name)
    )
    return cls if is_allowed else None


def _format_class(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


class Encoder:
    """Encodes the changed objects of `graph` as `records` and bytes.

    `externals` holds the objects that the trainer saves, which are encoded by name. `memory_owners` detects views.
    """

    def __init__(self, graph: ObjectGraph, externals: dict[str, object], memory_owners: MemoryOwners) -> None:
        self._graph = graph
        self._external_names = {id(value): name for name, value in externals.items()}
        self.records: list[Record] = []
        self._data = bytearray()
        self._new_objects: dict[int, tuple[int, object]] = {}  # by id: the record's index, and the object kept alive
        self._pending: deque[tuple[Record, Content, str]] = deque()
        self._memory_owners = memory_owners
        for value in [*externals.values(), *(node.value for node in graph.nodes.values() if node.content)]:
            self._memory_owners.add_owner(value)

    def get_data(self) -> Array:
        """Return the bytes that the records refer to."""
        return np.frombuffer(self._data, np.uint8)

    def encode_changes(self, root: str, label: str) -> None:
        """Add a record for each changed object of `root`, or none if it raises. `label` is its name in messages."""
        record_count, byte_count = len(self.records), len(self._data)
        try:
            for node in self._graph.nodes.values():
                if node.root != root:
                    continue
                node_label = label + node.path.removeprefix(root)
                if ".<" in node_label:  # label a global variable by its name alone
                    node_label = node_label.rpartition(":")[2].partition(".")[2]
                if self._graph.has_hidden_change(node):
                    raise UnsupportedValueError(node_label, node.value)
                if content := self._graph.read_if_changed(node):
                    self.records.append({"path": node.path})
                    self._pending.append(
                        (self.records[-1], content, "" if isinstance(node.value, GlobalVariable) else node_label)
                    )
            self._fill_records()
        except UnsupportedValueError:
            del self.records[record_count:], self._data[byte_count:]
            self._new_objects = {key: entry for key, entry in self._new_objects.items() if entry[0] < record_count}
            self._pending.clear()
            raise

    def encode_value(self, value: object, label: str) -> Any:
        """Return `value` as JSON, and add records for the objects in it. `label` is its name in messages."""
        encoded = self._encode_object(value, label)
        self._fill_records()
        return encoded

    def _fill_records(self) -> None:
        """Encode the attributes and payloads of all pending records, including those that this call adds."""
        while self._pending:
            record, content, label = self._pending.popleft()
            record["attributes"] = [
                [name, self._encode_object(value, f"{label}.{name}".lstrip("."))]
                for name, value in content.attributes.items()
            ]
            record["payload"] = [self._encode_object(item, label) for item in content.payload]

    def _encode_object(self, value: Any, label: str) -> Any:
        """Return `value` as a JSON scalar, or as a list of a tag and its arguments. `label` is its name in messages."""
        if type(value) is bytes:
            self._data += value
            return ["bytes", len(self._data) - len(value), len(value)]
        if type(value) in SCALAR_TYPES:
            return value
        if isinstance(value, np.generic):
            return ["number", self._encode_object(read_array(np.asarray(value)), label)]
        if is_torch_constant(value):
            return [type(value).__name__, str(value).removeprefix("torch.")]
        if id(value) in self._external_names:
            return ["external", self._external_names[id(value)]]
        if id(value) in self._graph.nodes:
            return ["path", self._graph.nodes[id(value)].path]
        if isinstance(value, type) and value in FACTORIES.values():
            return ["factory", value.__name__]
        if isinstance(value, BOUND_METHODS) and type(value.__self__) in RNG_CLASSES:
            return ["rng_method", self._encode_object(value.__self__, label), value.__name__]
        if isinstance(value, MethodType):
            return ["method", self._encode_object(value.__func__, label), self._encode_object(value.__self__, label)]
        if type(value) is tuple:
            return ["tuple", *(self._encode_object(item, label) for item in value)]
        if id(value) in self._new_objects:
            return ["record", self._new_objects[id(value)][0]]
        if view := self._memory_owners.find_owner(value):
            return ["view", self._encode_object(view[0], label), self._encode_object(view[1], label)]
        cls = type(value)
        if _find_class(_format_class(cls), self._graph.user_code) is not cls:
            raise UnsupportedValueError(label, value)
        if isinstance(value, tuple | frozenset):
            return ["immutable", _format_class(cls), *(self._encode_object(item, label) for item in value)]
        content = self._graph.user_code.read_content(value)
        if content is None or not (find_payload_type(cls) or _has_only_attributes(cls)):
            raise UnsupportedValueError(label, value)
        self._memory_owners.add_owner(value)
        self._new_objects[id(value)] = len(self.records), value
        self.records.append({"class": _format_class(cls)})
        self._pending.append((self.records[-1], content, label))
        return ["record", len(self.records) - 1]


def _has_only_attributes(cls: type) -> bool:
    """Return whether attributes are the only state of `cls`. A subclass of a built-in such as float has a value too."""
    bases = [base for base in cls.__mro__ if base not in (object, SimpleNamespace)]
    return not any(base.__module__ == "builtins" for base in bases)


class Decoder:
    """Decodes the `records` and `data` of an `Encoder` into the `graph` and `externals` of a newly built run."""

    def __init__(self, graph: ObjectGraph, externals: dict[str, object], records: list[Record], data: Array) -> None:
        self._user_code, self._externals, self._records, self._data = graph.user_code, externals, records, data
        self._by_path = {node.path: node.value for node in graph.nodes.values()}
        self._new_objects: dict[int, object] = {}

    def fill_objects(self, *, existing: bool) -> None:
        """Restore the objects of the graph if `existing`, and otherwise the objects that were created in training."""
        indices = [index for index, record in enumerate(self._records) if ("path" in record) == existing]
        for index in indices:  # attributes before payloads, because the hash of a dict key may depend on them
            attributes = {name: self.decode_value(value) for name, value in self._records[index]["attributes"]}
            write_attributes(self._get_object(index), attributes)
        for index in indices:
            write_payload(self._get_object(index), tuple(map(self.decode_value, self._records[index]["payload"])))

    def decode_value(self, encoded: Any) -> Any:
        """Return the value that `encoded` represents."""
        match encoded:
            case ["bytes", start, length]:
                return self._data[start : start + length].tobytes()
            case ["number", payload]:
                return parse_array(self.decode_value(payload))[()]
            case ["dtype", name] if is_torch_constant(dtype := vars(sys.modules["torch"])[name]):
                return dtype
            case ["device", name]:
                return sys.modules["torch"].device(name)
            case ["external", name]:
                return self._externals[name]
            case ["path", path]:
                return self._by_path[path]
            case ["factory", name]:
                return FACTORIES[name]
            case ["rng_method", owner, name] if type(rng := self.decode_value(owner)) in RNG_CLASSES and name[0] != "_":
                return getattr(rng, name)
            case ["view", owner, layout]:
                return build_view(self.decode_value(owner), self.decode_value(layout))
            case ["method", function, owner]:
                return MethodType(self.decode_value(function), self.decode_value(owner))
            case ["tuple", *items]:
                return tuple(map(self.decode_value, items))
            case ["immutable", name, *items]:
                cls, values = self._get_class(name), tuple(map(self.decode_value, items))
                if name == "torch:Size":
                    return cls(values)
                return (tuple if issubclass(cls, tuple) else frozenset).__new__(cls, values)
            case ["record", index]:
                return self._get_object(index)
            case list():
                raise ValueError(f"unknown tag {encoded[:1]}")
        return encoded

    def _get_class(self, name: str) -> Any:
        if (cls := _find_class(name, self._user_code)) is None:
            raise ValueError(f"{name} is not an imported class that a checkpoint may hold")
        return cls

    def _get_object(self, index: int) -> Any:
        """Return the object of the record at `index`, and allocate it on first use if it is not in the graph."""
        record = self._records[index]
        if "path" in record:
            return self._by_path[record["path"]]
        if index not in self._new_objects:
            cls = self._get_class(record["class"])
            if payload_type := find_payload_type(cls):
                # A container needs no payload to be allocated, and may contain itself.
                payload = () if issubclass(cls, DATA_CLASSES) else tuple(map(self.decode_value, record["payload"]))
                self._new_objects[index] = payload_type.create(cls, payload)
            else:
                base_class: Any = SimpleNamespace if issubclass(cls, SimpleNamespace) else object
                self._new_objects[index] = base_class.__new__(cls)
        return self._new_objects[index]
