"""One task's comparisons and learning curves at equal steps, equal updates and equal processor time."""

from grouplearn.report import comparisons
from grouplearn.report.comparisons import Comparison
from grouplearn.report.data import budget_matching
from grouplearn.report.data.task_results import TaskResults
from grouplearn.report.labels import format_list
from grouplearn.report.model import Figure, Panel, PanelGrid, Section, Table
from grouplearn.report.plots import shared_axes
from grouplearn.report.stats import estimates

TABLE_NOTE = (
    "Each pair is compared at the largest budget that all its runs reached, so nothing is extrapolated. "
    f"{budget_matching.BUDGET_SCORE_NOTE} The baseline's fraction comes second. Differences have 95% intervals. "
    f"{comparisons.VERDICT_NOTE}"
)
CSV_ONLY_COLUMNS = ("Exact budget", "Training fraction", "Baseline training fraction")


def build_equal_budget_sections(task: TaskResults) -> list[Section]:
    """Return an equal-budget section if a condition of `task` may have won by costing more, and otherwise none."""
    conditions = [series.condition for series in task.series]
    costs_differ = task.has_multiple_rosters or not all(
        budget_matching.have_equal_costs(conditions, axis) for axis in ("env_steps", "total_updates")
    )
    are_all_paired = len(task.paired_series) == len(task.baseline_pairs)  # a run's agents share its cost
    if are_all_paired or not costs_differ or not (table := build_equal_budget_table(task)).rows:
        return []
    table.is_expanded = len(task.series) <= shared_axes.MAX_LINE_COUNT
    return [Section("At equal cost", [table, *build_equal_budget_figures(task)])]


def build_equal_budget_table(task: TaskResults) -> Table:
    """Return the comparison of each series of `task` with its baseline, at an equal budget on each cost axis."""
    table_comparisons, failure_reasons = [], {}
    for axis, cost_label in budget_matching.COST_LABELS.items():
        for series, baseline in task.baseline_pairs.items():
            if not (match := budget_matching.match_budgets([series, baseline], axis)):
                pair = [series.condition, baseline.condition]
                failure_reasons[cost_label] = budget_matching.explain_match_failure(pair, axis)
                continue
            scores, baseline_scores = match.scores
            fraction, baseline_fraction = match.training_fractions
            test = estimates.compare_samples(scores, baseline_scores, series in task.paired_series)
            cells = {
                "At equal": cost_label,
                "Condition": series.label,
                "Against": baseline.label,
                "Budget": budget_matching.format_budget(match.budget, axis),
                "Exact budget": match.budget,
                "Training used": f"{fraction:.0%} and {baseline_fraction:.0%}",
                "Training fraction": fraction,
                "Baseline training fraction": baseline_fraction,
                "Score": estimates.compute_mean(scores),
                "Baseline": estimates.compute_mean(baseline_scores),
                "Difference": test.estimate,
                **dict.fromkeys(comparisons.list_reference_headings([task])),
            }
            is_sufficient = budget_matching.is_budget_sufficient(match.training_fractions)
            table_comparisons.append(Comparison(cells, test, [series.condition], [baseline.condition], is_sufficient))
    rows = comparisons.build_comparison_rows(table_comparisons)
    conditions = [series.condition for pair in task.baseline_pairs.items() for series in pair]
    warnings = [
        f"Comparisons at equal {cost_label} are omitted where {reason}."
        for cost_label, reason in failure_reasons.items()
    ]
    warnings += budget_matching.build_cost_warnings(conditions)
    if not all(comparison.has_sufficient_budget for comparison in table_comparisons):
        warnings.append(budget_matching.SMALL_BUDGET_WARNING)
    return Table(
        f"equal_{task.slug}",
        f"At equal {format_list(list(dict.fromkeys(row['At equal'] for row in rows)))}: {task.name}",
        rows,
        TABLE_NOTE,
        conditions,
        warnings=warnings,
        csv_only_columns=CSV_ONLY_COLUMNS,
        is_grouped=True,
    )


def build_equal_budget_figures(task: TaskResults) -> list[Figure]:
    """Return a figure of the learning curves of `task` on each cost axis, or none for one series or too many."""
    if not 1 < len(task.series) <= shared_axes.MAX_LINE_COUNT:
        return []
    baseline_labels = shared_axes.get_baseline_labels(task)

    def build_panels() -> PanelGrid:
        panels: list[Panel] = [
            shared_axes.build_curve_panel(task, axis)
            for axis in budget_matching.COST_LABELS
            if all(budget_matching.compute_greedy_curves(series, axis) for series in task.series)
        ]
        return PanelGrid([panels], baseline_labels)

    title = f"Learning curves by cost: {task.name}"
    note = f"{shared_axes.format_curve_note([task])} {budget_matching.GROUP_COST_NOTE}"
    conditions = [series.condition for series in task.series]
    return [Figure(f"equal_{task.slug}", title, build_panels, note, conditions, extra_inputs=baseline_labels)]
