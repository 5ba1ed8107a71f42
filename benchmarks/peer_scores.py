"""Trains Stable-Baselines3's SAC on one seed. It runs in the peers' virtual environment, without grouplearn.

    python benchmarks/peer_scores.py ENV_ID STEPS SEED

It prints a CSV row at half of the budget and at its end: task, steps, seed, mean return of ten greedy episodes.
"""

import sys

import gymnasium as gym
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor


def main(env_id: str, step_budget: int, seed: int) -> None:
    """Train on `env_id` for `step_budget` steps with `seed`, and print the two evaluations."""
    torch.set_num_threads(1)
    # The other defaults equal grouplearn's: γ 0.99, τ 0.005, a learned temperature starting at 1, one update per step.
    model = SAC(
        "MlpPolicy",
        env_id,
        learning_rate=1e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1000,
        policy_kwargs={"net_arch": [64, 64]},
        seed=seed,
        device="cpu",
    )
    env = Monitor(gym.make(env_id))
    env.reset(seed=10_000 + seed)
    for _ in range(2):
        model.learn(step_budget // 2, reset_num_timesteps=False)
        score, _ = evaluate_policy(model, env, n_eval_episodes=10)
        print(f"{env_id},{model.num_timesteps},{seed},{score:.1f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
