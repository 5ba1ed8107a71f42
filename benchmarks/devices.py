"""One run's time per step on a CPU core and on a GPU, beside what `device=auto` picks: python -m benchmarks.devices."""

import statistics
import time

from loky import ProcessPoolExecutor, cpu_count

import grouplearn
from benchmarks.common import measure_step_microseconds, print_table
from grouplearn.sweep.pool import SINGLE_THREAD_VARIABLES
from grouplearn.sweep.resources import ResourceEstimator

SAC = "env=gym env.id=Pendulum-v1 env.max_steps=50 replay.warmup=100"
LARGE_SAC = f"{SAC} roster=a256 learner.batch_size=256"
CASES = {
    "DQN, width 64": "roster=a64",
    "DQN, width 192": "roster=a192",
    "DQN, width 256": "roster=a256",
    "DQN, width 512": "roster=a512",
    "DQN, width 128, batch 256": "roster=a128 learner.batch_size=256",
    "DQN, width 256, prioritized": "roster=a256 replay.prioritized=true",
    "DQN, width 256, update every 8 steps": "roster=a256 learner.update_every=8",
    "DQN, four agents of width 128": "roster=a128_a128_a128_a128",
    "Maze, four voters": "env=maze sharing=class_specific",
    "MinAtar": "env=minatar replay.warmup=100",
    "Atari": "env=atari replay.warmup=100 replay.capacity=10000",
    "Luigi": "env=mario roster=luigi replay.warmup=100 replay.capacity=10000 epsilon.start=0.43",
    "SAC, width 64, batch 64": f"{SAC} roster=a64",
    "SAC, width 128, batch 64": f"{SAC} roster=a128",
    "SAC, width 64, batch 256": f"{SAC} roster=a64 learner.batch_size=256",
    "SAC, width 128, batch 256": f"{SAC} roster=a128 learner.batch_size=256",
    "SAC, width 256, batch 256": LARGE_SAC,
}


def measure_step(overrides: str, device: str) -> float:
    """Return the median wall-clock microseconds per training step of the condition `overrides` on `device`."""
    return statistics.median(
        measure_step_microseconds([*overrides.split(), f"device={device}"], 0.45, 3, time.perf_counter)
    )


def compare_devices() -> dict[str, dict[str, float]]:
    """Print the table. Return each case's microseconds on "cpu", on "cuda" and under "auto", by its overrides."""
    with ProcessPoolExecutor(max(1, cpu_count() // 2), env=SINGLE_THREAD_VARIABLES) as pool:
        cpu_timings = list(pool.map(measure_step, CASES.values(), ["cpu"] * len(CASES)))
    timings, rows = {}, []
    for (name, overrides), cpu in zip(CASES.items(), cpu_timings, strict=True):
        by_device = {"cpu": cpu, "cuda": measure_step(overrides, "cuda")}
        selected = ResourceEstimator().estimate_resources(grouplearn.plan(overrides.split())[0]).placement.device
        timings[overrides] = by_device | {"auto": by_device[selected]}
        rows.append([name, f"{cpu:,.0f}", f"{by_device['cuda']:,.0f}", f"{cpu / by_device['cuda']:.2f}×", selected])
    print_table("µs per step", ["Case", "CPU", "GPU", "CPU / GPU", "device=auto"], rows)
    return timings


if __name__ == "__main__":
    compare_devices()
