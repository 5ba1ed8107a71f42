"""Callbacks with known behavior."""

import os
import signal
from pathlib import Path

import numpy as np

import grouplearn


class Probe(grouplearn.Callback):
    """Queries every agent after each episode, and changes nothing."""

    def on_episode_end(self, context):
        for name, agent in context.agents.items():
            q_values = agent.compute_q_values(agent.sample_batch(4).obs)
            context.log_metric("max_q", q_values.max(), agent=name)
            agent.get_weights()


class Meddler(grouplearn.Callback):
    """Changes weights and learning rates at random, keeps state, and interrupts episode 5 if `flag_file` exists."""

    def __init__(self, flag_file=""):
        self.flag_file, self.records, self.agent = flag_file, [], None

    def on_episode_end(self, context):
        self.agent = self.agent or list(context.agents.values())[-1]
        if context.progress.episode % 3 == 0:
            self.agent.set_learning_rate(self.agent.learning_rate * context.rng.uniform(0.5, 2))
            self.agent.set_weights({name: 0.9 * value for name, value in self.agent.get_weights().items()})
        self.records.append(context.episode)
        context.log_metric("mean, so far", np.mean([record.reward for record in self.records]))
        context.log_metric("sampled", self.agent.sample_batch(3).obs.sum() + context.rng.random(), self.agent.name)
        if context.progress.episode == 5 and Path(self.flag_file).is_file():
            Path(self.flag_file).unlink()
            os.kill(os.getpid(), signal.SIGINT)

    def on_evaluation_end(self, context):
        context.log_metric("evaluated", len(context.evaluations) + context.episode.update_records[0].updates)
        if context.evaluations[0].final:
            self.agent.set_weights({name: 0 * value for name, value in self.agent.get_weights().items()})


class Failing(grouplearn.Callback):
    """Makes the mistake that `fault` names after episode 3."""

    def __init__(self, fault):
        self.fault = fault

    def on_episode_end(self, context):
        agent = context.agents["a16"]
        faults = {
            "raise": lambda: 1 / 0,
            "text": lambda: context.log_metric("speed", "fast"),
            "array": lambda: context.log_metric("speed", np.ones(2)),
            "formula": lambda: context.log_metric("=1+1", 1),
            "agent": lambda: context.log_metric("speed", 1, agent="a17"),
            "shape": lambda: agent.set_weights(context.agents["a64"].get_weights()),
            "rate": lambda: agent.set_learning_rate(float("nan")),
            "obs": lambda: agent.compute_q_values(np.zeros(4)),
        }
        if context.progress.episode == 3:
            faults[self.fault]()


class UnusualMetrics(grouplearn.Callback):
    def on_episode_end(self, context):
        for name, value in (("NA", np.nan), ("007", np.float32([-np.inf])), ('a "b", c', np.True_)):
            context.log_metric(name, value)


class Misspelled(grouplearn.Callback):
    def on_episode_ends(self, context):
        pass
