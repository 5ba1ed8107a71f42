"""Compares the runs that a command requests with those in the output directory, and decides which need training."""

from dataclasses import replace
from pathlib import Path

from grouplearn.config.identity import compute_condition_id
from grouplearn.settings import RunConfig
from grouplearn.store import checkpoint, layout
from grouplearn.store.fingerprint_selection import is_requested, list_runs, rank_fingerprints, select_request
from grouplearn.store.labels import build_labels, format_directory_label
from grouplearn.store.recording import get_staging_directory, has_staged_checkpoint, lacks_recording
from grouplearn.store.run_index import classify_run_directory
from grouplearn.sweep.budget_extension import BudgetVariantIndex, plan_budget_extensions
from grouplearn.sweep.fingerprint_matching import FingerprintMatcher
from grouplearn.sweep.planned_runs import PlannedCondition, PlannedRun, build_mixed_fingerprint_path, format_run_name
from grouplearn.sweep.resources import ResourceEstimate
from grouplearn.utils.atomic_io import read_json
from grouplearn.worker.job import Job

# In each message, {} is replaced by the number of runs that it applies to.
RETRAINED_MESSAGE = (
    f"reuse=none moves finished runs ({{}}) to {layout.ARCHIVE_DIRECTORY}/. To resume after an interruption, omit it."
)
MISSING_RECORDING_MESSAGE = (
    "Runs ({}) lack the requested diagnostics or snapshots, and are trained again. "
    f"Each stored run moves to {layout.ARCHIVE_DIRECTORY}/ once its replacement has finished."
)
STALE_RUN_ACCEPTED_MESSAGE = "reuse=any: stale runs ({}) count as finished."
STALE_CHECKPOINT_RESUMED_MESSAGE = "reuse=any: stale checkpoints ({}) are resumed."
STALE_CHECKPOINT_KEPT_MESSAGE = "Stale checkpoints ({}) are kept, and reuse=any would resume them."
STALE_RUN_KEPT_MESSAGE = "Stale finished runs ({}) are kept, and reuse=any would accept them."


def plan_runs(
    output_directory: Path, requested: list[tuple[list[RunConfig], ResourceEstimate]]
) -> list[PlannedCondition]:
    """Decide whether to skip, resume, extend or train each requested run in `output_directory`. Nothing is written.

    `requested` has one entry per condition: the config of each seed, and the resources that one run needs.
    """
    runs_root = output_directory / "runs"
    # Directories are matched by id alone, because the same settings may have been requested under another label.
    directories_by_id = layout.list_condition_directories(runs_root)
    variant_index, conditions = BudgetVariantIndex(directories_by_id), []
    for configs, resources in requested:
        first_config, condition_id = configs[0], compute_condition_id(configs[0].condition)
        label = format_directory_label(build_labels(first_config.condition, first_config.protocol))
        directories = directories_by_id.setdefault(condition_id, [runs_root / f"{label}-{condition_id}"])
        directories_by_seed = layout.list_run_directories(directories)
        matcher = FingerprintMatcher(first_config, resources.code, directories_by_seed)
        condition = PlannedCondition(first_config, resources, directories[0], matcher.fingerprint, matcher.provenance)
        sorted_directories = _sort_by_preference(directories[0], directories_by_seed)
        for config in configs:
            run_directory = directories[0] / format_run_name(config, matcher.fingerprint)
            job = Job(config, resources.placement, resources.code, run_directory)
            condition.runs.append(_plan_run(job, condition_id, sorted_directories.get(config.seed, []), matcher))
        if first_config.execution.reuse != "none":
            plan_budget_extensions(condition, variant_index)
        for run in condition.runs:
            if run.needs_training and run.job.run_directory in directories_by_seed.get(run.job.config.seed, []):
                _record_progress(run)
        conditions.append(condition)
    return conditions


def _sort_by_preference(condition_directory: Path, directories_by_seed: dict[int, list[Path]]) -> dict[int, list[Path]]:
    """Return `directories_by_seed` with each seed's runs in the loaders' order: the most recently requested first."""
    if all(len(paths) == 1 for paths in directories_by_seed.values()):
        return directories_by_seed
    runs, sorted_directories = list_runs(directories_by_seed), dict[int, list[Path]]()
    request = select_request(read_json(condition_directory / layout.CURRENT_REQUEST_FILE), runs)
    ranking = rank_fingerprints(request, runs)
    for run in sorted(runs, key=lambda run: (not is_requested(run, request), ranking.index(run.shared_fingerprint))):
        sorted_directories.setdefault(run.seed, []).append(run.path)
    return sorted_directories


def _select_run_directory(job: Job, stored_paths: list[Path], matcher: FingerprintMatcher) -> Path:
    """Return `job.run_directory`, unless a run of an equivalent release in `stored_paths` has made more progress."""
    equivalent_paths = [
        path for path in stored_paths if path.name != job.run_directory.name and matcher.is_equivalent(path, job.config)
    ]
    if not equivalent_paths:
        return job.run_directory

    def measure_progress(path: Path) -> tuple[bool, int, bool]:
        resumable_log_size = _get_episode_log_size(path) if (path / layout.CHECKPOINT_FILE).exists() else 0
        return (path / layout.RESULT_FILE).exists(), resumable_log_size, path.exists()

    return max([job.run_directory, *equivalent_paths], key=measure_progress)


def _record_progress(run: PlannedRun) -> None:
    """Set `fraction_done` of `run` from its checkpoint, and mark it as running if its directory is locked."""
    directory = run.job.run_directory
    if lacks_recording(directory, run.job.config.execution):
        directory = get_staging_directory(directory)
    try:
        metadata = checkpoint.read_run_checkpoint_metadata(directory) if run.status == "resumable" else {}
    except layout.UnreadableRunError as error:
        metadata, run.message = {}, f"{error} The run trains from scratch."
    if counters := checkpoint.get_checkpoint_counters(metadata):
        run.fraction_done = counters.compute_budget_fraction(run.job.config.condition.train)
    if layout.is_locked(run.job.run_directory):
        run.status = "running"


def _plan_run(job: Job, condition_id: str, stored_paths: list[Path], matcher: FingerprintMatcher) -> PlannedRun:
    """Decide what to do for `job`, given `stored_paths`, the directories of its seed. The first matching row applies.

    Stored                      reuse=same            reuse=any                  reuse=none
    this run, newer format      do not modify         do not modify              do not modify
    this run, corrupt           archive, train        archive, train             archive, train
    this run, lacks a recording train, archive        train, archive             archive, train
    this run, finished          skip                  skip                       archive, train
    a stale run, finished       -                     accept the latest          -
    checkpoints                 resume this run's     resume the most advanced   resume this run's
    nothing usable              train                 train                      train
    """
    execution = job.config.execution
    reuse, expected_run = execution.reuse, (condition_id, job.config.seed)
    job = replace(job, run_directory=_select_run_directory(job, stored_paths, matcher))
    if job.run_directory in stored_paths:
        state, result, _, error_message = classify_run_directory(job.run_directory, expected_run=expected_run)
        if state == "newer format":
            return PlannedRun(job, "unsupported", f"{error_message} It is not modified.")
        if state == "corrupt":
            message = f"{error_message} It moves to {layout.ARCHIVE_DIRECTORY}/ and trains again."
            return PlannedRun(job, "new", message, should_archive=True)
        if result and reuse == "none":
            return PlannedRun(job, "new", RETRAINED_MESSAGE, should_archive=True)
        if lacks_recording(job.run_directory, execution):
            is_resumable = has_staged_checkpoint(job.run_directory, execution)
            return PlannedRun(job, "resumable" if is_resumable else "new", MISSING_RECORDING_MESSAGE)
        if result:
            return PlannedRun(job, "finished", result=result)

    # A corrupt run here is not this command's run, so it is ignored. The loaders report it.
    results, checkpointed_paths, newer_format_message = {}, [], ""
    for path in stored_paths:
        state, result, has_checkpoint, error_message = classify_run_directory(path, expected_run=expected_run)
        if state != "newer format" and lacks_recording(path, execution):
            continue
        if result:
            results[path] = result
        elif has_checkpoint:
            checkpointed_paths.append(path)
        elif state == "newer format":
            newer_format_message = f"{error_message} It is not modified."
    for path, result in results.items():
        # An equivalent run can still be found here, in a second directory of this condition.
        is_accepted = matcher.is_equivalent(path, job.config) or matcher.is_from_earlier_auto_placement(
            path, job.config
        )
        if is_accepted and reuse != "none":
            return PlannedRun(replace(job, run_directory=path), "finished", result=result)
    if results and reuse == "any":
        path, result = next(iter(results.items()))
        return PlannedRun(replace(job, run_directory=path), "finished", STALE_RUN_ACCEPTED_MESSAGE, result)

    checkpointed_paths = [
        path for path in checkpointed_paths if path == job.run_directory or not matcher.is_equivalent(path, job.config)
    ]
    most_advanced = max(checkpointed_paths, key=_get_episode_log_size, default=job.run_directory)
    if most_advanced != job.run_directory and reuse == "any":
        job = replace(job, run_directory=build_mixed_fingerprint_path(most_advanced, job.run_directory))
        return PlannedRun(job, "resumable", STALE_CHECKPOINT_RESUMED_MESSAGE, move_from=most_advanced)
    stale_message = ""
    if most_advanced != job.run_directory:
        stale_message = f"{matcher.explain_stale(most_advanced)} {STALE_CHECKPOINT_KEPT_MESSAGE}".lstrip()
    elif results:
        stale_message = f"{matcher.explain_stale(next(iter(results)))} {STALE_RUN_KEPT_MESSAGE}".lstrip()
    if job.run_directory in checkpointed_paths:
        return PlannedRun(job, "resumable", stale_message or newer_format_message)
    if stale_message:
        return PlannedRun(job, "stale", stale_message)
    return PlannedRun(job, "new", newer_format_message)


def _get_episode_log_size(run_directory: Path) -> int:
    """Return the bytes in the episodes.csv of `run_directory`, as a cheap measure of the run's progress."""
    log_path = run_directory / layout.EPISODES_FILE
    return log_path.stat().st_size if log_path.exists() else 0
