"""Reads the safetensors files of a finished run."""

from dataclasses import replace

import safetensors.numpy
from safetensors import SafetensorError

from grouplearn.learners.architecture import Architecture, build_architectures
from grouplearn.learners.base import Weights
from grouplearn.state import Array
from grouplearn.store import layout
from grouplearn.store.snapshots import read_snapshot
from grouplearn.store.stored_run import StoredRun
from grouplearn.utils.errors import UsageError


def read_arrays(run: StoredRun, file_name: str) -> dict[str, Array]:
    """Return the arrays in the safetensors file `file_name` of `run`. Raise UsageError if `run` has not finished."""
    if (run.path / layout.ERROR_FILE).exists() and run.result is None:
        raise UsageError(f"{run.path} failed: see {layout.ERROR_FILE} there.")
    if run.result is None:
        raise UsageError(f"{run.path} has not finished, so it has no {file_name} yet.")
    try:
        return safetensors.numpy.load((run.path / file_name).read_bytes())
    except SafetensorError as error:
        raise layout.UnreadableRunError(f"{run.path} is corrupt: {file_name} cannot be read ({error}).") from None


def load_agent_weights(run: StoredRun, agent: str, step: int | None = None) -> list[Weights]:
    """Return the weights of `agent` in `run` at the snapshot `step`, or the final ones, with one entry per learner."""
    if step is None:
        arrays = read_arrays(run, layout.WEIGHTS_FILE)
    else:
        arrays = read_snapshot(run.path, step, run.result.get("snapshots", {}) if run.result else {})
    weights_by_index: dict[int, Weights] = {}
    for key, array in arrays.items():
        agent_name, network_index, parameter_name = key.split("/", 2)
        if agent_name == agent:
            weights_by_index.setdefault(int(network_index), {})[parameter_name] = array
    return [weights_by_index[index] for index in sorted(weights_by_index)]


def build_agent_architectures(run: StoredRun, agent: str) -> list[Architecture]:
    """Return the architecture of each learner of `agent` in `run`, in the order of `load_agent_weights`."""
    architectures = build_architectures(run.condition, run.spaces)[run.condition.agent_names.index(agent)]
    outputs_per_action = run.metadata.get("outputs_per_action", {}).get(agent, 1)
    return [replace(architecture, outputs_per_action=outputs_per_action) for architecture in architectures]
