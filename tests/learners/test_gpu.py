"""Whole runs on a GPU, with the settings that users get. test_learners.py checks the arithmetic there."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import PLUGINS_DIRECTORY, make_trainer, read_run_contents, start_cli, train_short_run

import grouplearn
from grouplearn.utils.atomic_io import read_json

pytestmark = pytest.mark.gpu

PIXELS = [
    "env=gym",
    "env.id=toy_plugins:BrightSide-v0",
    "roster=a32_a16",
    "replay.warmup=40",
    "learner.target_every=25",
]
RANDOM_PLAY = ["epsilon.start=1", "epsilon.floor=1"]
MARIO = ["env=mario", "replay.warmup=100", "replay.capacity=1000", "learner.target_every=100"]
PENDULUM = ["env=gym", "env.id=Pendulum-v1", "replay.warmup=100"]
JOINT = ["env=pettingzoo", "env.id=team_envs.Crowd", "replay.warmup=4", "mixer=qmix", "communication=mean"]
RESUME_CASES = {"vectors": [], "images": PIXELS, "mario": MARIO, "plug-in": ["network=dropout"], "joint": JOINT}


def train_weights(episode_count, *overrides):
    trainer = make_trainer(*PIXELS, *overrides, config_dir=PLUGINS_DIRECTORY)
    for _ in range(episode_count):
        trainer.run_training_episode()
    networks = [agent.learners[0].get_weights() for agent in trainer.group.agents]
    return np.concatenate([weights[name].ravel() for weights in networks for name in sorted(weights)])


def test_graphs_give_the_same_weights_as_eager_and_as_the_cpu():
    graphed = train_weights(12, *RANDOM_PLAY, "device=cuda")
    np.testing.assert_array_equal(graphed, train_weights(12, *RANDOM_PLAY, "device=cuda", "cuda_graphs=false"))
    distance_trained = np.linalg.norm(graphed - train_weights(0, "device=cpu"))
    assert np.linalg.norm(graphed - train_weights(12, *RANDOM_PLAY, "device=cpu")) < 0.02 * distance_trained


@pytest.mark.parametrize("task", [PIXELS, ["replay.warmup=33"], PENDULUM], ids=["images", "vectors", "sac"])
def test_storing_and_updating_never_wait_for_the_gpu(task):
    trainer = make_trainer(*task, "device=cuda", config_dir=PLUGINS_DIRECTORY)
    while min(trainer.progress.updates) < 10:
        trainer.run_training_episode()
    obs, info = trainer.env.reset(seed=0)
    action = trainer.group.begin_episode(trainer.progress).select_action(obs, info)
    update_count = trainer.progress.updates[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(5):
            trainer.group.store_transition(obs, action, 0.0, obs, False, False)
            for agent in trainer.group.agents:
                agent.run_due_updates(trainer.progress)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.progress.updates[0] == update_count + 5


@pytest.mark.parametrize("task", RESUME_CASES.values(), ids=RESUME_CASES)
def test_a_resumed_run_has_the_bytes_of_an_uninterrupted_one(tmp_path, task):
    flag = tmp_path / "flag"
    interruption = ["epsilon=faulty", "epsilon.fault=SIGINT", "epsilon.episode=6", f"epsilon.flag_file={flag}"]
    overrides = [*task, *interruption, "device=cuda", "train.episodes=12"]
    uninterrupted = train_short_run(tmp_path / "uninterrupted", *overrides, config_dir=PLUGINS_DIRECTORY)
    assert uninterrupted.updates.min() > 20
    flag.touch()
    with pytest.raises(KeyboardInterrupt):
        train_short_run(tmp_path / "resumed", *overrides, config_dir=PLUGINS_DIRECTORY)
    resumed = train_short_run(tmp_path / "resumed", *overrides, config_dir=PLUGINS_DIRECTORY)
    assert read_run_contents(resumed.run_dir[0]) == read_run_contents(uninterrupted.run_dir[0])


def test_an_extended_sac_run_has_the_bytes_of_an_uninterrupted_one(tmp_path):
    overrides = [*PENDULUM, "device=cuda", "keep_state=true"]
    uninterrupted = train_short_run(tmp_path / "uninterrupted", *overrides, "train.episodes=4")
    train_short_run(tmp_path / "extended", *overrides, "train.episodes=2")
    extended = train_short_run(tmp_path / "extended", *overrides, "train.episodes=4")
    assert "went_on_from" in read_json(Path(extended.run_dir[0]) / "run.json")
    assert read_run_contents(extended.run_dir[0]) == read_run_contents(uninterrupted.run_dir[0])


def test_a_killed_mario_sweep_on_a_shared_gpu_ends_with_the_bytes_of_a_single_run(tmp_path):
    overrides = [*MARIO, "device=cuda", "train.episodes=null", "train.max_steps=4000", "eval.episodes=1"]
    sweep = [*overrides, "seed=0,1", "workers=2", "checkpoint_seconds=0", f"output_dir={tmp_path / 'killed'}"]
    process = start_cli(*sweep, start_new_session=True)
    while not any(path.read_text().count("\n") > 5 for path in tmp_path.glob("killed/runs/*/seed0*/episodes.csv")):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert list(tmp_path.glob("killed/runs/*/seed0*/checkpoint.npz"))
    resumed = grouplearn.run(sweep).query("seed == 0")
    single = grouplearn.run([*overrides, "workers=0", f"output_dir={tmp_path / 'single'}"])
    assert read_run_contents(resumed.run_dir.iloc[0]) == read_run_contents(single.run_dir[0])


def test_training_leaves_the_callers_torch_flags_unchanged(tmp_path):
    def get_flags():
        backends = torch.backends
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return backends.cudnn.deterministic, backends.cuda.matmul.fp32_precision, is_deterministic

    expected = get_flags()
    train_short_run(tmp_path, *PIXELS, "device=cuda", config_dir=PLUGINS_DIRECTORY)
    train_short_run(tmp_path, "network=dropout", "device=cuda", config_dir=PLUGINS_DIRECTORY)
    assert get_flags() == expected


@pytest.mark.parametrize(
    "task",
    [
        ["protocol=cs_dqn", "sharing=class_specific"],
        ["env=maze", "train.episodes=2"],
        ["sharing=selective", "replay.prioritized=true", "learner.n_step=3", "learner.dueling=true"],
        ["network=dropout"],
        [*PIXELS, "sharing=mixed", "replay.prioritized=true"],
    ],
    ids=lambda task: task[0],
)
def test_run_trains_on_the_gpu_and_loads_on_the_cpu(tmp_path, task):
    run = train_short_run(tmp_path, *task, "device=cuda", config_dir=PLUGINS_DIRECTORY).iloc[0]
    assert (run.device, run.backend) == ("cuda", "torch")
    assert run.updates > 10
    env = grouplearn.make_env(task, PLUGINS_DIRECTORY)
    policy = grouplearn.load_policy(run.run_dir, run.agent, trust_code=True)
    assert env.action_space.contains(policy(env.reset(seed=0)[0]))


def test_workers_learn_from_pixels(tmp_path):
    overrides = ["train.episodes=150", "epsilon.steps=500", "learner.gamma=0", "workers=2", "seed=0,1"]
    results = train_short_run(tmp_path, *PIXELS, *overrides, "device=cuda", config_dir=PLUGINS_DIRECTORY)
    assert set(results.device) == {"cuda"}
    assert results.score.min() >= 9.5
