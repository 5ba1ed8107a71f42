"""Sweeps end to end: skipping finished runs, failures, changed code, launchers and the Python API."""

import errno
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
from conftest import (
    PLUGINS_DIRECTORY,
    SHORT_RUN_OVERRIDES,
    compose_run_config,
    read_all_run_contents,
    read_run_contents,
    run_cli,
    run_cli_in_process,
    start_cli,
    train_short_run,
)
from filelock import FileLock

import grouplearn
from grouplearn.report.__main__ import main as report_main
from grouplearn.report.data.dataset import RunDataset
from grouplearn.store import layout
from grouplearn.sweep import hardware, output_setup
from grouplearn.sweep.resources import ResourceEstimator
from grouplearn.sweep.worker_environments import plan_worker_environments

SWEEP_OVERRIDES = [*SHORT_RUN_OVERRIDES, "roster=a16,a24_a8", "seed=range(2)"]


@pytest.fixture(scope="module")
def reference_runs(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("reference")
    for seed in (1, 0):
        for roster in ("a24_a8", "a16"):
            train_short_run(output_directory, f"roster={roster}", f"seed={seed}")
    return read_all_run_contents(output_directory)


@pytest.mark.parametrize(
    "launch_override",
    [
        "workers=1",
        "workers=3",
        "hydra/launcher=joblib",
        "hydra/launcher=submitit_local",
        "hydra.verbose=false",
        "hydra/sweeper=basic",
    ],
)
def test_every_launcher_gives_identical_runs(tmp_path, reference_runs, launch_override):
    output_directory = tmp_path / "résultats (2e essai)"
    run_cli(
        *SWEEP_OVERRIDES[:2],
        "-m",
        *SWEEP_OVERRIDES[2:],
        launch_override,
        f"output_dir={output_directory}",
        cwd=tmp_path,
    )
    assert read_all_run_contents(output_directory) == reference_runs
    assert list(tmp_path.iterdir()) == [output_directory]
    # The command that the report shows omits the settings of this launch.
    for condition in RunDataset(output_directory).conditions.values():
        assert not re.search("output_dir|workers|reuse|config_dir|expected_fingerprint", condition.command)


def test_launcher_receives_only_unfinished_runs_and_reports_failures(tmp_path):
    train_short_run(tmp_path, "roster=a16")
    command = [
        *SHORT_RUN_OVERRIDES,
        "roster=a16",
        "learner.lr=1e-4,1e30",
        "hydra/launcher=joblib",
        f"output_dir={tmp_path}",
    ]
    output = run_cli(*command, expect=1)
    assert "launching 1 jobs" in output
    assert re.search(r"1 of 2 runs failed.*\n.*loss of a16", output), output


def test_launcher_accepts_keys_that_only_experiment_grids_define(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["+experiment=cs_dqn_maze", "env.layout=8x8", "hydra/launcher=joblib", "dry_run=true"]
    assert "30 runs in 3 conditions" in run_cli_in_process(*command)
    assert not list(tmp_path.iterdir())


def test_flag_between_overrides_is_accepted(tmp_path):
    output = run_cli_in_process(
        "+experiment=three_agent",
        "-m",
        "seed=range(10)",
        "train.episodes=1",
        "eval.episodes=1",
        "workers=0",
        f"output_dir={tmp_path}",
    )
    assert "40 runs in 4 conditions: 40 new" in output
    assert grouplearn.load_results(tmp_path).run_id.nunique() == 40


def test_equivalent_overrides_skip_finished_runs(tmp_path, capsys):
    first = train_short_run(tmp_path, "roster=a16", "epsilon=half", "seed=0,1")
    second = train_short_run(
        tmp_path, "roster.widths=[16]", "epsilon.alpha=0.5", "selector=performance", "seed=range(3)"
    )
    assert "2 finished, 1 new" in capsys.readouterr().out
    pd.testing.assert_frame_equal(second[:2], first)
    pd.testing.assert_frame_equal(second, grouplearn.load_results(tmp_path))


def test_results_episodes_and_policies_agree(tmp_path):
    results = train_short_run(tmp_path, "roster=a64_a16_a16", "train.episodes=30")
    assert results.agent.tolist() == ["a64", "a16", "a16_2"]
    assert results.parameters.tolist() == [4610, 386, 386]
    assert results.solved_at.isna().all()
    episodes, evaluations = grouplearn.load_episodes(tmp_path), grouplearn.load_evaluations(tmp_path)
    assert episodes.groupby("agent").length.sum().to_dict() == results.set_index("agent").own_steps.to_dict()
    assert (
        episodes.env_steps.tolist()
        == episodes.length.cumsum().tolist()
        == (episodes.action_0 + episodes.action_1).cumsum().tolist()
    )
    assert (
        evaluations[evaluations.final].groupby("agent").length.mean().to_dict()
        == results.set_index("agent").score.to_dict()
    )
    assert evaluations[~evaluations.final].episode.unique().tolist() == [4, 8, 12, 16, 20, 24, 28]
    with pytest.raises(grouplearn.UsageError, match="Did you mean 'a16_2'"):
        grouplearn.load_policy(results.run_dir[0], "a16_3")
    with pytest.raises(grouplearn.UsageError, match="shape"):
        grouplearn.load_policy(results.run_dir[0], "a16")(0.5)


def test_dry_run_writes_nothing(tmp_path, capsys):
    assert train_short_run(tmp_path / "none", "dry_run=true").empty
    assert not (tmp_path / "none").exists()
    train_short_run(tmp_path)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    train_short_run(tmp_path, "dry_run=true", "seed=range(3)")
    train_short_run(tmp_path, "dry_run=true", "backend=torch")
    output = capsys.readouterr().out
    assert re.search(r"a64_a16 +1 +0 +0 +0 +0 +2 .*Disk: .*a64_a16 +0 +0 +0 +0 +1 +0 ", output, re.S)
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_failed_runs_do_not_affect_other_runs(tmp_path):
    failure_overrides = [
        "epsilon=faulty",
        "epsilon.fault=raise,SIGKILL,nothing",
        "learner.lr=1e-4,1e30",
        "epsilon.episode=6",
    ]
    output = run_cli_in_process(
        *SHORT_RUN_OVERRIDES,
        *failure_overrides,
        f"--config-dir={PLUGINS_DIRECTORY}",
        "workers=2",
        f"output_dir={tmp_path}",
        expect=1,
    )
    assert "5 of 6 runs failed" in output
    assert [output.count(cause) for cause in ("injected fault", "was killed", "The loss of")] == [1, 1, 3]
    assert sum("Traceback" in path.read_text() for path in tmp_path.glob("runs/*/*/error.txt")) >= 4
    with pytest.warns(UserWarning, match=r"failed runs \(5\)"):
        assert grouplearn.load_results(tmp_path).run_id.nunique() == 1
    run_cli_in_process(tmp_path, "--tables-only", main=report_main)
    assert pd.read_csv(tmp_path / "report/not_counted.csv").failed_seeds.tolist() == [1] * 5


def test_full_disk_raises_and_leaves_finished_runs_intact(tmp_path, monkeypatch):
    earlier_contents = read_run_contents(train_short_run(tmp_path).run_dir[0])

    def raise_disk_full(path, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", raise_disk_full)
        with pytest.raises(grouplearn.UsageError, match="No space left"):
            train_short_run(tmp_path, "seed=0,1")
    assert read_run_contents(train_short_run(tmp_path, "seed=0,1").run_dir[0]) == earlier_contents


def test_unwritable_output_directory_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(grouplearn.UsageError, match="Cannot write to"):
        train_short_run(tmp_path / "file")


def test_two_commands_never_train_the_same_run(tmp_path):
    (tmp_path / "counting.py").write_text(
        "import os\ndef epsilon(progress):\n"
        "    if progress.steps == 0:\n        open(os.environ['STARTS'], 'a').write('x')\n    return 0.1\n"
    )
    (tmp_path / "epsilon").mkdir()
    (tmp_path / "epsilon/counting.yaml").write_text("_target_: counting.epsilon")
    command = ["epsilon=counting", "seed=range(12)", f"--config-dir={tmp_path}", f"output_dir={tmp_path}", "workers=1"]
    processes = [start_cli(*command, env=os.environ | {"STARTS": str(tmp_path / "starts")}) for _ in range(2)]
    assert [bool(re.search(r"a64 +12 ", process.communicate()[0])) for process in processes] == [True, True]
    assert (tmp_path / "starts").read_text() == "x" * 12


@pytest.fixture
def run_with_helper(tmp_path, monkeypatch):
    """A function that rewrites the helper module from which a plug-in gets its ε, and runs a command.

    Each command trains in a new worker, which imports the current source of the helper.
    """
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # bytecode misses an edit of the same size in the same second
    (tmp_path / "epsilon").mkdir()
    (tmp_path / "epsilon/mine.yaml").write_text("_target_: mine.epsilon")
    (tmp_path / "mine.py").write_text("def epsilon(progress):\n    import helper\n    return helper.value(progress)\n")

    def run_command(body, *overrides, expect=0):
        (tmp_path / "helper.py").write_text(f"import os\ndef value(progress):\n    {body}\n")
        return run_cli_in_process(
            *SHORT_RUN_OVERRIDES,
            "epsilon=mine",
            "roster=a16",
            f"--config-dir={tmp_path}",
            f"output_dir={tmp_path}",
            *overrides,
            expect=expect,
        )

    yield run_command
    del sys.modules["mine"]


@pytest.mark.filterwarnings("ignore:Excluded", "ignore:These runs")
def test_edited_code_makes_runs_stale_subject_to_reuse(tmp_path, run_with_helper):
    def load_epsilon_by_seed():
        return grouplearn.load_episodes(tmp_path).groupby("seed").epsilon.first().to_dict()

    run_with_helper("return 0.1", "seed=0,1")
    assert "2 finished" in run_with_helper("return 0.1  # a comment", "seed=0,1")
    assert "1 stale" in run_with_helper("return 0.2", "seed=0")
    with pytest.warns(UserWarning, match=r"Excluded finished runs \(2\)"):
        assert load_epsilon_by_seed() == {0: 0.2}
    assert "2 finished" in run_with_helper("return 0.2", "seed=0,1", "reuse=any")
    with pytest.warns(UserWarning, match="not all made by the same code: helper differed"):
        assert load_epsilon_by_seed() == {0: 0.2, 1: 0.1}
    assert "2 finished" in run_with_helper("return 0.1", "seed=0,1")
    assert load_epsilon_by_seed() == {0: 0.1, 1: 0.1}
    assert len(grouplearn.load_results(tmp_path, all_fingerprints=True)) == 3
    (condition,) = RunDataset(tmp_path, all_fingerprints=True).conditions.values()
    assert len(condition.finished_runs) == 2  # one for each seed
    assert "1 new" in run_with_helper("return 0.1", "reuse=none")
    assert len(list(tmp_path.glob("replaced/*/*/result.json"))) == 1


def test_stale_checkpoint_is_reported_and_resumed_only_with_reuse_any(tmp_path, run_with_helper):
    run_with_helper("return os.kill(os.getpid(), 15) or 0.1 if progress.episode == 3 else 0.1", expect=1)
    assert "Stale checkpoints (1)" in run_with_helper("return 0.2", "dry_run=true")
    run_with_helper("return os.kill(os.getpid(), 15) or 0.3", expect=1)  # newer, but with fewer episodes
    assert "are resumed" in run_with_helper("return 0.2", "reuse=any")
    with pytest.warns(UserWarning, match="begun by one version"):
        assert grouplearn.load_episodes(tmp_path).epsilon.tolist() == [0.1] * 4 + [0.2] * 4
    assert "1 stale" in run_with_helper("return 0.2")  # a run with mixed fingerprints matches neither


def test_in_process_run_rejects_source_edited_after_import(tmp_path):
    source = tmp_path / "edited_later.py"
    source.write_text("def epsilon(progress, **unused):\n    return 0.2\n")
    overrides = ["epsilon._target_=edited_later.epsilon"]
    grouplearn.plan(overrides, tmp_path)
    os.utime(source, (0, source.write_text("def epsilon(progress, **unused):\n    return 0.7\n") + time.time()))
    with pytest.raises(grouplearn.UsageError, match="changed after Python imported it"):
        train_short_run(tmp_path, *overrides, config_dir=tmp_path)
    train_short_run(tmp_path, *overrides, "workers=1", config_dir=tmp_path)
    assert set(grouplearn.load_episodes(tmp_path).epsilon) == {0.7}


def test_editing_a_wrapper_function_changes_the_fingerprint(tmp_path):
    def compute_fingerprint(factor):
        wrapper = (
            "from gymnasium import wrappers\ndef scaled(env): return wrappers.TransformReward(env, lambda r: "
            f"{factor} * r)"
        )
        (tmp_path / "shaping.py").write_text(wrapper)
        overrides = ["env=gym", "env.id=CartPole-v1", "env.wrappers=[{_target_:shaping.scaled}]"]
        return (
            ResourceEstimator().estimate_resources(compose_run_config(*overrides, config_dir=tmp_path)).code.fingerprint
        )

    assert compute_fingerprint(1) == compute_fingerprint(1) != compute_fingerprint(2)


def test_only_runs_that_will_train_need_memory(tmp_path, monkeypatch):
    train_short_run(tmp_path)
    monkeypatch.setattr(hardware, "get_available_memory", lambda: 1000)
    assert len(train_short_run(tmp_path)) == 2
    for dry_run in ("true", "false"):
        with pytest.raises(grouplearn.UsageError, match="of memory"):
            train_short_run(tmp_path, "seed=1", "workers=1", f"dry_run={dry_run}")


@pytest.mark.parametrize(
    ("file", "override"),
    [("sweeps/mario.yaml", "+experiment=mario"), ("selector/random.yaml", "seed=0"), ("roster/a8.yaml", "roster=a8")],
)
def test_user_file_with_a_built_in_name_is_rejected(tmp_path, file, override):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).touch()
    with pytest.raises(grouplearn.UsageError, match="Rename it"):
        grouplearn.plan([override], tmp_path)


def test_search_rejects_a_seed_range():
    assert "trial.seeds" in run_cli_in_process("hydra/sweeper=optuna", "seed=range(3)", expect=2)


def test_locked_run_is_not_archived(tmp_path, monkeypatch):
    monkeypatch.setattr(output_setup, "LOCK_TIMEOUT_SECONDS", 0.05)
    run_dir = Path(train_short_run(tmp_path).run_dir[0])
    with FileLock(layout.get_lock_path(run_dir)):
        assert "Another command" in run_cli_in_process(
            *SHORT_RUN_OVERRIDES, "reuse=none", f"output_dir={tmp_path}", expect=2
        )


def test_user_files_may_have_crlf_and_a_bom_but_not_utf16(tmp_path):
    files = {
        "tuning/mine.yaml": "# @package _global_\n# réglages\nlearner:\n  lr: 0.01\n",
        "sweeps/mine.yaml": "# été\n- roster: [a16, a8_a8]\n  seed: range(2)\n",
    }
    plans = []
    for name, encode in (
        ("clean", str.encode),
        ("mes réglages", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
    ):
        for file, text in files.items():
            (tmp_path / name / file).parent.mkdir(parents=True)
            (tmp_path / name / file).write_bytes(encode(text))
        plans.append(
            [
                (config.condition, config.seed)
                for config in grouplearn.plan(["+experiment=mine", "+tuning=mine"], tmp_path / name)
            ]
        )
    assert plans[0] == plans[1]
    assert [condition.learner.lr for condition, _ in plans[0]] == [0.01] * 4
    run_cli(
        *SHORT_RUN_OVERRIDES,
        "+experiment=mine",
        "+tuning=mine",
        "hydra/launcher=joblib",
        "-cd",
        tmp_path / name,
        f"output_dir={tmp_path}",
    )
    assert set(grouplearn.load_results(tmp_path)["learner.lr"]) == {0.01}
    (tmp_path / name / "tuning/mine.yaml").write_text(files["tuning/mine.yaml"], encoding="utf-16")
    with pytest.raises(grouplearn.UsageError, match="not UTF-8"):
        grouplearn.plan(["+tuning=mine"], tmp_path / name)


def test_optuna_maximizes_the_mean_score_of_trial_agent(tmp_path):
    search_overrides = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=3",
        "hydra.sweeper.n_jobs=1",
        "learner.lr=tag(log,interval(1e-4,1e-1))",
    ]
    search_overrides += [
        f"hydra.sweeper.storage=sqlite:///{tmp_path}/study.db",
        "hydra.sweeper.study_name=lr",
        f"output_dir={tmp_path}",
    ]
    run_cli_in_process(*SHORT_RUN_OVERRIDES, *search_overrides, "trial.seeds=2", "trial.agent=a16", "workers=0")
    means = grouplearn.load_results(tmp_path).query("agent == 'a16'").groupby("condition").score.agg(["mean", "size"])
    database = sqlite3.connect(tmp_path / "study.db")
    assert sorted(value for (value,) in database.execute("select value from trial_values")) == sorted(means["mean"])
    assert database.execute("select direction from study_directions").fetchall() == [("MAXIMIZE",)]
    assert means["size"].tolist() == [2, 2, 2]


def test_workers_fit_cores_memory_and_gpus(monkeypatch):
    monkeypatch.setattr(hardware, "count_cpus", lambda: 16)
    monkeypatch.setattr(hardware, "get_available_memory", lambda: 128 * 10**9)
    monkeypatch.setattr(hardware, "list_gpus", lambda: [hardware.Gpu("2", 12 * 10**9), hardware.Gpu("5", 80 * 10**9)])
    estimates = [ResourceEstimator().estimate_resources(compose_run_config("env=mario"))] * 30
    assigned_gpus = [worker["CUDA_VISIBLE_DEVICES"] for worker in plan_worker_environments(estimates, None)]
    assert assigned_gpus == ["2", "5"] * 4 + ["5"] * 8
    monkeypatch.setattr(hardware, "get_available_memory", lambda: 8 * 10**9)
    assert len(plan_worker_environments(estimates, None)) == 2


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_available_memory_respects_cgroup_limits(tmp_path, membership, limit_file):
    (tmp_path / limit_file).parent.mkdir(parents=True)
    (tmp_path / limit_file).write_text("1000\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "membership").write_text(f"3:cpu:/\n{membership}\n")
    assert hardware.get_available_memory(tmp_path, tmp_path / "membership") == 1000


def test_mlp_run_imports_neither_torch_nor_pandas(tmp_path):
    arguments = [*SHORT_RUN_OVERRIDES, "workers=0", f"output_dir={tmp_path}"]
    script = f"import sys; from grouplearn.cli.main import main; main({arguments}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "numba" in modules
    assert not {"torch", "pandas", "tensorboardX"} & set(modules)


def test_tensorboard_logs_every_episode(tmp_path):
    run_dir = Path(train_short_run(tmp_path, "roster=a16", "tensorboard=true").run_dir[0])
    (events,) = run_dir.glob("tensorboard/events*")
    assert events.read_bytes().count(b"train_return/a16") == 8
    shutil.rmtree(events.parent)
    assert len(grouplearn.load_results(tmp_path)) == 1


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_file_system_without_flock_is_rejected_before_training(tmp_path, monkeypatch, error_number):
    def raise_os_error(descriptor, operation):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr("fcntl.flock", raise_os_error)
    with pytest.raises(grouplearn.UsageError, match="does not support flock"):
        train_short_run(tmp_path)
    assert not list(tmp_path.glob("runs/*/seed*"))
