"""Measures the cost of each feature and command: python -m benchmarks.features [steps] [commands] [scale]."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import grouplearn
from benchmarks.common import (
    format_median_range,
    make_trainer,
    measure_step_microseconds,
    print_table,
    time_command,
    time_python,
)
from grouplearn.store import checkpoint
from grouplearn.sweep.pool import SINGLE_THREAD_VARIABLES

STEP_CASES = [
    *(f"roster=a{width}" for width in (16, 32, 64, 128, 256, 512)),
    *(f"roster=a{width} learner.batch_size={batch_size}" for width in (64, 512) for batch_size in (128, 256)),
    *("roster=" + "_".join(["a64"] * agent_count) for agent_count in (2, 4, 8)),
    *(f"roster=a64_a16 sharing={sharing}" for sharing in ("shared", "private", "selective", "mixed")),
    *(f"roster=a64 {option}" for option in ("replay.prioritized=true", "learner.n_step=3", "learner.dueling=true")),
    "roster=a64 learner.clip_norm=1 learner.loss=huber",
    *(
        f"{task} sharing={sharing}"
        for task in ("protocol=cs_dqn", "env=lunar_lander", "env=maze")
        for sharing in ("shared", "class_specific")
    ),
    "env=gym env.id=Acrobot-v1",
    "env=gym env.id=MinAtar/Breakout-v1",
    *(f"roster=a{width} backend=torch" for width in (64, 512)),
    "roster=a512 learner.batch_size=256 backend=torch",
    *(
        f"roster=a{width} learner.batch_size={batch_size} backend={backend}"
        for width, batch_size in ((1024, 32), (2048, 256))
        for backend in ("compiled", "torch")
    ),
]
ONE_EPISODE_OVERRIDES = ["train.episodes=1", "eval.episodes=1"]


def benchmark_steps() -> None:
    """Print the time per training step of each of STEP_CASES, and the times of an evaluation step and a checkpoint."""
    rows = [
        [case, format_median_range(measure_step_microseconds([*case.split(), "device=cpu"]))] for case in STEP_CASES
    ]
    print_table("One core, µs per step", ["Overrides", "Median (range)"], rows)
    rows = []
    for case in ("roster=a64_a16", "env=lunar_lander"):
        trainer = make_trainer(case.split())
        for _ in range(100):
            trainer.run_training_episode()
        episodes = trainer.evaluator.run_final_evaluation(trainer.progress)
        with tempfile.TemporaryDirectory() as temporary_directory:
            start_time = time.perf_counter()
            checkpoint.save_checkpoint(Path(temporary_directory, "checkpoint.npz"), trainer.state())
            checkpoint_seconds = time.perf_counter() - start_time
        step_seconds = trainer.evaluator.elapsed_seconds / sum(episode.length for episode in episodes)
        rows.append([case, f"{step_seconds * 1e6:.1f}", f"{checkpoint_seconds * 1e3:.1f}"])
    print_table("After 100 episodes", ["Overrides", "Evaluation step, µs", "Checkpoint, ms"], rows)


def _time_sweep(output_directory: Path, *overrides: str) -> float:
    """Return the wall-clock seconds of a command-line sweep of `overrides` into `output_directory`."""
    return time_python("-m", "grouplearn", f"output_dir={output_directory}", *overrides)


def benchmark_commands() -> None:
    """Print the wall-clock seconds of common commands, including start-up."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        root, rows = Path(temporary_directory), []

        def add_row(name: str, timings: Sequence[float]) -> None:
            rows.append([name, format_median_range(timings) if len(timings) > 1 else f"{timings[0]:.1f}"])

        add_row("--help", [time_python("-m", "grouplearn", "--help") for _ in range(5)])
        add_row("One default run", [_time_sweep(root / "one", f"seed={seed}") for seed in range(5)])
        os.environ["NUMBA_CACHE_DIR"] = str(root / "cache")
        add_row("The same, compiling first", [_time_sweep(root / "cold")])
        del os.environ["NUMBA_CACHE_DIR"]
        script = "import grouplearn, sys; grouplearn.run(sys.argv[1:])"
        add_row(
            "The same from Python, with imports",
            [time_python("-c", script, f"output_dir={root}/{index}") for index in range(5)],
        )
        (run_directory,) = root.glob("cold/runs/*/seed0*")
        add_row("play, with a GIF", [time_python("-m", "grouplearn.play", str(run_directory))])
        add_row(
            "two_agent, 1 worker",
            [serial_seconds := _time_sweep(root / "serial", "+experiment=two_agent", "workers=1")],
        )
        add_row(
            "two_agent, 2 workers",
            [parallel_seconds := _time_sweep(root / "parallel", "+experiment=two_agent", "workers=2")],
        )
        add_row(
            "two_agent again, all finished", [_time_sweep(root / "parallel", "+experiment=two_agent") for _ in range(3)]
        )
        make_command = ["make", "paper-tables", "VENV=", f"PYTHON={sys.executable}", f"OUTPUT={root}/paper"]
        add_row("make paper-tables", [time_command(*make_command)])
        add_row("make paper-tables again", [time_command(*make_command)])
        for flags in ([], ["--tables-only"]):
            timings = [time_python("-m", "grouplearn.report", f"{root}/paper", *flags) for _ in range(3)]
            add_row(" ".join(["Its report", *flags]), timings)
        print_table("Whole commands, seconds", ["Command", "Median (range)"], rows)
        print(f"\nParallel efficiency of two workers: {serial_seconds / parallel_seconds / 2:.0%}")


def _measure_time_and_memory(*arguments: str) -> str:
    """Run Python with `arguments`, and return its wall-clock time and peak resident memory as a table cell."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"Python with arguments {arguments} failed with wait status {status}.")
    return f"{time.perf_counter() - start_time:.1f} s, {usage.ru_maxrss / 1000:.0f} MB"


def benchmark_scaling() -> None:
    """Print how the time and memory of the commands scale with the number of runs, and with the step budget."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        rows = []
        for run_count in (100, 500, 1000, 5000, 10_000):
            output_directory = Path(temporary_directory, str(run_count))
            overrides = [
                *ONE_EPISODE_OVERRIDES,
                "roster=a16",
                "learner.lr=1e-5,1e-4,1e-3,1e-2,1e-1",
                f"seed=range({run_count // 5})",
            ]
            dry_run_cost = _measure_time_and_memory(
                "-m", "grouplearn", *overrides, "dry_run=true", f"output_dir={output_directory}"
            )
            seconds = _time_sweep(output_directory, *overrides, "workers=1")
            load_cost = _measure_time_and_memory(
                "-c",
                f"import grouplearn as g; g.load_results('{output_directory}'); g.load_episodes('{output_directory}')",
            )
            report_cost = _measure_time_and_memory("-m", "grouplearn.report", str(output_directory))
            status_cost = _measure_time_and_memory("-m", "grouplearn.status", str(output_directory))
            sweep_cost = f"{seconds:.1f} s, {seconds / run_count * 1e3:.1f} ms per run"
            rows.append([f"{run_count:,}", sweep_cost, dry_run_cost, status_cost, load_cost, report_cost])
        print_table(
            "Sweeps of one-episode runs in 5 conditions, 1 worker",
            ["Runs", "Sweep", "Dry run", "Status", "Loading", "Report"],
            rows,
        )
        rows = []
        for budget in (200_000, 2_000_000):
            output_directory = Path(temporary_directory, f"long{budget}")
            overrides = ["train.episodes=null", f"train.max_steps={budget}", "selector=performance", "workers=0"]
            command_cost = _measure_time_and_memory("-m", "grouplearn", *overrides, f"output_dir={output_directory}")
            rows.append(
                [
                    f"{budget:,}",
                    f"{statistics.fmean(grouplearn.load_results(output_directory)['train_seconds']):.1f} s",
                    command_cost,
                ]
            )
        print_table("One long run", ["Steps", "Training", "Whole command"], rows)


if __name__ == "__main__":
    os.environ.update(SINGLE_THREAD_VARIABLES)
    benchmarks = {"steps": benchmark_steps, "commands": benchmark_commands, "scale": benchmark_scaling}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
