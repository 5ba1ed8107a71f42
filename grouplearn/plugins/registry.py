"""The registry of built-in components, and the functions that turn a `ComponentSpec` into an object."""

import functools
import inspect
import pkgutil
import sys
from pathlib import Path
from typing import Any

from grouplearn.plugins.tracebacks import build_plugin_error, find_user_location, format_exception_summary
from grouplearn.settings import ComponentSpec
from grouplearn.utils.errors import UsageError, build_unknown_name_error
from grouplearn.utils.seeding import use_global_seed

# By config group, then by kind: the import path of each class, relative to grouplearn.
BUILT_IN_COMPONENTS = {
    "env": {
        "cartpole": "envs.cartpole:CartPole",
        "lunar_lander": "envs.lunar_lander:LunarLander",
        "maze": "envs.maze:Maze",
        "mario": "envs.mario:Mario",
        "minatar": "envs.minatar:MinAtar",
        "atari": "envs.atari:Atari",
        "gym": "envs.gym_factory:GymEnvFactory",
        "pettingzoo": "envs.pettingzoo_factory:PettingZooEnvFactory",
    },
    "algorithm": {
        "dqn": "learners.algorithms:DQN",
        "qr_dqn": "learners.algorithms:QRDQN",
        "sac": "learners.algorithms:SAC",
    },
    "network": {
        "standard": "learners.architecture:StandardNetwork",
        "noisy": "learners.architecture:NoisyNetwork",
    },
    "selector": {
        "random": "training.selectors:Random",
        "performance": "training.selectors:Performance",
        "round_robin": "training.selectors:RoundRobin",
        "fixed": "training.selectors:Fixed",
    },
    "epsilon": {
        "harmonic": "training.schedules:Harmonic",
        "exponential": "training.schedules:Exponential",
        "linear": "training.schedules:Linear",
        "win_rate": "training.schedules:WinRate",
        "none": "training.schedules:NoEpsilon",
    },
    "sharing": {
        "shared": "training.sharing:Shared",
        "private": "training.sharing:Private",
        "class_specific": "training.sharing:ClassSpecific",
        "selective": "training.sharing:Selective",
        "mixed": "training.sharing:Mixed",
    },
    "decision": {"cancel": "training.decisions:Cancel", "margin": "training.decisions:Margin"},
    "solved": {
        "mean_return": "training.stop_criteria:MeanReturn",
        "wins_everywhere": "training.stop_criteria:WinsFromAllStarts",
    },
    "mixer": {"vdn": "learners.mixers:VDN", "qmix": "learners.mixers:QMIX"},
    "communication": {"mean": "learners.communication:MeanCommunication"},
    "callback": {},
}


def resolve_config_directory(config_dir: str | Path | None) -> str | None:
    """Return `config_dir` as an absolute path, or None if it is unset. Raise UsageError if it is not a directory."""
    if config_dir and not Path(config_dir).expanduser().is_dir():
        raise UsageError(f"The config directory '{config_dir}' does not exist.")
    return str(Path(config_dir).expanduser().resolve()) if config_dir else None


def add_import_path(config_dir: str | None) -> None:
    """Prepend `config_dir`, if it is set, to `sys.path`, so that `_target_` can name the modules in it."""
    if config_dir and config_dir not in sys.path:
        sys.path.insert(0, config_dir)


@functools.cache
def _import_built_in(group: str, kind: str) -> Any:
    return pkgutil.resolve_name(f"grouplearn.{BUILT_IN_COMPONENTS[group][kind]}")


def resolve_component(group: str, kind: str) -> Any:
    """Return the class or function of the component `kind` in the config group `group`.

    A dotted `kind` is a plug-in's import path, so resolving it imports user code. Raise UsageError if `kind` is unknown
    or cannot be imported.
    """
    if "." not in kind:
        if kind not in BUILT_IN_COMPONENTS[group]:
            raise build_unknown_name_error(f"{group}.kind", kind, BUILT_IN_COMPONENTS[group])
        return _import_built_in(group, kind)
    if kind.startswith("__main__"):
        raise UsageError(
            f"{group}._target_={kind}: put it in a module, which workers can import and runs can fingerprint."
        )
    try:
        with use_global_seed(0):  # so that random numbers drawn at import time are the same in every process
            return pkgutil.resolve_name(kind)
    except Exception as error:
        if find_user_location(error):
            raise build_plugin_error(f"Cannot import {group}._target_={kind}", error) from error
        message = (
            f"Cannot import {group}._target_={kind} ({format_exception_summary(error)}). Is its module in --config-dir?"
        )
        raise UsageError(message) from error


def create_component(group: str, spec: ComponentSpec) -> Any:
    """Create the component that `spec` describes in the config group `group`.

    A class is instantiated with `spec.options`. A function is returned with them bound as keyword arguments.
    """
    target = resolve_component(group, spec.kind)
    return target(**spec.options) if inspect.isclass(target) else functools.partial(target, **spec.options)
