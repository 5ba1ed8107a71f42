"""Builds the learners, agents, policies and agent group of a condition."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from grouplearn.envs.base import Spaces
from grouplearn.learners.architecture import build_architectures
from grouplearn.learners.factory import (
    DevicePlacement,
    build_joint_learner,
    build_learner,
    build_state_learner,
    connect_partners,
)
from grouplearn.learners.parameter_sharing import build_index_inputs, group_agents_by_network, list_input_spaces
from grouplearn.plugins.registry import create_component
from grouplearn.replay.batch import Batch
from grouplearn.settings import TEAM_NAME, Condition
from grouplearn.training.agent import Agent, AgentSetup, Policy
from grouplearn.training.dqn_agent import DQNAgent, GreedyPolicy
from grouplearn.training.group import AgentGroup
from grouplearn.training.joint_updater import JointUpdater
from grouplearn.training.multi_discrete import BranchingAgent, BranchingPolicy
from grouplearn.training.replay_factory import (
    build_replay_group,
    build_row_layout,
    build_sharing_rule,
    build_team_layout,
    plan_replay_groups,
)
from grouplearn.training.replay_pipeline import ReplayGroup
from grouplearn.training.sac_agent import ActorPolicy, SACAgent
from grouplearn.training.schedules import Schedule
from grouplearn.training.simultaneous.group import SimultaneousGroup
from grouplearn.training.simultaneous.joint_writer import JointWriter
from grouplearn.training.simultaneous.policy import TeamInputs, TeamPolicy
from grouplearn.training.voting import VotingAgent, build_voting_policy
from grouplearn.utils.seeding import make_rng


def build_learners(condition: Condition, spaces: Spaces, seed: int, placement: DevicePlacement) -> list[list[Any]]:
    """Create the learners of each agent in `condition` on `placement`, with initial weights derived from `seed`.

    An agent has one learner, or one per voter. They are `QLearner`s, or `ActorCritic`s if its `spaces` are continuous.
    Agents that share parameters have the same learner.
    """
    architectures = build_architectures(condition, spaces)
    learners: dict[int, list[Any]] = {}
    for first_index, *other_indices in group_agents_by_network(condition, spaces):
        settings = condition.agent_settings[first_index]
        if condition.is_joint:  # the rows of all agents that share the network go through it at once
            batch_size = settings.learner.batch_size * (1 + len(other_indices))
            settings = replace(settings, learner=replace(settings.learner, batch_size=batch_size))
        own_learners = [
            build_learner(settings, architecture, make_rng(seed, "weights", first_index, voter_index), placement)
            for voter_index, architecture in enumerate(architectures[first_index])
        ]
        learners |= dict.fromkeys([first_index, *other_indices], own_learners)
    return [learners[index] for index in range(len(architectures))]


def build_policy(condition: Condition, learners: Sequence[Any], spaces: Spaces) -> Policy:
    """Create the evaluation policy of an agent in `condition` from its `learners`, for its own `spaces`."""
    if spaces.bounds:
        return ActorPolicy(learners[0], spaces.bounds)
    if condition.decision:
        decision = create_component("decision", condition.decision)
        return build_voting_policy(list(learners), decision, spaces, condition.eval.epsilon)
    if spaces.action_sizes:
        return BranchingPolicy(learners[0], spaces.action_sizes, condition.eval.epsilon)
    return GreedyPolicy(learners[0], spaces.masked, condition.eval.epsilon)


def build_policies(condition: Condition, agent_learners: Sequence[Sequence[Any]], spaces: Spaces) -> list[Policy]:
    """Create the evaluation policy of each agent in `condition` from `agent_learners`, for the environment's `spaces`.

    Simultaneous agents have one policy, for the whole team.
    """
    agents = zip(agent_learners, spaces.list_agent_spaces(len(agent_learners)), strict=True)
    policies = [build_policy(condition, learners, own_spaces) for learners, own_spaces in agents]
    return [TeamPolicy(policies, _build_team_inputs(condition, spaces, agent_learners))] if spaces.agents else policies


def _build_team_inputs(condition: Condition, spaces: Spaces, agent_learners: Sequence[Sequence[Any]]) -> TeamInputs:
    return TeamInputs(build_index_inputs(condition, spaces), [learner for (learner,) in agent_learners])


def build_agent_group(condition: Condition, spaces: Spaces, seed: int, placement: DevicePlacement) -> AgentGroup:
    """Create the agents, replay pipelines and selector of `condition` for `spaces`, with `seed`, on `placement`."""
    learners, names = build_learners(condition, spaces, seed, placement), condition.agent_names
    setups = [
        AgentSetup(index, name, settings, learners[index], [], [], None)
        for index, (name, settings) in enumerate(zip(names, condition.agent_settings, strict=True))
    ]
    replay_groups, joint_updater = [], None
    if condition.is_joint:
        joint_updater, replay_group = _build_joint_updater(condition, spaces, learners, seed, placement)
        replay_groups.append(replay_group)
    for plan in [] if condition.is_joint else plan_replay_groups(condition, spaces):
        indices = plan.agent_indices
        if not condition.is_voting:
            connect_partners({names[index]: learners[index][0] for index in indices})
        replay_group, agent_samplers = build_replay_group(plan, [learners[i] for i in indices], seed, placement.device)
        replay_groups.append(replay_group)
        for index, samplers in zip(indices, agent_samplers, strict=True):
            batch_size = setups[index].settings.learner.batch_size
            batches = [Batch(batch_size, plan.layout, voter_index) for voter_index in range(len(samplers))]
            setups[index] = setups[index]._replace(samplers=samplers, batches=batches, frames=replay_group.frames)

    agent_arguments = zip(setups, spaces.list_agent_spaces(len(setups)), _build_schedules(condition), strict=True)
    agents = [_build_agent(condition, *arguments) for arguments in agent_arguments]
    selector = create_component("selector", condition.selector) if condition.selector else None
    common = agents, replay_groups, selector, make_rng(seed, "selector"), make_rng(seed, "exploration"), joint_updater
    if not spaces.agents:
        return AgentGroup(*common)
    writer = JointWriter(replay_groups[0].pipelines[0], build_team_layout(condition, spaces)) if joint_updater else None
    inputs = _build_team_inputs(condition, spaces, learners)
    return SimultaneousGroup(*common, inputs, group_agents_by_network(condition, spaces), writer)


def _build_agent(condition: Condition, setup: AgentSetup[Any], spaces: Spaces, schedule: Schedule) -> Agent:
    if spaces.bounds:
        return SACAgent(setup, spaces.bounds)
    if condition.decision:
        is_exploration_joint = build_sharing_rule(condition.sharing).explore == "team"
        decision = create_component("decision", condition.decision)
        return VotingAgent(setup, spaces, schedule, decision, is_exploration_joint)
    return BranchingAgent(setup, spaces, schedule) if spaces.action_sizes else DQNAgent(setup, spaces, schedule)


def _build_schedules(condition: Condition) -> list[Schedule]:
    """Return the ε schedule of each agent. Agents with equal ε settings share one instance, and so its state."""
    specs = [settings.epsilon for settings in condition.agent_settings]
    schedules = {index: create_component("epsilon", specs[index]) for index in sorted(set(map(specs.index, specs)))}
    return [schedules[specs.index(spec)] for spec in specs]


def _build_joint_updater(
    condition: Condition, spaces: Spaces, agent_learners: list[list[Any]], seed: int, placement: DevicePlacement
) -> tuple[JointUpdater, ReplayGroup]:
    """Create the joint learner of `agent_learners`, with the updater and the replay buffer that train it."""
    layout, settings = build_team_layout(condition, spaces), condition.common_settings
    mixer = create_component("mixer", condition.mixer) if condition.mixer else None
    first_architecture = build_architectures(condition, spaces)[0][0]
    state_learners = [
        build_state_learner(
            settings,
            first_architecture.build_state_network(layout.state_shape, layer_sizes),
            make_rng(seed, "mixer weights", index),
            placement,
        )
        for index, layer_sizes in enumerate(mixer.get_layer_sizes(len(layout.all_head_sizes)) if mixer else [])
    ]
    agents = list(zip(condition.agent_settings, agent_learners, strict=True))
    members = [(own_settings, learner) for own_settings, learners in agents for learner in learners]
    learner: Any = build_joint_learner(members, mixer, state_learners, layout, settings.learner, placement)

    (plan,) = plan_replay_groups(condition, spaces)
    replay_group, (samplers,) = build_replay_group(plan, [[learner]], seed, placement.device)
    trained_indices = [index for index, (own_settings, _) in enumerate(agents) if not own_settings.frozen]
    batches = [Batch(settings.learner.batch_size, plan.layout)]
    setup = AgentSetup(trained_indices[0], TEAM_NAME, settings, [learner], samplers, batches, replay_group.frames)
    member_layouts = list(map(build_row_layout, list_input_spaces(condition, spaces)))
    return JointUpdater(setup, trained_indices, layout, member_layouts), replay_group
