"""Seeds every RNG that a user's environment may use, even if it ignores the seed of `reset`."""

import hashlib
import random
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from grouplearn.envs.base import Env
from grouplearn.utils.seeding import seed_global_rngs

SeedableRng = np.random.BitGenerator | np.random.RandomState | random.Random


class EnvRngSeeder:
    """Finds and seeds the RNGs of `wrapper_chain`.

    It searches the spaces and attributes of the environment and each wrapper, the attributes of those attributes, and
    their classes and modules.
    """

    def __init__(self, wrapper_chain: Sequence[Env]) -> None:
        # Gymnasium creates the RNGs of environments and spaces lazily, with no seed.
        spaces = [space for env in wrapper_chain for space in (env.observation_space, env.action_space)]
        owners: list[Env | gym.Space[Any]] = [
            wrapper_chain[-1],
            *(leaf for space in spaces for leaf in _iterate_leaf_spaces(space)),
        ]
        self._lazy_rngs = [
            owner.np_random.bit_generator for owner in owners if getattr(owner, "_np_random", None) is None
        ]
        candidates: list[object] = [wrapper_chain[-1].np_random]
        for env in wrapper_chain:
            attributes = list(vars(env).values())
            helper_objects = [
                value for value in attributes if hasattr(value, "__dict__") and not isinstance(value, ModuleType)
            ]
            candidates += [env.observation_space, env.action_space, *attributes]
            for owner in (*helper_objects, *type(env).__mro__, sys.modules.get(type(env).__module__)):
                candidates += getattr(owner, "__dict__", {}).values()
        rngs = (rng for candidate in candidates for rng in _find_rngs(candidate))
        self._rngs = list({id(rng): rng for rng in rngs}.values())

    def seed_all_rngs(self, seed: int) -> None:
        """Seed the global RNGs and all of the environment's from `seed`."""
        seed_global_rngs(seed)
        _seed_rngs(self._rngs, seed)

    def seed_lazy_rngs(self, seed: int) -> None:
        """Seed from `seed` only the RNGs that Gymnasium created lazily when this object searched for them."""
        _seed_rngs(self._lazy_rngs, seed)


def _seed_rngs(rngs: Sequence[SeedableRng], seed: int) -> None:
    """Seed each of `rngs` in place, with a hash of `seed` and its index."""
    for index, rng in enumerate(rngs):
        bits = int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=16).digest())
        if isinstance(rng, np.random.PCG64):
            # This is NumPy's default, so the most common. Setting its state takes a tenth of the time of seeding it.
            rng.state = {
                "bit_generator": "PCG64",
                "state": {"state": bits, "inc": 2 * index + 1},
                "has_uint32": 0,
                "uinteger": 0,
            }
        elif isinstance(rng, np.random.BitGenerator):
            rng.state = type(rng)(bits).state
        else:
            rng.seed(bits % 2**32)


def _iterate_leaf_spaces(space: gym.Space[Any]) -> Iterator[gym.Space[Any]]:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for subspace in space.values() if isinstance(space, gym.spaces.Dict) else space:
            yield from _iterate_leaf_spaces(subspace)
    else:
        yield space


def _find_rngs(value: object) -> Iterator[SeedableRng]:
    if isinstance(value, gym.spaces.Space):
        for leaf in _iterate_leaf_spaces(value):
            yield from _find_rngs(leaf.np_random)
    elif isinstance(value, np.random.Generator):
        yield value.bit_generator
    elif isinstance(value, np.random.RandomState | random.Random):
        yield value
