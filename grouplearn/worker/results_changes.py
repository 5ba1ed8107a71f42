"""Lists the changes to this package that alter the results of some conditions without altering their ids.

Stored runs of those conditions become stale, and all others stay finished. See docs/reference/run-format.md.
"""

import ast
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from grouplearn.envs.base import Spaces
from grouplearn.plugins import distributions
from grouplearn.settings import Condition


class RunProperties(NamedTuple):
    """The properties of a run that decide whether a results change affects it."""

    condition: Condition
    spaces: Spaces
    backends: set[str]
    device: str
    env_revisions: frozenset[str]  # the changes to the environment adapter that affect this environment
    user_files: list[str]  # the source of the user's plug-ins, and of the user's modules that they import
    libraries: list[str]  # the distributions that the environment and those files import


class ResultsChange(NamedTuple):
    """A change to this package, with a predicate that selects the runs whose results it alters."""

    reason: str  # completes "Results changed: ..."
    affects: Callable[[RunProperties], bool]


def _may_read_training_mode(run: RunProperties) -> bool:
    """Return whether a custom network of `run` may read `Module.training`, itself or through a library on torch."""
    if not any(settings.has_custom_network for settings in run.condition.agent_settings):
        return False
    python_files = [Path(file) for file in run.user_files if file.endswith(".py")]
    return any("torch" in distributions.get_dependencies(name) for name in run.libraries) or any(
        _has_training_attribute_access(file.read_bytes()) for file in python_files
    )


@functools.cache
def _has_training_attribute_access(source: bytes) -> bool:
    try:
        return any(isinstance(node, ast.Attribute) and node.attr == "training" for node in ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # a module that cannot be imported reads nothing
        return False


def _has_moved_to_compiled_networks(run: RunProperties) -> bool:
    """Return whether an agent of `run` left the torch backend although the run's `backend` is still compiled."""
    agent_settings = run.condition.agent_settings
    return (
        "compiled" in run.backends
        and any(settings.has_custom_algorithm and not settings.has_custom_network for settings in agent_settings)
        and not all(settings.needs_torch for settings in agent_settings)
    )


def _has_narrow_critic(run: RunProperties) -> bool:
    """Return whether a compiled critic of `run` has more action inputs than hidden units, in SIMD vectors of 8."""
    narrowest = min(map(max, run.condition.roster.hidden_sizes))
    has_wider_action = math.ceil(run.spaces.actions / 8) > math.ceil(narrowest / 8)
    return "compiled" in run.backends and run.spaces.is_continuous and has_wider_action


# Stored runs refer to an entry by its 1-based index, the results version. So only append to this list.
RESULTS_CHANGES = [
    ResultsChange(
        "prioritized replay stratifies its draws, and raises β from the first update",
        lambda run: any(settings.replay.prioritized for settings in run.condition.agent_settings),
    ),
    ResultsChange("a plug-in network's noise applies to training actions", _may_read_training_mode),
    ResultsChange(
        "pixel values in vector observations are scaled, and env.rescale covers nested and integer spaces",
        lambda run: "scaled_observations" in run.env_revisions,
    ),
    ResultsChange("a game continues after a lost life", lambda run: "life_loss" in run.env_revisions),
    ResultsChange(
        "eval.epsilon applies to sharing=class_specific",
        lambda run: run.condition.is_voting and run.condition.eval.epsilon > 0,
    ),
    ResultsChange(
        "a plug-in algorithm beside built-in ones runs on compiled networks", _has_moved_to_compiled_networks
    ),
    ResultsChange("SAC's actor gets the right gradient when it has more actions than units", _has_narrow_critic),
]


def select_results_changes(run: RunProperties) -> dict[int, str]:
    """Return the reason of each change that affects `run`, by results version."""
    return {version: change.reason for version, change in enumerate(RESULTS_CHANGES, 1) if change.affects(run)}
