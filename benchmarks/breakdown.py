"""Measures how a training step's time divides among its components: python -m benchmarks.breakdown.

A profiler's overhead would dominate steps this short. So the script times EPISODE_COUNT training episodes, and then
times their environment steps and their gradient updates separately.
"""

import time
import timeit
from typing import Any, SupportsFloat

import gymnasium as gym

from benchmarks.common import make_trainer, print_table
from grouplearn.envs.base import Env
from grouplearn.state import Array

SHARING_OVERRIDES = ("sharing=shared", "sharing=class_specific")
CASES = [
    *(f"roster=a{width}" for width in (16, 64, 256)),
    *(
        f"{task_override} {sharing}"
        for task_override in ("protocol=cs_dqn", "env=lunar_lander", "env=maze")
        for sharing in SHARING_OVERRIDES
    ),
]
EPISODE_COUNT = 60


class _ActionRecorder(gym.Wrapper[Array, int, Array, int]):
    """A wrapper that records each episode's reset seed and actions in `episodes`."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.episodes: list[tuple[int, list[int]]] = []

    def reset(self, **kwargs: Any) -> tuple[Array, dict[str, Any]]:
        """Record the seed in `kwargs`, and reset the environment."""
        self.episodes.append((kwargs["seed"], []))
        return self.env.reset(**kwargs)

    def step(self, action: int) -> tuple[Array, SupportsFloat, bool, bool, dict[str, Any]]:
        """Record `action`, and step the environment."""
        self.episodes[-1][1].append(action)
        return self.env.step(action)


def _measure_case(case: str) -> list[str]:
    """Return the table row for the overrides `case`: the fractions of time in updates, environment and the rest."""
    # The trainers have the same seed, so they run the same episodes.
    timed_trainer, recorded_trainer = make_trainer(case.split()), make_trainer(case.split())
    recorded_trainer.env = recorder = _ActionRecorder(recorded_trainer.env)
    for _ in range(EPISODE_COUNT):
        recorded_trainer.run_training_episode()
    total_seconds = timeit.timeit(timed_trainer.run_training_episode, number=EPISODE_COUNT)

    start_time = time.perf_counter()
    for seed, actions in recorder.episodes:
        timed_trainer.env.reset(seed=seed)
        for action in actions:
            timed_trainer.env.step(action)
    env_seconds = time.perf_counter() - start_time

    agent = timed_trainer.group.agents[0]
    seconds_per_update = timeit.timeit(lambda: agent.learners[0].update_networks(agent.batches[0]), number=2000) / 2000
    update_seconds = seconds_per_update * timed_trainer.progress.updates[0] * len(agent.learners)
    fractions = (
        f"{seconds / total_seconds:.0%}"
        for seconds in (update_seconds, env_seconds, total_seconds - update_seconds - env_seconds)
    )
    return [case, *fractions]


if __name__ == "__main__":
    headers = ["Overrides", "Gradient arithmetic", "Environment", "Acting, storing, sampling, the loop"]
    print_table(
        f"Fractions of the first {EPISODE_COUNT} episodes' time", headers, [_measure_case(case) for case in CASES]
    )
