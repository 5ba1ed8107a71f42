"""Makes submitit requeue a job before its time limit, even if the current episode does not end by then."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

from grouplearn.store import layout
from grouplearn.store.recording import get_staging_directory
from grouplearn.utils.atomic_io import read_json, write_json
from grouplearn.worker.job import Job

TIMEOUT_WARNING_SIGNAL, DEADLINE_SIGNAL = signal.SIGUSR2, signal.SIGUSR1
DEADLINE_FRACTION = 0.75  # of the time from the warning to the kill
MAX_STALL_COUNT = 2
STALLED_MESSAGE = (
    f"The job timed out {MAX_STALL_COUNT} times in a row without advancing: start-up and one episode, or the final "
    "evaluation, take longer than its time limit. Raise hydra.launcher.timeout_min."
)


def is_unfinished(run_directory: Path) -> bool:
    """Return whether `run_directory` has no result, or is being retrained to add a recording."""
    return not (run_directory / layout.RESULT_FILE).exists() or get_staging_directory(run_directory).exists()


class Requeuer:
    """Requeues one launcher job at its time limit.

    It counts in `stall_file` the job's stalls: attempts that timed out with no progress in `run_directories`.
    """

    def __init__(self, stall_file: Path, run_directories: list[Path]) -> None:
        self._stall_file, self._run_directories = stall_file, run_directories
        self._stall_counts: dict[str, int] = read_json(stall_file)

    def has_reached_stall_limit(self, run_directory: Path) -> bool:
        """Return whether the run in `run_directory` has stalled so often that another attempt is pointless."""
        return self._stall_counts.get(str(run_directory), 0) >= MAX_STALL_COUNT

    def adjust_checkpoints(self, job: Job) -> Job:
        """Return `job`, with a checkpoint after every episode if it has stalled, since its first episodes may fit."""
        if str(job.run_directory) not in self._stall_counts:
            return job
        return replace(job, config=replace(job.config, execution=replace(job.config.execution, checkpoint_seconds=0)))

    @contextmanager
    def handle_timeout(self, signal_delay: float) -> Iterator[None]:
        """Requeue at the end of the episode, or else shortly before the kill, `signal_delay` seconds after the warning.

        Outside a job of submitit, this does nothing.
        """
        submitit_handler: Any = signal.getsignal(TIMEOUT_WARNING_SIGNAL)
        has_timed_out = getattr(getattr(submitit_handler, "__self__", None), "has_timed_out", None)
        if has_timed_out is None:
            yield
            return
        initial_progress, is_requeued = self._read_progress(), False

        def requeue_job(signal_number: int, frame: FrameType | None) -> None:
            nonlocal is_requeued
            if not is_requeued:  # a run that unwinds from the deadline still delivers the warning that it deferred
                is_requeued = True
                if has_timed_out():  # False if the job was preempted
                    self._record_timeout(is_stalled=self._read_progress() == initial_progress)
                submitit_handler(TIMEOUT_WARNING_SIGNAL, frame)

        previous_handlers = {
            signal_number: signal.signal(signal_number, requeue_job)
            for signal_number in (TIMEOUT_WARNING_SIGNAL, DEADLINE_SIGNAL)
        }
        try:
            with _schedule_deadline_signal(DEADLINE_FRACTION * signal_delay):
                yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    def _read_progress(self) -> dict[Path, int]:
        """Return the modification time of each result and checkpoint. Either is written only after a new episode."""
        files = [
            directory / name
            for run_directory in self._run_directories
            for directory in (run_directory, get_staging_directory(run_directory))
            for name in (layout.RESULT_FILE, layout.CHECKPOINT_FILE)
        ]
        return {file: file.stat().st_mtime_ns for file in files if file.exists()}

    def _record_timeout(self, is_stalled: bool) -> None:
        """Increment the current run's stall count if `is_stalled`, and otherwise reset it."""
        unfinished = [
            directory
            for directory in self._run_directories
            if is_unfinished(directory) and not self.has_reached_stall_limit(directory)
        ]
        if unfinished:
            current_run = str(next(filter(layout.is_locked, unfinished), unfinished[0]))
            stall_count = self._stall_counts.pop(current_run, 0)
            write_json(self._stall_file, self._stall_counts | ({current_run: stall_count + 1} if is_stalled else {}))


@contextmanager
def _schedule_deadline_signal(delay_seconds: float) -> Iterator[None]:
    """Send DEADLINE_SIGNAL to this thread `delay_seconds` after TIMEOUT_WARNING_SIGNAL, which a run defers."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    timer = threading.Timer(delay_seconds, signal.pthread_kill, (threading.get_ident(), DEADLINE_SIGNAL))

    def wait_for_warning() -> None:
        while signal_bytes := os.read(reader, 1):  # Python writes each signal's number, whatever its handler
            if signal_bytes[0] == TIMEOUT_WARNING_SIGNAL:
                timer.start()
                return

    thread = threading.Thread(target=wait_for_warning, daemon=True)
    thread.start()
    previous_descriptor = signal.set_wakeup_fd(writer)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        os.close(writer)
        thread.join()
        timer.cancel()
        os.close(reader)
