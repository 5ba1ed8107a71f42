"""Validates a hyperparameter search by a sweeper such as Optuna, and runs its trials."""

import itertools
import math
import statistics
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from grouplearn.config.agent_overrides import build_run_config
from grouplearn.config.compose import Composer
from grouplearn.config.identity import compute_condition_id, hash_json
from grouplearn.config.overrides import is_interval, parse_override_values, parse_search_values
from grouplearn.config.plan import build_run_configs
from grouplearn.config.pretrained import PretrainedResolver
from grouplearn.plugins import file_tracking
from grouplearn.settings import TEAM_NAME, RunConfig
from grouplearn.store import integrity
from grouplearn.sweep import hardware
from grouplearn.sweep.resources import ResourceEstimator
from grouplearn.sweep.run_planner import plan_runs
from grouplearn.sweep.runner import run_sweep
from grouplearn.utils.errors import OutputError, SweepError, UsageError, build_unknown_name_error
from grouplearn.utils.formatting import format_override_value

MAX_CORNER_COUNT = 32
MAX_IDENTIFYING_POINTS = 256


class HyperparameterSearch:
    """The search space and the fixed settings of a search. A point maps each searched key to one value."""

    def __init__(self, overrides: dict[str, str], composer: Composer) -> None:
        """Validate `overrides`, the command's value strings by key, with better messages than Hydra's.

        `composer` composes the config of each point.
        """
        if not overrides.get("seed", "0").isdigit():
            raise UsageError(
                "A tuning sweeper cannot search over seed. Set seed to the first seed, and trial.seeds to the count."
            )
        self.overrides, self._composer, self._resource_estimator = (
            dict(overrides),
            composer,
            ResourceEstimator(is_local=False),
        )
        self.space = {key: values for key, text in overrides.items() if (values := parse_search_values(key, text))}
        self._point, self._config = self._find_valid_point()
        if self._config.execution.dry_run:
            raise UsageError("dry_run=true cannot list a tuning sweep, whose trials depend on earlier scores.")
        _get_tuned_agent(self._config)
        self._resource_estimator.estimate_resources(self._config).env.check_in_subprocesses()
        for key in filter(composer.is_group, self.space):
            for option in self.space[key]:  # rejects an unknown option, and registers a roster such as a8 with Hydra
                composer.get_group_choices(self._point | {key: option})
        for key in self.space:
            if is_interval(key, overrides[key]) and self._is_integer_setting(key):
                self.overrides[key] = f"int({overrides[key]})"  # Hydra reads the bounds of an interval as floats

    @property
    def output_directory(self) -> Path:
        """The absolute path of `output_dir`."""
        return Path(self._config.execution.output_dir).expanduser().absolute()

    def _build_config(self, point: dict[str, Any]) -> RunConfig:
        """Return the config of the first seed at `point`. Raise UsageError if its settings are invalid."""
        overrides = self.overrides | {key: format_override_value(value) for key, value in point.items()}
        config = build_run_configs([f"{key}={text}" for key, text in overrides.items()], self._composer)[0]
        self._resource_estimator.estimate_resources(config)
        return config

    def _try_build_config(self, changes: dict[str, Any]) -> RunConfig | None:
        """Return the config at the valid point with `changes`, or None if its settings are rejected."""
        try:
            return self._build_config(self._point | changes)
        except UsageError:
            return None

    def _is_integer_setting(self, key: str) -> bool:
        """Return whether the interval of `key` has integer bounds, and validation rejects fractional values."""
        low, high = self.space[key]
        if not (isinstance(low, float) and low.is_integer() and high.is_integer()):
            return False
        try:
            self._build_config(self._point | {key: low + 0.5})
        except UsageError as error:
            return "valid integer" in str(error)
        return False

    def _find_valid_point(self) -> tuple[dict[str, Any], RunConfig]:
        """Return a corner of the search space whose settings are valid, and its config.

        Some corners may be invalid, such as one with `replay.warmup` above `replay.capacity`.
        """
        errors = []
        upper_corner = tuple(values[-1] for values in self.space.values())
        for values in (*itertools.islice(itertools.product(*self.space.values()), MAX_CORNER_COUNT), upper_corner):
            point = dict(zip(self.space, values, strict=True))
            try:
                return point, self._build_config(point)
            except UsageError as error:
                errors.append(error)
        raise errors[0]

    def _list_identifying_configs(self) -> list[RunConfig]:
        """Return a config for each combination of non-numeric choices, which bring their own code and settings."""
        choices = {key: values for key, values in self.space.items() if {*map(type, values)} - {int, float}}
        combinations = itertools.islice(itertools.product(*choices.values()), MAX_IDENTIFYING_POINTS)
        points = [dict(zip(choices, values, strict=True)) for values in combinations]
        points += [{key: value} for key, values in choices.items() for value in values]
        return [self._config, *filter(None, map(self._try_build_config, points))]

    def compute_id(self) -> str:
        """Return a hash of all that the trials' scores depend on: search space, settings, seeds, code and data."""
        dependencies = [
            (
                compute_condition_id(config.condition),
                self._resource_estimator.estimate_resources(config).code.fingerprint,
                self._hash_data_files(config),
                [source.digest for source in config.saved_weights.values()],
            )
            for config in self._list_identifying_configs()
        ]
        space = {key: self.overrides[key] for key in self.space}
        return hash_json([space, dependencies, self._config.seed, asdict(self._config.execution.trial)], 10)

    def _hash_data_files(self, config: RunConfig) -> dict[str, str]:
        """Return the digests of the data files that options of `config` name, or that its checks read."""
        files = self._resource_estimator.estimate_resources(config).code.files.values()
        return file_tracking.InputTracker(config.condition, files, config.execution.config_dir).compute_digests()

    def count_max_parallel_trials(self) -> int:
        """Return how many trials fit in this machine's memory at once, each with its pool of workers."""
        corners = [{key: values[index] for key, values in self.space.items()} for index in (0, -1)]
        configs = [*self._list_identifying_configs(), *filter(None, map(self._try_build_config, corners))]
        execution = self._config.execution
        worker_limit = hardware.count_cpus() if execution.workers is None else max(1, execution.workers)
        run_bytes = max(self._resource_estimator.estimate_resources(config).memory_bytes for config in configs)
        return max(1, hardware.get_available_memory() // (run_bytes * min(execution.trial.seeds, worker_limit)))

    def find_stored_score(self, params: dict[str, Any]) -> float | None:
        """Return the score of the trial with Optuna's `params`, if this search would find all of its runs finished."""
        point = {
            name.lstrip("+"): parse_override_values(name.lstrip("+"), str(value))[0] for name, value in params.items()
        }
        if point.keys() != self.space.keys() or (config := self._try_build_config(point)) is None:
            return None
        resolver = PretrainedResolver()
        configs = [
            resolver.resolve_seed_config(config, config.seed + offset) for offset in range(config.execution.trial.seeds)
        ]
        (condition,) = plan_runs(
            self.output_directory, [(configs, self._resource_estimator.estimate_resources(config))]
        )
        if any(run.status != "finished" for run in condition.runs):
            return None
        return _compute_mean_score(config, [run.job.run_directory for run in condition.runs])


def _get_tuned_agent(config: RunConfig) -> str:
    """Return the name of the agent whose score the search optimizes: by default the team, if there is one."""
    agents = config.condition.scored_names
    if config.execution.trial.agent is None and config.condition.is_simultaneous:
        return TEAM_NAME
    if config.execution.trial.agent is None and len(agents) > 1:
        raise UsageError(f"Select the agent whose score to tune: trial.agent={' or '.join(agents)}.")
    if (agent := config.execution.trial.agent or agents[0]) not in agents:
        raise build_unknown_name_error("trial.agent", agent, agents)
    return agent


def _compute_mean_score(config: RunConfig, run_directories: list[Path]) -> float:
    index = config.condition.scored_names.index(_get_tuned_agent(config))
    results = [integrity.read_result(directory, verify=False) for directory in run_directories]
    return statistics.fmean(result["agents"][index]["score"] for result in results if result)


def is_minimizing(sweeper_config: DictConfig) -> bool:
    """Return whether `sweeper_config`, Hydra's `hydra.sweeper`, searches for the lowest score."""
    return str(sweeper_config.get("direction")).endswith("minimize")


def run_trial(settings: dict[str, Any], first_seed: int, composer: Composer, minimize: bool = False) -> float:
    """Train one trial, and return the tuned agent's mean score over `trial.seeds` seeds from `first_seed`.

    A single seed's score is mostly noise. `composer` composes the config from `settings`. A trial that is rejected or
    fails scores the worst value: infinity if `minimize`, and otherwise minus infinity.
    """
    try:
        resolver = PretrainedResolver()
        config = build_run_config(settings, composer, resolver)
        agent, seed_count = _get_tuned_agent(config), config.execution.trial.seeds
        run_directories = run_sweep(
            [resolver.resolve_seed_config(config, first_seed + offset) for offset in range(seed_count)], quiet=True
        )
    except OutputError:
        raise
    except (UsageError, SweepError) as error:  # invalid settings or a diverged run do not end the search
        print(f"This trial counts as the worst. {error}", file=sys.stderr)
        return math.inf if minimize else -math.inf
    score = _compute_mean_score(config, run_directories)
    print(f"{agent}: mean score {score:.1f} over {len(run_directories)} seeds")
    return score
