"""Tests of the report's statistics against published and textbook values."""

import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats as scipy_stats
from statsmodels.stats.weightstats import CompareMeans

from grouplearn.report.data import curves
from grouplearn.report.papers.published import load_published_results
from grouplearn.report.plots import learning_curves
from grouplearn.report.stats import estimates

SAMPLES = st.lists(st.integers(0, 6).map(float), min_size=2, max_size=12).map(np.array)


def make_ten_seed_sample(mean, sd):
    """Return a symmetric sample of ten values with exactly this `mean` and `sd`."""
    return mean + sd * scipy_stats.zscore(np.arange(10.0), ddof=1)


def test_statistics_match_published_table_except_misprint():
    cells = load_published_results("cartpole")
    solo_samples = {
        (row.agent, row.epsilon): make_ten_seed_sample(row.mean, row.sd)
        for row in cells[cells.selector.isna()].itertuples()
    }
    mismatches = []
    for row in cells.itertuples():
        sample = make_ten_seed_sample(row.mean, row.sd)
        # The paper uses Student's interval, which equals the widened interval on a symmetric sample without ties.
        _, low, high = estimates.estimate_mean(sample) if row.sd else (None, row.mean, row.mean)
        d = estimates.compute_cohens_d(sample, solo_samples[row.agent, row.epsilon])
        is_d_mismatch = not math.isnan(row.cohens_d) and abs(d - row.cohens_d) > 0.015
        if max(abs(low - row.ci_low), abs(high - row.ci_high)) > 0.15 or is_d_mismatch:
            mismatches.append((row.label, row.agent))
    assert (len(cells), mismatches) == (32, [("A64&A32_PB-ε/2", "a64")])
    assert estimates.estimate_mean(make_ten_seed_sample(190.7, 18.16))[1:] == pytest.approx((177.7, 203.7), abs=0.05)


def test_undefined_statistics_are_none():
    single, constant, varying = np.array([3.0]), np.full(5, 200.0), np.array([1.0, 2, 4])
    assert estimates.estimate_mean(single) == estimates.estimate_iqm(single) == (3, None, None)
    assert (
        estimates.estimate_mean(single[:0])
        == estimates.estimate_difference(single[:0], single).estimate
        == (None, None, None)
    )
    for function in (
        estimates.compute_cohens_d,
        lambda a, b: estimates.estimate_difference(a, b).p_value,
        lambda a, b: estimates.estimate_ratio(a, b).p_value,
    ):
        assert (function(single, varying), function(constant, constant - 1)) == (None, None)
        assert math.isfinite(function(constant, varying))
    assert estimates.apply_holm_correction([None]) == [None]
    assert estimates.estimate_mean(0 * constant) == estimates.estimate_iqm(0 * constant) == (0, None, None)
    for samples in ((single, varying), (constant, constant - 1), (varying, varying)):
        assert estimates.compute_required_seeds(*samples, family_size=1) is None


def test_difference_of_symmetric_samples_matches_welch_interval_and_p_value():
    a, b = 5 + 2 * np.arange(6.0), 3 + np.arange(9.0) / 2
    result = estimates.estimate_difference(a, b, null=1)
    assert result.estimate[1:] == pytest.approx(scipy_stats.ttest_ind(a, b, equal_var=False).confidence_interval())
    assert result.p_value == pytest.approx(scipy_stats.ttest_ind(a - 1, b, equal_var=False).pvalue)
    assert not isinstance(result.estimate, estimates.TiedEstimate)


@given(SAMPLES, SAMPLES)
@pytest.mark.filterwarnings("ignore:Precision loss")  # SciPy warns on a constant sample
def test_welch_p_value_matches_scipy(a, b):
    assume(np.ptp(a) or np.ptp(b))
    expected = scipy_stats.ttest_ind(a - 1, b, equal_var=False).pvalue
    assert estimates.estimate_difference(a, b, null=1, strict=True).welch_p_value == pytest.approx(expected)


def test_skewness_extends_only_long_tail_bound():
    sample = np.array([1.0, 2, 3, 5, 9, 20])
    student = scipy_stats.ttest_1samp(sample, 0).confidence_interval()
    quantile, skewness = scipy_stats.t.ppf(0.975, 5), (1 + 6 / 6) * scipy_stats.skew(sample, bias=False)
    johnson_term = skewness * (2 * quantile**2 + 1) / (6 * np.sqrt(6)) * scipy_stats.sem(sample)
    assert estimates.estimate_mean(sample)[1:] == pytest.approx((student.low, student.high + johnson_term))
    assert estimates.estimate_mean(-sample)[1:] == pytest.approx((-student.high - johnson_term, -student.low))


def test_rounding_errors_do_not_hide_ties():
    tied = np.array([200, 200, 200, 199, 196.0])
    assert estimates.estimate_mean(tied + 1e-12 * np.arange(5)) == pytest.approx(estimates.estimate_mean(tied))


@given(SAMPLES, SAMPLES, st.booleans())
def test_interval_bounds_match_test_and_contain_welch_interval(a, b, strict):
    assume(np.ptp(a) or np.ptp(b))
    a, b = a + 1, b + 1
    _, low, high = estimates.estimate_difference(a, b, strict=strict).estimate
    assert [
        estimates.estimate_difference(a, b, null=bound, strict=strict).p_value for bound in (low, high)
    ] == pytest.approx([0.05, 0.05])
    welch_low, welch_high = CompareMeans.from_data(a, b).tconfint_diff(usevar="unequal")
    assert low <= welch_low + 1e-9
    assert high >= welch_high - 1e-9
    for bound in estimates.estimate_ratio(a, b, strict=strict).estimate[1:]:
        if 0 < bound < math.inf:
            assert estimates.estimate_ratio(a, b, null=bound, strict=strict).p_value == pytest.approx(0.05)


def test_ratio_interval_matches_fieller():
    a, b = 12 + np.arange(8.0), 7 + 0.8 * np.arange(8.0)
    # With the degrees of freedom fixed, the ends are the roots of (mean a − r mean b)² = t² (var a + r² var b) / n.
    scale = scipy_stats.t.ppf(0.975, 7) ** 2 / 8
    quadratic = [b.mean() ** 2 - scale * b.var(ddof=1), -2 * a.mean() * b.mean(), a.mean() ** 2 - scale * a.var(ddof=1)]
    assert estimates.estimate_ratio(a, b, strict=True).estimate == pytest.approx(
        (a.mean() / b.mean(), *sorted(np.roots(quadratic)))
    )
    # The interval for this baseline's mean contains 0.
    assert estimates.estimate_ratio(a, np.array([1.0, 2, 30])).estimate.high == math.inf


def test_tie_allowance_widens_only_bound_opposite_to_ties():
    capped, uncapped = np.array([200, 200, 200, 199, 196.0]), np.array([186, 188, 190, 191, 195.0])
    welch = CompareMeans.from_data(capped, uncapped).tconfint_diff(usevar="unequal")
    estimate, p_value, *_ = estimates.estimate_difference(capped, uncapped)
    assert welch[0] > 0 > estimate.low
    assert p_value > 0.05
    assert estimate.high == pytest.approx(welch[1], abs=1)
    assert estimates.estimate_difference(-capped, -uncapped).estimate == pytest.approx(
        (-estimate.value, -estimate.high, -estimate.low)
    )


@pytest.mark.parametrize(
    ("scores", "is_marked"),
    [
        ([200, 200, 200, 150, 90], True),
        ([200] * 4 + [199], True),
        ([-500, -500, -90, -85, -80], True),
        ([200, 150, 150, 150, 90], False),
        ([*range(50), 50, 50], False),
    ],
)
def test_ties_at_maximum_or_minimum_are_marked(scores, is_marked):
    for estimate in (estimates.estimate_mean, estimates.estimate_iqm):
        assert isinstance(estimate(np.array(scores, float)), estimates.TiedEstimate) == is_marked


def test_interquartile_mean_matches_known_value():
    assert estimates.estimate_iqm(np.array([5, 8, 4, 38, 8, 6, 9, 7, 7, 3, 1, 6.0])).value == 6.5


def test_holm_correction_skips_undefined_and_uses_family_size():
    assert estimates.apply_holm_correction([0.01, 0.04, None, 0.03, 0.005]) == pytest.approx(
        [0.03, 0.06, None, 0.06, 0.02]
    )
    assert estimates.apply_holm_correction([0.01, None, 0.002], family_size=11) == pytest.approx([0.1, None, 0.022])


@pytest.mark.parametrize(("d", "textbook_size"), [(0.2, 394), (-0.5, 64), (0.8, 26), (1.0, 17), (50, 5)])
def test_required_seeds_for_one_test_are_near_textbook_sizes(d, textbook_size):
    seed_count = estimates.compute_required_seeds(make_ten_seed_sample(d, 1), make_ten_seed_sample(0, 1), family_size=1)
    assert textbook_size <= seed_count <= textbook_size + 1


def test_prediction_intervals_cover_95_percent():
    rng, covered_count = np.random.default_rng(0), 0
    for sample, replication in zip(rng.normal(size=(1000, 4)), rng.normal(size=(1000, 10)), strict=True):
        _, low, high = estimates.predict_replication_mean(sample, 10, replication.std(ddof=1))
        covered_count += low <= replication.mean() <= high
    assert scipy_stats.binomtest(int(covered_count), 1000, 0.95).pvalue > 0.01


def test_unsolved_runs_are_censored_not_dropped():
    episodes = np.array([10.0, 20, 30, 40, 500, 500])
    assert estimates.estimate_censored_median(episodes, episodes < 500) == (35, 10, math.inf)
    assert estimates.estimate_censored_median(episodes[2:], episodes[2:] < 500) == (math.inf, None, None)
    solve_times = np.arange(1.0, 11)
    assert estimates.estimate_censored_median(solve_times, solve_times > 0) == (
        5.5,
        2,
        9,
    )  # the sign test's tables give ranks 2 and 9


def test_moving_mean_and_grid_interpolation():
    means = curves.compute_moving_mean(np.array([1.0, 2, 3, 4, 5]), 2, np.array([False, True, True, False, False]))
    np.testing.assert_equal(means, [np.nan, 2, 2.5, 3, np.nan])
    runs = [[(np.array([0, last_step]), np.array([0.0, last_step]))] for last_step in (10, 100, 200)]
    x, y = learning_curves._interpolate_on_grid(runs)
    assert (x[-1], y[:, -1].tolist()) == (100, [10, 100, 100])  # a run that ended early is still included
