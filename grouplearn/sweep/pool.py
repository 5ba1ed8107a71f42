"""A pool of worker processes. Each has its own executor, so that a killed worker fails only the run that it trains."""

import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from loky import ProcessPoolExecutor

from grouplearn.worker.job import Job, JobOutcome, execute_job, record_failure
from grouplearn.worker.signals import DeferredSignals, interrupt_on_sigterm

SINGLE_THREAD_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "MKL_DOMAIN_NUM_THREADS": "MKL_DOMAIN_ALL=1",
}
ORPHAN_GRACE_SECONDS = 60
STOPPING_MESSAGE = "\nStopping each run at the end of its episode. Press Ctrl-C again to stop at once."


def _initialize_worker(shutdown_reader: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process handles Ctrl-C
    threading.Thread(target=_wait_for_shutdown, args=(shutdown_reader, os.getppid()), daemon=True).start()


def _wait_for_shutdown(shutdown_reader: Connection, parent_pid: int) -> None:
    """Send SIGTERM to this worker when the shutdown pipe closes, and exit if the worker is then orphaned.

    The parent closes the pipe to stop the sweep, and the operating system closes it if the parent dies.
    """
    shutdown_reader.poll(None)
    os.kill(os.getpid(), signal.SIGTERM)  # a run defers this signal until it has written a checkpoint
    while os.getppid() == parent_pid:
        time.sleep(1)
    time.sleep(ORPHAN_GRACE_SECONDS)
    os._exit(1)


class WorkerPool:
    """Trains jobs in worker processes, which start on first use."""

    def __init__(self, environments: list[dict[str, str]]) -> None:
        """Create a pool with one worker for each dictionary of environment variables in `environments`."""
        self._environments = environments
        self._executors: dict[int, ProcessPoolExecutor] = {}
        self._running: dict[Future[JobOutcome], tuple[int, Job]] = {}
        self._shutdown_reader, self._shutdown_pipe = Pipe(duplex=False)

    def run_jobs(self, jobs: list[Job], report_progress: Callable[[list[JobOutcome], list[Job]], None]) -> None:
        """Train `jobs`, starting them in order, and then shut the workers down.

        `report_progress` is called at least once a second, with the outcomes since its last call and the running jobs.
        """
        try:
            with interrupt_on_sigterm():
                try:
                    self._dispatch_jobs(jobs, report_progress)
                except BaseException as error:
                    self._stop_runs(announce=isinstance(error, KeyboardInterrupt))
                    raise
        finally:
            for executor in self._executors.values():
                executor.shutdown(kill_workers=True)
            self._shutdown_pipe.close()
            self._shutdown_reader.close()

    def _stop_runs(self, announce: bool) -> None:
        """Wait until each run has written a checkpoint, or for a second Ctrl-C. With `announce`, print that first."""
        # Deferred, since a KeyboardInterrupt inside `wait` can leave a future locked, which deadlocks the shutdown.
        with DeferredSignals() as signals:
            if announce:
                print(STOPPING_MESSAGE, file=sys.stderr)
            self._shutdown_pipe.close()
            while signal.SIGINT not in signals.pending and wait(self._running, timeout=0.1).not_done:
                pass

    def _dispatch_jobs(self, jobs: list[Job], report_progress: Callable[[list[JobOutcome], list[Job]], None]) -> None:
        queue = deque((job, False) for job in jobs)  # (job, wait_for_lock)
        idle_workers = list(reversed(range(len(self._environments))))
        outcomes: list[JobOutcome] = []
        while True:
            while queue and idle_workers:
                self._submit_job(idle_workers.pop(), *queue.popleft())
            report_progress(outcomes, [job for _, job in self._running.values()])
            if not self._running:
                return
            outcomes = []
            for future in wait(self._running, timeout=1, return_when=FIRST_COMPLETED).done:
                worker_index, job = self._running.pop(future)
                idle_workers.append(worker_index)
                outcome = self._collect_outcome(future, worker_index, job)
                if outcome.status == "busy":  # another command holds its lock: wait for it after the other jobs
                    queue.append((job, True))
                else:
                    outcomes.append(outcome)

    def _submit_job(self, worker_index: int, job: Job, wait_for_lock: bool) -> None:
        if worker_index not in self._executors:
            environment = (
                SINGLE_THREAD_VARIABLES | self._environments[worker_index] | {"GROUPLEARN_WORKER": str(worker_index)}
            )
            self._executors[worker_index] = ProcessPoolExecutor(
                1, initializer=_initialize_worker, initargs=(self._shutdown_reader,), env=environment
            )
        # A new worker inherits this signal mask, so Ctrl-C cannot interrupt its start-up.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            self._running[self._executors[worker_index].submit(execute_job, job, wait_for_lock)] = worker_index, job
        except BrokenExecutor:  # the worker was killed between two runs
            self._executors.pop(worker_index).shutdown()
            self._submit_job(worker_index, job, wait_for_lock)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def _collect_outcome(self, future: Future[JobOutcome], worker_index: int, job: Job) -> JobOutcome:
        """Return the outcome of `job`. If its worker died, discard the executor and record a failure."""
        if (error := future.exception()) is None:
            return future.result()
        self._executors.pop(worker_index).shutdown(kill_workers=True)
        cause = "its worker was killed or crashed, perhaps for lack of memory"
        return record_failure(job.run_directory, cause, f"{error!r}\n")
