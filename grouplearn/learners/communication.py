"""Learned messages between simultaneous agents or between voters. The joint learner trains them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval

from grouplearn.learners.base import QLearner, Weights, merge_weights, select_network_weights
from grouplearn.state import Array, StatefulComponents, StatefulContainer

MESSAGE_NETWORK_NAME = "message"


@dataclass
class MeanCommunication:
    """Each agent or voter computes a message from its observation, and reads the mean of the others' (CommNet)."""

    size: Annotated[int, Interval(ge=1, le=1024)] = 16
    """Number of floats in a message."""


def average_other_messages(messages: Any, is_present: Any) -> Any:
    """Return, for each agent, the mean of the `messages` of the other agents that are present, or 0 if there are none.

    The arguments are NumPy arrays or tensors, with the agent as their first dimension. `is_present` has 0 or 1, and a
    last dimension of size 1.
    """
    sent = messages * is_present
    return (sent.sum(0) - sent) / (is_present.sum(0) - is_present).clip(min=1)


def backpropagate_messages(received_gradients: Array, is_present: Array) -> Array:
    """Return the gradient of the messages in `average_other_messages`, given `is_present` and `received_gradients`."""
    scaled = received_gradients / (is_present.sum(0) - is_present).clip(min=1)
    return (scaled.sum(0) - scaled) * is_present


class CommunicatingLearner(StatefulContainer):
    """One agent's or voter's Q-network, in `q_learner`, and its message network, in `message_learner`.

    The input of the Q-network is the observation followed by the received message: see `append_messages`.
    """

    def __init__(self, q_learner: QLearner, message_learner: QLearner) -> None:
        self.q_learner, self.message_learner = q_learner, message_learner
        self.compute_q_values, self.select_greedy_action = q_learner.compute_q_values, q_learner.select_greedy_action
        self.pop_metrics, self.get_gradient_norm = q_learner.pop_metrics, q_learner.get_gradient_norm

    @property
    def is_exploring(self) -> bool:
        """Whether the noise of a plug-in Q-network applies."""
        return self.q_learner.is_exploring

    @is_exploring.setter
    def is_exploring(self, is_exploring: bool) -> None:
        self.q_learner.is_exploring = is_exploring

    def sync_target(self, tau: float = 1.0) -> None:
        """Move both target networks toward the online ones by the fraction `tau`."""
        self.q_learner.sync_target(tau)
        self.message_learner.sync_target(tau)

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the step size of both optimizers to `learning_rate`."""
        self.q_learner.set_learning_rate(learning_rate)
        self.message_learner.set_learning_rate(learning_rate)

    def get_weights(self) -> Weights:
        """Return the weights of the Q-network, and those of the message network with the prefix "message."."""
        return self.q_learner.get_weights() | merge_weights({MESSAGE_NETWORK_NAME: self.message_learner.get_weights()})

    def set_weights(self, weights: Weights) -> None:
        """Overwrite both online networks with `weights`, named as in `get_weights`."""
        self.q_learner.set_weights(exclude_message_weights(weights))
        self.message_learner.set_weights(select_network_weights(MESSAGE_NETWORK_NAME, weights))

    def get_stateful_components(self) -> StatefulComponents:
        """Return the learners of both networks."""
        return {"q": self.q_learner, MESSAGE_NETWORK_NAME: self.message_learner}


def exclude_message_weights(weights: Weights) -> Weights:
    """Return `weights` without those of a message network."""
    return {name: value for name, value in weights.items() if not name.startswith(f"{MESSAGE_NETWORK_NAME}.")}


def append_messages(
    learners: Sequence[CommunicatingLearner], observations: Sequence[Array], is_present: Sequence[bool]
) -> list[Array]:
    """Return each of `observations` followed by the message that its agent, in `learners`, receives.

    Only the agents that are marked in `is_present` send one.
    """
    pairs = zip(learners, observations, strict=True)
    # Each result is copied at once, since agents that share parameters share its memory.
    messages = np.array([learner.message_learner.compute_q_values(obs).tolist() for learner, obs in pairs], np.float32)
    received = average_other_messages(messages, np.array(is_present, np.float32)[:, None])
    return [np.concatenate(pair) for pair in zip(observations, received, strict=True)]


def build_voter_inputs(voters: Sequence[Any], obs: Array) -> list[Array]:
    """Return the input of each of `voters` for their common `obs`, with the others' messages if they communicate."""
    observations = [obs] * len(voters)
    is_communicating = isinstance(voters[0], CommunicatingLearner)
    return append_messages(voters, observations, [True] * len(voters)) if is_communicating else observations
