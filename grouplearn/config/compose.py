"""Composes one condition's config from conf/. The result equals that of `hydra.compose`, but takes far less time.

Hydra selects and orders the files. They are then merged as plain dicts, without the hundred keys of Hydra's `hydra`
node, which take most of its time. A test checks the result against `hydra.compose`.
"""

import copy
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from grouplearn.config.hydra_files import HydraRepository, ResolvedDefaults
from grouplearn.config.ignored_settings import UserSettings, reject_unread_files
from grouplearn.config.locations import CONF_DIRECTORY
from grouplearn.config.overrides import WIDTH_ROSTER_PATTERN, register_roster
from grouplearn.config.parse import build_default_config
from grouplearn.envs.maze_layout import read_layout
from grouplearn.utils.errors import UsageError, build_unknown_name_error
from grouplearn.utils.extras import EXTRA_BY_MODULE, require_module
from grouplearn.utils.formatting import format_override_value

ConfigData = dict[str, Any]
SCHEMA_NAME = "grouplearn_schema"


def _count_maze_cells(layout: object, multiplier: int | float = 1) -> int:
    """Return the cell count of the maze `layout` times `multiplier`. This is the resolver `grouplearn.maze_cells`."""
    return int(multiplier * len("".join(read_layout(str(layout)))))


def _select_if_equal(value: object, expected: object, if_equal: object, otherwise: object) -> object:
    """Return `if_equal` if `value` equals `expected`, else `otherwise`. This is the resolver `grouplearn.match`."""
    return if_equal if value == expected else otherwise


OmegaConf.register_resolver("grouplearn.maze_cells", _count_maze_cells, replace=True)
OmegaConf.register_resolver("grouplearn.match", _select_if_equal, replace=True)
OmegaConf.register_resolver("grouplearn.path", lambda text: str(Path(str(text)).expanduser()), replace=True)
ConfigStore.instance().store(SCHEMA_NAME, build_default_config(), package="_global_")


class _MergedConfig(NamedTuple):
    """The result of merging the config files, before value overrides are applied."""

    data: ConfigData
    choices: dict[str, Any]
    overwrite_errors: dict[str, str]  # an error message for each of the user's keys that a built-in file overwrites


class Composer:
    """Composes configs from the built-in and user config files, caching the files and the merge results.

    An `overrides` parameter maps each dotted key or config group to one value.
    """

    def __init__(self, config_dir: str | None = None, config_name: str = "config") -> None:
        """Use the primary config `config_name`, and search `config_dir`, if it is set, in addition to conf/."""
        self.config_dir, self._config_name = config_dir, config_name.removesuffix(".yaml")
        if config_dir:
            reject_unread_files(config_dir, self._config_name)
            _register_default_setups(config_dir)
        self._repository = HydraRepository(config_dir)
        self.loader = self._repository.loader
        self._file_cache: dict[str, Any] = {}
        self._merge_cache: dict[tuple[str, ...], _MergedConfig] = {}
        self._is_group_cache: dict[str, bool] = {}
        # Filled by env_defaults.py, which must create an environment to find its action space.
        self.spaces_cache: dict[str, Any] = {}  # by environment: see env_defaults.py

    def is_group(self, key: str) -> bool:
        """Return whether `key`, ignoring any `@package` suffix, is a config group."""
        if key not in self._is_group_cache:
            self._is_group_cache[key] = self._repository.is_group(key.partition("@")[0])
        return self._is_group_cache[key]

    def get_group_options(self, group: str) -> list[str]:
        """Return the option names of `group`, or [] if it is not a config group."""
        return self._repository.get_group_options(group) if self._repository.is_group(group) else []

    def get_override_prefix(self, key: str) -> str:
        """Return the prefix that Hydra requires on an override of `key`.

        That is '++' for a value, which may not exist yet, '+' for a group that is not in the defaults list, and
        otherwise ''.
        """
        if not self.is_group(key):
            return "++"
        return "" if key.startswith("hydra/") or key in self.get_group_choices({}) else "+"

    def format_override(self, key: str, value: object) -> str:
        """Return the Hydra override that sets `key` to `value`, with its prefix. A width roster is registered first."""
        value_text = format_override_value(register_roster(value) if key == "roster" else value)
        return f"{self.get_override_prefix(key)}{key}={value_text}"

    def get_group_choices(self, overrides: ConfigData) -> dict[str, Any]:
        """Return the selected option of each config group, after applying `overrides`."""
        return self._get_merged_config(overrides).choices

    def get_hydra_node(self, overrides: ConfigData) -> ConfigData:
        """Return the `hydra` node that the config files selected by `overrides` set."""
        return dict(self._get_merged_config(overrides).data.get("hydra", {}))

    def compose_config(self, overrides: ConfigData) -> ConfigData:
        """Return the composed config for `overrides`, with interpolations resolved and without the `hydra` node.

        Raise UsageError if a built-in file overwrites a setting of a user file.
        """
        for key, message in self._get_merged_config(overrides).overwrite_errors.items():
            if key not in overrides:
                raise UsageError(message)
        return _resolve_interpolations(self._compose_unresolved(overrides))

    def compose_env_node(self, overrides: ConfigData) -> Any:
        """Return the `env` node of the config for `overrides`, resolving the other nodes only if `env` needs them."""
        data = self._compose_unresolved(overrides)
        return (_resolve_interpolations(data) if "${" in str(data.get("env")) else data).get("env")

    def _compose_unresolved(self, overrides: ConfigData) -> ConfigData:
        data = copy.deepcopy(
            {key: node for key, node in self._get_merged_config(overrides).data.items() if key != "hydra"}
        )
        for key, value in overrides.items():
            if key.startswith("setup.") and key.removeprefix("setup.") not in data["setup"]:
                raise build_unknown_name_error("key", key, [f"setup.{name}" for name in data["setup"]])
            if not self.is_group(key):
                _merge_dicts(data, _nest_value(key, copy.deepcopy(value)))
        if data["config_dir"] not in (None, self.config_dir):
            raise UsageError(f"config_dir={data['config_dir']} is not a setting. Give it as --config-dir.")
        if "???" in str(data.get("env")):
            raise UsageError("env=gym needs an environment, as in env.id=Acrobot-v1.")
        return data

    def find_agents_in_files(self, overrides: ConfigData) -> list[str]:
        """Return the names of the agents that have per-agent settings in the config files selected by `overrides`."""
        return list(self._get_merged_config(overrides).data.get("agents") or {})

    def _get_merged_config(self, overrides: ConfigData) -> _MergedConfig:
        """Return the merge of the config files that the config groups in `overrides` select."""
        group_options = {key: value for key, value in overrides.items() if self.is_group(key)}
        for key, value in group_options.items():
            if isinstance(value, int | float):
                raise build_unknown_name_error(key, value, self.get_group_options(key))
        group_overrides = tuple(self.format_override(key, value) for key, value in group_options.items())
        if group_overrides not in self._merge_cache:
            try:
                self._merge_cache[group_overrides] = self._merge_files(
                    self._repository.resolve_defaults(self._config_name, list(group_overrides))
                )
            except MissingConfigException as error:
                raise self._build_missing_config_error(error, group_options) from None
            except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
                raise UsageError(" ".join(str(error).split())) from None
        return self._merge_cache[group_overrides]

    def _merge_files(self, defaults: ResolvedDefaults) -> _MergedConfig:
        """Merge the files of `defaults` in order, and check that the settings of user files take effect."""
        primary_file = Path(self.config_dir or CONF_DIRECTORY, f"{self._config_name}.yaml")
        if not any(path == SCHEMA_NAME for path, _ in defaults.files):
            raise UsageError(f"{primary_file} needs the built-in settings. Start it with `defaults: [config, _self_]`.")
        data: ConfigData = {}
        user_settings, protocol = UserSettings(), None
        for path, package in defaults.files:
            if package.startswith("hydra"):
                continue
            content = _nest_value(package, self._read_file(path))
            if file := self._get_user_file(path):
                user_settings.add_file(file, content)
            _merge_dicts(data, content)
            if path.startswith("protocol/"):
                protocol = data.get("protocol")
        user_settings.validate_keys(data, protocol)
        return _MergedConfig(data, defaults.choices, user_settings.find_overwritten_keys(data, primary_file))

    def _get_user_file(self, path: str) -> Path | None:
        """Return the user file for the config `path`, or None if that config is built in or has no file."""
        if self.config_dir is None or (CONF_DIRECTORY / f"{path}.yaml").exists():
            return None
        file = Path(self.config_dir, f"{path}.yaml")
        return file if file.exists() else None

    def _read_file(self, path: str) -> Any:
        """Return a copy of the config `path`. Raise UsageError if a built-in file shadows a user file."""
        if path not in self._file_cache:
            user_file, built_in_file = (
                Path(directory, f"{path}.yaml") for directory in (self.config_dir or CONF_DIRECTORY, CONF_DIRECTORY)
            )
            is_built_in_name = built_in_file.exists() or WIDTH_ROSTER_PATTERN.fullmatch(path.removeprefix("roster/"))
            if "/" in path and user_file != built_in_file and user_file.exists() and is_built_in_name:
                raise UsageError(
                    f"{user_file} has the name of a built-in file, which Hydra would read instead. Rename it."
                )
            self._file_cache[path] = self._repository.read_config(path)
        return copy.deepcopy(self._file_cache[path])

    def _build_missing_config_error(self, error: MissingConfigException, group_options: ConfigData) -> UsageError:
        """Return the error to show for Hydra's `error`. Raise instead if the config belongs to a missing extra."""
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if group == "setup" and "setup" not in group_options:
            built_in_setups = sorted(file.stem for file in (CONF_DIRECTORY / "setup").glob("*.yaml"))
            label_by_setup = {
                name: re.sub(r"_(code|text|cs_dqn)$", r" + \1", name) for name in [option, *built_in_setups]
            }
            requested_label = label_by_setup.pop(option)
            if not (CONF_DIRECTORY / "env" / f"{requested_label.partition(' ')[0]}.yaml").exists():
                return UsageError(
                    f"Under this protocol, your environment needs setup/{option}.yaml in your config directory. "
                    "Start it with the two lines `# @package _global_` and `defaults: [gym_code, _self_]`, "
                    "and add your settings."
                )
            valid_labels = ", ".join(label_by_setup.values())
            return UsageError(f"There are no settings for env + protocol = {requested_label}. Valid: {valid_labels}.")
        plugin = f"hydra_plugins.hydra_{option.partition('_')[0]}_{group.removeprefix('hydra/')}"
        if plugin in EXTRA_BY_MODULE:
            require_module(plugin)
        return build_unknown_name_error(group or "config", option, self.get_group_options(group))


def _register_default_setups(config_dir: str) -> None:
    """Register the setup of `env=gym` for each environment in `config_dir` that has no setup file."""
    store = ConfigStore.instance()
    store.repo.pop("setup", None)  # an earlier call's entries would shadow files created since
    for env_file in Path(config_dir, "env").glob("*.yaml"):
        name = f"{env_file.stem}_code"
        if (
            not (CONF_DIRECTORY / "env" / env_file.name).exists()
            and not Path(config_dir, "setup", f"{name}.yaml").exists()
        ):
            store.store(name, {"defaults": ["gym_code"]}, group="setup", package="_global_")


def _resolve_interpolations(data: ConfigData) -> ConfigData:
    # Most configs contain only simple ${setup.x} references, and OmegaConf takes 10 ms to resolve any config.
    _resolve_setup_references(data)
    if "${" not in str(data):
        return data
    try:
        return OmegaConf.to_container(OmegaConf.create(data), resolve=True)  # type: ignore[return-value]
    except OmegaConfBaseException as error:
        raise UsageError(str(error).splitlines()[0].rpartition("while resolving interpolation: ")[2]) from None


def _resolve_setup_references(data: ConfigData) -> None:
    """Replace each value of a top-level section of `data` that is exactly `${setup.NAME}`, in place."""
    setup = {f"${{setup.{name}}}": value for name, value in data["setup"].items()}
    for node in data.values():
        if isinstance(node, dict):
            node.update({key: setup.get(value, value) for key, value in node.items() if isinstance(value, str)})


def _nest_value(path: str, value: Any) -> Any:
    """Return `value` nested under the dotted `path`, such as {"a": {"b": value}} for "a.b"."""
    for key in reversed(path.split(".") if path else []):
        value = {key: value}
    return value


def _merge_dicts(target: ConfigData, source: ConfigData) -> None:
    """Recursively merge `source` into `target`, in place."""
    for key, value in source.items():
        if isinstance(value, dict) and isinstance(target.get(key), dict):
            _merge_dicts(target[key], value)
        else:
            target[key] = value
