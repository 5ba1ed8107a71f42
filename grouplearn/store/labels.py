"""A condition's human-readable labels, which are part of its directory name and are columns of its results."""

import itertools
import re
from dataclasses import replace

from grouplearn.envs.maze_layout import format_layout_name
from grouplearn.settings import DQN, ComponentSpec, Condition

ABSENT_JOINT_LABELS = {"mixer": "none", "communication": "none"}
"""The values of the labels that a condition without a mixer, or without messages, does not store."""


def format_component_label(group: str, component: ComponentSpec) -> str:
    """Return the name of the option of the config group `group` that `component` corresponds to.

    The name is derived from the component's settings, so it is correct whichever overrides produced them.
    """
    if group == "epsilon" and component.kind == "harmonic":
        return {1: "standard", 0.5: "half"}.get(component.options["alpha"], component.kind)
    if group == "epsilon" and component.kind == "exponential":
        return f"per_{component.options['per']}"
    return component.kind.rpartition(".")[2]


def build_labels(condition: Condition, protocol: str) -> dict[str, str]:
    """Return the labels of `condition` under `protocol`. `algorithm`, `mixer` and `communication` may be absent."""
    env = condition.env
    task = format_component_label("env", env)
    if env.kind == "maze":
        task = f"maze_{format_layout_name(env.options['layout'])}"
    elif env.kind in ("atari", "minatar"):
        task = f"{env.kind}_{env.options['game']}"
    elif env.kind == "mario" and env.options.get("level", "1-1") != "1-1":
        task = f"mario_{env.options['level']}"
    elif env.kind == "gym":
        task = env.options["id"].rpartition(":")[2]
    elif condition.is_simultaneous:
        task = re.sub(r"[.:]parallel_env$", "", env.options["id"])
        task = re.split(r"[.:/]", task)[-1]
    labels = {
        "env": format_component_label("env", env),
        "task": task,
        "protocol": protocol,
        "roster": _format_roster_label(condition),
        "selector": format_component_label("selector", condition.selector) if condition.selector else "",
        "epsilon": _format_agents_label("epsilon", [settings.epsilon for settings in condition.agent_settings]),
        "sharing": format_component_label("sharing", condition.sharing),
    }
    if condition.dataset:  # no agent acts, so there is no selector
        labels["selector"] = ""
    algorithm = _format_agents_label("algorithm", [settings.algorithm for settings in condition.agent_settings])
    labels |= {} if algorithm == DQN.kind else {"algorithm": algorithm}
    joint_components = {"mixer": condition.mixer, "communication": condition.communication}
    return labels | {group: format_component_label(group, spec) for group, spec in joint_components.items() if spec}


def _format_roster_label(condition: Condition) -> str:
    """Return the agents' names or, since an environment names simultaneous agents, their sizes, as in a64_2xa16."""
    if not condition.is_simultaneous:
        return "_".join(condition.roster.base_names)
    runs = [(name, len(list(run))) for name, run in itertools.groupby(replace(condition.roster, names=()).base_names)]
    return "_".join(f"{count}x{name}" if count > 1 else name for name, count in runs)


def _format_agents_label(group: str, components: list[ComponentSpec]) -> str:
    """Return the common label of `components`, which has one entry per agent, or all labels joined if they differ."""
    labels = [format_component_label(group, component) for component in components]
    return labels[0] if len(set(labels)) == 1 else "_".join(labels)


def format_directory_label(labels: dict[str, str]) -> str:
    """Return `labels` as the prefix of a condition's directory name: at most 120 ASCII characters."""
    values = [value for key, value in labels.items() if value and key != "env" and value not in ("shared", "none")]
    return re.sub(r"[^\w-]", "_", "-".join(values), flags=re.ASCII)[:120]
