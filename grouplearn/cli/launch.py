"""Starts a command's sweep: in the built-in pool, or through a Hydra launcher or sweeper."""

import copy
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote, unquote

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig, OmegaConf

from grouplearn.config.agent_overrides import build_run_config
from grouplearn.config.compose import Composer
from grouplearn.config.env_defaults import select_env_config_groups
from grouplearn.config.experiments import find_experiment_files
from grouplearn.config.launcher_config import LauncherConfig, parse_launcher_config
from grouplearn.config.locations import CONF_DIRECTORY, USER_SCHEME
from grouplearn.config.overrides import (
    expand_roster_names,
    is_interval,
    is_sweepable_path_key,
    parse_override_values,
    register_roster,
    split_overrides,
)
from grouplearn.config.parse import SECTIONS
from grouplearn.config.plan import build_run_configs
from grouplearn.config.pretrained import PretrainedResolver
from grouplearn.plugins.registry import resolve_config_directory
from grouplearn.sweep import cluster, tuning
from grouplearn.sweep.runner import run_sweep
from grouplearn.utils.command_line import handle_cli_errors
from grouplearn.utils.errors import SweepError, UsageError
from grouplearn.utils.formatting import format_override_value
from grouplearn.worker.job import JobOutcome

GRID_SWEEPERS = ("grouplearn", "basic")
MAX_REQUEUE_COUNT = 1000
LOCAL_TIMEOUT_MINUTES = 365 * 24 * 60
LAUNCHER_KEY_PREFIXES = ("hydra.launcher.", "hydra.job.", "hydra.sweep.")
PRIMARY_PREFIX = "grouplearn_primary_"
SEARCH_SWEEPER = "hydra_plugins.grouplearn_sweeper.search.SearchSweeper"


def launch_sweep(overrides: list[str], config_dir: str | Path | None, config_name: str, hydra_flags: list[str]) -> None:
    """Run the sweep of the command-line `overrides`, through Hydra only if it needs a launcher, sweeper or flag.

    `config_dir` is the user's config directory, `config_name` names the primary config, and `hydra_flags` are flags
    such as `--cfg` to pass to Hydra.
    """
    composer = Composer(resolve_config_directory(config_dir), config_name)
    command_values = split_overrides(overrides)
    launcher_config = parse_launcher_config(command_values, composer)
    hydra_keys = {key for key in command_values if key.startswith("hydra")} | launcher_config.user_keys
    if not hydra_flags:
        _validate_hydra_keys(hydra_keys, launcher_config)
        if (launcher_config.launcher, launcher_config.sweeper) == ("basic", "grouplearn") and not hydra_keys:
            run_sweep(build_run_configs(overrides, composer))
            return

    is_grid_experiment = command_values.get("experiment") in find_experiment_files(composer.config_dir)
    if is_grid_experiment and (launcher_config.sweeper != "grouplearn" or hydra_flags):
        raise UsageError("+experiment is many conditions, so it accepts no other sweeper and no flag such as --cfg.")
    # Validate the overrides before Hydra does, for better error messages.
    sweep_values = {
        key: text
        for key, text in (launcher_config.sweeper_params | command_values).items()
        if not key.startswith("hydra")
    }
    hydra_overrides = [override for override in overrides if override.lstrip("+").startswith("hydra")]
    defaults = _get_hydra_defaults(launcher_config)
    if launcher_config.sweeper in GRID_SWEEPERS:
        build_run_configs([f"{key}={text}" for key, text in sweep_values.items()], composer)
        hydra_overrides += [
            _format_hydra_override(key, text, composer) for key, text in command_values.items() if key in sweep_values
        ]
    else:
        search = tuning.HyperparameterSearch(sweep_values, composer)
        # Pass the config files' `hydra.sweeper.params` as overrides, so that the command line's values replace them.
        visible_values = {
            key: text for key, text in search.overrides.items() if key in command_values or not hydra_flags
        }
        hydra_overrides += [
            _format_hydra_override(key, text, composer, key not in command_values)
            for key, text in visible_values.items()
        ]
        hydra_overrides += [] if hydra_flags else ["hydra.sweeper.params=null"]
    if hydra_flags:  # so that --cfg shows what planning would choose
        first_values = {
            key: parse_override_values(key, text, composer.loader)[0]
            for key, text in sweep_values.items()
            if not is_interval(key, text)
        }
        hydra_overrides += [
            composer.format_override(group, option)
            for group, option in select_env_config_groups(first_values, composer).items()
        ]
    hydra_overrides += [
        f"{key}={format_override_value(value)}" for key, value in defaults.items() if key not in hydra_keys
    ]
    if composer.config_dir:
        search_path = format_override_value([f"{USER_SCHEME}://{composer.config_dir}"])
        hydra_overrides += [
            f"hydra.searchpath={search_path}",
            f"config_dir={format_override_value(composer.config_dir)}",
        ]
    # Hydra looks for the primary config before it reads hydra.searchpath, but not for one that it includes.
    primary_name = PRIMARY_PREFIX + quote(config_name, safe="")
    ConfigStore.instance().store(primary_name, {"defaults": [f"{config_name}@_global_", "_self_"]}, replace=True)
    sys.argv[1:] = [f"--config-name={primary_name}", *(hydra_flags or ["--multirun"]), *hydra_overrides]
    hydra.main(str(CONF_DIRECTORY), primary_name)(run_hydra_job)()


def build_composer(cfg: DictConfig, primary_name: str) -> Composer:
    """Return the composer of the command that gave Hydra `primary_name`, from which it composed `cfg`."""
    return Composer(cfg.config_dir, unquote(primary_name.removeprefix(PRIMARY_PREFIX)))


def _validate_hydra_keys(keys: set[str], launcher_config: LauncherConfig) -> None:
    """Reject those of Hydra's `keys` that would have no effect."""
    for key in sorted(keys):
        if key.startswith("hydra.sweeper.params"):
            raise UsageError(
                "hydra.sweeper.params is for config files. On the command line, write keys as in seed=0,1."
            )
        if key.startswith("hydra.run."):
            raise UsageError(f"{key} has no effect. Runs are stored in output_dir.")
        if launcher_config.sweeper == "grouplearn" and key.startswith("hydra.sweeper."):
            raise UsageError(f"{key} has no effect without a sweeper. Choose one, as in hydra/sweeper=optuna.")
        if (launcher_config.launcher, launcher_config.sweeper) == ("basic", "grouplearn") and key.startswith(
            LAUNCHER_KEY_PREFIXES
        ):
            raise UsageError(f"{key} does nothing without a launcher. Choose one, as in hydra/launcher=joblib.")


def _get_hydra_defaults(launcher_config: LauncherConfig) -> dict[str, object]:
    """Return the overrides of Hydra's settings that apply unless the user sets the same key."""
    defaults: dict[str, object] = {}
    if launcher_config.sweeper == "grouplearn":
        defaults["hydra/sweeper"] = "grouplearn"
    if launcher_config.job_logging == "default":  # which writes a log file for each job
        defaults["hydra/job_logging"] = "stdout"
    if launcher_config.launcher == "submitit_slurm":
        defaults["hydra.launcher.max_num_timeout"] = MAX_REQUEUE_COUNT
    if launcher_config.launcher == "submitit_local":  # which requeues only three times
        defaults["hydra.launcher.timeout_min"] = LOCAL_TIMEOUT_MINUTES
    if launcher_config.sweeper == "optuna":
        defaults["hydra.sweeper._target_"] = SEARCH_SWEEPER
        defaults["hydra.sweeper.direction"] = "maximize"
    return defaults


def _format_hydra_override(key: str, text: str, composer: Composer, from_file: bool = False) -> str:
    """Format `key` and its value `text` for stock Hydra: with paths quoted, and a '+' if its config may lack `key`.

    `from_file` means that the key comes from `hydra.sweeper.params` in a config file.
    """
    if key in ("output_dir", "roster") or is_sweepable_path_key(key):
        values = parse_override_values(key, text, composer.loader)
        text = ",".join(format_override_value(register_roster(value) if key == "roster" else value) for value in values)
    # A study names its parameters as Hydra received them, and those of a config file have no prefix.
    omits_prefix = from_file and key.partition(".")[0] in SECTIONS
    return f"{'' if omits_prefix else composer.get_override_prefix(key)}{key}={text}"


def run_sweep_with_launcher(launcher: Launcher | None, overrides: list[str], composer: Composer) -> None:
    """Run the sweep of `overrides`, composed by `composer`, on behalf of `GridSweeper`.

    Only unfinished runs are submitted to `launcher`. If it is None, they train in the built-in pool.
    """
    with handle_cli_errors("Run the same command again to resume."):
        configs = build_run_configs(map(expand_roster_names, overrides), composer)
        run_sweep(configs, functools.partial(cluster.submit_jobs, launcher, composer) if launcher else None)


def run_search(config: DictConfig, arguments: list[str], run_trials: Callable[[DictConfig], None]) -> None:
    """Open the study for Hydra's `config` and `arguments`, and call `run_trials` with the Optuna sweeper's options."""
    from grouplearn.sweep import studies  # imports Optuna

    with handle_cli_errors("Run the same command again to add trials."):
        overrides = split_overrides(map(expand_roster_names, arguments))
        search = tuning.HyperparameterSearch(overrides, build_composer(config, config.hydra.job.config_name))
        options = copy.deepcopy(config.hydra.sweeper)
        OmegaConf.set_readonly(options, False)
        if config.hydra.runtime.choices["hydra/launcher"] in ("joblib", "submitit_local"):
            options.n_jobs = min(options.n_jobs, search.count_max_parallel_trials())
        study = studies.open_study(search, arguments, options)
        run_trials(options)
        if not studies.get_scored_trials(study):
            raise SweepError("No trial of this search succeeded: each had rejected settings or a failed run.")


def run_hydra_job(cfg: DictConfig) -> list[JobOutcome] | float | None:
    """Run the Hydra job with config `cfg`. This is Hydra's task function.

    Returns the outcomes of a launcher's batch, the score of a search's trial, or None for one run of Hydra's basic
    sweeper.
    """
    hydra_config = HydraConfig.get()
    composer = build_composer(cfg, str(hydra_config.job.config_name))
    if cluster.BATCH_KEY in cfg:
        return cluster.train_batch(cfg[cluster.BATCH_KEY], composer)
    overrides = split_overrides(map(expand_roster_names, hydra_config.overrides.task))
    settings = {key: parse_override_values(key, text)[0] for key, text in overrides.items() if key != "seed"}
    if hydra_config.runtime.choices["hydra/sweeper"] not in GRID_SWEEPERS:
        with handle_cli_errors():
            return tuning.run_trial(settings, cfg.seed, composer, tuning.is_minimizing(hydra_config.sweeper))
    resolver = PretrainedResolver()
    config = resolver.resolve_seed_config(build_run_config(settings | {"workers": 0}, composer, resolver), cfg.seed)
    run_sweep([config], quiet=True)
    return None
