"""The torch learner for continuous actions, on the CPU or a GPU."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from grouplearn.learners.architecture import LOG_TEMPERATURE, Architecture
from grouplearn.learners.base import Weights, merge_weights, select_network_weights
from grouplearn.learners.torch.base import TorchLearnerBase
from grouplearn.learners.torch.dqn import compute_td_losses, validate_td_targets
from grouplearn.learners.torch.executor import Executor
from grouplearn.learners.torch.networks import StandardModule
from grouplearn.learners.torch.plugins import load_plugin_state, save_plugin_state
from grouplearn.learners.torch.sac import Networks, TorchSAC, Transitions, lower_value
from grouplearn.learners.torch.trainable_network import Trainable, step_optimizers
from grouplearn.replay.batch import Batch
from grouplearn.settings import LearnerSettings
from grouplearn.state import Array, State, load_components, save_components


def _call_actor(actor: Callable[[Tensor], Tensor], obs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the log standard deviation that `actor` outputs for `obs`."""
    mean, log_std = actor(obs).chunk(2, dim=1)
    return mean, log_std


def _call_critic(is_plugin: bool, critic: Callable[..., Tensor], obs: Tensor, action: Tensor) -> Tensor:
    # The built-in network may have convolutions, after which the action is concatenated.
    return (critic(torch.cat([obs, action], 1)) if is_plugin else critic(obs, action))[:, 0]


class TorchActorCritic(TorchLearnerBase):
    """An `ActorCritic` that trains `modules`, the actor and then the two critics by name, on `device`.

    `architecture` is the actor's, `config` has the `learner` settings, and `algorithm` defines the TD targets and the
    actor's loss. The updates' noise comes from `rng`. `use_graphs` enables CUDA graphs.
    """

    def __init__(
        self,
        modules: Mapping[str, nn.Module | Trainable],
        architecture: Architecture,
        config: LearnerSettings,
        device: str,
        use_graphs: bool,
        algorithm: TorchSAC,
        rng: np.random.Generator,
    ) -> None:
        has_user_code = type(algorithm) is not TorchSAC or not isinstance(modules["actor"], StandardModule)
        executor = Executor(device, use_graphs, has_user_code, bool(architecture.convolutions))
        self._action_size = action_size = architecture.action_count
        super().__init__(
            architecture,
            config,
            executor,
            dict.fromkeys(("action", "target_noise", "actor_noise"), ((config.batch_size, action_size), torch.float32)),
            dict.fromkeys(("action", "noise"), ((1, action_size), torch.float32)),
        )
        self._algorithm, self._rng = algorithm, rng
        self._trainables = {
            name: self._make_trainable(module, has_target=name != "actor" or algorithm.has_target_actor)
            for name, module in modules.items()
        }
        self._actor, first, second = self._trainables.values()
        self._critics = first, second
        call_critic = partial(_call_critic, first.has_modes)
        self._networks = Networks(
            actor=partial(_call_actor, self._actor.online),
            critics=(partial(call_critic, first.online), partial(call_critic, second.online)),
            target_actor=partial(_call_actor, self._actor.target),
            target_critics=(partial(call_critic, first.target), partial(call_critic, second.target)),
            log_temperature=self._actor.get_parameter(LOG_TEMPERATURE),
        )
        self._update_count = 0
        self._noise: Array  # of the last batch: for its TD targets, and for the actor's loss
        self.plugins = {"algorithm": algorithm}
        for name, network in self._trainables.items():
            if isinstance(network.online, nn.Module):
                self.plugins |= {name: network.online, f"target_{name}": network.target}
        with executor.use_stream():
            self._action, self._value = torch.zeros(action_size, device=device), torch.zeros(1, device=device)

    # --- The computations, which may be graphed ---

    @torch.no_grad()
    def _evaluate_actor(self, is_exploring: bool) -> None:
        """Write the action for the uploaded observation to `_action`: a sample if `is_exploring`, else the mean's."""
        obs = self._get_observation()
        if is_exploring:
            with self._actor.use_exploration_mode():
                action = self._algorithm.explore(obs, self._networks, self._step_inputs.tensors["noise"]).clamp(-1, 1)
        else:
            action = self._networks.actor(obs)[0].tanh()
        self._action.copy_(action[0])

    @torch.no_grad()
    def _evaluate_critics(self) -> None:
        """Write the lower of the critics' Q-values of the uploaded observation and action to `_value`."""
        action = self._step_inputs.tensors["action"]
        self._value.copy_(lower_value(self._networks.critics, self._get_observation(), action))

    def _get_transitions(self, row_count: int) -> Transitions:
        return Transitions(*self._get_batch_tensors(row_count, *Transitions._fields))

    @torch.no_grad()
    def _compute_td_targets(self, row_count: int) -> Tensor:
        """Return the TD targets of the uploaded batch's first `row_count` rows."""
        batch, (noise,) = self._get_transitions(row_count), self._get_batch_tensors(row_count, "target_noise")
        return validate_td_targets(self._algorithm.goals(batch, self._networks, noise), batch.reward)

    def _step_optimizers(self, is_actor_due: bool) -> None:
        """Take one gradient step of each critic on the uploaded batch and then, if `is_actor_due`, of the actor."""
        self._update_critics()
        if is_actor_due:
            self._update_actor()

    def _update_critics(self) -> None:
        row_count = self._config.batch_size
        batch, td_targets = self._get_transitions(row_count), self._compute_td_targets(row_count)
        (weight,), values = self._get_batch_tensors(row_count, "weight"), []
        for critic, call_critic in zip(self._critics, self._networks.critics, strict=True):
            with critic.use_training_mode():
                q_values = call_critic(batch.obs, batch.action)
            loss = (compute_td_losses(q_values, td_targets, self._config) * weight).mean()
            step_optimizers(loss, critic)
            values.append(q_values.detach())
            self._metric_sums += torch.stack([values[-1].mean(), loss.detach()]) / 2
        self._record_td_errors(td_targets, values)

    def _update_actor(self) -> None:
        row_count = self._config.batch_size
        (noise,) = self._get_batch_tensors(row_count, "actor_noise")
        with self._actor.use_training_mode():
            loss = self._algorithm.actor_loss(self._get_transitions(row_count), self._networks, noise)
        step_optimizers(loss, self._actor)

    @torch.no_grad()
    def _evaluate_batch(self, row_count: int) -> None:
        """Write the TD errors of the uploaded batch's first `row_count` rows to `_td_errors`."""
        batch, td_targets = self._get_transitions(row_count), self._compute_td_targets(row_count)
        self._record_td_errors(td_targets, [critic(batch.obs, batch.action) for critic in self._networks.critics])

    def _record_td_errors(self, td_targets: Tensor, values: list[Tensor]) -> None:
        self._td_errors[: len(td_targets)] = td_targets - (values[0] + values[1]) / 2

    def build_partner_view(self) -> Networks:
        """Return this agent's current networks."""
        return self._networks

    # --- The ActorCritic protocol ---

    def select_action(self, obs: Array, rng: np.random.Generator | None) -> Array:
        """Return the action for `obs`, sampled with noise from `rng`, or the deterministic one if `rng` is None."""
        noise = {"noise": rng.standard_normal(self._action_size, np.float32)} if rng else {}
        with self._executor.use_stream():
            self._upload_step(obs=obs, **noise)
            self._run(self._evaluate_actor, bool(rng))
            return self._action.cpu().numpy()

    def compute_q_value(self, obs: Array, action: Array) -> float:
        """Return the lower of the two critics' Q-values of `obs` and `action`."""
        with self._executor.use_stream():
            self._upload_step(obs=obs, action=action)
            self._run(self._evaluate_critics)
            return float(self._value)

    def update_networks(self, batch: Batch) -> None:
        """Queue one gradient step on `batch`. On a GPU this returns before the step has finished."""
        self._update_count += 1
        with self._executor.use_stream():
            self._upload_transitions(batch)
            self._run(self._step_optimizers, self._update_count % self._algorithm.actor_every == 0)

    def compute_td_errors(self, batch: Batch) -> None:
        """Queue the computation of the TD errors of `batch`, with no gradient step."""
        with self._executor.use_stream():
            self._upload_transitions(batch)
            self._run(self._evaluate_batch, len(batch.rows))

    def _upload_transitions(self, batch: Batch) -> None:
        target_noise, actor_noise = self._noise = self._rng.standard_normal(
            (2, *batch.continuous_action.shape), np.float32
        )
        self._upload_batch(batch, action=batch.continuous_action, target_noise=target_noise, actor_noise=actor_noise)

    def sync_target(self, tau: float = 1.0) -> None:
        """Move the target networks by the fraction `tau`. Unless `tau` is 1, only after an update of the actor."""
        if tau == 1 or self._update_count % self._algorithm.actor_every == 0:
            with self._executor.use_stream():
                for network in self._trainables.values():
                    network.sync_target(tau)

    def get_gradient_norm(self) -> float:
        """Return the L2 norm of the latest update's gradient before clipping, averaged over the critics."""
        with self._executor.use_stream():
            return sum(critic.get_gradient_norm() for critic in self._critics) / 2

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the step size of all three optimizers to `learning_rate`."""
        for network in self._trainables.values():
            network.set_learning_rate(learning_rate)
        self._executor.clear_graphs()  # they captured the previous value

    def get_weights(self) -> Weights:
        """Return a copy of the online networks' parameters, each prefixed with its network's name."""
        with self._executor.use_stream():
            return merge_weights({name: network.get_weights() for name, network in self._trainables.items()})

    def set_weights(self, weights: Weights) -> None:
        """Overwrite the online parameters with `weights`."""
        with self._executor.use_stream():
            for name, network in self._trainables.items():
                network.set_weights(select_network_weights(name, weights))

    def state(self) -> State:
        """Return the checkpoint state of the networks, the optimizers, the algorithm and the random generators."""
        with self._executor.use_stream():
            state = save_components(self._trainables | {"rng": self._rng})
            return state | save_plugin_state(self._algorithm, self._executor)

    def load(self, state: State) -> None:
        """Restore `state`, a checkpoint state that `state()` of either backend returned."""
        components = self._trainables | {"rng": self._rng}
        with self._executor.use_stream():
            self._executor.clear_graphs()
            load_components(components, {name: state[name] for name in components})
            load_plugin_state(self._algorithm, self._executor, state)
        self._update_count = state["critic1"]["steps"]
