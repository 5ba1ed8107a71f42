"""Prepares the output directory for the runs that a command requests."""

import dataclasses
from pathlib import Path

from filelock import FileLock, Timeout

from grouplearn.store import layout
from grouplearn.store.fingerprint_selection import list_runs, select_request
from grouplearn.store.labels import build_labels
from grouplearn.sweep.planned_runs import PlannedCondition
from grouplearn.utils.atomic_io import encode_json, parse_json, read_json, write_json
from grouplearn.utils.errors import OutputError

LOCK_TIMEOUT_SECONDS = 5  # how long to wait for another command to unlock a run that must be moved


def prepare_output_directory(condition: PlannedCondition) -> None:
    """Archive or rename the stored runs of `condition` as planned, and write its current.json."""
    condition_directory, config = condition.condition_directory, condition.config
    condition_directory.mkdir(exist_ok=True)
    stored_request = read_json(condition_directory / layout.CURRENT_REQUEST_FILE)
    # Until this command has trained something, the previously effective request still selects the current runs.
    effective_request = {}
    if stored_request:
        effective_request = select_request(
            stored_request, list_runs(layout.list_run_directories([condition_directory]))
        )
    requests = (stored_request, stored_request.get("previous", {}))
    matching_request = next(
        (request for request in requests if request.get("fingerprint") == condition.fingerprint), {}
    )
    accepted_fingerprints = dict(matching_request.get("accepted", {}))  # by seed
    for run in condition.runs:
        path = run.job.run_directory
        if run.should_archive:
            _move_run_directory(path, layout.build_archive_path(path))
        if run.move_from and run.move_from != path:
            _move_run_directory(run.move_from, path)
        accepted_fingerprints.pop(str(run.job.config.seed), None)
        if layout.parse_fingerprint(path) != condition.fingerprint:
            accepted_fingerprints[str(run.job.config.seed)] = layout.parse_fingerprint(path)
    history = [stored_request.get("fingerprint"), *stored_request.get("earlier", [])]
    new_request = {
        "fingerprint": condition.fingerprint,
        "accepted": accepted_fingerprints,
        "earlier": [fingerprint for fingerprint in history if fingerprint not in (None, condition.fingerprint)],
        "backend": condition.resources.placement.backend,
        "device": condition.resources.placement.device,
        "code": condition.resources.code.digests,
        "provenance": condition.provenance.serialize(),
        "inputs": condition.provenance.inputs,
        # The status command needs the remaining keys for runs that have not started.
        "seeds": sorted({*matching_request.get("seeds", []), *(run.job.config.seed for run in condition.runs)}),
        "condition": dataclasses.asdict(config.condition),
        "labels": build_labels(config.condition, config.protocol),
        "overrides": config.overrides,
        "cost": condition.resources.cost,
    }
    if effective_request.get("fingerprint") not in (None, condition.fingerprint):
        new_request["previous"] = {key: value for key, value in effective_request.items() if key != "previous"}
    if parse_json(encode_json(new_request)) != stored_request:
        write_json(condition_directory / layout.CURRENT_REQUEST_FILE, new_request)


def _move_run_directory(source: Path, destination: Path) -> None:
    """Rename `source` to `destination` while holding its lock. Raise OutputError if the lock times out."""
    try:
        with FileLock(layout.get_lock_path(source), timeout=LOCK_TIMEOUT_SECONDS):
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.rename(destination)
    except Timeout:
        raise OutputError(f"Another command is training {source}. Stop it, or wait for it to end.") from None
