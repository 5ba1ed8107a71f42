"""Finds the pretrained runs that `agents.NAME.weights` refers to, without importing any of their plug-ins."""

import functools
import hashlib
from dataclasses import replace
from pathlib import Path

from grouplearn.settings import TEAM_NAME, RunConfig, SavedAgent, SavedWeights
from grouplearn.store import layout
from grouplearn.store.load_warnings import format_name_list
from grouplearn.store.run_index import collect_runs
from grouplearn.store.stored_run import StoredRun
from grouplearn.utils.errors import UsageError, build_unknown_name_error


class PretrainedResolver:
    """Resolves references to pretrained agents. It reads each directory once, for all conditions and seeds."""

    def __init__(self) -> None:
        self._load_runs = functools.cache(_load_finished_runs)
        self._hash_weights = functools.cache(hash_weights)

    def find_agent(self, reference: str, default_agent: str) -> SavedAgent:
        """Return the pretrained agent that `reference`, of the form PATH or PATH:agent, refers to.

        Without `:agent`, it is the agent named `default_agent`, or else the run's only agent.
        """
        path, agent = Path(reference).expanduser(), None
        if not path.exists() and ":" in reference:
            path_text, _, agent = reference.rpartition(":")
            path = Path(path_text).expanduser()
        if not reference or not path.is_dir():
            raise UsageError(
                f"weights={reference}: there is no such directory. "
                "Give a run directory, or a directory with the runs of one condition."
            )
        path = path.absolute()
        seed, run = next(iter(self._load_runs(path).items()))
        agent_names = run.metadata["agents"]
        if agent == TEAM_NAME and run.condition.is_simultaneous:
            raise UsageError(
                f"weights={reference}: a team of simultaneous agents is not one network. Name one of its agents, as in "
                f"PATH:{agent_names[0]}, or give only PATH to start from the agent with the same name."
            )
        if agent is None and len(agent_names) > 1 and default_agent not in agent_names:
            raise UsageError(
                f"weights={reference} has the agents {', '.join(agent_names)}. Name one, as in PATH:{agent_names[0]}."
            )
        if agent is None:
            agent = default_agent if default_agent in agent_names else agent_names[0]
        if agent not in agent_names:
            raise build_unknown_name_error("saved agent", agent, agent_names)
        return SavedAgent(run.condition_id, agent, seed if layout.is_run_directory(path) else None, str(path))

    def resolve_seed_config(self, config: RunConfig, seed: int) -> RunConfig:
        """Return `config` for `seed`, with `saved_weights` set to the exact weights that its agents start from."""
        if not config.condition.per_agent:
            return replace(config, seed=seed)
        saved_weights = {}
        for name, settings in zip(config.condition.agent_names, config.condition.per_agent, strict=True):
            if saved_agent := settings.weights:
                runs = self._load_runs(Path(saved_agent.path))
                run = runs.get(seed if saved_agent.seed is None else saved_agent.seed)
                if run is None:
                    raise UsageError(
                        f"agents.{name}.weights: {saved_agent.path} has no finished run of seed {seed}. Each run "
                        f"starts from the run with the same seed. Available: {format_name_list(set(map(str, runs)))}."
                    )
                saved_weights[name] = self._build_saved_weights(run, saved_agent.agent)
        return replace(config, seed=seed, saved_weights=saved_weights)

    def _build_saved_weights(self, run: StoredRun, agent: str) -> SavedWeights:
        assert run.result is not None
        update_count = run.result["agents"][run.condition.agent_names.index(agent)]["updates"]
        step_count = run.result["run"]["env_steps"]
        fingerprint = layout.strip_weights_digest(run.metadata["fingerprint"])
        return SavedWeights(str(run.path), agent, self._hash_weights(run.path), fingerprint, step_count, update_count)


def hash_weights(run_directory: Path) -> str:
    """Return the digest of the weights file in `run_directory`."""
    return hashlib.sha256((run_directory / layout.WEIGHTS_FILE).read_bytes()).hexdigest()[:16]


def _load_finished_runs(path: Path) -> dict[int, StoredRun]:
    """Return the finished runs under `path`, by seed. Raise UsageError unless they belong to exactly one condition."""
    collection = collect_runs(path)
    condition_names = {run.condition_name for run in collection.finished}
    if not condition_names:
        raise UsageError(" ".join([f"{path} holds no finished run.", *map(str, collection.exclusions[:1])]))
    if len(condition_names) > 1:
        raise UsageError(
            f"{path} holds runs of several conditions. Give the directory of one: {format_name_list(condition_names)}."
        )
    return {run.metadata["seed"]: run for run in collection.finished}
