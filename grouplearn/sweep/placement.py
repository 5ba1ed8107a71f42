"""Selects the backend and the device of a run."""

from typing import NamedTuple

from grouplearn.learners.architecture import Architecture
from grouplearn.learners.factory import DevicePlacement
from grouplearn.settings import RunConfig
from grouplearn.sweep import hardware
from grouplearn.utils.errors import UsageError


class StepCosts(NamedTuple):
    """An algorithm's costs in microseconds, measured on an H100 GPU and one CPU core. See docs/results/speed.md."""

    cpu_per_multiply_add: float  # update time per sample, divided by the multiply-adds of one forward pass
    gpu_update: float  # time per update with CUDA graphs, nearly constant for networks small enough for the CPU
    gpu_update_without_graphs: float


DQN_COSTS = StepCosts(cpu_per_multiply_add=1.2e-4, gpu_update=240, gpu_update_without_graphs=3500)
SAC_COSTS = StepCosts(cpu_per_multiply_add=3.5e-4, gpu_update=15_000, gpu_update_without_graphs=15_000)
GPU_ACTION_MICROSECONDS = 100
MAX_CPU_SAC_WIDTH = 256


def is_gpu_faster(config: RunConfig, networks: list[list[Architecture]]) -> bool:
    """Return whether an environment step of `config`, with its updates, is estimated to be faster on a GPU.

    `networks[i]` lists the architectures of agent i's learners.
    """
    agents, architecture = config.condition.agent_settings, networks[0][0]
    if len(architecture.obs_shape) == 3 and (
        architecture.is_actor or any(settings.has_custom_network for settings in agents)
    ):
        return True  # SAC and plug-in networks need torch for images, and its convolutions are slow on one CPU core
    if architecture.is_actor and max(max(learners[0].hidden_sizes) for learners in networks) <= MAX_CPU_SAC_WIDTH:
        return False
    acting_network_count = len(networks) if config.condition.is_simultaneous else len(networks[0])
    cpu_microseconds, gpu_microseconds = 0.0, float(GPU_ACTION_MICROSECONDS * acting_network_count)
    for settings, learners in zip(agents, networks, strict=True):
        learner, costs = settings.learner, SAC_COSTS if learners[0].is_actor else DQN_COSTS
        update_count = 0 if settings.frozen else len(learners) * learner.updates_per_step / learner.update_every
        # A plug-in network is assumed to have the dense layers that its roster entry describes.
        cpu_microseconds += (
            update_count * learners[0].multiply_add_count * learner.batch_size * costs.cpu_per_multiply_add
        )
        uses_cuda_graphs = config.execution.cuda_graphs and not settings.needs_torch
        gpu_microseconds += update_count * (costs.gpu_update if uses_cuda_graphs else costs.gpu_update_without_graphs)
    return gpu_microseconds < cpu_microseconds


def select_placement(config: RunConfig, networks: list[list[Architecture]], is_local: bool) -> DevicePlacement:
    """Resolve `backend=auto` and `device=auto` for `config`, or raise UsageError for a request that cannot run.

    `networks` is as in `is_gpu_faster`. `is_local` is false if the run will train on another machine.
    """
    execution, agents = config.execution, config.condition.agent_settings
    is_sac_on_images = any(first.is_actor and len(first.obs_shape) == 3 for first, *_ in networks)
    if is_sac_on_images and execution.backend == "compiled":
        raise UsageError("backend=compiled has no SAC for images. This run needs backend=torch or auto.")
    all_need_torch = is_sac_on_images or all(settings.has_custom_network for settings in agents)
    if execution.backend == "compiled" and (all_need_torch or execution.device == "cuda"):
        raise UsageError(
            "backend=compiled runs only the standard network, on the CPU. This run needs backend=torch or auto."
        )
    if execution.device == "cuda" and is_local and not hardware.list_gpus():
        raise UsageError("device=cuda, but torch sees no GPU. Use device=cpu, or install a CUDA build of torch.")

    device, backend = execution.device, execution.backend
    if device == "auto":
        device = "cuda" if backend != "compiled" and is_gpu_faster(config, networks) and hardware.list_gpus() else "cpu"
    if backend == "auto":
        backend = "torch" if all_need_torch or device == "cuda" else "compiled"
    return DevicePlacement(backend, device, use_cuda_graphs=execution.cuda_graphs and device == "cuda")
