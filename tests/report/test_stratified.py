"""Tests of the statistics across tasks against rliable and SciPy, and of their miss rates on a few suites."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.error_rates_across_tasks import REAL_SUITES, REPORT_METHODS, SYNTHETIC_SUITES, Simulation
from grouplearn.report.stats import stratified

# Each row is a task, and each column is a seed.
METHOD_SCORES = np.array([[0.1, 0.9, 0.5, 1, 0.3], [1, 1, 0.7, 1, 0.2], [2.5, -0.4, 0.6, 0.6, 0.8]])
BASELINE_SCORES = np.array([[0, 0.5, 0.4, 0.2], [1, 0.3, 1, 0.9], [0.7, 0.1, 0.6, 1.4]])
SUITES = st.lists(st.lists(st.integers(-5, 5), min_size=3, max_size=6).map(np.array), min_size=2, max_size=4)


def test_estimates_match_rliable_1_2_0():
    assert stratified.estimate_stratified_iqm(METHOD_SCORES).value == pytest.approx(0.7111111111111111)
    assert stratified.estimate_stratified_iqm(BASELINE_SCORES).value == pytest.approx(0.5666666666666667)
    assert stratified.estimate_improvement_probability(METHOD_SCORES, BASELINE_SCORES).estimate.value == pytest.approx(
        0.575
    )
    assert stratified.compute_performance_profile(METHOD_SCORES, np.array([0, 0.6, 1]))[0] == pytest.approx(
        [14 / 15, 8 / 15, 1 / 15]
    )


@given(SUITES)
def test_tasks_have_equal_weight_regardless_of_seed_count(tasks):
    common_seed_count = np.lcm.reduce([len(task) for task in tasks])
    repeated = np.concatenate([np.repeat(task, common_seed_count // len(task)) for task in tasks])
    value, low, high = stratified.estimate_stratified_iqm(tasks)
    assert value == pytest.approx(stats.trim_mean(repeated, 0.25), abs=1e-9)
    assert low <= value <= high
    (fraction,), (low, high) = stratified.compute_performance_profile(tasks, np.zeros(1))
    assert fraction == pytest.approx((repeated > 0).mean())
    assert low <= fraction <= high


@given(SUITES, SUITES)
def test_improvement_probability_matches_mann_whitney_u_and_its_p_value(scores, baseline):
    scores, baseline = zip(*zip(scores, baseline, strict=False), strict=True)
    task_probabilities = [
        stats.mannwhitneyu(x, y, method="asymptotic")[0] / len(x) / len(y)
        for x, y in zip(scores, baseline, strict=True)
    ]
    (value, low, high), p_value, *_ = stratified.estimate_improvement_probability(scores, baseline)
    assert value == pytest.approx(np.mean(task_probabilities))
    assert (p_value < 0.05) == (not low <= 0.5 <= high)
    assert stratified.estimate_improvement_probability(baseline, scores).estimate == pytest.approx(
        (1 - value, 1 - high, 1 - low)
    )


def test_complete_separation_has_nonzero_p_value_and_two_seeds_give_no_interval():
    (value, low, _), p_value, *_ = stratified.estimate_improvement_probability(METHOD_SCORES + 10, BASELINE_SCORES)
    assert (value, 0.6 < low < 0.9, 0 < p_value < 0.001) == (1, True, True)
    assert stratified.estimate_stratified_iqm(METHOD_SCORES[:, :2]).low is None
    assert stratified.estimate_improvement_probability(METHOD_SCORES[:, :2], BASELINE_SCORES).p_value is None


@pytest.mark.parametrize("name", REPORT_METHODS)
def test_intervals_have_nominal_coverage(name):
    rates = [
        REPORT_METHODS[name](Simulation((5,), 200), suite)
        for suite in (SYNTHETIC_SUITES[0], SYNTHETIC_SUITES[-1], REAL_SUITES[0], REAL_SUITES[5])
    ]
    assert np.mean(rates) <= 0.065  # 800 trials have a standard error of 0.008


def test_percentile_bootstrap_undercovers_on_real_suite():
    assert Simulation((5,), 200).simulate_percentile_bootstrap(REAL_SUITES[0]) > 0.1
