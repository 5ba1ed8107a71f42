"""Tests of `load_replay`."""

import numpy as np
import pandas as pd
import pytest
from conftest import (
    PLUGINS_DIRECTORY,
    REPOSITORY_ROOT,
    build_interrupt_overrides,
    interrupt_training,
    train_short_run,
)

import grouplearn
from grouplearn import UsageError

IMAGE_OVERRIDES = ["env=gym", "env.id=toy_plugins:BrightSide-v0", "roster=a8_a8", "device=cpu"]


def train_and_load(output_directory, *overrides):
    run = train_short_run(output_directory, "keep_state=true", *overrides, config_dir=PLUGINS_DIRECTORY).iloc[0]
    return grouplearn.load_replay(run.run_dir), run


@pytest.mark.parametrize("sharing", ["shared", "private"])
def test_replay_agrees_with_episode_log(tmp_path, sharing):
    replay, _ = train_and_load(tmp_path, f"sharing={sharing}", "env.max_steps=12", "learner.n_step=3")
    columns = pd.DataFrame({name: array for name, array in replay.items() if array.ndim == 1})
    episodes, log = columns.groupby("episode"), grouplearn.load_episodes(tmp_path)
    assert episodes.size().tolist() == (episodes.step.last() + 1).tolist() == log.length.tolist()
    assert episodes.step_reward.sum().tolist() == log.reward.tolist()
    assert episodes.action.sum().tolist() == log.action_1.tolist()
    assert [["a64", "a16"][index] for index in episodes.source_agent.first()] == log.agent.tolist()
    assert columns.index[columns.terminated | columns.truncated].tolist() == sorted(episodes.tail(1).index)
    assert (columns.buffer == (columns.source_agent if sharing == "private" else 0)).all()


def test_full_buffer_is_ordered_from_oldest_to_newest(tmp_path):
    complete, _ = train_and_load(tmp_path / "complete", "replay.warmup=45", "learner.lr=1e-30")
    latest, _ = train_and_load(tmp_path / "latest", "replay.warmup=45", "learner.lr=1e-30", "replay.capacity=45")
    assert len(complete["obs"]) % 45
    np.testing.assert_equal(latest, {name: array[-45:] for name, array in complete.items()})


def test_images_are_those_that_earned_the_rewards(tmp_path):
    replay, _ = train_and_load(tmp_path, *IMAGE_OVERRIDES, "sharing=private")
    images = np.asarray(replay["obs"])
    assert (images.shape, images.dtype) == (replay["obs"].shape, np.uint8) == ((80, 1, 8, 8), np.uint8)
    bright_side = (images[..., 4:] == 255).any((1, 2, 3))
    np.testing.assert_equal(replay["reward"], replay["action"] == bright_side)
    np.testing.assert_equal(replay["next_obs"][:9], images[1:10])
    for index in (3, (3, 0), (slice(2), 0, 1), [5, 1]):
        np.testing.assert_equal(replay["obs"][index], images[index])


def test_agent_selects_the_buffers_with_its_discount(tmp_path):
    _, run = train_and_load(tmp_path, "agents.a16.learner.gamma=0.5")
    assert grouplearn.load_replay(run.run_dir, "a16")["discount"].max() == 0.5


def test_unfinished_run_loads_from_its_checkpoint(tmp_path):
    run_directory = interrupt_training(tmp_path, *build_interrupt_overrides(tmp_path)).parent
    assert set(grouplearn.load_replay(run_directory)["episode"]) == {1, 2, 3, 4, 5}


def test_checkpoint_of_release_0_3_1_has_unknown_sources():
    (checkpoint,) = REPOSITORY_ROOT.glob("tests/data/release_0.3.1/runs/*/*/state.npz")
    replay = grouplearn.load_replay(checkpoint.parent)
    assert replay["source_agent"].tolist() == [-1] * 64  # its replay.capacity
    is_continued = replay["discount"][:-1] > 0
    np.testing.assert_equal(replay["obs"][1:][is_continued], replay["next_obs"][:-1][is_continued])


def test_run_without_checkpoint_names_a_remedy_that_works(tmp_path):
    overrides = ["replay.prioritized=true", "replay.beta_steps=null"]  # such a run cannot be extended
    with pytest.raises(UsageError, match="keep_state=true"):
        grouplearn.load_replay(train_short_run(tmp_path / "first", *overrides).run_dir[0])
    replay, run = train_and_load(tmp_path / "second", *overrides)
    assert len(replay["obs"]) == run.env_steps
