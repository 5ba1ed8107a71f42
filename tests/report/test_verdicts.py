"""Tests of the verdicts on the papers' claims and published values."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from grouplearn.report.data.condition_results import format_cli_command
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.papers import cartpole, claims, cs_dqn, mario, verdict
from grouplearn.report.papers.claims import CS_DQN, GROUP_LEARNING, Claim

FAKE_DATASET = SimpleNamespace(
    find_condition=lambda override: SimpleNamespace(failed_count=override.count("failing")),
    format_command=format_cli_command,
)


def make_claim(shift, seed_count=20, baseline=0, paper=GROUP_LEARNING, **options):
    """Return a claim on two samples with an SD of 2, whose means are `baseline` + `shift` and `baseline`."""
    scores = baseline + 2 * stats.zscore(np.arange(float(seed_count)), ddof=1)
    samples = [(["roster=a"], lambda condition: scores + shift), (["roster=b"], lambda condition: scores)]
    return Claim("", "", samples, paper, **options)


def get_verdicts(*family):
    return [result.verdict for result in claims.evaluate_claims(FAKE_DATASET, list(family))]


@pytest.mark.parametrize(
    ("claim", "expected_verdict"),
    [
        (make_claim(9), "holds"),
        (make_claim(-9), "does not hold"),
        (make_claim(1), "undecided"),
        (make_claim(99, seed_count=4), "undecided"),
        (make_claim(1, baseline=100), "no effect"),
        (make_claim(1, baseline=-100), "no effect"),
        (make_claim(1, baseline=40), "undecided"),  # its interval reaches 2.3
        (make_claim(3, baseline=100), "holds"),  # small, but significant
        (make_claim(-1, baseline=100, threshold=-1.5), "undecided"),
        (make_claim(1, baseline=100, threshold=-10), "holds"),
        (make_claim(100, baseline=100, threshold=1.5, is_ratio=True), "holds"),
        (make_claim(20, baseline=100, threshold=1.5, is_ratio=True), "does not hold"),
    ],
)
def test_claim_verdict_depends_on_effect_threshold_and_seed_count(claim, expected_verdict):
    assert get_verdicts(claim) == [expected_verdict]


def test_claim_with_failed_seeds_is_undecided():
    significant_claim = make_claim(9)
    significant_claim.samples[0] = (["failing"], significant_claim.samples[0][1])
    assert get_verdicts(significant_claim) == ["undecided"]


def test_holm_correction_covers_the_claims_of_one_paper_and_protocol():
    p = 2 * stats.t.sf(1.9 / (2 * np.sqrt(2 / 20)), 19)
    assert 0.05 / 11 < p < 0.05 / 5
    for paper, family_size in claims.FAMILY_SIZES.items():
        (result,) = claims.evaluate_claims(FAKE_DATASET, [make_claim(1.9, paper=paper)])
        assert (result.test_result.p_value, result.corrected_p) == pytest.approx((p, family_size * p))
    assert get_verdicts(make_claim(1.9), make_claim(1.9, paper=CS_DQN)) == ["undecided", "holds"]
    assert get_verdicts(make_claim(1.9), *[make_claim(9)] * 5)[0] == "holds"  # Holm's step-down
    assert (
        get_verdicts(make_claim(1.9), *[make_claim(9, paper=CS_DQN)] * 5, *[make_claim(9, protocol="text")] * 5)[0]
        == "undecided"
    )


def test_family_sizes_equal_the_claim_counts(tmp_path):
    claim_papers = [
        claim.paper
        for module in (cartpole, mario, cs_dqn)
        for claim in module.build_section(RunDataset(tmp_path)).claims
    ]
    assert Counter(claim_papers) == claims.FAMILY_SIZES


def test_undecided_claim_reports_the_required_seed_count():
    (row,) = (
        verdict.build_section(FAKE_DATASET, [verdict.PaperSection("", claims=[make_claim(1), make_claim(9)])])
        .items[1]
        .rows
    )
    assert 105 <= row["Seeds needed"] <= 130  # a t-test needs 111 for a d of 0.5 at 0.05 / 11
    assert f"roster=b 'seed=range({row['Seeds needed']})'" in row["Command"]


@pytest.mark.parametrize(
    ("sample", "published_value", "published_seed_count", "expected_verdict"),
    [
        ([100, 160], 749, 1, "no verdict"),
        ([100, 110, 120, 130], 115, 10, "no verdict"),
        ([100, 110, 120, 130, 140], 160, 1, "agrees"),
        ([100, 110, 120, 130, 140], 160, 10, "differs"),
        ([100, 110, 120, 130, 140], 180, 1, "no verdict"),  # between the 95% and 99% intervals
        ([100, 110, 120, 130, 140], 749, 1, "differs"),
        ([200] * 5, 200, 10, "agrees"),
        ([200] * 5, 150, 1, "agrees"),
        ([200] * 5, 20, 1, "no verdict"),
        ([], 749, 1, "not run"),
    ],
)
def test_published_value_verdict_follows_the_prediction_interval(
    sample, published_value, published_seed_count, expected_verdict
):
    scores = np.array(sample, float)
    comparison = verdict.compare_published_value("", "", published_value, None, scores, published_seed_count)
    assert comparison.row["Verdict"] == expected_verdict
