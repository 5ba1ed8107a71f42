"""A snapshot of the objects that are reachable from a plug-in, against which later changes are detected."""

import hashlib
import io
import pickle
import sys
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from grouplearn.plugins.source_hashing import is_user_file
from grouplearn.training.plugin_state.payloads import Payload, find_payload_type

SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})
BOUND_METHODS = (MethodType, BuiltinMethodType)
# Library modules whose instances are traversed through their attributes. Other libraries' instances are opaque.
LIBRARY_PREFIXES = ("grouplearn.", "torch.nn.", "torch.optim.", "gymnasium.spaces.", "queue.")


class Content(NamedTuple):
    """A shallow copy of an object's state: its attributes, and its payload (see payloads.py)."""

    attributes: dict[str, Any]
    payload: Payload


@dataclass(eq=False)
class GlobalVariable:
    """A module-level variable that a plug-in's code refers to. The module's other variables are not plug-in state."""

    namespace: dict[str, Any]
    name: str


class Node(NamedTuple):
    """One object in an `ObjectGraph`, with its content at the time of the snapshot."""

    value: Any
    path: str  # from the root. It is equal in every process, so it identifies the object in a checkpoint
    root: str
    content: Content | None  # None for an opaque object, such as a file or a third-party library's object
    digest: bytes | None  # the hash of an opaque object, if it can be pickled


class UserCode:
    """Distinguishes user code from libraries. The plug-ins' top-level `packages` are user code even if installed."""

    def __init__(self, packages: Collection[str]) -> None:
        self._packages = set(packages) - {"grouplearn", "torch", "gymnasium"}

    def has_module(self, name: str | None) -> bool:
        """Return whether the imported module `name` is user code."""
        file = getattr(sys.modules.get(name or ""), "__file__", None)
        return (name or "").partition(".")[0] in self._packages or bool(file and is_user_file(file))

    def read_content(self, value: Any) -> Content | None:
        """Return the attributes and payload of `value`, or None if it is opaque."""
        cls = type(value)
        if isinstance(value, GlobalVariable):
            return Content({value.name: value.namespace[value.name]} if value.name in value.namespace else {}, ())
        if isinstance(value, CellType):
            with suppress(ValueError):  # the cell is empty
                return Content({"cell_contents": value.cell_contents}, ())
            return Content({}, ())
        if isinstance(value, type | FunctionType):
            return Content(_read_attributes(value), ()) if self.has_module(value.__module__) else None
        if payload_type := find_payload_type(cls):
            is_sparse = str(getattr(value, "layout", "")).startswith("torch.sparse")
            if is_sparse or (isinstance(value, np.ndarray) and value.dtype.hasobject):
                return None
            return Content(_read_attributes(value), payload_type.read(value))
        torch = sys.modules.get("torch")
        is_traversed = (
            cls in (SimpleNamespace, partial)
            or self.has_module(cls.__module__)
            or f"{cls.__module__}.".startswith(LIBRARY_PREFIXES)
            or (torch and isinstance(value, torch.nn.Module))
        )
        return Content(_read_attributes(value), ()) if is_traversed else None


def _get_slot_names(cls: type) -> list[str]:
    bases = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    return [name for base in bases for name, member in vars(base).items() if isinstance(member, MemberDescriptorType)]


def _read_attributes(value: Any) -> dict[str, Any]:
    """Return the attributes in the `__dict__` and `__slots__` of `value`, except names that start with "__"."""
    slots = {name: getattr(value, name) for name in _get_slot_names(type(value)) if hasattr(value, name)}
    attributes = dict(getattr(value, "__dict__", {})) | slots
    return {name: attribute for name, attribute in attributes.items() if not name.startswith("__")}


def write_attributes(value: Any, attributes: dict[str, Any]) -> None:
    """Replace the attributes of `value` with `attributes`, bypassing any `__setattr__` or property."""
    if isinstance(value, GlobalVariable):
        value.namespace.pop(value.name, None)
        value.namespace.update({value.name: attributes[value.name]} if attributes else {})
        return
    if isinstance(value, CellType):
        value.cell_contents = attributes.get("cell_contents")
        return
    base_class: Any = type if isinstance(value, type) else object
    slot_names, current_attributes = _get_slot_names(type(value)), _read_attributes(value)
    for name in current_attributes.keys() - attributes.keys():
        base_class.__delattr__(value, name)
    for name, attribute in attributes.items():
        if name.startswith("__"):
            raise ValueError(f"The special attribute {name} cannot be restored.")
        if base_class is type or name in slot_names:
            base_class.__setattr__(value, name, attribute)
        else:
            vars(value)[name] = attribute


def write_payload(value: Any, payload: Payload) -> None:
    """Fill `value` in place with `payload`, if its type has one."""
    if payload_type := find_payload_type(type(value)):
        payload_type.write(value, payload)


def is_equal(first: Any, second: Any) -> bool:
    """Return whether `first` equals `second`: scalars and tuples by value, and all other objects by identity."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(is_equal, first, second))
    return (type(first) in SCALAR_TYPES or is_torch_constant(first)) and bool(first == second)


def is_torch_constant(value: object) -> bool:
    """Return whether `value` is a torch dtype or device."""
    return type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device")


def _compute_digest(value: object) -> bytes | None:
    """Return the hash of the pickle of `value`, or None if it has none. The pickle is never stored or loaded."""
    with suppress(Exception):  # files and connections cannot be pickled, and the exception type varies
        return hashlib.sha256(pickle.dumps(value)).digest()
    return None


def _iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that `code` and its nested functions use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


class ObjectGraph:
    """A snapshot of all objects that `roots` reach through attributes, containers, closures, classes and globals.

    Objects whose ids are in `excluded_ids` are skipped, and `user_code` determines which objects are opaque.
    """

    def __init__(self, roots: dict[str, object], user_code: UserCode, excluded_ids: Collection[int] = ()) -> None:
        self.user_code = user_code
        self.nodes: dict[int, Node] = {}  # by the object's id
        self._variables: dict[tuple[int, str], GlobalVariable] = {}
        root_ids = {id(value) for value in roots.values()}
        for root, root_value in roots.items():
            pending = deque([(root, root_value)])
            while pending:
                path, value = pending.popleft()
                if id(value) in self.nodes or id(value) in excluded_ids or (id(value) in root_ids and path != root):
                    continue
                if isinstance(value, tuple):
                    children = [(f"[{index}]", item) for index, item in _enumerate_objects(value)]
                else:
                    children = self._add_node(value, path, root)
                pending += [(path + suffix, child) for suffix, child in children if type(child) not in SCALAR_TYPES]

    def read_if_changed(self, node: Node) -> Content | None:
        """Return the current content of `node` if it differs from the snapshot, or None if it is equal or opaque."""
        content = node.content and self.user_code.read_content(node.value)
        if content and node.content:
            snapshot = tuple(node.content.attributes.items()), node.content.payload
            return None if is_equal((tuple(content.attributes.items()), content.payload), snapshot) else content
        return None

    def has_hidden_change(self, node: Node) -> bool:
        """Return whether `node` is an opaque object that has changed, or an iterator, whose position is unknown."""
        if node.content:
            return False
        if isinstance(node.value, Iterator) and not isinstance(node.value, io.IOBase):
            return True
        return node.digest is not None and _compute_digest(node.value) != node.digest

    def restore_contents(self) -> None:
        """Restore each changed object to its content in the snapshot."""
        for node in self.nodes.values():
            if node.content and self.read_if_changed(node):
                write_attributes(node.value, node.content.attributes)
                write_payload(node.value, node.content.payload)

    def _add_node(self, value: Any, path: str, root: str) -> list[tuple[str, Any]]:
        """Add the node of `value` at `path` under `root`, and return its children, each with its path suffix."""
        # A read-only array cannot be restored, and may be a dataset that is too large to copy.
        is_constant = isinstance(value, np.ndarray) and not value.flags.writeable
        content = None if is_constant else self.user_code.read_content(value)
        has_digest = not (content or is_constant or isinstance(value, BOUND_METHODS))
        self.nodes[id(value)] = Node(value, path, root, content, _compute_digest(value) if has_digest else None)
        children = list(self._iterate_fixed_children(value, is_opaque=content is None))
        if content:
            children += [(f".{name}", attribute) for name, attribute in content.attributes.items()]
            children += [(f"[{index}]", item) for index, item in _enumerate_objects(content.payload)]
        return children

    def _iterate_fixed_children(self, value: Any, is_opaque: bool) -> Iterator[tuple[str, Any]]:
        """Yield the references of `value` that are outside its attributes, such as its class, closure and globals."""
        names: tuple[str, ...] = ()
        if isinstance(value, (*BOUND_METHODS, staticmethod, classmethod, property)):
            names = ("__self__", "__func__", "fget")
        elif isinstance(value, partial):
            names = ("func", "args", "keywords")
        elif is_opaque:
            return
        elif isinstance(value, type):
            names = ("__bases__",)
            yield from (
                (f".{name}", member)
                for name, member in vars(value).items()
                if name.startswith("__") and isinstance(member, FunctionType)
            )
        elif isinstance(value, FunctionType):
            names = ("__closure__", "__defaults__", "__kwdefaults__", "__wrapped__")
            yield from self._iterate_variables(value)
        elif self.user_code.has_module(type(value).__module__):
            names = ("__class__",)
        yield from ((f".{name}", getattr(value, name, None)) for name in names)

    def _iterate_variables(self, function: FunctionType) -> Iterator[tuple[str, GlobalVariable]]:
        """Yield the variables that `function` may use, from its globals and from user modules that it refers to."""
        names = sorted({name for name in _iterate_names(function.__code__) if not name.startswith("__")})
        modules = [function.__globals__.get(name) for name in names]
        namespaces = [("<globals>", function.__globals__)] + [
            (f"<{module.__name__}>", vars(module))
            for module in modules
            if isinstance(module, ModuleType) and self.user_code.has_module(module.__name__)
        ]
        if not self.user_code.has_module(function.__globals__.get("__name__")):  # a wrapper from a library's decorator
            return
        for label, namespace in namespaces:
            for name in names:
                if name in namespace:
                    variable = self._variables.setdefault((id(namespace), name), GlobalVariable(namespace, name))
                    yield f".{label}:{name}", variable


def _enumerate_objects(items: tuple[Any, ...]) -> Iterator[tuple[int, Any]]:
    """Return the elements of `items` that are not scalars, each with its index."""
    return ((index, item) for index, item in enumerate(items) if type(item) not in SCALAR_TYPES)
