"""Time per step of algorithms written in torch, on compiled networks and on torch's: python -m benchmarks.plugins."""

import statistics
import time
from pathlib import Path

import torch

import grouplearn
from benchmarks.common import format_median_range, print_table
from grouplearn.sweep.resources import ResourceEstimator
from grouplearn.training.factory import build_trainer
from grouplearn.training.trainer import Trainer

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples" / "my_lab"
PENDULUM = "env=gym env.id=Pendulum-v1 env.max_steps=50 replay.warmup=100"
CASES = {
    "Munchausen, width 64": "algorithm=munchausen roster=a64",
    "QR-DQN, width 64": "algorithm=qr_dqn roster=a64",
    "TD3, width 64": f"algorithm=td3 roster=a64 {PENDULUM}",
    "Mutual distillation, widths 64 and 16": "algorithm=distillation roster=a64_a16",
    "Munchausen, width 256": "algorithm=munchausen roster=a256",
    "QR-DQN, width 256": "algorithm=qr_dqn roster=a256",
    "TD3, width 256, batch 256": f"algorithm=td3 roster=a256 learner.batch_size=256 {PENDULUM}",
    "Munchausen, MinAtar": "algorithm=munchausen env=minatar replay.warmup=100",
    "QR-DQN, Luigi": "algorithm=qr_dqn env=mario roster=luigi replay.warmup=100 replay.capacity=5000",
}
REPEAT_COUNT, MEASUREMENT_SECONDS = 7, 0.3


def build_updating_trainer(overrides: str) -> Trainer:
    """Return a trainer for `overrides` on the CPU, whose agents have all begun to update."""
    (config,) = grouplearn.plan([*overrides.split(), "device=cpu"], EXAMPLES_DIRECTORY)
    trainer = build_trainer(config, ResourceEstimator().estimate_resources(config).placement)
    while min(trainer.progress.updates) < 10:
        trainer.run_training_episode()
    return trainer


def measure_step(trainer: Trainer) -> float:
    """Train `trainer` for whole episodes, and return its CPU microseconds per step."""
    first_step, start_time = trainer.progress.steps, time.process_time()
    while time.process_time() - start_time < MEASUREMENT_SECONDS:
        trainer.run_training_episode()
    return (time.process_time() - start_time) / (trainer.progress.steps - first_step) * 1e6


def main() -> None:
    """Print the table. The two backends alternate, which cancels the machine's drift."""
    torch.set_num_threads(1)
    rows = []
    for name, overrides in CASES.items():
        trainers = [build_updating_trainer(f"{overrides} backend={backend}") for backend in ("compiled", "torch")]
        timings = [[measure_step(trainer) for trainer in trainers] for _ in range(REPEAT_COUNT)]
        ratio = statistics.median(torch_time / compiled_time for compiled_time, torch_time in timings)
        rows.append([name, *map(format_median_range, zip(*timings, strict=True)), f"{ratio:.1f}×"])
    print_table("µs per step", ["Case", "Compiled networks", "backend=torch", "Ratio"], rows)


if __name__ == "__main__":
    main()
