"""Simultaneous agents: stored transitions, sharing, logs, resuming, loaded policies and invalid settings."""

import re

import numpy as np
import pandas as pd
import pytest
from conftest import (
    PLUGINS_DIRECTORY,
    combine_overrides,
    compose_run_config,
    interrupt_training,
    make_trainer,
    read_all_run_contents,
    train_short_run,
)
from pettingzoo.test import parallel_api_test

import grouplearn
from grouplearn import UsageError
from grouplearn.store.stored_run import StoredRun, has_never_updated
from grouplearn.utils.seeding import make_rng

CROWD = ["env=pettingzoo", "env.id=team_envs.Crowd", "roster=a8", "replay.warmup=4", "learner.batch_size=4"]
PRESENCE = [[0, 1, 2, 4, 5], [0, 1, 2, 3], [2, 3, 4, 5]]  # p0 leaves and returns, p1 is truncated, and p2 joins
CHANGING = [f"env.kwargs.presence={PRESENCE}".replace(" ", "")]
RETURNS = [sum(10 * index + step + 1 for step in steps) for index, steps in enumerate(PRESENCE)]


def train_crowd(output_directory, *overrides):
    return train_short_run(output_directory, *combine_overrides(CROWD, overrides), config_dir=PLUGINS_DIRECTORY)


def list_expected_transitions(index, n_step, gamma):
    """Return (step, n-step return, discount, next step) of each transition of agent `index` in one episode."""
    transitions = []
    for start in PRESENCE[index]:
        end = start + 1
        while end in PRESENCE[index] and end < start + n_step:
            end += 1
        n_step_return = sum(gamma ** (step - start) * (10 * index + step + 1) for step in range(start, end))
        is_terminal = end not in PRESENCE[index] and index % 2 == 0
        transitions.append((start, n_step_return, 0 if is_terminal else gamma ** (end - start), end))
    return transitions


@pytest.mark.parametrize(
    ("overrides", "n_step"),
    [
        (["sharing=private"], 1),
        (["sharing=shared", "parameter_sharing=true"], 3),
        (["sharing=mixed", "env.kwargs.images=true"], 2),
        (["mixer=vdn", "env.kwargs.images=true"], 1),
        (["communication=mean"], 1),
    ],
)
def test_each_agent_stores_its_own_transitions_as_agents_leave_and_join(tmp_path, overrides, n_step):
    settings = [f"learner.n_step={n_step}", "learner.gamma=0.5", "train.episodes=2", "keep_state=true"]
    run_directory = train_crowd(tmp_path, *CHANGING, *settings, *overrides).run_dir[0]
    for index in range(3):
        replay = grouplearn.load_replay(run_directory, f"p{index}")
        rows = (replay["source_agent"] == index) & (replay["episode"] == 2)
        obs, next_obs = (
            np.asarray(replay[key])[rows].reshape(rows.sum(), len(replay[key][0]), -1)[:, :, 0]
            for key in ("obs", "next_obs")
        )
        actual = np.column_stack([obs[:, 1], replay["reward"][rows], replay["discount"][rows], next_obs[:, 1]])
        np.testing.assert_allclose(actual, list_expected_transitions(index, n_step, 0.5))
        assert (obs[:, 0] == index).all()
        assert replay["step"][rows].tolist() == PRESENCE[index]
        if "parameter_sharing=true" in overrides:
            assert (obs[:, 3:] == np.eye(3)[index]).all()


def test_joint_n_step_transitions_stop_at_a_departure(tmp_path):
    overrides = ["mixer=vdn", "learner.n_step=2", "learner.gamma=0.5", "train.episodes=1", "keep_state=true"]
    replay = grouplearn.load_replay(train_crowd(tmp_path, *CHANGING, *overrides).run_dir[0], "p0")
    # p0 leaves after step 2 and p1 after step 3, so no transition spans either boundary.
    assert replay["next_obs"][:, 1].tolist() == [2, 3, 3, 6, 6]
    assert replay["reward"].tolist() == [1 + 2 / 2, 2 + 3 / 2, 3, 5 + 6 / 2, 6]
    assert replay["discount"].tolist() == [0.25, 0, 0, 0, 0]


def test_logs_have_each_agents_unwrapped_return_and_the_mean_for_the_team(tmp_path):
    wrapper = "env.wrappers=[{_target_:team_envs.ScaleRewards,factor:0.01}]"
    results = train_crowd(tmp_path, *CHANGING, wrapper, "keep_state=true").set_index("agent")
    assert results.score.to_dict() == pytest.approx(dict(zip(results.index, [*RETURNS, np.mean(RETURNS)], strict=True)))
    assert results.own_steps.to_dict() == {"p0": 40, "p1": 32, "p2": 32, "team": 48}
    assert results.greedy_length.tolist() == [5, 4, 4, 6]
    assert results.updates["team"] == results.updates[:3].sum() == results.total_updates["p0"]
    episodes = pd.read_csv(f"{results.run_dir['team']}/episodes.csv")
    assert episodes[["reward_p0", "reward_p1", "reward_p2"]].drop_duplicates().to_numpy().tolist() == [RETURNS]
    assert episodes.reward.tolist() == pytest.approx([np.mean(RETURNS)] * 8)
    assert grouplearn.load_replay(results.run_dir["team"])["reward"].max() == pytest.approx(0.26)


@pytest.mark.parametrize(
    ("overrides", "expected_sources"),
    [
        (["sharing=private"], [{0}, {1}, {2}]),
        (["sharing=shared"], [{0, 1, 2}] * 3),
        (["sharing=mixed"], [{0, 1, 2}] * 3),
        (["sharing=selective"], [{0, 1, 2}] * 3),
        (
            ["sharing=selective", "sharing_groups=equal_spaces", "env.kwargs.actions=[box,discrete,box]"],
            [{0, 2}, {1}, {0, 2}],
        ),
    ],
)
def test_minibatches_come_from_the_agents_that_the_rule_shares_with(tmp_path, overrides, expected_sources):
    train_crowd(tmp_path, *overrides, "learner.batch_size=32", "diagnostics=true", "diagnostics_every_steps=24")
    metrics = grouplearn.load_metrics(tmp_path).query("metric.str.startswith('batch_fraction') and value > 0")
    assert [{int(metric[-1]) for metric in group.metric} for _, group in metrics.groupby("agent")] == expected_sources


def test_agents_have_their_own_algorithm_width_and_settings():
    actions = "env.kwargs.actions=[box,shifted,multi]"
    overrides = combine_overrides(CROWD, [actions, "roster=a8_a4_a16", "epsilon.steps=7", "agents.p2.learner.lr=0.5"])
    settings = compose_run_config(*overrides, config_dir=PLUGINS_DIRECTORY).condition.agent_settings
    assert [agent.algorithm.kind for agent in settings] == ["sac", "dqn", "dqn"]
    assert [agent.epsilon.options.get("steps") for agent in settings] == [None, 7, 7]
    assert [agent.learner.lr for agent in settings] == [1e-3, 5e-4, 0.5]
    trainer = make_trainer(*overrides, config_dir=PLUGINS_DIRECTORY)
    trainer.run_training_episode()  # the environment asserts that each action is in its space
    assert trainer.progress.updates == [3, 3, 3]
    weights = [agent.learners[0].get_weights() for agent in trainer.group.agents[1:]]
    assert [agent_weights["dense.2.weight"].shape for agent_weights in weights] == [(4, 4), (5, 16)]


def test_a_shared_network_reports_the_mean_of_all_its_updates():
    overrides = [*CROWD, "parameter_sharing=true", "sharing=shared", "learner.lr=1e-12", "learner.batch_size=256"]
    trainer = make_trainer(*combine_overrides(overrides), config_dir=PLUGINS_DIRECTORY)
    record = [trainer.run_training_episode() for _ in range(4)][-1]
    learner, rows = trainer.group.agents[0].learners[0], trainer.group.agents[0].batches[0]
    assert all(agent.learners[0] is learner for agent in trainer.group.agents)
    q_values = [learner.compute_q_values(obs)[int(action)] for obs, action in zip(rows.obs, rows.action, strict=True)]
    assert [update.q for update in record.update_records] == pytest.approx([np.mean(q_values)] * 3, abs=0.1)


@pytest.mark.parametrize(
    "overrides",
    [
        [*CHANGING, "sharing=selective", "env.kwargs.images=true", "env.kwargs.masks=true", "learner.n_step=2"],
        ["env.kwargs.actions=[box,discrete,discrete]", "parameter_sharing=true"],
        [*CHANGING, "mixer=qmix", "communication=mean", "replay.prioritized=true", "learner.target_every=5"],
        ["mixer._target_=team_envs.DriftingMixer", "network=noisy", "communication=mean"],
        ["parameter_sharing=true", "algorithm=qr_dqn", "algorithm.quantiles=3", "network=noisy"],
        ["env.id=mpe/simple_spread-v4", "env.max_steps=5", "mixer=qmix", "parameter_sharing=true"],
    ],
)
def test_resumed_and_extended_runs_match_an_uninterrupted_one_without_diagnostics(tmp_path, overrides):
    overrides = combine_overrides(CROWD, overrides, ["epsilon=faulty", "epsilon.fault=SIGINT", "epsilon.episode=2"])
    overrides += [f"epsilon.flag_file={tmp_path / 'flag'}", "keep_state=true"]
    diagnostics = ["diagnostics=true", "diagnostics_every_steps=10"]
    train_crowd(tmp_path / "whole", *overrides)
    interrupt_training(tmp_path, *overrides, *diagnostics, "train.episodes=5")
    for episode_count in (5, 8):
        train_crowd(tmp_path / "resumed", *overrides, *diagnostics, f"train.episodes={episode_count}")
    ((key, expected),) = read_all_run_contents(tmp_path / "whole").items()
    assert read_all_run_contents(tmp_path / "resumed")[key] == expected
    assert sum("went_on_from" in path.read_text() for path in tmp_path.glob("resumed/runs/*/*/run.json")) == 1


@pytest.mark.parametrize("overrides", [["parameter_sharing=true"], ["mixer=qmix", "communication=mean"]])
def test_a_loaded_policy_repeats_the_final_evaluation(tmp_path, overrides):
    overrides = ["env.id=mpe2.simple_spread_v4", "env.max_steps=6", "eval.episodes=1", "learner.lr=0.05", *overrides]
    results = train_crowd(tmp_path, *overrides).set_index("agent")
    env = grouplearn.make_env(combine_overrides(CROWD, overrides))
    team_policy = grouplearn.load_policy(results.run_dir["team"])
    observations, infos = env.reset(seed=int(make_rng(0, "final").integers(2**31)))
    returns = dict.fromkeys(env.agents, 0.0)
    while env.agents:
        actions = team_policy(observations, infos)
        if "parameter_sharing=true" in overrides:
            policy = grouplearn.load_policy(results.run_dir["team"], "agent_2")
            assert policy(observations["agent_2"]) == actions["agent_2"]
        observations, rewards, _, _, infos = env.step(actions)
        returns = {name: total + rewards[name] for name, total in returns.items()}
    assert returns == pytest.approx(results.score[:3].to_dict())
    with pytest.raises(UsageError, match="takes a dict of observations"):
        team_policy(observations["agent_0"])
    if "communication=mean" in overrides:
        with pytest.raises(UsageError, match="agent_0 acts on its teammates' messages"):
            grouplearn.load_policy(results.run_dir["team"], "agent_0")


def test_make_env_passes_pettingzoos_api_test():
    overrides = [*CROWD, "env.kwargs.presence=[[0,1],[0,1,2],[1,2,3]]", "env.kwargs.actions=[box,shifted,multi]"]
    parallel_api_test(grouplearn.make_env(overrides, PLUGINS_DIRECTORY), num_cycles=10)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.id=team_envs.make_turn_based_env"], "is an AEC environment.*aec_to_parallel"),
        (["env.id=mpe2.simple_spread_v4.raw_env"], "is an AEC environment"),
        (["env.id=classic/tictactoe-v3"], "is an AEC environment"),
        (["env.id=mpe2.simple_spread_v3"], "Did you mean 'simple_spread_v4'"),
        (["env.id=team_envs.Missing"], "cannot be imported"),
        (["env.id=team_envs"], "without a parallel_env function"),
        (["env.id=team_envs.Switchboard"], "must give a pettingzoo.ParallelEnv"),
        (["env.id=team_envs.UnseededCrowd"], "differ under the same seeds.*env.nondeterministic=true"),
        (["roster=a8_a4"], "2 entries, but the environment has 3 agents: p0, p1, p2. Give one width"),
        (["roster.names=[x]"], "the environment names its agents"),
        (["sharing=shared", "env.kwargs.actions=[discrete,shifted]"], "3 discrete.*4 discrete.*sharing=private\\.$"),
        (["sharing=mixed", "env.kwargs.actions=[discrete,box,box]"], "sharing_groups=equal_spaces"),
        (["sharing=class_specific"], "has simultaneous agents"),
        (["parameter_sharing=true", "roster=a8_a8_a4"], "p0 and p2 one network.*roster entry"),
        (["parameter_sharing=true", "env.kwargs.actions=[discrete,box]"], "no two of these"),
        (["mixer=vdn", "env.kwargs.actions=[discrete,box]"], "p1 has algorithm=sac"),
        (["mixer=qmix", "agents.p1.learner.gamma=0.5"], "agents.p1.learner.gamma cannot differ"),
        (["mixer=vdn", "sharing=shared"], "one buffer of joint transitions"),
        (["communication=mean", "env.kwargs.images=true"], "needs vector observations"),
        (["dataset=some/data-v0"], "dataset needs an environment with one agent"),
    ],
)
def test_invalid_settings_are_refused_before_anything_is_written(tmp_path, overrides, message):
    with pytest.raises(UsageError) as error:
        train_crowd(tmp_path / "output", *overrides)
    assert re.search(message, str(error.value)), error.value
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize("override", ["mixer=vdn", "communication=mean", "parameter_sharing=true"])
def test_team_settings_are_refused_for_agents_that_take_turns(override):
    with pytest.raises(UsageError, match="env=pettingzoo"):
        grouplearn.plan([override])


@pytest.mark.parametrize("overrides", [["sharing=private"], ["mixer=vdn"], ["mixer=vdn", "env.kwargs.images=true"]])
def test_a_callback_samples_each_agents_own_transitions(overrides):
    overrides = combine_overrides(CROWD, CHANGING, overrides, ["callback._target_=grouplearn.Callback"])
    trainer = make_trainer(*overrides, config_dir=PLUGINS_DIRECTORY)
    trainer.run_training_episode()
    for index, handle in enumerate(trainer.callback_runner.context.agents.values()):
        batch = handle.sample_batch(50)
        steps = batch.obs.reshape(len(batch.obs), 3, -1)[:, 1, 0]
        assert set(steps.tolist()) == set(PRESENCE[index])
        assert batch.reward.tolist() == (steps + 10.0 * index + 1).tolist()
        assert handle.compute_q_values(batch.obs).shape == (len(steps), 3)


def test_overestimation_compares_each_agents_values_with_its_own_returns():
    trainer = make_trainer(*CROWD, *CHANGING, "learner.gamma=0.5", config_dir=PLUGINS_DIRECTORY)
    for agent in trainer.group.agents:  # every Q-value is then 0
        agent.learners[0].set_weights({name: 0 * value for name, value in agent.learners[0].get_weights().items()})
    records = trainer.run_final_evaluation()
    for index in (0, 2):
        returns = [transition[1] for transition in list_expected_transitions(index, n_step=9, gamma=0.5)]
        assert records[index].overestimation_biases == pytest.approx(-np.array(returns))
    assert records[1].overestimation_biases == []  # it is truncated, so its returns are unknown


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_agent_below_its_warmup_counts_as_trained_only_if_others_update_its_network(tmp_path, is_shared):
    overrides = ["env.kwargs.presence=[[0],[0,1,2],[0,1,2]]", "replay.warmup=10", f"parameter_sharing={is_shared}"]
    run = StoredRun.open(train_crowd(tmp_path, *overrides).run_dir[0])
    assert run.result["agents"][0]["updates"] == 0
    assert has_never_updated(run.get_agent_settings("p0"), run.result["agents"][0]) == (not is_shared)
