"""Reads experiments, which are lists of grids in sweeps/, and applies command-line overrides to them."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from grouplearn.config.locations import SWEEPS_DIRECTORY
from grouplearn.config.overrides import SweepGrid, parse_override_values
from grouplearn.config.yaml_files import read_yaml_text
from grouplearn.utils.errors import UsageError, build_unknown_name_error

DEFAULT_SEEDS = list(range(10))


def find_experiment_files(config_dir: str | None = None) -> dict[str, Path]:
    """Return the file of each built-in experiment and of each one in `config_dir`, by name.

    Raise UsageError if two have the same name.
    """
    files = {path.stem: path for path in sorted(SWEEPS_DIRECTORY.glob("*.yaml"))}
    for path in sorted(Path(config_dir, "sweeps").glob("*.y*ml")) if config_dir else []:
        if files.setdefault(path.stem, path) != path:
            raise UsageError(f"{path} has the name of another experiment. Rename it.")
    for path in Path(config_dir, "experiment").glob("*.yaml") if config_dir else []:
        if path.stem in files:
            raise UsageError(f"{path} has the name of the experiment {files[path.stem]}. Rename it.")
    return files


def read_experiment(
    name: object, config_dir: str | None = None, include_chain: tuple[str, ...] = ()
) -> list[SweepGrid]:
    """Return the grids of the experiment `name`, which is built in or in `config_dir`, with includes expanded.

    `include_chain` lists the experiments that include this one, to detect cycles. A grid without `seed` gets
    DEFAULT_SEEDS.
    """
    files = find_experiment_files(config_dir)
    if str(name) not in files:
        raise build_unknown_name_error("experiment", name, files)
    path = files[str(name)]
    if str(name) in include_chain:
        raise UsageError(f"{path} includes itself.")
    try:
        entries = OmegaConf.to_container(OmegaConf.create(read_yaml_text(path)))
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise UsageError(f"Cannot read {path}: {' '.join(str(error).split())}") from None
    if not (isinstance(entries, list) and entries and all(isinstance(entry, dict) for entry in entries)):
        raise UsageError(f"{path} must be a list of grids, each starting as in '- roster: [a16, a64_a16]'.")
    grids: list[SweepGrid] = []
    for entry in entries:
        included_grids = (
            read_experiment(entry.pop("include"), config_dir, (*include_chain, str(name)))
            if "include" in entry
            else [{}]
        )
        if isinstance(entry.get("seed"), str):
            entry["seed"] = parse_override_values("seed", entry["seed"])
        if (variants := entry.get("eval.env_overrides")) == [] or (
            isinstance(variants, list) and isinstance(variants[0], dict)
        ):
            entry["eval.env_overrides"] = [variants]  # one list of variants, not several values to sweep
        entry_grid = {str(key): values if isinstance(values, list) else [values] for key, values in entry.items()}
        if empty_keys := [key for key, values in entry_grid.items() if not values]:
            raise UsageError(f"{path}: {empty_keys[0]} has no values.")
        grids += [{"seed": DEFAULT_SEEDS} | grid | entry_grid for grid in included_grids]
    return grids


def apply_cli_overrides(grids: list[SweepGrid], cli_grid: SweepGrid) -> list[SweepGrid]:
    """Return an experiment's `grids` with the command-line values in `cli_grid` applied.

    A value that some grid lists acts as a filter on the grids that have its key. Any other value, and any seed,
    replaces the grids' values. Raise UsageError if no condition remains.
    """
    values_by_key = {key: [value for grid in grids for value in grid.get(key, [])] for key in cli_grid if key != "seed"}

    def select_values(grid: SweepGrid, key: str) -> list[Any]:
        if key == "seed" or key not in grid:
            return list(cli_grid[key])
        return [value for value in cli_grid[key] if value in grid[key] or value not in values_by_key[key]]

    updated_grids = [grid | {key: select_values(grid, key) for key in cli_grid} for grid in grids]
    nonempty_grids = [grid for grid in updated_grids if all(grid.values())]
    if not nonempty_grids:
        filters = " with ".join(
            f"{key}={','.join(map(str, cli_grid[key]))}" for key, values in values_by_key.items() if values
        )
        raise UsageError(f"No condition of this experiment has {filters}.")
    return nonempty_grids
