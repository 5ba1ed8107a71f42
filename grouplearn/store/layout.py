"""The names of the files and directories in an output directory, and the schemas of run.json and result.json.

docs/reference/run-format.md describes the format. The schemas are TypedDicts, so they add no loading time.
"""

import fcntl
import os
import re
import time
from pathlib import Path
from typing import NotRequired, TypedDict

from grouplearn.utils.atomic_io import Json
from grouplearn.utils.errors import UsageError

FORMAT_VERSION = 4

RUN_FILE, RESULT_FILE, STATUS_FILE, ERROR_FILE = "run.json", "result.json", "status.json", "error.txt"
EPISODES_FILE, EVALUATIONS_FILE, TIMES_FILE = "episodes.csv", "evaluations.csv", "times.csv"
WEIGHTS_FILE, SAMPLES_FILE, CHECKPOINT_FILE = "weights.safetensors", "samples.safetensors", "checkpoint.npz"
VARIANTS_FILE = "variants.csv"  # the evaluation episodes on eval.env_overrides. Absent if there are none
FINAL_CHECKPOINT_FILE = "state.npz"  # a finished run's last checkpoint, compressed
METRICS_FILE = "metrics.csv"  # only in a run that has logged a metric
SNAPSHOTS_DIRECTORY = "snapshots"
LOG_FILES = (EPISODES_FILE, EVALUATIONS_FILE, TIMES_FILE)
CURRENT_REQUEST_FILE = "current.json"  # in a condition's directory: the runs that the latest command requested
ARCHIVE_DIRECTORY = "replaced"  # next to runs/: the earlier versions of runs that were trained again
SAW_MASK_KEY = "saw_mask"  # in SAMPLES_FILE if the run trained with action masks, so that its policies need one

RUN_NAME_PATTERN = re.compile(r"seed(?P<seed>\d+)-(?P<fingerprint>[0-9a-f+.]+)")
CONDITION_NAME_PATTERN = re.compile(r".*-(?P<id>[0-9a-f]{12})(?P<suffix>.*)")  # a copy has a suffix, such as " (2)"


class UnreadableRunError(UsageError):
    """A run directory is corrupt, or has a format that this version does not support."""


class NewerFormatError(UnreadableRunError):
    """A later version of grouplearn wrote the run. The run may be intact."""


class RunMetadata(TypedDict):
    """The content of run.json, which is written when a run starts."""

    format: int
    labels: dict[str, str]
    seed: int
    condition_id: str
    fingerprint: str
    overrides: list[str]
    backend: str
    device: str
    agents: list[str]
    spaces: Json  # a serialized Spaces
    condition: Json  # a serialized Condition, with the fields of the run's format
    saved_weights: NotRequired[dict[str, Json]]  # a serialized SavedWeights for each pretrained agent
    outputs_per_action: NotRequired[dict[str, int]]  # of each agent whose algorithm has more than one
    recording: NotRequired[dict[str, int]]  # a serialized Recording
    code: dict[str, str]  # digests, by module
    provenance: NotRequired[Json]  # see Provenance.serialize
    versions: dict[str, str | None]  # None for a package that is not installed
    earlier_versions: NotRequired[list[dict[str, str | None]]]  # from before a resume or extension, oldest first
    inputs: NotRequired[dict[str, str]]  # the digest of each data file that user code read
    went_on_from: NotRequired[str]  # the smaller-budget run that this one extends, as <condition>/<run>


class RunTotals(TypedDict):
    """The `run` entry of result.json: totals over all agents."""

    episodes: int
    env_steps: int
    total_updates: NotRequired[int]  # without it, the sum over `agents`, which then has no entry for a team
    solved_at: int | None
    train_seconds: float
    cpu_seconds: NotRequired[float | None]  # None if the run started in format 1 or 2


class AgentResult(TypedDict):
    """One agent's entry in result.json. It may also have greedy_*, overestimation_* and score/<variant>."""

    agent: str
    score: float
    own_steps: int  # the environment steps in which this agent acted
    updates: int
    network_updates: NotRequired[int]  # with parameter sharing: by all agents that use this agent's network
    parameters: int


class RunResult(TypedDict):
    """The content of result.json, which is written last. `integrity.write_result` adds the sizes and checksums."""

    format: int
    run: RunTotals
    agents: list[AgentResult]
    used_budget: NotRequired[bool]  # whether training depended on the budget, because a component read it
    wall_seconds: NotRequired[float]  # train_seconds plus the evaluation time of the last attempt
    snapshots: NotRequired[dict[str, int]]  # the CRC-32 of each weight snapshot, by step
    bytes: NotRequired[dict[str, int]]
    crc32: NotRequired[dict[str, int]]
    checksum: NotRequired[int]


def is_run_directory(path: Path) -> bool:
    """Return whether `path` contains a run.json or a result.json."""
    return (path / RUN_FILE).exists() or (path / RESULT_FILE).exists()


def has_progress(run_directory: Path) -> bool:
    """Return whether the run in `run_directory` has finished, or has not failed and is checkpointed or training."""
    if os.path.exists(f"{run_directory}/{RESULT_FILE}"):
        return True
    return not (run_directory / ERROR_FILE).exists() and (
        (run_directory / CHECKPOINT_FILE).exists() or is_locked(run_directory)
    )


def list_subdirectories(parent: Path) -> list[Path]:
    """Return the non-hidden subdirectories of `parent` by name, with copies of condition directories last."""

    def get_sort_key(name: str) -> tuple[bool, str]:
        match = CONDITION_NAME_PATTERN.fullmatch(name)
        return not match or bool(match["suffix"]), name

    entries = list(os.scandir(parent)) if parent.is_dir() else []
    names = [entry.name for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
    return [parent / name for name in sorted(names, key=get_sort_key)]


def parse_condition_id(directory_name: str) -> str | None:
    """Return the condition id in `directory_name`, or None if it is not the name of a condition directory."""
    match = CONDITION_NAME_PATTERN.fullmatch(directory_name)
    return match["id"] if match else None


def list_condition_directories(runs_root: Path) -> dict[str, list[Path]]:
    """Return the condition directories in `runs_root` by condition id.

    A condition has several if its directory was copied, or if runs with another label were merged in.
    """
    directories_by_id: dict[str, list[Path]] = {}
    for path in list_subdirectories(runs_root):
        if condition_id := parse_condition_id(path.name):
            directories_by_id.setdefault(condition_id, []).append(path)
    return directories_by_id


def list_run_directories(condition_directories: list[Path]) -> dict[int, list[Path]]:
    """Return the run directories in `condition_directories` by seed. A seed has one for each fingerprint."""
    directories_by_seed: dict[int, list[Path]] = {}
    for path in (path for parent in condition_directories for path in list_subdirectories(parent)):
        if match := RUN_NAME_PATTERN.fullmatch(path.name):
            directories_by_seed.setdefault(int(match["seed"]), []).append(path)
    return directories_by_seed


def parse_fingerprint(run_directory: Path) -> str:
    """Return the fingerprint in the name of `run_directory`, which is seed<N>-<fingerprint>."""
    return run_directory.name.partition("-")[2]


def strip_weights_digest(fingerprint: str) -> str:
    """Return `fingerprint` without the .<digest> of one seed's pretrained weights. All seeds share the rest."""
    return re.sub(r"\.[0-9a-f]+", "", fingerprint)


def is_mixed_fingerprint(fingerprint: str) -> bool:
    """Return whether `fingerprint` is <first>+<latest>, as for a run that reuse=any resumed with different code."""
    return "+" in fingerprint


def build_archive_path(run_directory: Path) -> Path:
    """Return a new path in the output directory's archive, to which `run_directory` can be moved."""
    archive_directory = run_directory.parents[2] / ARCHIVE_DIRECTORY / run_directory.parent.name
    return archive_directory / f"{run_directory.name}-{time.time_ns()}"


def get_lock_path(run_directory: Path) -> Path:
    """Return the lock file of `run_directory`. It is outside the directory, so that a locked run can be moved."""
    return run_directory.parent / ".locks" / run_directory.name


def is_locked(run_directory: Path) -> bool:
    """Return whether a process is training `run_directory`, on any machine that shares the file system."""
    try:
        with get_lock_path(run_directory).open("rb") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
