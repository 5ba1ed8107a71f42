"""Compares DQN on MinAtar's Breakout with a published learning curve, and Atari runs with a random policy.

python -m benchmarks.games_learning OUTPUT_DIR
"""

import statistics
import sys
from pathlib import Path

import pandas as pd

import grouplearn
from benchmarks.common import RandomPolicy, print_table
from grouplearn.envs.base import Spaces
from grouplearn.store.stored_run import StoredRun
from grouplearn.training.evaluation import run_episode
from grouplearn.training.factory import build_env_factory
from grouplearn.utils.seeding import make_rng

PUBLISHED_CURVE_PATH = Path(__file__).with_name("minatar_breakout.csv")
RECENT_EPISODE_COUNT, BIN_STEPS = 100, 50_000


def _summarize_by_step_bin(curves: pd.DataFrame) -> pd.Series:
    """Return "mean (minimum–maximum)" over seeds for each bin of BIN_STEPS steps. `curves` has a column per seed."""
    means = curves.groupby(-(-curves.index // BIN_STEPS) * BIN_STEPS).mean()
    return means.apply(
        lambda seed_means: f"{seed_means.mean():.2f} ({seed_means.min():.2f}–{seed_means.max():.2f})", axis=1
    )


def print_minatar_curve(runs: pd.DataFrame, episodes: pd.DataFrame) -> None:
    """Print the training returns of one condition's `runs`, from `episodes`, next to the published curve."""
    published = pd.read_csv(PUBLISHED_CURVE_PATH, comment="#", index_col="steps").loc[: runs["env_steps"].min()]
    curves_by_seed = {}
    for run in runs.itertuples():
        returns = episodes[episodes["run_id"] == run.run_id].set_index("env_steps")["reward"]
        curves_by_seed[run.seed] = returns.rolling(RECENT_EPISODE_COUNT, min_periods=1).mean().asof(published.index)
    table = pd.concat([_summarize_by_step_bin(pd.DataFrame(curves_by_seed)), _summarize_by_step_bin(published)], axis=1)
    rows = [[f"{steps:,}", *cells] for steps, *cells in table.itertuples()]
    print_table(f"{runs['condition'].iloc[0]}: training return", ["Steps, up to", "grouplearn", "Published"], rows)


def _evaluate_random_policy(run_directory: str) -> float:
    """Return a random policy's mean return, with the reset seeds of the final evaluation of `run_directory`."""
    run = StoredRun.open(run_directory)
    env, seed = build_env_factory(run.condition.env).make_env(evaluation=True), run.metadata["seed"]
    policy, reset_rng = RandomPolicy(seed, Spaces.from_env(env).actions), make_rng(seed, "final")
    return statistics.fmean(
        run_episode(env, policy, reset_rng).unwrapped_return for _ in range(run.condition.eval.episodes)
    )


def print_atari_scores(runs: pd.DataFrame, episodes: pd.DataFrame) -> None:
    """Print the random, greedy and recent training scores of one condition's `runs`, using their `episodes`."""
    recent_returns = episodes.groupby("run_id").tail(RECENT_EPISODE_COUNT).groupby("run_id")["reward"].mean()
    scores_by_name = {
        "A random policy": runs["run_dir"].map(_evaluate_random_policy),
        "Greedy": runs["score"],
        f"Last {RECENT_EPISODE_COUNT} training episodes": runs["run_id"].map(recent_returns),
    }
    rows = [[name, *(f"{score:.1f}" for score in run_scores)] for name, run_scores in scores_by_name.items()]
    print_table(runs["condition"].iloc[0], ["Score", *(f"Seed {seed}" for seed in runs["seed"])], rows)


def main(output_directory: str) -> None:
    """Print a table for each single-agent MinAtar Breakout or Atari condition in `output_directory`."""
    results = grouplearn.load_results(output_directory).sort_values("seed")
    solo_results, episodes = results.drop_duplicates("run_id", keep=False), grouplearn.load_episodes(output_directory)
    for _, runs in solo_results.query("task == 'minatar_breakout'").groupby("condition_id"):
        print_minatar_curve(runs, episodes.query("complete"))
    for _, runs in solo_results.query("env == 'atari'").groupby("condition_id"):
        print_atari_scores(runs, episodes.query("complete"))


if __name__ == "__main__":
    main(sys.argv[1])
