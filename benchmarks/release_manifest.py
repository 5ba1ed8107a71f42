"""Regenerates the release manifest, which declares that the working tree's source is a release.

    python -m benchmarks.release_manifest [--check]

Stored runs then count as finished unless an entry of `RESULTS_CHANGES` affects them. So run `compare_release` first.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from grouplearn.plugins import source_hashing
from grouplearn.store.provenance import MANIFEST_PATH, load_manifest
from grouplearn.worker.fingerprint import hash_training_modules

OUT_OF_DATE_MESSAGE = """\
The release manifest is out of date for: {modules}.
Stored runs that use these modules are stale, which is right for an experiment of your own. To release the edit:
  1. Run `make compare-release`, and append an entry to RESULTS_CHANGES if any condition's results changed.
  2. Run `python -m benchmarks.release_manifest`."""


def hash_package_modules() -> dict[str, str]:
    """Return the digest of every module of the package by name, because a plug-in may import any of them."""
    digests = {}
    for file in source_hashing.PACKAGE_DIRECTORY.rglob("*.py"):
        relative_path = file.relative_to(source_hashing.PACKAGE_DIRECTORY.parent)
        module = ".".join(relative_path.with_suffix("").parts).removesuffix(".__init__")
        digests[module] = source_hashing.read_source(module, file).digest
    return dict(sorted(digests.items()))


@contextmanager
def assume_released() -> Iterator[None]:
    """Within this process, treat the working tree as if its manifest had just been regenerated."""
    with mock.patch.dict(load_manifest().digests, hash_package_modules(), clear=True):
        yield


def main() -> None:
    """Write the manifest or, with --check, exit with an error if it is out of date."""
    parser = argparse.ArgumentParser("python -m benchmarks.release_manifest", description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a training module differs")
    if not parser.parse_args().check:
        MANIFEST_PATH.write_text(json.dumps(hash_package_modules(), indent=0) + "\n", encoding="utf-8")
    elif edited_modules := dict(hash_training_modules().items() - load_manifest().digests.items()):
        sys.exit(OUT_OF_DATE_MESSAGE.format(modules=", ".join(sorted(edited_modules))))


if __name__ == "__main__":
    main()
