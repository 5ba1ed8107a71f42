"""Sharing rules, which decide which replay buffers store each transition, and which buffers each learner samples.

The plug-in interface calls a replay buffer a `memory`, a transition an `experience`, a random generator a `stream`,
the `ReplayContext` `wiring`, and the index of the acting agent `actor`.
"""

from dataclasses import dataclass, field
from typing import ClassVar, Literal, Protocol

import numpy as np

from grouplearn.learners.base import Learner
from grouplearn.replay.batch import Batch, Experience, RowLayout, mask_of, with_mask
from grouplearn.replay.buffer import FrameReplayBuffer, ReplayBuffer
from grouplearn.replay.frame_store import FrameStore
from grouplearn.replay.origin import OriginTracker
from grouplearn.replay.samplers import MixedSampler, Sampler
from grouplearn.settings import Fraction, PositiveInt, ReplaySettings
from grouplearn.state import State, StatefulComponents, StatefulContainer, name_by_index
from grouplearn.utils.errors import UsageError
from grouplearn.utils.seeding import make_rng


@dataclass
class ReplayContext(StatefulContainer):
    """The factory of a sharing rule's replay buffers, samplers and random generators, which are checkpointed."""

    learners: list[Learner]  # of all agents, in roster order
    sampling: list[ReplaySettings]  # for each learner, the settings of its samplers
    replay: ReplaySettings  # the settings of the replay buffers
    actions: int  # the number of discrete actions, or the size of a continuous action
    columns: RowLayout
    frames: FrameStore | None  # None for vector observations
    seed: int
    memories: list[ReplayBuffer] = field(default_factory=list)  # the replay buffers that `new_memory` has created

    def __post_init__(self) -> None:
        self.origins = OriginTracker()
        self._rngs: list[np.random.Generator] = []
        self._single_row_batch, self._staging_buffer = Batch(1, self.columns), ReplayBuffer(1, self.columns)

    def new_memory(self, capacity: int | None = None) -> ReplayBuffer:
        """Create a replay buffer for `capacity` transitions. The default is `replay.capacity`."""
        capacity = capacity or self.replay.capacity
        if self.frames:
            self.memories.append(FrameReplayBuffer(capacity, self.columns, self.frames, self.origins))
        else:
            self.memories.append(ReplayBuffer(capacity, self.columns, self.origins))
        return self.memories[-1]

    def new_stream(self) -> np.random.Generator:
        """Create an independent random generator, derived from the run's seed."""
        self._rngs.append(make_rng(self.seed, "sampling", len(self._rngs) + 1))
        return self._rngs[-1]

    def new_sampler(self, memory: ReplayBuffer, learner: int | None = None) -> Sampler:
        """Create a sampler of the replay buffer `memory`, uniform or prioritized, for the learner at index `learner`.

        `learner` may be omitted if all learners have the same sampling settings.
        """
        # The samplers are imported lazily because they import Numba, which would slow down the planning of a sweep.
        from grouplearn.replay.uniform import UniformSampler

        distinct_settings = {
            (replay.prioritized, replay.alpha, replay.beta, replay.beta_steps) for replay in self.sampling
        }
        if learner is None and len(distinct_settings) > 1:
            raise UsageError(
                "The agents differ in replay.prioritized, replay.alpha, replay.beta or replay.beta_steps, so the "
                "sharing rule must pass the index of each sampler's learner: new_sampler(memory, index)."
            )
        settings = self.sampling[learner or 0]
        if not settings.prioritized:
            return UniformSampler(memory, self.new_stream())
        from grouplearn.replay.prioritized import PrioritizedSampler

        return PrioritizedSampler(memory, self.new_stream(), settings, self.columns.weight_column)

    def td_error(self, agent: int, experience: Experience) -> float:
        """Return the TD error of the transition `experience` for the agent at index `agent`."""
        obs, action, reward, discount, next_obs = experience
        if self.frames:  # the row gets its frame indices below
            placeholder = np.zeros(self.columns.obs_size, np.float32)
            mask = mask_of(next_obs)
            masked_placeholder = placeholder if mask is None else with_mask(placeholder, mask)
            experience = Experience(placeholder, action, reward, discount, masked_placeholder)
        self._staging_buffer.add(experience)
        self._single_row_batch.rows[...] = self._staging_buffer.table
        if self.frames:
            self.frames.attach_unstored_transition(self._single_row_batch, obs, next_obs)
        self.learners[agent].compute_td_errors(self._single_row_batch)
        return float(self.learners[agent].get_td_errors()[0])

    def get_stateful_components(self) -> StatefulComponents:
        """Return the replay buffers and the random generators."""
        return name_by_index("memory", self.memories) | name_by_index("stream", self._rngs)


class SharingProtocol(Protocol):
    """The methods of a sharing rule."""

    def connect(self, wiring: ReplayContext) -> list[Sampler]:
        """Create the replay buffers with `wiring`, and return one sampler for each of `wiring.learners`."""

    def store(self, actor: int, experience: Experience) -> None:
        """Store the transition `experience`, which the agent at index `actor` collected."""


class SharingRule:
    """The capability flags of a sharing rule, which validation and resource estimates read before training.

    These defaults also apply to a plug-in that does not inherit from this class: read them with `has_capability`.
    """

    votes: ClassVar[bool] = False
    """Whether the run's single agent is a voting ensemble."""
    needs_vectors: ClassVar[bool] = False
    """Whether the rule supports only vector observations."""
    memory_each: ClassVar[bool] = False
    """Whether each agent has a private replay buffer of `replay.capacity` transitions."""
    stores_copies: ClassVar[bool] = False
    """Whether one transition may be stored in several replay buffers."""
    splits_capacity: ClassVar[bool] = False
    """Whether `replay.capacity` is divided evenly among the agents' replay buffers."""


def is_built_in(rule: object) -> bool:
    """Return whether the class of `rule` is in this module. Such a rule stores each transition at once, unchanged."""
    return type(rule).__module__ == __name__


def has_capability(rule: object, flag_name: str) -> bool:
    """Return the flag `flag_name` of `rule`, an instance or a class, or the default that `SharingRule` declares."""
    return bool(getattr(rule, flag_name, getattr(SharingRule, flag_name)))


@dataclass
class Shared(SharingRule):
    """One replay buffer, which all agents write to and sample from."""

    def connect(self, wiring: ReplayContext) -> list[Sampler]:
        """Create the replay buffer with `wiring`, and return a sampler of it for each learner."""
        self.memory = wiring.new_memory()
        return [wiring.new_sampler(self.memory, learner_index) for learner_index in range(len(wiring.learners))]

    def store(self, actor: int, experience: Experience) -> None:
        """Add the transition `experience` to the replay buffer, regardless of `actor`."""
        self.memory.add(experience)


@dataclass
class ClassSpecific(Shared):
    """CS-DQN: a voting ensemble with one network per action. Each learns from its own votes in one replay buffer."""

    explore: Literal["voters", "team"] = "voters"
    """With probability ε, each voter votes at random (protocol=cs_dqn), or the ensemble takes a random legal action."""

    votes = True


@dataclass
class Private(SharingRule):
    """One replay buffer per agent, for its own transitions. Every agent still updates after every step."""

    memory_each = True

    def connect(self, wiring: ReplayContext) -> list[Sampler]:
        """Create one replay buffer per learner with `wiring`, and return a sampler of each."""
        self.memories = [wiring.new_memory() for _ in wiring.learners]
        return [wiring.new_sampler(buffer, learner_index) for learner_index, buffer in enumerate(self.memories)]

    def store(self, actor: int, experience: Experience) -> None:
        """Add the transition `experience` to the replay buffer of the agent at index `actor`."""
        self.memories[actor].add(experience)


@dataclass
class Selective(Private):
    """Private replay buffers, but transitions with a large TD error go to all (SUPER, Gerstgrasser et al. 2023)."""

    top: Fraction = 0.1
    """A transition is shared if its absolute TD error is in this top fraction of the acting agent's recent ones."""
    window: PositiveInt = 1500
    """Number of recent TD errors that each agent keeps for the comparison."""

    stores_copies = True

    def connect(self, wiring: ReplayContext) -> list[Sampler]:
        """Create one replay buffer and one window of TD errors per learner in `wiring`, and return the samplers."""
        # A checkpoint stores the attributes of a plug-in subclass by name, so these three names must not change.
        self._wiring = wiring
        self._errors = np.zeros((len(wiring.learners), self.window), np.float32)
        self._counts = [0] * len(wiring.learners)
        return super().connect(wiring)

    def store(self, actor: int, experience: Experience) -> None:
        """Add the transition `experience` to the buffer of agent `actor`, or to all if its TD error is in the `top`."""
        td_error = abs(self._wiring.td_error(actor, experience))
        self._errors[actor, self._counts[actor] % self.window] = td_error
        self._counts[actor] += 1
        recent_errors = self._errors[actor, : self._counts[actor]]
        should_share = np.count_nonzero(recent_errors > td_error) / len(recent_errors) < self.top
        for buffer in self.memories if should_share else [self.memories[actor]]:
            buffer.add(experience)

    def state(self) -> State:
        """Return the checkpoint state: the recent TD errors and the transition count of each agent."""
        return {"errors": self._errors, "counts": self._counts}

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`."""
        self._errors, self._counts = state["errors"], state["counts"]


@dataclass
class Mixed(Private):
    """Each minibatch mixes the agent's own transitions with the others'. The agents split replay.capacity evenly."""

    own: Fraction = 0.75
    """Fraction of each minibatch from the agent's own buffer. While either source is empty, the other fills it."""

    memory_each, splits_capacity = False, True

    def connect(self, wiring: ReplayContext) -> list[Sampler]:
        """Create one replay buffer per agent with `wiring`, and return each agent's sampler of all the buffers."""
        agent_count = len(wiring.learners)
        capacity = -(-wiring.replay.capacity // agent_count)  # rounded up
        self.memories = [wiring.new_memory(capacity) for _ in range(agent_count)]
        samplers: list[Sampler] = []
        for agent_index in range(agent_count):
            buffer_samplers = [wiring.new_sampler(buffer, agent_index) for buffer in self.memories]
            samplers.append(MixedSampler(buffer_samplers, agent_index, self.own, wiring.new_stream()))
        return samplers
