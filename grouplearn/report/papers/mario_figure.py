"""Figure 7 of the group-learning paper: Mario's and Luigi's learning curves and behavior."""

from collections.abc import Callable

import numpy as np

from grouplearn.report.data import curves
from grouplearn.report.data.condition_results import LogColumns
from grouplearn.report.data.curves import Series
from grouplearn.report.model import Figure, LinePlot, Panel, PanelGrid
from grouplearn.report.papers.mario_data import MOVING_MEAN_WINDOW
from grouplearn.report.plots import learning_curves
from grouplearn.state import Array

WINDOWS_PER_RUN = 14  # the paper's 35,000 episodes are then smoothed over 2,500, which contain 10 evaluations
X_AXES = ("episode", "env_steps", "own_steps")

EpisodeCounter = Callable[[LogColumns, str], Array]
"""Takes one run's log and an agent name, and returns a count for each episode."""


def build_figure7(name: str, title: str, series_list: list[Series]) -> Figure:
    """Return Figure 7 for `series_list`, with the file stem `name` and the caption `title`."""
    conditions = [series.condition for series in series_list]
    # Single greedy episodes and short-term selector choices are mostly noise, in which long curves would overlap.
    episode_count = max(
        (len(log["episode"]) for condition in conditions for log in condition.episode_logs.values()), default=0
    )
    episode_window = MOVING_MEAN_WINDOW * max(1, episode_count // (WINDOWS_PER_RUN * MOVING_MEAN_WINDOW))
    # Evaluations are counted from the logs, since their interval may be in episodes or in steps.
    evaluation_count = max(
        (
            len(curves.make_greedy_extractor("reward", "episode")(log, agent)[0])
            for _, condition, agent in series_list
            for log in condition.evaluation_logs.values()
        ),
        default=0,
    )
    evaluation_window = max(1, round(evaluation_count * episode_window / max(episode_count, episode_window)))
    note = (
        f"Moving means: training over {MOVING_MEAN_WINDOW} episodes, greedy evaluation over its last "
        f"{evaluation_window}, and fractions over {episode_window:,} episodes. {learning_curves.BANDS_NOTE}"
    )
    return Figure(name, title, lambda: _build_grid(series_list, episode_window, evaluation_window), note, conditions)


def _make_episode_counter(column: str) -> EpisodeCounter:
    """Return a counter that gives `column` in the agent's episodes, and 0 in those of other agents."""
    return lambda log, agent: np.where(log["agent"] == agent, log[column], 0)


def _build_grid(series_list: list[Series], episode_window: int, evaluation_window: int) -> PanelGrid:
    """Return rows of training, greedy and behavior curves. `episode_window` smooths only the behavior curves."""

    def build_fraction_panel(y_label: str, numerator: EpisodeCounter, denominator: EpisodeCounter) -> LinePlot:
        def extract_curve(log: LogColumns, agent: str) -> tuple[Array, Array]:
            numerators = curves.compute_moving_mean(numerator(log, agent).astype(float), episode_window)
            denominators = curves.compute_moving_mean(denominator(log, agent).astype(float), episode_window)
            return log["episode"], numerators / np.where(denominators > 0, denominators, np.nan)

        return LinePlot("Episode", y_label, learning_curves.build_training_lines(series_list, extract_curve), (0, 1))

    count_agent_steps = _make_episode_counter("length")
    rows: dict[str, list[Panel]] = {
        "Training": [learning_curves.build_training_panel(series_list, axis, MOVING_MEAN_WINDOW) for axis in X_AXES],
        "Greedy evaluation": [
            learning_curves.build_greedy_panel(series_list, axis, evaluation_window) for axis in X_AXES
        ],
        "Behavior and final scores": [
            build_fraction_panel("Fraction of the steps", count_agent_steps, lambda log, agent: log["length"]),
            build_fraction_panel("Fraction of jumps", _make_episode_counter("action_1"), count_agent_steps),
            learning_curves.build_score_panel(series_list),
        ],
    }
    return learning_curves.build_wide_grid(list(rows.values()), list(rows))
