"""The section on experiments that the papers did not run: controls, capacity gap, variants and teachers."""

import numpy as np
import pandas as pd

from grouplearn.report import comparisons
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.model import Figure, Heatmap, PanelGrid, Row, Section, Table
from grouplearn.report.papers import controls, teacher
from grouplearn.report.stats import estimates
from grouplearn.report.stats.intervals import ALPHA

WIDTHS = (4, 8, 16, 32, 64, 128, 256)
VARIANTS = (
    "sharing=private",
    "sharing=selective",
    "sharing=mixed",
    "selector=round_robin",
    "selector=fixed",
    "replay.prioritized=true replay.beta_steps=null",
    "learner.n_step=3",
    "learner.dueling=true",
    "learner.double=false",
)
"""The overrides of each variant of roster=a64_a16, separated by spaces."""


def _format_gain_cell(row: Row) -> str:
    """Return the rounded difference in `row`, with an asterisk if it is significant."""
    gain = f"{row['Difference'].value:z.0f}".replace("-", "−")
    is_significant = row["p (Holm)"] is not None and row["p (Holm)"] < ALPHA
    return f"{gain}*" if is_significant else gain


def _build_capacity_gap_items(runs: RunDataset) -> list[Table | Figure]:
    """Return a heatmap and a table of an agent's gain by its width and its partner's, or [] if they were not run."""
    pairs, conditions = [], []
    for index, width in enumerate(WIDTHS):
        agent = f"a{width}"
        for partner_width in WIDTHS[index:]:
            group = runs.find_condition(f"roster=a{partner_width}_{agent}")
            if group and (solo := runs.find_condition(f"roster={agent}")):
                row: Row = {"Width": width, "Partner": partner_width}
                pairs.append((row, group.get_metric_values("score", agent), solo.get_metric_values("score", agent)))
                conditions += [group, solo]
    if len(pairs) <= 3:  # the papers' rosters and the controls already give three pairs
        return []
    rows = comparisons.build_effect_size_rows(pairs)

    def build_width_matrix(values: list[object]) -> pd.DataFrame:
        frame = pd.DataFrame([row for row, _, _ in pairs]).assign(value=values)
        return frame.pivot(index="Width", columns="Partner", values="value")

    gains = build_width_matrix([row["Difference"].value for row in rows])
    heatmap = Heatmap(
        "",
        "The partner's width",
        "The agent's width",
        gains,
        "Score in the group − solo",
        np.nanmax(gains.abs()),
        annotations=build_width_matrix([_format_gain_cell(row) for row in rows]),
    )
    figure_title = "An agent's gain by its own width and its partner's"
    figure_note = (
        f"* p < 0.05 in the {estimates.WIDENED_TEST}, after Holm's correction. "
        "On the diagonal the agents are identical."
    )
    table_title = "The capacity gap: each agent beside its solo run"
    return [
        Figure("capacity_gap", figure_title, lambda: PanelGrid([[heatmap]]), figure_note, conditions),
        Table("capacity_gap", table_title, rows, comparisons.COMPARISON_NOTE, conditions),
    ]


def _build_extension_items(runs: RunDataset) -> list[Table | Figure]:
    """Return tables of the `VARIANTS` and of overestimation with and without Double DQN, or [] if they were not run."""
    baseline = runs.find_condition("roster=a64_a16")
    variants = {
        overrides: condition
        for overrides in VARIANTS
        if baseline and (condition := runs.find_condition("roster=a64_a16", *overrides.split()))
    }
    if not baseline or variants.keys() <= {"sharing=private"}:  # the controls also include sharing=private
        return []
    pairs = [
        (
            {"Change": overrides, "Agent": agent},
            condition.get_metric_values("score", agent),
            baseline.get_metric_values("score", agent),
        )
        for overrides, condition in variants.items()
        for agent in condition.agent_groups
    ]
    conditions_by_target = {
        (roster, target): condition
        for roster in ("a64", "a16", "a64_a16")
        for target, double in (("DQN", "false"), ("Double DQN", "true"))
        if (condition := runs.find_condition(f"roster={roster}", f"learner.double={double}"))
    }
    overestimation_rows = [
        {"Roster": roster, "Agent": agent, "Target": target} | comparisons.build_overestimation_cells(condition, agent)
        for (roster, target), condition in conditions_by_target.items()
        for agent in condition.agent_groups
    ]
    return [
        Table(
            "extensions",
            "One change at a time to a64_a16, against its default settings",
            comparisons.build_effect_size_rows(pairs),
            comparisons.COMPARISON_NOTE,
            [baseline, *variants.values()],
            is_expanded=True,
        ),
        Table(
            "overestimation",
            "Overestimation under DQN and Double DQN",
            overestimation_rows,
            comparisons.OVERESTIMATION_NOTE,
            list(conditions_by_target.values()),
            is_expanded=True,
        ),
    ]


def build_section(runs: RunDataset) -> Section:
    """Return the section on the follow-up experiments in `runs`, with the commands of those that are missing."""
    section = Section("Beyond the papers")
    items_by_experiment = {study.name: controls.build_control_tables(runs, study) for study in controls.STUDIES} | {
        "capacity_gap": _build_capacity_gap_items(runs),
        "extensions": _build_extension_items(runs),
    }
    for experiment, items in items_by_experiment.items():
        section.items += items
        if not items:
            section.missing_run_commands.append(runs.format_command([f"+experiment={experiment}"]))
    section.items += teacher.build_teacher_tables(runs)
    return section
