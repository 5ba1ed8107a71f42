"""Reads and writes payloads: the data of containers, arrays, tensors and random generators, excluding attributes.

A payload is a tuple, so it can be compared with a snapshot. torch is used only if a plug-in has imported it.
"""

import ast
import json
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from grouplearn.state import Array

Payload = tuple[Any, ...]


class PayloadType(NamedTuple):
    """The payload functions of one type.

    `read(value)` returns the payload. `create(cls, payload)` allocates an object, which `write(value, payload)` then
    fills in place.
    """

    read: Callable[[Any], Payload]
    write: Callable[[Any, Payload], None]
    create: Callable[[Any, Payload], Any]


def find_payload_type(cls: type) -> PayloadType | None:
    """Return how to read and write instances of `cls`, or None if they have only attributes."""
    payload_types = PAYLOAD_TYPES
    if torch := sys.modules.get("torch"):
        payload_types = payload_types | {torch.Tensor: TENSOR, torch.Generator: TORCH_GENERATOR}
    return next((payload_types[base] for base in cls.__mro__ if base in payload_types), None)


def _build_collection_type(base: Any, add_all: Callable[[Any, Payload], None]) -> PayloadType:
    """Return the payload functions of the collection class `base`, whose method `add_all` inserts many items."""

    def write_items(collection: Any, items: Payload) -> None:
        base.clear(collection)
        add_all(collection, items)

    return PayloadType(
        lambda collection: tuple(base.__iter__(collection)), write_items, lambda cls, _: base.__new__(cls)
    )


def _build_mapping_type(base: Any) -> PayloadType:
    """Return the payload functions of the mapping class `base`."""

    def write_items(mapping: Any, items: Payload) -> None:
        base.clear(mapping)
        for key, value in items:
            base.__setitem__(mapping, key, value)

    return PayloadType(lambda mapping: tuple(base.items(mapping)), write_items, lambda cls, _: base.__new__(cls))


def _write_defaultdict(mapping: defaultdict[Any, Any], payload: Payload) -> None:
    mapping.default_factory = payload[0]
    PAYLOAD_TYPES[dict].write(mapping, payload[1:])


def read_array(array: Array) -> Payload:
    """Return the dtype, shape and bytes of `array`."""
    return repr(dtype_to_descr(array.dtype)), array.shape, array.tobytes()


def parse_array(payload: Payload) -> Array:
    """Return a read-only array from the `payload` of `read_array`. NumPy rejects a dtype that contains objects."""
    dtype, shape, data = payload
    return np.frombuffer(data, descr_to_dtype(ast.literal_eval(dtype))).reshape(shape)


def _write_array(array: Array, payload: Payload) -> None:
    if array.flags.writeable:  # a read-only array is a view, and is restored through its owner
        array[...] = parse_array(payload)


def _read_tensor(tensor: Any) -> Payload:
    torch = sys.modules["torch"]
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    is_trainable = tensor.is_leaf and tensor.requires_grad
    data = flat.view(torch.uint8).numpy().tobytes()
    return tensor.dtype, tuple(tensor.shape), data, tensor.device, is_trainable, tensor.grad if is_trainable else None


def _write_tensor(tensor: Any, payload: Payload) -> None:
    torch, (dtype, shape, data, _, is_trainable, gradient) = sys.modules["torch"], payload
    values = torch.empty(shape, dtype=dtype)
    values.reshape(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    if (tensor.shape, tensor.dtype) == (values.shape, dtype) and tensor.is_contiguous():
        tensor.data.copy_(values)
    else:
        tensor.data = values.to(tensor.device)
    if tensor.is_leaf:
        tensor.requires_grad_(is_trainable).grad = gradient


def _create_tensor(cls: Any, payload: Payload) -> Any:
    torch, (dtype, shape, _, device, *_) = sys.modules["torch"], payload
    return torch.Tensor._make_subclass(cls, torch.empty(shape, dtype=dtype, device=device))


def _format_rng_state(state: object) -> Payload:
    return (json.dumps(state, default=lambda value: value.tolist()),)


def _create_bit_generator(payload: Payload) -> np.random.BitGenerator:
    classes = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
    return classes[json.loads(payload[0])["bit_generator"]](0)


def _write_python_rng(rng: random.Random, payload: Payload) -> None:
    version, internal_state, next_gaussian = json.loads(payload[0])
    rng.setstate((version, tuple(internal_state), next_gaussian))


def _write_torch_rng(rng: Any, payload: Payload) -> None:
    rng.set_state(sys.modules["torch"].frombuffer(bytearray(payload[1]), dtype=sys.modules["torch"].uint8))


def _write_deque(queue: deque[Any], payload: Payload) -> None:
    deque.__init__(queue, payload[1:], payload[0])


PAYLOAD_TYPES: dict[type, PayloadType] = {
    list: _build_collection_type(list, list.extend),
    set: _build_collection_type(set, set.update),
    deque: PayloadType(lambda queue: (queue.maxlen, *queue), _write_deque, lambda cls, _: deque.__new__(cls)),
    dict: _build_mapping_type(dict),
    OrderedDict: _build_mapping_type(OrderedDict),
    defaultdict: PayloadType(
        lambda mapping: (mapping.default_factory, *mapping.items()),
        _write_defaultdict,
        lambda cls, _: defaultdict.__new__(cls),
    ),
    np.ndarray: PayloadType(read_array, _write_array, lambda cls, payload: parse_array(payload).view(cls).copy()),
    np.random.Generator: PayloadType(
        lambda rng: _format_rng_state(rng.bit_generator.state),
        lambda rng, payload: setattr(rng.bit_generator, "state", json.loads(payload[0])),
        lambda _, payload: np.random.Generator(_create_bit_generator(payload)),
    ),
    np.random.RandomState: PayloadType(
        lambda rng: _format_rng_state(rng.get_state(legacy=False)),
        lambda rng, payload: rng.set_state(json.loads(payload[0])),
        lambda _, payload: np.random.RandomState(_create_bit_generator(payload)),
    ),
    random.Random: PayloadType(
        lambda rng: _format_rng_state(random.Random.getstate(rng)),
        _write_python_rng,
        lambda cls, _: random.Random.__new__(cls),
    ),
}
TENSOR = PayloadType(_read_tensor, _write_tensor, _create_tensor)
TORCH_GENERATOR = PayloadType(
    lambda rng: (rng.device, rng.get_state().numpy().tobytes()),
    _write_torch_rng,
    lambda _, payload: sys.modules["torch"].Generator(payload[0]),
)
