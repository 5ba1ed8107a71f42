"""Determines a sweep's Hydra launcher and sweeper from the command line and the user's config files."""

from dataclasses import dataclass
from typing import Any

from grouplearn.config.compose import Composer
from grouplearn.config.locations import PRIMARY_CONFIG
from grouplearn.config.overrides import parse_override_values, split_overrides
from grouplearn.state import flatten_dict
from grouplearn.utils.formatting import format_override_value

SWEEPER_PARAMS_PREFIX = "hydra.sweeper.params."
BUILT_IN_SETTINGS = flatten_dict(PRIMARY_CONFIG["hydra"], "hydra")


@dataclass(frozen=True)
class LauncherConfig:
    """The selected options of Hydra's config groups, and Hydra's settings. They apply to an entire sweep."""

    launcher: str
    sweeper: str
    job_logging: str
    hydra_settings: dict[str, Any]  # the `hydra` node of the config files, by dotted key

    @property
    def sweeper_params(self) -> dict[str, str]:
        """The `hydra.sweeper.params` of the config files: each key's values as an override string."""
        params = {
            key.removeprefix(SWEEPER_PARAMS_PREFIX): value if isinstance(value, str) else format_override_value(value)
            for key, value in self.hydra_settings.items()
            if key.startswith(SWEEPER_PARAMS_PREFIX)
        }
        return split_overrides(f"{key}={text}" for key, text in params.items())

    @property
    def user_keys(self) -> set[str]:
        """The keys of `hydra_settings` that user files set, excluding `hydra.sweeper.params`."""
        return {
            key
            for key, value in self.hydra_settings.items()
            if not key.startswith(SWEEPER_PARAMS_PREFIX) and (key, value) not in BUILT_IN_SETTINGS.items()
        }


def build_launcher_config(overrides: dict[str, Any], composer: Composer) -> LauncherConfig:
    """Return the launcher config that `composer` composes for `overrides`, which has one value per key."""
    choices = composer.get_group_choices(overrides)
    # The grouplearn sweeper replaces Hydra's default, unless the command line selects that explicitly.
    is_default = choices["hydra/sweeper"] == "basic" and "hydra/sweeper" not in overrides
    sweeper = "grouplearn" if is_default else choices["hydra/sweeper"]
    hydra_settings = flatten_dict(composer.get_hydra_node(overrides), "hydra")
    return LauncherConfig(choices["hydra/launcher"], sweeper, choices["hydra/job_logging"], hydra_settings)


def parse_launcher_config(override_strings: dict[str, str], composer: Composer) -> LauncherConfig:
    """Return the launcher config of a command, whose unparsed values are in `override_strings`, by key.

    `composer` composes it with the first value of each config group that the command sets.
    """
    group_options = {
        key: parse_override_values(key, text, composer.loader)[0]
        for key, text in override_strings.items()
        if composer.is_group(key)
    }
    if "experiment" in override_strings and group_options.get("experiment") not in composer.get_group_options(
        "experiment"
    ):
        # The experiment is a file in sweeps/. Its grids may set env or protocol, and one may be invalid without the
        # other, so both are ignored here.
        group_options = {
            key: value for key, value in group_options.items() if key not in ("experiment", "env", "protocol")
        }
    return build_launcher_config(group_options, composer)
