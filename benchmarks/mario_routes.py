"""Searches for a route through each Mario level with the environment's two actions, and writes mario_routes.json.

    python -m benchmarks.mario_routes [STEPS] [LEVEL ...]

`benchmarks.emulators` replays the routes, so that it compares the emulators on whole levels. A stored route is replaced
only by one that gets farther. The search is Go-Explore's first phase: it restores a visited cell, and acts randomly.
"""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from grouplearn.envs.mario import find_rom_path
from grouplearn.envs.mario.env import BUTTONS_BY_ACTION
from grouplearn.envs.mario.level import LEVEL_NAMES, Level
from grouplearn.envs.nes.emulator import NesEmulator

ROUTES_PATH = Path(__file__).with_suffix(".json")
FRAME_SKIP, ROLLOUT_STEPS = 4, 30
Y_POSITION, AREA_TYPE = 0xCE, 0x74E  # addresses in the game's RAM
AREA_PROGRESS = 10_000  # the progress that entering a new area adds, since the x position starts again there


class Route(NamedTuple):
    """The `actions`, one digit per step, that lead from the start of a level to the emulator `state`."""

    actions: str
    progress: int
    state: Any


def search_route(level_name: str, max_step_count: int) -> dict[str, Any]:
    """Return the farthest route through `level_name` that `max_step_count` steps of search find."""
    emulator, rng = NesEmulator(find_rom_path()), np.random.default_rng(0)
    level = Level(emulator, level_name)
    start_area, step_count = emulator.ram[AREA_TYPE], 0
    routes = {(0, 0): Route("", 0, emulator._saved_state)}  # by cell
    visit_counts = {(0, 0): 0}
    while step_count < max_step_count:
        cells = list(routes)
        lags = max(cells)[0] - np.array([cell[0] for cell in cells])
        weights = np.maximum(np.exp(-lags / 6), 0.002) / (1 + np.array([visit_counts[cell] for cell in cells]))
        cell = cells[rng.choice(len(cells), p=weights / weights.sum())]
        visit_counts[cell] += 1
        actions, _, emulator._saved_state = routes[cell]
        level.reset()
        action, switch_probability = int(rng.integers(2)), rng.uniform(0.1, 0.5)
        for _ in range(ROLLOUT_STEPS):
            action ^= bool(rng.random() < switch_probability)
            actions, step_count = actions + str(action), step_count + 1
            terminated = any(level.step_frame(BUTTONS_BY_ACTION[action])[1] for _ in range(FRAME_SKIP))
            progress = level.distance + AREA_PROGRESS * (emulator.ram[AREA_TYPE] != start_area)
            if level.is_at_flag:
                return {"flag": True, "progress": progress, "actions": actions}
            if terminated:
                break
            cell = progress // 16, emulator.ram[Y_POSITION] // 16
            if cell not in routes or rng.random() < 0.1:  # replacing a route varies the enemies' positions
                emulator.save_state()
                routes[cell] = Route(actions, progress, emulator._saved_state)
                visit_counts.setdefault(cell, 0)
    farthest = max(routes.values(), key=lambda route: route.progress)
    return {"flag": False, "progress": farthest.progress, "actions": farthest.actions}


def load_routes() -> dict[str, dict[str, Any]]:
    """Return the stored route of each level, by level name."""
    return dict(json.loads(ROUTES_PATH.read_text()))


def main(max_step_count: int, level_names: list[str]) -> None:
    """Search each of `level_names` for up to `max_step_count` steps, and update the stored routes."""
    routes = load_routes()
    for name in level_names:
        candidates = [*([routes[name]] if name in routes else []), search_route(name, max_step_count)]
        route = routes[name] = max(candidates, key=lambda route: (route["flag"], route["progress"]))
        print(name, "flag" if route["flag"] else f"x = {route['progress']}", len(route["actions"]), "steps", flush=True)
        ROUTES_PATH.write_text(json.dumps(dict(sorted(routes.items())), indent=1) + "\n")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 30_000, sys.argv[2:] or list(LEVEL_NAMES))
