"""Tracks the files that user code reads: data files, and modules that no import statement names.

These files are known only after a run has read them. Each run therefore records their hashes, and the next command
compares them with the current ones to detect stale runs.
"""

import functools
import hashlib
import importlib.util
import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any
from urllib.parse import unquote, urlsplit

from grouplearn.plugins import source_hashing
from grouplearn.settings import ComponentSpec, Condition

CONFIG_DIR_PLACEHOLDER = "<config_dir>"  # replaces config_dir in a stored path, so that the directory can be moved
UNKNOWN_DIGEST = "changed while in use"  # never equals a file's digest
DIRECTORY_LISTING = "*"  # the path DIRECTORY/* denotes the list of names in DIRECTORY
# The limit for hashing a directory that an option names. In a larger one, only the files that are opened are tracked.
MAX_ENTRY_COUNT = 10_000

FileSignature = tuple[tuple[str, int, int], ...]
"""The relative name, size and ctime of a file, or of each file in a directory."""

_read_paths_by_caller: dict[str, set[str]] = defaultdict(set)  # by the user source file on the call stack
_signatures_at_read: dict[str, FileSignature] = {}
_run_read_paths: set[str] = set()
_import_read_paths: set[str] = set()
_written_paths: set[str] = set()
_database_paths: set[str] = set()  # SQLite files: the audit event does not distinguish reads from writes


def is_user_component(spec: ComponentSpec) -> bool:
    """Return whether the component `spec` runs code from outside this package: a plug-in or a Gymnasium environment."""
    return spec.is_plugin or spec.kind in ("gym", "pettingzoo")


def collect_strings(value: object) -> list[str]:
    """Return every string in `value`, searching nested dict values, lists and tuples."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [text for item in value for text in collect_strings(item)]
    return [value] if isinstance(value, str) else []


@functools.cache
def install_audit_hook() -> None:
    """Start recording the files that user code opens and the directories that it lists. Later calls do nothing."""

    def audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "os.listdir", "os.scandir", "sqlite3.connect") and not isinstance(arguments[0], int):
            with suppress(OSError, ValueError):  # the audited call itself reports an invalid path
                _handle_audit_event(event, arguments, sys._getframe().f_back)

    sys.addaudithook(audit_hook)


def _handle_audit_event(event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
    """Record the path in the `arguments` of the audit `event`, which `frame` raised."""
    path = os.fsdecode(arguments[0] or ".")
    if event == "open":
        _record_access(os.path.normpath(path), arguments[2], frame)
    elif event == "sqlite3.connect":
        path = unquote(urlsplit(path).path) if path.startswith("file:") else path
        if os.path.isfile(path):
            _database_paths.add(os.path.normpath(path))
            _record_access(os.path.normpath(path), os.O_RDONLY, frame)
    elif _is_user_listing(frame):
        _record_access(os.path.normpath(os.path.join(path, DIRECTORY_LISTING)), os.O_RDONLY, frame)


def _is_user_listing(frame: FrameType | None) -> bool:
    """Return whether user code requested the directory listing in `frame`.

    Python also lists directories to find modules, and this package lists them to compute hashes.
    """
    while frame and not source_hashing.is_user_file(frame.f_code.co_filename):
        if frame.f_globals.get("__name__", "").startswith(("importlib.", "_frozen_importlib", "grouplearn.")):
            return False
        frame = frame.f_back
    return frame is not None


def _record_access(path: str, flags: int, frame: FrameType | None) -> None:
    """Record that the call stack at `frame` opened `path` with the `os.open` `flags`, if `path` is a user file.

    A user file is one outside grouplearn, the installed libraries and the system (`source_hashing.is_user_file`).
    """
    if not source_hashing.is_user_file(path):
        return
    callers, is_called_by_package = _find_user_frames(frame)
    if flags & (os.O_WRONLY | os.O_APPEND | os.O_TRUNC):
        if is_called_by_package:
            _written_paths.add(os.path.abspath(path))
    elif callers:
        if "__pycache__" in path:
            path = importlib.util.source_from_cache(path)
        for caller in callers:
            _read_paths_by_caller[caller.f_code.co_filename].add(path)
        is_during_import = path.endswith(".py") or any(caller.f_code.co_name == "<module>" for caller in callers)
        if is_during_import:
            _import_read_paths.add(path)
        if is_during_import or path not in _run_read_paths:
            _run_read_paths.add(path)
            _signatures_at_read[path] = _read_signature(path)


def _find_user_frames(frame: FrameType | None) -> tuple[list[FrameType], bool]:
    """Return the stack frames of user code that grouplearn called, and whether grouplearn is on the stack.

    The search goes outward from `frame`. It returns no frames if a library's import, not user code, made the access.
    """
    frames: list[FrameType] = []
    called_frame_count, is_called_by_package = 0, False
    while frame:
        file = frame.f_code.co_filename
        if source_hashing.is_user_file(file):
            frames.append(frame)
        elif frame.f_code.co_name == "<module>" and not frames:  # a library reads files during its import
            break
        elif file.startswith(f"{source_hashing.PACKAGE_DIRECTORY}/"):
            called_frame_count, is_called_by_package = len(frames), True
        frame = frame.f_back
    return frames[:called_frame_count], is_called_by_package


def _read_signature(path: str) -> FileSignature:
    """Return the relative name, size and ctime of each file at `path`. For DIRECTORY/*, only the names are set.

    The result is empty if `path` is missing or has more than MAX_ENTRY_COUNT entries.
    """
    with suppress(OSError, ValueError, RuntimeError):  # RuntimeError: a string such as ~nobody
        root = Path(path).expanduser()
        if root.name == DIRECTORY_LISTING:
            names = sorted(name for name in os.listdir(root.parent) if not name.startswith((".", "__pycache__")))
            return tuple((name, 0, 0) for name in [".", *names])  # "." distinguishes empty from missing
        entries = list(itertools.islice(root.rglob("*"), MAX_ENTRY_COUNT + 1)) if root.is_dir() else [root]
        if len(entries) <= MAX_ENTRY_COUNT:
            files = {str(file.relative_to(root)): file.stat() for file in sorted(entries) if file.is_file()}
            return tuple(
                (name, stat.st_size, stat.st_ctime_ns) for name, stat in files.items() if "__pycache__" not in name
            )
    return ()


@functools.cache
def _hash_path(root: Path, signature: FileSignature) -> str:
    """Return the content digest of `root`. `signature` lists its files, and is part of the cache key."""
    if root.suffix == ".py":
        return source_hashing.read_source("", root).digest
    if root.name == DIRECTORY_LISTING:
        return hashlib.sha256(os.fsencode("/".join(name for name, _, _ in signature))).hexdigest()[:16]
    hasher = hashlib.sha256()
    for name, _, _ in signature:
        with (root / name).open("rb") as file:
            hasher.update(os.fsencode(name) + hashlib.file_digest(file, "sha256").digest())
    return hasher.hexdigest()[:16]


def compute_current_digest(stored_path: str, config_dir: str | None) -> str | None:
    """Return the current digest of the file or directory at `stored_path`, or None if it is missing or unreadable.

    `config_dir` replaces CONFIG_DIR_PLACEHOLDER in `stored_path`.
    """
    path = stored_path.replace(CONFIG_DIR_PLACEHOLDER, config_dir or CONFIG_DIR_PLACEHOLDER)
    with suppress(OSError):
        if signature := _read_signature(path):
            return _hash_path(Path(path).expanduser().absolute(), signature)
    return None


def find_option_paths(condition: Condition) -> dict[str, FileSignature]:
    """Return the signature of each existing file or directory that an option of a user component in `condition` names.

    These are tracked separately, because native libraries open files without raising Python's audit events.
    """
    option_strings = [
        text for _, spec in condition.components if is_user_component(spec) for text in collect_strings(spec.options)
    ]
    return {
        os.path.normpath(text): signature
        for text in option_strings
        if text.strip("./~") and (signature := _read_signature(text))
    }


def _is_output(path: str, is_unchanged: bool) -> bool:
    """Return whether `path` is an output of user code. `is_unchanged` is false if it changed after it was read.

    Outputs are files opened for writing, and directories or SQLite databases that changed. A directory listing is an
    output if a file was written directly in the directory, or in a subdirectory while the listing changed.
    """
    directory, name = os.path.split(os.path.abspath(path))
    if name == DIRECTORY_LISTING:
        written_paths = [Path(file) for file in _written_paths if Path(file).is_relative_to(directory)]
        return any(file.parent == Path(directory) or not is_unchanged for file in written_paths)
    return os.path.abspath(path) in _written_paths or (
        not is_unchanged and (os.path.isdir(path) or path in _database_paths)
    )


def find_files_edited_since_import(code_files: list[str]) -> list[str]:
    """Return the files that `code_files` read at import time and that have changed since.

    This process still holds their old content.
    """
    read_paths = {path for file in code_files for path in _read_paths_by_caller.get(file, ())} & _import_read_paths
    data_paths = [
        path for path in read_paths.difference(code_files, _database_paths) if not _is_output(path, is_unchanged=True)
    ]
    return sorted(path for path in data_paths if _read_signature(path) != _signatures_at_read[path])


class InputTracker:
    """Tracks the input files of one run. Create it before building the run."""

    def __init__(self, condition: Condition, code_files: Iterable[str], config_dir: str | None) -> None:
        """Track the paths in `condition`'s options, and those that the source files `code_files` read.

        Paths inside `config_dir`, the user's config directory, are stored relative to CONFIG_DIR_PLACEHOLDER.
        """
        if any(is_user_component(spec) for _, spec in condition.components):
            install_audit_hook()
        _run_read_paths.clear()
        self._code_files, self._config_dir = set(code_files), config_dir
        self._option_paths = find_option_paths(condition)

    def compute_digests(self) -> dict[str, str]:
        """Return the digest of each file that the run has read so far, excluding its outputs and `code_files`.

        The keys come from `_format_stored_path`. A file that changed after it was read has UNKNOWN_DIGEST.
        """
        read_signatures = {
            path: _signatures_at_read[path] for file in self._code_files for path in _read_paths_by_caller.get(file, ())
        }
        digests = {}
        for path, signature in sorted((read_signatures | self._option_paths).items()):
            is_unchanged = _read_signature(path) == signature
            is_output = _is_output(path, is_unchanged)
            if path not in self._code_files and not is_output and (digest := compute_current_digest(path, None)):
                digests[self._format_stored_path(path)] = digest if is_unchanged else UNKNOWN_DIGEST
        return digests

    def _format_stored_path(self, path: str) -> str:
        """Return `path` as a run stores it, with the config directory replaced by CONFIG_DIR_PLACEHOLDER."""
        if self._config_dir and Path(path).is_relative_to(self._config_dir):
            return str(CONFIG_DIR_PLACEHOLDER / Path(path).relative_to(self._config_dir))
        return path
