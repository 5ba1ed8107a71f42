"""Compares the NES emulator with nes-py, the level with gym-super-mario-bros, and the resizing with OpenCV."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import compose_run_config
from gym_super_mario_bros import SuperMarioBrosEnv

from benchmarks.emulators import (
    RECORDED_EPISODES,
    compare_episode,
    make_emulator_envs,
    make_playback_policy,
    make_sticky_policy,
)
from grouplearn import UsageError, make_env
from grouplearn.config.identity import compute_condition_id
from grouplearn.envs.mario import Mario, find_rom_path
from grouplearn.envs.mario.env import BUTTONS_BY_ACTION
from grouplearn.envs.mario.level import BUTTON_RIGHT, BUTTON_START
from grouplearn.envs.nes.emulator import NesEmulator
from grouplearn.envs.nes.reference import NesPyEmulator
from grouplearn.envs.resize import AreaResizer


@pytest.mark.parametrize(
    ("episode", "termination_cause"), [(RECORDED_EPISODES[0], "flag"), (RECORDED_EPISODES[1], "enemy")]
)
def test_emulators_match_on_recorded_episodes(episode, termination_cause):
    policy = make_playback_policy(episode["actions"], None)
    assert compare_episode(make_emulator_envs(4, 84, 0), policy, seed=0) == (len(episode["actions"]), termination_cause)


def test_emulators_match_on_fall_into_pit():
    policy = make_playback_policy(RECORDED_EPISODES[0]["actions"][:150], lambda _: 0)
    assert compare_episode(make_emulator_envs(4, 84, 0), policy, seed=0)[1] == "pit"


def test_emulators_match_on_level_timeout():
    envs = make_emulator_envs(4, 84, 0)
    for env in envs:
        env.level.emulator.ram[0x7F8 : 0x7F8 + 3] = bytes([0, 0, 3])
        env.level.emulator.save_state()
    assert compare_episode(envs, lambda _: 0, seed=0)[1] == "clock"


@pytest.mark.parametrize(("skip", "size"), [(1, 30), (3, 100), (7, 41)])
def test_emulators_match_with_noop_starts_and_other_frame_skips(skip, size):
    envs, rng = make_emulator_envs(skip, size, 40), np.random.default_rng(skip)
    assert all(compare_episode(envs, make_sticky_policy(rng, 0.03), seed)[0] > 10 for seed in range(2))


def test_emulators_match_from_power_on_with_random_buttons():
    """Covers the title screen, pausing, running and the screens between lives, which the environment never reaches."""
    emulator, reference, rng = NesEmulator(find_rom_path()), NesPyEmulator(find_rom_path()), np.random.default_rng(0)
    for frame in range(900):
        if frame % 8 == 0:
            buttons = BUTTON_START if frame in (40, 400, 480) else int(rng.integers(256)) & ~BUTTON_START | BUTTON_RIGHT
        emulator.advance_frame(buttons, frame % 2 == 0)
        reference.advance_frame(buttons)
        assert emulator.ram == reference.ram, frame
        assert np.array_equal(emulator.render_grayscale(), reference.render_grayscale()), frame
    assert emulator.ram[0x770] == 1  # the game has left the title screen


def test_level_start_and_termination_match_gym_super_mario_bros():
    env, reference_env = Mario(skip=1).make_env(), SuperMarioBrosEnv(target=(1, 1))
    env.reset()
    reference_env.reset()
    for action in np.repeat(list(map(int, RECORDED_EPISODES[2]["actions"])), 4):
        *_, terminated, _, info = env.step(action)
        expected_screen, _, expected_terminated, _, expected_info = reference_env.step(BUTTONS_BY_ACTION[action])
        assert (terminated, info["distance"], env.level.emulator.ram) == (
            expected_terminated,
            expected_info["x_pos"],
            reference_env.ram.data,
        )
        if terminated:
            break
    assert terminated
    np.testing.assert_equal(env.render(), expected_screen)


def test_resize_is_bit_identical_to_opencv():
    noise = np.random.default_rng(0).integers(256, size=(240, 256), dtype=np.uint8)
    noise[50:70] = noise[50]
    for image in noise, Mario().make_env().level.emulator.render_grayscale():
        for size in [*range(17, 241, 3), 84, 240]:
            expected = cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)
            assert np.array_equal(AreaResizer(image.shape, (size, size))(image), expected), size


@pytest.mark.parametrize("size", [1, 2, 5, 16, 248, 300])
def test_downscaling_and_upscaling_compute_area_means(size):
    image = np.random.default_rng(0).integers(256, size=(240, 256), dtype=np.uint8)
    resized_vertically = image.repeat(size, 0).reshape(size, 240, 256).mean(1)
    expected = resized_vertically.repeat(size, 1).reshape(size, size, 256).mean(2)
    np.testing.assert_allclose(AreaResizer(image.shape, (size, size))(image), expected, atol=0.501)


def test_condition_id_excludes_emulator():
    stored = json.loads(next(Path(__file__).parents[1].glob("data/format1/runs/mario*/*/run.json")).read_text())
    for emulator in ("builtin", "nes_py"):
        overrides = [override for override in stored["overrides"] if not override.startswith("output_dir")]
        assert (
            compute_condition_id(compose_run_config(*overrides, f"env.emulator={emulator}").condition)
            == stored["condition_id"]
        )


def test_eval_noops_beyond_level_timeout_are_rejected():
    with pytest.raises(UsageError, match="eval_noops"):
        make_env(["env=mario", "env.eval_noops=9000"])
