"""Config composition, sweep grids, condition ids, invalid input and the code fingerprint."""

import json
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
from conftest import (
    PLUGINS_DIRECTORY,
    REPOSITORY_ROOT,
    compose_run_config,
    run_cli,
    run_cli_in_process,
    train_short_run,
)
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from grouplearn import UsageError, plan, run
from grouplearn.config import help as config_help
from grouplearn.config.compose import Composer
from grouplearn.config.identity import compute_condition_id
from grouplearn.config.locations import CONF_DIRECTORY
from grouplearn.config.overrides import parse_override_values, split_overrides
from grouplearn.config.parse import SECTIONS, get_field_names
from grouplearn.envs.base import Spaces
from grouplearn.learners.architecture import build_architectures
from grouplearn.plugins.source_hashing import PACKAGE_DIRECTORY
from grouplearn.sweep import hardware
from grouplearn.sweep.resources import ResourceEstimator
from grouplearn.utils.formatting import format_override_value


def compute_id(overrides):
    return compute_condition_id(compose_run_config(*overrides.split()).condition)


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "protocol=text selector=performance epsilon=half learner.lr=3e-4",
        "protocol=cs_dqn sharing=class_specific learner.double=true",
        "env=maze env.layout=8x8",
        "env=mario roster=luigi protocol=text",
        "env=lunar_lander roster=a128_a8 ++agents.a8.learner.lr=0.2",
        "env=gym env.id=Acrobot-v1 ++env.kwargs.x.y=1",
    ],
)
def test_composer_matches_hydra_compose(overrides):
    composed = Composer().compose_config(
        {key: parse_override_values(key, text)[0] for key, text in split_overrides(overrides.split()).items()}
    )
    with hydra.initialize_config_dir(str(CONF_DIRECTORY)):
        assert composed == OmegaConf.to_container(hydra.compose("config", overrides.split()), resolve=True)


@pytest.mark.parametrize(
    ("overrides", "condition_count", "run_count"),
    [
        ("+experiment=two_agent", 14, 140),
        ("+experiment=three_agent -m seed=range(10)", 4, 40),
        ("+experiment=two_agent roster=a16", 2, 20),
        ("+experiment=two_agent roster=a16,a128 seed=3", 4, 4),
        ("+experiment=two_agent selector=performance epsilon=half", 5, 50),
        ("+experiment=three_agent learner.lr=1e-4,1e-3 seed=20,21", 8, 16),
        ("+experiment=paper_tables", 27, 270),
        ("+experiment=cs_dqn", 14, 140),
        ("+experiment=cs_dqn env=cartpole,maze roster=a24,cells", 8, 80),
        ("+experiment=controls", 10, 100),
        ("+experiment=mario_controls", 10, 100),
        ("+experiment=mario", 3, 30),
        ("+experiment=capacity_gap", 35, 350),
        ("+experiment=extensions", 14, 140),
        ("roster=a16,a64_a16 selector=random,performance seed=0,0,1", 3, 6),
    ],
)
def test_sweep_has_the_expected_condition_and_run_counts(overrides, condition_count, run_count):
    configs = plan(overrides.split())
    assert (len({compute_condition_id(config.condition) for config in configs}), len(configs)) == (
        condition_count,
        run_count,
    )


def test_paper_condition_ids_match_the_pinned_ids():
    expected_ids_by_overrides = json.loads((Path(__file__).parents[1] / "data/condition_ids.json").read_text())
    for overrides, expected_ids in expected_ids_by_overrides.items():
        configs = plan([*overrides.split(), "seed=0"])
        assert [compute_condition_id(config.condition) for config in configs] == expected_ids, overrides


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("roster=a16", "roster=a16 selector=performance sharing=private decision=margin"),
        ("", "seed=4 device=cpu backend=torch workers=1 output_dir=x reuse=any checkpoint_seconds=1"),
        ("epsilon=half", "epsilon.alpha=0.5"),
        ("roster=a128_a8", "roster.widths=[[128,128],8]"),
        ("", "learner.tau=0.5 replay.alpha=0.1 replay.capacity=1e4 train.stop_when_solved=false"),
        ("learner.lr=0.01", "agents.a64.learner.lr=0.01 agents.a16.learner.lr=0.01"),
    ],
)
def test_unused_settings_do_not_change_the_condition_id(first, second):
    assert compute_id(first) == compute_id(second)


def test_effective_settings_change_the_condition_id():
    changes = """learner.lr=0.5 learner.n_step=2 learner.dueling=true learner.clip_norm=1
        replay.prioritized=true roster.depth=3 roster=a16_a64
        env.pole_limit=13 network.init=torch eval.episodes=3 train.max_steps=9 agents.a16.learner.lr=0.2"""
    ids = [compute_id(change) for change in ["", *changes.split()]]
    assert len(set(ids)) == len(ids)


def test_maze_config_ignores_file_name_bom_and_line_endings(tmp_path):
    path = tmp_path / "mon labyrinthe (été).txt"
    path.write_bytes(
        b"\xef\xbb\xbf" + (PACKAGE_DIRECTORY / "envs/layouts/8x8.txt").read_bytes().replace(b"\n", b" \r\n") + b"\r\n"
    )
    assert compose_run_config("env=maze", f"env.layout={path}") == compose_run_config("env=maze", "env.layout=8x8")


@pytest.mark.parametrize(
    ("overrides", "input_size", "action_count", "width"),
    [
        ("protocol=cs_dqn", 4, 2, 35),
        ("env=lunar_lander", 8, 4, 133),
        ("env=maze", 49, 4, 117),
        ("env=maze env.layout=8x8", 64, 4, 153),
    ],
)
def test_control_width_is_closest_to_the_ensemble_parameter_count(overrides, input_size, action_count, width):
    def count_parameters(override):
        (networks,) = build_architectures(
            compose_run_config(*overrides.split(), override).condition, Spaces((input_size,), action_count)
        )
        return sum(network.parameter_count for network in networks)

    ensemble_size = count_parameters("sharing=class_specific")
    assert (
        min(
            range(width - 1, width + 2),
            key=lambda candidate: abs(count_parameters(f"roster=a{candidate}") - ensemble_size),
        )
        == width
    )


ERROR_PATTERN_BY_OVERRIDES = {
    "learner.lrr=1": "'learner.lrr'. Did you mean 'learner.lr'",
    "lerner.lr=1": "Did you mean 'learner.lr'",
    "gamma=1": "Did you mean 'learner.gamma'",
    "+learner.extra=1": "Unknown key 'learner.extra'",
    "seeds=3": "Did you mean 'seed'",
    "setup.windw=3": "Unknown key 'setup.windw'",
    "selector=perfomance": "Did you mean 'performance'",
    "selector.window=3": "an option of selector.kind=performance, and a condition here has random",
    "env=cartpol": "Did you mean 'cartpole'",
    "roster=a64_b16": "Unknown roster 'a64_b16'",
    "+experiment=two_agents": "Did you mean 'two_agent'",
    "learner.loss=hubber": "Did you mean 'huber'",
    "device=gpu": "Unknown device 'gpu'",
    "learner=3": "learner is a section",
    "learner.gamma=1.5": "learner.gamma=1.5: it should be less than or equal to 1",
    "learner.lr=nan": "learner.lr=nan",
    "learner.lr=inf": "learner.lr=inf",
    "learner.lr=fast": "learner.lr=fast: it should be a valid number",
    "learner.batch_size=0": "learner.batch_size=0",
    "learner.batch_size=true": "learner.batch_size=True",
    "learner.double=2": "learner.double=2",
    "train.episodes=2.5": "train.episodes=2.5",
    "roster=a0": "roster.widths",
    "roster.widths=[]": "roster.widths",
    "roster.lr=[0.1]": "as in agents.a64.learner.lr",
    "roster.names=['../x',y]": "roster.names",
    "seed=-1": "seed=-1",
    "seed=range(0,nan)": "finite numbers",
    "seed=range(inf,3)": "finite numbers",
    "seed=range(0,3,nan)": "finite numbers",
    "workers=1,2": "one value at a time",
    "dry_run=true replay.capacity=1e12": "of memory",
    "seed=range(0)": "has no values",
    "seed=range(1000000000)": "exceeds the limit",
    "seed=shuffle(range(1000000000))": "exceeds the limit",
    "seed=range(1000) learner.batch_size=range(1,1000)": "The limit is 200,000",
    "learner.lr=interval(0,1)": "hydra/sweeper=optuna",
    "learner.lr=[1": "Cannot read",
    "learner.lr=${nowhere}": "nowhere",
    "learner.lr": "key=value",
    "seed=0 seed=1": "'seed' is given twice",
    "+experiment=two_agent,three_agent": "one value at a time",
    "+experiment=two_agent +experiment=three_agent": "one experiment at a time",
    "+experiment=controls roster=a16_a16 sharing=private": "No condition",
    "learner.batch_size=32,20000": "larger than replay.capacity=10000",
    "replay.warmup=20000": "larger than replay.capacity=10000",
    "replay.capacity=1e13": "of memory",
    "replay.capacity=1e13 train.max_steps=100": "of memory",
    "roster=a100000000 device=cpu": "of memory",
    "train.episodes=null": "never end",
    "learner.target=none": "needs a target network",
    "env=maze protocol=code": r"maze \+ code. Valid: .*maze \+ cs_dqn",
    "env=maze env.layout=nowhere.txt": "Cannot read the maze 'nowhere.txt'",
    "sharing=class_specific roster=a64_a16": "one voting ensemble",
    "sharing=class_specific decision.opposites=[[0,2]]": "decision.opposites",
    "selector=fixed selector.agent=2": "selector.agent=2",
    "selector=fixed sharing=private": "leaves the replay buffer of agent a16 empty",
    "selector=fixed sharing=mixed replay.capacity=100 replay.warmup=60": "larger than the 50 transitions",
    "selector._target_=__main__.select": "put it in a module",
    "expected_fingerprint=abc": "not what the sweep was planned with",
    "roster=mario": "need image observations",
    "backend=compiled device=cuda": "backend=compiled",
    "env=mario backend=compiled device=cuda": "backend=compiled",
    "env=mario env.size=20 device=cpu network.kernels=[8,8,8] network.strides=[4,4,4]": "do not fit",
    "env.id=Acrobot-v1": "an option of env=gym",
    "env=gym env.id=CartPole-v1 env.wrappers=[{_target_:gymnasium.wrappers.NormalizeObservation}]": "not saved",
    "env=gym": "env.id=",
    "env=gym env.id=Acrobat-v1": "Did you mean: `Acrobot`",
    "env=gym env.id=CartPole-v1 env.kwargs.color=red": "color",
    "env=gym env.id=toy_plugins:Spaces-v0 env.kwargs.space=sequence": "no fixed size",
    "selector._target_=nowhere.Selector": "Cannot import selector._target_",
    "epsilon=faulty epsilon.wat=1": "unexpected keyword argument 'wat'",
}


@pytest.mark.parametrize("overrides", ERROR_PATTERN_BY_OVERRIDES)
def test_invalid_overrides_are_rejected_before_any_output(tmp_path, overrides):
    with pytest.raises(UsageError, match=ERROR_PATTERN_BY_OVERRIDES[overrides]) as error:
        run([*overrides.split(), f"output_dir={tmp_path / 'out'}"], PLUGINS_DIRECTORY)
    assert "\n" not in str(error.value)
    assert not (tmp_path / "out").exists()


def test_cuda_device_without_a_gpu_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "list_gpus", list)
    with pytest.raises(UsageError, match="sees no GPU"):
        train_short_run(tmp_path, "device=cuda")


@pytest.mark.parametrize(
    ("arguments", "message"), [(["learner.gama=1"], "learner.gamma"), (["--multirn"], "--multirun")]
)
def test_cli_prints_a_usage_error_on_one_line(arguments, message):
    (line,) = run_cli_in_process(*arguments, expect=2).splitlines()
    assert f"Did you mean '{message}'" in line


SCALAR_VALUES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(st.characters(min_codepoint=32, max_codepoint=1000))
)


@given(
    SCALAR_VALUES
    | st.lists(SCALAR_VALUES, max_size=3)
    | st.sampled_from(["null", "1e3", "7x7", "a b", "it's", "True", "x\\"])
)
def test_override_values_round_trip_through_hydra_grammar(value):
    assert parse_override_values("key", format_override_value(value)) == [value]


def test_help_documents_every_setting_and_matches_the_options_page():
    documented_keys = {key for rows in config_help.build_help_sections().values() for key, text in rows if text}
    assert documented_keys >= {f"{name}.{field}" for name, cls in SECTIONS.items() for field in get_field_names(cls)}
    assert "learner.updates_per_step" in run_cli("--help")
    assert (REPOSITORY_ROOT / "docs/options.md").read_text(encoding="utf-8") == config_help.format_options_markdown(), (
        "run: make docs"
    )


def get_code_info(overrides):
    return ResourceEstimator().estimate_resources(compose_run_config(*overrides.split())).code


def test_fingerprint_covers_only_modules_that_the_run_uses():
    def get_module_components(overrides):
        return {component for module in get_code_info(overrides).files for component in module.split(".")}

    assert {"compiled", "trainer", "cartpole", "selectors", "settings", "registry"} <= get_module_components("")
    assert not {"maze", "maze_layout", "mario", "torch", "report", "pool", "display"} & get_module_components("")
    assert {"mario", "cpu", "convolutions", "frame_store"} <= get_module_components("env=mario device=cpu")
    assert not {"maze", "maze_layout", "cartpole", "report", "torch"} & get_module_components("env=mario device=cpu")
    assert (
        get_code_info("").fingerprint
        == get_code_info("learner.lr=0.1").fingerprint
        != get_code_info("backend=torch").fingerprint
    )


@pytest.mark.parametrize(
    "overrides",
    ["sharing=mixed learner.n_step=2 replay.prioritized=true", "env=maze sharing=class_specific backend=torch"],
)
def test_fingerprint_covers_every_file_that_training_calls(overrides):
    script = f"""
import sys
from conftest import make_trainer
trainer = make_trainer("train.episodes=5", "learner.updates_per_step=1", "eval.episodes=1", *{overrides.split()})
called = set()
sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_filename))
list(trainer.run_training())
sys.setprofile(None)
print(*called, sep="\\n")"""
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=REPOSITORY_ROOT / "tests", capture_output=True, text=True, check=True
    )
    called_files = {path for path in process.stdout.splitlines() if path.startswith(str(PACKAGE_DIRECTORY))}
    assert len(called_files) > 8
    assert called_files <= set(get_code_info(overrides).files.values())
