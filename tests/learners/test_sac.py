"""Tests of both SAC learners against a float64 reference built on torch.distributions, and against each other."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from test_learners import VARIANTS, attach_images, compute_reference_q_values
from torch.distributions import Normal, TanhTransform

from grouplearn.learners.architecture import Architecture
from grouplearn.learners.base import select_network_weights
from grouplearn.learners.factory import DevicePlacement, build_actor_critic
from grouplearn.replay.batch import Batch, RowLayout
from grouplearn.settings import AgentSettings, ComponentSpec, LearnerSettings, ReplaySettings

ACTOR = Architecture((5,), 3, (24, 17), is_actor=True)
ADAM_EPS = 1e-4  # with the default, Adam turns the rounding error of a zero gradient into a full step
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SAC_VARIANTS = {
    name: (overrides, architecture_overrides)
    for name, (overrides, architecture_overrides) in VARIANTS.items()
    if not architecture_overrides.get("is_dueling")
}


def build_learner(backend, architecture=ACTOR, config=None, device="cpu", **algorithm):
    config = config or LearnerSettings(target="polyak")
    agent_settings = AgentSettings(
        ComponentSpec("sac", algorithm),
        ComponentSpec("standard", {"init": "torch"}),
        ComponentSpec("none"),
        config,
        ReplaySettings(),
    )
    return build_actor_critic(
        agent_settings, architecture, np.random.default_rng(0), DevicePlacement(backend, device, True)
    )


def make_random_batch(architecture, batch_size, rng):
    batch = Batch(batch_size, RowLayout(architecture.obs_shape[0], continuous_action_size=architecture.action_count))
    batch.obs[:], batch.next_obs[:] = rng.normal(size=(2, *batch.obs.shape))
    batch.reward[:], batch.discount[:] = rng.normal(0, 2, batch_size), rng.choice([0, 0.81, 0.9], batch_size)
    batch.weight[:] = rng.uniform(0.2, 1, batch_size)
    batch.continuous_action[:] = rng.uniform(-1, 1, batch.continuous_action.shape)
    return batch


class ReferenceSAC:
    """SAC as in the paper: each update steps the critics, then the actor, then the temperature."""

    def __init__(self, learner, architecture, lr, target_entropy):
        self.weights = {
            k: torch.tensor(w, dtype=torch.float64).requires_grad_() for k, w in learner.get_weights().items()
        }
        self.targets, self.architecture, self.target_entropy = copy.deepcopy(self.weights), architecture, target_entropy
        self.rng = np.random.default_rng()
        self.rng.bit_generator.state = learner.state()["rng"]
        self.optimizers = {
            network: torch.optim.Adam(
                [w for name, w in self.weights.items() if name.startswith(network)], lr, eps=ADAM_EPS
            )
            for network in ("critic", "actor.dense", "actor.log_temperature")
        }

    def sample_action(self, obs, noise):
        mean, log_std = compute_reference_q_values(
            select_network_weights("actor", self.weights), self.architecture, obs
        ).chunk(2, 1)
        normal = Normal(mean, log_std.clamp(-20, 2).exp())
        pre_tanh = mean + normal.scale * torch.tensor(noise)
        return pre_tanh.tanh(), (
            normal.log_prob(pre_tanh) - TanhTransform().log_abs_det_jacobian(pre_tanh, pre_tanh.tanh())
        ).sum(1)

    def compute_q_values(self, weights, obs, action):
        values = []
        for critic in ("critic1", "critic2"):
            x = torch.cat([torch.tensor(obs), action], 1).double()
            for index in range(len(self.architecture.hidden_sizes) + 1):
                x = x.relu() if index else x
                x = x @ weights[f"{critic}.dense.{index}.weight"].T + weights[f"{critic}.dense.{index}.bias"]
            values.append(x[:, 0])
        return torch.stack(values)

    def step_optimizer(self, network, loss):
        self.optimizers[network].zero_grad()
        loss.backward()
        self.optimizers[network].step()

    def update_networks(self, batch):
        target_noise, actor_noise = self.rng.standard_normal((2, *batch.continuous_action.shape), np.float32)
        log_temperature = self.weights["actor.log_temperature"]
        temperature = log_temperature.detach().exp()
        action, log_density = self.sample_action(batch.next_obs, target_noise)
        next_value = self.compute_q_values(self.targets, batch.next_obs, action).amin(0) - temperature * log_density
        td_targets = (torch.tensor(batch.reward) + torch.tensor(batch.discount) * next_value).detach()
        td_errors = td_targets - self.compute_q_values(self.weights, batch.obs, torch.tensor(batch.continuous_action))
        self.step_optimizer("critic", (td_errors**2 * torch.tensor(batch.weight)).mean(1).sum())
        action, log_density = self.sample_action(batch.obs, actor_noise)
        values = self.compute_q_values(self.weights, batch.obs, action).amin(0)
        self.step_optimizer("actor.dense", (temperature * log_density - values).mean())
        self.step_optimizer(
            "actor.log_temperature", -(log_temperature * (log_density.detach() + self.target_entropy)).mean()
        )
        self.targets = {name: target.lerp(self.weights[name], 0.1).detach() for name, target in self.targets.items()}
        return td_errors.detach().mean(0)


@settings(max_examples=15)
@given(
    obs_size=st.integers(1, 20),
    action_size=st.integers(1, 19),
    hidden_sizes=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    batch_size=st.integers(1, 21),
    target_entropy=st.sampled_from([None, 5.0]),
)
@example(obs_size=3, action_size=19, hidden_sizes=[8], batch_size=5, target_entropy=None)  # more actions than units
def test_updates_match_reference_implementation(obs_size, action_size, hidden_sizes, batch_size, target_entropy):
    architecture = Architecture((obs_size,), action_size, tuple(hidden_sizes), is_actor=True)
    rng = np.random.default_rng(1)
    config = LearnerSettings(lr=1e-3, eps=ADAM_EPS, batch_size=batch_size, target="polyak")
    learners = [
        build_learner(backend, architecture, config, temperature=0.3, target_entropy=target_entropy)
        for backend in ("compiled", "torch")
    ]
    reference = ReferenceSAC(learners[0], architecture, config.lr, target_entropy or -action_size)
    assert reference.weights["actor.log_temperature"].exp().item() == pytest.approx(0.3)
    for _ in range(4):
        batch = make_random_batch(architecture, batch_size, rng)
        td_errors = reference.update_networks(batch)
        for learner in learners:
            learner.update_networks(batch)
            learner.sync_target(0.1)
            np.testing.assert_allclose(learner.get_td_errors(), td_errors, atol=1e-4)
    for learner in learners:
        state = learner.state()
        for name, expected in reference.weights.items():
            network, _, parameter_name = name.partition(".")
            np.testing.assert_allclose(learner.get_weights()[name], expected.detach(), atol=1e-4, err_msg=name)
            # Adam's steps are invariant to the gradient's scale, so also compare its moments.
            (moments,) = [
                optimizer.state[expected] for optimizer in reference.optimizers.values() if expected in optimizer.state
            ]
            np.testing.assert_allclose(
                state[network]["momentum"][parameter_name], moments["exp_avg"], atol=2e-5, rtol=1e-3
            )


def train_and_compare(learners, config, update_count, rng):
    """Train `learners` on the same random batches, and assert that their TD errors, actions and Q-values agree."""
    for step in range(1, update_count + 1):
        batch = make_random_batch(ACTOR, config.batch_size, rng)
        for learner in learners:
            learner.update_networks(batch)
            if config.target == "polyak" or step % 20 == 0:
                learner.sync_target(0.05 if config.target == "polyak" else 1.0)
    obs, action = batch.obs[0].copy(), batch.continuous_action[0].copy()
    for query in (
        lambda learner: learner.get_td_errors(),
        lambda learner: learner.select_action(obs, None),
        lambda learner: learner.select_action(obs, np.random.default_rng(0)),
        lambda learner: learner.compute_q_value(obs, action),
    ):
        np.testing.assert_allclose(*map(query, learners), atol=2e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", SAC_VARIANTS)
def test_backends_agree_and_resume_from_each_other(variant, device):
    overrides, architecture_overrides = SAC_VARIANTS[variant]
    config, rng = LearnerSettings(lr=3e-4, **overrides), np.random.default_rng(1)

    def build_learner_pair():
        architecture = replace(ACTOR, **architecture_overrides)
        return build_learner("compiled", architecture, config), build_learner("torch", architecture, config, device)

    original_learners = build_learner_pair()
    train_and_compare(original_learners, config, 25, rng)
    np.testing.assert_allclose(*(learner.pop_metrics() for learner in original_learners), rtol=1e-4, atol=1e-3)
    for source, restored in zip(original_learners, reversed(build_learner_pair()), strict=True):
        restored.load(source.state())
        train_and_compare([source, restored], config, 3, rng)


@pytest.mark.parametrize("backend", ["compiled", "torch"])
def test_fixed_temperature_is_constant_and_compute_td_errors_changes_no_weights(backend):
    learner, rng = build_learner(backend, temperature=0.2, learn_temperature=False), np.random.default_rng(0)
    initial_weights = learner.get_weights()
    learner.compute_td_errors(make_random_batch(ACTOR, 1, rng))
    np.testing.assert_equal(learner.get_weights(), initial_weights)
    learner.update_networks(make_random_batch(ACTOR, 32, rng))
    unchanged = [name for name, value in learner.get_weights().items() if (value == initial_weights[name]).all()]
    assert unchanged == ["actor.log_temperature"]


def test_saturated_actor_gradient_matches_autograd():
    """The log standard deviations exceed both clamps, and the means are so large that tanh rounds to ±1."""
    learners = [build_learner(backend) for backend in ("compiled", "torch")]
    batch = make_random_batch(ACTOR, 32, np.random.default_rng(0))
    for learner in learners:
        learner.set_weights(learner.get_weights() | {"actor.dense.2.bias": np.float32([60, -60, 0, 0, 5, -30])})
        learner.update_networks(batch)
    compiled_result, torch_result = (learner.state()["actor"]["momentum"]["dense.2.bias"] for learner in learners)
    np.testing.assert_allclose(compiled_result, torch_result, atol=1e-5)
    assert list(compiled_result != 0) == [True] * 4 + [False] * 2


def test_kernel_rejects_a_batch_that_would_overrun_its_arenas():
    for architecture, batch_size in ((ACTOR, 33), (replace(ACTOR, action_count=2), 32)):
        with pytest.raises(ValueError, match="does not fit"):
            build_learner("compiled").update_networks(
                make_random_batch(architecture, batch_size, np.random.default_rng(0))
            )


@pytest.mark.parametrize("convolutions", [(), ((5, 3, 2),)], ids=["vectors", "images"])
def test_torch_learner_keeps_all_tensors_on_its_device(convolutions, monkeypatch):
    """Torch's meta device stores no data, but like a GPU it raises on operations that mix in CPU tensors."""
    monkeypatch.setattr(torch.optim, "Adam", lambda *args, adam=torch.optim.Adam, **_: adam(*args))
    # Meta tensors cannot be converted to arrays.
    monkeypatch.setattr("grouplearn.learners.torch.trainable_network._convert_to_arrays", dict)
    monkeypatch.setattr("grouplearn.learners.torch.trainable_network.TrainableNetwork.set_weights", lambda *_: None)
    architecture = Architecture((2, 9, 9) if convolutions else (5,), 2, (8,), convolutions, is_actor=True)
    rng = np.random.default_rng(0)
    learner, batch = build_learner("torch", architecture, device="meta"), make_random_batch(architecture, 4, rng)
    if convolutions:
        attach_images(batch, rng.integers(256, size=(2, 4, 2, 9, 9), dtype=np.uint8), "meta")
    learner.update_networks(batch)
    learner.compute_td_errors(batch)
    learner.sync_target(0.5)
    assert {tensor.device.type for tensor in learner.get_weights().values()} == {"meta"}
