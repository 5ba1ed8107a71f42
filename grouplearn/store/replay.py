"""Reads the replay buffers in a run's checkpoint as named arrays."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from grouplearn.learners.parameter_sharing import list_input_spaces
from grouplearn.replay.batch import RowLayout
from grouplearn.replay.buffer import ReplayBuffer
from grouplearn.replay.decoding import decode_rows
from grouplearn.state import Array, State
from grouplearn.store import checkpoint
from grouplearn.store.migrations import upgrade_checkpoint
from grouplearn.store.policies import resolve_agent_name
from grouplearn.store.stored_run import StoredRun
from grouplearn.training.replay_factory import ReplayPlan, build_row_layout, build_team_layout, plan_replay_groups
from grouplearn.utils.errors import UsageError


def load_replay(run_dir: str | Path, agent: str | None = None) -> dict[str, Any]:
    """Load the transitions in a run's replay buffers, from its final checkpoint or an unfinished run's checkpoint.

    Args:
        run_dir: The run's directory, as in the `run_dir` column of `load_results`.
        agent: Agents that differ in `learner.gamma`, `learner.n_step` or `replay.capacity` have separate sets of
            buffers. This names the agent whose set to load. The default is the first agent that is not frozen.

    Returns:
        Arrays with one entry per transition, ordered by buffer and then from oldest to newest:

        - `obs`, `action`, `reward`, `discount` and `next_obs`, as the learners sample them. Images are assembled when
          they are indexed. Continuous actions are in [−1, 1], and a voting ensemble's action is its votes.
        - `source_agent`, the roster index of the agent that acted; `episode`, from 1; and `step`, from 0. They are −1
          for transitions that version 0.3.1 or earlier stored.
        - `step_reward`, `terminated` and `truncated` of that one step, even if the transition spans n steps.
        - `buffer`, the index of the replay buffer. With private buffers, it is the roster index of their owner.
        - `next_mask`, the legal actions after `next_obs`, only if the environment returned action masks.

    Raises:
        UsageError: `run_dir` is not an intact run or has no checkpoint, or `agent` is unknown or frozen.
    """
    return read_replay(StoredRun.open(run_dir), agent)


def read_replay(run: StoredRun, agent: str | None = None) -> dict[str, Any]:
    """Return `load_replay` of `run` and `agent`."""
    agent_index = None if agent is None else run.condition.agent_names.index(resolve_agent_name(run, agent))
    group_index, plan, pipeline_index = _find_pipeline(run, agent_index)
    group_state, spaces, layout = _read_group_state(run), plan.spaces, plan.layout
    if group_index:
        group_state = group_state[f"other_replay{group_index - 1}"]
    context_state = group_state[f"feed{pipeline_index}"]["wiring"]
    keys = itertools.takewhile(context_state.__contains__, (f"memory{index}" for index in itertools.count()))
    tables = [_read_rows(context_state.pop(key), layout) for key in keys]
    if not any(map(len, tables)):
        raise UsageError(f"The checkpoint of {run.path} has no transitions in buffers from wiring.new_memory().")
    buffer_indices = np.repeat(np.arange(len(tables)), list(map(len, tables)))
    frames = None
    if spaces.has_images:
        frames = np.empty((len(group_state["frames"]["references"]), *spaces.obs_shape[1:]), np.uint8)
        chunks, start = group_state["frames"]["chunks"], 0
        while chunks:  # each chunk is freed after it is copied, so that no frame is in RAM twice
            chunk = chunks.pop(0)
            frames[start : start + len(chunk)] = chunk
            start += len(chunk)
    rows = tables[0] if len(tables) == 1 else np.concatenate(tables)
    if layout.extra_action_size:  # joint transitions
        member = agent_index or 0
        layout = build_row_layout(list_input_spaces(run.condition, run.spaces)[member])
        rows, is_present = build_team_layout(run.condition, run.spaces).extract_member_rows(rows, member, layout)
        buffer_indices = buffer_indices[is_present]
    return decode_rows(rows, layout, frames) | {"buffer": buffer_indices}


def _find_pipeline(run: StoredRun, agent_index: int | None) -> tuple[int, ReplayPlan, int]:
    """Return the index and plan of the replay group, and the pipeline's index, for the agent of `run` at `agent_index`.

    If that is None, return those of the first agent that is not frozen.
    """
    for group_index, plan in enumerate(plan_replay_groups(run.condition, run.spaces)):
        for pipeline_index, writers in enumerate(plan.group_writers_by_pipeline().values()):
            indices = plan.agent_indices if plan.layout.extra_action_size else [plan.agent_indices[i] for i in writers]
            if agent_index is None or agent_index in indices:
                return group_index, plan, pipeline_index
    subject = "Every agent" if agent_index is None else run.condition.agent_names[agent_index]
    raise UsageError(f"{subject} is frozen in {run.path}, and a frozen agent has no replay buffer.")


def _read_group_state(run: StoredRun) -> State:
    """Return the agent group's state in the checkpoint of `run`. Raise UsageError with the remedy if it has none."""
    try:
        state = checkpoint.load_checkpoint(checkpoint.find_checkpoint_path(run.path))
    except FileNotFoundError:
        if run.result:
            raise UsageError(
                f"{run.path} kept no final checkpoint, and so no replay buffer. Train it again with keep_state=true "
                "and a new output_dir. Its budget must be longer than its first episode."
            ) from None
        raise UsageError(
            f"{run.path} is unfinished and has not written a checkpoint yet. Wait for one, or lower checkpoint_seconds."
        ) from None
    return upgrade_checkpoint(state)["trainer"]["team"]


def _read_rows(buffer_state: State, layout: RowLayout) -> Array:
    """Return the rows in the checkpoint state `buffer_state` with `layout`, from oldest to newest."""
    chunks = buffer_state["rows"]
    row_count = sum(map(len, chunks)) if isinstance(chunks, list) else len(chunks)
    buffer = ReplayBuffer(max(1, row_count), layout)
    buffer.load(buffer_state)
    return np.roll(buffer.table[:row_count], -buffer.added_count, axis=0)
