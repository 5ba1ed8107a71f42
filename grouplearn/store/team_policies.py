"""Loads the policy of all simultaneous agents of a run."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from grouplearn.envs.multi_agent.team_step import TeamStep
from grouplearn.state import Array
from grouplearn.training.agent import Action, Info, Policy
from grouplearn.utils.errors import UsageError, build_unknown_name_error

InputValidator = Callable[[ArrayLike, Info | None], tuple[Array, Info]]
"""Checks and converts the arguments of one agent's loaded policy."""


def wrap_team_policy(
    policy: Policy, validators: Mapping[str, InputValidator], obs_shapes: Mapping[str, tuple[int, ...]]
) -> Callable[..., dict[str, Action]]:
    """Return the team's `policy` as a function of dicts by agent name, as PettingZoo environments use them.

    `validators` and `obs_shapes` have one entry per agent, in roster order.
    """

    def select_greedy_actions(
        observations: Mapping[str, ArrayLike], infos: Mapping[str, Info] | None = None
    ) -> dict[str, Action]:
        if not isinstance(observations, Mapping):
            raise UsageError(
                "A team's policy takes a dict of observations by agent name. For one agent, name it in load_policy."
            )
        if unknown_names := observations.keys() - validators.keys():
            raise build_unknown_name_error("agent", unknown_names.pop(), validators)
        inputs: list[Any] = [
            validate(observations[name], infos.get(name) if infos else None)
            if name in observations
            else (np.zeros(obs_shapes[name], np.float32), {})
            for name, validate in validators.items()
        ]
        is_present = [name in observations for name in validators]
        step: Any = TeamStep([obs for obs, _ in inputs], [info for _, info in inputs], is_present, [], [], None)
        actions = zip(validators, policy.select_action(step, {}), strict=True)
        return {name: action for name, action in actions if name in observations}

    return select_greedy_actions
