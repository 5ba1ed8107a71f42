"""DQN and SAC agents that learn together.

`run`, `plan` and `make_env` take the same overrides as the command line, and the `load_*` functions read stored runs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grouplearn.api import make_env, plan, run
    from grouplearn.learners.mixers import Mixer
    from grouplearn.store.dataframes import load_episodes, load_evaluations, load_metrics, load_results
    from grouplearn.store.networks import load_network
    from grouplearn.store.policies import load_policy
    from grouplearn.store.replay import load_replay
    from grouplearn.training.callbacks import Callback
    from grouplearn.utils.errors import SweepError, UsageError

__all__ = [
    "Callback",
    "Mixer",
    "SweepError",
    "UsageError",
    "load_episodes",
    "load_evaluations",
    "load_metrics",
    "load_network",
    "load_policy",
    "load_replay",
    "load_results",
    "make_env",
    "plan",
    "run",
]

_EXPORTS_BY_MODULE = {
    "api": ("make_env", "plan", "run"),
    "utils.errors": ("SweepError", "UsageError"),
    "training.callbacks": ("Callback",),
    "learners.mixers": ("Mixer",),
    "store.networks": ("load_network",),
    "store.policies": ("load_policy",),
    "store.dataframes": ("load_episodes", "load_evaluations", "load_metrics", "load_results"),
    "store.replay": ("load_replay",),
}


def __getattr__(name: str) -> Any:
    """Import the public `name` on first use, so that a worker or `--help` never waits for pandas or Hydra."""
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"grouplearn.{module}"), name)
    raise AttributeError(f"module 'grouplearn' has no attribute '{name}'")
