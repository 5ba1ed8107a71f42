"""Builds learners on the compiled or the torch backend.

Backends are imported inside functions, so that a run neither loads nor fingerprints a backend that it does not use.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from types import NoneType
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from grouplearn.learners.algorithms import QRDQN, SAC
from grouplearn.learners.architecture import ACTOR_LOG_TEMPERATURE, Architecture, NoisyNetwork, initialize_weights
from grouplearn.learners.base import ActorCritic, Learner, PluginLearner, QLearner
from grouplearn.learners.communication import CommunicatingLearner
from grouplearn.learners.mixers import QMIX, VDN, Mixer
from grouplearn.learners.team_layout import TeamLayout
from grouplearn.plugins.registry import create_component, resolve_component
from grouplearn.settings import AgentSettings, ComponentSpec, Condition, LearnerSettings
from grouplearn.utils.seeding import preserve_global_rngs

if TYPE_CHECKING:
    from torch import nn

    from grouplearn.learners.torch.base import TorchLearnerBase
    from grouplearn.learners.torch.dqn import TorchDQN
    from grouplearn.learners.torch.joint.learner import JointLearner
    from grouplearn.learners.torch.sac import TorchSAC

ACTOR_CRITIC_NAMES = ("actor", "critic1", "critic2")
STATE_OUTPUT_SCALE = 0.01


@dataclass(frozen=True)
class DevicePlacement:
    """The backend and the device of a run, after `backend=auto` and `device=auto` are resolved."""

    backend: str
    device: str
    use_cuda_graphs: bool = False

    def get_backend(self, settings: AgentSettings) -> str:
        """Return the backend of the networks of the agent with `settings`. A custom network always uses torch."""
        return "torch" if settings.has_custom_network else self.backend

    def get_backends(self, condition: Condition) -> set[str]:
        """Return the backends that `condition` uses. A custom algorithm or a joint loss uses torch on any networks."""
        backends = {self.get_backend(settings) for settings in condition.agent_settings}
        needs_torch = condition.is_joint or any(settings.needs_torch for settings in condition.agent_settings)
        return backends | {"torch"} if needs_torch else backends


def build_learner(
    settings: AgentSettings, architecture: Architecture, rng: np.random.Generator, placement: DevicePlacement
) -> Learner:
    """Create a learner with `settings` and `architecture` on `placement`. Its initial weights are drawn from `rng`."""
    if architecture.is_actor:
        return build_actor_critic(settings, architecture, rng, placement)
    q_learner = build_q_learner(settings, architecture, rng, placement)
    if not architecture.message_size:
        return q_learner
    message_learner = build_q_learner(_use_standard_network(settings), architecture.message_network, rng, placement)
    return cast(Learner, CommunicatingLearner(q_learner, message_learner))  # only the joint learner updates it


def build_state_learner(
    settings: AgentSettings, architecture: Architecture, rng: np.random.Generator, placement: DevicePlacement
) -> Learner:
    """Create a mixer's network with `architecture` on `placement`. `settings` has its optimizer, and `rng` its weights.

    Its outputs start near 0. At the usual scale, QMIX amplifies the noise in the Q-values and diverges on MPE tasks.
    """
    learner = build_q_learner(_use_standard_network(settings), architecture, rng, placement)
    weights, output_layer = learner.get_weights(), f"dense.{len(architecture.hidden_sizes)}"
    for name in (f"{output_layer}.weight", f"{output_layer}.bias"):
        weights[name] *= STATE_OUTPUT_SCALE
    learner.set_weights(weights)
    learner.sync_target()
    return learner


def _use_standard_network(settings: AgentSettings) -> AgentSettings:
    """Return `settings` for a message or mixer network, which is always the standard one."""
    return replace(settings, network=ComponentSpec("standard", {"init": "torch"}))


def build_q_learner(
    settings: AgentSettings, architecture: Architecture, rng: np.random.Generator, placement: DevicePlacement
) -> QLearner:
    """Create a DQN learner with `settings` and `architecture` on `placement`, with initial weights from `rng`."""
    architecture, config = apply_output_size(settings, architecture), settings.learner
    if placement.get_backend(settings) == "torch":
        from grouplearn.learners.torch.learner import TorchQLearner

        module = build_torch_module(settings, architecture, rng)
        algorithm: Any = build_dqn_algorithm(settings, rng) if settings.has_custom_algorithm else None
        return TorchQLearner(module, architecture, config, placement.device, placement.use_cuda_graphs, algorithm)

    from grouplearn.learners.compiled.learner import build_compiled_learner

    weights = initialize_weights(architecture, settings.network.options["init"], rng)
    if not settings.has_custom_algorithm:
        return build_compiled_learner(architecture, weights, config)

    from grouplearn.learners.torch.compiled.dqn import CompiledNetworkQLearner

    kernel_architecture = architecture
    if architecture.outputs_per_action > 1:  # the kernels compute the raw outputs, and torch interprets them
        output_size = architecture.dense_sizes[-1][1]
        kernel_architecture = replace(architecture, action_count=output_size, is_dueling=False, outputs_per_action=1)
    compiled_learner = build_compiled_learner(kernel_architecture, weights, config)
    algorithm = build_dqn_algorithm(settings, rng)
    if settings.algorithm.kind == "qr_dqn" and not architecture.is_dueling:
        from grouplearn.learners.torch.compiled.qr_dqn import CompiledQuantileLearner

        return CompiledQuantileLearner(compiled_learner, architecture, config, algorithm)
    return CompiledNetworkQLearner(compiled_learner, architecture, config, algorithm)


def build_dqn_algorithm(settings: AgentSettings, rng: np.random.Generator) -> "TorchDQN":
    """Create the custom algorithm for discrete actions that `settings` names, and seed torch's generator from `rng`."""
    from grouplearn.learners.torch.dqn import TorchDQN, validate_algorithm
    from grouplearn.learners.torch.plugins import prepare_algorithm
    from grouplearn.learners.torch.qr_dqn import TorchQRDQN

    algorithm = create_component("algorithm", settings.algorithm)
    if type(algorithm) is QRDQN:
        algorithm = TorchQRDQN(**vars(algorithm))
    return validate_algorithm(prepare_algorithm(algorithm, TorchDQN, rng))


def apply_output_size(settings: AgentSettings, architecture: Architecture) -> Architecture:
    """Return `architecture` with the `outputs_per_action` that the algorithm in `settings` declares."""
    if architecture.is_actor or not settings.has_custom_algorithm:
        return architecture
    with preserve_global_rngs():  # this instance is discarded
        algorithm = build_dqn_algorithm(settings, np.random.default_rng(0))
    return replace(architecture, outputs_per_action=algorithm.outputs_per_action)


def build_actor_critic(
    settings: AgentSettings, architecture: Architecture, rng: np.random.Generator, placement: DevicePlacement
) -> ActorCritic:
    """Create an actor-critic learner with `settings` on `placement`. `architecture` is that of its actor.

    `rng` draws the initial weights, and then the noise of the updates.
    """
    networks, config = dict(zip(ACTOR_CRITIC_NAMES, architecture.learner_architectures, strict=True)), settings.learner
    algorithm: SAC = create_component("algorithm", settings.algorithm)
    learner: ActorCritic
    if placement.get_backend(settings) == "torch":
        from grouplearn.learners.torch.actor_critic import TorchActorCritic

        modules = {name: build_torch_module(settings, network, rng) for name, network in networks.items()}
        algorithm = _prepare_sac_algorithm(settings, algorithm, rng)
        device, use_graphs = placement.device, placement.use_cuda_graphs
        learner = TorchActorCritic(modules, architecture, config, device, use_graphs, algorithm, rng)
    else:
        from grouplearn.learners.compiled.actor_critic import CompiledSAC

        init = settings.network.options["init"]
        weights = {name: initialize_weights(network, init, rng) for name, network in networks.items()}
        if settings.has_custom_algorithm:
            from grouplearn.learners.torch.compiled.sac import CompiledNetworkActorCritic

            algorithm = _prepare_sac_algorithm(settings, algorithm, rng)
            compiled_learner = CompiledSAC(weights, architecture, config, algorithm, rng, algorithm.has_target_actor)
            learner = CompiledNetworkActorCritic(compiled_learner, architecture, config, algorithm, rng)
        else:
            learner = CompiledSAC(weights, architecture, config, algorithm, rng)
    log_temperature = np.full(1, math.log(algorithm.temperature), np.float32)
    learner.set_weights(learner.get_weights() | {ACTOR_LOG_TEMPERATURE: log_temperature})
    return learner


def _prepare_sac_algorithm(settings: AgentSettings, algorithm: SAC, rng: np.random.Generator) -> "TorchSAC":
    """Return the torch implementation of `algorithm`. A custom one is its own, and gets a seed from `rng`."""
    from grouplearn.learners.torch.plugins import prepare_algorithm
    from grouplearn.learners.torch.sac import TorchSAC

    return prepare_algorithm(algorithm, TorchSAC, rng) if settings.has_custom_algorithm else TorchSAC(**vars(algorithm))


def build_torch_module(settings: AgentSettings, architecture: Architecture, rng: np.random.Generator) -> "nn.Module":
    """Create the network that `settings` names, with the sizes of `architecture` and initial weights from `rng`."""
    from grouplearn.learners.torch.networks import StandardModule, build_plugin_network
    from grouplearn.learners.torch.noisy_network import build_noisy_network

    network = settings.network
    if not settings.has_custom_network:
        return StandardModule(architecture, initialize_weights(architecture, network.options["init"], rng))
    build_network = resolve_component("network", network.kind)
    if build_network is NoisyNetwork:
        build_network = partial(build_noisy_network, convolutions=architecture.convolutions)
    return build_plugin_network(build_network, network.options, architecture, rng)


def wrap_in_torch(learner: Learner) -> "TorchLearnerBase":
    """Return `learner` if it is a torch learner, and otherwise a torch learner that shares its networks."""
    from grouplearn.learners.torch.base import TorchLearnerBase

    if isinstance(learner, TorchLearnerBase):
        return learner
    from grouplearn.learners.torch.compiled.partners import wrap_compiled_learner

    return wrap_compiled_learner(learner)


def connect_partners(learners: Mapping[str, Learner]) -> None:
    """Let the algorithm of each of `learners`, which has one per agent by name, query the others as its `partners`."""

    def get_partners(caller: Learner) -> dict[str, "TorchLearnerBase"]:
        return {name: wrap_in_torch(learner) for name, learner in learners.items() if learner is not caller}

    for learner in learners.values():
        if isinstance(learner, PluginLearner):
            wrap_in_torch(learner).connect_partners(partial(get_partners, learner))


def build_joint_learner(
    members: Sequence[tuple[AgentSettings, Learner]],
    mixer: Mixer | None,
    state_learners: Sequence[Learner],
    layout: TeamLayout,
    config: LearnerSettings,
    placement: DevicePlacement,
) -> "JointLearner":
    """Create the learner that trains `members`, and the `state_learners` of `mixer`, from one loss.

    Each member is the settings and the learner of an agent or a voter. `layout` describes their replay rows, `config`
    has their common settings, and `placement` is that of their learners.
    """
    from grouplearn.learners.torch.executor import Executor
    from grouplearn.learners.torch.joint.learner import JointLearner
    from grouplearn.learners.torch.joint.network import Member, TeamNetwork

    wrap_learner: Any = cache(wrap_in_torch)  # members that share a learner must share its wrapper too
    torch_members = [
        Member(wrap_learner(learner.q_learner), wrap_learner(learner.message_learner), settings.frozen)
        if isinstance(learner, CommunicatingLearner)
        else Member(wrap_learner(learner), None, settings.frozen)
        for settings, learner in members
    ]
    has_user_code = type(mixer) not in (VDN, QMIX, NoneType) or any(settings.needs_torch for settings, _ in members)
    executor = Executor(placement.device, placement.use_cuda_graphs, has_user_code, len(layout.obs_shape) > 1)
    arguments = torch_members, list(map(wrap_learner, state_learners)), layout
    network = TeamNetwork(*arguments)
    if placement.backend == "compiled":
        from grouplearn.learners.torch.compiled.team_network import CompiledTeamNetwork

        network = CompiledTeamNetwork(*arguments) if CompiledTeamNetwork.is_supported(network.learners) else network
    return JointLearner(network, mixer, layout, config, executor)
