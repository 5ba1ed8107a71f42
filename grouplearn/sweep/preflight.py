"""Checks that run before a sweep trains: of the environment, of the user's plug-ins and of pretrained weights."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from grouplearn.config.env_variants import wrap_variant_errors
from grouplearn.envs.adapter.hooks import get_wrapper_chain
from grouplearn.envs.adapter.revisions import find_revisions
from grouplearn.envs.adapter.validation import wrap_env_errors
from grouplearn.envs.base import Spaces
from grouplearn.envs.variants import apply_env_overrides, format_variant_label
from grouplearn.learners.architecture import Architecture, build_architectures
from grouplearn.learners.base import Weights
from grouplearn.learners.factory import DevicePlacement, apply_output_size, build_learner
from grouplearn.plugins.registry import create_component
from grouplearn.plugins.tracebacks import build_plugin_error
from grouplearn.settings import ComponentSpec, Condition, RunConfig
from grouplearn.store.stored_run import StoredRun
from grouplearn.store.weights import build_agent_architectures, load_agent_weights
from grouplearn.training.factory import build_env_factory
from grouplearn.training.group_factory import build_agent_group
from grouplearn.training.replay_factory import build_sharing_rule
from grouplearn.utils.errors import UsageError
from grouplearn.utils.seeding import make_rng

CPU_PLACEMENT = DevicePlacement("compiled", "cpu")


@dataclass(frozen=True)
class EnvMetadata:
    """What planning needs to know about an environment."""

    spaces: Spaces
    packages: tuple[str, ...]  # the distributions that its factory declares
    modules: frozenset[str]  # the modules that define it and its wrappers
    has_starts: bool  # whether it lists its start states in a `starts` attribute
    check_in_subprocesses: Callable[[], None]  # raises if it depends on PYTHONHASHSEED. A success is cached
    revisions: frozenset[str] = frozenset()  # the changes to the environment adapter that affect it


def inspect_env(spec: ComponentSpec, env_overrides: Sequence[Mapping[str, Any]] = ()) -> EnvMetadata:
    """Create and check the environment `spec` and its variant for each of `env_overrides`, and return its metadata.

    The metadata covers the variants' code too. Raise UsageError if a variant's spaces differ from those of `spec`.
    """
    metadata, variants = _inspect_single_env(spec), []
    for overrides in env_overrides:
        with wrap_variant_errors(format_variant_label(spec, overrides)):
            variants.append(inspect_variant(apply_env_overrides(spec, overrides), metadata.spaces))

    def check_in_subprocesses() -> None:
        metadata.check_in_subprocesses()
        for overrides, variant in zip(env_overrides, variants, strict=True):
            with wrap_variant_errors(format_variant_label(spec, overrides)):
                variant.check_in_subprocesses()

    return replace(
        metadata,
        modules=metadata.modules.union(*(variant.modules for variant in variants)),
        revisions=metadata.revisions.union(*(variant.revisions for variant in variants)),
        check_in_subprocesses=check_in_subprocesses,
    )


def inspect_variant(variant: ComponentSpec, training_spaces: Spaces) -> EnvMetadata:
    """Check the environment `variant` and return its metadata. Raise UsageError unless it has `training_spaces`."""
    metadata = _inspect_single_env(variant)
    if metadata.spaces != training_spaces:
        raise UsageError(
            f"The variant has {metadata.spaces.format_description()}, but the training environment has "
            f"{training_spaces.format_description()}. Their spaces must be equal."
        )
    return metadata


def _inspect_single_env(spec: ComponentSpec) -> EnvMetadata:
    env_factory = build_env_factory(spec)

    @functools.cache
    def check_in_subprocesses() -> None:
        with wrap_env_errors(spec):
            env_factory.check_hash_order()

    with wrap_env_errors(spec):
        env_factory.check_env()
        with closing(env_factory.make_env()) as env:
            # Base classes are included, since a base class's module imports an engine such as MuJoCo.
            classes = [base for wrapper in get_wrapper_chain(env) for base in type(wrapper).__mro__]
            modules = frozenset([*env_factory.find_modules(), *(cls.__module__ for cls in classes)])
            has_starts = env.has_wrapper_attr("starts")
            revisions = find_revisions(env, env_factory.rescale)
            return EnvMetadata(
                Spaces.from_env(env), env_factory.distributions, modules, has_starts, check_in_subprocesses, revisions
            )


def check_plugins(condition: Condition, spaces: Spaces) -> None:
    """Build each plug-in of `condition` once, for an environment with `spaces`. Raise PluginError if one fails."""
    for group, spec in condition.components:
        if spec.is_plugin and group not in ("env", "network"):  # options alone cannot build these two
            try:
                build_sharing_rule(spec) if group == "sharing" else create_component(group, spec)
            except Exception as error:
                raise build_plugin_error(f"Cannot build {group}._target_={spec.kind}", error) from error
    agents = zip(condition.agent_settings, build_architectures(condition, spaces), strict=True)
    for settings, (architecture, *_) in agents:
        if settings.needs_torch:
            override = f"algorithm._target_={settings.algorithm.kind}"
            if settings.has_custom_network:
                override = f"network._target_={settings.network.kind}"
            try:
                build_learner(settings, architecture, make_rng(0, "trial"), CPU_PLACEMENT)
            except Exception as error:
                raise build_plugin_error(f"Cannot build {override}", error) from error
    if condition.sharing.is_plugin and condition.per_agent:  # it may not support per-agent replay settings
        try:
            build_agent_group(condition, spaces, 0, CPU_PLACEMENT)
        except Exception as error:
            raise build_plugin_error(f"Cannot connect sharing._target_={condition.sharing.kind}", error) from error


def check_pretrained_agents(config: RunConfig, spaces: Spaces) -> None:
    """Raise UsageError if pretrained weights in `config` do not match the agent's network for `spaces`.

    Checking one seed is enough, since all runs in a source directory belong to one condition.
    """
    condition = config.condition
    architectures_by_agent = build_architectures(condition, spaces)
    for name, source in config.saved_weights.items():
        agent_index, run = condition.agent_names.index(name), StoredRun.open(source.run_dir)
        settings = condition.agent_settings[agent_index]
        architectures = [apply_output_size(settings, network) for network in architectures_by_agent[agent_index]]
        stored_architectures, stored_spec = (
            build_agent_architectures(run, source.agent),
            run.get_agent_settings(source.agent).network,
        )
        expected, actual = (
            _describe_network(settings.network, architectures),
            _describe_network(stored_spec, stored_architectures),
        )
        if expected == actual and settings.has_custom_network:  # its code may have changed its layers
            weights = build_learner(settings, architectures[0], make_rng(0, "trial"), CPU_PLACEMENT).get_weights()
            expected, actual = (
                _format_weight_shapes(weights),
                _format_weight_shapes(load_agent_weights(run, source.agent)[0]),
            )
        if expected != actual:
            raise UsageError(
                f"agents.{name}.weights does not match the network. {name} is {expected}, "
                f"and {source.agent} in {run.path} is {actual}."
            )


def _describe_network(spec: ComponentSpec, architectures: list[Architecture]) -> str:
    """Return a description such as '4 → 64 → 64 → 2'. Networks with equal descriptions accept the same weights."""
    architecture = architectures[0]
    layers = ["×".join(map(str, architecture.obs_shape))]
    layers += [
        f"{channels} ({kernel}×{kernel}, stride {stride})" for channels, kernel, stride in architecture.convolutions
    ]
    clauses = [" → ".join([*layers, *map(str, architecture.hidden_sizes), str(architecture.action_count)])]
    if spec.is_plugin:
        options = ", ".join(f"{key}={value!r}" for key, value in sorted(spec.options.items()))
        clauses.append(f"made by {spec.kind}({options})")
    elif spec.kind != "standard":
        clauses.append(spec.kind)
    if architecture.is_actor:
        clauses.append("an actor with its critics")
    if architecture.head_sizes:
        clauses.append(f"with heads of sizes {', '.join(map(str, architecture.head_sizes))}")
    if architecture.message_size:
        clauses.append(f"with messages of size {architecture.message_size}")
    if architecture.has_prelu:
        clauses.append("with PReLU")
    if architecture.is_dueling:
        clauses.append("dueling")
    if architecture.outputs_per_action > 1:
        clauses.append(f"with {architecture.outputs_per_action} outputs per action")
    if len(architectures) > 1:
        clauses.append(f"for each of {len(architectures)} voters")
    return ", ".join(clauses)


def _format_weight_shapes(weights: Weights) -> str:
    return ", ".join(f"{name} {value.shape}" for name, value in sorted(weights.items()))
