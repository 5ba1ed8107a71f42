"""`eval.env_overrides`: the final evaluation on variants of the environment."""

import statistics
from pathlib import Path

import pytest
from conftest import (
    PLUGINS_DIRECTORY,
    SHORT_RUN_OVERRIDES,
    compose_run_config,
    read_run_contents,
    run_cli_in_process,
    train_short_run,
)

import grouplearn
from grouplearn.cli.play import main as play_main
from grouplearn.config.identity import compute_condition_id
from grouplearn.envs.variants import list_variant_labels
from grouplearn.store.policies import restore_policy
from grouplearn.store.stored_run import StoredRun
from grouplearn.training.evaluation import run_episode
from grouplearn.utils.seeding import make_rng

GYM_ENV = ["env=gym", "env.id=variant_envs:Constant-v0", "env.kwargs.length=4"]
PLUGIN_ENV = ["env=plugin", "env._target_=variant_envs.Constant", "env.length=4"]
CARTPOLE_VARIANTS = "eval.env_overrides=[{max_steps:9},{max_steps:200}]"


def test_variants_leave_training_unchanged_and_match_a_separate_rollout(tmp_path):
    overrides = ["roster=a64_a16", "train.episodes=20", "seed=3"]
    plain = train_short_run(tmp_path / "plain", *overrides)
    results = train_short_run(tmp_path / "variants", *overrides, CARTPOLE_VARIANTS)
    assert read_run_contents(results.run_dir[0]) == read_run_contents(plain.run_dir[0])
    assert results["score/max_steps=200"].tolist() == results.score.tolist() == plain.score.tolist()

    evaluations = grouplearn.load_evaluations(tmp_path / "variants", variants=True)
    assert len(evaluations) - len(grouplearn.load_evaluations(tmp_path / "variants")) == 2 * 2 * 2
    assert set(grouplearn.load_evaluations(tmp_path / "plain", variants=True).variant) == {""}
    env = grouplearn.make_env(["env.max_steps=9"])
    for agent, score in zip(results.agent, results["score/max_steps=9"], strict=True):
        policy = restore_policy(StoredRun.open(results.run_dir[0]), agent, False, None, as_evaluated=True)
        rng = make_rng(3, "final")
        lengths = [len(run_episode(env, policy, rng).rewards) for _ in range(2)]
        assert evaluations.query("variant == 'max_steps=9' and agent == @agent").length.tolist() == lengths
        assert score == statistics.fmean(lengths)
    assert results["score/max_steps=9"].tolist() != results.score.tolist()


@pytest.mark.parametrize(
    ("env", "variants", "expected"),
    [
        (
            GYM_ENV,
            "[{kwargs:{reward:2}},{kwargs.reward:3,max_steps:2}]",
            {"kwargs.reward=2": 8, "kwargs.reward=3,max_steps=2": 6},
        ),
        (PLUGIN_ENV, "[{reward:0.5},{is_negated:true,length:7}]", {"reward=0.5": 2, "is_negated=true,length=7": -7}),
    ],
)
def test_variants_of_user_environments_keep_the_other_options(env, variants, expected, tmp_path):
    results = train_short_run(tmp_path, *env, f"eval.env_overrides={variants}", config_dir=PLUGINS_DIRECTORY)
    assert results.score[0] == 4
    assert {label: results[f"score/{label}"][0] for label in expected} == expected


@pytest.mark.parametrize(
    ("env", "variants", "message"),
    [
        ([], "[{max_step:9}]", r"has \{max_step:9\}: Unknown key 'env.max_step'. Did you mean 'env.max_steps'"),
        ([], "[{level:2-1}]", "env.level is an option of env=mario"),
        ([], "[{max_steps:9},{max_steps:0}]", r"has \{max_steps:0\}: env.max_steps=0: it should be greater"),
        ([], "[{max_steps:9},{max_steps:9.0}]", "repeats an earlier entry"),
        ([], "[{}]", "at least one option"),
        ([], "[{kind:maze}]", "cannot set kind"),
        ([], "[{env.max_steps:9}]", "without the prefix"),
        ([], "{max_steps:9}", "eval.env_overrides.*should be a list"),
        (["env=maze"], "[{layout:8x8}]", r"has layout=8x8.*shape \(64,\).*shape \(49,\)"),
        (["env=mario"], "[{level:9-1}]", "Unknown env.level '9-1'"),
        (GYM_ENV, "[{kwargs:{rewrd:2}}]", r"has kwargs.rewrd=2.*unexpected keyword argument 'rewrd'"),
        (GYM_ENV, "[{kwargs:{size:2}}]", r"shape \(2,\).*shape \(1,\)"),
        (PLUGIN_ENV, "[{rewrd:2}]", "unexpected keyword argument 'rewrd'"),
        (PLUGIN_ENV, "[{length:0}]", r"has length=0.*length=0 must be positive"),
        (PLUGIN_ENV, "[{is_negated:no}]", "is a boolean"),
    ],
)
def test_invalid_variant_is_rejected_before_anything_is_written(env, variants, message, tmp_path):
    with pytest.raises(grouplearn.UsageError, match=message):
        train_short_run(tmp_path / "outputs", *env, f"eval.env_overrides={variants}", config_dir=PLUGINS_DIRECTORY)
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize("budget", ["train.max_steps=null", "train.max_steps=100"])
def test_finished_run_is_reused_for_new_variants(budget, tmp_path):
    overrides = [*SHORT_RUN_OVERRIDES, budget, "workers=0", "keep_state=true"]
    run_cli_in_process(*overrides, f"output_dir={tmp_path / 'reused'}")
    output = run_cli_in_process(*overrides, CARTPOLE_VARIANTS, f"output_dir={tmp_path / 'reused'}")
    assert "1 extended" in output
    assert "reuse the training" in output
    assert "a16 on max_steps=9" in output
    reused = Path(output.partition("Run: ")[2].strip())
    expected = Path(train_short_run(tmp_path / "fresh", budget, CARTPOLE_VARIANTS).run_dir[0])
    assert read_run_contents(reused) == read_run_contents(expected)
    assert (reused / "variants.csv").read_text() == (expected / "variants.csv").read_text()


def test_edited_variant_log_is_detected(tmp_path):
    log_path = Path(train_short_run(tmp_path, CARTPOLE_VARIANTS).run_dir[0], "variants.csv")
    log_path.write_text(log_path.read_text().replace("max_steps=9", "max_steps=8"))
    with pytest.warns(UserWarning, match="variants.csv is missing or has changed"):
        assert grouplearn.load_results(tmp_path).empty


def test_run_is_stale_after_a_variant_data_file_changes(tmp_path):
    reward_file, scores = tmp_path / "reward.txt", []
    for reward in ("2", "5"):
        reward_file.write_text(reward)
        variants = f"eval.env_overrides=[{{reward_file:'{reward_file}'}}]"
        results = train_short_run(tmp_path / "outputs", *PLUGIN_ENV, variants, config_dir=PLUGINS_DIRECTORY)
        scores.append(results[f"score/reward_file={reward_file}"][0])
    assert scores == [8, 20]


def test_maze_variants_store_their_content_and_get_unique_labels(tmp_path):
    (tmp_path / "a.txt").write_text("...\n.#.\n...")
    (tmp_path / "b.txt").write_text("...\n##.\n...")
    variants = f"eval.env_overrides=[{{layout:'{tmp_path}/a.txt'}},{{layout:'{tmp_path}/b.txt'}}]"
    condition = compose_run_config("env=maze", f"env.layout={tmp_path}/a.txt", variants).condition
    assert condition.eval.env_overrides == ({"layout": ".../.#./..."}, {"layout": ".../##./..."})
    assert list_variant_labels(condition) == ["layout=own3x3 #1", "layout=own3x3 #2"]


def test_experiment_file_gives_one_list_or_sweeps_several(tmp_path):
    (tmp_path / "sweeps").mkdir()
    (tmp_path / "sweeps/one.yaml").write_text("- eval.env_overrides: [{max_steps: 9}, {max_steps: 200}]")
    (tmp_path / "sweeps/two.yaml").write_text("- eval.env_overrides: [[{max_steps: 9}], [{max_steps: 200}]]")
    config = compose_run_config("+experiment=one", "seed=0", config_dir=tmp_path)
    assert compute_condition_id(config.condition) == compute_condition_id(
        compose_run_config(CARTPOLE_VARIANTS).condition
    )
    assert compose_run_config(*config.overrides).condition == config.condition  # as a cluster job plans it again
    assert len(grouplearn.plan(["+experiment=two", "seed=0"], tmp_path)) == 2


def test_play_evaluates_a_saved_run_on_a_variant(tmp_path):
    run_directory = train_short_run(tmp_path, "env=maze", "train.episodes=1", "env.layout=7x7").run_dir[0]
    output = run_cli_in_process(run_directory, "--env", "layout=8x8", "--no-video", main=play_main, expect=2)
    assert "spaces must be equal" in output
    run_directory = train_short_run(tmp_path).run_dir[0]
    output = run_cli_in_process(run_directory, "--env", "max_steps=3", "--no-video", main=play_main)
    assert output.split()[-1] == "3.00"
