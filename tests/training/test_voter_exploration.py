"""A voting ensemble takes a random action with probability ε, except under its paper's protocol."""

import numpy as np
import pytest
from conftest import PLUGINS_DIRECTORY, compose_run_config, train_short_run

import grouplearn
from grouplearn.training.decisions import Margin
from grouplearn.training.replay_factory import build_sharing_rule
from grouplearn.training.voting import VotingPolicy


@pytest.mark.parametrize(
    "rule",
    ["sharing=class_specific", "sharing=voting_subclass", "sharing._target_=synthetic_envs.VotingWithoutExplore"],
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("env=cartpole", "team"),
        ("protocol=text", "team"),
        ("env=gym env.id=CartPole-v1", "team"),
        ("protocol=cs_dqn", "voters"),
        ("env=maze", "team"),
    ],
)
def test_default_exploration_depends_on_protocol(rule, overrides, expected):
    condition = compose_run_config(rule, "roster=a8", *overrides.split(), config_dir=PLUGINS_DIRECTORY).condition
    assert build_sharing_rule(condition.sharing).explore == expected


def test_best_action_frequency_matches_logged_epsilon(tmp_path):
    overrides = (
        "env=gym env.id=synthetic_envs:Bandit-v0 sharing=class_specific roster=a8 learner.gamma=0 learner.lr=0.01"
    )
    budget = "train.episodes=20 epsilon.steps=500 replay.warmup=100 learner.batch_size=16"
    train_short_run(tmp_path, *overrides.split(), *budget.split(), config_dir=PLUGINS_DIRECTORY)
    episodes = grouplearn.load_episodes(tmp_path).tail(10)
    assert episodes.epsilon.tolist() == pytest.approx([0.05] * 10)
    assert episodes.reward.mean() / 100 == pytest.approx(1 - 0.05 * 15 / 16, abs=0.025)


class FixedVoter:
    def __init__(self, margin):
        self.compute_q_values = lambda _: np.array([0, margin])


def test_eval_epsilon_is_probability_of_random_action():
    policy = VotingPolicy([FixedVoter(margin) for margin in range(16)], Margin(), masked=False, epsilon=0.1)
    actions = np.array([policy.select_action(None, {}) for _ in range(2000)])
    assert (actions == 15).mean() == pytest.approx(1 - 0.1 * 15 / 16, abs=0.025)
