"""Runs the same actions on the built-in NES emulator and on nes-py, and stops at the first difference.

    python -m benchmarks.emulators [STEPS] [RUN_DIR ...]
    python -m benchmarks.emulators levels [LEVEL ...]

The first command plays level 1-1. The trained policy of each RUN_DIR selects the actions in a fraction of the episodes.
The second plays each level, by default all 32: the route that `benchmarks.mario_routes` stored, then random episodes.
"""

import itertools
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import grouplearn
from benchmarks.common import print_table
from benchmarks.mario_routes import load_routes
from grouplearn.envs.mario import Mario
from grouplearn.envs.mario.env import MarioEnv
from grouplearn.envs.mario.level import LEVEL_NAMES, Y_PAGE
from grouplearn.state import Array

PolicyFunction = Callable[[Array], int]

RECORDED_EPISODES = json.loads((Path(__file__).parents[1] / "tests/data/mario_episodes.json").read_text())["episodes"]
DEFAULT_SKIP_AND_SIZE = (4, 84)
OTHER_SKIPS_AND_SIZES = [(1, 84), (2, 42), (3, 100), (5, 37), (6, 240), (8, 64)]
RANDOM_STEPS_PER_LEVEL = 300


def make_emulator_envs(skip: int, size: int, max_noop_frames: int, level: str = "1-1") -> list[MarioEnv]:
    """Return an evaluation environment for `level` on the built-in emulator, and one on nes-py.

    `skip` is the frame skip, `size` is the observation's height and width, and each episode starts with up to
    `max_noop_frames` no-op frames.
    """
    envs = [
        Mario(skip, size, 4, max_noop_frames, emulator, level).make_env(evaluation=True)
        for emulator in ("builtin", "nes_py")
    ]
    return [env for env in envs if isinstance(env, MarioEnv)]


def compare_episode(
    envs: Sequence[MarioEnv], policy: PolicyFunction, seed: int, max_steps: int | None = None
) -> tuple[int, str]:
    """Run one episode of `policy` on both `envs`, reset with `seed`, and return its length and termination cause.

    The cause is "limit" at `max_steps` steps. Raise AssertionError if their step results, RAM or screens differ.
    """
    (builtin_env, reference_env), step_count, terminated = envs, 0, False
    results: list[tuple[Any, ...]] = [env.reset(seed=seed) for env in envs]
    while True:
        (obs, *outputs), (reference_obs, *reference_outputs) = results
        error_prefix = f"seed {seed}, step {step_count}"
        assert outputs == reference_outputs, f"{error_prefix}: {outputs} against {reference_outputs}"
        assert builtin_env.level.emulator.ram == reference_env.level.emulator.ram, f"{error_prefix}: the RAM differs"
        screen, reference_screen = (env.level.emulator.render_grayscale() for env in envs)
        assert np.array_equal(screen, reference_screen), f"{error_prefix}: the screens differ"
        assert np.array_equal(obs, reference_obs), f"{error_prefix}: the observations differ"
        if terminated or step_count == max_steps:
            assert np.array_equal(builtin_env.render(), reference_env.render()), (
                f"{error_prefix}: the RGB frames differ"
            )
            return step_count, _get_termination_cause(builtin_env) if terminated else "limit"
        action = policy(obs)
        results = [env.step(action) for env in envs]
        step_count, terminated = step_count + 1, results[0][2]


def _get_termination_cause(env: MarioEnv) -> str:
    """Return why the episode of `env` ended: "flag", "clock" (the level timer expired), "pit" or "enemy"."""
    level = env.level
    if level.is_at_flag:
        return "flag"
    if level.clock == 0:
        return "clock"
    return "pit" if level.emulator.ram[Y_PAGE] > 1 else "enemy"


def make_sticky_policy(rng: np.random.Generator, switch_probability: float) -> PolicyFunction:
    """Return a policy that switches its action with `switch_probability`, using `rng`. At 0.5 it is uniform."""
    action = 0

    def select_action(obs: Array) -> int:
        nonlocal action
        if rng.random() < switch_probability:
            action = 1 - action
        return action

    return select_action


def make_playback_policy(actions: str, fallback_policy: PolicyFunction) -> PolicyFunction:
    """Return a policy that replays `actions`, one digit per step, and then follows `fallback_policy`."""
    remaining_actions = iter(actions)
    return lambda obs: int(action) if (action := next(remaining_actions, "")) else fallback_policy(obs)


def _make_epsilon_greedy_policy(policy: PolicyFunction, rng: np.random.Generator) -> PolicyFunction:
    return lambda obs: int(rng.integers(2)) if rng.random() < 0.05 else policy(obs)


def _generate_episode_cases(
    trained_policies: list[PolicyFunction], rng: np.random.Generator
) -> Iterator[tuple[str, list[MarioEnv], PolicyFunction]]:
    """Yield the case name, environment pair and policy of each episode, indefinitely."""
    default_envs, noop_envs = (
        make_emulator_envs(*DEFAULT_SKIP_AND_SIZE, 0),
        make_emulator_envs(*DEFAULT_SKIP_AND_SIZE, 300),
    )
    other_envs = [make_emulator_envs(skip, size, 30) for skip, size in OTHER_SKIPS_AND_SIZES]
    actions_to_flag = RECORDED_EPISODES[0]["actions"]
    for cycle in itertools.count():
        yield "random", default_envs, make_sticky_policy(rng, 0.5)
        yield "sticky", default_envs, make_sticky_policy(rng, rng.uniform(0.05, 0.3))
        yield "no-op start", noop_envs, make_sticky_policy(rng, 0.2)
        yield "other skip and size", other_envs[cycle % len(other_envs)], make_sticky_policy(rng, 0.2)
        yield (
            "recorded, then sticky",
            default_envs,
            make_playback_policy(actions_to_flag[: rng.integers(100, 500)], make_sticky_policy(rng, 0.2)),
        )
        for policy in trained_policies:
            yield "trained", noop_envs if cycle % 2 else default_envs, _make_epsilon_greedy_policy(policy, rng)
        if cycle % 20 == 0:  # jump over the first enemy, then walk into a pipe until the level timer expires
            yield "stuck", default_envs, make_playback_policy(actions_to_flag[: rng.integers(40, 60)], lambda _: 0)


def main(min_step_count: int, run_directories: list[str]) -> None:
    """Compare the emulators for at least `min_step_count` steps, including the policies of `run_directories`."""
    trained_policies: list[PolicyFunction] = [grouplearn.load_policy(directory) for directory in run_directories]
    step_counts: Counter[str] = Counter()
    termination_counts: Counter[tuple[str, str]] = Counter()
    for seed, (case_name, envs, policy) in enumerate(
        _generate_episode_cases(trained_policies, np.random.default_rng(0))
    ):
        length, cause = compare_episode(envs, policy, seed)
        step_counts[case_name] += length
        termination_counts[case_name, cause] += 1
        if step_counts.total() >= min_step_count:
            break
    causes = ["enemy", "pit", "clock", "flag"]
    rows = [
        [case_name, f"{count:,}", *(termination_counts[case_name, cause] for cause in causes)]
        for case_name, count in step_counts.items()
    ]
    print_table(f"The emulators matched on all {step_counts.total():,} steps", ["Case", "Steps", *causes], rows)


def compare_level_start(env: MarioEnv, level: str) -> None:
    """Raise AssertionError unless `env` starts with the RAM and screen of gym-super-mario-bros's `level`."""
    from gym_super_mario_bros import SuperMarioBrosEnv

    reference_env = SuperMarioBrosEnv(target=tuple(map(int, level.split("-"))))
    expected_screen, _ = reference_env.reset()
    env.reset(seed=0)
    assert env.level.emulator.ram == reference_env.ram.data, f"level {level}: the RAM differs at the start"
    assert np.array_equal(env.render(), expected_screen), f"level {level}: the screens differ at the start"
    reference_env.close()


def compare_levels(level_names: Sequence[str]) -> None:
    """Compare the emulators on each of `level_names`, and each level's start with gym-super-mario-bros."""
    routes, rng, rows, total_step_count = load_routes(), np.random.default_rng(0), [], 0
    for level in level_names:
        print(level, end=" ", file=sys.stderr, flush=True)
        envs, actions = make_emulator_envs(*DEFAULT_SKIP_AND_SIZE, 0, level), routes[level]["actions"]
        compare_level_start(envs[0], level)
        route_length, route_cause = compare_episode(envs, make_playback_policy(actions, lambda _: 0), 0, len(actions))
        distance = envs[0].level.distance
        envs = make_emulator_envs(*DEFAULT_SKIP_AND_SIZE, 30, level)
        causes, remaining_steps = list[str](), RANDOM_STEPS_PER_LEVEL
        while remaining_steps:
            length, cause = compare_episode(envs, make_sticky_policy(rng, 0.2), len(causes), remaining_steps)
            remaining_steps -= length
            causes.append(cause)
        total_step_count += route_length + RANDOM_STEPS_PER_LEVEL
        rows.append([level, route_length, route_cause, distance, ", ".join(sorted(set(causes)))])
    headers = ["Level", "Route steps", "Route end", "Last x", "Ends of random episodes"]
    print_table(f"The emulators matched on all {total_step_count:,} steps", headers, rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["levels"]:
        compare_levels(sys.argv[2:] or LEVEL_NAMES)
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 200_000, sys.argv[2:])
