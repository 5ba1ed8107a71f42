"""The Mario experiment from end to end on the emulator, and the metrics in its report tables."""

import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from conftest import (
    PLUGINS_DIRECTORY,
    SHORT_RUN_OVERRIDES,
    combine_overrides,
    compose_run_config,
    read_run_contents,
    run_cli,
    train_short_run,
)

from grouplearn.report.__main__ import main as report_main
from grouplearn.report.papers.mario_data import FINAL_METRICS, make_greedy_milestone_metric, make_milestone_metric
from grouplearn.sweep import hardware
from grouplearn.sweep.resources import ResourceEstimator


@pytest.mark.parametrize("roster", ["mario", "luigi", "mario_luigi"])
def test_each_roster_trains_resumes_after_sigkill_and_reports_tables(roster, tmp_path):
    flag_file, output_directory = tmp_path / "flag", tmp_path / "killed"
    # With random play, seed 0 dies after 157 steps. SIGKILL comes in the next episode,
    # after the replay buffer has wrapped around.
    overrides = ["+experiment=mario", f"roster={roster}", "seed=0", "device=cpu", "checkpoint_seconds=0"]
    overrides += [
        "epsilon=faulty",
        "epsilon.value=1",
        "epsilon.fault=SIGKILL",
        "epsilon.episode=1",
        f"epsilon.flag_file={flag_file}",
    ]
    overrides += ["train.max_steps=180", "replay.warmup=120", "replay.capacity=140", "learner.target_every=50"]
    overrides += ["learner.batch_size=4", "eval.episodes=1"]

    def read_table7():
        report_main([str(output_directory), "--tables-only"])
        return pd.read_csv(output_directory / "report/table7.csv").query("runs != 'published'")

    flag_file.touch()
    run_cli(
        *combine_overrides(SHORT_RUN_OVERRIDES, overrides),
        "workers=0",
        f"output_dir={output_directory}",
        f"--config-dir={PLUGINS_DIRECTORY}",
        expect=-signal.SIGKILL,
    )
    unfinished = read_table7()
    assert (set(unfinished.runs), unfinished.own_steps.sum()) == ({"unfinished"}, 157)

    resumed = train_short_run(output_directory, *overrides, config_dir=PLUGINS_DIRECTORY)
    assert set(resumed.updates) == {21}  # on every third step from 120 to 180
    assert read_run_contents(resumed.run_dir[0]) == read_run_contents(
        train_short_run(tmp_path / "uninterrupted", *overrides, config_dir=PLUGINS_DIRECTORY).run_dir[0]
    )
    finished = read_table7()
    assert (set(finished.runs), finished.own_steps.sum()) == ({"finished"}, 180)
    assert finished.agent.tolist() == roster.split("_")


@pytest.mark.parametrize("backend", ["compiled", "torch"])
def test_memory_estimate_covers_large_image_batches(backend):
    overrides = [f"backend={backend}", "env=mario", "roster=luigi", "device=cpu", "learner.batch_size=1024"]
    overrides += ["replay.warmup=1024", "replay.capacity=1024"]
    script = f"""
from conftest import make_trainer
trainer = make_trainer(*{overrides})
obs, _ = trainer.env.reset(seed=0)
trainer.group.begin_episode(trainer.progress)
while not trainer.progress.updates[0]:
    trainer.group.store_transition(obs, 0, 0.0, obs, False, False)
    trainer.group.agents[0].run_due_updates(trainer.progress)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=PLUGINS_DIRECTORY.parent, capture_output=True, check=True
    )
    peak_bytes = 1024 * int(process.stdout)
    assert (
        peak_bytes
        < ResourceEstimator().estimate_resources(compose_run_config(*overrides)).memory_bytes
        < 2 * peak_bytes
    )


def test_cpu_mario_run_imports_no_torch_nes_py_or_opencv(tmp_path):
    overrides = [
        *SHORT_RUN_OVERRIDES[1:],
        "env=mario",
        "train.max_steps=40",
        "replay.warmup=32",
        "device=cpu",
        "workers=0",
    ]
    script = f"""
import sys, grouplearn
run = grouplearn.run({[*overrides, f"output_dir={tmp_path}"]}).iloc[0]
grouplearn.load_policy(run.run_dir, "luigi")
print(run.backend, run.updates, sorted({{"torch", "nes_py", "cv2"}} & set(sys.modules)))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stdout.splitlines()[-1] == "compiled 3 []"


def test_cartpole_run_imports_no_image_kernels(tmp_path):
    overrides = [*SHORT_RUN_OVERRIDES, "workers=0", f"output_dir={tmp_path}"]
    script = f"import sys, grouplearn; grouplearn.run({overrides}); print(*sys.modules)"
    loaded_modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "dqn_on_vectors" in loaded_modules
    assert not any(name in loaded_modules for name in ("dqn_on_images", "convolutions", "envs.nes", "envs.resize"))


@pytest.mark.parametrize(
    ("overrides", "expected_with_gpu"),
    [
        ("env=mario roster=luigi", "torch cuda"),
        ("env=mario roster=luigi backend=compiled", "compiled cpu"),
        ("env=mario roster=luigi learner.batch_size=1", "compiled cpu"),
        ("env=minatar", "torch cuda"),
        ("env=minatar learner.batch_size=8", "compiled cpu"),
        ("roster=a64", "compiled cpu"),
        ("roster=a512", "torch cuda"),
        ("roster=a512 learner.update_every=100", "compiled cpu"),
        ("roster=a512 cuda_graphs=false", "compiled cpu"),
        ("env=maze sharing=class_specific", "compiled cpu"),
        ("env=gym env.id=Pendulum-v1 roster=a256 learner.batch_size=256", "compiled cpu"),
        ("env=gym env.id=Pendulum-v1 roster=a512 learner.batch_size=256", "torch cuda"),
    ],
)
def test_auto_backend_depends_on_workload(overrides, expected_with_gpu, monkeypatch):
    for gpus, expected in ([], "compiled cpu"), ([hardware.Gpu("0", 10**11)], expected_with_gpu):
        monkeypatch.setattr(hardware, "list_gpus", lambda gpus=gpus: gpus)
        placement = ResourceEstimator().estimate_resources(compose_run_config(*overrides.split())).placement
        assert f"{placement.backend} {placement.device}" == expected


def test_milestones_use_authors_moving_mean_on_both_axes():
    episodes = np.arange(1, 1001)
    agents = np.where(episodes % 2, "mario", "luigi")
    log = {"episode": episodes, "agent": agents, "length": np.full(1000, 10), "env_steps": 10 * episodes}
    log |= {"reward": episodes * 1.0, "q_luigi": episodes / 10, "complete": episodes > 0}
    assert make_milestone_metric("mean_reward", "own_steps", 3000)(log, "luigi") == np.mean(range(402, 601, 2))
    assert make_milestone_metric("mean_reward", "env_steps", 3000)(log, "luigi") == np.mean(range(102, 301, 2))
    assert make_milestone_metric("mean_q", "env_steps", 3000)(log, "luigi") == pytest.approx(25.05)
    assert np.isnan(make_milestone_metric("mean_reward", "own_steps", 5001)(log, "luigi"))
    moving_means = [np.mean(range(max(2, end - 198), end + 1, 2)) for end in range(100, 1001, 100)]
    expected = {"own_steps": 5000, "step_share": 0.5, "mean_reward": 901, "max_reward": 901, "mean_q": 95.05}
    expected |= {"last_200_mean": np.mean(moving_means), "last_200_sd": np.std(moving_means, ddof=1)}
    assert {key: FINAL_METRICS[key][1](log, "luigi") for key in expected} == pytest.approx(expected)
    high_first_return_log = {key: values[:101] for key, values in log.items()} | {
        "reward": np.r_[3000.0, np.zeros(100)]
    }
    assert FINAL_METRICS["max_reward"][1](high_first_return_log, "mario") == pytest.approx(3000 / 51)


def test_milestone_at_end_of_step_budget_is_reached():
    log = {"episode": np.arange(1, 4), "agent": np.array(["luigi"] * 3), "length": np.array([200, 200, 100])}
    log |= {"env_steps": np.array([200, 400, 500]), "reward": np.array([600.0, 800, 50])}
    log |= {"complete": np.array([True, True, False]), "epsilon": np.array([0.9, 0.8, 0.7])}
    for axis in ("own_steps", "env_steps"):
        assert make_milestone_metric("mean_reward", axis, 500)(log, "luigi") == 700
        assert np.isnan(make_milestone_metric("mean_reward", axis, 501)(log, "luigi"))
    expected = {"own_steps": 500, "final_epsilon": 0.7, "mean_reward": 700, "last_200_mean": 700}
    assert {key: FINAL_METRICS[key][1](log, "luigi") for key in expected} == expected
    truncated_only_log = {key: values[2:] for key, values in log.items()}
    assert np.isnan(FINAL_METRICS["max_reward"][1](truncated_only_log, "luigi"))

    evaluations = {
        "agent": log["agent"],
        "env_steps": log["env_steps"],
        "reward": log["reward"],
        "final": ~log["complete"],
    }
    assert make_greedy_milestone_metric(500)(evaluations, "luigi") == 700
    assert np.isnan(make_greedy_milestone_metric(501)(evaluations, "luigi"))
