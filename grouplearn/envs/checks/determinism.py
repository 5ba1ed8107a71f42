"""Checks that an episode of a user's environment depends only on its seed and actions.

Checkpoints do not include the environment. If it were nondeterministic, or kept state between episodes, a resumed run
and `grouplearn.play` would see a different environment than training did.

The checks compare digests of random rollouts. They also compare the attributes that typically store a layout, because a
random rollout may never reach all of it.
"""

import copy
import hashlib
import math
import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from grouplearn.envs.adapter.hooks import PASSTHROUGH_WRAPPERS
from grouplearn.envs.adapter.validation import InvalidEnvError, NonFiniteError
from grouplearn.envs.adapter.wrapper import EnvAdapter
from grouplearn.envs.base import UNWRAPPED_RETURN_KEY, Env
from grouplearn.envs.checks.carry_over import (
    AttributeKey,
    format_changed_attributes,
    get_scalar_attributes,
    hash_wrapper_chain,
)
from grouplearn.envs.checks.lookahead import StateRollbackDetector
from grouplearn.envs.multi_agent.team_env import TeamEnv
from grouplearn.state import State
from grouplearn.utils.seeding import make_rng, preserve_global_rngs

INITIAL_CHECK_STEPS, PERIODIC_CHECK_STEPS = 256, 64
MAX_ROLLOUT_EPISODES, SHORT_EPISODE_STEPS = 16, 64
# A rollout of full-length episodes stops at the timeout (in seconds), but not before the minimum step count.
MIN_LONG_ROLLOUT_STEPS, MAX_LONG_ROLLOUT_STEPS, LONG_ROLLOUT_TIMEOUT = 1_000, 10_000, 0.1
MAX_SNAPSHOT_INTEGER = 2**15  # a larger scalar is probably a timestamp, an address or a port
NONDETERMINISTIC_HINT = (
    "If this is intended, register the environment with nondeterministic=True. Its runs will not be reproducible."
)
ENV_CHANGED_MESSAGE = (
    "The environment differs from the one that this run's checkpoint was trained on: the same seed and actions give a "
    "different episode. It was edited, or it differs between processes. Delete the checkpoint to restart the run."
)

AdaptedEnv = EnvAdapter | TeamEnv
AttributeSnapshot = dict[str, object]


def snapshot_attributes(env: Env) -> AttributeSnapshot:
    """Return the unwrapped `env`'s attributes that are arrays (as hashes), integers or containers of integers.

    Other attributes, such as a start time or a directory name, may differ harmlessly between instances.
    """
    snapshot: AttributeSnapshot = {}
    for name, value in vars(env).items():
        if isinstance(value, np.ndarray) and value.dtype != object:
            snapshot[name] = hashlib.sha256(value.tobytes()).digest()
        elif isinstance(value, int | np.integer):
            if abs(int(value)) < MAX_SNAPSHOT_INTEGER and value != os.getpid():
                snapshot[name] = int(value)
        elif _has_only_integers(value):
            snapshot[name] = copy.deepcopy(value)
    return snapshot


def find_differing_attributes(first: AttributeSnapshot, second: AttributeSnapshot) -> list[str]:
    """Return the names whose values differ between the snapshots `first` and `second`.

    An integer that is larger by exactly 1 in `second` is assumed to count instances, and is ignored.
    """
    names = []
    for name, value in first.items():
        other_value = second.get(name, value)
        is_instance_counter = isinstance(value, int) and other_value == value + 1
        if other_value != value and not is_instance_counter:
            names.append(name)
    return names


def _has_only_integers(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_has_only_integers, value.values())) and all(map(_is_primitive_key, value))
    if isinstance(value, list | tuple | set):
        return all(map(_has_only_integers, value))
    return isinstance(value, int | np.integer)


def _is_primitive_key(key: object) -> bool:
    return isinstance(key, str) or _has_only_integers(key)


class RolloutResult(NamedTuple):
    """The result of `run_random_rollout`."""

    digest: str  # a hash of all observations, rewards, returns, terminations and truncations
    step_count: int
    is_truncated: bool  # whether the rollout's limit on episode length stopped an episode


def run_random_rollout(
    env: AdaptedEnv, max_steps: int, max_episode_steps: int = SHORT_EPISODE_STEPS, timeout: float = math.inf
) -> RolloutResult:
    """Run episodes of random legal actions in `env`, always with the same seeds, and hash the outputs.

    Each episode is truncated at `max_episode_steps`. The rollout stops after `MAX_ROLLOUT_EPISODES` episodes, after
    `max_steps` steps in total, or after `timeout` seconds if it has taken `MIN_LONG_ROLLOUT_STEPS` steps.
    """
    hasher, step_count, is_truncated, deadline = hashlib.sha256(), 0, False, time.monotonic() + timeout
    for episode in range(MAX_ROLLOUT_EPISODES):
        rng = make_rng(0, "rehearsal", episode)
        try:
            obs, info = env.reset(seed=int(rng.integers(2**31)))
            hasher.update(obs.data)
            for length in range(1, max_episode_steps + 1):
                step_count += 1
                obs, reward, terminated, truncated, info = env.step(env.sample_legal_action(info, rng))
                hasher.update(obs.data)
                hasher.update(np.array([reward, info[UNWRAPPED_RETURN_KEY], terminated, truncated], np.float32).data)
                if step_count >= MIN_LONG_ROLLOUT_STEPS and time.monotonic() > deadline:
                    max_steps = step_count
                if terminated or truncated or step_count == max_steps:
                    break
                is_truncated |= length == max_episode_steps
        except NonFiniteError:
            # A non-finite value in only some episodes need not stop a sweep. It fails the runs that encounter it.
            if episode == 0 and step_count <= SHORT_EPISODE_STEPS:
                raise
        if step_count == max_steps:
            break
    return RolloutResult(hasher.hexdigest(), step_count, is_truncated)


class EnvCheckResult(NamedTuple):
    """The result of the environment check on one instance."""

    digests: list[str]  # one for the short episodes and, if any was truncated, one for full-length episodes
    long_step_count: int  # the steps of the full-length episodes, or 0 if there were none
    snapshot: AttributeSnapshot
    modules: list[str]  # the modules that define the classes of the environment and its wrappers


def run_initial_check(env: AdaptedEnv) -> EnvCheckResult:
    """Run a rollout of short episodes in `env` and, if any was truncated, a rollout of full-length episodes."""
    short_rollout = run_random_rollout(env, INITIAL_CHECK_STEPS)
    if not short_rollout.is_truncated or _is_declared_nondeterministic(env):
        return _build_check_result(env, [short_rollout.digest], 0)
    long_rollout = run_random_rollout(env, MAX_LONG_ROLLOUT_STEPS, MAX_LONG_ROLLOUT_STEPS, LONG_ROLLOUT_TIMEOUT)
    return _build_check_result(env, [short_rollout.digest, long_rollout.digest], long_rollout.step_count)


def repeat_check(env: AdaptedEnv, long_step_count: int) -> EnvCheckResult:
    """Repeat the rollouts of `run_initial_check` in `env`, with the `long_step_count` of its result."""
    digests = [run_random_rollout(env, INITIAL_CHECK_STEPS).digest]
    if long_step_count:
        digests.append(run_random_rollout(env, long_step_count, MAX_LONG_ROLLOUT_STEPS).digest)
    return _build_check_result(env, digests, long_step_count)


def _build_check_result(env: AdaptedEnv, digests: list[str], long_step_count: int) -> EnvCheckResult:
    modules = [base.__module__ for wrapper in env.wrapper_chain for base in type(wrapper).__mro__]
    return EnvCheckResult(digests, long_step_count, snapshot_attributes(env.wrapper_chain[-1]), modules)


def check_env_determinism(make_env: Callable[[], AdaptedEnv]) -> EnvCheckResult | None:
    """Run the same rollouts twice in one instance from `make_env`, and once in a second instance.

    Only one instance is open at a time. Raise InvalidEnvError if the results differ. Otherwise return the common
    result, or None if the environment is registered with `nondeterministic=True`.
    """
    with closing(make_env()) as env:
        if isinstance(env, EnvAdapter) and len(env.wrapper_chain) > 1:
            StateRollbackDetector(env.env)
        first_result = run_initial_check(env)
        env.validate_contrast()
        if _is_declared_nondeterministic(env):
            return None
        repeated_result = repeat_check(env, first_result.long_step_count)
        # Detect Gymnasium's normalizing wrappers by attribute: with sparse rewards, a short rollout would miss them.
        has_normalizer = any(getattr(wrapper, "update_running_mean", False) for wrapper in env.wrapper_chain)
        carry_over_error = (
            _build_carry_over_error(env) if first_result.digests != repeated_result.digests or has_normalizer else None
        )
    with closing(make_env()) as second_env:
        second_result = repeat_check(second_env, first_result.long_step_count)
    differing_names = find_differing_attributes(first_result.snapshot, second_result.snapshot)
    if first_result.digests != second_result.digests or differing_names:
        detail = f" (the attribute `{differing_names[0]}` differs)" if differing_names else ""
        raise InvalidEnvError(
            f"Two instances of the environment differ under the same seeds{detail}, so runs would not be "
            "reproducible. It probably uses the clock or an unseeded random generator. Pass its layout or seed as an "
            "argument, or sample from np.random in __init__ and from self.np_random afterwards. "
            f"{NONDETERMINISTIC_HINT}"
        )
    if carry_over_error:
        raise carry_over_error
    common_attributes = {
        name: value for name, value in first_result.snapshot.items() if value == second_result.snapshot.get(name)
    }
    return first_result._replace(snapshot=common_attributes)


class DeterminismMonitor:
    """Repeats one random rollout in `env` during a run, to detect late changes such as a curriculum.

    The checkpoint state includes the environment's counter attributes, so that such a change also occurs, and is
    detected, in a resumed run.
    """

    def __init__(self, env: AdaptedEnv) -> None:
        self.env, self._expected_digest, self._next_check_episode, self._is_resuming = env, "", 0, False
        self._counter_keys: list[AttributeKey] = []

    @property
    def has_seen_mask(self) -> bool:
        """Whether the environment has returned an action mask during this run."""
        return self.env.has_seen_mask

    def check_if_due(self, episode: int) -> None:
        """Check when a run starts or resumes, and then at exponentially growing intervals of the index `episode`."""
        if episode >= self._next_check_episode:
            self._next_check_episode = 4 * episode + 64
            self.check_determinism()

    def check_determinism(self) -> None:
        """Run the rollout, and raise InvalidEnvError if its digest differs from that of the run's first check."""
        if _is_declared_nondeterministic(self.env):
            return
        with preserve_global_rngs():  # a resumed run checks at different episodes, which must not affect training
            digest = run_random_rollout(self.env, PERIODIC_CHECK_STEPS).digest
            if not self._expected_digest:
                self._counter_keys = self._find_counters()
        if self._expected_digest and digest != self._expected_digest:
            has_been_edited = self._is_resuming and not self._counter_keys
            raise InvalidEnvError(ENV_CHANGED_MESSAGE) if has_been_edited else _build_carry_over_error(self.env)
        self._expected_digest, self._is_resuming = digest, False

    def _find_counters(self) -> list[AttributeKey]:
        """Repeat the rollout, and return the keys of the scalar attributes that have changed."""
        wrapper_chain = self.env.wrapper_chain
        previous_values = get_scalar_attributes(wrapper_chain)
        run_random_rollout(self.env, PERIODIC_CHECK_STEPS)
        return [
            key
            for key, value in get_scalar_attributes(wrapper_chain).items()
            if value != previous_values.get(key, value)
        ]

    def state(self) -> State:
        """Return the checkpoint state."""
        scalars = get_scalar_attributes(self.env.wrapper_chain)
        counters = [[*key, scalars[key]] for key in self._counter_keys if key in scalars]
        return {"expected": self._expected_digest, "saw_mask": self.env.has_seen_mask, "counters": counters}

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`, including the environment's counter attributes."""
        self._expected_digest, self.env.has_seen_mask = state["expected"], state["saw_mask"]
        self._is_resuming = True
        for index, name, value in state.get("counters", []):
            attributes = vars(self.env.wrapper_chain[index])
            if isinstance(attributes.get(name), int | float | np.number):
                attributes[name] = type(attributes[name])(value) if isinstance(attributes[name], np.number) else value
                self._counter_keys.append((index, name))


def _is_declared_nondeterministic(env: AdaptedEnv) -> bool:
    spec = env.unwrapped.spec
    return spec is not None and spec.nondeterministic


def _build_carry_over_error(env: AdaptedEnv) -> InvalidEnvError:
    """Return the error for state that `env` keeps between episodes, naming attributes that a rollout changes."""
    with suppress(InvalidEnvError):
        run_random_rollout(env, PERIODIC_CHECK_STEPS)
    hashes = hash_wrapper_chain(env.wrapper_chain)
    with suppress(InvalidEnvError):
        run_random_rollout(env, PERIODIC_CHECK_STEPS)
    changed_attributes = format_changed_attributes(env.wrapper_chain, hashes)
    example = ", ".join(changed_attributes[:4]) if changed_attributes else "running statistics or a counter"
    wrapper_names = [
        type(wrapper).__name__ for wrapper in env.wrapper_chain[:-1] if not isinstance(wrapper, PASSTHROUGH_WRAPPERS)
    ]
    subject = (
        f"The environment, or a wrapper of it ({', '.join(wrapper_names)})," if wrapper_names else "The environment"
    )
    return InvalidEnvError(
        f"{subject} gives a different episode when the same seed and actions are repeated: it keeps state between "
        f"episodes, such as {example}. That state is not saved with the run, so a resumed run and a saved agent would "
        "give incorrect results. Clear that state in reset(), and replace running normalization with fixed scaling. "
        f"{NONDETERMINISTIC_HINT}"
    )
