"""The torch learner for discrete actions, with any `nn.Module`, on the CPU or a GPU."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from grouplearn.learners.architecture import Architecture
from grouplearn.learners.base import Weights
from grouplearn.learners.torch.algorithm import is_overridden
from grouplearn.learners.torch.base import TorchLearnerBase
from grouplearn.learners.torch.dqn import Minibatch, QFunction, TorchDQN, of_actions, validate_losses, validate_q_values
from grouplearn.learners.torch.executor import Executor
from grouplearn.learners.torch.heads import ActionHeads, BranchingDQN
from grouplearn.learners.torch.input_buffer import Fields
from grouplearn.learners.torch.networks import StandardModule
from grouplearn.learners.torch.plugins import load_plugin_state, save_plugin_state
from grouplearn.learners.torch.trainable_network import Trainable, step_optimizers
from grouplearn.replay.batch import Batch, find_illegal_actions
from grouplearn.settings import LearnerSettings
from grouplearn.state import Array, State


class TorchQLearner(TorchLearnerBase):
    """A `QLearner` that trains `network` on `device`, as `architecture` and `config` describe.

    `algorithm` defines the TD targets and the losses, and defaults to DQN. `use_graphs` enables CUDA graphs.
    """

    def __init__(
        self,
        network: nn.Module | Trainable,
        architecture: Architecture,
        config: LearnerSettings,
        device: str,
        use_graphs: bool = False,
        algorithm: TorchDQN | None = None,
    ) -> None:
        has_user_code = bool(algorithm) or not isinstance(network, StandardModule)
        executor = Executor(device, use_graphs, has_user_code, bool(architecture.convolutions))
        head_sizes = architecture.head_sizes
        batch_fields: Fields = {
            "action": ((config.batch_size, len(head_sizes)) if head_sizes else (config.batch_size,), torch.int64),
            "next_illegal": ((config.batch_size, architecture.action_count), torch.bool),
        }
        super().__init__(architecture, config, executor, batch_fields, step_fields={})
        with executor.use_stream():
            self._heads = ActionHeads(head_sizes, executor.device) if head_sizes else None
        self._algorithm = algorithm or (BranchingDQN(self._heads) if self._heads else TorchDQN())
        self._is_dueling = architecture.is_dueling
        self.network = self._make_trainable(network)
        self._minibatches: dict[int, Minibatch] = {}  # views of the uploaded batch, by row count
        self.is_exploring = False
        self.has_custom_q_values = self.outputs_per_action > 1 and is_overridden(
            self._algorithm, TorchDQN, "compute_q_values"
        )
        self.online, self.target = self.network.online, self.network.target
        if self._is_dueling or self.outputs_per_action > 1:
            self.online, self.target = (partial(self._forward_network, module) for module in (self.online, self.target))
        self.plugins = {"algorithm": self._algorithm}
        if isinstance(network, nn.Module):
            self.plugins |= {"online": self.network.online, "target": self.network.target}
        with executor.use_stream():
            self._q_values = torch.zeros(architecture.action_count, device=device)

    # --- The computations, which may be graphed ---

    def _forward_network(self, network: Callable[[Tensor], Tensor], observations: Tensor) -> Tensor:
        return self._arrange_outputs(network(observations))

    def _arrange_outputs(self, outputs: Tensor) -> Tensor:
        """Return a network's `outputs` by action, with a third dimension if an action has several."""
        if self.outputs_per_action > 1:
            outputs = outputs.unflatten(1, (-1, self.outputs_per_action))
        if self._is_dueling:  # the output after the actions' is the state's value
            advantages = outputs[:, :-1]
            means = self._heads.average_each_head(advantages) if self._heads else advantages.mean(1, keepdim=True)
            return advantages + (outputs[:, -1:] - means)
        return outputs

    def _reduce_outputs(self, outputs: Tensor) -> Tensor:
        """Return the Q-values, of shape (batch, actions), for the `outputs` that `_arrange_outputs` returned."""
        if self.outputs_per_action == 1:
            return outputs
        return validate_q_values(self._algorithm.compute_q_values(outputs), outputs)

    @torch.no_grad()
    def _evaluate_observation(self, is_exploring: bool) -> None:
        """Write the Q-values of the uploaded observation to `_q_values`."""
        with self.network.use_exploration_mode() if is_exploring else nullcontext():
            self._q_values.copy_(self._reduce_outputs(self.online(self._get_observation()))[0])

    def _get_minibatch(self, row_count: int) -> Minibatch:
        if row_count not in self._minibatches:
            self._minibatches[row_count] = Minibatch(*self._get_batch_tensors(row_count, *Minibatch._fields))
        return self._minibatches[row_count]

    def _compute_td_targets(self, batch: Minibatch) -> Any:
        with torch.no_grad():
            return self._algorithm.goals(batch, self.online, self.target, self._config)

    def _compute_losses(self, row_count: int, is_update: bool) -> tuple[Tensor, Tensor]:
        """Record the TD errors of the first `row_count` rows, and return each row's Q(s, a) and weighted loss."""
        batch, (weight,) = self._get_minibatch(row_count), self._get_batch_tensors(row_count, "weight")
        td_targets = self._compute_td_targets(batch)
        with self.network.use_training_mode() if is_update else nullcontext():
            outputs = self.online(batch.obs)
        q_values = self._reduce_outputs(outputs.detach())
        action_values = q_values.gather(1, batch.action).mean(1) if self._heads else of_actions(q_values, batch.action)
        losses = validate_losses(self._algorithm.losses(batch, outputs, td_targets, self._config), batch.reward)
        if isinstance(td_targets, Tensor) and td_targets.shape == action_values.shape:
            torch.sub(td_targets, action_values, out=self._td_errors[:row_count])
        else:  # the loss stands in for the TD error, as in Rainbow's priorities
            self._td_errors[:row_count] = losses.detach()
        return action_values, losses * weight

    def _step_optimizer(self) -> None:
        """Take one gradient step on the uploaded batch, and accumulate its mean Q-value and loss."""
        action_values, losses = self._compute_losses(self._config.batch_size, is_update=True)
        loss = losses.mean()
        step_optimizers(loss, self.network)
        self._metric_sums += torch.stack([action_values.mean(), loss.detach()])

    @torch.no_grad()
    def _evaluate_batch(self, row_count: int) -> None:
        """Write the TD errors of the uploaded batch's first `row_count` rows to `_td_errors`."""
        self._compute_losses(row_count, is_update=False)

    def build_partner_view(self) -> QFunction:
        """Return the function from observations to this agent's current Q-values, through which no gradient flows."""
        return torch.no_grad()(lambda observations: self._reduce_outputs(self.online(observations)))

    # --- The QLearner protocol ---

    def compute_q_values(self, obs: Array) -> Array:
        """Return each action's Q-value for `obs`. On a GPU this waits for this learner's queued updates."""
        with self._executor.use_stream():
            self._upload_step(obs=obs)
            self._run(self._evaluate_observation, self.is_exploring and self.network.has_modes)
            return self._q_values.cpu().numpy()

    def select_greedy_action(self, obs: Array) -> int:
        """Return the index of the action with the highest Q-value for `obs`."""
        return int(self.compute_q_values(obs).argmax())

    def update_networks(self, batch: Batch) -> None:
        """Queue one gradient step on `batch`. On a GPU this returns before the step has finished."""
        with self._executor.use_stream():
            self._upload_transitions(batch)
            self._run(self._step_optimizer)

    def compute_td_errors(self, batch: Batch) -> None:
        """Queue the computation of the TD errors of `batch`, with no gradient step."""
        with self._executor.use_stream():
            self._upload_transitions(batch)
            self._run(self._evaluate_batch, len(batch.rows))

    def _upload_transitions(self, batch: Batch) -> None:
        arrays = {"action": batch.action_columns + self._heads.starts if self._heads else batch.action}
        if batch.next_mask.size:
            arrays["next_illegal"] = find_illegal_actions(batch.next_mask, self._heads.sizes if self._heads else ())
        self._upload_batch(batch, **arrays)

    def join_executor(self, executor: Executor) -> None:
        """Queue this learner's work on the stream of `executor`, whose computations update its network."""
        self._executor.join_executor(executor)

    def sync_target(self, tau: float = 1.0) -> None:
        """Move the target network towards the online one by the fraction `tau`. A `tau` of 1 is a hard update."""
        with self._executor.use_stream():
            self.network.sync_target(tau)

    def get_gradient_norm(self) -> float:
        """Return the L2 norm of the latest update's gradient, before clipping."""
        with self._executor.use_stream():
            return self.network.get_gradient_norm()

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the optimizer's step size to `learning_rate`."""
        self.network.set_learning_rate(learning_rate)
        self._executor.clear_graphs()  # they captured the previous value

    def get_weights(self) -> Weights:
        """Return a copy of the online network's `state_dict` as arrays."""
        with self._executor.use_stream():
            return self.network.get_weights()

    def set_weights(self, weights: Weights) -> None:
        """Overwrite the online parameters with `weights`."""
        with self._executor.use_stream():
            self.network.set_weights(weights)

    def state(self) -> State:
        """Return the checkpoint state of the networks, the optimizer, the algorithm and torch's random generator."""
        with self._executor.use_stream():
            return self.network.state() | save_plugin_state(self._algorithm, self._executor)

    def load(self, state: State) -> None:
        """Restore `state`, a checkpoint state that `state()` of either backend returned."""
        with self._executor.use_stream():
            self._executor.clear_graphs()
            self.network.load(state)
            load_plugin_state(self._algorithm, self._executor, state)
