"""Lays out a `PanelGrid` as a Matplotlib figure, and writes it as PNG and PDF."""

import itertools
import math
import textwrap
from collections import Counter
from pathlib import Path

import matplotlib as mpl
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.typing import LineStyleType

from grouplearn.report.model import Heatmap, IntervalPlot, LinePlot, Panel, PanelGrid
from grouplearn.report.plots.colors import AGENT_COLORS, BASELINE_COLOR, LABEL_COLORS
from grouplearn.report.plots.panels import (
    LineStyle,
    LineStyles,
    compute_shared_range,
    draw_heatmap,
    draw_interval_plot,
    draw_line_plot,
)

# Heights are in inches.
LINE_PLOT_HEIGHT, INTERVAL_ROW_HEIGHT, HEATMAP_HEIGHT = 1.75, 0.19, 4.0
ROW_MARGIN, ROW_TITLE_HEIGHT = 0.5, 0.25
PNG_WIDTH = 1540  # pixels
MAX_LABEL_LENGTH, MAX_ROW_TITLE_LENGTH = 38, 120  # characters per line
BASELINE_DASHES = (0, (3, 1.5))
DASH_PATTERNS: list[LineStyleType] = ["-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1, 1, 1)), (0, (8, 3))]
BASE_RC_PARAMS = {
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.family": "serif",
    "font.serif": ["STIXGeneral", "DejaVu Serif"],
    "font.size": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "text.parse_math": False,  # a label may contain a $
}
GRID_RC_PARAMS = {"font.size": 9, "axes.titlesize": 9.5, "xtick.major.size": 2.5, "ytick.major.size": 2.5}


def render_figure(grid: PanelGrid, agent_colors: dict[str, str], path_stem: Path) -> None:
    """Write `grid` to `path_stem` plus .png and .pdf. `agent_colors` apply if `grid` has no baselines."""
    with mpl.rc_context(dict(sns.axes_style("ticks")) | BASE_RC_PARAMS | GRID_RC_PARAMS):  # type: ignore[arg-type]
        figure = build_grid_figure(grid, agent_colors)
        figure.set_dpi(PNG_WIDTH / grid.width)
        # Compute the layout once. With a layout engine attached, `savefig` would draw each file twice.
        ConstrainedLayoutEngine().execute(figure)
        figure.set_layout_engine(None)
        figure.savefig(f"{path_stem}.png", dpi=figure.dpi)
        figure.savefig(f"{path_stem}.pdf", metadata={"CreationDate": None})


def build_grid_figure(grid: PanelGrid, agent_colors: dict[str, str] = AGENT_COLORS) -> Figure:
    """Return a Matplotlib figure of `grid`. `agent_colors` apply if `grid` has no baselines."""
    rows = [{column: panel for column, panel in enumerate(row) if panel} for row in grid.rows]
    all_panels = [panel for row in rows for panel in row.values()]
    if grid.baselines is None:
        styles = _assign_styles_by_agent(all_panels, agent_colors)
        has_legend = bool(styles)
    else:
        styles = _assign_styles_by_baseline(grid.baselines)
        # An interval plot labels each color, so it serves as the legend of the curves beside it.
        has_legend = any(all(isinstance(panel, LinePlot) for panel in row.values()) for row in rows)

    column_count = max(map(len, grid.rows))
    heights = [max(_compute_panel_height(panel, column_count) for panel in row.values()) for row in rows]
    figure = Figure(layout="constrained")
    legend_height = _add_legend(figure, styles) if has_legend else 0
    margins = ROW_MARGIN * len(rows) + ROW_TITLE_HEIGHT * len(grid.row_titles)
    figure.set_size_inches(grid.width, sum(heights) + margins + legend_height)
    cells = figure.add_gridspec(len(rows), column_count, height_ratios=heights, hspace=0.1)
    for row_index, row in enumerate(rows):
        scale_group = all_panels if grid.shares_scale_across_rows else list(row.values())
        previous_panel: Panel | None = None
        for column, panel in row.items():
            axes = figure.add_subplot(cells[row_index, column])
            _draw_panel(axes, panel, styles, scale_group if grid.has_shared_scale else [panel], column_count)
            if grid.row_titles and previous_panel is None:
                title = textwrap.fill(grid.row_titles[row_index], MAX_ROW_TITLE_LENGTH)
                axes.set_title(title, loc="left", fontweight="bold")
            _drop_repeated_labels(axes, panel, previous_panel, grid.has_shared_scale)
            previous_panel = panel
    return figure


def _draw_panel(axes: Axes, panel: Panel, styles: LineStyles, scale_group: list[Panel], column_count: int) -> None:
    """Draw `panel` on `axes`, with a value range that covers the panels of its type in `scale_group`."""
    value_range = compute_shared_range(other for other in scale_group if type(other) is type(panel))
    match panel:
        case LinePlot():
            draw_line_plot(axes, panel, styles, value_range)
        case IntervalPlot():
            draw_interval_plot(axes, panel, styles, value_range)
            axes.set_yticklabels(_wrap_row_labels(panel, column_count), linespacing=0.95)
        case Heatmap():
            draw_heatmap(axes, panel)
    axes.set_title(textwrap.fill(panel.title, 100 // column_count))


def _add_legend(figure: Figure, styles: LineStyles) -> float:
    """Add a legend of `styles` below the panels of `figure`, and return its height in inches."""
    column_count = max(1, min(len(styles), 120 // (max(map(len, styles)) + 9)))
    figure.legend(
        [Line2D([], [], color=color, linestyle=dashes) for color, dashes in styles.values()],
        [textwrap.fill(label, 110) for label in styles],
        loc="outside lower center",
        ncols=column_count,
        frameon=False,
        borderpad=0,
    )
    return 0.1 + 0.18 * math.ceil(len(styles) / column_count)


def _wrap_row_labels(panel: IntervalPlot, column_count: int) -> list[str]:
    max_length = 2 * MAX_LABEL_LENGTH if column_count == 1 else MAX_LABEL_LENGTH
    return [textwrap.fill(row.label, max_length) for row in panel.rows]


def _compute_panel_height(panel: Panel, column_count: int) -> float:
    """Return the height in inches of `panel` in a grid of `column_count` columns."""
    if isinstance(panel, IntervalPlot):
        line_break_count = max((label.count("\n") for label in _wrap_row_labels(panel, column_count)), default=0)
        return 0.1 + len(panel.rows) * (INTERVAL_ROW_HEIGHT + 0.14 * line_break_count)
    if isinstance(panel, Heatmap):
        return HEATMAP_HEIGHT if column_count == 1 else 0.6 * HEATMAP_HEIGHT
    return LINE_PLOT_HEIGHT if column_count <= 2 else 0.72 * LINE_PLOT_HEIGHT


def _drop_repeated_labels(axes: Axes, panel: Panel, previous_panel: Panel | None, has_shared_scale: bool) -> None:
    """Remove from `axes` the y-axis labels of `panel` that `previous_panel`, to its left, already shows."""
    if isinstance(panel, LinePlot) and isinstance(previous_panel, LinePlot) and panel.y_label == previous_panel.y_label:
        axes.set_ylabel("")
        axes.tick_params(labelleft=not has_shared_scale)
    if isinstance(panel, IntervalPlot) and isinstance(previous_panel, IntervalPlot):
        axes.tick_params(labelleft=False)


def _assign_styles_by_baseline(baselines: dict[str, str | None]) -> LineStyles:
    """Return a style for each label of `baselines`.

    A baseline is dashed. A figure's only baseline is gray. Among several baselines, one that a single label is compared
    with shares its color with that label.
    """
    comparison_counts = Counter(filter(None, baselines.values()))
    colors, styles = itertools.cycle(LABEL_COLORS), LineStyles()
    for label, baseline in baselines.items():
        if baseline in styles and comparison_counts[baseline] == 1 and len(comparison_counts) > 1:
            styles[label] = LineStyle(styles[baseline].color)
        elif label in comparison_counts:
            styles[label] = LineStyle(BASELINE_COLOR if len(comparison_counts) == 1 else next(colors), BASELINE_DASHES)
        else:
            styles[label] = LineStyle(next(colors))
    return styles


def _assign_styles_by_agent(panels: list[Panel], agent_colors: dict[str, str]) -> LineStyles:
    """Return a style for each label in `panels`: its agent's color, with another dash pattern at each reuse of it."""
    # Labels with final scores come first, so that they get the solid line before those of unfinished runs do.
    agents = {row.label: row.agent for panel in panels if isinstance(panel, IntervalPlot) for row in panel.rows}
    agents |= {line.label: line.agent for panel in panels if isinstance(panel, LinePlot) for line in panel.lines}
    dash_cycles = {color: itertools.cycle(DASH_PATTERNS) for color in agent_colors.values()}
    return {
        label: LineStyle(agent_colors[agent], next(dash_cycles[agent_colors[agent]])) for label, agent in agents.items()
    }
