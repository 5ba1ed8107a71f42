"""Point estimates, 95% intervals and tests over seeds, as scalars for tables.

A sample has one value per run. A statistic that is undefined for its sample is None.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from grouplearn.report.stats import intervals
from grouplearn.report.stats.contrast import Contrast, PairedContrast
from grouplearn.report.stats.intervals import ALPHA, Bounds
from grouplearn.report.stats.widening import has_ties_at_bound
from grouplearn.state import Array

MIN_SEED_COUNT = 5  # a verdict from fewer seeds would depend entirely on the normality of the scores
MAX_SEED_COUNT = 10_000
TARGET_POWER = 0.8
WIDENED_TEST = "widened Welch test"
STRICT_TEST = f"{WIDENED_TEST} with the smallest sample's degrees of freedom"
PAIRED_TEST = "widened paired t-test"
MAX_RATIO = 1e9  # a ratio's bound above this is reported as infinite


class Estimate(NamedTuple):
    """A point estimate `value`, with the ends `low` and `high` of its 95% interval."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


class TiedEstimate(Estimate):
    """An estimate from a sample with ties at its maximum or minimum (a ceiling or floor effect). Tables mark it."""


class HypothesisTest(NamedTuple):
    """An `estimate`, and the `p_value` of the test that corresponds to its interval."""

    estimate: Estimate
    p_value: float | None = None
    name: str = ""  # the test's name
    welch_p_value: float | None = None  # from the unwidened Welch t-test, for reference
    paired_p_value: float | None = None  # from the unwidened paired t-test, for reference


def _make_estimate(value: float, bounds: Bounds, *samples: Array) -> Estimate:
    """Return `value` with `bounds` unless they are equal, as a `TiedEstimate` if any of `samples` has ties."""
    if not intervals.has_width(bounds):
        return Estimate(float(value))
    estimate_class = TiedEstimate if any(has_ties_at_bound(sample) for sample in samples) else Estimate
    return estimate_class(float(value), float(bounds[0]), float(bounds[1]))


def _make_hypothesis_test(estimate: Estimate, contrast: Contrast, null: float, strict: bool) -> HypothesisTest:
    name = STRICT_TEST if strict else WIDENED_TEST
    return HypothesisTest(
        estimate, float(contrast.compute_p_value(null)), name, float(contrast.compute_welch_p_value(null))
    )


def _can_compare(*samples: Array) -> bool:
    """Return whether all `samples` have at least two seeds, and at least one of them varies."""
    return min(map(len, samples)) > 1 and any(np.ptp(sample) > 0 for sample in samples)


def compute_mean(sample: Array) -> float | None:
    """Return the mean of `sample`, or None if it is empty."""
    return float(np.mean(sample)) if len(sample) else None


def compute_sd(sample: Array) -> float | None:
    """Return the standard deviation of `sample` (ddof=1), or None with fewer than two seeds."""
    return float(np.std(sample, ddof=1)) if len(sample) > 1 else None


def estimate_mean(sample: Array) -> Estimate:
    """Return the mean of `sample`, with an interval if it has at least two seeds."""
    if len(sample) < 2:
        return Estimate(compute_mean(sample))
    return _make_estimate(sample.mean(), intervals.compute_mean_interval(sample), sample)


def estimate_iqm(sample: Array) -> Estimate:
    """Return the interquartile mean of `sample`, with an interval if it has at least MIN_SEED_COUNT seeds."""
    if not len(sample):
        return Estimate()
    value = float(stats.trim_mean(sample, intervals.TRIM_FRACTION))
    if len(sample) < MIN_SEED_COUNT:
        return Estimate(value)
    return _make_estimate(value, intervals.compute_iqm_interval(sample), sample)


def estimate_censored_median(sample: Array, solved: Array) -> Estimate:
    """Return the median of the times to solve in `sample`, with its interval.

    A run whose element of `solved` is false is right-censored and counts as infinite, so the median or a bound may be
    infinite.
    """
    if not len(sample):
        return Estimate()
    times = np.where(solved, sample, math.inf)
    bounds = intervals.compute_median_interval(times) or ()
    return Estimate(float(np.median(times)), *map(float, bounds))


def predict_replication_mean(sample: Array, replication_seed_count: int, replication_sd: float = 0.0) -> Estimate:
    """Return the mean of `sample`, with the prediction interval for the mean of `replication_seed_count` more runs.

    `replication_sd` is the standard deviation of those runs.
    """
    if len(sample) < 2:
        return Estimate(compute_mean(sample))
    bounds = intervals.compute_prediction_interval(sample, replication_seed_count, replication_sd)
    return Estimate(compute_mean(sample), *(map(float, bounds) if intervals.has_width(bounds) else ()))


def estimate_difference(
    *samples: Array, weights: Sequence[float] = (1, -1), null: float = 0, strict: bool = False
) -> HypothesisTest:
    """Estimate the sum of the means of `samples` times `weights`, and test whether it equals `null`.

    `strict` selects the smallest sample's degrees of freedom, as in `Contrast`.
    """
    if not min(map(len, samples)):
        return HypothesisTest(Estimate())
    if not _can_compare(*samples):
        return HypothesisTest(Estimate(float(np.dot(weights, [sample.mean() for sample in samples]))))
    contrast = Contrast(samples, weights, strict)
    estimate = _make_estimate(float(contrast.value), contrast.compute_interval(ALPHA), *samples)
    return _make_hypothesis_test(estimate, contrast, null, strict)


def estimate_paired_difference(sample: Array, baseline: Array) -> HypothesisTest:
    """Estimate the mean of `sample` − `baseline`, whose elements are paired by run, and test whether it equals 0."""
    differences = sample - baseline
    if not _can_compare(differences):
        return HypothesisTest(Estimate(compute_mean(differences)))
    contrast = PairedContrast(sample, baseline)
    estimate = _make_estimate(float(contrast.value), contrast.compute_interval(ALPHA), sample, baseline, differences)
    return HypothesisTest(
        estimate, float(contrast.compute_p_value()), PAIRED_TEST, paired_p_value=float(contrast.compute_welch_p_value())
    )


def compare_samples(sample: Array, baseline: Array, is_paired: bool) -> HypothesisTest:
    """Estimate and test the difference of `sample` from `baseline`. `is_paired` says that both have the same runs."""
    return estimate_paired_difference(sample, baseline) if is_paired else estimate_difference(sample, baseline)


def estimate_ratio(sample: Array, baseline: Array, null: float = 1, strict: bool = False) -> HypothesisTest:
    """Estimate the ratio of the positive means of `sample` and `baseline`, and test whether it equals `null`.

    The interval is Fieller's: it contains each ratio for which the test does not reject sample − ratio × baseline = 0.
    `strict` selects the smallest sample's degrees of freedom, as in `Contrast`.
    """
    if not len(sample) or not len(baseline):
        return HypothesisTest(Estimate())
    value = float(sample.mean() / baseline.mean())
    if not _can_compare(sample, baseline):
        return HypothesisTest(Estimate(value))

    def compute_p_value(ratio: float) -> float:
        return float(Contrast([sample, baseline], (1, -ratio), strict).compute_p_value())

    def find_bound(search_limit: float, default: float) -> Array:
        """Return the ratio between `value` and `search_limit` at which the test starts to reject, or `default`."""
        if compute_p_value(search_limit) >= ALPHA:
            return np.array(default)
        return np.array(optimize.brentq(lambda ratio: compute_p_value(ratio) - ALPHA, value, search_limit))

    bounds = find_bound(1 / MAX_RATIO, 0), find_bound(MAX_RATIO, math.inf)
    contrast = Contrast([sample, baseline], (1, -null), strict)
    return _make_hypothesis_test(_make_estimate(value, bounds, sample, baseline), contrast, 0, strict)


def compute_cohens_d(sample: Array, baseline: Array) -> float | None:
    """Return Cohen's d of `sample` against `baseline`: the difference of the means over the root mean variance."""
    if not _can_compare(sample, baseline):
        return None
    return float((sample.mean() - baseline.mean()) / np.sqrt((sample.var(ddof=1) + baseline.var(ddof=1)) / 2))


def apply_holm_correction(p_values: Sequence[float | None], family_size: int = 0) -> list[float | None]:
    """Return `p_values` adjusted by Holm's method. Elements that are None stay None.

    The number of tests is the number of defined p-values, or `family_size` if that is larger.
    """
    from statsmodels.stats.multitest import multipletests

    defined_p_values = [p_value for p_value in p_values if p_value is not None]
    padding = [1.0] * (family_size - len(defined_p_values))
    adjusted = iter(multipletests(defined_p_values + padding, method="holm")[1].tolist() if defined_p_values else [])
    return [None if p_value is None else next(adjusted) for p_value in p_values]


def compute_required_seeds(
    *samples: Array, family_size: int, weights: Sequence[float] = (1, -1), null: float = 0, strict: bool = False
) -> int | None:
    """Return the seeds per sample that give a verdict with TARGET_POWER, if `samples` were the populations.

    The test is that of `estimate_difference` with the same `weights`, `null` and `strict`, at the level of the first
    step of Holm's correction over `family_size` tests. The result is None if it is undefined or exceeds MAX_SEED_COUNT.
    """
    if not _can_compare(*samples):
        return None
    return _search_seed_count(lambda seed_count: Contrast(samples, weights, strict, seed_count), null, family_size)


def compute_required_paired_seeds(sample: Array, baseline: Array, family_size: int) -> int | None:
    """Return `compute_required_seeds` for the paired test of `sample` against `baseline`, among `family_size` tests."""
    if not _can_compare(sample - baseline):
        return None
    return _search_seed_count(lambda seed_count: PairedContrast(sample, baseline, seed_count), 0, family_size)


def _search_seed_count(make_contrast: Callable[[int], Contrast], null: float, family_size: int) -> int | None:
    """Return the smallest seed count at which `make_contrast(seed_count)` rejects `null` with TARGET_POWER, or None."""

    def has_power(seed_count: int) -> bool:
        return make_contrast(seed_count).compute_power(null, ALPHA / family_size) >= TARGET_POWER

    seed_count = bisect.bisect_left(range(MAX_SEED_COUNT + 1), True, lo=MIN_SEED_COUNT, key=has_power)
    return seed_count if seed_count <= MAX_SEED_COUNT else None
