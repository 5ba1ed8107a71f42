"""Compares each Mario run's greedy distance with that of a random policy with the same reset seeds.

python -m benchmarks.mario_learning OUTPUT_DIR
"""

import functools
import statistics
import sys

import grouplearn
from benchmarks.common import RandomPolicy, print_table
from grouplearn.envs.mario import Mario
from grouplearn.training.evaluation import run_episode
from grouplearn.utils.seeding import make_rng

RECENT_EPISODE_COUNT = 100
DISTANCE_COLUMNS = {
    "Random": "random",
    "Greedy": "greedy_distance",
    f"Last {RECENT_EPISODE_COUNT} training episodes": "training",
}


@functools.cache
def measure_random_distance(seed: int, episode_count: int) -> float:
    """Return a random policy's mean distance over `episode_count` episodes of the final evaluation of `seed`."""
    env, policy, reset_rng = (
        Mario().make_env(evaluation=True),
        RandomPolicy(seed, action_count=2),
        make_rng(seed, "final"),
    )
    return statistics.fmean(run_episode(env, policy, reset_rng).info["distance"] for _ in range(episode_count))


def main(output_directory: str) -> None:
    """Print a table of distances for each agent of each Mario condition in `output_directory`."""
    results = grouplearn.load_results(output_directory).query("env == 'mario'")
    results["random"] = [
        measure_random_distance(*pair) for pair in zip(results["seed"], results["eval.episodes"], strict=True)
    ]
    episodes = grouplearn.load_episodes(output_directory).query("complete")
    recent_distances = (
        episodes.groupby(["run_id", "agent"]).tail(RECENT_EPISODE_COUNT).groupby(["run_id", "agent"])["distance"].mean()
    )
    results = results.join(recent_distances.rename("training"), on=["run_id", "agent"]).sort_values("seed")
    for (condition, agent), runs in results.groupby(["condition", "agent"]):
        rows = [
            [name, *(f"{value:,.0f}" for value in runs[key]), f"{runs[key].mean() / runs['random'].mean():.2f}×"]
            for name, key in DISTANCE_COLUMNS.items()
        ]
        rows.append(["Greedy flag rate", *(f"{rate:.0%}" for rate in runs["greedy_flag"]), ""])
        headers = ["Mean distance", *(f"Seed {seed}" for seed in runs["seed"]), "Against random"]
        print_table(f"{agent} in {condition}, {runs['env_steps'].mean():,.0f} steps", headers, rows)


if __name__ == "__main__":
    main(sys.argv[1])
