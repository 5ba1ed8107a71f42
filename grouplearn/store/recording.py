"""What a run records beside its results: diagnostics and weight snapshots.

Neither changes the condition id, so a stored run may lack what a command requests. It is then trained again in a hidden
staging directory, which replaces the stored run only once it has finished.
"""

from pathlib import Path
from typing import NamedTuple, Self

from grouplearn.settings import ExecutionSettings
from grouplearn.store import layout
from grouplearn.utils.atomic_io import read_json


class Recording(NamedTuple):
    """The step intervals at which a run records. 0 means never. The field names are keys in run.json."""

    diagnostics_every_steps: int = 0
    snapshot_every_steps: int = 0

    @classmethod
    def from_execution(cls, execution: ExecutionSettings) -> Self:
        """Return what the settings `execution` request."""
        return cls(execution.diagnostics_every_steps if execution.diagnostics else 0, execution.snapshot_every_steps)

    def includes(self, requested: "Recording") -> bool:
        """Return whether this recording has data at every step at which `requested` has."""
        return all(
            not other or (interval and other % interval == 0) for interval, other in zip(self, requested, strict=True)
        )

    def fill_from(self, other: "Recording") -> "Recording":
        """Return this recording, with the intervals of `other` for what it does not record."""
        return Recording(*(interval or fallback for interval, fallback in zip(self, other, strict=True)))


def read_recording(run_directory: Path) -> Recording:
    """Return what the run in `run_directory` records."""
    stored = read_json(run_directory / layout.RUN_FILE).get("recording", {})
    return Recording(*(stored.get(name, 0) for name in Recording._fields))


def lacks_recording(run_directory: Path, execution: ExecutionSettings) -> bool:
    """Return whether `run_directory` has a result or a checkpoint, without all that `execution` requests."""
    requested = Recording.from_execution(execution)
    return (
        any(requested)
        and any((run_directory / name).exists() for name in (layout.RESULT_FILE, layout.CHECKPOINT_FILE))
        and not read_recording(run_directory).includes(requested)
    )


def get_staging_directory(run_directory: Path) -> Path:
    """Return the directory in which the run of `run_directory` is trained again. The loaders ignore it."""
    return run_directory.with_name(f".{run_directory.name}")


def has_staged_checkpoint(run_directory: Path, execution: ExecutionSettings) -> bool:
    """Return whether the staging directory of `run_directory` has a checkpoint that `execution` can resume."""
    staging_directory = get_staging_directory(run_directory)
    return (staging_directory / layout.CHECKPOINT_FILE).exists() and not lacks_recording(staging_directory, execution)
