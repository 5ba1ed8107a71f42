"""Tests of the compiled learner against autograd, and of the compiled and torch learners against each other."""

import copy
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st
from torch import nn

from grouplearn.learners.architecture import Architecture, initialize_weights
from grouplearn.learners.compiled.learner import build_compiled_learner
from grouplearn.learners.compiled.simd import HAS_AVX512, LANES
from grouplearn.learners.torch.learner import TorchQLearner
from grouplearn.learners.torch.networks import StandardModule
from grouplearn.replay.batch import Batch, RowLayout
from grouplearn.replay.frame_store import FrameStore
from grouplearn.settings import LearnerSettings

MLP = Architecture((5,), 3, (24, 17))


def make_random_batch(architecture, batch_size, rng, voter_count=1, voter_index=0, masked=False):
    batch = Batch(
        batch_size,
        RowLayout(architecture.obs_shape[0], voter_count, architecture.action_count if masked else 0),
        voter_index,
    )
    batch.obs[:], batch.next_obs[:] = rng.normal(size=(2, *batch.obs.shape))
    batch.reward[:], batch.discount[:] = rng.normal(0, 2, batch_size), rng.choice([0, 0.81, 0.9], batch_size)
    batch.weight[:] = rng.uniform(0.2, 1, batch_size)
    batch.rows[:, batch.layout.action_column : batch.layout.mask_column] = rng.integers(
        architecture.action_count, size=(batch_size, voter_count)
    )
    batch.next_mask[:] = rng.integers(2, size=batch.next_mask.shape)
    return batch


def attach_images(batch, images, device="cpu"):
    """Attach `images`, a stack of obs and next_obs, to `batch` through a frame store, as training does."""
    store = FrameStore(images.shape[2:], 1, 1, device)
    batch.frame_indices[:] = [
        np.concatenate([store.add_observation(obs), store.add_observation(next_obs)])
        for obs, next_obs in zip(*images, strict=True)
    ]
    store.attach_frames(batch)


def make_random_weights(architecture, rng):
    weights = initialize_weights(architecture, "torch", rng)
    return weights | {
        name: rng.uniform(-0.3, 0.3, w.shape).astype("f") for name, w in weights.items() if "slope" in name
    }


def compute_reference_q_values(weights, architecture, obs):
    """Return the Q-values of `obs` from an independent float64 implementation of the network."""
    x = torch.tensor(obs, dtype=torch.float64)
    for index, (_, _, stride) in enumerate(architecture.convolutions):
        x = nn.functional.conv2d(x, weights[f"conv.{index}.weight"], weights[f"conv.{index}.bias"], stride).relu()
    x = x.flatten(1)
    for index in range(len(architecture.hidden_sizes) + 1):
        x = x @ weights[f"dense.{index}.weight"].T + weights[f"dense.{index}.bias"]
        if index < len(architecture.hidden_sizes):
            x = torch.where(x > 0, x, x * weights.get(f"slope.{index}", 0))
    return x[:, -1:] + x[:, :-1] - x[:, :-1].mean(1, keepdim=True) if architecture.is_dueling else x


@given(
    input_count=st.sampled_from([1, 4, 49, 150]),
    action_count=st.sampled_from([1, 2, 5, 16, 19]),
    hidden_sizes=st.lists(st.sampled_from([1, 7, 16, 24, 49, 64, 100, 133, 256]), min_size=1, max_size=4),
    batch_size=st.sampled_from([1, 5, 24, 32, 139]),
    options=st.tuples(*[st.booleans()] * 4),
)
def test_compiled_gradient_matches_autograd(input_count, action_count, hidden_sizes, batch_size, options):
    has_prelu, is_dueling, double, huber = options
    rng = np.random.default_rng(batch_size)
    architecture = Architecture(
        (input_count,), action_count, tuple(hidden_sizes), has_prelu=has_prelu, is_dueling=is_dueling
    )
    batch = make_random_batch(architecture, batch_size, rng, voter_count=3, voter_index=1)
    assert_gradient_matches_autograd(architecture, double, huber, [(batch, batch.obs, batch.next_obs)], rng)


def fill_similar_inputs(batch, pattern, rng):
    """Give all observations in `batch` a common background, from which a few elements differ, as `pattern` selects."""
    background = {"one-hot": 0, "grid": rng.integers(2, size=batch.obs.shape[1])}.get(pattern, batch.obs[0].copy())
    for observations in batch.obs, batch.next_obs:
        changed = rng.random(observations.shape) < {"identical": 0, "near threshold": 0.1}.get(pattern, 0.02)
        observations[:] = np.where(changed, 1 if pattern == "one-hot" else observations, background)


@given(
    input_count=st.sampled_from([32, 49, 64, 150]),
    hidden_sizes=st.lists(st.sampled_from([7, 49, 64, 133]), min_size=1, max_size=2),
    batch_size=st.sampled_from([8, 16, 37]),
    pattern=st.sampled_from(["one-hot", "grid", "textured", "identical", "near threshold"]),
    options=st.tuples(*[st.booleans()] * 4),
)
def test_compiled_gradient_matches_autograd_on_delta_encoded_inputs(
    input_count, hidden_sizes, batch_size, pattern, options
):
    has_prelu, is_dueling, double, huber = options
    rng = np.random.default_rng(batch_size)
    architecture = Architecture((input_count,), 3, tuple(hidden_sizes), has_prelu=has_prelu, is_dueling=is_dueling)
    similar_batch = make_random_batch(architecture, batch_size, rng)
    random_batch = make_random_batch(architecture, batch_size, rng)
    fill_similar_inputs(similar_batch, pattern, rng)
    batches = [(batch, batch.obs, batch.next_obs) for batch in (similar_batch, random_batch)]
    assert_gradient_matches_autograd(architecture, double, huber, batches, rng)


def test_outlier_does_not_reduce_precision_of_other_delta_encoded_rows():
    rng, architecture = np.random.default_rng(0), Architecture((64,), 3, (24,))
    learner = build_compiled_learner(
        architecture, make_random_weights(architecture, rng), LearnerSettings(batch_size=16)
    )
    batch = make_random_batch(architecture, 16, rng)
    fill_similar_inputs(batch, "grid", rng)
    learner.compute_td_errors(batch)
    td_errors = learner.get_td_errors().copy()
    batch.obs[0, 5] = 1e8
    learner.compute_td_errors(batch)
    assert learner.arena.network["is_delta_encoded"]
    np.testing.assert_allclose(learner.get_td_errors()[1:], td_errors[1:], atol=1e-5)


def make_random_images(pattern, batch_size, shape, rng):
    images = rng.integers(256, size=(2, batch_size, *shape), dtype=np.uint8)
    if pattern == "noise":
        return images
    background = {"uniform": np.uint8(139), "black": np.uint8(0)}.get(pattern, images[0, 0].copy())
    return np.where(rng.random(images.shape) < (0 if pattern == "identical" else 0.01), images, background)


@given(
    base_shape=st.tuples(st.integers(1, 5), st.integers(1, 5), st.integers(1, 9)),
    convolutions=st.lists(
        st.tuples(st.sampled_from([1, 3, 12, 24, 41, 70]), st.integers(1, 5), st.integers(1, 3)), min_size=1, max_size=3
    ),
    hidden_sizes=st.lists(st.sampled_from([1, 7, 40, 128]), min_size=1, max_size=2),
    batch_size=st.sampled_from([1, 2, 7, 19]),
    patterns=st.lists(st.sampled_from(["noise", "uniform", "black", "textured", "identical"]), min_size=2, max_size=2),
    options=st.tuples(*[st.booleans()] * 4),
)
@example((4, 7, 7), [(12, 8, 4), (24, 4, 2), (24, 3, 1)], [160], 9, ["textured", "uniform"], (False, False, True, True))
def test_convolution_gradient_matches_autograd(base_shape, convolutions, hidden_sizes, batch_size, patterns, options):
    """Cover any kernel and stride, pixels outside every patch, and an arena reused for another image pattern."""
    has_prelu, is_dueling, double, huber = options
    rng, (channels, height, width) = np.random.default_rng(batch_size), base_shape
    for _, kernel, stride in reversed(convolutions):
        height, width = ((length - 1) * stride + rng.integers(stride) + kernel for length in (height, width))
    assume(height * width < 8000)
    shape = (channels, int(height), int(width))
    architecture, batches = Architecture(shape, 3, tuple(hidden_sizes), tuple(convolutions), has_prelu, is_dueling), []
    for pattern in patterns:
        batch = make_random_batch(architecture, batch_size, rng, voter_count=2, voter_index=1)
        images = make_random_images(pattern, batch_size, shape, rng)
        attach_images(batch, images)
        batches.append((batch, *images))
    assert_gradient_matches_autograd(architecture, double, huber, batches, rng)


def assert_gradient_matches_autograd(architecture, double, huber, batches, rng):
    """Assert that the Q-values, TD errors, metrics and gradients of each (batch, obs, next_obs) match autograd."""
    batch_size, scale = len(batches[0][1]), 1 / 255 if architecture.convolutions else 1
    config = LearnerSettings(batch_size=batch_size, double=double, loss="huber" if huber else "squared", beta1=0.0)
    target = make_random_weights(architecture, rng)
    learner = build_compiled_learner(architecture, target, config)
    target = {name: torch.tensor(value, dtype=torch.float64) for name, value in target.items()}
    for batch, obs, next_obs in batches:
        online = make_random_weights(architecture, rng)
        learner.set_weights(online)
        online = {name: torch.tensor(value, dtype=torch.float64, requires_grad=True) for name, value in online.items()}
        best_action = compute_reference_q_values(online if double else target, architecture, next_obs * scale).argmax(1)
        next_q = compute_reference_q_values(target, architecture, next_obs * scale)[range(batch_size), best_action]
        q = compute_reference_q_values(online, architecture, obs * scale)
        taken_q = q[range(batch_size), batch.action.astype(int)]
        td_errors = torch.tensor(batch.reward) + torch.tensor(batch.discount) * next_q - taken_q
        losses = (
            nn.functional.huber_loss(td_errors, torch.zeros_like(td_errors), reduction="none")
            if huber
            else td_errors**2
        )
        loss = (losses * torch.tensor(batch.weight)).mean()
        loss.backward()

        np.testing.assert_allclose(learner.compute_q_values(obs[0]), q[0].detach(), atol=1e-5)
        learner.update_networks(batch)
        np.testing.assert_allclose(learner.get_td_errors(), td_errors.detach(), atol=1e-5)
        np.testing.assert_allclose(learner.pop_metrics(), [taken_q.mean().item(), loss.item()], atol=1e-5, rtol=1e-5)
        for name, gradient in learner.state()["momentum"].items():  # with beta1 = 0, exp_avg equals the gradient
            np.testing.assert_allclose(gradient, online[name].grad, atol=2e-5, rtol=1e-4, err_msg=name)


VARIANTS = {
    "dqn": ({}, {}),
    "double": ({"double": True}, {}),
    "huber": ({"loss": "huber"}, {}),
    "rmsprop, polyak": ({"optimizer": "rmsprop", "target": "polyak"}, {}),
    "centered rmsprop": ({"optimizer": "centered_rmsprop", "alpha": 0.95, "eps": 0.01}, {}),
    "no target, prelu": ({"target": "none"}, {"has_prelu": True}),
    "dueling": ({"double": True}, {"is_dueling": True}),
    "clipped": ({"clip_norm": 0.05, "eps": 1e-3}, {}),  # with a small eps, Adam is invariant to clipping
}
DEVICES = [
    ("cpu", False),
    pytest.param("cuda", False, marks=pytest.mark.gpu),
    pytest.param("cuda", True, marks=pytest.mark.gpu),
]


def build_learner_pair(architecture, config, device="cpu", graphs=False):
    """Return a compiled learner and a torch learner with the same initial weights."""
    weights = make_random_weights(architecture, np.random.default_rng(0))
    compiled = build_compiled_learner(architecture, weights, config)
    return compiled, TorchQLearner(StandardModule(architecture, weights), architecture, config, device, graphs)


def train_and_compare(learners, architecture, config, update_count, rng):
    """Train `learners` on the same random batches, and assert that their Q-values and TD errors agree."""
    for step in range(1, update_count + 1):
        batch = make_random_batch(architecture, config.batch_size, rng)
        obs = batch.obs[0].copy()
        if architecture.convolutions:
            images = make_random_images("textured", config.batch_size, architecture.obs_shape, rng)
            obs = images[0, 0]
            attach_images(batch, images)
        for learner in learners:
            learner.update_networks(batch)
            if config.target == "polyak" or step % 20 == 0:
                learner.sync_target(0.05 if config.target == "polyak" else 1.0)
        np.testing.assert_allclose(*(learner.compute_q_values(obs) for learner in learners), atol=2e-4)
    np.testing.assert_allclose(*(learner.get_td_errors() for learner in learners), atol=2e-4)


@pytest.mark.parametrize(("device", "graphs"), DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_backends_reach_the_same_weights(variant, device, graphs):
    config, architecture = LearnerSettings(lr=3e-4, **VARIANTS[variant][0]), replace(MLP, **VARIANTS[variant][1])
    learners = build_learner_pair(architecture, config, device, graphs)
    initial_weights = learners[0].get_weights()
    train_and_compare(learners, architecture, config, 150, np.random.default_rng(1))
    np.testing.assert_allclose(*(learner.pop_metrics() for learner in learners), rtol=1e-4, atol=1e-3)
    compiled_result, torch_result = (learner.state() for learner in learners)
    for name in initial_weights:
        assert np.abs(compiled_result["online"][name] - initial_weights[name]).max() > 1e-3
        for block in ("online", "target"):
            np.testing.assert_allclose(compiled_result[block][name], torch_result[block][name], atol=2e-5, err_msg=name)


@pytest.mark.parametrize(("device", "graphs"), DEVICES)
@pytest.mark.parametrize("optimizer", ["adam", "rmsprop", "centered_rmsprop"])
def test_each_backend_resumes_from_the_other_backends_state(optimizer, device, graphs):
    config, rng = LearnerSettings(optimizer=optimizer, lr=3e-4), np.random.default_rng(2)
    original_learners = build_learner_pair(MLP, config, device, graphs)
    train_and_compare(original_learners, MLP, config, 30, rng)
    for source, restored in zip(
        original_learners, reversed(build_learner_pair(MLP, config, device, graphs)), strict=True
    ):
        restored.load(source.state())
        train_and_compare([source, restored], MLP, config, 30, rng)


@pytest.mark.parametrize("variant", VARIANTS)
def test_backends_agree_on_images_and_resume_from_each_other(variant):
    config, rng = LearnerSettings(lr=1e-4, batch_size=8, **VARIANTS[variant][0]), np.random.default_rng(3)
    architecture = Architecture((2, 14, 11), 3, (20,), ((5, 4, 2), (9, 2, 1)), **VARIANTS[variant][1])
    original_learners = build_learner_pair(architecture, config)
    train_and_compare(original_learners, architecture, config, 25, rng)
    for source, restored in zip(original_learners, reversed(build_learner_pair(architecture, config)), strict=True):
        restored.load(source.state())
        train_and_compare([source, restored], architecture, config, 5, rng)


def test_convolutions_propagate_nan_and_reject_invalid_frame_indices():
    architecture, rng = Architecture((1, 6, 6), 2, (4,), ((3, 3, 1), (3, 2, 1))), np.random.default_rng(0)
    weights, batch = make_random_weights(architecture, rng), make_random_batch(architecture, 4, rng)
    weights["conv.0.weight"][1] = np.nan
    learner = build_compiled_learner(architecture, weights, LearnerSettings(batch_size=4))
    attach_images(batch, make_random_images("uniform", 4, (1, 6, 6), rng))
    learner.update_networks(batch)
    assert np.isnan(learner.pop_metrics()[1])
    batch.frame_indices[0, 0] = 10**6
    with pytest.raises(ValueError, match="frame index that is out of range"):
        learner.update_networks(batch)


class ViewBasedNetwork(nn.Module):
    """A user network that calls `view`, which requires the default contiguous memory format."""

    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(3 * 13 * 9, 2)

    def forward(self, x):
        return self.dense(x.view(len(x), -1))


@pytest.mark.parametrize(("device", "graphs"), DEVICES)
@pytest.mark.parametrize("convolutions", [((5, 3, 2), (6, 2, 1)), ()], ids=["built-in", "plug-in"])
def test_image_updates_match_reference_torch_loop(convolutions, device, graphs):
    architecture, rng = Architecture((3, 13, 9), 2, (16,), convolutions), np.random.default_rng(0)
    config = LearnerSettings(lr=1e-3, batch_size=6, double=True, loss="huber")
    torch.manual_seed(0)
    network = (
        StandardModule(architecture, make_random_weights(architecture, rng)) if convolutions else ViewBasedNetwork()
    )
    layers = [nn.Conv2d(3, 5, 3, 2), nn.ReLU(), nn.Conv2d(5, 6, 2), nn.ReLU(), nn.Flatten()]
    layers += [nn.Linear(6 * 5 * 3, 16), nn.ReLU(), nn.Linear(16, 2)]
    online = nn.Sequential(*layers if convolutions else [nn.Flatten(), nn.Linear(3 * 13 * 9, 2)]).double()
    online.load_state_dict(dict(zip(online.state_dict(), network.state_dict().values(), strict=True)))
    target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), config.lr, eps=config.eps)
    learner = TorchQLearner(network, architecture, config, device, graphs)
    for _ in range(12):
        batch = make_random_batch(architecture, 6, rng)
        images = rng.integers(256, size=(2, 6, 3, 13, 9), dtype=np.uint8)
        attach_images(batch, images, device)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            learner.update_networks(batch)
        (obs, next_obs), rows = torch.tensor(images / 255), range(6)
        next_q = target(next_obs)[rows, online(next_obs).argmax(1)].detach()
        td_target = torch.tensor(batch.reward) + torch.tensor(batch.discount) * next_q
        q = online(obs)[rows, batch.action.astype(int)]
        optimizer.zero_grad()
        (nn.functional.huber_loss(q, td_target, reduction="none") * torch.tensor(batch.weight)).mean().backward()
        optimizer.step()
        np.testing.assert_allclose(learner.get_td_errors(), (td_target - q).detach(), atol=1e-4)
    for actual, expected in zip(learner.get_weights().values(), online.parameters(), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)
    np.testing.assert_allclose(learner.compute_q_values(images[0, 0]), online(obs)[0].detach(), atol=2e-3)


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("is_dueling", [False, True])
def test_td_target_maximizes_over_legal_actions(double, is_dueling):
    architecture, rng = replace(MLP, is_dueling=is_dueling), np.random.default_rng(0)
    batch = make_random_batch(architecture, 32, rng, masked=True)
    assert not batch.next_mask.any(1).all()  # some masks are all zero, which means that every action is legal
    weights = {"target": make_random_weights(architecture, np.random.default_rng(0))}
    weights["online"] = make_random_weights(architecture, rng)

    def compute_q_values(network, obs):
        float64_weights = {name: torch.tensor(value, dtype=torch.float64) for name, value in weights[network].items()}
        return compute_reference_q_values(float64_weights, architecture, obs).numpy()

    selection_q_values, expected = compute_q_values("online" if double else "target", batch.next_obs), []
    for row, mask in enumerate(batch.next_mask):
        best_action = max(np.flatnonzero(mask) if mask.any() else range(3), key=selection_q_values[row].__getitem__)
        td_target = (
            batch.reward[row] + batch.discount[row] * compute_q_values("target", batch.next_obs)[row, best_action]
        )
        expected.append(td_target - compute_q_values("online", batch.obs)[row, int(batch.action[row])])
    for learner in build_learner_pair(architecture, LearnerSettings(double=double)):
        learner.set_weights(weights["online"])
        learner.update_networks(batch)
        np.testing.assert_allclose(learner.get_td_errors(), expected, atol=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("convolutions", [(), ((5, 3, 2),)], ids=["vectors", "images"])
def test_torch_learner_keeps_all_tensors_on_its_device(variant, convolutions, monkeypatch):
    """Torch's meta device stores no data, but like a GPU it raises on operations that mix in CPU tensors."""
    # Fused Adam has no kernel for this device. The unfused one also keeps its moments on the parameters' device.
    monkeypatch.setattr(torch.optim, "Adam", lambda *args, adam=torch.optim.Adam, **_: adam(*args))
    architecture = Architecture((2, 9, 9) if convolutions else (5,), 3, (8,), convolutions, **VARIANTS[variant][1])
    config, rng = LearnerSettings(batch_size=4, **VARIANTS[variant][0]), np.random.default_rng(0)
    learner = build_learner_pair(architecture, config, "meta")[1]
    batch = make_random_batch(architecture, 4, rng, masked=True)
    if convolutions:
        attach_images(batch, make_random_images("noise", 4, architecture.obs_shape, rng), "meta")
    for _ in range(2):
        learner.update_networks(batch)
        learner.compute_td_errors(batch)
        learner.sync_target(0.5)
    learner.sync_target()
    learner._evaluate_observation(False)
    network = learner.network
    tensors = [value for value in vars(learner).values() if isinstance(value, torch.Tensor)]
    tensors += [tensor for module in (network.online, network.target) for tensor in module.state_dict().values()]
    assert {tensor.device.type for tensor in tensors} == {"meta"}
    assert all(parameter.grad is not None for parameter in network.online.parameters())


@pytest.mark.parametrize("optimizer", ["adam", "centered_rmsprop"])
def test_network_smaller_than_optimizer_pipeline_lag_matches_torch(optimizer):
    architecture, config = Architecture((1,), 2, (3,)), LearnerSettings(lr=1e-2, optimizer=optimizer, eps=1e-3)
    train_and_compare(build_learner_pair(architecture, config), architecture, config, 30, np.random.default_rng(0))


def test_compute_td_errors_does_not_change_weights():
    batch = make_random_batch(MLP, 1, np.random.default_rng(0))
    learners = build_learner_pair(MLP, LearnerSettings())
    for learner in learners:
        initial_weights = learner.get_weights()
        learner.compute_td_errors(batch)
        np.testing.assert_equal(learner.get_weights(), initial_weights)
        td_target = batch.reward[0] + batch.discount[0] * learner.compute_q_values(batch.next_obs[0].copy()).max()
        assert learner.get_td_errors()[0] == pytest.approx(
            td_target - learner.compute_q_values(batch.obs[0].copy())[int(batch.action[0])], abs=1e-5
        )


def test_kernel_rejects_a_batch_that_would_overrun_its_arena():
    learner, rng = build_learner_pair(MLP, LearnerSettings(batch_size=8))[0], np.random.default_rng(0)
    with pytest.raises(ValueError, match="does not fit"):
        learner.update_networks(make_random_batch(MLP, 9, rng))
    with pytest.raises(ValueError, match="no output for"):
        learner.update_networks(make_random_batch(replace(MLP, action_count=50), 8, rng))


@pytest.mark.parametrize("backend_index", [0, 1], ids=["compiled", "torch"])
def test_moments_of_dead_units_are_flushed_to_zero(backend_index):
    learner = build_learner_pair(MLP, LearnerSettings(beta2=0.9))[backend_index]
    batch = make_random_batch(MLP, 32, np.random.default_rng(0))
    learner.update_networks(batch)
    batch.weight[:] = 0
    for _ in range(850):  # 0.9^850 is 1e-39
        learner.update_networks(batch)
    assert not any(moment.any() for block in ("momentum", "square") for moment in learner.state()[block].values())
    assert np.float32(1e-30) * np.float32(1e-10) > 0  # denormals are not flushed globally


@pytest.mark.parametrize(("init", "bound"), [("glorot", (6 / 500) ** 0.5), ("torch", 200**-0.5)])
def test_initial_weights_are_uniform_within_the_stated_bound(init, bound):
    weights = initialize_weights(Architecture((200,), 2, (300,)), init, np.random.default_rng(0))
    assert np.abs(weights["dense.0.weight"]).max() == pytest.approx(bound, rel=1e-3)
    assert weights["dense.0.weight"].std() == pytest.approx(bound / 3**0.5, rel=0.01)
    assert weights["dense.0.bias"].any() == (init == "torch")


def test_gradients_are_correct_with_the_other_simd_width():
    """LLVM splits vectors that are wider than the CPU's, so any machine can test both tile sets and paddings."""
    script = f"""
import sys, pytest, grouplearn.utils.jit as jit
jit.CPU_FEATURES = {"" if HAS_AVX512 else "+avx512f"!r}
from grouplearn.learners.compiled.simd import LANES
assert LANES != {LANES}
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", {__file__!r}, "-k", "gradient_matches_autograd"]))
"""
    environment = os.environ | {"NUMBA_OPT": "1"}  # compilation dominates this test's duration
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stdout + process.stderr
