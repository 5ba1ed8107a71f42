"""Plans the replay buffers of a condition, for resource estimates and loaders too, and builds them."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from grouplearn.envs.base import Spaces
from grouplearn.learners.base import Learner
from grouplearn.learners.parameter_sharing import group_agents_by_spaces, list_input_spaces
from grouplearn.learners.team_layout import TeamLayout, VoteConstraint
from grouplearn.plugins.registry import create_component, resolve_component
from grouplearn.replay.batch import RowLayout
from grouplearn.replay.frame_store import FrameStore
from grouplearn.replay.samplers import Sampler
from grouplearn.settings import AgentSettings, ComponentSpec, Condition
from grouplearn.training.decisions import VoteCountingRule
from grouplearn.training.replay_pipeline import ReplayGroup, ReplayPipeline
from grouplearn.training.sharing import ReplayContext, has_capability
from grouplearn.utils.seeding import make_rng


class PipelineKey(NamedTuple):
    """The settings that must be equal for agents to share a `ReplayPipeline`."""

    gamma: float
    n_step: int
    capacity: int


@dataclass(frozen=True)
class ReplayPlan:
    """Describes one `ReplayGroup`. With joint learning, all simultaneous agents count as its one writer."""

    agent_indices: list[int]
    writer_settings: list[AgentSettings]  # of each agent that stores transitions
    sharing: ComponentSpec
    spaces: Spaces  # of the stored transitions
    layout: RowLayout
    writers_per_step: int
    max_steps: float

    def group_writers_by_pipeline(self) -> dict[PipelineKey, list[int]]:
        """Return the indices in `writer_settings` of the trainable agents, by the pipeline that they need."""
        indices: dict[PipelineKey, list[int]] = {}
        for index, settings in enumerate(self.writer_settings):
            if not settings.frozen:
                key = PipelineKey(settings.learner.gamma, settings.learner.n_step, settings.replay.capacity)
                indices.setdefault(key, []).append(index)
        return indices

    def compute_max_transitions(self, capacity: int) -> int:
        """Return the maximum number of transitions in all buffers of a pipeline with this `capacity`."""
        rule = resolve_component("sharing", self.sharing.kind)
        total_capacity = capacity * len(self.writer_settings) if has_capability(rule, "memory_each") else capacity
        if has_capability(rule, "stores_copies"):
            return total_capacity
        return int(min(total_capacity, self.max_steps * self.writers_per_step))

    def compute_max_frames(self) -> int:
        """Return the capacity of the frame store, which all pipelines share, or 0 for vector observations."""
        capacity = max((key.capacity for key in self.group_writers_by_pipeline()), default=1)
        return self.spaces.compute_frame_capacity(self.compute_max_transitions(capacity)) * self.spaces.has_images


def compute_max_steps(condition: Condition, learners_per_agent: int = 1) -> float:
    """Return the number of steps that the step and update budgets of `condition` allow, or infinity without either.

    For an update budget, it assumes that agents warm up one after another, each with `learners_per_agent` learners.
    """
    budget, max_steps = condition.train, condition.train.max_steps or math.inf
    if budget.max_updates:
        trainable = [settings for settings in condition.agent_settings if not settings.frozen]
        updates_per_step = learners_per_agent * sum(
            settings.learner.updates_per_step / settings.learner.update_every for settings in trainable
        )
        warmup_steps = len(condition.agent_names) * max(settings.replay.warmup for settings in trainable)
        max_steps = min(max_steps, warmup_steps + math.ceil(budget.max_updates / updates_per_step))
    return max_steps


def build_row_layout(spaces: Spaces, is_voting: bool = False) -> RowLayout:
    """Return the replay buffer's row layout for one agent with `spaces`, which is a voting ensemble if `is_voting`."""
    if spaces.is_continuous:
        return RowLayout(spaces.obs_shape[0], continuous_action_size=spaces.actions)
    voter_count = spaces.actions if is_voting else 1
    mask_size = (spaces.actions if voter_count == 1 else 2 * voter_count) if spaces.masked else 0
    return RowLayout(spaces.obs_shape[0], voter_count, mask_size, action_sizes=spaces.action_sizes)


def build_team_layout(condition: Condition, spaces: Spaces) -> TeamLayout:
    """Return the layout of the joint transitions of the simultaneous agents, or voters, of `condition` in `spaces`."""
    if condition.decision:
        rule, constraint = create_component("decision", condition.decision), None
        if condition.mixer and isinstance(rule, VoteCountingRule) and not rule.may_store_no_vote:
            constraint = VoteConstraint(spaces.head_sizes, rule.may_store_several_votes)
        return TeamLayout.for_voters(spaces.obs_shape, spaces.actions, constraint)
    agents = list_input_spaces(condition, spaces)
    needs_state = condition.mixer and create_component("mixer", condition.mixer).get_layer_sizes(len(agents))
    obs_shapes, head_sizes = [agent.obs_shape for agent in agents], [agent.head_sizes for agent in agents]
    return TeamLayout.for_agents(obs_shapes, head_sizes, spaces.state_size if needs_state else 0)


def plan_replay_groups(condition: Condition, spaces: Spaces) -> list[ReplayPlan]:
    """Return the plan of each replay group of `condition`, in an environment with `spaces`."""
    agent_settings, max_steps = condition.agent_settings, compute_max_steps(condition)
    if condition.is_simultaneous and condition.is_joint:
        team_layout, indices = build_team_layout(condition, spaces), list(range(len(agent_settings)))
        joint_spaces = Spaces(team_layout.obs_shape, sum(team_layout.all_head_sizes))
        settings, sharing = [condition.common_settings], ComponentSpec("shared")
        return [ReplayPlan(indices, settings, sharing, joint_spaces, team_layout.build_row_layout(), 1, max_steps)]
    plans, input_spaces = [], list_input_spaces(condition, spaces)
    for indices in group_agents_by_spaces(condition, spaces):
        settings, own_spaces = [agent_settings[index] for index in indices], input_spaces[indices[0]]
        layout, writer_count = build_row_layout(own_spaces, condition.is_voting), len(indices) if spaces.agents else 1
        plans.append(ReplayPlan(indices, settings, condition.sharing, own_spaces, layout, writer_count, max_steps))
    return plans


def build_sharing_rule(spec: ComponentSpec) -> Any:
    """Create the sharing rule `spec`.

    Planning adds the option `explore` to a voting plug-in. If its constructor has no such parameter, the option is set
    as an attribute.
    """
    rule_class = resolve_component("sharing", spec.kind)
    if not (
        has_capability(rule_class, "votes")
        and "explore" in spec.options.keys() - inspect.signature(rule_class).parameters.keys()
    ):
        return create_component("sharing", spec)
    options = dict(spec.options)
    explore = options.pop("explore")
    rule = create_component("sharing", replace(spec, options=options))
    rule.explore = explore
    return rule


def build_replay_group(
    plan: ReplayPlan, writer_learners: Sequence[Sequence[Learner]], seed: int, device: str
) -> tuple[ReplayGroup, list[list[Sampler]]]:
    """Create the replay group of `plan` for the run with `seed`, with any frames on `device`.

    `writer_learners` has the learners of each of the plan's writers. The second result has their samplers, of which a
    frozen agent has none. Each pipeline's sharing rule is connected to all learners, but only the agents with its key
    use its samplers.
    """
    spaces, frames, learner_count = plan.spaces, None, len(writer_learners[0])
    if spaces.has_images:
        max_n_step = max(settings.learner.n_step for settings in plan.writer_settings)
        frames = FrameStore(spaces.obs_shape, plan.compute_max_frames(), max_n_step, device, plan.writers_per_step)
    if first_index := plan.agent_indices[0]:  # so that the groups' samplers are independent
        seed = int(make_rng(seed, "replay group", first_index).integers(2**63))
    all_learners = [learner for learners in writer_learners for learner in learners]
    sampling_settings = [settings.replay for settings in plan.writer_settings for _ in range(learner_count)]
    pipelines: list[ReplayPipeline] = []
    writer_samplers: list[list[Sampler]] = [[] for _ in writer_learners]
    for key, indices in plan.group_writers_by_pipeline().items():
        replay = plan.writer_settings[indices[0]].replay
        context = ReplayContext(all_learners, sampling_settings, replay, spaces.actions, plan.layout, frames, seed)
        sharing_rule = build_sharing_rule(plan.sharing)
        samplers = list(sharing_rule.connect(context))
        if len(samplers) != len(all_learners):
            raise ValueError(f"connect() returned {len(samplers)} samplers for {len(all_learners)} learners.")
        for index in indices:
            writer_samplers[index] = samplers[index * learner_count : (index + 1) * learner_count]
        pipelines.append(ReplayPipeline(key.gamma, key.n_step, sharing_rule, context))
    return ReplayGroup(plan.agent_indices, frames, pipelines), writer_samplers
