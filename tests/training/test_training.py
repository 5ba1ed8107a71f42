"""Tests of the training loop, the agent group and the built-in components."""

import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from conftest import PLUGINS_DIRECTORY, compose_run_config, make_trainer, read_run_contents, train_short_run
from scipy import stats

import grouplearn
from grouplearn.plugins.registry import create_component
from grouplearn.settings import Budget
from grouplearn.training.decisions import Ballot, Margin
from grouplearn.training.evaluation import EvaluationEpisode, compute_overestimation_bias
from grouplearn.training.observation_sampler import ObservationSampler
from grouplearn.training.progress import Progress
from grouplearn.training.selectors import Fixed, Performance, Random, RoundRobin


def build_component(config_group, *overrides):
    return create_component(config_group, getattr(compose_run_config(*overrides).condition, config_group))


def build_progress(episodes, agent_count=1):
    """Return the progress after `episodes`, each a tuple (acting agent's index, length, return, won)."""
    progress = Progress([f"agent{index}" for index in range(agent_count)], Budget())
    for progress.actor, *statistics in episodes:
        progress.end_episode(*statistics)
    return progress


def count_selections(selector, progress):
    """Return how often each agent is selected in 3000 calls of `selector`."""
    rng = np.random.default_rng(0)
    counts = Counter(selector(progress, rng) for _ in range(3000))
    return [counts[agent] for agent in range(len(progress.agents))]


def get_stored_rows(trainer, buffer_index=0):
    buffer = trainer.group.pipelines[0].context.memories[buffer_index]
    return buffer.table[: buffer.size, : buffer.layout.origin_column]


@pytest.mark.parametrize(
    ("selector", "episode_count", "probabilities"),
    [
        (Random(), 5, [1 / 3] * 3),
        (Performance(rank_by="length"), 5, [0.2 / 3 + 0.8, 0.2 / 3, 0.2 / 3]),
        (Performance(rank_by="length", window=1), 5, [0.2 / 3, 0.2 / 3 + 0.4, 0.2 / 3 + 0.4]),
        (Performance(rank_by="return"), 5, [0.2 / 3, 0.2 / 3, 0.2 / 3 + 0.8]),
        (Performance(), 1, [0, 0.5, 0.5]),
        (RoundRobin(), 5, [0, 0, 1]),
        (Fixed(1), 5, [0, 1, 0]),
    ],
)
def test_selector_probabilities(selector, episode_count, probabilities):
    history = [(0, 100, 0, 0), (1, 5, 0, 0), (2, 30, 9, 0), (0, 10, 0, 0), (1, 30, 1, 0)]
    counts = count_selections(selector, build_progress(history[:episode_count], 3))
    for count, probability in zip(counts, probabilities, strict=True):
        assert stats.binomtest(count, 3000, probability).pvalue > 0.001


@pytest.mark.parametrize(
    ("overrides", "counters", "expected_epsilon"),
    [
        ([], {"episode": 0}, 0.901),
        (["epsilon=half"], {"episode": 9}, 0.046),
        (["env=mario"], {"own_steps": [3_375_454], "steps": 7_000_000}, 0.430),  # the paper's Table 7
        (["env=mario"], {"own_steps": [10**7]}, 0.1),
        (["protocol=cs_dqn"], {"updates": [100]}, 0.606),
        (["protocol=cs_dqn"], {"updates": [10**4]}, 0.001),
        (["protocol=cs_dqn", "sharing=class_specific"], {"updates": [10**4]}, 0.005),
        (["env=lunar_lander"], {"episode": 100}, 0.606),
        (["env=lunar_lander"], {"episode": 1000}, 0.01),
        (["epsilon=linear"], {"steps": 10_000}, 0.525),
    ],
)
def test_schedule_values(overrides, counters, expected_epsilon):
    progress = Progress(["agent"], Budget())
    vars(progress).update(counters)
    assert build_component("epsilon", *overrides)(progress) == pytest.approx(expected_epsilon, abs=5e-4)


def test_win_rate_schedule_lowers_epsilon_permanently():
    schedule, progress, epsilons = build_component("epsilon", "env=maze"), Progress(["agent"], Budget()), []
    for won in [False] * 3 + [True] * 22 + [False] * 10:
        progress.end_episode(1, 0, won)
        epsilons.append(schedule(progress))
    assert epsilons == [0.1] * 24 + [0.05] * 11  # 21 of 24 is under 90%, and 22 is over
    resumed = build_component("epsilon", "env=maze")
    resumed.load(schedule.state())
    assert resumed(progress) == 0.05


@pytest.mark.parametrize(
    ("override", "returns", "is_solved"),
    [
        ("protocol=cs_dqn", [210] * 4, False),
        ("protocol=cs_dqn", [195] * 5, False),
        ("protocol=cs_dqn", [9, 195, 195, 195, 195, 196], True),
        ("env=lunar_lander", [300] * 99, False),
        ("env=lunar_lander", [-500] + [200] * 100, True),
        ("env=lunar_lander", [199] + [200] * 99, False),
    ],
)
def test_mean_return_criterion(override, returns, is_solved):
    progress = build_progress([(0, 1, episode_return, False) for episode_return in returns])
    assert build_component("solved", override)(progress, None) == is_solved


@pytest.mark.parametrize(
    ("wins", "wins_everywhere", "is_solved"),
    [([1] * 23, True, False), ([0] + [1] * 23, True, False), ([0] + [1] * 24, True, True), ([1] * 24, False, False)],
)
def test_wins_from_all_starts_criterion(wins, wins_everywhere, is_solved):
    evaluator = SimpleNamespace(wins_everywhere=lambda progress: wins_everywhere)
    progress = build_progress([(0, 1, 0, won) for won in wins])
    assert build_component("solved", "env=maze")(progress, evaluator) == is_solved


def test_solved_maze_run_stops_and_wins_from_every_start(tmp_path):
    overrides = ["env=maze", "env.layout='.#../..../.#..'"]
    run = train_short_run(tmp_path, *overrides, "train.episodes=300").iloc[0]
    assert run.solved_at == run.episodes < 300
    env, policy = grouplearn.make_env(overrides), grouplearn.load_policy(run.run_dir)
    for start in env.starts:
        (obs, info), done = env.reset(options={"start": start}), False
        while not done:
            obs, _, done, _, info = env.step(policy(obs))
        assert info["won"]


def collect_outcomes(rule, votes, previous=0, legal=range(4)):
    """Return every (action, stored votes) that `rule` can return for `votes`, over all random choices."""
    margins = [1.0 if vote else -1.0 for vote in votes]
    choosers = [lambda candidates, index=index: candidates[index % len(candidates)] for index in range(4)]
    outcomes = [rule(Ballot(margins, previous, legal, choose)) for choose in choosers]
    return {(action, tuple(stored_votes)) for action, stored_votes in outcomes}


@pytest.mark.parametrize("previous", [0, 1])
def test_cancel_rule_with_two_actions(previous):
    rule = build_component("decision", "protocol=cs_dqn", "sharing=class_specific")
    for votes, action in {(0, 0): previous, (1, 1): previous, (1, 0): 0, (0, 1): 1}.items():
        assert collect_outcomes(rule, votes, previous) == {(action, votes)}


@pytest.mark.parametrize("env_override", ["env=maze", "env=lunar_lander"])
@pytest.mark.parametrize("votes", list(itertools.product((0, 1), repeat=4)))
def test_cancel_rule_with_four_actions(env_override, votes):
    uncanceled = [action for action in range(4) if votes[action] and not votes[(action + 2) % 4]]
    expected = {(action, votes) for action in uncanceled} or {(1, (0, 1, 0, 0)), (2, (0, 0, 1, 0))}
    rule = build_component("decision", env_override, "sharing=class_specific")
    assert collect_outcomes(rule, votes, legal=[1, 2]) == expected


def test_margin_rule_selects_largest_margin():
    assert Margin()(Ballot([-3, -0.5, -1], 0, range(3), min)) == (1, [0, 1, 0])


def test_each_voter_stores_and_samples_its_vote():
    trainer = make_trainer("protocol=cs_dqn", "sharing=class_specific", "epsilon.decay=1", "replay.warmup=2000")
    actions, step = [], trainer.env.step
    trainer.env.step = lambda action: (actions.append(action), step(action))[1]
    episode_starts = set(np.cumsum([0] + [trainer.run_training_episode().length for _ in range(30)]))
    votes = get_stored_rows(trainer)[:, -2:].astype(int).tolist()
    pattern_counts = list(Counter(map(tuple, votes)).values())
    assert stats.chisquare(pattern_counts + [0] * (4 - len(pattern_counts))).pvalue > 0.001
    for t, (left, right) in enumerate(votes):
        assert actions[t] == (right if left != right else 0 if t in episode_starts else actions[t - 1])
    (ensemble,) = trainer.group.agents
    for voter_index, (sampler, batch) in enumerate(zip(ensemble.samplers, ensemble.batches, strict=True)):
        sampler.sample(batch.rows)
        np.testing.assert_equal(batch.action, batch.rows[:, batch.layout.mask_column + voter_index - 2])


def test_maze_ensemble_explores_jointly_with_legal_actions():
    trainer = make_trainer("env=maze", "sharing=class_specific", "epsilon.start=1", "replay.warmup=392")
    trainer.run_training_episode()
    rows = get_stored_rows(trainer)
    assert (rows[:, -4:].sum(1) == 1).all()
    assert rows[:, 98].min() == -0.25  # the minimum reward shows that no action hit a wall or an edge


@pytest.mark.parametrize("limit", ["env.max_steps=5", "train.max_steps=5"])
def test_truncated_step_bootstraps_from_final_observation(limit):
    trainer = make_trainer(limit)
    record = trainer.run_training_episode()
    last_row = get_stored_rows(trainer)[-1]
    assert (record.length, record.complete) == (5, limit.startswith("env"))
    np.testing.assert_equal(last_row[4:10], np.array([*trainer.env.unwrapped.state, 0, 0.9], "f"))


def test_private_buffers_store_agent_episodes_and_warm_up_separately():
    trainer = make_trainer("sharing=private", "selector=round_robin")
    records = [trainer.run_training_episode() for _ in range(12)]
    for agent in (0, 1):
        assert len(get_stored_rows(trainer, agent)) == sum(record.length for record in records[agent::2])
        acting_indices = np.repeat([0, 1] * 6, [record.length for record in records])
        assert records[-1].update_records[agent].updates == (np.cumsum(acting_indices == agent) >= 33).sum()


@pytest.mark.parametrize(
    ("overrides", "expected_updates"),
    [([], 268), (["learner.updates_per_step=3"], 804), (["learner.update_every=4"], 67), (["protocol=text"], 0)],
)
def test_update_counts(tmp_path, overrides, expected_updates):
    results = train_short_run(tmp_path, "train.episodes=null", "train.max_steps=300", *overrides)
    assert results.updates.tolist() == [expected_updates] * 2
    assert results.own_steps.sum() == results.env_steps[0] == 300


@pytest.mark.parametrize(
    ("overrides", "expected_count"),
    [
        ([], 10),
        (["learner.target_every=4"], 2),
        (["learner.target=steps", "learner.target_every=7"], 7),
        (["learner.target=polyak", "replay.prioritized=true"], 18),
    ],
)
def test_target_update_counts(overrides, expected_count):
    trainer, taus = make_trainer("roster=a16", "env.max_steps=5", *overrides), []
    trainer.group.agents[0].learners[0].sync_target = lambda tau=1.0: taus.append(tau)
    for _ in range(10):
        trainer.run_training_episode()
    assert taus == [0.001 if "polyak" in str(overrides) else 1.0] * expected_count


def test_polyak_update_follows_each_gradient_update():
    trainer = make_trainer(
        "roster=a16", "env.max_steps=1", "replay.warmup=1", "learner.target=polyak", "learner.tau=0.3"
    )
    (learner,) = trainer.group.agents[0].learners
    expected = learner.get_weights()
    for _ in range(5):
        trainer.run_training_episode()
        expected = {name: 0.7 * expected[name] + 0.3 * online for name, online in learner.get_weights().items()}
    for name, target in learner.state()["target"].items():
        np.testing.assert_allclose(target, expected[name], atol=1e-7)


def test_selective_sharing_shares_top_decile_of_td_errors():
    trainer = make_trainer("sharing=selective", "sharing.window=200")
    td_errors = np.random.default_rng(0).normal(size=1000).astype("f")
    trainer.group.pipelines[0].context.td_error = lambda agent, experience: experience[2]
    for td_error in td_errors:
        trainer.group.pipelines[0].sharing_rule.store(0, (np.zeros(4), 0, td_error, 0.9, np.zeros(4)))
    magnitudes = np.abs(td_errors)
    top_indices = [
        t
        for t in range(1000)
        if stats.percentileofscore(magnitudes[max(0, t - 199) : t + 1], magnitudes[t], "weak") > 90 + 1e-9
    ]
    assert len(get_stored_rows(trainer, 0)) == 1000
    np.testing.assert_equal(get_stored_rows(trainer, 1)[:, 8], td_errors[top_indices])


@pytest.mark.parametrize("overrides", [[], ["env=maze", "sharing=class_specific"]])
def test_training_depends_on_seed_but_not_on_evaluation(tmp_path, overrides):
    variants = ["eval.every=1"], ["eval.every=0"], ["eval.every=0", "seed=1"]
    evaluated, unevaluated, other_seed = (
        read_run_contents(train_short_run(tmp_path, *overrides, *variant).run_dir[0]) for variant in variants
    )
    assert [key for key in evaluated if evaluated[key] != unevaluated[key]] == ["evaluations.csv"]
    assert unevaluated["episodes.csv"] != other_seed["episodes.csv"]


def test_backends_produce_equal_episodes(tmp_path):
    overrides = ["learner.n_step=2", "learner.dueling=true", "replay.prioritized=true", "sharing=mixed"]
    run_directories = [
        train_short_run(tmp_path, *overrides, f"backend={backend}").run_dir[0] for backend in ("compiled", "torch")
    ]
    pd.testing.assert_frame_equal(
        *(pd.read_csv(f"{directory}/episodes.csv") for directory in run_directories), atol=1e-4
    )


def test_observation_sample_is_uniform_over_run():
    sampler = ObservationSampler(500, np.random.default_rng(0))
    for start in range(0, 20_000, 37):
        for step in range(start, start + 37):
            sampler.add_observation(np.array([step]))
        sampler.subsample_pending()
    sampled_steps = sampler.sample_observations()[:, 0]
    assert len(set(sampled_steps)) == 500
    assert stats.kstest(sampled_steps, stats.uniform(0, 20_017).cdf).pvalue > 0.01


def test_overestimation_bias_excludes_unknown_returns():
    assert compute_overestimation_bias([3, 3, 3], EvaluationEpisode([1, 0, 4], True, {}), 0.5) == [1, 1, -1]
    truncated_biases = compute_overestimation_bias([2] * 10, EvaluationEpisode([1] * 10, False, {}), 0.5)
    assert truncated_biases == pytest.approx([0] * 4, abs=0.02)  # the last six steps' returns are unknown


def test_dqn_learns_cartpole(tmp_path):
    assert train_short_run(tmp_path, "roster=a64", "train.episodes=100", "seed=range(5)").score.median() > 150


def test_dqn_reaches_optimal_return_on_images(tmp_path):
    overrides = [
        "env=gym",
        "env.id=toy_plugins:BrightSide-v0",
        "roster=a32",
        "replay.warmup=64",
        "learner.gamma=0",
        "epsilon.steps=300",
    ]
    results = train_short_run(
        tmp_path, *overrides, "train.episodes=60", "eval.episodes=10", config_dir=PLUGINS_DIRECTORY
    )
    assert results.score[0] == 10


def test_gym_defaults_learn_frozen_lake(tmp_path):
    overrides = [
        "env=gym",
        "env.id=FrozenLake-v1",
        "env.kwargs.is_slippery=false",
        "train.episodes=null",
        "train.max_steps=25000",
    ]
    assert train_short_run(tmp_path, *overrides, "eval.every=0").score[0] == 1


@pytest.mark.parametrize(
    "overrides",
    [
        ["env=mario", "train.max_steps=45", "replay.warmup=32", "replay.capacity=40"],
        ["env=gym", "env.id=MinAtar/Breakout-v1", "replay.warmup=20"],
    ],
    ids=["mario", "minatar"],
)
def test_image_environments_train_and_load(tmp_path, overrides):
    results = train_short_run(tmp_path, *overrides, "eval.episodes=1", "device=cpu")
    assert results.updates.min() > 3
    assert results.parameters.tolist() == ([1_685_154, 201_566] if "env=mario" in overrides else [70_547])
    env = grouplearn.make_env(overrides)
    assert grouplearn.load_policy(results.run_dir[0], results.agent[0])(env.reset(seed=0)[0]) in env.action_space
