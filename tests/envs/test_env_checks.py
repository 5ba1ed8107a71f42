"""The adapter preserves an environment's dynamics and layout, and the environment check rejects invalid ones."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from conftest import PLUGINS_DIRECTORY, compose_run_config, run_cli, train_short_run

from grouplearn import UsageError
from grouplearn.envs.checks import hash_order
from grouplearn.envs.gym_factory import GymEnvFactory

COPY_METHODS = ["shallow", "deep", "pickled", "manual"]


@pytest.fixture(autouse=True)
def user_code_on_path(monkeypatch):
    monkeypatch.syspath_prepend(PLUGINS_DIRECTORY)


def build_factory(name, *wrappers, max_steps=None, seed=0, **kwargs):
    factory = GymEnvFactory(f"checked_envs:Checked{name}-v0", kwargs, wrappers, max_steps)
    factory.seed = seed
    return factory


def build_lookahead_wrapper(method, **options):
    return {"_target_": "checked_envs.LookaheadWrapper", "method": method, **options}


def measure_length_and_return(factory):
    """Check the environment of `factory`, run one episode, and return its length and unwrapped return."""
    factory.check_env()
    env, length, done = factory.make_env(), 0, False
    env.reset(seed=0)
    while not done:
        *_, terminated, truncated, info = env.step(0)
        length, done = length + 1, terminated or truncated
    return length, info["own_return"]


@pytest.mark.parametrize("method", [*COPY_METHODS, "restored"])
def test_env_lookahead_does_not_affect_return(method):
    flatten = {"_target_": "gymnasium.wrappers.FlattenObservation"}
    assert measure_length_and_return(build_factory("LookaheadMask", flatten, method=method)) == (8, 8)


@pytest.mark.parametrize(
    "wrapper",
    [
        *map(build_lookahead_wrapper, COPY_METHODS),
        build_lookahead_wrapper("deep", inner=False),
        build_lookahead_wrapper("pickled", inner=False),
    ],
)
def test_wrapper_lookahead_on_copy_does_not_affect_return(wrapper):
    assert measure_length_and_return(build_factory("Chain", wrapper)) == (8, 8)


@pytest.mark.parametrize("options", [{}, {"inner": False}, {"after": True}])
def test_wrapper_that_rolls_back_state_is_rejected(options):
    with pytest.raises(UsageError, match="restores its attribute `position`"):
        build_factory("Chain", build_lookahead_wrapper("restored", **options)).check_env()


def test_return_includes_repeated_actions():
    assert measure_length_and_return(build_factory("Chain", {"_target_": "checked_envs.DoubleStep"})) == (4, 8)


@pytest.mark.parametrize("source", ["attribute", "gym", "space", "global"])
@pytest.mark.parametrize("seed", [1, 2])
def test_layout_sampled_in_first_reset_follows_layout_seed(source, seed):
    expected = np.random.RandomState(seed) if source == "global" else np.random.default_rng(seed)
    env = build_factory("LazyLayout", source=source, layout_seed=seed).make_env()
    np.testing.assert_equal(env.unwrapped.layout, expected.random(4))


@pytest.mark.parametrize("source", ["gym", "space", "global"])
def test_layout_without_layout_seed_follows_run_seed(source):
    first, same_seed, other_seed = (
        build_factory("LazyLayout", source=source, seed=seed).make_env().unwrapped for seed in (1, 1, 2)
    )
    assert first.layout.tolist() == same_seed.layout.tolist() != other_seed.layout.tolist()


@pytest.mark.parametrize(
    "factory",
    [
        build_factory("LazyLayout", source="attribute"),
        *(build_factory("DelayedReward", storage=storage) for storage in ("reward", "integers", "dict")),
    ],
)
def test_unseeded_sampling_is_rejected_even_if_effect_is_late(factory):
    with pytest.raises(UsageError, match="would not be reproducible"):
        factory.check_env()


def test_timestamp_and_instance_counter_are_accepted():
    assert measure_length_and_return(build_factory("DelayedReward", storage="none")) == (100, 1)


def test_time_limit_is_visible_to_wrappers_and_counts_agent_steps():
    time_aware_wrapper = {"_target_": "gymnasium.wrappers.TimeAwareObservation", "normalize_time": True}
    env = GymEnvFactory("CartPole-v1", wrappers=(time_aware_wrapper,), max_steps=4).make_env()
    env.reset(seed=0)
    steps = [env.step(0) for _ in range(4)]
    assert [(step[0][-1], step[3]) for step in steps] == [(0.25, False), (0.5, False), (0.75, False), (1, True)]
    frame_skip_factory = build_factory("Chain", {"_target_": "checked_envs.FrameSkip"}, max_steps=3)
    assert measure_length_and_return(frame_skip_factory) == (3, 6)


def test_max_episode_steps_error_suggests_max_steps():
    with pytest.raises(UsageError, match=r"env\.max_steps=20"):
        build_factory("Chain", max_episode_steps=20).check_env()


SET_ORDER_ENV_SOURCE = """
import gymnasium, checked_envs
class Named(checked_envs.Chain):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, {order}({{"a", "b", "c", "d", "e", "f", "g", "h", "i"}})[obs].encode()[0], *rest
gymnasium.register("Named{order}-v0", Named)
"""


def write_set_order_env(directory, monkeypatch, function_name):
    """Write an environment that orders a set of strings with `function_name`, and return its overrides."""
    (directory / f"named_{function_name}.py").write_text(SET_ORDER_ENV_SOURCE.format(order=function_name))
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr(hash_order, "HASH_SEEDS", ["1"])
    return "env=gym", f"env.id=named_{function_name}:Named{function_name}-v0", "train.episodes=1"


def test_env_that_depends_on_set_order_is_rejected(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="different episodes in another process"):
        train_short_run(tmp_path / "out", *write_set_order_env(tmp_path, monkeypatch, "list"))
    assert not (tmp_path / "out").exists()
    sorted_overrides = write_set_order_env(tmp_path, monkeypatch, "sorted")
    train_short_run(tmp_path / "out", *sorted_overrides)
    monkeypatch.setattr(hash_order, "ProcessPoolExecutor", None)  # with nothing to train, no subprocess may start
    assert len(train_short_run(tmp_path / "out", *sorted_overrides)) == 1


@pytest.mark.parametrize(
    ("source", "expected"),
    [("set(x)", True), ("{y for y in x}", True), ("hash(x)", True), ("x.keys() - y", True), ("{1: x.set}", False)],
)
def test_hash_order_check_applies_only_to_code_that_hashes(tmp_path, monkeypatch, source, expected):
    (tmp_path / "outer.py").write_text("import numpy\nfrom inner import f")
    (tmp_path / "inner.py").write_text(f"def f(x, y): return {source}")
    monkeypatch.syspath_prepend(tmp_path)
    assert hash_order.may_depend_on_hash_order(["outer", "gymnasium.core"]) == expected


LEVELS_ENV_SOURCE = """
import glob, os, pathlib, sqlite3, checked_envs
LEVELS_DIRECTORY = pathlib.Path(__file__).parent / "levels"
class Levels(checked_envs.Chain):
    def __init__(self):
        self.reward = {count_expression}
        (LEVELS_DIRECTORY.parent / "logs" / str(len(os.listdir(LEVELS_DIRECTORY.parent / "logs")))).write_text("")
    def step(self, action):
        return 0, self.reward, True, False, {{}}
"""
LEVEL_COUNT_EXPRESSIONS = {
    "glob": "len(glob.glob(f'{LEVELS_DIRECTORY}/*.txt'))",
    "pathlib": "len(list(LEVELS_DIRECTORY.iterdir()))",
    "sqlite": "sqlite3.connect(f'file:{LEVELS_DIRECTORY.parent}/levels.db?mode=ro', uri=True)"
    ".execute('pragma user_version').fetchone()[0]",
}


@pytest.mark.parametrize("method", LEVEL_COUNT_EXPRESSIONS)
def test_added_level_makes_run_stale(tmp_path, method):
    def train_run():
        return train_short_run(tmp_path / "out", f"env={method}", "train.episodes=1", config_dir=tmp_path).iloc[0]

    def add_level(level_count):
        (tmp_path / "levels" / f"{level_count}.txt").touch()
        with closing(sqlite3.connect(tmp_path / "levels.db")) as database:
            database.execute(f"pragma user_version = {level_count}")

    for name in ("levels", "logs", "env"):
        (tmp_path / name).mkdir()
    (tmp_path / f"by_{method}.py").write_text(
        LEVELS_ENV_SOURCE.format(count_expression=LEVEL_COUNT_EXPRESSIONS[method])
    )
    (tmp_path / "env" / f"{method}.yaml").write_text(f"_target_: by_{method}.Levels")
    sqlite3.connect(tmp_path / "levels.db").close()
    empty = train_run()
    add_level(1)
    first, repeated = train_run(), train_run()
    assert (empty.score, first.score, repeated.run_dir) == (0, 1, first.run_dir)


def test_plugin_env_without_setup_file_uses_gym_defaults(tmp_path):
    (tmp_path / "env").mkdir()
    (tmp_path / "env" / "walk.yaml").write_text("_target_: gymnasium.envs.classic_control.CartPoleEnv")
    plugin, gym = (
        compose_run_config("env=walk", config_dir=tmp_path).condition,
        compose_run_config("env=gym", "env.id=CartPole-v1", "task=none").condition,
    )
    assert (plugin.train, plugin.eval, plugin.agent_settings[0].learner) == (
        gym.train,
        gym.eval,
        gym.agent_settings[0].learner,
    )
    output = run_cli("--config-dir", tmp_path, "env=walk", "--cfg", "job")
    assert "max_steps: 100000" in output
    (tmp_path / "setup").mkdir()
    (tmp_path / "setup" / "walk_code.yaml").write_text("# @package _global_\ntrain: {max_steps: 7}")
    assert compose_run_config("env=walk", config_dir=tmp_path).condition.train.max_steps == 7
    with pytest.raises(UsageError, match=r"setup/walk_text\.yaml"):
        compose_run_config("env=walk", "protocol=text", config_dir=tmp_path)
