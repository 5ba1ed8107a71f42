"""Finds the location in user code at which an exception was raised."""

import traceback

from grouplearn.plugins import source_hashing
from grouplearn.utils.errors import PluginError, UsageError


def find_user_location(error: BaseException) -> str | None:
    """Return the innermost user frame in the traceback of `error`, as 'FILE, line N', or None if there is none."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if source_hashing.is_user_file(frame.filename):
            return f"{frame.filename}, line {frame.lineno}"
    return None


def format_exception_summary(error: BaseException) -> str:
    """Return the type and message of `error`, followed by its location in user code if it has one."""
    location = find_user_location(error)
    return f"{type(error).__name__}: {error}" + (f" ({location})" if location else "")


def build_plugin_error(message_prefix: str, error: BaseException) -> UsageError:
    """Return an error with the message `message_prefix`, followed by a summary of `error`.

    It is a PluginError if `error` came from user code, and otherwise a UsageError. It takes the traceback of `error`,
    so that a post-mortem debugger stops in the user code.
    """
    error_type = PluginError if find_user_location(error) else UsageError
    return error_type(f"{message_prefix}: {format_exception_summary(error)}").with_traceback(error.__traceback__)
