"""Networks and algorithms with state that torch's `state_dict()` of the network does not hold."""

import torch
from torch import nn

from grouplearn.learners.torch.dqn import TorchDQN
from grouplearn.learners.torch.sac import TorchSAC


class AnnealedNetwork(nn.Module):
    def __init__(self, obs_shape, outputs, hidden):
        super().__init__()
        self.linear, self.call_count = nn.Linear(obs_shape[0], outputs), 0
        self.generator = torch.Generator().manual_seed(0)
        self.register_buffer("mean", torch.zeros(obs_shape), persistent=False)

    def forward(self, obs):
        self.call_count += 1
        self.mean = 0.9 * self.mean + 0.1 * obs.detach().mean(0)
        return self.linear(obs - self.mean) + torch.rand(1, generator=self.generator) / self.call_count


class Curiosity(TorchDQN):
    """Trains an additional predictor network, which it creates on first use if `lazy`."""

    def __init__(self, lazy=False):
        self.predictor = None
        if not lazy:
            self.build_predictor()

    def build_predictor(self):
        self.predictor = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.bias = self.predictor[0].bias.data  # a view of the parameter
        self.optimizer = torch.optim.Adam(self.predictor.parameters(), 0.01)

    def goals(self, batch, online, target, settings):
        if self.predictor is None:
            self.build_predictor()
        with torch.enable_grad():
            errors = (self.predictor(batch.obs) - batch.next_obs).square().mean(1)
            self.optimizer.zero_grad()
            errors.mean().backward()
        self.optimizer.step()
        return super().goals(batch, online, target, settings) + errors.detach() + self.bias.sum()


class CenteredSAC(TorchSAC):
    mean_reward = 0.0

    def goals(self, batch, networks, noise):
        self.mean_reward = 0.9 * self.mean_reward + 0.1 * batch.reward.mean()
        return super().goals(batch, networks, noise) - self.mean_reward
