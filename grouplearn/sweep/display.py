"""A sweep's terminal output: the plan before training, and the score table afterwards."""

import statistics
from collections import Counter
from pathlib import Path
from typing import Any, cast, get_args

from tabulate import tabulate

from grouplearn.envs.variants import VARIANT_SCORE_PREFIX, list_variant_labels
from grouplearn.store import integrity
from grouplearn.store.condition_names import LabeledCondition, build_condition_names
from grouplearn.store.labels import build_labels
from grouplearn.store.stored_run import has_never_updated
from grouplearn.sweep.planned_runs import PlannedCondition, PlannedStatus
from grouplearn.utils.formatting import format_count, format_size

NEVER_UPDATED_WARNING = (
    "An agent that never updated is scored with its initial network. "
    "It is frozen without pretrained weights, or its run ended before replay.warmup was reached."
)
MAX_LISTED_TEAM_SIZE = 8  # of more simultaneous agents, only the team has a row
DRY_RUN_STATUSES = ("finished", "running", "resumable", "extended", "stale", "new")


def _build_display_names(conditions: list[PlannedCondition]) -> list[str]:
    """Return a unique name for each of `conditions`. One that is requested with several placements includes each."""
    directories = [condition.condition_directory for condition in conditions]
    configs = {condition.condition_directory: condition.config for condition in conditions}
    labeled_conditions = [
        LabeledCondition(config.condition, build_labels(config.condition, config.protocol))
        for config in configs.values()
    ]
    names = dict(zip(configs, build_condition_names(labeled_conditions), strict=True))
    placement_counts = Counter(directories)
    return [
        names[directory] + (f", {_format_placement(condition)}" if placement_counts[directory] > 1 else "")
        for directory, condition in zip(directories, conditions, strict=True)
    ]


def _format_placement(condition: PlannedCondition) -> str:
    placement = condition.resources.placement
    backends = " and ".join(sorted(placement.get_backends(condition.config.condition)))
    return f"backend={backends} device={placement.device}"


def print_plan(conditions: list[PlannedCondition], workers_suffix: str) -> None:
    """Print the run counts and placements of `conditions`, then `workers_suffix` and the runs' messages."""
    runs = [run for condition in conditions for run in condition.runs]
    status_counts: Counter[str] = Counter(run.status for run in runs)
    counts_text = ", ".join(
        f"{run_count:,} {status}" for status in get_args(PlannedStatus) if (run_count := status_counts[status])
    )
    placements = sorted(set(map(_format_placement, conditions)))
    print(
        f"{format_count(len(runs), 'run')} in {format_count(len(conditions), 'condition')}: {counts_text}. "
        f"{'; '.join(placements)}{workers_suffix}"
    )
    for message, run_count in Counter(run.message for run in runs if run.message).items():
        print(message.replace("{}", str(run_count)))


def print_dry_run(conditions: list[PlannedCondition], worker_count: int) -> None:
    """Print a row of run counts for each of `conditions`, and the memory and disk that `worker_count` workers need."""
    rows, result_bytes, final_checkpoint_bytes = [], 0, 0
    for name, condition in zip(_build_display_names(conditions), conditions, strict=True):
        status_counts: Counter[str] = Counter(run.status for run in condition.runs)
        pending_count = sum(run.needs_training for run in condition.runs)
        result_bytes += condition.resources.disk_bytes * pending_count
        if condition.config.execution.keep_state:
            final_checkpoint_bytes += condition.resources.checkpoint_bytes * pending_count
        run_counts = [status_counts[status] for status in DRY_RUN_STATUSES]
        rows.append([name, *run_counts, format_size(condition.resources.memory_bytes)])
    print(tabulate(rows, ["condition", *DRY_RUN_STATUSES, "memory per run"]))
    memory_bytes = worker_count * max(condition.resources.memory_bytes for condition in conditions)
    gpu_bytes = worker_count * max(condition.resources.gpu_memory_bytes for condition in conditions)
    checkpoint_bytes = 2 * worker_count * max(condition.resources.checkpoint_bytes for condition in conditions)
    gpu_text = f" and {format_size(gpu_bytes)} of GPU memory" if gpu_bytes else ""
    print(f"\nMemory: about {format_size(memory_bytes)}{gpu_text} for {format_count(worker_count, 'worker')}.")
    print(
        f"Disk: about {format_size(result_bytes)} of results, and up to {format_size(checkpoint_bytes)} of checkpoints."
    )
    if final_checkpoint_bytes:
        keep_state = next(filter(None, (condition.config.execution.keep_state for condition in conditions)))
        subject = "Runs" if keep_state is True else "Runs that train for a minute or more"
        total_size = format_size(final_checkpoint_bytes)
        print(f"{subject} also keep a final checkpoint: up to {total_size} in total, before compression.")


def _build_score_rows(name: str, planned: PlannedCondition) -> list[dict[str, Any]]:
    """Return a table row, keyed by column heading, for each agent and team of `planned`, displayed as `name`."""
    optional_results = [
        integrity.read_result(run.job.run_directory, verify=False) if run.needs_training else run.result
        for run in planned.runs
    ]
    results = [result for result in optional_results if result]
    if not results:
        return []
    condition = planned.config.condition
    rows: list[dict[str, Any]] = []
    agent_count = len(condition.agent_names)
    is_large_team = condition.is_simultaneous and agent_count > MAX_LISTED_TEAM_SIZE
    for index, agent in enumerate(condition.scored_names):
        if is_large_team and index < agent_count:
            continue
        agent_results = [cast(dict[str, Any], result["agents"][index]) for result in results]
        row: dict[str, Any] = {"condition": "" if rows else name, "agent": agent}
        row |= _summarize_scores(agent_results, "score")
        if condition.solved:
            row["solved"] = f"{sum(result['run']['solved_at'] is not None for result in results)}/{len(results)}"
        members = list(enumerate(condition.agent_settings))
        members = members if index == agent_count else [members[index]]  # the last index is a team's
        never_updated_count = sum(
            any(has_never_updated(settings, result["agents"][member]) for member, settings in members)
            for result in results
        )
        if never_updated_count and (index < agent_count or is_large_team):
            row["note"] = f"never updated in {never_updated_count}/{len(results)}"
        elif all(settings.frozen for _, settings in members):
            row["note"] = "frozen"
        elif is_large_team:
            row["note"] = f"mean of {agent_count} agents"
        rows.append(row)
        rows += [
            {"agent": f"{agent} on {label}"} | _summarize_scores(agent_results, VARIANT_SCORE_PREFIX + label)
            for label in list_variant_labels(condition)
        ]
    return rows


def _summarize_scores(agent_results: list[dict[str, Any]], key: str) -> dict[str, Any]:
    """Return the table cells for the count, mean and standard deviation of the score `key` in `agent_results`."""
    scores = [agent_result[key] for agent_result in agent_results]
    deviation = statistics.stdev(scores) if len(scores) > 1 else None
    return {"n": len(scores), "score": statistics.fmean(scores), "SD": deviation}


def print_scores(conditions: list[PlannedCondition], output_directory: Path) -> None:
    """Print each agent's mean score in `conditions`, and the path of their runs in `output_directory`."""
    rows = []
    for name, condition in zip(_build_display_names(conditions), conditions, strict=True):
        rows += _build_score_rows(name, condition)
    if rows:
        float_format = ".2f" if all(abs(row["score"]) < 10 for row in rows) else ".1f"
        print(f"\n{tabulate(rows, 'keys', floatfmt=float_format)}\n")
    if any(row.get("note", "").startswith("never updated") for row in rows):
        print(NEVER_UPDATED_WARNING)
    runs = [run for condition in conditions for run in condition.runs]
    print(f"Run: {runs[0].job.run_directory}" if len(runs) == 1 else f"Runs: {output_directory / 'runs'}")
