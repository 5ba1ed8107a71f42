"""Small environments and plug-ins with known behavior."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np

from grouplearn.training.sharing import Private


class BrightSide(gym.Env):
    """Shows a bright square on the left or the right, and rewards the matching action. The optimal return is 10."""

    observation_space = gym.spaces.Box(0, 255, (8, 8, 1), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def sample_observation(self):
        self.side, row = int(self.np_random.integers(2)), self.np_random.integers(7)
        image = self.np_random.integers(0, 40, (8, 8, 1), dtype=np.uint8)
        image[row : row + 2, 1 + 4 * self.side : 3 + 4 * self.side] = 255
        return image

    def step(self, action):
        reward = float(action == self.side)
        self.step_count += 1
        return self.sample_observation(), reward, self.step_count == 10, False, {}


class Spaces(gym.Env):
    """Samples the observation space named `space`, and never ends. The reward is the action: 5, 6 or 7."""

    SPACES = {  # noqa: RUF012
        "discrete": gym.spaces.Discrete(4, start=2),
        "tuple": gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(0, 1, (2,))]),
        "dict": gym.spaces.Dict({"a": gym.spaces.MultiBinary(3), "b": gym.spaces.Box(-1, 1, (2, 2), np.float64)}),
        "rgb": gym.spaces.Box(0, 255, (12, 9, 3), np.uint8),
        "planes": gym.spaces.Box(0, 1, (2, 9, 9), np.float32),
        "grey": gym.spaces.Box(0, 255, (9, 9), np.uint8),
        "binary": gym.spaces.Box(0, 1, (9, 9, 2), np.uint8),
        "sequence": gym.spaces.Sequence(gym.spaces.Discrete(2)),
    }

    def __init__(self, space):
        self.observation_space, self.action_space = self.SPACES[space], gym.spaces.Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), float(action), False, False, {}


gym.register("BrightSide-v0", BrightSide)
gym.register("Spaces-v0", Spaces)


class FaultySchedule:
    """An ε schedule with the constant `value`, which injects a fault in episode `episode`.

    `fault` is "nothing", "raise", or the name of a signal to send to this process. If `flag_file` is a path, the fault
    occurs only if that file exists, and deletes it.
    """

    def __init__(self, fault="nothing", episode=3, flag_file=None, value=0.3):
        self.fault, self.episode, self.flag_file, self.value = fault, episode, flag_file, value

    def __call__(self, progress):
        if (
            progress.episode == self.episode
            and self.fault != "nothing"
            and (not self.flag_file or Path(self.flag_file).exists())
        ):
            if self.flag_file:
                Path(self.flag_file).unlink()
            if self.fault == "raise":
                raise RuntimeError("injected fault")
            os.kill(os.getpid(), getattr(signal, self.fault))
        return self.value


def decay_over_budget(progress, **unused):
    """Return an ε that depends on the budget."""
    return 1 - progress.fraction_done


def read_epsilon(progress, file, **unused):
    """Return the ε that is stored in `file`."""
    return float(Path(file).read_text())


class InterruptingCriterion(FaultySchedule):
    """A stop criterion that is never met, and sends SIGINT to this process after `episode` episodes."""

    def __init__(self, episode, flag_file):
        super().__init__("SIGINT", episode, flag_file)

    def __call__(self, progress, evaluator):
        super().__call__(progress)
        return False


def build_dropout_network(obs_shape, outputs, hidden, rate=0.2):
    from torch import nn

    layers = [nn.Linear(obs_shape[0], hidden[0]), nn.BatchNorm1d(hidden[0]), nn.ReLU(), nn.Dropout(rate)]
    return nn.Sequential(*layers, nn.Linear(hidden[0], outputs))


class RandomSharing(Private):
    """Shares each transition with probability 0.5."""

    def connect(self, wiring):
        self.rng = wiring.new_stream()
        return super().connect(wiring)

    def store(self, actor, experience):
        for buffer in self.memories if self.rng.random() < 0.5 else [self.memories[actor]]:
            buffer.add(experience)


class UnindexedSamplers(Private):
    """Calls `new_sampler` without the learner's index."""

    def connect(self, wiring):
        self.memories = [wiring.new_memory() for _ in wiring.learners]
        return [wiring.new_sampler(buffer) for buffer in self.memories]
