"""Figure 5 of the group-learning paper: Agent16's Q-values over pole angle and angular velocity."""

import functools
from typing import NamedTuple

import numpy as np
import pandas as pd

from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.model import Figure, Heatmap, PanelGrid, Table
from grouplearn.report.stats import estimates
from grouplearn.state import Array
from grouplearn.store import layout
from grouplearn.store.policies import restore_policy
from grouplearn.store.weights import read_arrays

GRID_SIZE = 20
# The edges and centers of the cells, in degrees and in radians per second.
ANGLE_EDGES, VELOCITY_EDGES = np.linspace(-12, 12, GRID_SIZE + 1), np.linspace(-2, 2, GRID_SIZE + 1)
ANGLE_CENTERS, VELOCITY_CENTERS = ((edges[1:] + edges[:-1]) / 2 for edges in (ANGLE_EDGES, VELOCITY_EDGES))
PUBLISHED_COVERAGE = {"a16": 0.60, "a64_a16": 0.85}
GRID_NOTE = (
    "The grid is 20 × 20 over ±12° and ±2 rad/s (the paper states no range), with the cart's position and velocity at "
    "their means. Visited cells are those that contain any of a run's 1,000 sampled states."
)
SIGN_NOTE = (
    " Under protocol=code almost every reward is 0 or −1, so true values are ≤ 0, and max Q > 0 marks overestimation."
)


class _StateGrids(NamedTuple):
    """Each cell's maximum Q-value and whether it was visited. Both arrays are indexed by run, velocity and angle."""

    max_q: Array
    visited: Array


@functools.lru_cache(maxsize=4)
def _compute_state_grids(condition: ConditionResults) -> _StateGrids:
    max_q, visited = [], []
    for run in condition.finished_runs:
        states, policy = read_arrays(run, layout.SAMPLES_FILE)["states"], restore_policy(run, "a16")
        grid = np.tile(states.mean(0), (GRID_SIZE, GRID_SIZE, 1))
        grid[..., 2], grid[..., 3] = np.meshgrid(np.radians(ANGLE_CENTERS), VELOCITY_CENTERS)
        max_q.append([[max(policy.compute_q_value(obs, action) for action in (0, 1)) for obs in row] for row in grid])
        visited.append(np.histogram2d(states[:, 3], np.degrees(states[:, 2]), (VELOCITY_EDGES, ANGLE_EDGES))[0] > 0)
    return _StateGrids(np.array(max_q), np.array(visited))


def compute_coverage(condition: ConditionResults) -> Array:
    """Return Agent16's coverage in each finished run of `condition`: the fraction of cells with max Q > 0."""
    return np.asarray((_compute_state_grids(condition).max_q > 0).mean((1, 2)))


def _build_heatmap_row(
    values_by_roster: dict[str, Array], colorbar_label: str, color_limit: float, is_diverging: bool
) -> list[Heatmap]:
    return [
        Heatmap(
            "Solo" if roster == "a16" else "With Agent64",
            "Pole angle (°)",
            "Angular velocity (rad/s)",
            pd.DataFrame(values, VELOCITY_CENTERS, ANGLE_CENTERS),
            colorbar_label,
            color_limit,
            is_diverging,
        )
        for roster, values in values_by_roster.items()
    ]


def _build_heatmap_grid(conditions: dict[str, ConditionResults]) -> PanelGrid:
    """Return heatmaps of max Q and of the visited cells, with a column for each roster in `conditions`."""
    max_q = {roster: _compute_state_grids(condition).max_q.mean(0) for roster, condition in conditions.items()}
    visited = {roster: _compute_state_grids(condition).visited.mean(0) for roster, condition in conditions.items()}
    max_magnitude = max(float(abs(values).max()) for values in max_q.values())
    q_row = _build_heatmap_row(max_q, "max Q, mean over seeds", max_magnitude, is_diverging=True)
    return PanelGrid([q_row, _build_heatmap_row(visited, "Fraction of seeds that visited", 1.0, is_diverging=False)])


def build_coverage_items(runs: RunDataset, protocol: str, suffix: str) -> list[Table | Figure]:
    """Return Figure 5 and the coverage table, if `runs` has their runs under `protocol`. `suffix` ends their names."""
    conditions = {
        roster: condition
        for roster in PUBLISHED_COVERAGE
        if (condition := runs.find_condition(f"protocol={protocol}", f"roster={roster}"))
    }
    if not conditions:
        return []
    rows = [
        {
            "Roster": roster,
            "n": len(condition.finished_runs),
            "Cells with max Q > 0": estimates.estimate_mean(compute_coverage(condition)),
            "Published": PUBLISHED_COVERAGE[roster],
            "Cells visited": estimates.estimate_mean(_compute_state_grids(condition).visited.mean((1, 2))),
        }
        for roster, condition in conditions.items()
    ]
    figure_title = f"Figure 5. Agent16's Q-values, protocol={protocol}"
    figure_note = GRID_NOTE + SIGN_NOTE if protocol == "code" else GRID_NOTE
    table_title = f"Agent16's coverage, protocol={protocol}"
    used_conditions = list(conditions.values())
    return [
        Figure(f"figure5{suffix}", figure_title, lambda: _build_heatmap_grid(conditions), figure_note, used_conditions),
        Table(f"coverage{suffix}", table_title, rows, "Fractions, with 95% intervals.", used_conditions),
    ]
