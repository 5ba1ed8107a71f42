"""A run with a stateful plug-in resumes bit-identically, or fails with an error that names the attribute."""

import pickle
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from unittest import mock

import numpy as np
import pytest
from conftest import PLUGINS_DIRECTORY, compose_run_config, read_run_contents, train_short_run
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from grouplearn import SweepError, UsageError
from grouplearn.learners.factory import DevicePlacement
from grouplearn.store import checkpoint
from grouplearn.training import plugin_state
from grouplearn.training.factory import build_trainer

SMALL_RUN_OVERRIDES = (
    "roster=a4_a4 replay.warmup=8 learner.batch_size=4 learner.update_every=4 learner.lr=0.01 eval.every=1 device=cpu"
)
SCHEDULES = [
    "Decay",
    "StateDictDecay",
    "ExplicitDecay",
    "InheritsState",
    "ClassCounter",
    "Phases",
    "Views",
    "decay_by_global",
    "decay_by_module_list",
    "decay_by_closure",
    "draw_from_globals",
]
CASES = {
    **{name: f"epsilon=stateful epsilon._target_=stateful.{name}" for name in SCHEDULES},
    "selector": "selector._target_=stateful.BanditSelector",
    "sharing": "sharing._target_=stateful.DelayedSharing",
    "masked sharing": (
        "sharing._target_=stateful.DelayedSharing env=gym env.id=edge_cases:EdgeCaseMaskedActions-v0 replay.warmup=2"
    ),
    "decision": "sharing=class_specific roster=a4 decision=stateful",
    "stop criterion": "solved._target_=stateful.SixthEpisode",
    "network": "roster=a4 network=stateful",
    "algorithm": "roster=a4 algorithm._target_=stateful_torch.Curiosity",
    "lazy algorithm": "roster=a4 algorithm._target_=stateful_torch.Curiosity +algorithm.lazy=true",
    "SAC": (
        "roster=a4 env=gym env.id=continuous_envs:Aim-v0 "
        "algorithm._target_=stateful_torch.CenteredSAC learner.update_every=8"
    ),
}
CPU = DevicePlacement("compiled", "cpu")


def merge_overrides(overrides):
    return list(
        {override.partition("=")[0]: override for override in f"{SMALL_RUN_OVERRIDES} {overrides}".split()}.values()
    )


def plan_run(overrides):
    return compose_run_config(*merge_overrides(f"train.episodes=7 {overrides}"), config_dir=PLUGINS_DIRECTORY)


def save_and_rebuild(trainer, config, path):
    checkpoint.save_checkpoint(path, trainer.state())
    resumed = build_trainer(config, CPU)
    with mock.patch.object(pickle, "loads", side_effect=AssertionError):
        resumed.load(checkpoint.load_checkpoint(path))
    return resumed


def train_with_resumes(config, resume_episodes, path):
    """Train, resuming from a checkpoint after each of `resume_episodes`. Return all records and the final weights."""
    trainer, records = build_trainer(config, CPU), []
    for resume_episode in [*sorted(resume_episodes), None]:
        for record in trainer.run_training():
            records.append(record)
            if trainer.progress.episode == resume_episode:
                trainer = save_and_rebuild(trainer, config, path)
                break
    return records, [learner.get_weights() for agent in trainer.group.agents for learner in agent.learners]


@pytest.mark.parametrize("case", CASES)
def test_resumed_run_matches_uninterrupted_run_bitwise(tmp_path, case):
    config, path = plan_run(CASES[case]), tmp_path / "checkpoint.npz"
    resume_episodes = random.Random(case).sample(range(2, 6), 2)
    expected = train_with_resumes(config, [], path)
    np.testing.assert_equal(train_with_resumes(config, resume_episodes, path), expected)
    if case != "ExplicitDecay":  # every other case diverges without `PluginState.load`
        with mock.patch.object(plugin_state.PluginState, "load"), pytest.raises(AssertionError):
            np.testing.assert_equal(train_with_resumes(config, resume_episodes, path), expected)


def test_extended_run_matches_run_from_scratch_bitwise(tmp_path):
    plugins = " ".join(CASES[case] for case in ("Decay", "selector", "sharing", "stop criterion"))
    overrides = [*merge_overrides(plugins), "keep_state=true"]
    train_short_run(tmp_path, *overrides, "train.episodes=3", config_dir=PLUGINS_DIRECTORY)
    with mock.patch.object(
        plugin_state.PluginState, "load", autospec=True, side_effect=plugin_state.PluginState.load
    ) as load:
        extended = train_short_run(tmp_path, *overrides, config_dir=PLUGINS_DIRECTORY)
    assert load.call_count == 1
    assert read_run_contents(extended.run_dir[0]) == read_run_contents(
        train_short_run(tmp_path / "from_scratch", *overrides, config_dir=PLUGINS_DIRECTORY).run_dir[0]
    )


def test_unsupported_state_error_names_attribute(tmp_path, capsys):
    overrides = merge_overrides("epsilon=stateful epsilon._target_=stateful.IteratorDecay keep_state=true")
    train_short_run(tmp_path, *overrides, "train.episodes=3", config_dir=PLUGINS_DIRECTORY)
    assert "cannot be resumed or extended" in capsys.readouterr().err
    with pytest.raises((SweepError, UsageError)):
        train_short_run(tmp_path, *overrides, config_dir=PLUGINS_DIRECTORY)
    message = next(tmp_path.rglob("error.txt")).read_text()
    assert "`IteratorDecay.counter`" in message
    assert "state() and load(state)" in message


KEYS = st.integers() | st.text(max_size=3) | st.booleans() | st.none() | st.tuples(st.integers(), st.binary(max_size=2))
LEAVES = (
    KEYS
    | st.floats(allow_nan=False)
    | npst.arrays(npst.scalar_dtypes(), npst.array_shapes(min_dims=0, min_side=0, max_side=2))
    | npst.from_dtype(np.dtype(np.float32), allow_nan=False)
    | st.frozensets(st.integers(0, 7))
    | st.sets(st.integers(0, 7))
    | st.lists(KEYS, max_size=3).map(Counter)
    | st.sampled_from([np.random.MT19937, np.random.Philox, np.random.SFC64]).map(
        lambda cls: np.random.Generator(cls(3))
    )
    | st.integers(0, 9).map(np.random.RandomState)
)


def build_container_strategy(children):
    lists, dicts = st.lists(children, max_size=3), st.dictionaries(KEYS, children, max_size=3)
    sequences = lists | lists.map(tuple) | lists.map(lambda items: deque(items, 5))
    return sequences | dicts | dicts.map(OrderedDict) | dicts.map(lambda items: defaultdict(list, items))


def describe_value(value):
    """Return a comparable summary of `value`, with its types, its element order and its exact bytes."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return type(value), value.random()
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", None), describe_value(list(value.items()))
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), [describe_value(item) for item in value]
    return type(value), value


@pytest.fixture(scope="module")
def holder_config():
    return plan_run("roster=a4 epsilon=stateful epsilon._target_=stateful.Holder")


def get_schedule(trainer):
    return trainer.group.agents[0].get_stateful_components()["schedule"]


@settings(max_examples=30)
@given(st.recursive(LEAVES, build_container_strategy, max_leaves=6))
def test_nested_data_round_trip_preserves_types_values_and_aliases(holder_config, tmp_path_factory, value):
    trainer = build_trainer(holder_config, CPU)
    holder = get_schedule(trainer)
    holder.value, holder.cycle = value, [holder]
    holder.alias = holder.cycle
    path = tmp_path_factory.getbasetemp() / "nested.npz"
    restored = get_schedule(save_and_rebuild(trainer, holder_config, path))
    assert describe_value(restored.value) == describe_value(value)
    assert restored.alias is restored.cycle
    assert restored.cycle[0] is restored


@pytest.mark.parametrize(
    "record",
    [
        {"class": "subprocess:Popen", "attributes": [], "payload": []},
        {"class": "this:s", "attributes": [], "payload": []},
        {"class": "stateful:logging.Logger", "attributes": [], "payload": []},
        {"class": "stateful:Holder", "attributes": [["__class__", None]], "payload": []},
        {"class": "stateful:Holder", "attributes": [["call", ["factory", "eval"]]], "payload": []},
    ],
)
def test_load_rejects_records_that_name_disallowed_code(holder_config, record):
    trainer = build_trainer(holder_config, CPU)
    state = trainer.state()
    state["plugins"]["records"].append(record)
    with pytest.raises(UsageError, match="does not match"):
        trainer.load(state)
    assert "this" not in sys.modules


@pytest.mark.parametrize(("name", "expected"), [("Decay", ["Decay"]), ("ExplicitDecay", []), ("Holder", [])])
def test_find_unsaved_plugins_reports_only_implicit_state(name, expected):
    trainer = build_trainer(plan_run(f"epsilon=stateful epsilon._target_=stateful.{name}"), CPU)
    assert trainer.plugins.find_unsaved_plugins({}) == expected
    assert trainer.plugins.find_unsaved_plugins(trainer.state()) == []


def test_find_unsaved_plugins_ignores_stateless_dataclass():
    """From Python 3.14, a dataclass has a generated `__annotate__` function, whose bytecode stores into a dict."""
    trainer = build_trainer(plan_run("epsilon=stateful epsilon._target_=stateful.ConstantEpsilon"), CPU)
    assert trainer.plugins.find_unsaved_plugins({}) == []


@pytest.mark.parametrize("resume_episodes", [[], [28]])
def test_stateful_wrapper_is_reported_with_or_without_resume(tmp_path, resume_episodes):
    wrapper = "env.wrappers=[{_target_:edge_cases.Curriculum,after:%d}]"
    config = plan_run(f"env=gym env.id=CartPole-v1 eval.every=0 train.episodes=30 {wrapper % 35}")
    with pytest.raises(UsageError, match=r"`Curriculum.remaining_count`.*reset\(\)"):
        train_with_resumes(config, resume_episodes, tmp_path / "checkpoint.npz")
