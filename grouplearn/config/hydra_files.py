"""Uses Hydra's internals to select, order and read config files without composing them.

No other module uses Hydra's internals for this.
"""

from typing import Any, NamedTuple

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from omegaconf import OmegaConf

from grouplearn.config.locations import CONF_DIRECTORY, USER_SCHEME


class ResolvedDefaults(NamedTuple):
    """A fully expanded Hydra defaults list."""

    files: list[tuple[str, str]]  # (config path, package) of each file, in merge order
    choices: dict[str, Any]  # the selected option of each config group


class HydraRepository:
    """Hydra's config repository, with a cache."""

    def __init__(self, config_dir: str | None) -> None:
        """Search conf/ first, then `config_dir` if it is set."""
        setup_globals()
        search_path = create_config_search_path(str(CONF_DIRECTORY))
        if config_dir:
            search_path.append("command-line", f"{USER_SCHEME}://{config_dir}")
        loader = ConfigLoaderImpl(search_path)
        self.loader: ConfigLoader = loader
        self._repository = CachingConfigRepository(loader.repository)
        self._repository.delegate = loader.repository  # its default copy would miss rosters registered later

    def is_group(self, name: str) -> bool:
        """Return whether `name` is a config group."""
        return self._repository.group_exists(name)

    def get_group_options(self, group: str) -> list[str]:
        """Return the option names of the config group `group`."""
        return self._repository.get_group_options(group)

    def resolve_defaults(self, config_name: str, group_overrides: list[str]) -> ResolvedDefaults:
        """Expand the defaults list of the primary config `config_name`, with `group_overrides` such as env=maze."""
        overrides = OverridesParser.create().parse_overrides(group_overrides)
        defaults_list = create_defaults_list(
            self._repository, config_name, overrides, prepend_hydra=True, skip_missing=False
        )
        files = [(entry.config_path, entry.package or "") for entry in defaults_list.defaults if entry.config_path]
        return ResolvedDefaults(files, defaults_list.overrides.known_choices)

    def read_config(self, path: str) -> Any:
        """Return the config at `path`, such as "env/maze", as plain data with unresolved interpolations."""
        loaded = self._repository.load_config(path)
        assert loaded is not None
        return OmegaConf.to_container(loaded.config)
