"""Example plug-ins: a selector, an ε schedule, a sharing rule, a network and an environment."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from torch import nn

from grouplearn.replay.batch import Experience
from grouplearn.state import State
from grouplearn.training.progress import Progress
from grouplearn.training.sharing import Private


def fewest_steps(progress: Progress, rng: np.random.Generator) -> int:
    """Select the agent that has acted for the fewest steps in `progress`. This selector does not use `rng`."""
    return int(np.argmin(progress.own_steps))


def by_own_episodes(progress: Progress, scale: float) -> float:
    """Return ε = `scale` / (1 + n), where n is the number of episodes of the acting agent in `progress`."""
    return scale / (1 + len(progress.own_history[progress.actor]))


@dataclass
class EveryNth(Private):
    """A sharing rule with private replay buffers, in which every `n`-th transition goes to all agents."""

    n: int
    count: int = 0  # transitions so far

    def store(self, actor: int, experience: Experience) -> None:
        """Add the transition `experience` to the replay buffer of the acting agent `actor`, or to all buffers."""
        self.count += 1
        for buffer in self.memories if self.count % self.n == 0 else [self.memories[actor]]:
            buffer.add(experience)

    def state(self) -> State:
        """Return the checkpoint state, like torch's `state_dict`."""
        return {"count": self.count}

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`."""
        self.count = state["count"]


def tanh_network(obs_shape: tuple[int, ...], outputs: int, hidden: tuple[int, ...]) -> nn.Module:
    """Build an MLP from `obs_shape` to `outputs` values, with one tanh layer whose width is the first in `hidden`."""
    return nn.Sequential(nn.Linear(obs_shape[0], hidden[0]), nn.Tanh(), nn.Linear(hidden[0], outputs))


class Corridor(gym.Env[int, int]):
    """A corridor of `length` cells. Each step has a reward of −1, and the episode terminates in the rightmost cell."""

    def __init__(self, length: int) -> None:
        self.length, self.cell = length, 0
        self.observation_space = gym.spaces.Discrete(length)  # type: ignore[assignment]
        self.action_space = gym.spaces.Discrete(2)  # type: ignore[assignment]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        """Seed the environment with `seed`, and start in the leftmost cell. `options` is unused."""
        super().reset(seed=seed)
        self.cell = 0
        return self.cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        """Move left if `action` is 0, and right if it is 1."""
        self.cell = max(0, self.cell + (1 if action else -1))
        return self.cell, -1.0, self.cell == self.length - 1, False, {}
