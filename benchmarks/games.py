"""Times env=atari and env=minatar against the same games through Gymnasium: python -m benchmarks.games."""

import time
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import grouplearn
from benchmarks.common import format_median_range, print_table
from grouplearn.envs.base import Env, Spaces

REPEAT_COUNT, MEASUREMENT_SECONDS = 5, 0.4


def _generate_step_timings(env: Env) -> Iterator[float]:
    """Yield measurements of the CPU microseconds per step of a random policy on `env`.

    Each measurement covers complete episodes, and each episode has a new seed.
    """
    rng, action_count = np.random.default_rng(0), Spaces.from_env(env).actions
    while True:
        step_count, start_time = 0, time.process_time()
        while time.process_time() - start_time < MEASUREMENT_SECONDS:
            env.reset(seed=int(rng.integers(2**31)))
            done = False
            while not done:
                _, _, terminated, truncated, _ = env.step(int(rng.random() * action_count))
                step_count, done = step_count + 1, terminated or truncated
        yield (time.process_time() - start_time) / step_count * 1e6


def _compare_envs(name: str, builtin_env: Env, gym_env: Env) -> list[str]:
    """Return the table row `name`, from alternating measurements of `builtin_env` and `gym_env`."""
    builtin_timings, gym_timings = _generate_step_timings(builtin_env), _generate_step_timings(gym_env)
    times = np.array([(next(builtin_timings), next(gym_timings)) for _ in range(REPEAT_COUNT)])
    return [
        name,
        *(format_median_range(column.tolist()) for column in (times[:, 0], times[:, 1], times[:, 1] / times[:, 0])),
    ]


def main() -> None:
    """Print the step times of two Atari games and two MinAtar games."""
    rows = []
    for game in "Pong", "Breakout":
        builtin_env = grouplearn.make_env(["env=atari", f"env.game={game}"])
        preprocessed_env = AtariPreprocessing(gym.make(f"ALE/{game}-v5", frameskip=1), noop_max=0)
        rows.append(_compare_envs(f"Atari's {game}", builtin_env, FrameStackObservation(preprocessed_env, 4)))
    for game, gym_name in ("breakout", "Breakout"), ("space_invaders", "SpaceInvaders"):
        builtin_env = grouplearn.make_env(["env=minatar", f"env.game={game}"])
        rows.append(
            _compare_envs(
                f"MinAtar's {game}", builtin_env, grouplearn.make_env(["env=gym", f"env.id=MinAtar/{gym_name}-v0"])
            )
        )
    print_table("µs per step of a random policy", ["Game", "Built in", "Through Gymnasium", "Ratio"], rows)


if __name__ == "__main__":
    main()
