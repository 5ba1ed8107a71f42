"""The default sweeper of grouplearn."""

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class GridSweeper(Sweeper):
    """Expands grids, removes duplicate runs, and launches no job for a finished run."""

    def __init__(self, params: object = None) -> None:
        """Ignore `params`. Planning reads them from the config files, as it does without Hydra."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        """Create the launcher that `config` selects, for `task_function` in `hydra_context`, unless it is `basic`."""
        self.config, self.hydra_context, self.launcher = config, hydra_context, None
        if config.hydra.runtime.choices["hydra/launcher"] != "basic":
            plugins = Plugins.instance()
            self.launcher = plugins.instantiate_launcher(
                hydra_context=hydra_context, task_function=task_function, config=config
            )

    def sweep(self, arguments: list[str]) -> None:
        """Train the unfinished runs that the overrides in `arguments` select."""
        from grouplearn.cli.launch import build_composer, run_sweep_with_launcher

        assert self.config is not None
        run_sweep_with_launcher(
            self.launcher, arguments, build_composer(self.config, self.config.hydra.job.config_name)
        )
