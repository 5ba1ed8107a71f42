"""Tests each paper's claims as one family of hypothesis tests, with Holm's correction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.stats import estimates
from grouplearn.report.stats.intervals import ALPHA
from grouplearn.state import Array

NEGLIGIBLE_FRACTION = 0.05  # the equivalence margin, as a fraction of the baseline's mean
GROUP_LEARNING, CS_DQN = "group learning", "CS-DQN"
FAMILY_SIZES = {GROUP_LEARNING: 11, CS_DQN: 5}
"""The number of claims in each paper. The correction counts all of them, including those without runs."""

ConditionMetric = Callable[[ConditionResults], Array]
"""Takes a condition, and returns one value per run."""
SampleSpec = tuple[Sequence[str], ConditionMetric]
"""The overrides that select a condition, and the metric to compute from its runs."""


@dataclass
class Claim:
    """The hypothesis that the mean of the first of `samples`, minus the mean of the others' means, exceeds `threshold`.

    If `is_ratio`, the first mean is divided by the second instead. `text` states the claim that `paper` makes, and
    `test_label` names the tested quantity.
    """

    text: str
    test_label: str
    samples: list[SampleSpec]
    paper: str
    protocol: str = "code"  # each protocol of a paper is a separate family of tests
    threshold: float = 0
    is_ratio: bool = False

    @property
    def weights(self) -> list[float]:
        """Each sample's weight in the difference."""
        other_count = len(self.samples) - 1
        return [1, *[-1 / other_count] * other_count]


@dataclass
class ClaimResult:
    """The outcome of testing `claim` on `samples`, which come from `conditions`."""

    claim: Claim
    conditions: list[ConditionResults] = field(default_factory=list)  # empty if any of its conditions has no runs
    seed_count: int | None = None  # the size of the smallest sample
    test_result: estimates.HypothesisTest = field(
        default_factory=lambda: estimates.HypothesisTest(estimates.Estimate())
    )
    baseline_mean: float = 0
    corrected_p: float | None = None
    samples: Sequence[Array] = ()

    @property
    def verdict(self) -> str:
        """The result of `decide_verdict`, except "not run" if runs are missing and "undecided" if any failed."""
        if not self.conditions:
            return "not run"
        if any(condition.failed_count for condition in self.conditions):  # the remaining seeds are a biased sample
            return "undecided"
        return decide_verdict(self.test_result.estimate, self.corrected_p, self.claim.threshold, self.baseline_mean)

    @property
    def required_seed_count(self) -> int:
        """The seed count for 80% power after the correction, if the current estimate is the true effect."""
        if not self.seed_count or self.test_result.p_value is None:
            return max(10, 2 * (self.seed_count or 0))
        claim = self.claim
        weights, null = ([1, -claim.threshold], 0.0) if claim.is_ratio else (claim.weights, claim.threshold)
        required_count = estimates.compute_required_seeds(
            *self.samples, family_size=FAMILY_SIZES[claim.paper], weights=weights, null=null, strict=True
        )
        return max(required_count or estimates.MAX_SEED_COUNT, 2 * self.seed_count, estimates.MIN_SEED_COUNT)


def get_protocol_overrides(protocol: str) -> list[str]:
    """Return the overrides that select `protocol`. The default protocol needs none."""
    return [] if protocol == "code" else [f"protocol={protocol}"]


def decide_verdict(
    estimate: estimates.Estimate, corrected_p: float | None, threshold: float, baseline_mean: float
) -> str:
    """Return the verdict on the claim that the quantity in `estimate` exceeds `threshold`.

    It is "holds" or "does not hold" if `corrected_p` is significant. Otherwise it is "no effect" if `threshold` is 0
    and the interval lies within ±`NEGLIGIBLE_FRACTION` of `baseline_mean` around 0, and "undecided" if not.
    """
    value, low, high = estimate
    if corrected_p is None or value is None or low is None or high is None:
        return "undecided"
    if corrected_p < ALPHA:
        return "holds" if value > threshold else "does not hold"
    if threshold == 0 and max(-low, high) <= NEGLIGIBLE_FRACTION * abs(baseline_mean):
        return "no effect"
    return "undecided"


def _evaluate_claim(runs: RunDataset, claim: Claim) -> ClaimResult:
    """Test `claim` on `runs`, without a correction for multiple tests."""
    conditions = [condition for overrides, _ in claim.samples if (condition := runs.find_condition(*overrides))]
    if len(conditions) < len(claim.samples):
        return ClaimResult(claim)
    samples = [metric(condition) for condition, (_, metric) in zip(conditions, claim.samples, strict=True)]
    seed_count = min(map(len, samples))
    if not seed_count:  # the runs ended before the point that the claim measures
        return ClaimResult(claim, conditions, seed_count)
    if claim.is_ratio:
        test_result = estimates.estimate_ratio(samples[0], samples[1], null=claim.threshold, strict=True)
    else:
        test_result = estimates.estimate_difference(*samples, weights=claim.weights, null=claim.threshold, strict=True)
    baseline_mean = float(np.mean([sample.mean() for sample in samples[1:]]))
    return ClaimResult(claim, conditions, seed_count, test_result, baseline_mean, samples=samples)


def evaluate_claims(runs: RunDataset, claims: list[Claim]) -> list[ClaimResult]:
    """Test `claims` on `runs`, and correct the p-values of those with enough seeds within each paper and protocol."""
    results = [_evaluate_claim(runs, claim) for claim in claims]
    families: dict[tuple[str, str], list[ClaimResult]] = {}
    for result in results:
        if (result.seed_count or 0) >= estimates.MIN_SEED_COUNT:
            families.setdefault((result.claim.paper, result.claim.protocol), []).append(result)
    for (paper, _), family in families.items():
        p_values = [result.test_result.p_value for result in family]
        corrected_p_values = estimates.apply_holm_correction(p_values, FAMILY_SIZES[paper])
        for result, corrected_p in zip(family, corrected_p_values, strict=True):
            result.corrected_p = corrected_p
    return results
