"""Warnings for the loaders and the report: runs that were excluded, and runs that mix code, libraries or backends."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from grouplearn.store import layout
from grouplearn.store.fingerprint_selection import can_pool
from grouplearn.store.provenance import Provenance, list_results_changes, parse_provenance, read_shared_provenance
from grouplearn.store.stored_run import StoredRun
from grouplearn.utils.atomic_io import read_json

MAX_LISTED_NAMES = 5
RETRAIN_ADVICE = "To train them all with the current code, repeat their commands with the default reuse=same."

ExclusionReason = Literal["stale", "duplicate", "corrupt", "newer format", "misplaced"]
MismatchType = Literal["mixed code", "mixed libraries", "mixed backends"]
VersionUsage = dict[str, dict[str, set[str]]]
"""Condition ids, by the name of something that may differ between runs, such as a module, and then by its version."""


@dataclass(frozen=True)
class LoadWarning:
    """One warning about excluded or mismatched runs."""

    category: ExclusionReason | MismatchType
    message: str
    condition_ids: frozenset[str]  # the affected conditions

    def __str__(self) -> str:
        return self.message


def format_name_list(names: Iterable[str], separator: str = ", ") -> str:
    """Sort `names` and join the first MAX_LISTED_NAMES with `separator`, followed by the number of omitted ones."""
    names = sorted(names)
    suffix = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return separator.join(names[:MAX_LISTED_NAMES]) + suffix


def find_run_mismatches(runs: Iterable[StoredRun]) -> list[LoadWarning]:
    """Return a warning for each difference between `runs` in code, data files, libraries, backend or device."""
    runs = list(runs)
    file_usage, library_usage, placement_usage = (_create_version_usage() for _ in range(3))
    mixed_fingerprint_ids, provenances = set(), []
    # Most seeds of a condition are equal in these keys, so it is enough to examine one of them.
    keys = ("fingerprint", "inputs", "versions", "earlier_versions")
    representative_runs = {(run.condition_id, *(str(run.metadata.get(key)) for key in keys)): run for run in runs}
    for run in representative_runs.values():
        if provenance := parse_provenance(run.metadata):
            provenances.append((run, provenance))
            for name, digest in (provenance.modules | provenance.inputs).items():
                file_usage[name][digest].add(run.condition_id)
        for name, version in _list_library_versions(run):
            library_usage[name][version].add(run.condition_id)
        placement_usage[run.metadata["labels"]["task"]][" on ".join(run.placement)].add(run.condition_id)
        if layout.is_mixed_fingerprint(run.metadata["fingerprint"]):
            mixed_fingerprint_ids.add(run.condition_id)

    warnings = []
    if files := _select_differing_versions(file_usage):
        message = f"These runs were not all made by the same code: {format_name_list(files)} differed between them."
        warnings.append(LoadWarning("mixed code", f"{message} {RETRAIN_ADVICE}", _collect_condition_ids(files)))
    for reason, condition_ids in _find_mixed_results_changes(provenances).items():
        message = f"Some of these runs predate a release that may change their results: {reason}."
        warnings.append(LoadWarning("mixed code", f"{message} {RETRAIN_ADVICE}", frozenset(condition_ids)))
    if mixed_fingerprint_ids:
        message = "Some of these runs were begun by one version of the code and finished by another."
        warnings.append(LoadWarning("mixed code", f"{message} {RETRAIN_ADVICE}", frozenset(mixed_fingerprint_ids)))
    if agents := _find_mixed_pretrained_agents(runs):
        message = f"These runs' pretrained agents were not all trained by the same code: {format_name_list(agents)}."
        warnings.append(LoadWarning("mixed code", message, _collect_condition_ids(agents)))
    if libraries := _select_differing_versions(library_usage):
        descriptions = [f"{name} {' and '.join(sorted(versions))}" for name, versions in libraries.items()]
        message = f"These runs mix versions: {'; '.join(descriptions)}."
        warnings.append(LoadWarning("mixed libraries", message, _collect_condition_ids(libraries)))
    if tasks := _select_differing_versions(placement_usage):
        placements = {placement for task_placements in tasks.values() for placement in task_placements}
        message = f"These runs mix backends or devices: {format_name_list(placements)}."
        warnings.append(LoadWarning("mixed backends", message, _collect_condition_ids(tasks)))
    return warnings


def _find_mixed_pretrained_agents(runs: list[StoredRun]) -> VersionUsage:
    """Return the agents of `runs` whose pretrained weights come from different code in different seeds."""
    usage = _create_version_usage()
    source_directories: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for agent, saved_weights in run.metadata.get("saved_weights", {}).items():
            name, fingerprint = f"{agent} in {run.condition_name}", saved_weights.get("fingerprint", "")
            usage[name][fingerprint].add(run.condition_id)
            source_directories[name][fingerprint].append(saved_weights.get("run_dir", ""))
    return {
        name: fingerprints
        for name, fingerprints in _select_differing_versions(usage).items()
        if not _has_equivalent_provenance(source_directories[name])
    }


def _has_equivalent_provenance(directories_by_fingerprint: dict[str, list[str]]) -> bool:
    """Return whether the runs in `directories_by_fingerprint` have equivalent provenance and the same placement.

    Return False if a fingerprint's provenance is unknown, as when its runs were moved or deleted.
    """
    provenances = []
    for fingerprint, directories in directories_by_fingerprint.items():
        provenance = read_shared_provenance(fingerprint, map(Path, directories))
        if provenance is None or layout.is_mixed_fingerprint(fingerprint):
            return False
        provenances.append(provenance)
    return all(
        first.placement == second.placement and can_pool(first, second)
        for first, second in itertools.combinations(provenances, 2)
    )


def _find_mixed_results_changes(provenances: list[tuple[StoredRun, Provenance]]) -> dict[str, set[str]]:
    """Return, by reason, the affected condition ids of each results change that some runs have and others may lack."""
    ids_by_version, reasons = defaultdict(set), dict[int, str]()
    for run, provenance in provenances:
        reasons |= provenance.results_changes
        for version in provenance.results_changes:
            ids_by_version[version].add(run.condition_id)
    ids_by_reason: dict[str, set[str]] = {}
    for run, provenance in provenances if reasons else []:
        checked_version = _get_checked_results_version(run, provenance)
        for version in [version for version in reasons if version > checked_version]:
            ids_by_reason.setdefault(reasons[version], ids_by_version[version]).add(run.condition_id)
    return ids_by_reason


def _get_checked_results_version(run: StoredRun, provenance: Provenance) -> int:
    """Return the latest results version that `run` is known to satisfy: that of `provenance` or of a later command."""
    requested = parse_provenance(read_json(run.path.parent / layout.CURRENT_REQUEST_FILE))
    if requested and not list_results_changes(provenance, requested):
        return max(provenance.results_version, requested.results_version)
    return provenance.results_version


def _list_library_versions(run: StoredRun) -> set[tuple[str, str]]:
    """Return (name, version) of each library that `run` computed with. grouplearn itself is compared by source."""
    ignored_names = ["grouplearn", "hydra-core"]
    if run.metadata["backend"] == "compiled":
        ignored_names.append("torch")
    history = [*run.metadata.get("earlier_versions", []), run.metadata.get("versions", {})]
    pairs = (pair for versions in history for pair in versions.items())
    return {(name.lower(), version) for name, version in pairs if version and name not in ignored_names}


def _create_version_usage() -> VersionUsage:
    return defaultdict(lambda: defaultdict(set))


def _select_differing_versions(usage: VersionUsage) -> VersionUsage:
    """Return the entries of `usage` that have more than one version, sorted by name."""
    return {name: versions for name, versions in sorted(usage.items()) if len(versions) > 1}


def _collect_condition_ids(usage: VersionUsage) -> frozenset[str]:
    return frozenset[str]().union(
        *(condition_ids for versions in usage.values() for condition_ids in versions.values())
    )
