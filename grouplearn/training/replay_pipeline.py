"""The path of a transition from the acting agent to the replay buffers."""

from dataclasses import dataclass

from grouplearn.replay.batch import Experience, MaskedObservation
from grouplearn.replay.frame_store import FrameStore
from grouplearn.replay.n_step import NStepAccumulator
from grouplearn.replay.origin import Origin
from grouplearn.state import Array, StatefulComponents, StatefulContainer, name_by_index
from grouplearn.training.agent import Action
from grouplearn.training.sharing import ReplayContext, SharingProtocol, is_built_in

# Creates a named tuple without calling its constructor, which would take 5% of a small network's step.
_new_tuple = tuple.__new__


@dataclass
class ReplayPipeline(StatefulContainer):
    """A sharing rule with its replay buffers, for transitions of `n_step` steps that are discounted by `gamma`.

    A stored transition includes its discount and its n-step return. Agents that differ in `learner.gamma`,
    `learner.n_step` or `replay.capacity` therefore use separate pipelines, and every pipeline receives every step.
    """

    gamma: float
    n_step: int
    sharing_rule: SharingProtocol
    context: ReplayContext  # owns the replay buffers

    def get_stateful_components(self) -> StatefulComponents:
        """Return the sharing rule and the replay buffers."""
        return {"sharing": self.sharing_rule, "wiring": self.context}


@dataclass
class ReplayGroup(StatefulContainer):
    """The pipelines of the agents at `agent_indices`, whose spaces are equal. Agents that take turns form one group."""

    agent_indices: list[int]
    frames: FrameStore | None  # None for vector observations
    pipelines: list[ReplayPipeline]

    def get_stateful_components(self) -> StatefulComponents:
        """Return the frame store and the pipelines."""
        return {"frames": self.frames, **name_by_index("feed", self.pipelines)}


class TransitionWriter:
    """Passes the transitions of the agent at `agent_index` to every pipeline of `replay_group`.

    It holds no transitions between episodes, so it has no checkpoint state.
    """

    def __init__(self, replay_group: ReplayGroup, agent_index: int) -> None:
        self._agent_index, self._index_in_group = agent_index, replay_group.agent_indices.index(agent_index)
        self._pipelines = [
            (pipeline, NStepAccumulator(pipeline.n_step, pipeline.gamma) if pipeline.n_step > 1 else None)
            for pipeline in replay_group.pipelines
        ]
        # Tagging the observations with their origin is needed only if a transition may be stored after a later step.
        self._may_delay = any(
            accumulator or not is_built_in(pipeline.sharing_rule) for pipeline, accumulator in self._pipelines
        )
        self.begin_episode(0)

    def begin_episode(self, episode: int, step: int = 0) -> None:
        """Make the next transition that of index `step` in the episode with the number `episode`."""
        self._episode, self._episode_step = episode, step
        self._tagged_next_obs: MaskedObservation | None = None

    def write_transition(
        self, obs: Array, action: Action, reward: float, next_obs: Array, terminated: bool, done: bool
    ) -> None:
        """Store the transition (`obs`, `action`, `reward`, `next_obs`), with `action` in its stored form.

        `terminated` sets the discount to 0, so the TD target does not bootstrap. `done` is whether the episode ends
        here for any reason, and flushes the n-step accumulators. A truncated episode is `done`, and still bootstraps.
        """
        origin = _new_tuple(Origin, (self._agent_index, self._episode, self._episode_step, reward, terminated, done))
        self._episode_step += 1
        if self._may_delay:
            obs, next_obs = self._tag_observations(obs, next_obs, origin)
        for pipeline, accumulator in self._pipelines:
            transition = _new_tuple(Experience, (obs, action, reward, 0.0 if terminated else pipeline.gamma, next_obs))
            if accumulator is None:
                pipeline.context.origins.current = origin
                pipeline.sharing_rule.store(self._index_in_group, transition)
            else:
                for n_step_transition in accumulator.add_transition(transition, done):
                    pipeline.context.origins.current = n_step_transition.obs.outgoing_step  # type: ignore[attr-defined]
                    pipeline.sharing_rule.store(self._index_in_group, n_step_transition)

    def _tag_observations(self, obs: Array, next_obs: Array, origin: Origin) -> tuple[Array, Array]:
        """Return views of `obs` and `next_obs` with `origin` attached.

        Within an episode, `obs` is the same object as the previous `next_obs`, as it is without tags.
        """
        tagged_obs = obs.view(MaskedObservation) if self._tagged_next_obs is None else self._tagged_next_obs
        self._tagged_next_obs = next_obs.view(MaskedObservation)
        tagged_obs.outgoing_step = self._tagged_next_obs.incoming_step = origin
        return tagged_obs, self._tagged_next_obs
