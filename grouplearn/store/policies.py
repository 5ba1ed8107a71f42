"""Loads a saved agent as a policy that selects actions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from grouplearn.envs.adapter.actions import ACTION_MASK_KEY, validate_mask
from grouplearn.envs.base import Spaces
from grouplearn.learners.base import Learner
from grouplearn.learners.factory import DevicePlacement, build_learner
from grouplearn.learners.parameter_sharing import build_index_inputs
from grouplearn.plugins.registry import add_import_path, resolve_config_directory
from grouplearn.replay.batch import mask_of
from grouplearn.settings import DQN, SAC, TEAM_NAME, LearnerSettings
from grouplearn.state import Array
from grouplearn.store import layout
from grouplearn.store.stored_run import StoredRun
from grouplearn.store.team_policies import wrap_team_policy
from grouplearn.store.weights import build_agent_architectures, load_agent_weights, read_arrays
from grouplearn.training.agent import Action, Info, Policy
from grouplearn.training.group_factory import build_policies, build_policy
from grouplearn.training.simultaneous.policy import append_index_input
from grouplearn.utils.errors import UsageError, build_unknown_name_error
from grouplearn.utils.seeding import make_rng, preserve_global_rngs


def resolve_agent_name(run: StoredRun, agent: str | None) -> str:
    """Return `agent`, or the only agent of `run` if it is None. Raise UsageError if it is unknown or ambiguous."""
    agent_names = run.condition.agent_names
    if agent is None and len(agent_names) > 1:
        raise UsageError(f"This run has several agents. Name one of: {', '.join(agent_names)}.")
    if agent is not None and agent not in agent_names:
        raise build_unknown_name_error("agent", agent, agent_names)
    return agent or agent_names[0]


def allow_user_code(import_paths: list[str], trust_code: bool, config_dir: str | Path | None) -> None:
    """Add `config_dir` to the import path, so that `import_paths`, the user code that a run names, can be imported.

    Raise UsageError if there is any such code and `trust_code` is false.
    """
    if import_paths and not trust_code:
        raise UsageError(
            f"This run needs user code: {', '.join(import_paths)}. If you trust it, pass trust_code=True and "
            "config_dir (on the command line, --trust-code and --config-dir)."
        )
    add_import_path(resolve_config_directory(config_dir))


def restore_policy(
    run: StoredRun,
    agent: str,
    trust_code: bool = False,
    config_dir: str | Path | None = None,
    *,
    as_evaluated: bool = False,
    step: int | None = None,
) -> Policy:
    """Return the policy of `agent` in `run`, on the CPU. `trust_code`, `config_dir` and `step` are as in `load_policy`.

    The policy is greedy unless `as_evaluated` is true, in which case it uses the run's `eval.epsilon`. For simultaneous
    agents, "team" gives the policy of them all, and a name gives one that takes that agent's network input.
    """
    condition, spaces = run.condition, run.spaces
    if not as_evaluated:
        condition = replace(condition, eval=replace(condition.eval, epsilon=0.0))
    if spaces.agents and agent == TEAM_NAME:
        agent_learners = [_restore_learners(run, name, trust_code, config_dir, step) for name in spaces.agents]
        return build_policies(condition, agent_learners, spaces)[0]
    learners = _restore_learners(run, agent, trust_code, config_dir, step)
    return build_policy(condition, learners, spaces.agents.get(agent, spaces))


def _restore_learners(
    run: StoredRun, agent: str, trust_code: bool, config_dir: str | Path | None, step: int | None
) -> list[Learner]:
    """Return the learners of `agent` in `run`, for inference. The other arguments are as in `load_policy`."""
    settings, architectures = run.get_agent_settings(agent), build_agent_architectures(run, agent)
    is_actor, has_images = architectures[0].is_actor, len(architectures[0].obs_shape) > 1
    # Inference needs an algorithm's code only to reduce several outputs per action, and no memory for batches.
    if architectures[0].outputs_per_action == 1:
        settings = replace(settings, algorithm=SAC if is_actor else DQN)
    inference_settings = replace(settings, learner=LearnerSettings(batch_size=1, dueling=settings.learner.dueling))
    components = settings.network, settings.algorithm, run.condition.decision
    allow_user_code([spec.kind for spec in components if spec and spec.is_plugin], trust_code, config_dir)
    placement = DevicePlacement("torch" if is_actor and has_images else "compiled", "cpu")
    learners = []
    with preserve_global_rngs():  # building a plug-in network seeds torch's generator
        for architecture, weights in zip(architectures, load_agent_weights(run, agent, step), strict=True):
            learners.append(build_learner(inference_settings, architecture, make_rng(0, "unused"), placement))
            learners[-1].set_weights(weights)
    return learners


def load_policy(
    run_dir: str | Path,
    agent: str | None = None,
    *,
    step: int | None = None,
    trust_code: bool = False,
    config_dir: str | Path | None = None,
) -> Callable[..., Action]:
    """Load an agent's final greedy policy from a finished run.

    Args:
        run_dir: The run's directory, as in the `run_dir` column of `load_results`.
        agent: The agent's name. It may be omitted if the run has only one agent.
        step: The environment step of a snapshot (see `snapshot_every_steps`) to load instead of the final weights. The
            run need not have finished.
        trust_code: Whether to import the plug-in network or decision rule that the run names, which executes that code.
        config_dir: The directory from which plug-ins are imported.

    Returns:
        A function `policy(obs, info=None)` that returns the greedy action. `obs` and `info` are as the environment from
        `make_env` returns them. `info` is required if it contains the action mask. A CS-DQN decision rule may remember
        the previous action, so load such a policy again for each episode. For simultaneous agents and no `agent`, the
        arguments and the result are dicts by agent name, with an entry for each agent that is present.

    Raises:
        UsageError: `run_dir` is not an intact, finished run; `agent` is unknown, or omitted although the run has
            several; `step` has no snapshot;
            or the run needs a plug-in and `trust_code` is false. The returned function raises it if `obs` has
            the wrong shape or dtype, or if a required action mask is missing.
    """
    run = StoredRun.open(run_dir)
    spaces, condition = run.spaces, run.condition
    agent = TEAM_NAME if spaces.agents and agent in (None, TEAM_NAME) else resolve_agent_name(run, agent)
    if agent in spaces.agents and condition.communication:
        raise UsageError(f"{agent} acts on its teammates' messages. Omit the agent to load the whole team's policy.")
    policy = restore_policy(run, agent, trust_code, config_dir, step=step)
    policy.begin_episode(make_rng(run.metadata["seed"], "loaded"))
    needs_mask = run.result is not None and layout.SAW_MASK_KEY in read_arrays(run, layout.SAMPLES_FILE)
    if spaces.agents and agent == TEAM_NAME:
        validators = {name: partial(_validate_inputs, own, needs_mask) for name, own in spaces.agents.items()}
        return wrap_team_policy(policy, validators, {name: own.obs_shape for name, own in spaces.agents.items()})
    index_input = build_index_inputs(condition, spaces)[condition.agent_names.index(agent)]

    def select_greedy_action(obs: ArrayLike, info: Info | None = None) -> Action:
        obs, info = _validate_inputs(spaces.agents.get(agent, spaces), needs_mask, obs, info)
        return policy.select_action(append_index_input(obs, index_input), info)

    return select_greedy_action


def _validate_inputs(spaces: Spaces, needs_mask: bool, obs: ArrayLike, info: Info | None) -> tuple[Array, Info]:
    """Return `obs` and `info` as the policy of an agent with `spaces` takes them. `needs_mask` requires a mask."""
    mask = info[ACTION_MASK_KEY] if info and info.get(ACTION_MASK_KEY) is not None else mask_of(obs)
    if mask is not None and not spaces.is_continuous:
        info = {ACTION_MASK_KEY: validate_mask(mask, spaces.actions)}
    elif needs_mask and info is None:
        raise UsageError("This agent never learned the values of masked actions. Call it as policy(obs, info).")
    array = np.array(obs, order="C", dtype=None if spaces.has_images else np.float32)
    if array.shape != spaces.obs_shape or (spaces.has_images and array.dtype != np.uint8):
        raise UsageError(
            f"This policy takes observations as make_env gives them, of shape {spaces.obs_shape}, "
            f"not {array.dtype} {array.shape}."
        )
    return array, info or {}
