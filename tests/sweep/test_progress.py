"""A sweep's progress and ETA while it trains."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from conftest import SHORT_RUN_OVERRIDES, train_short_run

import grouplearn
from grouplearn.sweep import progress
from grouplearn.sweep.runner import run_sweep
from grouplearn.training import evaluation
from grouplearn.training.progress import Progress
from grouplearn.utils.eta import ConditionWorkload, EtaEstimator, RunningRun, format_eta
from grouplearn.worker import status_file
from grouplearn.worker.job import JobOutcome, execute_job


def estimate_eta(workloads, worker_count=1):
    return EtaEstimator(workloads).estimate_eta(workloads, worker_count)


def plan_jobs(output_directory, *overrides):
    jobs = []
    configs = grouplearn.plan([*SHORT_RUN_OVERRIDES, *overrides, f"output_dir={output_directory}"])
    run_sweep(configs, launch=lambda pending: jobs.extend(job for job, _ in pending) or [], quiet=True)
    return jobs


@pytest.mark.parametrize("seed", range(10))
def test_eta_equals_a_simulated_pool_once_each_condition_is_timed(seed):
    """The costs are unrelated to the durations, as when evaluation or the environment dominates."""
    rng = np.random.default_rng(seed)
    workloads, durations, worker_count = [], [], int(rng.integers(1, 6))
    for cost, seconds, run_count in rng.integers(1, 20, (4, 3)).tolist():
        workloads.append(ConditionWorkload("task", may_stop_early=False))
        workloads[-1].add_finished(cost, seconds)
        workloads[-1].add_queued(cost, run_count)
        durations += [seconds] * run_count
    queue, running, elapsed = sorted(durations), [], 0
    while queue or running:
        while queue and len(running) < worker_count:
            running.append(queue.pop())
        running, elapsed = [seconds - 1 for seconds in running if seconds > 1], elapsed + 1
    assert estimate_eta(workloads, worker_count).seconds == pytest.approx(elapsed)


def test_untimed_condition_uses_the_rate_of_the_nearest_cost_on_its_task():
    small, large, queued, other = (ConditionWorkload(task, may_stop_early=False) for task in "aaab")
    small.add_finished(10, 5)
    large.add_finished(1000, 100)
    queued.add_queued(12, 2)
    other.add_queued(12)
    assert format_eta(estimate_eta([small, large, queued])) == "12 s"
    assert format_eta(estimate_eta([small, large, queued, other])) == "over 12 s"


def test_eta_is_an_upper_bound_until_an_early_stopping_run_finishes():
    workload = ConditionWorkload("task", may_stop_early=True, running=[RunningRun(100, 5, 35)])
    workload.add_queued(100)
    assert format_eta(estimate_eta([workload])) == "up to 75 s"
    workload.add_finished(100, 12)
    assert format_eta(estimate_eta([workload])) == "19 s"


def test_failed_run_is_excluded_from_the_eta(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    jobs = plan_jobs(tmp_path, "seed=range(4)")
    outcomes = [JobOutcome(jobs[0].run_directory, "failed"), JobOutcome(jobs[1].run_directory, "trained", seconds=20)]
    progress.ProgressBar([(job, 100) for job in jobs]).update(outcomes, jobs[2:3])
    assert capsys.readouterr().err == "2/4 runs, 1 failed, 40 s left\n"


def test_run_eta_uses_recent_throughput_and_includes_evaluation(tmp_path, monkeypatch):
    """With a mock clock, the first 10 of 40 episodes take 2 s each, the rest 10 s, and an evaluation episode 3 s."""
    clock, statuses, end_episode, run_episode = [0.0], {}, Progress.end_episode, evaluation.run_episode

    def end_timed_episode(progress, *arguments):
        end_episode(progress, *arguments)
        clock[0] += 2 if progress.episode <= 10 else 10

    def run_timed_episode(*arguments, **options):
        episode = run_episode(*arguments, **options)
        clock[0] += 3
        return episode

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    monkeypatch.setattr(Progress, "end_episode", end_timed_episode)
    monkeypatch.setattr(evaluation, "run_episode", run_timed_episode)
    monkeypatch.setattr(status_file, "write_json", lambda _, status: statuses.setdefault(status["episode"], status))
    train_short_run(tmp_path, "roster=a4", "train.episodes=40", "eval.every=1", "eval.episodes=30")
    assert statuses[20]["seconds_left"] == pytest.approx(clock[0] - statuses[20]["seconds_elapsed"])


@pytest.mark.parametrize("epsilon", [0, 0.1])
def test_long_evaluation_shows_progress_and_suggests_eval_epsilon(tmp_path, monkeypatch, capsys, epsilon):
    (job,) = plan_jobs(tmp_path, "roster=a4", f"eval.epsilon={epsilon}")
    progress_bar, run_episode = progress.ProgressBar([(job, 100)]), evaluation.run_episode

    def run_long_episode(env, policy, rng, options=None, on_action=None, on_steps=None):
        episode = run_episode(env, policy, rng, options, on_action, on_steps)
        on_steps(27_000)
        progress_bar.update([], [job])
        return episode

    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(status_file, "STATUS_INTERVAL_SECONDS", 0)
    status_file._print_stuck_warning.cache_clear()
    with mock.patch.object(evaluation, "run_episode", run_long_episode):
        assert execute_job(job).status == "trained"
    output = capsys.readouterr().err
    assert "evaluation after episode 4, episode 1/1, step 27,000" in output
    assert "final evaluation, episode 2/2, step 27,000" in output
    assert output.count("eval.epsilon") == (epsilon == 0)


def test_tensorboard_shows_each_agents_score(tmp_path):
    event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
    results = train_short_run(tmp_path, "roster=a8_a4", "tensorboard=true", "eval.episodes=7", "protocol=cs_dqn")
    (events_file,) = Path(results.run_dir[0]).glob("tensorboard/events*")
    content, scalars = events_file.read_bytes(), []
    while content:  # a record is its length, a checksum, the event and a checksum
        size = int.from_bytes(content[:8], "little")
        scalars += event_pb2.Event.FromString(content[12 : 12 + size]).summary.value
        content = content[16 + size :]
    for agent, score in zip(results.agent, results.score, strict=True):
        assert [scalar.simple_value for scalar in scalars if scalar.tag == f"final_return/{agent}"] == [
            pytest.approx(score)
        ]
