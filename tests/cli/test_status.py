"""The command `python -m grouplearn.status`."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from conftest import PLUGINS_DIRECTORY, REPOSITORY_ROOT, SHORT_RUN_OVERRIDES, run_cli_in_process, train_short_run
from filelock import FileLock

import grouplearn
from grouplearn.cli.status import main
from grouplearn.store import layout
from grouplearn.store.run_index import RUN_STATES
from grouplearn.sweep import runner as sweep
from grouplearn.training.progress import Progress


def run_status(*arguments, expect=0):
    return run_cli_in_process(*arguments, main=main, expect=expect)


def parse_rows(text):
    """Return each row's cells by heading, keyed by condition. The dashes below the header give the column spans."""
    header, separator, *lines = text.partition("\n\n")[0].splitlines()
    spans = [slice(*dashes.span()) for dashes in re.finditer("-+", separator)]
    rows = [{header[span].strip(): line[span].strip() for span in spans} for line in lines]
    return {row["condition"]: row for row in rows}


def parse_state_counts(text):
    return {name: [int(row[state]) for state in RUN_STATES] for name, row in parse_rows(text).items()}


def queue_runs(output_directory, *overrides):
    """Request runs as a launcher does, but start none of the jobs."""
    configs = grouplearn.plan([*overrides, f"output_dir={output_directory}"])
    return sweep.run_sweep(configs, launch=lambda pending: [], quiet=True)


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("status") / "mes résultats"
    first = Path(train_short_run(output_directory, "roster=a8", "seed=range(3)").run_dir[0])
    shutil.copytree(first, first.with_name("seed0-0123456789"))
    train_short_run(output_directory, "roster=a8_a4", "agents.a4.learner.lr=0.01", "keep_state=true")
    with pytest.raises(grouplearn.SweepError):
        train_short_run(output_directory, "roster=a8", "learner.lr=1e30", "seed=0,1")
    queue_runs(output_directory, *SHORT_RUN_OVERRIDES, "roster=a8,a16", "seed=range(5)")
    return output_directory


@pytest.mark.filterwarnings("ignore:Excluded")
def test_status_shows_run_counts_scores_and_disk_usage_and_writes_nothing(sweep_directory):
    before = {path: path.stat().st_mtime_ns for path in sweep_directory.rglob("*")}
    text = run_status(sweep_directory)
    assert before == {path: path.stat().st_mtime_ns for path in sweep_directory.rglob("*")}
    assert sorted(parse_state_counts(text).values()) == [
        [0, 0, 0, 2, 0],
        [0, 0, 5, 0, 0],
        [1, 0, 0, 0, 0],
        [3, 0, 2, 0, 1],
    ]
    solo, group = (
        parse_rows(run_status(sweep_directory, "--where", f"roster={name}", "--only=finished"))
        for name in ("a8", "a8_a4")
    )
    assert solo.keys() | group.keys() < parse_rows(text).keys()
    means = grouplearn.load_results(sweep_directory).groupby(["roster", "agent"]).score.mean()
    assert float(solo.popitem()[1]["score"]) == pytest.approx(means["a8", "a8"], abs=0.05)
    printed_scores = dict(re.findall(r"(a\d) ([\d.]+)", group.popitem()[1]["score"]))
    assert {agent: float(score) for agent, score in printed_scores.items()} == means["a8_a4"].to_dict()
    sizes = {path: path.stat().st_size for path in sweep_directory.glob("runs/*/seed*/*")}
    final_checkpoint_bytes = sum(size for path, size in sizes.items() if path.name == "state.npz")
    assert f"Disk: {sum(sizes.values()) / 1000:.0f} kB, of which {final_checkpoint_bytes / 1000:.0f} kB is kept" in text


def test_folders_flag_lists_only_the_selected_directories(sweep_directory, monkeypatch):
    def list_directories(*arguments):
        return [Path(line) for line in run_status(sweep_directory.name, "--folders", *arguments).splitlines()]

    monkeypatch.chdir(sweep_directory.parent)
    assert sorted(list_directories()) == sorted(Path(sweep_directory.name).glob("runs/cartpole*"))
    assert [path.name for path in list_directories("--only=stale")] == ["seed0-0123456789"]
    assert [(path / "error.txt").exists() for path in list_directories("--only", "failed,waiting")] == [True, True]
    assert [path.name[:5] for path in list_directories("--where=seed=1,4", "--where=roster=a8")] == ["seed1"] * 2
    (group,) = list_directories("--where=agents.a4.learner.lr=0.01")  # and not the conditions that have no such agent
    assert "a8_a4" in group.name
    assert list_directories("--where=roster=a64") == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only=done"], "Unknown state 'done'"),
        (["--only="], "Unknown state ''"),
        (["--where=learner.lrr=1"], "Did you mean 'learner.lr'"),
        (["--folder"], "Did you mean '--folders'"),
    ],
)
def test_status_rejects_invalid_arguments(sweep_directory, arguments, message):
    assert message in run_status(sweep_directory, *arguments, expect=2)


def test_status_handles_missing_empty_and_format_1_directories(tmp_path):
    assert "does not exist" in run_status(tmp_path / "none", expect=2)
    assert "no runs" in run_status(tmp_path)
    format_1_copy = Path(shutil.copytree(Path(__file__).parents[1] / "data/format1", tmp_path / "older"))
    (maze,) = format_1_copy.glob("runs/maze*")
    maze.rename(maze.with_name("the best one"))
    assert "5 runs in 5 conditions on 4 tasks: 4 finished, 1 waiting." in run_status(format_1_copy)


def test_status_and_dry_run_show_a_running_run(tmp_path):
    outputs, end_episode = [], Progress.end_episode
    overrides = ["roster=a8", "seed=0,1", "eval.every=1"]

    def end_episode_and_inspect(progress, *episode):
        if progress.episode == 7 and not outputs:
            evaluations = grouplearn.load_evaluations(tmp_path, unfinished=True)
            text = run_status(tmp_path)
            assert float(parse_rows(text)["a8"]["score"].lstrip("~")) == evaluations.length[-5:].mean()
            outputs.extend(
                [
                    text,
                    run_cli_in_process(*SHORT_RUN_OVERRIDES[:2], *overrides, "dry_run=true", f"output_dir={tmp_path}"),
                ]
            )
        end_episode(progress, *episode)

    with (
        mock.patch.object(Progress, "end_episode", end_episode_and_inspect),
        mock.patch("grouplearn.worker.status_file.STATUS_INTERVAL_SECONDS", 0),
    ):
        train_short_run(tmp_path, *overrides)
    assert parse_state_counts(outputs[0]) == {"a8": [0, 1, 1, 0, 0]}
    assert "1 running, 1 new" in outputs[1]


def test_eta_uses_the_throughput_of_running_runs_and_the_cost_of_queued_runs(tmp_path):
    first, second, *_ = queue_runs(tmp_path, "roster=a8", "train.episodes=100,300", "seed=range(3)")
    assert "Time left: unknown" in run_status(tmp_path)
    for run in (first, second):
        run.mkdir()
        (run / layout.STATUS_FILE).write_text(json.dumps({"seconds_elapsed": 1800, "seconds_left": 600}))
    with FileLock(layout.get_lock_path(first)), FileLock(layout.get_lock_path(second)):
        text = run_status(tmp_path)
    # A whole run takes 40 minutes, and the third starts after 10. The three longer runs take 120 each, on two workers.
    assert [row["time left"] for row in parse_rows(text).values()] == ["50 min", "4 h 00 min"]
    assert "Time left: 4 h 10 min with 2 workers." in text


def test_status_imports_neither_user_code_nor_slow_libraries(tmp_path):
    train_short_run(tmp_path, "roster=a8", "epsilon=faulty", config_dir=PLUGINS_DIRECTORY)
    script = f"import sys, grouplearn.cli.status as status; status.main(['{tmp_path}']); print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=PLUGINS_DIRECTORY
    )
    assert "1 finished" in process.stdout
    assert not {"toy_plugins", "pandas", "hydra", "numba", "torch"} & set(process.stdout.split())


def test_status_help_imports_no_numeric_library():
    command = [sys.executable, "-X", "importtime", "-m", "grouplearn.status", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True, cwd=REPOSITORY_ROOT)
    modules = set(process.stderr.split())
    assert "--folders" in process.stdout
    assert "grouplearn.cli.status" in modules
    assert not {"numpy", "gymnasium", "pydantic", "pandas", "hydra", "numba", "torch"} & modules
