"""Tests of `+experiment=benchmark`, and of the `env.rescale` option that its classic-control tasks use."""

from collections import defaultdict
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from conftest import PLUGINS_DIRECTORY

import grouplearn


def test_conditions_of_each_task_differ_only_in_roster_and_selector():
    runs_by_task = defaultdict(lambda: defaultdict(list))
    for run in grouplearn.plan(["+experiment=benchmark"]):
        runs_by_task[repr(run.condition.env)][tuple(run.condition.agent_names)].append(run)
    assert len(runs_by_task) >= 6
    for task, runs_by_agents in runs_by_task.items():
        assert list(runs_by_agents) == [("small",), ("large",), ("large", "small")]
        small, large, group = (runs[0].condition for runs in runs_by_agents.values())
        assert group.roster.widths == large.roster.widths + small.roster.widths
        assert group.roster.channels == large.roster.channels + small.roster.channels
        for solo in small, large:
            assert replace(solo, roster=group.roster, selector=group.selector) == group
        for runs in runs_by_agents.values():
            assert [run.seed for run in runs] == list(range(5 if "minatar" in task else 10))
        assert group.train.episodes is None
        assert group.train.max_steps >= 25 * group.eval.every_steps > 0


@pytest.mark.parametrize(("env_id", "bounded_indices"), [("MountainCar-v0", [0, 1]), ("CartPole-v1", [0, 2])])
def test_rescale_normalizes_only_bounded_components(env_id, bounded_indices):
    rescaled_env, raw_env = grouplearn.make_env(["env=gym", f"env.id={env_id}", "env.rescale=true"]), gym.make(env_id)
    space = raw_env.observation_space
    rescaled_env.reset(seed=1), raw_env.reset(seed=1)
    for _ in range(5):
        expected = raw_env.step(1)[0].copy()
        for index in bounded_indices:
            expected[index] = np.interp(expected[index], [space.low[index], space.high[index]], [-1, 1])
        np.testing.assert_allclose(rescaled_env.step(1)[0], expected, atol=1e-6)


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "toy_plugins:BrightSide-v0"])
def test_rescale_does_not_change_discrete_or_image_observations(env_id):
    raw_observation, rescaled_observation = (
        grouplearn.make_env(["env=gym", f"env.id={env_id}", f"env.rescale={rescale}"], PLUGINS_DIRECTORY).reset(seed=0)[
            0
        ]
        for rescale in ("false", "true")
    )
    assert np.array_equal(raw_observation, rescaled_observation)
