"""The records that the training loop yields to loggers.

The field names of `UpdateRecord` and `EvaluationRecord` are used as CSV column names, so they must not change.
"""

from collections.abc import Sequence
from typing import NamedTuple


class ActionRecord(NamedTuple):
    """The acting agent's exploration statistics for one episode."""

    epsilon: float | None  # at the last step. None for continuous actions
    action_counts: list[int]  # how often each action was taken. Empty for continuous actions


class UpdateRecord(NamedTuple):
    """One agent's update metrics for one episode."""

    updates: int  # cumulative over the run, and summed over the agent's learners
    q: float | None  # mean Q(s, a) over the episode's updates. None if it had none
    loss: float | None  # mean loss over the episode's updates. None if it had none


class EpisodeRecord(NamedTuple):
    """One training episode."""

    episode: int  # from 1
    agent: str  # the acting agent's name
    length: int
    reward: float  # the episode return
    env_steps: int  # cumulative, over all agents
    own_steps: int  # cumulative, of the acting agent
    complete: bool  # False if a step or update budget truncated the episode
    outcomes: list[float]  # the values of the environment's `outcome_keys` in the last `info`
    action_record: ActionRecord
    update_records: list[UpdateRecord]  # one per agent
    agent_returns: Sequence[float] = ()  # of each simultaneous agent. `agent` is then "team", and `reward` their mean


class EvaluationRecord(NamedTuple):
    """One evaluation episode of one agent."""

    episode: int  # the number of training episodes before the evaluation
    agent: str
    final: bool  # True after training, and False for a periodic evaluation
    length: int
    reward: float  # the episode return
    env_steps: int  # training steps before the evaluation, over all agents
    own_steps: int  # training steps before the evaluation, of this agent
    outcomes: list[float]  # the values of the environment's `outcome_keys` in the last `info`
    overestimation_biases: list[float]  # per step. Empty except in the first few episodes of the final evaluation


class MetricRecord(NamedTuple):
    """One value of a metric."""

    agent: str  # "" for a metric of the whole run
    env_steps: int
    metric: str
    value: float
