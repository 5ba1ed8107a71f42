"""Argument parsing and error handling that all commands share."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from grouplearn.settings import ExecutionSettings
from grouplearn.utils.errors import PluginError, SweepError, UsageError, build_unknown_name_error


@contextmanager
def handle_cli_errors(interrupt_hint: str = "", debugging: bool = False) -> Iterator[None]:
    """Exit with a message and no traceback if the block raises UsageError, SweepError or KeyboardInterrupt.

    `interrupt_hint` is printed after Ctrl-C. If `debugging`, a PluginError propagates, so that a debugger receives it.
    A broken stdout pipe exits without a message.
    """
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # the reading process, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        sys.exit(128 + signal.SIGPIPE)
    except (UsageError, SweepError) as error:
        if debugging and isinstance(error, PluginError):
            raise
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        print(f"Stopped. {interrupt_hint}", file=sys.stderr)
        sys.exit(130)


def parse_arguments(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    """Parse `argv` with `parser`, allowing flags between positional arguments.

    Raise UsageError for an unknown flag, suggesting the closest valid one.
    """
    parser.allow_abbrev = False
    arguments, unknown = parser.parse_known_intermixed_args(argv)
    if unknown and (key := unknown[0].lstrip("-").partition("=")[0].replace("-", "_")) in vars(ExecutionSettings()):
        raise UsageError(f"Unknown option '{unknown[0]}'. For a sweep, write {key}=VALUE.")
    if unknown:
        raise build_unknown_name_error(
            "option", unknown[0], [flag for action in parser._actions for flag in action.option_strings]
        )
    return arguments
