"""Converts conditions and checkpoints of older run formats to the current one, in memory. No file is modified."""

import math

from grouplearn.settings import AGENT_SECTIONS
from grouplearn.state import State
from grouplearn.utils.atomic_io import Json


def upgrade_condition(stored: Json, run_format: int) -> Json:
    """Return `stored`, the `condition` entry of a run.json of format `run_format`, in the current format."""
    if run_format >= 2:
        return stored
    roster = dict(stored["roster"])
    learning_rates, stored = roster.pop("lr", None), stored | {"roster": roster}
    if not learning_rates:
        return stored
    # The only per-agent setting of format 1 was roster.lr, which overrode learner.lr.
    sections = {"algorithm": {"kind": "dqn"}} | {name: stored[name] for name in AGENT_SECTIONS if name in stored}
    per_agent = [sections | {"learner": stored["learner"] | {"lr": learning_rate}} for learning_rate in learning_rates]
    return stored | {"learner": per_agent[0]["learner"], "per_agent": per_agent}


def upgrade_checkpoint(state: State) -> State:
    """Return the checkpoint `state` in the current format."""
    state = {"cpu_seconds": math.nan} | state  # formats 1 and 2 did not record it
    if state.get("format", 1) >= 2:
        return state
    trainer_state = state["trainer"]
    agent_count = len(trainer_state["progress"]["counters"]["own_steps"])
    return state | {"trainer": trainer_state | {"team": _upgrade_group_state(trainer_state["team"], agent_count)}}


def _upgrade_group_state(old_state: State, agent_count: int) -> State:
    """Split the agent group's `old_state` by agent. In format 1 it held all networks, buffers and one ε schedule."""
    replay_state = dict(old_state["wiring"])
    group_state = (
        _select_existing_keys(old_state, "selector", "selector_rng")
        | {"exploration_rng": old_state["rng"]}
        | _select_existing_keys(replay_state, "frames")
    )
    replay_state.pop("frames", None)
    group_state["feed0"] = _select_existing_keys(old_state, "sharing") | {"wiring": replay_state}
    networks_per_agent = sum(key.startswith("member") for key in old_state) // agent_count
    for agent_index in range(agent_count):
        agent_state = group_state[f"agent{agent_index}"] = _select_existing_keys(old_state, "schedule", "decision")
        for network_index in range(networks_per_agent):
            network_state = old_state[f"member{agent_index * networks_per_agent + network_index}"]
            agent_state |= {f"{key}{network_index}": value for key, value in network_state.items()}
    return group_state


def _select_existing_keys(state: State, *keys: str) -> State:
    return {key: state[key] for key in keys if key in state}
