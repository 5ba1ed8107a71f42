"""The base class of agents, which schedules gradient updates and target network updates.

Subclasses implement action selection and exploration: see dqn_agent.py, voting.py and sac_agent.py.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from grouplearn.learners.base import Learner, Weights
from grouplearn.replay.batch import Batch
from grouplearn.replay.frame_store import FrameStore
from grouplearn.replay.samplers import Sampler
from grouplearn.settings import AgentSettings
from grouplearn.state import Array, StatefulComponents, StatefulContainer, name_by_index
from grouplearn.training.progress import Progress
from grouplearn.training.records import ActionRecord, UpdateRecord
from grouplearn.training.updates import build_update_function

Action = Any  # an element of the environment's action space, which only agents and policies interpret
Info = dict[str, Any]  # the `info` dict of Gymnasium's `reset` and `step`


class Policy(Protocol):
    """An agent's evaluation policy: greedy apart from `eval.epsilon`, and with no learning."""

    def begin_episode(self, rng: np.random.Generator) -> None:
        """Start an episode, in which any random choice uses `rng`."""

    def select_action(self, obs: Array, info: Info) -> Action:
        """Return the action for `obs`. `info` may contain an action mask."""

    def compute_q_value(self, obs: Array, action: Action) -> float:
        """Return Q(`obs`, `action`), the predicted discounted return."""


class AgentSetup[LearnerT: Learner](NamedTuple):
    """The constructor arguments that all agents have in common."""

    agent_index: int  # in the roster
    name: str
    settings: AgentSettings
    learners: list[LearnerT]  # one, or one per voter in a voting ensemble
    samplers: list[Sampler]  # one per learner, or none if the agent is frozen
    batches: list[Batch]  # one preallocated minibatch per sampler
    frames: FrameStore | None  # None for vector observations


class LatestUpdate(NamedTuple):
    """What one learner's latest update used and computed. The next update overwrites the arrays."""

    batch: Batch
    td_errors: Array
    gradient_norm: float


class Agent(StatefulContainer):
    """One member of the roster, with the settings, learners and replay samplers in `setup`.

    In each episode, the acting agent gets the calls under "Acting", and all trainable agents those under "Learning".
    """

    def __init__[LearnerT: Learner](self, setup: AgentSetup[LearnerT]) -> None:
        self.index, self.name, self.settings = setup.agent_index, setup.name, setup.settings
        self.learners: Sequence[Learner] = setup.learners
        self.samplers, self.batches = setup.samplers, setup.batches
        learner_settings = setup.settings.learner
        self._update_every, self._updates_per_step = learner_settings.update_every, learner_settings.updates_per_step
        self._update_functions = [
            build_update_function(learner, sampler, batch, setup.frames, learner_settings)
            for learner, sampler, batch in zip(self.learners, setup.samplers, setup.batches, strict=False)
        ]
        # In steps. 0 if the target network is updated by episodes, by Polyak averaging or never.
        self._hard_update_interval = learner_settings.target_every if learner_settings.target == "steps" else 0
        self._is_warmed_up = False
        self._episode_update_count = 0  # per learner

    def load_pretrained_weights(self, learner_weights: Sequence[Weights]) -> None:
        """Set the online and target networks from `learner_weights`, which has one entry per learner."""
        for learner, weights in zip(self.learners, learner_weights, strict=True):
            learner.set_weights(weights)
        self._hard_update_targets()

    # --- Acting ---

    def begin_acting(self, progress: Progress, rng: np.random.Generator) -> None:
        """Start an episode as the acting agent. Exploration depends on `progress`, and draws from `rng`."""
        raise NotImplementedError

    def select_action(self, obs: Array, info: Info) -> Action:
        """Return the training action for `obs`, with exploration. `info` may contain an action mask."""
        raise NotImplementedError

    def get_stored_action(self, action: Action) -> Action:
        """Return the replay buffer's representation of `action`, which `select_action` has just returned."""
        return action

    def end_acting(self) -> ActionRecord:
        """End the episode as the acting agent, and return its exploration statistics."""
        raise NotImplementedError

    # --- Learning ---

    def begin_episode(self, progress: Progress) -> None:
        """Start an episode in each sampler, whose schedule may depend on `progress`."""
        for sampler in self.samplers:
            sampler.begin_episode(progress)

    def run_due_updates(self, progress: Progress) -> None:
        """Run the gradient updates and the hard target update that are due at `progress.steps`. Call after each step.

        Each learner samples its own minibatches. Polyak updates are part of the update functions.
        """
        if progress.steps % self._update_every == 0 and (self._is_warmed_up or self._check_warmup()):
            for run_updates in self._update_functions:
                run_updates()
            progress.updates[self.index] += self._updates_per_step
            self._episode_update_count += self._updates_per_step
        if self._hard_update_interval and progress.steps % self._hard_update_interval == 0:
            self._hard_update_targets()

    def end_episode(self, progress: Progress) -> UpdateRecord:
        """Run a hard target update if one is due at `progress.episode`, and return the episode's update metrics.

        Raises `FloatingPointError` if the loss is not finite. Frozen agents get this call too.
        """
        learner_settings = self.settings.learner
        if learner_settings.target == "episodes" and progress.episode % learner_settings.target_every == 0:
            self._hard_update_targets()
        q_sum, loss_sum, update_count = 0.0, 0.0, self._episode_update_count
        for learner in self.learners:
            learner_q_sum, learner_loss_sum = learner.pop_metrics()
            q_sum, loss_sum = q_sum + learner_q_sum, loss_sum + learner_loss_sum
        if not math.isfinite(loss_sum):
            raise FloatingPointError(
                f"The loss of {self.name} is {loss_sum} in episode {progress.episode}. Try a lower learner.lr."
            )
        self._episode_update_count, self._metric_sums = 0, (q_sum, loss_sum)
        return UpdateRecord(progress.updates[self.index] * len(self.learners), *self.compute_metric_means(update_count))

    def compute_metric_means(self, update_count: int) -> tuple[float | None, float | None]:
        """Return the mean Q-value and loss of the episode that has ended, for `update_count` updates per learner."""
        (q_sum, loss_sum), count = self._metric_sums, update_count * len(self.learners)
        return (q_sum / count, loss_sum / count) if count else (None, None)

    def list_latest_updates(self) -> list[LatestUpdate]:
        """Return the data of each learner's latest update."""
        return [
            LatestUpdate(batch, learner.get_td_errors()[: len(batch.rows)], learner.get_gradient_norm())
            for learner, batch in zip(self.learners, self.batches, strict=True)
        ]

    def get_stateful_components(self) -> StatefulComponents:
        """Return the learners and the samplers."""
        return name_by_index("learner", self.learners) | name_by_index("sampler", self.samplers)

    def _check_warmup(self) -> bool:
        """Return whether every sampler has at least `replay.warmup` transitions, and cache the result."""
        self._is_warmed_up = all(sampler.available() >= self.settings.replay.warmup for sampler in self.samplers)
        return self._is_warmed_up

    def _hard_update_targets(self) -> None:
        """Copy each online network to its target network."""
        for learner in self.learners:
            learner.sync_target()
