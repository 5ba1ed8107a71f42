"""Tests of fused updates, the built-in CartPole, registered algorithms, and the training mode of plug-in networks."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import make_trainer
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from grouplearn.envs.cartpole import CartPole
from grouplearn.learners.architecture import Architecture, initialize_weights
from grouplearn.learners.compiled.learner import build_compiled_learner
from grouplearn.learners.torch.dqn import TorchDQN
from grouplearn.plugins import registry
from grouplearn.replay.batch import Batch, RowLayout
from grouplearn.replay.buffer import ReplayBuffer
from grouplearn.replay.uniform import UniformSampler
from grouplearn.settings import LearnerSettings
from grouplearn.training.updates import run_updates


@given(
    batch_size=st.sampled_from([1, 16, 100, 1100]),
    update_count=st.sampled_from([1, 3, 16]),
    tau=st.sampled_from([0.0, 0.05]),
    double=st.booleans(),
)
@settings(max_examples=20)
def test_fused_updates_match_unfused_loop_bitwise(batch_size, update_count, tau, double):
    rng, architecture, layout = np.random.default_rng(0), Architecture((3,), 2, (8,)), RowLayout(3)
    weights, buffer = initialize_weights(architecture, "torch", rng), ReplayBuffer(5, layout)
    learner_settings = LearnerSettings(batch_size=batch_size, double=double)
    fused, unfused = (build_compiled_learner(architecture, weights, learner_settings) for _ in range(2))
    samplers = [UniformSampler(buffer, np.random.default_rng(1)) for _ in range(2)]
    run_fused_updates = fused.fuse_updates(samplers[0], Batch(batch_size, layout), update_count, tau)
    for step in range(12):
        buffer.add((rng.normal(size=3), step % 2, rng.normal(), 0.9, rng.normal(size=3)))
        run_fused_updates()
        run_updates(unfused, samplers[1], Batch(batch_size, layout), None, update_count, tau)
    assert fused.state()["steps"] == 12 * update_count
    np.testing.assert_equal(fused.state(), unfused.state())
    np.testing.assert_equal(fused.pop_metrics(), unfused.pop_metrics())
    assert samplers[0].state() == samplers[1].state()


@given(seed=st.integers(0, 2**31), pole_limit=st.sampled_from([12.0, 90.0]), should_balance=st.booleans())
def test_cartpole_matches_gymnasium_bitwise(seed, pole_limit, should_balance):
    env, reference = CartPole(pole_limit, max_steps=500).make_env(), gym.make("CartPole-v1")
    reference.unwrapped.theta_threshold_radians = env.theta_threshold_radians
    obs, rng, is_done = env.reset(seed=seed)[0], np.random.default_rng(seed), False
    np.testing.assert_array_equal(obs, reference.reset(seed=seed)[0])
    while not is_done:
        action = int(obs[2] + obs[3] > 0) if should_balance else rng.integers(2)
        obs, reward, terminated, truncated, _ = env.step(action)
        expected = reference.step(action)
        assert list(env.state) == reference.unwrapped.state.tolist()
        assert (obs.tobytes(), reward, terminated) == (expected[0].tobytes(), *expected[1:3])
        is_done = terminated or truncated
        assert is_done == any(expected[2:4])


class NoisyNetwork(nn.Module):
    def __init__(self, obs_shape, outputs, hidden, sigma=1000.0, **unused):
        super().__init__()
        self.sigma = sigma
        self.layers = nn.Sequential(
            nn.Linear(obs_shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, outputs)
        )

    def forward(self, obs):
        outputs = self.layers(obs)
        return outputs + self.sigma * torch.randn_like(outputs) if self.training else outputs


@dataclass
class ConstantTargets(TorchDQN):
    def goals(self, batch, online, target, settings):
        return torch.full_like(batch.reward, 7.0)


@pytest.fixture
def register(monkeypatch):
    """Return a function that registers a class in `BUILT_IN_COMPONENTS`."""

    def register_class(config_group, kind, target):
        monkeypatch.setitem(registry.BUILT_IN_COMPONENTS[config_group], kind, f"plugins.registry:{target.__name__}")
        monkeypatch.setattr(registry, target.__name__, target, raising=False)

    return register_class


def test_registered_algorithm_replaces_dqn(register):
    register("algorithm", "constant", ConstantTargets)
    trainer = make_trainer("roster=a8", "algorithm.kind=constant", "learner.lr=0.05", "replay.warmup=1")
    while trainer.progress.steps < 150:
        trainer.run_training_episode()
    q_values = trainer.group.agents[0].learners[0].compute_q_values(np.zeros(4, np.float32))
    np.testing.assert_allclose(q_values, 7, atol=0.5)


@pytest.mark.parametrize("sigma", [0, 1000])
@pytest.mark.parametrize("overrides", ["epsilon=linear epsilon.start=0 epsilon.floor=0", "env=gym env.id=Pendulum-v1"])
def test_network_noise_applies_only_to_training_actions(tmp_path, overrides, sigma):
    (tmp_path / "network").mkdir()
    (tmp_path / "network" / "perturbed.yaml").write_text(f"_target_: test_updates.NoisyNetwork\nsigma: {sigma}")
    trainer = make_trainer(*overrides.split(), "roster=a8", "network=perturbed", "device=cpu", config_dir=tmp_path)
    (agent,), (policy,) = trainer.group.agents, trainer.evaluator.policies
    obs, info = trainer.env.reset(seed=0)
    trainer.progress.updates[0] = 1  # so that SAC uses its actor instead of random actions
    weights, training_actions = agent.learners[0].get_weights(), set()
    for _ in range(20):
        agent.begin_acting(trainer.progress, np.random.default_rng(0))
        training_actions.add(np.asarray(agent.select_action(obs, info)).item())
        agent.end_acting()
    assert (len(training_actions) > 1) == bool(sigma)  # dropout alone changes no action
    assert len({policy.compute_q_value(obs, 0) for _ in range(5)}) == 1
    np.testing.assert_equal(agent.learners[0].get_weights(), weights)  # including the batch norm statistics
