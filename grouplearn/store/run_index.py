"""Finds and classifies the runs in output directories. Nothing is written.

`classify_run_directory` decides what one directory contains, for the run planner, the loaders and the status command.
`collect_runs` selects the runs that the loaders read, and records why each other run is excluded.
`build_run_index` adds the runs that are stale or only requested, for the status command.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from grouplearn.store import integrity, layout
from grouplearn.store.condition_names import LabeledCondition
from grouplearn.store.conditions import read_condition
from grouplearn.store.fingerprint_selection import (
    RunLocation,
    is_requested,
    list_runs,
    select_fingerprints,
    select_request,
)
from grouplearn.store.layout import RunResult
from grouplearn.store.load_warnings import ExclusionReason, LoadWarning, find_run_mismatches, format_name_list
from grouplearn.store.stored_run import StoredRun
from grouplearn.utils.atomic_io import Json, read_json
from grouplearn.utils.errors import UsageError

OutputDirectories = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
"""One directory of runs, or several."""
UnreadableState = Literal["corrupt", "newer format"]
RunState = Literal["finished", "running", "waiting", "failed", "stale"]
"""The columns of the status command. They also depend on the run's lock and on the latest request."""
RUN_STATES: tuple[RunState, ...] = get_args(RunState)


class RunClassification(NamedTuple):
    """What the files in one run directory show, regardless of its lock and of whether its fingerprint is current."""

    state: Literal["finished", "unfinished", "failed"] | UnreadableState
    result: RunResult | None = None  # if it is finished
    has_checkpoint: bool = False  # whether it is unfinished or failed, and can be resumed
    error_message: str = ""  # if it is unreadable


def classify_run_directory(
    run_directory: Path, verify: bool = True, expected_run: tuple[str, int] | None = None
) -> RunClassification:
    """Return the state of the run in `run_directory`. An empty or missing directory is unfinished.

    With `verify`, a finished run is corrupt unless its files match their checksums. With `expected_run`, it is corrupt
    unless its run.json has that condition id and seed.
    """
    try:
        result = integrity.read_result(run_directory, verify)
        if result and expected_run:
            metadata = integrity.read_run_metadata(run_directory)
            if (metadata["condition_id"], metadata["seed"]) != expected_run:
                raise layout.UnreadableRunError(f"{run_directory} contains a different run than its name indicates.")
    except layout.UnreadableRunError as error:
        return RunClassification(_classify_error(error), error_message=str(error))
    if result:
        return RunClassification("finished", result)
    return RunClassification(
        "failed" if (run_directory / layout.ERROR_FILE).exists() else "unfinished",
        has_checkpoint=(run_directory / layout.CHECKPOINT_FILE).exists(),
    )


def _classify_error(error: layout.UnreadableRunError) -> UnreadableState:
    return "newer format" if isinstance(error, layout.NewerFormatError) else "corrupt"


@dataclass
class RunCollection:
    """The current runs of one or more output directories, and a warning for the runs that were excluded."""

    finished: list[StoredRun] = field(default_factory=list)
    unfinished: list[StoredRun] = field(default_factory=list)  # running or interrupted
    failed: list[Path] = field(default_factory=list)
    exclusions: list[LoadWarning] = field(default_factory=list)

    @property
    def load_warnings(self) -> list[LoadWarning]:
        """The exclusions, followed by the mismatches between the finished runs."""
        return self.exclusions + find_run_mismatches(self.finished)

    def add_run(self, run: StoredRun) -> None:
        """Append `run` to the finished or the unfinished runs."""
        (self.finished if run.result else self.unfinished).append(run)

    def has_finished_seed(self, run: StoredRun) -> bool:
        """Return whether a finished run has the condition and seed of `run`."""
        return any(
            (other.condition_id, other.metadata["seed"]) == (run.condition_id, run.metadata["seed"])
            for other in self.finished
        )

    def record_exclusion(self, reason: ExclusionReason, message: str, *condition_ids: str | None) -> None:
        """Add a warning, `message`, that runs of `condition_ids` were excluded for `reason`. None ids are ignored."""
        self.exclusions.append(LoadWarning(reason, message, frozenset(filter(None, condition_ids))))


def collect_runs(output_dir: OutputDirectories, all_fingerprints: bool = False, verify: bool = True) -> RunCollection:
    """Return one current run for each condition and seed in `output_dir`. Earlier directories take precedence.

    With `all_fingerprints`, return one run for each fingerprint too, including stale ones. Without `verify`, only the
    JSON files are read, so corruption of other files is not detected.
    """
    collection, run_directories = RunCollection(), []
    locations_by_id: dict[str, list[RunLocation]] = defaultdict(list)
    for source_index, directory in enumerate(resolve_output_directories(output_dir)):
        if layout.is_run_directory(directory):
            run_directories.append(directory)
        else:
            _add_run_locations(locations_by_id, _find_condition_directories(directory), source_index, collection)
    for condition_id, locations in locations_by_id.items():
        _select_condition_runs(condition_id, locations, collection, all_fingerprints, verify)
    for path in run_directories:
        if (run := _open_run(path, None, collection, verify)) and not collection.has_finished_seed(run):
            collection.add_run(run)
    # A run that failed in one directory may have a copy, or have finished, in another.
    finished_keys = {(run.condition_id, run.path.name) for run in collection.finished}
    failed_paths = {
        (layout.parse_condition_id(path.parent.name) or path.parent, path.name): path for path in collection.failed
    }
    collection.failed = [path for key, path in failed_paths.items() if key not in finished_keys]
    return collection


def resolve_output_directories(output_dir: OutputDirectories) -> list[Path]:
    """Return `output_dir` as absolute paths without duplicates. Raise UsageError if it is empty or one is missing."""
    paths: dict[Path, Path] = {}
    for directory in [output_dir] if isinstance(output_dir, str | os.PathLike) else output_dir:
        path = Path(directory).expanduser().absolute()
        if not path.is_dir():
            raise UsageError(f"The output directory '{directory}' does not exist.")
        paths.setdefault(path.resolve(), path)
    if not paths:
        raise UsageError("The list of output directories is empty.")
    return list(paths.values())


def _find_condition_directories(directory: Path) -> list[Path]:
    """Return the condition directories in `directory`: an output directory, its runs/, or a condition directory."""
    runs_root = directory / "runs"
    # A runs/runs/ next to condition directories is the result of an incorrect copy.
    if directory.name == "runs" and (not runs_root.is_dir() or layout.list_condition_directories(directory)):
        runs_root = directory
    if runs_root.is_dir():
        return layout.list_subdirectories(runs_root)
    subdirectories = layout.list_subdirectories(directory)
    if any(map(layout.is_run_directory, subdirectories)):
        return [directory]
    if suggestions := [str(path) for path in subdirectories if (path / "runs").is_dir()]:
        raise UsageError(f"{directory} holds no runs itself. Did you mean {format_name_list(suggestions, ' or ')}?")
    return []


def _add_run_locations(
    locations_by_id: dict[str, list[RunLocation]],
    condition_directories: list[Path],
    source_index: int,
    collection: RunCollection,
) -> None:
    """Add the runs in `condition_directories` to `locations_by_id`, and record misplaced ones in `collection`.

    A run is identified by its directory names or, if a directory was renamed, by its run.json.
    """
    for condition_directory in condition_directories:
        condition_id = layout.parse_condition_id(condition_directory.name)
        if layout.is_run_directory(condition_directory):
            _record_misplaced_runs([condition_directory], condition_directory, collection)
            continue
        misplaced_paths = []
        for path in layout.list_subdirectories(condition_directory):
            if condition_id and (match := layout.RUN_NAME_PATTERN.match(path.name)):
                location = RunLocation(path, int(match["seed"]), match["fingerprint"], source_index)
                locations_by_id[condition_id].append(location)
            elif not layout.is_run_directory(path):
                misplaced_paths += [file.parent for file in path.rglob(layout.RUN_FILE)]
            elif run := _open_run(path, condition_id, collection, verify=False):
                location = RunLocation(path, run.metadata["seed"], run.metadata["fingerprint"], source_index)
                locations_by_id[run.condition_id].append(location)
        if misplaced_paths:
            _record_misplaced_runs(misplaced_paths, condition_directory, collection)


def _record_misplaced_runs(run_directories: list[Path], parent: Path, collection: RunCollection) -> None:
    """Record `run_directories`, which are at the wrong depth under `parent`, as excluded from `collection`."""
    message = f"Excluded runs ({len(run_directories)}) in {parent}: they belong in {parent.parent}/<condition>/."
    condition_ids = [read_json(path / layout.RUN_FILE).get("condition_id") for path in run_directories]
    collection.record_exclusion("misplaced", message, *condition_ids)


def _open_run(path: Path, condition_id: str | None, collection: RunCollection, verify: bool) -> StoredRun | None:
    """Return the finished or unfinished run at `path`. Record a failed or unreadable one in `collection` instead."""
    state, result, _, error_message = classify_run_directory(path, verify)
    if state == "finished" or state == "unfinished":
        if state == "unfinished" and all(file.suffix == ".partial" for file in path.iterdir()):
            return None  # a worker is creating the directory
        try:
            return StoredRun.from_result(path, result)
        except layout.UnreadableRunError as error:
            state, error_message = _classify_error(error), str(error)
    if state == "failed":
        collection.failed.append(path)
    else:
        collection.record_exclusion(state, f"Excluded: {error_message}", condition_id)
    return None


def _select_condition_runs(
    condition_id: str, locations: list[RunLocation], collection: RunCollection, all_fingerprints: bool, verify: bool
) -> None:
    """Add the current runs among one condition's `locations` to `collection`, and record the others as excluded."""
    ranking, is_current = select_fingerprints(locations, all_fingerprints)
    selected: dict[tuple[int, str], tuple[RunLocation, StoredRun]] = {}
    stale_paths, duplicate_paths = [], []
    ranks = {fingerprint: rank for rank, fingerprint in enumerate(ranking)}
    for location in sorted(locations, key=lambda location: (location.seed, ranks[location.shared_fingerprint])):
        key = location.seed, location.fingerprint if all_fingerprints else ""
        if not is_current(location):
            stale_paths.append(location.path)
        elif key in selected and selected[key][1].result and not (location.path / layout.ERROR_FILE).exists():
            first = selected[key][0]
            # The same run in a second output directory needs no warning.
            if first.source_index == location.source_index or first.fingerprint != location.fingerprint:
                duplicate_paths.append(location.path)
        elif run := _open_run(location.path, condition_id, collection, verify):
            if (run.condition_id, run.metadata["seed"]) != (condition_id, location.seed):
                message = f"Excluded: {location.path} contains a different run than its name indicates, {run.run_id}."
                collection.record_exclusion("misplaced", message, condition_id)
            elif key not in selected or (run.result and not selected[key][1].result):
                selected[key] = location, run
    for _, run in selected.values():
        collection.add_run(run)
    if stale_paths := [path for path in stale_paths if os.path.exists(f"{path}/{layout.RESULT_FILE}")]:
        message = (
            f"Excluded finished runs ({len(stale_paths)}) of {stale_paths[0].parent.name} that are stale: their code, "
            "data files or library versions differ from those of the latest command. If the difference cannot affect "
            "results, include them with all_fingerprints=True or --all-fingerprints."
        )
        collection.record_exclusion("stale", message, condition_id)
    if duplicate_paths := [path for path in duplicate_paths if (path / layout.RESULT_FILE).exists()]:
        directory_names = format_name_list({path.parent.name for path in duplicate_paths})
        message = f"Excluded runs ({len(duplicate_paths)}) in {directory_names} that repeat a seed"
        collection.record_exclusion("duplicate", f"{message}: each seed counts once.", condition_id)


class RunStatus(NamedTuple):
    """The state of one stored or requested run."""

    seed: int
    state: RunState
    path: Path | None  # None until the run starts
    result: RunResult | None = None  # if it is finished


@dataclass(frozen=True)
class ConditionStatus:
    """The stored and requested runs of one condition."""

    condition_id: str
    labeled_condition: LabeledCondition
    directories: list[Path]
    cost: int | None  # the sweep's estimate for one run, if current.json has it
    runs: list[RunStatus]


class RunIndex(NamedTuple):
    """The status of every condition in one output directory."""

    output_directory: Path
    conditions: list[ConditionStatus]
    warnings: list[str]  # about runs that have no RunState, such as corrupt ones


def build_run_index(output_directory: Path) -> RunIndex:
    """Return the status of every stored or requested run in `output_directory`, with paths under that path as given.

    The finished runs are those that the loaders read, except that checksums are not verified.
    """
    if layout.is_run_directory(output_directory) or (output_directory / layout.CURRENT_REQUEST_FILE).exists():
        raise UsageError(
            f"{output_directory} is one run or one condition. Pass the directory that contains runs/, and use --where."
        )
    runs_root = output_directory / "runs" if (output_directory / "runs").is_dir() else output_directory
    collection = collect_runs(output_directory, verify=False)
    directories_by_id = layout.list_condition_directories(runs_root)
    runs_by_id: dict[str, dict[Path, StoredRun]] = {condition_id: {} for condition_id in directories_by_id}
    for run in collection.finished + collection.unfinished:
        runs_by_id.setdefault(run.condition_id, {})[runs_root.joinpath(*run.path.parts[-2:])] = run
    conditions, warnings = [], [warning.message for warning in collection.exclusions if warning.category != "stale"]
    for condition_id, current_runs in runs_by_id.items():
        # The name of a renamed condition directory may contain no id.
        directories = directories_by_id.get(condition_id) or sorted({path.parent for path in current_runs})
        request = read_json(directories[0] / layout.CURRENT_REQUEST_FILE)
        directories_by_seed = layout.list_run_directories(directories)
        if labeled := _read_labeled_condition(request, directories_by_seed, current_runs):
            statuses = _list_run_statuses(request, directories_by_seed, current_runs)
            conditions.append(ConditionStatus(condition_id, labeled, directories, request.get("cost"), statuses))
        elif directories_by_seed:
            warnings.append(f"Excluded: no file in {directories[0]} identifies its condition.")
    return RunIndex(output_directory, conditions, warnings)


def _read_labeled_condition(
    request: Json, directories_by_seed: dict[int, list[Path]], current_runs: dict[Path, StoredRun]
) -> LabeledCondition | None:
    """Return the condition in the first readable run.json, or else the one in `request`, or else None."""
    for path in itertools.chain(current_runs, *directories_by_seed.values()):
        with suppress(layout.UnreadableRunError):
            return (current_runs.get(path) or StoredRun.read(path, verify=False)).labeled_condition
    try:
        return LabeledCondition(read_condition(request["condition"]), request["labels"], request.get("overrides", ()))
    except (KeyError, TypeError, ValueError):
        return None


def _list_run_statuses(
    latest_request: Json, directories_by_seed: dict[int, list[Path]], current_runs: dict[Path, StoredRun]
) -> list[RunStatus]:
    """Return the status of one condition's runs by seed: `current_runs`, other directories, and requested seeds."""
    statuses = []
    for path, stored_run in current_runs.items():
        state: RunState = "finished" if stored_run.result else "running" if layout.is_locked(path) else "waiting"
        statuses.append(RunStatus(stored_run.metadata["seed"], state, path, stored_run.result))
    runs = list_runs(directories_by_seed)
    current_fingerprints = {layout.strip_weights_digest(run.metadata["fingerprint"]) for run in current_runs.values()}
    request = select_request(latest_request, runs)
    for run in [run for run in runs if run.path not in current_runs]:
        if "fingerprint" in latest_request:
            is_current = is_requested(run, latest_request) or is_requested(run, request)
        else:  # a run that was copied in without a request is stale only if the loaders prefer another fingerprint
            is_current = not current_fingerprints or run.shared_fingerprint in current_fingerprints
        if layout.is_locked(run.path):
            statuses.append(RunStatus(run.seed, "running", run.path))
        elif not is_current:
            statuses.append(RunStatus(run.seed, "stale", run.path))
        elif classify_run_directory(run.path, verify=False).state == "failed":
            statuses.append(RunStatus(run.seed, "failed", run.path))
    waiting_seeds = set(request.get("seeds", [])) - {status.seed for status in statuses if status.state != "stale"}
    if request is not latest_request:
        # The latest command has trained nothing, and runs with another fingerprint do not satisfy its request.
        listed_paths = {status.path for status in statuses}
        started_seeds = {run.seed for run in runs if is_requested(run, latest_request) and run.path in listed_paths}
        waiting_seeds |= set(latest_request.get("seeds", [])) - started_seeds
    statuses += [RunStatus(seed, "waiting", None) for seed in waiting_seeds]
    return sorted(statuses, key=lambda status: status.seed)
