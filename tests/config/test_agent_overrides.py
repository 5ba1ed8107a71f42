"""Per-agent settings and algorithms, and the errors that plug-ins raise."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from conftest import (
    PLUGINS_DIRECTORY,
    REPOSITORY_ROOT,
    compose_run_config,
    make_trainer,
    read_run_contents,
    run_cli,
    run_cli_in_process,
    train_short_run,
)
from scipy import special

import grouplearn
from grouplearn import UsageError
from grouplearn.config.identity import compute_condition_id
from grouplearn.report.__main__ import main as run_report

EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples/my_lab"


def compute_id(overrides):
    return compute_condition_id(compose_run_config(*overrides.split()).condition)


def read_weights(run_directory, agent):
    return {
        key: value
        for key, value in read_run_contents(run_directory).items()
        if key.startswith(f"weights.safetensors/{agent}/")
    }


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("", "agents.a16.learner.lr=1e-4 agents.a64.frozen=false agents.a16.epsilon=standard"),
        ("agents.a16.learner.lr=1e-3", "learner.lr=1e-3 agents.a64.learner.lr=1e-4"),
        ("agents.a16.learner.lr=1e-3", "learner.lr=0.5 agents.a64.learner.lr=1e-4 agents.a16={learner:{lr:1e-3}}"),
        ("agents.a16.epsilon=half", "agents.a16.epsilon.alpha=0.5"),
        ("roster=a16 learner.n_step=3", "roster=a16 agents.a16.learner.n_step=3"),
        ("", "agents.a16.replay.alpha=0.1 agents.a16.learner.tau=0.5"),
        ("agents.a64.frozen=true", "agents.a64.frozen=true agents.a64.learner.lr=0.5 agents.a64.replay.capacity=7"),
        ("protocol=cs_dqn learner.double=true", "protocol=cs_dqn agents.a24.learner.double=true"),
        (
            "env=maze sharing=class_specific learner.lr=0.1",
            "env=maze sharing=class_specific agents.team.learner.lr=0.1",
        ),
    ],
)
def test_equivalent_conditions_have_the_same_id(first, second):
    assert compute_id(first) == compute_id(second)


def test_condition_id_depends_on_which_agent_has_a_setting():
    keys = "learner.lr=0.1 learner.gamma=0.5 replay.prioritized=true epsilon.floor=0.1 network.activation=prelu"
    variants = [f"{prefix}{key}" for key in keys.split() for prefix in ("", "agents.a64.", "agents.a16.")]
    variants += ["", "agents.a64.frozen=true", "agents.a16.frozen=true"]
    assert len(set(map(compute_id, variants))) == len(variants)


@pytest.mark.parametrize(
    "key",
    """learner.lr=0.01 learner.gamma=0.5 learner.n_step=3 learner.double=false learner.dueling=true learner.batch_size=8
    learner.update_every=3 learner.target=polyak learner.optimizer=rmsprop replay.prioritized=true replay.warmup=60
    replay.capacity=40 network.activation=prelu network.init=torch""".split(),  # noqa: SIM905
)
def test_per_agent_setting_acts_like_a_global_one_on_that_agent_only(tmp_path, key):
    """With epsilon.floor=1 every action is random, so all three runs learn from the same transitions."""
    overrides = ["roster=a16_a8", "epsilon.floor=1"]
    default_run, global_run, per_agent_run = (
        train_short_run(tmp_path, *overrides, *extra_overrides).run_dir[0]
        for extra_overrides in ([], [key], [f"agents.a8.{key}"])
    )
    assert read_weights(per_agent_run, "a8") == read_weights(global_run, "a8") != read_weights(default_run, "a8")
    assert read_weights(per_agent_run, "a16") == read_weights(default_run, "a16")


def test_agents_with_different_n_step_share_the_frame_store(tmp_path):
    overrides = ["env=gym", "env.id=toy_plugins:BrightSide-v0", "roster=a8_a4", "epsilon.floor=1", "replay.warmup=20"]
    overrides += ["replay.capacity=30", "learner.batch_size=4", "device=cpu"]
    global_run, per_agent_run = (
        train_short_run(tmp_path, *overrides, f"{prefix}learner.n_step=4", config_dir=PLUGINS_DIRECTORY).run_dir[0]
        for prefix in ("", "agents.a4.")
    )
    assert read_weights(per_agent_run, "a4") == read_weights(global_run, "a4")
    trainer = make_trainer(*overrides, "agents.a4.learner.n_step=4", config_dir=PLUGINS_DIRECTORY)
    for _ in range(8):
        trainer.run_training_episode()
    assert len(trainer.group.replay_groups[0].frames.state()["references"]) < 30 + 20


def test_per_agent_epsilon_schedule_applies(tmp_path):
    train_short_run(
        tmp_path,
        "selector=round_robin",
        "epsilon.floor=0.25",
        "agents.a16.epsilon=linear",
        "agents.a16.epsilon.steps=100",
    )
    episodes = grouplearn.load_episodes(tmp_path)
    large, small = episodes[episodes.agent == "a64"], episodes[episodes.agent == "a16"]
    np.testing.assert_allclose(large.epsilon, np.minimum(1, 0.25 + 0.9 / large.episode))
    np.testing.assert_allclose(small.epsilon, np.interp(small.env_steps - 1, [0, 100], [1, 0.05]))
    assert grouplearn.load_results(tmp_path).epsilon.tolist() == ["standard", "linear"]


def test_per_agent_keys_load_from_files_and_are_ignored_for_absent_agents(tmp_path):
    (tmp_path / "sweeps").mkdir()
    (tmp_path / "sweeps/per_agent.yaml").write_text(
        "- {roster: [a64, a16, a64_a16], agents.a16.learner.lr: [0.1, 0.2], seed: 0}"
    )
    assert len(grouplearn.plan(["+experiment=per_agent"], tmp_path)) == 5
    (tmp_path / "user").mkdir()
    (tmp_path / "user/quick.yaml").write_text("# @package _global_\nagents: {a16: {learner: {lr: 0.1, gamma: 0.5}}}")
    from_file = compose_run_config("+user=quick", "agents.a16.learner.gamma=0.9", config_dir=tmp_path)
    assert compute_condition_id(from_file.condition) == compute_id("agents.a16.learner.lr=0.1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    {
        "agents.a17.learner.lr=0.1": "Unknown agent 'a17'. Did you mean 'a16'",
        "agents.a16.learner.lrr=0.1": "agents.a16: Unknown key 'learner.lrr'",
        "agents.a16.learner.lr=-1": "agents.a16: learner.lr=-1",
        "agents.a16.train.episodes=5": "cannot be set per agent",
        "agents.a16=5": "is a section",
        "agents=5": "is a section",
        "agents.a16.frozen=maybe": "true or false",
        "agents.a16.epsilon=halv": "Did you mean 'half'",
        "agents.a16.replay.warmup=20000": "For a16: replay.warmup=20000",
        "frozen=true": "a per-agent key",
        "agents.a16.algorithm._target_=toy_plugins.FaultySchedule": "subclass of grouplearn",
        "sharing._target_=toy_plugins.UnindexedSamplers agents.a16.replay.prioritized=true": (
            "must pass the index of each sampler's learner"
        ),
    }.items(),
)
def test_invalid_per_agent_key_is_rejected_before_any_output(tmp_path, overrides, message):
    with pytest.raises(UsageError, match=message):
        train_short_run(tmp_path / "out", *overrides.split(), config_dir=PLUGINS_DIRECTORY)
    assert not (tmp_path / "out").exists()


def build_report_table(output_directory, name, *flags):
    """Write the report tables for `output_directory` with `flags`, and return the table `name`."""
    run_report([str(output_directory), "--tables-only", *flags])
    return pd.read_csv(output_directory / f"report/{name}_cartpole_code.csv")


def test_results_and_report_show_a_per_agent_sweep(tmp_path):
    agent_overrides = [
        "agents.a16.learner.lr=1e-4,1e-3",
        "agents.a16.replay.prioritized=true",
        "agents.a64.learner.dueling=true",
    ]
    results = train_short_run(tmp_path, *agent_overrides)
    assert results["agents.a16.learner.lr"].tolist() == [1e-4, 1e-4, 1e-3, 1e-3]
    assert results["learner.lr"].tolist() == [1e-4, 1e-4, 1e-4, 1e-3]
    assert results["replay.prioritized"].tolist() == [False, True] * 2

    scores = build_report_table(tmp_path, "scores")
    assert [column for column in scores if column.startswith("agents.")] == ["agents.a16.learner.lr"]
    assert scores["learner.dueling"].tolist() == [True, False] * 2
    assert build_report_table(tmp_path, "comparisons").baseline.tolist() == results.score[:2].tolist()
    explicit_comparisons = build_report_table(tmp_path, "comparisons", "--baseline=agents.a16.learner.lr=1e-3")
    assert explicit_comparisons.baseline.tolist() == results.score[2:].tolist()
    assert (
        build_report_table(tmp_path, "scores", "--where=agents.a16.learner.lr=1e-4")["mean"].tolist()
        == results.score[:2].tolist()
    )

    solo_scores = train_short_run(tmp_path, "roster=a64,a16", *agent_overrides).score.tolist()
    comparisons = build_report_table(tmp_path, "comparisons")
    assert comparisons.baseline.tolist() == [solo_scores[0], solo_scores[1], solo_scores[0], solo_scores[2]]


def test_explicit_baseline_is_selected_per_agent(tmp_path):
    train_short_run(tmp_path, "roster=a16_a8,a16,a8", "agents.a8.learner.lr=1e-4,1e-3", "epsilon=standard,half")

    def read_baselines(*flags):
        rows = build_report_table(tmp_path, "comparisons", *flags).set_index(
            ["roster", "agent", "agents.a8.learner.lr", "epsilon"]
        )
        return rows.against.to_dict()

    solo_baselines = read_baselines("--baseline=roster=a16,a8")
    assert len(solo_baselines) == 8
    for (_, agent, lr, epsilon), baseline in solo_baselines.items():
        assert baseline == (f"a8, {epsilon} ε, a8's learning rate {lr}" if agent == "a8" else f"a16, {epsilon} ε")
    for flag in "learner.lr=1e-4", "agents.a8.learner.lr=1e-4":
        low_lr_baselines = read_baselines(f"--baseline={flag}")
        assert {key[:2] for key in low_lr_baselines} >= {("a16_a8", "a8"), ("a8", "a8")}
        for (roster, _, _, epsilon), baseline in low_lr_baselines.items():
            assert baseline == f"{roster}, {epsilon} ε, a8's learning rate 0.0001"
    for (roster, _, lr, _), baseline in read_baselines("--baseline=agents.a16.epsilon=standard").items():
        assert baseline == (f"a16_a8, standard ε, a8's learning rate {lr}" if roster == "a16_a8" else "a16, standard ε")
    assert (
        len(build_report_table(tmp_path, "comparisons", "--where=agents.a8.learner.lr=1e-3")) == 4
    )  # includes solo a16

    build_report_table(tmp_path, "comparisons", "--where=roster=a16_a8,a8")
    assert "leaves out 4 of" in (tmp_path / "report/comparisons_cartpole_code.md").read_text(encoding="utf-8")


def test_frozen_agent_without_weights_is_reported_as_never_updated(tmp_path):
    train_short_run(tmp_path, "agents.a64.frozen=true")
    assert build_report_table(tmp_path, "scores").never_updated[0] == "1 of 1"


def test_same_size_agents_with_different_settings_are_not_averaged(tmp_path):
    train_short_run(tmp_path, "roster=a8_a8", "agents.a8_2.learner.double=true,false")
    assert build_report_table(tmp_path, "scores").agent.tolist() == ["a8", "a8_2", "a8"]


@pytest.mark.parametrize(
    "hydra_overrides",
    [
        ["hydra/launcher=joblib", "roster=a16,a8", "agents.a16.learner.lr=0.003"],
        [
            "hydra/sweeper=optuna",
            "hydra.sweeper.n_trials=1",
            "hydra.sweeper.n_jobs=1",
            "trial.seeds=1",
            "trial.agent=a16",
        ],
    ],
    ids=["launcher", "search"],
)
def test_per_agent_keys_pass_through_hydra(tmp_path, hydra_overrides):
    agent_overrides = ["agents.a16.epsilon=half", "agents.a16.epsilon.floor=0.2"]
    search_space = ["agents.a16.learner.lr=interval(0.002,0.004)"] if "optuna" in hydra_overrides[0] else []
    command = [*hydra_overrides, *agent_overrides, *search_space, "train.episodes=3", f"output_dir={tmp_path}"]
    if search_space:
        run_cli_in_process(*command, "workers=0")
    else:
        run_cli(*command)
    small = grouplearn.load_results(tmp_path).query("agent == 'a16'").iloc[0]
    assert (small.epsilon, small["epsilon.floor"]) == ("half", 0.2)
    assert 0.002 <= small["learner.lr"] <= 0.004


def test_plugin_algorithm_trains_alongside_a_compiled_agent(tmp_path):
    overrides = ["epsilon.floor=1", "device=cpu"]
    built_in = train_short_run(tmp_path, *overrides).run_dir[0]
    mixed = train_short_run(
        tmp_path, *overrides, "agents.a16.algorithm._target_=algorithms.DQNSubclass", config_dir=PLUGINS_DIRECTORY
    )
    assert set(mixed.backend) == {"compiled"}
    assert read_weights(mixed.run_dir[0], "a64") == read_weights(built_in, "a64")
    assert read_weights(mixed.run_dir[0], "a16") == read_weights(built_in, "a16")  # it overrides no method
    assert grouplearn.load_policy(mixed.run_dir[0], "a16")(np.zeros(4)) in (0, 1)  # without the plug-in's code
    with pytest.raises(grouplearn.SweepError, match="one number for each sample"):
        train_short_run(
            tmp_path, *overrides, "algorithm._target_=algorithms.ColumnTargets", config_dir=PLUGINS_DIRECTORY
        )


def test_example_algorithm_computes_munchausen_td_targets():
    trainer = make_trainer(
        "agents.a16.algorithm=munchausen", "device=cpu", "replay.warmup=9000", config_dir=EXAMPLE_DIRECTORY
    )
    trainer.run_training_episode()
    agent = trainer.group.agents[1]
    (learner,), (sampler,), (batch,) = agent.learners, agent.samplers, agent.batches
    sampler.sample(batch.rows)
    q, next_q = (
        np.array([learner.compute_q_values(observation).copy() for observation in observations], float)
        for observations in (batch.obs, batch.next_obs)
    )
    action_indices, next_policy = (range(32), batch.action.astype(int)), special.softmax(next_q / 0.03, axis=1)
    bonus = np.clip(0.03 * special.log_softmax(q / 0.03, axis=1)[action_indices], -1, 0)
    td_targets = (
        batch.reward + 0.9 * bonus + batch.discount * (next_policy * (next_q - 0.03 * np.log(next_policy))).sum(1)
    )
    learner.compute_td_errors(batch)
    np.testing.assert_allclose(learner.get_td_errors(), td_targets - q[action_indices], atol=1e-5)


FAULTY_SOURCE_BY_PHASE = {
    "import": "x = 1\nraise KeyError('oops')\n",
    "syntax": "x = 1\ndef oops(:\n",
    "build": "class Choose:\n    def __init__(self): raise KeyError('oops')\n",
    "run": "def Choose(progress, rng):\n    return {}['oops'] if progress.episode else 0\n",
}


@pytest.mark.parametrize("phase", FAULTY_SOURCE_BY_PHASE)
def test_plugin_error_names_its_file_and_line(tmp_path, phase):
    (tmp_path / "faulty.py").write_text(FAULTY_SOURCE_BY_PHASE[phase])
    command = ["selector._target_=faulty.Choose", f"--config-dir={tmp_path}", f"output_dir={tmp_path}"]
    output = run_cli(*command, expect=1 if phase == "run" else 2)
    assert f"{tmp_path / 'faulty.py'}, line 2" in output
    assert "Traceback" not in output


@pytest.mark.parametrize("phase", ["build", "run"])
def test_plugin_error_reaches_the_debugger_with_zero_workers(tmp_path, phase):
    (tmp_path / "faulty.py").write_text(FAULTY_SOURCE_BY_PHASE[phase])
    command = ["selector._target_=faulty.Choose", f"--config-dir={tmp_path}", f"output_dir={tmp_path}", "workers=0"]
    debugger = [sys.executable, "-m", "pdb", "-c", "continue", "-m", "grouplearn"]
    process = subprocess.run([*debugger, *command], input="", capture_output=True, text=True, timeout=100)
    assert f"> {tmp_path / 'faulty.py'}(2)" in process.stdout


@pytest.mark.parametrize(
    ("file", "text", "choice"),
    [
        ("sweeps/typo.yaml", "- {agents.a61.learner.lr: 0.1}", "+experiment=typo"),
        ("sweeps/typo.yaml", "- {agents: {a61: {learner: {lr: 0.1}}}}", "+experiment=typo"),
        ("lab/typo.yaml", "# @package _global_\nagents: {a61: {learner: {lr: 0.1}}}", "+lab=typo"),
    ],
)
def test_unknown_agent_in_a_config_file_is_reported(tmp_path, caplog, file, text, choice):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text(text)
    with pytest.raises(UsageError, match="Unknown agent 'a61'"):
        compose_run_config(choice, config_dir=tmp_path)
    assert compose_run_config(choice, "roster=a16", "seed=0", config_dir=tmp_path).condition.agent_names == ["a16"]
    assert "No condition has the agent a61" in caplog.text


def test_run_rejects_a_sweeper_that_a_config_file_selects(tmp_path):
    (tmp_path / "experiment").mkdir()
    text = "# @package _global_\ndefaults:\n  - override /hydra/sweeper: optuna\n"
    (tmp_path / "experiment/search.yaml").write_text(text)
    with pytest.raises(grouplearn.UsageError, match="hydra/sweeper=optuna"):
        train_short_run(tmp_path / "out", "+experiment=search", config_dir=tmp_path)
