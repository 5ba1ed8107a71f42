"""Callbacks: user code that runs between episodes, to log metrics or to change the agents."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from grouplearn.state import State, StatefulComponents, StatefulContainer, name_by_index
from grouplearn.training.agent_handle import AgentHandle
from grouplearn.training.progress import Progress
from grouplearn.training.records import ActionRecord, EpisodeRecord, EvaluationRecord, UpdateRecord
from grouplearn.utils.errors import build_unknown_name_error

HOOK_NAMES = ("on_episode_end", "on_evaluation_end")


@dataclass(eq=False)
class CallbackContext:
    """The argument of a callback's methods."""

    progress: Progress
    """The run's counters and episode statistics."""
    agents: dict[str, AgentHandle]
    """The agents by name, in roster order."""
    rng: np.random.Generator
    """A generator for the callback alone. It is seeded from the run's seed, and checkpointed."""
    log_metric: Callable[..., None]
    """`log_metric(name, value, agent=None)` records a number at the current step, for one agent or for the run."""
    run_directory: Path = Path()
    """The directory that the run is writing to."""
    episode: EpisodeRecord | None = None
    """The latest training episode."""
    evaluations: list[EvaluationRecord] = field(default_factory=list)
    """In `on_evaluation_end`, one record per evaluation episode. Otherwise empty."""


class Callback:
    """The base class of callbacks. Its attributes are checkpointed, as those of any plug-in are."""

    def on_episode_end(self, context: CallbackContext) -> None:
        """Run after each training episode, `context.episode`, and before any evaluation that follows it."""

    def on_evaluation_end(self, context: CallbackContext) -> None:
        """Run after each periodic evaluation and after the final one. `context.evaluations` has their episodes."""


class CallbackError(RuntimeError):
    """A callback raised an exception, which is the cause of this one."""


def validate_callback_class(target: Any) -> None:
    """Raise TypeError unless `target` is a subclass of `Callback`, and UsageError if it has a misspelled hook."""
    if not (isinstance(target, type) and issubclass(target, Callback)):
        raise TypeError("a callback must be a subclass of grouplearn.Callback")
    for name in dir(target):
        if name.startswith("on_") and name not in HOOK_NAMES and callable(getattr(target, name)):
            raise build_unknown_name_error("callback method", name, HOOK_NAMES)


@dataclass
class CallbackRunner(StatefulContainer):
    """Calls the methods of `callback` with `context`, and checkpoints both."""

    callback: Callback
    context: CallbackContext

    def report_episode(self, episode: EpisodeRecord) -> None:
        """Call `on_episode_end` for the training episode `episode`."""
        self.context.episode, self.context.evaluations = episode, []
        self._call_hook("on_episode_end")

    def report_evaluations(self, evaluations: list[EvaluationRecord]) -> None:
        """Call `on_evaluation_end` for `evaluations`, the episodes of one evaluation."""
        self.context.evaluations = list(evaluations)
        if evaluations[0].final:
            for agent in self.context.agents.values():
                agent.lock_weights()
        self._call_hook("on_evaluation_end")

    def _call_hook(self, name: str) -> None:
        try:
            getattr(self.callback, name)(self.context)
        except Exception as error:
            location = f"{type(self.callback).__name__}.{name} failed after episode {self.context.progress.episode}"
            # With this traceback, the run's error message gives the line in the user's code.
            raise CallbackError(f"{location}: {type(error).__name__}: {error}").with_traceback(
                error.__traceback__
            ) from error

    def state(self) -> State:
        """Return the checkpoint state, with the latest episode for a run that resumes at its final evaluation."""
        return super().state() | {"episode": self.context.episode}

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`."""
        state = dict(state)
        episode = EpisodeRecord(*state.pop("episode"))
        self.context.episode = episode._replace(
            action_record=ActionRecord(*episode.action_record),
            update_records=[UpdateRecord(*record) for record in episode.update_records],
        )
        super().load(state)

    def get_stateful_components(self) -> StatefulComponents:
        """Return the callback, and the context with its parts, to which the callback may keep references."""
        context = self.context
        components = {"callback": self.callback, "context": context, "rng": context.rng}
        return components | name_by_index("agent", list(context.agents.values()))
