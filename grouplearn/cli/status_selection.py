"""Selects the runs that match the --where and --only flags of the status command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from grouplearn.store import layout
from grouplearn.store.run_index import ConditionStatus, classify_run_directory


class RunSelection(NamedTuple):
    """The conditions and runs that match the flags."""

    conditions: list[ConditionStatus]  # each with only its selected runs
    is_run_level: bool  # whether the flags name seeds or states, and not only whole conditions


def select_runs(conditions: list[ConditionStatus], expressions: Sequence[str], states: Sequence[str]) -> RunSelection:
    """Return the runs of `conditions` that match every KEY=VALUE in `expressions` and, if any, one of `states`."""
    seeds = None
    if expressions and conditions:
        conditions, seeds = _filter_conditions(conditions, expressions)
    if seeds is None and not states:
        return RunSelection(conditions, is_run_level=False)
    selected_conditions = []
    for condition in conditions:
        runs = [run for run in condition.runs if seeds is None or run.seed in seeds]
        if runs := [run for run in runs if not states or run.state in states]:
            selected_conditions.append(replace(condition, runs=runs))
    return RunSelection(selected_conditions, is_run_level=True)


def _filter_conditions(
    conditions: list[ConditionStatus], expressions: Sequence[str]
) -> tuple[list[ConditionStatus], set[object] | None]:
    """Return the `conditions` that match `expressions`, and the seeds that those name, or None if they name none."""
    from grouplearn.config import filters  # Hydra's parser is slow to import

    condition_filter = filters.parse_filter(expressions)
    seeds = set(condition_filter.pop("seed")) if "seed" in condition_filter else None
    candidates = [filters.FilterableCondition(condition.labeled_condition) for condition in conditions]
    filters.validate_filter_keys(condition_filter, candidates)
    # The report keeps a condition that lacks a named agent, as a baseline. Here it must not match, because the user
    # may delete the selected directories.
    return [
        condition
        for condition, candidate in zip(conditions, candidates, strict=True)
        if condition_filter.keys() <= candidate.values.keys() and candidate.matches_filter(condition_filter)
    ], seeds


def find_irreplaceable_runs(selection: RunSelection, conditions: list[ConditionStatus]) -> set[Path]:
    """Return the stale runs in `selection` that have a result or a checkpoint, and no successor in `conditions`.

    A successor is an intact finished run of the same condition and seed.
    """
    runs_by_id = {condition.condition_id: condition.runs for condition in conditions}
    irreplaceable_paths = set()
    for condition in selection.conditions:
        successors = {run.seed: run.path for run in runs_by_id[condition.condition_id] if run.state == "finished"}
        for run in condition.runs:
            if run.state != "stale" or not run.path:
                continue
            if (successor := successors.get(run.seed)) and classify_run_directory(successor).state == "finished":
                continue
            if any((run.path / name).exists() for name in (layout.RESULT_FILE, layout.CHECKPOINT_FILE)):
                irreplaceable_paths.add(run.path)
    return irreplaceable_paths


def list_selected_directories(selection: RunSelection) -> list[Path]:
    """Return the run directories in `selection` if it is run-level, and otherwise its condition directories."""
    if selection.is_run_level:
        return [run.path for condition in selection.conditions for run in condition.runs if run.path]
    return [path for condition in selection.conditions for path in condition.directories]
