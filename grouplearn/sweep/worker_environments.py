"""Selects how many worker processes train a sweep, and which GPU each one can see."""

import sys

from grouplearn.sweep import hardware
from grouplearn.sweep.resources import ResourceEstimate
from grouplearn.utils.formatting import format_size


def plan_worker_environments(estimates: list[ResourceEstimate], requested_count: int | None) -> list[dict[str, str]]:
    """Return the environment variables of each worker, given the `estimates` of the pending runs.

    There are `requested_count` workers or, if it is None, as many as the cores, memory and GPU memory allow. There are
    never more workers than runs.
    """
    if not estimates:
        return []
    run_bytes = max(estimate.memory_bytes for estimate in estimates)
    max_count = min(hardware.count_cpus(), hardware.get_available_memory() // run_bytes)
    worker_count = min(len(estimates), requested_count or max(1, max_count))
    if not (run_gpu_bytes := max(estimate.gpu_memory_bytes for estimate in estimates)):
        return [build_gpu_visibility_variables(estimates)] * worker_count
    gpus = []
    for gpu in hardware.list_gpus():
        if gpu.free_bytes >= run_gpu_bytes:
            gpus.append(gpu)
        else:
            reason = f"{format_size(gpu.free_bytes)} is free, and a run needs {format_size(run_gpu_bytes)}"
            print(f"GPU {gpu.visible_id} is skipped: {reason}.", file=sys.stderr)
    # Assign the GPUs round-robin, each one for as many runs as fit in its free memory.
    assigned_gpus = [
        gpu for run_count in range(1, worker_count + 1) for gpu in gpus if run_count * run_gpu_bytes <= gpu.free_bytes
    ]
    if requested_count:
        assigned_gpus += gpus * worker_count
    return [{"CUDA_VISIBLE_DEVICES": gpu.visible_id} for gpu in assigned_gpus[:worker_count]]


def build_gpu_visibility_variables(estimates: list[ResourceEstimate]) -> dict[str, str]:
    """Return variables that hide the GPUs if the runs with these `estimates` use torch, but only on the CPU.

    Even then, some torch functions create a CUDA context on any visible GPU, which allocates GPU memory.
    """
    torch_devices = {estimate.placement.device for estimate in estimates if estimate.uses_torch}
    return {"CUDA_VISIBLE_DEVICES": ""} if torch_devices == {"cpu"} else {}
