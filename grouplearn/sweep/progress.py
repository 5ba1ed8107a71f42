"""Displays a sweep's progress and ETA while it trains."""

import math
import sys
import time
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from grouplearn.store import layout
from grouplearn.store.labels import build_labels
from grouplearn.utils.atomic_io import Json, read_json
from grouplearn.utils.eta import ConditionWorkload, EtaEstimate, EtaEstimator, RunningRun, format_eta
from grouplearn.worker.job import Job, JobOutcome

LOG_INTERVAL_SECONDS = 10


class ProgressBar:
    """A tqdm bar if stderr is a terminal, and otherwise one log line every LOG_INTERVAL_SECONDS."""

    def __init__(self, job_costs: list[tuple[Job, float]]) -> None:
        """Track the jobs in `job_costs`, which pairs each with its estimated cost."""
        self._costs = {job.run_directory: cost for job, cost in job_costs}
        self._workloads: dict[Path, ConditionWorkload] = {}  # by condition directory. Running runs count as queued
        for job, cost in job_costs:
            if job.run_directory.parent not in self._workloads:
                condition = job.config.condition
                task = build_labels(condition, job.config.protocol)["task"]
                self._workloads[job.run_directory.parent] = ConditionWorkload(task, condition.stops_when_solved)
            self._workloads[job.run_directory.parent].add_queued(cost)
        self._run_count, self._done_count, self._failed_count = len(job_costs), 0, 0
        self._start_time = self._last_refresh_time = time.monotonic()
        bar_format = "{percentage:3.0f}%|{bar:15}| {desc}"
        is_terminal = sys.stderr.isatty()
        self._bar = tqdm(total=1, bar_format=bar_format, dynamic_ncols=True, leave=False) if is_terminal else None

    def update(self, outcomes: list[JobOutcome], running_jobs: list[Job]) -> None:
        """Count `outcomes`, of the jobs that ended since the last call, and display the status of `running_jobs`."""
        for outcome in outcomes:
            workload, cost = self._workloads[outcome.run_directory.parent], self._costs[outcome.run_directory]
            workload.add_queued(cost, -1)
            if outcome.status == "trained":
                workload.add_finished(cost, outcome.seconds)
        self._done_count += len(outcomes)
        self._failed_count += sum(outcome.status == "failed" for outcome in outcomes)
        now = time.monotonic()
        if now - self._last_refresh_time < (LOG_INTERVAL_SECONDS if self._bar is None else 0.2):
            return
        self._last_refresh_time = now
        job_statuses = [
            (job, status) for job in running_jobs if (status := read_json(job.run_directory / layout.STATUS_FILE))
        ]
        estimate = self._estimate_eta(job_statuses, max(1, len(running_jobs)))
        line = f"{self._done_count}/{self._run_count} runs"
        if self._failed_count:
            line += f", {self._failed_count} failed"
        if estimate.seconds and not (estimate.unknown_count and estimate.is_upper_bound):
            line += f", {format_eta(estimate)} left"
        if job_statuses:
            line += f" | seed {job_statuses[0][0].config.seed}: {_format_status(job_statuses[0][1])}"
        if self._bar is None:
            print(line, file=sys.stderr)
        else:
            elapsed_seconds, has_eta = now - self._start_time, estimate.seconds and not estimate.unknown_count
            self._bar.n = (
                elapsed_seconds / (elapsed_seconds + estimate.seconds)
                if has_eta
                else self._done_count / max(1, self._run_count)
            )
            self._bar.set_description_str(line)

    def _estimate_eta(self, job_statuses: list[tuple[Job, Json]], worker_count: int) -> EtaEstimate:
        """Return the ETA with `worker_count` workers. `job_statuses` pairs each running job with its status.json."""
        workloads = dict(self._workloads)
        for job, status in job_statuses:
            workload, cost = workloads[job.run_directory.parent], self._costs[job.run_directory]
            run = RunningRun(cost, status.get("seconds_elapsed", 0), status.get("seconds_left"))
            workloads[job.run_directory.parent] = replace(workload, running=[*workload.running, run])
            workloads[job.run_directory.parent].add_queued(cost, -1)
        return EtaEstimator(list(workloads.values())).estimate_eta(list(workloads.values()), worker_count)

    def close(self) -> None:
        """Remove the bar from the terminal."""
        if self._bar is not None:
            self._bar.close()


def _format_status(status: Json) -> str:
    """Describe one run by `status`, the content of its status.json."""
    if evaluation := status.get("evaluation"):
        phase = "final evaluation" if evaluation["is_final"] else f"evaluation after episode {status['episode']}"
        episode = f"{evaluation['episode_index'] + 1}/{evaluation['episode_count']}"
        return f"{phase}, episode {episode}, step {evaluation['step_count']:,}"
    if math.isnan(status["recent_reward"]):  # offline training has no returns
        return "epoch {episode}, {steps_per_second:,.0f} steps/s".format(**status)
    text = "episode {episode}, {steps_per_second:,.0f} steps/s, reward {recent_reward:.1f}".format(**status)
    return text if status["epsilon"] is None else f"{text}, ε {status['epsilon']:.3f}"
