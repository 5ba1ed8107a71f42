"""Logs a run to TensorBoard."""

import itertools
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from grouplearn.training.records import EpisodeRecord, EvaluationRecord, MetricRecord

FLUSH_INTERVAL_SECONDS = 10


class TensorBoardLogger:
    """Writes the trainer's records as TensorBoard scalars, against environment steps.

    It writes from the calling thread. SummaryWriter's background thread dies on a full disk, which would block the run.
    """

    def __init__(self, run_directory: Path, agent_names: list[str], start_step: int) -> None:
        """Open an event file in `run_directory`, for a run of `agent_names` that starts after `start_step` steps."""
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto import event_pb2

        (run_directory / "tensorboard").mkdir(exist_ok=True)
        self._writer = EventsWriter(str(run_directory / "tensorboard" / "events"))
        self._agent_names, self._last_flush_time = agent_names, time.monotonic()
        self._event_class = event_pb2.Event
        # This event makes TensorBoard discard the events that were written after the checkpoint.
        restart = {"status": event_pb2.SessionLog.START}
        self._writer.write_event(self._event_class(wall_time=time.time(), step=start_step + 1, session_log=restart))

    def write_episode(self, record: EpisodeRecord) -> None:
        """Write the return, length and ε of the training episode `record`, and each agent's Q-value and loss.

        For simultaneous agents, it writes each one's return too.
        """
        scalars: dict[str, float | None] = {f"epsilon/{record.agent}": record.action_record.epsilon}
        for agent, update_record in zip(self._agent_names, record.update_records, strict=True):
            scalars |= {f"q/{agent}": update_record.q, f"loss/{agent}": update_record.loss}
        for agent, agent_return in zip(self._agent_names, record.agent_returns, strict=False):
            scalars[f"train_return/{agent}"] = agent_return
        self._write_scalars("train", [record], scalars)

    def write_evaluations(self, evaluations: list[EvaluationRecord]) -> None:
        """Write each agent's mean return and length over the episodes in `evaluations`.

        An agent's episodes share one step, at which TensorBoard would show only the last.
        """
        records_by_agent: dict[str, list[EvaluationRecord]] = {}
        for evaluation in evaluations:  # the records of simultaneous agents are interleaved
            records_by_agent.setdefault(evaluation.agent, []).append(evaluation)
        for records in records_by_agent.values():
            self._write_scalars("final" if records[0].final else "greedy", records, {})

    def write_metrics(self, records: list[MetricRecord]) -> None:
        """Write each of `records` under the tag <metric>/<agent>, or <metric> if it has no agent."""
        for step, step_records in itertools.groupby(records, key=lambda record: record.env_steps):
            self._write_event(
                step, {f"{metric}/{agent}" if agent else metric: value for agent, _, metric, value in step_records}
            )

    def _write_scalars(
        self, phase: str, records: Sequence[EpisodeRecord | EvaluationRecord], extra_scalars: dict[str, float | None]
    ) -> None:
        """Write one event with the mean return and length of `records`, and the `extra_scalars` that are not None."""
        record = records[0]
        scalars = {
            f"{phase}_return/{record.agent}": statistics.fmean([episode.reward for episode in records]),
            f"{phase}_length/{record.agent}": statistics.fmean([episode.length for episode in records]),
        }
        if math.isnan(record.reward):  # an offline epoch is no episode of the environment
            scalars = {}
        self._write_event(record.env_steps, scalars | extra_scalars)

    def _write_event(self, step: int, scalars: Mapping[str, float | None]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items() if value is not None]
        self._writer.write_event(self._event_class(wall_time=time.time(), step=step, summary={"value": values}))
        if time.monotonic() > self._last_flush_time + FLUSH_INTERVAL_SECONDS:
            self._writer.flush()
            self._last_flush_time = time.monotonic()

    def close(self) -> None:
        """Flush and close the event file."""
        self._writer.close()
