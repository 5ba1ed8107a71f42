"""One condition's runs, with their settings, metrics and logs."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import numpy as np

from grouplearn.config.filters import Filter, FilterableCondition
from grouplearn.settings import TEAM_NAME, Condition
from grouplearn.state import Array, flatten_dict
from grouplearn.store import layout
from grouplearn.store.condition_names import LabeledCondition
from grouplearn.store.conditions import (
    SettingColumns,
    build_condition_columns,
    build_run_columns,
    build_scored_columns,
    list_env_imports,
)
from grouplearn.store.dataframes import build_log_frame
from grouplearn.store.layout import AgentResult, RunTotals
from grouplearn.store.stored_run import StoredRun, count_total_updates, has_never_updated

SYMMETRIC_SELECTORS = ("random", "performance", "round_robin")  # these give every agent the same role

LogColumns = dict[str, Array]
"""One run's CSV log, by column name."""
LogMetric = Callable[[LogColumns, str], float | None]
"""A function from one run's log and an agent's name to a statistic, which is NaN or None if it is undefined."""


def format_cli_command(overrides: Iterable[str]) -> str:
    """Return the training command with `overrides`, quoted for a POSIX shell."""
    return shlex.join(["python", "-m", "grouplearn", *overrides])


def _cast_to_metrics(record: RunTotals | AgentResult) -> dict[str, float]:
    """Cast the TypedDict `record`, so that it can be indexed by a key that is known only at run time."""
    return cast(dict[str, float], record)


@dataclass(eq=False)
class ConditionResults:
    """The stored runs of one condition, one per seed. Instances compare and hash by identity."""

    finished_runs: list[StoredRun] = field(default_factory=list)
    unfinished_runs: list[StoredRun] = field(default_factory=list)
    failed_count: int = 0  # the number of seeds that failed

    @cached_property
    def first_run(self) -> StoredRun:
        """A representative run, which is finished if any is."""
        return (self.finished_runs or self.unfinished_runs)[0]

    @cached_property
    def columns(self) -> SettingColumns:
        """The settings, by their dotted override keys."""
        return build_condition_columns(self.settings)

    @property
    def settings(self) -> Condition:
        """The typed settings."""
        return self.first_run.condition

    @cached_property
    def agent_columns(self) -> dict[str, SettingColumns]:
        """The settings of each agent and of a team, by name, including those that are equal for all agents."""
        return build_scored_columns(self.settings)

    @cached_property
    def expanded_columns(self) -> SettingColumns:
        """Like `columns`, but with every setting that can differ by agent under agents.NAME.KEY."""
        return build_run_columns(self.settings) | flatten_dict(self.agent_columns, "agents")

    @cached_property
    def filterable(self) -> FilterableCondition:
        """The values that --where and --baseline are matched against."""
        return FilterableCondition(self.labeled_condition)

    @property
    def labeled_condition(self) -> LabeledCondition:
        """The settings, with their labels and overrides."""
        return self.first_run.labeled_condition

    @property
    def labels(self) -> dict[str, str]:
        """The stored labels, by key: "task", "protocol", "roster" and so on."""
        return dict(self.first_run.metadata["labels"])

    @cached_property
    def agent_groups(self) -> dict[str, list[str]]:
        """The names in each set of identical agents, by the set's first name.

        Identical agents of one run are not independent samples, so their mean counts as one seed's value.
        Simultaneous agents are compared as one team, which is then the only entry.
        """
        if self.settings.is_simultaneous:
            return {TEAM_NAME: [TEAM_NAME]}
        groups: dict[str, list[str]] = {}
        for name in self.settings.agent_names:
            first_name = next((other for other in groups if self._are_identical_agents(other, name)), name)
            groups.setdefault(first_name, []).append(name)
        return groups

    def list_averaged_agents(self, agent: str) -> list[str]:
        """Return the agents whose mean is reported for `agent`. A simultaneous agent is never averaged with another."""
        return [agent] if self.settings.is_simultaneous else self.agent_groups[agent]

    def _are_identical_agents(self, agent: str, other_agent: str) -> bool:
        base_names = dict(zip(self.settings.agent_names, self.settings.roster.base_names, strict=True))
        return (
            base_names[agent] == base_names[other_agent]
            and self.get_agent_config(agent) == self.get_agent_config(other_agent)
            and self._get_role(agent) == self._get_role(other_agent)
        )

    def _get_role(self, agent: str) -> str:
        """Return a value for `agent` that is equal for two agents only if training treats them symmetrically."""
        selector, index = self.settings.selector, self.settings.agent_names.index(agent)
        # These plug-ins can tell agents apart, and the report does not import a plug-in to inspect its behavior.
        has_plugin = self.settings.sharing.is_plugin or self.settings.agent_settings[index].epsilon.is_plugin
        if selector is None or has_plugin or self.settings.callback:
            return agent
        if selector.kind == "fixed":
            return "acting agent" if selector.options["agent"] == index else "non-acting agent"
        return "acting agent" if selector.kind in SYMMETRIC_SELECTORS else agent

    def find_agent_group(self, agent: str) -> str | None:
        """Return the key of `agent_groups` whose set contains `agent`, or None if the roster has no such agent."""
        return next((first_name for first_name, names in self.agent_groups.items() if agent in names), None)

    def get_agent_config(self, agent: str) -> SettingColumns:
        """Return the layer sizes and the settings of `agent`."""
        roster, index = self.settings.roster, self.settings.agent_names.index(agent)
        sizes = {"widths": roster.hidden_sizes[index], "channels": roster.channels[index] if roster.channels else ()}
        return sizes | self.agent_columns[agent]

    @property
    def stops_when_solved(self) -> bool:
        """Whether training stops early once the task is solved."""
        return self.settings.stops_when_solved

    @property
    def is_offline(self) -> bool:
        """Whether the runs trained on a dataset. Their logs then count training steps and epochs, not interaction."""
        return self.settings.dataset is not None

    @property
    def score_column(self) -> str:
        """The log column that the score measures: "length", or "reward" for the episode return."""
        return "length" if self.columns["eval.measure"] == "length" else "reward"

    @property
    def command(self) -> str:
        """The command that reproduces these runs, with a placeholder --config-dir if they use plug-ins."""
        seeds = sorted({run.metadata["seed"] for run in self.finished_runs + self.unfinished_runs})
        seed_sweep = f"range({len(seeds)})" if seeds == list(range(len(seeds))) else ",".join(map(str, seeds))
        arguments = [*self.first_run.metadata["overrides"], f"seed={seed_sweep}"]
        has_user_env = any(not name.startswith("gymnasium.") for name in list_env_imports(self.settings.env))
        if has_user_env or any(key.endswith("._target_") for key in self.columns):
            arguments.insert(0, "--config-dir=YOUR_DIRECTORY")
        return format_cli_command(arguments)

    def get_metric_values(self, key: str, agent: str | None = None) -> Array:
        """Return the metric `key` of result.json for each finished run.

        Without `agent`, `key` is one of the run's totals. With it, the value is the mean over that agent's group in
        `agent_groups`, and runs that lack the metric are skipped.
        """
        results = [run.result for run in self.finished_runs if run.result]
        if agent is None:
            return np.array([_cast_to_metrics(result["run"])[key] for result in results], float)
        means, names = [], self.list_averaged_agents(agent)
        for result in results:
            records = [_cast_to_metrics(row) for row in result["agents"] if row["agent"] in names]
            if values := [metrics[key] for metrics in records if key in metrics]:
                means.append(sum(values) / len(values))
        return np.array(means, float)

    def get_final_counts(self, axis: str) -> Array:
        """Return each finished run's final value of `axis`, a cumulative log column such as "env_steps"."""
        if axis == "total_updates":
            return np.array([count_total_updates(run.result) for run in self.finished_runs if run.result])
        return self.get_metric_values("episodes" if axis == "episode" else axis)

    def count_untrained_runs(self, agent: str) -> int:
        """Return the number of finished runs in which `agent`, an identical agent or a team's member made no update.

        A pretrained teacher needs no update, so it is not counted.
        """
        is_team = self.settings.is_simultaneous and agent == TEAM_NAME
        names = self.settings.agent_names if is_team else self.list_averaged_agents(agent)
        settings = {name: self.first_run.get_agent_settings(name) for name in names}
        rows_by_run = [run.result["agents"] for run in self.finished_runs if run.result]
        return sum(
            any(row["agent"] in settings and has_never_updated(settings[row["agent"]], row) for row in rows)
            for rows in rows_by_run
        )

    def compute_log_metric(
        self, logs: dict[str, LogColumns], agent: str, metric: LogMetric, include_unfinished: bool = False
    ) -> Array:
        """Return `metric` of each run's log in `logs`, averaged over the group of `agent`.

        Runs where `metric` is undefined are skipped. Unfinished runs are included only with `include_unfinished`.
        """
        runs = self.finished_runs + self.unfinished_runs if include_unfinished else self.finished_runs
        run_logs = [logs[run.run_id] for run in runs if run.run_id in logs]
        names = self.list_averaged_agents(agent)
        values_by_run = np.array([[metric(log, name) for name in names] for log in run_logs], float)
        return np.array([np.nanmean(values) for values in values_by_run if not np.isnan(values).all()])

    @cached_property
    def episode_logs(self) -> dict[str, LogColumns]:
        """The training episodes, by run id. A run's last episode may have been truncated by its budget."""
        return self._load_logs(layout.EPISODES_FILE)

    @cached_property
    def complete_episode_logs(self) -> dict[str, LogColumns]:
        """Like `episode_logs`, but without episodes that the budget truncated, and without runs that have no other.

        It is empty for an offline condition, whose log has epochs with no return and a fixed length.
        """
        if self.is_offline:
            return {}
        return {
            run_id: {key: values[:complete_count] for key, values in log.items()}
            for run_id, log in self.episode_logs.items()
            if (complete_count := int(log["complete"].sum()))
        }

    @property
    def finished_run_logs(self) -> list[LogColumns]:
        """The `complete_episode_logs` of the finished runs."""
        return [
            self.complete_episode_logs[run.run_id]
            for run in self.finished_runs
            if run.run_id in self.complete_episode_logs
        ]

    @cached_property
    def evaluation_logs(self) -> dict[str, LogColumns]:
        """The evaluation episodes, by run id."""
        return self._load_logs(layout.EVALUATIONS_FILE)

    def _load_logs(self, filename: str) -> dict[str, LogColumns]:
        frame = build_log_frame(self.finished_runs + self.unfinished_runs, filename)
        columns = {key: frame[key].to_numpy() for key in frame.columns.drop(["run_id", "condition"], errors="ignore")}
        return {
            str(run_id): {key: values[row_indices] for key, values in columns.items()}
            for run_id, row_indices in frame.groupby("run_id").indices.items()
        }

    def matches_filter(self, condition_filter: Filter, agent: str | None = None) -> bool:
        """Return whether `condition_filter` matches. A per-agent setting must match for `agent`, or else for any."""
        return not condition_filter or self.filterable.matches_filter(condition_filter, agent)
