"""Metrics and weight snapshots in stored runs: loading, resuming, extending and adding them to a finished run."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    PLUGINS_DIRECTORY,
    build_interrupt_overrides,
    interrupt_training,
    read_run_contents,
    train_short_run,
)

import grouplearn
from grouplearn.store.recording import get_staging_directory

RECORDING = ["diagnostics=true", "diagnostics_every_steps=25", "snapshot_every_steps=30"]


def train_run(output_directory, *overrides):
    return Path(train_short_run(output_directory, *overrides, config_dir=PLUGINS_DIRECTORY).run_dir[0])


def read_recorded_contents(run_directory):
    paths = [run_directory / "metrics.csv", *run_directory.glob("snapshots/*")]
    return read_run_contents(run_directory) | {path.name: path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    "case_overrides",
    [
        "agents.a16.algorithm._target_=algorithms.RewardLogging eval.every=1",
        "env=gym env.id=synthetic_envs:Beacon-v0 roster=a8_a8 replay.warmup=8 replay.capacity=30 device=cpu "
        "learner.batch_size=8 diagnostics_every_steps=26 learner.update_every=2",
    ],
)
def test_resumed_run_keeps_recording_without_being_asked(tmp_path, case_overrides):
    overrides = [*case_overrides.split(), *build_interrupt_overrides(tmp_path)]
    expected = read_recorded_contents(train_run(tmp_path / "expected", *RECORDING, *overrides))
    run_directory = interrupt_training(tmp_path, *RECORDING, *overrides).parent
    assert not grouplearn.load_metrics(tmp_path / "resumed", unfinished=True).finished.any()
    assert grouplearn.load_policy(run_directory, "a16" if "a16" in case_overrides else "a8", step=30)
    with (run_directory / "metrics.csv").open("a") as log:
        log.write("a16,999,written after the checkpoint,1\n")
    (run_directory / "snapshots/9990.safetensors").touch()
    (tmp_path / "flag").touch()  # a run that restarted from scratch would be interrupted again
    assert read_recorded_contents(train_run(tmp_path / "resumed", *overrides)) == expected


def test_extension_copies_the_records_and_rejects_a_source_without_them(tmp_path, capsys):
    expected = read_recorded_contents(train_run(tmp_path / "expected", *RECORDING))
    for name, source_overrides, message in (
        ("with", RECORDING, "1 extended"),
        ("without", [], "it lacks the requested"),
    ):
        train_run(tmp_path / name, "train.episodes=5", "keep_state=true", *source_overrides)
        assert read_recorded_contents(train_run(tmp_path / name, *RECORDING)) == expected
        assert message in capsys.readouterr().out


def test_finished_run_is_trained_again_and_survives_an_interruption(tmp_path, capsys):
    overrides, output_directory = build_interrupt_overrides(tmp_path), tmp_path / "resumed"
    run_directory = train_run(output_directory, *overrides, "keep_state=true")
    contents = read_run_contents(run_directory)
    assert grouplearn.load_metrics(output_directory).empty
    (tmp_path / "flag").touch()
    with pytest.raises(KeyboardInterrupt):
        train_run(output_directory, *overrides, "diagnostics=true", "diagnostics_every_steps=25")
    assert list(grouplearn.load_results(output_directory).run_dir) == [str(run_directory)] * 2
    for request, status in (
        ("diagnostics=false", "finished"),
        ("diagnostics=true diagnostics_every_steps=25", "resumable"),
        ("diagnostics=true diagnostics_every_steps=50", "finished"),
        ("snapshot_every_steps=40", "new"),
        ("diagnostics=false", "finished"),
    ):
        capsys.readouterr()
        assert train_run(output_directory, *overrides, *request.split()) == run_directory
        assert f"1 {status}." in capsys.readouterr().out
        assert read_run_contents(run_directory) == contents
    assert 75 in set(grouplearn.load_metrics(output_directory).env_steps)
    assert (run_directory / "snapshots/40.safetensors").exists() and (run_directory / "state.npz").exists()
    assert len(list(output_directory.glob("replaced/*/*/result.json"))) == 2


def test_checkpoint_without_diagnostics_is_trained_from_the_start(tmp_path):
    overrides = build_interrupt_overrides(tmp_path)
    expected = read_recorded_contents(train_run(tmp_path / "expected", *overrides, *RECORDING))
    interrupt_training(tmp_path, *overrides)
    assert read_recorded_contents(train_run(tmp_path / "resumed", *overrides, *RECORDING)) == expected


def test_replacement_that_was_killed_before_its_rename_is_recovered(tmp_path):
    run_directory = train_run(tmp_path, *RECORDING)
    result = (run_directory / "result.json").read_bytes()
    run_directory.rename(get_staging_directory(run_directory))
    assert (train_run(tmp_path, *RECORDING) / "result.json").read_bytes() == result


def test_algorithm_metrics_are_stored_without_diagnostics_and_checksummed(tmp_path):
    event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
    overrides = "roster=a8 algorithm._target_=algorithms.RewardLogging tensorboard=true env=gym replay.warmup=1"
    run_directory = train_run(tmp_path, *overrides.split(), "env.id=synthetic_envs:ThreeLives-v0")
    metrics = grouplearn.load_metrics(tmp_path)
    assert metrics[["agent", "env_steps", "metric", "value"]].values.tolist() == [
        ["a8", 12 * episode, "batch_reward", 1.0] for episode in range(1, 9)
    ]
    events = next((run_directory / "tensorboard").iterdir()).read_bytes()
    summary = event_pb2.Event(summary={"value": [{"tag": "batch_reward/a8", "simple_value": 1}]}).summary
    assert events.count(summary.SerializeToString()) == 8
    (run_directory / "metrics.csv").write_text((run_directory / "metrics.csv").read_text().replace("1.0", "2.0"))
    with pytest.warns(UserWarning, match="metrics.csv is missing or has changed"):
        assert grouplearn.load_metrics(tmp_path).empty


def test_snapshot_equals_the_final_weights_of_a_run_that_stops_there(tmp_path):
    overrides = ["roster=a8", "train.episodes=null", "learner.lr=0.05"]
    run_directory = train_run(tmp_path, *overrides, "train.max_steps=100", "snapshot_every_steps=30")
    shorter_run = train_run(tmp_path, *overrides, "train.max_steps=60")
    obs = torch.tensor(np.random.default_rng(0).normal(size=(50, 4)), dtype=torch.float32)
    expected = grouplearn.load_network(shorter_run)(obs)
    for step in (0, 30, 60, 90):
        q_values = grouplearn.load_network(run_directory, step=step)(obs)
        assert torch.equal(q_values, expected) == (step == 60)
        policy = grouplearn.load_policy(run_directory, step=step)
        assert [policy(row.numpy()) for row in obs] == q_values.argmax(1).tolist()
    with pytest.raises(grouplearn.UsageError, match=r"no snapshot at step=45\. Valid: 0, 30, 60, 90"):
        grouplearn.load_policy(run_directory, step=45)
    with pytest.raises(grouplearn.UsageError, match="snapshot_every_steps=N"):
        grouplearn.load_network(shorter_run, step=30)
    (run_directory / "snapshots/90.safetensors").replace(run_directory / "snapshots/30.safetensors")
    with pytest.raises(grouplearn.UsageError, match="corrupt"):
        grouplearn.load_network(run_directory, step=30)
    assert len(grouplearn.load_results(run_directory)) == 1  # a missing snapshot does not invalidate the run
