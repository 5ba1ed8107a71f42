"""A lost life is terminal for the TD target, and scores cover all lives."""

import numpy as np
import pytest
from conftest import PLUGINS_DIRECTORY, make_trainer, train_short_run

from grouplearn import make_env
from grouplearn.envs.base import TD_TERMINAL_KEY, UNWRAPPED_RETURN_KEY

THREE_LIVES_OVERRIDES = ["env=gym", "env.id=synthetic_envs:ThreeLives-v0", "roster=a8", "learner.gamma=0.5"]
WRAPPER_OVERRIDE = "env.wrappers=[{_target_:synthetic_envs.EndOnLifeLoss,skip_resets:%s}]"


@pytest.mark.parametrize("skip_resets", ["false", "true"])
def test_n_step_returns_end_with_each_life(skip_resets):
    trainer = make_trainer(
        *THREE_LIVES_OVERRIDES, WRAPPER_OVERRIDE % skip_resets, "learner.n_step=3", config_dir=PLUGINS_DIRECTORY
    )
    assert [trainer.run_training_episode().reward for _ in range(2)] == [12, 12]
    rows = trainer.group.pipelines[0].context.memories[0].table[:12]
    obs, next_obs, rewards, discounts = rows.T[:4].tolist()
    assert (obs, next_obs) == (list(range(12)), [3, 4, 4, 4, 7, 8, 8, 8, 11, 12, 12, 12])
    assert (rewards, discounts) == ([1.75, 1.75, 1.5, 1] * 3, [0.125, 0, 0, 0] * 3)


@pytest.mark.parametrize(
    ("overrides", "score"),
    [
        ([WRAPPER_OVERRIDE % "false"], 12),
        ([WRAPPER_OVERRIDE % "true"], 12),
        ([WRAPPER_OVERRIDE % "true", "env.max_steps=7"], 7),
        ([WRAPPER_OVERRIDE % "true", "train.max_steps=17"], 12),
        (["env.wrappers=[{_target_:synthetic_envs.EndEarly}]"], 6),
    ],
)
def test_scores_cover_all_lives(tmp_path, overrides, score):
    assert train_short_run(tmp_path, *THREE_LIVES_OVERRIDES, *overrides, config_dir=PLUGINS_DIRECTORY).score[0] == score


def run_random_episode(env):
    """Run one episode of random actions in `env`, and return the info and the life count at each step."""
    emulator = getattr(env.unwrapped, "_emulator", None) or env.unwrapped.ale
    env.reset(seed=0)
    infos, life_counts, terminated, rng = [], [emulator.lives()], False, np.random.default_rng(0)
    while not terminated:
        _, _, terminated, _, info = env.step(int(rng.integers(4)))
        infos.append(info)
        life_counts.append(emulator.lives())
    return infos, life_counts


@pytest.mark.parametrize(
    "overrides",
    [
        "env=atari env.game=Breakout env.terminal_on_life_loss=true",
        "env=gym env.id=ALE/Breakout-v5 env.kwargs.frameskip=1 "
        "env.wrappers=[{_target_:gymnasium.wrappers.AtariPreprocessing,terminal_on_life_loss:true}]",
        f"env=gym env.id=ALE/Breakout-v5 {WRAPPER_OVERRIDE % 'true'}",
    ],
)
def test_breakout_continues_through_five_lives(overrides):
    env = make_env(overrides.split(), PLUGINS_DIRECTORY)
    infos, life_counts = run_random_episode(env)
    assert (life_counts[0], life_counts[-1], env.metadata["render_fps"]) == (5, 0, 15)
    assert [TD_TERMINAL_KEY in info for info in infos[:-1]] == (np.diff(life_counts[:-1]) < 0).tolist()


def test_terminal_on_life_loss_does_not_change_episode():
    overrides = ["env=atari", "env.game=Breakout"]
    default_infos, terminal_infos = (
        run_random_episode(make_env([*overrides, *extra_overrides]))[0]
        for extra_overrides in ([], ["env.terminal_on_life_loss=true"])
    )
    assert default_infos == [{UNWRAPPED_RETURN_KEY: info[UNWRAPPED_RETURN_KEY]} for info in terminal_infos]
