"""Builds one run, trains it and writes its files: logs, checkpoints, weights, samples and results.

A run's fingerprint covers this module and all that it imports.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import cast

import safetensors.numpy

from grouplearn.envs.base import Spaces
from grouplearn.learners.base import Weights
from grouplearn.learners.factory import DevicePlacement
from grouplearn.settings import RunConfig
from grouplearn.store import checkpoint, integrity, layout
from grouplearn.store.csv_logger import CsvLogger
from grouplearn.store.layout import AgentResult, RunResult
from grouplearn.store.snapshots import SnapshotWriter, delete_snapshots
from grouplearn.training.factory import build_trainer
from grouplearn.training.records import EvaluationRecord
from grouplearn.training.trainer import Trainer
from grouplearn.utils.atomic_io import sync_path
from grouplearn.worker.checkpointing import FinalCheckpointPolicy, ResumePoint, resume_trainer
from grouplearn.worker.run_results import build_agent_results, collect_final_weights, collect_samples, collect_weights
from grouplearn.worker.signals import DeferredSignals
from grouplearn.worker.status_file import StatusWriter
from grouplearn.worker.tensorboard_logger import TensorBoardLogger
from grouplearn.worker.variant_evaluation import evaluate_variants

# These determine the checkpoint interval, unless `checkpoint_seconds` is set.
MIN_CHECKPOINT_INTERVAL_SECONDS, MAX_CHECKPOINT_TIME_FRACTION = 60.0, 0.01


def train_run(
    config: RunConfig,
    placement: DevicePlacement,
    pretrained_weights: dict[str, list[Weights]],
    run_directory: Path,
    source_run: Path | None,
    write_metadata: Callable[[Trainer, Path | None], None],
    status_directory: Path,
) -> float:
    """Train one run to its end, and return the seconds spent on training and evaluation, without start-up.

    Args:
        config: The run's condition, seed and execution settings.
        placement: The backend and device to train on.
        pretrained_weights: The initial weights of each pretrained agent, by agent name.
        run_directory: The directory to write to. A checkpoint in it is resumed.
        source_run: A run with a smaller budget to extend, if `run_directory` has no checkpoint.
        write_metadata: Writes run.json, given the trainer and the directory that it was restored from, if any. It is
            called again with each checkpoint, since the run may have read more input files.
        status_directory: The directory of status.json, which the progress bar reads.
    """
    trainer = build_trainer(config, placement, pretrained_weights)
    with closing(trainer.env), closing(trainer.evaluator.env):
        resume_point = resume_trainer(trainer, run_directory, source_run)
        write_metadata(trainer, resume_point.source_run)
        return _TrainingSession(
            trainer, run_directory, config, resume_point, partial(write_metadata, trainer, resume_point.source_run)
        ).run_training(status_directory)


class _TrainingSession:
    """One process's attempt at a run: from its start or a checkpoint, to its end or a stop signal."""

    def __init__(
        self,
        trainer: Trainer,
        run_directory: Path,
        config: RunConfig,
        resume_point: ResumePoint,
        write_metadata: Callable[[], None],
    ) -> None:
        self._trainer, self._run_directory, self._config = trainer, run_directory, config
        self._resume_point, self._write_metadata = resume_point, write_metadata
        self._final_checkpoint_policy = FinalCheckpointPolicy(config, trainer.progress)
        self._checkpoint_path = run_directory / layout.CHECKPOINT_FILE
        self._snapshot_writer: SnapshotWriter | None = None

    def _start_snapshots(self) -> None:
        """Delete the snapshots from after the resumed checkpoint, and have the trainer write those that are due."""
        trainer, resume_point = self._trainer, self._resume_point
        delete_snapshots(self._run_directory, resume_point.snapshot_checksums)
        if interval := self._config.execution.snapshot_every_steps:
            get_weights = partial(collect_weights, trainer.group.agents)
            self._snapshot_writer = SnapshotWriter(self._run_directory, interval, trainer.progress, get_weights)
            self._snapshot_writer.start_writing(resume_point.source_run, resume_point.snapshot_checksums)
            trainer.step_observers.append(self._snapshot_writer)

    def _write_metrics(self, loggers: list[CsvLogger | TensorBoardLogger]) -> None:
        if records := self._trainer.metrics.pop_records():
            for logger in loggers:
                logger.write_metrics(records)

    def run_training(self, status_directory: Path) -> float:
        """Train, run the final evaluation and write the results. Return the elapsed seconds.

        The progress is reported in `status_directory`.
        """
        self._start_snapshots()
        if self._trainer.callback_runner:
            self._trainer.callback_runner.context.run_directory = self._run_directory
        trainer, agent_names = self._trainer, self._trainer.progress.agents
        with ExitStack() as stack:
            signals = stack.enter_context(DeferredSignals())
            spaces = Spaces.from_env(trainer.env)
            csv_logger = CsvLogger(
                self._run_directory,
                agent_names,
                spaces,
                trainer.evaluator.outcome_keys,
                self._resume_point.log_digests,
            )
            stack.callback(csv_logger.close)
            loggers: list[CsvLogger | TensorBoardLogger] = [csv_logger]
            if self._config.execution.tensorboard:
                tensorboard_logger = TensorBoardLogger(self._run_directory, agent_names, trainer.progress.steps)
                loggers.append(stack.enter_context(closing(tensorboard_logger)))
            self._start_time = time.perf_counter()
            status_writer = StatusWriter(
                trainer, self._config.condition, status_directory, self._resume_point.train_seconds
            )
            trainer.evaluator.on_progress = status_writer.record_evaluation
            # Break the reference cycle afterward, or it would retain the replay buffers.
            stack.callback(setattr, trainer.evaluator, "on_progress", None)
            next_checkpoint_time = self._start_time + self._compute_checkpoint_interval(0)
            for episode, evaluations in trainer.run_training():
                for logger in loggers:
                    logger.write_episode(episode)
                    logger.write_evaluations(evaluations)
                self._write_metrics(loggers)
                csv_logger.write_time(episode.episode, trainer.cpu_seconds)
                now = time.perf_counter()
                # An episode that the budget truncated is the last, and no run with a larger budget reaches its end
                # state. So the run finishes without a checkpoint of that state.
                if episode.complete and (
                    self._final_checkpoint_policy.should_save_checkpoint(self._get_train_seconds())
                    or signals.pending
                    or now >= next_checkpoint_time
                ):
                    self._save_checkpoint(csv_logger)
                    next_checkpoint_time = time.perf_counter() + self._compute_checkpoint_interval(
                        time.perf_counter() - now
                    )
                    signals.deliver_pending()
                if status_writer.record_episode(episode):
                    csv_logger.flush()
            csv_logger.flush()
            evaluations = trainer.run_final_evaluation()
            for logger in loggers:
                logger.write_evaluations(evaluations)
            self._write_metrics(loggers)
            self._finish_run(evaluations, csv_logger)
            return status_writer.seconds_elapsed

    def _save_checkpoint(self, csv_logger: CsvLogger) -> None:
        self._write_metadata()
        log_digests, progress = csv_logger.sync_to_disk(), self._trainer.progress
        counters = progress.counters
        state = {
            "format": layout.FORMAT_VERSION,
            "trainer": self._trainer.state(),
            "position": {
                "episodes": counters.episodes,
                "steps": counters.steps,
                "updates": counters.updates,
                "solved_at": counters.solved_at,
            },
            "used_budget": progress.used_budget,
            "log": {name: digest.size for name, digest in log_digests.items()},
            "log_crc32": {name: digest.crc32 for name, digest in log_digests.items()},
            "seconds": self._get_train_seconds(),
            "cpu_seconds": self._trainer.cpu_seconds,
        }
        if self._snapshot_writer:
            state["snapshots"] = self._snapshot_writer.sync_to_disk()
        sync_path(self._run_directory / layout.RUN_FILE)
        checkpoint.save_checkpoint(self._checkpoint_path, state)

    def _compute_checkpoint_interval(self, write_seconds: float) -> float:
        """Return the seconds until the next checkpoint, given that writing the last one took `write_seconds`."""
        interval = self._config.execution.checkpoint_seconds
        if interval is not None:
            return interval
        return max(MIN_CHECKPOINT_INTERVAL_SECONDS, write_seconds / MAX_CHECKPOINT_TIME_FRACTION)

    def _get_train_seconds(self) -> float:
        """Return the training time of all attempts at this run, without evaluation."""
        return (
            self._resume_point.train_seconds
            + time.perf_counter()
            - self._start_time
            - self._trainer.evaluator.elapsed_seconds
        )

    def _finish_run(self, evaluations: list[EvaluationRecord], csv_logger: CsvLogger) -> None:
        """Write the final checkpoint, weights, samples and result.json, and delete the files of an unfinished run."""
        trainer, run_directory, train_seconds = self._trainer, self._run_directory, self._get_train_seconds()
        tensors_by_file = {
            layout.WEIGHTS_FILE: collect_final_weights(trainer),
            layout.SAMPLES_FILE: collect_samples(trainer, evaluations),
        }
        csv_logger.flush()
        variant_scores = evaluate_variants(trainer, self._config, run_directory)  # after the weights are collected
        self._write_metadata()
        if self._final_checkpoint_policy.should_keep_checkpoint(train_seconds) and self._checkpoint_path.exists():
            checkpoint.write_final_checkpoint(run_directory)
        for name, tensors in tensors_by_file.items():
            (run_directory / name).write_bytes(safetensors.numpy.save(tensors))
        progress = trainer.progress
        measure = self._config.condition.eval.measure
        result: RunResult = {
            "format": layout.FORMAT_VERSION,
            "run": {
                "episodes": progress.episode,
                "env_steps": progress.steps,
                "total_updates": progress.total_updates,
                "solved_at": progress.solved_at,
                "train_seconds": train_seconds,
                "cpu_seconds": None if math.isnan(trainer.cpu_seconds) else round(trainer.cpu_seconds, 6),
            },
            "agents": build_agent_results(
                trainer,
                measure,
                evaluations,
                tensors_by_file[layout.WEIGHTS_FILE],
                tensors_by_file[layout.SAMPLES_FILE],
            ),
            "used_budget": progress.used_budget,
            "wall_seconds": train_seconds + trainer.evaluator.elapsed_seconds,
        }
        for agent_result in result["agents"]:
            agent_result.update(cast(AgentResult, variant_scores[agent_result["agent"]]))
        if self._snapshot_writer:
            result["snapshots"] = self._snapshot_writer.sync_to_disk()
        # The result must reach the disk before the checkpoint, or the source run, is deleted. Other runs are short.
        integrity.write_result(
            run_directory, result, durable=self._checkpoint_path.exists() or self._resume_point.source_run is not None
        )
        for name in (layout.CHECKPOINT_FILE, f"{layout.CHECKPOINT_FILE}.partial", layout.STATUS_FILE):
            (run_directory / name).unlink(missing_ok=True)
