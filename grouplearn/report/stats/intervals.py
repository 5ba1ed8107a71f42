"""95% confidence and prediction intervals from one sample.

Seeds lie along the last axis, so one call handles every point of a curve or every trial of a simulation. `widening`
describes the corrections for skewness and ties, and benchmarks/error_rates.py measures each interval's miss rate.
"""

from collections.abc import Callable

import numpy as np
from scipy import stats

from grouplearn.report.stats.contrast import Contrast
from grouplearn.report.stats.widening import (
    apply_tie_allowance,
    compute_t_quantile,
    correct_quantile,
    estimate_skewness,
    has_ties_at_bound,
)
from grouplearn.state import Array

ALPHA = 0.05
SINGLE_RUN_ALPHA = 0.01
TRIM_FRACTION = 0.25  # trimmed from each end, for the interquartile mean

Bounds = tuple[Array, Array]
"""The lower and upper ends of an interval."""


def compute_mean_interval(sample: Array) -> Bounds:
    """Return Student's interval for the mean of `sample`, widened for skewness and ties."""
    return Contrast([sample], (1,)).compute_interval(ALPHA)


def compute_iqm_interval(sample: Array) -> Bounds:
    """Return the interval for the interquartile mean of `sample`.

    It is Tukey and McLaughlin's interval from the winsorized variance, widened for skewness and ties.
    """
    from statsmodels.stats.robust_compare import TrimmedMean

    def compute_lower_bound(values: Array, correct_skewness: bool) -> Array:
        trimmed = TrimmedMean(values.T, TRIM_FRACTION)
        quantile = compute_t_quantile(trimmed.nobs_reduced - 1, ALPHA)
        if correct_skewness:
            skewness = estimate_skewness(trimmed.data_winsorized.T, -1) / np.sqrt(trimmed.nobs)
            quantile = correct_quantile(quantile, skewness)
        # `std_mean_winsorized` is Tukey and McLaughlin's standard error. With `std_mean_trimmed`, the miss rate on
        # normal scores reaches 8%.
        return np.asarray(trimmed.mean_trimmed - quantile * trimmed.std_mean_winsorized)

    return _combine_bounds(sample, compute_lower_bound)


def _combine_bounds(sample: Array, compute_lower_bound: Callable[[Array, bool], Array]) -> Bounds:
    """Return the union of two intervals for `sample`: one corrected for skewness, and one for ties at a bound.

    `compute_lower_bound(values, correct_skewness)` returns a lower bound. The upper bound is minus that of `-sample`.
    """
    low, negated_high = (
        np.minimum(compute_lower_bound(values, True), compute_lower_bound(apply_tie_allowance(values), False))
        for values in (sample, -sample)
    )
    return low, -negated_high


def compute_median_interval(sample: Array) -> Bounds | None:
    """Return the distribution-free interval for the median of `sample`, which is a pair of order statistics.

    The result is None with fewer than six seeds, where even the range of `sample` has less than 95% coverage.
    """
    ranks = stats.quantile_test(np.arange(float(sample.shape[-1]))).confidence_interval(1 - ALPHA)
    if np.isnan(ranks.low):
        return None
    ordered = np.sort(sample)
    return ordered[..., int(ranks.low)], ordered[..., int(ranks.high)]


def compute_prediction_interval(
    sample: Array, replication_seed_count: int, replication_sd: Array | float, alpha: float = ALPHA
) -> Bounds:
    """Return the 1 − `alpha` prediction interval for the mean of `replication_seed_count` further runs.

    `replication_sd` is the standard deviation of those runs, which is pooled with that of `sample`. For a single run
    it is ignored, and only then is the interval widened for skewness and ties.
    """
    if replication_seed_count == 1:
        return _compute_single_run_interval(sample, alpha)
    seed_count = sample.shape[-1]
    degrees_of_freedom = seed_count + replication_seed_count - 2
    pooled_variance = (
        (seed_count - 1) * sample.var(-1, ddof=1) + (replication_seed_count - 1) * replication_sd**2
    ) / degrees_of_freedom
    margin = compute_t_quantile(degrees_of_freedom, alpha) * np.sqrt(
        pooled_variance * (1 / seed_count + 1 / replication_seed_count)
    )
    return sample.mean(-1) - margin, sample.mean(-1) + margin


def _compute_single_run_interval(sample: Array, alpha: float) -> Bounds:
    """Return Student's prediction interval for one more run, widened for skewness and ties."""
    seed_count = sample.shape[-1]
    quantile = compute_t_quantile(seed_count - 1, alpha)

    def compute_lower_bound(values: Array, correct_skewness: bool) -> Array:
        # A single run has the population's skewness, so use the Cornish-Fisher term of a quantile, not a t statistic.
        correction = np.maximum(estimate_skewness(values, -1), 0) * (quantile**2 - 1) / 6 if correct_skewness else 0
        standard_error = values.std(-1, ddof=1) * np.sqrt(1 + 1 / seed_count)
        return np.asarray(values.mean(-1) - (quantile + correction) * standard_error)

    return _combine_bounds(sample, compute_lower_bound)


def has_width(bounds: Bounds) -> Array:
    """Return whether the two `bounds` differ. If not, the spread is unknown, and the report prints no interval."""
    return np.asarray(~np.isclose(*bounds, rtol=1e-12, atol=0))


def is_outside(value: Array | float, bounds: Bounds) -> Array:
    """Return whether `value` lies outside the interval `bounds`."""
    tolerance = 1e-9  # a constant sample has a zero-width interval, which must contain its value despite rounding
    return (value < bounds[0] - tolerance) | (value > bounds[1] + tolerance)


def is_implausible_mean(
    value: Array | float, sample: Array, replication_seed_count: int, replication_sd: Array | float
) -> Array:
    """Return whether `value` lies outside the prediction interval of `sample`.

    `value` is the mean of `replication_seed_count` further runs, and `replication_sd` is their standard deviation. A
    single run is tested at SINGLE_RUN_ALPHA, and is never implausible if `sample` has ties at its minimum or maximum.
    """
    if replication_seed_count > 1:
        return is_outside(value, compute_prediction_interval(sample, replication_seed_count, replication_sd))
    # No averaging reduces the skewness of a single run. If `sample` has ties at a bound, any value is plausible.
    return is_outside(value, compute_prediction_interval(sample, 1, 0, SINGLE_RUN_ALPHA)) & ~has_ties_at_bound(sample)
