"""Reads the user's YAML files, and rejects content that YAML or Hydra would misinterpret."""

import json
import re
from pathlib import Path

import yaml

from grouplearn.utils.errors import UsageError

# YAML 1.1 reads 0100 as 64, and 1:30 as 90.
AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[-+]?(0[0-7_]+|[1-9][0-9_]*(:[0-5]?[0-9])+(\.[0-9_]*)?)")
PACKAGE_DIRECTIVE = re.compile(r"^(?:---)?[ \t]*#+[ \t]*@package\b:?[ \t]*([^\s#]+)", re.MULTILINE)


def read_yaml_text(file: Path) -> str:
    """Return the text of `file`. Raise UsageError if it is not UTF-8, or has a number that YAML misreads."""
    content = file.read_bytes()
    if not (encoding := json.detect_encoding(content)).startswith("utf-8"):
        raise UsageError(f"{file} is {encoding[:6].upper()} text, not UTF-8. Save it as UTF-8.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{file} is not UTF-8 text (see line {line_number}). Save it as UTF-8.") from None
    for token in yaml.scan(text):
        if isinstance(token, yaml.ScalarToken) and token.plain and AMBIGUOUS_NUMBER_PATTERN.fullmatch(token.value):
            raise UsageError(
                f"{file}: YAML would read {token.value} as {yaml.safe_load(token.value)}. "
                "Write a plain number, or put text in quotes."
            )
    return text


def find_package(text: str, file: Path) -> str | None:
    """Return the package that a `# @package` line anywhere in `text`, the content of `file`, names."""
    packages = sorted(set(PACKAGE_DIRECTIVE.findall(text)))
    if len(packages) > 1:
        raise UsageError(f"{file} has `# @package` lines for both {' and '.join(packages)}. A file has one package.")
    return packages[0] if packages else None
