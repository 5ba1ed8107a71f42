"""The network inputs of simultaneous agents, and the policy of the whole team."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from grouplearn.envs.multi_agent.team_step import TeamStep
from grouplearn.learners.communication import CommunicatingLearner, append_messages
from grouplearn.replay.batch import mask_of, with_mask
from grouplearn.state import Array
from grouplearn.training.agent import Action, Info, Policy


def append_index_input(obs: Array, index_input: Array | None) -> Array:
    """Return `obs` followed by `index_input`, if that is set, and with the same action mask."""
    if index_input is None:
        return obs
    extended_obs, mask = np.concatenate((obs, index_input)), mask_of(obs)
    return extended_obs if mask is None else with_mask(extended_obs, mask)


class TeamInputs:
    """Extends each agent's observation by its entry in `index_inputs`, and by any messages of its `learners`."""

    def __init__(self, index_inputs: Sequence[Array | None], learners: Sequence[Any]) -> None:
        self._index_inputs, self._has_indices = index_inputs, any(entry is not None for entry in index_inputs)
        self._senders = learners if isinstance(learners[0], CommunicatingLearner) else None

    def append_indices(self, step: TeamStep) -> list[Array]:
        """Return the observations of `step` as replay buffers store them."""
        if not self._has_indices:
            return step.observations
        return list(map(append_index_input, step.observations, self._index_inputs))

    def append_messages(self, observations: list[Array], step: TeamStep) -> list[Array]:
        """Return the networks' inputs at `step`, for the `observations` that `append_indices` returned."""
        return append_messages(self._senders, observations, step.is_present) if self._senders else observations


class TeamPolicy:
    """Applies each of `policies` to its agent's entry of `inputs`. The action of an absent agent is None."""

    def __init__(self, policies: Sequence[Policy], inputs: TeamInputs) -> None:
        self.policies, self._inputs = policies, inputs

    def begin_episode(self, rng: np.random.Generator) -> None:
        """Start an episode, in which all agents' random choices use `rng`."""
        for policy in self.policies:
            policy.begin_episode(rng)

    def compute_inputs(self, step: TeamStep) -> list[Array]:
        """Return the input of each agent's network at `step`."""
        return self._inputs.append_messages(self._inputs.append_indices(step), step)

    def select_action(self, obs: Any, info: Info) -> list[Action]:
        """Return each agent's action for the `TeamStep` `obs`, which has the action masks. `info` is unused."""
        agents = zip(self.policies, self.compute_inputs(obs), obs.infos, obs.is_present, strict=True)
        return [policy.select_action(inputs, mask_info) if acts else None for policy, inputs, mask_info, acts in agents]

    def compute_q_value(self, obs: Any, action: Action) -> float:
        """Raise NotImplementedError: a team has no single Q-value of `obs` and `action`. Each of `policies` has one."""
        raise NotImplementedError
