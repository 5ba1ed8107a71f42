"""Statistics across tasks, after Agarwal et al. (2021). All tasks have equal weight, whatever their seed counts.

The point estimates equal rliable's. The 95% intervals are wider than its percentile bootstrap, which is too narrow with
few seeds. They treat the tasks as fixed, and do not generalize to other tasks. benchmarks/error_rates_across_tasks.py
measures their miss rates.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from grouplearn.report.stats.estimates import Estimate, HypothesisTest
from grouplearn.report.stats.intervals import ALPHA, Bounds
from grouplearn.state import Array

RESAMPLE_COUNT = 2000
MIN_SEEDS_PER_TASK = 3  # an interval requires this many seeds on every task
STRATIFIED_TEST = "stratified Mann-Whitney test, with Brunner and Munzel's variance where that is larger"
SIGN_TEST = "stratified sign test, paired within runs"
Z_CRITICAL = float(special.ndtri(1 - ALPHA / 2))

ScoresByTask = Sequence[Array]
"""For each task, one score per seed."""


def estimate_stratified_iqm(scores: ScoresByTask) -> Estimate:
    """Return the interquartile mean of all runs in `scores`, with a stratified bootstrap interval."""
    seed_counts = tuple(map(len, scores))
    # rliable trims an integer number of runs from each end. Each task's runs count as repeated up to a common multiple.
    run_count = math.lcm(*seed_counts) * len(seed_counts)
    trim_fraction = run_count // 4 / run_count
    pooled_scores = np.concatenate(scores)
    value = float(
        _compute_trimmed_mean(
            pooled_scores, np.repeat(1 / np.array(seed_counts), seed_counts) / len(seed_counts), trim_fraction
        )
    )
    if min(seed_counts) < MIN_SEEDS_PER_TASK:
        return Estimate(value)
    bootstrap_iqms = _compute_trimmed_mean(pooled_scores, _compute_bootstrap_weights(seed_counts), trim_fraction)
    # Take the union of two intervals. The percentile interval accounts for skewness, and the t interval for a variance
    # that is estimated, possibly from only a few of the tasks.
    low, high = np.quantile(bootstrap_iqms, [ALPHA / 2, 1 - ALPHA / 2])
    half_width = (
        special.stdtrit((min(seed_counts) - 1) * math.sqrt(len(seed_counts) / 2), 1 - ALPHA / 2) * bootstrap_iqms.std()
    )
    return Estimate(value, float(min(low, value - half_width)), float(max(high, value + half_width)))


def _compute_trimmed_mean(values: Array, weights: Array, trim_fraction: float) -> Array:
    """Return the weighted mean of `values` after removing `trim_fraction` of the weight from each end.

    `weights` has a row for each value, and may have a column for each resample.
    """
    order = np.argsort(values)
    cumulative_weights = weights[order]
    np.cumsum(cumulative_weights, 0, out=cumulative_weights)
    np.clip(cumulative_weights, trim_fraction, 1 - trim_fraction, out=cumulative_weights)
    cumulative_weights -= trim_fraction  # the untrimmed weight up to each value, for summation by parts
    return np.asarray(-np.diff(values[order], append=0) @ cumulative_weights / (1 - 2 * trim_fraction))


@functools.lru_cache(maxsize=4)
def _compute_bootstrap_weights(seed_counts: tuple[int, ...]) -> Array:
    """Return the weight of each run (row) in each resample (column), for tasks with `seed_counts` runs.

    A resample draws n − 1 of a task's n runs, which makes the bootstrap variance unbiased.
    """
    rng = np.random.default_rng(0)
    draws = [
        rng.multinomial(count - 1, np.full(count, 1 / count), RESAMPLE_COUNT) / (count - 1) for count in seed_counts
    ]
    return np.ascontiguousarray(np.concatenate(draws, -1).T) / len(seed_counts)


def compute_win_matrix(scores: Array, baseline: Array) -> Array:
    """Return a matrix that compares each run of `scores` (row) with each run of `baseline` (column) on one task.

    An element is 1 if the score is higher than the baseline, 0 if it is lower, and 0.5 for a tie.
    """
    return np.asarray((1 + np.sign(scores[:, None] - baseline)) / 2)


def estimate_improvement_probability(scores: ScoresByTask, baseline: ScoresByTask) -> HypothesisTest:
    """Estimate the probability of improvement of `scores` over `baseline`, and test whether it equals 0.5.

    It is the probability that a run scores higher than a baseline run on a uniformly random task. A tie counts 0.5.
    """
    win_matrices = [compute_win_matrix(*pair) for pair in zip(scores, baseline, strict=True)]
    value = float(np.mean([wins.mean() for wins in win_matrices]))
    if min(min(wins.shape) for wins in win_matrices) < MIN_SEEDS_PER_TASK:
        return HypothesisTest(Estimate(value))
    # The estimate is treated as a binomial proportion with an effective sample size. Mann and Whitney's variance gives
    # that size if both methods have equal spread, and Brunner and Munzel's gives a smaller one if they do not.
    mann_whitney_variance = sum((sum(wins.shape) + 1) / (3 * wins.size) for wins in win_matrices)
    brunner_munzel_variance = sum(
        wins.mean(1 - axis).var(ddof=1) / wins.shape[axis] for wins in win_matrices for axis in (0, 1)
    )
    effective_size = len(win_matrices) ** 2 / max(
        mann_whitney_variance, brunner_munzel_variance / (value * (1 - value)) if brunner_munzel_variance else 0
    )
    center = (effective_size * value + Z_CRITICAL**2 / 2) / (effective_size + Z_CRITICAL**2)  # Wilson's interval
    half_width = (
        Z_CRITICAL
        * math.sqrt(effective_size * value * (1 - value) + Z_CRITICAL**2 / 4)
        / (effective_size + Z_CRITICAL**2)
    )
    p_value = 2 * special.ndtr(-2 * abs(value - 0.5) * math.sqrt(effective_size))
    return HypothesisTest(
        Estimate(value, max(0.0, center - half_width), min(1.0, center + half_width)), float(p_value), STRATIFIED_TEST
    )


def compute_wins(scores: Array, baseline: Array, is_paired: bool) -> Array:
    """Return `compute_win_matrix` of `scores` and `baseline`, or with `is_paired` only each run against itself."""
    return np.asarray((1 + np.sign(scores - baseline)) / 2) if is_paired else compute_win_matrix(scores, baseline)


def estimate_paired_improvement_probability(scores: ScoresByTask, baseline: ScoresByTask) -> HypothesisTest:
    """Estimate the probability that `scores` exceeds `baseline` within a run, and test whether it equals 0.5.

    The task is uniformly random, and a tie counts 0.5. With equal seed counts and no ties, the interval and the test
    are the exact binomial ones (Clopper and Pearson's).
    """
    wins_by_task = [compute_wins(*pair, is_paired=True) for pair in zip(scores, baseline, strict=True)]
    value = float(np.mean([wins.mean() for wins in wins_by_task]))
    if min(map(len, wins_by_task)) < MIN_SEEDS_PER_TASK:
        return HypothesisTest(Estimate(value))
    effective_size = len(wins_by_task) ** 2 / sum(1 / len(wins) for wins in wins_by_task)
    win_count, loss_count = value * effective_size, (1 - value) * effective_size
    low = special.betaincinv(win_count, loss_count + 1, ALPHA / 2) if win_count else 0
    high = special.betaincinv(win_count + 1, loss_count, 1 - ALPHA / 2) if loss_count else 1
    p_value = 2 * special.betainc(max(win_count, loss_count), min(win_count, loss_count) + 1, 0.5)
    return HypothesisTest(Estimate(value, float(low), float(high)), min(1.0, float(p_value)), SIGN_TEST)


def compute_performance_profile(scores: ScoresByTask, thresholds: Array) -> tuple[Array, Bounds]:
    """Return the fraction of the runs in `scores` above each of `thresholds`, and its interval.

    The interval is Price and Bonett's, for a mean of proportions.
    """
    counts_above = np.array([(task_scores[:, None] > thresholds).sum(0) for task_scores in scores])
    seed_counts, task_count = np.array([[len(task_scores)] for task_scores in scores]), len(scores)
    adjusted_counts = seed_counts + 4 / task_count
    fractions = (counts_above + 2 / task_count) / adjusted_counts
    half_width = Z_CRITICAL * np.sqrt((fractions * (1 - fractions) / (adjusted_counts - 1)).sum(0)) / task_count
    half_width += 0.5 / seed_counts.sum()  # continuity correction: a fraction changes in increments of one run
    return (counts_above / seed_counts).mean(0), (
        np.clip(fractions.mean(0) - half_width, 0, 1),
        np.clip(fractions.mean(0) + half_width, 0, 1),
    )
