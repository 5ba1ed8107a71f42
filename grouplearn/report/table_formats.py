"""Formatting of a table as terminal text, Markdown, CSV and LaTeX. Each format escapes user-defined names."""

import itertools
import math
import re
import textwrap
from collections.abc import Callable, Container
from dataclasses import replace

import pandas as pd
from tabulate import tabulate

from grouplearn.report.model import FAMILY_SIZE_COLUMN, PAIRED_COLUMN, TEST_NAME_COLUMN, WELCH_COLUMN, Row, Table
from grouplearn.report.stats.estimates import Estimate, TiedEstimate

TIES_MARK = "‡"
TERMINAL_WIDTH = 120
MIN_FIXED_POINT, MAX_FIXED_POINT = 1e-4, 1e7  # outside these magnitudes, a metric is in scientific notation
IMPROVEMENT_HEADING = "Probability of improvement"
CSV_COLUMN_NAMES = {IMPROVEMENT_HEADING: "chance_of_being_better"}
"""The CSV column of a heading, where it is not that heading in snake case. Users' programs depend on these names."""
LATEX_SYMBOLS = str.maketrans(
    {
        "α": r"$\alpha$",
        "ε": r"$\varepsilon$",
        "γ": r"$\gamma$",
        "Δ": r"$\Delta$",
        "±": r"$\pm$",
        "×": r"$\times$",
        "−": "$-$",
    }
    | {"≥": r"$\geq$", "≤": r"$\leq$", "∞": r"$\infty$", "†": r"\dag{}", "‡": r"\ddag{}", "|": r"\textbar{}"}
    | {"[": "{[}", "*": "{*}"}  # without braces, a preceding \\ would parse them as its argument
)


def get_headings(table: Table) -> list[str]:
    """Return the headings of `table`, except those of empty and CSV-only columns."""
    return [
        heading
        for heading in dict.fromkeys(heading for row in table.rows for heading in row)
        if heading not in (*table.csv_only_columns, TEST_NAME_COLUMN, FAMILY_SIZE_COLUMN)
        and any(row.get(heading) not in (None, "", Estimate()) for row in table.rows)
    ]


def is_numeric(table: Table, heading: str) -> bool:
    """Return whether the column `heading` of `table` has any number. Other cells may be strings, such as "missing"."""
    return any(not isinstance(row.get(heading), str | None) for row in table.rows)


def _format_number(value: float, decimal_count: int) -> str:
    return "∞" if value == math.inf else f"{value:z,.{decimal_count}f}".replace("-", "−")


def _choose_decimal_count(value: float | Estimate) -> int:
    numbers = value if isinstance(value, Estimate) else [value]
    magnitude = max((abs(number) for number in numbers if number is not None and number != math.inf), default=0)
    if magnitude >= 2000:
        return 0
    if magnitude >= 10:
        return 1
    return 2 if magnitude >= 0.1 or magnitude == 0 else 3


def _format_significant_digits(estimate: Estimate) -> list[str]:
    """Format the numbers of `estimate` with three significant digits of the largest, and "" for each None."""
    magnitude = max((abs(number) for number in estimate if number is not None), default=0) or 1
    if not MIN_FIXED_POINT <= magnitude < MAX_FIXED_POINT:
        return ["" if number is None else f"{number:z.2e}".replace("-", "−") for number in estimate]
    decimal_count = max(0, 2 - math.floor(math.log10(magnitude)))
    return ["" if number is None else _format_number(number, decimal_count) for number in estimate]


def _format_column(
    heading: str, values: list[str | float | Estimate | None], has_arbitrary_scale: bool = False
) -> list[str]:
    """Format `values` with a common number of decimals, or as p-values if `heading` names a p-value.

    With `has_arbitrary_scale`, each estimate is rounded to significant digits instead.
    """
    decimal_count = min(
        (_choose_decimal_count(value) for value in values if isinstance(value, float | Estimate)), default=0
    )
    cells = []
    for value in values:
        if value is None or isinstance(value, str):
            cells.append(" ".join((value or "").split()))
        elif isinstance(value, Estimate):
            center, low, high = ("" if number is None else _format_number(number, decimal_count) for number in value)
            if has_arbitrary_scale:
                center, low, high = _format_significant_digits(value)
            text = f"{center} [{low}, {high}]" if low else center
            cells.append(text + TIES_MARK if isinstance(value, TiedEstimate) else text)
        elif heading in ("p", WELCH_COLUMN, PAIRED_COLUMN, "p (Holm)"):
            cells.append("<0.001" if value < 0.001 else f"{value:.3f}")
        else:
            cells.append(_format_number(value, 0 if isinstance(value, int) else decimal_count))
    return cells


def format_estimate(estimate: Estimate) -> str:
    """Format `estimate` as "value [low, high]" for use in a sentence, and therefore without TIES_MARK."""
    return _format_column("", [Estimate(*estimate)])[0]


def _group_rows_by_unit(table: Table) -> list[list[Row]]:
    """Split the rows of `table` into consecutive groups whose values have one unit, and so one number of decimals."""
    if "Claim" in get_headings(table) or "Measure" in get_headings(table):
        return [[row] for row in table.rows]
    return [list(rows) for _, rows in itertools.groupby(table.rows, lambda row: row.get("Task"))]


def format_cells(table: Table) -> list[list[str]]:
    """Return the rows of `table` as unescaped strings. If it is grouped, repeats in its first column are blank."""
    row_groups = _group_rows_by_unit(table)
    columns = [
        [
            cell
            for rows in row_groups
            for cell in _format_column(heading, [row.get(heading) for row in rows], table.has_arbitrary_scale)
        ]
        for heading in get_headings(table)
    ]
    if table.is_grouped:
        columns[0] = ["" if cell == previous else cell for previous, cell in itertools.pairwise(["", *columns[0]])]
    return [list(row) for row in zip(*columns, strict=True)]


def compute_numeric_width(table: Table) -> int:
    """Return the total width, in characters, of the numeric columns of `table`."""
    columns = zip(get_headings(table), zip(*format_cells(table), strict=True), strict=True)
    return sum(max(map(len, column)) for heading, column in columns if is_numeric(table, heading))


def drop_rows_without_runs(table: Table) -> Table:
    """Return `table` without the rows of a paper's experiments that have no runs, unless no row would remain."""
    rows = [row for row in table.rows if row.get("Verdict") != "not run" and row.get("n") != 0]
    return replace(table, rows=rows or table.rows)


def _format_table_body(table: Table, tabulate_format: str, escape: Callable[[str], str] = str) -> str:
    headings = get_headings(table)
    alignments = ["right" if is_numeric(table, heading) else "left" for heading in headings]
    body = [[escape(cell) for cell in row] for row in format_cells(table)]
    return tabulate(body, list(map(escape, headings)), tabulate_format, disable_numparse=True, colalign=alignments)


def format_text_table(table: Table, printed_notes: Container[str] = ()) -> str:
    """Format `table` for a terminal, followed by its test note and its warnings, except those in `printed_notes`."""
    notes = [
        textwrap.fill(note, TERMINAL_WIDTH, break_long_words=False, break_on_hyphens=False)
        for note in (table.test_note, *table.warnings)
        if note and note not in printed_notes
    ]
    return "\n".join([table.title, "", _format_table_body(table, "simple"), *notes, ""])


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\|`*]|\](?=[(\[])|<(?![ \d])|&(?=#?\w+;)|(?<!\w)_|_(?!\w)", r"\\\g<0>", text)


def format_markdown(table: Table) -> str:
    """Format `table` as a Markdown pipe table, with its title, notes and warnings."""
    paragraphs = [f"**{_escape_markdown(table.title)}**", _format_table_body(table, "pipe", _escape_markdown)]
    paragraphs += map(_escape_markdown, [table.note, table.test_note, *table.warnings])
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def format_latex(table: Table) -> str:
    """Format `table` as a booktabs `tabular` without a float, for `\\input`. Its title and notes become comments."""
    notes = table.title, table.note, table.test_note, *table.warnings
    comments = "".join(f"% {' '.join(note.split())}\n" for note in notes if note)
    tabular = _format_grouped_latex(table) if table.is_grouped else _format_table_body(table, "latex_booktabs")
    return comments + tabular.translate(LATEX_SYMBOLS) + "\n"


def _format_grouped_latex(table: Table) -> str:
    """Format `table` to fit a paper's width: its first column becomes group title rows, and long headings wrap."""
    group_heading, *headings = get_headings(table)
    body: list[list[str]] = []
    title_row_indices = []
    for group, *row in format_cells(table):
        if group:
            title_row_indices.append(len(body))
            body.append([format_group_title(group_heading, group), *("" for _ in row[1:])])
        body.append(row)
    alignments = ["right" if is_numeric(table, heading) else "left" for heading in headings]
    tabular = tabulate(body, headings, "latex_booktabs", disable_numparse=True, colalign=alignments)
    begin_line, top_rule, _, middle_rule, *lines = tabular.split("\n")
    for index in title_row_indices:
        title = lines[index].partition(" & ")[0].strip()
        lines[index] = rf" \multicolumn{{{len(headings)}}}{{l}}{{\emph{{{title}}}}} \\"
    wrapped_headings = (r"\\".join(textwrap.wrap(heading, 14 if len(heading) > 13 else 9)) for heading in headings)
    header = " & ".join(rf"\shortstack{{{heading}}}" if "\\" in heading else heading for heading in wrapped_headings)
    return "\n".join([begin_line, top_rule, rf" {header} \\", middle_rule, *lines])


def format_group_title(heading: str, cell: str) -> str:
    """Return the title of a group of rows: `heading` followed by `cell`, or only `cell` if it is a name."""
    return cell if heading in ("Task", "Metric", "Agent") else f"{heading} {cell}"


def format_csv(rows: list[Row]) -> str:
    """Format `rows` as CSV, with headings in snake case.

    A column NAME with estimates also gets NAME_low and NAME_high, and NAME_piled if any has ties at a bound.
    """
    estimate_headings = {heading for row in rows for heading, value in row.items() if isinstance(value, Estimate)}
    tied_headings = {heading for row in rows for heading, value in row.items() if isinstance(value, TiedEstimate)}
    records = []
    for row in rows:
        record: Row = {}
        for heading, value in row.items():
            name = CSV_COLUMN_NAMES.get(heading) or re.sub(r"[^\w.]+", "_", heading.lower()).strip("_")
            if heading in estimate_headings:
                estimate = value if isinstance(value, Estimate) else Estimate(value)
                record |= dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))
                if heading in tied_headings:
                    record[f"{name}_piled"] = isinstance(value, TiedEstimate)
            else:  # a leading quote stops a spreadsheet from evaluating the text as a formula
                is_formula = isinstance(value, str) and re.match(r"\s*(?:[=+@]|-(?![\d.e-]+$))", value)
                record[name] = f"'{value}" if is_formula else value
        records.append(record)
    return str(pd.DataFrame(records, dtype=object).to_csv(index=False, lineterminator="\n"))
