"""The papers' experimental setup tables, built from the configs that the sweeps use."""

from grouplearn.envs.base import Spaces
from grouplearn.learners.architecture import build_architectures
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.model import Row, Table
from grouplearn.report.papers import cartpole
from grouplearn.settings import Condition
from grouplearn.store.condition_names import format_value

SOURCES_NOTE = (
    "Group learning: Muroya, Ikeda and Notsu, Applied Sciences 2026, 16, 3250. CS-DQN: Hafiz and Bhat, "
    "arXiv:2008.04109. Tables and figures keep the papers' numbers."
)
PUBLISHED_PARAMETER_COUNTS = {"a64": 4676, "a32": 1348, "a16": 404, "mario": 280_000, "luigi": 140_000}
PARAMETER_COUNT_NOTE = (
    "The paper's printed parameter counts do not match its stated layers. These are the stated layers."
)
ACTION_COUNT = 2  # in both CartPole and the paper's Mario
# The settings tables omit options that the papers do not use, and the shapes of mazes and convolutions.
UNUSED_KEY_SUFFIXES = (
    "n_step",
    "dueling",
    "clip_norm",
    "prioritized",
    "replay.alpha",
    "replay.beta",
    "beta_steps",
    "max_updates",
)
SHAPE_KEY_SUFFIXES = ("layout", "kernels", "strides")


def _build_network_cells(condition: Condition, obs_shape: tuple[int, ...]) -> Row:
    """Return the layer sizes and the parameter count of the only agent of `condition`."""
    (networks,) = build_architectures(condition, Spaces(obs_shape, ACTION_COUNT))
    return {
        "Convolutions": ", ".join(str(channel_count) for channel_count, _, _ in networks[0].convolutions),
        "Hidden layers": ", ".join(map(str, networks[0].hidden_sizes)),
        "Parameters": sum(network.parameter_count for network in networks),
    }


def _build_agent_rows(runs: RunDataset, env: str, agents: list[str], obs_shape: tuple[int, ...]) -> list[Row]:
    return [
        {"Agent": agent}
        | _build_network_cells(runs.compose_config(f"env={env}", f"roster={agent}").condition, obs_shape)
        | {"Printed": PUBLISHED_PARAMETER_COUNTS[agent]}
        for agent in agents
    ]


def _build_setting_rows(runs: RunDataset, overrides_by_heading: dict[str, list[str]]) -> list[Row]:
    """Return a row for each setting, with a column for each config that `overrides_by_heading` composes."""
    rows: dict[str, Row] = {}
    for heading, overrides in overrides_by_heading.items():
        condition = runs.compose_config(*overrides).condition
        sections: dict[str, dict[str, object]] = {
            name: vars(getattr(condition, name)) for name in ("learner", "replay", "train")
        }
        sections |= {group: {"kind": component.kind} | component.options for group, component in condition.components}
        for section, values in sections.items():
            for key, value in values.items():
                rows.setdefault(f"{section}.{key}", {})[heading] = format_value(value)
    return [
        {"Setting": key} | dict.fromkeys(overrides_by_heading) | row
        for key, row in sorted(rows.items())
        if not key.endswith(UNUSED_KEY_SUFFIXES + SHAPE_KEY_SUFFIXES)
    ]


def _build_condition_rows(runs: RunDataset, table_number: int) -> list[Row]:
    """Return a row that describes each condition of the published results table `table_number`."""
    rows = []
    for label, overrides in cartpole.get_overrides_by_label(table_number, "code").items():
        condition = runs.compose_config(*overrides).condition
        selector = condition.selector.kind if condition.selector else "solo"
        alpha = format_value(condition.epsilon.options["alpha"])
        rows.append(
            {"Condition": label, "Agents": ", ".join(condition.agent_names), "Selector": selector, "ε scale α": alpha}
        )
    return rows


def build_setup_tables(runs: RunDataset) -> list[Table]:
    """Return the setup tables of those of the papers' experiments that `runs` includes."""
    tables = []
    protocols = ("protocol=code", "protocol=text")
    if runs.has_label("env", "cartpole") and (runs.has_label("protocol", "code") or runs.has_label("protocol", "text")):
        agent_rows = _build_agent_rows(runs, "cartpole", ["a64", "a32", "a16"], (4,))
        setting_rows = _build_setting_rows(runs, {name: [name, "selector=performance"] for name in protocols})
        tables += [
            Table("table1", "Table 1. The CartPole agents", agent_rows, PARAMETER_COUNT_NOTE),
            Table("table2", "Table 2. The two-agent conditions", _build_condition_rows(runs, 5)),
            Table("table3", "Table 3. The three-agent conditions", _build_condition_rows(runs, 6)),
            Table("settings_cartpole", "Group learning on CartPole: settings", setting_rows),
        ]
    if runs.has_label("task", "mario"):
        agent_rows = _build_agent_rows(runs, "mario", ["mario", "luigi"], (4, 84, 84))
        setting_rows = _build_setting_rows(runs, {name: ["env=mario", name] for name in protocols})
        tables += [
            Table("table4", "Table 4. The Mario agents", agent_rows, PARAMETER_COUNT_NOTE),
            Table("settings_mario", "Group learning on Mario: settings", setting_rows),
        ]
    if runs.has_label("protocol", "cs_dqn"):
        tasks = {"CartPole": "protocol=cs_dqn", "LunarLander": "env=lunar_lander", "Maze 7×7": "env=maze"}
        overrides_by_task = {task: [override, "sharing=class_specific"] for task, override in tasks.items()}
        tables.append(Table("settings_cs_dqn", "CS-DQN: settings", _build_setting_rows(runs, overrides_by_task)))
    return tables
