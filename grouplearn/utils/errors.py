"""Errors that the CLI prints as one short message, with no traceback."""

import difflib
import errno
import re
from collections.abc import Iterable
from pathlib import Path


class UsageError(ValueError):
    """The command, a config file or a directory is invalid. The message gives the reason."""


class OutputError(UsageError):
    """The output directory is not writable. This does not depend on a run's settings."""


class PluginError(UsageError):
    """User code raised an error before training started. With workers=0, the CLI does not catch this."""


class SweepError(RuntimeError):
    """Some runs of a sweep failed. The others finished."""


def build_output_error(output_directory: Path, error: OSError) -> OutputError:
    """Return the error to show for `error`, raised while creating, locking or writing in `output_directory`."""
    if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
        return OutputError(
            f"The file system of {output_directory} does not support flock, which keeps two processes from training "
            "the same run. Choose another output_dir, or mount it with flock support."
        )
    return OutputError(f"Cannot write to {error.filename or output_directory}: {error.strerror}.")


def build_unknown_name_error(category: str, name: object, valid_names: Iterable[str]) -> UsageError:
    """Return the error for a `name` that is not in `valid_names`, suggesting the closest match.

    `category` says what the name denotes, such as "key" or "agent". Up to 20 valid names are listed.
    """
    valid_names = sorted(set(valid_names))
    candidates = [candidate for candidate in valid_names if _is_similar(str(name), candidate)]
    nearest = difflib.get_close_matches(str(name), candidates, n=1, cutoff=0)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    listing = f" Valid: {', '.join(valid_names)}." if 0 < len(valid_names) <= 20 else ""
    return UsageError(f"Unknown {category} '{name}'.{hint}{listing}")


def _is_similar(name: str, candidate: str) -> bool:
    """Return whether `candidate` is a plausible correction of `name`.

    Dotted names are compared component by component, so that a shared section does not make two keys similar.
    """
    components = [text.casefold().lstrip("-").split(".") for text in (name, candidate)]
    for first, second in zip(*map(reversed, components), strict=False):
        first_words, second_words = (set(re.findall(r"[^\W_]+", text)) for text in (first, second))
        is_subset = bool(first_words) and (first_words <= second_words or second_words <= first_words)
        min_ratio = 0.65 if len(first) == len(second) == 3 else 0.75  # one wrong character, in a name of three or four
        if not is_subset and difflib.SequenceMatcher(None, first, second).ratio() < min_ratio:
            return False
    return True
