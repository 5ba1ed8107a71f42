"""Detects the CPU cores, memory and GPUs that this process may use."""

import functools
import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import loky
import psutil

from grouplearn.sweep import gpu_probe
from grouplearn.utils.errors import UsageError

CGROUP_ROOT, CGROUP_MEMBERSHIP_FILE = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Gpu:
    """A GPU on which torch can run kernels."""

    visible_id: str  # its entry in CUDA_VISIBLE_DEVICES
    free_bytes: int
    index: int = 0  # torch's device index in this process
    uuid: str = ""  # in the format that CUDA_VISIBLE_DEVICES accepts


@functools.cache
def list_gpus() -> list[Gpu]:
    """Return the usable GPUs, and print why any other is skipped.

    A subprocess probes them, so that this process neither imports torch nor allocates GPU memory.
    """
    process = subprocess.run([sys.executable, "-P", gpu_probe.__file__], capture_output=True, text=True, check=False)
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        raise UsageError(f"torch could not list the GPUs ({cause}). To train without one, use device=cpu.")
    reports = json.loads(process.stdout.splitlines()[-1])
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(reports))))).split(",")
    gpus = []
    for index, (visible_id, report) in enumerate(zip(visible_ids, reports, strict=False)):
        if "problem" in report:
            print(f"GPU {visible_id} is skipped: {report['problem']}", file=sys.stderr)
        else:
            gpus.append(Gpu(visible_id, report["free_bytes"], index, report["uuid"]))
    return gpus


def count_cpus(cgroup_root: Path = CGROUP_ROOT, membership_file: Path = CGROUP_MEMBERSHIP_FILE) -> int:
    """Return the usable core count, within the CPU quota of each cgroup in `membership_file` under `cgroup_root`."""
    counts = [loky.cpu_count()]  # which reads the quota of the root cgroup only
    for directory in _list_cgroup_directories(cgroup_root, membership_file):
        # Version 2 of cgroups has the quota and the period in one file. "max" and -1 mean no quota.
        tokens = [
            token
            for name in ("max", "cfs_quota_us", "cfs_period_us")
            for token in _read_tokens(directory / f"cpu.{name}")
        ]
        if len(tokens) == 2 and tokens[0].isdigit():
            counts.append(math.ceil(int(tokens[0]) / int(tokens[1])))
    return min(counts)


def get_available_memory(cgroup_root: Path = CGROUP_ROOT, membership_file: Path = CGROUP_MEMBERSHIP_FILE) -> int:
    """Return the available bytes of RAM, within the limit of each cgroup in `membership_file` under `cgroup_root`."""
    available_bytes = [psutil.virtual_memory().available]
    for directory in _list_cgroup_directories(cgroup_root, membership_file):
        for limit_name, usage_name in (("max", "current"), ("limit_in_bytes", "usage_in_bytes")):  # cgroups v2, v1
            if (limit_tokens := _read_tokens(directory / f"memory.{limit_name}")) and limit_tokens[0].isdigit():
                used_bytes = sum(map(int, _read_tokens(directory / f"memory.{usage_name}")))
                available_bytes.append(int(limit_tokens[0]) - max(0, used_bytes - _read_file_cache_bytes(directory)))
    return max(0, int(min(available_bytes)))


def _list_cgroup_directories(cgroup_root: Path, membership_file: Path) -> Iterator[Path]:
    """Yield the directory of each cgroup of this process, and those of its ancestors."""
    for line in membership_file.read_text().splitlines() if membership_file.exists() else []:
        _, controller, group = line.split(":", 2)  # version 2 of cgroups names no controller
        for level in (Path(group), *Path(group).parents):
            yield cgroup_root / controller / level.relative_to("/")


def _read_file_cache_bytes(cgroup_directory: Path) -> int:
    """Return the page cache size of a cgroup. It counts as used memory, but the kernel reclaims it on demand."""
    tokens = _read_tokens(cgroup_directory / "memory.stat")
    stat = dict(zip(tokens[::2], map(int, tokens[1::2]), strict=True))
    return sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))


def _read_tokens(file: Path) -> list[str]:
    return file.read_text().split() if file.exists() else []
