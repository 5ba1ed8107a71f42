"""Steps per second of Mario and Luigi together, alone and on every core: python -m benchmarks.mario [cpu|cuda]."""

import multiprocessing
import statistics
import sys
import time
from threading import Barrier

from loky import ProcessPoolExecutor, cpu_count

from benchmarks.common import make_trainer, print_table
from grouplearn.sweep import hardware
from grouplearn.sweep.mps import share_gpus
from grouplearn.sweep.pool import SINGLE_THREAD_VARIABLES

MEASUREMENT_SECONDS = 10.0
WARMUP_UPDATE_COUNT = 50  # updates by which every graph is captured
# ε is the lowest that a group reaches, and so the most acting that it does.
BASE_OVERRIDES = ["env=mario", "replay.warmup=2000", "epsilon.start=0.43", "epsilon.floor=0.43"]


def _measure_throughput(overrides: list[str], start_barrier: Barrier) -> float:
    trainer = make_trainer([*BASE_OVERRIDES, *overrides])
    while min(trainer.progress.updates) < WARMUP_UPDATE_COUNT:
        trainer.run_training_episode()
    start_barrier.wait(timeout=200)
    first_step, start_time = trainer.progress.steps, time.perf_counter()
    while time.perf_counter() - start_time < MEASUREMENT_SECONDS:
        trainer.run_training_episode()
    return (trainer.progress.steps - first_step) / (time.perf_counter() - start_time)


def measure_parallel_throughput(overrides: list[str], run_count: int) -> list[float]:
    """Return the steps per second of each of `run_count` runs of `overrides`, in processes set up as in a sweep."""
    worker = {"CUDA_VISIBLE_DEVICES": hardware.list_gpus()[0].visible_id} if "device=cuda" in overrides else {}
    with (
        share_gpus([worker] * run_count) as (environment, *_),
        multiprocessing.get_context("spawn").Manager() as manager,
        ProcessPoolExecutor(run_count, env=SINGLE_THREAD_VARIABLES | environment) as pool,
    ):
        return list(pool.map(_measure_throughput, [overrides] * run_count, [manager.Barrier(run_count)] * run_count))


def main(device: str) -> dict[str, float]:
    """Print the table for `device`, and return each case's steps per second, summed over its runs."""
    overrides = [f"device={device}"]
    cases = {"one run": (overrides, 1), "one run per core": (overrides, cpu_count())}
    rates = {name: measure_parallel_throughput(*case) for name, case in cases.items()}
    rows = [
        [name, len(run_rates), f"{statistics.median(run_rates):,.0f}", f"{sum(run_rates):,.0f}"]
        for name, run_rates in rates.items()
    ]
    print_table(f"Mario and Luigi, device={device}", ["Case", "Runs", "Steps/s each", "Total"], rows)
    return {name: sum(run_rates) for name, run_rates in rates.items()}


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "cpu")
