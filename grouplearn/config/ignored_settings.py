"""Rejects the settings in a user's config files that composition would otherwise drop without a message."""

import re
from pathlib import Path
from typing import Any

from grouplearn.config.locations import CONF_DIRECTORY, PRIMARY_CONFIG
from grouplearn.config.parse import SECTIONS
from grouplearn.state import flatten_dict
from grouplearn.utils.errors import UsageError, build_unknown_name_error


class UserSettings:
    """The settings that the user's files contribute to one composition, in merge order."""

    def __init__(self) -> None:
        self._sources: dict[str, tuple[Path, Any]] = {}  # by dotted key: the last user file to set it, and its value

    def add_file(self, file: Path, data: dict[str, Any]) -> None:
        """Record `data`, the content of `file` under its package."""
        for section, node in data.items():
            self._sources |= {key: (file, value) for key, value in flatten_dict(node, str(section)).items()}

    def validate_keys(self, merged: dict[str, Any], protocol: str | None) -> None:
        """Raise UsageError for a user setting in the config `merged` that has no effect.

        `protocol` is the value that the `protocol` config group set.
        """
        for key, (file, value) in self._sources.items():
            section, _, subkey = key.partition(".")
            name = subkey.partition(".")[0]
            if key == "protocol" and value != protocol:
                raise UsageError(
                    f"{file}: `protocol: {value}` would change only the label. "
                    f"Choose the protocol with `defaults: [override /protocol: {value}]`."
                )
            if key == "setup":
                raise UsageError(f"{file}: choose a setup with `defaults: [override /setup: {value}]`.")
            if section not in ("setup", "experiment") or not name:
                continue
            if f"{section}.{name}" in re.findall(r"\$\{(\w+\.\w+)", str(merged)):
                continue
            if section == "setup" and name in PRIMARY_CONFIG["setup"]:
                continue
            if file.parent.name == section and not re.search(rf"^{section}:", file.read_text("utf-8-sig"), re.M):
                raise UsageError(f"{file} sets {subkey}, which needs the line `# @package _global_` in that file.")
            valid_keys = [f"setup.{valid}" for valid in PRIMARY_CONFIG["setup"]]
            raise UsageError(f"{file}: {build_unknown_name_error('key', key, valid_keys)}")

    def find_overwritten_keys(self, merged: dict[str, Any], primary_file: Path) -> dict[str, str]:
        """Return an error message for each user key whose value in `merged` was overwritten by a built-in file.

        `primary_file` is exempt: its defaults list states the merge order.
        """
        values = {key: value for section, node in merged.items() for key, value in flatten_dict(node, section).items()}
        return {
            key: (
                f"{file} sets {key}={value}, but a built-in file that is merged later sets it to {values[key]}. "
                "Set it in an experiment file, after `_self_` in a setup file, or on the command line."
            )
            for key, (file, value) in self._sources.items()
            if file != primary_file and value != "???" and key in values and str(values[key]) != str(value)
        }


def reject_unread_files(config_dir: str, config_name: str) -> None:
    """Raise UsageError for a file in `config_dir` that appears to apply automatically, but that Hydra never reads.

    `config_name` is the name of the primary config.
    """
    for group in ("setup", "task"):  # selected automatically, so Hydra reports no missing option
        for file in Path(config_dir, group).rglob("*.yml"):
            raise UsageError(f"Hydra does not read {file}. Rename it to end in .yaml.")
    primary_file = Path(config_dir, "config.yaml")
    if config_name == "config" and primary_file.is_file() and not primary_file.samefile(CONF_DIRECTORY / "config.yaml"):
        top_level_keys = re.findall(r"^\W?(\w+):", primary_file.read_text("utf-8", errors="replace"), re.MULTILINE)
        if {"defaults", *SECTIONS}.intersection(top_level_keys):
            raise UsageError(
                f"{primary_file} has the name of a built-in file, which Hydra would read instead. Rename it, "
                "and choose it with --config-name."
            )
