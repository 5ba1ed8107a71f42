"""The command `python -m grouplearn.report [OUTPUT_DIR ...]`."""

import argparse
import gc
from pathlib import Path
from typing import Any

from grouplearn.utils.command_line import handle_cli_errors, parse_arguments
from grouplearn.utils.errors import UsageError


def main(argv: list[str] | None = None) -> None:
    """Print and write the report that the arguments `argv` request. None means this process's arguments."""
    parser = argparse.ArgumentParser(
        "python -m grouplearn.report", description="Write tables, figures and an HTML page from output directories."
    )
    parser.add_argument("output_dir", nargs="*", default=["outputs"], help="several directories are reported as one")
    parser.add_argument("--tables-only", action="store_true", help="draw no figures, and keep the last report's")
    filter_options: dict[str, Any] = {"action": "append", "default": [], "metavar": "KEY=VALUE"}
    parser.add_argument(
        "--where", **filter_options, help="only runs with this label, setting or seed, as in roster=a16,a64_a16"
    )
    parser.add_argument(
        "--baseline",
        **filter_options,
        help="compare with the matching conditions, not solo runs, or with agent=NAME within each run",
    )
    parser.add_argument("--scale", metavar="FILE", help="a CSV file of task,low,high, to normalize scores across tasks")
    parser.add_argument(
        "--all-fingerprints", action="store_true", help="include seeds whose only runs have a different fingerprint"
    )
    parser.add_argument("--to", metavar="DIR", help="the report's directory (default: report/ in the first output_dir)")
    with handle_cli_errors():
        arguments = parse_arguments(parser, argv)
        from grouplearn.config.filters import parse_filter
        from grouplearn.report import writer
        from grouplearn.report.data.dataset import RunDataset
        from grouplearn.report.data.scales import read_scales
        from grouplearn.report.plots import render_pool
        from grouplearn.report.sections.builder import build_report

        if argv is None:  # the report is the only job of this process
            gc.freeze()  # statsmodels triggers a full garbage collection for each table's p-values
        scales = read_scales(arguments.scale) if arguments.scale else None
        dataset = RunDataset(arguments.output_dir, arguments.where, arguments.all_fingerprints)
        if not arguments.tables_only:
            render_pool.start_workers(dataset)
        report = build_report(dataset, parse_filter(arguments.baseline), scales)
        writer.print_summary(report.sections, dataset)
        report_directory = Path(arguments.to or Path(arguments.output_dir[0], "report")).expanduser().absolute()
        try:
            stale_figures = writer.write_report(report, dataset, report_directory, arguments.tables_only)
        except OSError as error:
            raise UsageError(
                f"Cannot write to {error.filename or report_directory}: {error.strerror}. "
                "Choose another directory with --to."
            ) from None
        if stale_figures:
            print(f"These figures are out of date: {', '.join(stale_figures)}. To redraw them, omit --tables-only.")
        print(f"Report: {report_directory / 'index.html'}")


if __name__ == "__main__":
    main()
