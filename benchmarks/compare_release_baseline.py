"""Trains the older commit's runs for `compare_release`.

It runs as a script with that commit on PYTHONPATH, so it uses only the public API and the documented file names.
"""

import contextlib
import io
import json
import re
import shutil
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

EPISODE_COUNT = 6
SHARED_OVERRIDES = ["workers=0", "device=cpu", "train.max_steps=null", "eval.episodes=1", "eval.every=4"]
# The output directories of one case.
FINISHED, INTERRUPTED, SHORTER = "finished", "interrupted", "shorter"


class TrainedRun(NamedTuple):
    """A trained run's directory, and the status and notes that the sweep's plan printed for it."""

    run_directory: Path
    planned_status: str  # as the command printed it: new, finished, resumable, extended or stale
    plan_notes: str


def train_case(
    overrides: list[str], output_directory: Path, config_directory: Path, episode_count: int = EPISODE_COUNT
) -> TrainedRun:
    """Train `overrides` for `episode_count` episodes in this process, and write the run to `output_directory`.

    `config_directory` contains the plug-ins.
    """
    import grouplearn

    arguments = [*overrides, *SHARED_OVERRIDES, f"train.episodes={episode_count}", f"output_dir='{output_directory}'"]
    with contextlib.redirect_stdout(io.StringIO()) as stdout, warnings.catch_warnings(action="ignore"):
        results = grouplearn.run(arguments, config_directory)
    if episode_count == EPISODE_COUNT and not results.updates.any():
        raise RuntimeError(f"No agent updated with {overrides}, so the case compares no learning.")
    plan = re.search(r"condition: 1 (\w+).*\n((?:.+\n)*)", stdout.getvalue())
    assert plan is not None
    return TrainedRun(Path(results.run_dir[0]), plan[1], plan[2].strip())


def train_baseline(overrides: list[str], case_directory: Path, config_directory: Path) -> None:
    """Train `overrides`, with the plug-ins of `config_directory`, into three subdirectories of `case_directory`.

    They hold a finished run, a snapshot of that run as if it had been killed halfway, and a half-budget run with a
    final checkpoint, which is the source run for a budget extension.
    """
    checkpoint_count, replace = 0, Path.replace

    def replace_and_snapshot(source: Path, target: Path) -> Path:
        nonlocal checkpoint_count
        if target.name == "checkpoint.npz":
            checkpoint_count += 1
            if checkpoint_count == EPISODE_COUNT // 2 + 1:  # the logs are now one episode ahead of the checkpoint
                shutil.copytree(case_directory / FINISHED, case_directory / INTERRUPTED)
        return replace(source, target)

    with mock.patch.object(Path, "replace", replace_and_snapshot):
        train_case([*overrides, "checkpoint_seconds=0"], case_directory / FINISHED, config_directory)
    train_case([*overrides, "keep_state=true"], case_directory / SHORTER, config_directory, EPISODE_COUNT // 2)


def adapt_hydra() -> None:
    """Patch Hydra 1.4 so that version 0.3.1, which was written for Hydra 1.3, can compose its configs."""
    import hydra
    import hydra.version
    from hydra.core.config_store import ConfigStore

    if hydra.__version__.startswith("1.3."):
        return
    store = ConfigStore.store

    def store_and_replace(*arguments: Any, **options: Any) -> None:
        options["replace"] = True
        store(*arguments, **options)

    mock.patch.object(ConfigStore, "store", store_and_replace).start()
    mock.patch.object(hydra.version, "setbase", create=True).start()


def main() -> None:
    """Train each case. The arguments are the config directory, and a JSON object of overrides by case directory."""
    config_directory, cases = Path(sys.argv[1]), json.loads(sys.argv[2])
    warnings.simplefilter("ignore")
    adapt_hydra()
    for case_directory, overrides in cases.items():
        partial_directory = Path(f"{case_directory}.partial")
        shutil.rmtree(partial_directory, ignore_errors=True)
        try:
            train_baseline(overrides, partial_directory, config_directory)
        except Exception as error:  # the commit may lack a feature that the case uses
            print(f"The older commit cannot train {' '.join(overrides)}: {error}", file=sys.stderr)
        else:
            partial_directory.rename(case_directory)


if __name__ == "__main__":
    main()
