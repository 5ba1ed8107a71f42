"""Parses the arguments of `python -m grouplearn`, and starts the sweep."""

import argparse
import logging
import sys
from typing import Any

from grouplearn.utils.command_line import handle_cli_errors, parse_arguments

HYDRA_FLAGS: dict[str, dict[str, Any]] = {
    "--cfg": {},
    "--package": {},
    "--info": {"nargs": "?", "const": "all"},
    "--resolve": {"action": "store_true"},
    "--hydra-help": {"action": "store_true"},
}


def main(argv: list[str] | None = None) -> None:
    """Run the training command with the arguments `argv`, by default those of `sys.argv`."""
    parser = argparse.ArgumentParser("python -m grouplearn", add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")  # accepted; a sweep runs with or without it
    parser.add_argument("-cd", "--config-dir")
    parser.add_argument("-cn", "--config-name", default="config")
    for flag, options in HYDRA_FLAGS.items():
        parser.add_argument(flag, dest=flag, **options)
    is_debugging = "workers=0" in (sys.argv[1:] if argv is None else argv)
    with handle_cli_errors("Run the same command again to resume.", is_debugging):
        arguments = parse_arguments(parser, argv)
        if arguments.help:
            from grouplearn.config.help import format_help_text

            print(format_help_text())
            return
        flag_values = {flag: value for flag in HYDRA_FLAGS if (value := getattr(arguments, flag))}
        hydra_flags = [flag if value is True else f"{flag}={value}" for flag, value in flag_values.items()]

        from grouplearn.cli.launch import launch_sweep

        logging.raiseExceptions = False  # launchers log to stdout, which may be a closed pipe
        launch_sweep(arguments.overrides, arguments.config_dir, arguments.config_name, hydra_flags)
