"""Rejects conflicting settings, and normalizes unused ones so that equivalent conditions get the same id."""

import inspect
import re
from dataclasses import replace

from grouplearn.envs.adapter.validation import validate_boolean_arguments
from grouplearn.learners.architecture import StandardNetwork
from grouplearn.plugins.registry import create_component, resolve_component
from grouplearn.settings import (
    AGENT_SECTIONS,
    DQN,
    AgentSettings,
    Budget,
    ComponentSpec,
    Condition,
    LearnerSettings,
    ReplaySettings,
    Roster,
)
from grouplearn.training.selectors import get_only_actor
from grouplearn.training.sharing import ClassSpecific, has_capability
from grouplearn.utils.errors import UsageError

MAX_AGENT_COUNT = 256
DEFAULT_EVAL_INTERVAL = 10
ONLINE_REPLAY_KEYS = ("replay.capacity", "replay.warmup")


def validate_condition(condition: Condition) -> None:
    """Raise UsageError if settings of `condition` conflict with each other."""
    for group, spec in condition.components:
        if spec.is_plugin:
            validate_boolean_arguments(resolve_component(group, spec.kind), spec.options, f"{group}.")
    _validate_budget(condition)
    if condition.dataset is not None:
        _validate_offline_condition(condition)
        return
    for name, settings in zip(condition.agent_names, condition.agent_settings, strict=True):
        if settings.frozen:
            _validate_frozen_agent(settings, name)
        else:
            _validate_agent(settings, f"For {name}: " if condition.per_agent else "")
    if len(condition.agent_names) > 1 and not condition.is_simultaneous:
        _validate_non_acting_agents(condition)


def validate_roster(condition: Condition) -> None:
    """Raise UsageError if the roster of `condition` is invalid. Call this before using its agent names."""
    roster, agent_count = condition.roster, len(condition.roster.widths)
    if agent_count > MAX_AGENT_COUNT:
        raise UsageError(f"roster.widths lists {agent_count} agents. The limit is {MAX_AGENT_COUNT}.")
    for key in ("channels", "names"):
        if len(getattr(roster, key)) not in (0, agent_count):
            raise UsageError(f"roster.{key} needs one entry for each agent of {list(roster.widths)}.")
    for name in roster.names:
        if not re.fullmatch(r"\w[\w-]{0,39}", name):
            raise UsageError(f"roster.names: '{name}' must be up to 40 letters, digits, '_' or '-'.")
    if len(set(condition.agent_names)) < len(condition.agent_names):
        raise UsageError(f"roster.names gives two agents the same name: {', '.join(condition.agent_names)}.")
    if condition.is_voting and agent_count > 1:
        raise UsageError(
            f"sharing={condition.sharing.kind} trains one voting ensemble, so it takes one width, "
            f"such as roster={roster.base_names[0]}."
        )


def _validate_budget(condition: Condition) -> None:
    budget = condition.train
    if not (budget.episodes or budget.max_steps or budget.max_updates):
        raise UsageError("train.episodes, train.max_steps and train.max_updates are null, so the run would never end.")
    if budget.max_updates and all(settings.frozen for settings in condition.agent_settings):
        raise UsageError(
            f"Every agent is frozen, so the run would never reach train.max_updates={budget.max_updates}. "
            "Give it train.episodes or train.max_steps instead."
        )


def _validate_offline_condition(condition: Condition) -> None:
    """Raise UsageError unless the agents of `condition` can learn from its dataset."""
    if not condition.dataset:
        raise UsageError("dataset is empty. Set it to the id of a Minari dataset, or to null to train online.")
    if all(settings.frozen for settings in condition.agent_settings):
        raise UsageError(f"Every agent is frozen, so none would learn from dataset={condition.dataset}.")
    if condition.sharing.kind == "selective" and len(condition.agent_names) > 1:
        raise UsageError(
            f"sharing=selective ranks transitions by TD error when they are stored, and dataset={condition.dataset} is "
            "stored before any update. Set sharing to shared, private or mixed."
        )
    for name, settings in zip(condition.agent_names, condition.agent_settings, strict=True):
        if not settings.frozen:
            _validate_target_network(settings.learner, f"For {name}: " if condition.per_agent else "")


def _validate_agent(settings: AgentSettings, error_prefix: str) -> None:
    learner, replay = settings.learner, settings.replay
    for key, size in (("learner.batch_size", learner.batch_size), ("replay.warmup", replay.warmup)):
        if size > replay.capacity:
            raise UsageError(f"{error_prefix}{key}={size} is larger than replay.capacity={replay.capacity}.")
    _validate_target_network(learner, error_prefix)


def _validate_target_network(learner: LearnerSettings, error_prefix: str) -> None:
    if learner.double and learner.target == "none":
        raise UsageError(f"{error_prefix}learner.double=true needs a target network, and learner.target is none.")


def _validate_frozen_agent(settings: AgentSettings, name: str) -> None:
    if settings.epsilon.kind == "exponential" and settings.epsilon.options["per"] == "update":
        raise UsageError(
            f"{name} is frozen, so with epsilon.per=update its ε would never decay. Give it another schedule, "
            f"such as agents.{name}.epsilon=linear agents.{name}.epsilon.start=0.05."
        )


def _validate_non_acting_agents(condition: Condition) -> None:
    """If the selector always selects one agent, raise UsageError unless every unfrozen agent can still learn.

    An agent cannot learn if its replay buffer stays empty or never reaches `replay.warmup` transitions.
    """
    if condition.selector is None or condition.selector.is_plugin:
        return
    acting_index = get_only_actor(create_component("selector", condition.selector))
    agent_count = len(condition.agent_names)
    if acting_index is None:
        return
    if acting_index >= agent_count:
        raise UsageError(f"selector.agent={acting_index}: this roster's agents are 0 to {agent_count - 1}.")
    rule = resolve_component("sharing", condition.sharing.kind)
    # A plug-in may inherit private replay buffers and still copy transitions between them.
    has_isolated_buffers = has_capability(rule, "memory_each") and not (
        has_capability(rule, "stores_copies") or condition.sharing.is_plugin
    )
    for index, settings in enumerate(condition.agent_settings):
        replay = settings.replay
        if settings.frozen:
            continue
        if index != acting_index and has_isolated_buffers:
            name = condition.agent_names[index]
            raise UsageError(
                f"selector={condition.selector.kind} (selector.agent={acting_index}) with "
                f"sharing={condition.sharing.kind} leaves the replay buffer of agent {name} empty. "
                f"Set sharing=shared or agents.{name}.frozen=true."
            )
        if has_capability(rule, "splits_capacity") and replay.warmup > replay.capacity // agent_count:
            raise UsageError(
                f"replay.warmup={replay.warmup} is larger than the {replay.capacity // agent_count} transitions "
                f"that the only acting agent can store: sharing={condition.sharing.kind} splits "
                f"replay.capacity={replay.capacity} between {agent_count} agents."
            )


def normalize_condition(condition: Condition) -> Condition:
    """Return the canonical form of `condition`, so that equivalent conditions are equal and have the same id."""
    if condition.dataset:
        condition = _reset_online_settings(condition)
    roster, is_single_agent = condition.roster, len(condition.roster.widths) == 1
    if condition.is_voting or list(roster.names) == replace(roster, names=()).base_names:
        roster = replace(roster, names=())
    condition = replace(condition, roster=replace(roster, widths=tuple(roster.hidden_sizes), depth=Roster.depth))
    if is_single_agent or condition.is_simultaneous:
        condition = replace(condition, selector=None)
    if condition.sharing.kind == "private":  # no agent shares with any other
        condition = replace(condition, sharing_groups=Condition.sharing_groups)
    if is_single_agent and not condition.sharing.is_plugin and not condition.is_voting:  # sharing has no effect
        condition = replace(condition, sharing=ComponentSpec("shared"))
    if not condition.solved:
        condition = replace(condition, train=replace(condition.train, stop_when_solved=Budget.stop_when_solved))
    if condition.eval.every is None:
        interval = 0 if condition.eval.every_steps else DEFAULT_EVAL_INTERVAL
        condition = replace(condition, eval=replace(condition.eval, every=interval))
    return _normalize_agent_settings(
        condition, [_reset_unused_settings(settings) for settings in condition.agent_settings]
    )


def _reset_online_settings(condition: Condition) -> Condition:
    """Return the offline `condition` with fixed values for the settings that apply only to collecting transitions."""
    per_agent = tuple(
        replace(
            settings,
            epsilon=ComponentSpec("none"),
            replay=replace(settings.replay, capacity=ReplaySettings.capacity, warmup=ReplaySettings.warmup),
        )
        for settings in condition.agent_settings
    )
    return replace(condition, per_agent=per_agent, selector=ComponentSpec("round_robin"), solved=None)


def apply_default_exploration(sharing: ComponentSpec, explore: object) -> ComponentSpec:
    """Return `sharing` with `explore` added to its options, if its class inherits `explore` from `ClassSpecific`.

    `explore` is the config's `setup.explore`: whether ε applies to each voter or to the ensemble. `sharing` is
    returned unchanged if its options already set `explore`, or if `explore` equals the class default.
    """
    rule = resolve_component("sharing", sharing.kind)
    if explore == ClassSpecific.explore or "explore" in sharing.options or not inspect.isclass(rule):
        return sharing
    owner = next((base for base in rule.__mro__ if "explore" in vars(base)), None)
    return ComponentSpec(sharing.kind, sharing.options | {"explore": explore}) if owner is ClassSpecific else sharing


def find_unused_offline_key(key: str, condition: Condition) -> str | None:
    """Return the setting that disables `key`, if `condition` is offline and `key` applies only to online training."""
    is_online_key = key.partition(".")[0] in ("epsilon", "selector", "solved") or key in ONLINE_REPLAY_KEYS
    return f"dataset={condition.dataset}" if condition.dataset and is_online_key else None


def find_unused_keys(settings: AgentSettings) -> dict[str, str]:
    """Return the keys that have no effect under `settings`, each mapped to the setting that disables it."""
    learner, unused_keys = settings.learner, {}
    for key in ["alpha"] if learner.optimizer == "adam" else ["beta1", "beta2"]:
        unused_keys[f"learner.{key}"] = f"learner.optimizer={learner.optimizer}"
    if learner.target != "polyak":
        unused_keys["learner.tau"] = f"learner.target={learner.target}"
    if learner.target in ("polyak", "none"):
        unused_keys["learner.target_every"] = f"learner.target={learner.target}"
    if not settings.replay.prioritized:
        unused_keys |= dict.fromkeys(["replay.alpha", "replay.beta", "replay.beta_steps"], "replay.prioritized=false")
    return unused_keys


def _reset_unused_settings(settings: AgentSettings) -> AgentSettings:
    """Return `settings` with each unused key at its default."""
    for key in find_unused_keys(settings):
        section, name = key.split(".")
        values = getattr(settings, section)
        settings = replace(settings, **{section: replace(values, **{name: getattr(type(values), name)})})
    return settings


def _normalize_agent_settings(condition: Condition, agent_settings: list[AgentSettings]) -> Condition:
    """Return `condition` with `agent_settings`, stored in `per_agent` only if they differ.

    Unused settings are copied from the first agent that uses them: a frozen agent's learner and replay settings, and
    the weight initialization of an agent that loads `weights`.
    """
    first_unfrozen = next((settings for settings in agent_settings if not settings.frozen), None)
    if first_unfrozen is None:
        first_unfrozen = replace(agent_settings[0], learner=LearnerSettings(), replay=ReplaySettings())
    first_randomly_initialized = next(
        (settings for settings in agent_settings if not settings.weights and not settings.has_custom_network), None
    )
    init = first_randomly_initialized.network.options["init"] if first_randomly_initialized else StandardNetwork.init

    normalized = []
    for settings in agent_settings:
        if settings.weights and not settings.has_custom_network:
            settings = replace(
                settings, network=ComponentSpec(settings.network.kind, settings.network.options | {"init": init})
            )
        if settings.frozen:  # keep dueling (sets the architecture) and gamma (discounts the reference return)
            learner = replace(first_unfrozen.learner, dueling=settings.learner.dueling, gamma=settings.learner.gamma)
            settings = replace(settings, learner=learner, replay=first_unfrozen.replay)
            if settings.epsilon.kind != "none":  # it explores by ε and never updates, so its algorithm is unused
                settings = replace(settings, algorithm=DQN)
        normalized.append(settings)

    common = next((settings for settings in normalized if not settings.frozen), normalized[0])
    condition = replace(condition, per_agent=(), **{section: getattr(common, section) for section in AGENT_SECTIONS})
    are_all_equal = all(settings == condition.common_settings for settings in normalized)
    return condition if are_all_equal else replace(condition, per_agent=tuple(normalized))
