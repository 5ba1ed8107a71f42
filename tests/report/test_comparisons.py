"""Pooling of identical agents, the tests behind p-values, and the conditions for a verdict."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import PLUGINS_DIRECTORY, run_cli_in_process, train_short_run
from scipy import stats

import grouplearn
from grouplearn.report import comparisons, significance
from grouplearn.report.__main__ import main as run_report
from grouplearn.report.data import budget_matching
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.data.methods import TaskSuite
from grouplearn.report.data.scales import ScoreScale
from grouplearn.report.data.task_results import group_by_task
from grouplearn.report.model import Table
from grouplearn.report.plots import shared_axes
from grouplearn.report.sections import equal_budgets, multi_task, multi_task_points, summary
from grouplearn.store import integrity
from grouplearn.utils.atomic_io import read_json

GROUP_SCORES = 100 + 10 * stats.zscore(np.arange(5.0), ddof=1)


def read_table(output_directory, name):
    return pd.read_csv(output_directory / "report" / f"{name}.csv")


def load_task(output_directory):
    (task,) = group_by_task(RunDataset(output_directory).conditions.values(), {})
    return task


@pytest.mark.parametrize(
    ("overrides", "expected_sets"),
    [
        ("selector=random", [["a4", "a4_2", "a4_3"]]),
        ("selector=performance", [["a4", "a4_2", "a4_3"]]),
        ("selector=round_robin", [["a4", "a4_2", "a4_3"]]),
        ("selector=fixed", [["a4"], ["a4_2", "a4_3"]]),
        ("selector=fixed selector.agent=1", [["a4", "a4_3"], ["a4_2"]]),
        ("sharing=delayed", [["a4"], ["a4_2"], ["a4_3"]]),
        ("epsilon=by_steps", [["a4"], ["a4_2"], ["a4_3"]]),
    ],
)
def test_only_exchangeable_agents_are_pooled(tmp_path, overrides, expected_sets):
    train_short_run(tmp_path, "roster=a4_a4_a4", "train.episodes=2", *overrides.split(), config_dir=PLUGINS_DIRECTORY)
    assert list(load_task(tmp_path).conditions[0].agent_groups.values()) == expected_sets


def test_non_acting_agent_has_a_separate_row_and_baseline(tmp_path):
    results = train_short_run(tmp_path, "roster=a4_a4", "selector=fixed,random")
    run_report([str(tmp_path), "--tables-only"])
    rows = read_table(tmp_path, "summary").query("condition.str.contains('fixed')")
    expected_scores = results.query("selector == 'fixed'").set_index("agent").score.to_dict()
    assert rows.set_index("agent").score.to_dict() == expected_scores
    assert rows.against.str.contains("random").all()


@pytest.fixture(scope="module")
def paper_runs(tmp_path_factory):
    """Five seeds of two of the paper's conditions, with scores that are significant alone but not among 11 claims."""
    output_directory = tmp_path_factory.mktemp("paper_runs")
    overrides = ["roster=a16,a64_a16", "seed=range(5)", "workers=0", f"output_dir={output_directory}"]
    for run in grouplearn.run(overrides).query("agent == 'a16'").itertuples():
        result = read_json(Path(run.run_dir) / "result.json")
        result["agents"][-1]["score"] = GROUP_SCORES[run.seed] - (20 if run.roster == "a16" else 0)
        integrity.write_result(Path(run.run_dir), result)
    return output_directory, run_cli_in_process(output_directory, "--tables-only", main=run_report)


def test_every_p_value_names_its_test(paper_runs):
    output_directory, terminal_output = paper_runs
    names = [path.stem for path in output_directory.glob("report/*.csv") if "p_holm" in pd.read_csv(path)]
    assert {"summary", "comparisons_cartpole_code", "equal_cartpole_code", "verdict_claims"} <= set(names)
    for name in names:
        assert read_table(output_directory, name).dropna(subset="p_holm").p_test.str.startswith("widened Welch").all()
        for suffix in ("md", "tex"):
            assert "is the widened Welch test" in (output_directory / f"report/{name}.{suffix}").read_text("utf-8")
    assert "is the widened Welch test" in terminal_output
    assert "is the widened Welch test" in (output_directory / "report/index.html").read_text("utf-8")
    assert "required_seeds" in read_table(output_directory, "comparisons_cartpole_code")


def test_standard_welch_p_is_reported_with_the_widened_p():
    capped, spread = np.array([200, 200, 200, 190, 170.0]), np.array([60, 100, 120, 150, 170.0])
    (row,) = comparisons.build_effect_size_rows([({}, capped, spread)])
    assert row["p (Welch)"] == pytest.approx(stats.ttest_ind(capped, spread, equal_var=False).pvalue)
    assert row["p (Welch)"] < 0.05 < row["p"] == row["p (Holm)"]


def test_probability_of_improvement_counts_ties_as_half():
    scores, baseline_scores = np.array([1.0, 2, 2, 5]), np.array([0.0, 2, 3])
    row, single_seed_row = comparisons.build_effect_size_rows(
        [({}, scores, baseline_scores), ({}, scores, baseline_scores[:1])]
    )
    assert row["P(better)"] == pytest.approx(stats.mannwhitneyu(scores, baseline_scores).statistic / 12)
    assert single_seed_row["P(better)"] is None


def test_equal_budget_verdicts_are_printed_on_the_terminal(paper_runs):
    output_directory, terminal_output = paper_runs
    expected_verdicts = read_table(output_directory, "equal_cartpole_code").verdict.tolist()
    lines = terminal_output.partition("At equal steps, updates and processor time: cartpole")[2].splitlines()
    assert [line.rpartition("  ")[2] for line in lines[4:7]] == expected_verdicts


def test_tables_that_disagree_explain_the_difference(paper_runs):
    output_directory, terminal_output = paper_runs
    assert read_table(output_directory, "summary").verdict.tolist()[1] == "better"
    assert read_table(output_directory, "verdict_claims").verdict[0] == "undecided"
    summary_text, claims_text = (
        (output_directory / f"report/{name}.md").read_text("utf-8") for name in ("summary", "verdict_claims")
    )
    assert "“a16 with a64” is significant here but not in “The verdict on each claim”, where Holm's" in summary_text
    assert "over 11 tests (here 1) and the test is the widened Welch test with the smallest sample's" in summary_text
    assert "“Agent16 gains in a group” is not significant here but is in “Scores after training" in claims_text
    assert "Tables differ on the same runs" in terminal_output


def test_only_a_comparison_with_different_outcomes_is_explained():
    borderline, clear, null = (({}, GROUP_SCORES + shift, GROUP_SCORES) for shift in (17, 90, 1))
    alone = Table("alone", "Alone", comparisons.build_effect_size_rows([borderline, clear]))
    among_many = Table("many", "Many", comparisons.build_effect_size_rows([borderline, clear, *[null] * 5]))
    significance.explain_disagreements([alone, among_many])
    assert [warning.count("the difference of") for warning in alone.warnings + among_many.warnings] == [1, 1]
    assert "17.0" in alone.warnings[0]


@pytest.mark.parametrize(("min_length", "expected_verdict"), [(1000, "no verdict"), (6000, "better")])
def test_small_equal_budget_gives_no_verdict(paper_runs, monkeypatch, min_length, expected_verdict):
    def make_curves(series, axis):
        is_solo = len(series.condition.agent_groups) == 1
        lengths = [min_length, 7000, 7000, 7000, 7000] if is_solo else [20_000] * 5
        scores = GROUP_SCORES + (0 if is_solo else 100)
        return [
            budget_matching.RunCurve(np.array([0.0, x]), np.full(2, y)) for x, y in zip(lengths, scores, strict=True)
        ]

    monkeypatch.setattr(budget_matching, "compute_greedy_curves", make_curves)
    task = load_task(paper_runs[0])
    ((series, baseline),) = task.baseline_pairs.items()
    suite = TaskSuite([task] * 2, {"solo": [baseline] * 2, "group": [series] * 2})
    across_tasks = multi_task.build_comparison_table(
        "", "", suite, [multi_task_points.build_equal_budget_point("env_steps", suite, [ScoreScale(0, 1)] * 2)], ""
    )
    one_task = equal_budgets.build_equal_budget_table(task)
    solo_fraction, group_fraction = min_length / (5600 + min_length / 5), min_length / 20_000
    assert one_task.rows[0]["Training used"] == f"{group_fraction:.0%} and {solo_fraction:.0%}"
    assert [row["Training fraction"] for row in across_tasks.rows] == pytest.approx([solo_fraction, group_fraction])
    for table in (one_task, across_tasks):
        assert table.rows[-1]["Verdict"] == expected_verdict
        assert (budget_matching.SMALL_BUDGET_WARNING in table.warnings) == (expected_verdict == "no verdict")


@pytest.mark.parametrize("touched_index", [0, 1])
def test_modification_times_do_not_choose_between_runs_of_one_seed(tmp_path, touched_index):
    current_run = Path(train_short_run(tmp_path, "roster=a4").run_dir[0])
    other_run = Path(shutil.copytree(current_run, current_run.with_name("seed0-0123456789")))
    (other_run / "run.json").write_text(json.dumps(read_json(other_run / "run.json") | {"fingerprint": "0123456789"}))
    integrity.write_result(other_run, read_json(other_run / "result.json"))
    os.utime([current_run, other_run][touched_index], (2**31, 2**31))
    dataset = RunDataset(tmp_path, all_fingerprints=True)
    assert [run.path for condition in dataset.conditions.values() for run in condition.finished_runs] == [current_run]
    assert any("has a later run" in warning for warning in dataset.warnings)


def test_bands_of_episode_lengths_stay_within_the_possible_lengths(paper_runs):
    bands = np.array([line.band for line in shared_axes.build_learning_panel(load_task(paper_runs[0])).lines])
    assert (bands.min(), bands.max()) == (1, 200)


@pytest.mark.parametrize(("roster", "expected_verdict"), [("a64_a16", "undecided"), ("a16", "better")])
def test_no_verdict_favors_a_condition_with_failed_seeds(paper_runs, tmp_path, roster, expected_verdict):
    shutil.copytree(paper_runs[0] / "runs", tmp_path / "runs")
    run_directory = next(tmp_path.glob(f"runs/cartpole-code-{roster}-*/seed0-*"))
    failed_run = run_directory.with_name(run_directory.name.replace("seed0", "seed5"))
    failed_run.mkdir()
    (failed_run / "error.txt").write_text("It diverged.")
    assert summary.build_summary_table([load_task(tmp_path)]).rows[1]["Verdict"] == expected_verdict


def test_gpu_runs_are_not_compared_at_equal_processor_time(paper_runs):
    task = load_task(paper_runs[0])
    task.conditions[0].finished_runs[0].metadata["device"] = "cuda"
    table = equal_budgets.build_equal_budget_table(task)
    assert [row["At equal"] for row in table.rows] == ["steps", "updates"]
    assert "some runs used a GPU" in table.warnings[0]


def test_study_without_the_papers_runs_writes_no_verdict_files(tmp_path):
    train_short_run(tmp_path, "roster=a4")
    (tmp_path / "scales.csv").write_text("task,low,high\ncartpole,0,1")
    output = run_cli_in_process(tmp_path, "--tables-only", "--scale", tmp_path / "scales.csv", main=run_report)
    assert not list(tmp_path.glob("report/verdict*"))
    assert not [path for path in tmp_path.glob("report/*.md") if "not run" in path.read_text("utf-8")]
    assert "--scale is not used" in output
