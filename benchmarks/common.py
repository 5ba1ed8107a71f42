"""Helpers shared by the benchmarks: a random policy, timers and table output."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np
from tabulate import tabulate

import grouplearn
from grouplearn.state import Array
from grouplearn.sweep.resources import ResourceEstimator
from grouplearn.training.agent import Info
from grouplearn.training.factory import build_trainer
from grouplearn.training.trainer import Trainer
from grouplearn.utils.seeding import make_rng


class RandomPolicy:
    """A uniformly random policy over `action_count` actions, seeded with `seed`, for `run_episode`."""

    def __init__(self, seed: int, action_count: int) -> None:
        self._rng = make_rng(seed, "random policy")  # separate, so that reset seeds match the evaluation's
        self._action_count = action_count

    def begin_episode(self, rng: np.random.Generator) -> None:
        """Ignore `rng`, because the policy has a separate generator."""
        pass

    def select_action(self, obs: Array, info: Info) -> int:
        """Return a random action, regardless of `obs` and `info`."""
        return int(self._rng.integers(self._action_count))

    def compute_q_value(self, obs: Array, action: int) -> float:
        """Return 0 for every `obs` and `action`."""
        return 0.0


def make_trainer(overrides: Sequence[str]) -> Trainer:
    """Build the trainer of the single run that `overrides` describe, on the device that a sweep would select."""
    (run_config,) = grouplearn.plan(overrides)
    return build_trainer(run_config, ResourceEstimator().estimate_resources(run_config).placement)


def measure_step_microseconds(
    overrides: Sequence[str],
    seconds: float = 1.0,
    repeat_count: int = 5,
    clock: Callable[[], float] = time.process_time,
) -> list[float]:
    """Return `repeat_count` measurements of the microseconds per training step of the run `overrides`.

    The measurements cover complete episodes, start once every agent is updating, and take about `seconds` in total.
    `clock` returns the time in seconds.
    """
    trainer = make_trainer(overrides)
    progress, timings = trainer.progress, []
    while min(progress.updates) < 10:
        trainer.run_training_episode()
    for _ in range(repeat_count):
        first_step, start_time = progress.steps, clock()
        while clock() - start_time < seconds / repeat_count:
            trainer.run_training_episode()
        timings.append((clock() - start_time) / (progress.steps - first_step) * 1e6)
    return timings


def time_command(*command: str) -> float:
    """Run `command`, and return its wall-clock seconds."""
    start_time = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start_time


def time_python(*arguments: str) -> float:
    """Run this Python interpreter with `arguments`, and return its wall-clock seconds."""
    return time_command(sys.executable, *arguments)


def format_median_range(values: Sequence[float]) -> str:
    """Format `values` as "median (minimum–maximum)"."""
    low, median, high = min(values), statistics.median(values), max(values)
    if median >= 100:
        digits = 0
    elif median >= 5:
        digits = 1
    else:
        digits = 2
    return f"{median:,.{digits}f} ({low:,.{digits}f}–{high:,.{digits}f})"


def print_table(title: str, headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print `title`, and then `headers` and `rows` as a Markdown table."""
    print(f"\n{title}\n\n{tabulate(rows, headers, 'github', disable_numparse=True)}", flush=True)
