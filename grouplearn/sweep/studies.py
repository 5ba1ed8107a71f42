"""Opens the Optuna study of a search: selects its database, the study to resume and the sampler's seed."""

import math
import shutil
import warnings
from pathlib import Path
from typing import Literal

import optuna
import sqlalchemy
from filelock import FileLock
from hydra_plugins.hydra_optuna_sweeper._impl import create_params_from_overrides
from omegaconf import DictConfig
from optuna.storages import RDBStorage

from grouplearn.config.identity import hash_json
from grouplearn.sweep.tuning import HyperparameterSearch, is_minimizing
from grouplearn.utils.errors import UsageError, build_output_error

DATABASE_NAME = "tuning.db"
STUDY_NAME_PREFIX = "search-"
SEARCH_ID_KEY, COMMAND_COUNT_KEY = "search_id", "command_count"  # user attributes of a study
# These continue a fixed sequence from where the study left it, so their seed must not change.
SEQUENTIAL_SAMPLERS = ("GridSampler", "QMCSampler")


def open_study(search: HyperparameterSearch, arguments: list[str], options: DictConfig) -> optuna.Study:
    """Create or load the study of `search`, whose overrides are `arguments`.

    Sets the storage, the study's name and the sampler's seed in `options`, which is Hydra's `hydra.sweeper`.
    """
    output_directory = search.output_directory
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        # Optuna's creation of the tables is not safe against a second process.
        with FileLock(output_directory / f".{DATABASE_NAME}.lock", fallback_to_soft=False):
            if options.storage is None:
                _upgrade_database(output_directory / DATABASE_NAME)
                options.storage = _build_url(output_directory / DATABASE_NAME)
            study = _select_study(search, arguments, options)
            # A fixed seed would otherwise repeat the trials of an earlier or concurrent command.
            command_count = study.user_attrs.get(COMMAND_COUNT_KEY, len(study.trials))
            study.set_user_attr(COMMAND_COUNT_KEY, command_count + 1)
    except OSError as error:
        raise build_output_error(output_directory, error) from None
    except (sqlalchemy.exc.SQLAlchemyError, RuntimeError) as error:  # Optuna raises RuntimeError for another schema
        location = options.storage or output_directory / DATABASE_NAME
        raise UsageError(f"Cannot open the study database {location}: {str(error).splitlines()[0]}") from None
    options.study_name = study.study_name
    sampler = options.sampler
    if command_count and sampler.get("seed") is not None and not sampler._target_.endswith(SEQUENTIAL_SAMPLERS):
        sampler.seed = int(hash_json([sampler.seed, command_count], 8), 16)
    return study


def get_scored_trials(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    """Return the trials of `study` whose runs all finished."""
    return [trial for trial in study.trials if trial.value is not None and math.isfinite(trial.value)]


def _build_url(database: Path) -> str:
    return sqlalchemy.URL.create("sqlite", database=str(database)).render_as_string()


def _upgrade_database(database: Path) -> None:
    """Migrate a database of an earlier Optuna. A copy is migrated, so that an interruption loses nothing."""
    if not database.exists() or not database.stat().st_size:
        return
    storage = RDBStorage(_build_url(database), skip_compatibility_check=True, skip_table_creation=True)
    is_outdated = storage.get_current_version() in set(storage.get_all_versions()) - {storage.get_head_version()}
    storage.engine.dispose()
    if is_outdated:
        copy = database.with_name(f"{database.name}.partial")
        shutil.copy(database, copy)
        storage = RDBStorage(_build_url(copy), skip_compatibility_check=True, skip_table_creation=True)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about converted distributions
            storage.upgrade()
        storage.engine.dispose()
        copy.replace(database)


def _select_study(search: HyperparameterSearch, arguments: list[str], options: DictConfig) -> optuna.Study:
    """Return the study that `options` names, or else the one with the id of `search`. Create it if necessary."""
    storage = RDBStorage(options.storage)
    direction: Literal["minimize", "maximize"] = "minimize" if is_minimizing(options) else "maximize"
    if options.study_name is not None:
        study = optuna.create_study(
            storage=storage, study_name=options.study_name, direction=direction, load_if_exists=True
        )
        if (stored_direction := study.direction.name.lower()) != direction:
            raise UsageError(f"The study {options.study_name} needs hydra.sweeper.direction={stored_direction}.")
        return study

    search_id = hash_json([search.compute_id(), direction, options.custom_search_space], 10)
    names = [name for name in optuna.get_all_study_names(storage) if name.startswith(STUDY_NAME_PREFIX)]
    studies = [optuna.load_study(study_name=name, storage=storage) for name in names]
    for study in studies:
        if study.user_attrs.get(SEARCH_ID_KEY) == search_id:
            return study
    # The studies of 0.3.1 have no id.
    candidates = [study for study in studies if not study.user_attrs and study.direction.name.lower() == direction]
    resumable_names = (study.study_name for study in candidates if _can_resume_study(study, search, arguments))
    name = next(resumable_names, STUDY_NAME_PREFIX + search_id)
    study = optuna.create_study(storage=storage, study_name=name, direction=direction, load_if_exists=True)
    study.set_user_attr(SEARCH_ID_KEY, search_id)
    return study


def _can_resume_study(study: optuna.Study, search: HyperparameterSearch, arguments: list[str]) -> bool:
    """Return whether `study` has the parameters of `search`, whose stored runs give each of its scores."""
    if not (trials := get_scored_trials(study)):
        return False
    stored, requested = trials[0].distributions, create_params_from_overrides(arguments)[0]
    try:
        for name in stored.keys() | requested.keys():
            optuna.distributions.check_distribution_compatibility(stored[name], requested[name])
    except (KeyError, ValueError):
        return False
    return all(search.find_stored_score(trial.params) == trial.value for trial in trials)
