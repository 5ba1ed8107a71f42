"""Tests that each stored transition records the agent, episode and step that it comes from."""

from collections import deque

import numpy as np
import pytest
from conftest import make_trainer

from grouplearn.replay.batch import Experience, MaskedObservation, RowLayout, get_origin
from grouplearn.replay.buffer import ReplayBuffer
from grouplearn.training import replay_factory
from grouplearn.training.sharing import Shared

GROUP = ["roster.widths=[8,16]", "selector=round_robin", "replay.warmup=16", "learner.batch_size=16"]


def train_and_record_steps(trainer, episode_count=6):
    """Train, and return the origin of each step by the bytes of its observation, as the environment saw it."""
    origins, steps, reset, step = {}, [], trainer.env.reset, trainer.env.step
    trainer.env.reset = lambda **options: (steps.append(reset(**options)), steps[-1])[1]
    trainer.env.step = lambda action: (steps.append(step(action)), steps[-1])[1]
    for episode in range(episode_count):
        steps.clear()
        trainer.run_training_episode()
        for index, (_, reward, terminated, truncated, _) in enumerate(steps[1:]):
            origin = [episode % 2, episode + 1, index, np.float32(reward), terminated, terminated or truncated]
            origins[steps[index][0].tobytes()] = origin
    return origins


def assert_rows_have_origins(rows, layout, origins):
    assert len(rows)
    assert rows[:, layout.origin_column :].tolist() == [origins[row[: layout.obs_size].tobytes()] for row in rows]


@pytest.mark.parametrize(
    "overrides",
    [
        ["sharing=shared"],
        ["sharing=shared", "replay.prioritized=true"],
        ["sharing=mixed", "learner.n_step=3"],
        ["sharing=selective"],
        ["sharing=shared", "env=gym", "env.id=Pendulum-v1", "env.max_steps=9"],
    ],
    ids=" ".join,
)
def test_buffers_and_batches_hold_origins(overrides):
    trainer = make_trainer(*GROUP, *overrides)
    origins = train_and_record_steps(trainer)
    for buffer in trainer.group.pipelines[0].context.memories:
        assert_rows_have_origins(buffer.table[: buffer.size], buffer.layout, origins)
    for agent in trainer.group.agents:
        (batch,) = agent.batches
        assert_rows_have_origins(batch.rows, batch.layout, origins)
        assert batch.source_agent.tolist() == [origins[obs.tobytes()][0] for obs in batch.obs]


class RebuildingRule(Shared):
    """Stores the result of `rebuild` for each transition, `delay` steps late."""

    def __init__(self, delay, rebuild):
        self.delay, self.rebuild, self.queue = delay, rebuild, deque()

    def store(self, actor, experience):
        self.queue.append(experience)
        if len(self.queue) > self.delay:
            self.memory.add(*self.rebuild(self.queue.popleft()))


def replace_arrays(transition):
    return Experience(np.array(transition.obs), *transition[1:4], np.array(transition.next_obs))


@pytest.mark.parametrize(
    ("delay", "n_step", "rebuild"),
    [
        (25, 1, lambda transition: [transition]),
        (25, 3, lambda transition: [(1 * transition.obs, *transition[1:4], transition.next_obs.copy())]),
        (25, 1, lambda transition: [transition._replace(obs=np.array(transition.obs))]),
        (0, 3, lambda transition: [replace_arrays(transition)]),
        (25, 1, lambda transition: [replace_arrays(transition), get_origin(transition)]),
    ],
)
def test_origins_survive_rules_that_delay_or_rebuild(monkeypatch, delay, n_step, rebuild):
    rule = RebuildingRule(delay, rebuild)
    monkeypatch.setattr(replay_factory, "build_sharing_rule", lambda spec: rule)
    origins = train_and_record_steps(make_trainer(*GROUP, f"learner.n_step={n_step}"))
    assert_rows_have_origins(rule.memory.table[: rule.memory.size], rule.memory.layout, origins)
    for previous, transition in zip(rule.queue, list(rule.queue)[1:], strict=False) if n_step == 1 else ():
        assert (transition.obs is previous.next_obs) == (not get_origin(previous).done)


def test_reductions_of_tagged_observations_are_scalars():
    assert type(np.ones(3, np.float32).view(MaskedObservation).sum()) is np.float32


def test_rows_without_origin_load_as_unknown():
    buffer = ReplayBuffer(4, RowLayout(1))
    buffer.load({"rows": np.ones((3, buffer.layout.origin_column), np.float32), "added": 3})
    assert buffer.table[:3].tolist() == 3 * [[1] * 6 + [-1, -1, -1, 0, 0, 0]]
