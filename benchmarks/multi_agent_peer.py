"""Times peers (other RL libraries) on simple_spread. It runs in the peers' virtual environment, without grouplearn.

Each line of standard input is a JSON list: a name in BUILDERS, and the number of agents. For each line, the script
trains that peer for one more period and prints the CPU microseconds per step, so the caller can alternate libraries.
"""

import functools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

# Trains for one period, and returns the number of steps.
TrainingPeriod = Callable[[], int]
# The values of grouplearn's run in multi_agent.py.
WIDTH, BATCH_SIZE, EPISODE_STEPS, TARGET_EVERY, LEARNING_RATE, GAMMA, EPSILON = 64, 32, 25, 500, 5e-4, 0.9, 0.05
REPLAY_CAPACITY = 5000


def build_benchmarl(algorithm_name: str, agent_count: int) -> TrainingPeriod:
    """Build BenchMARL's algorithm `algorithm_name` for `agent_count` agents, on the environment that grouplearn uses.

    A period collects whole episodes and then makes one update per step, which amortizes the cost of an iteration.
    """
    import torch
    from benchmarl.algorithms import algorithm_config_registry
    from benchmarl.environments import PettingZooTask
    from benchmarl.experiment import Experiment, ExperimentConfig
    from benchmarl.models import MlpConfig
    from mpe2 import simple_spread_v4
    from torchrl.envs import PettingZooWrapper

    torch.set_num_threads(1)
    step_count = EPISODE_STEPS * (4 if agent_count < 10 else 1)
    task = PettingZooTask.SIMPLE_SPREAD.get_from_yaml()
    task.config |= {"N": agent_count, "max_cycles": EPISODE_STEPS}

    def make_env() -> Any:
        env = simple_spread_v4.parallel_env(N=agent_count)
        return PettingZooWrapper(env, categorical_actions=True, return_state=algorithm_name == "qmix", seed=0)

    algorithm = algorithm_config_registry[algorithm_name].get_from_yaml()
    algorithm.loss_function = "smooth_l1"
    output_directory = tempfile.TemporaryDirectory()
    config = ExperimentConfig.get_from_yaml()
    vars(config).update(
        share_policy_params=False,
        prefer_continuous_actions=False,
        gamma=GAMMA,
        lr=LEARNING_RATE,
        clip_grad_val=None,
        soft_target_update=False,
        hard_target_update_frequency=TARGET_EVERY,
        exploration_eps_init=EPSILON,
        exploration_eps_end=EPSILON,
        off_policy_collected_frames_per_batch=step_count,
        off_policy_n_optimizer_steps=step_count,
        off_policy_n_envs_per_worker=1,
        off_policy_train_batch_size=BATCH_SIZE,
        off_policy_memory_size=REPLAY_CAPACITY,
        evaluation=False,
        render=False,
        loggers=[],
        create_json=False,
        save_folder=output_directory.name,
    )
    model = MlpConfig(num_cells=[WIDTH] * 2, layer_class=torch.nn.Linear, activation_class=torch.nn.ReLU)
    # The task's default is pettingzoo.mpe.simple_spread_v3, which has moved to mpe2.
    with mock.patch.object(type(task), "get_env_fun", return_value=make_env):
        experiment = Experiment(task=task, algorithm_config=algorithm, model_config=model, seed=0, config=config)
    experiment.close = lambda: output_directory  # keeps the collector and the directory for the next period

    def train_period() -> int:
        first_step, config.max_n_iters = experiment.total_frames, experiment.n_iters_performed + 1
        experiment.run()
        return int(experiment.total_frames - first_step)

    return train_period


def build_jaxmarl(agent_count: int) -> TrainingPeriod:
    """Build a minimal IQL for `agent_count` agents on JaxMARL's implementation of the task, compiled as one loop.

    This is not JaxMARL's own IQL, which its package does not include.
    """
    import jax
    import jax.numpy as jnp
    import jaxmarl
    import optax
    from flax import linen

    env = jaxmarl.make("MPE_simple_spread_v3", num_agents=agent_count, num_landmarks=agent_count)
    action_count, step_count = env.action_space(env.agents[0]).n, 3000 // agent_count
    network = linen.Sequential(
        [linen.Dense(WIDTH), linen.relu, linen.Dense(WIDTH), linen.relu, linen.Dense(action_count)]
    )
    optimizer = optax.adam(LEARNING_RATE)

    def stack_agents(values: dict[str, Any]) -> Any:
        return jnp.stack([values[agent] for agent in env.agents])

    def compute_loss(weights: Any, target_weights: Any, batch: Any) -> Any:
        obs, action, reward, done, next_obs = batch
        td_targets = reward + GAMMA * (1 - done) * network.apply(target_weights, next_obs).max(1)
        q_values = jnp.take_along_axis(network.apply(weights, obs), action[:, None], 1)[:, 0]
        return optax.huber_loss(q_values, td_targets).mean()

    def train_step(state: Any, _: None) -> tuple[Any, None]:
        step, key, obs, env_state, weights, target_weights, optimizer_state, replay = state
        key, explore_key, action_key, env_key, sample_key = jax.random.split(key, 5)
        action = jnp.where(
            jax.random.uniform(explore_key, (agent_count,)) < EPSILON,
            jax.random.randint(action_key, (agent_count,), 0, action_count),
            jax.vmap(network.apply)(weights, obs).argmax(1),
        )
        next_obs, env_state, reward, done, _ = env.step(env_key, env_state, dict(zip(env.agents, action, strict=True)))
        next_obs = stack_agents(next_obs)
        transition = (obs, action, stack_agents(reward), stack_agents(done), next_obs)
        replay = jax.tree.map(lambda column, row: column.at[step % REPLAY_CAPACITY].set(row), replay, transition)
        indices = jax.random.randint(sample_key, (BATCH_SIZE,), 0, jnp.minimum(step + 1, REPLAY_CAPACITY))
        batch = jax.tree.map(lambda column: column[indices].swapaxes(0, 1), replay)
        gradients = jax.vmap(jax.grad(compute_loss))(weights, target_weights, batch)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        weights = optax.apply_updates(weights, updates)
        target_weights = optax.periodic_update(weights, target_weights, step, TARGET_EVERY)
        return (step + 1, key, next_obs, env_state, weights, target_weights, optimizer_state, replay), None

    @jax.jit
    def initialize_state(key: Any) -> Any:
        obs, env_state = env.reset(key)
        obs, zeros = stack_agents(obs), jnp.zeros(agent_count)
        weights = jax.vmap(network.init)(jax.random.split(key, agent_count), obs)
        transition = (obs, zeros.astype(int), zeros, zeros.astype(bool), obs)
        replay = jax.tree.map(lambda row: jnp.zeros((REPLAY_CAPACITY, *row.shape), row.dtype), transition)
        return 0, key, obs, env_state, weights, weights, optimizer.init(weights), replay

    state = initialize_state(jax.random.PRNGKey(0))
    train_steps = jax.jit(lambda state: jax.lax.scan(train_step, state, length=step_count)[0], donate_argnums=0)

    def train_period() -> int:
        nonlocal state
        state = jax.block_until_ready(train_steps(state))
        return step_count

    return train_period


BUILDERS: dict[str, Callable[[int], TrainingPeriod]] = {
    **{name: functools.partial(build_benchmarl, name) for name in ("iql", "vdn", "qmix")},
    "jaxmarl": build_jaxmarl,
}


@functools.cache
def build_updating_peer(name: str, agent_count: int) -> TrainingPeriod:
    """Build the peer `name` for `agent_count` agents, and train it for one period, which excludes its start-up."""
    start_time = time.process_time()
    train_period = BUILDERS[name](agent_count)
    train_period()
    print(f"Start-up of {name} with {agent_count} agents: {time.process_time() - start_time:.1f} s", file=sys.stderr)
    return train_period


def main() -> None:
    """Print one measurement for each line of standard input."""
    # The peers print to standard output, and JaxMARL resets sys.stdout, so the file descriptor is redirected.
    with open(os.dup(sys.stdout.fileno()), "w") as output:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        for line in sys.stdin:
            train_period = build_updating_peer(*json.loads(line))
            start_time = time.process_time()
            step_count = train_period()
            print((time.process_time() - start_time) / step_count * 1e6, file=output, flush=True)


if __name__ == "__main__":
    main()
