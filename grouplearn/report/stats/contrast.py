"""The widened Welch test and paired t-test: their intervals, p-values and power. Seeds lie along the last axis."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from grouplearn.report.stats.widening import (
    compute_skewness_scale,
    compute_t_quantile,
    compute_tie_distance,
    correct_quantile,
    divide_or_zero,
    estimate_skewness,
    has_ties_at_bound,
    invert_correction,
)
from grouplearn.state import Array

POWER_QUANTILE_COUNT = 15  # the number of quantiles of a new sample's skewness over which power is averaged


class _Distribution(NamedTuple):
    """A t distribution of a contrast, which gives one candidate for one end of its interval."""

    center: Array
    standard_error: Array
    degrees_of_freedom: Array
    skewness: Array  # positive if the long tail points toward that end


class Contrast:
    """A weighted sum of the means of independent samples. With weights 1 and −1, it is a difference.

    Its test is the *widened Welch test*: Welch's t-test with the skewness correction and the tie allowance. The
    attribute `value` holds the point estimate.
    """

    def __init__(
        self,
        samples: Sequence[Array],
        weights: Sequence[float] = (1, -1),
        strict: bool = False,
        seed_count: int | None = None,
    ) -> None:
        """Define the contrast that multiplies the mean of each of `samples` by its element of `weights`.

        `strict` selects the smallest sample's degrees of freedom. Verdicts use it, because Satterthwaite's formula is
        anticonservative at the small levels of a multiple-comparison correction. With `seed_count`, each sample
        represents one of that size with the same moments and ties.
        """
        self._terms = list(zip(samples, weights, strict=True))
        self._seed_counts = [seed_count or sample.shape[-1] for sample in samples]
        self.value = np.sum([weight * sample.mean(-1) for sample, weight in self._terms], 0)
        sds = [sample.std(-1, ddof=1) for sample in samples]
        self._largest_sd = np.max(sds, 0)
        self._variances = [
            (weight * sd) ** 2 / count for weight, sd, count in zip(weights, sds, self._seed_counts, strict=True)
        ]
        self._standard_error = np.sqrt(np.sum(self._variances, 0))
        # The contrast's skewness is the sum of each sample's skewness times its factor.
        self._skewness_factors = [
            divide_or_zero(np.sqrt(variance), self._standard_error) ** 3 / np.sqrt(count)
            for variance, count in zip(self._variances, self._seed_counts, strict=True)
        ]
        # Satterthwaite's formula relies on the sample variances, which are unreliable with ties at a bound, and for a
        # small skewed sample compared with a large one. The smallest sample's degrees of freedom are safer (Hsu).
        is_unbalanced = max(self._seed_counts) >= 2 * min(self._seed_counts)
        self._is_conservative = np.any([has_ties_at_bound(sample) for sample in samples], 0) | is_unbalanced | strict

    def _make_candidates(self, direction: int) -> list[_Distribution]:
        """Return the distributions that may give the lower (`direction` −1) or upper (1) end, the skewed one first."""
        return [self._apply_skewness(direction), self._apply_tie_allowance(direction)]

    def _compute_satterthwaite_dof(self, variances: list[Array]) -> Array:
        """Return Satterthwaite's degrees of freedom, from the `variances` of the weighted means."""
        total = np.sum(variances, 0)
        terms = [
            divide_or_zero(variance, total) ** 2 / (count - 1)
            for variance, count in zip(variances, self._seed_counts, strict=True)
        ]
        return divide_or_zero(np.ones(()), np.sum(terms, 0))

    def _make_distribution(self, center: Array, variances: list[Array], skewness: Array) -> _Distribution:
        degrees_of_freedom = np.where(
            self._is_conservative, min(self._seed_counts) - 1, self._compute_satterthwaite_dof(variances)
        )
        return _Distribution(center, np.sqrt(np.sum(variances, 0)), degrees_of_freedom, skewness)

    def _apply_skewness(self, direction: int) -> _Distribution:
        """Return Welch's distribution, with the contrast's skewness in `direction`."""
        terms = [
            factor * estimate_skewness(sample, direction * np.sign(weight))
            for (sample, weight), factor in zip(self._terms, self._skewness_factors, strict=True)
        ]
        return self._make_distribution(self.value, self._variances, np.sum(terms, 0))

    def _apply_tie_allowance(self, direction: int) -> _Distribution:
        """Return the distribution after moving one run of each tie, where that moves the contrast in `direction`."""
        center, variances = self.value, []
        for (sample, weight), variance, count in zip(self._terms, self._variances, self._seed_counts, strict=True):
            # Ties at the maximum suggest unobserved lower runs, which shift the contrast opposite to `weight`.
            oriented_sample = sample if weight * direction < 0 else -sample
            shift = abs(weight) * compute_tie_distance(oriented_sample, self._largest_sd) / count
            center = center + direction * shift
            variances.append(variance + shift**2)
        return self._make_distribution(center, variances, np.zeros(()))

    def _compute_margin(self, direction: int, alpha: float, skewness_noise: Array | float = 0) -> Array:
        """Return the distance from `value` to the lower (`direction` −1) or upper (1) end of the interval."""
        skewed, *tied = self._make_candidates(direction)
        skewed = skewed._replace(skewness=skewed.skewness + skewness_noise)
        margins = [
            direction * (center - self.value)
            + standard_error * correct_quantile(compute_t_quantile(degrees_of_freedom, alpha), skewness)
            for center, standard_error, degrees_of_freedom, skewness in (skewed, *tied)
        ]
        return np.asarray(functools.reduce(np.maximum, margins))

    def compute_interval(self, alpha: float) -> tuple[Array, Array]:
        """Return the lower and upper ends of the 1 − `alpha` confidence interval."""
        return self.value - self._compute_margin(-1, alpha), self.value + self._compute_margin(1, alpha)

    def compute_p_value(self, null: float = 0) -> Array:
        """Return the two-sided p-value of the hypothesis that the contrast equals `null`.

        It is below `alpha` exactly when `null` lies outside `compute_interval(alpha)`.
        """
        tail_probabilities = [
            [
                special.stdtr(
                    degrees_of_freedom, -invert_correction(direction * (null - center) / standard_error, skewness)
                )
                for center, standard_error, degrees_of_freedom, skewness in self._make_candidates(direction)
            ]
            for direction in (-1, 1)
        ]
        return np.asarray(2 * np.max(tail_probabilities, 1).min(0))

    def compute_welch_p_value(self, null: float = 0) -> Array:
        """Return the two-sided p-value of the unwidened Welch t-test that the contrast equals `null`."""
        statistic = abs(self.value - null) / self._standard_error
        return np.asarray(2 * special.stdtr(self._compute_satterthwaite_dof(self._variances), -statistic))

    def compute_power(self, null: float, alpha: float) -> float:
        """Return the probability that new samples reject `null` at level `alpha`.

        The populations are assumed to have the moments and ties of the samples, which must be one-dimensional. The t
        statistic is modeled as noncentral t, and a new sample's skewness as normal around the observed one, with
        variance 6 / n.
        """
        noise_sd = np.sqrt(
            sum(6 * factor**2 / count for factor, count in zip(self._skewness_factors, self._seed_counts, strict=True))
        )
        noise_sd *= compute_skewness_scale(min(self._seed_counts))
        noise = noise_sd * special.ndtri((np.arange(POWER_QUANTILE_COUNT) + 0.5) / POWER_QUANTILE_COUNT)
        critical_values = self._compute_margin(-1 if self.value > null else 1, alpha, noise) / self._standard_error
        noncentrality = abs(self.value - null) / self._standard_error
        degrees_of_freedom = self._compute_satterthwaite_dof(self._variances)
        return float(stats.nct.sf(critical_values, degrees_of_freedom, noncentrality).mean())


class PairedContrast(Contrast):
    """The mean difference between two samples whose elements are paired, because each pair comes from one run.

    Its test is the *widened paired t-test*: the one-sample t-test of the differences, with the skewness correction and
    the tie allowance. `compute_welch_p_value` gives the unwidened paired t-test.
    """

    def __init__(self, sample: Array, baseline: Array, seed_count: int | None = None) -> None:
        """Define the mean of `sample` − `baseline`. `seed_count` has the same meaning as in `Contrast`."""
        super().__init__([sample - baseline], (1,), seed_count=seed_count)
        self._paired_samples = sample, baseline

    def _make_candidates(self, direction: int) -> list[_Distribution]:
        """Add the tie allowance of the two samples, since subtraction hides a tie at either sample's bound."""
        sample, baseline = self._paired_samples
        largest_sd = np.maximum(sample.std(-1, ddof=1), baseline.std(-1, ddof=1))
        shifts = [
            compute_tie_distance(values, largest_sd) / self._seed_counts[0]
            for values in (-direction * sample, direction * baseline)
        ]
        variance = self._variances[0] + np.sum(np.square(shifts), 0)
        tied = self._make_distribution(self.value + direction * np.sum(shifts, 0), [variance], np.zeros(()))
        return [*super()._make_candidates(direction), tied]
