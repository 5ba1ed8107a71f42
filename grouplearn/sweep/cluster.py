"""Trains a sweep's runs through a Hydra launcher.

A `Job` is one run. A launcher job, such as a Slurm task, trains a batch of them, which it reads from a JSON file.
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher

from grouplearn.config.compose import Composer
from grouplearn.config.identity import compute_condition_id
from grouplearn.config.overrides import parse_override_values, split_overrides
from grouplearn.config.plan import build_run_configs
from grouplearn.plugins.file_tracking import is_user_component
from grouplearn.store import layout
from grouplearn.store.recording import get_staging_directory, lacks_recording
from grouplearn.sweep.mps import share_gpus
from grouplearn.sweep.requeue import STALLED_MESSAGE, Requeuer, is_unfinished
from grouplearn.sweep.resources import ResourceEstimate, ResourceEstimator, check_available_memory
from grouplearn.sweep.runner import PendingJobs, train_locally
from grouplearn.sweep.worker_environments import build_gpu_visibility_variables, plan_worker_environments
from grouplearn.utils.atomic_io import Json
from grouplearn.utils.errors import OutputError, SweepError, UsageError
from grouplearn.utils.formatting import format_override_value
from grouplearn.worker.job import Job, JobOutcome, record_failure

BATCH_KEY = "batch_file"
JOBLIB, SUBMITIT_LOCAL, SLURM = "JoblibLauncher", "LocalLauncher", "SlurmLauncher"
LOCAL_SIGNAL_DELAY_SECONDS = 30  # submitit's default, which submitit_local cannot configure
MAX_JOB_COUNT = 1000  # Slurm's default MaxArraySize is 1,001
# In the units of `ResourceEstimate.cost`: about 150 of the papers' CartPole runs, or half a minute.
TARGET_JOB_COST = 5 * 10**11


def batch_runs(pending: PendingJobs, max_job_count: int, min_job_count: int = 1) -> list[list[Job]]:
    """Split `pending` into at most `max_job_count` batches of consecutive runs, one for each launcher job.

    Short runs share a batch, since each job takes seconds to start, but the batches are small enough to give about
    `min_job_count` jobs. Long runs share a batch only if `max_job_count` requires it.
    """
    relative_costs = [_compute_relative_cost(job, estimate) for job, estimate in pending]
    total_cost = sum(relative_costs)
    batch_cost = max(total_cost / max_job_count, min(1, total_cost / min_job_count))
    batches: dict[int, list[Job]] = {}
    for (job, _), offset in zip(pending, itertools.accumulate(relative_costs, initial=0.0), strict=False):
        batches.setdefault(min(int(offset / batch_cost), max_job_count - 1), []).append(job)
    return list(batches.values())


def _compute_relative_cost(job: Job, estimate: ResourceEstimate) -> float:
    """Return `estimate.cost` / TARGET_JOB_COST, at most 1. It is 1 if `job` has a user environment of unknown speed."""
    return 1.0 if is_user_component(job.config.condition.env) else min(1.0, estimate.cost / TARGET_JOB_COST)


def _query_max_array_size() -> int:
    """Return Slurm's MaxArraySize, limited to MAX_JOB_COUNT."""
    if not shutil.which("scontrol"):
        return MAX_JOB_COUNT
    output = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True, check=False).stdout
    match = re.search(r"^MaxArraySize\s*=\s*(\d+)", output, re.MULTILINE)
    return max(1, min(MAX_JOB_COUNT, int(match[1]))) if match else MAX_JOB_COUNT


def submit_jobs(launcher: Launcher, composer: Composer, pending: PendingJobs) -> list[JobOutcome]:
    """Train the `pending` runs as jobs of `launcher`, and return their outcomes.

    `composer` formats the jobs' overrides.
    """
    estimates = [estimate for _, estimate in pending]
    launcher_type = type(launcher).__name__
    if launcher_type not in (JOBLIB, SUBMITIT_LOCAL):
        batches = batch_runs(pending, _query_max_array_size() if launcher_type == SLURM else MAX_JOB_COUNT)
        return _launch_jobs(launcher, composer, batches, [build_gpu_visibility_variables(estimates)] * len(batches))

    # joblib and submitit_local run on this machine, so they get the same workers as the built-in pool.
    workers = plan_worker_environments(estimates, pending[0][0].config.execution.workers or None)
    if launcher_type == JOBLIB:
        from joblib import effective_n_jobs

        joblib_options = launcher.joblib  # type: ignore[attr-defined]
        workers = workers[: effective_n_jobs(joblib_options["n_jobs"])]
        joblib_options["n_jobs"] = len(workers)
    with share_gpus(workers) as environments:
        if launcher_type == JOBLIB and all(environment == environments[0] for environment in environments):
            batches = batch_runs(pending, MAX_JOB_COUNT, len(workers))  # joblib queues them for its workers
            return _launch_jobs(launcher, composer, batches, environments[:1] * len(batches))
        return _launch_jobs(launcher, composer, partition_runs(pending, len(workers)), environments)


def partition_runs(pending: PendingJobs, job_count: int) -> list[list[Job]]:
    """Split `pending`, which is sorted by descending cost, into `job_count` batches of nearly equal cost."""
    batches: list[list[Job]] = [[] for _ in range(job_count)]
    costs = [0] * job_count
    for job, estimate in pending:
        index = costs.index(min(costs))
        batches[index].append(job)
        costs[index] += estimate.cost
    return batches


def _launch_jobs(
    launcher: Launcher, composer: Composer, batches: list[list[Job]], environments: list[dict[str, str]]
) -> list[JobOutcome]:
    """Launch a job for each of the `batches`, and return the runs' outcomes.

    `environments[i]` holds the environment variables for `batches[i]`.
    """
    log_directory = batches[0][0].run_directory.parents[2] / "launcher"
    signal_delay = getattr(launcher, "params", {}).get("signal_delay_s", LOCAL_SIGNAL_DELAY_SECONDS)
    try:
        log_directory.mkdir(exist_ok=True)
        batch_directory = Path(tempfile.mkdtemp(prefix="jobs-", dir=log_directory))
        overrides = [
            _write_batch(
                batch,
                {"environment": environment, "signal_delay": signal_delay},
                batch_directory / f"{index}.json",
                composer,
            )
            for index, (batch, environment) in enumerate(zip(batches, environments, strict=True))
        ]
    except OSError as error:
        raise OutputError(f"Cannot write to {log_directory}: {error.strerror}.") from None
    try:
        job_returns = launcher.launch(overrides, initial_job_idx=0)
    except Exception as error:  # such as a job that the scheduler rejected or killed
        raise SweepError(f"The launcher failed, and jobs that it submitted may still run. {error}") from error
    return [
        outcome
        for batch, job_return in zip(batches, job_returns, strict=True)
        for outcome in _collect_outcomes(batch, job_return)
    ]


def _write_batch(jobs: list[Job], job_options: Json, batch_file: Path, composer: Composer) -> list[str]:
    """Write `jobs` and `job_options` to `batch_file`, and return the overrides of the launcher job.

    These include the overrides of the first condition, whose config files may contain settings for Hydra.
    """
    entries = []
    for _, condition_jobs in itertools.groupby(jobs, key=lambda job: (job.config.overrides, job.placement)):
        first, *others = condition_jobs
        settings = split_overrides(first.config.overrides) | {
            "backend": first.placement.backend,
            "device": first.placement.device,
            "seed": ",".join(str(job.config.seed) for job in (first, *others)),
            # The code may change while the job is queued. Its runs would then mix versions and ignore checkpoints.
            "expected_fingerprint": format_override_value(first.code.fingerprint),
        }
        overrides = [f"{key}={text}" for key, text in settings.items()]
        run_directories = [str(job.run_directory) for job in (first, *others)]
        source_runs = {str(job.run_directory): str(job.source_run) for job in (first, *others) if job.source_run}
        entries.append({"overrides": overrides, "folders": run_directories, "shorter_runs": source_runs})
    for job in jobs:  # this marks a retrained run as unfinished, even if its launcher job ends before it starts
        if lacks_recording(job.run_directory, job.config.execution):
            get_staging_directory(job.run_directory).mkdir(parents=True, exist_ok=True)
    batch_file.write_text(json.dumps(job_options | {"conditions": entries}, indent=1), encoding="utf-8")
    launcher_settings = {
        key: parse_override_values(key, text)[0] for key, text in split_overrides(jobs[0].config.overrides).items()
    }
    launcher_settings |= {"config_dir": composer.config_dir, BATCH_KEY: str(batch_file)}
    return [composer.format_override(key, value) for key, value in launcher_settings.items()]


def _collect_outcomes(jobs: list[Job], job_return: JobReturn) -> list[JobOutcome]:
    """Return the outcomes in `job_return`. If the launcher job raised, its unfinished `jobs` count as failed."""
    if job_return.status == JobStatus.COMPLETED:
        return list(job_return.return_value)
    cause = (str(job_return._return_value) or repr(job_return._return_value)).splitlines()[-1].split(": ", 1)[-1]
    return _fail_unfinished_runs([job.run_directory for job in jobs], cause)


def _fail_unfinished_runs(run_directories: list[Path], cause: str) -> list[JobOutcome]:
    """Record `cause` as the error of each unfinished run in `run_directories`, so that none appears queued."""
    return [record_failure(directory, cause, f"{cause}\n") for directory in run_directories if is_unfinished(directory)]


def train_batch(batch_file: str, composer: Composer) -> list[JobOutcome]:
    """Train the runs in `batch_file`, composing their configs with `composer`, and return their outcomes.

    This is the body of a launcher job. After a requeue, it skips the runs that are finished.
    """
    batch = json.loads(Path(batch_file).read_bytes())
    os.environ.update(batch["environment"])
    estimator, outcomes = ResourceEstimator(), []
    run_directories = [Path(path) for entry in batch["conditions"] for path in entry["folders"]]
    requeuer = Requeuer(Path(batch_file).with_suffix(".stalls.json"), run_directories)
    with requeuer.handle_timeout(batch["signal_delay"]):
        for entry in batch["conditions"]:
            entry_directories = [Path(path) for path in entry["folders"]]
            try:
                pending = []
                for job, estimate in _replan_condition(entry, entry_directories, composer, estimator):
                    if requeuer.has_reached_stall_limit(job.run_directory):
                        outcomes += _fail_unfinished_runs([job.run_directory], STALLED_MESSAGE)
                    else:
                        pending.append((requeuer.adjust_checkpoints(job), estimate))
                outcomes += train_locally(pending, worker_environments=[])
            except OutputError as error:
                return [*outcomes, JobOutcome(entry_directories[0], "disk", str(error))]
            except UsageError as error:
                outcomes += _fail_unfinished_runs(entry_directories, str(error))
    return outcomes


def _replan_condition(
    entry: Json, run_directories: list[Path], composer: Composer, estimator: ResourceEstimator
) -> PendingJobs:
    """Rebuild one condition's jobs, one for each of `run_directories`, from its `entry` in a batch file.

    Raise UsageError if the condition's config has changed since submission, or the run does not fit in memory.
    """
    configs = build_run_configs(entry["overrides"], composer)
    if compute_condition_id(configs[0].condition) != layout.parse_condition_id(run_directories[0].parent.name):
        raise UsageError("A config file was edited after the sweep was planned. Run the command again.")
    estimate = estimator.estimate_resources(configs[0])
    check_available_memory(estimate, in_this_process=True)
    source_runs = {Path(run): Path(source) for run, source in entry["shorter_runs"].items()}
    runs = zip(configs, run_directories, strict=True)
    return [
        (Job(config, estimate.placement, estimate.code, path, source_runs.get(path)), estimate) for config, path in runs
    ]
