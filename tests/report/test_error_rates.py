"""A subset of benchmarks/error_rates.py: no interval or verdict of the report has an error rate above 8%."""

import numpy as np
import pytest

from benchmarks import error_rates
from benchmarks.error_rates import (
    IDENTICAL_AGENT_SCORES,
    NORMAL_CASES,
    REAL_CASES,
    REPORT_METHODS,
    SCORES,
    Simulation,
    compute_max_error_rate,
    make_normal_population,
)
from grouplearn.report.stats import estimates

TRIAL_COUNT = 1500
MAX_ERROR_RATE = 0.08 + 2 * np.sqrt(0.08 * 0.92 / TRIAL_COUNT)  # two Monte Carlo standard errors


@pytest.mark.parametrize("name", REPORT_METHODS)
def test_error_rate_is_bounded_on_normal_and_real_scores(name):
    method, normal_cases, real_cases = REPORT_METHODS[name]
    cases = normal_cases + (real_cases if real_cases is REAL_CASES else real_cases[:3] + real_cases[-1:])
    for seed_count in (10,) if name == "Median" else (5, 10):
        assert compute_max_error_rate(method, cases, seed_count, TRIAL_COUNT) <= MAX_ERROR_RATE


@pytest.mark.parametrize("seed_count", [2, 3, 4])
def test_mean_interval_covers_with_too_few_seeds_to_estimate_skewness(seed_count):
    assert (
        compute_max_error_rate(Simulation.simulate_mean, NORMAL_CASES + REAL_CASES, seed_count, TRIAL_COUNT)
        <= MAX_ERROR_RATE
    )


def test_intervals_cover_scores_near_ceiling_without_ties():
    near_ceiling = IDENTICAL_AGENT_SCORES[1] - np.random.default_rng(0).uniform(0, 0.01, len(IDENTICAL_AGENT_SCORES[1]))
    simulation = Simulation(5, 10_000)
    assert simulation.simulate_unwidened_student(near_ceiling) > 0.11
    assert simulation.simulate_mean(near_ceiling) < 0.09
    assert simulation.simulate_difference(near_ceiling, make_normal_population(sd=near_ceiling.std() / 4)) < 0.09


@pytest.mark.parametrize("seed_count", [5, 10])
def test_widened_error_rate_is_near_nominal_on_normal_scores(seed_count):
    simulation = Simulation(seed_count, 10_000)
    rates = (
        simulation.simulate_mean(make_normal_population()),
        simulation.simulate_interquartile_mean(make_normal_population()),
        simulation.simulate_difference(make_normal_population(), make_normal_population()),
    )
    assert all(0.03 <= rate <= 0.06 for rate in rates)


def test_unwidened_welch_exceeds_error_limit_on_real_scores():
    assert (
        compute_max_error_rate(Simulation.simulate_unwidened_welch, error_rates.UNORDERED_PAIRS[:4], 5, TRIAL_COUNT)
        > MAX_ERROR_RATE
    )


@pytest.mark.parametrize("family_size", [1, 10])
@pytest.mark.parametrize(
    "populations",
    [
        (make_normal_population(110), make_normal_population()),
        (SCORES[3], SCORES[1]),
        (SCORES[0], IDENTICAL_AGENT_SCORES[0]),
    ],
)
def test_required_seeds_give_target_power(populations, family_size):
    assert estimates.TARGET_POWER - 0.04 <= error_rates.simulate_power(*populations, family_size, TRIAL_COUNT) <= 0.9
