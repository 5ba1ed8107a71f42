"""Reads and validates maze layouts. The two built-in ones are Samy Zafrany's (samyzaf.com/ML/rl/qmaze.html)."""

import re
from pathlib import Path

from grouplearn.utils.errors import UsageError

BUILT_IN_LAYOUTS = {path.stem: path for path in sorted((Path(__file__).parent / "layouts").glob("*.txt"))}
FREE_CELL, WALL_CELL = ".", "#"
ACTION_OFFSETS = ((0, -1), (-1, 0), (0, 1), (1, 0))  # left, up, right, down
MAX_CELL_COUNT = 4096


def read_layout(layout: str) -> list[str]:
    """Return the validated rows of `layout`: a built-in name, the path of a text file, or rows joined by '/'."""
    if re.fullmatch(r"[.#/]*\.", layout) and not Path(layout[:255]).is_dir():
        return _validate_layout(layout.split("/"), "env.layout")
    path = BUILT_IN_LAYOUTS.get(layout, Path(layout).expanduser())
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        hint = f"env.layout must be {', '.join(BUILT_IN_LAYOUTS)} or the path of a text file"
        raise UsageError(f"Cannot read the maze '{layout}': {error.strerror}. {hint}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"The maze '{layout}' is not UTF-8 text. Save it as UTF-8.") from None
    return _validate_layout([line.rstrip() for line in text.rstrip().split("\n")], str(path))


def format_layout_name(layout: str) -> str:
    """Return a short label for `layout`: its size if it is built in ('7x7'), and otherwise such as 'own5x9'."""
    rows = read_layout(layout)
    size = f"{len(rows)}x{len(rows[0])}"
    return size if size in BUILT_IN_LAYOUTS and read_layout(size) == rows else f"own{size}"


def _validate_layout(lines: list[str], source: str) -> list[str]:
    """Return `lines` without leading blank lines, or raise a UsageError that names `source`, a line and a column."""
    first_line_index = next((index for index, line in enumerate(lines) if line), 0)
    rows = lines[first_line_index:]

    def build_error(row: int, column: int, problem: str) -> UsageError:
        return UsageError(f"{source}, line {first_line_index + row + 1}, column {column + 1}: {problem}.")

    width = len(rows[0])
    if len(rows) * width > MAX_CELL_COUNT:
        raise UsageError(f"{source} has {len(rows)} × {width} cells. The limit is {MAX_CELL_COUNT:,}.")
    for row, line in enumerate(rows):
        if invalid_match := re.search(r"[^.#]", line):
            raise build_error(
                row,
                invalid_match.start(),
                f"unknown character {invalid_match[0]!r}; use '{FREE_CELL}' for free and '{WALL_CELL}' for a wall",
            )
        if len(line) != width:
            raise build_error(row, min(len(line), width), f"this row has {len(line)} cells, and the first has {width}")
    free_cells = {
        (row, column) for row, line in enumerate(rows) for column, cell in enumerate(line) if cell == FREE_CELL
    }
    target = len(rows) - 1, max(width - 1, 0)
    if target not in free_cells:
        raise build_error(*target, "the target, at the bottom right, must be a free cell")
    if len(free_cells) == 1:
        raise build_error(*target, "the target is the only free cell")
    frontier, unreachable = [target], free_cells - {target}
    while frontier:
        row, column = frontier.pop()
        neighbors = unreachable & {
            (row + row_offset, column + column_offset) for row_offset, column_offset in ACTION_OFFSETS
        }
        unreachable -= neighbors
        frontier += neighbors
    if unreachable:
        raise build_error(*min(unreachable), "this cell cannot reach the target")
    return rows
