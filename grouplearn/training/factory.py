"""Builds the trainer of a run, and its components, from the typed config. Slow imports are lazy."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from grouplearn.envs.base import Env, EnvFactory, MultiAgentEnv, Spaces
from grouplearn.learners.architecture import build_architectures
from grouplearn.learners.base import PluginLearner, Weights
from grouplearn.learners.factory import DevicePlacement
from grouplearn.learners.parameter_sharing import list_input_spaces
from grouplearn.plugins.registry import create_component, resolve_component
from grouplearn.settings import ComponentSpec, Condition, RunConfig
from grouplearn.training.agent_handle import AgentHandle
from grouplearn.training.callbacks import CallbackContext, CallbackRunner
from grouplearn.training.diagnostics import AgentMonitor, Diagnostics
from grouplearn.training.evaluation import Evaluator
from grouplearn.training.group import AgentGroup
from grouplearn.training.group_factory import build_agent_group, build_policies
from grouplearn.training.metrics import MetricCollector
from grouplearn.training.observation_sampler import ObservationSampler
from grouplearn.training.offline import build_offline_training
from grouplearn.training.plugin_state import PluginState, reset_static_state
from grouplearn.training.plugin_state.graph import UserCode
from grouplearn.training.progress import Progress
from grouplearn.training.replay_factory import build_team_layout
from grouplearn.training.simultaneous.evaluation import TeamEvaluator
from grouplearn.training.trainer import Trainer
from grouplearn.utils.seeding import make_rng, seed_global_rngs

# Limits on the size of a run's stored sample of observations.
MAX_SAMPLED_OBSERVATIONS, MAX_SAMPLED_FLOATS = 1000, 32_000


def build_env_factory(spec: ComponentSpec, seed: int = 0) -> EnvFactory:
    """Create the factory of the built-in or plug-in environment `spec`, for the run with `seed`."""
    env_factory: EnvFactory
    if spec.is_plugin:
        from grouplearn.envs.gym_factory import PluginEnvFactory

        env_factory = PluginEnvFactory(resolve_component("env", spec.kind), spec.options)
    else:
        env_factory = create_component("env", spec)
    env_factory.seed = seed
    return env_factory


def _build_monitors(condition: Condition, spaces: Spaces, group: AgentGroup) -> list[AgentMonitor]:
    """Return the diagnostics' monitor of each agent in `group`, which was built from `condition` and `spaces`."""
    monitors = []
    for agent, (architecture, *_) in zip(group.agents, build_architectures(condition, spaces), strict=True):
        needs_plugin = agent.settings.network.is_plugin or bool(architecture.message_size)
        if isinstance(learner := agent.learners[0], PluginLearner):
            architecture = replace(architecture, outputs_per_action=learner.outputs_per_action)
            needs_plugin |= learner.has_custom_q_values
        monitors.append(
            AgentMonitor(agent, None if needs_plugin else architecture, partial(group.list_latest_updates, agent))
        )
    return monitors


def _build_evaluator(
    config: RunConfig, spaces: Spaces, group: AgentGroup, env_factory: EnvFactory, training_env: Env
) -> Evaluator:
    """Create the evaluator of the agents in `group`, for an environment from `env_factory` with `spaces`."""
    condition, evaluator_class = config.condition, TeamEvaluator if spaces.agents else Evaluator
    policies = build_policies(condition, [agent.learners for agent in group.agents], spaces)
    # Under a mixer, an agent's or voter's Q-value predicts no return, so it has no overestimation bias.
    gammas = {} if condition.mixer else {agent.index: agent.settings.learner.gamma for agent in group.agents}
    env = env_factory.get_evaluation_env(training_env)
    return evaluator_class(env, policies, gammas, condition.eval, env_factory.outcome_keys, config.seed)


def build_trainer(
    config: RunConfig, placement: DevicePlacement, pretrained_weights: Mapping[str, Sequence[Weights]] | None = None
) -> Trainer:
    """Create the trainer of the run `config` on `placement`.

    `pretrained_weights` maps the name of a pretrained agent to the initial weights of each of its learners.
    """
    condition, seed = config.condition, config.seed
    plugins = [
        (config_group, spec.kind)
        for config_group, spec in condition.components
        if spec.is_plugin and config_group != "env"
    ]
    user_code = UserCode([kind.partition(".")[0] for _, kind in plugins])
    reset_static_state([resolve_component(config_group, kind) for config_group, kind in plugins], user_code)
    if plugins:  # they may use the global random generators
        seed_global_rngs(int(make_rng(seed, "plugins").integers(2**31)))
    env_factory = build_env_factory(condition.env, seed)
    with ExitStack() as on_failure:
        env = env_factory.make_env()
        on_failure.callback(env.close)  # the next run in this process may need a device that the environment holds
        spaces = Spaces.from_env(env)
        build_group = partial(build_agent_group, spaces=spaces, seed=seed, placement=placement)
        if condition.dataset:
            training_env, group = build_offline_training(condition, env, env_factory.outcome_keys, build_group)
        else:
            training_env, group = env, build_group(condition)
        for agent in group.agents:
            if pretrained_weights and agent.name in pretrained_weights:
                agent.load_pretrained_weights(pretrained_weights[agent.name])
        if isinstance(env, MultiAgentEnv) and condition.is_joint:
            env.should_read_state = build_team_layout(condition, spaces).has_env_state
        sample_size = max(1, min(MAX_SAMPLED_OBSERVATIONS, MAX_SAMPLED_FLOATS // spaces.obs_shape[0]))
        progress = Progress(condition.agent_names, condition.train, learners_per_agent=len(group.agents[0].learners))
        trainer = Trainer(
            env=training_env,
            group=group,
            progress=progress,
            budget=condition.train,
            evaluator=_build_evaluator(config, spaces, group, env_factory, env),
            stop_criterion=create_component("solved", condition.solved) if condition.solved else None,
            observation_sampler=(
                None
                if spaces.has_images or spaces.agents
                else ObservationSampler(sample_size, make_rng(seed, "visited"))
            ),
            determinism_check=env_factory.build_monitor(env),
            reset_rng=make_rng(seed, "resets"),
            metrics=MetricCollector(group.agents, progress),
        )
        if config.execution.diagnostics:
            monitors, interval = _build_monitors(condition, spaces, group), config.execution.diagnostics_every_steps
            trainer.diagnostics = Diagnostics(monitors, interval, progress, trainer.evaluator, trainer.metrics)
            trainer.step_observers.append(trainer.diagnostics)
        if condition.callback:
            handles = {
                agent.name: AgentHandle(agent, group, own_spaces, make_rng(seed, "callback batches", agent.index))
                for agent, own_spaces in zip(group.agents, list_input_spaces(condition, spaces), strict=True)
            }
            context = CallbackContext(progress, handles, make_rng(seed, "callback"), trainer.metrics.log_metric)
            trainer.callback_runner = CallbackRunner(create_component("callback", condition.callback), context)
        if plugins:
            trainer.plugins = PluginState(trainer, user_code)
        if placement.use_cuda_graphs and not (plugins and trainer.plugins.find_stateful_plugins()):
            for learner in (
                learner for agent in {*group.agents, *group.trainable_agents} for learner in agent.learners
            ):
                if isinstance(learner, PluginLearner):
                    learner.allow_plugin_graphs()
        on_failure.pop_all()
    return trainer
