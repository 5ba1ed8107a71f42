"""Mario's 32 levels. `python -m benchmarks.emulators levels` runs the full comparison with nes-py."""

import pytest
from conftest import compose_run_config, run_cli_in_process, train_short_run
from gym_super_mario_bros._roms.decode_target import decode_target
from PIL import Image

from benchmarks.emulators import compare_episode, compare_level_start, make_emulator_envs, make_playback_policy
from benchmarks.mario_routes import load_routes
from grouplearn import UsageError, make_env
from grouplearn.cli.play import main as play_main
from grouplearn.config.identity import compute_condition_id
from grouplearn.envs.mario import SAFE_NOOP_COUNT, Mario
from grouplearn.envs.mario.level import AREA, LEVEL_NAMES, STAGE, WORLD

ROUTES = load_routes()


def test_each_level_loads_the_area_of_gym_super_mario_bros_and_is_safe_for_noops():
    screens = set()
    for name in LEVEL_NAMES:
        level = Mario(level=name).make_env().level
        expected = decode_target(tuple(map(int, name.split("-"))), lost_levels=False)
        assert tuple(level.emulator.ram[address] + 1 for address in (WORLD, STAGE, AREA)) == expected
        screens.add(level.emulator.render_grayscale().tobytes())
        assert not any(level.step_frame(0)[1] for _ in range(SAFE_NOOP_COUNT)), name
    assert len(screens) == 32


@pytest.mark.parametrize("level", ["2-2", "7-4"])
def test_level_matches_nes_py_and_gym_super_mario_bros(level):
    envs = make_emulator_envs(4, 84, 0, level)
    compare_level_start(envs[0], level)
    assert compare_episode(envs, make_playback_policy(ROUTES[level]["actions"], None), 0, 80) == (80, "limit")


@pytest.mark.parametrize("level", ["1-2", "2-2", "3-4", "7-4"])  # underground, water, a castle and a looping maze
def test_episode_terminates_with_flag_at_the_end_of_the_level(level):
    env = make_env(["env=mario", f"env.level={level}"])
    env.reset(seed=0)
    outcomes = [env.step(int(action))[2::2] for action in ROUTES[level]["actions"]]
    assert [(terminated, info["flag"]) for terminated, info in outcomes] == [(False, False)] * (len(outcomes) - 1) + [
        (True, True)
    ]
    ram = env.level.emulator.ram
    assert f"{ram[WORLD] + 1}-{ram[STAGE] + 1}" == level


@pytest.mark.parametrize("level", ["9-1", "1-5", "4", "4.1", "4_1", "null"])
def test_unknown_level_is_rejected(level):
    with pytest.raises(UsageError, match=r"Unknown env.level .* from 1-1 to 8-4"):
        make_env(["env=mario", f"env.level={level}"])


def test_noops_that_end_the_episode_are_rejected(tmp_path):
    with pytest.raises(UsageError, match=r"env.eval_noops=400: in level 1-2.* 317 or less"):
        train_short_run(tmp_path, "env=mario", "env.level=1-2", "env.eval_noops=400")


def test_only_other_levels_change_the_condition_id():
    default_id, first_id, other_id = (
        compute_condition_id(compose_run_config("env=mario", *overrides).condition)
        for overrides in ([], ["env.level=1-1"], ["env.level=4-1"])
    )
    assert default_id == first_id != other_id


def test_run_on_another_level_is_labeled_evaluated_on_variants_and_played(tmp_path):
    overrides = ["env=mario", "env.level=1-3", "roster=luigi", "device=cpu", "train.max_steps=5", "eval.episodes=1"]
    overrides += ["replay.capacity=100", "replay.warmup=100", "eval.env_overrides=[{level:3-2},{level:1-3}]"]
    results = train_short_run(tmp_path, *overrides)
    assert results.task[0] == "mario_1-3"
    assert results["score/level=1-3"][0] == results.score[0] != results["score/level=3-2"][0]
    output = run_cli_in_process(results.run_dir[0], "--env", "level=3-2", "--to", tmp_path / "a.gif", main=play_main)
    assert f" {results['score/level=3-2'][0]:.2f} " in output
    with Image.open(tmp_path / "a.gif") as video:
        assert video.n_frames > 1
