"""Runs stored by earlier versions, and corrupt or malicious ones."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import PLUGINS_DIRECTORY, combine_overrides, run_cli_in_process, train_short_run, update_checksums
from PIL import Image

import grouplearn
from grouplearn.cli.play import main as play_main
from grouplearn.store import checkpoint
from grouplearn.store.layout import FORMAT_VERSION
from grouplearn.store.stored_run import StoredRun

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "data/format1"
FORMAT_1_SCORES = json.loads((FORMAT_1_DIRECTORY / "scores.json").read_text())


@pytest.fixture
def format_1_copy(tmp_path):
    return Path(shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "moved é"))


@pytest.mark.filterwarnings("ignore:Excluded unfinished", "ignore:These runs")
def test_format_1_runs_load_completely(format_1_copy):
    results = grouplearn.load_results(format_1_copy)
    assert {f"{row.task}/{row.agent}": row.score for row in results.itertuples()} == FORMAT_1_SCORES
    lengths = grouplearn.load_episodes(format_1_copy).groupby("run_id").length.sum()
    assert lengths.to_dict() == results.groupby("run_id").env_steps.first().to_dict()


@pytest.mark.parametrize("task", ["cartpole", "lunar_lander", "maze", "mario"])
def test_copied_format_1_run_reproduces_its_score_and_records_a_video(tmp_path, task, capsys):
    (source,) = (path.parent for path in FORMAT_1_DIRECTORY.glob(f"runs/{task}*/*/result.json"))
    run_copy = shutil.copytree(source, tmp_path / "renamed")
    play_main([str(run_copy)])
    header, _, *rows, _ = (line.split() for line in capsys.readouterr().out.splitlines())
    score_index = header.index("length" if task == "cartpole" else "return")
    expected = [score for name, score in FORMAT_1_SCORES.items() if name.startswith(task)]
    assert [float(row[score_index]) for row in rows] == pytest.approx(expected, abs=0.01)
    with Image.open(run_copy / "play.gif") as video:
        assert video.n_frames > 2
        assert video.width == 326 * len(expected) - 6


@pytest.mark.filterwarnings("ignore:Excluded")
def test_format_1_checkpoint_resumes(format_1_copy, capsys):
    before = grouplearn.load_episodes(format_1_copy, unfinished=True).query("not finished")
    run = train_short_run(format_1_copy, "roster=a8", "replay.capacity=64", "reuse=any")
    assert "1 resumable" in capsys.readouterr().out
    after = pd.read_csv(f"{run.run_dir[0]}/episodes.csv")
    assert (len(before), len(after)) == (5, 8)
    assert after.length[:5].tolist() == before.length.tolist()


@pytest.mark.filterwarnings("ignore:Excluded", "ignore:Some of these runs", "ignore:These runs mix")
@pytest.mark.parametrize("data_name", ["format1_teams", "format2", "format3", "format4"])
@pytest.mark.parametrize("task", ["cartpole", "maze", "mario"])
def test_stored_checkpoints_of_groups_voters_and_images_resume_like_uninterrupted_runs(
    tmp_path, data_name, task, capsys
):
    output_directory = Path(shutil.copytree(FORMAT_1_DIRECTORY.with_name(data_name), tmp_path / "stored"))
    (checkpoint_file,) = output_directory.glob(f"runs/{task}*/*/checkpoint.npz")
    overrides = json.loads(checkpoint_file.with_name("run.json").read_text())["overrides"]
    overrides.append("replay.beta_steps=null")  # the default when these runs were stored
    resumed = train_short_run(output_directory, *overrides, "reuse=any")
    assert "1 resumable" in capsys.readouterr().out
    # Prioritized replay changed after format 3, so the reference for those formats is another one's checkpoint.
    if task == "cartpole" and data_name != "format4":
        shutil.copytree(
            FORMAT_1_DIRECTORY.with_name("format2" if data_name == "format3" else "format3"), tmp_path / "reference"
        )
    reference = train_short_run(tmp_path / "reference", *overrides, "reuse=any")
    logs = (pd.read_csv(f"{run.run_dir[0]}/episodes.csv") for run in (resumed, reference))
    pd.testing.assert_frame_equal(*logs, rtol=1e-3)  # a different CPU may round differently
    # The run's CPU time is NaN unless the checkpoint's format recorded it.
    times = grouplearn.load_episodes(resumed.run_dir[0]).cpu_seconds
    assert set(times.notna()) == {data_name in ("format3", "format4")}
    assert resumed.cpu_seconds[0] == pytest.approx(times.iloc[-1], nan_ok=True)


@pytest.mark.filterwarnings("ignore:Excluded unfinished")
@pytest.mark.parametrize("data_name", ["format1_teams", "format2", "format3", "format4"])
def test_stored_run_with_per_agent_learning_rates_loads_completely(data_name):
    results = grouplearn.load_results(FORMAT_1_DIRECTORY.with_name(data_name))
    assert results["learner.lr"].tolist() == [2e-4, 0.007]
    assert results["agents.a4.learner.lr"].tolist() == [0.007] * 2
    agent_results = json.loads(Path(results.run_dir[0], "result.json").read_text())["agents"]
    assert results.score.tolist() == [agent["score"] for agent in agent_results]
    evaluations = grouplearn.load_evaluations(results.run_dir[0])
    assert evaluations.total_updates.iloc[-1] == sum(agent["updates"] for agent in agent_results)
    assert evaluations.cpu_seconds.notna().all() == (data_name in ("format3", "format4"))
    assert grouplearn.load_policy(results.run_dir[0], "a4")(np.zeros(4)) in (0, 1)


@pytest.mark.filterwarnings("ignore:Excluded unfinished")
@pytest.mark.parametrize("data_name", ["format1", "format2", "format3"])
def test_older_runs_have_no_metrics_and_the_defaults_of_later_settings(data_name):
    directory = FORMAT_1_DIRECTORY.with_name(data_name)
    condition = StoredRun.open(grouplearn.load_results(directory).run_dir[0]).condition
    assert (condition.callback, condition.dataset, condition.eval.env_overrides) == (None, None, ())
    assert grouplearn.load_metrics(directory).empty


@pytest.mark.filterwarnings("ignore:Excluded", "ignore:Some of these runs", "ignore:These runs mix")
def test_stored_metrics_snapshots_and_variant_scores_load_and_resume(tmp_path):
    output_directory = Path(shutil.copytree(FORMAT_1_DIRECTORY.with_name("format4"), tmp_path / "stored"))
    results = grouplearn.load_results(output_directory)
    assert results["score/max_steps=5"].tolist() == [5, 5]
    assert grouplearn.load_policy(results.run_dir[0], "a4", step=60)(np.zeros(4)) in (0, 1)
    metrics = grouplearn.load_metrics(output_directory)
    assert metrics.value.tolist() == pytest.approx(pd.read_csv(f"{results.run_dir[0]}/metrics.csv").value.tolist())
    (checkpoint_file,) = output_directory.glob("runs/cartpole*/*/checkpoint.npz")
    overrides = json.loads(checkpoint_file.with_name("run.json").read_text())["overrides"]
    resumed = train_short_run(output_directory, *overrides, "reuse=any")
    reference = train_short_run(tmp_path / "reference", *overrides, "diagnostics=true", "diagnostics_every_steps=40")
    pd.testing.assert_frame_equal(
        *(pd.read_csv(f"{run.run_dir[0]}/metrics.csv") for run in (resumed, reference)), rtol=1e-3
    )


def test_stored_sac_run_reproduces_its_score_and_can_be_extended(tmp_path, capsys):
    output_directory = Path(shutil.copytree(FORMAT_1_DIRECTORY.with_name("format3_sac"), tmp_path / "stored"))
    results = grouplearn.load_results(output_directory)
    play_main([results.run_dir[0], "--no-video"])
    printed = capsys.readouterr().out
    assert all(f"{score:.2f}" in printed for score in results.score)
    overrides = json.loads(Path(results.run_dir[0], "run.json").read_text())["overrides"]
    extended_overrides = combine_overrides(overrides, ["train.max_steps=90", "reuse=any"])
    runs = [
        grouplearn.run(combine_overrides(extended_overrides, [f"output_dir={directory}"]))
        for directory in (output_directory, tmp_path / "reference")
    ]
    assert "1 extended" in capsys.readouterr().out
    pd.testing.assert_frame_equal(*(pd.read_csv(f"{run.run_dir[0]}/episodes.csv") for run in runs), rtol=1e-3)


def write_zero_bytes(path):
    content = path.read_bytes()
    path.write_bytes(content[:-40] + bytes(20) + content[-20:])


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file_name", "corrupt_file", "message"),
    [
        *((name, write_zero_bytes, name) for name in ("episodes.csv", "weights.safetensors", "samples.safetensors")),
        ("times.csv", write_zero_bytes, "times.csv"),
        ("evaluations.csv", lambda path: replace_text(path, "8,a16", "9,a16"), "evaluations.csv"),
        ("result.json", lambda path: replace_text(path, '"episodes": 8', '"episodes": 9'), "result.json"),
        ("result.json", Path.unlink, "result.json is missing"),
        ("result.json", lambda path: path.write_text("{"), "result.json"),
        ("run.json", lambda path: path.write_text("[]"), "run.json"),
        ("weights.safetensors", Path.unlink, "weights.safetensors"),
        ("episodes.csv", lambda path: os.truncate(path, 300), "episodes.csv"),
    ],
)
def test_corrupt_run_is_excluded_then_archived_and_retrained(tmp_path, file_name, corrupt_file, message):
    corrupt_run = Path(train_short_run(tmp_path, "roster=a16", "seed=0,1").run_dir[0])
    corrupt_file(corrupt_run / file_name)
    with pytest.warns(UserWarning, match=f"{corrupt_run.name}.*{message}"):
        assert grouplearn.load_results(tmp_path).seed.tolist() == [1]
    assert train_short_run(tmp_path, "roster=a16", "seed=0,1").seed.tolist() == [0, 1]
    assert len(list(tmp_path.glob("replaced/*/*"))) == 1


@pytest.mark.parametrize("file_names", [["run.json"], ["result.json"], ["run.json", "result.json"]])
def test_run_of_a_newer_format_is_not_modified(tmp_path, file_names, capsys):
    run_directory = Path(train_short_run(tmp_path, "roster=a16").run_dir[0])
    for name in file_names:
        replace_text(run_directory / name, f'"format": {FORMAT_VERSION}', '"format": 9')
    before = {path: path.read_bytes() for path in run_directory.iterdir()}
    for reuse in ("same", "none"):
        assert train_short_run(tmp_path, "roster=a16", "seed=0,1", f"reuse={reuse}").seed.tolist() == [1]
        assert "run format 9; upgrade" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in run_directory.iterdir()} == before
    with pytest.warns(UserWarning, match="run format 9"):
        assert grouplearn.load_results(tmp_path).seed.tolist() == [1]


def test_zero_bytes_in_a_log_are_detected_without_checksums(format_1_copy):
    write_zero_bytes(next(format_1_copy.glob("runs/maze*/*/episodes.csv")))
    with pytest.warns(UserWarning, match="unfinished"), pytest.warns(UserWarning, match="maze.* is corrupt"):
        assert "maze" not in set(grouplearn.load_results(format_1_copy).env)


def test_load_policy_imports_user_code_only_with_trust_code(tmp_path, monkeypatch):
    run_directory = train_short_run(
        tmp_path, "roster=a16", "network=dropout", "device=cpu", config_dir=PLUGINS_DIRECTORY
    ).run_dir[0]
    monkeypatch.delitem(sys.modules, "toy_plugins")
    grouplearn.load_results(tmp_path)
    with pytest.raises(grouplearn.UsageError, match=r"toy_plugins\.build_dropout_network"):
        grouplearn.load_policy(run_directory)
    assert "toy_plugins" not in sys.modules
    monkeypatch.undo()
    assert grouplearn.load_policy(run_directory, trust_code=True, config_dir=PLUGINS_DIRECTORY)(np.zeros(4)) in (0, 1)


@pytest.mark.parametrize(
    "options", [{"id": "this:Env-v0"}, {"wrappers": [{"_target_": "os.system"}]}, {"id": "MinAtar/x:Env-v0"}]
)
def test_play_requires_trust_code_to_import_an_environment(tmp_path, options):
    run_directory = Path(train_short_run(tmp_path, "env=gym", "env.id=CartPole-v1").run_dir[0])
    metadata = json.loads((run_directory / "run.json").read_text())
    metadata["condition"]["env"]["options"] |= options
    (run_directory / "run.json").write_text(json.dumps(metadata))
    update_checksums(run_directory)
    assert "--trust-code" in run_cli_in_process(run_directory, main=play_main, expect=2)


def test_checkpoints_reject_pickled_objects(tmp_path):
    with pytest.raises(ValueError, match="pickle"):
        checkpoint.save_checkpoint(tmp_path / "a.npz", {"x": np.array([object()])})
    np.savez(tmp_path / "b.npz", outline=np.array([object()]))
    with pytest.raises(grouplearn.UsageError, match="corrupt"):
        checkpoint.load_checkpoint(tmp_path / "b.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["b.npz"]
