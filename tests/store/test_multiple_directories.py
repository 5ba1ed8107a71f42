"""The loaders and the report, given several output directories."""

import json
import shutil
import warnings

import pandas as pd
import pytest
from conftest import train_short_run, update_checksums

import grouplearn
from grouplearn.report.__main__ import main as report_main
from grouplearn.store.run_index import collect_runs


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    train_short_run(root / "local", "roster=a8", "seed=0,1")
    train_short_run(root / "théirs (2)", "roster=a8,a16_a8", "seed=1,2")
    return root


@pytest.fixture
def directories(originals, tmp_path):
    return [shutil.copytree(originals / name, tmp_path / name) for name in ("local", "théirs (2)")]


def list_solo_seeds(directories, **options):
    return sorted(
        run.metadata["seed"]
        for run in collect_runs(directories, **options).finished
        if run.metadata["agents"] == ["a8"]
    )


def test_run_in_two_directories_counts_once_without_a_warning(directories):
    with warnings.catch_warnings(action="error"):
        results = grouplearn.load_results(directories)
        episodes, evaluations = (
            grouplearn.load_episodes(iter(directories)),
            grouplearn.load_evaluations(tuple(map(str, directories))),
        )
    solo = results.query("roster == 'a8'")
    assert solo.seed.tolist() == [0, 1, 2]
    assert [str(directories[0]) in path for path in solo.run_dir] == [True, True, False]
    assert episodes.groupby("run_id").size().tolist() == [8] * 5
    assert set(evaluations.run_id) == set(results.run_id)


def test_overlapping_directories_count_each_run_once(directories):
    first = directories[0]
    (link := first.with_name("link")).symlink_to(first)
    subdirectories = [first / "runs", next(first.glob("runs/cart*")), next(first.glob("runs/cart*/seed0-*"))]
    for paths in ([first, link, *subdirectories], [*reversed(subdirectories), first]):
        assert list_solo_seeds(paths) == [0, 1]
        assert not collect_runs(paths).load_warnings


def test_first_directory_selects_the_fingerprint(directories):
    (condition_directory,) = directories[1].glob("runs/cartpole-code-a8-*")
    for run in list(condition_directory.glob("seed*")):
        metadata = json.loads((run / "run.json").read_text())
        metadata["code"]["grouplearn.settings"], metadata["fingerprint"] = "older", "0123456789"
        (run / "run.json").write_text(json.dumps(metadata))
        update_checksums(run)
        run.rename(run.with_name(f"seed{metadata['seed']}-0123456789"))
    (condition_directory / "current.json").write_text('{"fingerprint": "0123456789"}')
    assert (list_solo_seeds(directories), list_solo_seeds(directories[::-1])) == ([0, 1], [1, 2])
    assert [note.category for note in collect_runs(directories).exclusions] == ["stale"]
    assert list_solo_seeds(directories, all_fingerprints=True) == [0, 1, 1, 2]


def test_seed_that_finished_in_another_directory_is_not_failed(directories):
    for run in directories[0].glob("runs/cart*/seed*"):
        (run / "result.json").rename(run / "error.txt")
    assert list_solo_seeds(directories) == [1, 2]
    assert [path.name[:5] for path in collect_runs(directories).failed] == ["seed0"]


def test_report_is_written_to_the_first_directory(directories):
    report_main([str(directories[0]), "--tables-only", str(directories[1])])
    comparisons = pd.read_csv(directories[0] / "report/comparisons_cartpole_code.csv")
    assert comparisons[["n", "baseline_n"]].values.tolist() == [[2, 3]]
    assert not (directories[1] / "report").exists()


def test_missing_directory_and_empty_list_are_rejected(directories):
    with pytest.raises(grouplearn.UsageError, match="'nowhere' does not exist"):
        grouplearn.load_results([directories[0], "nowhere"])
    with pytest.raises(grouplearn.UsageError, match="empty"):
        grouplearn.load_results([])
