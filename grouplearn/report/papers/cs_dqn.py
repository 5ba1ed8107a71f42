"""CS-DQN: the episodes to solve each task, Figures 3 to 7, and the claims that it converges sooner than DQN."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from grouplearn.report.data import curves
from grouplearn.report.data.condition_results import ConditionResults, LogColumns
from grouplearn.report.data.curves import Series
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.model import Figure, LinePlot, Panel, PanelGrid, Row, Table
from grouplearn.report.papers import verdict
from grouplearn.report.papers.claims import CS_DQN, Claim, SampleSpec
from grouplearn.report.papers.published import load_published_results
from grouplearn.report.papers.verdict import PaperSection
from grouplearn.report.plots import learning_curves
from grouplearn.report.stats import estimates
from grouplearn.state import Array


class PaperTask(NamedTuple):
    """A task of the paper, which `overrides` select and the sweep `experiment` trains."""

    overrides: tuple[str, ...]
    experiment: str
    widened_roster: str  # the roster of a single network with the parameter count of the voting ensemble


TASKS = {
    "CartPole": PaperTask(("env=cartpole", "protocol=cs_dqn"), "cs_dqn_cartpole", "a35"),
    "LunarLander": PaperTask(("env=lunar_lander",), "cs_dqn_lunar_lander", "a133"),
    "Maze 7×7": PaperTask(("env=maze",), "cs_dqn_maze", "a117"),
    "Maze 8×8": PaperTask(("env=maze", "env.layout=8x8"), "cs_dqn_maze", "a153"),
}
ENSEMBLE_OVERRIDE, DOUBLE_DQN_OVERRIDE = "sharing=class_specific", "learner.double=true"
DQN_METHODS = ("DQN", "CS-DQN", "Widened DQN")
MAZE_AXES, MAZE_WINDOW = ("episode", "env_steps"), 20
TABLE_NOTE = (
    "Medians, with 95% intervals from order statistics, which need six seeds. An unsolved run is censored at its "
    "episode limit: it counts as later than any solved one, so ∞ means not within the limit. Updates count every "
    "network of a voting ensemble. The score is the mean of 10 greedy episodes after training, with a 95% interval. "
    "Published values are single seeds. A widened DQN has the ensemble's parameter count."
)
SEEDS_NOTE = (
    f"Runs stop once solved, so up to {learning_curves.MAX_SINGLE_SEED_LINES} seeds are drawn individually. A mean of "
    "the runs that continue would be biased."
)

ConditionsByMethod = dict[tuple[str, str], ConditionResults]
"""Conditions, keyed by task name and method name."""


def _get_method_overrides(task: str) -> dict[str, tuple[str, ...]]:
    """Map each method that is compared on `task` to the overrides of its condition."""
    methods: dict[str, tuple[str, ...]] = {
        "DQN": (),
        "CS-DQN": (ENSEMBLE_OVERRIDE,),
        "Widened DQN": (f"roster={TASKS[task].widened_roster}",),
    }
    if task == "CartPole":
        methods |= {"DDQN": (DOUBLE_DQN_OVERRIDE,), "CS-DDQN": (DOUBLE_DQN_OVERRIDE, ENSEMBLE_OVERRIDE)}
    return {method: (*TASKS[task].overrides, *overrides) for method, overrides in methods.items()}


def _get_episode_counts(condition: ConditionResults) -> Array:
    return condition.get_metric_values("episodes")


def _build_table_row(condition: ConditionResults, published_episode_count: float | None) -> Row:
    (agent,) = condition.agent_groups
    is_solved = ~np.isnan(condition.get_metric_values("solved_at"))
    return {
        "Parameters": int(condition.get_metric_values("parameters", agent)[0]),
        "Solved": f"{is_solved.sum()} of {len(is_solved)}",
        "Episodes": estimates.estimate_censored_median(_get_episode_counts(condition), is_solved),
        "Published": published_episode_count,
        "Steps": estimates.estimate_censored_median(condition.get_metric_values("env_steps"), is_solved),
        "Updates": estimates.estimate_censored_median(condition.get_metric_values("updates", agent), is_solved),
        "Score": estimates.estimate_mean(condition.get_metric_values("score", agent)),
    }


def _build_series(conditions: ConditionsByMethod, task: str, methods: tuple[str, ...]) -> list[Series]:
    """Return a series for each of `methods` that has an entry for `task` in `conditions`."""
    return [
        Series(method, condition, next(iter(condition.agent_groups)))
        for method in methods
        if (condition := conditions.get((task, method)))
    ]


def _build_curve_figure(
    conditions: ConditionsByMethod, number: int, task: str, methods: tuple[str, ...], window: int
) -> list[Figure]:
    """Return Figure `number`, of `methods` on `task` smoothed over `window` episodes, or [] if it has no runs."""
    if not (series_list := _build_series(conditions, task, methods)):
        return []
    figure = Figure(
        f"cs_dqn_figure{number}",
        f"CS-DQN Figure {number}. {methods[0]} and {methods[1]} on {task}",
        lambda: learning_curves.build_wide_grid([learning_curves.build_panel_row(series_list, window)]),
        f"{SEEDS_NOTE} Training curves average the last {window} episodes, as the stop criterion does.",
        [series.condition for series in series_list],
    )
    return [figure]


def _build_maze_length_row(series_list: list[Series]) -> list[Panel]:
    """Return panels of the episode length and of the fraction of seeds solved, against each of `MAZE_AXES`."""
    panels: list[Panel] = []
    for axis in MAZE_AXES:
        extract_curve = curves.make_training_extractor("length", axis, MAZE_WINDOW)
        lines = learning_curves.build_training_lines(series_list, extract_curve)
        panels.append(LinePlot(learning_curves.AXIS_LABELS[axis], "Episode length", lines))
    return [*panels, *(learning_curves.build_solved_panel(series_list, axis) for axis in MAZE_AXES)]


def _build_maze_win_row(series_list: list[Series]) -> list[Panel]:
    """Return panels of the cumulative number of episodes won, against each of `MAZE_AXES`, and of the final scores."""

    def build_win_panel(axis: str) -> LinePlot:
        def extract_win_counts(log: LogColumns, agent: str) -> tuple[Array, Array]:
            return log[axis], np.cumsum(log["won"])

        lines = learning_curves.build_training_lines(series_list, extract_win_counts)
        return LinePlot(learning_curves.AXIS_LABELS[axis], "Episodes won so far", lines)

    return [*map(build_win_panel, MAZE_AXES), learning_curves.build_score_panel(series_list)]


def _build_maze_figure(
    conditions: ConditionsByMethod, number: int, subject: str, build_row: Callable[[list[Series]], list[Panel]]
) -> list[Figure]:
    """Return Figure `number`, titled `subject`, with a row from `build_row` for each maze, or [] if it has no runs."""
    series_by_task = {
        task: series_list
        for task in TASKS
        if task.startswith("Maze") and (series_list := _build_series(conditions, task, DQN_METHODS))
    }
    if not series_by_task:
        return []

    def build_panels() -> PanelGrid:
        return learning_curves.build_wide_grid(list(map(build_row, series_by_task.values())), list(series_by_task))

    used_conditions = [series.condition for series_list in series_by_task.values() for series in series_list]
    title = f"CS-DQN Figure {number}. {subject} in the maze"
    return [Figure(f"cs_dqn_figure{number}", title, build_panels, SEEDS_NOTE, used_conditions)]


def _build_figures(conditions: ConditionsByMethod) -> list[Figure]:
    return [
        *_build_curve_figure(conditions, 3, "CartPole", DQN_METHODS, window=5),
        *_build_curve_figure(conditions, 4, "CartPole", ("DDQN", "CS-DDQN"), window=5),
        *_build_curve_figure(conditions, 5, "LunarLander", DQN_METHODS, window=100),
        *_build_maze_figure(conditions, 6, f"Episode length (mean of the last {MAZE_WINDOW})", _build_maze_length_row),
        *_build_maze_figure(conditions, 7, "Episodes won", _build_maze_win_row),
    ]


def build_section(runs: RunDataset) -> PaperSection:
    """Return the CS-DQN section for `runs`, with its claims and its comparisons with the published values."""
    section, conditions = PaperSection("Class-specific DQN"), ConditionsByMethod()
    published = {
        (task, method): int(episode_count)
        for task, method, episode_count in load_published_results("cs_dqn").itertuples(index=False)
    }
    for task, (_, experiment, _) in TASKS.items():
        overrides_by_method = _get_method_overrides(task)
        for method, overrides in overrides_by_method.items():
            if condition := runs.find_condition(*overrides):
                conditions[task, method] = condition
            elif (command := runs.format_command([f"+experiment={experiment}"])) not in section.missing_run_commands:
                section.missing_run_commands.append(command)
            if (task, method) in published:
                sample = _get_episode_counts(condition) if condition else np.empty(0)
                metric_name = f"{task}, {method}, episodes to solve"
                section.published_comparisons.append(
                    verdict.compare_published_value("CS-DQN", metric_name, published[task, method], condition, sample)
                )
            if ensemble_overrides := overrides_by_method.get(f"CS-{method}"):
                samples: list[SampleSpec] = [
                    (overrides, _get_episode_counts),
                    (ensemble_overrides, _get_episode_counts),
                ]
                text = f"CS-{method} converges sooner: {task}"
                section.claims.append(Claim(text, f"episodes, {method} − team", samples, CS_DQN))
    if conditions:
        rows = [
            {"Task": task, "Method": method} | _build_table_row(condition, published.get((task, method)))
            for (task, method), condition in conditions.items()
        ]
        title = "CS-DQN: what it takes to solve each task"
        table = Table("cs_dqn", title, rows, TABLE_NOTE, list(conditions.values()), is_expanded=True)
        section.items = [table, *_build_figures(conditions)]
    return section
