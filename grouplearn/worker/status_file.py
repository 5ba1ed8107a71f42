"""Writes a run's status.json: its throughput, the progress of its evaluation, and its ETA."""

import bisect
import functools
import sys
import time
from pathlib import Path

from grouplearn.settings import Condition
from grouplearn.store import layout
from grouplearn.training.evaluation import EvaluationProgress
from grouplearn.training.records import EpisodeRecord
from grouplearn.training.trainer import Trainer
from grouplearn.utils.atomic_io import Json, write_json

STATUS_INTERVAL_SECONDS = 2.0
# The ETA uses this last fraction of the progress, since training slows after the warm-up and as episodes lengthen.
RECENT_FRACTION = 0.25
# An evaluation episode seems stuck once it has this many steps, and this many times the longest training episode's.
STUCK_MIN_STEPS, STUCK_LENGTH_RATIO = 1000, 10


class StatusWriter:
    """Updates a run's status.json at most once every STATUS_INTERVAL_SECONDS."""

    def __init__(self, trainer: Trainer, condition: Condition, run_directory: Path, seconds_resumed: float) -> None:
        """Start timing `trainer`, which trains `condition` in `run_directory`.

        `seconds_resumed` is its training time before this attempt.
        """
        self._trainer, self._condition, self._path = trainer, condition, run_directory / layout.STATUS_FILE
        self._seconds_resumed, self._start_time = seconds_resumed, time.perf_counter()
        self._last_write_time = self._start_time
        self._sampled_steps, self._steps_per_second = trainer.progress.steps, 0.0
        # The fraction of the budget used, and the time, at each write after an episode.
        self._samples = [(trainer.progress.counters.compute_budget_fraction(trainer.budget), self._start_time)]
        self._epsilon: float | None = None
        self._max_episode_length = 0

    @property
    def seconds_elapsed(self) -> float:
        """The wall-clock time of this attempt, evaluation included."""
        return time.perf_counter() - self._start_time

    def record_episode(self, episode: EpisodeRecord) -> bool:
        """Write the status if it is due after the training episode `episode`, and return whether it was."""
        self._epsilon = episode.action_record.epsilon
        self._max_episode_length = max(self._max_episode_length, episode.length)
        now = time.perf_counter()
        if is_due := now >= self._samples[-1][1] + STATUS_INTERVAL_SECONDS:
            progress = self._trainer.progress
            self._steps_per_second = (progress.steps - self._sampled_steps) / (now - self._samples[-1][1])
            self._sampled_steps = progress.steps
            self._samples.append((progress.counters.compute_budget_fraction(self._trainer.budget), now))
            self._write_status(now, self._estimate_seconds_left(now))
        return is_due

    def record_evaluation(self, evaluation: EvaluationProgress) -> None:
        """Write the status if it is due. The evaluator calls this during each episode, with its `evaluation`."""
        if evaluation.step_count >= STUCK_MIN_STEPS and self._is_evaluation_stuck(evaluation):
            _print_stuck_warning()
        now = time.perf_counter()
        if now < max(self._last_write_time, evaluation.started) + STATUS_INTERVAL_SECONDS:
            return
        if evaluation.is_final:
            seconds_left: float | None = self._estimate_final_seconds_left(evaluation, now)
        else:
            seconds_left = self._estimate_seconds_left(now)
        evaluation_status = {
            "is_final": evaluation.is_final,
            "episode_index": evaluation.episode_index,
            "episode_count": evaluation.episode_count,
            "step_count": evaluation.step_count,
        }
        self._write_status(now, seconds_left, evaluation_status)

    def _is_evaluation_stuck(self, evaluation: EvaluationProgress) -> bool:
        """Return whether a greedy episode is far longer than any ε-greedy training episode."""
        only_training_explores = bool(self._epsilon) and not self._condition.eval.epsilon
        return only_training_explores and evaluation.step_count > STUCK_LENGTH_RATIO * self._max_episode_length

    def _estimate_seconds_left(self, now: float) -> float | None:
        """Extrapolate the recent throughput to the end of the run, or return None if there is no progress yet."""
        trainer = self._trainer
        fraction_done = trainer.progress.counters.compute_budget_fraction(trainer.budget)
        window_start = fraction_done - RECENT_FRACTION * (fraction_done - self._samples[0][0])
        index = bisect.bisect_right(self._samples, window_start, key=lambda sample: sample[0])
        earlier_fraction, earlier_time = self._samples[max(0, index - 1)]
        if fraction_done <= earlier_fraction:  # a budget in updates is waiting for the warm-up
            return None
        training_seconds = (now - earlier_time) * max(0.0, 1 - fraction_done) / (fraction_done - earlier_fraction)
        return training_seconds + trainer.evaluator.estimate_final_seconds()

    def _estimate_final_seconds_left(self, evaluation: EvaluationProgress, now: float) -> float:
        """Extrapolate from the episodes that have ended, or from all so far if the current one is longer."""
        elapsed = now - evaluation.started
        including_current = elapsed / (evaluation.episode_index + 1) * evaluation.episode_count
        return max(self._trainer.evaluator.estimate_final_seconds(), including_current) - elapsed

    def _write_status(self, now: float, seconds_left: float | None, evaluation: Json | None = None) -> None:
        progress = self._trainer.progress
        status = {
            "episode": progress.episode,
            "fraction_done": progress.counters.compute_budget_fraction(self._trainer.budget),
            "steps_per_second": self._steps_per_second,
            "recent_reward": progress.history.reward.mean(100),
            "epsilon": self._epsilon,
            "evaluation": evaluation,
            "seconds_resumed": self._seconds_resumed,
            "seconds_elapsed": now - self._start_time,
            "seconds_left": seconds_left,
        }
        self._last_write_time = now
        write_json(self._path, status)


@functools.cache
def _print_stuck_warning() -> None:
    """Print the warning about a stuck evaluation, once per process."""
    print(
        f"A greedy evaluation episode has lasted over {STUCK_LENGTH_RATIO} times as long as any training episode. "
        "If the agent is stuck until the time limit, set eval.epsilon=0.01 or lower env.max_steps.",
        file=sys.stderr,
    )
