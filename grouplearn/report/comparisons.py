"""Table rows that compare an agent's scores with its baseline's, and the cells for its overestimation bias."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.curves import Series
from grouplearn.report.data.task_results import TaskResults
from grouplearn.report.model import FAMILY_SIZE_COLUMN, PAIRED_COLUMN, WELCH_COLUMN, Row
from grouplearn.report.significance import make_test_cells
from grouplearn.report.stats import estimates, stratified
from grouplearn.report.stats.intervals import ALPHA
from grouplearn.state import Array

IDENTITY_HEADINGS = ("Roster", "Agent", "Condition id")  # CSV columns that join a row with `load_results`
COMPARISON_NOTE = (
    "Each difference has its 95% interval. P(better) is the probability of improvement: that a run scores above a run "
    "of the baseline. Required seeds is the number per side that gives p (Holm) under 0.05 with 80% power, if the "
    "observed scores were the populations. A blank is undefined: one seed, no variance on either side, or over "
    f"{estimates.MAX_SEED_COUNT:,} required seeds."
)
PAIRED_COMPARISON_NOTE = (
    "Where the baseline is an agent of the same run, P(better) is the fraction of runs that beat it, and "
    "the required seeds are runs."
)
VERDICT_NOTE = f"A verdict needs p (Holm) under 0.05, and {estimates.MIN_SEED_COUNT} seeds on each side."
OVERESTIMATION_NOTE = (
    "The overestimation bias, Δ, is Q(s, a) minus the discounted return that followed, over three greedy episodes per "
    "agent. Each statistic is computed per run and averaged over seeds. A rare run whose Q diverges makes that mean's "
    "interval unreliable, so the 95% interval is for the interquartile mean (IQM) of the runs' means. In a truncated "
    "episode, a step counts only if the unobserved rest of its return has a discount factor under 1%."
)


class Comparison(NamedTuple):
    """One row of a comparison table, before the correction for multiple tests."""

    cells: Row
    test: estimates.HypothesisTest | None = None  # None if the row has no baseline
    conditions: Sequence[ConditionResults] = ()  # one per task
    baseline_conditions: Sequence[ConditionResults] = ()
    has_sufficient_budget: bool = True  # False if an equal budget is too small for a verdict


def build_comparison_rows(
    comparisons: Sequence[Comparison], null_value: float = 0, include_verdicts: bool = True
) -> list[Row]:
    """Return a row for each of `comparisons`, with p-value cells after Holm's correction over all of their tests.

    With `include_verdicts`, a tested row also gets a verdict, which depends on whether its estimate is above or below
    `null_value`. Otherwise it gets its uncorrected p-value.
    """
    p_values = [comparison.test.p_value if comparison.test else None for comparison in comparisons]
    family_size = sum(p_value is not None for p_value in p_values)
    rows = []
    for comparison, corrected_p in zip(comparisons, estimates.apply_holm_correction(p_values), strict=True):
        row = dict(comparison.cells)
        if test := comparison.test:
            row |= make_test_cells(test, corrected_p, family_size, include_uncorrected_p=not include_verdicts)
            if include_verdicts:
                row["Verdict"] = _decide_verdict(comparison, test.estimate.value, corrected_p, null_value)
        rows.append(row)
    return rows


def _decide_verdict(comparison: Comparison, effect: float | None, corrected_p: float | None, null_value: float) -> str:
    """Return "better", "worse" or "undecided" for the estimate `effect`, or "no verdict" if the budget is too small."""
    if not comparison.has_sufficient_budget:
        return "no verdict"
    conditions, baseline_conditions = comparison.conditions, comparison.baseline_conditions
    seed_count = min(len(condition.finished_runs) for condition in (*conditions, *baseline_conditions))
    if corrected_p is None or effect is None or corrected_p >= ALPHA or seed_count < estimates.MIN_SEED_COUNT:
        return "undecided"
    verdict, winners = ("better", conditions) if effect > null_value else ("worse", baseline_conditions)
    # A seed that diverged has no score, so a side with failed seeds may win only because they are missing.
    return "undecided" if any(condition.failed_count for condition in winners) else verdict


def build_baseline_cells(*blank_headings: str) -> Row:
    """Return the cells that mark a row as a baseline.

    A baseline precedes the rows that are compared with it, so its `blank_headings` set the table's column order.
    """
    return dict.fromkeys([*blank_headings, "p (Holm)"]) | {"Verdict": "baseline"}


def build_identity_cells(series: Series) -> Row:
    """Return the cells of IDENTITY_HEADINGS for `series`."""
    _, condition, agent = series
    return dict(
        zip(IDENTITY_HEADINGS, (condition.labels["roster"], agent, condition.first_run.condition_id), strict=True)
    )


def list_reference_headings(tasks: Sequence[TaskResults]) -> list[str]:
    """Return the headings of the unwidened p-values that a table of the comparisons in `tasks` may have."""
    return [WELCH_COLUMN, PAIRED_COLUMN] if any(task.paired_series for task in tasks) else [WELCH_COLUMN]


def build_effect_size_rows(pairs: Sequence[tuple[Row, Array, Array]], paired_indices: Container[int] = ()) -> list[Row]:
    """Return a row of means, p-values and effect sizes for each of `pairs`: (first cells, scores, baseline scores).

    `paired_indices` are the indices of those `pairs` whose two samples come from the same runs.
    """
    comparisons = []
    for index, (cells, scores, baseline_scores) in enumerate(pairs):
        test = estimates.compare_samples(scores, baseline_scores, index in paired_indices)
        statistics = {
            "n": len(scores),
            "Score": estimates.compute_mean(scores),
            "Baseline n": len(baseline_scores),
            "Baseline": estimates.compute_mean(baseline_scores),
            "Difference": test.estimate,
        }
        if paired_indices:  # sets the column order
            statistics |= dict.fromkeys([WELCH_COLUMN, PAIRED_COLUMN])
        comparisons.append(Comparison(cells | statistics, test))
    rows = build_comparison_rows(comparisons, include_verdicts=False)
    for index, (row, (_, scores, baseline_scores)) in enumerate(zip(rows, pairs, strict=True)):
        is_paired = index in paired_indices
        wins = stratified.compute_wins(scores, baseline_scores, is_paired)
        compute_seeds = estimates.compute_required_paired_seeds if is_paired else estimates.compute_required_seeds
        row["d"] = estimates.compute_cohens_d(scores, baseline_scores)
        row["P(better)"] = float(wins.mean()) if min(len(scores), len(baseline_scores)) > 1 else None
        row["Required seeds"] = compute_seeds(scores, baseline_scores, family_size=row[FAMILY_SIZE_COLUMN])
    return rows


def describe_baselines(tasks: Sequence[TaskResults]) -> str:
    """Return a sentence that identifies the baselines in a table that lists the series of `tasks` in order."""
    if all(task.has_solo_baselines for task in tasks if task.baseline_pairs):
        return "An agent in a group is compared with the same agent alone, if that was run."
    baseline_labels = {baseline.label for task in tasks for baseline in task.baseline_pairs.values()}
    if len(baseline_labels) == 1:
        text = f"The baseline is “{baseline_labels.pop()}”."
    else:
        text = "Each row is compared with the nearest baseline above it."
    if any(task.paired_series for task in tasks):
        text += " Agents of one condition are compared within each run, as pairs."
    return text


def build_overestimation_cells(condition: ConditionResults, agent: str) -> Row:
    """Return the statistics, over seeds, of the overestimation bias of `agent` in `condition`."""
    run_means = condition.get_metric_values("overestimation_mean", agent)
    metric_suffixes = {"Median Δ": "median", "IQR of Δ": "iqr", "Share above 0": "share"}
    return {
        "n": len(run_means),
        "Mean Δ": estimates.compute_mean(run_means),
        "IQM of Δ": estimates.estimate_iqm(run_means),
    } | {
        heading: estimates.compute_mean(condition.get_metric_values(f"overestimation_{suffix}", agent))
        for heading, suffix in metric_suffixes.items()
    }
