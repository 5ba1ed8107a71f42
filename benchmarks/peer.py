"""Times one peer (another RL library) on one case. It runs in the peers' virtual environment, without grouplearn.

    python benchmarks/peer.py PEER CASE_JSON

It prints a JSON list of CPU microseconds per step. CASE_JSON has "width", "batch" and, for rejax, "seeds". If a DQN
case has "steps", the script only trains for that many steps, and the caller times the command.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

Case = dict[str, Any]
WARMUP_STEPS, REPEAT_COUNT = 64, 5


def _time_training(train: Callable[[], object], step_count: int) -> list[float]:
    """Return REPEAT_COUNT measurements of the CPU microseconds per step of `train`, which runs `step_count` steps."""
    timings = []
    for _ in range(REPEAT_COUNT):
        start_time = time.process_time()
        train()
        timings.append((time.process_time() - start_time) / step_count * 1e6)
    return timings


def time_sb3_dqn(case: Case) -> list[float]:
    """Time Stable-Baselines3's DQN on `case`. It has no Double DQN, so it does less work than the other libraries."""
    import torch
    from stable_baselines3 import DQN

    torch.set_num_threads(1)
    policy_options: Case = {"net_arch": [case["width"]] * 2}
    task_options: Case = {"env": "CartPole-v1", "train_freq": 1, "target_update_interval": 200, "buffer_size": 10_000}
    if case.get("lunar"):
        policy_options["optimizer_class"] = torch.optim.RMSprop
        task_options = {
            "env": "LunarLander-v3",
            "train_freq": 4,
            "target_update_interval": 4,
            "tau": 1e-3,
            "buffer_size": 100_000,
        }
    exploration = {"exploration_initial_eps": 0.05, "exploration_final_eps": 0.05}
    model = DQN(
        "MlpPolicy",
        batch_size=case["batch"],
        learning_starts=WARMUP_STEPS,
        policy_kwargs=policy_options,
        device="cpu",
        **task_options,
        **exploration,
    )
    model.learn(case.get("steps", 200))
    return [] if "steps" in case else _time_training(lambda: model.learn(400, reset_num_timesteps=False), 400)


def time_sb3_qr_dqn(case: Case) -> list[float]:
    """Time sb3-contrib's QR-DQN with 32 quantiles on CartPole, with the sizes in `case`. It has no Double DQN."""
    import torch
    from sb3_contrib import QRDQN

    torch.set_num_threads(1)
    model = QRDQN(
        "MlpPolicy",
        "CartPole-v1",
        batch_size=case["batch"],
        learning_starts=WARMUP_STEPS,
        train_freq=1,
        target_update_interval=200,
        buffer_size=10_000,
        exploration_initial_eps=0.05,
        exploration_final_eps=0.05,
        policy_kwargs={"net_arch": [case["width"]] * 2, "n_quantiles": 32},
        device="cpu",
    )
    model.learn(200)
    return _time_training(lambda: model.learn(200, reset_num_timesteps=False), 200)


def time_sb3_td3(case: Case) -> list[float]:
    """Time Stable-Baselines3's TD3 on Pendulum with the sizes in `case`."""
    import torch
    from stable_baselines3 import TD3

    torch.set_num_threads(1)
    model = TD3(
        "MlpPolicy",
        "Pendulum-v1",
        batch_size=case["batch"],
        learning_starts=WARMUP_STEPS,
        policy_kwargs={"net_arch": [case["width"]] * 2},
        device="cpu",
    )
    model.learn(WARMUP_STEPS + 10)
    return _time_training(lambda: model.learn(200, reset_num_timesteps=False), 200)


def time_rejax_dqn(case: Case) -> list[float]:
    """Time rejax's Double DQN on CartPole with the sizes in `case`."""
    from flax import linen
    from rejax import DQN
    from rejax.networks import DiscreteQNetwork, EpsilonGreedyPolicy

    seed_count = case["seeds"]
    step_count = case.get(
        "steps", max(100, 4000 * 64**2 * 32 // (seed_count * max(64, case["width"]) ** 2 * case["batch"]))
    )
    algorithm = DQN.create(
        env="CartPole-v1",
        num_envs=1,
        batch_size=case["batch"],
        buffer_size=10_000,
        fill_buffer=0,  # so that every timed step updates
        learning_rate=1e-4,
        gamma=0.9,
        ddqn=True,
        target_update_freq=200,
        polyak=0.0,
        total_timesteps=step_count,
        eval_freq=step_count,
        skip_initial_evaluation=True,
    )
    # Replace rejax's default agent, which is always 64 × 64 with swish.
    agent = EpsilonGreedyPolicy(DiscreteQNetwork)(
        hidden_layer_sizes=(case["width"],) * 2, action_dim=2, activation=linen.relu
    )
    return _time_rejax(algorithm.replace(agent=agent), case, step_count)


def _time_rejax(algorithm: Any, case: Case, step_count: int) -> list[float]:
    """Compile and time the rejax `algorithm` for `step_count` steps, vectorized over the seeds of `case`."""
    import jax

    algorithm, seed_count = algorithm.replace(eval_callback=lambda *_: 0.0), case["seeds"]
    keys = jax.random.split(jax.random.PRNGKey(0), seed_count)
    train = jax.jit(algorithm.train if seed_count == 1 else jax.vmap(algorithm.train))

    def run_training() -> object:
        return jax.block_until_ready(train(keys[0] if seed_count == 1 else keys))

    run_training()
    return [] if "steps" in case else _time_training(run_training, step_count * seed_count)


def _get_sac_step_count(case: Case) -> int:
    return 2000 if case["width"] <= 64 else 40


def time_sb3_sac(case: Case) -> list[float]:
    """Time Stable-Baselines3's SAC on Pendulum with the sizes in `case`."""
    import torch
    from stable_baselines3 import SAC

    torch.set_num_threads(1)
    policy_options, step_count = {"net_arch": [case["width"]] * 2}, _get_sac_step_count(case) // 10 + 20
    model = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        batch_size=case["batch"],
        learning_starts=WARMUP_STEPS,
        policy_kwargs=policy_options,
        device="cpu",
    )
    model.learn(WARMUP_STEPS + 10)
    return _time_training(lambda: model.learn(step_count, reset_num_timesteps=False), step_count)


def time_rejax_sac(case: Case) -> list[float]:
    """Time rejax's SAC on Pendulum with the sizes in `case`."""
    from rejax import SAC

    step_count = max(10, _get_sac_step_count(case) // case["seeds"])
    algorithm = SAC.create(
        env="Pendulum-v1",
        hidden_layer_sizes=(case["width"],) * 2,  # rejax ignores these sizes in agent_kwargs
        num_envs=1,
        batch_size=case["batch"],
        buffer_size=10_000,
        fill_buffer=0,
        polyak=0.995,
        total_timesteps=step_count,
        eval_freq=step_count,
        skip_initial_evaluation=True,
    )
    return _time_rejax(algorithm, case, step_count)


def time_rltools_sac(case: Case) -> list[float]:
    """Time RLtools' SAC, with MKL, on Gymnasium's Pendulum. RLtools compiles a module for each `case`."""
    import gymnasium as gym
    import numpy as np
    from rltools import SAC

    def make_env() -> gym.Env[Any, Any]:
        env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-1), np.float32(1))
        env.reset(seed=0)
        return env

    sizes = dict.fromkeys(["ACTOR_HIDDEN_DIM", "CRITIC_HIDDEN_DIM"], case["width"])
    sizes |= dict.fromkeys(["ACTOR_BATCH_SIZE", "CRITIC_BATCH_SIZE"], case["batch"])
    interface_name = f"width{case['width']}_batch{case['batch']}"
    state = SAC(make_env, enable_evaluation=False, interface_name=interface_name, STEP_LIMIT=100_000, **sizes).State(0)

    def run_steps(step_count: int = _get_sac_step_count(case)) -> None:
        for _ in range(step_count):
            state.step()

    run_steps(case["batch"] + 10)  # RLtools' replay warm-up is one batch
    return _time_training(run_steps, _get_sac_step_count(case))


if __name__ == "__main__":
    timers = {
        "sb3": time_sb3_dqn,
        "rejax": time_rejax_dqn,
        "sb3_sac": time_sb3_sac,
        "sb3_qr_dqn": time_sb3_qr_dqn,
        "sb3_td3": time_sb3_td3,
        "rejax_sac": time_rejax_sac,
        "rltools_sac": time_rltools_sac,
    }
    print(json.dumps(timers[sys.argv[1]](json.loads(sys.argv[2]))))
