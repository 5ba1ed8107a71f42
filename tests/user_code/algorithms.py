"""Algorithm plug-ins with known behavior. They have a separate module, so that other plug-ins do not import torch."""

import torch

from grouplearn.learners.torch.dqn import TorchDQN


class DQNSubclass(TorchDQN):
    """Inherits everything from the built-in DQN."""


class NoisyTargets(TorchDQN):
    """Adds noise from torch's global generator to the TD targets, and checkpoints its call count."""

    call_count = 0

    def goals(self, batch, online, target, settings):
        self.call_count += 1
        return super().goals(batch, online, target, settings) + torch.randn(len(batch.reward)) / self.call_count

    def state(self):
        return {"call_count": self.call_count}

    def load(self, state):
        self.call_count = state["call_count"]


class ColumnTargets(TorchDQN):
    """Returns TD targets of shape (batch, 1), which would silently broadcast against the Q-values."""

    def goals(self, batch, online, target, settings):
        return batch.reward[:, None]


class RewardLogging(TorchDQN):
    """Logs the mean reward of each minibatch."""

    def goals(self, batch, online, target, settings):
        self.log_metric("batch_reward", batch.reward.mean())
        return super().goals(batch, online, target, settings)
