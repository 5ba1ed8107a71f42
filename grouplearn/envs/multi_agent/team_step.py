"""The observation of simultaneous agents, as the training loop sees it."""

from typing import Any, NamedTuple

import numpy as np

from grouplearn.state import Array


class TeamStep(NamedTuple):
    """The observation of a `TeamEnv`: the result of a reset or a step, with one entry per agent in each list."""

    observations: list[Array]  # an absent agent keeps its last observation, or zeros before its first
    infos: list[dict[str, Any]]  # each has the agent's action mask, if there is one
    is_present: list[bool]  # whether the agent acts at the next step, or would if the episode had not been truncated
    rewards: list[float]
    terminations: list[bool]
    state: Array | None  # the environment's global state, if `TeamEnv.should_read_state`

    @property
    def data(self) -> bytes:
        """The content as bytes, which the determinism checks hash."""
        return b"".join(np.asarray(array).tobytes() for array in (*self.observations, self.is_present, self.rewards))
