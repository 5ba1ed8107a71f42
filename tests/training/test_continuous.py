"""End-to-end tests of runs with continuous actions."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    PLUGINS_DIRECTORY,
    REPOSITORY_ROOT,
    compose_run_config,
    make_trainer,
    read_run_contents,
    run_cli_in_process,
    train_short_run,
)

import grouplearn
from grouplearn.cli import play
from grouplearn.utils.atomic_io import read_json
from grouplearn.utils.errors import UsageError

AIM_OVERRIDES = [
    "env=gym",
    "env.id=continuous_envs:Aim-v0",
    "roster=a16",
    "replay.warmup=10",
    "learner.batch_size=8",
    "device=cpu",
]
PENDULUM_OVERRIDES = ["env=gym", "env.id=Pendulum-v1"]


def train_aim_run(output_directory, *overrides):
    return train_short_run(output_directory, *AIM_OVERRIDES, *overrides, config_dir=PLUGINS_DIRECTORY)


def test_group_learns_task_with_asymmetric_bounds(tmp_path):
    """A constant action has a squared error of at least the targets' variance, which gives a return of −2.7."""
    overrides = ["roster=a32_a16", "train.episodes=600", "learner.lr=3e-3", "learner.gamma=0", "learner.batch_size=32"]
    results = train_aim_run(tmp_path, *overrides, "eval.episodes=10")
    assert (results.score > -0.15).all()
    policy = grouplearn.load_policy(results.run_dir[0], "a16")
    np.testing.assert_allclose(policy([0.25]), [15, 0.1], rtol=0.1, atol=0.08)
    episodes = grouplearn.load_episodes(tmp_path)
    assert episodes.epsilon.isna().all() and not any(name.startswith("action_") for name in episodes)


@pytest.mark.parametrize(
    "case",
    [
        "env.kwargs.box=matrix network.activation=prelu",
        "env.kwargs.box=scalar backend=torch",
        "env.kwargs.box=pinned network=dropout",
        "env.kwargs.image=true",
    ],
)
def test_bounded_box_trains_evaluates_and_loads(tmp_path, case, capsys):
    results = train_aim_run(tmp_path, *case.split())
    run_directory, trust_options = results.run_dir[0], {"trust_code": True, "config_dir": PLUGINS_DIRECTORY}
    assert results.updates[0] == 31
    play.main([run_directory, "--no-video", "--trust-code", "--config-dir", str(PLUGINS_DIRECTORY)])
    assert f"{results.score[0]:.2f}" in capsys.readouterr().out
    env = grouplearn.make_env([*AIM_OVERRIDES, *case.split()], PLUGINS_DIRECTORY)
    obs, _ = env.reset(seed=0)
    action = grouplearn.load_policy(run_directory, **trust_options)(obs)
    assert env.action_space.contains(action)
    inputs = torch.tensor(obs)[None] / (255 if obs.dtype == np.uint8 else 1)
    actions = grouplearn.load_network(run_directory, **trust_options)(inputs).detach()
    assert actions.shape == (1, *env.action_space.shape)
    np.testing.assert_allclose(actions[0], action, rtol=1e-5, atol=1e-6)


def test_td3_trains_beside_sac_with_delayed_actor_updates(tmp_path):
    overrides = ["env=gym", "env.id=Pendulum-v1", "env.max_steps=10", "roster=a16_a8", "replay.warmup=71", "device=cpu"]
    run = train_short_run(
        tmp_path, *overrides, "agents.a8.algorithm=td3", config_dir=REPOSITORY_ROOT / "examples/my_lab"
    )
    assert list(run.algorithm) == ["sac", "TD3"]
    assert grouplearn.load_policy(run.run_dir[0], "a8")([1, 0, 0]).shape == (1,)  # without importing the plug-in

    trainer = make_trainer(*overrides, "algorithm=td3", config_dir=REPOSITORY_ROOT / "examples/my_lab")
    for _ in range(8):
        trainer.run_training_episode()
    state = trainer.group.agents[0].learners[0].state()
    assert (state["critic1"]["steps"], state["actor"]["steps"]) == (10, 5)
    assert (state["actor"]["online"]["dense.0.bias"] != state["actor"]["target"]["dense.0.bias"]).any()


def test_frozen_pretrained_agent_keeps_its_weights_and_score(tmp_path):
    teacher = train_aim_run(tmp_path / "teacher")
    group = train_aim_run(
        tmp_path / "group", "roster=a16_a8", f"agents.a16.weights={teacher.run_dir[0]}", "agents.a16.frozen=true"
    )
    assert group.score[0] == teacher.score[0]
    key = "weights.safetensors/a16/0/critic2.dense.1.weight"
    assert read_run_contents(group.run_dir[0])[key] == read_run_contents(teacher.run_dir[0])[key]


def test_fixed_temperature_replaces_pretrained_temperature(tmp_path):
    pretrained = f"agents.a16.weights={train_aim_run(tmp_path / 'first').run_dir[0]}"
    run = train_aim_run(
        tmp_path / "second", pretrained, "algorithm.learn_temperature=false", "algorithm.temperature=0.5"
    )
    stored_bytes = read_run_contents(run.run_dir[0])["weights.safetensors/a16/0/actor.log_temperature"]
    assert np.frombuffer(stored_bytes, np.float32) == pytest.approx(np.log(0.5))


def test_action_space_selects_defaults():
    pendulum, acrobot = (config.condition for config in grouplearn.plan(["env=gym", "env.id=Pendulum-v1,Acrobot-v1"]))
    assert (pendulum.algorithm.kind, pendulum.learner.target, pendulum.train.max_steps) == ("sac", "polyak", 20_000)
    assert (acrobot.algorithm.kind, acrobot.learner.double) == ("dqn", True)
    assert compose_run_config(*PENDULUM_OVERRIDES, "task=none").condition.train.max_steps == 100_000
    assert compose_run_config(*PENDULUM_OVERRIDES, "algorithm=sac").condition == pendulum
    assert "kind: sac" in run_cli_in_process(*PENDULUM_OVERRIDES, "--cfg", "job")


def test_plugin_environment_with_setup_file_gets_sac(tmp_path):
    for name, text in {
        "env/swing.yaml": "_target_: gymnasium.envs.classic_control.PendulumEnv\nmax_steps: 10",
        "setup/swing_code.yaml": "# @package _global_\ndefaults: [gym_code, _self_]\nlearner: {tau: 0.5}",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    condition = compose_run_config("env=swing", config_dir=tmp_path).condition
    assert (condition.algorithm.kind, condition.learner.tau, condition.learner.batch_size) == ("sac", 0.5, 64)


EXPECTED_ERRORS = {
    "algorithm=dqn": "not for continuous actions",
    "agents.a16.algorithm=dqn roster=a16_a8": "For a16: algorithm=dqn",
    "algorithm._target_=algorithms.DQNSubclass": "not for continuous",
    "epsilon=linear": "no ε",
    "epsilon.floor=0.1": "epsilon.floor does not apply",
    "agents.a16.epsilon=half": "no ε",
    "learner.double=true": "learner.double is a setting of DQN",
    "learner.dueling=true": "learner.dueling is a setting of DQN",
    "sharing=class_specific": "votes on discrete actions",
    "decision=cancel": "votes on discrete actions",
    "algorithm.learn_temperature=false algorithm.target_entropy=1": "target_entropy does not apply",
    "actions=discrete": "follows from the environment",
    "env.kwargs.box=endless": "need bounds",
    "env.kwargs.box=largest": "need bounds",
    "env.kwargs.box=whole": "floats",
    "env.kwargs.image=true backend=compiled": "no SAC for images",
    "env.kwargs.image=true network=dropout": "two inputs",
    "env.id=CartPole-v1 algorithm=sac": "not for discrete actions",
    "env.id=CartPole-v1 algorithm.temperature=1": "option of algorithm.kind=sac",
    "env.id=CartPole-v1 epsilon=none": "need an ε",
}


@pytest.mark.parametrize("overrides", EXPECTED_ERRORS)
def test_inapplicable_overrides_are_rejected(tmp_path, overrides):
    with pytest.raises(UsageError, match=EXPECTED_ERRORS[overrides]):
        train_aim_run(tmp_path, *overrides.split())
    assert not list(tmp_path.iterdir())


def test_mujoco_task_trains_and_records_mujoco_version(tmp_path):
    run = train_short_run(tmp_path, "env=gym", "env.id=InvertedPendulum-v5", "replay.warmup=10")
    assert run.updates[0] == run.env_steps[0] - 9
    assert read_json(Path(run.run_dir[0], "run.json"))["versions"]["mujoco"]
