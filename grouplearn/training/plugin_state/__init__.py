"""Automatic checkpointing of a run's plug-ins, whether or not they define `state()` and `load(state)`.

When the run is built, an `ObjectGraph` takes a snapshot of all objects that are reachable from the plug-ins. A
checkpoint holds the objects that have changed since then, and a resumed run writes them into its newly built objects.
"""

import copy
import dis
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from grouplearn.learners.base import PluginLearner
from grouplearn.learners.communication import CommunicatingLearner
from grouplearn.state import State, StatefulContainer, has_state_methods
from grouplearn.training.plugin_state.encoding import Decoder, Encoder, UnsupportedValueError
from grouplearn.training.plugin_state.graph import ObjectGraph, UserCode
from grouplearn.training.plugin_state.views import MemoryOwners
from grouplearn.training.trainer import Trainer
from grouplearn.training.voting import VotingPolicy
from grouplearn.utils.errors import UsageError

# The bytecode heuristic of `_may_keep_state`.
SETUP_METHODS = ("__init__", "__post_init__", "connect")
GENERATED_METHODS = ("__repr__", "__eq__", "__annotate__")  # by `dataclass` or the compiler. They keep no state
MUTATING_OPCODES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR")
MUTATING_METHODS = {"append", "appendleft", "extend", "pop", "popleft", "update", "setdefault", "step", "next"}
RNG_FACTORIES = {"default_rng", "Generator", "RandomState", "Random"}

_static_graphs: dict[object, ObjectGraph] = {}  # by plug-in class or function: its snapshot from before its first run


def reset_static_state(targets: Iterable[object], user_code: UserCode) -> None:
    """Revert the changes that earlier runs in this process made to the class attributes and globals of plug-ins.

    `targets` are the plug-in classes and functions of the next run, and get a snapshot if they have none. `user_code`
    identifies the modules that a snapshot covers.
    """
    for graph in _static_graphs.values():
        graph.restore_contents()
    for target in targets:
        if target not in _static_graphs:
            _static_graphs[target] = ObjectGraph({"target": target}, user_code)


def clear_static_state() -> None:
    """Discard the snapshots, so that the next run starts from the current class attributes and globals of plug-ins.

    The caller may have edited them since the last run.
    """
    _static_graphs.clear()


class PluginState:
    """Saves and restores the plug-ins in `trainer`, whose modules `user_code` identifies.

    Create it before training starts, and load it after the trainer's other components.
    """

    def __init__(self, trainer: Trainer, user_code: UserCode) -> None:
        self._trainer, self._user_code = trainer, user_code
        self._roots: dict[str, Any] = {"random": vars(random)["_inst"], "numpy.random": vars(np.random.mtrand)["_rand"]}
        self._networks: dict[str, Any] = {}
        # By root: the plug-in's save and load methods, if this class calls them rather than the trainer.
        self._methods: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {}
        for name, component in _iterate_components(trainer):
            if self._is_plugin(component):
                self._add_root(name, component)
        for index, policy in enumerate(trainer.evaluator.policies):
            # The evaluation policy has a separate instance of the decision rule, which the trainer does not save.
            if isinstance(policy, VotingPolicy) and self._is_plugin(policy.decision):
                self._add_root(f"policy{index}.decision", policy.decision, is_saved_elsewhere=False)
        for index, agent in enumerate(trainer.group.agents):
            for learner_index, member in enumerate(agent.learners if agent.settings.needs_torch else ()):
                learner = member.q_learner if isinstance(member, CommunicatingLearner) else member
                for role, plugin in learner.plugins.items() if isinstance(learner, PluginLearner) else ():
                    name = f"agent{index}.learner{learner_index}.{role}"
                    if role != "algorithm":
                        self._networks[name] = plugin
                    self._add_root(name, plugin, is_saved_elsewhere=role == "algorithm")
        self._graph = ObjectGraph(self._roots, user_code, {id(value) for value in self._get_externals().values()})
        self._has_warned = False

    def state(self) -> State:
        """Return the checkpoint state. If a value cannot be saved, warn once and record an error that `load` raises."""
        memory_owners = MemoryOwners()
        state = self._encode_state(memory_owners)
        if memory_owners.has_late_owner:  # a view was encoded before its owner, and so as a copy
            state = self._encode_state(memory_owners)
        if state["errors"] and not self._has_warned:
            self._has_warned = True
            print(f"This run cannot be resumed or extended. {state['errors'][0]}", file=sys.stderr)
        torch = sys.modules.get("torch")
        return state | {"torch_rng": torch.get_rng_state().numpy()} if torch else state

    def _encode_state(self, memory_owners: MemoryOwners) -> State:
        """Encode the changed objects of each plug-in, and the result of its save method if it has one."""
        encoder, errors = Encoder(self._graph, self._get_externals(), memory_owners), []
        explicit_states = {}
        for name, plugin in self._roots.items():
            label = _format_plugin(plugin)
            try:
                if name in self._methods:
                    get_state = self._methods[name][0]
                    method_label = f"{label}.{get_state.__name__}()"
                    explicit_states[name] = encoder.encode_value(copy.deepcopy(get_state()), method_label)
                encoder.encode_changes(name, label)
            except UnsupportedValueError as error:
                # A plug-in with save and load methods is responsible for the values that cannot be encoded.
                is_explicit = name in explicit_states if name in self._methods else has_state_methods(plugin)
                if not is_explicit:
                    errors.append(
                        f"A checkpoint cannot hold {error}. Keep that state in numbers, arrays and containers, or "
                        f"save it in the methods state() and load(state) of {label}."
                    )
        return {"errors": errors, "returned": explicit_states, "records": encoder.records, "data": encoder.get_data()}

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`. Raises `UsageError` if it is incomplete or does not match the plug-ins."""
        if state["errors"]:
            raise UsageError(f"This run cannot be resumed or extended. {state['errors'][0]}")
        decoder = Decoder(self._graph, self._get_externals(), state["records"], state["data"])
        try:
            decoder.fill_objects(existing=False)
            for name, encoded in state["returned"].items():
                self._methods[name][1](decoder.decode_value(encoded))
            decoder.fill_objects(existing=True)
        except (KeyError, ValueError) as error:
            raise UsageError(f"The checkpoint does not match this run's plug-ins: {error!r}.") from error
        if "torch_rng" in state and (torch := sys.modules.get("torch")):
            torch.set_rng_state(torch.from_numpy(state["torch_rng"]))

    def find_unsaved_plugins(self, trainer_state: State) -> list[str]:
        """Return the names of the plug-ins whose state may be missing from the checkpoint `trainer_state`.

        A checkpoint of version 0.3.1 holds only the plug-ins that have `state()`.
        """
        if "plugins" in trainer_state:
            return []
        stateful = self.find_stateful_plugins()
        return sorted({_format_plugin(plugin) for plugin in stateful if not has_state_methods(plugin)})

    def find_stateful_plugins(self) -> list[object]:
        """Return the plug-ins whose code may change their Python state during training."""
        roots = {
            node.root
            for node in self._graph.nodes.values()
            if node.content and isinstance(node.value, FunctionType) and _may_keep_state(node.value)
        }
        return [plugin for root, plugin in self._roots.items() if root in roots]

    def _is_plugin(self, component: object) -> bool:
        return isinstance(component, partial) or self._user_code.has_module(type(component).__module__)

    def _add_root(self, name: str, plugin: Any, is_saved_elsewhere: bool = True) -> None:
        """Track `plugin` under `name`. `is_saved_elsewhere` is whether the trainer already calls its `state()`."""
        if any(plugin is other for other in self._roots.values()):
            return
        self._roots[name] = plugin
        if has_state_methods(plugin):
            if not is_saved_elsewhere:
                self._methods[name] = plugin.state, plugin.load
        elif name not in self._networks and all(
            self._user_code.has_module(getattr(getattr(plugin, method, None), "__module__", None))
            for method in ("state_dict", "load_state_dict")
        ):
            self._methods[name] = plugin.state_dict, plugin.load_state_dict

    def _get_externals(self) -> dict[str, object]:
        """Return, by name, the objects that the trainer saves and that plug-ins may refer to.

        Loading a checkpoint replaces some of them, so the result is not cached.
        """
        externals = {name: value for name, value in _iterate_components(self._trainer) if not self._is_plugin(value)}
        progress = self._trainer.progress
        externals |= {"evaluator": self._trainer.evaluator, "metrics": self._trainer.metrics}
        externals |= {f"progress.{name}": value for name, value in vars(progress).items() if isinstance(value, list)}
        for index, history in enumerate([progress.history, *progress.own_history]):
            externals[f"history{index}"] = history
            externals |= {f"history{index}.{name}": series for name, series in vars(history).items()}
        for name, network in self._networks.items():
            externals |= {f"{name}.{key}": tensor for key, tensor in network.state_dict(keep_vars=True).items()}
        return externals


def _iterate_components(container: StatefulContainer, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the components of `container` recursively, each with its dotted checkpoint key after `prefix`."""
    for name, component in container.get_stateful_components().items():
        if component is not None and not isinstance(component, PluginState):
            yield prefix + name, component
            if isinstance(component, StatefulContainer):
                yield from _iterate_components(component, f"{prefix}{name}.")


def _format_plugin(plugin: object) -> str:
    """Return the name of the class or function of `plugin`, for messages."""
    return getattr(plugin.func, "__name__", "the plug-in") if isinstance(plugin, partial) else type(plugin).__name__


def _may_keep_state(function: FunctionType) -> bool:
    """Return whether the bytecode of `function` mutates an object or, in a setup method, creates a random generator."""
    names = set(function.__code__.co_names)
    if function.__name__ in SETUP_METHODS or function.__name__ in GENERATED_METHODS:
        return bool(names & RNG_FACTORIES)
    opcodes = {instruction.opname for instruction in dis.get_instructions(function)}
    return bool(names & MUTATING_METHODS or opcodes.intersection(MUTATING_OPCODES))
