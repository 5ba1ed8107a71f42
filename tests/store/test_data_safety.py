"""No failed command, clean-up or crash loses a result or changes which runs are current."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
from conftest import SHORT_RUN_OVERRIDES, run_cli_in_process, train_short_run, update_checksums

import grouplearn
from grouplearn.cli.status import main as status_main
from grouplearn.plugins import distributions
from grouplearn.store.run_index import build_run_index, collect_runs
from grouplearn.sweep.runner import run_sweep
from grouplearn.training.progress import Progress

pytestmark = pytest.mark.filterwarnings("ignore:Excluded")


def patch_library_versions(version):
    """Return a patch that sets every library's version to `version`, which changes the fingerprint."""
    return mock.patch.object(distributions, "get_build_id", lambda name: version)


def list_states(output_directory):
    (condition,) = build_run_index(output_directory).conditions
    return sorted((run.seed, run.state) for run in condition.runs)


def list_finished_directories(output_directory):
    return [run.path for run in collect_runs(output_directory).finished]


def list_stale_directories(output_directory):
    lines = run_cli_in_process(output_directory, "--only=stale", "--folders", main=status_main).splitlines()
    return [Path(line) for line in lines if line.startswith(str(output_directory))]


@pytest.mark.parametrize("is_accepted", [False, True])
def test_command_that_trains_nothing_keeps_earlier_runs_finished(tmp_path, is_accepted):
    with patch_library_versions("1"):
        train_short_run(tmp_path, "roster=a4", "seed=0")
    with patch_library_versions("2" if is_accepted else "1"):
        expected = list(map(Path, train_short_run(tmp_path, "roster=a4", "seed=0,1", "reuse=any").run_dir))
    for version in "34":
        failure = mock.patch.object(Progress, "end_episode", side_effect=NameError("typo"))
        with patch_library_versions(version), failure, pytest.raises((grouplearn.SweepError, NameError)):
            train_short_run(tmp_path, "roster=a4", "seed=0")
        assert list_finished_directories(tmp_path) == expected
        assert len(collect_runs(tmp_path).failed) == 1
    assert list_states(tmp_path) == [(0, "failed"), (0, "finished"), (0, "stale"), (1, "finished")]
    assert not set(list_stale_directories(tmp_path)) & set(expected)

    with patch_library_versions("5"):  # simulates a launcher whose jobs are still queued
        run_sweep(
            grouplearn.plan([*SHORT_RUN_OVERRIDES, "roster=a4", "seed=1", f"output_dir={tmp_path}"]),
            lambda _: [],
            quiet=True,
        )
    assert list_finished_directories(tmp_path) == expected
    assert list_states(tmp_path)[-2:] == [(1, "finished"), (1, "waiting")]


def test_stale_list_omits_the_only_finished_run_of_a_seed(tmp_path):
    with patch_library_versions("1"):
        older_directories = list(map(Path, train_short_run(tmp_path, "roster=a4", "seed=0,1,2").run_dir))
    with patch_library_versions("2"):
        newer_directories = list(map(Path, train_short_run(tmp_path, "roster=a4", "seed=0,1").run_dir))
    (newer_directories[1] / "weights.safetensors").write_bytes(b"corrupt")
    assert list_stale_directories(tmp_path) == older_directories[:1]
    assert "Stale runs (2) are not listed" in run_cli_in_process(
        tmp_path, "--only=stale", "--folders", main=status_main
    )
    assert len(run_cli_in_process(tmp_path, "--only=finished,stale", "--folders", main=status_main).splitlines()) == 5


def test_run_selection_ignores_modification_times(tmp_path):
    directories = []
    for version in "12":
        with patch_library_versions(version):
            directories += train_short_run(tmp_path, "roster=a4").run_dir.tolist()
    selected_directories = set()
    for touched_directory in directories:
        for directory in directories:
            os.utime(directory, (1, 1))
        os.utime(touched_directory)
        with patch_library_versions("3"):
            assert train_short_run(tmp_path, "roster=a4", "reuse=any").run_dir[0] == directories[1]
        Path(touched_directory).with_name("current.json").rename(
            tmp_path / "current.json"
        )  # as if copied in without it
        selected_directories.update(list_finished_directories(tmp_path))
        (tmp_path / "current.json").rename(Path(touched_directory).with_name("current.json"))
    assert len(selected_directories) == 1


@pytest.mark.parametrize("size", [0, 500])
def test_truncated_final_checkpoint_is_reported_as_corrupt(tmp_path, capsys, size):
    os.truncate(Path(train_short_run(tmp_path, "roster=a4", "keep_state=true").run_dir[0], "state.npz"), size)
    train_short_run(tmp_path, "roster=a4", "train.episodes=9")
    output = capsys.readouterr().out
    assert ("its checkpoint is corrupt" in output, "state.npz" in output) == (True, True)
    assert "has no final checkpoint" not in output


def test_result_and_directories_are_synced_before_the_checkpoint_is_deleted(tmp_path, monkeypatch):
    synced_inodes, unlink, replace = set(), Path.unlink, Path.replace

    def replace_and_record(source, target):
        synced_inodes.discard(target.parent.stat().st_ino)  # the new entry is not on the disk yet
        return replace(source, target)

    def check_and_unlink(path, missing_ok=False):
        if path.name == "checkpoint.npz":
            files = [file for file in path.parent.iterdir() if file.name not in ("checkpoint.npz", "status.json")]
            assert {entry.stat().st_ino for entry in [*files, *path.parents[:3]]} <= synced_inodes
            checked_names.extend(file.name for file in files)
        unlink(path, missing_ok)

    checked_names = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_inodes.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(Path, "replace", replace_and_record)
    monkeypatch.setattr(Path, "unlink", check_and_unlink)
    train_short_run(tmp_path, "roster=a4", "keep_state=true")
    assert {"result.json", "state.npz", "weights.safetensors"} <= set(checked_names)


@pytest.mark.parametrize(
    "key", ["unknown", "learner.unknown", "roster.lr", "env.options.unknown", "per_agent.1.replay.unknown"]
)
def test_unknown_stored_setting_is_rejected_by_name(tmp_path, key):
    output_directory = shutil.copytree(Path(__file__).parents[1] / "data/format3", tmp_path / "outputs")
    (result_file,) = output_directory.glob("runs/*/*/result.json")
    metadata = json.loads(result_file.with_name("run.json").read_text())
    *sections, name = key.split(".")
    node = metadata["condition"]
    for section in sections:
        node = node[int(section) if section.isdigit() else section]
    node[name] = 3
    result_file.with_name("run.json").write_text(json.dumps(metadata))
    update_checksums(result_file.parent)
    with pytest.warns(UserWarning, match=f"lacks: {key.replace('.options', '')}\\."):
        assert grouplearn.load_results(output_directory).empty
