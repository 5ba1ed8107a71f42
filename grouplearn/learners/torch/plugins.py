"""Validates, seeds and checkpoints the plug-in network or algorithm of a torch learner."""

import numpy as np
import torch

from grouplearn.learners.torch.executor import Executor
from grouplearn.state import State, load_components, save_components


def prepare_algorithm[Algorithm](algorithm: object, base: type[Algorithm], rng: np.random.Generator) -> Algorithm:
    """Return `algorithm` if it is an instance of `base`, and seed torch's global generator from `rng`."""
    if not isinstance(algorithm, base):
        raise TypeError(f"an algorithm for these actions must be a subclass of {base.__module__}.{base.__name__}")
    torch.manual_seed(int(rng.integers(2**63)))
    return algorithm


def save_plugin_state(algorithm: object, executor: Executor) -> State:
    """Return the checkpoint state of `algorithm`, and of the torch generators that plug-ins on `executor` may use."""
    state = {"torch_rng": torch.get_rng_state().numpy()} | save_components({"algorithm": algorithm})
    if executor.stream and executor.has_user_code:
        state["cuda_rng"] = torch.cuda.get_rng_state().numpy()
    return state


def load_plugin_state(algorithm: object, executor: Executor, state: State) -> None:
    """Restore `algorithm` and the torch generators of `executor` from `state`, as `save_plugin_state` wrote it."""
    if "algorithm" in state:
        load_components({"algorithm": algorithm}, {"algorithm": state["algorithm"]})
    if "torch_rng" in state:
        torch.set_rng_state(torch.from_numpy(state["torch_rng"]))
    if executor.stream and "cuda_rng" in state:
        torch.cuda.set_rng_state(torch.from_numpy(state["cuda_rng"]))
