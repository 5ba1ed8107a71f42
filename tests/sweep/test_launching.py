"""Clusters, searches, GPUs and containers. Slurm and the GPUs are simulated."""

import gc
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import (
    SHORT_RUN_OVERRIDES,
    compose_run_config,
    read_run_contents,
    run_cli,
    run_cli_in_process,
    train_short_run,
)

import grouplearn
from grouplearn.config.compose import Composer
from grouplearn.config.overrides import split_overrides
from grouplearn.sweep import cluster, hardware, pool, tuning
from grouplearn.sweep.resources import ResourceEstimator
from grouplearn.sweep.worker_environments import plan_worker_environments
from grouplearn.worker import train_run

FAKE_SBATCH = """#!/bin/bash
# Starts an array's tasks, and rejects one that is too large, as Slurm does.
last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
[ "$last" -ge 2 ] && { echo "sbatch: error: Invalid job array specification" >&2; exit 1; }
copy="$(dirname "$0")/submitted"  # Slurm copies the script too, and submitit moves the original at once
cp "$1" "$copy"
for task in $(seq 0 "$last"); do
  SLURM_JOB_ID=7 SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=$task bash "$copy" >"$copy.$task.log" 2>&1 &
done
echo "Submitted batch job 7"
"""
FAKE_SLURM_PROGRAMS = {
    "sbatch": FAKE_SBATCH,
    "srun": '#!/bin/bash\nwhile [[ $1 == --* ]]; do [[ $1 == --unbuffered ]] || shift; shift; done\nexec "$@"',
    "scontrol": "#!/bin/bash\necho 'MaxArraySize            = 2'",
    "sacct": "#!/bin/bash",
}


def test_slurm_job_array_respects_max_array_size(tmp_path):
    for name, script in FAKE_SLURM_PROGRAMS.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path / "home")}
    large_roster = "_".join(["a8"] * 90)
    overrides = [
        "env=gym",
        "env.id=CartPole-v1",
        "train.max_steps=20",
        "eval.episodes=1",
        f"roster=a8,{large_roster}",
        "seed=0,1,2",
    ]
    run_cli(*overrides, "hydra/launcher=submitit_slurm", "output_dir=~/x", env=environment, cwd=tmp_path)
    assert "--array=0-1" in (tmp_path / "submitted").read_text()
    assert not (tmp_path / "~").exists()
    results = grouplearn.load_results(tmp_path / "home/x")
    assert (results.run_id.nunique(), len(results)) == (6, 3 * 91)
    large_run_directory = results.query("agent == 'a8_90'").run_dir.iloc[0]
    assert f"roster={large_roster}" in json.loads(Path(large_run_directory, "run.json").read_text())["overrides"]


@pytest.mark.parametrize(
    ("overrides", "run_count", "min_job_count", "expected_job_counts"),
    [
        ("", 1050, 1, range(5, 10)),
        ("", 40, 16, range(16, 18)),
        ("train.episodes=100000", 30, 1, [30]),
        ("train.episodes=100000", 1050, 1, [1000]),
        ("env=gym env.id=CartPole-v1", 30, 1, [30]),
    ],
)
def test_batch_runs_groups_long_runs_only_at_the_job_limit(overrides, run_count, min_job_count, expected_job_counts):
    config = compose_run_config(*overrides.split())
    estimate = ResourceEstimator().estimate_resources(config)
    pending = [(SimpleNamespace(config=config, seed=seed), estimate) for seed in range(run_count)]
    batches = cluster.batch_runs(pending, 1000, min_job_count)
    assert len(batches) in expected_job_counts
    assert [job.seed for batch in batches for job in batch] == list(range(run_count))


def test_search_continues_after_rejected_trials_and_resumes_its_study(tmp_path):
    output_directory = tmp_path / "é 100% (b?)"
    search_overrides = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_jobs=1",
        "hydra.sweeper.sampler.seed=0",
        "trial.seeds=1",
    ]
    search_overrides += [
        "roster=choice(a8,a12)",
        "replay.warmup=choice(40,20000)",
        "workers=0",
        f"output_dir={output_directory}",
    ]
    assert "counts as the worst. replay.warmup=20000" in run_cli_in_process(
        *SHORT_RUN_OVERRIDES, *search_overrides, "hydra.sweeper.n_trials=6"
    )
    # Another process must find the same study.
    run_cli(*SHORT_RUN_OVERRIDES, *search_overrides, "hydra.sweeper.n_trials=1")
    database = sqlite3.connect(output_directory / "tuning.db")
    assert database.execute("select study_id, count(*) from trials where state = 'COMPLETE' group by 1").fetchall() == [
        (1, 7)
    ]
    assert set(grouplearn.load_results(output_directory).roster) == {"a8", "a12"}


def test_search_id_changes_with_code_settings_and_seeds(tmp_path):
    def compute_search_id(*extra_overrides, epsilon=0.1):
        (tmp_path / "searched.py").write_text(f"def epsilon(progress, **unused):\n    return {epsilon}")
        overrides_by_key = split_overrides(
            ["roster=a8", "epsilon._target_=searched.epsilon", "learner.lr=interval(0.001,0.1)", *extra_overrides]
        )
        return tuning.HyperparameterSearch(overrides_by_key, Composer(str(tmp_path))).compute_id()

    assert compute_search_id() == compute_search_id("workers=2")
    assert (
        len(
            {
                compute_search_id(),
                compute_search_id(epsilon=0.2),
                compute_search_id("learner.gamma=0.5"),
                compute_search_id("trial.seeds=3"),
                compute_search_id("seed=5"),
            }
        )
        == 5
    )
    with pytest.raises(grouplearn.UsageError, match="Did you mean 'performance'"):
        compute_search_id("selector=choice(random,perfomance)")
    with pytest.raises(grouplearn.UsageError, match=r"Did you mean 'learner\.gamma'"):
        compute_search_id("learner.gama=interval(0.1,0.9)")


def test_search_on_slurm_requeues_trials_that_time_out():
    search_overrides = ["hydra/sweeper=optuna", "roster=a8", "hydra/launcher=submitit_slurm", "--cfg", "hydra"]
    assert "max_num_timeout: 1000" in run_cli_in_process(*search_overrides)


@pytest.fixture
def write_files(tmp_path):
    """A function that writes `files`, a mapping from relative path to text, and returns their root directory."""

    def write_all(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write_all


SWEEPER_PARAMS_YAML = (
    "# @package _global_\nhydra:\n  sweeper:\n    params:\n      roster: a8,a16\n      seed: range(3)\n"
)


def test_sweeper_params_apply_unless_the_command_line_overrides_them(write_files):
    config_directory = write_files({"study/mine.yaml": SWEEPER_PARAMS_YAML})
    assert len(grouplearn.plan(["+study=mine"], config_directory)) == 6
    assert [config.seed for config in grouplearn.plan(["+study=mine", "seed=7"], config_directory)] == [7, 7]
    assert "6 runs in 2 conditions" in run_cli_in_process(
        "+study=mine", "hydra/launcher=joblib", "dry_run=true", "-cd", config_directory
    )


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("- hydra/launcher: joblib", "A grid cannot set hydra/launcher"),
        ("- hydra: {launcher: {n_jobs: 2}}", "A grid cannot set hydra"),
        ("- study: params", "changes Hydra's settings"),
        ("- study: launcher", "changes Hydra's settings"),
        ("- experiment: controls", "include"),
        ("- roster: a8\n- output_dir: elsewhere", "output_dir takes one value"),
        ("- train.episodes: 0100", "0100 as 64"),
        ("- seed: [1, 010]", "010 as 8"),
        ("- study: clock", "1:30 as 90"),
    ],
)
def test_invalid_grid_is_rejected(write_files, grid, message):
    files = {
        "sweeps/mine.yaml": grid,
        "study/params.yaml": SWEEPER_PARAMS_YAML,
        "study/launcher.yaml": "# @package _global_\ndefaults:\n  - override /hydra/launcher: joblib",
        "study/clock.yaml": "# @package _global_\ntrain:\n  episodes: 1:30",
    }
    with pytest.raises(grouplearn.UsageError, match=message):
        grouplearn.plan(["+experiment=mine"], write_files(files))


def test_closed_stdout_pipe_prints_no_error(tmp_path):
    command = f"{sys.executable} -m grouplearn dry_run=true | true"
    assert subprocess.run(command, shell=True, capture_output=True, text=True, cwd=tmp_path, check=True).stderr == ""


def test_torch_thread_count_does_not_change_results(tmp_path):
    import torch

    def train_with_threads(thread_count):
        torch.set_num_threads(thread_count)
        overrides = ["backend=torch", "roster=a512", "learner.batch_size=1024", "train.max_steps=36"]
        run_dir = train_short_run(tmp_path / str(thread_count), *overrides).run_dir[0]
        assert torch.get_num_threads() == thread_count
        return read_run_contents(run_dir)

    assert train_with_threads(2) == train_with_threads(1)


def test_torch_trainer_is_garbage_collected_after_its_run(tmp_path, monkeypatch):
    trainer_refs, build_trainer = [], train_run.build_trainer

    def build_trainer_with_cycle(*arguments):
        trainer = build_trainer(*arguments)
        trainer.self_reference = trainer
        assert not any(trainer_ref() for trainer_ref in trainer_refs)
        trainer_refs.append(weakref.ref(trainer))
        return trainer

    monkeypatch.setattr(train_run, "build_trainer", build_trainer_with_cycle)
    gc.disable()
    try:
        train_short_run(tmp_path, "backend=torch", "roster=a8", "train.episodes=2", "seed=0,1")
    finally:
        gc.enable()
    assert [trainer_ref() for trainer_ref in trainer_refs] == [None, None]


FAKE_TORCH = """
from types import SimpleNamespace
def ones(size, device):
    if device == "cuda:0":
        raise RuntimeError("CUDA error: device is busy or unavailable\\nCompile with TORCH_USE_CUDA_DSA")
    if device == "cuda:1":
        raise RuntimeError("CUDA error: no kernel image is available")
    return SimpleNamespace(sum=lambda: SimpleNamespace(item=int))
cuda = SimpleNamespace(device_count=lambda: 4, mem_get_info=lambda index: [(10**6, 0), (10**11, 0)][index - 2])
cuda.get_device_properties = lambda index: SimpleNamespace(uuid=index)
"""


def test_busy_full_or_unsupported_gpu_is_skipped_with_a_message(tmp_path, monkeypatch, capsys):
    (tmp_path / "torch.py").write_text(FAKE_TORCH)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    usable_gpus = hardware.list_gpus.__wrapped__()
    monkeypatch.setattr(hardware, "list_gpus", lambda: usable_gpus)
    estimate = ResourceEstimator().estimate_resources(compose_run_config("device=cuda"))
    assert plan_worker_environments([estimate] * 2, 2) == [{"CUDA_VISIBLE_DEVICES": "7"}] * 2
    stderr = capsys.readouterr().err
    assert re.fullmatch(r"GPU 4 .* or unavailable\nGPU 5 .* no kernel image.*\nGPU 6 .* 1 MB is free.*\n", stderr)


def test_gpus_are_hidden_from_torch_runs_on_the_cpu():
    estimate = ResourceEstimator().estimate_resources(compose_run_config("backend=torch", "device=cpu"))
    assert plan_worker_environments([estimate], 1) == [{"CUDA_VISIBLE_DEVICES": ""}]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job",
            {"job/memory.max": 1000, "job/memory.current": 700, "job/memory.stat": "anon 600\ninactive_file 100"},
        ),
        (
            "4:memory:/",
            {
                "memory/memory.limit_in_bytes": 1000,
                "memory/memory.usage_in_bytes": 700,
                "memory/memory.stat": "inactive_file 5\ntotal_inactive_file 60\ntotal_active_file 40",
            },
        ),
    ],
)
def test_available_memory_subtracts_cgroup_usage_except_page_cache(write_files, membership, files):
    root = write_files({name: f"{text}\n" for name, text in (files | {"membership": membership}).items()})
    assert hardware.get_available_memory(root, root / "membership") == 400


def test_full_disk_stops_a_run_that_logs_to_tensorboard(tmp_path, monkeypatch):
    from tensorboardX import record_writer

    monkeypatch.setattr(record_writer, "open_file", lambda path: open("/dev/full", "wb"))  # noqa: SIM115
    with pytest.raises(grouplearn.UsageError, match="No space left"):
        train_short_run(tmp_path, "tensorboard=true", "train.episodes=100")


def test_second_ctrl_c_is_deferred_while_futures_are_locked(monkeypatch):
    completed_calls = []

    def wait_with_interrupt(futures, timeout):
        signal.raise_signal(signal.SIGINT)
        completed_calls.append(timeout)
        return SimpleNamespace(not_done=["run"])

    monkeypatch.setattr(pool, "wait", wait_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        pool.WorkerPool([])._stop_runs(announce=False)
    assert len(completed_calls) == 1
