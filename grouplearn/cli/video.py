"""Records each agent's first greedy episode, and writes the recordings side by side as one GIF."""

import itertools
import math
import numbers
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from grouplearn.envs.base import EnvFactory
from grouplearn.plugins.tracebacks import format_exception_summary
from grouplearn.state import Array
from grouplearn.training.agent import Action, Policy
from grouplearn.training.evaluation import run_episode
from grouplearn.training.voting import VotingPolicy
from grouplearn.utils.errors import UsageError
from grouplearn.utils.seeding import make_rng

ACTION_NAMES = {
    "cartpole": ("left", "right"),
    "lunar_lander": ("idle", "left", "main", "right"),
    "maze": ("left", "up", "right", "down"),
}
FRAME_WIDTH, BAR_HEIGHT, FRAME_GAP = 320, 24, 6  # pixels
MAX_FRAME_COUNT, MAX_FPS = 400, 25  # viewers slow down GIFs with a much higher frame rate
DEFAULT_FPS = 10
# In milliseconds. A GIF stores a frame's duration as 16 bits of hundredths of a second, and viewers replace 0 and 1.
DURATION_UNIT, MIN_DURATION, MAX_DURATION = 10, 20, 655_350
FINAL_FRAME_DURATION = 1500
TEXT_COLOR, VOTED_COLOR, NOT_VOTED_COLOR = "#1c1c1c", "#E69F00", "#eeeeee"
FONT = ImageFont.load_default(14)


class _FrameBuffer:
    """Stores the frame of every `stride`-th step, and doubles `stride` whenever it exceeds MAX_FRAME_COUNT frames."""

    def __init__(self, stride: int) -> None:
        self.stride, self.step_count = stride, 0
        self.frames: list[Image.Image] = []

    def add_frame(self, frame: Image.Image) -> None:
        """Append `frame`, and drop every second frame if the buffer is then too long."""
        self.frames.append(frame)
        if len(self.frames) > MAX_FRAME_COUNT:
            self.frames, self.stride = self.frames[::2], 2 * self.stride


class _Recording(NamedTuple):
    """One agent's recorded episode."""

    buffer: _FrameBuffer
    final_frame: Image.Image
    steps_per_second: float  # the environment's `render_fps`


def _compose_frame(image: Array, caption: str, votes: list[tuple[str, bool, bool]]) -> Image.Image:
    """Return `image` scaled to FRAME_WIDTH, with `caption` above it and a box for each of the `votes` below it.

    A vote is an action's name, whether its voter voted for it, and whether it was taken.
    """
    if image.dtype != np.uint8:
        image = (image * 255).astype(np.uint8)
    height = round(image.shape[0] * FRAME_WIDTH / image.shape[1])
    scaled_image = Image.fromarray(image).resize((FRAME_WIDTH, height), Image.Resampling.BOX)
    frame = Image.new("RGB", (FRAME_WIDTH, height + BAR_HEIGHT * (2 if votes else 1)), "white")
    frame.paste(scaled_image, (0, BAR_HEIGHT))
    draw = ImageDraw.Draw(frame)
    draw.text((4, BAR_HEIGHT / 2), caption, TEXT_COLOR, FONT, "lm")
    for index, (name, is_voted, is_taken) in enumerate(votes):  # filled if voted for, outlined if taken
        left, right = index * FRAME_WIDTH / len(votes), (index + 1) * FRAME_WIDTH / len(votes)
        box = left + 1, BAR_HEIGHT + height + 2, max(left + 1, right - 2), frame.height - 1
        draw.rectangle(box, VOTED_COLOR if is_voted else NOT_VOTED_COLOR, TEXT_COLOR if is_taken else None, 2)
        draw.text(((left + right) / 2, frame.height - BAR_HEIGHT / 2), name, TEXT_COLOR, FONT, "mm")
    return frame


def _record_episode(
    env_factory: EnvFactory, agent_name: str, policy: Policy, seed: int, action_names: Sequence[str]
) -> _Recording:
    """Run one evaluation episode of `policy`, and return its frames, captioned with `agent_name`."""
    try:
        env = env_factory.make_env(evaluation=True, render_mode="rgb_array")
    except TypeError as error:
        raise UsageError(
            f"This environment cannot be rendered ({error}). Use --no-video, or let it take render_mode='rgb_array'."
        ) from None
    render_fps = env.metadata.get("render_fps") or DEFAULT_FPS
    steps_per_second = float(render_fps) if isinstance(render_fps, numbers.Real) else math.nan
    if not 0 < steps_per_second < math.inf:
        env.close()
        raise UsageError(f"metadata['render_fps'] must be a positive number, not {render_fps!r}. Or use --no-video.")
    buffer = _FrameBuffer(math.ceil(steps_per_second / MAX_FPS))

    def render_frame(caption: str, action: Action) -> Image.Image:
        margins = policy.margins if isinstance(policy, VotingPolicy) else []
        names = action_names or [str(index) for index in range(len(margins))]
        votes = [(names[index], margin > 0, index == action) for index, margin in enumerate(margins)]
        try:
            image = env.render()
        except Exception as error:
            raise UsageError(
                f"This environment cannot be rendered here ({format_exception_summary(error)}). Use --no-video. "
                "Without a screen, MuJoCo needs MUJOCO_GL=egl or osmesa."
            ) from error
        return _compose_frame(np.asarray(image), caption, votes)

    def record_step(obs: Array, action: Action) -> None:
        if buffer.step_count % buffer.stride == 0:
            buffer.add_frame(render_frame(f"{agent_name}   step {buffer.step_count}", action))
        buffer.step_count += 1

    with closing(env):
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise UsageError("This environment does not render images. Use --no-video.")
        rollout = run_episode(env, policy, make_rng(seed, "final"), on_action=record_step)
        caption = f"{agent_name}   ended at step {buffer.step_count}, return {rollout.unwrapped_return:.4g}"
        return _Recording(buffer, render_frame(caption, None), steps_per_second)


def _compute_durations(step_count: int, stride: int, steps_per_second: float) -> list[int]:
    """Return the milliseconds of each frame, for one frame every `stride` of an episode's `step_count` steps.

    Timestamps are rounded, not durations, so that rounding errors do not accumulate.
    """
    steps = [*range(0, step_count, stride), step_count]
    timestamps = [DURATION_UNIT * round(1000 * step / steps_per_second / DURATION_UNIT) for step in steps]
    return [min(max(end - start, MIN_DURATION), MAX_DURATION) for start, end in itertools.pairwise(timestamps)]


def record_video(
    env_factory: EnvFactory, policies: dict[str, Policy], seed: int, action_names: Sequence[str], output_path: Path
) -> None:
    """Write a GIF to `output_path` with one episode of each of the `policies`, keyed by agent name, side by side.

    `env_factory` creates the environment, `seed` selects the episode, and `action_names` label a voting policy's votes.
    """
    recordings = [_record_episode(env_factory, name, policy, seed, action_names) for name, policy in policies.items()]
    stride = max(recording.buffer.stride for recording in recordings)
    clips = [[*buffer.frames[:: stride // buffer.stride], final_frame] for buffer, final_frame, _ in recordings]
    size = len(clips) * (FRAME_WIDTH + FRAME_GAP) - FRAME_GAP, clips[0][0].height
    frames = []
    for frame_index in range(max(map(len, clips))):
        frames.append(Image.new("RGB", size, "white"))
        for column, clip in enumerate(clips):
            frames[-1].paste(clip[min(frame_index, len(clip) - 1)], (column * (FRAME_WIDTH + FRAME_GAP), 0))
    frames = [frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in frames]
    step_count = max(recording.buffer.step_count for recording in recordings)
    durations = [*_compute_durations(step_count, stride, recordings[0].steps_per_second), FINAL_FRAME_DURATION]
    frames[0].save(output_path, save_all=True, append_images=frames[1:], duration=durations, loop=0, optimize=False)
