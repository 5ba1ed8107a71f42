"""Algorithms written in torch: on compiled networks against torch's own, and the interface that they get."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from conftest import REPOSITORY_ROOT, combine_overrides, make_trainer, read_run_contents, train_short_run
from scipy import stats

import grouplearn
from grouplearn.learners.torch.dqn import Minibatch, TorchDQN, of_actions
from grouplearn.learners.torch.noisy_network import NoisyLinear
from grouplearn.learners.torch.qr_dqn import TorchQRDQN
from grouplearn.learners.torch.sac import TorchSAC, lower_value
from grouplearn.settings import LearnerSettings

EXAMPLES = REPOSITORY_ROOT / "examples" / "my_lab"
# A large eps keeps Adam from amplifying rounding errors, and from hiding a gradient's scale.
SMALL = "roster=a12_a8 replay.warmup=6 learner.batch_size=6 learner.lr=0.01 learner.eps=0.01 device=cpu"
RANDOM_ACTIONS = "epsilon=linear epsilon.start=1 epsilon.floor=1"
CARTPOLE = f"{SMALL} {RANDOM_ACTIONS} env.max_steps=8"
MINATAR = f"{SMALL} {RANDOM_ACTIONS} env=minatar env.max_steps=8 roster.channels=[[3],[2]] learner.optimizer=adam"
PENDULUM = f"{SMALL} env=gym env.id=Pendulum-v1 env.max_steps=8"


class Inherited(TorchDQN):
    pass


class InPlaceLosses(TorchDQN):
    def losses(self, batch, q, goals, settings):
        return (of_actions(q.mul_(2), batch.action) - goals) ** 2


class UnusualCalls(TorchDQN):
    """Calls the networks on more rows than a batch, on modified observations, and for an input gradient."""

    def goals(self, batch, online, target, settings):
        values = target(torch.cat([batch.obs, batch.next_obs])).amax(1).view(2, -1).mean(0)
        with torch.enable_grad():
            obs = batch.obs.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(online(obs).sum(), obs)
        return batch.reward + values + gradient.flatten(1).sum(1) + target(batch.next_obs.mul_(0.5)).amax(1)


class InheritedSAC(TorchSAC):
    pass


class TorchTargetsSAC(TorchSAC):
    def goals(self, batch, networks, noise):
        return super().goals(batch, networks, noise)


class TwoPassSAC(TorchSAC):
    """Uses each network twice in one loss, and a partner's and the target critics too."""

    def actor_loss(self, batch, networks, noise):
        action = networks.actor(batch.next_obs)[0].tanh()
        (partner,) = self.partners.values()
        values = [lower_value(each, batch.obs, action) for each in (networks.target_critics, partner.critics)]
        return (
            super().actor_loss(batch, networks, noise) - (sum(values) + networks.critics[0](batch.obs, action)).mean()
        )


@dataclass
class Categorical(TorchDQN):
    """Has logits as outputs, which its own reduction turns into Q-values, and a tuple as its target."""

    outputs_per_action = 3

    def compute_q_values(self, outputs):
        return outputs.softmax(2) @ torch.tensor([-1.0, 0.0, 2.0])

    def goals(self, batch, online, target, settings):
        return batch.reward, target(batch.next_obs).softmax(2).mean(1)

    def losses(self, batch, q, goals, settings):
        self.log_metric("reward", goals[0].mean())
        self.log_metric("constant", 2)
        return -(goals[1] * of_actions(q, batch.action).log_softmax(1)).sum(1)


def use_algorithm(name, prefix=""):
    return f"{prefix}algorithm._target_=test_plugin_algorithms.{name}"


def train_episodes(overrides, episode_count=5):
    trainer = make_trainer(*combine_overrides(overrides.split()), config_dir=EXAMPLES)
    records = [trainer.run_training_episode() for _ in range(episode_count)]
    return trainer, records


CASES = {
    "munchausen": f"{CARTPOLE} algorithm=munchausen replay.prioritized=true learner.dueling=true",
    "inherited": f"{CARTPOLE} {use_algorithm('Inherited')} sharing=selective",
    "losses": f"{CARTPOLE} {use_algorithm('InPlaceLosses')} learner.clip_norm=0.1 learner.dueling=true",
    "unusual calls": f"{CARTPOLE} {use_algorithm('UnusualCalls')} network.activation=prelu",
    "qr_dqn": f"{CARTPOLE} algorithm=qr_dqn algorithm.quantiles=5 learner.dueling=true sharing=selective",
    "qr_dqn, compiled loss": f"{CARTPOLE} algorithm=qr_dqn algorithm.kappa=0.3 learner.double=true",
    "qr_dqn voters": f"{CARTPOLE} algorithm=qr_dqn algorithm.quantiles=3 roster=a8 sharing=class_specific",
    "categorical": f"{CARTPOLE} {use_algorithm('Categorical')} learner.optimizer=rmsprop",
    "distillation": f"{CARTPOLE} agents.a8.algorithm=distillation agents.a8.algorithm.weight=5",
    "images munchausen": f"{MINATAR} algorithm=munchausen",
    "images qr_dqn and distillation": f"{MINATAR} agents.a12.algorithm=qr_dqn agents.a8.algorithm=distillation",
    "images unusual calls": f"{MINATAR} {use_algorithm('UnusualCalls')}",
    "td3": f"{PENDULUM} algorithm=td3 learner.tau=0.1 sharing=selective",
    "sac inherited": f"{PENDULUM} {use_algorithm('InheritedSAC')}",
    "sac targets": f"{PENDULUM} {use_algorithm('TorchTargetsSAC')}",
    "sac two passes": f"{PENDULUM} {use_algorithm('TwoPassSAC', 'agents.a8.')} learner.clip_norm=0.5",
}


@pytest.mark.parametrize("overrides", CASES.values(), ids=CASES)
def test_compiled_networks_match_torch_within_rounding(overrides):
    (compiled, compiled_records), (reference, expected_records) = (
        train_episodes(f"{overrides} backend={backend}") for backend in ("compiled", "torch")
    )
    assert min(compiled.progress.updates) > 15
    obs = compiled.env.reset(seed=0)[0]
    for index, (agent, expected_agent) in enumerate(zip(compiled.group.agents, reference.group.agents, strict=True)):
        record, expected_record = (
            records[-1].update_records[index] for records in (compiled_records, expected_records)
        )
        assert tuple(record) == pytest.approx(tuple(expected_record), rel=1e-3, abs=1e-4)
        for learner, expected in zip(agent.learners, expected_agent.learners, strict=True):
            for name, weights in expected.get_weights().items():
                np.testing.assert_allclose(learner.get_weights()[name], weights, atol=1e-4, err_msg=name)
            np.testing.assert_allclose(learner.get_td_errors(), expected.get_td_errors(), atol=1e-3)
        values = [trainer.evaluator.policies[index].compute_q_value(obs, 0) for trainer in (compiled, reference)]
        assert values[0] == pytest.approx(values[1], abs=1e-3)


def test_usual_calls_never_run_the_network_in_torch(monkeypatch):
    monkeypatch.setattr(torch.func, "functional_call", None)
    for case in ("munchausen", "qr_dqn", "images qr_dqn and distillation", "td3"):
        assert min(train_episodes(CASES[case], 3)[0].progress.updates) > 5


@pytest.mark.parametrize("kappa", [0.3, 1.0])
def test_quantile_loss_and_gradient_equal_the_papers_formula(kappa):
    generator = torch.Generator().manual_seed(0)
    outputs = torch.randn(7, 3, 5, generator=generator, dtype=torch.float64).requires_grad_()
    targets, actions = torch.randn(7, 5, generator=generator, dtype=torch.float64), torch.arange(7) % 3
    errors = targets[:, None, :] - outputs[range(7), actions][:, :, None]
    huber = torch.nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none", delta=kappa)
    midpoints = (torch.arange(5) + 0.5)[:, None] / 5
    expected = ((midpoints - (errors < 0).double()).abs() * huber / kappa).mean(2).sum(1)
    batch = Minibatch(None, actions, None, None, None, None)
    losses = TorchQRDQN(5, kappa).losses(batch, outputs, targets, LearnerSettings())
    torch.testing.assert_close(losses, expected, atol=1e-6, rtol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), outputs) for each in (losses, expected)), atol=1e-6, rtol=0
    )


def test_qr_dqn_learns_the_quantiles_of_a_known_reward_distribution():
    overrides = "roster=a8 algorithm=qr_dqn algorithm.quantiles=4 algorithm.kappa=0.01 learner.batch_size=128"
    (agent,) = make_trainer(*overrides.split(), "learner.lr=0.01").group.agents
    (learner,), (batch,), rng = agent.learners, agent.batches, np.random.default_rng(0)
    for _ in range(800):
        batch.reward[:] = rng.normal(1, 1, 128)
        learner.update_networks(batch)
    quantiles = learner.online(torch.zeros(1, 4))[0, 0]
    np.testing.assert_allclose(quantiles, stats.norm(1, 1).ppf([1 / 8, 3 / 8, 5 / 8, 7 / 8]), atol=0.15)


def test_noisy_layer_has_the_variance_of_factorized_noise():
    torch.manual_seed(0)
    layer, inputs = NoisyLinear(4, 500, sigma=0.5), torch.tensor([[1.0, -2.0, 0.5, 0.0]])
    with torch.no_grad():
        noise = torch.cat([layer(inputs) for _ in range(400)]) - layer.eval()(inputs)
    mean_absolute_normal = (2 / np.pi) ** 0.5  # the second moment of sign(x)·√|x|
    expected = (0.5 / 2) ** 2 * mean_absolute_normal * (5.25 * mean_absolute_normal + 1)
    assert float(noise.square().mean()) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(
    "overrides",
    ["algorithm=qr_dqn learner.dueling=true", "network=noisy", f"{use_algorithm('Categorical')} network=noisy"],
)
def test_run_extends_exactly_and_loads_with_its_q_values(tmp_path, overrides):
    arguments = [*overrides.split(), "roster=a8", "replay.warmup=10", "keep_state=true", "device=cpu"]
    expected = train_short_run(tmp_path / "direct", *arguments, "train.episodes=4").iloc[0]
    train_short_run(tmp_path / "extended", *arguments, "train.episodes=2")
    run_directory = train_short_run(tmp_path / "extended", *arguments, "train.episodes=4").run_dir[0]
    assert read_run_contents(run_directory) == read_run_contents(expected.run_dir)
    is_plugin = "_target_" in overrides
    if is_plugin:
        with pytest.raises(grouplearn.UsageError, match="trust_code"):
            grouplearn.load_policy(run_directory)
    policy = grouplearn.load_policy(run_directory, trust_code=is_plugin)
    observations = np.random.default_rng(0).normal(0, 3, (50, 4)).astype(np.float32)
    q_values = grouplearn.load_network(run_directory, trust_code=is_plugin)(torch.from_numpy(observations))
    assert q_values.shape == (50, 2)
    assert [policy(obs) for obs in observations] == q_values.argmax(1).tolist()


@pytest.mark.parametrize("partner", ["dqn", "qr_dqn"])
def test_distillation_logs_the_divergence_from_the_partners_current_policy(partner):
    trainer, _ = train_episodes(f"{CARTPOLE} agents.a12.algorithm={partner} agents.a8.algorithm=distillation")
    (partner_learner,), (learner,) = (agent.learners for agent in trainer.group.agents)
    (batch,) = trainer.group.agents[1].batches
    policies = [
        np.array([torch.tensor(each.compute_q_values(obs.copy()) / 0.1).softmax(0) for obs in batch.obs], float)
        for each in (partner_learner, learner)
    ]
    learner.pop_logged_metrics()
    learner.update_networks(batch)
    total, count = learner.pop_logged_metrics()["policy_divergence/a12"]
    assert (total, count) == (pytest.approx(stats.entropy(*policies, axis=1).mean(), abs=1e-4), 1)
    assert learner.pop_logged_metrics() == {}


class TextMetric(TorchDQN):
    def goals(self, batch, online, target, settings):
        self.log_metric("note", "high")


class VectorMetric(TorchDQN):
    def goals(self, batch, online, target, settings):
        self.log_metric("rewards", batch.reward)


class MissingLosses(TorchDQN):
    outputs_per_action = 4


class LossPerAction(TorchDQN):
    def losses(self, batch, q, goals, settings):
        return q**2


class UnreducedOutputs(Categorical):
    def compute_q_values(self, outputs):
        return outputs


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("TextMetric", "metric 'note' must be one number, not 'high'"),
        ("VectorMetric", r"metric 'rewards' must be one number, not a tensor of shape \(6,\)"),
        ("MissingLosses", "outputs_per_action=4, it must override goals and losses"),
        ("LossPerAction", r"losses\(\) must give one number for each sample, not shape \(6, 2\)"),
        ("UnreducedOutputs", r"compute_q_values\(\) must give shape \(6, 2\)"),
    ],
)
def test_invalid_algorithm_is_named(name, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train_episodes(f"{CARTPOLE} {use_algorithm(name)}")
