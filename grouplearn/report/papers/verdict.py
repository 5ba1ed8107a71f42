"""The tables of verdicts on the papers' claims and published values."""

from dataclasses import dataclass, field
from typing import NamedTuple

from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.model import Row, Section, Table
from grouplearn.report.papers import claims
from grouplearn.report.papers.claims import Claim, ClaimResult
from grouplearn.report.significance import make_test_cells
from grouplearn.report.stats import estimates, intervals
from grouplearn.state import Array

CLAIMS_NOTE = (
    "Each estimate has the 95% interval of its own two-sided test, by Fieller's method for a ratio. "
    "p is then corrected by Holm's method over all of that paper's claims "
    f"({claims.FAMILY_SIZES[claims.GROUP_LEARNING]} on group learning, {claims.FAMILY_SIZES[claims.CS_DQN]} on "
    "CS-DQN), including those without runs. A claim holds, or does not hold, if the corrected p is under 0.05. "
    "Otherwise, a claim that a difference exceeds 0 shows no effect if its interval lies within "
    f"±{claims.NEGLIGIBLE_FRACTION:.0%} of the baseline's mean. Anything else is undecided, as is any claim with under "
    f"{estimates.MIN_SEED_COUNT} seeds. Only runs with exactly the papers' settings count. An unsolved run counts as "
    "its episode limit."
)
COMMANDS_NOTE = (
    "Seeds for 80% power after the correction, if the current estimate is the true effect: at least twice the current "
    f"number, and at most {estimates.MAX_SEED_COUNT:,}. Adding seeds until a claim holds inflates the error rate, so "
    "fix the number first."
)
PUBLISHED_VALUES_NOTE = (
    "A cell agrees if it lies in the 95% prediction interval for the authors' number of new seeds: ten on CartPole in "
    "Tables 5 and 6, with both SDs pooled and on the authors' own measure, and otherwise one. By chance, one in twenty "
    "would differ. One run varies more than a mean, so a single published seed differs only outside the 99% "
    "interval, and never from runs that tie at a bound. Between the two intervals there is no verdict, nor with under "
    f"{estimates.MIN_SEED_COUNT} seeds of ours. † This mean is printed as 179.6, but its own interval and d give 190.7."
)


class PublishedComparison(NamedTuple):
    """The table `row` that compares a published value with the runs of `condition`, which is None if not run."""

    row: Row
    condition: ConditionResults | None


@dataclass
class PaperSection(Section):
    """A section that also contributes `claims` and `published_comparisons` to the verdict tables."""

    claims: list[Claim] = field(default_factory=list)
    published_comparisons: list[PublishedComparison] = field(default_factory=list)


def compare_published_value(
    source: str,
    metric_name: str,
    value: float,
    condition: ConditionResults | None,
    sample: Array,
    published_seed_count: int = 1,
    published_sd: float = 0.0,
) -> PublishedComparison:
    """Compare a published value with the prediction interval of a sample.

    Args:
        source: The paper or table that published the value.
        metric_name: What the value measures.
        value: The published mean.
        condition: The condition that replicates it, or None if that was not run.
        sample: The same metric in each run of `condition`.
        published_seed_count: The number of seeds behind `value`.
        published_sd: The standard deviation of those seeds.
    """
    prediction_inputs = sample, published_seed_count, published_sd
    prediction = estimates.predict_replication_mean(*prediction_inputs)
    verdict = "no verdict" if len(sample) else "not run"
    if len(sample) >= estimates.MIN_SEED_COUNT:
        if not intervals.is_outside(value, intervals.compute_prediction_interval(*prediction_inputs)):
            verdict = "agrees"
        elif intervals.is_implausible_mean(value, *prediction_inputs):
            verdict = "differs"
    row = {"Source": source, "Measure": metric_name, "Published": float(value), "n": len(sample) or None}
    return PublishedComparison(row | {"Ours [prediction interval]": prediction, "Verdict": verdict}, condition)


def _build_claim_cells(claim: Claim) -> Row:
    text = claim.text if claim.protocol == "code" else f"{claim.text} (protocol={claim.protocol})"
    return {"Claim": text, "Test": f"{claim.test_label} > {claim.threshold:g}".replace("> -", "> −")}


def _build_verdict_row(result: ClaimResult) -> Row:
    return (
        _build_claim_cells(result.claim)
        | {"Verdict": result.verdict, "n": result.seed_count, "Estimate": result.test_result.estimate}
        | make_test_cells(result.test_result, result.corrected_p, claims.FAMILY_SIZES[result.claim.paper])
    )


def _build_command_row(runs: RunDataset, result: ClaimResult) -> Row:
    """Return the seed count that would decide the claim of `result`, and the command that trains those seeds."""
    seed_count = result.required_seed_count
    commands = [runs.format_command([*overrides, f"seed=range({seed_count})"]) for overrides, _ in result.claim.samples]
    command = " && ".join(dict.fromkeys(commands))
    return _build_claim_cells(result.claim) | {"Seeds needed": seed_count, "Command": command}


def build_section(runs: RunDataset, paper_sections: list[PaperSection]) -> Section:
    """Return the verdicts that `runs` give on the claims and the published values of `paper_sections`.

    A table in which every row would be "not run" is omitted.
    """
    section = Section("The papers' claims")
    results = claims.evaluate_claims(runs, [claim for paper in paper_sections for claim in paper.claims])
    if conditions := [condition for result in results for condition in result.conditions]:
        verdict_rows = [_build_verdict_row(result) for result in results]
        # A seed count of 0 means that the runs end before the point that the claim measures. More seeds cannot help.
        command_rows = [
            _build_command_row(runs, result)
            for result in results
            if result.verdict in ("undecided", "not run") and result.seed_count != 0
        ]
        section.items += [
            Table(
                "verdict_claims", "The verdict on each claim", verdict_rows, CLAIMS_NOTE, conditions, is_expanded=True
            ),
            Table("verdict_commands", "What would settle the open claims", command_rows, COMMANDS_NOTE),
        ]
    comparisons = [comparison for paper in paper_sections for comparison in paper.published_comparisons]
    if conditions := [comparison.condition for comparison in comparisons if comparison.condition]:
        rows = [comparison.row for comparison in comparisons]
        section.items.append(Table("verdict_cells", "The published cells", rows, PUBLISHED_VALUES_NOTE, conditions))
    return section
