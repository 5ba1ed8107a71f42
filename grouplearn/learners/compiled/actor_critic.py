"""The compiled SAC learner, which implements the `ActorCritic` protocol with three arenas."""

import math
from dataclasses import replace

import numpy as np

from grouplearn.learners.algorithms import SAC
from grouplearn.learners.architecture import Architecture
from grouplearn.learners.base import Weights, merge_weights, select_network_weights
from grouplearn.learners.compiled import sac
from grouplearn.learners.compiled.arena import Arena, pad_to_lanes
from grouplearn.replay.batch import Batch
from grouplearn.settings import LearnerSettings
from grouplearn.state import Array, State, load_components, save_components

ALL_STAGES = sac.TARGET_STAGE | sac.TD_ERROR_STAGE | sac.CRITIC_STAGE | sac.ACTOR_STAGE


class CompiledSAC:
    """SAC with an actor of `architecture` and two critics, trained as `config` and `algorithm` say.

    `weights` maps each network's name to its initial weights, with the actor first. `rng` generates the updates' noise.
    The actor has a target network only if `has_target_actor`.
    """

    def __init__(
        self,
        weights: dict[str, Weights],
        architecture: Architecture,
        config: LearnerSettings,
        algorithm: SAC,
        rng: np.random.Generator,
        has_target_actor: bool = False,
    ) -> None:
        actor = Arena(architecture, config if has_target_actor else replace(config, target="none"))
        critics = [Arena(architecture.critic, config) for _ in range(2)]
        self.arenas, self._rng = dict(zip(weights, [actor, *critics], strict=True)), rng
        self._stateful_components = self.arenas | {"rng": rng}
        self._actor_tables, *self._critic_tables = [arena.tables for arena in self.arenas.values()]
        self._tables = (*self._actor_tables, *self._critic_tables[0], *self._critic_tables[1])
        self._arenas_with_targets = [actor, *critics] if has_target_actor else critics
        self._td_errors = actor.get_slice(actor.network["td_errors"], config.batch_size)
        self._metric_sums = actor.network_table["metric_sums"][0]

        (obs_size,), action_size, row_count = architecture.obs_shape, architecture.action_count, config.batch_size
        self._target_entropy = (
            float(algorithm.get_target_entropy(action_size)) if algorithm.learn_temperature else math.nan
        )
        self._obs, self._action = np.zeros((1, obs_size), np.float32), np.zeros(action_size, np.float32)
        self._action_noise, self._zero_noise = np.zeros((2, action_size), np.float32)
        self._noise = np.zeros((2, row_count, action_size), np.float32)  # for the TD targets and for the actor's loss
        self._critic_inputs = np.zeros((row_count, obs_size + action_size), np.float32)
        # The gradient of the actor's loss with respect to the action, through each critic.
        self._action_gradients = np.zeros((2, row_count, pad_to_lanes(action_size)), np.float32)
        self.set_weights(merge_weights(weights))
        self.sync_target()

    def select_action(self, obs: Array, rng: np.random.Generator | None) -> Array:
        """Return an action for `obs`: sampled with `rng`, or deterministic if None. The next call may overwrite it."""
        self._obs[0] = obs
        noise = self._zero_noise if rng is None else rng.standard_normal(None, np.float32, self._action_noise)
        sac.select_action(*self._actor_tables, self._obs, noise, self._action)
        return self._action

    def compute_q_value(self, obs: Array, action: Array) -> float:
        """Return the minimum of the two critics' Q-values for `obs` and `action`."""
        critic_input = np.concatenate([obs, action], dtype=np.float32)[None]
        return min(float(sac.compute_q_value(*tables, critic_input)) for tables in self._critic_tables)

    def update_networks(self, batch: Batch) -> None:
        """Take one gradient step on `batch` for the critics, then for the actor and the temperature."""
        self._rng.standard_normal(None, np.float32, self._noise)
        self.run_stages(batch, self._noise, ALL_STAGES)

    def compute_td_errors(self, batch: Batch) -> None:
        """Compute the TD errors of `batch` without a gradient step."""
        noise = self._rng.standard_normal((2, len(batch.rows), len(self._action)), np.float32)
        self.run_stages(batch, noise, sac.TARGET_STAGE | sac.TD_ERROR_STAGE)

    def run_stages(self, batch: Batch, noise: Array, stages: int) -> None:
        """Run the `stages` of an update on `batch`. `noise` stacks that of the TD targets and that of the actor."""
        scratch = self._critic_inputs, self._action_gradients
        sac.update_networks(*self._tables, batch.rows, noise, *scratch, self._target_entropy, stages)

    def get_td_errors(self) -> Array:
        """Return the TD error of each row of the last batch, averaged over the critics."""
        return self._td_errors

    def sync_target(self, tau: float = 1.0) -> None:
        """Move the target networks toward the online ones by the fraction `tau`. A `tau` of 1 is a hard update."""
        for arena in self._arenas_with_targets:
            arena.sync_target(tau)

    def pop_metrics(self) -> tuple[float, float]:
        """Return the mean Q-value and the mean loss, each summed over the updates since the last call."""
        q_sum, loss_sum = self._metric_sums.tolist()
        self._metric_sums.fill(0)
        return q_sum, loss_sum

    def get_gradient_norm(self) -> float:
        """Return the L2 norm of the latest update's gradient before clipping, averaged over the critics."""
        _, first, second = self.arenas.values()
        return (first.get_gradient_norm() + second.get_gradient_norm()) / 2

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the step size of all three optimizers to `learning_rate`."""
        for arena in self.arenas.values():
            arena.network["lr"] = learning_rate

    def get_weights(self) -> Weights:
        """Return a copy of the online weights, each prefixed with its network's name."""
        return merge_weights({name: arena.read_block("online") for name, arena in self.arenas.items()})

    def set_weights(self, weights: Weights) -> None:
        """Overwrite the online networks with `weights`, named as in `get_weights`."""
        for name, arena in self.arenas.items():
            arena.write_block("online", select_network_weights(name, weights))

    def state(self) -> State:
        """Return the checkpoint state."""
        return save_components(self._stateful_components)

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`."""
        load_components(self._stateful_components, {name: state[name] for name in self._stateful_components})
