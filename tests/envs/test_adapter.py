"""Users' environments either train correctly or are rejected with a message that names the cause."""

import random

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from conftest import (
    PLUGINS_DIRECTORY,
    combine_overrides,
    compose_run_config,
    make_trainer,
    read_run_contents,
    train_short_run,
)

import grouplearn
from grouplearn import SweepError, UsageError, make_env
from grouplearn.cli import play
from grouplearn.envs.adapter import wrapper
from grouplearn.envs.adapter.observations import VectorAdapter
from grouplearn.envs.checks import determinism
from grouplearn.store import checkpoint
from grouplearn.sweep.preflight import inspect_env

QUICK_OVERRIDES = ["roster=a16", "replay.warmup=8", "learner.batch_size=8"]
FRAME_STACK_OVERRIDE = "env.wrappers=[{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:%d}]"


def build_env_overrides(name, **kwargs):
    """Return the overrides that select the test environment `name` with the constructor arguments `kwargs`."""
    return [
        "env=gym",
        f"env.id=edge_cases:EdgeCase{name}-v0",
        *(f"env.kwargs.{key}={value}" for key, value in kwargs.items()),
    ]


def build_wrapper_overrides(env_id, wrapper_target):
    return ["env=gym", f"env.id={env_id}", f"env.wrappers=[{{_target_:{wrapper_target}}}]"]


def train_quick_run(output_directory, *overrides):
    return train_short_run(
        output_directory, *combine_overrides(QUICK_OVERRIDES, overrides), config_dir=PLUGINS_DIRECTORY
    ).iloc[0]


def make_quick_trainer(*overrides):
    return make_trainer(*combine_overrides(QUICK_OVERRIDES, overrides), config_dir=PLUGINS_DIRECTORY)


def run_env_check(*overrides):
    return inspect_env(compose_run_config(*overrides, config_dir=PLUGINS_DIRECTORY).condition.env)


def get_stored_rows(trainer):
    buffer = trainer.group.pipelines[0].context.memories[0]
    return buffer.table[: buffer.size, : buffer.layout.origin_column]


def test_episode_has_no_default_time_limit(tmp_path):
    assert (
        train_quick_run(
            tmp_path, *build_env_overrides("VariableLength", length=2600), "train.max_steps=9", "eval.episodes=1"
        ).score
        == 2600
    )


@pytest.mark.parametrize(
    "overrides", [build_env_overrides("VariableLength", length=-1), ["env=plugin", "env.length=-1"]]
)
def test_endless_episode_fails_run_unless_max_steps_is_set(tmp_path, monkeypatch, overrides):
    monkeypatch.setattr(wrapper, "MAX_EPISODE_STEPS", 100)
    monkeypatch.setattr(determinism, "MAX_LONG_ROLLOUT_STEPS", 90)
    with pytest.raises(SweepError):
        train_quick_run(tmp_path, *overrides, "train.max_steps=9")
    assert "Set env.max_steps" in next(tmp_path.rglob("error.txt")).read_text()
    assert train_quick_run(tmp_path, *overrides, "train.max_steps=9", "env.max_steps=150").score == 150


def test_layout_sampled_at_construction_is_identical_in_training_play_and_make_env(tmp_path, capsys):
    env_overrides = [*build_env_overrides("CombinationLock"), "seed=3"]
    training_overrides = ["train.episodes=150", "learner.gamma=0", "learner.lr=0.01", "epsilon.steps=600"]
    result = train_quick_run(tmp_path, *env_overrides, *training_overrides)
    assert result.score == 5
    play.main([result.run_dir, "--no-video", "--trust-code", f"--config-dir={PLUGINS_DIRECTORY}", "--seed=9"])
    assert capsys.readouterr().out.split()[-2] == "5.00"
    with make_env(env_overrides, PLUGINS_DIRECTORY) as env:
        policy = grouplearn.load_policy(result.run_dir)
        assert [policy(np.eye(6)[step]) for step in range(5)] == env.unwrapped.code


@pytest.mark.parametrize("source", ["numpy", "python", "torch", "first_reset"])
def test_layout_depends_only_on_run_seed(source):
    def sample_layout(seed, episode_seed):
        with make_env(
            [*build_env_overrides("CombinationLock", source=source), f"seed={seed}"], PLUGINS_DIRECTORY
        ) as env:
            env.reset(seed=episode_seed)
            return env.unwrapped.code

    assert sample_layout(1, 0) == sample_layout(1, 7) != sample_layout(2, 0)


@pytest.mark.parametrize(
    "overrides",
    [
        build_env_overrides("CombinationLock"),
        build_env_overrides("RandomReward", source="attribute"),
        build_env_overrides("MaskedActions", form="late"),
    ],
)
def test_resumed_run_matches_uninterrupted_run(tmp_path, overrides):
    def collect_records(stop_after):
        records, trainer = [], make_quick_trainer(*overrides, "train.episodes=12", "eval.every=2")
        for episode_records in trainer.run_training():
            records += episode_records
            if trainer.progress.episode == stop_after:
                checkpoint.save_checkpoint(tmp_path / "saved.npz", trainer.state())
                trainer.env.close()
                trainer = make_quick_trainer(*overrides, "train.episodes=12", "eval.every=2")
                trainer.load(checkpoint.load_checkpoint(tmp_path / "saved.npz"))
                records += [record for later_records in trainer.run_training() for record in later_records]
                break
        trainer.env.close()
        return records

    assert collect_records(stop_after=5) == collect_records(stop_after=None)


@pytest.mark.parametrize("source", "python numpy torch gymnasium space attribute legacy helper module".split())  # noqa: SIM905
def test_seed_determines_episode_for_every_rng_source(source):
    def collect_rewards(env, seed):
        env.reset(seed=seed)
        return [env.step(0)[1] for _ in range(5)]

    first, second = (make_env(build_env_overrides("RandomReward", source=source), PLUGINS_DIRECTORY) for _ in range(2))
    assert collect_rewards(first, 1) != collect_rewards(first, 2) == collect_rewards(second, 2)


def test_evaluation_interval_does_not_affect_training_with_global_rngs(tmp_path):
    overrides = build_env_overrides("RandomReward", source="numpy")
    evaluated, unevaluated = (
        read_run_contents(train_quick_run(tmp_path, *overrides, f"eval.every={interval}").run_dir)
        for interval in (1, 0)
    )
    assert [name for name in evaluated if evaluated[name] != unevaluated[name]] == ["evaluations.csv"]


def test_import_time_sampling_is_independent_of_run_seed(tmp_path, monkeypatch):
    source = (
        "import random, gymnasium as g\n"
        "g.register('{}-v0', 'edge_cases:VariableLength', kwargs=dict(length=random.random()))"
    )
    samples = []
    monkeypatch.syspath_prepend(PLUGINS_DIRECTORY)
    for seed, name in enumerate(["DrawnFirst", "DrawnSecond"]):
        (tmp_path / f"{name}.py").write_text(source.format(name))
        samples.append(make_env(["env=gym", f"env.id={name}:{name}-v0", f"seed={seed}"], tmp_path).unwrapped.length)
    assert samples[0] == samples[1]


def test_env_check_preserves_global_rngs():
    before = random.getstate(), np.random.get_state()
    run_env_check(*build_env_overrides("RandomReward", source="numpy"))
    np.testing.assert_equal((random.getstate(), np.random.get_state()), before)


LOW_CONTRAST_KWARGS = {"high": 1, "space_dtype": "float32", "dtype": "float32", "pixel_value": 0.001}
INVALID_ENV_CASES = [
    (build_env_overrides("CombinationLock", source="entropy"), "would not be reproducible"),
    (build_env_overrides("RandomReward", source="fresh"), "would not be reproducible"),
    (["env=gym", "env.id=FrozenLake-v1", "env.kwargs.map_name=null"], "`desc` differs"),
    (build_wrapper_overrides("CartPole-v1", "gymnasium.wrappers.NormalizeReward"), r"\(NormalizeReward\).*not saved"),
    (["env=plugin", "env.wrapper=NormalizeObservation"], r"\(NormalizeObservation\).*not saved"),
    (["env=plugin", "env.wrapper=NormalizeReward"], "not saved"),
    (build_wrapper_overrides("FrozenLake8x8-v1", "gymnasium.wrappers.NormalizeReward"), "not saved"),
    (build_wrapper_overrides("CartPole-v1", "edge_cases.Curriculum,after:20"), r"\(Curriculum\).*not saved"),
    (build_env_overrides("VariableLength", length=5, hidden=True), "`hidden_sample` differs"),
    (build_env_overrides("MaskedActions", form="indices"), r"mask is \[0 1 2\]"),
    (build_env_overrides("MaskedActions", form="short"), "each of the 3 actions"),
    (build_env_overrides("MovingRow", pixel_value=0.8, dtype="float32"), "non-integer values"),
    (build_env_overrides("MovingRow", pixel_value=300, dtype="int64"), "0 to 300, outside its space"),
    (build_env_overrides("MovingRow", high=1, space_dtype="float32"), "0 to 255, outside its space"),
    (build_env_overrides("MovingRow", high=1), "0 to 255, outside its space"),
    (build_env_overrides("MovingRow", **LOW_CONTRAST_KWARGS), "lost in conversion to uint8"),
    (build_env_overrides("MovingRow", **LOW_CONTRAST_KWARGS, marker=1), "lost in conversion to uint8"),
    (build_env_overrides("MovingRow", **LOW_CONTRAST_KWARGS | {"pixel_value": "nan"}), "observation contains nan"),
    (build_env_overrides("Faulty", fault="nan_obs"), r"observation\['x'\] contains nan at index 1"),
    (build_env_overrides("Faulty", fault="overflow"), "contains -inf"),
    (build_env_overrides("Faulty", fault="short"), r"\['x'\] has shape \(1,\), but its space has shape \(2,\)"),
    (build_env_overrides("Faulty", fault="long"), r"shape \(3,\)"),
    (build_env_overrides("Faulty", fault="missing"), "keys"),
    *(
        (build_env_overrides("Faulty", fault=fault), "outside its space")
        for fault in ("negative", "fractional", "too_large")
    ),
    (build_env_overrides("Faulty", fault="old_reset"), r"reset\(\).*old Gym API"),
    ([*build_env_overrides("Faulty", fault="old_step"), "env.max_steps=9"], r"step\(\).*old Gym API"),
    (build_env_overrides("Faulty", fault="nan_reward"), "reward is nan"),
    (build_env_overrides("Faulty", fault="huge_reward"), r"reward is 1e\+39"),
    *((build_env_overrides("Faulty", fault=fault), "must be a scalar") for fault in ("no_reward", "vector_reward")),
    (["env=gym", "env.id=FrozenLake-v1", "env.kwargs.is_slippery=no"], "env.kwargs.is_slippery=no is a string"),
    (build_env_overrides("VariableLength", length=5, verbose="off"), "Write true or false"),
    (["env=plugin", "env.quiet=no"], "env.quiet=no is a string"),
    (
        build_wrapper_overrides("CartPole-v1", "gymnasium.wrappers.TimeAwareObservation,normalize_time:no"),
        "Write true or false",
    ),
    (["env=gym", "env.id=Elsewhere-v0"], "env.id=the_module:Elsewhere-v0"),
]


@pytest.mark.parametrize(("overrides", "message"), INVALID_ENV_CASES)
def test_invalid_env_is_rejected_before_training(tmp_path, overrides, message):
    with pytest.raises(UsageError, match=message):
        train_quick_run(tmp_path, *overrides)
    assert not list(tmp_path.rglob("run.json"))


def test_array_reward_and_declared_nondeterminism_are_accepted(tmp_path):
    assert train_quick_run(tmp_path, *build_env_overrides("Faulty", fault="array_reward")).score == 5
    assert 0 < train_quick_run(tmp_path, *build_env_overrides("Nondeterministic")).score < 5


@pytest.mark.parametrize(("fault", "message"), [("nan_reward", "reward is nan"), ("overflow", "contains -inf")])
def test_rare_non_finite_value_fails_only_affected_runs(tmp_path, fault, message):
    with pytest.raises(SweepError):
        train_quick_run(tmp_path, *build_env_overrides("Faulty", fault=fault, probability=0.05), "seed=range(8)")
    with pytest.warns(UserWarning, match="failed"):
        errors, scores = list(tmp_path.rglob("error.txt")), grouplearn.load_results(tmp_path).score
    assert all(message in error.read_text() for error in errors)
    assert scores.tolist() == [5] * (8 - len(errors)) != []


def test_periodic_check_detects_late_carry_over_state(tmp_path):
    with pytest.raises(SweepError):
        train_quick_run(
            tmp_path, *build_wrapper_overrides("CartPole-v1", "edge_cases.Curriculum,after:40"), "train.episodes=50"
        )
    assert "(Curriculum)" in next(tmp_path.rglob("error.txt")).read_text()


@pytest.mark.parametrize("form", ["flat", "row", "column", "list", "late", "observed", "method"])
def test_every_mask_format_applies_to_training_evaluation_and_loaded_policy(tmp_path, form):
    result = train_quick_run(tmp_path, *build_env_overrides("MaskedActions", form=form), "epsilon.start=0.5")
    assert result.score == 6
    env, policy = (
        make_env(build_env_overrides("MaskedActions", form=form), PLUGINS_DIRECTORY),
        grouplearn.load_policy(result.run_dir),
    )
    obs, info = env.reset(seed=0)
    obs, *_, info = env.step(policy(obs, info))
    obs, *_, info = env.step(policy(obs))
    (only_legal_action,) = np.flatnonzero(env.unwrapped.mask)
    assert policy(obs) == policy(obs.tolist(), {"action_mask": [env.unwrapped.mask.tolist()]}) == only_legal_action
    with pytest.raises(UsageError, match=r"policy\(obs, info\)"):
        policy(obs.tolist())


def test_observation_mask_applies_after_flattening(tmp_path):
    flatten = "env.wrappers=[{_target_:gymnasium.wrappers.FlattenObservation}]"
    assert train_quick_run(tmp_path, *build_env_overrides("MaskedActions", form="observed"), flatten).score == 6


def test_resume_rejects_changed_env():
    first, second = (
        make_quick_trainer(*build_env_overrides("VariableLength", length=5)),
        make_quick_trainer(*build_env_overrides("VariableLength", length=6)),
    )
    next(first.run_training())
    second.load(first.state())
    with pytest.raises(UsageError, match="differs from the one that this run's checkpoint"):
        next(second.run_training())


def test_random_actions_are_uniform_with_two_dimensional_mask():
    trainer = make_quick_trainer(
        *build_env_overrides("MaskedActions", form="row"), "epsilon.floor=1", "replay.warmup=999"
    )
    for _ in range(150):
        trainer.run_training_episode()
    assert np.bincount(get_stored_rows(trainer)[::3, -4].astype(int), minlength=3).min() > 35


@pytest.mark.parametrize(
    "overrides",
    ["learner.n_step=1", "learner.n_step=2", "sharing=delayed", "sharing=selective roster=a8_a8", "sharing=mixed"],
)
def test_transition_stores_mask_of_next_observation(overrides):
    trainer = make_quick_trainer(*build_env_overrides("MaskedActions"), *overrides.split())
    for _ in range(6):
        trainer.run_training_episode()
    rows = get_stored_rows(trainer)
    assert rows[:, -3:].any()
    np.testing.assert_equal(rows[:, -3:], rows[:, 3:6] > 0)  # in this environment, the observation equals the mask


def test_image_transition_stores_mask():
    trainer = make_quick_trainer(*build_env_overrides("MaskedActions", pixels=True), "device=cpu")
    trainer.run_training_episode()
    assert get_stored_rows(trainer)[:, -3:].sum(1).tolist() == [2, 1, 0]


@pytest.mark.parametrize("backend", ["compiled", "torch"])
@pytest.mark.parametrize("sharing", ["shared", "class_specific"])
def test_td_targets_maximize_over_legal_actions(backend, sharing):
    trainer = make_quick_trainer(
        *build_env_overrides("MaskedActions"), f"sharing={sharing}", f"backend={backend}", "replay.warmup=999"
    )
    for _ in range(6):
        trainer.run_training_episode()
    (agent,) = trainer.group.agents
    for voter, (learner, batch) in enumerate(zip(agent.learners, agent.batches, strict=True)):
        non_terminal_rows = get_stored_rows(trainer)[[0, 1, 3, 4, 6, 7, 9, 10]]
        batch.rows[:, : batch.layout.origin_column] = non_terminal_rows
        next_masks = batch.next_obs > 0
        legal = (
            next_masks
            if sharing == "shared"
            else np.stack([np.delete(next_masks, voter, 1).any(1), next_masks[:, voter]], 1)
        )
        q, next_q = (
            np.array([learner.compute_q_values(obs).copy() for obs in observations])
            for observations in (batch.obs, batch.next_obs)
        )
        expected = batch.reward + 0.99 * np.where(legal, next_q, -np.inf).max(1) - q[range(8), batch.action.astype(int)]
        learner.compute_td_errors(batch)
        np.testing.assert_allclose(learner.get_td_errors(), expected, atol=1e-5)


@pytest.mark.parametrize(
    "rule", ["decision=margin", "decision=cancel", "decision=cancel decision.otherwise=repeat", "sharing.explore=team"]
)
def test_voting_ensemble_selects_only_legal_actions(tmp_path, rule):
    assert (
        train_quick_run(
            tmp_path,
            *build_env_overrides("MaskedActions"),
            "sharing=class_specific",
            *rule.split(),
            "train.episodes=30",
        ).score
        == 6
    )


def test_maze_mask_restricts_only_random_actions():
    trainer = make_trainer("env=maze", "epsilon.start=0", "replay.warmup=392")
    trainer.run_training_episode()
    assert get_stored_rows(trainer).shape[1] == 2 * 49 + 4
    assert get_stored_rows(trainer)[:, 98].min() <= -0.75  # the penalty for hitting a wall or an edge


@pytest.mark.parametrize(
    "overrides",
    [
        [
            *build_env_overrides("VariableLength", length=5),
            "env.wrappers=[{_target_:gymnasium.wrappers.ClipReward,max_reward:0.25}]",
        ],
        ["env=plugin", "env.wrapper=ClipReward"],
    ],
)
def test_logs_use_unwrapped_returns_and_learning_uses_wrapped_rewards(tmp_path, overrides):
    result = train_quick_run(tmp_path, *overrides)
    logs = pd.concat(pd.read_csv(f"{result.run_dir}/{name}.csv") for name in ("episodes", "evaluations"))
    assert {result.score, *logs.reward} == {5}
    trainer = make_quick_trainer(*overrides)
    trainer.run_training_episode()
    assert (trainer.progress.history.reward.mean(), set(get_stored_rows(trainer)[:, 2])) == (5, {0.25})


def test_unwrapped_return_matches_record_episode_statistics():
    env_id = next(name for name in gym.registry if name.startswith("Taxi"))
    env = make_env(build_wrapper_overrides(env_id, "gymnasium.wrappers.ClipReward,min_reward:0.5,max_reward:1"))
    reference_env = gym.wrappers.RecordEpisodeStatistics(gym.make(env_id))
    env.reset(seed=0), reference_env.reset(seed=0)
    for step in range(200):
        (_, reward, *_, info), recorded = env.step(step % 6), reference_env.step(step % 6)[4]
    assert (reward, info["own_return"]) == (0.5, recorded["episode"]["r"])


@pytest.mark.parametrize(
    ("frame", "stack", "shape"),
    [
        ([3, 16, 16], 4, (12, 16, 16)),
        ([16, 16, 3], 4, (12, 16, 16)),
        ([6, 6], 6, (6, 6, 6)),
        ([6, 9], 6, (6, 6, 9)),
        ([7], 5, (35,)),
    ],
)
def test_frame_stack_observation_shape(frame, stack, shape):
    env = make_env([*build_env_overrides("MovingRow", shape=frame), FRAME_STACK_OVERRIDE % stack], PLUGINS_DIRECTORY)
    assert env.reset(seed=0)[0].shape == env.observation_space.shape == shape


def test_reused_buffer_does_not_corrupt_frame_stack_or_earlier_observation():
    env = make_env([*build_env_overrides("MovingRow"), FRAME_STACK_OVERRIDE % 3], PLUGINS_DIRECTORY)
    first = env.reset(seed=0)[0]
    last = [env.step(0)[0] for _ in range(2)][-1]
    assert [first[:, :, 0].argmax(1).tolist(), last[:, :, 0].argmax(1).tolist()] == [[0, 0, 0], [0, 1, 2]]


@pytest.mark.parametrize(
    ("env_kwargs", "expected_max"),
    [
        ({"pixel_value": 200, "dtype": "float64"}, 200),
        (LOW_CONTRAST_KWARGS | {"pixel_value": 0.2}, 51),
        ({"high": 1, "pixel_value": 1}, 255),
    ],
)
def test_valid_images_are_converted_to_uint8(env_kwargs, expected_max):
    run_env_check(*build_env_overrides("MovingRow", **env_kwargs))
    assert (
        make_env(build_env_overrides("MovingRow", **env_kwargs), PLUGINS_DIRECTORY).reset(seed=0)[0].max()
        == expected_max
    )


@pytest.mark.parametrize("space", ["discrete", "tuple", "dict"])
def test_vector_adapter_matches_gymnasium_flatten(space):
    source_space = make_env(
        ["env=gym", "env.id=toy_plugins:Spaces-v0", f"env.kwargs.space={space}"], PLUGINS_DIRECTORY
    ).env.observation_space
    for obs in [source_space.sample() for _ in range(20)]:
        np.testing.assert_equal(
            VectorAdapter(source_space).convert_observation(obs),
            gym.spaces.flatten(source_space, obs).astype(np.float32),
        )


def test_minigrid_error_suggests_working_wrapper(tmp_path):
    pytest.importorskip("minigrid")
    overrides = ["env=gym", "env.id=MiniGrid-Empty-5x5-v0"]
    with pytest.raises(UsageError, match="no fixed size") as error:
        run_env_check(*overrides)
    assert (
        train_quick_run(
            tmp_path, *overrides, str(error.value).split("'")[-2], "train.max_steps=20", "eval.episodes=1"
        ).updates
        > 0
    )


def test_atari_id_is_registered_automatically_and_passes_env_check():
    pytest.importorskip("ale_py")
    assert run_env_check("env=gym", "env.id=ALE/Pong-v5", "env.kwargs.obs_type=ram").spaces.obs_shape == (128,)


def test_class_specific_subclass_matches_built_in_rule(tmp_path):
    overrides = ["protocol=cs_dqn", "roster=a24", "epsilon.floor=0.01", "replay.warmup=25"]
    subclass_result, built_in_result = (
        train_quick_run(tmp_path, *overrides, f"sharing={name}") for name in ("voting_subclass", "class_specific")
    )
    assert subclass_result.agent == "team"
    assert read_run_contents(subclass_result.run_dir) == read_run_contents(built_in_result.run_dir)
    assert grouplearn.load_policy(subclass_result.run_dir)(np.zeros(4)) in (0, 1)


def test_function_schedule_supports_per_episode_flag():
    trainer = make_quick_trainer(*build_env_overrides("VariableLength", length=5), "epsilon=by_steps")
    assert [trainer.run_training_episode().action_record.epsilon for _ in range(3)] == [1, 1 / 6, 1 / 11]


@pytest.mark.parametrize(
    ("length", "overrides", "steps"),
    [
        (300, [], [1200, 2100, 3000]),
        (300, ["eval.every=4"], [1200, 2400]),
        (300, ["eval.every=0"], []),
        (900, ["eval.every_steps=400"], [900, 1800, 2700]),
        (300, ["eval.every=5", "eval.every_steps=2000"], [1500, 2100, 3000]),
    ],
)
def test_evaluation_follows_step_and_episode_intervals(length, overrides, steps):
    trainer = make_quick_trainer(
        *build_env_overrides("VariableLength", length=length),
        "train.max_steps=3100",
        "replay.warmup=9999",
        "eval.episodes=1",
        *overrides,
    )
    assert [record.env_steps for _, records in trainer.run_training() for record in records] == steps


def test_step_interval_disables_default_episode_interval():
    assert [compose_run_config(*overrides).condition.eval.every for overrides in ([], ["eval.every_steps=500"])] == [
        10,
        0,
    ]


def get_global_rng_states():
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()


@pytest.mark.parametrize("source", ["python", "numpy", "torch"])
def test_make_env_isolates_global_rngs_from_caller(source):
    def run_episode(between_steps):
        env.reset(seed=0)
        return [(between_steps(), env.step(0)[1])[1] for _ in range(5)]

    before = get_global_rng_states()
    env = make_env(build_env_overrides("RandomReward", source=source), PLUGINS_DIRECTORY)
    rewards = run_episode(lambda: None)
    np.testing.assert_equal(get_global_rng_states(), before)
    assert len(set(rewards)) == 5
    assert run_episode(lambda: (random.random(), np.random.random(), torch.rand(1))) == rewards


def test_in_process_training_preserves_global_rngs(tmp_path):
    before = get_global_rng_states()
    train_quick_run(
        tmp_path,
        *build_env_overrides("RandomReward", source="numpy"),
        "network=dropout",
        "device=cpu",
        "train.episodes=1",
    )
    np.testing.assert_equal(get_global_rng_states(), before)
