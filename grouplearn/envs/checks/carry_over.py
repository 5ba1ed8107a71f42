"""Finds the attributes in which an environment or a wrapper carries state over from one episode to the next."""

from collections.abc import Sequence

import numpy as np

from grouplearn.envs.adapter.hooks import PASSTHROUGH_WRAPPERS
from grouplearn.envs.base import Env
from grouplearn.envs.checks.lookahead import hash_attributes

AttributeKey = tuple[int, str]  # the index in the wrapper chain, outermost first, and the attribute's name


def hash_wrapper_chain(wrapper_chain: Sequence[Env]) -> dict[AttributeKey, bytes]:
    """Return the hash of each picklable attribute in `wrapper_chain`, except each wrapper's `env`."""
    return {
        (index, name): digest
        for index, env in enumerate(wrapper_chain)
        if not isinstance(env, PASSTHROUGH_WRAPPERS)
        for name, digest in hash_attributes(env, excluded=("env",)).items()
    }


def format_changed_attributes(wrapper_chain: Sequence[Env], previous_hashes: dict[AttributeKey, bytes]) -> list[str]:
    """Return `Class.attribute` for each attribute in `wrapper_chain` whose hash differs from `previous_hashes`."""
    changed_keys = [
        key for key, digest in hash_wrapper_chain(wrapper_chain).items() if previous_hashes.get(key) != digest
    ]
    return [f"`{type(wrapper_chain[index]).__name__}.{name}`" for index, name in changed_keys]


def get_scalar_attributes(wrapper_chain: Sequence[Env]) -> dict[AttributeKey, float]:
    """Return each int or float attribute in `wrapper_chain`, as a Python scalar."""
    return {
        (index, name): value.item() if isinstance(value, np.generic) else value
        for index, env in enumerate(wrapper_chain)
        for name, value in vars(env).items()
        if isinstance(value, int | float | np.integer | np.floating)
    }
