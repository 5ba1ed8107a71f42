"""Searches with Hydra's Optuna sweeper."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import optuna
import pytest
from conftest import REPOSITORY_ROOT, SHORT_RUN_OVERRIDES, run_cli_in_process, train_short_run
from hydra_plugins.hydra_optuna_sweeper.config import OptunaSweeperConf, TPESamplerConfig
from omegaconf import OmegaConf

from grouplearn.config.compose import Composer
from grouplearn.config.overrides import split_overrides
from grouplearn.sweep import hardware, studies, tuning

TINY_RUN_OVERRIDES = ["train.episodes=2", "eval.episodes=1", "trial.seeds=1", "workers=0", "roster=a8"]
OPTUNA_OVERRIDE = "hydra/sweeper=optuna"
LEARNING_RATE_SPACE = "learner.lr=tag(log,interval(1e-5,1e-2))"


def run_search(output_directory, *arguments, trial_count=1, expect=0):
    arguments = [*arguments, f"hydra.sweeper.n_trials={trial_count}", f"output_dir={output_directory}"]
    return run_cli_in_process(*TINY_RUN_OVERRIDES, *arguments, expect=expect)


def load_study(output_directory):
    """Load the only study in `output_directory`."""
    return optuna.load_study(study_name=None, storage=studies._build_url(output_directory / "tuning.db"))


def build_search(*overrides):
    return tuning.HyperparameterSearch(split_overrides([*TINY_RUN_OVERRIDES, *overrides]), Composer())


def test_interval_of_an_integer_setting_gives_integer_trials(tmp_path):
    output_directory = tmp_path / "a?b#c {d} 100%"
    run_search(output_directory, OPTUNA_OVERRIDE, "learner.batch_size=interval(16,32)", "learner.gamma=interval(0,1)")
    (trial,) = studies.get_scored_trials(load_study(output_directory))
    assert [type(trial.params[f"++learner.{name}"]) for name in ("batch_size", "gamma")] == [int, float]
    assert list(tmp_path.iterdir()) == [output_directory]
    assert (output_directory / "tuning.db").exists()


@pytest.mark.parametrize("direction", ["maximize", "minimize"])
def test_rejected_trial_is_never_the_best(tmp_path, direction):
    arguments = ["hydra/sweeper/sampler=grid", "replay.warmup=40,20000", f"hydra.sweeper.direction={direction}"]
    run_search(tmp_path, OPTUNA_OVERRIDE, *arguments, trial_count=5)
    study = load_study(tmp_path)
    assert (len(study.trials), study.best_params) == (2, {"++replay.warmup": 40})


def test_search_with_no_successful_trial_exits_1(tmp_path):
    output = run_search(
        tmp_path, OPTUNA_OVERRIDE, "learner.lr=interval(1e30,1e31)", "replay.warmup=4", "learner.batch_size=4", expect=1
    )
    assert "No trial of this search succeeded" in output


def test_experiment_file_selects_the_sweeper_and_the_command_line_narrows_its_params(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/search.yaml").write_text(
        "# @package _global_\n"
        "defaults: [override /hydra/sweeper: optuna, override /hydra/sweeper/sampler: random]\n"
        "hydra: {sweeper: {params: {learner.lr: 'interval(0.001,0.01)', learner.gamma: 'interval(0.5,0.9)'}}}"
    )
    assert "RandomSampler" in run_search(tmp_path, "+experiment=search", "learner.gamma=0.3", "-cd", tmp_path)
    assert list(load_study(tmp_path).best_params) == ["learner.lr"]


def test_seeded_search_gives_new_trials_when_repeated_and_the_same_ones_elsewhere(tmp_path):
    for name in ("twice", "twice", "once"):
        run_search(
            tmp_path / name,
            OPTUNA_OVERRIDE,
            "hydra/sweeper/sampler=tpe",
            "hydra.sweeper.sampler.seed=0",
            LEARNING_RATE_SPACE,
        )
    first, second = (trial.params for trial in load_study(tmp_path / "twice").trials)
    assert load_study(tmp_path / "once").best_params == first != second


def test_concurrent_searches_share_one_new_study_with_different_seeds(tmp_path):
    search = build_search(LEARNING_RATE_SPACE, f"output_dir={tmp_path / 'new'}")
    search.compute_id()  # plans in the main thread
    all_options = [OmegaConf.structured(OptunaSweeperConf(sampler=TPESamplerConfig(seed=0))) for _ in range(3)]
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(lambda options: studies.open_study(search, [], options), all_options))
    assert {options.study_name for options in all_options} == {load_study(tmp_path / "new").study_name}
    assert len({options.sampler.seed for options in all_options}) == 3


@pytest.mark.parametrize(
    ("space", "setting"),
    [
        ("replay.prioritized=false,true", "replay.alpha=0.{}"),
        ("learner.target=steps,polyak", "learner.tau=0.{}"),
        ("roster.widths=[8],[8,8] selector=random,performance trial.agent=a8", "setup.window={}"),
    ],
)
def test_setting_that_only_some_trials_use_identifies_the_search(space, setting):
    first, second = (build_search(*space.split(), setting.format(value)).compute_id() for value in (1, 9))
    assert first != second


def test_concurrent_trials_fit_in_memory(monkeypatch):
    search = build_search("replay.capacity=10000,7000000")  # about 0.2 and 0.8 GB
    monkeypatch.setattr(hardware, "get_available_memory", lambda: 2_000_000_000)
    assert search.count_max_parallel_trials() == 2


def test_optuna_2_study_resumes_only_with_matching_settings(tmp_path):
    settings = [*SHORT_RUN_OVERRIDES, "trial.seeds=2", "workers=0", f"output_dir={tmp_path}"]
    with closing(sqlite3.connect(tmp_path / "tuning.db")) as database, database:
        database.executescript((REPOSITORY_ROOT / "tests/data/tuning_optuna2.sql").read_text())
        # Scores depend on the CPU, so store this machine's score for the first trial, and mark the others as rejected.
        params = dict(database.execute("select param_name, param_value from trial_params where trial_id = 1"))
        roster = ["a8", "a12"][int(params["roster"])]
        results = train_short_run(
            tmp_path, *settings, f"roster={roster}", f"learner.lr={params['++learner.lr']}", "seed=0,1"
        )
        database.execute("update trial_values set value = iif(trial_id = 1, ?, -9e999)", [results.score.mean()])
    search = [OPTUNA_OVERRIDE, "hydra.sweeper.n_trials=1", LEARNING_RATE_SPACE, "roster=choice(a8,a12)", *settings]
    assert "Best value" in run_cli_in_process(*search, "learner.gamma=0.5")
    run_cli_in_process(*search)
    with closing(sqlite3.connect(tmp_path / "tuning.db")) as database:
        assert database.execute("select study_id, count(*) from trials group by 1").fetchall() == [(1, 4), (2, 1)]
