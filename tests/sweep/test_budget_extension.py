"""A run with a larger budget extends a source run, and has the same result as if it had been trained from scratch."""

import json
import re
import signal
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from conftest import (
    PLUGINS_DIRECTORY,
    REPOSITORY_ROOT,
    compose_run_config,
    read_run_contents,
    run_cli_in_process,
    train_short_run,
)

import grouplearn
from grouplearn.training.group import AgentGroup
from grouplearn.training.progress import Progress
from grouplearn.worker import checkpointing

IMAGE_OVERRIDES = (
    "env=gym env.id=toy_plugins:BrightSide-v0 roster=a8_a8 replay.warmup=8 replay.capacity=30 learner.batch_size=8"
)
OVERRIDES_BY_CASE = {
    "solo": "roster=a8",
    "group": "roster=a8_a4 selector=performance sharing=mixed replay.prioritized=true replay.beta_steps=250",
    "n-step": "roster=a8_a4 learner.n_step=3 learner.update_every=2 replay.capacity=70 eval.every_steps=40",
    "voters": "protocol=cs_dqn roster=a8 sharing=class_specific",
    "images": f"{IMAGE_OVERRIDES} learner.n_step=2 device=cpu",
    "SAC": "env=gym env.id=continuous_envs:Aim-v0 roster=a8_a4 replay.warmup=8 learner.batch_size=8 learner.n_step=2",
}
BUDGETS = {"episodes": 7, "max_steps": 203, "max_updates": 205}


def build_budget_overrides(key, limit):
    """Return the overrides that set train.`key` to `amount` and disable the other budgets."""
    return [f"train.{name}={limit if name == key else 'null'}" for name in BUDGETS]


def train_and_count_steps(output_directory, *overrides, config_dir=PLUGINS_DIRECTORY):
    """Train a short run, and return its results and the number of training steps that were executed."""
    with mock.patch.object(
        AgentGroup, "store_transition", autospec=True, side_effect=AgentGroup.store_transition
    ) as store_transition:
        return train_short_run(output_directory, *overrides, config_dir=config_dir), store_transition.call_count


def read_run_files(run):
    return {path.name: path.read_bytes() for path in Path(run.run_dir[0]).iterdir()}


@pytest.mark.parametrize("key", BUDGETS)
@pytest.mark.parametrize("case", OVERRIDES_BY_CASE)
def test_extended_run_is_bit_identical_and_trains_only_the_added_steps(tmp_path, case, key):
    overrides, limit = OVERRIDES_BY_CASE[case].split(), BUDGETS[key]
    source = train_short_run(
        tmp_path, *overrides, *build_budget_overrides(key, limit), "keep_state=true", config_dir=PLUGINS_DIRECTORY
    )
    before = read_run_files(source)
    extended, step_count = train_and_count_steps(tmp_path, *overrides, *build_budget_overrides(key, 2 * limit))
    reference = train_short_run(
        tmp_path / "reference", *overrides, *build_budget_overrides(key, 2 * limit), config_dir=PLUGINS_DIRECTORY
    )
    assert read_run_contents(extended.run_dir[0]) == read_run_contents(reference.run_dir[0])
    assert read_run_files(source) == before
    last_episode = grouplearn.load_episodes(source.run_dir[0]).iloc[-1]
    repeated_step_count = step_count - (extended.env_steps[0] - source.env_steps[0])
    assert (
        repeated_step_count == 0
        if last_episode.complete
        else last_episode.length <= repeated_step_count < 2 * last_episode.length
    )
    times = grouplearn.load_episodes(extended.run_dir[0]).cpu_seconds
    assert times.is_monotonic_increasing


def test_most_advanced_checkpoint_within_the_budget_is_extended_across_budget_types(tmp_path):
    runs = {
        count: train_short_run(tmp_path, "roster=a8", f"train.episodes={count}", "keep_state=true")
        for count in (3, 6, 30)
    }
    budget_overrides = build_budget_overrides("max_steps", runs[30].env_steps[0] - 1)
    extended, step_count = train_and_count_steps(tmp_path, "roster=a8", *budget_overrides)
    assert step_count == extended.env_steps[0] - runs[6].env_steps[0]
    assert runs[6].run_dir[0].endswith(json.loads(read_run_files(extended)["run.json"])["went_on_from"])
    assert read_run_contents(extended.run_dir[0]) == read_run_contents(
        train_short_run(tmp_path / "reference", "roster=a8", *budget_overrides).run_dir[0]
    )
    assert train_and_count_steps(tmp_path, "roster=a8", *budget_overrides, "reuse=none")[1] == extended.env_steps[0]


def test_checkpoint_past_the_stopping_point_is_not_extended(tmp_path):
    """The source run takes steps after its last update, and is solved before its budget ends."""
    overrides = ["protocol=cs_dqn", "roster=a8", "learner.update_every=50", "solved.window=4", "solved.threshold=1"]
    source = train_short_run(tmp_path, *overrides, "train.stop_when_solved=false", "keep_state=true")
    for budget_overrides in (["train.stop_when_solved=false", f"train.max_updates={source.updates[0]}"], []):
        run, step_count = train_and_count_steps(tmp_path, *overrides, *budget_overrides)
        assert step_count == run.env_steps[0] < source.env_steps[0]


def test_interrupted_run_can_be_extended_and_the_extension_resumed(tmp_path, capsys):
    overrides, end_episode = ["roster=a8"], Progress.end_episode

    def end_episode_and_interrupt(*arguments):
        end_episode(*arguments)
        signal.raise_signal(signal.SIGINT)

    for episodes in (8, 12):
        with mock.patch.object(Progress, "end_episode", end_episode_and_interrupt), pytest.raises(KeyboardInterrupt):
            train_short_run(tmp_path / "out", *overrides, f"train.episodes={episodes}", config_dir=PLUGINS_DIRECTORY)
    extended = train_short_run(tmp_path / "out", *overrides, "train.episodes=12", config_dir=PLUGINS_DIRECTORY)
    assert re.findall(r": 1 (\w+)", capsys.readouterr().out) == ["new", "extended", "resumable"]
    assert "went_on_from" in json.loads(read_run_files(extended)["run.json"])
    reference = train_short_run(tmp_path / "reference", *overrides, "train.episodes=12", config_dir=PLUGINS_DIRECTORY)
    assert read_run_contents(extended.run_dir[0]) == read_run_contents(reference.run_dir[0])


@pytest.mark.parametrize(
    ("settings", "expected_reason"),
    [
        ("keep_state=auto", "it has no final checkpoint"),
        ("keep_state=true replay.prioritized=true replay.beta_steps=null", "β is annealed over the budget"),
        ("keep_state=true epsilon=linear epsilon.steps=${train.episodes}", "settings of epsilon changed with the"),
        ("keep_state=true epsilon._target_=toy_plugins.decay_over_budget", "a plug-in reads progress.fraction_done"),
    ],
)
def test_run_that_cannot_be_extended_trains_from_scratch_and_prints_the_reason(
    tmp_path, settings, expected_reason, capsys
):
    train_short_run(tmp_path, "roster=a8", *settings.split(), config_dir=PLUGINS_DIRECTORY)
    extended, step_count = train_and_count_steps(tmp_path, "roster=a8", *settings.split(), "train.episodes=16")
    assert step_count == extended.env_steps[0]
    assert expected_reason in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:Some of these runs")
def test_stale_source_run_is_extended_only_with_reuse_any(tmp_path, capsys):
    data_file = tmp_path / "epsilon.txt"
    overrides = [
        "roster=a8",
        "epsilon._target_=toy_plugins.read_epsilon",
        f"epsilon.file={data_file}",
        "keep_state=true",
    ]
    data_file.write_text("0.25")
    train_short_run(tmp_path / "out", *overrides, "seed=0,1", config_dir=PLUGINS_DIRECTORY)
    data_file.write_text("0.5")
    from_scratch = train_short_run(tmp_path / "out", *overrides, "train.episodes=10", config_dir=PLUGINS_DIRECTORY)
    assert "different code or data" in capsys.readouterr().out
    assert set(grouplearn.load_episodes(from_scratch.run_dir[0]).epsilon) == {0.5}
    mixed = train_short_run(
        tmp_path / "out", *overrides, "train.episodes=10", "seed=1", "reuse=any", config_dir=PLUGINS_DIRECTORY
    )
    assert "+" in mixed.fingerprint[0]
    assert grouplearn.load_episodes(mixed.run_dir[0]).epsilon.tolist() == [0.25] * 8 + [0.5] * 2


@pytest.mark.parametrize("file_name", ["state.npz", "episodes.csv"])
def test_corrupt_source_run_is_not_extended(tmp_path, file_name, capsys):
    file = Path(train_short_run(tmp_path, "roster=a64", "keep_state=true").run_dir[0], file_name)
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2] + bytes(20) + content[len(content) // 2 + 20 :])
    extended, step_count = train_and_count_steps(tmp_path, "roster=a64", "train.episodes=10")
    assert step_count == extended.env_steps[0]
    assert "trains from the start" in capsys.readouterr().err


def test_final_checkpoint_follows_keep_state_and_training_time(tmp_path, monkeypatch):
    assert "state.npz" not in read_run_files(train_short_run(tmp_path, "roster=a8", "checkpoint_seconds=0"))
    monkeypatch.setattr(checkpointing, "MIN_FINAL_CHECKPOINT_SECONDS", 0)
    assert "state.npz" in read_run_files(train_short_run(tmp_path, "roster=a8", "seed=1"))
    assert "state.npz" not in read_run_files(train_short_run(tmp_path, "roster=a8", "seed=2", "keep_state=false"))
    assert "Valid: auto, false, true." in run_cli_in_process("keep_state=always", expect=2)


def test_launcher_job_extends_a_source_run(tmp_path):
    overrides = ["roster=a8", "eval.episodes=1", "keep_state=true", f"output_dir={tmp_path}"]
    run_cli_in_process(*overrides, "train.episodes=3", "workers=0")
    run_cli_in_process(*overrides, "train.episodes=6", "hydra/launcher=joblib", "hydra.launcher.n_jobs=1")
    assert sum("went_on_from" in path.read_text() for path in tmp_path.glob("runs/*/*/run.json")) == 1


def test_no_default_depends_on_the_budget():
    """A default in a config file could depend on the budget only through a ${train...} interpolation."""
    assert [file.name for file in REPOSITORY_ROOT.glob("conf/**/*.yaml") if "${train" in file.read_text()] == []
    first, second = (
        compose_run_config("replay.prioritized=true", *build_budget_overrides("max_steps", step_limit)).condition
        for step_limit in (10, 10**7)
    )
    assert first.replay.beta_steps
    assert replace(first, train=second.train) == second
