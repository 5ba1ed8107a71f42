"""Selects which runs of a condition are current when they have several fingerprints. The others are stale.

The selection depends only on stored data. A *request* is the content of a condition's current.json: the fingerprint and
seeds that a command asked for, the runs that it `accepted` in their place, and the `earlier` fingerprints.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from grouplearn.store import layout
from grouplearn.store.provenance import (
    LEGACY_RELEASE,
    Provenance,
    list_differences,
    parse_provenance,
    read_shared_provenance,
)
from grouplearn.utils.atomic_io import Json, read_json


class RunLocation(NamedTuple):
    """A run directory, with the seed and fingerprint in its name."""

    path: Path
    seed: int
    fingerprint: str
    source_index: int  # the index of its output directory among those being loaded

    @property
    def shared_fingerprint(self) -> str:
        """The fingerprint without the digest of this seed's pretrained weights."""
        return layout.strip_weights_digest(self.fingerprint)


def list_runs(directories_by_seed: dict[int, list[Path]]) -> list[RunLocation]:
    """Flatten `directories_by_seed`, as `layout.list_run_directories` returns it for one output directory."""
    return [
        RunLocation(path, seed, layout.parse_fingerprint(path), 0)
        for seed, paths in directories_by_seed.items()
        for path in paths
    ]


def is_requested(run: RunLocation, request: Json) -> bool:
    """Return whether `request` selects `run` for its seed."""
    if accepted_fingerprint := request.get("accepted", {}).get(str(run.seed)):
        return bool(run.fingerprint == accepted_fingerprint)
    return run.shared_fingerprint == request.get("fingerprint")


def select_request(latest_request: Json, runs: list[RunLocation]) -> Json:
    """Return the request that decides which of `runs` are current: `latest_request`, unless it has trained nothing.

    So a command whose runs all failed, or are still queued, leaves the earlier runs finished.
    """
    for request in (latest_request, latest_request.get("previous", {})):
        if any(is_requested(run, request) and layout.has_progress(run.path) for run in runs):
            return request
    if not (trained_fingerprints := {run.shared_fingerprint for run in runs if layout.has_progress(run.path)}):
        return latest_request
    ranking = rank_fingerprints(latest_request, runs)
    return {"earlier": sorted(ranking, key=lambda fingerprint: fingerprint not in trained_fingerprints)}


def rank_fingerprints(request: Json, runs: Iterable[RunLocation]) -> list[str]:
    """Return the fingerprints that `request` records, latest first, then the others of `runs`, most runs first."""
    requested = filter(None, (request.get("fingerprint"), *request.get("earlier", [])))
    run_counts = Counter(run.shared_fingerprint for run in runs)
    by_run_count = sorted(run_counts, key=lambda fingerprint: (-run_counts[fingerprint], fingerprint))
    return list(dict.fromkeys([*requested, *by_run_count]))


def select_fingerprints(
    runs: list[RunLocation], all_fingerprints: bool
) -> tuple[list[str], Callable[[RunLocation], bool]]:
    """Return the fingerprints of one condition's `runs` in order of preference, and a predicate for current runs.

    With `all_fingerprints`, the predicate accepts every run.
    """
    runs_by_source: dict[int, list[RunLocation]] = {}
    for run in runs:
        runs_by_source.setdefault(run.source_index, []).append(run)
    latest_requests, requests, rankings = {}, {}, {}
    for source_index, source_runs in runs_by_source.items():
        latest_requests[source_index] = read_json(source_runs[0].path.parent / layout.CURRENT_REQUEST_FILE)
        requests[source_index] = select_request(latest_requests[source_index], source_runs)
        rankings[source_index] = rank_fingerprints(requests[source_index], source_runs)
    overall_ranking = list(dict.fromkeys(fingerprint for ranking in rankings.values() for fingerprint in ranking))
    if all_fingerprints:
        return overall_ranking, lambda run: True
    pooled_fingerprints = _select_pooled_fingerprints(overall_ranking, runs, list(requests.values()))

    def is_current(run: RunLocation) -> bool:
        request, latest_request = requests[run.source_index], latest_requests[run.source_index]
        if request is not latest_request and is_requested(run, latest_request):
            return True  # the run has trained nothing, and is reported as failed or unfinished
        # A run that a command accepted is current if that command's fingerprint is.
        if str(run.seed) in request.get("accepted", {}):
            return is_requested(run, request) and rankings[run.source_index][0] in pooled_fingerprints
        return run.shared_fingerprint in pooled_fingerprints

    return overall_ranking, is_current


def _select_pooled_fingerprints(ranking: list[str], runs: list[RunLocation], requests: list[Json]) -> set[str]:
    """Return the first fingerprint of `ranking`, and the equivalent ones of other releases, backends and devices."""
    if len(ranking) == 1 or not (first_provenance := _read_provenance(ranking[0], runs, requests)):
        return {ranking[0]}
    pooled = {ranking[0]: first_provenance}
    for fingerprint in ranking[1:]:
        provenance = None if layout.is_mixed_fingerprint(fingerprint) else _read_provenance(fingerprint, runs, requests)
        if provenance and all(can_pool(provenance, other) for other in pooled.values()):
            pooled[fingerprint] = provenance
    return set(pooled)


def _read_provenance(fingerprint: str, runs: list[RunLocation], requests: list[Json]) -> Provenance | None:
    """Return the provenance that `runs` or `requests` record for `fingerprint`, or None if none does."""
    stored = read_shared_provenance(fingerprint, (run.path for run in runs if run.shared_fingerprint == fingerprint))
    # No run has a request's fingerprint if all are queued, or if an equivalent release trained them.
    requested = parse_provenance(
        next((request for request in requests if request.get("fingerprint") == fingerprint), {})
    )
    if stored and requested:
        return replace(stored, inputs=stored.inputs | requested.inputs)
    return stored or requested


def can_pool(first: Provenance, second: Provenance) -> bool:
    """Return whether `first` and `second`, of different fingerprints, are equivalent apart from backend and device."""
    is_legacy = first.release == second.release == LEGACY_RELEASE
    if is_legacy and (first.placement, first.libraries) == (second.placement, second.libraries):
        return False  # they differ in something that 0.3.1 hashed but did not record, such as a library's git commit
    return not list_differences(first, second)
