"""The report's output: a summary on the terminal, and the files that replace the previous report's."""

import base64
import json
import textwrap
from pathlib import Path

from grouplearn.config.identity import hash_json
from grouplearn.report import labels, table_formats
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.model import Figure, Section, Table
from grouplearn.report.plots import render_pool
from grouplearn.report.sections.builder import Report
from grouplearn.store.condition_names import format_override
from grouplearn.utils.atomic_io import read_json
from grouplearn.utils.errors import UsageError
from grouplearn.utils.formatting import format_count

MANIFEST_FILENAME = ".written.json"  # lists the report's files, and a hash of each figure's inputs
IMAGE_SUFFIXES = (".png", ".pdf")


def print_summary(sections: list[Section], dataset: RunDataset) -> None:
    """Print the main tables of `sections`, the commands for the papers' missing runs, and the warnings of `dataset`."""
    open_sections = [section for section in sections if section.display == "open"]
    study_sections = [section for section in open_sections if section.is_study]
    other_sections = [section for section in open_sections if not section.is_study]
    printed_notes: set[str] = set()
    # The page's first sections are printed last, because the end of the output stays visible in a terminal.
    for section in [*reversed(other_sections), *study_sections]:
        for item in section.items:
            if isinstance(item, Table) and item.is_expanded and not item.is_page_only:
                print(table_formats.format_text_table(table_formats.drop_rows_without_runs(item), printed_notes))
                printed_notes.update([item.test_note, *item.warnings])
        if section.summary_text:
            print(*(textwrap.fill(text, table_formats.TERMINAL_WIDTH) for text in section.summary_text), "", sep="\n")
    if not study_sections:  # the papers' experiments are irrelevant to a user's study
        for section in open_sections if dataset.conditions else sections:
            for command in section.missing_run_commands:
                print(f"Missing runs: {command}")
    for warning in dataset.warnings:
        if warning not in printed_notes:
            print(warning)
    if not dataset.conditions:
        print("There are no runs in this directory yet.")


def write_report(report: Report, dataset: RunDataset, report_directory: Path, tables_only: bool) -> list[str]:
    """Write the files of `report`, built from `dataset`, to `report_directory`. Return the names of stale figures.

    With `tables_only`, no figure is drawn and the previous report's are kept: those whose inputs changed are stale.
    Raise UsageError instead of overwriting a file that no report wrote.
    """
    items = [item for section in report.sections for item in section.items]
    text_files = {
        name: text for item in items if isinstance(item, Table) for name, text in _format_table_files(item).items()
    }
    for section in report.sections:
        text_files |= {f"{name}.csv": table_formats.format_csv(rows) for name, rows in section.csv_exports.items()}
    figures = [item for item in items if isinstance(item, Figure)]
    input_hashes = {figure.name: _hash_figure_inputs(figure) for figure in figures}
    report_directory.mkdir(parents=True, exist_ok=True)
    manifest_path = report_directory / MANIFEST_FILENAME
    previous_manifest = read_json(manifest_path)
    previous_filenames = {Path(name).name for name in previous_manifest.get("files", [])}
    if tables_only:
        image_filenames = {
            name for name in previous_filenames if name.endswith(IMAGE_SUFFIXES) and (report_directory / name).exists()
        }
    else:
        image_filenames = {figure.name + suffix for figure in figures for suffix in IMAGE_SUFFIXES}
    filenames = {*text_files, *image_filenames, "index.html"}
    for name in sorted(filenames - previous_filenames):
        if (path := report_directory / name).exists():
            raise UsageError(f"{path} was not written by a report. Move it, or choose another directory with --to.")

    # Delete the previous report's files, which would be stale. The user's files are not in the manifest.
    for name in previous_filenames - image_filenames if tables_only else previous_filenames:
        (report_directory / name).unlink(missing_ok=True)
    drawn_hashes = previous_manifest.get("drawn_from", {}) if tables_only else input_hashes
    manifest_path.write_text(json.dumps({"files": sorted(filenames), "drawn_from": drawn_hashes}))
    if not tables_only:
        render_pool.render_figures(figures, dataset, report_directory)
    stale_figures = sorted(
        name
        for name in {Path(filename).stem for filename in image_filenames}
        if name not in input_hashes or input_hashes[name] != drawn_hashes.get(name)
    )
    png_paths = [
        report_directory / name
        for name in image_filenames
        if name.endswith(".png") and Path(name).stem not in stale_figures
    ]
    text_files["index.html"] = _render_page(report, dataset, png_paths, stale_figures)
    for name, text in text_files.items():
        (report_directory / name).write_text(text, encoding="utf-8", errors="replace")
    return stale_figures


def _format_table_files(table: Table) -> dict[str, str]:
    """Return the content of each file of `table`, by filename."""
    csv_rows = [row | table.csv_context for row in table.csv_rows or table.rows]
    text_files = {
        f"{table.name}.md": table_formats.format_markdown(table),
        f"{table.name}.tex": table_formats.format_latex(table),
        f"{table.name}.csv": table_formats.format_csv(csv_rows),
    }
    if table.csv_rows:
        text_files[f"{table.name}_full.csv"] = table_formats.format_csv(table.rows)
    return text_files


def _hash_figure_inputs(figure: Figure) -> str:
    """Return a hash that changes with the runs, title, note or extra inputs of `figure`."""
    result_hashes = sorted(
        {(run.run_id, hash_json(run.result, 16)) for condition in figure.conditions for run in condition.finished_runs}
    )
    unfinished_episode_counts = sorted(
        (run.run_id, len(condition.episode_logs[run.run_id]["episode"]))
        for condition in figure.conditions
        for run in condition.unfinished_runs
        if run.run_id in condition.episode_logs
    )
    return hash_json([figure.title, figure.note, figure.extra_inputs, result_hashes, unfinished_episode_counts], 16)


def _render_page(report: Report, dataset: RunDataset, png_paths: list[Path], stale_figures: list[str]) -> str:
    """Return index.html, with the images at `png_paths` embedded and a warning that names `stale_figures`."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("grouplearn.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,  # by default, a misspelled name would render as an empty string
    )
    environment.tests["table"] = lambda item: isinstance(item, Table)
    conditions = list(dataset.conditions.values())
    return environment.get_template("page.html").render(
        title=report.title,
        sections=[section for section in report.sections if section.display != "files only"],
        conditions=conditions,
        warnings=dataset.warnings,
        finished_run_count=sum(len(condition.finished_runs) for condition in conditions),
        base64_images={path.stem: base64.b64encode(path.read_bytes()).decode() for path in png_paths},
        stale_figures=stale_figures,
        table_formats=table_formats,
        labels=labels,
        format_count=format_count,
        format_override=format_override,
    )
