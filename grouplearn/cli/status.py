"""The command `python -m grouplearn.status [OUTPUT_DIR]`, which shows the state of the runs in an output directory."""

import argparse
import sys
from pathlib import Path

from grouplearn.utils.command_line import handle_cli_errors, parse_arguments
from grouplearn.utils.errors import build_unknown_name_error

OMITTED_STALE_RUNS_MESSAGE = (
    "Stale runs ({}) are not listed, because no finished run of their seed replaces them. "
    "Train them again first, or list them with --only finished,stale."
)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m grouplearn.status", description="Show the state, scores and ETA of the runs in an output directory."
    )
    parser.add_argument("output_dir", nargs="?", default="outputs")
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="only runs with this label, setting or seed, as in roster=a16,a64_a16",
    )
    parser.add_argument(
        "--only",
        metavar="STATES",
        help="only runs in these comma-separated states: finished, running, waiting, failed, stale",
    )
    parser.add_argument(
        "--folders",
        action="store_true",
        help="print only the condition directories, or the run directories if --only or a seed filter is given",
    )
    return parser


def main(argv: list[str] | None = None) -> None:
    """Run the status command with the arguments `argv`, which default to those of the process."""
    parser = _build_parser()
    with handle_cli_errors():
        arguments = parse_arguments(parser, argv)
        # These import NumPy, Gymnasium and pydantic, which --help does not need.
        from grouplearn.cli import status_selection, status_table
        from grouplearn.store.run_index import RUN_STATES, build_run_index

        states = [] if arguments.only is None else arguments.only.split(",")
        for state in set(states).difference(RUN_STATES):
            raise build_unknown_name_error("state", state, RUN_STATES)
        index = build_run_index(Path(arguments.output_dir).expanduser())
        selection = status_selection.select_runs(index.conditions, arguments.where, states)
        if arguments.folders:
            # A list of stale runs without the finished ones is typically piped to rm.
            is_cleanup = "stale" in states and "finished" not in states
            omitted_paths = status_selection.find_irreplaceable_runs(selection, index.conditions) if is_cleanup else ()
            for path in status_selection.list_selected_directories(selection):
                if path not in omitted_paths:
                    print(path)
            if omitted_paths:
                print(OMITTED_STALE_RUNS_MESSAGE.format(len(omitted_paths)), file=sys.stderr)
        else:
            status_table.print_status_table(index, selection.conditions)
        for warning in index.warnings:
            print(warning, file=sys.stderr)
