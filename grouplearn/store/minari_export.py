"""Writes the episodes in a run's replay buffers as a Minari dataset."""

import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from grouplearn.envs.adapter.actions import ACTION_MASK_KEY
from grouplearn.state import Array
from grouplearn.store.replay import read_replay
from grouplearn.store.stored_run import StoredRun
from grouplearn.training.dataset import AGENTS_KEY, SOURCE_AGENT_KEY, build_observation_space, get_dataset_directory
from grouplearn.training.replay_factory import plan_replay_groups
from grouplearn.training.sac_agent import ActionScaler
from grouplearn.utils.errors import UsageError


class ExportSummary(NamedTuple):
    """What `export_to_minari` wrote."""

    directory: Path
    episode_count: int
    step_count: int
    omitted_step_count: int  # steps of episodes that the replay buffers hold only in part


def export_to_minari(run: StoredRun, dataset_id: str) -> ExportSummary:
    """Write the complete episodes in the replay buffers of `run` as the new local Minari dataset `dataset_id`.

    No code of the run is imported. Raise UsageError if the dataset exists, or if `run` has no complete episode.
    """
    directory, condition = get_dataset_directory(dataset_id), run.condition
    if directory.exists():
        raise UsageError(f"The dataset {dataset_id} already exists in {directory}. Use another name or version.")
    if condition.is_voting:
        raise UsageError(f"{run.path} stores a voting ensemble's votes, not its actions. Read them with load_replay.")
    if run.spaces.agents or run.spaces.action_sizes:
        subject = "simultaneous agents" if run.spaces.agents else "MultiDiscrete actions"
        raise UsageError(f"{run.path} has {subject}, which cannot be exported. Read its transitions with load_replay.")
    pipelines = plan_replay_groups(condition, run.spaces)[0].group_writers_by_pipeline()
    key = max(pipelines, key=lambda key: key.capacity, default=None)
    replay = read_replay(run, condition.agent_names[pipelines[key][0]] if key else None)
    assert key  # without a pipeline, `read_replay` raises
    episodes, stored_step_count = _find_complete_episodes(replay)
    if not episodes:
        remedy = "Train it again with a larger replay.capacity."
        if (replay["episode"] < 0).all():
            remedy = "Version 0.3.1 and earlier did not record episode boundaries, so train it again."
        raise UsageError(f"The replay buffers of {run.path} hold no complete episode. {remedy}")

    import minari

    action_space: gym.Space[Any] = gym.spaces.Discrete(run.spaces.actions)
    if bounds := run.spaces.bounds:
        low, high = (np.array(bound, bounds.dtype).reshape(bounds.shape) for bound in (bounds.low, bounds.high))
        action_space = gym.spaces.Box(low, high, dtype=low.dtype.type)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"(`\w+` is set to|env_spec is) None")  # optional metadata
            dataset = minari.create_dataset_from_buffers(
                dataset_id,
                _generate_episode_buffers(run, replay, episodes, key.n_step),
                observation_space=build_observation_space(run.spaces),
                action_space=action_space,
                algorithm_name=run.metadata["labels"].get("algorithm", "dqn"),
                description=f"Replay of the grouplearn run {run.condition_name}, seed {run.metadata['seed']}.",
                jpeg_encoding=False,  # JPEG is lossy
            )
        dataset.storage.update_metadata({AGENTS_KEY: condition.agent_names})
    except BaseException:  # a partial dataset would load as a valid one
        shutil.rmtree(directory, ignore_errors=True)
        raise
    return ExportSummary(directory, len(episodes), dataset.total_steps, stored_step_count - dataset.total_steps)


def _find_complete_episodes(replay: dict[str, Any]) -> tuple[list[Array], int]:
    """Return the row indices of each complete episode in `replay`, and the number of distinct steps in `replay`.

    A step that is terminal only for TD targets, such as a lost life, ends an episode here.
    """
    is_unknown, is_done = replay["episode"] < 0, replay["terminated"] | replay["truncated"]
    # This sorts the steps, and drops the copies that a sharing rule stored in other buffers.
    step_ids, row_indices = np.unique(replay["episode"] << 32 | replay["step"], return_index=True)
    row_indices = row_indices[step_ids >= 0]
    episodes: list[Array] = []
    for rows in np.split(row_indices, np.flatnonzero(np.diff(replay["episode"][row_indices])) + 1):
        if len(rows) and replay["step"][rows[-1]] == len(rows) - 1 and is_done[rows[-1]]:
            episodes += np.split(rows, np.flatnonzero(is_done[rows[:-1]]) + 1)
    return episodes, len(row_indices) + int(is_unknown.sum())


def _generate_episode_buffers(
    run: StoredRun, replay: dict[str, Any], episodes: list[Array], n_step: int
) -> Iterator[object]:
    """Yield a Minari `EpisodeBuffer` for each of `episodes`, the row indices of `n_step` transitions in `replay`."""
    from minari.data_collector import EpisodeBuffer

    scaler = ActionScaler(run.spaces.bounds) if run.spaces.bounds else None
    for rows in episodes:
        actions = replay["action"][rows]
        infos = {SOURCE_AGENT_KEY: np.full(len(rows) + 1, replay["source_agent"][rows[0]])}
        if "next_mask" in replay:  # the buffer has no mask for the first n observations
            infos[ACTION_MASK_KEY] = np.ones((len(rows) + 1, run.spaces.actions), np.int8)
            infos[ACTION_MASK_KEY][np.minimum(np.arange(len(rows)) + n_step, len(rows))] = replay["next_mask"][rows]
        fields: dict[str, Any] = {
            "observations": np.concatenate([replay["obs"][rows], replay["next_obs"][rows[-1:]]]),
            "actions": np.array([scaler.scale_action(action) for action in actions]) if scaler else actions,
            "rewards": replay["step_reward"][rows].astype(np.float64),
            "terminations": replay["terminated"][rows],
            "truncations": replay["truncated"][rows],
        }
        yield EpisodeBuffer(**fields, infos=infos)
