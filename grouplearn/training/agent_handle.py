"""The view of an agent that a callback gets. Its queries leave training unchanged."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from grouplearn.envs.base import Spaces
from grouplearn.learners.base import Weights, merge_weights, select_network_weights
from grouplearn.learners.communication import CommunicatingLearner, build_voter_inputs
from grouplearn.replay.batch import Batch
from grouplearn.replay.buffer import ReplayBuffer
from grouplearn.state import Array, State, name_by_index
from grouplearn.training.agent import Agent
from grouplearn.training.group import AgentGroup
from grouplearn.utils.seeding import preserve_global_rngs


class SampledBatch(NamedTuple):
    """Copies of transitions from replay buffers, as NumPy arrays with one row each."""

    obs: Array  # as the environment returns them: float32 vectors or uint8 images
    action: Array  # an index, one vote per voter, or a continuous action normalized to [−1, 1]
    reward: Array
    discount: Array  # γ to the power of the steps to next_obs, or 0 at a terminal
    next_obs: Array
    source_agent: Array  # the index in `progress.agents` of the agent that collected it


def copy_observations(batch: Batch, rows: slice, is_next: bool) -> Array:
    """Return a copy of `next_obs` if `is_next`, and else of `obs`, for the `rows` of `batch`. Images are uint8."""
    index = int(is_next)
    if batch.frames is not None:
        return batch.frames[np.hsplit(batch.frame_indices, 2)[index][rows]]
    if batch.images is not None:
        images: Array = batch.images[index, rows].cpu().numpy().copy()
        return images
    return (batch.obs, batch.next_obs)[index][rows].copy()


class AgentHandle:
    """Queries and changes `agent`, a member of `group` in an environment with `spaces`. `rng` samples its batches.

    Attributes:
        name: The agent's name.
        settings: Its configured settings, such as `settings.learner.gamma` and `settings.frozen`.
    """

    def __init__(self, agent: Agent, group: AgentGroup, spaces: Spaces, rng: np.random.Generator) -> None:
        self.name, self.settings = agent.name, agent.settings
        self._agent, self._group, self._spaces, self._rng = agent, group, spaces, rng
        self._pipelines = group.get_replay_group(agent).pipelines
        self._learning_rate = agent.settings.learner.lr
        self._is_scored = False

    @property
    def learning_rate(self) -> float:
        """The current learning rate."""
        return self._learning_rate

    def compute_q_values(self, observations: ArrayLike, actions: ArrayLike | None = None) -> Array:
        """Return the online network's Q-values for a batch of `observations`, without exploration noise.

        The shape is (batch, actions), or (batch, actions, 2) for a voting ensemble. With continuous actions it is
        (batch,): the lower critic's value of `actions`, normalized to [−1, 1], or by default of the actor's own.
        """
        spaces, learners = self._spaces, list[Any](self._agent.learners)
        if isinstance(learners[0], CommunicatingLearner) and len(learners) == 1:
            raise ValueError(f"compute_q_values is unavailable for {self.name}, whose Q-values depend on messages.")
        observations = np.asarray(observations, None if spaces.has_images else np.float32)
        if observations.shape[1:] != spaces.obs_shape or (spaces.has_images and observations.dtype != np.uint8):
            raise ValueError(
                f"compute_q_values takes a batch of {'uint8 ' * spaces.has_images}observations, each of shape "
                f"{spaces.obs_shape}, not {observations.dtype} of shape {observations.shape}."
            )
        with preserve_global_rngs():  # a plug-in network may draw from them
            if spaces.is_continuous:
                return self._compute_critic_values(learners[0], observations, actions)
            if actions is not None:
                raise ValueError("compute_q_values takes `actions` only if the actions are continuous.")
            is_voting = len(learners) > 1
            values = np.empty((len(observations), len(learners), 2 if is_voting else spaces.actions), np.float32)
            for row, obs in enumerate(observations):
                for index, inputs in enumerate(build_voter_inputs(learners, obs)):
                    values[row, index] = learners[index].compute_q_values(inputs)
        return values if is_voting else values[:, 0]

    def _compute_critic_values(self, learner: Any, observations: Array, actions: ArrayLike | None) -> Array:
        expected_shape = (len(observations), self._spaces.actions)
        if actions is None:
            actions = np.reshape([learner.select_action(obs, None).copy() for obs in observations], expected_shape)
        actions = np.asarray(actions, np.float32)
        if actions.shape != expected_shape:
            raise ValueError(f"compute_q_values takes actions of shape {expected_shape}, not {actions.shape}.")
        return np.array(list(map(learner.compute_q_value, observations, actions)), np.float32)

    def sample_batch(self, size: int) -> SampledBatch:
        """Return `size` transitions, drawn uniformly with replacement from the replay buffers that the agent samples.

        For a frozen agent or a plug-in sampler, those are all buffers. If they are empty, so are the arrays.
        """
        if not isinstance(size, Integral) or size < 1:
            raise ValueError(f"sample_batch takes a positive integer size, not {size!r}.")
        if not self._pipelines:
            raise ValueError(f"sample_batch for {self.name}: it and all agents with its spaces are frozen.")
        buffers, context = self._list_buffers(), self._pipelines[0].context
        total_size = sum(buffer.size for buffer in buffers)
        indices = self._rng.integers(total_size, size=size) if total_size else np.zeros(0, np.int64)
        batch = Batch(len(indices), context.columns)
        for buffer in buffers:
            is_inside = (indices >= 0) & (indices < buffer.size)
            batch.rows[is_inside] = buffer.table[indices[is_inside]]
            indices -= buffer.size
        if context.frames and total_size:
            context.frames.attach_frames(batch)
        if self._group.joint_updater:
            batch, _ = self._group.joint_updater.extract_member_batch(batch, self._agent)
        action = batch.action_columns
        if not self._spaces.is_continuous:
            action = (batch.action if batch.layout.has_scalar_action else action).astype(np.int64)
        obs = next_obs = np.zeros((0, *self._spaces.obs_shape), np.uint8 if context.frames else np.float32)
        if total_size:
            obs, next_obs = (copy_observations(batch, slice(None), is_next) for is_next in (False, True))
        return SampledBatch(obs, action, batch.reward, batch.discount, next_obs, batch.source_agent.astype(np.int64))

    def _list_buffers(self) -> list[ReplayBuffer]:
        buffers = [buffer for sampler in self._agent.samplers for buffer in getattr(sampler, "buffers", ())]
        all_buffers = (buffer for pipeline in self._pipelines for buffer in pipeline.context.memories)
        return list(dict.fromkeys(buffers or all_buffers))

    def get_weights(self) -> Weights:
        """Return a copy of the online weights, as arrays by name. A voter's names have a prefix such as "voter0."."""
        weights: list[Any] = [learner.get_weights() for learner in self._agent.learners]
        return weights[0] if len(weights) == 1 else merge_weights(name_by_index("voter", weights))

    def set_weights(self, weights: Mapping[str, ArrayLike], update_target: bool = True) -> None:
        """Overwrite the online networks with `weights`, named as in `get_weights`. The optimizer keeps its moments.

        With `update_target`, the target networks get them too. After the final evaluation this does nothing, so that
        the stored weights are those that were scored.
        """
        current, arrays = self.get_weights(), {}
        if differing_names := current.keys() ^ weights.keys():
            raise ValueError(f"set_weights for {self.name}: missing or unknown names {sorted(differing_names)}.")
        for name, current_array in current.items():
            array = arrays[name] = np.array(weights[name], current_array.dtype, order="C")
            if array.shape != current_array.shape:
                raise ValueError(
                    f"set_weights for {self.name}: {name} has shape {array.shape}, not {current_array.shape}."
                )
            if not np.isfinite(array).all():
                raise ValueError(f"set_weights for {self.name}: {name} has values that are not finite.")
        learners = () if self._is_scored else self._agent.learners
        for index, learner in enumerate(learners):
            learner.set_weights(arrays if len(learners) == 1 else select_network_weights(f"voter{index}", arrays))
            if update_target:
                learner.sync_target()

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the step size of the agent's optimizers to `learning_rate`, which must be finite and at least 0."""
        if not isinstance(learning_rate, Real) or not 0 <= float(learning_rate) < math.inf:
            raise ValueError(f"set_learning_rate for {self.name} takes a finite number ≥ 0, not {learning_rate!r}.")
        if float(learning_rate) != self._learning_rate:  # a change discards a GPU learner's CUDA graphs
            self._learning_rate = float(learning_rate)
            for learner in self._agent.learners:
                learner.set_learning_rate(self._learning_rate)

    def lock_weights(self) -> None:
        """Make `set_weights` do nothing from now on. The trainer calls this after the final evaluation."""
        self._is_scored = True

    def state(self) -> State:
        """Return the checkpoint state."""
        return {"learning_rate": self._learning_rate, "rng": self._rng.bit_generator.state}

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`."""
        self.set_learning_rate(state["learning_rate"])
        self._rng.bit_generator.state = state["rng"]
