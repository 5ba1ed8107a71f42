"""The per-run metrics of the Mario Tables 7 to 9, computed from a run's logs as in the authors' code.

An episode that the step budget truncated counts toward steps, ε and Q, but its return does not count.
"""

import numpy as np

from grouplearn.report.data import curves
from grouplearn.report.data.condition_results import LogColumns, LogMetric
from grouplearn.report.stats import estimates
from grouplearn.state import Array

MOVING_MEAN_WINDOW = 100  # episodes in the authors' moving means, and between the values that they log


def _compute_authors_moving_mean(log: LogColumns, agent: str, key: str) -> Array:
    """Return the authors' moving mean `key` ("mean_q" or "mean_reward") of `agent` after each episode in `log`."""
    if key == "mean_q":
        return curves.compute_moving_mean(log[f"q_{agent}"].astype(float), MOVING_MEAN_WINDOW)
    is_counted = (log["agent"] == agent) & log["complete"]
    means = np.insert(curves.compute_moving_mean(log["reward"][is_counted], MOVING_MEAN_WINDOW), 0, np.nan)
    return means[np.cumsum(is_counted)]  # the mean is constant during another agent's episodes


def _compute_logged_returns(log: LogColumns, agent: str) -> Array:
    """Return the moving mean return of `agent` at every 100th episode in `log`, counting back from the last.

    The result contains NaN only if `agent` never completed an episode.
    """
    means = _compute_authors_moving_mean(log, agent, "mean_reward")[: max(1, log["complete"].sum())]
    # Partial windows are skipped, since a mean of the first few episodes would often be the maximum.
    means = means[min(MOVING_MEAN_WINDOW, len(means)) - 1 :]
    means = means[(len(means) - 1) % MOVING_MEAN_WINDOW :: MOVING_MEAN_WINDOW]
    return means if np.isnan(means).all() else means[~np.isnan(means)]


def _count_agent_steps(log: LogColumns, agent: str) -> float:
    return curves.compute_axis_values(log, agent, "own_steps")[-1]


def make_milestone_metric(key: str, axis: str, step_count: int) -> LogMetric:
    """Return a metric of the moving mean `key` after the episode in which `axis` reaches `step_count`.

    `key` is "mean_q" or "mean_reward". The metric is NaN for a run that ends earlier.
    """

    def compute_metric(log: LogColumns, agent: str) -> float:
        index = np.searchsorted(curves.compute_axis_values(log, agent, axis), step_count)
        return _compute_authors_moving_mean(log, agent, key)[index] if index < len(log["episode"]) else np.nan

    return compute_metric


def make_greedy_milestone_metric(step_count: int) -> LogMetric:
    """Return a metric of the mean return of the last four evaluations up to `step_count` environment steps.

    The metric is NaN for a run that ends earlier, or that has no evaluation by then.
    """

    def compute_metric(log: LogColumns, agent: str) -> float:
        steps, returns = curves.make_greedy_extractor("reward", "env_steps")(log, agent)
        earlier_returns = returns[steps <= step_count]
        is_reached = log["env_steps"][-1] >= step_count  # a run may end between two periodic evaluations
        return earlier_returns[-4:].mean() if is_reached and len(earlier_returns) else np.nan

    return compute_metric


FINAL_METRICS: dict[str, tuple[str, LogMetric]] = {
    "own_steps": ("Own steps", _count_agent_steps),
    "step_share": ("Share of the steps", lambda log, agent: _count_agent_steps(log, agent) / log["env_steps"][-1]),
    "final_epsilon": ("Final ε", lambda log, agent: np.r_[np.nan, log["epsilon"][log["agent"] == agent]][-1]),
    "mean_reward": ("Mean reward", lambda log, agent: _compute_logged_returns(log, agent)[-1]),
    "last_200_mean": ("Last 200: mean", lambda log, agent: _compute_logged_returns(log, agent)[-200:].mean()),
    "last_200_sd": (
        "Last 200: SD",
        lambda log, agent: estimates.compute_sd(_compute_logged_returns(log, agent)[-200:]),
    ),
    "max_reward": ("Max reward", lambda log, agent: _compute_logged_returns(log, agent).max()),
    "mean_q": ("Mean Q", lambda log, agent: _compute_authors_moving_mean(log, agent, "mean_q")[-1]),
}
"""The end-of-training metrics of Table 7. Maps each key in published/mario.csv to its heading and its metric."""
