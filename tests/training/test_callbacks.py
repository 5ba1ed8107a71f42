"""Callbacks: their context, their checkpoints and their errors."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from conftest import (
    PLUGINS_DIRECTORY,
    REPOSITORY_ROOT,
    interrupt_training,
    make_trainer,
    read_run_contents,
    train_short_run,
)

import grouplearn
from grouplearn.training.callbacks import CallbackError

PROBE = "callback._target_=callbacks.Probe"
CONTINUOUS = "env=gym env.id=continuous_envs:Aim-v0 replay.warmup=4 learner.batch_size=8 roster=a8 device=cpu"
IMAGES = "env=gym env.id=synthetic_envs:Beacon-v0 replay.warmup=4 learner.batch_size=8 roster=a8 device=cpu"


def train_run(output_directory, *overrides):
    return Path(train_short_run(output_directory, *overrides, config_dir=PLUGINS_DIRECTORY).run_dir[0])


def get_agent_handles(trainer):
    return trainer.callback_runner.context.agents


@pytest.mark.parametrize(
    "overrides",
    [
        "sharing=mixed replay.prioritized=true",
        "protocol=cs_dqn sharing=class_specific",
        CONTINUOUS,
        IMAGES,
        "network=noisy roster=a8 train.episodes=3",
    ],
)
def test_queries_do_not_change_training(tmp_path, overrides):
    expected = read_run_contents(train_run(tmp_path, *overrides.split()))
    assert read_run_contents(train_run(tmp_path, *overrides.split(), PROBE)) == expected
    assert set(grouplearn.load_metrics(tmp_path).metric) == {"max_q"}


def test_sampled_images_are_observations_of_the_environment():
    trainer = make_trainer(PROBE, *IMAGES.split(), config_dir=PLUGINS_DIRECTORY)
    agent = get_agent_handles(trainer)["a8"]
    assert agent.compute_q_values(agent.sample_batch(5).obs).shape == (0, 2)
    with mock.patch.object(trainer.group, "store_transition", wraps=trainer.group.store_transition) as store:
        trainer.run_training_episode()
    expected = {(call.args[0].tobytes(), call.args[1], call.args[3].tobytes()) for call in store.call_args_list}
    batch = agent.sample_batch(200)
    assert {
        (batch.obs[row].tobytes(), batch.action[row], batch.next_obs[row].tobytes()) for row in range(200)
    } == expected


def test_sampled_batches_and_q_values_are_the_agents_own():
    trainer = make_trainer(PROBE, "sharing=private", "selector=round_robin", config_dir=PLUGINS_DIRECTORY)
    agent = get_agent_handles(trainer)["a16"]
    assert agent.compute_q_values(agent.sample_batch(5).obs).shape == (0, 2)
    lengths = [trainer.run_training_episode().length for _ in range(2)]
    batch, weights = agent.sample_batch(1000), agent.get_weights()
    assert set(batch.source_agent) == {1} and len(np.unique(batch.obs, axis=0)) == lengths[1]
    np.testing.assert_allclose(batch.next_obs[:, 0], batch.obs[:, 0] + 0.02 * batch.obs[:, 1], atol=1e-6)
    assert ((batch.next_obs[:, 1] > batch.obs[:, 1]) == batch.action).all()
    values = batch.obs
    for index in range(3):
        values = (np.maximum(values, 0) if index else values) @ weights[f"dense.{index}.weight"].T
        values += weights[f"dense.{index}.bias"]
    np.testing.assert_allclose(agent.compute_q_values(batch.obs), values, atol=1e-5)


@pytest.mark.parametrize(
    "overrides",
    ["roster=a8", "roster=a8 backend=torch", "roster=a8 algorithm=qr_dqn", CONTINUOUS, f"{CONTINUOUS} backend=torch"],
)
def test_set_learning_rate_equals_the_configured_one(overrides):
    weights = []
    for configured in (0.01, 0.5):
        trainer = make_trainer(PROBE, *overrides.split(), f"learner.lr={configured}", config_dir=PLUGINS_DIRECTORY)
        agent = get_agent_handles(trainer)["a8"]
        agent.set_learning_rate(0.01)
        while trainer.progress.total_updates < 3:
            trainer.run_training_episode()
        weights.append(agent.get_weights())
    np.testing.assert_equal(*weights)


@pytest.mark.parametrize(
    "overrides", ["roster=a8_a8", "protocol=cs_dqn sharing=class_specific", f"{CONTINUOUS} backend=torch"]
)
def test_callback_state_and_learning_rate_survive_resuming(tmp_path, overrides):
    overrides = [*overrides.split(), "callback._target_=callbacks.Meddler", f"callback.flag_file={tmp_path / 'flag'}"]
    expected = train_run(tmp_path / "expected", *overrides)
    interrupt_training(tmp_path, *overrides)
    (tmp_path / "flag").touch()  # a run that restarted from scratch would be interrupted again
    resumed = train_run(tmp_path / "resumed", *overrides)
    assert read_run_contents(resumed) == read_run_contents(expected)
    assert (resumed / "metrics.csv").read_text() == (expected / "metrics.csv").read_text()
    metrics = grouplearn.load_metrics(resumed)
    assert metrics.query("agent == ''").metric.value_counts().to_dict() == {"mean, so far": 8, "evaluated": 3}
    network = grouplearn.load_network(resumed, metrics.agent.max())
    assert next(network.parameters()).any()  # the callback zeroes the weights only after the final evaluation


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "ZeroDivisionError"),
        ("text", "The metric 'speed' must be one number, not 'fast'"),
        ("array", r"The metric 'speed' must be one number, not an array of shape \(2,\)"),
        ("formula", "name must be printable text"),
        ("agent", "a17"),
        ("shape", r"a16: dense.0.weight has shape \(64, 4\), not \(16, 4\)"),
        ("rate", "finite number"),
        ("obs", "takes a batch"),
    ],
)
def test_failing_callback_is_named_and_loses_no_checkpoint(tmp_path, fault, message):
    with pytest.raises(CallbackError, match=f"Failing.on_episode_end failed after episode 3: .*{message}"):
        train_run(tmp_path, "callback._target_=callbacks.Failing", f"callback.fault={fault}", "checkpoint_seconds=0")
    (checkpoint,) = tmp_path.glob("runs/*/*/checkpoint.npz")
    assert "callbacks.py" in checkpoint.with_name("error.txt").read_text()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("callback._target_=callbacks.Misspelled", "Did you mean 'on_episode_end'"),
        ("callback._target_=toy_plugins.RandomSharing", "subclass of grouplearn.Callback"),
        ("callback._target_=callbacks.Failing", "Cannot build callback.*fault"),
        ("callback=missing", "Unknown callback 'missing'"),
        ("callback.every=3", "callback needs a _target_"),
    ],
)
def test_invalid_callback_is_rejected_before_training(tmp_path, override, message):
    with pytest.raises(grouplearn.UsageError, match=message):
        train_run(tmp_path / "outputs", override)
    assert not (tmp_path / "outputs").exists()


def test_metric_names_stay_text_and_nan_is_stored_as_missing(tmp_path):
    train_run(tmp_path, "callback._target_=callbacks.UnusualMetrics", "train.episodes=1")
    metrics = grouplearn.load_metrics(tmp_path)
    assert metrics.metric.tolist() == ["NA", "007", 'a "b", c']
    np.testing.assert_equal(metrics.value.tolist(), [np.nan, -np.inf, 1.0])


@pytest.mark.gpu
@pytest.mark.parametrize("overrides", ["roster=a8", IMAGES, CONTINUOUS])
def test_changed_learning_rate_and_diagnostics_work_with_cuda_graphs(tmp_path, overrides):
    overrides = [*overrides.split(), "device=cuda", "callback._target_=callbacks.Meddler", "diagnostics=true"]
    overrides += ["diagnostics_every_steps=10", "train.episodes=12"]
    eager, graphed = (train_run(tmp_path / value, *overrides, f"cuda_graphs={value}") for value in ("false", "true"))
    np.testing.assert_allclose(*(grouplearn.load_metrics(run).value for run in (eager, graphed)), rtol=1e-3, atol=1e-5)


def test_population_based_training_copies_the_best_agent_to_the_worst():
    overrides = "callback=pbt callback.every=1 roster=a8_a8_a8 eval.every=1"
    trainer = make_trainer(*overrides.split(), config_dir=REPOSITORY_ROOT / "examples/my_lab")
    evaluations = next(records for _, records in trainer.run_training() if len({r.reward for r in records}) > 1)
    best, worst = (
        get_agent_handles(trainer)[select(evaluations, key=lambda record: record.reward).agent] for select in (max, min)
    )
    np.testing.assert_equal(best.get_weights(), worst.get_weights())
    assert worst.learning_rate / best.learning_rate in (pytest.approx(0.8), pytest.approx(1.25))
