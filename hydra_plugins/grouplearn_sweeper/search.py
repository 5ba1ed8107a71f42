"""Runs Hydra's Optuna sweeper, an optional dependency that is imported lazily, on the study that grouplearn selects."""

from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class SearchSweeper(Sweeper):
    """Wraps `OptunaSweeper`, to validate the search and open its study first."""

    def __init__(self, **options: object) -> None:
        """Ignore `options`. They are read from the config instead, once the study is known."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        """Store `hydra_context`, `task_function` and `config` for `sweep`."""
        self.config, self.hydra_context, self._task_function = config, hydra_context, task_function

    def sweep(self, arguments: list[str]) -> None:
        """Run the trials of the search that the overrides in `arguments` describe."""
        from hydra_plugins.hydra_optuna_sweeper.optuna_sweeper import OptunaSweeper

        from grouplearn.cli.launch import run_search

        config, hydra_context = self.config, self.hydra_context
        assert config is not None and hydra_context is not None

        def run_trials(options: DictConfig) -> None:
            sweeper = OptunaSweeper(**{str(key): options[key] for key in options if key != "_target_"})
            sweeper.setup(hydra_context=hydra_context, task_function=self._task_function, config=config)
            sweeper.sweep(arguments)

        run_search(config, arguments, run_trials)
