"""Derives random generators from a run's seed, and seeds or preserves the global ones."""

import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def make_rng(seed: int, purpose: str, *index: int) -> np.random.Generator:
    """Return the random generator for one source of randomness in the run with `seed`.

    Generators with a different `purpose` or `index` are independent. `purpose` is seed material, so renaming one
    changes results.
    """
    key = (*purpose.encode(), 256, *index)  # 256 is not a byte value, so it is an unambiguous separator
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def seed_global_rngs(seed: int) -> None:
    """Seed the global generators of Python, NumPy and, if it is imported, torch from `seed`.

    All three are Mersenne Twisters, so each gets a different seed, to keep them from producing the same sequence.
    """
    random.seed(seed)
    np.random.seed(zlib.crc32(f"numpy {seed}".encode()))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(zlib.crc32(f"torch {seed}".encode()))


class GlobalRngStates:
    """A copy of the states of Python's, NumPy's and torch's global generators."""

    def __init__(self) -> None:
        torch = sys.modules.get("torch")
        self._python_state, self._numpy_state = random.getstate(), np.random.get_state()
        self._torch_state = torch.get_rng_state() if torch else None

    def restore_states(self) -> None:
        """Set the global generators to these states. If torch was imported since the copy, it is left unseeded."""
        random.setstate(self._python_state)
        np.random.set_state(self._numpy_state)
        if self._torch_state is not None:
            sys.modules["torch"].set_rng_state(self._torch_state)
        elif torch := sys.modules.get("torch"):
            torch.default_generator.seed()


@contextmanager
def preserve_global_rngs() -> Iterator[None]:
    """On exit, restore the global generators to the states that they had on entry."""
    states = GlobalRngStates()
    try:
        yield
    finally:
        states.restore_states()


@contextmanager
def use_global_seed(seed: int) -> Iterator[None]:
    """Seed the global generators with `seed` for the duration of the block, then restore their previous states."""
    with preserve_global_rngs():
        seed_global_rngs(seed)
        yield
