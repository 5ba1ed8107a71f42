"""The Python API for planning sweeps, training them and creating their environments."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grouplearn.config import plan as planning
from grouplearn.config.compose import Composer
from grouplearn.config.launcher_config import parse_launcher_config
from grouplearn.config.overrides import split_overrides
from grouplearn.plugins.registry import resolve_config_directory
from grouplearn.settings import RunConfig
from grouplearn.sweep.runner import run_sweep
from grouplearn.training.factory import build_env_factory
from grouplearn.training.plugin_state import clear_static_state
from grouplearn.utils.errors import UsageError
from grouplearn.utils.seeding import preserve_global_rngs
from grouplearn.worker.fingerprint import record_loaded_modules

if TYPE_CHECKING:
    import pandas as pd


def plan(overrides: Iterable[str] = (), config_dir: str | Path | None = None) -> list[RunConfig]:
    """Return the config of every run that `overrides` select, without training or writing anything.

    Args:
        overrides: Overrides as on the command line, such as `["roster=a64_a16", "seed=range(10)"]`.
        config_dir: The directory with the user's config files and plug-in modules, as for `--config-dir`.

    Returns:
        One `RunConfig` for each condition and seed.

    Raises:
        UsageError: An override or a config file is invalid, or an override sets a `hydra` key.
    """
    return planning.build_run_configs(*_prepare_planning(overrides, config_dir))


def run(overrides: Iterable[str] = (), config_dir: str | Path | None = None) -> "pd.DataFrame":
    """Train the runs that `overrides` select, as `python -m grouplearn` does, and return their results.

    Finished runs are skipped, and interrupted runs are resumed. The caller's global random generators are preserved.

    Args:
        overrides: Overrides as on the command line, such as `["roster=a64_a16", "seed=range(10)"]`.
        config_dir: The directory with the user's config files and plug-in modules, as for `--config-dir`.

    Returns:
        The rows of `load_results` for these runs, one for each run and agent. With `dry_run=true`, it is empty.

    Raises:
        UsageError: An override, a config file or a plug-in is invalid, a Hydra launcher or sweeper is selected, a run
            does not fit in memory, or the output directory cannot be written.
        SweepError: Some runs failed. The other runs finish first. With `workers=0`, an error in the user's code is
            raised as it is, and stops the sweep.
    """
    overrides, composer = _prepare_planning(overrides, config_dir)
    launcher_config = parse_launcher_config(split_overrides(overrides), composer)
    if (launcher_config.launcher, launcher_config.sweeper) != ("basic", "grouplearn"):
        raise UsageError(
            f"A config file selects hydra/launcher={launcher_config.launcher} and "
            f"hydra/sweeper={launcher_config.sweeper}, which work from the command line only: python -m grouplearn ..."
        )
    clear_static_state()
    with preserve_global_rngs():  # with workers=0, training seeds them
        run_directories = run_sweep(planning.build_run_configs(overrides, composer))
    from grouplearn.store.dataframes import build_results_frame
    from grouplearn.store.stored_run import StoredRun

    return build_results_frame([StoredRun.read(directory, verify=False) for directory in run_directories])


def make_env(
    overrides: Iterable[str] = (), config_dir: str | Path | None = None, render_mode: str | None = None
) -> Any:
    """Create the Gymnasium environment that `overrides` select, with the wrappers that training uses.

    Args:
        overrides: Overrides as on the command line, such as `["env=gym", "env.id=Acrobot-v1"]`.
        config_dir: The directory with the user's config files and plug-in modules, as for `--config-dir`.
        render_mode: Gymnasium's render mode, such as `"rgb_array"`.

    Returns:
        A new environment, which the caller resets and closes. With `env=pettingzoo`, it is a PettingZoo `ParallelEnv`.

    Raises:
        UsageError: An override or a config file is invalid, or `overrides` select more than one environment.
    """
    first, *others = plan(overrides, config_dir)
    if any(other.condition.env != first.condition.env for other in others):
        raise UsageError("These overrides select several environments, but make_env returns only one.")
    env_factory = build_env_factory(first.condition.env, first.seed)
    env_factory.should_isolate_rngs = True
    env: Any = env_factory.make_env(render_mode=render_mode)
    if first.condition.is_simultaneous:
        from grouplearn.envs.multi_agent.wrappers import ConvertedParallelEnv

        return ConvertedParallelEnv(env)
    return env


def _prepare_planning(overrides: Iterable[str], config_dir: str | Path | None) -> tuple[list[str], Composer]:
    """Validate `overrides`, and return them as a list, with the composer for `config_dir`."""
    if isinstance(overrides, str):
        raise UsageError(f"Pass overrides as a list, as in {overrides.split()}.")
    overrides = [override for override in overrides if override not in ("-m", "--multirun")]
    if invalid := [override for override in overrides if not isinstance(override, str)]:
        raise UsageError(f"An override must be a string, such as 'seed=1', not {invalid[0]!r}.")
    if hydra_keys := [key for key in split_overrides(overrides) if key.startswith(("hydra/", "hydra."))]:
        raise UsageError(f"{hydra_keys[0]} works from the command line only: python -m grouplearn ...")
    record_loaded_modules()  # before any plug-in is imported
    return overrides, Composer(resolve_config_directory(config_dir))
