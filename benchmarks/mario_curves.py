"""Exports downsampled learning curves of Mario runs, including unfinished runs, as CSV and as a figure.

    python -m benchmarks.mario_curves OUTPUT_DIR docs/figures/mario.png > docs/data/mario_curves.csv

The CSV has a row for each agent at every 100th episode of its run. A row holds the means of the agent's last 100
training episodes (as the paper logs them), its mean Q-value over the run's last 100 episodes, and its latest greedy
evaluation episode. The figure compares the curves with the paper's Tables 8 and 9.
"""

import sys

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

import grouplearn
from grouplearn.report.papers.published import load_published_results
from grouplearn.report.plots.layout import BASE_RC_PARAMS

WINDOW_EPISODES = 100


def compute_learning_curve(episodes: pd.DataFrame, evaluations: pd.DataFrame, agent: str) -> pd.DataFrame:
    """Return the downsampled curve of `agent`, from one run's `episodes` and `evaluations`, both indexed by episode."""
    agent_episodes = episodes[episodes["agent"] == agent]
    means = agent_episodes[["reward", "distance", "flag"]].rolling(WINDOW_EPISODES, min_periods=1).mean()
    greedy = evaluations.loc[
        (evaluations["agent"] == agent) & ~evaluations["final"], ["reward", "distance"]
    ].add_prefix("greedy_")
    mean_q = episodes[f"q_{agent}"].rolling(WINDOW_EPISODES, min_periods=1).mean().rename("q")
    columns = [episodes["env_steps"], agent_episodes[["own_steps", "epsilon"]], means, mean_q, greedy]
    full_curve = pd.concat(columns, axis=1).sort_index().ffill()
    return full_curve[full_curve.index % WINDOW_EPISODES == 0]


def plot_learning_curves(table: pd.DataFrame, path: str) -> None:
    """Save a figure to `path`, with a line for each agent and run in `table` and a marker for each published value."""
    sns.set_theme(style="ticks", palette="colorblind", rc=BASE_RC_PARAMS)
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    panels = {"reward": "Mean training reward", "q": "Mean Q"}
    for axes, (column, y_label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        published = load_published_results("mario").query(f"measure == 'mean_{column}'")
        for (condition, seed, agent), curve in table.groupby(["condition", "seed", "agent"]):
            is_solo = len(table.loc[condition, seed].index.unique("agent")) == 1
            label = agent.title() if is_solo else f"{agent.title()} in the group"
            (line,) = axes.plot(curve["own_steps"] / 1e6, curve[column], label=label, linewidth=1)
            published_points = published[(published["agent"] == agent) & ((published["roster"] == agent) == is_solo)]
            published_points = published_points[published_points["at_own_steps"] <= curve["own_steps"].max()]
            axes.plot(
                published_points["at_own_steps"] / 1e6,
                published_points["value"],
                "o",
                color=line.get_color(),
                mec="black",
                zorder=3,
            )
        axes.plot([], [], "o", color="white", mec="black", label="Published")
        axes.set(xlabel="The agent's own steps, in millions", ylabel=y_label, xlim=0)
    figure.axes[-1].legend(frameon=False)
    figure.savefig(path, dpi=150)


def main(output_directory: str, figure_path: str) -> None:
    """Write the curves of the runs in `output_directory` to standard output, and their figure to `figure_path`."""
    episodes = grouplearn.load_episodes(output_directory, unfinished=True).set_index("episode")
    evaluations = grouplearn.load_evaluations(output_directory, unfinished=True).set_index("episode")
    curves = {
        (run["condition"].iloc[0], run["seed"].iloc[0], agent): compute_learning_curve(
            run, evaluations[evaluations["run_id"] == run_id], agent
        )
        for run_id, run in episodes.groupby("run_id")
        for agent in sorted(set(run["agent"]))
    }
    table = pd.concat(curves, names=["condition", "seed", "agent"]).astype({"env_steps": "Int64", "own_steps": "Int64"})
    table.to_csv(sys.stdout, float_format="%.4g")
    plot_learning_curves(table, figure_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
