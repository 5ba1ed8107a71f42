"""Lets the workers on one GPU run their kernels concurrently, through NVIDIA's Multi-Process Service (MPS).

Without it, the driver time-slices the GPU between processes, and one run's small kernels leave most of it unused.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from grouplearn.sweep import gpu_probe, hardware, mps_daemon

MAX_CLIENT_COUNT = 48  # of one MPS server. Further workers use the GPU without it
TIMEOUT_SECONDS = 60

EnvironmentVariables = dict[str, str]


@contextmanager
def share_gpus(workers: list[EnvironmentVariables]) -> Iterator[list[EnvironmentVariables]]:
    """Run an MPS daemon for each GPU that several of `workers` use, and yield the workers' new environments.

    A daemon that is already running is used as it is. Where none works, the environments are unchanged.
    """
    worker_indices: dict[str, list[int]] = {}
    for index, worker in enumerate(workers):
        if name := worker.get("CUDA_VISIBLE_DEVICES"):
            worker_indices.setdefault(name, []).append(index)
    shared = {name: indices for name, indices in worker_indices.items() if len(indices) > 1}
    workers = list(workers)
    with ExitStack() as stack:
        if shared and shutil.which(mps_daemon.CONTROL_PROGRAM) and not _is_daemon_running():
            for gpu in hardware.list_gpus():
                if indices := shared.get(gpu.visible_id):
                    client_environment = _start_daemon(gpu, stack)
                    for index in indices[:MAX_CLIENT_COUNT]:
                        workers[index] = workers[index] | client_environment
        yield workers


def _is_daemon_running() -> bool:
    """Return whether a daemon answers where CUDA looks for one. Workers then connect to it by themselves."""
    with suppress(subprocess.TimeoutExpired):
        command, request = [mps_daemon.CONTROL_PROGRAM], b"get_server_list\n"
        return not subprocess.run(command, input=request, capture_output=True, timeout=TIMEOUT_SECONDS).returncode
    return False


def _start_daemon(gpu: hardware.Gpu, stack: ExitStack) -> EnvironmentVariables:
    """Start a daemon for `gpu` that stops with `stack`. Return its clients' variables, or none if it does not work."""
    environment = {"CUDA_VISIBLE_DEVICES": gpu.uuid}  # MPS renumbers the GPUs, so an index would be ambiguous
    with ExitStack() as daemon_stack:
        supervisor = subprocess.Popen(
            [sys.executable, "-P", mps_daemon.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | environment,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
        daemon_stack.callback(_stop_daemon, supervisor)
        assert supervisor.stdout
        if (line := supervisor.stdout.readline()) and _can_compute(environment := environment | json.loads(line)):
            stack.push(daemon_stack.pop_all())
            return environment
    print(f"NVIDIA MPS does not work on GPU {gpu.visible_id}, so its runs are time-sliced.", file=sys.stderr)
    return {}


def _stop_daemon(supervisor: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        supervisor.communicate(timeout=TIMEOUT_SECONDS)  # closes its standard input


def _can_compute(environment: EnvironmentVariables) -> bool:
    """Return whether a child process with the variables of `environment` can run a kernel on the GPU."""
    with suppress(subprocess.SubprocessError):
        command = [sys.executable, "-P", gpu_probe.__file__]
        output = subprocess.check_output(
            command, stderr=subprocess.DEVNULL, env=os.environ | environment, timeout=TIMEOUT_SECONDS
        )
        return any("free_bytes" in gpu for gpu in json.loads(output.splitlines()[-1]))
    return False
