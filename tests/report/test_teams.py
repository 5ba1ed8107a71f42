"""Everything that reads runs of simultaneous agents: loaders, commands and the report."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import PLUGINS_DIRECTORY, combine_overrides, compose_run_config, run_cli_in_process, train_short_run
from PIL import Image
from safetensors.numpy import load_file
from scipy import stats

import grouplearn
from grouplearn.cli import play, status
from grouplearn.config.compose import Composer
from grouplearn.config.filters import parse_filter
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.data.methods import find_task_suite
from grouplearn.report.data.metric_logs import load_metric_logs
from grouplearn.report.data.task_results import group_by_task
from grouplearn.report.model import Table
from grouplearn.report.sections import summary
from grouplearn.report.sections.builder import build_report
from grouplearn.sweep.tuning import run_trial
from grouplearn.utils.errors import UsageError

CROWD = [
    *("env=pettingzoo", "env.id=team_envs.Crowd", "roster=a8", "replay.warmup=4", "learner.batch_size=4"),
    *("train.episodes=4", "eval.every=1", "device=cpu"),
]
CROWD_RETURNS = {"p0": 21, "p1": 81, "p2": 141, "team": 81}  # Crowd's rewards do not depend on the actions
TRUST_ARGUMENTS = ["--trust-code", "--config-dir", PLUGINS_DIRECTORY]
STORED_DIRECTORY = Path(__file__).parents[1] / "data/format4_simultaneous"


def train_team(output_directory, *overrides):
    return train_short_run(output_directory, *combine_overrides(CROWD, overrides), config_dir=PLUGINS_DIRECTORY)


def build_items(output_directory, *baseline):
    report = build_report(RunDataset(output_directory), parse_filter(baseline))
    items = [item for section in report.sections for item in section.items]
    tables = {item.name: item for item in items if isinstance(item, Table)}
    return tables, {item.name: item for item in items if not isinstance(item, Table)}


def list_comparisons(table):
    return [(row["Condition"], row["Against"]) for row in table.rows if row.get("Against")]


@pytest.fixture(scope="module")
def crowd_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("crowd")
    diagnostics = ["diagnostics=true", "diagnostics_every_steps=8"]
    variant = "eval.env_overrides=[{kwargs:{presence:[[0,1],[0,1],[0,1]]}}]"
    train_team(directory, "mixer=none,vdn", "agents.p1.learner.lr=0.01", *diagnostics, variant)
    return directory


def test_team_row_has_the_settings_that_its_agents_share(crowd_directory):
    results = grouplearn.load_results(crowd_directory)
    assert results.groupby(["mixer", "communication"]).size().to_dict() == {("none", "none"): 4, ("vdn", "none"): 4}
    rows = results[results.mixer == "vdn"].set_index("agent")
    assert rows.score.to_dict() == CROWD_RETURNS
    team = rows.loc["team"]
    assert (team["learner.batch_size"], team["agents.p1.learner.lr"], team["env.id"]) == (4, 0.01, "team_envs.Crowd")
    assert np.isnan(team["learner.lr"])


@pytest.mark.parametrize("override", ["mixer=none", "mixer=vdn", "parameter_sharing=true"])
def test_logs_and_results_count_the_same_updates(tmp_path, override):
    results = train_team(tmp_path, override)
    for load_log in (grouplearn.load_episodes, grouplearn.load_evaluations):
        assert load_log(tmp_path).total_updates.iloc[-1] == results.total_updates[0] > 0


def test_sweep_summary_and_status_show_the_team(crowd_directory, tmp_path, capsys):
    train_team(tmp_path)
    assert ["team", "1", "81.0"] in [line.split() for line in capsys.readouterr().out.splitlines()]
    output = run_cli_in_process(crowd_directory, "--where", "mixer=none", main=status.main)
    assert "mixer=none" in output
    assert "mixer=vdn" not in output
    assert "team 81.0, p0 21.0, p1 81.0, p2 141.0" in output


@pytest.mark.parametrize(
    ("expression", "condition_count"),
    [("mixer=vdn", 1), ("communication=none", 2), ("parameter_sharing=false", 2), ("sharing_groups=all", 2)],
)
def test_filters_match_team_settings(crowd_directory, expression, condition_count):
    assert len(RunDataset(crowd_directory, [expression]).conditions) == condition_count


def test_play_prints_each_agent_and_records_one_clip(tmp_path):
    results = train_team(tmp_path, "env.kwargs={actions:[multi,discrete],presence:[[0,1,2],[0,1]]}")
    output = run_cli_in_process(results.run_dir[0], *TRUST_ARGUMENTS, main=play.main)
    assert [line.split() for line in output.splitlines()[2:-1]] == [
        ["p0", "2", "6.00", "3.00"],
        ["p1", "2", "23.00", "2.00"],
        ["team", "2", "14.50", "3.00"],
    ]
    with Image.open(Path(results.run_dir[0], "play.gif")) as video:
        assert (video.width, video.n_frames) == (320, 4)
    output = run_cli_in_process(results.run_dir[0], "--agent", "p1", "--no-video", *TRUST_ARGUMENTS, main=play.main)
    assert [line.split()[0] for line in output.splitlines()[2:]] == ["p1"]


def test_tensorboard_has_one_value_per_agent_and_step(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    results = train_team(tmp_path, "tensorboard=true")
    (path,) = Path(results.run_dir[0], "tensorboard").iterdir()
    content, values = path.read_bytes(), {}
    while content:  # a record is an 8-byte length, a 4-byte checksum, an event and another checksum
        length = int.from_bytes(content[:8], "little")
        for value in Event.FromString(content[12 : 12 + length]).summary.value:
            values.setdefault(value.tag, []).append(value.simple_value)
        content = content[16 + length :]
    for agent, expected in CROWD_RETURNS.items():
        assert (values[f"train_return/{agent}"], values[f"final_return/{agent}"]) == ([expected] * 4, [expected])


@pytest.mark.parametrize(("settings", "expected"), [({}, 51), ({"trial.agent": "p0"}, 21)])
def test_trial_is_scored_by_the_team_by_default(tmp_path, settings, expected):
    settings = settings | {"env": "pettingzoo", "env.id": "team_envs.Crowd", "env.kwargs.actions": ["discrete"] * 2}
    settings |= {"train.episodes": 1, "eval.episodes": 1, "trial.seeds": 1, "workers": 0, "output_dir": str(tmp_path)}
    assert run_trial(settings, 0, Composer(str(PLUGINS_DIRECTORY))) == expected


def test_pretrained_weights_come_from_one_agent(tmp_path):
    source = train_team(tmp_path / "source", "communication=mean").run_dir[0]
    overrides = [f"agents.p0.weights={source}:p2", "agents.p0.frozen=true"]
    target = train_team(tmp_path / "target", "communication=mean", *overrides).run_dir[0]
    source_weights, target_weights = (load_file(f"{path}/weights.safetensors") for path in (source, target))
    keys = [key for key in target_weights if key.startswith("p0/")]
    assert keys
    assert all(np.array_equal(target_weights[key], source_weights[key.replace("p0/", "p2/")]) for key in keys)
    with pytest.raises(UsageError, match="does not match the network"):
        train_team(tmp_path / "target", *overrides)
    with pytest.raises(UsageError, match="is not one network"):
        compose_run_config(*CROWD, f"agents.p0.weights={source}:team", config_dir=PLUGINS_DIRECTORY)


def test_report_has_the_team_and_each_agent(crowd_directory):
    tables, figures = build_items(crowd_directory)
    assert list_comparisons(tables["summary"]) == [("vdn mixer", "no mixer")]
    assert [row["Score"].value for row in tables["summary"].rows] == [81, 81]
    agent_rows = tables["agents_crowd_code"].rows
    assert [(row["Agent"], row["Runs"], row["Score"].value) for row in agent_rows] == [
        (agent, 1, CROWD_RETURNS[agent]) for agent in ("p0", "p1", "p2") for _ in range(2)
    ]
    for panel in figures["agents_crowd_code"].build_panels().rows[0]:
        assert [line.label for line in panel.lines] == ["no mixer", "vdn mixer"]
        assert panel.lines[0].y == pytest.approx(CROWD_RETURNS[panel.title])
    assert [row["Score"].value for row in tables["variants_crowd_code"].rows] == [81, 81, 23, 23]
    assert {row["Condition id"] for row in agent_rows} == set(RunDataset(crowd_directory).conditions)
    assert list_comparisons(build_items(crowd_directory, "mixer=vdn")[0]["summary"]) == [("no mixer", "vdn mixer")]
    with pytest.raises(UsageError, match="does not apply to simultaneous agents"):
        build_items(crowd_directory, "agent=p0")


def test_metrics_of_agents_stay_separate(crowd_directory):
    (condition,) = RunDataset(crowd_directory, ["mixer=none"]).conditions.values()
    means = grouplearn.load_metrics(condition.first_run.path).groupby(["metric", "agent"]).value.mean().dropna()
    logs = load_metric_logs(condition)
    assert len(means) > 3
    for (metric, agent), expected in means.items():
        assert logs[f"{metric}/{agent}"]["team"].sample == pytest.approx([expected])


def test_agents_are_compared_with_themselves_across_seeds(tmp_path):
    overrides = ["env.id=team_envs.HiddenAnswer", "roster=a8,a8_a16", "sharing=shared,private", "seed=range(3)"]
    results = train_team(tmp_path, *overrides, "eval.episodes=20", "eval.every=0")
    tables, figures = build_items(tmp_path)
    assert list_comparisons(tables["summary"]) == [
        (f"{roster}, shared memory", f"{roster}, private memory") for roster in ("2xa8", "a8_a16")
    ]
    assert list_comparisons(tables["teammates_hiddenanswer_code"]) == [
        (f"a8_a16, {sharing} memory", f"2xa8, {sharing} memory") for sharing in ("private", "shared")
    ]
    scores = results[results.agent == "first"].groupby(["roster", "sharing"]).score
    row = tables["teammates_hiddenanswer_code"].rows[1]
    expected = stats.ttest_ind(*(scores.get_group((name, "shared")) for name in ("a8_a16", "2xa8")), equal_var=False)
    assert (row["Agent"], row["Runs"], row["p (Welch)"]) == ("first", 3, pytest.approx(expected.pvalue))
    assert [row["Agent"] for row in tables["overestimation_hiddenanswer_code"].rows] == ["first", "second"] * 4
    # Without periodic evaluations, an agent's curve is its own training return.
    panel = figures["agents_hiddenanswer_code"].build_panels().rows[0][0]
    assert (panel.y_label, len(panel.lines)) == ("Training episode return", 4)


def test_team_sizes_are_separate_tasks_with_common_methods(tmp_path):
    actions = "env.kwargs.actions=[discrete,discrete],[discrete,discrete,discrete]"
    train_team(tmp_path, actions, "roster=a4,a8", "sharing=private,shared", "train.episodes=1")
    tasks = summary.select_study_tasks(group_by_task(RunDataset(tmp_path).conditions.values(), {}), set())
    assert len(tasks) == 2
    assert find_task_suite(tasks).baselines == {
        f"all {size}, shared memory": f"all {size}, private memory" for size in ("a4", "a8")
    }


def test_joint_voters_are_compared_with_plain_voters_and_dqn(tmp_path):
    overrides = ["protocol=cs_dqn", "train.episodes=2", "device=cpu"]
    train_short_run(tmp_path, *overrides, "sharing=shared,class_specific")
    train_short_run(tmp_path, *overrides, "sharing=class_specific", "mixer=vdn")
    table = build_items(tmp_path)[0]["voters"]
    assert [row["Verdict"] for row in table.rows[:2]] == ["baseline: CS-DQN", "baseline: DQN"]
    assert table.rows[1]["Condition"].startswith("a24 without voters")
    assert [(label.endswith("vdn mixer"), name) for label, name in list_comparisons(table)] == [
        (True, "CS-DQN"),
        (True, "DQN"),
    ]


@pytest.mark.filterwarnings("ignore:Excluded", "ignore:Some of these runs", "ignore:These runs mix")
def test_stored_team_loads_and_extends(tmp_path, capsys):
    output_directory = Path(shutil.copytree(STORED_DIRECTORY, tmp_path / "stored"))
    results = grouplearn.load_results(output_directory)
    assert results.agent.tolist() == ["first", "second", "team"]
    assert (set(results.mixer), set(results.communication)) == ({"qmix"}, {"mean"})
    observations = dict.fromkeys(("first", "second"), np.eye(3)[0])
    assert grouplearn.load_policy(results.run_dir[0])(observations).keys() == observations.keys()
    assert build_items(output_directory)[0]["summary"].rows[0]["Score"].value == results.score[2]
    overrides = [*RunDataset(output_directory).conditions.popitem()[1].first_run.metadata["overrides"], "reuse=any"]
    overrides += ["learner.gamma=0.99", "train.episodes=12"]  # the stored run's discount factor
    extended = train_short_run(output_directory, *overrides, config_dir=PLUGINS_DIRECTORY)
    assert "1 extended" in capsys.readouterr().out
    stored_log, extended_log = (pd.read_csv(f"{run.run_dir[0]}/episodes.csv") for run in (results, extended))
    pd.testing.assert_frame_equal(extended_log[: len(stored_log)], stored_log)
    assert extended_log.updates_first.diff()[len(stored_log) :].tolist() == [2] * (12 - len(stored_log))
