"""Times the compiled backend on images against torch on nes-py, on one core: python -m benchmarks.pixels [NAME ...].

The two backends alternate in short measurements, which cancels drift in the machine's speed. They start each case from
the same checkpoint state.
"""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.common import format_median_range, make_trainer, print_table
from grouplearn.envs.mario import Mario
from grouplearn.envs.mario.env import BUTTONS_BY_ACTION
from grouplearn.training.trainer import Trainer

REPEAT_COUNT, MEASUREMENT_SECONDS = 5, 0.5
WARMUP_STEPS, TRAINED_UPDATE_COUNT = 3000, 3000

# ε is the lowest that the paper's group reaches. Target updates are more frequent than in the paper, so that Q-values
# grow early.
MARIO = "env=mario epsilon.start=0.43 epsilon.floor=0.43 learner.target_every=1500"
MINATAR = "env=gym epsilon.start=0.1 epsilon.floor=0.1"
CASES = {
    "Luigi": f"{MARIO} roster=luigi",
    "Mario": f"{MARIO} roster=mario",
    "Both": f"{MARIO} roster=mario_luigi",
    "Breakout": f"{MINATAR} env.id=MinAtar/Breakout-v1",
    # The kernels were not tuned for these sizes.
    "Seaquest": f"{MINATAR} env.id=MinAtar/Seaquest-v1 roster=a128 roster.depth=1 learner.batch_size=32",
    "Small": f"{MARIO} roster=luigi env.size=50 env.stack=3 roster.channels=[[10,20]] roster.widths=[100] "
    "network.kernels=[5,3] network.strides=[3,2] learner.batch_size=50",
    "Large": f"{MARIO} roster=luigi env.size=120 env.stack=2 roster.channels=[[20,40,40,40]] roster.widths=[300] "
    "network.kernels=[7,5,3,3] network.strides=[3,2,2,1] learner.batch_size=24",
}

EpisodeRunner = Callable[[], int]
"""A function that runs one episode and returns its length."""


def _measure_step_microseconds(run_episode: EpisodeRunner) -> float:
    """Return the CPU microseconds per step of calling `run_episode` for MEASUREMENT_SECONDS."""
    step_count, start_time = 0, time.process_time()
    while time.process_time() - start_time < MEASUREMENT_SECONDS:
        step_count += run_episode()
    return (time.process_time() - start_time) / step_count * 1e6


def _compare_step_times(run_compiled: EpisodeRunner, run_reference: EpisodeRunner) -> list[str]:
    """Return three table cells: the median step times of `run_compiled` and `run_reference`, and their ratio."""
    pairs = [
        (_measure_step_microseconds(run_compiled), _measure_step_microseconds(run_reference))
        for _ in range(REPEAT_COUNT)
    ]
    medians = [f"{statistics.median(times):,.0f}" for times in zip(*pairs, strict=True)]
    return [*medians, format_median_range([reference / compiled for compiled, reference in pairs])]


def benchmark_environment() -> None:
    """Print the step time of the complete Mario environment, and of nes-py alone on the same actions.

    nes-py only emulates frames: it computes no reward and no observation.
    """
    env, rng = Mario().make_env(), np.random.default_rng(0)
    nes_py_level = Mario(emulator="nes_py").make_env().get_wrapper_attr("level")
    actions: list[int] = []

    def run_builtin_episode() -> int:
        env.reset()
        actions[:] = [int(rng.integers(2))]
        while not env.step(actions[-1])[2]:
            actions.append(int(rng.integers(2)))
        return len(actions)

    def replay_on_nes_py() -> int:
        nes_py_level.reset()
        for action in np.repeat(actions, Mario.skip).tolist():
            nes_py_level.emulator.advance_frame(BUTTONS_BY_ACTION[action])
        return len(actions)

    print_table(
        "Mario's environment, µs per step",
        ["Whole environment", "Bare nes-py", "Ratio"],
        [_compare_step_times(run_builtin_episode, replay_on_nes_py)],
    )


def _train_until(trainer: Trainer, update_count: int) -> None:
    """Run episodes until every agent of `trainer` has made at least `update_count` updates."""
    while min(trainer.progress.updates) < update_count:
        trainer.run_training_episode()


def benchmark_training(name: str) -> list[list[str]]:
    """Return the table rows of the case `name`: one with new networks, and one with trained networks."""
    overrides = [*CASES[name].split(), f"replay.warmup={WARMUP_STEPS}", "replay.capacity=30000", "device=cpu"]
    torch_overrides = ["backend=torch", "env.emulator=nes_py"] if "env=mario" in overrides else ["backend=torch"]
    compiled_trainer, torch_trainer, rows = make_trainer(overrides), make_trainer([*overrides, *torch_overrides]), []
    for network_state, update_count in ("new", 1), ("trained", TRAINED_UPDATE_COUNT):
        _train_until(compiled_trainer, update_count)
        torch_trainer.load(compiled_trainer.state())
        cells = _compare_step_times(
            lambda: compiled_trainer.run_training_episode().length, lambda: torch_trainer.run_training_episode().length
        )
        rows.append([name, network_state, *cells])
    return rows


def main(names: list[str]) -> None:
    """Print the environment table, and the training table of the cases `names` (all cases if it is empty)."""
    torch.set_num_threads(1)
    benchmark_environment()
    rows = [row for name in names or CASES for row in benchmark_training(name)]
    print_table("Training, µs per step", ["Case", "Networks", "Compiled", "Torch on nes-py", "Ratio"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
