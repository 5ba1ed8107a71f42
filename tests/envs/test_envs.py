"""The built-in environments, and the basics of `env=gym`."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from conftest import PLUGINS_DIRECTORY
from gymnasium.utils.env_checker import check_env

from grouplearn import UsageError, make_env
from grouplearn.envs.mario import Mario
from grouplearn.envs.maze import MazeEnv
from grouplearn.envs.maze_layout import read_layout

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # check_env warns about wrappers and bounds
LEFT, UP, RIGHT, DOWN = range(4)


@pytest.mark.parametrize(
    "overrides", ["env=cartpole", "env=lunar_lander", "env=maze", "env=mario", "env=gym env.id=Acrobot-v1"]
)
def test_env_passes_gymnasium_check_env(overrides):
    check_env(make_env(overrides.split()), skip_render_check=True)


@pytest.mark.parametrize(
    ("override", "reference_id"), [("protocol=cs_dqn", "CartPole-v1"), ("env=lunar_lander", "LunarLander-v3")]
)
def test_steps_are_bit_identical_to_gymnasium(override, reference_id):
    envs, rng = (make_env([override]), gym.make(reference_id)), np.random.default_rng(0)
    for seed in range(10):
        np.testing.assert_equal(*(env.reset(seed=seed) for env in envs))
        done = False
        while not done:
            action = int(rng.integers(envs[0].action_space.n))
            first, second = (env.step(action) for env in envs)
            np.testing.assert_equal(first, second)
            done = first[2] or first[3]


@pytest.mark.parametrize(
    ("protocol", "fall_step", "expected"),
    [
        ("code", 195, (195, -1, True, False)),
        ("code", 196, (196, 1, True, False)),
        ("code", 200, (200, 1, True, False)),
        ("code", None, (200, 0, False, True)),
        ("text", 194, (194, -1, True, False)),
        ("text", 195, (195, 1, True, False)),
        ("text", None, (200, 1, True, False)),
        ("cs_dqn", None, (210, 1, False, True)),
    ],
)
def test_cartpole_final_step_follows_protocol(protocol, fall_step, expected):
    env = make_env([f"protocol={protocol}"])
    env.reset(seed=0)
    for step in range(1, 300):
        env.unwrapped.state = np.array([0, 0, 1.0 if step == fall_step else 0, 0])
        _, reward, terminated, truncated, _ = env.step(0)
        if terminated or truncated:
            break
        assert reward == (protocol == "cs_dqn")
    assert (step, reward, terminated, truncated) == expected


@pytest.mark.parametrize(
    ("protocol", "degrees", "expected_terminated"),
    [("code", 11.9, 0), ("code", 12.1, 1), ("text", 14.9, 0), ("text", 15.1, 1)],
)
def test_cartpole_terminates_at_pole_limit(protocol, degrees, expected_terminated):
    env = make_env([f"protocol={protocol}"])
    env.reset(seed=0)
    env.unwrapped.state = np.array([0, 0, np.radians(degrees), 0])
    assert env.step(0)[2] == expected_terminated


def test_maze_returns_each_reward_type():
    env = MazeEnv(".#./...")
    obs, info = env.reset(options={"start": 0})
    assert (obs.tolist(), info["action_mask"].tolist()) == ([0.5, 0, 1, 1, 1, 1], [0, 0, 0, 1])
    transitions = [
        (UP, -0.8, 0),
        (RIGHT, -0.75, 0),
        (DOWN, -0.04, 3),
        (UP, -0.25, 0),
        (DOWN, -0.25, 3),
        (RIGHT, -0.04, 4),
        (RIGHT, 1, 5),
    ]
    for action, expected_reward, cell in transitions:
        obs, reward, terminated, truncated, info = env.step(action)
        assert (reward, obs[cell], terminated, truncated, info["won"]) == (
            expected_reward,
            0.5,
            cell == 5,
            False,
            cell == 5,
        )


def test_maze_terminates_only_below_minimum_return():
    env = MazeEnv(".#./...")
    env.reset(options={"start": 0})
    assert [env.step(RIGHT)[2] for _ in range(4)] == [False] * 4  # exactly −3
    _, _, terminated, truncated, info = env.step(DOWN)
    assert (terminated, truncated, info["won"]) == (True, False, False)


def test_registered_maze_renders_and_starts_at_any_free_cell_except_target():
    env = gym.make("grouplearn.envs.maze:Maze-v0", layout="8x8", render_mode="rgb_array").unwrapped
    check_env(env)
    starts = {int(np.argmax(env.reset(seed=seed)[0] == 0.5)) for seed in range(1000)}
    assert starts == {index for index, cell in enumerate("".join(read_layout("8x8"))[:-1]) if cell == "."}
    assert env.render().shape == (320, 320, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("...\n..\n...", "line 2, column 3: this row has 2 cells"),
        ("\n...\n.x.\n...", "line 3, column 2: unknown character 'x'"),
        ("..#.\n..##\n....", "line 1, column 4: this cell cannot reach"),
        ("..\n.#", "line 2, column 2: the target"),
        ("", "line 1, column 1"),
        ("#.", "the only free cell"),
        ("." * 5000, "The limit is"),
    ],
)
def test_invalid_maze_error_names_line_and_column(tmp_path, text, message):
    (tmp_path / "maze.txt").write_text(text)
    with pytest.raises(UsageError, match=message):
        make_env(["env=maze", f"env.layout={tmp_path / 'maze.txt'}"])


@pytest.mark.parametrize(
    "episode", json.loads((Path(__file__).parents[1] / "data/mario_episodes.json").read_text())["episodes"]
)
def test_mario_rewards_match_recorded_7x_episodes(episode):
    env = make_env(["env=mario"])
    env.reset()
    steps = [env.step(int(action)) for action in episode["actions"]]
    assert sum(step[1] for step in steps) == episode["total_reward"]
    assert [step[2] for step in steps] == [False] * (len(steps) - 1) + [True]
    assert steps[-1][4] == {"distance": episode["final_x"], "flag": episode["flag"]}
    np.testing.assert_equal(steps[20][0][1:], steps[21][0][:-1])
    np.testing.assert_equal(env.reset()[0], make_env(["env=mario"]).reset()[0])  # no state carries over
    assert (steps[20][0][-1] != steps[21][0][-1]).any()


def test_mario_start_state_varies_only_in_evaluation():
    def read_frame_counters(env):
        return [(env.reset(seed=seed), int(env.level.emulator.ram[9]))[1] for seed in (0, 1, 2, 3, 0)]

    assert len(set(read_frame_counters(Mario().make_env()))) == 1
    frame_counters = read_frame_counters(Mario().make_env(evaluation=True))
    assert len(set(frame_counters)) > 2
    assert frame_counters[0] == frame_counters[-1]


@pytest.mark.parametrize(
    ("space", "shape"),
    {
        "discrete": (4,),
        "tuple": (5,),
        "dict": (7,),
        "rgb": (3, 12, 9),
        "planes": (2, 9, 9),
        "binary": (2, 9, 9),
        "grey": (1, 9, 9),
    }.items(),
)
def test_adapter_converts_observation_spaces_and_action_offset(space, shape):
    env = make_env(["env=gym", "env.id=toy_plugins:Spaces-v0", f"env.kwargs.space={space}"], PLUGINS_DIRECTORY)
    obs, _ = env.reset(seed=0)
    assert (obs.shape, obs.dtype, obs.max() > (200 if len(shape) == 3 else 0)) == (
        shape,
        np.uint8 if len(shape) == 3 else np.float32,
        True,
    )
    assert [env.step(action)[1] for action in range(3)] == [5, 6, 7]


@pytest.mark.parametrize(
    ("overrides", "time_limit"),
    [
        ("toy_plugins:Spaces-v0 env.kwargs.space=discrete env.max_steps=2500", 2500),
        ("MountainCar-v0", 200),
        ("MountainCar-v0 env.max_steps=300", 300),
    ],
)
def test_episode_is_truncated_at_time_limit(overrides, time_limit):
    env = make_env(["env=gym", *f"env.id={overrides}".split()], PLUGINS_DIRECTORY)
    env.reset(seed=0)
    assert next(step for step in range(1, 3000) if env.step(0)[3]) == time_limit


def test_wrappers_are_applied_and_rewards_are_unchanged():
    wrapper = "env.wrappers=[{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:3}]"
    env = make_env(["env=gym", "env.id=CartPole-v1", wrapper])
    assert env.reset(seed=0)[0].shape == (12,)
    assert env.step(0)[1] == 1


def test_minatar_sticky_action_does_not_carry_over_reset():
    env = make_env(["env=gym", "env.id=MinAtar/Breakout-v1", "env.kwargs.sticky_action_prob=0.9"])

    def collect_observations(last_action):
        env.reset(seed=1)
        env.unwrapped.game.last_action = last_action
        return [env.reset(seed=0)[0], *(env.step(0)[0] for _ in range(3))]

    np.testing.assert_equal(collect_observations(1), collect_observations(3))
    assert env.observation_space.shape == (4, 10, 10)
