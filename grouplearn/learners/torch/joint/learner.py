"""The learner that updates all networks of a team from one loss."""

import numpy as np
import torch

from grouplearn.learners.architecture import Architecture
from grouplearn.learners.mixers import Mixer
from grouplearn.learners.team_layout import TeamLayout
from grouplearn.learners.torch.base import TorchLearnerBase
from grouplearn.learners.torch.executor import Executor
from grouplearn.learners.torch.frame_source import attach_batch_frames
from grouplearn.learners.torch.input_buffer import Fields
from grouplearn.learners.torch.joint.algorithm import JointDQN, JointMinibatch
from grouplearn.learners.torch.joint.network import TeamNetwork
from grouplearn.learners.torch.trainable_network import step_optimizers
from grouplearn.replay.batch import Batch, find_illegal_actions
from grouplearn.settings import LearnerSettings
from grouplearn.state import Array, StatefulComponents, StatefulContainer, name_by_index


class JointLearner(TorchLearnerBase, StatefulContainer):
    """Trains a team's `network`, with its `mixer` if there is one, on rows with `layout`.

    The members' own learners still select actions, and hold the weights, the optimizers and their checkpoint state.

    Args:
        config: The `learner` settings that all members have in common.
        executor: Runs the update. The members' learners move to its stream.
    """

    def __init__(
        self,
        network: TeamNetwork,
        mixer: Mixer | None,
        layout: TeamLayout,
        config: LearnerSettings,
        executor: Executor,
    ) -> None:
        row_count, head_sizes = config.batch_size, layout.all_head_sizes
        head_shape = (row_count, len(head_sizes))
        value_shape = (row_count, 1) if mixer else head_shape
        fields: Fields = {
            "action": (head_shape, torch.int64),
            "next_illegal": ((row_count, sum(head_sizes)), torch.bool),
        }
        fields |= dict.fromkeys(("value_reward", "value_discount"), (value_shape, torch.float32))
        fields |= dict.fromkeys(("is_present", "is_next_present"), (head_shape, torch.float32))
        super().__init__(Architecture(layout.obs_shape, sum(head_sizes), ()), config, executor, fields, step_fields={})
        self._team_layout, self._mixer = layout, mixer
        self._network, self.plugins = network, {}
        for learner in self._network.learners:
            learner.join_executor(executor)
        with executor.use_stream():
            self._algorithm = JointDQN(self._network, layout, mixer, executor.device)
            self._value_td_errors = torch.zeros(value_shape, device=executor.device)

    def update_networks(self, batch: Batch) -> None:
        """Queue one gradient step of every network that is not frozen, on the joint transitions in `batch`."""
        with self._executor.use_stream():
            self._run(self._step_optimizers, *self._upload_transitions(batch))

    def _upload_transitions(self, batch: Batch) -> tuple[bool, bool]:
        """Upload `batch`, and return whether it has any action mask, and whether any agent is absent in it."""
        heads, actions, has_absences = self._algorithm.heads, batch.action_columns, False
        arrays = {"value_reward": batch.reward[:, None], "value_discount": batch.discount[:, None]}
        if self._team_layout.has_member_columns:
            actions, columns = self._team_layout.split_action_columns(actions)
            members = self._algorithm.head_members if actions.shape != columns.reward.shape else slice(None)
            if has_absences := not (columns.is_present.all() and columns.is_next_present.all()):
                arrays |= {"is_present": columns.is_present[:, members]}
                arrays |= {"is_next_present": columns.is_next_present[:, members]}
            if not self._mixer:
                arrays |= {"value_reward": columns.reward[:, members], "value_discount": columns.discount[:, members]}
        masks = batch.rows[:, batch.layout.mask_column : batch.layout.origin_column]
        if has_masks := bool(masks.any()):
            arrays["next_illegal"] = find_illegal_actions(masks, heads.sizes)
        self._upload_batch(batch, action=actions + heads.starts, **arrays)
        attach_batch_frames(self._get_batch_tensors(len(masks), "obs", "next_obs"), batch)
        return has_masks, has_absences

    def _step_optimizers(self, has_masks: bool, has_absences: bool) -> None:
        """Take one gradient step on the uploaded batch, and record its TD errors, mean value and mean loss."""
        *tensors, weight = self._get_batch_tensors(self._config.batch_size, *JointMinibatch._fields, "weight")
        batch, algorithm = JointMinibatch(*tensors), self._algorithm
        if not has_masks:
            batch = batch._replace(next_illegal=None)
        if not has_absences:
            batch = batch._replace(is_present=None, is_next_present=None)
        with torch.no_grad():
            td_targets = algorithm.compute_td_targets(batch, self._config)
        with self._network.use_training_mode():
            outputs = self._network.forward_team(batch.obs, use_target=False)
        values = algorithm.compute_values(outputs, batch.action, batch.is_present)
        loss = algorithm.compute_loss(batch, values, td_targets, weight, self._config)
        step_optimizers(loss, *self._network.trained_networks)
        with torch.no_grad():
            torch.sub(td_targets, values, out=self._value_td_errors)
            if self._mixer or batch.is_present is None:
                mean_value = values.mean()
            else:
                self._value_td_errors *= batch.is_present
                mean_value = (values * batch.is_present).sum() / batch.is_present.sum()
            self._metric_sums += torch.stack([mean_value, loss])

    def get_member_td_errors(self, member: int) -> Array:
        """Return the TD errors that the member at index `member` learned from in the last update."""
        with self._executor.use_stream():
            td_errors = self._value_td_errors.cpu().numpy()
        return td_errors[:, 0] if self._mixer else td_errors[:, self._algorithm.head_members == member].mean(1)

    def get_td_errors(self) -> Array:
        """Return the magnitude of the team's TD error, or the mean of the members', for each row of the last update."""
        with self._executor.use_stream():
            td_errors: Array = np.abs(self._value_td_errors.cpu().numpy()).mean(1)
        return td_errors

    def sync_target(self, tau: float = 1.0) -> None:
        """Move every target network toward its online network by the fraction `tau`."""
        for learner in self._network.learners:
            learner.sync_target(tau)

    def get_stateful_components(self) -> StatefulComponents:
        """Return the mixer and its networks. The agents checkpoint the members' networks."""
        return {"mixer": self._mixer} | name_by_index("state_network", self._network.state_learners)
