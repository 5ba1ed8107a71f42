"""A new user's first steps with a custom environment and plug-in, and the messages for common mistakes."""

import shlex
import sys

import pytest
from conftest import SHORT_RUN_OVERRIDES, read_run_contents, run_cli_in_process, train_short_run

import grouplearn
from grouplearn.cli import play
from grouplearn.cli.status import main as status_main
from grouplearn.report.data.dataset import RunDataset

ENV_SOURCE = """
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

STEP_REWARD = 1.0

class ConstantReward(CartPoleEnv):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, STEP_REWARD, *rest

gym.register("ConstantReward-v0", ConstantReward, max_episode_steps=20)
"""


@pytest.fixture(scope="module")
def user_directory(tmp_path_factory):
    """A config directory with a user's environment and selector, and finished runs under `out`."""
    directory = tmp_path_factory.mktemp("mon étude")
    (directory / "constant_reward.py").write_text(ENV_SOURCE)
    (directory / "first_agent_selector.py").write_text("def always_first(progress, rng):\n    return 0\n")
    (directory / "selector").mkdir()
    (directory / "selector/first.yaml").write_text("_target_: first_agent_selector.always_first")
    train_short_run(
        directory / "out",
        "env=gym",
        "env.id=constant_reward:ConstantReward-v0",
        "roster=a8_a4",
        "selector=random,first",
        config_dir=directory,
    )
    return directory


def test_report_commands_include_config_dir_placeholder(user_directory):
    for condition in RunDataset(user_directory / "out").conditions.values():
        arguments = shlex.split(condition.command)
        assert "--config-dir=YOUR_DIRECTORY" in arguments
        assert "env.id=constant_reward:ConstantReward-v0" in arguments


def test_status_filters_plugin_by_config_name(user_directory):
    (run_directory,) = run_cli_in_process(
        user_directory / "out", "--where", "selector=first", "--folders", main=status_main
    ).splitlines()
    assert set(grouplearn.load_results(run_directory).selector) == {"always_first"}


def test_play_warns_when_score_differs_from_stored_score(user_directory, monkeypatch):
    arguments = [
        next(user_directory.glob("out/runs/*/seed0*")),
        "--no-video",
        "--trust-code",
        "--config-dir",
        user_directory,
    ]
    assert "has changed" not in run_cli_in_process(*arguments, main=play.main)
    monkeypatch.setattr(sys.modules["constant_reward"], "STEP_REWARD", 2.0)
    assert run_cli_in_process(*arguments, main=play.main).count("has changed") == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env=gym env.id=no_such_module:Boat-v0", "pass its directory as --config-dir"),
        ("env.id=Pendulum-v1", "an option of env=gym"),
        ("learner.learning_rate=1e-3", "Did you mean 'learner.lr'"),
        ("total_timesteps=5", "Did you mean 'train.max_steps'"),
        ("roster=64_16", "Unknown roster"),
    ],
)
def test_invalid_override_error_suggests_remedy(overrides, message):
    with pytest.raises(grouplearn.UsageError, match=message):
        grouplearn.plan(overrides.split())


def test_unused_setting_logs_warning(caplog):
    grouplearn.plan([*SHORT_RUN_OVERRIDES, "learner.target=polyak,steps", "learner.target_every=10"])
    assert not caplog.text
    grouplearn.plan(["env=gym", "env.id=Pendulum-v1", "learner.target_every=10"])
    assert "learner.target_every changes nothing under learner.target=polyak" in caplog.text


def test_eval_epsilon_affects_neither_training_nor_loaded_policy(tmp_path):
    overrides = ["roster=a64", "train.episodes=60", "eval.episodes=200"]
    greedy, random = (train_short_run(tmp_path, *overrides, f"eval.epsilon={epsilon}").iloc[0] for epsilon in (0, 1))
    assert read_run_contents(greedy.run_dir)["episodes.csv"] == read_run_contents(random.run_dir)["episodes.csv"]
    assert random.score == pytest.approx(22.2, abs=2.5)  # a random policy's mean on CartPole
    assert greedy.score > 2 * random.score
    assert "has changed" not in run_cli_in_process(random.run_dir, "--no-video", main=play.main)
    policy = grouplearn.load_policy(random.run_dir)
    assert len({policy([0, 0, 0.1, 0]) for _ in range(30)}) == 1
    with pytest.raises(grouplearn.UsageError, match="does not apply"):
        grouplearn.plan(["env=gym", "env.id=Pendulum-v1", "eval.epsilon=0.1"])
