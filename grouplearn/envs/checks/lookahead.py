"""Rejects a wrapper that steps the real environment and rolls it back, which adds lookahead rewards to the return."""

import hashlib
import pickle
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from grouplearn.envs.adapter.hooks import Method, install_hooks
from grouplearn.envs.adapter.validation import InvalidEnvError
from grouplearn.envs.base import Env

MAX_MONITORED_STEPS = 128

AttributeHashes = dict[str, bytes]
"""The hash of each attribute, by name."""


class StateRollbackDetector:
    """Hooks `wrapped_env` to raise InvalidEnvError if an attribute of its unwrapped environment is rolled back.

    Monitoring starts once one outer step has taken several inner steps, as under a wrapper that skips frames or looks
    ahead. It covers `MAX_MONITORED_STEPS` inner steps.
    """

    def __init__(self, wrapped_env: Env) -> None:
        self._env = wrapped_env.unwrapped
        self._inner_step_count, self._is_monitoring, self._remaining_step_count = 0, False, MAX_MONITORED_STEPS
        self._is_in_outer_step = self._is_in_inner_step = False
        self._pre_step_hashes: set[tuple[str, bytes]] = set()
        self._post_step_hashes: AttributeHashes = {}
        install_hooks(self._env, reset=self._monitor_reset, step=self._monitor_inner_step)
        install_hooks(wrapped_env, step=self._monitor_outer_step)

    def _monitor_outer_step(self, step: Method, action: object) -> Any:
        self._inner_step_count, self._is_in_outer_step = 0, True
        try:
            return step(action)
        finally:
            self._is_in_outer_step = False

    def _monitor_reset(self, reset: Method, *args: Any, **kwargs: Any) -> Any:
        self._pre_step_hashes, self._post_step_hashes = set(), {}
        return reset(*args, **kwargs)

    def _monitor_inner_step(self, step: Method, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_inner_step or not self._is_in_outer_step:  # such a step does not add to the return
            return step(*args, **kwargs)
        self._inner_step_count += 1
        self._is_monitoring = (self._is_monitoring or self._inner_step_count > 1) and self._remaining_step_count > 0
        if self._is_monitoring:
            self._remaining_step_count -= 1
            self._check_rollback(hash_attributes(self._env))
        self._is_in_inner_step = True
        try:
            return step(*args, **kwargs)
        finally:
            self._is_in_inner_step = False
            if self._is_monitoring:
                self._post_step_hashes = hash_attributes(self._env)

    def _check_rollback(self, hashes: AttributeHashes) -> None:
        """Raise if one of `hashes` changed since the last inner step to a value that it had before an earlier step."""
        for name, digest in hashes.items():
            if digest != self._post_step_hashes.get(name, digest) and (name, digest) in self._pre_step_hashes:
                raise InvalidEnvError(
                    f"A wrapper steps the environment and then restores its attribute `{name}`. Returns are summed "
                    "from the unwrapped environment's rewards, so they would include those lookahead steps. Step a "
                    "copy instead, as in copy.deepcopy(self.unwrapped).step(action)."
                )
        self._pre_step_hashes.update(hashes.items())


def hash_attributes(env: Env, excluded: Collection[str] = ()) -> AttributeHashes:
    """Return the hash of each attribute of `env` that can be pickled and is not in `excluded`."""
    hashes = {}
    for name, value in vars(env).items():
        if name in excluded:
            continue
        with suppress(Exception):  # unpicklable objects, such as windows or connections, raise various types
            hashes[name] = hashlib.sha256(pickle.dumps(value)).digest()
    return hashes
