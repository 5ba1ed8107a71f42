"""Assembly of the report: the order of its sections, and the warnings about each table's and figure's runs."""

from typing import NamedTuple

from grouplearn.config.filters import Filter
from grouplearn.report import significance
from grouplearn.report.data.baselines import validate_baseline_filter
from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.data.scales import ScalesByTask
from grouplearn.report.data.task_results import TaskResults, group_by_task
from grouplearn.report.labels import build_list_warning
from grouplearn.report.model import Figure, Row, Section, Table
from grouplearn.report.papers import cartpole, cs_dqn, extensions, mario, setups, verdict
from grouplearn.report.sections import diagnostics, env_variants, equal_budgets, metrics, summary, team_agents, voters
from grouplearn.report.stats.estimates import TiedEstimate
from grouplearn.report.table_formats import TIES_MARK
from grouplearn.store.load_warnings import MAX_LISTED_NAMES, find_run_mismatches

TIES_WARNING = (
    f"{TIES_MARK} Seeds tie at a ceiling or a floor, and a small sample often misses the rare run far from it. The "
    "interval is widened to allow for one such run."
)

OFFLINE_WARNING = (
    "Offline runs use the environment only for evaluation. Their steps are training steps, their episodes are epochs, "
    "and their costs exclude collecting the dataset."
)


class Report(NamedTuple):
    """The page's title and its sections, in order."""

    title: str
    sections: list[Section]


def build_report(dataset: RunDataset, baseline_filter: Filter, scales: ScalesByTask | None = None) -> Report:
    """Build the report on `dataset`. `baseline_filter` and `scales` come from --baseline and --scale.

    Raise UsageError if no finished run matches `baseline_filter`.
    """
    validate_baseline_filter(baseline_filter, dataset)
    conditions = list(dataset.conditions.values())
    paper_sections, paper_conditions = _build_paper_sections(dataset)
    tasks = group_by_task(conditions, baseline_filter)
    study_tasks = summary.select_study_tasks(tasks, paper_conditions)
    study_sections = summary.build_study_sections(study_tasks, scales) if study_tasks else []
    measurement_sections = [
        voters.build_voters_section(tasks),
        team_agents.build_agents_section(tasks),
        env_variants.build_variants_section(tasks),
        metrics.build_metrics_section(tasks),
    ]
    for section in study_sections:
        section.is_study = True
    for section in measurement_sections:
        section.is_study = bool(study_sections)
    study_item_names = {item.name for section in study_sections for item in section.items}
    sections = [
        *(study_sections or paper_sections[:1]),
        *measurement_sections,
        Section("Excluded runs", [_build_excluded_runs_table(dataset)]),
        *(paper_sections if study_sections else paper_sections[1:]),
        *(_build_details_section(task, paper_conditions, study_item_names) for task in tasks),
    ]
    for section in sections:
        section.items = [item for item in section.items if isinstance(item, Figure) or item.rows]
        for item in section.items:
            item.warnings = item.warnings + build_item_warnings(item, dataset)
    tables = [item for section in sections for item in section.items if isinstance(item, Table)]
    for table in tables:
        table.test_note = significance.describe_tests(table)
    significance.explain_disagreements(tables)
    if study_tasks:
        title = summary.format_study_title(study_tasks)
    else:
        title = "The papers' experiments" if paper_conditions else "No finished runs yet"
    return Report(title, [section for section in sections if section.items or section.missing_run_commands])


def _build_paper_sections(dataset: RunDataset) -> tuple[list[Section], set[ConditionResults]]:
    """Return the sections on the papers, with the verdicts first, and the conditions that they show."""
    replication_sections = [module.build_section(dataset) for module in (cartpole, mario, cs_dqn)]
    experiment_sections = [*replication_sections, extensions.build_section(dataset)]
    paper_conditions = {
        condition for section in experiment_sections for item in section.items for condition in item.conditions
    }
    verdict_section = verdict.build_section(dataset, replication_sections)
    setup_section = Section("The papers' set-up", summary_text=[setups.SOURCES_NOTE], display="folded")
    if paper_conditions:
        setup_section.items += setups.build_setup_tables(dataset)
    # A user's sweep often includes the default settings, which are also one of the papers' conditions.
    is_user_study = 2 * len(paper_conditions) <= len(dataset.conditions)
    for section in (verdict_section, *experiment_sections):
        if not any(item.conditions for item in section.items):
            section.display = "files only"
        elif is_user_study:
            section.display = "folded"
    return [verdict_section, *experiment_sections, setup_section], paper_conditions


def _build_details_section(
    task: TaskResults, paper_conditions: set[ConditionResults], study_item_names: set[str]
) -> Section:
    """Return the diagnostics of `task`, with its equal-budget items unless they are among `study_item_names`."""
    section = diagnostics.build_section(task, paper_conditions)
    if f"equal_{task.slug}" not in study_item_names:
        figures = equal_budgets.build_equal_budget_figures(task)
        for figure in figures:
            figure.is_expanded = False
        section.items[2:2] = [equal_budgets.build_equal_budget_table(task), *figures]
    return section


def _build_excluded_runs_table(dataset: RunDataset) -> Table:
    """Return the number of failed and unfinished seeds in each condition directory that has any."""
    counts_by_directory: dict[str, Row] = {
        condition.first_run.path.parent.name: {"Unfinished seeds": len(condition.unfinished_runs)}
        for condition in dataset.conditions.values()
        if condition.unfinished_runs
    }
    condition_ids = [*dataset.conditions, *dataset.excluded_runs.find_unusable_conditions()]
    for name, failed_count in dataset.excluded_runs.count_failures_by_directory(condition_ids).items():
        counts_by_directory.setdefault(name, {})["Failed seeds"] = failed_count
    rows = [
        {"Condition": name, "Failed seeds": 0, "Unfinished seeds": 0} | counts
        for name, counts in sorted(counts_by_directory.items())
    ]
    note = "A failed run's directory contains error.txt. No verdict favors a condition with failed seeds."
    return Table("not_counted", "Failed and unfinished runs", rows, note, is_expanded=True)


def build_item_warnings(item: Table | Figure, dataset: RunDataset) -> list[str]:
    """Return the warnings about the runs of `dataset` behind `item`, such as untrained, excluded or tied runs."""
    conditions = list(dict.fromkeys(item.conditions))
    warnings = _build_untrained_warnings(conditions) + _build_exclusion_warnings(conditions, dataset)
    if any(condition.is_offline for condition in conditions):
        warnings.append(OFFLINE_WARNING)
    finished_runs = [run for condition in conditions for run in condition.finished_runs]
    warnings += [mismatch.message for mismatch in find_run_mismatches(finished_runs)]
    if isinstance(item, Table) and any(isinstance(value, TiedEstimate) for row in item.rows for value in row.values()):
        warnings.append(TIES_WARNING)
    return warnings


def _build_untrained_warnings(conditions: list[ConditionResults]) -> list[str]:
    entries = [
        f"{'one or more' if condition.settings.is_simultaneous else agent} in {untrained_count} of "
        f"{len(condition.finished_runs)} seeds of {condition.first_run.condition_name}"
        for condition in conditions
        for agent in condition.agent_groups
        if (untrained_count := condition.count_untrained_runs(agent))
    ]
    prefix = (
        "These agents never updated, so their scores are an untrained network's (check whether replay.warmup exceeds "
        "the budget, or an agent is frozen without weights)"
    )
    return build_list_warning(prefix, entries)


def _build_exclusion_warnings(conditions: list[ConditionResults], dataset: RunDataset) -> list[str]:
    """Return warnings about the excluded runs of `conditions`, and of unusable conditions on the same tasks."""
    excluded_runs = dataset.excluded_runs
    first_runs = [condition.first_run for condition in conditions]
    condition_ids = [run.condition_id for run in first_runs] + excluded_runs.find_unusable_conditions(first_runs)
    failed_entries = [
        f"{failed_count} of {name}"
        for name, failed_count in excluded_runs.count_failures_by_directory(condition_ids).items()
    ]
    unfinished_entries = [
        f"{len(condition.unfinished_runs)} of {condition.first_run.condition_name}"
        for condition in conditions
        if condition.unfinished_runs
    ]
    messages = [warning.message for warning in excluded_runs.select_warnings(condition_ids)]
    if (unlisted_count := len(messages) - MAX_LISTED_NAMES) > 0:
        messages[MAX_LISTED_NAMES:] = [f"The top of index.html has {unlisted_count} more warnings on excluded runs."]
    return [
        *build_list_warning("Failed seeds are excluded, so no verdict favors these conditions", failed_entries),
        *build_list_warning("Unfinished seeds are excluded, unless labeled as unfinished", unfinished_entries),
        *messages,
    ]
