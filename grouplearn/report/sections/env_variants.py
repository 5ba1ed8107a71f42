"""The section on final scores in the environment variants of `eval.env_overrides`."""

import numpy as np

from grouplearn.envs.variants import VARIANT_SCORE_PREFIX, list_variant_labels
from grouplearn.report import comparisons
from grouplearn.report.comparisons import Comparison
from grouplearn.report.data.curves import Series
from grouplearn.report.data.task_results import TaskResults, assign_file_slugs
from grouplearn.report.model import Row, Section, Table
from grouplearn.report.stats import estimates
from grouplearn.state import Array

TRAINING_ENV, ALL_VARIANTS = "the training environment", "all variants, averaged"
GAP_HEADING = "Generalization gap"
MAX_EXPANDED_ROWS = 40
GAP_NOTE = (
    "The generalization gap is a run's score on the training environment minus its score on the variant, with the "
    f"interval of the {estimates.PAIRED_TEST}. It also reflects any difference in difficulty or score range. "
    "Brackets are 95% intervals over seeds."
)


def build_variants_section(tasks: list[TaskResults]) -> Section:
    """Return a table for each of `tasks` whose runs were evaluated on variants. It has no items if there are none."""
    tables = [table for task, slug in assign_file_slugs(tasks).items() if (table := _build_table(task, slug)).rows]
    for table in tables:
        table.is_expanded = len(tables) == 1 or sum(len(other.rows) for other in tables) <= MAX_EXPANDED_ROWS
        table.is_page_only = len(table.rows) > MAX_EXPANDED_ROWS
    return Section("Environment variants", list(tables))


def _collect_scores(task: TaskResults) -> dict[str, dict[Series, Array]]:
    """Return each run's score by environment and by series, for the series of `task` that have variants.

    The mean over variants is included for the series that have all of the task's variants, if there are several.
    """
    scores: dict[str, dict[Series, Array]] = {TRAINING_ENV: {}}
    for series in task.series:
        _, condition, agent = series
        for label in list_variant_labels(condition.settings):
            scores[TRAINING_ENV][series] = condition.get_metric_values("score", agent)
            scores.setdefault(label, {})[series] = condition.get_metric_values(VARIANT_SCORE_PREFIX + label, agent)
    training_scores, *variant_scores = scores.values()
    if len(variant_scores) > 1:
        scores[ALL_VARIANTS] = {
            series: np.mean([variant[series] for variant in variant_scores], 0)
            for series in training_scores
            if all(series in variant for variant in variant_scores)
        }
    return scores


def _build_table(task: TaskResults, slug: str) -> Table:
    """Return the scores of `task` on each variant, with gaps and comparisons. Its filenames contain `slug`."""
    scores = _collect_scores(task)
    reference_headings = comparisons.list_reference_headings([task])
    table_comparisons = []
    for variant, scores_by_series in scores.items():
        # The summary tests the scores on the training environment, so they do not enlarge this table's family of tests.
        pairs = {
            series: baseline
            for series, baseline in task.baseline_pairs.items()
            if variant != TRAINING_ENV and series in scores_by_series and baseline in scores_by_series
        }
        for series, sample in scores_by_series.items():
            cells: Row = {
                "Scores on": variant,
                "Condition": series.label,
                "Runs": len(sample),
                "Score": estimates.estimate_mean(sample),
                GAP_HEADING: None,
                **comparisons.build_identity_cells(series),
                **dict.fromkeys(["Against", "Difference", *reference_headings, "p (Holm)"]),
                "Verdict": "baseline" if series in pairs.values() else None,
            }
            if variant != TRAINING_ENV:
                cells[GAP_HEADING] = estimates.estimate_paired_difference(scores[TRAINING_ENV][series], sample).estimate
            if baseline := pairs.get(series):
                test = estimates.compare_samples(sample, scores_by_series[baseline], series in task.paired_series)
                cells |= {"Against": baseline.label, "Difference": test.estimate}
                table_comparisons.append(Comparison(cells, test, [series.condition], [baseline.condition]))
            else:
                table_comparisons.append(Comparison(cells))
    note = f"A run's score is its mean greedy {task.score_label} after training. {GAP_NOTE}"
    if any(comparison.test for comparison in table_comparisons):
        note += f" {comparisons.describe_baselines([task])} {comparisons.VERDICT_NOTE}"
    return Table(
        f"variants_{slug}",
        f"Scores on variants of {task.name}",
        comparisons.build_comparison_rows(table_comparisons),
        note,
        [series.condition for series in scores[TRAINING_ENV]],
        csv_only_columns=(*comparisons.IDENTITY_HEADINGS, "Against"),
        is_grouped=True,
    )
