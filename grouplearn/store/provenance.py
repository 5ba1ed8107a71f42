"""Records and compares provenance: the code, libraries and data files that a run's results depend on.

A grouplearn module is compared by its source digest only if it differs from the release manifest. Released modules are
compared by the declared results changes that affect the condition, so a release that declares none keeps every stored
run finished.
"""

import functools
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from grouplearn.plugins.distributions import NUMERIC_LIBRARIES, get_canonical_version
from grouplearn.store import layout
from grouplearn.utils.atomic_io import Json, parse_json, read_bytes, read_json

MANIFEST_PATH = Path(__file__).with_name("release_manifest.json")
# Runs of 0.3.1 do not record which of their modules were released. This file is never regenerated.
LEGACY_MANIFEST_PATH = Path(__file__).with_name("release_manifest_0.3.1.json")
LEGACY_RELEASE = "0.3.1"
RELEASED = "released"  # replaces the digest of a module that matches its release's manifest
CONFLICTING = "differs between runs"  # a placeholder that equals no file's digest
# Keys of run.json's `versions` that no fingerprint covers.
INFORMATIONAL_VERSIONS = ("python", "machine", "grouplearn", "hydra-core", *NUMERIC_LIBRARIES)


class Manifest(NamedTuple):
    """The source digests of one release's modules."""

    release: str  # a checksum of `digests`
    digests: dict[str, str]  # by module


@functools.cache
def load_manifest(path: Path = MANIFEST_PATH) -> Manifest:
    """Read the module digests at `path`. If the file is missing, every module is compared by source."""
    digests = parse_json(read_bytes(path))
    return Manifest(f"{zlib.crc32(repr(sorted(digests.items())).encode()):08x}", digests)


@dataclass(frozen=True)
class Provenance:
    """The code, libraries and data files that a run was trained with."""

    release: str
    backend: str
    device: str
    modules: dict[str, str]  # each module's digest, or RELEASED
    libraries: dict[str, str]  # versions, by distribution
    results_version: int = 0  # the number of results changes in the release
    results_changes: dict[int, str] = field(default_factory=dict)  # reasons of those that affect the condition
    inputs: dict[str, str] = field(default_factory=dict)  # digests, by data file

    @property
    def placement(self) -> tuple[str, str]:
        """The backend and the device."""
        return self.backend, self.device

    @property
    def unreleased_modules(self) -> dict[str, str]:
        """The digests of the user's modules, and of edited grouplearn modules."""
        return {module: digest for module, digest in self.modules.items() if digest != RELEASED}

    def serialize(self) -> Json:
        """Return the `provenance` entry of run.json and current.json, whose other keys hold the remaining fields."""
        return {
            "release": self.release,
            "unreleased_modules": list(self.unreleased_modules),
            "libraries": self.libraries,
            "results_version": self.results_version,
            "results_changes": self.results_changes,
        }


def mark_released(digests: dict[str, str], manifest: Manifest) -> dict[str, str]:
    """Return `digests` with RELEASED for each module that matches `manifest`."""
    return {
        module: RELEASED if manifest.digests.get(module) == digest else digest for module, digest in digests.items()
    }


def parse_provenance(metadata: Mapping[str, Any]) -> Provenance | None:
    """Parse `metadata`, the content of a run.json or a current.json. Return None if it is incomplete or malformed."""
    try:
        manifest, digests = load_manifest(), metadata["code"]
        if "provenance" not in metadata:
            versions = metadata.get("versions", {}).items()
            libraries = {name: version for name, version in versions if version and name not in INFORMATIONAL_VERSIONS}
            modules = mark_released(digests, load_manifest(LEGACY_MANIFEST_PATH))
            provenance = Provenance(LEGACY_RELEASE, metadata["backend"], metadata["device"], modules, libraries)
        else:
            stored, modules = metadata["provenance"], mark_released(digests, manifest)
            if stored["release"] != manifest.release:
                modules |= dict.fromkeys(digests.keys() - stored["unreleased_modules"], RELEASED)
            provenance = Provenance(
                stored["release"],
                metadata["backend"],
                metadata["device"],
                modules,
                dict(stored["libraries"]),
                int(stored["results_version"]),
                {int(version): str(reason) for version, reason in stored["results_changes"].items()},
            )
        return replace(provenance, inputs=dict(metadata.get("inputs", {})))
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


def read_shared_provenance(fingerprint: str, run_directories: Iterable[Path]) -> Provenance | None:
    """Return the provenance of the runs of `fingerprint` in `run_directories`, with the data files that any read."""
    provenance, inputs = None, dict[str, str]()
    for run_directory in run_directories:
        metadata = read_json(run_directory / layout.RUN_FILE)
        if layout.strip_weights_digest(str(metadata.get("fingerprint"))) == fingerprint:
            provenance = provenance or parse_provenance(metadata)
            for name, digest in metadata.get("inputs", {}).items():
                inputs[name] = digest if inputs.get(name, digest) == digest else CONFLICTING
    return provenance and replace(provenance, inputs=inputs)


def list_changed_files(first: Provenance, second: Provenance) -> list[str]:
    """Return the names of the modules and data files whose content differs between `first` and `second`."""
    # A module that one side lacks belongs to the other backend, unless another release may have renamed it.
    skips_absent = first.release == second.release and first.placement != second.placement
    modules = first.modules.keys() & second.modules.keys() if skips_absent else first.modules | second.modules
    changed_modules = [
        name for name in modules if first.modules.get(name, RELEASED) != second.modules.get(name, RELEASED)
    ]
    return sorted(
        changed_modules + [name for name, digest in first.inputs.items() if second.inputs.get(name, digest) != digest]
    )


def list_results_changes(stored: Provenance, current: Provenance) -> list[str]:
    """Return a sentence for each results change that only one of `stored` and `current` has."""
    return [
        f"{prefix} {reason}."
        for older, newer, prefix in [(stored, current, "Results changed:"), (current, stored, "In a later release,")]
        for version, reason in newer.results_changes.items()
        if version > older.results_version
    ]


def list_differences(stored: Provenance, current: Provenance) -> list[str]:
    """Return a sentence per reason why `stored` may give different results than `current`. Ignore placement."""
    differences = list_results_changes(stored, current)
    if files := list_changed_files(stored, current):
        suffix = f" and {len(files) - 3} more" if len(files) > 3 else ""
        differences.append(f"{', '.join(files[:3])}{suffix} {'has' if len(files) == 1 else 'have'} changed.")
    for name, version in stored.libraries.items():
        library, canonical_version = get_canonical_version(name, version)
        for current_name, current_version in current.libraries.items():
            current_library, current_canonical_version = get_canonical_version(current_name, current_version)
            if library == current_library and canonical_version != current_canonical_version:
                differences.append(f"{name} {version} is now {current_name} {current_version}.")
    return differences
