"""The CS-DQN paper's maze. Other programs can create it with `gymnasium.make("grouplearn.envs.maze:Maze-v0")`."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from grouplearn.envs.base import Env, EnvFactory
from grouplearn.envs.maze_layout import ACTION_OFFSETS, FREE_CELL, format_layout_name, read_layout
from grouplearn.state import Array

MOVE_REWARD, REVISIT_REWARD, WALL_REWARD, EDGE_REWARD, TARGET_REWARD = -0.04, -0.25, -0.75, -0.8, 1.0
MIN_RETURN_PER_CELL = -0.5
COLORS = {
    "wall": (45, 50, 60),
    "free": (246, 246, 242),
    "visited": (200, 222, 240),
    "target": (230, 159, 0),
    "agent": (0, 114, 178),
}
CELL_PIXELS = 40


class MazeEnv(gym.Env[Array, int]):
    """A grid maze with the target at the bottom right. `layout` is any value that `read_layout` accepts.

    The actions are left, up, right and down. The observation is the flattened grid: 1 for a free cell, 0 for a wall and
    0.5 for the agent. `starts` lists the valid start cells, as row-major indices.
    """

    metadata = {"render_modes": ["rgb_array", "ansi"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, layout: str = "7x7", render_mode: str | None = None) -> None:
        rows = read_layout(layout)
        self.render_mode = render_mode
        self._shape = len(rows), len(rows[0])
        self._grid = np.array([cell == FREE_CELL for row in rows for cell in row], np.float32)
        self._target = self._grid.size - 1
        self.starts: list[int] = np.flatnonzero(self._grid[:-1]).tolist()
        self._transitions = [
            [self._compute_transition(cell, *offset) for offset in ACTION_OFFSETS] for cell in range(self._grid.size)
        ]
        self._action_masks = [
            [penalty is None for _, penalty in cell_transitions] for cell_transitions in self._transitions
        ]
        self.observation_space = gym.spaces.Box(0, 1, self._grid.shape, np.float32)
        self.action_space = gym.spaces.Discrete(len(ACTION_OFFSETS))  # type: ignore[assignment]

    def _compute_transition(self, cell: int, row_offset: int, column_offset: int) -> tuple[int, float | None]:
        """Return (the cell at the offsets from `cell`, None), or (`cell`, penalty) if a wall or the edge blocks it."""
        row, column = cell // self._shape[1] + row_offset, cell % self._shape[1] + column_offset
        if not (0 <= row < self._shape[0] and 0 <= column < self._shape[1]):
            return cell, EDGE_REWARD
        next_cell = row * self._shape[1] + column
        return (next_cell, None) if self._grid[next_cell] else (cell, WALL_REWARD)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Start an episode at a random cell, using `seed`, or at `options["start"]`, which must be in `starts`."""
        super().reset(seed=seed)
        start = (options or {}).get("start")
        self._cell = self.starts[self.np_random.integers(len(self.starts))] if start is None else start
        self._visited = {self._cell}
        self._return_hundredths = 0  # an integer, so that rounding errors never terminate an episode
        return self._get_observation_and_info()

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Apply `action`. The episode terminates at the target, or when the return is below −0.5 × the cell count."""
        self._cell, reward = self._transitions[self._cell][action]
        if reward is None and self._cell == self._target:
            reward = TARGET_REWARD
        elif reward is None:
            reward = REVISIT_REWARD if self._cell in self._visited else MOVE_REWARD
        self._visited.add(self._cell)
        self._return_hundredths += round(100 * reward)
        obs, info = self._get_observation_and_info()
        terminated = info["won"] or self._return_hundredths < 100 * MIN_RETURN_PER_CELL * self._grid.size
        return obs, reward, terminated, False, info

    def _get_observation_and_info(self) -> tuple[Array, dict[str, Any]]:
        obs = self._grid.copy()
        obs[self._cell] = 0.5
        return obs, {
            "action_mask": np.array(self._action_masks[self._cell], np.int8),
            "won": self._cell == self._target,
        }

    def render(self) -> Any:
        """Return the maze as text if `render_mode` is "ansi", and otherwise as an RGB image."""
        cell_types = np.where(self._grid, "free", "wall").astype(object)
        cell_types[list(self._visited)], cell_types[self._target], cell_types[self._cell] = "visited", "target", "agent"
        if self.render_mode == "ansi":
            symbols = {"wall": "#", "free": ".", "visited": "+", "target": "T", "agent": "A"}
            return "\n".join(
                "".join(symbols[cell_type] for cell_type in row) for row in cell_types.reshape(self._shape)
            )
        image = np.array([COLORS[cell_type] for cell_type in cell_types], np.uint8).reshape(*self._shape, 3)
        scale = max(4, min(CELL_PIXELS, 480 // max(self._shape)))
        return image.repeat(scale, 0).repeat(scale, 1)


gym.register("Maze-v0", entry_point=f"{__name__}:MazeEnv")


@dataclass
class Maze(EnvFactory):
    """A grid maze: reach the bottom right cell from a random start cell."""

    layout: str = "7x7"
    """7x7, 8x8, or the path of a text file with '.' for a free cell and '#' for a wall."""

    outcome_keys = ("won",)

    def __post_init__(self) -> None:
        # Replace the name with the content, so that the condition id covers it and a stored run needs no other file.
        self.layout = "/".join(read_layout(self.layout))

    format_layout_name = staticmethod(format_layout_name)

    def make_env(self, evaluation: bool = False, render_mode: str | None = None) -> Env:
        """Create the environment with `render_mode`. `evaluation` has no effect."""
        return MazeEnv(self.layout, render_mode)
