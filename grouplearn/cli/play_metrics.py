"""Measures the evaluation episodes of the play command."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from grouplearn.envs.base import AGENT_RETURNS_KEY, Env
from grouplearn.training.agent import Action, Policy
from grouplearn.training.evaluation import run_episode


def measure_episodes(
    env: Env,
    policy: Policy,
    rng: np.random.Generator,
    episode_count: int,
    name: str,
    member_names: Sequence[str],
    outcome_keys: Sequence[str],
) -> dict[str, dict[str, list[float]]]:
    """Run `episode_count` episodes of `policy` in `env`, seeded by `rng`, and return their metrics by agent name.

    `name` has each episode's "return", "length" and `outcome_keys`. If `policy` is a team's, each of its `member_names`
    has its own return, and the number of steps in which it acted as its length.
    """
    metrics: dict[str, dict[str, list[float]]] = {
        agent: {"return": [], "length": []} for agent in (*member_names, name)
    }
    step_counts = Counter[str]()

    def count_member_steps(step: Any, actions: Action) -> None:
        step_counts.update(member for member, acts in zip(member_names, step.is_present, strict=True) if acts)

    for _ in range(episode_count):
        step_counts.clear()
        episode = run_episode(env, policy, rng, on_action=count_member_steps if member_names else None)
        metrics[name]["return"].append(episode.unwrapped_return)
        metrics[name]["length"].append(len(episode.rewards))
        for key in outcome_keys:
            metrics[name].setdefault(key, []).append(episode.info[key])
        for index, member in enumerate(member_names):
            metrics[member]["return"].append(episode.info[AGENT_RETURNS_KEY][index])
            metrics[member]["length"].append(step_counts[member])
    return metrics
