"""Prints the status command's table: each condition's run counts, scores, ETA and disk usage, and the totals."""

import csv
import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate

from grouplearn.settings import TEAM_NAME
from grouplearn.store import layout
from grouplearn.store.condition_names import build_condition_names
from grouplearn.store.run_index import RUN_STATES, ConditionStatus, RunIndex
from grouplearn.utils.atomic_io import read_bytes, read_json
from grouplearn.utils.eta import ConditionWorkload, EtaEstimate, EtaEstimator, RunningRun, format_eta
from grouplearn.utils.formatting import build_natural_sort_key, format_count, format_size

PENDING_STATES = ("running", "waiting")
RECENT_EVALUATION_COUNT = 5
MAX_LISTED_TEAM_SIZE = 4  # of more simultaneous agents, only the team's score fits in a cell
PROVISIONAL_SCORE_LEGEND = (
    f"~ No seed has finished: the mean of each unfinished run's last {RECENT_EVALUATION_COUNT} evaluation episodes."
)


class StatusEtaEstimator:
    """Estimates the ETA of stored runs from their result.json and status.json files."""

    def __init__(self, conditions: list[ConditionStatus]) -> None:
        """Measure `conditions`, which must be all those of the output directory, because they share its workers."""
        self.worker_count = sum(run.state == "running" for condition in conditions for run in condition.runs)
        self._workloads = {condition.condition_id: _build_workload(condition) for condition in conditions}
        self._estimator = EtaEstimator(list(self._workloads.values()))

    def estimate_eta(self, conditions: list[ConditionStatus]) -> EtaEstimate:
        """Return the ETA of the runs in `conditions` if they had all the running workers, or one if none is running."""
        workloads = []
        for condition in conditions:
            # A filter may have removed runs, but the rate still comes from all of the condition's finished runs.
            selected = _build_workload(condition)
            workloads.append(
                replace(
                    self._workloads[condition.condition_id],
                    queued_count=selected.queued_count,
                    queued_cost=selected.queued_cost,
                    running=selected.running,
                )
            )
        return self._estimator.estimate_eta(workloads, max(1, self.worker_count))


def _build_workload(condition: ConditionStatus) -> ConditionWorkload:
    """Return the finished, running and queued runs of `condition` as input for the ETA estimator."""
    labeled = condition.labeled_condition
    # A condition without a cost, such as one that was copied in, is a task of its own, so that it shares no rate.
    task, cost = (labeled.labels["task"], condition.cost) if condition.cost else (condition.condition_id, 1)
    workload = ConditionWorkload(task, labeled.condition.stops_when_solved)
    for run in condition.runs:
        if run.result:
            workload.add_finished(cost, run.result.get("wall_seconds", run.result["run"]["train_seconds"]))
        elif run.state in PENDING_STATES and run.path and (status := read_json(run.path / layout.STATUS_FILE)):
            seconds_elapsed = status.get("seconds_resumed", 0) + status.get("seconds_elapsed", 0)
            workload.running.append(RunningRun(cost, seconds_elapsed, status.get("seconds_left")))
        elif run.state in PENDING_STATES:
            workload.add_queued(cost)
    return workload


def print_status_table(index: RunIndex, conditions: list[ConditionStatus]) -> None:
    """Print a row for each of `conditions`, which were selected from `index`, and then their totals."""
    if not conditions:
        print("No run matches." if index.conditions else f"There are no runs in {index.output_directory} yet.")
        return
    # Names are built from all conditions, so that a filter changes no name.
    all_names = build_condition_names([condition.labeled_condition for condition in index.conditions])
    names = {condition.condition_id: name for condition, name in zip(index.conditions, all_names, strict=True)}
    estimator, rows, total_sizes = StatusEtaEstimator(index.conditions), [], Counter[str]()
    for condition in sorted(conditions, key=lambda condition: build_natural_sort_key(names[condition.condition_id])):
        state_counts = Counter(run.state for run in condition.runs)
        sizes = _sum_file_sizes(run.path for run in condition.runs)
        total_sizes += sizes
        row = {"condition": names[condition.condition_id]}
        row |= {str(state): f"{state_counts[state]:,}" for state in RUN_STATES}
        row |= {"score": _format_scores(condition), "time left": _format_conditions_eta(estimator, [condition])}
        rows.append(row | {"disk": format_size(sizes.total())})
    alignment = ["left", *("right" for _ in RUN_STATES), "left", "right", "right"]
    print(tabulate(rows, "keys", disable_numparse=True, colalign=alignment), end="\n\n")
    if any(row["score"].startswith("~") for row in rows):
        print(PROVISIONAL_SCORE_LEGEND)
    _print_totals(conditions, estimator, total_sizes)
    archive_directory = index.output_directory / layout.ARCHIVE_DIRECTORY
    if archive_size := _sum_file_sizes([archive_directory]).total():
        print(
            f"{archive_directory} contains another {format_size(archive_size)} of archived runs, which nothing reads."
        )


def _print_totals(conditions: list[ConditionStatus], estimator: StatusEtaEstimator, sizes: Counter[str]) -> None:
    """Print the run counts and ETA of `conditions`, and their disk usage from `sizes`, the bytes by file name."""
    runs = [run for condition in conditions for run in condition.runs]
    state_counts = Counter(run.state for run in runs)
    tasks = {condition.labeled_condition.labels["task"] for condition in conditions}
    tasks_text = tasks.pop() if len(tasks) == 1 else format_count(len(tasks), "task")
    counts_text = ", ".join(f"{state_counts[state]:,} {state}" for state in RUN_STATES if state_counts[state])
    print(
        f"{format_count(len(runs), 'run')} in {format_count(len(conditions), 'condition')} on {tasks_text}: "
        f"{counts_text or 'none started'}."
    )
    if eta := _format_conditions_eta(estimator, conditions):
        print(f"Time left: {eta} with {format_count(max(1, estimator.worker_count), 'worker')}.")
        if not estimator.worker_count:
            print("No run is training now. If the sweep was stopped, repeat its command to resume it.")
    checkpoint_size = sizes[layout.FINAL_CHECKPOINT_FILE]
    suffix = f", of which {format_size(checkpoint_size)} is kept for extending runs" if checkpoint_size else ""
    print(f"Disk: {format_size(sizes.total())}{suffix}.")
    if failed_paths := [run.path for run in runs if run.state == "failed" and run.path]:
        print(f"Traceback of the first failed run: {failed_paths[0] / layout.ERROR_FILE}")


def _format_conditions_eta(estimator: StatusEtaEstimator, conditions: list[ConditionStatus]) -> str:
    """Return the ETA of `conditions` as text, or "" if none of their runs is pending."""
    if not any(run.state in PENDING_STATES for condition in conditions for run in condition.runs):
        return ""
    return format_eta(estimator.estimate_eta(conditions))


def _format_scores(status: ConditionStatus) -> str:
    """Return the mean score of each agent, and of a team, over the finished runs in `status`.

    If none has finished, use the pending runs' latest evaluation episodes, and prefix the text with "~".
    """
    condition, scores_by_agent, prefix = status.labeled_condition.condition, defaultdict(list), ""
    for run in status.runs:
        for agent_result in run.result["agents"] if run.result else []:
            scores_by_agent[agent_result["agent"]].append(agent_result["score"])
    if not scores_by_agent:
        prefix, column = "~ ", "length" if condition.eval.measure == "length" else "reward"
        for path in [run.path for run in status.runs if run.path and run.state in PENDING_STATES]:
            for agent, episode_scores in _read_evaluation_scores(path, column).items():
                scores_by_agent[agent].append(statistics.fmean(episode_scores[-RECENT_EVALUATION_COUNT:]))
    entries, names = [], list(scores_by_agent)
    if condition.is_simultaneous:
        names = [TEAM_NAME, *(condition.agent_names if len(condition.agent_names) <= MAX_LISTED_TEAM_SIZE else ())]
    for agent in filter(scores_by_agent.get, names):
        mean = statistics.fmean(scores_by_agent[agent])
        mean_text = f"{mean:z.2f}" if abs(mean) < 10 else f"{mean:.1f}"
        entries.append(mean_text if len(condition.scored_names) == 1 else f"{agent} {mean_text}")
    return prefix + ", ".join(entries) if entries else ""


def _read_evaluation_scores(run_directory: Path, column: str) -> dict[str, list[float]]:
    """Return the values of `column` in the evaluations.csv of `run_directory`, by agent."""
    scores_by_agent = defaultdict(list)
    text = read_bytes(run_directory / layout.EVALUATIONS_FILE).decode(errors="replace")
    with suppress(csv.Error, KeyError, TypeError, ValueError):  # a corrupt log is reported when its run resumes
        for row in csv.DictReader(text.split("\n")[:-1]):  # the last line may be incomplete
            score = float(row[column])
            scores_by_agent[row["agent"]].append(score)
    return scores_by_agent


def _sum_file_sizes(directories: Iterable[str | Path | None]) -> Counter[str]:
    """Return the total bytes by file name under `directories`, recursively. None and missing ones are skipped."""
    sizes = Counter[str]()
    for path in filter(None, directories):
        with suppress(FileNotFoundError), os.scandir(path) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    sizes += _sum_file_sizes([entry.path])
                    continue
                try:
                    sizes[entry.name] += entry.stat().st_size
                except FileNotFoundError:  # a running run has just renamed or deleted the file
                    continue
    return sizes
