"""python -m grouplearn.export RUN_DIR --minari ID: writes a run's replay buffers as a Minari dataset."""

import argparse

from grouplearn.utils.command_line import handle_cli_errors, parse_arguments


def export_run(arguments: argparse.Namespace) -> None:
    """Export the run that the parsed `arguments` name, and print what was written."""
    from grouplearn.store.minari_export import export_to_minari
    from grouplearn.store.stored_run import StoredRun

    summary = export_to_minari(StoredRun.open(arguments.run_dir), arguments.minari)
    print(f"{arguments.minari}: {summary.episode_count:,} episodes and {summary.step_count:,} steps")
    print(f"Dataset: {summary.directory}")
    if summary.omitted_step_count:
        print(f"Omitted {summary.omitted_step_count:,} steps of episodes that the replay buffers hold only in part.")


def main(argv: list[str] | None = None) -> None:
    """Run the export command with the arguments `argv`, by default those of `sys.argv`."""
    parser = argparse.ArgumentParser(
        "python -m grouplearn.export", description="Write the episodes in a run's replay buffers as a Minari dataset."
    )
    parser.add_argument("run_dir", help="a run that kept its final checkpoint (keep_state=true), or an unfinished one")
    parser.add_argument(
        "--minari", metavar="ID", required=True, help="the new dataset's id, such as cartpole/replay-v0"
    )
    with handle_cli_errors():
        export_run(parse_arguments(parser, argv))
