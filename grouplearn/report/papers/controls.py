"""The controls that the group-learning paper proposes, which separate the sources of the small agent's gain."""

from typing import NamedTuple

from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.model import Row, Table
from grouplearn.report.stats import estimates
from grouplearn.state import Array


class ControlStudy(NamedTuple):
    """The experiment `name`, which trains `large_agent` and `small_agent` on `env`.

    Its budgets are `episode_count` episodes, three times as many, and `step_count` steps.
    """

    name: str
    env: str
    large_agent: str
    small_agent: str
    episode_count: int
    step_count: int


STUDIES = [
    ControlStudy("controls", "cartpole", "a64", "a16", 100, 12_000),
    ControlStudy("mario_controls", "mario", "mario", "luigi", 35_000, 6_000_000),
]
# The labels of the experimental arms.
SOLO, GROUP, IDENTICAL_PAIR = "Solo", "Group", "Twins"
PRIVATE, DOUBLE_UPDATES = "Private memories", "Solo, two updates a step"
CONTRASTS = {
    "The whole gain": (GROUP, SOLO),
    "The larger partner": (GROUP, IDENTICAL_PAIR),
    "Sharing the memory": (GROUP, PRIVATE),
    "Any partner, with a shared memory": (IDENTICAL_PAIR, SOLO),
    "Twice the updates": (DOUBLE_UPDATES, SOLO),
}
"""Maps each source of the gain to the treatment arm and the control arm whose difference measures it."""
SCORES_NOTE = (
    "The small agent's score, with a 95% interval, and means of the run's steps, that agent's updates and the run's "
    "training time. Under a step budget, per-episode schedules (on CartPole, ε and target network updates) still "
    "advance per episode, so they advance faster in an arm with short episodes."
)
CONTRASTS_NOTE = (
    "The sources overlap, so they need not add up to the whole gain. "
    f"Intervals are 95%, from the {estimates.WIDENED_TEST}, uncorrected."
)


def _find_conditions(runs: RunDataset, study: ControlStudy) -> dict[tuple[str, str], ConditionResults]:
    """Return the conditions of `study` that `runs` includes, by budget label and arm."""
    solo_roster, group_roster = f"roster={study.small_agent}", f"roster={study.large_agent}_{study.small_agent}"
    overrides_by_arm = {
        SOLO: (solo_roster,),
        GROUP: (group_roster,),
        IDENTICAL_PAIR: (f"roster={study.small_agent}_{study.small_agent}",),
        PRIVATE: (group_roster, "sharing=private"),
        DOUBLE_UPDATES: (solo_roster, "learner.updates_per_step=2"),
    }
    overrides_by_budget = {
        f"{study.episode_count:,} episodes": (),
        f"{study.step_count:,} steps": ("train.episodes=null", f"train.max_steps={study.step_count}"),
        f"{3 * study.episode_count:,} episodes": (f"train.episodes={3 * study.episode_count}",),
    }
    return {
        (budget, arm): condition
        for budget, budget_overrides in overrides_by_budget.items()
        for arm, arm_overrides in overrides_by_arm.items()
        if (condition := runs.find_condition(f"env={study.env}", *arm_overrides, *budget_overrides))
    }


def _build_contrast_rows(scores: dict[tuple[str, str], Array], study: ControlStudy) -> list[Row]:
    """Return a row for each contrast of `study` whose arms are in `scores`, which is keyed by budget label and arm."""
    rows: list[Row] = [
        {
            "Budget": budget,
            "Source": source,
            "Contrast": f"{treatment} − {control}".lower(),
            "Difference": estimates.estimate_difference(scores[budget, treatment], scores[budget, control]).estimate,
        }
        for budget in dict.fromkeys(budget for budget, _ in scores)
        for source, (treatment, control) in CONTRASTS.items()
        if {(budget, treatment), (budget, control)} <= scores.keys()
    ]
    # The difference in differences between the two budgets is the part of the gain that equal steps remove.
    episode_budget, step_budget = f"{study.episode_count:,} episodes", f"{study.step_count:,} steps"
    keys = [(budget, arm) for budget in (episode_budget, step_budget) for arm in (GROUP, SOLO)]
    if set(keys) <= scores.keys():
        row = {
            "Budget": episode_budget,
            "Source": "More steps and updates",
            "Contrast": f"the whole gain − the gain at {step_budget}",
            "Difference": estimates.estimate_difference(
                *(scores[key] for key in keys), weights=(1, -1, -1, 1)
            ).estimate,
        }
        rows.insert(1, row)
    return rows


def build_control_tables(runs: RunDataset, study: ControlStudy) -> list[Table]:
    """Return the score table and the contrast table of `study`, or [] if `runs` has none of its control arms."""
    conditions = _find_conditions(runs, study)
    if not any(arm in (IDENTICAL_PAIR, PRIVATE, DOUBLE_UPDATES) for _, arm in conditions):
        return []
    agent = study.small_agent
    scores = {key: condition.get_metric_values("score", agent) for key, condition in conditions.items()}
    score_rows = [
        {
            "Budget": budget,
            "Arm": arm,
            "n": len(condition.finished_runs),
            "Score": estimates.estimate_mean(scores[budget, arm]),
            "Steps": estimates.compute_mean(condition.get_metric_values("env_steps")),
            "Updates": estimates.compute_mean(condition.get_metric_values("updates", agent)),
            "Seconds": estimates.compute_mean(condition.get_metric_values("train_seconds")),
        }
        for (budget, arm), condition in conditions.items()
    ]
    used_conditions = list(conditions.values())
    return [
        Table(study.name, f"The controls for {agent}", score_rows, SCORES_NOTE, used_conditions, is_expanded=True),
        Table(
            f"{study.name}_sources",
            f"Where the gain of {agent} comes from",
            _build_contrast_rows(scores, study),
            CONTRASTS_NOTE,
            used_conditions,
            is_expanded=True,
        ),
    ]
