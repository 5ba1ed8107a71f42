"""Parses the filters of --where and --baseline, and matches conditions against them."""

import re
from collections.abc import Iterable, Sequence

from grouplearn.config.agent_overrides import get_agent_name
from grouplearn.config.overrides import SweepGrid, is_sweepable_path_key, parse_override_values, split_overrides
from grouplearn.config.pretrained import PretrainedResolver
from grouplearn.envs.maze_layout import read_layout
from grouplearn.settings import ComponentSpec
from grouplearn.state import flatten_dict
from grouplearn.store.condition_names import LabeledCondition
from grouplearn.store.conditions import build_columns_by_agent, build_run_columns
from grouplearn.store.labels import ABSENT_JOINT_LABELS, format_component_label
from grouplearn.utils.errors import build_unknown_name_error

Filter = SweepGrid
"""A condition matches if, for every key, it has one of these values."""


class FilterableCondition:
    """The values of one condition that a filter can match, by key."""

    def __init__(self, labeled: LabeledCondition) -> None:
        self._agent_columns = build_columns_by_agent(labeled.condition)
        columns = labeled.labels | build_run_columns(labeled.condition) | flatten_dict(self._agent_columns, "agents")
        columns = ABSENT_JOINT_LABELS | columns
        callback = labeled.condition.callback
        columns["callback"] = format_component_label("callback", callback) if callback else "none"
        columns["dataset"] = labeled.condition.dataset
        self.values: dict[str, list[object]] = {key: [value] for key, value in columns.items()}
        for (
            agent_columns
        ) in self._agent_columns.values():  # an unprefixed key, such as learner.lr, has every agent's value
            for key, value in agent_columns.items():
                self.values.setdefault(key, []).append(value)
        # A plug-in's label is its class or function name, but its override names its config file. Both match.
        overrides = dict(override.lstrip("+").partition("=")[::2] for override in labeled.overrides)
        self._plugin_aliases = {
            group: (format_component_label(group, spec), overrides[group])
            for group, spec in vars(labeled.condition).items()
            if isinstance(spec, ComponentSpec) and spec.is_plugin and group in overrides
        }

    def matches_filter(self, filters: Filter, agent: str | None = None) -> bool:
        """Return whether the condition has, for every key of `filters`, one of that key's values.

        As in a sweep, the keys of an agent that is not in the roster are ignored. If `agent` is given, an unprefixed
        key such as learner.lr matches only that agent's value. A team matches if any of its agents does.
        """
        for key, accepted_values in filters.items():
            if get_agent_name(key) not in (None, *self._agent_columns):
                continue
            actual_values = self.values.get(key, [])
            if agent is not None and key in self._agent_columns.get(agent, ()):
                actual_values = [self._agent_columns[agent][key]]
            if key in self._plugin_aliases and self._plugin_aliases[key][0] in actual_values:
                actual_values = [*actual_values, self._plugin_aliases[key][1]]
            if not any(value in accepted_values for value in actual_values):
                return False
        return True


def validate_filter_keys(filters: Filter, conditions: Iterable[FilterableCondition]) -> None:
    """Raise UsageError if `filters` has a key that none of `conditions` has."""
    keys = {key for condition in conditions for key in condition.values}
    if unknown_keys := filters.keys() - keys:
        key = unknown_keys.pop()
        qualified_keys = [valid_key for valid_key in keys if valid_key.partition(".")[2] == key]
        raise build_unknown_name_error("setting", key, qualified_keys or keys)


def parse_filter(arguments: Sequence[str]) -> Filter:
    """Return the filter for `arguments`, each of the form KEY=VALUE[,VALUE...] in Hydra's override grammar."""
    filters = {
        key: parse_override_values(key, text) if text else [""] for key, text in split_overrides(arguments).items()
    }
    if "env.layout" in filters:  # a run stores the maze's content, not its name
        filters["env.layout"] = ["/".join(read_layout(str(layout))) for layout in filters["env.layout"]]
    for key, values in filters.items():
        # A run stores a pretrained agent's id, not its path.
        if (agent := get_agent_name(key)) and is_sweepable_path_key(key):
            filters[key] = [_resolve_pretrained_id(value, agent) for value in values]
    return filters


def _resolve_pretrained_id(reference: str | None, agent: str) -> str:
    """Return the id of `agent`'s pretrained agent. `reference` is a path, or the id as report tables show it."""
    if not reference or re.fullmatch(r"[0-9a-f]{12}(-seed\d+)?:[\w-]+", str(reference)):
        return reference or ""
    return str(PretrainedResolver().find_agent(str(reference), agent))
