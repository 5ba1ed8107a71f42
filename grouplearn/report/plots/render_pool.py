"""Renders a report's figures, in worker processes if there are enough figures."""

import gc
import importlib
from pathlib import Path

from loky import cpu_count, get_reusable_executor

from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.model import Figure, PanelGrid
from grouplearn.report.plots.colors import assign_agent_colors

FIGURES_PER_WORKER = 3  # starting a worker takes about as long as rendering this many figures
CONDITIONS_PER_FIGURE = 3  # estimates the figure count before the report is built


def start_workers(runs: RunDataset) -> None:
    """Start the workers for the figures of `runs`, so that they import Matplotlib while the tables are computed."""
    if worker_count := _compute_worker_count(len(runs.conditions) // CONDITIONS_PER_FIGURE):
        # Submitting any task starts all the workers.
        get_reusable_executor(worker_count, initializer=_initialize_worker).submit(int)


def render_figures(figures: list[Figure], runs: RunDataset, report_directory: Path) -> None:
    """Write `figures` to `report_directory` as PNG and PDF. Each agent of `runs` has one color in all of them."""
    colors = assign_agent_colors(agent for condition in runs.conditions.values() for agent in condition.agent_groups)
    jobs = ((figure.build_panels(), colors, report_directory / figure.name) for figure in figures)
    if worker_count := _compute_worker_count(len(figures)):
        pool = get_reusable_executor(worker_count, initializer=_initialize_worker)
        try:
            for future in [pool.submit(_run_render_job, *job) for job in jobs]:
                future.result()
        finally:
            pool.shutdown(kill_workers=True)
    else:
        for job in jobs:
            _run_render_job(*job)


def _compute_worker_count(figure_count: int) -> int:
    """Return the number of workers for `figure_count` figures, or 0 if rendering in this process is as fast."""
    worker_count = min(cpu_count(), figure_count // FIGURES_PER_WORKER)
    return worker_count if worker_count > 1 else 0


def _initialize_worker() -> None:
    importlib.import_module("grouplearn.report.plots.layout")
    gc.freeze()  # otherwise every garbage collection would traverse all the imported objects


def _run_render_job(grid: PanelGrid, agent_colors: dict[str, str], path_stem: Path) -> None:
    # The import is lazy, so that a process that only dispatches jobs never imports Matplotlib.
    from grouplearn.report.plots.layout import render_figure

    render_figure(grid, agent_colors, path_stem)
