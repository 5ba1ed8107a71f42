"""The runs of one or more output directories, grouped by condition, and the runs that the report excludes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from grouplearn.config.compose import Composer
from grouplearn.config.filters import Filter, parse_filter, validate_filter_keys
from grouplearn.config.identity import compute_condition_id
from grouplearn.config.overrides import split_overrides
from grouplearn.config.plan import build_run_configs
from grouplearn.report.data.condition_results import ConditionResults, format_cli_command
from grouplearn.settings import RunConfig
from grouplearn.store import layout
from grouplearn.store.condition_names import format_value
from grouplearn.store.labels import format_directory_label
from grouplearn.store.load_warnings import LoadWarning, find_run_mismatches
from grouplearn.store.run_index import OutputDirectories, RunCollection, collect_runs, resolve_output_directories
from grouplearn.store.stored_run import StoredRun
from grouplearn.utils.errors import UsageError

LABEL_KEYS = ("env", "roster", "selector", "sharing")  # overrides whose values equal the stored labels


class ExcludedRuns:
    """The runs that failed or could not be loaded, by condition, so that each table can warn about its runs."""

    def __init__(
        self,
        output_directories: list[Path],
        warnings: list[LoadWarning],
        failed_run_directories: list[Path],
        loaded_condition_ids: Iterable[str],
    ) -> None:
        """Index the loader's `warnings` and the `failed_run_directories` of `output_directories`.

        `loaded_condition_ids` are those of the conditions with at least one usable run.
        """
        self.warnings = warnings
        self._failure_counts = Counter(path.parent.name for path in failed_run_directories)
        directory_names = {
            layout.parse_condition_id(path.name): path.name
            for directory in output_directories
            for path in directory.glob("runs/*")
        }
        affected_ids = {condition_id for warning in warnings for condition_id in warning.condition_ids}
        affected_ids |= {layout.parse_condition_id(name) or name for name in self._failure_counts}
        # For a condition without a usable run, only the name of its directory is known.
        self._unusable_conditions = {
            condition_id: directory_names.get(condition_id, "")
            for condition_id in affected_ids - set(loaded_condition_ids)
        }

    def count_failures_by_directory(self, condition_ids: Iterable[str]) -> dict[str, int]:
        """Return the number of failed seeds of `condition_ids`, by the name of the condition's directory."""
        requested_ids = set(condition_ids)
        return {
            name: failed_count
            for name, failed_count in self._failure_counts.items()
            if (layout.parse_condition_id(name) or name) in requested_ids
        }

    def count_failed_seeds(self) -> Counter[str]:
        """Return the number of failed seeds by condition id."""
        return Counter(layout.parse_condition_id(name) or name for name in self._failure_counts.elements())

    def select_warnings(self, condition_ids: Iterable[str]) -> list[LoadWarning]:
        """Return the loader's warnings that concern any of `condition_ids`."""
        requested_ids = set(condition_ids)
        return [warning for warning in self.warnings if warning.condition_ids & requested_ids]

    def find_unusable_conditions(self, related_runs: Iterable[StoredRun] | None = None) -> list[str]:
        """Return the ids of the conditions without a usable run.

        With `related_runs`, return only those that may have the task and protocol of one of these runs.
        """
        if related_runs is None:
            return list(self._unusable_conditions)
        task_prefixes = tuple(
            {
                format_directory_label({key: run.metadata["labels"][key] for key in ("task", "protocol")}) + "-"
                for run in related_runs
            }
        )
        return [
            condition_id
            for condition_id, directory_name in self._unusable_conditions.items()
            if directory_name.startswith(task_prefixes) or (task_prefixes and not directory_name)
        ]


class RunDataset:
    """The runs that a report covers. `conditions` maps each condition id to that condition's runs."""

    def __init__(
        self, output_dir: OutputDirectories, filters: Sequence[str] = (), all_fingerprints: bool = False
    ) -> None:
        """Load the runs in `output_dir` that match `filters`, the KEY=VALUE arguments of --where.

        With `all_fingerprints`, include seeds whose only runs are stale. Raise UsageError if `filters` match no run.
        """
        directories = resolve_output_directories(output_dir)
        collection = collect_runs(directories, all_fingerprints)
        first_directory = directories[0]
        if first_directory.is_relative_to(Path.cwd()):
            first_directory = first_directory.relative_to(Path.cwd())
        self._output_overrides = [] if first_directory == Path("outputs") else [f"output_dir={first_directory}"]
        self._composer = Composer()
        self._config_cache: dict[tuple[str, ...], RunConfig] = {}

        condition_filter = parse_filter(filters)
        seeds = condition_filter.pop("seed", None)
        usable_runs = _deduplicate_seeds(collection)
        self.conditions = _group_by_condition(
            run for run in usable_runs if seeds is None or run.metadata["seed"] in seeds
        )
        if self.conditions:
            self.validate_filter(condition_filter)
        unfiltered_conditions = list(self.conditions.values())
        self.conditions = {
            condition_id: condition
            for condition_id, condition in self.conditions.items()
            if condition.matches_filter(condition_filter)
        }
        if filters and usable_runs and not self.conditions:
            available_values = format_available_values(condition_filter, unfiltered_conditions) or "other seeds"
            raise UsageError(f"No run has {' and '.join(filters)}. Available: {available_values}.")

        seed_prefixes = tuple(f"seed{seed}-" for seed in seeds or ())
        failed_paths = [path for path in collection.failed if seeds is None or path.name.startswith(seed_prefixes)]
        loaded_ids = {run.condition_id for run in usable_runs}
        self.excluded_runs = ExcludedRuns(directories, collection.exclusions, failed_paths, loaded_ids)
        failed_counts = self.excluded_runs.count_failed_seeds()
        for condition_id, condition in self.conditions.items():
            condition.failed_count = failed_counts[condition_id]
        self._labels = {label for condition in self.conditions.values() for label in condition.labels.items()}

    @cached_property
    def warnings(self) -> list[str]:
        """The messages about excluded and mismatched runs, for the entire report."""
        condition_ids = {*self.conditions, *self.excluded_runs.find_unusable_conditions()}
        exclusions = [
            warning
            for warning in self.excluded_runs.warnings
            if not warning.condition_ids or warning.condition_ids & condition_ids
        ]
        finished_runs = [run for condition in self.conditions.values() for run in condition.finished_runs]
        return [warning.message for warning in exclusions + find_run_mismatches(finished_runs)]

    def validate_filter(self, condition_filter: Filter) -> None:
        """Raise UsageError if `condition_filter` has a key that no loaded condition has."""
        if condition_filter:
            validate_filter_keys(condition_filter, (condition.filterable for condition in self.conditions.values()))

    def compose_config(self, *overrides: str) -> RunConfig:
        """Return the config of the single run that `overrides` specify. The result is cached."""
        if overrides not in self._config_cache:
            (self._config_cache[overrides],) = build_run_configs(overrides, self._composer)
        return self._config_cache[overrides]

    def format_command(self, overrides: Iterable[str]) -> str:
        """Return the command that trains the runs of `overrides` into the first output directory."""
        return format_cli_command([*overrides, *self._output_overrides])

    def has_label(self, key: str, value: str) -> bool:
        """Return whether any condition's label `key`, such as "roster", equals `value`."""
        return (key, value) in self._labels

    def find_condition(self, *overrides: str) -> ConditionResults | None:
        """Return the condition with exactly the settings of `overrides`, or None if it has no finished run."""
        requested = split_overrides(overrides)
        # Check the labels first: composing a config takes milliseconds, and most lookups find nothing.
        if not all(self.has_label(key, value) for key, value in requested.items() if key in LABEL_KEYS):
            return None
        condition = self.conditions.get(compute_condition_id(self.compose_config(*overrides).condition))
        return condition if condition and condition.finished_runs else None


def _group_by_condition(runs: Iterable[StoredRun]) -> dict[str, ConditionResults]:
    conditions: dict[str, ConditionResults] = {}
    for run in runs:
        condition = conditions.setdefault(run.condition_id, ConditionResults())
        if run.result:
            condition.finished_runs.append(run)
        else:
            condition.unfinished_runs.append(run)
    return conditions


def format_available_values(keys: Iterable[str], conditions: list[ConditionResults]) -> str:
    """Return up to 20 values that `conditions` have for each of `keys`, as "KEY=A,B; KEY=C", for an error message."""
    entries = []
    for key in keys:
        values = {format_value(value) for condition in conditions for value in condition.filterable.values.get(key, [])}
        entries.append(f"{key}={','.join(sorted(values - {''})[:20])}")
    return "; ".join(entries)


def _deduplicate_seeds(collection: RunCollection) -> list[StoredRun]:
    """Return one run per condition and seed, and record the other finished runs as exclusions in `collection`.

    With --all-fingerprints, a seed may have several runs, which are not independent. A finished run is preferred, and
    then the first in `collection`, which lists the most recently requested fingerprint first.
    """
    runs_by_seed: dict[tuple[str, int], list[StoredRun]] = {}
    for run in collection.finished + collection.unfinished:
        runs_by_seed.setdefault((run.condition_id, run.metadata["seed"]), []).append(run)
    for _, *duplicates in runs_by_seed.values():
        for run in duplicates:
            if run.result:
                message = f"Excluded {run.path}, since its seed has a later run."
                collection.record_exclusion("duplicate", message, run.condition_id)
    return [runs[0] for runs in runs_by_seed.values()]
