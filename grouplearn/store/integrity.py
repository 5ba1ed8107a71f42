"""Writes and reads result.json, whose checksums show whether a finished run is intact, and checks the run format."""

import os
import sys
import zlib
from pathlib import Path
from typing import NamedTuple, cast

from grouplearn.store.layout import (
    CHECKPOINT_FILE,
    ERROR_FILE,
    FORMAT_VERSION,
    LOG_FILES,
    METRICS_FILE,
    RESULT_FILE,
    RUN_FILE,
    SAMPLES_FILE,
    VARIANTS_FILE,
    WEIGHTS_FILE,
    NewerFormatError,
    RunMetadata,
    RunResult,
    UnreadableRunError,
    is_locked,
)
from grouplearn.utils.atomic_io import Json, encode_json, parse_json, read_bytes, read_json, sync_path, write_json

REQUIRED_RUN_KEYS = (
    "condition",
    "condition_id",
    "labels",
    "seed",
    "fingerprint",
    "agents",
    "code",
    "backend",
    "device",
)
REQUIRED_RESULT_KEYS = ("bytes", "run", "agents")
CHECKSUMMED_FILES = (RUN_FILE, *LOG_FILES, WEIGHTS_FILE, SAMPLES_FILE)
OPTIONAL_CHECKSUMMED_FILES = (METRICS_FILE, VARIANTS_FILE)
BLOCK_BYTES = 1 << 18


class FileDigest(NamedTuple):
    """The size and checksum of a file or of a prefix of it. CRC-32 is fast enough to check every file on every load."""

    size: int = 0
    crc32: int = 0


def compute_file_digest(
    path: str | Path, prefix_digest: tuple[int, int] = (0, 0), end: int = sys.maxsize
) -> FileDigest:
    """Return the digest of the file at `path` up to byte `end`. The bytes that `prefix_digest` covers are not read."""
    size, crc = prefix_digest
    descriptor = os.open(path, os.O_RDONLY)
    try:
        while block := os.pread(descriptor, min(BLOCK_BYTES, end - size), size):
            size, crc = size + len(block), zlib.crc32(block, crc)
    finally:
        os.close(descriptor)
    return FileDigest(size, crc)


def write_result(run_directory: Path, result: RunResult, durable: bool = False) -> None:
    """Write `result`, with the size and checksum of each file in `run_directory`. This marks the run as finished.

    With `durable`, sync those files and then result.json to disk.
    """
    optional_names = [name for name in OPTIONAL_CHECKSUMMED_FILES if (run_directory / name).exists()]
    digests = {name: compute_file_digest(run_directory / name) for name in (*CHECKSUMMED_FILES, *optional_names)}
    if durable:
        for name in digests:
            sync_path(run_directory / name)
    result = result.copy()
    result["bytes"] = {name: digest.size for name, digest in digests.items()}
    result["crc32"] = {name: digest.crc32 for name, digest in digests.items()}
    result.pop("checksum", None)
    result["checksum"] = zlib.crc32(encode_json(result).removesuffix(b"}"))  # covers all bytes before this key
    write_json(run_directory / RESULT_FILE, result, durable)


def read_run_metadata(run_directory: Path) -> RunMetadata:
    """Return the run.json of `run_directory`. Raise UnreadableRunError if it is missing, invalid or too new."""
    content = read_bytes(f"{run_directory}/{RUN_FILE}")
    return cast(RunMetadata, _parse_versioned_json(run_directory, RUN_FILE, content, REQUIRED_RUN_KEYS))


def read_result(run_directory: Path, verify: bool = True) -> RunResult | None:
    """Return the result.json of `run_directory`, or None if the run has not finished.

    With `verify`, check every file against its recorded size and checksum. Raise UnreadableRunError if the run is
    corrupt, and its subclass NewerFormatError if the run has a newer format.
    """
    if not os.path.exists(f"{run_directory}/{RESULT_FILE}"):
        _reject_newer_format(run_directory, read_json(run_directory / RUN_FILE))
        # result.json is written just after the weights. Unless the run stopped between the two, it has been lost.
        was_interrupted = (run_directory / CHECKPOINT_FILE).exists() or (run_directory / ERROR_FILE).exists()
        if (run_directory / WEIGHTS_FILE).exists() and not was_interrupted and not _is_being_trained(run_directory):
            raise _build_corruption_error(run_directory, f"{RESULT_FILE} is missing")
        return None
    content = read_bytes(f"{run_directory}/{RESULT_FILE}")
    result = cast(RunResult, _parse_versioned_json(run_directory, RESULT_FILE, content, REQUIRED_RESULT_KEYS))
    if verify:
        if "crc32" in result and result.get("checksum") != zlib.crc32(content.rpartition(b', "checksum"')[0]):
            raise _build_corruption_error(run_directory, f"{RESULT_FILE} has changed")
        for name, size in result["bytes"].items():
            if not _is_intact(f"{run_directory}/{name}", size, result.get("crc32", {}).get(name)):
                raise _build_corruption_error(run_directory, f"{name} is missing or has changed")
    return result


def _reject_newer_format(run_directory: Path, document: Json) -> None:
    """Raise NewerFormatError if `document`, a run.json or result.json, has a format above FORMAT_VERSION."""
    if isinstance(document.get("format"), int) and document["format"] > FORMAT_VERSION:
        raise NewerFormatError(
            f"{run_directory} has run format {document['format']}; "
            f"upgrade grouplearn, which reads up to {FORMAT_VERSION}."
        )


def _parse_versioned_json(run_directory: Path, file_name: str, content: bytes, required_keys: tuple[str, ...]) -> Json:
    """Parse `content`, and check that it has a supported format and all `required_keys`."""
    document = parse_json(content)
    _reject_newer_format(run_directory, document)
    if not all(key in document for key in ("format", *required_keys)):
        raise _build_corruption_error(run_directory, f"{file_name} is missing or unreadable")
    return document


def _build_corruption_error(run_directory: Path, reason: str) -> UnreadableRunError:
    """Return the error for a corrupt run. Raise NewerFormatError instead if a newer format may explain `reason`."""
    _reject_newer_format(run_directory, read_json(run_directory / RUN_FILE))
    return UnreadableRunError(f"{run_directory} is corrupt: {reason}.")


def _is_intact(path: str, size: int, crc32: int | None) -> bool:
    """Return whether the file at `path` has the recorded `size` and, if one was recorded, `crc32`."""
    try:
        if crc32 is not None:
            return compute_file_digest(path, end=size + 1) == (size, crc32)
        # Version 0.1 stored no checksums. A crash typically leaves zero bytes, which never occur in a valid CSV file.
        return os.path.getsize(path) == size and not (path.endswith(".csv") and b"\0" in Path(path).read_bytes())
    except OSError:
        return False


def _is_being_trained(run_directory: Path) -> bool:
    # The run may have finished, and released its lock, since the caller checked for result.json.
    return is_locked(run_directory) or (run_directory / RESULT_FILE).exists()
