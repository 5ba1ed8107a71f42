"""Loads the results and CSV logs of stored runs as pandas DataFrames."""

import io
import json
import warnings
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from grouplearn.settings import Condition
from grouplearn.store import layout
from grouplearn.store.conditions import build_run_columns, build_scored_columns, find_per_agent_keys
from grouplearn.store.labels import ABSENT_JOINT_LABELS
from grouplearn.store.run_index import OutputDirectories, collect_runs
from grouplearn.store.stored_run import StoredRun, count_total_updates
from grouplearn.utils.atomic_io import read_bytes

COLUMN_DTYPES = {"agent": str, "episode": int, "length": int, "reward": float, "env_steps": int, "cpu_seconds": float}
COLUMN_DTYPES |= {"metric": str, "value": float}
RESULT_COLUMNS = """run_id run_dir condition env roster selector epsilon sharing protocol seed agent score env_steps
    own_steps updates solved_at train_seconds episodes parameters task condition_id
    total_updates cpu_seconds""".split()  # noqa: SIM905
LOG_COLUMNS = ["run_id", "seed", "episode", "agent", "length", "reward", "env_steps", "own_steps", "finished"]
METRIC_COLUMNS = ["run_id", "condition", "seed", "agent", "env_steps", "metric", "value", "finished"]
COST_COLUMNS = ["total_updates", "cpu_seconds"]

ColumnPredicate = Callable[[str], bool]


def load_results(output_dir: OutputDirectories = "outputs", all_fingerprints: bool = False) -> pd.DataFrame:
    """Load the final results of the finished runs in `output_dir`.

    Each seed of each condition counts once. Failed, unfinished, corrupt and stale runs are excluded with a
    UserWarning. Runs that mix code, library versions or backends also cause one.

    Args:
        output_dir: An output directory, one condition's or one run's directory, or an iterable of such paths. If
            several contain a finished run of the same condition and seed, the first takes precedence.
        all_fingerprints: Whether to include stale runs, which were trained with other code, data files or library
            versions than the latest command requested. A seed may then have several runs.

    Returns:
        One row per run and agent. The columns identify the run (`run_id`, `run_dir`, `condition`, `seed`, `agent`),
        and give its labels (`env`, `roster`, ...), the mean of the final evaluation episodes (`score`), totals
        (`episodes`, `env_steps`, `updates`, ...) and every setting (`learner.lr`, ...). It is empty if no run finished.
        Each variant in `eval.env_overrides` adds a score column, such as `score/level=2-1`. A run of simultaneous
        agents also has a row whose `agent` is "team", with the mean of their scores and the settings that they share.

    Raises:
        UsageError: `output_dir` does not exist, is an empty iterable, or is the parent of an output directory.
    """
    return build_results_frame(_load_runs(output_dir, all_fingerprints, include_unfinished=False))


def load_episodes(
    output_dir: OutputDirectories = "outputs", all_fingerprints: bool = False, unfinished: bool = False
) -> pd.DataFrame:
    """Load the training episodes of the runs in `output_dir`. It selects runs and warns as `load_results` does.

    Args:
        output_dir: An output directory, one condition's or one run's directory, or an iterable of such paths.
        all_fingerprints: Whether to include stale runs, as in `load_results`.
        unfinished: Whether to include the episodes so far of running and interrupted runs.

    Returns:
        One row per training episode, with the columns of episodes.csv: `episode` (from 1), the acting `agent`,
        `length`, the episode return (`reward`), `epsilon`, `env_steps` and others. Each row also has its run's
        `run_id`, `condition`, `seed` and `finished`, and the run's `total_updates` and `cpu_seconds` so far. For
        simultaneous agents, `agent` is "team", and `reward` is the mean of their returns in `reward_<agent>`.

    Raises:
        UsageError: `output_dir` does not exist, is an empty iterable, or is the parent of an output directory.
    """
    return build_log_frame(_load_runs(output_dir, all_fingerprints, unfinished), layout.EPISODES_FILE)


def load_evaluations(
    output_dir: OutputDirectories = "outputs",
    all_fingerprints: bool = False,
    unfinished: bool = False,
    variants: bool = False,
) -> pd.DataFrame:
    """Load the evaluation episodes of the runs in `output_dir`. It selects runs and warns as `load_results` does.

    Args:
        output_dir: An output directory, one condition's or one run's directory, or an iterable of such paths.
        all_fingerprints: Whether to include stale runs, as in `load_results`.
        unfinished: Whether to include the evaluation episodes so far of running and interrupted runs.
        variants: Whether to include the episodes on the variants in `eval.env_overrides`. This adds the column
            `variant`, which has a label such as "level=2-1", or "" for the training environment.

    Returns:
        One row per evaluation episode, with the columns of evaluations.csv: the number of preceding training episodes
        (`episode`), `agent`, `length`, the episode return (`reward`), `final` (true after training), `env_steps` and
        others. Each row also has its run's `run_id`, `condition`, `seed` and `finished`, and the run's
        `total_updates` and `cpu_seconds` so far. An episode of simultaneous agents has a row for each, and one for
        "team".

    Raises:
        UsageError: `output_dir` does not exist, is an empty iterable, or is the parent of an output directory.
    """
    runs = _load_runs(output_dir, all_fingerprints, unfinished)
    frame = build_log_frame(runs, layout.EVALUATIONS_FILE)
    if not variants:
        return frame
    frame, variant_frame = frame.assign(variant=""), build_log_frame(runs, layout.VARIANTS_FILE)
    return frame if variant_frame.empty else pd.concat([frame, variant_frame], ignore_index=True)


def load_metrics(
    output_dir: OutputDirectories = "outputs", all_fingerprints: bool = False, unfinished: bool = False
) -> pd.DataFrame:
    """Load the metrics of the runs in `output_dir`. It selects runs and warns as `load_results` does.

    Metrics come from `diagnostics=true`, from callbacks and from plug-in algorithms.

    Args:
        output_dir: An output directory, one condition's or one run's directory, or an iterable of such paths.
        all_fingerprints: Whether to include stale runs, as in `load_results`.
        unfinished: Whether to include the metrics so far of running and interrupted runs.

    Returns:
        One row per value, with the columns `run_id`, `condition`, `seed`, `agent` ("" for a metric of the whole run),
        `env_steps`, `metric`, `value` and `finished`. It is empty if no run has logged a metric.

    Raises:
        UsageError: `output_dir` does not exist, is an empty iterable, or is the parent of an output directory.
    """
    return build_metrics_frame(_load_runs(output_dir, all_fingerprints, unfinished))


def build_metrics_frame(runs: Iterable[StoredRun]) -> pd.DataFrame:
    """Return the table of `load_metrics` for `runs`."""
    frame = read_logs(runs, layout.METRICS_FILE).reindex(columns=METRIC_COLUMNS)
    return frame.astype({"agent": "str", "metric": "str"}).fillna({"agent": ""})


def _load_runs(output_dir: OutputDirectories, all_fingerprints: bool, include_unfinished: bool) -> list[StoredRun]:
    """Return the runs that a loader reads, and warn once for each category of excluded or mismatched runs."""
    collection = collect_runs(output_dir, all_fingerprints)
    messages_by_category: dict[str, list[str]] = {}
    for warning in collection.load_warnings:
        messages_by_category.setdefault(warning.category, []).append(warning.message)
    if failed := collection.failed:
        messages_by_category["failed"] = [f"Excluded failed runs ({len(failed)}), such as {failed[0]}."]
    if (unfinished := collection.unfinished) and not include_unfinished:
        message = f"Excluded unfinished runs ({len(unfinished)}), such as {unfinished[0].path}."
        messages_by_category["unfinished"] = [message]
    for messages in messages_by_category.values():
        warnings.warn("\n".join(messages), stacklevel=3)
    return collection.finished + unfinished if include_unfinished else collection.finished


def build_results_frame(runs: Iterable[StoredRun]) -> pd.DataFrame:
    """Return the table of `load_results` for `runs`, which must all be finished."""
    rows, conditions, per_agent_keys = [], {}, set()
    for run in runs:
        metadata = run.metadata
        assert run.result is not None
        if run.condition_id not in conditions:
            conditions[run.condition_id] = run.condition
            per_agent_keys |= find_per_agent_keys(run.condition)
        per_agent_keys |= _parse_agent_override_keys(metadata.get("overrides", []))
        run_columns = {
            "run_id": run.run_id,
            "run_dir": str(run.path),
            "condition": run.condition_name,
            **ABSENT_JOINT_LABELS,
            **metadata["labels"],
            **run.result["run"],
            "total_updates": count_total_updates(run.result),
            "condition_id": run.condition_id,
            "seed": metadata["seed"],
            "fingerprint": metadata["fingerprint"],
            "backend": metadata["backend"],
            "device": metadata["device"],
        }
        rows += [{**run_columns, **agent_result} for agent_result in run.result["agents"]]
    frame = pd.DataFrame(rows)
    if rows:
        settings_frame = _build_settings_frame(conditions, per_agent_keys)
        frame = frame.drop(columns=["epsilon", "algorithm"], errors="ignore")  # settings_frame has these per agent
        frame = frame.join(settings_frame, on=["condition_id", "agent"])
    frame = frame.reindex(columns=[*RESULT_COLUMNS, *frame.columns.difference(RESULT_COLUMNS, sort=False)])
    return frame.astype({"solved_at": float, "cpu_seconds": float})


def _parse_agent_override_keys(overrides: list[str]) -> set[tuple[str, str]]:
    """Return (NAME, KEY) for each agents.NAME.KEY=VALUE in `overrides`."""
    key_paths = (override.partition("=")[0].split(".", 2) for override in overrides if override.startswith("agents."))
    return {(key_path[1], key_path[2]) for key_path in key_paths if len(key_path) == 3}


def _build_settings_frame(conditions: dict[str, Condition], per_agent_keys: set[tuple[str, str]]) -> pd.DataFrame:
    """Return the settings of `conditions`, indexed by condition id and agent name.

    Each (NAME, KEY) in `per_agent_keys` also gets an agents.NAME.KEY column.
    """
    rows = {}
    for condition_id, condition in conditions.items():
        columns_by_agent = build_scored_columns(condition)
        prefixed_columns = {
            f"agents.{agent}.{key}": columns_by_agent[agent].get(key)
            for agent, key in sorted(per_agent_keys)
            if agent in columns_by_agent
        }
        run_columns = build_run_columns(condition)
        for agent, agent_columns in columns_by_agent.items():
            # Lists and dicts become JSON strings, so that groupby works on every column.
            rows[condition_id, agent] = {
                key: json.dumps(value) if isinstance(value, list | dict) else value
                for key, value in (run_columns | agent_columns | prefixed_columns).items()
            }
    return pd.DataFrame(list(rows.values()), pd.MultiIndex.from_tuples(rows))


def build_log_frame(runs: Iterable[StoredRun], file_name: str) -> pd.DataFrame:
    """Return the log `file_name`, episodes.csv or evaluations.csv, of all `runs` as one table.

    Each row also gets its run's cumulative `total_updates` and `cpu_seconds`.
    """
    runs = list(runs)
    frame = read_logs(runs, file_name)
    if not frame.empty:
        if file_name == layout.EPISODES_FILE:
            frame = pd.concat([frame, _sum_update_columns(frame).rename("total_updates")], axis=1)
        else:
            episodes = read_logs(runs, layout.EPISODES_FILE, lambda column: column.startswith(("episode", "updates_")))
            frame = _merge_episode_column(
                frame, episodes.assign(total_updates=_sum_update_columns(episodes)), "total_updates"
            )
        frame = _merge_episode_column(frame, read_logs(runs, layout.TIMES_FILE), "cpu_seconds")
    other_columns = frame.columns.difference([*LOG_COLUMNS, *COST_COLUMNS], sort=False)
    return frame.reindex(columns=[*LOG_COLUMNS, *other_columns, *COST_COLUMNS])


def _sum_update_columns(episodes: pd.DataFrame) -> "pd.Series[int]":
    return episodes.filter(regex="^updates_").sum(axis=1).astype(int)


def _merge_episode_column(frame: pd.DataFrame, episodes: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return `frame` with `column` of `episodes`, joined on the run and the episode number."""
    if episodes.empty:
        return frame
    return frame.merge(episodes[["run_id", "episode", column]], how="left", on=["run_id", "episode"])


def read_logs(runs: Iterable[StoredRun], file_name: str, use_column: ColumnPredicate | None = None) -> pd.DataFrame:
    """Concatenate the CSV file `file_name` of all `runs`, with only the columns that `use_column` accepts, if given.

    Files with the same header are parsed in one call, because the overhead of `read_csv` dominates for a short log.
    """
    logs_by_header: dict[bytes, list[tuple[StoredRun, bytes]]] = {}
    for run in runs:
        content = read_bytes(f"{run.path}/{file_name}")
        # The last line of a running run may be incomplete.
        header, _, body = content[: content.rfind(b"\n") + 1].partition(b"\n")
        if body:
            logs_by_header.setdefault(header, []).append((run, body))
    frames = [
        frame for header, logs in logs_by_header.items() for frame in _parse_logs(header, logs, file_name, use_column)
    ]
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def _parse_logs(
    header: bytes, logs: list[tuple[StoredRun, bytes]], file_name: str, use_column: ColumnPredicate | None
) -> list[pd.DataFrame]:
    """Parse `logs`, which pairs each run with its CSV rows below `header`. Skip a corrupt log with a warning."""
    buffer = io.BytesIO(b"".join([header, b"\n", *(body for _, body in logs)]))
    try:
        frame = pd.read_csv(
            buffer,
            usecols=use_column,
            dtype=COLUMN_DTYPES,
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
        )
        run_indices = np.repeat(np.arange(len(logs)), [body.count(b"\n") for _, body in logs])
        run_frame = pd.DataFrame(
            [(run.run_id, run.condition_name, run.metadata["seed"], run.result is not None) for run, _ in logs],
            columns=["run_id", "condition", "seed", "finished"],
        )
        return [pd.concat([run_frame.take(run_indices).reset_index(drop=True), frame], axis=1)]
    except ValueError:
        if len(logs) > 1:  # parse each log separately to find the corrupt one
            return [frame for log in logs for frame in _parse_logs(header, [log], file_name, use_column)]
        warnings.warn(f"Excluded: {logs[0][0].path} is corrupt: {file_name} cannot be parsed.", stacklevel=2)
        return []
