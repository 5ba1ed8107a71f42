"""Mixers and messages, against games with known solutions, TorchRL's losses, and the other backend."""

import numpy as np
import pytest
import torch
from conftest import PLUGINS_DIRECTORY, combine_overrides, compose_run_config, make_trainer
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import QMixer, QValueModule, VDNMixer
from torchrl.objectives import DQNLoss, QMixerLoss, SoftUpdate

from grouplearn.learners.base import select_network_weights
from grouplearn.learners.factory import DevicePlacement, build_q_learner
from grouplearn.training.factory import build_trainer

CROWD = ["env=pettingzoo", "env.id=team_envs.Crowd", "roster=a16", "replay.warmup=4", "learner.batch_size=8"]
CHANGING = "env.kwargs.presence=[[0,1,2,4,5],[0,1,2,3],[2,3,4,5]]"


def train_team(episode_count, *overrides):
    trainer = make_trainer(*combine_overrides(CROWD, overrides), config_dir=PLUGINS_DIRECTORY)
    for _ in range(episode_count):
        trainer.run_training_episode()
    return trainer


def train_game(name, episode_count, *overrides):
    """Train with uniformly random actions, so that the least-squares solution is known."""
    settings = ["epsilon.floor=1", "learner.loss=squared", "learner.target_every=25", "learner.lr=5e-3"]
    settings += ["learner.batch_size=128", "replay.warmup=1000", "eval.episodes=100", "learner.update_every=2"]
    return train_team(episode_count, f"env.id=team_envs.{name}", *settings, *overrides)


def compute_team_score(trainer):
    return np.mean([record.reward for record in trainer.run_final_evaluation() if record.agent == "team"])


def compute_joint_values(trainer, stage):
    """Return the learned team value of each joint action at `stage` of the two-step game."""
    state = np.eye(3, dtype=np.float32)[stage]
    first, second = (agent.learners[0].compute_q_values(state).tolist() for agent in trainer.group.agents)
    learner = trainer.group.joint_updater.learners[0]
    outputs = [network.online(torch.tensor(state).expand(4, 3)) for network in learner._network.state_learners]
    q_values = torch.cartesian_prod(torch.tensor(first), torch.tensor(second))
    return learner._mixer.mix_values(q_values, *outputs).reshape(2, 2).numpy()


def test_qmix_solves_the_two_step_game():
    trainer = train_game("TwoStepGame", 1100, "mixer=qmix")
    assert compute_team_score(trainer) == 8
    np.testing.assert_allclose(compute_joint_values(trainer, 2), [[0, 1], [1, 8]], atol=0.3)
    np.testing.assert_allclose(compute_joint_values(trainer, 0), 0.9 * np.array([[7, 7], [8, 8]]), atol=0.3)


def test_vdn_learns_the_best_additive_fit_and_so_misses_the_optimum():
    trainer = train_game("TwoStepGame", 1100, "mixer=vdn")
    assert compute_team_score(trainer) == 7
    np.testing.assert_allclose(compute_joint_values(trainer, 2), [[-1.5, 2.5], [2.5, 6.5]], atol=0.5)


def test_independent_learners_average_over_their_partners_actions():
    trainer = train_game("TwoStepGame", 1100)
    assert compute_team_score(trainer) == 7
    q_values = trainer.group.agents[0].learners[0].compute_q_values(np.eye(3, dtype=np.float32)[2])
    np.testing.assert_allclose(q_values, [0.5, 4.5], atol=0.5)


@pytest.mark.parametrize(
    ("overrides", "expected_score", "tolerance"),
    [([], 1 / 3, 0.12), (["communication=mean"], 1, 0), (["communication=mean", "mixer=vdn"], 1, 0)],
)
def test_messages_convey_an_answer_that_only_the_other_agent_sees(overrides, expected_score, tolerance):
    trainer = train_game("HiddenAnswer", 500, "replay.warmup=200", *overrides)
    assert compute_team_score(trainer) == pytest.approx(expected_score, abs=tolerance)


class AgentNetworks(nn.Module):
    """The agents' MLPs as TorchRL takes them: from (batch, agent, observation) to (batch, agent, action)."""

    def __init__(self, agent_weights):
        super().__init__()
        self.networks = nn.ModuleList(map(build_mlp, agent_weights))

    def forward(self, observations):
        return torch.stack([network(observations[..., index, :]) for index, network in enumerate(self.networks)], -2)


def build_mlp(weights):
    layers = []
    for index in range(len(weights) // 2):
        layers += [nn.Linear(*weights[f"dense.{index}.weight"].shape[::-1]), nn.ReLU()]
        layer_weights = select_network_weights(f"dense.{index}", weights)
        layers[-2].load_state_dict({name: torch.tensor(value) for name, value in layer_weights.items()})
    return nn.Sequential(*layers[:-1])


def build_torchrl_mixer(trainer, state_size):
    """Return TorchRL's mixer with the weights of the trainer's."""
    state_learners = trainer.group.joint_updater.learners[0]._network.state_learners
    if not state_learners:
        return TensorDictModule(VDNMixer(3, "cpu"), [("agents", "chosen_action_value")], ["chosen_action_value"])
    mixer, (hypernetwork, value) = QMixer((state_size,), 32, 3, "cpu"), (net.get_weights() for net in state_learners)
    for name in ("weight", "bias"):
        parts = torch.tensor(hypernetwork[f"dense.0.{name}"]).split([96, 32, 32])
        for layer, part in zip((mixer.hyper_w_1, mixer.hyper_b_1, mixer.hyper_w_final), parts, strict=True):
            getattr(layer, name).data = part
    mixer.V.load_state_dict(build_mlp(value).state_dict())
    return TensorDictModule(mixer, [("agents", "chosen_action_value"), "state"], ["chosen_action_value"])


def build_torchrl_loss(trainer, mixer_name):
    networks = AgentNetworks([agent.learners[0].get_weights() for agent in trainer.group.agents])
    keys = [("agents", name) for name in ("action", "action_value", "chosen_action_value")]
    policy = TensorDictSequential(
        TensorDictModule(networks, [("agents", "observation")], [keys[1]]),
        QValueModule(action_value_key=keys[1], out_keys=keys, action_space="categorical"),
    )
    if mixer_name == "none":
        loss = DQNLoss(policy, action_space="categorical")
        loss.set_keys(action=keys[0], action_value=keys[1], value=keys[2])
    else:
        loss = QMixerLoss(policy, build_torchrl_mixer(trainer, 54), action_space="categorical")
    loss.make_value_estimator(gamma=0.9)
    SoftUpdate(loss, tau=0.5)  # without an updater, TorchRL warns
    return loss


@pytest.mark.parametrize("backend", ["compiled", "torch"])
@pytest.mark.parametrize("mixer_name", ["none", "vdn", "qmix"])
def test_losses_equal_torchrls(mixer_name, backend):
    """The batch is one episode of simple_spread, recorded beside the trainer. Its last step counts as terminal."""
    overrides = ["env.id=mpe2.simple_spread_v4", "learner.loss=squared", "learner.double=false", "learner.gamma=0.9"]
    overrides += [f"mixer={mixer_name}", f"backend={backend}", "replay.warmup=99", "learner.batch_size=25"]
    trainer = train_team(0, *overrides)
    for learner in [] if mixer_name == "none" else trainer.group.joint_updater.learners[0]._network.state_learners:
        learner.set_weights({name: 10 * value for name, value in learner.get_weights().items()})  # they start near 0
        learner.sync_target()
    parallel_env, steps = trainer.env.parallel_env, []
    original_step = parallel_env.step

    def record_step(actions):
        state = parallel_env.state()
        observations, rewards, terminations, truncations, infos = original_step(actions)
        steps.append((state, list(actions.values()), list(rewards.values()), parallel_env.state()))
        return observations, rewards, truncations, terminations, infos

    parallel_env.step = record_step
    trainer.run_training_episode()
    states, actions, rewards, next_states = (torch.tensor(np.array(column)) for column in zip(*steps, strict=True))
    rewards, done = rewards.float()[..., None], torch.arange(25)[:, None] == 24
    rewards, done = (rewards, done[:, None].expand(25, 3, 1)) if mixer_name == "none" else (rewards.mean(1), done)
    batch = TensorDict(
        agents=TensorDict(observation=states.view(25, 3, 18), action=actions, batch_size=[25, 3]),
        state=states,
        next={
            "agents": TensorDict(observation=next_states.view(25, 3, 18), batch_size=[25, 3]),
            **{"state": next_states, "reward": rewards, "done": done, "terminated": done},
        },
        batch_size=[25],
    )
    expected_loss = build_torchrl_loss(trainer, mixer_name)(batch)["loss"].item()

    losses = []
    for agent in trainer.group.trainable_agents:
        agent.batches[0].rows[...] = agent.samplers[0].buffer.table[:25]
        agent.learners[0].update_networks(agent.batches[0])
        losses.append(agent.learners[0].pop_metrics()[1])
    assert np.mean(losses) == pytest.approx(expected_loss, rel=1e-5)


def collect_team_weights(trainer):
    learners = [learner for agent in trainer.group.agents for learner in agent.learners]
    learners += trainer.group.joint_updater.learners[0]._network.state_learners
    return np.concatenate([value.ravel() for learner in learners for _, value in sorted(learner.get_weights().items())])


@pytest.mark.parametrize(
    "overrides",
    [
        ["mixer=qmix", "communication=mean", "communication.size=5", CHANGING, "env.kwargs.masks=true"],
        ["communication=mean", "parameter_sharing=true", CHANGING, "learner.clip_norm=0.5"],
        ["communication=mean", "env.kwargs.actions=[multi,shifted]", "learner.dueling=true", "roster=a8_a20"],
        ["mixer=vdn", "communication=mean", "agents.p1.frozen=true", "network.activation=prelu"],
        ["mixer=qmix", "env.kwargs.images=true", "parameter_sharing=true"],
    ],
)
def test_compiled_networks_get_the_gradients_that_autograd_gives(overrides):
    overrides = [*overrides, "epsilon.floor=1", "learner.eps=1e-3", "learner.target_every=4"]
    initial = collect_team_weights(train_team(0, *overrides))
    compiled, reference = (
        collect_team_weights(train_team(3, *overrides, f"backend={b}")) for b in ("compiled", "torch")
    )
    np.testing.assert_allclose(compiled, reference, atol=2e-5)
    assert np.abs(compiled - initial).max() > 2e-3


def test_a_frozen_member_keeps_its_weights_while_its_teammates_learn_to_inform_it():
    trainer = train_team(0, "mixer=vdn", "communication=mean", "agents.p0.frozen=true")
    before = [agent.learners[0].get_weights() for agent in trainer.group.agents]
    record = trainer.run_training_episode()
    for agent, weights in zip(trainer.group.agents, before, strict=True):
        changed = [(value != weights[name]).any() for name, value in agent.learners[0].get_weights().items()]
        assert changed == [agent.name != "p0"] * 10
    assert [update.updates for update in record.update_records] == trainer.progress.updates == [0, 3, 3]


@pytest.mark.parametrize(
    ("decision", "is_stored"),
    [
        (["decision=margin"], lambda votes: sum(votes) == 1),
        (["decision=cancel"], lambda votes: sum(votes) >= 1),
        (["decision=cancel", "decision.otherwise=repeat"], lambda votes: True),
    ],
)
@pytest.mark.parametrize("take_bias", [-3.0, 3.0])
def test_voters_bootstrap_from_the_best_votes_that_their_rule_can_store(decision, is_stored, take_bias):
    overrides = ["env=gym", "env.id=Acrobot-v1", "env.max_steps=8", "sharing=class_specific", "mixer=vdn", *decision]
    trainer = make_trainer(*overrides, "roster=a8", "learner.batch_size=8", "learner.double=false")
    trainer.run_training_episode()
    voters, updater = trainer.group.agents[0].learners, trainer.group.joint_updater
    for voter in voters:
        voter.set_weights(voter.get_weights() | {"dense.2.bias": np.array([0, take_bias], np.float32)})
        voter.sync_target()
    batch = updater.batches[0]
    batch.rows[...] = updater.samplers[0].buffer.table[:8]

    def compute_team_value(obs, votes):
        return sum(voter.compute_q_values(obs)[int(vote)] for voter, vote in zip(voters, votes, strict=True))

    expected = [
        reward
        + 0.99 * max(compute_team_value(next_obs, votes) for votes in np.ndindex(2, 2, 2) if is_stored(votes))
        - compute_team_value(obs, stored_votes)
        for obs, stored_votes, reward, next_obs in zip(
            batch.obs, batch.action_columns, batch.reward, batch.next_obs, strict=True
        )
    ]
    updater.learners[0].update_networks(batch)
    np.testing.assert_allclose(updater.learners[0].get_member_td_errors(0), expected, atol=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [["communication=mean", "env.kwargs.actions=[multi,discrete]", "learner.dueling=true"], ["mixer=qmix", CHANGING]],
)
def test_the_joint_update_keeps_all_tensors_on_its_device(overrides, monkeypatch):
    """Torch's meta device stores no data, but like a GPU it raises on operations that mix in CPU tensors."""
    monkeypatch.setattr("grouplearn.training.group_factory.build_state_learner", build_q_learner)  # it reads weights
    monkeypatch.setattr(torch.optim, "Adam", lambda *args, adam=torch.optim.Adam, **_: adam(*args))
    batch = train_team(2, *overrides).group.joint_updater.batches[0]
    config = compose_run_config(*CROWD, *overrides, config_dir=PLUGINS_DIRECTORY)
    (learner,) = build_trainer(config, DevicePlacement("torch", "meta")).group.joint_updater.learners
    learner.update_networks(batch)
    for network in learner._network.trained_networks:
        assert {parameter.grad.device.type for parameter in network.online.parameters()} == {"meta"}
