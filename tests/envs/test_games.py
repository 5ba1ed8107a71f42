"""Compares Atari with Gymnasium's wrappers and MinAtar with its authors' environment, and trains on both."""

import gymnasium as gym
import minatar
import numpy as np
import pytest
import torch
from conftest import (
    PLUGINS_DIRECTORY,
    build_interrupt_overrides,
    interrupt_training,
    make_trainer,
    read_run_contents,
    run_cli_in_process,
    train_short_run,
)
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from PIL import Image

import grouplearn
from grouplearn.cli import play
from grouplearn.envs.atari import TWO_PLAYER_ROMS, Atari
from grouplearn.envs.base import UNWRAPPED_RETURN_KEY
from grouplearn.envs.minatar import MinAtar

TINY_RUN_OVERRIDES = "replay.warmup=8 replay.capacity=40 learner.batch_size=4 roster=a8_a4 device=cpu"
OVERRIDES_BY_ENV = {
    "minatar": f"env=minatar env.game=breakout {TINY_RUN_OVERRIDES}",
    "atari": f"env=atari env.game=Breakout env.max_steps=12 roster.channels=[[2,2,2],[2,2,2]] {TINY_RUN_OVERRIDES}",
}


@pytest.mark.parametrize(
    ("game", "options", "step_count", "should_terminate", "should_clip"),
    [
        ("Breakout", {}, 400, True, False),
        ("Qbert", {"all_actions": True}, 100, False, True),
        ("AirRaid", {"sticky": 0.0, "noops": 30}, 30, False, False),  # its screen is taller
    ],
)
def test_atari_episodes_match_gymnasium_wrappers(game, options, step_count, should_terminate, should_clip):
    factory = Atari(game, **options)
    env, rng = factory.make_env(), np.random.default_rng(0)
    raw_env = gym.make(
        f"ALE/{game}-v5", frameskip=1, repeat_action_probability=factory.sticky, full_action_space=factory.all_actions
    )
    reference = FrameStackObservation(AtariPreprocessing(raw_env, noop_max=factory.noops), 4)
    assert (env.observation_space, env.action_space) == (reference.observation_space, reference.action_space)
    for seed in (1, 2**31 - 1):  # the reference reloads the ROM for each seed, so this detects carried-over state
        assert np.array_equal(env.reset(seed=seed)[0], reference.reset(seed=seed)[0])
        raw_rewards = []
        for action in rng.integers(env.action_space.n, size=step_count):
            obs, reward, terminated, _, info = env.step(action)
            expected_obs, raw_reward, expected_terminated, _, _ = reference.step(action)
            raw_rewards.append(raw_reward)
            assert np.array_equal(obs, expected_obs)
            assert (reward, terminated, info[UNWRAPPED_RETURN_KEY]) == (
                np.clip(raw_reward, -1, 1),
                expected_terminated,
                sum(raw_rewards),
            )
            if terminated:
                break
    assert (terminated, max(raw_rewards) > 1) == (should_terminate, should_clip)


@pytest.mark.parametrize("game", ["asterix", "breakout", "freeway", "seaquest", "space_invaders"])
@pytest.mark.parametrize("all_actions", [True, False])
def test_minatar_episodes_match_new_reference_instance(game, all_actions):
    env, rng = MinAtar(game, all_actions=all_actions).make_env(), np.random.default_rng(0)
    for seed in range(12):
        reference = minatar.Environment(game)
        actions = range(6) if all_actions else reference.minimal_action_set()
        assert env.action_space.n == len(actions)
        reference.seed(seed)
        reference.reset()
        obs, _ = env.reset(seed=seed)
        for action in rng.integers(len(actions), size=40):
            assert np.array_equal(obs / 255, np.moveaxis(reference.state(), 2, 0))
            obs, reward, terminated, _, _ = env.step(action)
            assert (reward, terminated) == reference.act(actions[action])


@pytest.mark.filterwarnings("ignore:.*not having a spec")
def test_minatar_passes_gymnasium_check_env():
    check_env(MinAtar("seaquest").make_env(render_mode="rgb_array").unwrapped)


def test_atari_run_logs_unclipped_return_and_stores_each_frame_once():
    trainer = make_trainer("env=atari", "env.game=Qbert", "env.max_steps=150", "roster=a8", "replay.capacity=20000")
    episode = trainer.run_training_episode()
    frame_store_state = trainer.group.state()["frames"]
    assert episode.length == 150
    assert episode.reward >= 25
    assert episode.reward % 25 == 0  # Q*bert's smallest reward
    assert len(frame_store_state["references"]) <= 151


@pytest.mark.parametrize("env", OVERRIDES_BY_ENV)
def test_run_supports_resume_loading_and_play(tmp_path, env):
    overrides = [*OVERRIDES_BY_ENV[env].split(), *build_interrupt_overrides(tmp_path)]
    uninterrupted = train_short_run(tmp_path / "uninterrupted", *overrides, config_dir=PLUGINS_DIRECTORY).iloc[0]
    interrupt_training(tmp_path, *overrides)
    resumed = train_short_run(tmp_path / "resumed", *overrides, config_dir=PLUGINS_DIRECTORY).iloc[0]
    assert read_run_contents(resumed.run_dir) == read_run_contents(uninterrupted.run_dir)
    assert uninterrupted.updates > 0
    assert uninterrupted.task.lower() == f"{env}_breakout"

    obs, _ = grouplearn.make_env(OVERRIDES_BY_ENV[env].split()).reset(seed=0)
    q_values = grouplearn.load_network(uninterrupted.run_dir, "a8")(torch.from_numpy(obs[None]) / 255)
    assert grouplearn.load_policy(uninterrupted.run_dir, "a8")(obs) == q_values.argmax()
    output = run_cli_in_process(uninterrupted.run_dir, "--agent", "a8", main=play.main)
    assert f"{uninterrupted.score:.2f}" in output
    assert Image.open(f"{uninterrupted.run_dir}/play.gif").n_frames > 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env=atari env.game=pong", "Did you mean 'Pong'"),
        ("env=atari env.game=space_invaders", "Did you mean 'SpaceInvaders'"),
        ("env=atari env.game=ALE/Pong-v5", "Did you mean 'Pong'"),
        ("env=atari env.game=Joust", "two players"),
        ("env=minatar env.game=Breakout", "Did you mean 'breakout'"),
        ("env=minatar env.game=pong", "space_invaders"),
    ],
)
def test_invalid_game_is_rejected_before_writing_runs(tmp_path, overrides, message):
    with pytest.raises(grouplearn.UsageError, match=message):
        train_short_run(tmp_path / "out", *overrides.split())
    assert not (tmp_path / "out" / "runs").exists()


def test_two_player_roms_include_every_unsupported_rom():
    import ale_py
    from ale_py.roms import get_all_rom_ids, get_rom_path

    unsupported = [rom for rom in get_all_rom_ids() if not ale_py.ALEInterface.isSupportedROM(get_rom_path(rom))]
    assert set(unsupported) <= set(TWO_PLAYER_ROMS)
