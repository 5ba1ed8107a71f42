"""Draws one panel on Matplotlib axes, with a value range that is robust to outliers."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.cbook import boxplot_stats
from matplotlib.ticker import EngFormatter, MaxNLocator
from matplotlib.typing import LineStyleType

from grouplearn.report.model import Heatmap, IntervalPlot, LinePlot, Panel
from grouplearn.state import Array

# Distances from the inliers, in units of their range or of their largest magnitude, whichever is larger.
OUTLIER_VALUE_DISTANCE, OUTLIER_CONDITION_DISTANCE = 1, 3
MAX_BAND_EXTENSION = 0.3  # as a fraction of the range of the values
WHISKER_LENGTH = 0.75  # in interquartile ranges; at 1 or more, a sample of three could have no outlier
TICK_STEPS = [1, 2, 2.5, 5, 10]

AxisRange = tuple[float, float]


class LineStyle(NamedTuple):
    """The Matplotlib `color` and line style (`dashes`) of one label."""

    color: str
    dashes: LineStyleType = "-"


LineStyles = dict[str, LineStyle]
"""Maps each label to its style."""


def compute_shared_range(panels: Iterable[Panel]) -> AxisRange | None:
    """Return a value-axis range for `panels` that excludes distant outliers, or None if they have no values."""
    inliers: dict[str, list[float]] = {}
    values: list[float] = []
    bounds: list[float] = []
    for panel in panels:
        for label, series_inliers, series_values, series_bounds in _iterate_series_values(panel):
            inliers.setdefault(label, []).extend(series_inliers)
            values.extend(series_values)
            bounds.extend(series_bounds)
    ranges = sorted((min(series), max(series)) for series in inliers.values() if series)
    if not ranges:
        return None
    # A condition far above the others is a result. One far below them has diverged, and its exact values matter little.
    if len(ranges) > 2 and ranges[0][0] < _widen_range(ranges[1:], OUTLIER_CONDITION_DISTANCE)[0]:
        ranges = ranges[1:]
    low, high = _widen_range(ranges, OUTLIER_VALUE_DISTANCE)
    visible = np.r_[np.ravel(ranges), [value for value in values if low <= value <= high]]
    # The confidence interval of two seeds is many times their range, so intervals extend the axis only a little.
    extension = MAX_BAND_EXTENSION * np.ptp(visible)
    visible = np.r_[visible, np.clip(bounds, visible.min() - extension, visible.max() + extension)]
    is_constant = np.allclose(visible, visible[0], rtol=1e-9, atol=0)  # smoothing a constant leaves rounding errors
    margin = 0.05 * (abs(visible[0]) if is_constant else np.ptp(visible)) or 0.5
    return float(visible.min() - margin), float(visible.max() + margin)


def _widen_range(ranges: list[AxisRange], distance: float) -> AxisRange:
    """Return the union of `ranges`, widened on each side by `distance` times its length or its largest magnitude."""
    low, high = np.min(ranges), np.max(ranges)
    unit = max(high - low, abs(low), abs(high)) or np.inf
    return float(low - distance * unit), float(high + distance * unit)


def _iterate_series_values(panel: Panel) -> Iterator[tuple[str, Array, Array, Array]]:
    """Yield the label, the inliers, all values and the confidence bounds of each series that `panel` autoscales."""
    if isinstance(panel, LinePlot) and not panel.y_range:
        for line in panel.lines:
            inliers = line.y if line.median is None else line.median
            if line.is_single_seed and len(line.y):
                inliers = np.quantile(line.y, [0.05, 0.95])
            values = np.r_[line.y, np.median(line.band, 1)] if panel.includes_bands and line.band else line.y
            yield line.label, inliers, values, np.ravel(line.band or [])
    elif isinstance(panel, IntervalPlot) and not panel.x_range:
        for label, estimate, sample, _ in panel.rows:
            bounds = np.array([value for value in estimate if value is not None])
            if sample is None:
                yield label, bounds, bounds, bounds
            else:
                yield label, np.setdiff1d(sample, boxplot_stats(sample, WHISKER_LENGTH)[0]["fliers"]), sample, bounds


def draw_line_plot(axes: Axes, panel: LinePlot, styles: LineStyles, value_range: AxisRange | None) -> None:
    """Draw `panel` on `axes` in `styles`. The y-axis spans `value_range`, unless `panel` has a fixed range."""
    for line in panel.lines:
        color, dashes = styles[line.label]
        axes.plot(
            line.x,
            line.y,
            color=color,
            linestyle=dashes,
            marker="." if len(line.x) == 1 else None,
            drawstyle="steps-post" if line.is_step_function else "default",
            linewidth=0.7 if line.is_single_seed else 1.3,
            alpha=0.55 if line.is_single_seed else None,
        )
        if line.band is not None:
            band_alpha = 0.14 if len(panel.lines) <= 4 else 0.08
            axes.fill_between(line.x, *line.band, color=color, alpha=band_alpha, linewidth=0)
    nonempty_lines = [line for line in panel.lines if len(line.x)]
    min_x = min((line.x[0] for line in nonempty_lines), default=0)
    if min_x > 0 and all(len(line.x) == 1 for line in nonempty_lines):  # otherwise the points would lie on the edge
        axes.set_xlim(right=1.05 * max(line.x[0] for line in nonempty_lines))
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label, xlim=(min(0, min_x), None))
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=TICK_STEPS, integer=axes.get_xlim()[1] > 4))
    if axes.get_xlim()[1] >= 1000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=TICK_STEPS))
    if panel.y_range:
        axes.set_ylim(_pad_range(panel.y_range))
    elif value_range:
        axes.set_ylim(value_range)
        for line in nonempty_lines:
            index = np.argmax(abs(line.y - np.mean(value_range)))  # the point furthest from the middle of the axis
            color = styles[line.label].color
            _mark_out_of_range(axes, line.x[index], line.y[[index]], value_range, color, is_vertical=True)
    if not panel.lines:
        _draw_empty_notice(axes)


def draw_interval_plot(axes: Axes, panel: IntervalPlot, styles: LineStyles, value_range: AxisRange | None) -> None:
    """Draw `panel` on `axes` in `styles`. The x-axis spans `value_range`, unless `panel` has a fixed range."""
    x_range = _pad_range(panel.x_range) if panel.x_range else value_range
    rng = np.random.default_rng(0)
    if panel.reference is not None:
        axes.axvline(panel.reference, color="0.5", linewidth=0.6)
    for index, (label, (value, low, high), sample, _) in enumerate(panel.rows):
        color, dashes = styles[label]
        if sample is not None and x_range:
            jittered_y = index + rng.uniform(-0.25, 0.25, len(sample)) if len(sample) > 1 else [index]
            axes.scatter(sample, jittered_y, color=color, s=7, linewidth=0, alpha=0.45 if len(sample) < 40 else 0.2)
            _mark_out_of_range(axes, index, sample, x_range, color, is_vertical=False, prefix="run at ")
        elif value is not None and x_range:
            _mark_out_of_range(axes, index, np.array([value]), x_range, color, is_vertical=False, prefix="estimate at ")
        if low is not None and high is not None:
            axes.plot([low, high], [index, index], color=color, linewidth=1.6, solid_capstyle="butt")
        if value is not None:
            face_color = color if dashes == "-" else "white"  # a hollow marker corresponds to a dashed line
            axes.plot(value, index, "o", markersize=4.5, color=color, markerfacecolor=face_color)
    axes.set(xlabel=panel.x_label, xlim=x_range, ylim=(len(panel.rows) - 0.4, -0.6))
    axes.set_yticks(range(len(panel.rows)), [row.label for row in panel.rows])
    axes.tick_params("y", length=0, pad=8)  # leaves space for an out-of-range marker
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=TICK_STEPS))
    if not panel.rows:
        _draw_empty_notice(axes)


def draw_heatmap(axes: Axes, panel: Heatmap) -> None:
    """Draw `panel` on `axes`, with a color bar."""
    has_cell_ticks = panel.annotations is not None
    sns.heatmap(
        panel.values,
        ax=axes,
        cmap="RdBu" if panel.is_diverging else "mako_r",
        vmin=-panel.color_limit if panel.is_diverging else 0,
        vmax=panel.color_limit,
        square=True,
        cbar_kws={"label": panel.colorbar_label},
        annot=panel.annotations,
        fmt="",
        xticklabels=has_cell_ticks,
        yticklabels=has_cell_ticks,
    )
    axes.invert_yaxis()
    if not has_cell_ticks:  # the axes are continuous, and the frame's labels are the cell centers
        for axis, centers in ((axes.xaxis, panel.values.columns), (axes.yaxis, panel.values.index)):
            edge = centers[-1] + (centers[1] - centers[0]) / 2
            tick_labels = [f"{tick:.3g}".replace("-", "−") for tick in np.linspace(-edge, edge, 5)]
            axis.set_ticks(np.linspace(0, len(centers), 5), tick_labels)
    axes.tick_params(rotation=0)
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label)


def _pad_range(axis_range: AxisRange) -> AxisRange:
    low, high = axis_range
    margin = 0.03 * (high - low)
    return low - margin, high + margin


def _draw_empty_notice(axes: Axes) -> None:
    axes.set(xticks=[], yticks=[])
    axes.text(0.5, 0.5, "none recorded", ha="center", color="0.45", transform=axes.transAxes)


def _mark_out_of_range(
    axes: Axes, position: float, values: Array, value_range: AxisRange, color: str, is_vertical: bool, prefix: str = ""
) -> None:
    """Draw a triangle at each end of `value_range` that `values` exceed, labeled with the most extreme value.

    The value axis is the y-axis if `is_vertical`. `position` is the triangle's coordinate on the other axis. `prefix`
    starts the label, so that the value is not mistaken for the bound of an interval that reaches the same edge.
    """
    for edge, value, direction in ((value_range[0], values.min(), -1), (value_range[1], values.max(), 1)):
        if (value - edge) * direction <= 0:
            continue
        point = (position, edge) if is_vertical else (edge, position)
        marker = ("v^" if is_vertical else "<>")[direction > 0]
        axes.plot(*point, marker=marker, markersize=4.5, color=color, clip_on=False, scalex=False, scaley=False)
        text = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        annotation = axes.annotate(
            prefix + text.replace("-", "−"),
            point,
            (0, -8 * direction) if is_vertical else (-5 * direction, 5.5),
            textcoords="offset points",
            ha="center" if is_vertical else "left" if direction < 0 else "right",
            va="center",
            fontsize="x-small",
            color=color,
        )
        annotation.set_in_layout(False)
