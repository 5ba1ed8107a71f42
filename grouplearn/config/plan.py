"""Expands a command's overrides into run configs. This module writes no files and trains nothing."""

import itertools
import logging
import math
from collections.abc import Iterable

from grouplearn.config.agent_overrides import build_run_config, find_overridden_agents, get_agent_name
from grouplearn.config.compose import Composer
from grouplearn.config.experiments import apply_cli_overrides, find_experiment_files, read_experiment
from grouplearn.config.identity import compute_condition_id
from grouplearn.config.launcher_config import build_launcher_config, parse_launcher_config
from grouplearn.config.overrides import (
    MAX_CONDITION_COUNT,
    MAX_RUN_COUNT,
    SweepGrid,
    parse_override_values,
    split_overrides,
)
from grouplearn.config.parse import validate_seed
from grouplearn.config.pretrained import PretrainedResolver
from grouplearn.config.validation import find_unused_keys, find_unused_offline_key
from grouplearn.settings import Condition, ExecutionSettings, RunConfig
from grouplearn.utils.errors import UsageError, build_unknown_name_error
from grouplearn.utils.formatting import format_override_value

SINGLE_VALUE_KEYS = ("output_dir", "workers", "dry_run", "reuse")
SWEEP_WIDE_HINT = "apply to the entire sweep. Set them on the command line, or in one config file that it selects."


def build_run_configs(overrides: Iterable[str], composer: Composer | None = None) -> list[RunConfig]:
    """Return the config of each distinct run that the KEY=VALUE strings in `overrides` request.

    `composer` defaults to one that reads only the built-in config files. Each condition is composed once, for all of
    its seeds.
    """
    composer = composer or Composer()
    override_strings = split_overrides(overrides)
    launcher_config = parse_launcher_config(override_strings, composer)
    grids = _build_grids(launcher_config.sweeper_params | override_strings, composer)
    runs: dict[tuple[str, str, str, int], RunConfig] = {}
    first_points: dict[tuple[str, str, str], tuple[str, ...]] = {}  # by identity: the first point that produced it
    redundant_keys: set[str] = set()  # keys for which different values produced the same condition
    executions: set[ExecutionSettings] = set()
    conditions: list[Condition] = []
    overridden_agents: set[str] = set()  # agents that have per-agent settings
    resolver = PretrainedResolver()
    for grid in grids:
        seeds = [validate_seed(seed) for seed in grid.pop("seed", [])]
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            point_strings = tuple(f"{key}={format_override_value(value)}" for key, value in point.items())
            if build_launcher_config(point, composer) != launcher_config:
                raise UsageError(f"{' '.join(point_strings)} changes Hydra's settings, which {SWEEP_WIDE_HINT}")
            config = build_run_config(point, composer, resolver)
            conditions.append(config.condition)
            overridden_agents.update(find_overridden_agents(point, composer))
            executions.add(config.execution)
            identity = compute_condition_id(config.condition), config.execution.backend, config.execution.device
            if first_points.setdefault(identity, point_strings) != point_strings and len(grids) == 1:
                redundant_keys.update(key.partition("=")[0] for key in set(point_strings) - set(first_points[identity]))
            for seed in seeds or [config.seed]:
                run = resolver.resolve_seed_config(config, seed)
                _validate_same_weights(runs.setdefault((*identity, seed), run), run)
    existing_agents = {name for condition in conditions for name in condition.agent_names}
    _validate_agent_names(overridden_agents, existing_agents, override_strings)
    for key in SINGLE_VALUE_KEYS:
        if len(distinct_values := {getattr(execution, key) for execution in executions}) > 1:
            raise UsageError(f"{key} takes one value at a time, not {len(distinct_values)}.")
    if redundant_keys:
        logging.getLogger("grouplearn").warning(
            "Where %s changes nothing, the condition runs once.", " or ".join(sorted(redundant_keys))
        )
    _warn_unused_keys(override_strings.keys() - redundant_keys, conditions)
    return list(runs.values())


def _warn_unused_keys(cli_keys: set[str], conditions: list[Condition]) -> None:
    """Warn about each of `cli_keys` that has no effect on any agent in `conditions`."""
    unused_keys_by_agent = [
        find_unused_keys(settings) for condition in conditions for settings in condition.agent_settings
    ]
    for key in sorted(cli_keys):
        if unused_keys_by_agent and all(key in unused_keys for unused_keys in unused_keys_by_agent):
            logging.getLogger("grouplearn").warning("%s changes nothing under %s.", key, unused_keys_by_agent[0][key])
        elif conditions and all(causes := [find_unused_offline_key(key, condition) for condition in conditions]):
            logging.getLogger("grouplearn").warning("%s changes nothing under %s.", key, causes[0])


def _validate_same_weights(first: RunConfig, second: RunConfig) -> None:
    """Raise UsageError if the runs `first` and `second`, of one condition and seed, load different weights.

    A condition id includes a pretrained agent's condition but not its weights, so the two would share a run directory.
    """
    for name, first_weights in first.saved_weights.items():
        second_weights = second.saved_weights[name]
        if first_weights.digest != second_weights.digest:
            raise UsageError(
                f"agents.{name}.weights: {first_weights.run_dir} and {second_weights.run_dir} are runs of one "
                "condition and seed, with different weights. Use a separate command and output_dir for each."
            )


def _validate_agent_names(
    overridden_agents: set[str], existing_agents: set[str], cli_overrides: dict[str, str]
) -> None:
    """Raise UsageError for a name in `overridden_agents` that is not in `existing_agents`.

    Only warn if the name comes from a file and `cli_overrides` changes the roster that the file was written for.
    """
    is_roster_overridden = any(key.partition(".")[0] == "roster" for key in cli_overrides)
    for name in sorted(overridden_agents - existing_agents):
        if name in map(get_agent_name, cli_overrides) or not is_roster_overridden:
            raise build_unknown_name_error("agent", name, existing_agents)
        logging.getLogger("grouplearn").warning("No condition has the agent %s, so its settings are ignored.", name)


def _build_grids(override_strings: dict[str, str], composer: Composer) -> list[SweepGrid]:
    """Return the grids to sweep: the one in `override_strings`, or those of the experiment that it names."""
    cli_grid = {key: parse_override_values(key, text, composer.loader) for key, text in override_strings.items()}
    if len(cli_grid.get("experiment", [])) > 1:
        raise UsageError(f"experiment takes one value at a time, not {len(cli_grid['experiment'])}.")
    grids = [cli_grid]
    if "experiment" in cli_grid:
        (name,) = cli_grid["experiment"]
        # A user's experiment/ directory is a regular config group, which Hydra composes.
        if name in find_experiment_files(composer.config_dir) or name not in composer.get_group_options("experiment"):
            del cli_grid["experiment"]
            grids = apply_cli_overrides(read_experiment(name, composer.config_dir), cli_grid)
    _validate_grid_keys(grids, composer)
    run_counts = [math.prod(map(len, grid.values())) for grid in grids]
    condition_count = sum(count // len(grid.get("seed", [0])) for count, grid in zip(run_counts, grids, strict=True))
    for noun, count, limit in (
        ("runs", sum(run_counts), MAX_RUN_COUNT),
        ("conditions", condition_count, MAX_CONDITION_COUNT),
    ):
        if count > limit:
            raise UsageError(
                f"This sweep has {count:,} {noun}. The limit is {limit:,}: split it into several commands."
            )
    return grids


def _validate_grid_keys(grids: list[SweepGrid], composer: Composer) -> None:
    for key in {key for grid in grids for key in grid}:
        if key.startswith("hydra"):
            raise UsageError(f"A grid cannot set {key}, since Hydra's settings {SWEEP_WIDE_HINT}")
        if key == "experiment" and not composer.is_group(key):
            raise UsageError("A grid includes another experiment with 'include: NAME', not 'experiment: NAME'.")
