"""Reads the user's config directory for Hydra."""

from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf


class UserConfigSource(file_config_source.FileConfigSource):
    """A file config source that, unlike Hydra's, finds a `# @package` line after other content."""

    @staticmethod
    def scheme() -> str:
        """Return the URL scheme that selects this source in `hydra.searchpath`."""
        return "grouplearn"

    def load_config(self, config_path: str) -> ConfigResult:
        """Read the YAML file at `config_path`, relative to the config directory. Raise ValueError if it is invalid."""
        import yaml

        from grouplearn.config.yaml_files import find_package, read_yaml_text

        file = Path(self.path, self._normalize_file_name(config_path))
        try:
            text = read_yaml_text(file)
            config = OmegaConf.create(text)
        except yaml.YAMLError as error:
            raise ValueError(f"Cannot read {file}: {error}") from None
        if not OmegaConf.is_dict(config):
            raise ValueError(f"{file} must hold `key: value` settings. A list of grids belongs in sweeps/.")
        return ConfigResult(self.provider, self.full_path(), config, {"package": find_package(text, file)})
