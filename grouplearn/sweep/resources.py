"""Estimates a run's memory, disk space and cost before it starts, and checks that it can run at all."""

import json
import math
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import TypedDict

import psutil

from grouplearn.envs.base import Spaces
from grouplearn.learners.architecture import Architecture, build_architectures
from grouplearn.learners.factory import DevicePlacement
from grouplearn.plugins.file_tracking import collect_strings
from grouplearn.plugins.registry import create_component, resolve_component
from grouplearn.replay.frame_store import CHUNK_BYTES
from grouplearn.settings import ComponentSpec, Condition, RunConfig
from grouplearn.sweep import hardware
from grouplearn.sweep.placement import select_placement
from grouplearn.sweep.preflight import EnvMetadata, inspect_env
from grouplearn.training.dataset import OfflineDataset, compute_dataset_digest, format_dataset_key
from grouplearn.training.decisions import ActionCheckingRule
from grouplearn.training.factory import MAX_SAMPLED_FLOATS, build_env_factory
from grouplearn.training.offline import EPOCH_STEPS, fit_replay_to_dataset
from grouplearn.training.replay_factory import build_team_layout, compute_max_steps, plan_replay_groups
from grouplearn.training.sharing import has_capability
from grouplearn.training.stop_criteria import needs_start_states
from grouplearn.utils.errors import UsageError
from grouplearn.utils.extras import require_module
from grouplearn.utils.formatting import format_size
from grouplearn.worker.fingerprint import FingerprintedCode, fingerprint_code

MB = 1 << 20
# Peak resident memory of a worker with a tiny run. PyPI's torch loads its CUDA libraries on the CPU too.
PROCESS_BYTES = {"compiled": 220 * MB, "cpu": 900 * MB, "cuda": 2000 * MB}
# The memory that an environment's library adds to that. MinAtar imports Matplotlib, pandas and seaborn.
LIBRARY_BYTES = {"ale-py": 30 * MB, "minatar": 180 * MB, "mujoco": 100 * MB}
GPU_CONTEXT_BYTES = 900 * MB
MAX_SIMD_WIDTH = 16  # floats
TYPICAL_EPISODE_LENGTH = 120  # steps
STEP_COST = 100_000  # of one environment step, in units of parameters × samples


class SizeEstimates(TypedDict):
    """The numeric fields of `ResourceEstimate`."""

    memory_bytes: int
    gpu_memory_bytes: int
    disk_bytes: int
    checkpoint_bytes: int
    cost: int


def estimate_sizes(
    condition: Condition,
    spaces: Spaces,
    architectures: list[list[Architecture]],
    placement: DevicePlacement,
    packages: Iterable[str],
    dataset_size: int = 0,
) -> SizeEstimates:
    """Estimate the memory, disk space and cost of one run of `condition` with `spaces` on `placement`.

    `architectures` has a list for each agent, with one entry per voter. `packages` names the distributions that the run
    imports. `dataset_size` is the number of steps in the condition's dataset, if it has one.
    """
    replay_condition = fit_replay_to_dataset(condition, dataset_size) if dataset_size else condition
    parameter_count = activation_count = priority_count = 0
    update_cost = 0.0
    for settings, agent_architectures in zip(replay_condition.agent_settings, architectures, strict=True):
        learner = settings.learner
        for architecture in len(agent_architectures) * agent_architectures[0].learner_architectures:
            parameter_count += architecture.parameter_count
            activation_count += learner.batch_size * _count_activations(architecture, placement.get_backend(settings))
            if not settings.frozen:
                update_cost += (
                    architecture.multiply_add_count
                    * learner.batch_size
                    * learner.updates_per_step
                    / learner.update_every
                )
        if settings.replay.prioritized:
            priority_count += len(agent_architectures) * settings.replay.capacity
    extra_networks = _list_joint_networks(condition, spaces, architectures)
    parameter_count += sum(network.parameter_count for network in extra_networks)
    learner_bytes = 4 * (7 * parameter_count + 3 * activation_count)
    row_bytes, frame_bytes = 32 * priority_count, 0
    for plan in plan_replay_groups(replay_condition, spaces):
        capacities = [key.capacity for key in plan.group_writers_by_pipeline()]
        row_bytes += 4 * plan.layout.width * sum(max(size, plan.compute_max_transitions(size)) for size in capacities)
        frame_bytes += plan.compute_max_frames() * math.prod(plan.spaces.obs_shape[1:])
    process_bytes = PROCESS_BYTES[placement.device if "torch" in placement.get_backends(condition) else "compiled"]
    process_bytes += sum(LIBRARY_BYTES.get(name, 0) for name in packages)
    # Loading a checkpoint duplicates the priorities, the parameters and one chunk of the replay buffer.
    loading_bytes = min(CHUNK_BYTES, row_bytes + frame_bytes) + 32 * priority_count + 16 * parameter_count
    # The step count and the log size are approximate, since episode lengths are not known in advance.
    episode_length = EPOCH_STEPS if dataset_size else TYPICAL_EPISODE_LENGTH
    step_count = int(
        min(
            compute_max_steps(condition, len(architectures[0])),
            (condition.train.episodes or math.inf) * episode_length,
        )
    )
    log_bytes = (step_count // episode_length + 1) * (60 + 40 * len(architectures))
    return {
        # Frames on a GPU count too, since each checkpoint copies them to RAM.
        "memory_bytes": process_bytes + row_bytes + frame_bytes + learner_bytes + loading_bytes,
        "gpu_memory_bytes": GPU_CONTEXT_BYTES + frame_bytes + learner_bytes if placement.device == "cuda" else 0,
        "disk_bytes": 4 * parameter_count + min(4 * MAX_SAMPLED_FLOATS, 4000 * spaces.obs_shape[0]) + log_bytes,
        "checkpoint_bytes": row_bytes + frame_bytes + 16 * parameter_count,
        "cost": step_count * (STEP_COST + int(update_cost)),
    }


def _list_joint_networks(
    condition: Condition, spaces: Spaces, architectures: list[list[Architecture]]
) -> list[Architecture]:
    """Return the message and mixer networks of `condition` for `spaces`, beside the agents' own `architectures`."""
    networks = [own.message_network for learners in architectures for own in learners if own.message_size]
    if condition.mixer:
        layout = build_team_layout(condition, spaces)
        layer_sizes = create_component("mixer", condition.mixer).get_layer_sizes(len(layout.all_head_sizes))
        networks += [architectures[0][0].build_state_network(layout.state_shape, sizes) for sizes in layer_sizes]
    return networks


def _count_activations(architecture: Architecture, backend: str) -> int:
    """Return the number of floats stored per sample of a batch. With images, most are pixels and feature maps."""
    shapes = architecture.feature_map_shapes
    if backend == "compiled":  # it never stores a batch's pixels as floats, but pads the channels
        shapes = [
            (math.ceil(channels / MAX_SIMD_WIDTH) * MAX_SIMD_WIDTH, *dimensions) for channels, *dimensions in shapes[1:]
        ]
    return sum(map(math.prod, shapes)) + sum(map(sum, architecture.dense_sizes))


@dataclass(frozen=True)
class ResourceEstimate:
    """What one run of a condition requires: its backend and device, code, environment, memory and disk space."""

    placement: DevicePlacement
    uses_torch: bool
    code: FingerprintedCode
    env: EnvMetadata
    memory_bytes: int  # peak bytes of RAM
    gpu_memory_bytes: int  # peak bytes
    disk_bytes: int  # bytes of a finished run
    checkpoint_bytes: int  # bytes of one checkpoint
    cost: int  # relative training time, used only to order and batch runs, and for the ETA


class ResourceEstimator:
    """Computes a `ResourceEstimate` per condition, caching environment checks and fingerprints.

    `is_local` is False if the runs will train on other machines, whose hardware is unknown here.
    """

    def __init__(self, is_local: bool = True) -> None:
        self._is_local = is_local
        self._env_metadata_cache: dict[str, EnvMetadata] = {}
        self._code_cache: dict[str, FingerprintedCode] = {}
        self._dataset_cache: dict[tuple[str, str], tuple[int, str]] = {}  # the step count and digest, by id and env

    def estimate_resources(self, config: RunConfig) -> ResourceEstimate:
        """Return the estimate for `config`. Raise UsageError if its settings cannot run on its environment."""
        condition = config.condition
        env_key = json.dumps([vars(condition.env), condition.eval.env_overrides], sort_keys=True, default=str)
        if env_key not in self._env_metadata_cache:
            self._env_metadata_cache[env_key] = inspect_env(condition.env, condition.eval.env_overrides)
        env = self._env_metadata_cache[env_key]
        _check_env_compatibility(condition, env)
        if config.execution.tensorboard:
            require_module("tensorboardX")
        spaces = env.spaces
        architectures = build_architectures(condition, spaces)
        placement = select_placement(config, architectures, self._is_local)
        # Conditions that differ only in numeric options depend on the same code.
        components = [(group, spec.kind, collect_strings(spec.options)) for group, spec in condition.components]
        code_key = json.dumps(
            [env_key, components, sorted(placement.get_backends(condition)), placement.backend, placement.device]
        )
        if code_key not in self._code_cache:
            self._code_cache[code_key] = fingerprint_code(condition, placement, env.modules, env.packages)
        code = self._code_cache[code_key].apply_results_changes(condition, placement, spaces, env.revisions)
        dataset_size = 0
        if condition.dataset:
            if (dataset_key := (condition.dataset, env_key)) not in self._dataset_cache:
                self._dataset_cache[dataset_key] = _inspect_dataset(condition.dataset, condition.env)
            dataset_size, digest = self._dataset_cache[dataset_key]
            code = code.add_digest(format_dataset_key(condition.dataset), digest)
        if config.execution.expected_fingerprint not in (None, code.fingerprint):
            raise UsageError(
                "The code, or a package's version, is not what the sweep was planned with. Run the command again."
            )
        uses_torch = "torch" in placement.get_backends(condition)
        return ResourceEstimate(
            placement,
            uses_torch,
            code,
            env,
            **estimate_sizes(condition, spaces, architectures, placement, code.provenance.libraries, dataset_size),
        )


def _inspect_dataset(dataset_id: str, env_spec: ComponentSpec) -> tuple[int, str]:
    """Return the step count and the digest of `dataset_id`. Raise UsageError unless it fits the env `env_spec`."""
    with closing(build_env_factory(env_spec).make_env()) as env:
        return OfflineDataset(dataset_id, env).step_count, compute_dataset_digest(dataset_id)


def _check_env_compatibility(condition: Condition, env: EnvMetadata) -> None:
    """Raise UsageError if a component of `condition` does not support the environment `env`."""
    needs_vectors = has_capability(resolve_component("sharing", condition.sharing.kind), "needs_vectors")
    agent_spaces = env.spaces.list_agent_spaces(len(condition.agent_names))
    for settings, spaces in zip(condition.agent_settings, agent_spaces, strict=True):
        if spaces.has_images and needs_vectors:
            raise UsageError(
                f"sharing={condition.sharing.kind} has needs_vectors=True, but the environment has image observations."
            )
        if spaces.has_images and spaces.is_continuous and settings.has_custom_network:
            raise UsageError(
                "With images and continuous actions, a critic has two inputs, which only network=standard takes."
            )
    if condition.communication and any(spaces.has_images for spaces in agent_spaces):
        raise UsageError(
            "communication needs vector observations, and this environment has images. Flatten them with a wrapper."
        )
    if condition.decision and isinstance(resolve_component("decision", condition.decision.kind), ActionCheckingRule):
        create_component("decision", condition.decision).check_actions(min(env.spaces.head_sizes))
    solved = condition.solved
    if solved and needs_start_states(resolve_component("solved", solved.kind)) and not env.has_starts:
        raise UsageError(f"solved.kind={solved.kind} needs an environment that lists its `starts`, as the maze does.")


def check_available_memory(estimate: ResourceEstimate, in_this_process: bool = False) -> None:
    """Raise UsageError if a run with this `estimate` does not fit in the available RAM or GPU memory.

    `in_this_process` means that the run trains in the calling process, not in a new worker.
    """
    # The estimate includes a Python process, and this process's memory is already counted as used.
    resident_bytes = psutil.Process().memory_info().rss if in_this_process else 0
    requirements = [
        (
            "memory",
            estimate.memory_bytes,
            hardware.get_available_memory() + min(resident_bytes, max(PROCESS_BYTES.values())),
        )
    ]
    if estimate.gpu_memory_bytes:
        requirements.append(
            ("GPU memory", estimate.gpu_memory_bytes, max(gpu.free_bytes for gpu in hardware.list_gpus()))
        )
    for resource, required_bytes, free_bytes in requirements:
        if required_bytes > free_bytes:
            raise UsageError(
                f"One run needs about {format_size(required_bytes)} of {resource}, and {format_size(free_bytes)} is "
                "free. Lower replay.capacity, learner.batch_size or the roster's widths."
            )
