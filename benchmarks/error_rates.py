"""Measures the error rates of the report's intervals and verdicts: python -m benchmarks.error_rates.

Each Monte Carlo trial samples scores, with replacement, from a population whose true mean is known. The real
populations are the columns of cartpole_scores.csv, whose headings give the measure and the training overrides. The
populations of held_out_scores.csv were not used to calibrate the methods.
"""

import itertools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.stats

from benchmarks.common import print_table
from grouplearn.report.papers import claims
from grouplearn.report.stats import estimates, intervals
from grouplearn.report.stats.contrast import Contrast, PairedContrast
from grouplearn.report.stats.intervals import ALPHA, Bounds, is_outside
from grouplearn.state import Array

SEED_COUNTS = (5, 10, 30)
TRIAL_COUNT = 20_000
MAX_POWER_SEEDS = 150
HELD_OUT_MEASURES = {"Greedy curves": "curve", "Acrobot": "Acrobot", "Overestimation": "overestimation"}
FAMILY_SIZE = claims.FAMILY_SIZES[claims.GROUP_LEARNING]


def read_populations(file_name: str, measure: str = "") -> list[Array]:
    """Return the columns of `file_name`, in this directory, whose headings start with `measure`."""
    table = pd.read_csv(Path(__file__).with_name(file_name), index_col="seed")
    return [table[name].dropna().to_numpy() for name in table if name.startswith(measure)]


def read_paired_populations(file_name: str, measure: str) -> list[Array]:
    """Return a64's and a16's columns of `measure` in `file_name`, as two rows for each condition that has both."""
    table = pd.read_csv(Path(__file__).with_name(file_name), index_col="seed")
    names = [name for name in table if name.startswith(measure) and "of a64: roster=a64_a16" in name]
    pairs = [[name, name.replace("of a64", "of a16")] for name in names]
    return [table[pair].dropna().to_numpy().T for pair in pairs]


SCORES, EPISODE_COUNTS, IDENTICAL_AGENT_SCORES = (
    read_populations("cartpole_scores.csv", measure) for measure in ("score", "episodes", "mean score of twins")
)
REAL_SCORES = SCORES + IDENTICAL_AGENT_SCORES
# There are enough quantiles that a sample almost never contains a duplicate.
_STANDARD_NORMAL = scipy.stats.norm.ppf((np.arange(100_000) + 0.5) / 100_000)

Case = Sequence[Array]
"""One population for each sample that a method takes."""


def make_normal_population(mean: float = 100, sd: float = 10) -> Array:
    """Return a population of evenly spaced quantiles of the normal distribution with `mean` and `sd`."""
    return mean + sd * _STANDARD_NORMAL


def make_paired_normal_population(correlation: float, sd: float) -> Array:
    """Return two rows of normal scores with `correlation`. Their SDs are `sd` and 10."""
    covariance = 10 * sd * correlation
    rng = np.random.default_rng(0)
    return rng.multivariate_normal([100, 100], [[sd**2, covariance], [covariance, 100]], 100_000).T


def compute_miss_rate(true_value: Array | float, bounds: Bounds) -> float:
    """Return the fraction of the intervals in `bounds` that exclude `true_value`. Zero-width intervals are skipped."""
    return float(is_outside(true_value, bounds)[intervals.has_width(bounds)].mean())


def select_testable(samples: list[Array]) -> list[Array]:
    """Return the trials of `samples` in which any sample varies. For the others, the report prints no p-value."""
    is_testable = np.any([np.ptp(sample, -1) > 0 for sample in samples], 0)
    return [sample[is_testable] for sample in samples]


class Simulation:
    """A Monte Carlo simulation of `trial_count` trials, each with `seed_count` seeds per sample.

    Each `simulate_` method returns the fraction of trials in which an interval misses the true value, or a test rejects
    a true null hypothesis.
    """

    def __init__(self, seed_count: int, trial_count: int) -> None:
        self.seed_count, self.trial_count, self.rng = seed_count, trial_count, np.random.default_rng(0)

    def draw_samples(self, population: Array, seed_count: int | None = None) -> Array:
        """Return one row of `seed_count` draws from `population` per trial. The default is the simulation's count."""
        return self.rng.choice(population, (self.trial_count, seed_count or self.seed_count))

    def simulate_mean(self, population: Array) -> float:
        """Return the miss rate of the interval for the mean of `population`."""
        return compute_miss_rate(population.mean(), intervals.compute_mean_interval(self.draw_samples(population)))

    def simulate_unwidened_student(self, population: Array) -> float:
        """Return the miss rate of Student's interval for the mean of `population`, with no widening."""
        sample = self.draw_samples(population)
        margin = scipy.stats.t.isf(ALPHA / 2, self.seed_count - 1) * scipy.stats.sem(sample, -1)
        return float((abs(sample.mean(-1) - population.mean()) > margin).mean())

    def simulate_interquartile_mean(self, population: Array) -> float:
        """Return the miss rate of the interval for the interquartile mean of `population`."""
        # Repeating the population makes a quarter of its size an integer.
        true_iqm = scipy.stats.trim_mean(np.repeat(population, 4), intervals.TRIM_FRACTION)
        return compute_miss_rate(true_iqm, intervals.compute_iqm_interval(self.draw_samples(population)))

    def simulate_median(self, population: Array) -> float:
        """Return the miss rate of the interval for the median of `population`, or NaN with too few seeds for one."""
        bounds = intervals.compute_median_interval(self.draw_samples(population))
        return is_outside(np.median(population), bounds).mean() if bounds else np.nan

    def _compute_null_p_values(
        self, case: Case, weights: Sequence[float], last_seed_count: int | None = None, strict: bool = False
    ) -> Array:
        """Return each trial's p-value for the true value of the contrast of `case` with `weights`.

        `last_seed_count` overrides the size of the last sample, and `strict` is passed to `Contrast`.
        """
        samples = [*map(self.draw_samples, case[:-1]), self.draw_samples(case[-1], last_seed_count)]
        contrast = Contrast(select_testable(samples), weights, strict)
        return contrast.compute_p_value(float(np.dot(weights, [population.mean() for population in case])))

    def simulate_difference(self, *case: Array) -> float:
        """Return the type I error rate of the test of the difference between the two populations of `case`."""
        return (self._compute_null_p_values(case, (1, -1)) < ALPHA).mean()

    def simulate_difference_from_30_seeds(self, *case: Array) -> float:
        """Return the type I error rate of the difference test when the second sample of `case` has 30 seeds."""
        return (self._compute_null_p_values(case, (1, -1), last_seed_count=30) < ALPHA).mean()

    def draw_pairs(self, first: Array, second: Array) -> tuple[Array, Array]:
        """Return samples of the same runs from `first` and `second`, without the trials whose differences are equal."""
        indices = self.draw_samples(np.arange(len(first)))
        indices = indices[np.ptp((first - second)[indices], -1) > 0]
        return first[indices], second[indices]

    def simulate_paired_difference(self, first: Array, second: Array) -> float:
        """Return the miss rate of the interval for the mean of `first` − `second`, which are paired by run."""
        bounds = PairedContrast(*self.draw_pairs(first, second)).compute_interval(ALPHA)
        return compute_miss_rate(first.mean() - second.mean(), bounds)

    def simulate_unwidened_paired_test(self, first: Array, second: Array) -> float:
        """Return the type I error rate of the paired t-test between the populations `first` and `second`."""
        sample, baseline = self.draw_pairs(first - first.mean(), second - second.mean())
        return (scipy.stats.ttest_rel(sample, baseline, axis=-1).pvalue < ALPHA).mean()

    def simulate_unwidened_welch(self, first: Array, second: Array) -> float:
        """Return the type I error rate of Welch's t-test between the populations `first` and `second`."""
        samples = [self.draw_samples(population) - population.mean() for population in (first, second)]
        summaries = [
            value for sample in samples for value in (sample.mean(-1), sample.std(-1, ddof=1), self.seed_count)
        ]
        return (scipy.stats.ttest_ind_from_stats(*summaries, equal_var=False).pvalue < ALPHA).mean()

    def simulate_difference_of_differences(self, *case: Array) -> float:
        """Return the type I error rate of the test of (a − b) − (c − d), for the four populations of `case`."""
        return (self._compute_null_p_values(case, (1, -1, -1, 1)) < ALPHA).mean()

    def simulate_ratio(self, first: Array, second: Array) -> float:
        """Return the type I error rate of the test of the ratio of the means of `first` and `second`."""
        return (self._compute_null_p_values([first, second], (1, -first.mean() / second.mean())) < ALPHA).mean()

    def simulate_familywise_error(self, *case: Array) -> float:
        """Return the familywise error rate over FAMILY_SIZE claims about the difference between the pair `case`.

        Each claim's true value equals its threshold, so any verdict for or against it is an error.
        """
        p_values = self._compute_null_p_values(case, (1, -1), strict=True)
        # Holm's method rejects nothing unless the smallest p-value times FAMILY_SIZE is below ALPHA.
        return 1 - (FAMILY_SIZE * p_values >= ALPHA).mean() ** FAMILY_SIZE

    def simulate_no_effect(self, first: Array, baseline: Array) -> float:
        """Return the rate of false "no effect" verdicts for the population `first` against `baseline`.

        A true effect below NEGLIGIBLE_FRACTION of the baseline is increased to that margin, so the verdict is always an
        error.
        """
        margin, effect = claims.NEGLIGIBLE_FRACTION * baseline.mean(), first.mean() - baseline.mean()
        if abs(effect) < margin:
            first = first - effect + np.copysign(margin, effect)
        samples = select_testable([self.draw_samples(first), self.draw_samples(baseline)])
        contrast = Contrast(samples, strict=True)
        trial_statistics = np.array(
            [
                contrast.value,
                *contrast.compute_interval(ALPHA),
                FAMILY_SIZE * contrast.compute_p_value(),
                samples[1].mean(-1),
            ]
        ).T
        verdicts = [
            claims.decide_verdict(estimates.Estimate(*estimate), p_value, 0, baseline_mean)
            for *estimate, p_value, baseline_mean in trial_statistics.tolist()
        ]
        return verdicts.count("no effect") / len(verdicts)

    def simulate_published_mean(self, population: Array) -> float:
        """Return the rate at which a mean of ten seeds from the same `population` is reported as different."""
        published = self.draw_samples(population, 10)
        return intervals.is_implausible_mean(
            published.mean(-1), self.draw_samples(population), 10, published.std(-1, ddof=1)
        ).mean()

    def simulate_single_run_prediction(self, population: Array) -> float:
        """Return the miss rate of the 95% prediction interval for one more run from `population`."""
        return compute_miss_rate(
            self.draw_samples(population, 1)[:, 0],
            intervals.compute_prediction_interval(self.draw_samples(population), 1, 0),
        )

    def simulate_published_single_seed(self, population: Array) -> float:
        """Return the rate at which a single run from the same `population` is reported as different."""
        return intervals.is_implausible_mean(
            self.draw_samples(population, 1)[:, 0], self.draw_samples(population), 1, 0
        ).mean()


NORMAL_CASES: list[Case] = [[make_normal_population()]]
NORMAL_PAIRS: list[Case] = [[make_normal_population(sd=sd), make_normal_population()] for sd in (2.5, 10, 40)]
NORMAL_QUADRUPLES: list[Case] = [
    [make_normal_population(sd=sd), make_normal_population(), make_normal_population(), make_normal_population()]
    for sd in (10, 40)
]
# A "no effect" verdict requires an interval about as narrow as its margin, so these pairs have small SDs.
NARROW_PAIRS: list[Case] = [[make_normal_population(sd=sd), make_normal_population(sd=sd)] for sd in (1, 2, 4, 8)]
REAL_CASES: list[Case] = [[population] for population in REAL_SCORES + EPISODE_COUNTS]
REAL_PAIRS: list[Case] = [
    pair for populations in (REAL_SCORES, EPISODE_COUNTS) for pair in itertools.product(populations, repeat=2)
]
UNORDERED_PAIRS: list[Case] = [
    pair
    for populations in (REAL_SCORES, EPISODE_COUNTS)
    for pair in itertools.combinations_with_replacement(populations, 2)
]
MIXED_PAIRS: list[Case] = [
    [real, make_normal_population(sd=factor * real.std())] for (real,) in REAL_CASES for factor in (0.25, 0.5, 1, 2)
]
REAL_QUADRUPLES: list[Case] = [REAL_SCORES[start : start + 4] for start in range(len(REAL_SCORES) - 3)]
NORMAL_WITHIN_RUN_PAIRS: list[Case] = [
    list(make_paired_normal_population(correlation, sd)) for correlation in (-0.5, 0, 0.9) for sd in (10, 40)
]
REAL_WITHIN_RUN_PAIRS: list[Case] = [
    list(pair)
    for file_name, measure in (("cartpole_scores.csv", "score"), ("held_out_scores.csv", "curve"))
    for pair in read_paired_populations(file_name, measure)
]
# Real agents of one run are weakly correlated. Sorting real scores gives the strongest positive and negative coupling.
RANK_COUPLED_PAIRS: list[Case] = [
    [np.sort(first[:100]), np.sort(second[:100])[::order]]
    for first, second in itertools.combinations(REAL_SCORES, 2)
    for order in (1, -1)
]

MethodCases = tuple[Callable[..., float], list[Case], list[Case]]
"""A `Simulation` method, its cases of normal populations, and its cases of real populations."""
REPORT_METHODS: dict[str, MethodCases] = {
    "Mean": (Simulation.simulate_mean, NORMAL_CASES, REAL_CASES),
    "Interquartile mean": (Simulation.simulate_interquartile_mean, NORMAL_CASES, REAL_CASES),
    "Median": (Simulation.simulate_median, NORMAL_CASES, REAL_CASES),
    "Difference": (Simulation.simulate_difference, NORMAL_PAIRS, UNORDERED_PAIRS),
    "Difference, against 30 seeds": (Simulation.simulate_difference_from_30_seeds, NORMAL_PAIRS, REAL_PAIRS),
    "Difference, real against normal scores": (Simulation.simulate_difference, [], MIXED_PAIRS),
    "Difference of differences": (Simulation.simulate_difference_of_differences, NORMAL_QUADRUPLES, REAL_QUADRUPLES),
    "Paired difference": (Simulation.simulate_paired_difference, NORMAL_WITHIN_RUN_PAIRS, REAL_WITHIN_RUN_PAIRS),
    "Paired difference, scores coupled by rank": (Simulation.simulate_paired_difference, [], RANK_COUPLED_PAIRS),
    "Ratio": (Simulation.simulate_ratio, NORMAL_PAIRS, REAL_PAIRS),
    "Any of a paper's claims holds, or does not": (Simulation.simulate_familywise_error, NORMAL_PAIRS, UNORDERED_PAIRS),
    "A claim shows no effect": (Simulation.simulate_no_effect, NARROW_PAIRS, REAL_PAIRS),
    "A published mean of ten seeds differs": (Simulation.simulate_published_mean, NORMAL_CASES, REAL_CASES),
    "A published single seed differs": (Simulation.simulate_published_single_seed, NORMAL_CASES, REAL_CASES),
    "Prediction of a single seed": (Simulation.simulate_single_run_prediction, NORMAL_CASES, REAL_CASES),
}
REFERENCE_METHODS: dict[str, MethodCases] = {
    "Mean by unwidened Student, for comparison": (Simulation.simulate_unwidened_student, NORMAL_CASES, REAL_CASES),
    "Difference by unwidened Welch, for comparison": (
        Simulation.simulate_unwidened_welch,
        NORMAL_PAIRS,
        UNORDERED_PAIRS,
    ),
    "Paired difference by the unwidened t-test, for comparison": (
        Simulation.simulate_unwidened_paired_test,
        NORMAL_WITHIN_RUN_PAIRS,
        REAL_WITHIN_RUN_PAIRS,
    ),
}


def compute_max_error_rate(
    method: Callable[..., float], cases: list[Case], seed_count: int, trial_count: int = TRIAL_COUNT
) -> float:
    """Return the highest error rate of `method` over `cases`, with `seed_count` seeds and `trial_count` trials.

    The result is NaN if `cases` is empty or the method gives no interval.
    """
    simulation = Simulation(seed_count, trial_count)
    return max((float(method(simulation, *case)) for case in cases), default=np.nan)


def simulate_power(first: Array, second: Array, family_size: int, trial_count: int = TRIAL_COUNT) -> float:
    """Return the simulated power of the test between populations `first` and `second`, at the required seed count.

    Each of `trial_count` trials tests at the level of Holm's first step over `family_size` tests. The result is NaN if
    the required seed count is undefined or exceeds MAX_POWER_SEEDS.
    """
    seed_count = estimates.compute_required_seeds(first, second, family_size=family_size)
    if seed_count is None or seed_count > MAX_POWER_SEEDS:
        return np.nan
    simulation = Simulation(seed_count, trial_count)
    p_values = Contrast([simulation.draw_samples(first), simulation.draw_samples(second)]).compute_p_value()
    return float((family_size * p_values < ALPHA).mean())


def compute_relative_width(case: Case, seed_count: int) -> float:
    """Return the median ratio of the widened interval's width to the t interval's, with `seed_count` seeds.

    The interval is for the mean if `case` has one population, and for the difference if it has two.
    """
    simulation = Simulation(seed_count, TRIAL_COUNT // 10)
    samples = select_testable([simulation.draw_samples(population) for population in case])
    low, high = Contrast(samples, (1, -1)[: len(samples)]).compute_interval(ALPHA)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # SciPy warns on a constant sample
        if len(samples) == 1:
            unwidened = scipy.stats.ttest_1samp(samples[0], 0, axis=-1).confidence_interval()
        else:
            unwidened = scipy.stats.ttest_ind(*samples, axis=-1, equal_var=False).confidence_interval()
    return float(np.median((high - low) / (unwidened.high - unwidened.low)))


def print_error_rates() -> None:
    """Print each method's maximum error rate on the normal and on the real populations."""
    headers = ["Error rate, %", *(f"{source}, {count}" for source in ("Normal", "Real") for count in SEED_COUNTS)]
    for title, methods in (("The report's methods", REPORT_METHODS), ("Unwidened methods", REFERENCE_METHODS)):
        rows = []
        for name, (method, *case_lists) in methods.items():
            rates = [
                compute_max_error_rate(method, cases, seed_count) for cases in case_lists for seed_count in SEED_COUNTS
            ]
            rows.append([name, *("" if np.isnan(rate) else f"{100 * rate:.1f}" for rate in rates)])
        print_table(f"{title}: the worst case of each row, by the number of seeds", headers, rows)
    paired_cases = NORMAL_WITHIN_RUN_PAIRS + REAL_WITHIN_RUN_PAIRS + RANK_COUPLED_PAIRS
    rows = [
        [name, *(f"{100 * compute_max_error_rate(method, cases, count):.1f}" for count in (2, 3, 4))]
        for name, method, cases in (
            ("Mean", Simulation.simulate_mean, NORMAL_CASES + REAL_CASES),
            ("Paired difference", Simulation.simulate_paired_difference, paired_cases),
        )
    ]
    print_table("Under five seeds: the worst case", ["Error rate, %", "2", "3", "4"], rows)


def print_held_out_error_rates() -> None:
    """Print the error rates on the populations of held_out_scores.csv."""
    methods = {"Mean": Simulation.simulate_mean, "IQM": Simulation.simulate_interquartile_mean}
    methods["Unwidened Student"] = Simulation.simulate_unwidened_student
    rows = []
    for name, measure in HELD_OUT_MEASURES.items():
        populations = read_populations("held_out_scores.csv", measure)
        for method_name, method in methods.items():
            row = [f"{name} ({len(populations)})", method_name]
            for seed_count in SEED_COUNTS[:2]:
                rates = [100 * method(Simulation(seed_count, TRIAL_COUNT), population) for population in populations]
                row.append(f"{np.mean(rates):.1f} ({max(rates):.1f}), {sum(rate > 8 for rate in rates)} over 8")
            rows.append(row)
    print_table("Held-out populations: mean (worst) error rate, %", ["Populations", "Interval", "5 seeds", "10"], rows)


def print_power() -> None:
    """Print the minimum, median and maximum power at the required seed count, over pairs of real populations."""
    rows = []
    for family_size in (1, 10):
        powers = [simulate_power(first, second, family_size, TRIAL_COUNT // 4) for first, second in UNORDERED_PAIRS]
        rows.append([str(family_size), *(f"{power:.2f}" for power in np.nanquantile(powers, [0, 0.5, 1]))])
    print_table(
        "Power at the required seeds, over real pairs", ["Tests in the table", "Lowest", "Median", "Highest"], rows
    )


def print_widths() -> None:
    """Print the widths of the report's intervals relative to unwidened t intervals."""
    seed_counts = (*SEED_COUNTS, 100)
    cases_by_name: dict[str, list[Case]] = {
        "Mean, normal": NORMAL_CASES,
        "Difference, normal": [[make_normal_population(), make_normal_population()]],
    }
    cases_by_name |= {"Mean, real": REAL_CASES, "Difference, real": UNORDERED_PAIRS}
    rows = [
        [name, *(f"{np.median([compute_relative_width(case, count) for case in cases]):.2f}" for count in seed_counts)]
        for name, cases in cases_by_name.items()
    ]
    print_table("Median width, as a multiple of the unwidened interval's", ["Interval", *map(str, seed_counts)], rows)


def main() -> None:
    """Print all four analyses."""
    print_error_rates()
    print_held_out_error_rates()
    print_power()
    print_widths()


if __name__ == "__main__":
    main()
