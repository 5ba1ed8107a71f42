"""The report's data model: sections, tables, figures and panels, independent of their output format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pandas as pd

from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.stats.estimates import Estimate
from grouplearn.state import Array

TEST_NAME_COLUMN, FAMILY_SIZE_COLUMN = "p test", "Family size"
"""Headings that only CSV files show. The other formats give their values in `Table.test_note`."""
WELCH_COLUMN, PAIRED_COLUMN = "p (Welch)", "p (paired t)"
"""The headings of the unwidened tests' p-values."""
PAPER_FIGURE_WIDTH, WIDE_FIGURE_WIDTH = 7.0, 9.5  # inches

Row = dict[str, Any]
"""A table row. It maps each column heading to a string, a number, an `Estimate`, or None for an empty cell."""


@dataclass
class Table:
    """A table of `rows`, computed from `conditions`. `name` is the stem of its files, and `note` is shown below it."""

    name: str
    title: str
    rows: list[Row]
    note: str = ""
    conditions: list[ConditionResults] = field(default_factory=list)
    is_expanded: bool = False  # expanded on the HTML page, and also printed on the terminal
    csv_context: Row = field(default_factory=dict)  # extra CSV columns, for what the other formats say in the title
    csv_rows: list[Row] | None = None  # rows for NAME.csv, if its columns are fixed; `rows` then go to NAME_full.csv
    warnings: list[str] = field(default_factory=list)  # excluded or mismatched runs, and the meaning of cell markers
    csv_only_columns: tuple[str, ...] = ()  # headings that the other formats omit
    is_page_only: bool = False  # not printed on the terminal, even if `is_expanded`
    is_grouped: bool = False  # the first column is shown only where its value changes
    has_arbitrary_scale: bool = False  # each cell is rounded to significant digits, and not to common decimals
    test_note: str = ""  # names the test behind the p-values; unlike `note`, it is also printed on the terminal


@dataclass
class Line:
    """One curve of a `LinePlot`, through the points (`x`, `y`), with `label` as its legend entry."""

    label: str
    agent: str  # selects the color, if the grid has no `baselines`
    x: Array
    y: Array
    band: tuple[Array, Array] | None = None  # the lower and upper bounds of the confidence band
    median: Array | None = None  # over seeds; sets the axis range, since an outlier seed does not affect it
    is_single_seed: bool = False  # one of several per-seed curves with the same label
    is_step_function: bool = False


@dataclass
class LinePlot:
    """A panel of `lines`. Its y-axis range is `y_range`, or is computed from the data if that is None."""

    x_label: str
    y_label: str
    lines: list[Line]
    y_range: tuple[float, float] | None = None
    title: str = ""
    includes_bands: bool = False  # a computed range also covers each band's median bounds, since a line may be flat


class IntervalRow(NamedTuple):
    """One row of an `IntervalPlot`: the point estimate and confidence interval in `estimate`, beside `label`."""

    label: str
    estimate: Estimate
    sample: Array | None = None  # the values behind the estimate, drawn as dots
    agent: str = ""  # selects the color, if the grid has no `baselines`


@dataclass
class IntervalPlot:
    """A forest plot of `rows`. Its x-axis range is `x_range`, or is computed from the data if that is None."""

    x_label: str
    rows: list[IntervalRow]
    title: str = ""
    x_range: tuple[float, float] | None = None
    reference: float | None = None  # the x value of a vertical reference line


@dataclass
class Heatmap:
    """A panel that colors the cells of `values`, whose index is the y-axis and whose columns are the x-axis."""

    title: str
    x_label: str
    y_label: str
    values: pd.DataFrame
    colorbar_label: str
    color_limit: float  # the upper limit of the color scale
    is_diverging: bool = True  # the color scale starts at -`color_limit`, and otherwise at 0
    annotations: pd.DataFrame | None = None  # each cell's text; if None, the axes are continuous and centered on 0


Panel = LinePlot | IntervalPlot | Heatmap


@dataclass
class PanelGrid:
    """The content of a figure: `rows` of panels, with None for an empty cell. A label has one style in all panels."""

    rows: Sequence[Sequence[Panel | None]]
    # Maps every label, in legend order, to its baseline's label. If it is None, labels are colored by agent.
    baselines: dict[str, str | None] | None = None
    has_shared_scale: bool = True  # a row's panels of one type have the same value range
    shares_scale_across_rows: bool = False  # extends `has_shared_scale` to the whole grid
    row_titles: Sequence[str] = ()  # one for each row, or none
    width: float = PAPER_FIGURE_WIDTH


@dataclass
class Figure:
    """A figure, computed from `conditions`. `name` is the stem of its files, and `note` is shown below it."""

    name: str
    title: str
    build_panels: Callable[[], PanelGrid]  # called only if figures are rendered
    note: str = ""
    conditions: list[ConditionResults] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_expanded: bool = True  # expanded on the HTML page
    extra_inputs: object = None  # JSON-serializable inputs other than its runs, used to detect an outdated image


@dataclass
class Section:
    """A part of the report with the heading `title` and the tables and figures in `items`."""

    title: str
    items: list[Table | Figure] = field(default_factory=list)
    missing_run_commands: list[str] = field(default_factory=list)  # commands that would train its missing runs
    summary_text: list[str] = field(default_factory=list)  # paragraphs shown before the items
    csv_exports: dict[str, list[Row]] = field(default_factory=dict)  # by file stem: rows written only as CSV
    display: Literal["open", "folded", "files only"] = "open"
    is_study: bool = False  # covers the user's study, not the papers' experiments
