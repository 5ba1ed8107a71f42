"""Appends the trainer's records to a run's CSV logs."""

import csv
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

from grouplearn.envs.base import Spaces
from grouplearn.store.integrity import FileDigest, compute_file_digest
from grouplearn.store.layout import EPISODES_FILE, EVALUATIONS_FILE, METRICS_FILE, TIMES_FILE, UnreadableRunError
from grouplearn.training.records import EpisodeRecord, EvaluationRecord, MetricRecord, UpdateRecord

# These map each stored column name to the record field that fills it. Names and order are part of the run format.
EPISODE_COLUMNS: dict[str, Callable[[EpisodeRecord], object]] = {
    "episode": lambda record: record.episode,
    "agent": lambda record: record.agent,
    "length": lambda record: record.length,
    "reward": lambda record: _blank_nan(record.reward),
    "epsilon": lambda record: record.action_record.epsilon,
    "env_steps": lambda record: record.env_steps,
    "own_steps": lambda record: record.own_steps,
    "complete": lambda record: record.complete,
}
UPDATE_COLUMNS: dict[str, Callable[[UpdateRecord], object]] = {  # in episodes.csv, as <column>_<agent>
    "updates": lambda record: record.updates,
    "q": lambda record: _format_metric(record.q),
    "loss": lambda record: _format_metric(record.loss),
}
EVALUATION_COLUMNS: dict[str, Callable[[EvaluationRecord], object]] = {
    "episode": lambda record: record.episode,
    "agent": lambda record: record.agent,
    "final": lambda record: record.final,
    "length": lambda record: record.length,
    "reward": lambda record: record.reward,
    "env_steps": lambda record: record.env_steps,
    "own_steps": lambda record: record.own_steps,
}


class CsvLogger:
    """Writes episodes.csv, evaluations.csv and times.csv of one run, and metrics.csv from its first metric on."""

    def __init__(
        self,
        run_directory: Path,
        agent_names: list[str],
        spaces: Spaces,
        outcome_keys: tuple[str, ...],
        resumed_digests: dict[str, FileDigest],
    ) -> None:
        """Open the logs in `run_directory` for appending.

        Args:
            run_directory: The directory of the run.
            agent_names: The agents, each of which gets the UPDATE_COLUMNS.
            spaces: Those of the environment, which determine the action_<n> and reward_<agent> columns.
            outcome_keys: The environment's outcome columns, such as `won`.
            resumed_digests: By file name, each log's digest at the checkpoint being resumed, or {} for a new run.
                Later rows are truncated, because their episodes are trained again.
        """
        action_columns = [f"action_{action}" for action in range(spaces.counted_action_count)]
        return_columns = [f"reward_{agent}" for agent in spaces.agents]
        update_columns = [f"{column}_{agent}" for agent in agent_names for column in UPDATE_COLUMNS]
        headers = {
            EPISODES_FILE: [*EPISODE_COLUMNS, *outcome_keys, *action_columns, *return_columns, *update_columns],
            EVALUATIONS_FILE: [*EVALUATION_COLUMNS, *outcome_keys],
            TIMES_FILE: ["episode", "cpu_seconds"],
        }
        self._run_directory, self._digests = run_directory, dict(resumed_digests)
        self._files: dict[str, TextIO] = {}
        self._writers: dict[str, Any] = {}
        for name, header in headers.items():
            self._open_log(name, header)
        if METRICS_FILE in resumed_digests:
            self._open_log(METRICS_FILE, MetricRecord._fields)
        else:
            (run_directory / METRICS_FILE).unlink(missing_ok=True)

    def _open_log(self, name: str, header: Sequence[str]) -> None:
        """Open the log `name`, and truncate it to its resumed size. A new log starts with `header`."""
        file = self._files[name] = (self._run_directory / name).open("a", encoding="utf-8", newline="")
        self._writers[name] = csv.writer(file, lineterminator="\n")
        if not file.truncate(self._digests.setdefault(name, FileDigest()).size):
            self._writers[name].writerow(header)

    @staticmethod
    def verify_logs(run_directory: Path, sizes: dict[str, int], checksums: dict[str, int]) -> dict[str, FileDigest]:
        """Check that each log in `run_directory` starts with the bytes that a checkpoint recorded.

        `sizes` and `checksums` give their number and CRC-32 by file name. Older checkpoints have no checksums.
        Return the digests of those bytes, or raise UnreadableRunError.
        """
        digests = {}
        for name, size in sizes.items():
            path = run_directory / name
            digest = compute_file_digest(path, end=size) if path.exists() else FileDigest()
            if digest != (size, checksums.get(name, digest.crc32)):
                raise UnreadableRunError(f"{run_directory} is corrupt: {name} has changed since its checkpoint.")
            digests[name] = digest
        return digests

    def write_episode(self, record: EpisodeRecord) -> None:
        """Append `record` to episodes.csv."""
        row = [get_value(record) for get_value in EPISODE_COLUMNS.values()]
        row += [*map(_blank_nan, record.outcomes), *record.action_record.action_counts, *record.agent_returns]
        row += [get_value(update) for update in record.update_records for get_value in UPDATE_COLUMNS.values()]
        self._writers[EPISODES_FILE].writerow(row)

    def write_time(self, episode: int, cpu_seconds: float) -> None:
        """Append `cpu_seconds`, the CPU time of training up to the end of `episode`, to times.csv."""
        if not math.isnan(cpu_seconds):  # it is NaN in a run that started in format 1 or 2
            self._files[TIMES_FILE].write(f"{episode},{cpu_seconds:.6f}\n")

    def write_evaluations(self, records: list[EvaluationRecord]) -> None:
        """Append `records` to evaluations.csv."""
        for record in records:
            row = [get_value(record) for get_value in EVALUATION_COLUMNS.values()]
            self._writers[EVALUATIONS_FILE].writerow([*row, *record.outcomes])

    def write_metrics(self, records: list[MetricRecord]) -> None:
        """Append `records` to metrics.csv. NaN is written as an empty field."""
        if METRICS_FILE not in self._files:
            self._open_log(METRICS_FILE, MetricRecord._fields)
        self._writers[METRICS_FILE].writerows(
            (agent, env_steps, metric, "" if math.isnan(value) else value)
            for agent, env_steps, metric, value in records
        )

    def flush(self) -> None:
        """Flush the buffered rows, so that other processes can read them."""
        for file in self._files.values():
            file.flush()

    def sync_to_disk(self) -> dict[str, FileDigest]:
        """Flush and fsync every log, and return their digests by file name, for a checkpoint."""
        self.flush()
        for name, file in self._files.items():
            os.fsync(file.fileno())
            self._digests[name] = compute_file_digest(file.name, self._digests[name])
        return dict(self._digests)

    def close(self) -> None:
        """Close the log files."""
        for file in self._files.values():
            file.close()


def _blank_nan(value: float) -> float | None:
    return None if math.isnan(value) else value  # an offline epoch has no return or outcome, so its cells are empty


def _format_metric(mean: float | None) -> str:
    return "" if mean is None else f"{mean:.7g}"  # the precision of float32
