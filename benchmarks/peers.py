"""Times grouplearn against other RL libraries (peers) on one core.

    python -m benchmarks.peers PEERS_PYTHON [dqn] [sac] [plugins] [commands]

PEERS_PYTHON is the interpreter of a virtual environment in which the peers are installed.
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import plugins
from benchmarks.common import format_median_range, measure_step_microseconds, print_table, time_command, time_python

PEER_SCRIPT = str(Path(__file__).with_name("peer.py"))
VMAPPED_SEED_COUNTS = (1, 4, 16)
# Name, widths, batch size. A group is compared with the total time of one peer run per width.
CASES = [
    ("Agent64", [64], 32),
    ("Agent16", [16], 32),
    ("Agent64 and Agent16", [64, 16], 32),
    ("Width 128", [128], 32),
    ("Width 256", [256], 32),
    ("Width 100, batch 50", [100], 50),
    ("Width 200, batch 128", [200], 128),
]
SAC_SIZES = [(64, 64), (256, 256), (100, 40)]  # width, batch size
STEP_COUNT = 10_000


@functools.cache
def time_peer(python: str, name: str, **case: int) -> list[float]:
    """Run peer.py with the interpreter `python`, and return the microseconds per step of the peer `name` on `case`."""
    process = subprocess.run([python, PEER_SCRIPT, name, json.dumps(case)], check=True, capture_output=True, text=True)
    return list(json.loads(process.stdout.splitlines()[-1]))


def time_fastest_rejax(python: str, name: str, width: int, batch_size: int) -> list[float]:
    """Return rejax's timings at the fastest of VMAPPED_SEED_COUNTS, with hidden layers of `width` and `batch_size`.

    `python` and `name` are passed to `time_peer`.
    """
    return min(
        (time_peer(python, name, width=width, batch=batch_size, seeds=count) for count in VMAPPED_SEED_COUNTS),
        key=statistics.median,
    )


def format_comparison(timings: list[float], *peer_timings: list[float]) -> list[str]:
    """Return two cells: the elementwise sum of `peer_timings`, and the ratio of its median to that of `timings`."""
    totals = [sum(repetition) for repetition in zip(*peer_timings, strict=True)]
    return [format_median_range(totals), f"{statistics.median(totals) / statistics.median(timings):.1f}×"]


def benchmark_dqn(python: str) -> None:
    """Print DQN's time per step for each of CASES and for LunarLander. `python` is the peers' interpreter."""
    rows = []
    for name, widths, batch_size in CASES:
        rejax_timings = [time_fastest_rejax(python, "rejax", width, batch_size) for width in widths]
        sb3_timings = [time_peer(python, "sb3", width=width, batch=batch_size) for width in widths]
        timings = measure_step_microseconds([f"roster.widths={widths}", f"learner.batch_size={batch_size}"])
        rows.append(
            [
                name,
                format_median_range(timings),
                *format_comparison(timings, *rejax_timings),
                *format_comparison(timings, *sb3_timings),
            ]
        )
    timings = measure_step_microseconds(["env=lunar_lander"])
    lunar_timings = time_peer(python, "sb3", width=64, batch=64, lunar=1)
    rows.append(["LunarLander", format_median_range(timings), "", "", *format_comparison(timings, lunar_timings)])
    print_table("DQN, µs per step", ["Case", "grouplearn", "rejax", "Ratio", "Stable-Baselines3", "Ratio"], rows)


def benchmark_sac(python: str) -> None:
    """Print SAC's time per step for each of SAC_SIZES. `python` is the peers' interpreter."""
    rows = []
    for width, batch_size in SAC_SIZES:
        timings_by_peer = [time_fastest_rejax(python, "rejax_sac", width, batch_size)]
        timings_by_peer += [
            time_peer(python, name, width=width, batch=batch_size) for name in ("sb3_sac", "rltools_sac")
        ]
        size_overrides = [f"roster=a{width}", f"learner.batch_size={batch_size}"]
        timings = measure_step_microseconds(["env=gym", "env.id=Pendulum-v1", *size_overrides], seconds=2)
        rows.append(
            [
                f"{width}, {batch_size}",
                format_median_range(timings),
                *(cell for peer_timings in timings_by_peer for cell in format_comparison(timings, peer_timings)),
            ]
        )
    headers = ["Width, batch", "grouplearn", "rejax", "Ratio", "Stable-Baselines3", "Ratio", "RLtools", "Ratio"]
    print_table("SAC on Pendulum, µs per step", headers, rows)


def benchmark_plugins(python: str) -> None:
    """Print the time per step of two algorithms that are written in torch. `python` is the peers' interpreter."""
    torch.set_num_threads(1)
    rows = []
    for name, peer_name, batch_size in [("QR-DQN, width 64", "sb3_qr_dqn", 32), ("TD3, width 64", "sb3_td3", 64)]:
        trainer = plugins.build_updating_trainer(f"{plugins.CASES[name]} learner.batch_size={batch_size}")
        peer_timings = time_peer(python, peer_name, width=64, batch=batch_size)
        timings = [plugins.measure_step(trainer) for _ in peer_timings]
        rows.append([name, format_median_range(timings), *format_comparison(timings, peer_timings)])
    print_table("Algorithms written in torch, µs per step", ["Case", "grouplearn", "Stable-Baselines3", "Ratio"], rows)


def benchmark_commands(python: str) -> None:
    """Print the wall-clock seconds of complete commands, including start-up. `python` is the peers' interpreter."""
    rows = []
    for run_count in (1, 16):
        with tempfile.TemporaryDirectory() as output_directory:
            overrides = [
                "roster=a64",
                "train.episodes=null",
                f"train.max_steps={STEP_COUNT}",
                f"seed=range({run_count})",
            ]
            durations = [time_python("-m", "grouplearn", *overrides, f"output_dir={output_directory}")]
        case = json.dumps({"width": 64, "batch": 32, "steps": STEP_COUNT, "seeds": run_count})
        durations.append(time_command(python, PEER_SCRIPT, "rejax", case))
        if run_count == 1:  # Stable-Baselines3 trains one seed at a time
            durations.append(time_command(python, PEER_SCRIPT, "sb3", case))
        rows.append([str(run_count), *(f"{seconds:.1f}" for seconds in durations)])
    print_table(
        f"Whole command in seconds, Agent64, {STEP_COUNT:,} steps per run",
        ["Runs", "grouplearn", "rejax", "Stable-Baselines3"],
        rows,
    )


if __name__ == "__main__":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # the peers' processes inherit the affinity
    benchmarks = {
        "dqn": benchmark_dqn,
        "sac": benchmark_sac,
        "plugins": benchmark_plugins,
        "commands": benchmark_commands,
    }
    for name in sys.argv[2:] or benchmarks:
        benchmarks[name](sys.argv[1])
