"""The frame durations of a recorded GIF add up to the duration of its episode."""

from contextlib import closing
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from conftest import compose_run_config
from PIL import Image, ImageSequence

from grouplearn import UsageError
from grouplearn.cli import video
from grouplearn.training.factory import build_env_factory


class ClockEnv(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, fps, step_count):
        self.metadata, self.step_count = {"render_modes": ["rgb_array"], "render_fps": fps}, step_count

    def reset(self, *, seed=None, options=None):
        self.step_index = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_index += 1
        return np.zeros(1, np.float32), 0.0, self.step_index >= self.step_count, False, {}

    def render(self):
        return np.zeros((1, 64, 3), np.uint8)


def record_durations(path, fps, step_count):
    """Return the stored milliseconds of each frame before the final one."""
    env_factory = SimpleNamespace(make_env=lambda **options: ClockEnv(fps, step_count))
    policy = SimpleNamespace(begin_episode=lambda rng: None, select_action=lambda *arguments: 0)
    video.record_video(env_factory, {"agent": policy}, 0, (), path)
    with Image.open(path) as image:
        return [frame.info["duration"] for frame in ImageSequence.Iterator(image)][:-1]


@pytest.mark.parametrize(
    ("fps", "step_count"),
    [(0.5, 7), (7.5, 20), (15, 30), (25.9, 30), (30, 31), (np.int64(50), 9), (1000, 401), (12, 65)],
)
def test_video_duration_equals_episode_duration(tmp_path, monkeypatch, fps, step_count):
    monkeypatch.setattr(video, "MAX_FRAME_COUNT", 30)
    durations = record_durations(tmp_path / "play.gif", fps, step_count)
    assert sum(durations) == pytest.approx(1000 * step_count / fps, abs=20)
    assert min(durations) >= 20


def test_missing_frame_rate_uses_the_default(tmp_path):
    assert record_durations(tmp_path / "play.gif", None, 3) == [100] * 3


@pytest.mark.parametrize("fps", [-1, float("nan"), float("inf"), "30"])
def test_invalid_frame_rate_is_rejected(tmp_path, fps):
    with pytest.raises(UsageError, match="render_fps"):
        record_durations(tmp_path / "play.gif", fps, 3)


@pytest.mark.parametrize("skip", [4, 8])
def test_mario_frame_rate_follows_skip(skip):
    pytest.importorskip("gym_super_mario_bros")
    with closing(
        build_env_factory(compose_run_config("env=mario", f"env.skip={skip}").condition.env, 0).make_env()
    ) as env:
        assert env.metadata["render_fps"] == 60 / skip
