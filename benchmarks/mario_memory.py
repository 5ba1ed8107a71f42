"""Measures the peak RAM of Mario and Luigi on the CPU with a full replay buffer: python -m benchmarks.mario_memory.

The buffer is filled with random frames, in episodes of 200 steps, because collecting real ones would take 15 minutes.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import make_trainer
from grouplearn.store import checkpoint


def measure_peak_memory(checkpoint_path: Path) -> None:
    """Train one episode with a full replay buffer, save `checkpoint_path`, and print this process's peak RAM.

    The buffer is restored from `checkpoint_path` if that exists, and is otherwise filled with random frames.
    """
    trainer, is_resuming = make_trainer(["env=mario", "device=cpu"]), checkpoint_path.exists()
    if is_resuming:
        trainer.load(checkpoint.load_checkpoint(checkpoint_path)["trainer"])
    else:
        rng = np.random.default_rng(0)
        for _ in range(1020):
            frames = rng.integers(256, size=(204, 84, 84), dtype=np.uint8)
            for step in range(200):
                trainer.group.store_transition(
                    frames[step : step + 4], 0, 0.0, frames[step + 1 : step + 5], False, False
                )
    trainer.run_training_episode()
    start_time = time.perf_counter()
    checkpoint.save_checkpoint(checkpoint_path, {"trainer": trainer.state()})
    print(
        f"{'Resumed' if is_resuming else 'Filled'}, {min(trainer.progress.updates)} updates made, saved: "
        f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB, "
        f"checkpoint {checkpoint_path.stat().st_size / 1e9:.2f} GB in {time.perf_counter() - start_time:.1f} s"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_peak_memory(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            for _ in ("fill", "resume"):
                subprocess.run(
                    [sys.executable, "-m", "benchmarks.mario_memory", f"{temporary_directory}/checkpoint.npz"],
                    check=True,
                )
