"""The `Sampler` protocol, and the sampler that mixes several replay buffers in one minibatch."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from grouplearn.replay.buffer import ReplayBuffer
from grouplearn.state import Array, StatefulComponents, StatefulContainer, name_by_index


class SamplerProgress(Protocol):
    """The attributes of `training.progress.Progress` that samplers read."""

    steps: int

    @property
    def fraction_done(self) -> float:
        """The fraction of the budget that is used."""


class Sampler(Protocol):
    """Draws one learner's minibatches from one or more replay buffers. The built-in samplers are also `Stateful`."""

    feedback: Callable[[Array], None] | None
    """Receives the TD errors of the latest sample. None if they are not needed, which avoids a GPU synchronization."""

    def available(self) -> int:
        """Return the number of transitions that can be sampled."""

    def begin_episode(self, progress: SamplerProgress) -> None:
        """Start an episode, and advance any schedule to `progress`."""

    def sample(self, into: Array) -> None:
        """Fill each row of `into` with a sampled transition."""


class MixedSampler(StatefulContainer):
    """Fills `agent_fraction` of each minibatch from `samplers[agent_index]`, and the rest from the other `samplers`.

    `rng` divides the rest among the other samplers, such that each of their transitions is equally likely.
    """

    def __init__(
        self, samplers: list[Sampler], agent_index: int, agent_fraction: float, rng: np.random.Generator
    ) -> None:
        self._samplers = [samplers[agent_index], *samplers[:agent_index], *samplers[agent_index + 1 :]]
        self._agent_fraction, self._rng = agent_fraction, rng
        self._sampled_spans: list[tuple[Sampler, slice]] = []  # the rows that each sampler filled in the latest sample
        needs_td_errors = samplers[agent_index].feedback
        self.feedback: Callable[[Array], None] | None = self._forward_td_errors if needs_td_errors else None

    @property
    def buffers(self) -> list[ReplayBuffer]:
        """The replay buffers that this sampler draws from."""
        return [buffer for sampler in self._samplers for buffer in getattr(sampler, "buffers", ())]

    def available(self) -> int:
        """Return the total number of transitions that the samplers can draw from."""
        return sum(sampler.available() for sampler in self._samplers)

    def begin_episode(self, progress: SamplerProgress) -> None:
        """Start an episode in each sampler, at `progress`."""
        for sampler in self._samplers:
            sampler.begin_episode(progress)

    def sample(self, into: Array) -> None:
        """Fill each row of `into`. If the agent's buffer is empty, or all others are, the nonempty ones fill it."""
        agent_size, *other_sizes = [sampler.available() for sampler in self._samplers]
        row_count, other_total = len(into), sum(other_sizes)
        if not agent_size:
            agent_row_count = 0
        elif not other_total:
            agent_row_count = row_count
        else:
            agent_row_count = round(self._agent_fraction * row_count)
        other_row_counts = [row_count - agent_row_count]
        if len(other_sizes) > 1 and other_total:
            probabilities = [size / other_total for size in other_sizes]
            other_row_counts = self._rng.multinomial(row_count - agent_row_count, probabilities).tolist()
        self._sampled_spans, start = [], 0
        for sampler, count in zip(self._samplers, [agent_row_count, *other_row_counts], strict=False):
            if count:
                span = slice(start, start + count)
                start += count
                sampler.sample(into[span])
                self._sampled_spans.append((sampler, span))

    def get_stateful_components(self) -> StatefulComponents:
        """Return the samplers and the random generator."""
        return name_by_index("sampler", self._samplers) | {"rng": self._rng}

    def _forward_td_errors(self, td_errors: Array) -> None:
        """Pass each sampler the `td_errors` of the rows that it filled."""
        for sampler, span in self._sampled_spans:
            if sampler.feedback:
                sampler.feedback(td_errors[span])
