"""The two corrections that widen a t interval: for skewness, and for ties at a bound. Seeds lie along the last axis.

A t interval assumes normal scores. A small sample of skewed scores often lacks the distribution's tail, which biases
its mean and its variance together. So each end of a widened interval is the most distant of three:

- the t interval's;
- Johnson's (1978) Cornish-Fisher correction of it for the sample's skewness;
- if seeds tie at a bound, the t interval's after one tied run is moved far from that bound (the tie allowance).
"""

import numpy as np
from scipy import special

from grouplearn.state import Array

MIN_TIE_FRACTION = 0.1
TIE_TOLERANCE = 1e-9  # relative: smoothing a curve that is constant at its maximum leaves rounding errors
# An unobserved run is assumed to lie this many SDs of the most variable sample from the tied value. The distance is at
# least this fraction of the tied value, for the case where every sample is nearly constant.
TIE_DISTANCE_SDS, TIE_DISTANCE_FRACTION = 3, 0.25
MIN_SKEWNESS_SEEDS, ASSUMED_SKEWNESS = 5, 0.75


def compute_t_quantile(degrees_of_freedom: Array | int, alpha: float) -> Array:
    """Return the critical value of a two-sided t-test at level `alpha`, with `degrees_of_freedom`."""
    return np.asarray(-special.stdtrit(degrees_of_freedom, alpha / 2))


def divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """Return `numerator` / `denominator`, or 0 where `denominator` is not positive."""
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.inf))


def compute_skewness_scale(seed_count: int) -> float:
    """Return the factor that corrects the skewness of `seed_count` scores, which is biased toward 0."""
    return 1 + 6 / seed_count


def estimate_skewness(sample: Array, direction: float) -> Array:
    """Return the bias-corrected skewness of `direction` × `sample`, where `direction` is 1 or −1.

    It is 0 for a constant sample, and at least ASSUMED_SKEWNESS in either direction with too few seeds to estimate it.
    """
    seed_count = sample.shape[-1]
    z_scores = divide_or_zero(sample - sample.mean(-1, keepdims=True), sample.std(-1, ddof=1, keepdims=True))
    cubes = direction * (z_scores * z_scores * z_scores).sum(-1)
    skewness = cubes * seed_count / (seed_count - 1) / max(1, seed_count - 2)
    if seed_count < MIN_SKEWNESS_SEEDS:
        return np.asarray(np.maximum(skewness, ASSUMED_SKEWNESS))
    return np.asarray(skewness * compute_skewness_scale(seed_count))


def correct_quantile(quantile: Array, skewness: Array) -> Array:
    """Return Johnson's multiplier of a standard error, which is never below the t `quantile`.

    `skewness` is the estimator's, and positive if its long tail points toward the end being computed.
    """
    return np.asarray(quantile + np.maximum(skewness, 0) * (2 * quantile**2 + 1) / 6)


def invert_correction(multiplier: Array, skewness: Array) -> Array:
    """Return the quantile that `correct_quantile` maps to `multiplier` at `skewness`, or 0 if no positive one does."""
    coefficient = np.maximum(skewness, 0) / 6
    remainder = np.maximum(multiplier - coefficient, 0)
    return np.asarray(2 * remainder / (1 + np.sqrt(1 + 8 * coefficient * remainder)))


def has_ties_at_max(sample: Array) -> Array:
    """Return whether at least two seeds of `sample`, and at least MIN_TIE_FRACTION of them, equal its maximum."""
    maximum = sample.max(-1, keepdims=True)
    tie_count = (sample >= maximum - TIE_TOLERANCE * abs(maximum)).sum(-1)
    return (tie_count >= 2) & (tie_count / sample.shape[-1] >= MIN_TIE_FRACTION)


def has_ties_at_bound(sample: Array) -> Array:
    """Return whether seeds of `sample` tie at its maximum or minimum, which indicates a ceiling or floor effect."""
    return has_ties_at_max(sample) | has_ties_at_max(-sample)


def compute_tie_distance(sample: Array, sd: Array) -> Array:
    """Return how far below a tied maximum of `sample` an unobserved run is assumed to lie, or 0 without such a tie.

    `sd` is the standard deviation that scales the distance.
    """
    return np.where(
        has_ties_at_max(sample), np.maximum(TIE_DISTANCE_SDS * sd, TIE_DISTANCE_FRACTION * abs(sample.max(-1))), 0
    )


def apply_tie_allowance(sample: Array) -> Array:
    """Return a copy of `sample` in which one run of a tied maximum is lowered by the tie distance."""
    lowered = np.sort(sample).astype(float)
    lowered[..., -1] -= compute_tie_distance(sample, sample.std(-1, ddof=1))
    return lowered
