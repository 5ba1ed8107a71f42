"""Executes one run under any launcher: locks it, skips it if it is finished, trains it and records any failure."""

import dataclasses
import errno
import functools
import gc
import platform
import shutil
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from grouplearn.config.identity import compute_condition_id
from grouplearn.config.pretrained import hash_weights
from grouplearn.envs.base import Spaces
from grouplearn.learners.base import PluginLearner, Weights
from grouplearn.learners.factory import DevicePlacement
from grouplearn.plugins import tracebacks
from grouplearn.plugins.distributions import NUMERIC_LIBRARIES, get_version
from grouplearn.plugins.file_tracking import InputTracker
from grouplearn.plugins.registry import add_import_path
from grouplearn.settings import ExecutionSettings, RunConfig
from grouplearn.store import layout
from grouplearn.store.labels import build_labels
from grouplearn.store.layout import RunMetadata
from grouplearn.store.recording import Recording, get_staging_directory, lacks_recording, read_recording
from grouplearn.store.stored_run import StoredRun
from grouplearn.store.weights import load_agent_weights
from grouplearn.training.dataset import compute_dataset_digest, format_dataset_key
from grouplearn.training.trainer import Trainer
from grouplearn.utils.atomic_io import Json, read_json, write_json
from grouplearn.worker.fingerprint import FingerprintedCode
from grouplearn.worker.train_run import train_run

RECORDED_PACKAGES = ("grouplearn", "hydra-core", *NUMERIC_LIBRARIES)
# The report shows a run's overrides as the command that repeats it. These keys apply to one launch only.
UNRECORDED_KEYS = vars(ExecutionSettings()).keys() - {"backend", "device"}
MIN_SECONDS_FOR_GC = 5
DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)


@dataclass(frozen=True)
class Job:
    """Everything that a worker needs to train one run."""

    config: RunConfig
    placement: DevicePlacement
    code: FingerprintedCode
    run_directory: Path
    source_run: Path | None = None  # a run with a smaller budget to extend, if this run has no checkpoint

    @property
    def uses_torch(self) -> bool:
        """Whether any agent of the run uses the torch backend."""
        return "torch" in self.placement.get_backends(self.config.condition)


@dataclass(frozen=True)
class JobOutcome:
    """How a job ended.

    The `status` is "skipped" if the run was already finished, "busy" if another process holds its lock, and "disk" if
    the disk is full or read-only.
    """

    run_directory: Path
    status: Literal["trained", "skipped", "busy", "failed", "disk"]
    message: str = ""
    seconds: float = 0.0  # of training and evaluation, for the ETA


def execute_job(job: Job, wait_for_lock: bool = True) -> JobOutcome:
    """Train `job` unless it is finished, and return its outcome.

    A failure is returned as an outcome, except that `workers=0` raises errors from user code. Without `wait_for_lock`,
    the outcome is "busy" if another process holds the run's lock.
    """
    start_time = time.monotonic()
    outcome = _lock_and_train(job, wait_for_lock)
    # Reference cycles keep their memory until the garbage collector runs, which counts objects, not bytes.
    # The shortest runs skip the collection: it takes about as long as they do, and they allocate little.
    if outcome.status != "skipped" and (job.uses_torch or time.monotonic() - start_time > MIN_SECONDS_FOR_GC):
        gc.collect()
        if job.placement.device == "cuda" and (torch := sys.modules.get("torch")):
            torch.cuda.empty_cache()  # for the other workers on this GPU
    return outcome


def _lock_and_train(job: Job, wait_for_lock: bool) -> JobOutcome:
    try:
        with FileLock(layout.get_lock_path(job.run_directory), blocking=wait_for_lock):
            staging_directory = get_staging_directory(job.run_directory)
            if not job.run_directory.exists() and (staging_directory / layout.RESULT_FILE).exists():
                staging_directory.rename(job.run_directory)  # `_retrain_job` stopped between its two renames
            if lacks_recording(job.run_directory, job.config.execution):
                return JobOutcome(job.run_directory, "trained", seconds=_retrain_job(job))
            if (job.run_directory / layout.RESULT_FILE).exists():
                return JobOutcome(job.run_directory, "skipped")
            return JobOutcome(job.run_directory, "trained", seconds=_train_job(job, job.run_directory))
    except Timeout:
        return JobOutcome(job.run_directory, "busy")
    except Exception as error:
        if isinstance(error, OSError) and error.errno in DISK_ERRNOS:
            advice = "Finished runs are intact. Free some disk space and run the same command again."
            return JobOutcome(
                job.run_directory, "disk", f"Cannot write to {job.run_directory}: {error.strerror}. {advice}"
            )
        outcome = record_failure(job.run_directory, tracebacks.format_exception_summary(error), traceback.format_exc())
        if job.config.execution.workers == 0 and tracebacks.find_user_location(error):
            raise  # for the user's debugger
        return outcome


def record_failure(run_directory: Path, message: str, details: str) -> JobOutcome:
    """Write `details` to the error file in `run_directory`, and return a failed outcome with `message`."""
    with suppress(OSError):  # the message still reaches the terminal
        run_directory.mkdir(exist_ok=True)
        (run_directory / layout.ERROR_FILE).write_text(details, encoding="utf-8")
    return JobOutcome(run_directory, "failed", message)


def _retrain_job(job: Job) -> float:
    """Train `job` in its staging directory, and only then archive the stored run, which lacks a requested recording.

    The new run also records what the stored one does, and keeps a final checkpoint if that has one.
    """
    run_directory, staging_directory = job.run_directory, get_staging_directory(job.run_directory)
    recording = Recording.from_execution(job.config.execution).fill_from(read_recording(run_directory))
    has_final_checkpoint = (run_directory / layout.FINAL_CHECKPOINT_FILE).exists()
    job = _replace_execution(job, recording, keep_state=has_final_checkpoint or job.config.execution.keep_state)
    if lacks_recording(staging_directory, job.config.execution):
        shutil.rmtree(staging_directory)
    seconds = 0.0
    try:
        if not (staging_directory / layout.RESULT_FILE).exists():
            seconds = _train_job(dataclasses.replace(job, run_directory=staging_directory), run_directory)
    finally:
        (run_directory / layout.STATUS_FILE).unlink(missing_ok=True)
    archive_path = layout.build_archive_path(run_directory)
    archive_path.parent.mkdir(parents=True, exist_ok=True)
    run_directory.rename(archive_path)
    staging_directory.rename(run_directory)
    return seconds


def _replace_execution(job: Job, recording: Recording, **changes: Any) -> Job:
    """Return `job` with the execution settings that request `recording`, and with the other `changes` to them."""
    execution = job.config.execution
    execution = dataclasses.replace(
        execution,
        diagnostics=bool(recording.diagnostics_every_steps),
        diagnostics_every_steps=recording.diagnostics_every_steps or execution.diagnostics_every_steps,
        snapshot_every_steps=recording.snapshot_every_steps,
        **changes,
    )
    return dataclasses.replace(job, config=dataclasses.replace(job.config, execution=execution))


def _inherit_recording(job: Job) -> Job:
    """Return `job` with the recording of the run that it resumes or extends, so that its records have no gap."""
    if (job.run_directory / layout.CHECKPOINT_FILE).exists():
        return _replace_execution(job, read_recording(job.run_directory))
    if job.source_run and not lacks_recording(job.source_run, job.config.execution):
        return _replace_execution(
            job, read_recording(job.source_run).fill_from(Recording.from_execution(job.config.execution))
        )
    return dataclasses.replace(job, source_run=None)


def _train_job(job: Job, status_directory: Path) -> float:
    """Train `job`, whose lock is held, and return the seconds spent on training and evaluation.

    Its progress is reported in `status_directory`.
    """
    job = _inherit_recording(job)
    if edited_files := job.code.list_edits_since_planning():
        raise RuntimeError(f"{edited_files[0]} was edited after the sweep began. Run the command again.")
    dataset = job.config.condition.dataset
    if dataset and compute_dataset_digest(dataset) != job.code.digests[format_dataset_key(dataset)]:
        raise RuntimeError(f"dataset={dataset} changed after the sweep began. Run the command again.")
    add_import_path(job.config.execution.config_dir)
    job.run_directory.mkdir(exist_ok=True)
    # Remove the files of an earlier attempt that failed, or was killed while it finished.
    for name in (layout.ERROR_FILE, layout.WEIGHTS_FILE, layout.FINAL_CHECKPOINT_FILE):
        (job.run_directory / name).unlink(missing_ok=True)
    input_tracker = InputTracker(job.config.condition, job.code.files.values(), job.config.execution.config_dir)
    written_digests, read_json_cached = None, functools.cache(read_json)

    def write_metadata(trainer: Trainer, resumed_from: Path | None) -> None:
        """Write run.json, unless it has been written with the current digests of the input files."""
        nonlocal written_digests
        source_metadata = read_json_cached(resumed_from / layout.RUN_FILE) if resumed_from else {}
        if (input_digests := source_metadata.get("inputs", {}) | input_tracker.compute_digests()) == written_digests:
            return
        metadata, written_digests = _build_run_metadata(job, trainer, input_digests), input_digests
        if resumed_from and resumed_from != job.run_directory:
            metadata["went_on_from"] = f"{resumed_from.parent.name}/{resumed_from.name}"
        elif "went_on_from" in source_metadata:
            metadata["went_on_from"] = source_metadata["went_on_from"]
        if history := _list_earlier_versions(source_metadata, metadata["versions"]):
            metadata["earlier_versions"] = history
        # A later command cannot use a checkpoint without the run.json that identifies the code that wrote it.
        write_json(job.run_directory / layout.RUN_FILE, metadata, durable=resumed_from is not None)

    return train_run(
        job.config,
        job.placement,
        _load_pretrained_weights(job.config),
        job.run_directory,
        job.source_run,
        write_metadata,
        status_directory,
    )


def _list_earlier_versions(source_metadata: Json, versions: dict[str, str | None]) -> list[dict[str, str | None]]:
    """Return the version history in `source_metadata`, the restored run's run.json, up to the current `versions`."""
    history = list(source_metadata.get("earlier_versions", []))
    return history if source_metadata.get("versions", versions) == versions else [*history, source_metadata["versions"]]


def _load_pretrained_weights(config: RunConfig) -> dict[str, list[Weights]]:
    weights = {}
    for name, source in config.saved_weights.items():
        run = StoredRun.open(source.run_dir)
        if hash_weights(run.path) != source.digest:
            raise RuntimeError(f"The weights in {run.path} changed after the sweep began. Run the command again.")
        weights[name] = load_agent_weights(run, source.agent)
    return weights


def _build_run_metadata(job: Job, trainer: Trainer, input_digests: dict[str, str]) -> RunMetadata:
    """Return the content of run.json. `input_digests` has the digest of each data file that the run has read."""
    config = job.config
    versions = {name: get_version(name) for name in (*RECORDED_PACKAGES, *job.code.provenance.libraries)}
    return {
        "format": layout.FORMAT_VERSION,
        "labels": build_labels(config.condition, config.protocol),
        "seed": config.seed,
        "condition_id": compute_condition_id(config.condition),
        "fingerprint": layout.parse_fingerprint(job.run_directory),
        "overrides": [override for override in config.overrides if override.partition("=")[0] not in UNRECORDED_KEYS],
        "backend": job.placement.backend,
        "device": job.placement.device,
        "agents": config.condition.agent_names,
        "spaces": dataclasses.asdict(Spaces.from_env(trainer.env)),
        "condition": dataclasses.asdict(config.condition),
        "saved_weights": {name: dataclasses.asdict(source) for name, source in config.saved_weights.items()},
        "outputs_per_action": {
            agent.name: learner.outputs_per_action
            for agent in trainer.group.agents
            if isinstance(learner := agent.learners[0], PluginLearner) and learner.outputs_per_action > 1
        },
        "recording": Recording.from_execution(config.execution)._asdict(),
        "code": job.code.digests,
        "provenance": job.code.provenance.serialize(),
        "versions": {"python": platform.python_version(), "machine": platform.machine(), **versions},
        "inputs": input_digests,
    }
