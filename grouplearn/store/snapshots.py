"""Writes and reads a run's weight snapshots: one safetensors file per step, with the keys of the final weights."""

import shutil
import zlib
from collections.abc import Callable
from pathlib import Path

import safetensors.numpy
from safetensors import SafetensorError

from grouplearn.learners.base import Weights
from grouplearn.store import layout
from grouplearn.training.progress import Progress
from grouplearn.utils.atomic_io import open_atomic, read_bytes, sync_path
from grouplearn.utils.errors import UsageError


def get_snapshot_path(run_directory: Path, step: int) -> Path:
    """Return the file in `run_directory` that has the snapshot after `step` environment steps."""
    return run_directory / layout.SNAPSHOTS_DIRECTORY / f"{step}.safetensors"


def list_snapshot_steps(run_directory: Path) -> list[int]:
    """Return the steps of the snapshots in `run_directory`, in ascending order."""
    paths = (run_directory / layout.SNAPSHOTS_DIRECTORY).glob("*.safetensors")
    return sorted(int(path.stem) for path in paths if path.stem.isdecimal())


def read_snapshot(run_directory: Path, step: int, checksums: dict[str, int]) -> Weights:
    """Return the snapshot at `step` in `run_directory`. `checksums` has the CRC-32 by step, if the run has finished.

    Raise UsageError if there is no such snapshot, and its subclass UnreadableRunError if it is corrupt.
    """
    steps = list_snapshot_steps(run_directory)
    if not steps:
        raise UsageError(f"{run_directory} has no snapshots. Run its command again with snapshot_every_steps=N.")
    if step not in steps:
        listed_steps = steps if len(steps) <= 6 else [*steps[:3], "...", steps[-1]]
        raise UsageError(
            f"{run_directory} has no snapshot at step={step!r}. Valid: {', '.join(map(str, listed_steps))}."
        )
    path = get_snapshot_path(run_directory, int(step))
    content = read_bytes(path)
    if path.stem in checksums and zlib.crc32(content) != checksums[path.stem]:
        raise layout.UnreadableRunError(f"{path} is corrupt: it has changed since it was written.")
    try:
        return safetensors.numpy.load(content)
    except SafetensorError as error:
        raise layout.UnreadableRunError(f"{path} is corrupt ({error}).") from None


class SnapshotWriter:
    """Writes `get_weights()` to `run_directory` whenever `progress.steps` is a multiple of `interval`."""

    def __init__(
        self, run_directory: Path, interval: int, progress: Progress, get_weights: Callable[[], Weights]
    ) -> None:
        self._run_directory, self._interval = run_directory, interval
        self._progress, self._get_weights = progress, get_weights
        self.checksums: dict[str, int] = {}  # the CRC-32 of each snapshot, by step
        self._unsynced_paths: list[Path] = []

    def start_writing(self, source_run: Path | None, checksums: dict[str, int]) -> None:
        """Continue after the snapshots in `checksums`, which `source_run` has. Without any, write that of step 0."""
        self.checksums = dict(checksums)
        (self._run_directory / layout.SNAPSHOTS_DIRECTORY).mkdir(exist_ok=True)
        if source_run and source_run != self._run_directory:
            for step in list_snapshot_steps(source_run):
                if str(step) in checksums:
                    self._unsynced_paths.append(get_snapshot_path(self._run_directory, step))
                    shutil.copyfile(get_snapshot_path(source_run, step), self._unsynced_paths[-1])
        if not checksums:
            self.observe_step()

    def get_next_step(self) -> int:
        """Return the step of the next snapshot."""
        return (self._progress.steps // self._interval + 1) * self._interval

    def observe_step(self) -> None:
        """Write a snapshot if one is due at the current step."""
        if (step := self._progress.steps) % self._interval == 0:
            content, path = safetensors.numpy.save(self._get_weights()), get_snapshot_path(self._run_directory, step)
            with open_atomic(path) as file:
                file.write(content)
            self.checksums[str(step)] = zlib.crc32(content)
            self._unsynced_paths.append(path)

    def sync_to_disk(self) -> dict[str, int]:
        """Flush the new snapshots to the disk, and return the checksums of all, for a checkpoint."""
        for path in (*self._unsynced_paths, self._run_directory / layout.SNAPSHOTS_DIRECTORY):
            if path.exists():  # the user may delete snapshots to free disk space
                sync_path(path)
        self._unsynced_paths.clear()
        return self.checksums


def delete_snapshots(run_directory: Path, kept_checksums: dict[str, int]) -> None:
    """Delete the snapshots in `run_directory` that an earlier attempt wrote after those in `kept_checksums`."""
    for step in list_snapshot_steps(run_directory):
        if str(step) not in kept_checksums:
            get_snapshot_path(run_directory, step).unlink()
