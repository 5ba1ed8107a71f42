"""Compares the small agent's score with a pretrained, frozen partner (a teacher) and with a partner that learns."""

from dataclasses import replace

import numpy as np

from grouplearn.config.identity import compute_condition_id
from grouplearn.report import comparisons
from grouplearn.report.data.condition_results import ConditionResults, LogColumns
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.model import Row, Table
from grouplearn.report.stats import estimates

STEP_BUDGET = 12_000
BUDGET_OVERRIDES = ("train.episodes=null", f"train.max_steps={STEP_BUDGET}")
TEACHER_EPSILON_FLOORS = (0.001, 0.2)
LEARNING_PARTNER_LABEL = "Agent64, learning"
SCORES_NOTE = (
    f"Every run has {STEP_BUDGET:,} steps. Agent16's score has a 95% interval, and the rest are means. The partner's ε "
    "is over the steps in which it acted. Each seed has its own teacher, whose training came before those steps."
)


def _find_teacher_condition(runs: RunDataset, epsilon_floor: float) -> ConditionResults | None:
    """Return the condition of `runs` whose teacher has `epsilon_floor`, or None if there is none.

    The teacher is a frozen Agent64 that was trained alone at the paper's settings. The path of its weights is ignored.
    """
    if not any(condition.settings.per_agent for condition in runs.conditions.values()):
        return None
    expected_config = runs.compose_config(
        "roster=a64_a16", "agents.a64.frozen=true", f"agents.a64.epsilon.floor={epsilon_floor}", *BUDGET_OVERRIDES
    )
    pretraining_id = compute_condition_id(runs.compose_config("roster=a64").condition)
    for condition in runs.conditions.values():
        partner, *other_agents = condition.settings.agent_settings
        if (
            condition.finished_runs
            and partner.weights
            and (partner.weights.condition_id, partner.weights.seed) == (pretraining_id, None)
        ):
            without_weights = replace(condition.settings, per_agent=(replace(partner, weights=None), *other_agents))
            if compute_condition_id(without_weights) == compute_condition_id(expected_config.condition):
                return condition
    return None


def _compute_mean_epsilon(log: LogColumns, agent: str) -> float:
    """Return the mean ε over the steps in `log` in which `agent` acted, or NaN if there are none."""
    is_acting = log["agent"] == agent
    return float(np.average(log["epsilon"][is_acting], weights=log["length"][is_acting])) if is_acting.any() else np.nan


def _build_partner_cells(condition: ConditionResults) -> Row:
    """Return the means of Agent64's score, ε, steps and pretraining cost, or no cells if `condition` lacks Agent64."""
    if "a64" not in condition.agent_groups:
        return {}
    mean_epsilons = condition.compute_log_metric(condition.episode_logs, "a64", _compute_mean_epsilon)
    row: Row = {
        "Partner's score": estimates.compute_mean(condition.get_metric_values("score", "a64")),
        "Partner's ε": estimates.compute_mean(mean_epsilons),
        "Partner's steps": estimates.compute_mean(condition.get_metric_values("own_steps", "a64")),
    }
    records = [record for run in condition.finished_runs for record in run.metadata.get("saved_weights", {}).values()]
    for heading, key in ("Teacher's earlier steps", "env_steps"), ("Teacher's earlier updates", "updates"):
        row[heading] = estimates.compute_mean(np.array([record[key] for record in records], float)) if records else None
    return row


def build_teacher_tables(runs: RunDataset) -> list[Table]:
    """Return the tables of Agent16's score and gain with a teacher, or [] if `runs` has no teacher condition."""
    teacher_conditions = {
        f"Teacher, ε ≥ {epsilon_floor}": condition
        for epsilon_floor in TEACHER_EPSILON_FLOORS
        if (condition := _find_teacher_condition(runs, epsilon_floor))
    }
    if not teacher_conditions:
        return []
    control_conditions = {
        label: condition
        for label, roster in (("None", "a16"), (LEARNING_PARTNER_LABEL, "a64_a16"))
        if (condition := runs.find_condition(f"roster={roster}", *BUDGET_OVERRIDES))
    }
    conditions = control_conditions | teacher_conditions
    scores = {label: condition.get_metric_values("score", "a16") for label, condition in conditions.items()}
    score_rows = [
        {"Partner": label, "n": len(condition.finished_runs), "Agent16": estimates.estimate_mean(scores[label])}
        | {"Episodes": estimates.compute_mean(condition.get_metric_values("episodes"))}
        | _build_partner_cells(condition)
        for label, condition in conditions.items()
    ]
    pairs = [
        ({"Partner": label}, scores[label], scores[LEARNING_PARTNER_LABEL])
        for label in teacher_conditions
        if LEARNING_PARTNER_LABEL in conditions
    ]
    used_conditions = list(conditions.values())
    score_title = "Agent16 beside a trained, frozen Agent64"
    gain_title = "Agent16 beside a teacher, compared with a partner that learns"
    gain_rows = comparisons.build_effect_size_rows(pairs)
    return [
        Table("teacher", score_title, score_rows, SCORES_NOTE, used_conditions, is_expanded=True),
        Table("teacher_gain", gain_title, gain_rows, comparisons.COMPARISON_NOTE, used_conditions, is_expanded=True),
    ]
