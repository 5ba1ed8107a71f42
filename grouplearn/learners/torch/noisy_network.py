"""NoisyNet (Fortunato et al. 2018), written against the same interface as a plug-in network."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn


class NoisyLinear(nn.Linear):
    """A linear layer from `input_size` to `output_size` with factorized Gaussian noise in training mode.

    Each noise scale is learned, from `sigma` / √`input_size`.
    """

    def __init__(self, input_size: int, output_size: int, sigma: float) -> None:
        super().__init__(input_size, output_size)  # uniform within ±1 / √input_size, as the paper's means
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, sigma / math.sqrt(input_size)))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, sigma / math.sqrt(input_size)))

    def forward(self, input: Tensor) -> Tensor:
        """Return the outputs for `input`. In training mode, each call draws new noise for the whole batch."""
        if not self.training:
            return super().forward(input)
        noise = torch.randn(self.in_features + self.out_features, device=input.device)
        input_noise, output_noise = noise.abs().sqrt().copysign(noise).split([self.in_features, self.out_features])
        weight = torch.addcmul(self.weight, self.weight_sigma, output_noise.outer(input_noise))
        return nn.functional.linear(input, weight, torch.addcmul(self.bias, self.bias_sigma, output_noise))


def build_noisy_network(
    obs_shape: tuple[int, ...],
    outputs: int,
    hidden: tuple[int, ...],
    sigma: float,
    convolutions: tuple[tuple[int, int, int], ...],
) -> nn.Module:
    """Return a ReLU network from `obs_shape` through noisy layers of the sizes `hidden` to `outputs` values.

    `sigma` is σ₀. Images first pass through `convolutions`, each (channels, kernel size, stride), which have no noise.
    """
    layers: list[nn.Module] = []
    input_size, *image_size = obs_shape
    for channels, kernel, stride in convolutions:
        layers += [nn.Conv2d(input_size, channels, kernel, stride), nn.ReLU()]
        input_size, image_size = channels, [(size - kernel) // stride + 1 for size in image_size]
    layers.append(nn.Flatten())
    for sizes in pairwise([input_size * math.prod(image_size), *hidden, outputs]):
        layers += [NoisyLinear(*sizes, sigma), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
