"""Tests of the figure layout and of its axis ranges."""

import numpy as np
import pytest

from grouplearn.report.model import IntervalPlot, IntervalRow, Line, LinePlot, PanelGrid
from grouplearn.report.plots.colors import AGENT_COLORS
from grouplearn.report.plots.layout import build_grid_figure
from grouplearn.report.plots.learning_curves import build_wide_grid
from grouplearn.report.plots.panels import compute_shared_range
from grouplearn.report.stats.estimates import Estimate, estimate_mean


def make_line_plot(label, max_y, y_range=None):
    return LinePlot("x", "y", [Line(label, "a16", np.arange(2.0), np.array([0.0, max_y]))], y_range)


def test_wide_grid_has_row_titles_and_styles_labels_by_agent():
    rows = [[make_line_plot("solo", 1)], [make_line_plot("group", 1), IntervalPlot("score", [])]]
    figure = build_grid_figure(build_wide_grid(rows, ["First", "Second"]))
    assert [axes.get_title("left") for axes in figure.axes] == ["First", "Second", ""]
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.get_texts()] == ["solo", "group"]
    assert [line.get_color() for line in legend.get_lines()] == [AGENT_COLORS["a16"]] * 2
    assert [line.is_dashed() for line in legend.get_lines()] == [False, True]


@pytest.mark.parametrize(
    ("options", "expected_limits"),
    [({"has_shared_scale": False}, [10, 20, 40]), ({}, [20, 20, 40]), ({"shares_scale_across_rows": True}, [40] * 3)],
)
def test_panels_share_their_scale_within_the_requested_scope(options, expected_limits):
    rows = [[make_line_plot("solo", 10), make_line_plot("solo", 20)], [make_line_plot("solo", 40)]]
    figure = build_grid_figure(PanelGrid(rows, **options))
    assert [axes.get_ylim()[1] for axes in figure.axes] == pytest.approx(1.05 * np.array(expected_limits))


def test_panel_with_a_fixed_range_does_not_affect_the_shared_range():
    panels = [make_line_plot("solo", 0.1), make_line_plot("solo", 1, y_range=(0, 1))]
    assert compute_shared_range(panels) == pytest.approx((-0.005, 0.105))


@pytest.mark.parametrize("seed_count", [3, 4, 5, 10])
def test_shared_range_excludes_one_diverged_seed(seed_count):
    scores = np.r_[np.linspace(180, 200, seed_count - 1), -9000]
    low, high = compute_shared_range([IntervalPlot("", [IntervalRow("solo", estimate_mean(scores), scores)])])
    assert 150 < low < 180
    assert 200 < high < 230


def test_estimate_beyond_the_axis_is_marked_at_the_edge():
    estimates = {"a": Estimate(0.2, 0.0, 0.4), "b": Estimate(0.3, 0.1, 0.5), "c": Estimate(2.1, -9.0, 12.0)}
    panel = IntervalPlot("", [IntervalRow(label, estimate) for label, estimate in estimates.items()])
    (axes,) = build_grid_figure(PanelGrid([[panel]], dict.fromkeys(estimates))).axes
    assert axes.get_xlim()[1] < 2.1
    assert [text.get_text() for text in axes.texts] == ["estimate at 2.1"]
