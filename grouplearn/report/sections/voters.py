"""The section that compares voters that have a mixer or messages with plain CS-DQN and with DQN."""

from grouplearn.report import comparisons
from grouplearn.report.comparisons import Comparison
from grouplearn.report.data.baselines import is_solo
from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.task_results import TaskResults, assign_file_slugs
from grouplearn.report.model import Row, Section, Table
from grouplearn.report.stats import estimates

TABLE_NOTE = (
    "Episodes is the median until a run is solved, with a 95% interval from order statistics, which needs six seeds. "
    "∞ means not within the limit. The difference is the baseline's mean number of episodes minus the condition's, so "
    "it is positive if the condition is solved sooner. An unsolved run counts there with the episodes that it ran. "
    "Each baseline is the most similar condition with the same environment, network size, budget and stop criterion. "
    f"{comparisons.VERDICT_NOTE}"
)
EQUAL_SECTIONS = ("env", "roster", "train", "solved")  # of a condition and its baselines
VERDICTS = {"better": "sooner", "worse": "later"}


def build_voters_section(tasks: list[TaskResults]) -> Section:
    """Return one table of the joint voters in `tasks` whose runs stop when solved. It has no rows if there are none."""
    table_comparisons = [comparison for task in assign_file_slugs(tasks) for comparison in _compare_voters(task)]
    rows = comparisons.build_comparison_rows(table_comparisons)
    for row in rows:
        row["Verdict"] = VERDICTS.get(row["Verdict"], row["Verdict"])
    table = Table(
        "voters",
        "Episodes until solved, for voters with a mixer or messages",
        rows,
        TABLE_NOTE,
        [condition for comparison in table_comparisons for condition in comparison.conditions],
        is_expanded=True,
        csv_only_columns=("Condition id",),
        is_grouped=True,
    )
    return Section("Voters that learn jointly", [table])


def _compare_voters(task: TaskResults) -> list[Comparison]:
    """Return the rows of `task`: those of the baselines, and then one for each joint condition and baseline."""
    conditions = [condition for condition in task.conditions if condition.finished_runs and condition.stops_when_solved]
    joint_conditions = [other for other in conditions if other.settings.is_voting and other.settings.is_joint]
    if not joint_conditions:
        return []
    pairs = [
        (condition, name, baseline)
        for condition in joint_conditions
        for name, baseline in _find_baselines(condition, conditions).items()
    ]
    baseline_names = {baseline: name for _, name, baseline in pairs}
    table_comparisons = [
        Comparison(_build_cells(task, baseline) | {"Verdict": f"baseline: {name}"}, conditions=[baseline])
        for baseline, name in baseline_names.items()
    ]
    for condition, name, baseline in pairs:
        episode_counts = (other.get_metric_values("episodes") for other in (baseline, condition))
        test = estimates.estimate_difference(*episode_counts)
        cells = _build_cells(task, condition) | {"Against": name, "Difference": test.estimate}
        table_comparisons.append(Comparison(cells, test, [condition], [baseline]))
    return table_comparisons


def _find_baselines(condition: ConditionResults, candidates: list[ConditionResults]) -> dict[str, ConditionResults]:
    """Return the plain CS-DQN and the DQN among `candidates` that are most similar to `condition`, by method.

    Their settings need not be equal, because the paper's presets give DQN and CS-DQN different ones.
    """

    def count_differing_settings(other: ConditionResults) -> int:
        return sum(other.columns.get(key) != condition.columns.get(key) for key in other.columns | condition.columns)

    comparable = [
        other
        for other in candidates
        if not other.settings.is_joint
        and all(getattr(other.settings, name) == getattr(condition.settings, name) for name in EQUAL_SECTIONS)
    ]
    by_method = {
        "CS-DQN": [other for other in comparable if other.settings.is_voting],
        "DQN": [other for other in comparable if is_solo(other)],
    }
    return {name: min(others, key=count_differing_settings) for name, others in by_method.items() if others}


def _build_cells(task: TaskResults, condition: ConditionResults) -> Row:
    is_solved = condition.get_metric_values("solved_at") > 0
    return {
        "Task": task.name,
        "Condition": next(series.label for series in task.series if series.condition is condition),
        "Condition id": condition.first_run.condition_id,
        "Solved": f"{is_solved.sum()} of {len(is_solved)}",
        "Episodes": estimates.estimate_censored_median(condition.get_metric_values("episodes"), is_solved),
        **dict.fromkeys(["Against", "Difference", *comparisons.list_reference_headings([]), "p (Holm)", "Verdict"]),
    }
