"""Collects what a finished run stores: its weights, its samples and each agent's entry in result.json."""

import statistics
from typing import cast

import numpy as np

from grouplearn.learners.base import Weights
from grouplearn.settings import TEAM_NAME
from grouplearn.store.layout import SAW_MASK_KEY, AgentResult
from grouplearn.training.agent import Agent
from grouplearn.training.records import EvaluationRecord
from grouplearn.training.simultaneous.group import SimultaneousGroup
from grouplearn.training.trainer import Trainer


def collect_weights(agents: list[Agent]) -> Weights:
    """Return the weights of `agents`, keyed as agent/learner index/parameter. An ensemble has several learners."""
    return {
        f"{agent.name}/{index}/{name}": value
        for agent in agents
        for index, learner in enumerate(agent.learners)
        for name, value in learner.get_weights().items()
    }


def collect_final_weights(trainer: Trainer) -> Weights:
    """Return the weights of all agents of `trainer`. Raise FloatingPointError if one is not finite."""
    weights = collect_weights(trainer.group.agents)
    if not all(np.isfinite(value).all() for value in weights.values()):
        raise FloatingPointError("The last update left weights that are not finite. Try a lower learner.lr.")
    return weights


def collect_samples(trainer: Trainer, evaluations: list[EvaluationRecord]) -> Weights:
    """Return the content of the samples file.

    It has the observations that `trainer` sampled, and each agent's overestimation biases in `evaluations`.
    """
    arrays = {"states": trainer.observation_sampler.sample_observations()} if trainer.observation_sampler else {}
    if trainer.determinism_check and trainer.determinism_check.has_seen_mask:
        arrays[SAW_MASK_KEY] = np.ones(1, bool)
    for agent in trainer.progress.agents:
        biases = [bias for record in evaluations if record.agent == agent for bias in record.overestimation_biases]
        arrays[f"overestimates/{agent}"] = np.array(biases, np.float32)
    return arrays


def _count_agent_totals(trainer: Trainer, weights: Weights) -> dict[str, dict[str, int]]:
    """Return the steps, updates and parameters of each agent of `trainer`, and of a team of simultaneous agents."""
    progress, group = trainer.progress, trainer.group
    totals = {
        agent.name: {
            "own_steps": progress.own_steps[agent.index],
            "updates": progress.updates[agent.index] * len(agent.learners),
            "parameters": sum(value.size for name, value in weights.items() if name.startswith(f"{agent.name}/")),
        }
        for agent in group.agents
    }
    if isinstance(group, SimultaneousGroup):
        for indices in (indices for indices in group.network_groups if len(indices) > 1 and not group.joint_updater):
            for index in indices:
                totals[progress.agents[index]]["network_updates"] = sum(progress.updates[other] for other in indices)
        parameter_count = sum(totals[progress.agents[indices[0]]]["parameters"] for indices in group.network_groups)
        totals[TEAM_NAME] = {
            "own_steps": progress.steps,
            "updates": progress.total_updates,
            "parameters": parameter_count,
        }
    return totals


def build_agent_results(
    trainer: Trainer, measure: str, evaluations: list[EvaluationRecord], weights: Weights, samples: Weights
) -> list[AgentResult]:
    """Return the entry in result.json of each agent of `trainer`.

    The score is the mean of `measure` over the final `evaluations`. `weights` gives the parameter counts, and `samples`
    the overestimation statistics.
    """
    totals, results = _count_agent_totals(trainer, weights), []
    for agent in totals:
        agent_records = [record for record in evaluations if record.agent == agent]
        means = {
            "greedy_return": statistics.fmean(record.reward for record in agent_records),
            "greedy_length": statistics.fmean(record.length for record in agent_records),
        }
        for outcome_index, outcome in enumerate(trainer.evaluator.outcome_keys):
            means[f"greedy_{outcome}"] = statistics.fmean(record.outcomes[outcome_index] for record in agent_records)
        result: AgentResult = {"agent": agent, "score": means[f"greedy_{measure}"], **totals[agent]}  # type: ignore[typeddict-item]
        if len(biases := samples.get(f"overestimates/{agent}", np.zeros(0))):
            lower_quartile, median, upper_quartile = np.quantile(biases, [0.25, 0.5, 0.75])
            bias_statistics = {
                "mean": biases.mean(),
                "median": median,
                "iqr": upper_quartile - lower_quartile,
                "share": (biases > 0).mean(),
            }
            means |= {f"overestimation_{name}": float(value) for name, value in bias_statistics.items()}
        results.append(cast(AgentResult, {**result, **means}))
    return results
