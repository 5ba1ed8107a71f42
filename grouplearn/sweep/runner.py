"""Runs a sweep: checks every condition, trains the unfinished runs, and prints the scores."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock
from threadpoolctl import threadpool_limits

from grouplearn.settings import RunConfig
from grouplearn.store import layout
from grouplearn.sweep import display, hardware
from grouplearn.sweep.mps import share_gpus
from grouplearn.sweep.output_setup import prepare_output_directory
from grouplearn.sweep.planned_runs import PlannedCondition
from grouplearn.sweep.pool import WorkerPool
from grouplearn.sweep.preflight import check_plugins, check_pretrained_agents
from grouplearn.sweep.progress import ProgressBar
from grouplearn.sweep.resources import ResourceEstimate, ResourceEstimator, check_available_memory
from grouplearn.sweep.run_planner import plan_runs
from grouplearn.sweep.worker_environments import plan_worker_environments
from grouplearn.utils.errors import OutputError, SweepError, UsageError, build_output_error
from grouplearn.utils.formatting import format_count
from grouplearn.worker.job import Job, JobOutcome, execute_job
from grouplearn.worker.signals import interrupt_on_sigterm

PendingJobs = list[tuple[Job, ResourceEstimate]]
LaunchFunction = Callable[[PendingJobs], list[JobOutcome]]
"""Trains jobs somewhere other than the built-in pool, and returns their outcomes."""

MAX_LISTED_FAILURES = 20


def run_sweep(configs: list[RunConfig], launch: LaunchFunction | None = None, quiet: bool = False) -> list[Path]:
    """Train the unfinished runs of `configs`, and return the run directories, or [] for a dry run.

    `launch` trains the jobs instead of the built-in pool. `quiet` omits the plan and the scores from the output. If
    some runs fail, the others still finish, and then this raises SweepError.
    """
    execution = configs[0].execution
    output_directory = Path(execution.output_dir).expanduser().absolute()
    conditions = _prepare_sweep(configs, output_directory, is_local=launch is None)
    pending = _list_pending_jobs(conditions)
    worker_environments = []
    if launch is None and execution.workers != 0:
        worker_environments = plan_worker_environments([estimate for _, estimate in pending], execution.workers)
    if not quiet:
        display.print_plan(
            conditions, f", {format_count(len(worker_environments), 'worker')}" if worker_environments else ""
        )
    if execution.dry_run:
        display.print_dry_run(conditions, max(1, len(worker_environments)))
        return []

    outcomes = launch(pending) if launch and pending else train_locally(pending, worker_environments)
    _raise_if_disk_is_full(outcomes)
    if not quiet:
        display.print_scores(conditions, output_directory)
    if failures := [outcome for outcome in outcomes if outcome.status == "failed"]:
        lines = [f"  {outcome.run_directory}: {outcome.message}" for outcome in failures[:MAX_LISTED_FAILURES]]
        heading = f"{len(failures)} of {format_count(len(configs), 'run')} failed (details in {layout.ERROR_FILE}):"
        if len(failures) > MAX_LISTED_FAILURES:
            lines.append("  ...")
        raise SweepError("\n".join([heading, *lines]))
    return [run.job.run_directory for condition in conditions for run in condition.runs if run.status != "unsupported"]


def _list_pending_jobs(conditions: list[PlannedCondition]) -> PendingJobs:
    """Return the jobs to train by descending remaining cost, so that no worker starts a long run last."""
    pending = []
    for condition in conditions:
        for run in condition.runs:
            if run.needs_training:
                remaining_cost = max(1, int(condition.resources.cost * (1 - run.fraction_done)))
                pending.append((run.job, replace(condition.resources, cost=remaining_cost)))
    return sorted(pending, key=lambda pair: -pair[1].cost)


def _group_by_condition(configs: list[RunConfig]) -> list[list[RunConfig]]:
    """Group the `configs` that differ only in their seed. Equal overrides give the same condition."""
    by_overrides: dict[tuple[str, ...], list[RunConfig]] = {}
    for config in configs:
        by_overrides.setdefault(config.overrides, []).append(config)
    return list(by_overrides.values())


def _prepare_sweep(configs: list[RunConfig], output_directory: Path, is_local: bool) -> list[PlannedCondition]:
    """Plan and check the runs of `configs`, and prepare `output_directory` for them unless this is a dry run."""
    estimator = ResourceEstimator(is_local)
    requests = [
        (seed_configs, estimator.estimate_resources(seed_configs[0])) for seed_configs in _group_by_condition(configs)
    ]
    dry_run, is_new_directory = configs[0].execution.dry_run, not (output_directory / "runs").is_dir()
    if dry_run or is_new_directory:  # check before creating the directory, so that invalid input writes nothing
        conditions = plan_runs(output_directory, requests)
        _run_preflight_checks(conditions, is_local)
    if dry_run:
        return conditions
    try:
        (output_directory / "runs").mkdir(parents=True, exist_ok=True)
        with FileLock(output_directory / "runs" / ".lock", fallback_to_soft=False):
            conditions = plan_runs(output_directory, requests)
            if not is_new_directory:
                _run_preflight_checks(conditions, is_local)
            for condition in conditions:
                prepare_output_directory(condition)
    except OSError as error:
        raise build_output_error(output_directory, error) from None
    return conditions


def _run_preflight_checks(conditions: list[PlannedCondition], is_local: bool) -> None:
    """Raise UsageError if one of the `conditions` has runs to train and cannot be trained."""
    for condition in conditions:
        if not any(run.needs_training for run in condition.runs):
            continue
        config, estimate = condition.config, condition.resources
        in_this_process = config.execution.workers == 0
        if is_local:
            check_available_memory(estimate, in_this_process)
        estimate.env.check_in_subprocesses()
        check_plugins(config.condition, estimate.env.spaces)
        check_pretrained_agents(config, estimate.env.spaces)
        if in_this_process and (edited_files := estimate.code.list_edits_since_import()):
            raise UsageError(f"{edited_files[0]} changed after Python imported it. Restart Python, or omit workers=0.")


def train_locally(pending: PendingJobs, worker_environments: list[dict[str, str]]) -> list[JobOutcome]:
    """Train the `pending` jobs with a progress bar, and return their outcomes.

    Each of the `worker_environments` gets one worker process. If there are none, the jobs train in this process.
    """
    outcomes: list[JobOutcome] = []
    jobs = [job for job, _ in pending]
    with closing(ProgressBar([(job, estimate.cost) for job, estimate in pending])) as progress_bar:

        def report_progress(new_outcomes: list[JobOutcome], running_jobs: list[Job]) -> None:
            outcomes.extend(new_outcomes)
            progress_bar.update(new_outcomes, running_jobs)
            _raise_if_disk_is_full(new_outcomes)

        if worker_environments:
            with share_gpus(worker_environments) as environments:
                WorkerPool(environments).run_jobs(jobs, report_progress)
        else:
            for job in jobs:
                with interrupt_on_sigterm(), _apply_worker_settings(job):
                    report_progress([execute_job(job)], [])
    return outcomes


def _raise_if_disk_is_full(outcomes: list[JobOutcome]) -> None:
    for outcome in outcomes:
        if outcome.status == "disk":  # every other run would fail with the same error
            raise OutputError(outcome.message)


@contextmanager
def _apply_worker_settings(job: Job) -> Iterator[None]:
    """Apply in this process what a worker's environment variables would set for `job`.

    That is one thread, since floating-point sums depend on the thread count, and a GPU with free memory.
    """
    with ExitStack() as stack:
        if job.uses_torch:
            import torch

            # torch has a separate thread count, which MKL_NUM_THREADS sets and `threadpool_limits` does not affect.
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            if job.placement.device == "cuda":
                stack.enter_context(torch.cuda.device(max(hardware.list_gpus(), key=lambda gpu: gpu.free_bytes).index))
        stack.enter_context(threadpool_limits(1))
        yield
