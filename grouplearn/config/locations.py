"""The locations of the built-in config files."""

from pathlib import Path

import yaml

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# conf/ and sweeps/ are inside the package in a wheel, and beside it in a checkout.
_DATA_DIRECTORY = _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "conf").is_dir() else _PACKAGE_DIRECTORY.parent
CONF_DIRECTORY, SWEEPS_DIRECTORY = _DATA_DIRECTORY / "conf", _DATA_DIRECTORY / "sweeps"
PRIMARY_CONFIG = yaml.safe_load((CONF_DIRECTORY / "config.yaml").read_bytes())
USER_SCHEME = "grouplearn"  # URL scheme of the Hydra config source that reads the user's config directory
