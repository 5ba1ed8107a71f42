"""Estimates a sweep's remaining time (ETA), for the progress bar and for the status command."""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from grouplearn.utils.formatting import format_duration

MAX_SIMULATED_RUNS = 2000  # with more runs, total time / worker count is accurate to within a small fraction


class RunningRun(NamedTuple):
    """A run that has started, with the estimate in its status.json."""

    cost: float
    seconds_elapsed: float
    seconds_left: float | None  # assuming that it uses its whole budget, or None if it has no estimate yet


@dataclass
class ConditionWorkload:
    """The runs of one condition. Costs are `ResourceEstimate.cost` values, of which only the ratios matter."""

    task: str
    may_stop_early: bool
    finished_count: int = 0
    finished_cost: float = 0.0
    finished_seconds: float = 0.0
    queued_count: int = 0
    queued_cost: float = 0.0
    running: list[RunningRun] = field(default_factory=list)

    def add_finished(self, cost: float, seconds: float) -> None:
        """Record a finished run of `cost` that took `seconds`."""
        self.finished_count += 1
        self.finished_cost += cost
        self.finished_seconds += seconds

    def add_queued(self, cost: float, run_count: int = 1) -> None:
        """Add `run_count` queued runs of `cost` each. A negative `run_count` removes runs."""
        self.queued_count += run_count
        self.queued_cost += run_count * cost


class EtaEstimate(NamedTuple):
    """The remaining time of a set of runs."""

    seconds: float
    is_upper_bound: bool  # true if some runs stop when solved, and none has finished yet
    unknown_count: int  # runs that `seconds` omits, because no run on their task has been timed


def format_eta(estimate: EtaEstimate) -> str:
    """Return `estimate` as a duration, marked if it is only a bound."""
    if not estimate.unknown_count:
        return f"{'up to ' if estimate.is_upper_bound else ''}{format_duration(estimate.seconds)}"
    return (
        f"over {format_duration(estimate.seconds)}" if estimate.seconds and not estimate.is_upper_bound else "unknown"
    )


class _Rate(NamedTuple):
    """The measured seconds per unit of cost of one condition."""

    run_cost: float  # the mean cost of the timed runs
    seconds_per_cost: float
    is_upper_bound: bool


class EtaEstimator:
    """Estimates a condition's run time from its timed runs, or else from the same task's condition of nearest cost."""

    def __init__(self, workloads: Sequence[ConditionWorkload]) -> None:
        """Measure the rates of `workloads`, which conditions without a timed run fall back on."""
        self._rates_by_task: dict[str, list[_Rate]] = defaultdict(list)
        for workload in workloads:
            if rate := _measure_rate(workload):
                self._rates_by_task[workload.task].append(rate)
        for rates in self._rates_by_task.values():
            rates.sort()

    def estimate_eta(self, workloads: Sequence[ConditionWorkload], worker_count: int) -> EtaEstimate:
        """Return the time that `worker_count` workers need for `workloads`, taking the longest queued runs first."""
        running_seconds, queued, is_upper_bound, unknown_count = [], [], False, 0
        for workload in workloads:
            if not (workload.queued_count or workload.running):
                continue
            rate = _measure_rate(workload) or self._find_nearest_rate(workload)
            if rate is None:
                unknown_count += workload.queued_count + len(workload.running)
                continue
            is_upper_bound |= workload.may_stop_early and rate.is_upper_bound
            running_seconds += [_estimate_seconds_left(run, rate, workload.may_stop_early) for run in workload.running]
            if run_count := workload.queued_count:
                queued.append((rate.seconds_per_cost * workload.queued_cost / run_count, run_count))
        return EtaEstimate(_compute_makespan(running_seconds, queued, worker_count), is_upper_bound, unknown_count)

    def _find_nearest_rate(self, workload: ConditionWorkload) -> _Rate | None:
        """Return the rate on the task of `workload` whose run cost is nearest by ratio, or None if there is none."""
        total_cost = workload.queued_cost + sum(run.cost for run in workload.running)
        cost, rates = total_cost / (workload.queued_count + len(workload.running)), self._rates_by_task[workload.task]
        index = bisect.bisect(rates, cost, key=lambda rate: rate.run_cost)
        neighbors = rates[max(0, index - 1) : index + 1]
        return min(neighbors, key=lambda rate: max(rate.run_cost / cost, cost / rate.run_cost), default=None)


def _measure_rate(workload: ConditionWorkload) -> _Rate | None:
    """Return the rate of the finished runs of `workload`, or else of its running runs' estimates, or else None."""
    if workload.finished_count:
        cost = workload.finished_cost
        return _Rate(cost / workload.finished_count, workload.finished_seconds / cost, is_upper_bound=False)
    timed_runs = [(run.cost, run.seconds_elapsed + run.seconds_left) for run in workload.running if run.seconds_left]
    if not timed_runs:
        return None
    cost, seconds = map(sum, zip(*timed_runs, strict=True))
    return _Rate(cost / len(timed_runs), seconds / cost, workload.may_stop_early)


def _estimate_seconds_left(run: RunningRun, rate: _Rate, may_stop_early: bool) -> float:
    """Return the remaining seconds of `run`, from its own estimate and its condition's `rate`."""
    typical_seconds_left = rate.seconds_per_cost * run.cost - run.seconds_elapsed
    if run.seconds_left is None:
        return max(0.0, typical_seconds_left)
    if may_stop_early and not rate.is_upper_bound:
        # A run that exceeds the typical duration is expected to need its elapsed time again.
        return min(run.seconds_left, max(typical_seconds_left, run.seconds_elapsed))
    return run.seconds_left


def _compute_makespan(running_seconds: list[float], queued: list[tuple[float, int]], worker_count: int) -> float:
    """Return the seconds until `worker_count` workers finish every run, if they start the longest queued run first.

    `running_seconds` has each running run's remaining time. `queued` has pairs of (seconds per run, run count).
    """
    if len(running_seconds) + sum(run_count for _, run_count in queued) > MAX_SIMULATED_RUNS:
        total_seconds = sum(running_seconds) + sum(seconds * run_count for seconds, run_count in queued)
        return max([total_seconds / worker_count, *running_seconds, *(seconds for seconds, _ in queued)])
    queued_seconds = [seconds for seconds, run_count in sorted(queued, reverse=True) for _ in range(run_count)]
    end_times = [0.0] * worker_count
    for seconds in running_seconds + queued_seconds:
        heapq.heapreplace(end_times, end_times[0] + seconds)
    return max(end_times)
