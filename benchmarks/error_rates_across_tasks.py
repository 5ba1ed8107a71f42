"""Measures the miss rates of the intervals across tasks: python -m benchmarks.error_rates_across_tasks.

A suite has one population of scores for each task. The real populations are those of benchmarks/error_rates.py.
"""

from collections.abc import Callable, Sequence

import numpy as np
import scipy.stats

from benchmarks.common import print_table
from benchmarks.error_rates import REAL_SCORES
from grouplearn.report.stats import stratified
from grouplearn.report.stats.estimates import Estimate
from grouplearn.report.stats.intervals import ALPHA, is_outside
from grouplearn.state import Array

TRIAL_COUNT = 2000
POPULATION_SIZE = 300  # a multiple of 4 and of the real populations' sizes
SEED_COUNTS = {"3": (3,), "5": (5,), "10": (10,), "10 and 5": (10, 5)}  # the tasks cycle through each tuple

Suite = list[Array]
"""One population, or one sample, for each task."""


def make_normal_population(mean: float, sd: float) -> Array:
    """Return POPULATION_SIZE evenly spaced quantiles of the normal distribution with `mean` and `sd`."""
    return np.asarray(scipy.stats.norm.ppf((np.arange(POPULATION_SIZE) + 0.5) / POPULATION_SIZE, mean, sd))


def make_real_suite(start_index: int, task_count: int) -> Suite:
    """Return `task_count` consecutive CartPole populations, from `start_index` on.

    Scores are normalized so that 0 is about an untrained agent's score and 1 is the maximum.
    """
    populations = [(np.repeat(scores, POPULATION_SIZE // len(scores)) - 20) / 180 for scores in REAL_SCORES]
    return [populations[(start_index + task) % len(populations)] for task in range(task_count)]


SKEWED = np.exp(make_normal_population(-1, 1))
BIMODAL = np.r_[make_normal_population(0, 0.03)[1::3], np.repeat(make_normal_population(1, 0.1)[1::3], 2)]
SYNTHETIC_SUITES: list[Suite] = [
    *([make_normal_population(0.7, 0.2)] * task_count for task_count in (2, 7)),
    *([make_normal_population(mean, 0.1) for mean in np.linspace(0, 1, task_count)] for task_count in (2, 3, 7)),
    [make_normal_population(0.7, sd) for sd in (0.02, 0.1, 0.5)],
    [SKEWED] * 3,
    [BIMODAL] * 3,
]
REAL_SUITES: list[Suite] = [
    *(make_real_suite(start, task_count) for task_count in (2, 3) for start in range(0, 10, 2)),
    *(make_real_suite(start, 7) for start in (0, 5)),
    make_real_suite(0, 1) * 3,
]


class Simulation:
    """A Monte Carlo simulation of `trial_count` trials. The tasks cycle through `seed_counts` for their sample sizes.

    Each `simulate_` method returns the fraction of trials in which an interval misses the true value.
    """

    def __init__(self, seed_counts: Sequence[int], trial_count: int) -> None:
        self.seed_counts, self.trial_count, self.rng = seed_counts, trial_count, np.random.default_rng(0)

    def draw_samples(self, suite: Suite) -> list[Suite]:
        """Return, for each trial, one sample from each population of `suite`."""
        seed_counts = np.resize(self.seed_counts, len(suite))
        task_samples = [
            self.rng.choice(task, (self.trial_count, count)) for task, count in zip(suite, seed_counts, strict=True)
        ]
        return [list(trial) for trial in zip(*task_samples, strict=True)]

    def simulate_interquartile_mean(self, suite: Suite) -> float:
        """Return the miss rate of the interval for the interquartile mean of `suite`."""
        return _compute_miss_rate(
            _compute_true_iqm(suite), [stratified.estimate_stratified_iqm(trial) for trial in self.draw_samples(suite)]
        )

    def simulate_self_normalized_iqm(self, suite: Suite) -> float:
        """Return the miss rate of the interquartile mean of `suite`, with each task divided by its sample mean.

        This is the case of the best method in a report, whose mean on each task normalizes that task's scores.
        """
        true_values, estimates = [], []
        for trial in self.draw_samples(suite):
            scales = [max(0.05, scores.mean()) for scores in trial]
            true_values.append(_compute_true_iqm([task / scale for task, scale in zip(suite, scales, strict=True)]))
            estimates.append(
                stratified.estimate_stratified_iqm(
                    [scores / scale for scores, scale in zip(trial, scales, strict=True)]
                )
            )
        return _compute_miss_rate(np.array(true_values), estimates)

    def simulate_percentile_bootstrap(self, suite: Suite) -> float:
        """Return the miss rate of rliable's interval on `suite`, or NaN for unequal seed counts, which it rejects."""
        if len(self.seed_counts) > 1:
            return np.nan
        resample_indices = self.rng.integers(self.seed_counts[0], size=(500, len(suite), self.seed_counts[0]))
        estimates = []
        for trial in self.draw_samples(suite):
            sorted_scores = np.sort(
                np.take_along_axis(np.array([trial]), resample_indices, -1).reshape(len(resample_indices), -1)
            )
            bootstrap_iqms = sorted_scores[:, sorted_scores.shape[1] // 4 : -(sorted_scores.shape[1] // 4)].mean(-1)
            estimates.append(Estimate(0, *np.quantile(bootstrap_iqms, [ALPHA / 2, 1 - ALPHA / 2])))
        return _compute_miss_rate(_compute_true_iqm(suite), estimates)

    def _simulate_improvement(self, suite: Suite, baseline: Suite) -> float:
        """Return the miss rate of the interval for the probability of improvement of `suite` over `baseline`."""
        true_value = np.mean(
            [stratified.compute_win_matrix(*pair).mean() for pair in zip(suite, baseline, strict=True)]
        )
        trials = zip(self.draw_samples(suite), self.draw_samples(baseline), strict=True)
        return _compute_miss_rate(
            true_value, [stratified.estimate_improvement_probability(*trial).estimate for trial in trials]
        )

    def simulate_null_improvement(self, suite: Suite) -> float:
        """Return the miss rate for the probability of improvement of `suite` over itself."""
        return self._simulate_improvement(suite, suite)

    def simulate_improvement_over_baselines(self, suite: Suite) -> float:
        """Return the maximum miss rate for the probability of improvement of `suite` over three baselines.

        The baselines are `suite` with its tasks rotated, `suite` shifted down, and nearly constant scores.
        """
        shifted_down = [task - 1.5 * task.std() for task in suite]
        low_variance = [make_normal_population(float(np.median(task)), 1e-3) for task in suite]
        return max(
            self._simulate_improvement(suite, baseline)
            for baseline in (suite[1:] + suite[:1], shifted_down, low_variance)
        )

    def simulate_paired_improvement(self, suite: Suite) -> float:
        """Return the maximum miss rate for the probability that `suite` beats another agent of the same runs.

        The other agent's scores are those of `suite` in reverse order, and the same shifted down.
        """
        rates = []
        for shift in (0, 1.5):
            differences = [task - (task[::-1] - shift * task.std()) for task in suite]
            true_value = (1 + np.sign(differences).mean()) / 2
            tests = [
                stratified.estimate_paired_improvement_probability(trial, [0 * task for task in trial])
                for trial in self.draw_samples(differences)
            ]
            rates.append(_compute_miss_rate(true_value, [test.estimate for test in tests]))
        return max(rates)

    def simulate_profile(self, suite: Suite) -> float:
        """Return the maximum miss rate of the performance profile of `suite` over five thresholds."""
        thresholds = np.quantile(np.concatenate(suite), [0.05, 0.25, 0.5, 0.75, 0.95])
        true_value = (np.concatenate(suite)[:, None] > thresholds).mean(0)
        misses = [
            is_outside(true_value, stratified.compute_performance_profile(trial, thresholds)[1])
            for trial in self.draw_samples(suite)
        ]
        return float(np.mean(misses, 0).max())


def _compute_true_iqm(suite: Suite) -> float:
    ordered = np.sort(np.concatenate(suite))
    return float(ordered[len(ordered) // 4 : -len(ordered) // 4].mean())


def _compute_miss_rate(true_value: Array | float, estimates: list[Estimate]) -> float:
    _, low, high = np.array(estimates, float).T
    return float(is_outside(true_value, (low, high)).mean())


Method = Callable[[Simulation, Suite], float]
REPORT_METHODS: dict[str, Method] = {
    "Interquartile mean": Simulation.simulate_interquartile_mean,
    "Interquartile mean, scaled by the same runs": Simulation.simulate_self_normalized_iqm,
    "Probability of improvement, between equals": Simulation.simulate_null_improvement,
    "Probability of improvement, otherwise": Simulation.simulate_improvement_over_baselines,
    "Probability of improvement, within runs": Simulation.simulate_paired_improvement,
    "A point of a profile": Simulation.simulate_profile,
}
REFERENCE_METHODS: dict[str, Method] = {
    "Interquartile mean by rliable's bootstrap": Simulation.simulate_percentile_bootstrap
}


def main() -> None:
    """Print each method's mean and maximum miss rate over the suites."""
    headers = [
        "Miss rate, %",
        *(f"{source}, {seed_counts}" for source in ("Synthetic", "Real") for seed_counts in SEED_COUNTS),
    ]
    rows = []
    for name, method in (REPORT_METHODS | REFERENCE_METHODS).items():
        row = [name]
        for suites in (SYNTHETIC_SUITES, REAL_SUITES):
            for seed_counts in SEED_COUNTS.values():
                rates = [100 * method(Simulation(seed_counts, TRIAL_COUNT), suite) for suite in suites]
                row.append("" if np.isnan(rates[0]) else f"{np.mean(rates):.1f} ({max(rates):.1f})")
        rows.append(row)
    print_table("The mean over suites of tasks, and the worst suite, by the number of seeds", headers, rows)


if __name__ == "__main__":
    main()
