"""Observations reach the network at a usable scale, in any nesting of spaces."""

import gymnasium as gym
import numpy as np
import pytest
from conftest import PLUGINS_DIRECTORY, compose_run_config, train_short_run
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given
from hypothesis import strategies as st

from grouplearn import make_env
from grouplearn.envs.adapter.scaling import rescale_observations
from grouplearn.envs.adapter.wrapper import EnvAdapter
from grouplearn.sweep.preflight import inspect_env

# Each leaf space, with its expected default divisor.
LEAVES = [
    (Box(0, 255, (6, 5, 3), np.uint8), 255),
    (Box(0, 255, (2, 2, 3), np.uint8), 255),
    (Box(0, 255, (7,), np.uint8), 255),
    (Box(0, 255, (5, 5), np.int64), 255),
    (Box(0, 255, (1, 5, 5), np.float64), 255),
    (Box(0, 4095, (5, 6), np.uint16), 4095),
    (Box(-128, 127, (5, 5), np.int8), 128),
    (Box(0, 2, (6, 7), np.int8), 1),
    (Box(0, 9, (3,), np.uint8), 1),
    (Box(0, 1, (5, 5), np.float16), 1),
    (Box(0, 1, (2,), np.bool_), 1),
    (Box(-3, 500, (), np.float32), 1),
    (Box(-np.inf, np.inf, (2,), np.float32), 1),
    (Discrete(3, start=-1), 1),
    (MultiDiscrete([2, 3]), 1),
    (MultiBinary(4), 1),
]
DIVISORS = {id(leaf): divisor for leaf, divisor in LEAVES}


def nest_spaces(children):
    return st.lists(children, min_size=1, max_size=3).map(Tuple) | st.dictionaries(
        st.sampled_from("abc"), children, min_size=1
    ).map(lambda subspaces: Dict(list(subspaces.items())))


SPACES = nest_spaces(st.recursive(st.sampled_from([leaf for leaf, _ in LEAVES]), nest_spaces, max_leaves=4))


class ConstantEnv(gym.Env):
    action_space = Discrete(2)

    def __init__(self, space, observation):
        self.observation_space, self.observation = space, observation

    def reset(self, *, seed=None, options=None):
        return self.observation, {}


def iterate_leaves(space, value):
    if isinstance(space, Dict | Tuple):
        for key in space if isinstance(space, Dict) else range(len(space)):
            yield from iterate_leaves(space[key], value[key])
    else:
        yield space, gym.spaces.flatten(space, value).astype(np.float64)


def sample_env(space, seed):
    space.seed(seed)
    return ConstantEnv(space, space.sample())


@pytest.mark.filterwarnings("ignore:.*WARN")
@given(SPACES, st.integers(0, 99))
def test_nested_observations_match_gymnasium_flatten_with_scaled_pixels(space, seed):
    env = sample_env(space, seed)
    expected = [values / DIVISORS[id(leaf)] for leaf, values in iterate_leaves(space, env.observation)]
    adapter = EnvAdapter(env)
    obs, _ = adapter.reset()
    assert obs in adapter.observation_space
    np.testing.assert_allclose(obs, np.concatenate(expected), rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*WARN")
@given(SPACES, st.integers(0, 99))
def test_rescale_maps_each_bounded_box_at_any_depth(space, seed):
    env, expected = sample_env(space, seed), []
    for leaf, values in iterate_leaves(space, env.observation):
        is_bounded = isinstance(leaf, Box) and leaf.is_bounded()
        expected.append(np.interp(values, [leaf.low.min(), leaf.high.max()], [-1, 1]) if is_bounded else values)
    obs, _ = EnvAdapter(rescale_observations(env)).reset()
    np.testing.assert_allclose(obs, np.concatenate(expected), atol=1e-3)


def test_rescale_leaves_masks_and_nominal_bounds_unchanged():
    max_float = np.finfo(np.float32).max
    space = Dict(action_mask=Box(0, 1, (2,), np.int8), count=Box(0, 2**63 - 1, (1,), int), x=Box(-max_float, max_float))
    env = ConstantEnv(space, {"action_mask": np.array([0, 1]), "count": np.array([7]), "x": np.array([3.0])})
    obs, info = EnvAdapter(rescale_observations(env)).reset()
    assert (obs.tolist(), info["action_mask"].tolist()) == ([0, 1, 7, 3], [0, 1])


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize(("bound", "expected"), [(1, 255), (2, 254), (10, 250), (200, 200)])
def test_image_of_small_integers_is_scaled_to_uint8_range(bound, expected):
    obs, _ = EnvAdapter(ConstantEnv(Box(0, bound, (6, 7), np.uint8), bound * np.eye(6, 7, dtype=np.uint8))).reset()
    np.testing.assert_equal(obs[0], expected * np.eye(6, 7))


def test_pixels_are_scaled_after_a_wrapper_flattens_them():
    overrides = ["env=gym", "env.id=synthetic_envs:Beacon-v0"]
    flattened = make_env(
        [*overrides, "env.wrappers=[{_target_:gymnasium.wrappers.FlattenObservation}]"], PLUGINS_DIRECTORY
    )
    np.testing.assert_equal(flattened.reset(seed=0)[0], make_env(overrides, PLUGINS_DIRECTORY).reset(seed=0)[0])


def test_minigrid_codes_are_not_scaled():
    pytest.importorskip("minigrid")
    wrapper = "env.wrappers=[{_target_:minigrid.wrappers.FlatObsWrapper}]"
    assert (
        make_env(["env=gym", "env.id=MiniGrid-Empty-5x5-v0", wrapper]).reset(seed=0)[0].max() == 8
    )  # the code of the goal cell


def test_agent_learns_from_uint8_image_in_dict(tmp_path):
    overrides = (
        "env=gym env.id=synthetic_envs:Beacon-v0 "
        "train.episodes=300 epsilon.steps=1000 replay.warmup=100 learner.gamma=0"
    )
    results = train_short_run(tmp_path, *overrides.split(), "eval.every=0", config_dir=PLUGINS_DIRECTORY)
    assert results.score.tolist() == [10]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("env.id=MountainCar-v0", set()),
        ("env.id=FrozenLake-v1 env.rescale=true", set()),
        ("env.id=synthetic_envs:Beacon-v0", {"scaled_observations"}),
        ("env.id=synthetic_envs:Beacon-v0 env.kwargs.dtype=float32", set()),
        ("env.id=synthetic_envs:Beacon-v0 env.kwargs.dtype=float32 env.rescale=true", {"scaled_observations"}),
        ("env.id=synthetic_envs:ThreeLives-v0", set()),
        (
            "env.id=synthetic_envs:ThreeLives-v0 "
            "env.wrappers=[{_target_:synthetic_envs.EndOnLifeLoss,skip_resets:false}]",
            {"life_loss"},
        ),
    ],
)
def test_revisions_name_only_the_affected_environments(overrides, expected):
    assert (
        inspect_env(
            compose_run_config("env=gym", *overrides.split(), config_dir=PLUGINS_DIRECTORY).condition.env
        ).revisions
        == expected
    )
