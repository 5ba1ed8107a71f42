"""Decides when a run writes its final checkpoint, and restores a trainer from a checkpoint.

The final checkpoint is the one that a finished run keeps, so that a run with a larger budget can extend it.
"""

import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from grouplearn.settings import RunConfig
from grouplearn.state import State
from grouplearn.store import checkpoint, layout
from grouplearn.store.csv_logger import CsvLogger
from grouplearn.store.integrity import FileDigest
from grouplearn.store.migrations import upgrade_checkpoint
from grouplearn.training.progress import Progress
from grouplearn.training.trainer import Trainer

MIN_FINAL_CHECKPOINT_SECONDS = 60  # the training time from which keep_state=auto keeps a final checkpoint
# Checkpoints start when the remaining budget is this many times the longest episode so far.
LOOKAHEAD_EPISODE_COUNT = 4


class FinalCheckpointPolicy:
    """Schedules the checkpoints near the end of the run with `config` and `progress`.

    A budget in steps or updates truncates the last episode, and a checkpoint can only be written between episodes. The
    final checkpoint must therefore precede the last episode, which is not known in advance. So near the end, the run
    writes a checkpoint each time that the remaining budget has halved. An extended run then repeats less than twice the
    length of the truncated episode.
    """

    def __init__(self, config: RunConfig, progress: Progress) -> None:
        self._keep_state, self._progress, self._budget = config.execution.keep_state, progress, config.condition.train
        self._truncating_budget = replace(self._budget, episodes=None)
        self._remaining_fraction = self._compute_remaining_fraction()
        self._max_episode_fraction, self._remaining_at_last_save = 0.0, float("inf")

    def should_keep_checkpoint(self, train_seconds: float) -> bool:
        """Return whether a run that has trained for `train_seconds` keeps a final checkpoint."""
        if self._keep_state != "auto":  # even a checkpoint that cannot be extended serves `load_replay`
            return self._keep_state
        # If training depended on the budget, no other budget reaches these states.
        return train_seconds >= MIN_FINAL_CHECKPOINT_SECONDS and not self._progress.used_budget

    def should_save_checkpoint(self, train_seconds: float) -> bool:
        """Return whether to write a checkpoint now, after `train_seconds` of training.

        Call this after each episode that the budget did not truncate.
        """
        previous_fraction, self._remaining_fraction = self._remaining_fraction, self._compute_remaining_fraction()
        self._max_episode_fraction = max(self._max_episode_fraction, previous_fraction - self._remaining_fraction)
        if not self.should_keep_checkpoint(train_seconds):
            return False
        if self._remaining_fraction <= min(
            LOOKAHEAD_EPISODE_COUNT * self._max_episode_fraction, self._remaining_at_last_save / 2
        ):
            self._remaining_at_last_save = self._remaining_fraction
            return True
        return self._progress.counters.should_stop(self._budget)

    def _compute_remaining_fraction(self) -> float:
        return 1 - self._progress.counters.compute_budget_fraction(self._truncating_budget)


class ResumePoint(NamedTuple):
    """Describes the checkpoint that a trainer was restored from."""

    source_run: Path | None  # the directory of the checkpoint, or None if the run trains from scratch
    log_digests: dict[str, FileDigest]  # the size and CRC of each log at the checkpoint
    train_seconds: float  # the training time up to the checkpoint
    snapshot_checksums: dict[str, int]  # of the weight snapshots up to the checkpoint, by step


def resume_trainer(trainer: Trainer, run_directory: Path, source_run: Path | None) -> ResumePoint:
    """Restore `trainer` from the checkpoint in `run_directory` or, if there is none, from that of `source_run`.

    `source_run` is a run with a smaller budget, whose logs are copied to `run_directory`. If the checkpoint is
    unusable, this prints why and leaves `trainer` to train from scratch.
    """
    checkpoint_path = run_directory / layout.CHECKPOINT_FILE
    if checkpoint_path.exists():
        try:
            state, log_digests = _read_checkpoint(checkpoint_path, trainer)
        except layout.UnreadableRunError as error:
            corrupt_path = checkpoint_path.replace(checkpoint_path.with_suffix(".damaged"))
            print(f"{error} The run restarts, and the checkpoint is kept as {corrupt_path.name}.", file=sys.stderr)
        else:
            return _restore_trainer(trainer, state, run_directory, log_digests)
    elif source_run:
        try:
            state, log_digests = _read_checkpoint(checkpoint.find_checkpoint_path(source_run), trainer)
            # The source run may have trained further since the sweep was planned.
            if not checkpoint.is_compatible_with_budget(state, trainer.budget):
                raise layout.UnreadableRunError(f"{source_run} has exceeded this run's budget.")
        except (layout.UnreadableRunError, FileNotFoundError) as error:
            print(f"{run_directory} trains from the start. {error}", file=sys.stderr)
        else:
            for name in log_digests:
                shutil.copyfile(source_run / name, run_directory / name)
            return _restore_trainer(trainer, state, source_run, log_digests)
    return ResumePoint(None, {}, 0.0, {})


def _read_checkpoint(file: Path, trainer: Trainer) -> tuple[State, dict[str, FileDigest]]:
    """Return the state in `file` and the digests of its logs. Raise UnreadableRunError if `trainer` cannot use it."""
    state = upgrade_checkpoint(checkpoint.load_checkpoint(file))
    if trainer.plugins and (names := trainer.plugins.find_unsaved_plugins(state["trainer"])):
        raise layout.UnreadableRunError(f"{file} is from a version that did not save the state of {', '.join(names)}.")
    return state, CsvLogger.verify_logs(file.parent, state["log"], state.get("log_crc32", {}))


def _restore_trainer(
    trainer: Trainer, state: State, source_run: Path, log_digests: dict[str, FileDigest]
) -> ResumePoint:
    trainer.load(state["trainer"])
    trainer.cpu_seconds = state["cpu_seconds"]
    return ResumePoint(source_run, log_digests, state["seconds"], state.get("snapshots", {}))
