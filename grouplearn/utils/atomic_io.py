"""Atomic file writes, and readers for JSON files that may be missing or corrupt."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pydantic_core

Json = dict[str, Any]
SYNCED_DIRECTORY_COUNT = 3  # the run directory, its condition directory and runs/


def sync_path(path: Path) -> None:
    """Flush the file or directory at `path` to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a directory
            raise
    finally:
        os.close(descriptor)


@contextmanager
def open_atomic(path: Path, durable: bool = False) -> Iterator[IO[bytes]]:
    """Open a temporary binary file that replaces `path` when the block succeeds.

    Readers see either the complete old file or the complete new one, even if the process is killed. If `durable`, also
    flush the file and its parent directories to the disk.
    """
    temporary_path = path.with_name(f"{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
        if durable:  # the rename, and the directories' own entries, reach the disk only when those are synced
            for directory in path.absolute().parents[:SYNCED_DIRECTORY_COUNT]:
                sync_path(directory)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


def encode_json(value: Any) -> bytes:
    """Return `value` as UTF-8 JSON. Objects that JSON cannot represent are converted with `str`."""
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace")


def write_json(path: Path, value: Any, durable: bool = False) -> None:
    """Atomically write `value` to `path` as JSON. If `durable`, also flush it to the disk."""
    with open_atomic(path, durable) as file:
        file.write(encode_json(value) + b"\n")


def read_bytes(path: str | Path) -> bytes:
    """Return the content of the file at `path`, or b"" if it is missing or unreadable."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def parse_json(text: bytes) -> Json:
    """Return the JSON object in `text`, or {} if `text` is not a JSON object.

    Parsing dominates the time to load runs, and pydantic's parser takes half the time of the `json` module's.
    """
    try:
        content = pydantic_core.from_json(text)
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def read_json(path: str | Path) -> Json:
    """Return the JSON object in the file at `path`, or {} if the file is missing, unreadable or corrupt."""
    return parse_json(read_bytes(path))
