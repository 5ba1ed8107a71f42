"""The report on a user's study: its summary, equal budgets, and comparisons across tasks."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import run_cli_in_process, train_short_run
from scipy import stats

import grouplearn
from grouplearn.report import comparisons, table_formats
from grouplearn.report.__main__ import main as run_report
from grouplearn.report.data import budget_matching, curves
from grouplearn.report.data.budget_matching import RunCurve
from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.data.methods import find_task_suite
from grouplearn.report.data.scales import estimate_scale, read_scales
from grouplearn.report.data.task_results import group_by_task, split_by_env_options
from grouplearn.report.model import IntervalPlot, IntervalRow, Line, LinePlot, Table
from grouplearn.report.plots import panels, shared_axes
from grouplearn.report.plots.layout import build_grid_figure
from grouplearn.report.sections.builder import build_report
from grouplearn.report.stats.estimates import Estimate, estimate_difference, estimate_mean

STEP_OVERRIDES = ["train.episodes=null", "eval.every=0", "eval.every_steps=40", "replay.warmup=33", "eval.episodes=1"]
# Two tasks that differ in widths, learning rate, budget and seed count: (small width, large width, overrides).
TASKS = {
    "cartpole": (4, 8, ["train.max_steps=400", "seed=range(6)", "learner.lr=2e-4"]),
    "CartPole-v1": (3, 6, ["env=gym", "env.id=CartPole-v1", "train.max_steps=300", "seed=range(3)"]),
}
SCALES = {"cartpole": (5, 50), "CartPole-v1": (0, 20)}
COST_AXES = {"steps": "env_steps", "updates": "total_updates", "processor time": "cpu_seconds"}


def train_roster(output_directory, task, names, *overrides):
    small_width, large_width, task_overrides = TASKS[task]
    widths = ",".join(str({"small": small_width, "large": large_width}[name]) for name in names.split(","))
    roster_overrides = [f"roster.names=[{names}]", f"roster.widths=[{widths}]"]
    train_short_run(output_directory, *STEP_OVERRIDES, *task_overrides, *roster_overrides, *overrides)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """An output directory with two solo agents and their group on both tasks, and its report."""
    output_directory = tmp_path_factory.mktemp("study")
    for task in TASKS:
        for names in ("small", "large", "large,small"):
            train_roster(output_directory, task, names)
    rows = "".join(f"{task}, {low}, {high}\r\n" for task, (low, high) in SCALES.items())
    scale_path = output_directory / "scales é.csv"
    scale_path.write_text(f"task, low, high\r\n{rows}", encoding="utf-8-sig", newline="")
    run_report([str(output_directory), "--tables-only", "--scale", str(scale_path)])
    return output_directory


@pytest.fixture
def study_copy(study, tmp_path):
    shutil.copytree(study / "runs", tmp_path / "runs")
    return tmp_path


def read_table(output_directory, name):
    return pd.read_csv(output_directory / "report" / f"{name}.csv")


def load_tasks(output_directory, *filters):
    return group_by_task(RunDataset(output_directory, filters).conditions.values(), {})


def load_suite(output_directory):
    return find_task_suite(load_tasks(output_directory))


def compute_reference_scores(study, task, rosters, axis):
    """Return the common budget, and each run's mean score over its last fifth, computed on a fine grid."""
    results = grouplearn.load_results(study).query("task == @task and roster in @rosters")
    evaluations, budget = grouplearn.load_evaluations(study), results[axis].min()
    scores = []
    for run in results.itertuples():
        log = evaluations[(evaluations.run_id == run.run_id) & (evaluations.agent == run.agent)]
        log = log[log.final | (log[axis] < log[axis].max())]
        scores.append(np.interp(np.linspace(0.8 * budget, budget, 20_001), log[axis], log.length).mean())
    return budget, results.assign(budget_score=scores).groupby(["roster", "agent"]).budget_score


@pytest.mark.parametrize("cost", COST_AXES)
def test_group_cost_includes_all_agents(study, cost):
    budget, scores = compute_reference_scores(study, "cartpole", ["small", "large_small"], COST_AXES[cost])
    row = read_table(study, "equal_cartpole_code").set_index(["at_equal", "condition"]).loc[cost, "small with large"]
    expected = [budget, scores.mean()["large_small", "small"], scores.mean()["small", "small"]]
    assert [row.exact_budget, row.score, row.baseline] == pytest.approx(expected, rel=1e-3)
    if cost == "updates":
        assert budget == 400 - 32  # all of a solo run's updates, and half of a group's


@pytest.mark.parametrize("cost", COST_AXES)
def test_multi_task_table_matches_reference_statistics(study, cost):
    normalized_scores, probabilities = [], []
    for task, (low, high) in SCALES.items():
        _, scores = compute_reference_scores(study, task, ["small", "large", "large_small"], COST_AXES[cost])
        group, solo = (scores.get_group((roster, "small")).round(6) for roster in ("large_small", "small"))
        normalized_scores += list(np.repeat((group - low) / (high - low), 6 // len(group)))
        probabilities.append(stats.mannwhitneyu(group, solo).statistic / len(group) / len(solo))
    row = read_table(study, "across_tasks").set_index(["at", "condition"]).loc[f"equal {cost}", "small with large"]
    assert row.interquartile_mean == pytest.approx(stats.trim_mean(normalized_scores, 0.25), abs=1e-3)
    assert (row.chance_of_being_better, row.against) == (pytest.approx(np.mean(probabilities)), "small alone")
    assert (row.runs, row.tasks_ahead) == (9, f"{sum(probability > 0.5 for probability in probabilities)} of 2")


def test_latex_table_has_a_title_row_for_each_comparison_point(study):
    rows = [line.strip() for line in (study / "report/across_tasks.tex").read_text(encoding="utf-8").splitlines()]
    body = rows[rows.index(r"\midrule") + 1 : rows.index(r"\bottomrule")]
    assert body[5] == r"\multicolumn{7}{l}{\emph{At equal updates}} \\"
    assert [row.count("&") for row in body] == [0, 6, 6, 6, 6] * 3


def test_normalized_score_of_each_run_is_exported(study):
    scores = grouplearn.load_results(study).query("task == 'cartpole' and roster == 'large'").score
    rows = read_table(study, "across_tasks_runs").query("`at` == 'the end of training' and condition == 'large alone'")
    assert rows.query("task == 'cartpole'").normalised_score.tolist() == pytest.approx(((scores - 5) / 45).tolist())


def test_page_starts_with_the_study_and_omits_the_papers(study):
    page = (study / "report/index.html").read_text(encoding="utf-8")
    expected_headings = ["Alone and in groups, on 2 tasks", "Across tasks", "Each task", "More"]
    assert re.findall("<h[12]>(.*?)</h", page) == expected_headings
    assert "paper" not in page
    assert "<details open" not in page


def test_multi_task_figure_plots_the_table_values(study):
    sections = build_report(RunDataset(study), {}, read_scales(str(study / "scales é.csv"))).sections
    multi_task_grid, per_task_grid = sections[0].items[1].build_panels(), sections[1].items[0].build_panels()
    iqm_panels, _, curve_panels, _ = multi_task_grid.rows
    expected = read_table(study, "across_tasks").interquartile_mean.tolist()
    assert [row.estimate.value for panel in iqm_panels for row in panel.rows] == pytest.approx(expected)
    assert [line.y[-1] for panel in curve_panels for line in panel.lines] == pytest.approx(expected)
    assert [panel.title for panel in per_task_grid.rows[0]] == list(TASKS)
    assert len(build_grid_figure(multi_task_grid).axes) == 12


def test_estimated_scale_spans_untrained_score_to_best_mean(study):
    task = load_tasks(study, "task=cartpole")[0]
    results = grouplearn.load_results(study).query("task == 'cartpole'")
    episodes = grouplearn.load_episodes(study).query("run_id in @results.run_id and (env_steps < 33 or episode == 1)")
    low, high = episodes.groupby("run_id").length.mean().mean(), results.groupby(["roster", "agent"]).score.mean().max()
    assert estimate_scale(task.series) == (pytest.approx((low, high)) if high > low else None)
    for run in task.series[0].condition.finished_runs:
        run.result["agents"][0]["score"] = 500.0
    assert estimate_scale(task.series) == pytest.approx((low, 500))
    for run in (run for condition in task.conditions for run in condition.finished_runs):
        for agent_result in run.result["agents"]:
            agent_result["score"] = 1.0
    assert estimate_scale(task.series) is None


def test_scale_file_with_a_missing_task_is_rejected(study_copy):
    (study_copy / "scales.csv").write_text("task,low,high\ncartpole,0,1")
    output = run_cli_in_process(study_copy, "--scale", study_copy / "scales.csv", main=run_report, expect=2)
    assert "no row for CartPole-v1" in output


def test_methods_are_identified_by_settings_that_vary_within_tasks(study_copy):
    train_roster(study_copy, "cartpole", "small", "train.max_steps=500", "seed=0")
    suite = load_suite(study_copy)
    assert list(suite.methods) == ["large alone", "large with small", "small alone", "small with large"]
    assert suite.baselines == {"large with small": "large alone", "small with large": "small alone"}
    assert {condition.settings.train.max_steps for condition in suite.conditions} == {300, 400}
    assert "several budgets on cartpole" in suite.exclusion_notes[0]

    train_roster(study_copy, "cartpole", "large,small", "sharing=private", "seed=0")
    assert "private memory" in load_suite(study_copy).exclusion_notes[0]
    train_roster(study_copy, "CartPole-v1", "large,small", "sharing=private", "seed=0")
    assert load_suite(study_copy).baselines["small with large, private memory"] == "small alone"


def test_roster_determined_by_the_task_does_not_identify_a_method(tmp_path):
    for protocol, roster in ("code", "a4"), ("text", "a8"):
        train_short_run(tmp_path, f"protocol={protocol}", f"roster={roster}", "learner.n_step=1,3")
    assert load_suite(tmp_path).baselines == {"3-step returns": "1-step returns"}
    train_short_run(tmp_path, "roster=a16")
    assert load_suite(tmp_path) is None


def test_env_options_split_a_task_only_if_each_value_has_several_conditions(tmp_path):
    def list_task_names():
        (task,) = load_tasks(tmp_path)
        return [variant.name for variant in split_by_env_options(task)]

    train_short_run(tmp_path, "roster=a4", "env.max_steps=50,60")
    assert list_task_names() == ["cartpole"]
    train_short_run(tmp_path, "roster=a8", "env.max_steps=50,60")
    assert list_task_names() == ["cartpole max_steps=50", "cartpole max_steps=60"]


def test_runs_without_processor_time_are_compared_by_steps_and_updates(study_copy):
    (task,) = load_tasks(study_copy, "task=cartpole")
    next(iter(task.conditions[0].evaluation_logs.values()))["cpu_seconds"] = np.full(1, np.nan)
    matches = [budget_matching.match_budgets(task.series, axis) for axis in COST_AXES.values()]
    assert [match is None for match in matches] == [False, False, True]


def test_budget_scores_are_not_extrapolated_and_tie_exactly_at_a_bound():
    rising_curve = RunCurve(np.array([10.0, 20, 20, 100]), np.array([1.0, 2, 2, 10]))
    (scores,) = budget_matching.compute_budget_scores([rising_curve], np.array([12.0, 12.5, 100, 101]))
    assert scores == pytest.approx([np.nan, 1.125, 9, np.nan], nan_ok=True)
    rng = np.random.default_rng(0)
    constant_curves = [RunCurve(np.r_[0, np.sort(rng.random(30)), 1], np.full(32, -500.0)) for _ in range(20)]
    assert set(budget_matching.compute_budget_scores(constant_curves, np.array([0.77])).ravel()) == {-500}


def test_runs_that_stop_when_solved_are_plotted_as_the_fraction_solved(tmp_path):
    overrides = ["protocol=cs_dqn", "solved.threshold=0", "train.episodes=20", "seed=range(3)"]  # solved at episode 5
    results = train_short_run(tmp_path, *overrides, "sharing=shared,class_specific")
    (task,) = load_tasks(tmp_path)
    for axis in COST_AXES.values():
        final_costs = sorted(sorted(rows[axis]) for _, rows in results.groupby("sharing", observed=True))
        lines = shared_axes.build_curve_panel(task, axis).lines
        assert sorted(line.x[1:-1].tolist() for line in lines) == final_costs
        assert all(line.y.tolist() == [0, 1 / 3, 2 / 3, 1, 1] for line in lines)


def test_training_curves_are_plotted_if_evaluation_curves_do_not_overlap(study, monkeypatch):
    task = load_tasks(study)[0]
    disjoint_curves = [RunCurve(np.arange(start, start + 10.0), np.zeros(10)) for start in (1, 20)]
    monkeypatch.setattr(budget_matching, "compute_greedy_curves", lambda series, axis: disjoint_curves)
    panel = shared_axes.build_curve_panel(task, "env_steps")
    assert [line.label for line in panel.lines] == [series.label for series in task.series]
    assert panel.y_label.startswith("Training")


def test_verdict_requires_a_significant_corrected_p_and_five_seeds():
    noise = np.array([-2.0, -1, 0, 1, 2])
    table_comparisons = [
        comparisons.Comparison(
            {}, estimate_difference(noise + shift, noise), *[[ConditionResults(finished_runs=[None] * seed_count)]] * 2
        )
        for shift, seed_count in ((9, 5), (-9, 5), (9, 4), (2.5, 5), (0, 5))
    ]
    assert table_comparisons[3].test.p_value < 0.05
    verdicts = [row["Verdict"] for row in comparisons.build_comparison_rows(table_comparisons)]
    assert verdicts == ["better", "worse", *["undecided"] * 3]


def test_axis_range_excludes_an_outlier_run_or_condition():
    def compute_range(*samples):
        rows = [
            IntervalRow(str(index), estimate_mean(np.array(sample)), np.array(sample))
            for index, sample in enumerate(samples)
        ]
        return panels.compute_shared_range([IntervalPlot("", rows)])

    high_scores, low_scores = [180.0, 200, 210, 220, 250], [9.0, 10, 11]
    for outlier_scores in ([*high_scores[1:], -9000.0], [-9000.0, -8000, -8500]):
        low, high = compute_range(high_scores, high_scores, outlier_scores)
        assert 100 < low < 180 and 250 < high < 330
    assert compute_range(high_scores, high_scores, low_scores)[0] < 9  # a condition that does not learn is no outlier
    assert compute_range(low_scores, low_scores, high_scores)[1] > 250  # nor is the only one that learns
    x = np.arange(3.0)
    line_with_outlier = Line("a", "a", x, np.array([0.0, -4000, 100]), median=np.array([0.0, 50, 100]))
    assert panels.compute_shared_range([LinePlot("", "", [line_with_outlier])]) == (-5, 105)
    assert panels.compute_shared_range([IntervalPlot("", [IntervalRow("a", Estimate(0.0))])]) == (-0.5, 0.5)


def test_final_score_replaces_an_evaluation_at_the_last_step(tmp_path):
    # Episodes last 10 steps, so that one ends exactly at the budget.
    overrides = ["env=gym", "env.id=Pendulum-v1", "env.max_steps=10", "roster=a4", "eval.every_steps=10"]
    (run,) = train_short_run(
        tmp_path, *STEP_OVERRIDES, *overrides, "train.max_steps=50", "eval.episodes=3"
    ).itertuples()
    returns = grouplearn.load_evaluations(tmp_path).query("not final").set_index("env_steps").reward
    assert returns[50] != pytest.approx(run.score, abs=1)
    (task,) = load_tasks(tmp_path)
    for axis in COST_AXES.values():
        assert budget_matching.compute_greedy_curves(task.series[0], axis)[0].y[-1] == pytest.approx(run.score)
    budget_scores = budget_matching.match_budgets(task.series, "env_steps").scores[0]
    assert budget_scores == pytest.approx([(returns[40] + run.score) / 2])
    expected_auc = np.trapezoid([*returns[:-1], run.score]) / 4
    assert curves.compute_normalized_auc(task.series[0].condition, "a4") == pytest.approx(expected_auc)


def test_baselines_are_marked_and_rows_of_a_task_have_equal_decimals(study):
    assert list(read_table(study, "summary").query("difference.isna()").verdict) == ["baseline"] * 4
    rows = [{"Task": task, "Score": score} for task, score in [("a", 9.99), ("a", 10.01), ("b", 0.5)]]
    assert [score for _, score in table_formats.format_cells(Table("name", "title", rows))] == ["10.0", "10.0", "0.50"]


def test_parent_of_an_output_directory_is_rejected(tmp_path):
    (tmp_path / "study/runs").mkdir(parents=True)
    with pytest.raises(grouplearn.UsageError, match=r"holds no runs itself\. Did you mean .*/study\?"):
        grouplearn.load_results(tmp_path)
