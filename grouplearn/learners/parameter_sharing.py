"""Finds the simultaneous agents with equal spaces, and the index input of a network that they share."""

from dataclasses import replace

import numpy as np

from grouplearn.envs.base import Spaces
from grouplearn.settings import Condition
from grouplearn.state import Array


def group_agents_by_spaces(condition: Condition, spaces: Spaces) -> list[list[int]]:
    """Return the indices of each set of agents in `condition` whose `spaces` are equal, in roster order."""
    indices_by_spaces: dict[Spaces, list[int]] = {}
    for index, agent_spaces in enumerate(spaces.list_agent_spaces(len(condition.agent_names))):
        indices_by_spaces.setdefault(agent_spaces, []).append(index)
    return list(indices_by_spaces.values())


def group_agents_by_network(condition: Condition, spaces: Spaces) -> list[list[int]]:
    """Return the indices of the agents that use each network, for `condition` and the environment's `spaces`."""
    if condition.parameter_sharing:
        return group_agents_by_spaces(condition, spaces)
    return [[index] for index in range(len(condition.agent_names))]


def build_index_inputs(condition: Condition, spaces: Spaces) -> list[Array | None]:
    """Return what each agent of `condition` appends to its observations in `spaces`, or None if it appends nothing.

    That is its index among the agents that share its network: one-hot after a vector, and in binary after an image,
    as one uniform channel per bit.
    """
    agent_spaces = spaces.list_agent_spaces(len(condition.agent_names))
    inputs: list[Array | None] = [None] * len(agent_spaces)
    for indices in filter(lambda indices: len(indices) > 1, group_agents_by_network(condition, spaces)):
        frame_shape, bits = agent_spaces[indices[0]].obs_shape[1:], np.arange((len(indices) - 1).bit_length())
        for position, index in enumerate(indices):
            if frame_shape:
                inputs[index] = np.tile(255 * (position >> bits & 1)[:, None, None], frame_shape).astype(np.uint8)
            else:
                inputs[index] = (np.arange(len(indices)) == position).astype(np.float32)
    return inputs


def list_input_spaces(condition: Condition, spaces: Spaces) -> list[Spaces]:
    """Return the `spaces` of each agent in `condition`, with any index input as part of the observation."""
    agents = zip(
        spaces.list_agent_spaces(len(condition.agent_names)), build_index_inputs(condition, spaces), strict=True
    )
    return [
        own
        if index_input is None
        else replace(own, obs_shape=(own.obs_shape[0] + len(index_input), *own.obs_shape[1:]))
        for own, index_input in agents
    ]
