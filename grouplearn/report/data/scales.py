"""Score normalization: each task's scale is estimated from its runs, or read from the CSV file of --scale."""

import csv
import io
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from grouplearn.report.data.condition_results import LogColumns
from grouplearn.report.data.curves import Series
from grouplearn.state import Array
from grouplearn.utils.errors import UsageError

ESTIMATED_SCALE_NOTE = (
    "On each task, 0 is the mean score of the training episodes before the first update, and 1 is the best "
    "condition's mean score after training."
)
USER_SCALE_NOTE = "On each task, 0 and 1 are the scores given with --scale."
REQUIRED_COLUMNS = ("task", "low", "high")
DELIMITERS = ",;\t|"
NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
DIGIT_GROUPS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")

NumberedRows = list[tuple[int, list[str]]]
"""The line number and the stripped cells of each row."""


class ScoreScale(NamedTuple):
    """The scores of one task that are normalized to 0 and 1."""

    low: float
    high: float

    def normalize_scores(self, scores: Array) -> Array:
        """Map `scores` linearly, so that `low` becomes 0 and `high` becomes 1."""
        return (scores - self.low) / (self.high - self.low)


ScalesByTask = dict[str, ScoreScale]
"""Each task's scale, by the name that `normalize_task_name` returns."""


def normalize_task_name(name: str) -> str:
    """Return `name` in the form that a scale file is matched by, which ignores letter case and extra spaces."""
    return " ".join(name.casefold().split())


def estimate_scale(task_series: Sequence[Series]) -> ScoreScale | None:
    """Return the scale from the untrained agents' mean score to the best mean final score among `task_series`.

    Return None if no series scored above the untrained agents. Conditions with pretrained agents contribute to the
    untrained score only if there are no others, and offline conditions never do.
    """
    conditions = list(dict.fromkeys(series.condition for series in task_series if not series.condition.is_offline))
    from_scratch_conditions = [
        condition
        for condition in conditions
        if not any(settings.weights for settings in condition.settings.agent_settings)
    ]
    untrained_scores = [
        _compute_untrained_score(log, condition.score_column)
        for condition in from_scratch_conditions or conditions
        for log in condition.finished_run_logs
    ]
    if not untrained_scores:
        return None
    low = float(np.mean(untrained_scores))
    high = float(max(series.condition.get_metric_values("score", series.agent).mean() for series in task_series))
    return ScoreScale(low, high) if high > low else None


def _compute_untrained_score(log: LogColumns, score_column: str) -> float:
    """Return the mean score of the episodes in `log` before the first update, or else the first episode's score."""
    return float(log[score_column][: max(1, (log["total_updates"] == 0).sum())].mean())


def read_scales(path: str) -> ScalesByTask:
    """Return the scale of each task in the file at `path`, or raise UsageError that names the invalid line."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
        delimiter, header, rows = _find_header(text, path)
    except UnicodeDecodeError:
        raise UsageError(f"Cannot read --scale {path}: it is not UTF-8 text. Save it as “CSV UTF-8”.") from None
    except (OSError, csv.Error) as error:
        raise UsageError(f"Cannot read --scale {path}: {error}") from None
    scales: ScalesByTask = {}
    for line_number, cells in rows:
        location = f"{path}, line {line_number} ({delimiter.join(cells)})"
        if any(cell and (index >= len(header) or not header[index]) for index, cell in enumerate(cells) if index):
            raise UsageError(
                f"{location} has more values than the header has columns. Write numbers without a thousands separator "
                "and with a decimal point, and quote a name that contains the delimiter."
            )
        row = dict(zip(header, cells, strict=False))
        if not (task := normalize_task_name(row.get("task", ""))):
            raise UsageError(f"{location} names no task.")
        low, high = (_parse_number(row.get(key, ""), delimiter, location) for key in ("low", "high"))
        if not low < high:
            raise UsageError(f"{location}: low must be under high, but low={low:g} and high={high:g}.")
        if task in scales:
            raise UsageError(f"{location}: the file has the task {row['task']} twice.")
        scales[task] = ScoreScale(low, high)
    if not scales:
        raise UsageError(f"{path} needs a row for each task below its header.")
    return scales


def _find_header(text: str, path: str) -> tuple[str, list[str], NumberedRows]:
    """Return the delimiter of `text`, its header row, and the non-empty rows below that. `path` is for errors.

    The header is the first row that has all REQUIRED_COLUMNS.
    """
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        for index, (line_number, cells) in enumerate(rows):
            header = [cell.casefold() for cell in cells]
            if set(REQUIRED_COLUMNS) <= set(header):
                if duplicates := [column for column in REQUIRED_COLUMNS if header.count(column) > 1]:
                    raise UsageError(f"{path}, line {line_number}: the header has the column {duplicates[0]} twice.")
                return delimiter, header, [row for row in rows[index + 1 :] if any(row[1])]
    first_line = text.strip().partition("\n")[0][:80]
    raise UsageError(f"{path} needs the header task,low,high, but no line has those columns. It starts {first_line!r}.")


def _parse_number(cell: str, delimiter: str, location: str) -> float:
    """Parse `cell` of a file with `delimiter`, allowing a decimal comma. `location` starts an error message."""
    text = cell.replace("−", "-")
    if not NUMBER_PATTERN.fullmatch(text) or not math.isfinite(value := float(text.replace(",", "."))):
        raise UsageError(f"{location}: low and high must be numbers, finite and without digit grouping, not {cell!r}.")
    # Spreadsheets delimit with semicolons in the locales where 1.000 is a thousand.
    if DIGIT_GROUPS_PATTERN.fullmatch(text) and ("," in text or delimiter == ";"):
        integer = re.sub(r"[.,]", "", text)
        raise UsageError(f"{location}: {cell} is ambiguous. Write {integer}, or {text}0 for the fraction.")
    return value
