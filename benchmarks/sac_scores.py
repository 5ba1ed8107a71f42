"""Compares solo SAC's scores with Stable-Baselines3's at the same settings.

    python -m benchmarks.sac_scores [PEERS_PYTHON]

Stable-Baselines3's scores are stored in sb3_sac_scores.csv. With PEERS_PYTHON, the script first regenerates that file,
which takes half an hour.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from scipy import stats

import grouplearn
from benchmarks.common import print_table

PEER_SCRIPT = Path(__file__).with_name("peer_scores.py")
PEER_SCORES_PATH = Path(__file__).with_name("sb3_sac_scores.csv")
BUDGETS = {"Pendulum-v1": 8000, "Reacher-v5": 12_000}
SEED_COUNT = 10


def train_peer(python: str) -> None:
    """Train Stable-Baselines3 on each task and seed with the interpreter `python`, and write PEER_SCORES_PATH."""
    rows = [
        subprocess.check_output([python, PEER_SCRIPT, task, str(steps), str(seed)], text=True)
        for task, steps in BUDGETS.items()
        for seed in range(SEED_COUNT)
    ]
    PEER_SCORES_PATH.write_text("".join(["task,steps,seed,score\n", *rows]))


def main() -> None:
    """Train SAC for each task and budget in PEER_SCORES_PATH, and print the comparison."""
    rows = []
    with tempfile.TemporaryDirectory() as output_directory:
        for (task, steps), peer_scores in pd.read_csv(PEER_SCORES_PATH).groupby(["task", "steps"]).score:
            overrides = ["env=gym", f"env.id={task}", f"train.max_steps={steps}", f"seed=range({SEED_COUNT})"]
            scores = grouplearn.run(
                [*overrides, "eval.every_steps=0", "eval.every=0", f"output_dir={output_directory}"]
            ).score
            low, high = stats.ttest_ind(scores, peer_scores, equal_var=False).confidence_interval()
            summaries = [
                f"{sample.mean():.1f} ± {sample.std():.1f} ({sample.median():.1f})" for sample in (scores, peer_scores)
            ]
            rows.append(
                [task, f"{steps:,}", *summaries, f"{scores.mean() - peer_scores.mean():.1f} [{low:.1f}, {high:.1f}]"]
            )
    headers = ["Task", "Steps", "grouplearn", "Stable-Baselines3", "Difference, with Welch's 95% interval"]
    print_table(f"Mean ± SD (median) of {SEED_COUNT} seeds", headers, rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        train_peer(sys.argv[1])
    main()
