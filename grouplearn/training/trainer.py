"""The training loop. Solo, group, class-specific and simultaneous runs differ only in their `AgentGroup`."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from grouplearn.envs.base import AGENT_RETURNS_KEY, TD_TERMINAL_KEY, UNWRAPPED_RETURN_KEY, Env, EnvMonitor
from grouplearn.settings import Budget
from grouplearn.state import StatefulComponents, StatefulContainer
from grouplearn.training.callbacks import CallbackRunner
from grouplearn.training.diagnostics import Diagnostics
from grouplearn.training.evaluation import Evaluator
from grouplearn.training.group import AgentGroup
from grouplearn.training.metrics import MetricCollector
from grouplearn.training.observation_sampler import ObservationSampler
from grouplearn.training.progress import Progress
from grouplearn.training.records import EpisodeRecord, EvaluationRecord
from grouplearn.training.simultaneous.group import SimultaneousGroup
from grouplearn.training.stop_criteria import StopCriterion

# A run whose only budget is `train.max_updates` fails if it takes this many steps past the warm-up with no update.
MAX_STEPS_WITHOUT_UPDATE = 1_000_000


class StepObserver(Protocol):
    """Reads the run after the updates of the steps that it chooses, and changes nothing."""

    def get_next_step(self) -> int:
        """Return the next value of `progress.steps` at which `observe_step` must be called."""

    def observe_step(self) -> None:
        """Do the work that is due at the current step. It may also be called at other steps."""


@dataclass
class Trainer(StatefulContainer):
    """Trains the agents of `group` in `env` until `budget` is exhausted. `factory.build_trainer` creates it."""

    env: Env
    group: AgentGroup
    progress: Progress
    budget: Budget
    evaluator: Evaluator
    stop_criterion: StopCriterion | None
    observation_sampler: ObservationSampler | None  # None for image observations
    determinism_check: EnvMonitor | None  # only for third-party and plug-in environments
    reset_rng: np.random.Generator  # draws the seed of each `env.reset`
    metrics: MetricCollector
    diagnostics: Diagnostics | None = None
    callback_runner: CallbackRunner | None = None
    step_observers: list[StepObserver] = field(default_factory=list)
    plugins: Any = None  # the `PluginState` that checkpoints the attributes of plug-ins, if the run has any
    cpu_seconds: float = 0.0  # CPU time of training episodes. Not in `state()`, which must be deterministic

    def run_training(self) -> Iterator[tuple[EpisodeRecord, list[EvaluationRecord]]]:
        """Train until the run ends, and yield the record of each episode with those of the evaluations after it.

        At each yield, `state()` is a complete checkpoint from which the run can resume.
        """
        progress, budget, evaluator = self.progress, self.budget, self.evaluator
        while not progress.counters.should_stop(budget):
            if self.determinism_check:
                self.determinism_check.check_if_due(progress.episode)
            start_time = time.process_time()
            episode, evaluations = self.run_training_episode(), []
            self.cpu_seconds += time.process_time() - start_time
            if self.callback_runner:
                self.callback_runner.report_episode(episode)
            if episode.complete:
                if self.stop_criterion and progress.solved_at is None and self.stop_criterion(progress, evaluator):
                    progress.solved_at = progress.episode
                evaluations = evaluator.run_periodic_evaluation(progress, episode.length)
                if evaluations and self.diagnostics:
                    self.diagnostics.observe_evaluations(evaluations)
                if evaluations and self.callback_runner:
                    self.callback_runner.report_evaluations(evaluations)
            if not (budget.episodes or budget.max_steps or progress.total_updates):
                self._check_update_starvation()
            yield episode, evaluations
        if self.determinism_check:
            self.determinism_check.check_determinism()

    def run_final_evaluation(self) -> list[EvaluationRecord]:
        """Evaluate the agents for their scores, report that to the callback, and return the episodes' records."""
        evaluations = self.evaluator.run_final_evaluation(self.progress)
        if self.callback_runner:
            self.callback_runner.report_evaluations(evaluations)
        return evaluations

    def run_training_episode(self) -> EpisodeRecord:
        """Run one episode and return its record. Every trainable agent updates after each step, whoever acted."""
        env, group, progress, observation_sampler = self.env, self.group, self.progress, self.observation_sampler
        max_steps, max_updates = self.budget.max_steps, self.budget.max_updates
        acting_agent = group.begin_episode(progress)
        acting_indices, start_step = group.acting_indices, progress.steps
        obs, info = env.reset(seed=int(self.reset_rng.integers(2**31)))
        episode_return, done = 0.0, False
        observed_step = self._get_next_observed_step() if self.step_observers else 0
        reward: Any  # Gymnasium only guarantees `SupportsFloat`
        while not done:
            # Act.
            action = acting_agent.select_action(obs, info)
            next_obs, reward, terminated, truncated, info = env.step(action)
            progress.steps += 1
            for index in acting_indices:
                progress.own_steps[index] += 1
            done = terminated or truncated or progress.steps == max_steps

            # Store the transition.
            if info and info.get(TD_TERMINAL_KEY):
                # A lost life, for example, is terminal for TD targets and n-step returns, but the episode continues.
                group.store_transition(obs, action, reward, next_obs, terminated=True, done=True)
            else:
                group.store_transition(obs, action, reward, next_obs, terminated, done)

            # Learn.
            for agent in group.trainable_agents:
                agent.run_due_updates(progress)
            if observed_step and progress.steps == observed_step:
                observed_step = self.notify_step_observers()
            if max_updates and progress.total_updates >= max_updates:
                done = True

            episode_return += reward
            if observation_sampler:
                observation_sampler.add_observation(obs)
            obs = next_obs

        episode_length = progress.steps - start_step
        episode_return = float(info.get(UNWRAPPED_RETURN_KEY, episode_return))  # before any reward wrapper
        agent_returns = info[AGENT_RETURNS_KEY] if isinstance(group, SimultaneousGroup) else []
        progress.end_episode(episode_length, episode_return, bool(info.get("won", False)), agent_returns)
        if observation_sampler:
            observation_sampler.subsample_pending()
        return EpisodeRecord(
            episode=progress.episode,
            agent=acting_agent.name,
            length=episode_length,
            reward=episode_return,
            env_steps=progress.steps,
            own_steps=progress.steps if agent_returns else progress.own_steps[progress.actor],
            complete=bool(terminated or truncated),
            outcomes=[float(info[key]) for key in self.evaluator.outcome_keys],
            action_record=acting_agent.end_acting(),
            update_records=group.end_episode(progress),
            agent_returns=agent_returns,
        )

    def notify_step_observers(self) -> int:
        """Let each step observer do its work for the current step, and return the next step that one has chosen."""
        for observer in self.step_observers:
            observer.observe_step()
        return self._get_next_observed_step()

    def _get_next_observed_step(self) -> int:
        return min([observer.get_next_step() for observer in self.step_observers])

    def get_stateful_components(self) -> StatefulComponents:
        """Return every component of the run that has state between episodes, by checkpoint key."""
        return {
            "team": self.group,
            "progress": self.progress,
            "solved": self.stop_criterion,
            "visited": self.observation_sampler,
            "recheck": self.determinism_check,
            "resets": self.reset_rng,
            "diagnostics": self.diagnostics,
            "callback": self.callback_runner,
            "plugins": self.plugins,  # loaded last, because plug-ins may refer to objects that the others restore
        }

    def _check_update_starvation(self) -> None:
        """Raise if updates have not started long after the warm-up, since the run would otherwise never end.

        A selector or a sharing rule can leave the replay buffers of all trainable agents empty.
        """
        warmup_steps = sum(agent.settings.replay.warmup for agent in self.group.agents)
        if self.progress.steps > warmup_steps + MAX_STEPS_WITHOUT_UPDATE:
            raise RuntimeError(
                f"No agent has updated in {self.progress.steps:,} steps, so train.max_updates="
                f"{self.budget.max_updates} is unreachable. No trainable agent's replay buffer has reached "
                "replay.warmup transitions. Check the selector and the sharing rule."
            )
