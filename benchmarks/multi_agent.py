"""Times a training step of simultaneous agents on simple_spread, against the environment alone and against peers.

    python -m benchmarks.multi_agent [PEERS_PYTHON]

PEERS_PYTHON is the interpreter of a virtual environment in which BenchMARL and JaxMARL are installed. Without it, the
peers are skipped. Everything runs on one core and alternates, which cancels the machine's drift.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from mpe2 import simple_spread_v4

from benchmarks import multi_agent_peer
from benchmarks.common import format_median_range, make_trainer, print_table
from benchmarks.plugins import MEASUREMENT_SECONDS, measure_step

# Runs for one period, and returns the CPU microseconds per step.
Timer = Callable[[], float]
AGENT_COUNTS, REPEAT_COUNT = (3, 30), 5
SHARED_OVERRIDES = [
    "env=pettingzoo",
    "env.id=mpe2.simple_spread_v4",
    "device=cpu",
    "eval.every_steps=0",
    f"learner.batch_size={multi_agent_peer.BATCH_SIZE}",
    f"replay.warmup={multi_agent_peer.BATCH_SIZE}",
    f"replay.capacity={multi_agent_peer.REPLAY_CAPACITY}",
    f"epsilon.start={multi_agent_peer.EPSILON}",
]
CASES = {"Independent": [], "VDN": ["mixer=vdn"], "QMIX": ["mixer=qmix"], "Messages": ["communication=mean"]}
# Row name: the case of CASES, and the peer's name in multi_agent_peer.py.
PEER_CASES = {
    "BenchMARL's IQL": ("Independent", "iql"),
    "BenchMARL's VDN": ("VDN", "vdn"),
    "BenchMARL's QMIX": ("QMIX", "qmix"),
    "Minimal IQL on JaxMARL's environment": ("Independent", "jaxmarl"),
}


def build_env_timer(agent_count: int) -> Timer:
    """Return a timer of the environment alone, with random actions for `agent_count` agents. It includes resets."""
    env, rng = simple_spread_v4.parallel_env(N=agent_count), np.random.default_rng(0)
    action_count = env.action_space(env.possible_agents[0]).n

    def measure_env_step() -> float:
        step_count, start_time = 0, time.process_time()
        while time.process_time() - start_time < MEASUREMENT_SECONDS:
            env.reset(seed=int(rng.integers(2**31)))
            for actions in rng.integers(action_count, size=(multi_agent_peer.EPISODE_STEPS, agent_count)).tolist():
                env.step(dict(zip(env.agents, actions, strict=True)))
                step_count += 1
        return (time.process_time() - start_time) / step_count * 1e6

    return measure_env_step


def build_training_timer(agent_count: int, *overrides: str) -> Timer:
    """Return a timer of grouplearn with `agent_count` agents and `overrides`, once every agent is updating."""
    trainer = make_trainer([*SHARED_OVERRIDES, f"env.kwargs.N={agent_count}", *overrides])
    while min(trainer.progress.updates) < 10:
        trainer.run_training_episode()
    return partial(measure_step, trainer)


def measure_peer_step(process: subprocess.Popen[str], name: str, agent_count: int) -> float:
    """Return the microseconds per step that the peers' `process` measures for `name` with `agent_count` agents."""
    assert process.stdin is not None and process.stdout is not None
    print(json.dumps([name, agent_count]), file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise RuntimeError(f"The peer {name} exited with status {process.wait()} for agent_count={agent_count}.")
    return float(line)


def measure_row(name: str, baseline_timer: Timer, timer: Timer) -> list[str]:
    """Alternate `baseline_timer` and `timer`, and return a row: `name`, both timings, and their median ratio."""
    timings = [(baseline_timer(), timer()) for _ in range(REPEAT_COUNT)]
    ratio = statistics.median(microseconds / baseline for baseline, microseconds in timings)
    return [name, *map(format_median_range, zip(*timings, strict=True)), f"{ratio:.2f}×"]


def benchmark_overhead() -> None:
    """Print the time per training step of each of CASES, relative to the environment's."""
    rows = [
        measure_row(f"{name}, {count} agents", build_env_timer(count), build_training_timer(count, *overrides))
        for count in AGENT_COUNTS
        for name, overrides in CASES.items()
    ]
    print_table("µs per step, with Double DQN", ["Case", "Environment alone", "grouplearn", "Ratio"], rows)


def benchmark_peers(python: str) -> None:
    """Print the time per training step of each of PEER_CASES. `python` is the peers' interpreter."""
    with subprocess.Popen(
        [python, "-W", "ignore", multi_agent_peer.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TQDM_DISABLE": "1"},
    ) as process:
        rows = [
            measure_row(
                f"{name}, {count} agents",
                build_training_timer(count, *CASES[case], "learner.double=false"),  # BenchMARL has no Double DQN
                partial(measure_peer_step, process, peer_name, count),
            )
            for count in AGENT_COUNTS
            for name, (case, peer_name) in PEER_CASES.items()
        ]
    print_table("µs per step, without Double DQN", ["Case", "grouplearn", "Peer", "Ratio"], rows)


if __name__ == "__main__":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # the peers' process inherits the affinity
    torch.set_num_threads(1)
    benchmark_overhead()
    if len(sys.argv) > 1:
        benchmark_peers(sys.argv[1])
