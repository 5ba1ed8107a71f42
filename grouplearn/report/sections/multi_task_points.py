"""The normalized scores of a task suite at each point where its methods are compared."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from grouplearn.report import labels
from grouplearn.report.data import budget_matching
from grouplearn.report.data.budget_matching import BudgetMatch
from grouplearn.report.data.methods import TaskSuite
from grouplearn.report.data.scales import ScalesByTask, ScoreScale, estimate_scale, normalize_task_name
from grouplearn.report.stats import stratified
from grouplearn.report.stats.estimates import Estimate, HypothesisTest
from grouplearn.state import Array
from grouplearn.utils.errors import UsageError

END_OF_TRAINING = "the end of training"
LOW_SCORE_REASON = "on which no condition scored above an untrained agent"
OFFLINE_REASON = "with only offline runs, which have no untrained agent's score"


@dataclass
class ComparisonPoint:
    """The methods' normalized scores at the end of training, or at equal steps, updates or processor time."""

    name: str
    scores: dict[str, list[Array]]  # by method label: for each task, one score per seed
    baselines: dict[str, str]  # by method label: the label of its baseline
    paired_methods: set[str]  # the labels of the methods whose baseline is in the same runs
    axis: str | None = None  # the log column in which budgets are equal, or None for the end of training
    budget_matches: tuple[BudgetMatch, ...] = ()  # one per task, with unnormalized scores

    @cached_property
    def interquartile_means(self) -> dict[str, Estimate]:
        """The IQM over all tasks and seeds, by method label."""
        return {label: stratified.estimate_stratified_iqm(scores) for label, scores in self.scores.items()}

    @cached_property
    def improvements(self) -> dict[str, HypothesisTest]:
        """The probability of improvement and its test, by the label of each method that has a baseline."""
        return {
            label: (
                stratified.estimate_paired_improvement_probability
                if label in self.paired_methods
                else stratified.estimate_improvement_probability
            )(self.scores[label], self.scores[baseline])
            for label, baseline in self.baselines.items()
        }

    def get_training_fractions(self, label: str) -> Array:
        """Return, for each task, the fraction of the training of the method `label` that this point's budget covers."""
        method_index = list(self.scores).index(label)
        return np.array([match.training_fractions[method_index] for match in self.budget_matches])

    def has_sufficient_budget(self, label: str) -> bool:
        """Return whether every task's budget is large enough for a verdict on `label` against its baseline."""
        pairs = zip(self.get_training_fractions(label), self.get_training_fractions(self.baselines[label]), strict=True)
        return all(map(budget_matching.is_budget_sufficient, pairs))

    def compute_improvement_by_task(self, label: str) -> Array:
        """Return, for each task, the probability of improvement of the method `label` over its baseline."""
        pairs = zip(self.scores[label], self.scores[self.baselines[label]], strict=True)
        return np.array([stratified.compute_wins(*pair, label in self.paired_methods).mean() for pair in pairs])


def resolve_scales(suite: TaskSuite, user_scales: ScalesByTask | None) -> tuple[TaskSuite, list[ScoreScale]]:
    """Return `suite` without the tasks that have no scale, and the scale of each remaining task.

    Scales are estimated from the runs if `user_scales` is None. Raise UsageError if `user_scales` lacks a task.
    """
    if user_scales is not None:
        if missing_names := [task.name for task in suite.tasks if normalize_task_name(task.name) not in user_scales]:
            raise UsageError(f"The --scale file has no row for {labels.format_list(missing_names)}.")
        return suite, [user_scales[normalize_task_name(task.name)] for task in suite.tasks]
    scales = [estimate_scale(task_series) for task_series in suite.series_by_task]
    task_indices = [index for index, scale in enumerate(scales) if scale]
    exclusion_notes = list(suite.exclusion_notes)
    names_by_reason: dict[str, list[str]] = {}
    for task, task_series, scale in zip(suite.tasks, suite.series_by_task, scales, strict=True):
        if not scale:
            is_offline = all(series.condition.is_offline for series in task_series)
            names_by_reason.setdefault(OFFLINE_REASON if is_offline else LOW_SCORE_REASON, []).append(task.name)
    exclusion_notes += [
        f"Excluded tasks {reason}: {labels.format_list(names)}. To include them, pass --scale."
        for reason, names in names_by_reason.items()
    ]
    methods = {label: [series[index] for index in task_indices] for label, series in suite.methods.items()}
    tasks = [suite.tasks[index] for index in task_indices]
    return TaskSuite(tasks, methods, exclusion_notes), list(filter(None, scales))


def build_final_point(suite: TaskSuite, scales: list[ScoreScale]) -> ComparisonPoint:
    """Return the scores of `suite` after training, normalized by `scales`, which has one scale per task."""
    scores = {
        label: [
            scale.normalize_scores(series.condition.get_metric_values("score", series.agent))
            for scale, series in zip(scales, method_series, strict=True)
        ]
        for label, method_series in suite.methods.items()
    }
    return ComparisonPoint(END_OF_TRAINING, scores, suite.baselines, suite.paired_methods)


def build_equal_budget_point(axis: str, suite: TaskSuite, scales: list[ScoreScale]) -> ComparisonPoint | None:
    """Return the scores of `suite`, normalized by `scales`, at one budget per task in the log column `axis`.

    Return None if the budgets of any task cannot be matched.
    """
    matches = tuple(
        match for task_series in suite.series_by_task if (match := budget_matching.match_budgets(task_series, axis))
    )
    if len(matches) < len(suite.tasks):
        return None
    scores = {
        label: [scale.normalize_scores(match.scores[index]) for scale, match in zip(scales, matches, strict=True)]
        for index, label in enumerate(suite.methods)
    }
    name = f"equal {budget_matching.COST_LABELS[axis]}"
    return ComparisonPoint(name, scores, suite.baselines, suite.paired_methods, axis, matches)
