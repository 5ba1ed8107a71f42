"""Tests of `train.max_updates`, and of the CPU time and update counts that the loaders return for each episode."""

import signal
import time
from unittest import mock

import pytest
from conftest import compose_run_config, make_trainer, read_run_contents, train_short_run

import grouplearn
from grouplearn.sweep.resources import ResourceEstimator
from grouplearn.training import evaluation, trainer
from grouplearn.training.group import AgentGroup

UPDATE_BUDGET = ("train.episodes=null", "train.max_updates=301")


@pytest.mark.parametrize(
    ("overrides", "step_count", "update_count"),
    [
        ("roster=a8", 310, 301),
        ("roster=a8_a4", 160, 302),
        ("roster=a8_a4 agents.a8.frozen=true", 310, 301),
        ("roster=a8_a4 agents.a4.learner.updates_per_step=3", 85, 304),
        ("roster=a8 learner.update_every=2", 610, 301),
        ("roster=a8 sharing=class_specific", 160, 302),
    ],
)
def test_update_budget_ends_run_at_step_that_reaches_it(tmp_path, overrides, step_count, update_count):
    overrides = [*overrides.split(), "replay.warmup=10"]
    run = train_short_run(tmp_path, *overrides, *UPDATE_BUDGET)
    assert (run.env_steps[0], run.updates.sum()) == (step_count, update_count)
    step_budget_run = train_short_run(tmp_path, *overrides, "train.episodes=null", f"train.max_steps={step_count}")
    assert read_run_contents(run.run_dir[0]) == read_run_contents(step_budget_run.run_dir[0])
    costs = [
        ResourceEstimator().estimate_resources(compose_run_config(*overrides, "train.episodes=null", budget)).cost
        for budget in (UPDATE_BUDGET[1], f"train.max_steps={step_count}")
    ]
    assert costs[0] == pytest.approx(costs[1], rel=0.15)


def test_unreachable_update_budget_raises():
    with pytest.raises(grouplearn.UsageError, match="Every agent is frozen"):
        compose_run_config("roster=a8", "agents.a8.frozen=true", *UPDATE_BUDGET)
    starved_overrides = [
        "roster=a8_a4",
        "agents.a8.frozen=true",
        "selector=fixed",
        "sharing=selective",
        "sharing.top=0",
    ]
    with mock.patch.object(trainer, "MAX_STEPS_WITHOUT_UPDATE", 100), pytest.raises(RuntimeError, match="unreachable"):
        list(make_trainer(*starved_overrides, *UPDATE_BUDGET).run_training())


def test_status_updates_succeed_before_first_gradient_update(tmp_path):
    """During the warm-up no part of the budget is used, so the ETA is unknown."""
    with mock.patch("grouplearn.worker.status_file.STATUS_INTERVAL_SECONDS", 0):
        assert train_short_run(tmp_path, "roster=a8", "replay.warmup=100", *UPDATE_BUDGET).env_steps[0] == 400


def test_cpu_seconds_count_each_training_episode_once_and_exclude_evaluation(tmp_path, monkeypatch):
    """The mocked clock advances by 1 per training step, and by 1,000 per evaluation episode."""
    clock, store_transition, run_episode = [0], AgentGroup.store_transition, evaluation.run_episode

    def store_transition_and_advance_clock(*arguments):
        clock[0] += 1
        if clock[0] == 30:
            signal.raise_signal(signal.SIGINT)
        store_transition(*arguments)

    def run_episode_and_advance_clock(*arguments, **options):
        clock[0] += 1000
        return run_episode(*arguments, **options)

    monkeypatch.setattr(time, "process_time", lambda: clock[0])
    monkeypatch.setattr(AgentGroup, "store_transition", store_transition_and_advance_clock)
    monkeypatch.setattr(evaluation, "run_episode", run_episode_and_advance_clock)
    with pytest.raises(KeyboardInterrupt):
        train_short_run(tmp_path, "roster=a8_a4", "replay.warmup=1", "seed=0,1")
    results = train_short_run(tmp_path, "roster=a8_a4", "replay.warmup=1", "seed=0,1")
    for table in (results, grouplearn.load_episodes(tmp_path), grouplearn.load_evaluations(tmp_path)):
        assert table.cpu_seconds.tolist() == table.env_steps.tolist()
        assert table.total_updates.tolist() == (2 * table.env_steps).tolist()
