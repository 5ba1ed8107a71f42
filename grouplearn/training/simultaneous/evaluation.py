"""Evaluates simultaneous agents, which all act in the same episodes."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from grouplearn.envs.base import AGENT_RETURNS_KEY, Env
from grouplearn.envs.multi_agent.team_step import TeamStep
from grouplearn.settings import TEAM_NAME
from grouplearn.training.agent import Action
from grouplearn.training.evaluation import EvaluationEpisode, Evaluator, compute_overestimation_bias, run_episode
from grouplearn.training.progress import Progress
from grouplearn.training.records import EvaluationRecord
from grouplearn.training.simultaneous.policy import TeamPolicy


class TeamEvaluator(Evaluator):
    """Its one policy is a `TeamPolicy`. Each episode gives a record for every agent, and then one for the team."""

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
        (policy,) = self.policies
        assert isinstance(policy, TeamPolicy)
        steps: list[TeamStep] = []
        q_values: dict[int, list[float]] = {index: [] for index in bias_indices}

        def record_step(step: Any, actions: list[Action]) -> None:
            steps.append(step._replace(observations=[]))  # images would fill the memory
            inputs = policy.compute_inputs(step) if q_values else []
            for index, values in q_values.items():
                if step.is_present[index]:
                    values.append(policy.policies[index].compute_q_value(inputs[index], actions[index]))

        episode = run_episode(env, policy, rng, None, record_step, on_steps)
        team_record = self._build_record(progress, 0, is_final, episode, [])
        records = []
        for index, agent_return in enumerate(episode.info[AGENT_RETURNS_KEY]):
            own_episode = _extract_agent_episode([*steps, episode.last_obs], index)
            biases = []
            if index in q_values:
                biases = compute_overestimation_bias(q_values[index], own_episode, self._gammas[index])
            record = self._build_record(progress, index, is_final, own_episode, biases)
            records.append(record._replace(reward=agent_return))
        return [*records, team_record._replace(agent=TEAM_NAME, own_steps=progress.steps)]


def _extract_agent_episode(steps: list[TeamStep], index: int) -> EvaluationEpisode:
    """Return the rewards of the agent at `index` for the actions that it took, from an episode's `steps`."""
    outcomes = [after for before, after in pairwise(steps) if before.is_present[index]]
    terminal_steps = {position for position, step in enumerate(outcomes) if step.terminations[index]}
    rewards = [step.rewards[index] for step in outcomes]
    return EvaluationEpisode(rewards, len(outcomes) - 1 in terminal_steps, {}, terminal_steps)
