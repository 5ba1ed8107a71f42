"""Comparisons of agents within each run: the paired statistics, and --baseline agent=NAME."""

import numpy as np
import pandas as pd
import pytest
from conftest import run_cli_in_process, train_short_run
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import grouplearn
from grouplearn.report.__main__ import main as run_report
from grouplearn.report.stats import estimates, stratified
from grouplearn.report.stats.contrast import PairedContrast

GROUP = ["roster.names=[large,small]", "roster.widths=[8,4]"]
TRAINING = ["replay.warmup=33", "learner.lr=0.01", "seed=range(5)"]
OTHER_TASK = ["env=gym", "env.id=CartPole-v1", "train.max_steps=null", "eval.every_steps=0"]


def draw_correlated_samples(seed, seed_count, effect=1.0):
    rng = np.random.default_rng(seed)
    baseline = rng.normal(100, 30, seed_count)
    return baseline + effect + rng.exponential(2, seed_count) - 2, baseline


@given(st.integers(0, 10_000), st.integers(2, 40))
def test_paired_test_widens_scipy_paired_test(seed, seed_count):
    sample, baseline = draw_correlated_samples(seed, seed_count)
    test, expected = estimates.estimate_paired_difference(sample, baseline), stats.ttest_rel(sample, baseline)
    expected_low, expected_high = expected.confidence_interval()
    value, low, high = test.estimate
    assert (value, test.paired_p_value) == pytest.approx(((sample - baseline).mean(), expected.pvalue))
    assert low <= expected_low + 1e-9
    assert high >= expected_high - 1e-9
    for bound in (low, high):
        assert PairedContrast(sample, baseline).compute_p_value(bound) == pytest.approx(0.05)
    assert estimates.estimate_paired_difference(baseline, sample).estimate == pytest.approx((-value, -high, -low))


def test_paired_test_equals_scipy_for_symmetric_differences():
    baseline = np.array([10.0, 250, 40, 90, 170, 30, 75])
    sample = baseline + np.array([0, 1, 2, 3, 4, 5, 6])
    test, expected = estimates.estimate_paired_difference(sample, baseline), stats.ttest_rel(sample, baseline)
    assert (*test.estimate[1:], test.p_value) == pytest.approx((*expected.confidence_interval(), expected.pvalue))
    assert test.p_value < 0.05 < estimates.estimate_difference(sample, baseline).p_value


def test_paired_interval_allows_for_ties_that_subtraction_hides():
    capped, other = np.full(5, 200.0), np.array([190.0, 191, 192, 193, 194])
    estimate = estimates.estimate_paired_difference(capped, other).estimate
    assert isinstance(estimate, estimates.TiedEstimate)
    assert estimate.low < 0 < stats.ttest_rel(capped, other).confidence_interval().low


@pytest.mark.parametrize(("sample", "expected"), [([], None), ([5.0], 2), ([5.0, 8.0], 2)])
def test_paired_test_is_undefined_without_varying_differences(sample, expected):
    test = estimates.estimate_paired_difference(np.array(sample), np.array(sample) - 2)
    assert (test.estimate, test.p_value) == ((expected, None, None), None)


def test_required_paired_seeds_give_target_power():
    rng = np.random.default_rng(0)
    baseline = rng.normal(100, 30, 2000)
    sample = baseline + rng.normal(1, 2, 2000)
    indices = rng.integers(2000, size=(2000, estimates.compute_required_paired_seeds(sample, baseline, 1)))
    assert 0.76 <= (PairedContrast(sample[indices], baseline[indices]).compute_p_value() < 0.05).mean() <= 0.86


@pytest.mark.parametrize("win_count", [0, 3, 6, 11, 12])
def test_sign_test_matches_scipy_binomial_test(win_count):
    scores = np.where(np.arange(12) < win_count, 1.0, -1.0).reshape(2, 6)
    test = stratified.estimate_paired_improvement_probability(list(scores), list(0 * scores))
    expected = stats.binomtest(win_count, 12)
    assert (*test.estimate, test.p_value) == pytest.approx((win_count / 12, *expected.proportion_ci(), expected.pvalue))


@pytest.fixture(scope="module")
def paired_study(tmp_path_factory):
    """An output directory with a group under two sharing rules, a solo agent, identical agents, and a second task."""
    output_directory = tmp_path_factory.mktemp("paired")
    train_short_run(output_directory, *TRAINING, *GROUP, "sharing=shared,private")
    train_short_run(output_directory, *TRAINING, "roster.names=[small]", "roster.widths=[4]")
    train_short_run(output_directory, *TRAINING, "roster=a16_a16", "seed=0")
    train_short_run(output_directory, *TRAINING, *GROUP, *OTHER_TASK, "sharing=shared,private")
    return output_directory


def write_report(output_directory, report_directory, *arguments, expect=0):
    arguments = [output_directory, "--tables-only", "--to", report_directory, *arguments]
    return run_cli_in_process(*arguments, main=run_report, expect=expect)


def load_scores(output_directory, sharing, task="cartpole"):
    results = grouplearn.load_results(output_directory)
    results = results[(results.roster == "large_small") & (results.sharing == sharing) & (results.task == task)]
    return results.pivot(index="seed", columns="agent", values="score")


def test_agent_baseline_pairs_agents_within_runs(paired_study, tmp_path):
    output = write_report(paired_study, tmp_path, "--where", "task=cartpole", "--baseline", "agent=large")
    rows = pd.read_csv(tmp_path / "summary.csv").dropna(subset="difference").set_index("condition")
    details = pd.read_csv(tmp_path / "comparisons_cartpole_code.csv").set_index("sharing")
    assert len(rows) == 2
    for sharing in ("shared", "private"):
        scores, row = load_scores(paired_study, sharing), rows.loc[f"small with large, {sharing} memory"]
        assert (row.against, row.p_test) == (f"large with small, {sharing} memory", "widened paired t-test")
        assert row.p_paired_t == pytest.approx(stats.ttest_rel(scores.small, scores.large).pvalue)
        assert details.p_better[sharing] == pytest.approx((1 + np.sign(scores.small - scores.large).mean()) / 2)
    assert rows.p_holm.min() == pytest.approx(min(1, 2 * details.p.min()))
    assert set(pd.read_csv(tmp_path / "equal_cartpole_code.csv").p_test.dropna()) == {"widened paired t-test"}
    assert "widened paired t-test" in output
    assert "Welch" not in output


def test_agent_baseline_with_setting_compares_other_conditions_unpaired(paired_study, tmp_path):
    filters = ["--where", "task=cartpole", "--where", "roster=large_small"]
    write_report(paired_study, tmp_path, *filters, "--baseline", "agent=large", "--baseline", "sharing=shared")
    rows = pd.read_csv(tmp_path / "summary.csv").dropna(subset="difference").set_index("condition")
    assert set(rows.against) == {"large with small, shared memory"}
    assert list(rows.index[rows.p_paired_t.notna()]) == ["small with large, shared memory"]
    samples = load_scores(paired_study, "private").small, load_scores(paired_study, "shared").large
    expected = stats.ttest_ind(*samples, equal_var=False).pvalue
    assert rows.p_welch["small with large, private memory"] == pytest.approx(expected)
    assert "within runs, and the widened Welch test between conditions" in (tmp_path / "summary.md").read_text()


def test_agent_baseline_is_paired_across_tasks(paired_study, tmp_path):
    (tmp_path / "scales.csv").write_text("task,low,high\ncartpole,0,200\nCartPole-v1,0,500\n")
    arguments = ["--where", "roster=large_small", "--baseline", "agent=large", "--scale", tmp_path / "scales.csv"]
    write_report(paired_study, tmp_path, *arguments)
    rows = pd.read_csv(tmp_path / "across_tasks.csv").set_index(["at", "condition"])
    row = rows.loc["the end of training", "small with large, shared memory"]
    scores = pd.concat([load_scores(paired_study, "shared", task) for task in ("cartpole", "CartPole-v1")])
    assert row.chance_of_being_better == pytest.approx((1 + np.sign(scores.small - scores.large).mean()) / 2)
    assert row.p_test == stratified.SIGN_TEST


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["agent=larg"], "Unknown --baseline agent 'larg'. Did you mean 'large'?"),
        (["agent=small", "--where", "roster=small"], "no finished run has that agent and a different one"),
        (["agent=a16_2"], "Identical agents are averaged"),
        (["agent=large", "--baseline", "roster=small"], "No finished run matches --baseline. Available: roster=large_"),
    ],
)
def test_invalid_agent_baseline_is_rejected(paired_study, tmp_path, arguments, expected):
    assert expected in write_report(paired_study, tmp_path, "--baseline", *arguments, expect=2)
