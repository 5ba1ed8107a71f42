"""Parses overrides in Hydra's grammar, and registers width rosters, such as a128_a8, that have no file."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterable
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from grouplearn.config.locations import CONF_DIRECTORY
from grouplearn.utils.errors import UsageError

MAX_RUN_COUNT = 200_000
MAX_CONDITION_COUNT = 20_000
PATH_KEYS = ("output_dir", "config_dir")
WIDTH_ROSTER_PATTERN = re.compile(r"a\d+(_a\d+)*")
MAX_ROSTER_NAME_LENGTH = 200  # Hydra looks for a file named after each option, and file names have at most 255 bytes

SweepGrid = dict[str, list[Any]]
"""The values of each key. A sweep is their Cartesian product."""

_full_roster_names: dict[str, str] = {}  # by the short name that `register_roster` gave it


def split_overrides(overrides: Iterable[str]) -> dict[str, str]:
    """Return the unparsed value of each KEY=VALUE string in `overrides`, by its key without Hydra's '+' or '++'.

    Raise UsageError for a malformed override, a deletion or a duplicate key.
    """
    text_by_key: dict[str, str] = {}
    for override in overrides:
        key, equals, text = override.lstrip("+").partition("=")
        if key.startswith("~"):
            raise UsageError(f"'{override}': keys cannot be deleted. To unset one, write {key[1:]}=null.")
        if not (key and equals):
            raise UsageError(f"'{override}' is not of the form key=value.")
        if key in text_by_key:
            hint = "one experiment at a time" if key == "experiment" else f"{key}={text_by_key[key]},{text} to sweep it"
            raise UsageError(f"The key '{key}' is given twice. Give {hint}.")
        text_by_key[key] = text
    return text_by_key


def is_sweepable_path_key(key: str) -> bool:
    """Return whether the values of `key` are paths that can be swept."""
    return key == "env.layout" or (key.startswith("agents.") and key.endswith(".weights"))


def _parse_override(key: str, text: str, loader: ConfigLoader | None = None) -> Override:
    try:
        return OverridesParser.create(loader).parse_overrides([f"{key}={text}"])[0]
    except HydraException as error:
        raise UsageError(f"Cannot read '{key}={text}': {str(error).splitlines()[0]}. Text may need quotes.") from None


def is_interval(key: str, text: str) -> bool:
    """Return whether `text`, the value of `key`, is an `interval(...)` to search."""
    return (
        "interval" in text
        and not (key in PATH_KEYS or is_sweepable_path_key(key))
        and _parse_override(key, text).is_interval_sweep()
    )


def parse_search_values(key: str, text: str) -> list[Any]:
    """Return the search space that `text` gives `key`: its choices, or the two bounds of a range or interval.

    The result is empty if `text` is a single value.
    """
    if key in PATH_KEYS or is_sweepable_path_key(key):
        values = parse_override_values(key, text)
        return values if len(values) > 1 else []
    override = _parse_override(key, text)
    if override.is_interval_sweep() or override.is_range_sweep():
        sweep: Any = override.value()
        return [sweep.start, sweep.end if override.is_interval_sweep() else sweep.stop]
    return parse_override_values(key, text) if override.is_sweep_override() else []


def parse_override_values(key: str, text: str, loader: ConfigLoader | None = None) -> list[Any]:
    """Return the values that `text`, in Hydra's grammar, gives `key`: several for a sweep, otherwise one.

    `loader` is needed to expand `glob(...)`. Raise UsageError if `text` is malformed, empty, too large or an interval.
    """
    # Hydra's grammar rejects accented letters and brackets, which are common in paths.
    if key in PATH_KEYS and not text.startswith(("'", '"')):
        return [text]
    try:
        override = _parse_override(key, text, loader)
    except UsageError:
        if is_sweepable_path_key(key):
            return list(text.split(","))
        raise
    if not override.is_sweep_override():
        return [override.value()]
    if not override.is_discrete_sweep():
        raise UsageError(f"{key}={text} is a range to search. Add hydra/sweeper=optuna, or list the values.")
    sweep: Any = override.value()
    if override.is_range_sweep() and not all(map(math.isfinite, (sweep.start, sweep.stop, sweep.step))):
        raise UsageError(f"{key}={text}: a range takes finite numbers.")
    if override.is_range_sweep() and (not sweep.step or (sweep.stop - sweep.start) / sweep.step > MAX_RUN_COUNT):
        raise UsageError(f"{key}={text} exceeds the limit of {MAX_RUN_COUNT:,} runs in one sweep.")
    values = [
        Override._convert_value(value) for value in itertools.islice(override.sweep_iterator(), MAX_RUN_COUNT + 1)
    ]
    if not values:
        raise UsageError(f"{key}={text} has no values.")
    return values


def register_roster(name: object) -> object:
    """Register a width roster `name`, such as a128_a8, with Hydra, and return its option name.

    A name longer than MAX_ROSTER_NAME_LENGTH gets a short option name. Any other roster is returned unchanged.
    """
    if not (isinstance(name, str) and WIDTH_ROSTER_PATTERN.fullmatch(name)):
        return name
    option = name
    if len(name) > MAX_ROSTER_NAME_LENGTH:
        option = f"long_{hashlib.sha256(name.encode()).hexdigest()[:12]}"
        _full_roster_names[option] = name
    elif (CONF_DIRECTORY / "roster" / f"{name}.yaml").exists():
        return name
    widths = [int(width) for width in re.findall(r"\d+", name)]
    ConfigStore.instance().store(option, {"widths": widths}, group="roster", replace=True)
    return option


def expand_roster_names(override: str) -> str:
    """Return `override` with each short name from `register_roster` replaced by the full roster name."""
    return re.sub(r"long_[0-9a-f]{12}", lambda match: _full_roster_names.get(match[0], match[0]), override)
