"""The built-in metrics equal independent calculations in torch, and leave training unchanged."""

import copy
from collections import defaultdict

import numpy as np
import pytest
import torch
from conftest import PLUGINS_DIRECTORY, combine_overrides, compose_run_config, make_trainer

from grouplearn.envs.base import Spaces
from grouplearn.learners.architecture import Architecture, build_architectures, initialize_weights
from grouplearn.learners.base import select_network_weights
from grouplearn.learners.inference import run_forward_pass
from grouplearn.learners.torch.networks import StandardModule
from grouplearn.replay.device_frames import get_images
from grouplearn.training.factory import build_env_factory

INTERVAL = 8  # so short that every update is sampled
COMMON = f"roster=a16_a8 selector=round_robin device=cpu learner.batch_size=8 replay.warmup=1 learner.update_every=1 \
learner.updates_per_step=1 learner.lr=0.02 learner.loss=squared learner.double=false learner.n_step=1 eval.every=1 \
diagnostics=true diagnostics_every_steps={INTERVAL} train.episodes=null train.max_steps={6 * INTERVAL}"
IMAGES = "env=gym env.id=synthetic_envs:Beacon-v0"
CONTINUOUS = "env=gym env.id=continuous_envs:Aim-v0"
OVERRIDES_BY_CASE = {
    "vectors": "",
    "clipped": "learner.clip_norm=0.01 sharing=mixed replay.prioritized=true network.activation=prelu",
    "torch clipped": "backend=torch learner.clip_norm=0.01",
    "images": IMAGES,
    "torch images": f"{IMAGES} backend=torch",
    "masks": "env=gym env.id=edge_cases:EdgeCaseMaskedActions-v0",
    "voters": "protocol=cs_dqn sharing=class_specific roster=a8",
    "plug-in": "algorithm._target_=algorithms.RewardLogging",
    "SAC": CONTINUOUS,
    "torch SAC": f"{CONTINUOUS} backend=torch",
}


def build_overrides(case_overrides, *overrides):
    return combine_overrides(COMMON.split(), case_overrides.split(), overrides)


def record_updates(trainer):
    """Return a list that receives, for each update step of each agent, its learners' states and minibatches."""
    updates = []
    for agent in trainer.group.agents:

        def run_and_record(progress, agent=agent, run_due_updates=agent.run_due_updates):
            states, count = (
                copy.deepcopy([learner.state() for learner in agent.learners]),
                progress.updates[agent.index],
            )
            run_due_updates(progress)
            batches = [read_batch(batch) for batch in agent.batches] if progress.updates[agent.index] > count else []
            weights = [learner.get_weights() for learner in agent.learners]
            updates.append((progress.steps, agent.index, states, batches, weights))

        agent.run_due_updates = run_and_record
    return updates


def read_batch(batch):
    names = (
        "obs",
        "next_obs",
        "action",
        "continuous_action",
        "reward",
        "discount",
        "weight",
        "next_mask",
        "source_agent",
    )
    tensors = {name: torch.tensor(getattr(batch, name).copy()) for name in names}
    if batch.frames is not None:
        tensors["obs"], tensors["next_obs"] = get_images(batch) / 255
    return tensors


def mask_outputs(outputs, mask):
    return outputs.masked_fill((mask == 0) & mask.any(1, keepdim=True), -torch.inf) if mask.numel() else outputs


def compute_gradient_norm(network, td_errors, weight):
    gradients = torch.autograd.grad((td_errors**2 * weight).mean(), list(network.parameters()))
    return float(torch.cat([gradient.flatten() for gradient in gradients]).norm())


def repeat_dqn_update(architecture, state, batch):
    online, target = (StandardModule(architecture, state[name]) for name in ("online", "target"))
    next_values = mask_outputs(target(batch["next_obs"]), batch["next_mask"]).max(1).values.detach()
    q_values = online(batch["obs"]).gather(1, batch["action"].long()[:, None])[:, 0]
    td_errors = batch["reward"] + batch["discount"] * next_values - q_values
    return td_errors.detach(), compute_gradient_norm(online, td_errors, batch["weight"])


def repeat_sac_update(architecture, state, batch):
    rng = np.random.default_rng()
    rng.bit_generator.state = state["rng"]
    noise = torch.tensor(rng.standard_normal((2, *batch["continuous_action"].shape), np.float32)[0])
    actor = StandardModule(architecture, state["actor"]["online"]).double()
    mean, log_std = actor(batch["next_obs"].double()).chunk(2, 1)
    normal = torch.distributions.Normal(mean, log_std.clamp(-20, 2).exp())
    pre_tanh = mean + normal.scale * noise
    log_prob = (
        normal.log_prob(pre_tanh) - torch.distributions.TanhTransform().log_abs_det_jacobian(pre_tanh, None)
    ).sum(1)
    online, targets = (
        [StandardModule(architecture.critic, state[name][role]) for name in ("critic1", "critic2")]
        for role in ("online", "target")
    )
    next_q = torch.minimum(*(critic(batch["next_obs"], pre_tanh.tanh().float())[:, 0] for critic in targets))
    td_targets = (batch["reward"] + batch["discount"] * (next_q - actor.log_temperature.exp() * log_prob)).detach()
    td_errors = [td_targets - critic(batch["obs"], batch["continuous_action"])[:, 0] for critic in online]
    norms = [compute_gradient_norm(*pair, batch["weight"]) for pair in zip(online, td_errors, strict=True)]
    return sum(td_errors).detach() / 2, np.mean(norms)


@torch.no_grad()
def evaluate_network(architecture, weights, obs, mask):
    """Return the greedy actions, and Sokar et al.'s score of each hidden unit."""
    network = StandardModule(architecture, select_network_weights("actor", weights) or weights)
    scores = []

    def record_scores(module, inputs):
        values, channels = inputs[0].abs(), network.conv[-1].out_channels if network.conv else 0
        if module is network.dense[0]:
            values = values.reshape(len(values), channels, -1).mean(2)
        scores.extend((values.mean(0) / values.mean().clamp(min=1e-30)).tolist())

    for layer in network.dense[0 if network.conv else 1 :]:
        layer.register_forward_pre_hook(record_scores)
    outputs = network(obs)
    actions = outputs.chunk(2, 1)[0].tanh() if architecture.is_actor else mask_outputs(outputs, mask).argmax(1)
    return actions, np.array(scores)


def compute_expected_metrics(names, architectures, updates, step, agent_index):
    """Return the metrics of one agent at `step`, except overestimation, from the recorded `updates`."""
    architecture, values = architectures[agent_index], defaultdict(list)
    agent_updates = [u for u in updates if step - INTERVAL < u[0] <= step and u[1] == agent_index and u[3]]
    repeat_update = repeat_sac_update if architecture.is_actor else repeat_dqn_update
    for _, _, states, batches, _ in agent_updates:
        for state, batch in zip(states, batches, strict=True):
            td_errors, norm = repeat_update(architecture, state, batch)
            values["gradient_norm"].append(norm)
            for source, name in enumerate(names):
                values[f"batch_fraction/{name}"] += (batch["source_agent"] == source).tolist()
                values[f"td_error/{name}"] += td_errors[batch["source_agent"] == source].abs().tolist()
    for index, state in enumerate(agent_updates[-1][2]):
        batches = [update[3][index] for update in agent_updates]
        mask = torch.cat([batch["next_mask"] for batch in batches])
        obs = torch.cat([batch["next_obs" if mask.numel() else "obs"] for batch in batches])
        actions, scores = evaluate_network(architecture, agent_updates[-1][4][index], obs, mask)
        values["dormant_fraction"].append(np.mean(scores <= 0.025))
        previous, _ = evaluate_network(architecture, state.get("actor", state)["online"], obs, mask)
        values["policy_churn"].append((actions - previous).abs() if architecture.is_actor else actions != previous)
        for _, other, _, _, weights in (u for u in updates if u[0] == step and u[1] != agent_index):
            other_actions, _ = evaluate_network(architectures[other], weights[index], obs, mask)
            if architecture.is_actor:
                values[f"action_distance/{names[other]}"].append((actions - other_actions).abs())
            else:
                values[f"action_agreement/{names[other]}"].append(actions == other_actions)
    return {name: np.mean([np.asarray(value) for value in items]) for name, items in values.items() if items}


@pytest.mark.parametrize("case", OVERRIDES_BY_CASE)
def test_metrics_equal_an_independent_calculation(case):
    overrides = build_overrides(OVERRIDES_BY_CASE[case])
    if case == "voters":
        overrides.remove("selector=round_robin")
    condition = compose_run_config(*overrides, config_dir=PLUGINS_DIRECTORY).condition
    trainer = make_trainer(*overrides, config_dir=PLUGINS_DIRECTORY)
    architectures = [first for first, *_ in build_architectures(condition, Spaces.from_env(trainer.env))]
    updates, names = record_updates(trainer), trainer.progress.agents
    list(trainer.run_training())
    logged = defaultdict(dict)
    for record in trainer.metrics.pop_records():
        if record.metric not in ("overestimation", "batch_reward"):
            logged[record.env_steps, record.agent][record.metric] = record.value
    assert len(logged) == 6 * len(names)
    for (step, name), values in logged.items():
        expected = compute_expected_metrics(names, architectures, updates, step, names.index(name))
        assert values == pytest.approx(expected, rel=2e-3, abs=1e-5)


def test_private_buffers_contain_only_the_agents_own_transitions():
    trainer = make_trainer(*build_overrides("sharing=private learner.update_every=3 diagnostics_every_steps=48"))
    list(trainer.run_training())
    values = {(record.agent, record.metric): record.value for record in trainer.metrics.pop_records()}
    assert (values["a8", "batch_fraction/a8"], values["a8", "batch_fraction/a16"]) == (1, 0)
    assert ("a8", "td_error/a16") not in values


def test_overestimation_is_q_minus_the_discounted_return_of_a_greedy_episode():
    overrides = build_overrides("env=gym env.id=synthetic_envs:ThreeLives-v0 learner.gamma=0.9 train.max_steps=16")
    trainer = make_trainer(*overrides, config_dir=PLUGINS_DIRECTORY)
    condition = compose_run_config(*overrides, config_dir=PLUGINS_DIRECTORY).condition
    episodes, env = trainer.run_training(), build_env_factory(condition.env).make_env()
    next(episodes)  # 12 steps with a reward of 1, and then an evaluation
    observations = np.float32([env.reset(seed=0)[0], *(env.step(0)[0] for _ in range(11))])
    expected = {}
    for agent, (architecture,) in zip(
        trainer.group.agents, build_architectures(condition, Spaces.from_env(env)), strict=True
    ):
        q_values = StandardModule(architecture, agent.learners[0].get_weights())(torch.tensor(observations)).detach()
        expected[agent.name, 16] = np.mean(q_values.numpy().max(1) - (1 - 0.9 ** np.arange(12, 0, -1)) / 0.1)
    next(episodes)
    records = [record for record in trainer.metrics.pop_records() if record.metric == "overestimation"]
    assert {(record.agent, record.env_steps): record.value for record in records} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "case_overrides",
    [
        "sharing=selective replay.prioritized=true agents.a8.learner.update_every=20",
        "agents.a8.frozen=true diagnostics_every_steps=1",
        IMAGES,
        CONTINUOUS,
        f"{CONTINUOUS} env.kwargs.image=true train.max_steps=16",
        "algorithm._target_=algorithms.NoisyTargets agents.a8.network=stateful",
        "algorithm=qr_dqn agents.a8.network=noisy learner.dueling=true",
    ],
)
def test_diagnostics_change_no_bit_of_training(case_overrides):
    results = []
    for is_enabled in ("false", "true"):
        overrides = build_overrides(case_overrides, f"diagnostics={is_enabled}")
        trainer = make_trainer(*overrides, config_dir=PLUGINS_DIRECTORY)
        episodes = [(episode, [e.reward for e in evaluations]) for episode, evaluations in trainer.run_training()]
        weights = [agent.learners[0].get_weights() for agent in trainer.group.agents]
        results.append((episodes, [value.tobytes() for arrays in weights for value in arrays.values()]))
    assert results[0] == results[1]
    assert {"gradient_norm", "policy_churn"} <= {record.metric for record in trainer.metrics.pop_records()}


def test_numpy_forward_pass_equals_torch_for_strided_convolutions_and_dueling_quantiles():
    architecture = Architecture((2, 13, 11), 3, (7, 5), ((4, 4, 2), (6, 2, 1)), is_dueling=True, outputs_per_action=4)
    rng = np.random.default_rng(0)
    weights, images = (
        initialize_weights(architecture, "torch", rng),
        rng.integers(256, size=(5, 2, 13, 11), dtype=np.uint8),
    )
    outputs = StandardModule(architecture, weights)(torch.tensor(images) / 255).detach().reshape(5, 4, 4)
    expected = (outputs[:, :3] - outputs[:, :3].mean(1, keepdim=True) + outputs[:, 3:]).mean(2)
    np.testing.assert_allclose(run_forward_pass(architecture, weights, images).outputs, expected, atol=1e-6)
