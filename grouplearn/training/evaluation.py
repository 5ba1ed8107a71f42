"""Evaluation episodes. They run between training episodes with separate random generators, so training is unchanged."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from grouplearn.envs.base import TD_TERMINAL_KEY, UNWRAPPED_RETURN_KEY, Env
from grouplearn.settings import EvaluationSettings
from grouplearn.state import Array
from grouplearn.training.agent import Action, Info, Policy
from grouplearn.training.progress import Progress
from grouplearn.training.records import EvaluationRecord
from grouplearn.utils.seeding import make_rng

OVERESTIMATION_EPISODE_COUNT = 3  # final evaluation episodes per agent in which the overestimation bias is measured
# In a truncated episode, a step's return counts as known only if the discount on the missing rewards is below this.
MAX_TRUNCATED_WEIGHT = 0.01
PROGRESS_INTERVAL_STEPS = 32  # steps between two progress callbacks

StepCallback = Callable[[Array, Action], None]


@dataclass
class EvaluationEpisode:
    """The result of one rollout."""

    rewards: list[float]  # after reward wrappers, as in training
    is_terminated: bool  # False if the episode was truncated
    info: Info  # of the last step
    terminal_steps: set[int] = field(default_factory=set)  # indices of steps that are terminal only for TD targets
    last_obs: Any = None

    @property
    def unwrapped_return(self) -> float:
        """The episode return before any of the user's wrappers."""
        return float(self.info.get(UNWRAPPED_RETURN_KEY, sum(self.rewards)))


class EvaluationProgress(NamedTuple):
    """The progress of one evaluation, which covers all agents."""

    is_final: bool
    started: float  # the start time, from `time.perf_counter`
    episode_index: int
    episode_count: int
    step_count: int = 0  # of the current episode


def run_episode(
    env: Env,
    policy: Policy,
    rng: np.random.Generator,
    options: dict[str, Any] | None = None,
    on_action: StepCallback | None = None,
    on_steps: Callable[[int], None] | None = None,
) -> EvaluationEpisode:
    """Roll out `policy` in `env` for one episode.

    Args:
        rng: The source of the reset seed and of the policy's random choices.
        options: The options of `env.reset`.
        on_action: Called before each step with the observation and the selected action.
        on_steps: Called with the episode's step count, at step 0 and every `PROGRESS_INTERVAL_STEPS` steps.
    """
    obs, info = env.reset(seed=int(rng.integers(2**31)), options=options)
    policy.begin_episode(rng)
    rewards: list[Any] = []
    terminal_steps = set()
    terminated = truncated = False
    while not (terminated or truncated):
        if on_steps and not len(rewards) % PROGRESS_INTERVAL_STEPS:
            on_steps(len(rewards))
        action = policy.select_action(obs, info)
        if on_action:
            on_action(obs, action)
        obs, reward, terminated, truncated, info = env.step(action)
        if info.get(TD_TERMINAL_KEY):
            terminal_steps.add(len(rewards))
        rewards.append(reward)
    return EvaluationEpisode(rewards, terminated, info, terminal_steps, obs)


def compute_overestimation_bias(q_values: list[float], episode: EvaluationEpisode, gamma: float) -> list[float]:
    """Return each step's entry in `q_values` minus its return in `episode`, discounted by `gamma`.

    The last steps of a truncated episode are excluded, because their returns are unknown.
    """
    biases, discounted_return = [], 0.0
    truncated_weight = 0.0 if episode.is_terminated else 1.0  # the discount on the rewards after the truncation
    for index, (q_value, reward) in reversed(list(enumerate(zip(q_values, episode.rewards, strict=True)))):
        if index in episode.terminal_steps:
            discounted_return = truncated_weight = 0.0
        discounted_return, truncated_weight = reward + gamma * discounted_return, truncated_weight * gamma
        if truncated_weight < MAX_TRUNCATED_WEIGHT:
            biases.append(q_value - discounted_return)
    return biases[::-1]


class Evaluator:
    """Runs the periodic and final evaluations of a run in `env`.

    Args:
        policies: The evaluation policy of each agent.
        gammas: The discount factor of each agent whose Q-values predict its return, by agent index.
        settings: The frequency and size of evaluations.
        outcome_keys: The keys to record from the last `info` of each episode.
        seed: The run's seed.
    """

    def __init__(
        self,
        env: Env,
        policies: list[Policy],
        gammas: dict[int, float],
        settings: EvaluationSettings,
        outcome_keys: tuple[str, ...],
        seed: int,
    ) -> None:
        self.env, self.policies, self.outcome_keys = env, policies, outcome_keys
        self._gammas, self._settings, self._seed = gammas, settings, seed
        self.elapsed_seconds = 0.0  # wall time of all evaluations, which does not count as training time
        self.on_progress: Callable[[EvaluationProgress], None] | None = None
        self.periodic_bias_agents: set[int] = set()  # indices of agents whose periodic evaluations measure the bias
        self._latest_episode_seconds = 0.0  # the mean over the latest evaluation

    def estimate_final_seconds(self) -> float:
        """Return the expected duration of the final evaluation, from the mean episode duration of the latest one."""
        env_count = 1 + len(self._settings.env_overrides)
        return self._latest_episode_seconds * self._settings.episodes * len(self.policies) * env_count

    def run_periodic_evaluation(self, progress: Progress, episode_length: int) -> list[EvaluationRecord]:
        """Evaluate each agent for one episode if that is due, and otherwise return an empty list.

        It is due if the latest training episode, of `episode_length` steps, took `progress` to a multiple of
        `eval.every` episodes, or to or past a multiple of `eval.every_steps` steps.
        """
        episode_interval, step_interval = self._settings.every, self._settings.every_steps
        is_due_by_episodes = episode_interval and progress.episode % episode_interval == 0
        is_due_by_steps = step_interval and progress.steps % step_interval < episode_length
        if is_due_by_episodes or is_due_by_steps:
            return list(self._evaluate_agents(self.env, progress, episodes_per_agent=1, is_final=False))
        return []

    def run_final_evaluation(self, progress: Progress) -> list[EvaluationRecord]:
        """Evaluate each agent for `eval.episodes` episodes, which give its score. `progress` labels the records."""
        return list(self._evaluate_agents(self.env, progress, self._settings.episodes, is_final=True))

    def run_variant_evaluation(self, env: Env, progress: Progress) -> list[EvaluationRecord]:
        """Repeat the final evaluation, with the same seeds, in the variant `env`. `progress` labels the records."""
        return list(self._evaluate_agents(env, progress, self._settings.episodes, is_final=True))

    def wins_everywhere(self, progress: Progress) -> bool:
        """Return whether every policy wins from each of the environment's `starts`. `progress` selects the seeds."""
        start_time, rng = time.perf_counter(), make_rng(self._seed, "solved", progress.episode)
        start_states = self.env.get_wrapper_attr("starts")
        has_won_all = all(
            run_episode(self.env, policy, rng, {"start": start_state}).info["won"]
            for policy in self.policies
            for start_state in start_states
        )
        self.elapsed_seconds += time.perf_counter() - start_time
        return has_won_all

    def _evaluate_agents(
        self, env: Env, progress: Progress, episodes_per_agent: int, is_final: bool
    ) -> Iterator[EvaluationRecord]:
        evaluation_start_time, episode_count = time.perf_counter(), episodes_per_agent * len(self.policies)
        for policy_index in range(len(self.policies)):
            # The final evaluation has its own seeds, so it does not depend on the periodic evaluations.
            rng = make_rng(self._seed, "final") if is_final else make_rng(self._seed, "evaluation", progress.episode)
            for agent_episode_index in range(episodes_per_agent):
                start_time = time.perf_counter()
                episode_index = policy_index * episodes_per_agent + agent_episode_index
                evaluation_progress = EvaluationProgress(is_final, evaluation_start_time, episode_index, episode_count)
                on_steps = partial(self._report_progress, evaluation_progress)
                bias_indices = set(self._gammas) if is_final else self.periodic_bias_agents & self._gammas.keys()
                if env is not self.env or agent_episode_index >= OVERESTIMATION_EPISODE_COUNT:
                    bias_indices = set()
                records = self._evaluate_episode(env, progress, policy_index, rng, is_final, bias_indices, on_steps)
                end_time = time.perf_counter()
                self.elapsed_seconds += end_time - start_time
                self._latest_episode_seconds = (end_time - evaluation_start_time) / (episode_index + 1)
                yield from records

    def _report_progress(self, evaluation_progress: EvaluationProgress, step_count: int) -> None:
        if self.on_progress:
            self.on_progress(evaluation_progress._replace(step_count=step_count))

    def _evaluate_episode(
        self,
        env: Env,
        progress: Progress,
        policy_index: int,
        rng: np.random.Generator,
        is_final: bool,
        bias_indices: set[int],
        on_steps: Callable[[int], None],
    ) -> list[EvaluationRecord]:
        """Roll out the policy at `policy_index`, and return its record, with biases if it is in `bias_indices`."""
        policy, needs_biases = self.policies[policy_index], policy_index in bias_indices
        q_values: list[float] = []

        def record_q_value(obs: Array, action: Action) -> None:
            q_values.append(policy.compute_q_value(obs, action))

        episode = run_episode(env, policy, rng, None, record_q_value if needs_biases else None, on_steps)
        biases = compute_overestimation_bias(q_values, episode, self._gammas[policy_index]) if needs_biases else []
        return [self._build_record(progress, policy_index, is_final, episode, biases)]

    def _build_record(
        self, progress: Progress, agent_index: int, is_final: bool, episode: EvaluationEpisode, biases: list[float]
    ) -> EvaluationRecord:
        return EvaluationRecord(
            episode=progress.episode,
            agent=progress.agents[agent_index],
            final=is_final,
            length=len(episode.rewards),
            reward=episode.unwrapped_return,
            env_steps=progress.steps,
            own_steps=progress.own_steps[agent_index],
            outcomes=[float(episode.info[key]) for key in self.outcome_keys],
            overestimation_biases=biases,
        )
