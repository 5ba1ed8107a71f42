"""Jobs of Hydra's launchers: how many start on this machine, and what happens at their time limit."""

import json
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import SHORT_RUN_OVERRIDES, read_run_contents, train_short_run

import grouplearn
from grouplearn.config.compose import Composer
from grouplearn.sweep import cluster, hardware
from grouplearn.sweep.runner import run_sweep

SLOW_SCHEDULE = """
import os, signal, time

def epsilon(progress, **unused):
    if str(progress.episode) == os.environ.get("SLOW_EPISODE"):
        os.kill(os.getpid(), signal.SIGUSR2)
        time.sleep(30)
    return 0.1
"""


class JobsSubmitted(BaseException):
    """Stops the sweep at submission. Its argument lists the batch files of the submitted jobs."""


def capture_batch_files(launcher_type, overrides, config_dir=None, **attributes):
    """Return the batch files that a launcher of `launcher_type` is given."""

    def launch(self, jobs, initial_job_idx):
        raise JobsSubmitted([Path(job[-1].partition("=")[2].strip("'")) for job in jobs])

    launcher = type(launcher_type, (), {"launch": launch, **attributes})()
    with pytest.raises(JobsSubmitted) as exception_info:
        configs = grouplearn.plan(overrides, config_dir)
        run_sweep(configs, lambda pending: cluster.submit_jobs(launcher, Composer(config_dir), pending))
    return exception_info.value.args[0]


def test_local_launchers_start_only_the_runs_that_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "get_available_memory", lambda: 1_000_000_000)
    overrides = ["replay.capacity=1e7", "seed=range(4)", f"output_dir={tmp_path}"]  # about 0.8 GB each
    joblib_options = {"n_jobs": -1}
    capture_batch_files(cluster.JOBLIB, overrides, joblib=joblib_options)
    assert joblib_options == {"n_jobs": 1}
    assert len(capture_batch_files(cluster.SUBMITIT_LOCAL, overrides)) == 1


def test_joblib_spreads_runs_over_the_gpus(tmp_path, monkeypatch):
    gpus = [SimpleNamespace(visible_id=name, free_bytes=10**10) for name in ("2", "5")]
    monkeypatch.setattr(hardware, "list_gpus", lambda: gpus)
    overrides = ["device=cuda", "seed=range(4)", "workers=2", f"output_dir={tmp_path}"]
    batches = [
        json.loads(file.read_text()) for file in capture_batch_files(cluster.JOBLIB, overrides, joblib={"n_jobs": 4})
    ]
    assert [batch["environment"]["CUDA_VISIBLE_DEVICES"] for batch in batches] == ["2", "5"]
    assert [len(batch["conditions"][0]["folders"]) for batch in batches] == [2, 2]


class FakeSubmititHandler:
    def has_timed_out(self):
        return True

    def requeue(self, number, frame):
        raise SystemExit("requeued")


@pytest.fixture
def slow_job(tmp_path, monkeypatch):
    """A job whose fourth episode outlasts the timeout warning. Returns its overrides, and a function to attempt it."""
    (tmp_path / "slow_schedule.py").write_text(SLOW_SCHEDULE)
    overrides = [*SHORT_RUN_OVERRIDES, "roster=a8", "epsilon._target_=slow_schedule.epsilon"]
    parameters = {"signal_delay_s": 0.05}
    (batch_file,) = capture_batch_files(
        "Other", [*overrides, f"output_dir={tmp_path}"], str(tmp_path), params=parameters
    )
    monkeypatch.setenv("SLOW_EPISODE", "3")
    composer = Composer(str(tmp_path))
    previous_handler = signal.signal(signal.SIGUSR2, FakeSubmititHandler().requeue)
    yield overrides, lambda: cluster.train_batch(str(batch_file), composer)
    signal.signal(signal.SIGUSR2, previous_handler)


def test_job_is_requeued_during_a_long_episode_and_resumes_exactly(tmp_path, monkeypatch, slow_job):
    overrides, attempt_job = slow_job
    for _ in range(2):  # the second attempt writes a checkpoint after each episode
        with pytest.raises(SystemExit, match="requeued"):
            attempt_job()
    assert list(tmp_path.glob("runs/*/*/checkpoint.npz"))
    monkeypatch.delenv("SLOW_EPISODE")
    (outcome,) = attempt_job()
    assert read_run_contents(outcome.run_directory) == read_run_contents(
        train_short_run(tmp_path / "uninterrupted", *overrides, config_dir=tmp_path).run_dir[0]
    )


def test_run_that_cannot_advance_fails_with_the_cause(slow_job):
    _, attempt_job = slow_job
    for _ in range(4):  # no progress; three episodes; then twice no progress
        with pytest.raises(SystemExit, match="requeued"):
            attempt_job()
    (outcome,) = attempt_job()
    assert outcome.status == "failed"
    assert "hydra.launcher.timeout_min" in (outcome.run_directory / "error.txt").read_text()


@pytest.mark.parametrize(
    ("membership", "files", "expected_count"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        (
            "3:cpu,cpuacct:/job",
            {"cpu,cpuacct/job/cpu.cfs_quota_us": "200", "cpu,cpuacct/job/cpu.cfs_period_us": "50"},
            4,
        ),
        ("3:cpu:/job", {"cpu/job/cpu.cfs_quota_us": "-1", "cpu/job/cpu.cfs_period_us": "50"}, 16),
    ],
)
def test_cpu_quota_of_a_nested_cgroup_is_counted(tmp_path, monkeypatch, membership, files, expected_count):
    monkeypatch.setattr(hardware.loky, "cpu_count", lambda: 16)
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert hardware.count_cpus(tmp_path, tmp_path / "membership") == expected_count
