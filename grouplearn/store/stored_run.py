"""Reads one stored run's metadata and result. No plug-in that the run names is imported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from grouplearn.envs.base import ActionBounds, Spaces
from grouplearn.settings import TEAM_NAME, AgentSettings, Condition
from grouplearn.store import integrity, layout
from grouplearn.store.condition_names import LabeledCondition
from grouplearn.store.conditions import UnknownSettingError, read_condition
from grouplearn.store.labels import format_directory_label
from grouplearn.store.layout import AgentResult, RunMetadata, RunResult
from grouplearn.store.migrations import upgrade_condition
from grouplearn.utils.atomic_io import Json
from grouplearn.utils.errors import UsageError

_condition_cache: dict[str, tuple[Json, Condition]] = {}  # by condition id: the stored JSON and the parsed condition


def has_never_updated(settings: AgentSettings, result: AgentResult) -> bool:
    """Return whether `result` has no gradient updates. Always false if `settings` has both `frozen` and `weights`."""
    return not result.get("network_updates", result["updates"]) and not (settings.frozen and settings.weights)


def count_total_updates(result: RunResult) -> int:
    """Return the number of gradient updates in `result`, summed over every network of every agent."""
    return result["run"].get("total_updates") or sum(agent["updates"] for agent in result["agents"])


def _parse_spaces(stored: Json) -> Spaces:
    """Return the spaces for `stored`, their entry in run.json. Older formats lack some keys."""
    box = stored.get("bounds")
    return Spaces(
        tuple(stored["obs_shape"]),
        stored["actions"],
        masked=stored.get("masked", False),
        bounds=ActionBounds(tuple(box["shape"]), box["dtype"], tuple(box["low"]), tuple(box["high"])) if box else None,
        action_sizes=tuple(stored.get("action_sizes", ())),
        agents={name: _parse_spaces(agent) for name, agent in stored.get("agents", {}).items()},
        state_size=stored.get("state_size", 0),
    )


@dataclass(frozen=True)
class StoredRun:
    """A run directory with its parsed run.json and result.json."""

    path: Path
    metadata: RunMetadata
    condition: Condition
    result: RunResult | None  # None until the run has finished

    @classmethod
    def open(cls, path: str | Path, verify: bool = True) -> Self:
        """Read the run at the user-supplied `path`. Raise UsageError if it is not a run. `verify` is as in `read`."""
        path = Path(path).expanduser().absolute()
        if not layout.is_run_directory(path):
            raise UsageError(
                f"{path} is not a run directory. Expected OUTPUT_DIR/runs/<condition>/seed<N>-<fingerprint>."
            )
        return cls.read(path, verify)

    @classmethod
    def read(cls, path: Path, verify: bool = True) -> Self:
        """Read the run directory `path`. With `verify`, also check its files' checksums.

        Raise UnreadableRunError if the run is corrupt or has a newer format.
        """
        return cls.from_result(path, integrity.read_result(path, verify))

    @classmethod
    def from_result(cls, path: Path, result: RunResult | None) -> Self:
        """Read the run.json in `path`, for a caller that has already read `result`. It raises as `read` does."""
        metadata = integrity.read_run_metadata(path)
        stored = metadata["condition"]
        cached = _condition_cache.get(metadata["condition_id"])
        if not cached or cached[0] != stored:
            try:
                condition = read_condition(upgrade_condition(stored, metadata["format"]))
            except UnknownSettingError as error:
                message = f"{path} has settings that this version of grouplearn lacks: {error}. Upgrade grouplearn."
                raise layout.NewerFormatError(message) from None
            except (KeyError, TypeError, ValueError):
                raise layout.UnreadableRunError(
                    f"{path} is corrupt: {layout.RUN_FILE} has no valid condition."
                ) from None
            cached = _condition_cache[metadata["condition_id"]] = stored, condition
        return cls(path, metadata, cached[1], result)

    def get_agent_settings(self, agent: str) -> AgentSettings:
        """Return the settings of the agent named `agent`. A team of simultaneous agents has the run-level ones."""
        condition = self.condition
        if condition.is_simultaneous and agent == TEAM_NAME:
            return condition.common_settings
        return condition.agent_settings[condition.agent_names.index(agent)]

    @property
    def labeled_condition(self) -> LabeledCondition:
        """The condition with its stored labels and overrides."""
        return LabeledCondition(self.condition, self.metadata["labels"], self.metadata.get("overrides", ()))

    @property
    def spaces(self) -> Spaces:
        """The observation and action spaces that the run was trained on."""
        return _parse_spaces(self.metadata["spaces"])

    @property
    def condition_id(self) -> str:
        """The hash that identifies the condition."""
        return self.metadata["condition_id"]

    @property
    def condition_name(self) -> str:
        """The default name of the condition's directory: <labels>-<condition id>."""
        return f"{format_directory_label(self.metadata['labels'])}-{self.condition_id}"

    @property
    def run_id(self) -> str:
        """The unique id <condition id>-seed<N>-<fingerprint>."""
        return f"{self.condition_id}-seed{self.metadata['seed']}-{self.metadata['fingerprint']}"

    @property
    def placement(self) -> tuple[str, str]:
        """The names of the backend and the device that the run was trained on."""
        return self.metadata["backend"], self.metadata["device"]
