"""Compares the fingerprints of one condition's stored runs with the code, libraries and data of this command."""

from dataclasses import replace
from pathlib import Path

from grouplearn.plugins import file_tracking
from grouplearn.settings import RunConfig
from grouplearn.store import layout
from grouplearn.store.provenance import list_differences, read_shared_provenance
from grouplearn.sweep.planned_runs import compute_fingerprint_with_inputs, format_run_name
from grouplearn.worker.fingerprint import FingerprintedCode


class FingerprintMatcher:
    """Decides whether a stored run is equivalent to what this command would train, or is stale.

    Attributes:
        fingerprint: The fingerprint of this command's new runs. Runs of an equivalent release have a different one.
        provenance: This command's provenance, with the current digests of the data files that stored runs read.
    """

    def __init__(self, config: RunConfig, code: FingerprintedCode, directories_by_seed: dict[int, list[Path]]) -> None:
        """Compare `code`, as `config` would run it, with the stored runs in `directories_by_seed`."""
        self.fingerprint = compute_fingerprint_with_inputs(config, code.fingerprint, directories_by_seed)
        directories_by_fingerprint: dict[str, list[Path]] = {}
        for path in (path for paths in directories_by_seed.values() for path in paths):
            directories_by_fingerprint.setdefault(_get_shared_fingerprint(path), []).append(path)
        self._stored_provenances = {
            fingerprint: provenance
            for fingerprint, paths in directories_by_fingerprint.items()
            if fingerprint != self.fingerprint and (provenance := read_shared_provenance(fingerprint, paths))
        }
        input_names = {name for provenance in self._stored_provenances.values() for name in provenance.inputs}
        digests = {
            name: file_tracking.compute_current_digest(name, config.execution.config_dir)
            for name in sorted(input_names)
        }
        self.provenance = replace(code.provenance, inputs={name: digest for name, digest in digests.items() if digest})
        self._differences = {
            fingerprint: list_differences(stored, self.provenance)
            for fingerprint, stored in self._stored_provenances.items()
        }

    def is_equivalent(self, run_directory: Path, config: RunConfig) -> bool:
        """Return whether `run_directory` holds the run that `config` would train, finished or not."""
        fingerprint = _get_shared_fingerprint(run_directory)
        if fingerprint == self.fingerprint:
            return run_directory.name == format_run_name(config, fingerprint)
        return (
            self._has_matching_provenance(run_directory, config)
            and self._stored_provenances[fingerprint].placement == self.provenance.placement
        )

    def is_from_earlier_auto_placement(self, run_directory: Path, config: RunConfig) -> bool:
        """Return whether `run_directory` differs from `config` only in what `auto` selected in another release."""
        if not self._has_matching_provenance(run_directory, config):
            return False
        stored, execution = self._stored_provenances[_get_shared_fingerprint(run_directory)], config.execution
        is_allowed = execution.backend in ("auto", stored.backend) and execution.device in ("auto", stored.device)
        return is_allowed and stored.release != self.provenance.release

    def explain_stale(self, run_directory: Path) -> str:
        """Return the sentences that say why the run in `run_directory` is stale, or "" if that is unknown."""
        fingerprint = _get_shared_fingerprint(run_directory)
        reasons = list(self._differences.get(fingerprint, []))
        if (stored := self._stored_provenances.get(fingerprint)) and stored.placement != self.provenance.placement:
            reasons.append(f"Stored runs used backend={stored.backend} device={stored.device}.")
        return " ".join(reasons)

    def _has_matching_provenance(self, run_directory: Path, config: RunConfig) -> bool:
        """Return whether `run_directory` has the code, data and pretrained weights of `config`, on any placement."""
        fingerprint = _get_shared_fingerprint(run_directory)
        has_same_weights = run_directory.name == format_run_name(config, fingerprint)
        is_mixed = layout.is_mixed_fingerprint(fingerprint)
        return has_same_weights and not is_mixed and self._differences.get(fingerprint) == []


def _get_shared_fingerprint(run_directory: Path) -> str:
    return layout.strip_weights_digest(layout.parse_fingerprint(run_directory))
