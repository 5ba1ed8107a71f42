"""Selection of the baseline that each agent of each condition is compared with."""

import json
from collections import defaultdict
from typing import NamedTuple

from grouplearn.config.agent_overrides import get_agent_name
from grouplearn.config.filters import Filter
from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.dataset import RunDataset, format_available_values
from grouplearn.settings import TEAM_NAME
from grouplearn.store.conditions import SettingColumns, build_run_columns
from grouplearn.utils.errors import UsageError, build_unknown_name_error

# The settings in which a solo baseline may differ.
GROUP_KEY_PREFIXES = ("roster.", "selector.", "sharing.", "decision.", "mixer.", "communication.")
AGENT_KEY = "agent"  # the key of --baseline that names an agent, and is not a setting

Baselines = dict[tuple[ConditionResults, str], tuple[ConditionResults, str]]
"""For each (condition, agent) that has a baseline, that baseline's (condition, agent)."""


def find_solo_baselines(conditions: list[ConditionResults]) -> Baselines:
    """Pair each agent of a group in `conditions` with the solo agent that has the same network and settings."""
    solo_agents = {
        _serialize_solo_settings(condition, agent): (condition, agent)
        for condition in conditions
        if is_solo(condition)
        for agent in condition.agent_groups
    }
    baselines: Baselines = {}
    for condition in conditions:
        for agent in condition.agent_groups:
            if not is_solo(condition) and (solo_agent := solo_agents.get(_serialize_solo_settings(condition, agent))):
                baselines[condition, agent] = solo_agent
    return baselines


def is_solo(condition: ConditionResults) -> bool:
    """Return whether `condition` has finished runs of one agent with the default sharing rule."""
    return (
        bool(condition.finished_runs)
        and len(condition.settings.agent_names) == 1
        and condition.labels["sharing"] == "shared"
    )


def _serialize_solo_settings(condition: ConditionResults, agent: str) -> str:
    """Return, as JSON, the settings that `agent` of `condition` would have in a solo run."""
    run_settings = {
        key: value
        for key, value in build_run_columns(condition.settings).items()
        if not key.startswith(GROUP_KEY_PREFIXES)
    }
    return json.dumps(run_settings | condition.get_agent_config(agent), sort_keys=True)


def find_named_baselines(conditions: list[ConditionResults], baseline_filter: Filter) -> Baselines:
    """Pair each agent in `conditions` with the most similar agent that matches `baseline_filter`.

    A per-agent key in `baseline_filter`, such as learner.lr, is matched against each agent's value. If the filter
    names an agent, a match in the same condition takes precedence. If it has no other key, only that match is used.
    """
    agents = [
        _Candidate.from_agent(condition, agent, baseline_filter)
        for condition in conditions
        if condition.finished_runs and _has_named_agents(condition, baseline_filter)
        for agent in condition.agent_groups
    ]
    matches, non_matches = [], []
    for candidate in agents:
        if matches_baseline_filter(candidate.condition, candidate.agent, baseline_filter):
            matches.append(candidate)
        else:
            non_matches.append(candidate)
    exact_matches = defaultdict(list)  # avoids computing the distance of every pair in a large sweep
    matches_by_condition = defaultdict(list)
    for match in matches:
        exact_matches[match.agent, match.settings].append(match)
        matches_by_condition[match.condition].append(match)

    baselines: Baselines = {}
    for target in non_matches:
        if AGENT_KEY in baseline_filter:
            candidates = matches_by_condition[target.condition] or (matches if len(baseline_filter) > 1 else [])
        else:
            candidates = exact_matches.get((target.agent, target.settings)) or [
                match
                for match in matches
                if match.includes_agent(target.agent) or len(match.condition.agent_groups) == 1
            ]
        if candidates:
            nearest = min(candidates, key=target.compute_distance)
            baselines[target.condition, target.agent] = nearest.condition, nearest.agent
    return baselines


def can_be_baseline(condition: ConditionResults, baseline_filter: Filter) -> bool:
    """Return whether `condition` has finished runs, matches `baseline_filter` and has the agents that it names."""
    return (
        bool(condition.finished_runs)
        and _has_named_agents(condition, baseline_filter)
        and (
            any(matches_baseline_filter(condition, agent, baseline_filter) for agent in condition.agent_groups)
            if AGENT_KEY in baseline_filter
            else condition.matches_filter(baseline_filter)
        )
    )


def matches_baseline_filter(condition: ConditionResults, agent: str, baseline_filter: Filter) -> bool:
    """Return whether `agent` of `condition`, or an identical agent, matches every key of `baseline_filter`."""
    has_name = AGENT_KEY not in baseline_filter or any(
        str(name) in condition.agent_groups[agent] for name in baseline_filter[AGENT_KEY]
    )
    return has_name and condition.matches_filter(_select_setting_keys(baseline_filter), agent)


def _select_setting_keys(baseline_filter: Filter) -> Filter:
    return {key: values for key, values in baseline_filter.items() if key != AGENT_KEY}


def validate_baseline_filter(baseline_filter: Filter, dataset: RunDataset) -> None:
    """Raise UsageError if `baseline_filter` has a key or an agent that `dataset` lacks, or matches no finished run."""
    setting_filter = _select_setting_keys(baseline_filter)
    dataset.validate_filter(setting_filter)
    conditions = [condition for condition in dataset.conditions.values() if condition.finished_runs]
    agent_names = {name for condition in conditions for name in condition.settings.agent_names}
    requested_names = [str(name) for name in baseline_filter.get(AGENT_KEY, [])]
    if requested_names and conditions and all(condition.settings.is_simultaneous for condition in conditions):
        raise UsageError(
            "--baseline agent=NAME does not apply to simultaneous agents, whose roles and rewards may differ. Each is "
            "compared with the same agent in the baseline, so give the baseline's settings, such as sharing=private."
        )
    for name in requested_names:
        if conditions and name not in agent_names:
            raise build_unknown_name_error("--baseline agent", name, agent_names)
    if baseline_filter and not any(can_be_baseline(condition, baseline_filter) for condition in conditions):
        if requested_names:
            conditions = [
                condition for condition in conditions if any(map(condition.find_agent_group, requested_names))
            ]
        available_values = format_available_values(setting_filter, conditions) or "none"
        raise UsageError(f"No finished run matches --baseline. Available: {available_values}.")
    if requested_names and not setting_filter and not find_named_baselines(conditions, baseline_filter):
        raise UsageError(
            f"--baseline agent={','.join(requested_names)} compares agents within a run, but no finished run has that "
            "agent and a different one. Identical agents are averaged. To compare rosters, use --baseline roster=NAME."
        )


def _has_named_agents(condition: ConditionResults, baseline_filter: Filter) -> bool:
    """Return whether `condition` has the agent NAME of every key agents.NAME.KEY in `baseline_filter`."""
    return all(get_agent_name(key) in (None, *condition.settings.agent_names) for key in baseline_filter)


class _Candidate(NamedTuple):
    """One agent of one condition, with its settings as sets of KEY=VALUE strings, for computing distances."""

    condition: ConditionResults
    agent: str
    settings: frozenset[str]  # the run's and the agent's, except those that --baseline names
    all_settings: frozenset[str]  # the run's and every agent's

    @classmethod
    def from_agent(cls, condition: ConditionResults, agent: str, baseline_filter: Filter) -> "_Candidate":
        """Return the candidate for `agent` of `condition`, whose `settings` omit the keys of `baseline_filter`."""
        filter_keys = {key.removeprefix(f"agents.{agent}.") for key in baseline_filter}
        columns = build_run_columns(condition.settings) | condition.agent_columns[agent]
        settings = {
            key: value for key, value in columns.items() if filter_keys.isdisjoint([key, key.partition(".")[0]])
        }
        return cls(condition, agent, _build_setting_set(settings), _build_setting_set(condition.expanded_columns))

    def includes_agent(self, agent: str) -> bool:
        """Return whether `agent` names this candidate or an agent that is averaged with it."""
        return agent in self.condition.agent_groups[self.agent]

    def compute_distance(self, other: "_Candidate") -> tuple[bool, bool, int, int]:
        """Return the distance to `other` as a sort key: by agent name, roster, `settings` and then `all_settings`."""
        return (
            not other.includes_agent(self.agent),
            self.condition.labels["roster"] != other.condition.labels["roster"],
            len(self.settings ^ other.settings),
            len(self.all_settings ^ other.all_settings),
        )


def _build_setting_set(columns: SettingColumns) -> frozenset[str]:
    return frozenset(f"{key}={value!r}" for key, value in columns.items())


def _count_custom_components(condition: ConditionResults) -> int:
    """Count the plug-ins of `condition`, plus one each for a dataset and a non-default built-in component."""
    labels = condition.labels
    plugin_count = sum(component.is_plugin for _, component in condition.settings.components)
    networks = [settings.network for settings in condition.settings.agent_settings]
    return (
        plugin_count
        + (labels["sharing"] != "shared")
        + (labels["selector"] not in ("", "random"))
        + any(not network.is_plugin and network.kind != "standard" for network in networks)
        + condition.is_offline
        + condition.settings.is_joint
    )


def _count_coupling_mechanisms(condition: ConditionResults) -> int:
    """Count the mechanisms that couple the learning of the agents of `condition`. Independent learners have none."""
    settings = condition.settings
    has_sharing = settings.sharing.kind != "private"
    return sum(map(bool, (has_sharing, settings.mixer, settings.communication, settings.parameter_sharing)))


def find_team_baselines(conditions: list[ConditionResults]) -> Baselines:
    """Pair each team in `conditions` with the most similar team of independent learners in the same environment.

    If there is none, the teams with the fewest coupling mechanisms are used. If all have equally many, the baselines
    are those of `find_default_baselines`.
    """
    conditions_by_env: dict[str, list[ConditionResults]] = defaultdict(list)
    for condition in conditions:
        if condition.finished_runs:
            options = {key: value for key, value in condition.columns.items() if is_task_option(key)}
            conditions_by_env[json.dumps(options, sort_keys=True)].append(condition)
    baselines: Baselines = {}
    for env_conditions in conditions_by_env.values():
        min_count = min(map(_count_coupling_mechanisms, env_conditions))
        references: list[_Candidate] = []
        targets: list[_Candidate] = []
        for condition in env_conditions:
            candidates = references if _count_coupling_mechanisms(condition) == min_count else targets
            candidates.append(_Candidate.from_agent(condition, TEAM_NAME, {}))
        for target in targets:
            baselines[target.condition, TEAM_NAME] = min(references, key=target.compute_distance).condition, TEAM_NAME
        if not targets:
            baselines |= find_default_baselines(env_conditions)
    return baselines


def is_task_option(key: str) -> bool:
    """Return whether the setting `key` is an environment option that can change the task. Wrappers do not count."""
    return key.startswith("env.") and not key.startswith("env.wrappers")


def find_default_baselines(conditions: list[ConditionResults]) -> Baselines:
    """Pair each agent in `conditions` with the agent of the same name in its roster's reference condition.

    The reference is the first condition with the fewest custom components. If only the roster varies, all conditions
    have one reference. Two solo agents are paired whatever their names.
    """
    finished_conditions = sorted(
        (condition for condition in conditions if condition.finished_runs), key=_count_custom_components
    )
    references = {condition.labels["roster"]: condition for condition in reversed(finished_conditions)}
    only_roster_varies = len(references) == len(finished_conditions)
    baselines: Baselines = {}
    for condition in finished_conditions:
        reference = finished_conditions[0] if only_roster_varies else references[condition.labels["roster"]]
        if condition is reference:
            continue
        if len(condition.settings.scored_names) == len(reference.settings.scored_names) == 1:
            baselines[condition, condition.settings.agent_names[0]] = reference, reference.settings.agent_names[0]
        else:
            for agent in condition.agent_groups:
                if reference_agent := reference.find_agent_group(agent):
                    baselines[condition, agent] = reference, reference_agent
    return baselines
