"""Fits a condition to a PettingZoo environment's agents, and validates the settings of teams and joint learning."""

from dataclasses import replace

from grouplearn.config.compose import ConfigData
from grouplearn.envs.base import Spaces
from grouplearn.learners.mixers import Mixer
from grouplearn.learners.parameter_sharing import group_agents_by_network, group_agents_by_spaces
from grouplearn.plugins.registry import resolve_component
from grouplearn.settings import AgentSettings, Condition
from grouplearn.utils.errors import UsageError

# Run-level keys that apply only to the discrete agents of a team that has continuous ones too.
DISCRETE_KEYS = ("algorithm", "epsilon", "learner.double", "learner.dueling")
# The `learner` settings of the joint loss and its schedule. Each network has its own optimizer settings.
JOINT_LEARNER_KEYS = (
    *("gamma", "batch_size", "double", "loss", "n_step"),
    *("target", "target_every", "tau", "update_every", "updates_per_step"),
)


def assign_roster(condition: Condition, spaces: Spaces, overrides: ConfigData) -> Condition:
    """Return `condition` with one roster entry for each agent in `spaces`, under the environment's name for it.

    Raise UsageError if the roster has another length, or if `overrides` names the agents.
    """
    roster, names = condition.roster, tuple(spaces.agents)
    if condition.is_voting:
        raise UsageError(
            f"sharing={condition.sharing.kind} trains one voting ensemble, but env=pettingzoo has simultaneous agents. "
            "Set sharing=private, and mixer=vdn or qmix for a joint loss."
        )
    if "roster.names" in overrides and roster.names != names:
        raise UsageError(f"roster.names cannot be set: the environment names its agents {', '.join(names)}.")
    if len(roster.widths) not in (1, len(names)) or len(roster.channels) not in (0, 1, len(names)):
        raise UsageError(
            f"The roster has {max(len(roster.widths), len(roster.channels))} entries, but the environment has "
            f"{len(names)} agents: {', '.join(names)}. Give one width for all, as in roster=a64, or one for each."
        )
    widths = roster.widths * (len(names) // len(roster.widths))
    channels = roster.channels * len(names) if len(roster.channels) == 1 else roster.channels
    return replace(condition, roster=replace(roster, widths=widths, channels=channels, names=names))


def find_continuous_minority(spaces: Spaces) -> list[str]:
    """Return the agents in `spaces` with continuous actions, if other agents have discrete ones."""
    names = [name for name, agent_spaces in spaces.agents.items() if agent_spaces.is_continuous]
    return names if len(names) < len(spaces.agents) else []


def select_continuous_overrides(overrides: ConfigData) -> ConfigData:
    """Return the run-level `overrides` as they apply to a continuous agent among discrete ones."""
    inherited = {
        key: value
        for key, value in overrides.items()
        if key not in DISCRETE_KEYS and key.partition(".")[0] not in DISCRETE_KEYS
    }
    return inherited | {"actions": "continuous", "epsilon": "none"}


def validate_team_settings(condition: Condition, spaces: Spaces) -> None:
    """Raise UsageError if sharing or joint learning in `condition` does not fit the environment's `spaces`."""
    if condition.dataset and (spaces.agents or spaces.action_sizes):
        raise UsageError("dataset needs an environment with one agent, and Discrete or continuous actions.")
    if condition.is_joint:
        _validate_joint_learning(condition, spaces)
    if not spaces.agents:
        if condition.parameter_sharing or condition.sharing_groups != "all":
            key = "parameter_sharing" if condition.parameter_sharing else "sharing_groups"
            raise UsageError(f"{key} applies to simultaneous agents, which need env=pettingzoo.")
        return
    names, groups = condition.agent_names, group_agents_by_spaces(condition, spaces)
    if condition.sharing.kind != "private" and len(groups) > 1:
        has_pair = len(groups) < len(names)
        if condition.sharing_groups == "all" or not has_pair:
            first, second = (names[indices[0]] for indices in groups[:2])
            raise UsageError(
                f"sharing={condition.sharing.kind} needs agents with equal spaces, but {first} has "
                f"{spaces.agents[first].format_description()}, and {second} has "
                f"{spaces.agents[second].format_description()}. Set sharing=private"
                + (", or sharing_groups=equal_spaces to share within each set of equal agents." if has_pair else ".")
            )
    if condition.parameter_sharing:
        _validate_parameter_sharing(condition, spaces)


def _validate_parameter_sharing(condition: Condition, spaces: Spaces) -> None:
    names, roster, groups = condition.agent_names, condition.roster, group_agents_by_network(condition, spaces)
    if len(groups) == len(names):
        raise UsageError("parameter_sharing=true needs agents with equal spaces, and no two of these have them.")

    def describe_network(index: int) -> dict[str, object]:
        settings = condition.agent_settings[index]
        size = roster.hidden_sizes[index], roster.channels[index : index + 1]
        return {"roster entry": size} | {key: value for key, value in vars(settings).items() if key != "epsilon"}

    for first, *others in groups:
        for other in others:
            expected, actual = describe_network(first), describe_network(other)
            if key := next((key for key in expected if expected[key] != actual[key]), None):
                raise UsageError(
                    f"parameter_sharing=true gives {names[first]} and {names[other]} one network, so they cannot "
                    f"differ in their {key}. Make them equal, or set parameter_sharing=false."
                )


def _validate_joint_learning(condition: Condition, spaces: Spaces) -> None:
    choice = f"mixer={condition.mixer.kind}" if condition.mixer else "communication"
    if not (spaces.agents or condition.is_voting):
        raise UsageError(f"{choice} needs simultaneous agents (env=pettingzoo) or voters (sharing=class_specific).")
    if condition.mixer and not issubclass(_get_class(resolve_component("mixer", condition.mixer.kind)), Mixer):
        raise UsageError(f"mixer._target_={condition.mixer.kind} must be a subclass of grouplearn.Mixer.")
    if condition.communication and condition.communication.is_plugin:
        raise UsageError("communication has no plug-in interface. Set it to none or mean.")
    if spaces.agents and condition.sharing.kind != "private":
        raise UsageError(
            f"{choice} learns from one buffer of joint transitions, so sharing={condition.sharing.kind} cannot apply. "
            "Remove it."
        )
    if len({agent_spaces.obs_shape[1:] for agent_spaces in spaces.agents.values()}) > 1:
        raise UsageError(f"{choice} needs vector observations for all agents, or images of one height and width.")
    trained = [settings for settings in condition.agent_settings if not settings.frozen]
    if not trained:
        raise UsageError(f"Every agent is frozen, so {choice} has nothing to train.")
    for name, settings in zip(condition.agent_names, condition.agent_settings, strict=True):
        if settings.algorithm.kind != "dqn":
            raise UsageError(
                f"{choice} needs algorithm=dqn on discrete actions, but {name} has algorithm={settings.algorithm.kind}."
            )
        if not settings.frozen and (key := _find_differing_joint_key(settings, trained[0])):
            raise UsageError(f"{choice} trains all agents from one loss, so agents.{name}.{key} cannot differ.")


def _get_class(target: object) -> type:
    return target if isinstance(target, type) else type(target)


def _find_differing_joint_key(first: AgentSettings, second: AgentSettings) -> str | None:
    """Return a setting of the joint update in which the agents `first` and `second` differ, if there is one."""
    keys = [
        f"learner.{key}" for key in JOINT_LEARNER_KEYS if getattr(first.learner, key) != getattr(second.learner, key)
    ]
    keys += [f"replay.{key}" for key, value in vars(first.replay).items() if value != getattr(second.replay, key)]
    return next(iter(keys), None)
