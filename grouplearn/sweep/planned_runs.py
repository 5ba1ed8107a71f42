"""The run planner's result types, and the functions that name a run directory by its seed and fingerprint."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from grouplearn.config.identity import hash_json
from grouplearn.plugins import file_tracking
from grouplearn.settings import RunConfig
from grouplearn.store import layout
from grouplearn.store.layout import RunResult
from grouplearn.store.provenance import Provenance
from grouplearn.sweep.resources import ResourceEstimate
from grouplearn.utils.atomic_io import read_json
from grouplearn.worker.job import Job

PlannedStatus = Literal["finished", "running", "resumable", "extended", "stale", "new", "unsupported"]


@dataclass
class PlannedRun:
    """One requested run, and what the sweep will do for it."""

    job: Job
    status: PlannedStatus
    message: str = ""  # printed with the plan, with {} replaced by the number of runs that have this message
    result: RunResult | None = None  # if it is finished
    fraction_done: float = 0.0  # the fraction of its budget that its checkpoint or source run has completed
    move_from: Path | None = None  # the directory of a stale checkpoint to resume
    should_archive: bool = False  # whether the run in its directory must be archived before training

    @property
    def needs_training(self) -> bool:
        """Whether the run is submitted to a worker."""
        return self.status not in ("finished", "unsupported")


@dataclass
class PlannedCondition:
    """The requested runs of one condition."""

    config: RunConfig  # of the first seed
    resources: ResourceEstimate
    condition_directory: Path
    fingerprint: str
    provenance: Provenance  # with the current digests of the data files that its stored runs read
    runs: list[PlannedRun] = field(default_factory=list)


def format_run_name(config: RunConfig, fingerprint: str) -> str:
    """Return the directory name seed<N>-<`fingerprint`>, followed by .<digest> if `config` has pretrained weights."""
    name = f"seed{config.seed}-{fingerprint}"
    if config.saved_weights:
        name += f".{hash_json([weights.digest for weights in config.saved_weights.values()], 8)}"
    return name


def build_mixed_fingerprint_path(stale_directory: Path, current_directory: Path) -> Path:
    """Return the directory of a run that started as `stale_directory` and continues as `current_directory`.

    Its name has both fingerprints, so that the run is never attributed to either version of the code alone.
    """
    first_name = stale_directory.name.partition("+")[0]
    return current_directory.with_name(f"{first_name}+{layout.parse_fingerprint(current_directory)}")


def compute_fingerprint_with_inputs(
    config: RunConfig, fingerprint: str, directories_by_seed: dict[int, list[Path]]
) -> str:
    """Return the code's `fingerprint`, adjusted for changes to the data files that the user code of `config` reads.

    It is rehashed until no run in `directories_by_seed` with that fingerprint read a file that has since changed.
    """
    while any(file_tracking.is_user_component(component) for _, component in config.condition.components):
        matching_paths = [
            path
            for paths in directories_by_seed.values()
            for path in paths
            if layout.strip_weights_digest(layout.parse_fingerprint(path)) == fingerprint
        ]
        recorded_inputs = {
            item for path in matching_paths for item in read_json(path / layout.RUN_FILE).get("inputs", {}).items()
        }
        digests = {
            name: file_tracking.compute_current_digest(name, config.execution.config_dir) for name, _ in recorded_inputs
        }
        changed_digests = {
            name: digests[name] for name, recorded in recorded_inputs if digests[name] not in (recorded, None)
        }
        if not changed_digests:
            break
        fingerprint = hash_json([fingerprint, changed_digests], len(fingerprint))
    return fingerprint
