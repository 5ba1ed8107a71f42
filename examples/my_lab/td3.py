"""An algorithm plug-in for continuous actions: TD3 (Fujimoto, van Hoof and Meger, 2018)."""

from torch import Tensor

from grouplearn.learners.torch.sac import Networks, TorchSAC, Transitions, lower_value


class TD3(TorchSAC):
    """TD3. Its actor is deterministic, so the log standard deviation and the temperature are unused.

    Args:
        exploration_sd: The standard deviation of the exploration noise.
        target_sd: The standard deviation of the target policy smoothing noise.
        target_limit: The clipping bound of the smoothing noise.
        actor_every: The number of critic updates per update of the actor and the target networks.
    """

    has_target_actor = True

    def __init__(self, exploration_sd: float, target_sd: float, target_limit: float, actor_every: int) -> None:
        self.exploration_sd, self.target_sd, self.target_limit = exploration_sd, target_sd, target_limit
        self.actor_every = actor_every

    def explore(self, obs: Tensor, networks: Networks, noise: Tensor) -> Tensor:
        """Return the training action for `obs`: that of the actor in `networks`, plus scaled Gaussian `noise`."""
        mean, _ = networks.actor(obs)
        return mean.tanh() + self.exploration_sd * noise

    def goals(self, batch: Transitions, networks: Networks, noise: Tensor) -> Tensor:
        """Return the TD targets of `batch` from the target `networks`, with clipped `noise` on the next action."""
        mean, _ = networks.target_actor(batch.next_obs)
        smoothing = (self.target_sd * noise).clamp(-self.target_limit, self.target_limit)
        action = (mean.tanh() + smoothing).clamp(-1, 1)
        return batch.reward + batch.discount * lower_value(networks.target_critics, batch.next_obs, action)

    def actor_loss(self, batch: Transitions, networks: Networks, noise: Tensor) -> Tensor:
        """Return the negative mean Q-value of the actor on `batch`, by the first critic in `networks`.

        `noise` is unused.
        """
        mean, _ = networks.actor(batch.obs)
        return -networks.critics[0](batch.obs, mean.tanh()).mean()
