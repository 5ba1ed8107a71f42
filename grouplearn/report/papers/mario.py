"""Group learning on Mario: Tables 7 to 9, Figure 7, and the paper's claims, for each variant of its settings."""

import functools

import numpy as np

from grouplearn.report import comparisons
from grouplearn.report.data import curves
from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.model import Figure, Row, Table
from grouplearn.report.papers import verdict
from grouplearn.report.papers.claims import GROUP_LEARNING, Claim, ConditionMetric, SampleSpec, get_protocol_overrides
from grouplearn.report.papers.mario_data import FINAL_METRICS, make_greedy_milestone_metric, make_milestone_metric
from grouplearn.report.papers.mario_figure import build_figure7
from grouplearn.report.papers.published import load_published_results
from grouplearn.report.papers.verdict import PaperSection
from grouplearn.report.stats import estimates
from grouplearn.store.condition_names import format_value
from grouplearn.store.conditions import build_condition_columns

ROSTER_AGENT_PAIRS = [("mario", "mario"), ("mario_luigi", "mario"), ("luigi", "luigi"), ("mario_luigi", "luigi")]
ROSTERS = {roster for roster, _ in ROSTER_AGENT_PAIRS}
MILESTONES = {"mean_reward": range(500_000, 3_000_001, 500_000), "mean_q": range(1_000_000, 3_000_001, 1_000_000)}
"""The step counts at which the paper reports each metric."""
EQUAL_TOTAL_STEPS = 6_000_000
MOVING_MEAN_NOTE = (
    "Rewards are mean returns over the agent's last 100 episodes, and Q is the mean Q(s, a) of its updates in the "
    "run's last 100."
)
FINAL_NOTE = (
    f"{MOVING_MEAN_NOTE} That mean is logged every 100 episodes, Max is its highest logged value, and Last 200 is over "
    "its last 200 logged values. Intervals are 95%. Published values are one seed."
)
MILESTONE_NOTE = (
    f"{MOVING_MEAN_NOTE} The paper matches an agent's own steps, by which its group has taken about twice as many. At "
    "equal total steps a group's ε is much higher, so greedy returns (the last four evaluations up to then) "
    "are given too. Unfinished runs count at the milestones that they have passed. Intervals are 95%."
)

ConditionsByRoster = dict[str, ConditionResults]
"""Conditions that differ only in their roster, keyed by roster name."""


def _group_by_settings(runs: RunDataset) -> dict[str, ConditionsByRoster]:
    """Group the Mario conditions of `runs` by a label of their protocol and deviations from it, shortest first.

    `eval.env_overrides` affects none of the tables. Of conditions that differ only in it, the one with the most
    finished runs is used, or else the one with the fewest variants.
    """
    variants: dict[str, ConditionsByRoster] = {}
    for condition in sorted(
        runs.conditions.values(), key=lambda other: (len(other.finished_runs), -len(other.settings.eval.env_overrides))
    ):
        roster, protocol = condition.labels["roster"], condition.labels["protocol"]
        is_paper_task = condition.labels["task"] == "mario" and not condition.is_offline
        if is_paper_task and roster in ROSTERS and protocol in ("code", "text"):
            paper_condition = runs.compose_config("env=mario", f"protocol={protocol}", f"roster={roster}").condition
            paper_columns = build_condition_columns(paper_condition)
            deviations = [
                f"{key}={format_value(value)}"
                for key, value in condition.columns.items()
                if paper_columns.get(key) != value and key != "eval.env_overrides"
            ]
            variants.setdefault(" ".join([f"protocol={protocol}", *deviations]), {})[roster] = condition
    return dict(sorted(variants.items(), key=lambda item: (len(item[0]), item[0])))


def _list_agent_rows(conditions: ConditionsByRoster) -> list[tuple[Row, ConditionResults, str]]:
    """Return the label cells, the condition and the name of each agent in `conditions`, in the paper's order."""
    return [
        ({"Roster": roster, "Agent": agent}, conditions[roster], agent)
        for roster, agent in ROSTER_AGENT_PAIRS
        if roster in conditions
    ]


@functools.cache
def _load_published_values() -> dict[tuple[str, str, str, int], float]:
    """Return the published values by roster, agent, metric key and agent step count (0 for the end of training)."""
    return {
        (row.roster, row.agent, row.measure, int(row.at_own_steps)): row.value
        for row in load_published_results("mario").fillna(0).itertuples()
    }


def _build_table7_rows(conditions: ConditionsByRoster) -> list[Row]:
    """Return each agent's `FINAL_METRICS`, with one row each for finished runs, unfinished runs and the paper."""
    rows, published = [], _load_published_values()
    for label_cells, condition, agent in _list_agent_rows(conditions):
        for status, runs in (("finished", condition.finished_runs), ("unfinished", condition.unfinished_runs)):
            if runs:
                subset = ConditionResults(runs)
                metric_cells = {
                    heading: estimates.estimate_mean(subset.compute_log_metric(condition.episode_logs, agent, metric))
                    for heading, metric in FINAL_METRICS.values()
                }
                rows.append(label_cells | {"Runs": status, "n": len(runs)} | metric_cells)
        published_cells = {
            heading: estimates.Estimate(published.get((label_cells["Roster"], agent, key, 0)))
            for key, (heading, _) in FINAL_METRICS.items()
        }
        rows.append(label_cells | {"Runs": "published", "n": 1} | published_cells)
    return rows


def _build_milestone_rows(conditions: ConditionsByRoster, key: str) -> list[Row]:
    """Return a row of the moving mean `key` for each milestone and each agent in `conditions`."""
    rows, published = [], _load_published_values()
    # Short runs reach none of the paper's milestones, so one is added at about a third of the shortest run.
    min_step_count = min(
        (int(log["env_steps"][-1]) for condition in conditions.values() for log in condition.episode_logs.values()),
        default=0,
    )
    early_milestones = [int(float(f"{min_step_count / 3:.1g}"))] if 3 <= min_step_count < MILESTONES[key][0] else []
    for step_count in [*early_milestones, *MILESTONES[key], EQUAL_TOTAL_STEPS]:
        for label_cells, condition, agent in _list_agent_rows(conditions):
            metrics = {
                "At own steps": (condition.episode_logs, make_milestone_metric(key, "own_steps", step_count)),
                "At total steps": (condition.episode_logs, make_milestone_metric(key, "env_steps", step_count)),
            }
            if key == "mean_reward":
                metrics["Greedy at total steps"] = condition.evaluation_logs, make_greedy_milestone_metric(step_count)
            row = {"Steps": step_count} | label_cells
            row["Published"] = published.get((label_cells["Roster"], agent, key, step_count))
            for heading, (logs, metric) in metrics.items():
                values = condition.compute_log_metric(logs, agent, metric, include_unfinished=True)
                row[heading] = estimates.estimate_mean(values) if len(values) else "missing"
                row[f"n ({heading.lower()})"] = len(values) or None
            rows.append(row | {"Unfinished runs": len(condition.unfinished_runs) or None})
    return rows


def _build_greedy_rows(conditions: ConditionsByRoster) -> list[Row]:
    """Return each agent's final evaluation outcomes and overestimation bias, with the published bias."""
    rows, published = [], _load_published_values()
    for label_cells, condition, agent in _list_agent_rows(conditions):
        if not condition.finished_runs:
            continue
        outcome_cells = {
            heading: estimates.estimate_mean(condition.get_metric_values(f"greedy_{key}", agent))
            for heading, key in (("Return", "return"), ("Distance", "distance"), ("Flag rate", "flag"))
        }
        published_cells = {
            f"Published {key}": published[label_cells["Roster"], agent, f"overestimation_{key}", 0]
            for key in ("mean", "share")
        }
        overestimation_cells = comparisons.build_overestimation_cells(condition, agent)
        rows.append(label_cells | outcome_cells | overestimation_cells | published_cells)
    return rows


def _build_section_items(settings_label: str, conditions: ConditionsByRoster, suffix: str) -> list[Table | Figure]:
    """Return the tables and figure of `conditions`. `settings_label` ends their titles, and `suffix` their names."""
    tables = {
        "table7": ("Table 7. At the end of training", _build_table7_rows(conditions), FINAL_NOTE),
        "table8": ("Table 8. Reward at equal steps", _build_milestone_rows(conditions, "mean_reward"), MILESTONE_NOTE),
        "table9": ("Table 9. Q at equal steps", _build_milestone_rows(conditions, "mean_q"), MOVING_MEAN_NOTE),
        "mario_greedy": (
            "Greedy evaluation and overestimation",
            _build_greedy_rows(conditions),
            comparisons.OVERESTIMATION_NOTE,
        ),
    }
    items: list[Table | Figure] = [
        Table(
            name + suffix,
            f"{title}, {settings_label}",
            rows,
            note,
            list(conditions.values()),
            is_expanded=True,
            csv_context={"settings": settings_label},
        )
        for name, (title, rows, note) in tables.items()
    ]
    series_list = [
        curves.Series(f"{agent.title()} {'solo' if cells['Roster'] == agent else 'in the group'}", condition, agent)
        for cells, condition, agent in _list_agent_rows(conditions)
    ]
    return [*items, build_figure7(f"figure7{suffix}", f"Figure 7. Mario and Luigi, {settings_label}", series_list)]


def _make_condition_metric(agent: str, key: str, axis: str, step_count: int) -> ConditionMetric:
    """Return the metric `key` of `agent` where `axis` reaches `step_count`, or at the end of training if that is 0."""
    if key.startswith("overestimation"):
        return lambda condition: condition.get_metric_values(key, agent)
    log_metric = make_milestone_metric(key, axis, step_count) if step_count else FINAL_METRICS[key][1]
    return lambda condition: condition.compute_log_metric(condition.episode_logs, agent, log_metric)


def _add_claims_and_comparisons(section: PaperSection, runs: RunDataset, protocol: str) -> None:
    """Add to `section` the claims under `protocol`, and the comparisons of `runs` with the published values."""

    def build_overrides(roster: str) -> tuple[str, ...]:
        return "env=mario", *get_protocol_overrides(protocol), f"roster={roster}"

    for text, agent, key, axis, step_count in (
        ("Luigi gains in a group, at 3 million own steps", "luigi", "mean_reward", "own_steps", 3_000_000),
        ("Luigi gains in a group, at 6 million total steps", "luigi", "mean_reward", "env_steps", EQUAL_TOTAL_STEPS),
        ("Sharing raises Mario's overestimation", "mario", "overestimation_mean", "", 0),
    ):
        metric = _make_condition_metric(agent, key, axis, step_count)
        samples: list[SampleSpec] = [(build_overrides(roster), metric) for roster in ("mario_luigi", agent)]
        section.claims.append(Claim(text, "group − solo", samples, GROUP_LEARNING, protocol))
    for (roster, agent, key, step_count), value in _load_published_values().items():
        condition = runs.find_condition(*build_overrides(roster))
        metric_name = f"{agent} in {roster}, {key.replace('_', ' ')}"
        if step_count:
            metric_name += f" at {step_count:,} own steps"
        sample = _make_condition_metric(agent, key, "own_steps", step_count)(condition) if condition else np.empty(0)
        section.published_comparisons.append(
            verdict.compare_published_value(f"Tables 7–9 and text ({protocol})", metric_name, value, condition, sample)
        )


def build_section(runs: RunDataset) -> PaperSection:
    """Return the Mario section for `runs`, with one set of tables and a figure for each variant of the settings."""
    section, variants = PaperSection("Group learning on Super Mario Bros"), _group_by_settings(runs)
    for index, (settings_label, conditions) in enumerate(variants.items()):
        section.items += _build_section_items(settings_label, conditions, f"_{index + 1}" if index else "")
    _add_claims_and_comparisons(section, runs, "code")
    if "protocol=text" in variants:
        _add_claims_and_comparisons(section, runs, "text")
    if len(variants.get("protocol=code", {})) < len(ROSTERS):
        section.missing_run_commands.append(runs.format_command(["+experiment=mario"]))
    return section
