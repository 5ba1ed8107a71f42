"""Formats counts, sizes, durations and override values, and sorts names that contain numbers."""

import re


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized with "s", as in "1 run" or "1,200 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size(byte_count: float) -> str:
    """Return `byte_count` in kB, MB or GB (powers of 1,000)."""
    if byte_count >= 999.5e6:
        return f"{byte_count / 1e9:,.1f} GB"
    return f"{byte_count / 1e6:.3g} MB" if byte_count >= 999.5e3 else f"{byte_count / 1e3:.0f} kB"


def format_duration(seconds: float) -> str:
    """Return `seconds` rounded, as in "45 s", "12 min" or "2 h 05 min". The minimum is "1 s"."""
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {minutes:02} min" if hours else f"{minutes} min"


def format_override_value(value: object) -> str:
    """Return `value` in Hydra's override grammar, quoting strings where necessary. This does not import Hydra."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{format_override_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(format_override_value, value)) + "]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if re.fullmatch(r"(?!(?i:true|false|null|inf|nan)$)[A-Za-z_/][\w./-]*(:[\w./-]+)?|\d+x\d+", value, re.ASCII):
        return value
    # A backslash is escaped only before a quote, including the closing one.
    escaped = re.sub(r"(\\+)(?='|\Z)", r"\1\1", value).replace("'", r"\'")
    return f"'{escaped}'"


def build_natural_sort_key(text: str) -> list[str | float]:
    """Return a sort key for `text` that orders embedded numbers by value, so that a8 comes before a16."""
    tokens = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", text)
    return [float(token) if index % 2 else token for index, token in enumerate(tokens)]
