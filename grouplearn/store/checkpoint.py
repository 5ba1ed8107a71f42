"""Reads and writes checkpoints.

A checkpoint is one .npz file, with the state's arrays as entries and the rest of the state as JSON. Nothing is pickled.
A finished run may keep its last checkpoint, compressed, so that a run with a larger budget can extend it.
"""

import json
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from grouplearn.settings import Budget
from grouplearn.state import Array, State
from grouplearn.store import layout
from grouplearn.store.layout import UnreadableRunError
from grouplearn.training.progress import TrainingCounters
from grouplearn.utils.atomic_io import open_atomic

METADATA_ENTRY = "outline"  # the .npz entry that contains the JSON
ARRAY_KEY = "__array__"  # in the JSON, {ARRAY_KEY: entry name} replaces each array
FASTEST_COMPRESSION_LEVEL = 1


def save_checkpoint(path: Path, state: State) -> None:
    """Write `state`, which may contain only arrays and JSON values, to `path` atomically and sync it to disk."""
    arrays: dict[str, Array] = {}

    def encode_numpy_value(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"state() may hold only arrays and JSON values, not {type(value).__name__}.")
        entry_name = str(len(arrays))
        arrays[entry_name] = value
        return {ARRAY_KEY: entry_name}

    metadata = np.frombuffer(json.dumps(state, default=encode_numpy_value).encode(), np.uint8)
    with open_atomic(path, durable=True) as file:
        np.savez(file, allow_pickle=False, **{METADATA_ENTRY: metadata}, **arrays)


def load_checkpoint(path: Path) -> State:
    """Return the state in the checkpoint at `path`. Raise UnreadableRunError if the file is corrupt."""
    with _open_checkpoint(path) as arrays:
        state: State = json.loads(
            arrays[METADATA_ENTRY].tobytes(),
            object_hook=lambda node: arrays[node[ARRAY_KEY]] if ARRAY_KEY in node else node,
        )
        return state


def load_checkpoint_metadata(path: Path) -> State:
    """Return the state in the checkpoint at `path` without reading its arrays."""
    with _open_checkpoint(path) as arrays:
        metadata: State = json.loads(arrays[METADATA_ENTRY].tobytes())
        return metadata


@contextmanager
def _open_checkpoint(path: Path) -> Iterator[Mapping[str, Array]]:
    """Yield the entries of the .npz file at `path`, and convert decoding errors to UnreadableRunError."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            yield arrays
    except (zipfile.BadZipFile, zlib.error, ValueError, KeyError, EOFError, NotImplementedError) as error:
        raise UnreadableRunError(f"{path} is corrupt ({error}).") from error


def write_final_checkpoint(run_directory: Path) -> None:
    """Write a compressed copy of the checkpoint in `run_directory`, in chunks, so that no whole array is in memory."""
    with (
        zipfile.ZipFile(run_directory / layout.CHECKPOINT_FILE) as uncompressed,
        open_atomic(run_directory / layout.FINAL_CHECKPOINT_FILE, durable=True) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=FASTEST_COMPRESSION_LEVEL) as compressed,
    ):
        for name in uncompressed.namelist():
            with uncompressed.open(name) as source, compressed.open(name, "w", force_zip64=True) as target:
                shutil.copyfileobj(source, target, 1 << 20)


def find_checkpoint_path(run_directory: Path) -> Path:
    """Return the path of the checkpoint in `run_directory` if it exists, and otherwise that of the final checkpoint."""
    path = run_directory / layout.CHECKPOINT_FILE
    return path if path.exists() else run_directory / layout.FINAL_CHECKPOINT_FILE


def read_run_checkpoint_metadata(run_directory: Path) -> State:
    """Return the metadata of the checkpoint or final checkpoint in `run_directory`, or {} if it has neither.

    Raise UnreadableRunError if the file is corrupt or cannot be read.
    """
    path = find_checkpoint_path(run_directory)
    try:
        return load_checkpoint_metadata(path)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UnreadableRunError(f"{path} cannot be read ({error.strerror}).") from error


def get_checkpoint_counters(state: State) -> TrainingCounters | None:
    """Return the training counters in the checkpoint `state`, or None if it predates them or has a newer format."""
    if "position" not in state or state["format"] > layout.FORMAT_VERSION:
        return None
    counters = state["position"]
    return TrainingCounters(counters["episodes"], counters["steps"], counters["updates"], counters["solved_at"])


def is_compatible_with_budget(state: State, budget: Budget) -> bool:
    """Return whether a run with `budget`, trained from scratch, would reach exactly the checkpoint `state`."""
    counters = get_checkpoint_counters(state)
    if counters is None or state["used_budget"]:
        return False
    return counters.is_within_budget(budget)
