"""Factories for users' environments: a registered one under `env=gym`, or an environment plug-in."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from grouplearn.envs.adapter.hooks import get_wrapper_chain
from grouplearn.envs.adapter.observations import is_image
from grouplearn.envs.adapter.scaling import has_box, rescale_observations
from grouplearn.envs.adapter.validation import validate_boolean_arguments
from grouplearn.envs.adapter.wrapper import EnvAdapter, IsolatedEnvAdapter
from grouplearn.envs.base import Env, EnvFactory, Spaces
from grouplearn.envs.checks.determinism import AdaptedEnv, DeterminismMonitor, check_env_determinism
from grouplearn.envs.checks.hash_order import check_hash_seeds, may_depend_on_hash_order
from grouplearn.settings import PositiveInt, declare_added_field
from grouplearn.utils.errors import UsageError
from grouplearn.utils.extras import require_module
from grouplearn.utils.seeding import use_global_seed

# (id prefix, module) for environment ids that are usually written without the module that registers them.
REGISTERING_MODULES = (
    ("ALE/", "ale_py"),
    ("MiniGrid-", "minigrid"),
    ("BabyAI-", "minigrid"),
    ("MinAtar/", "minatar"),
)
# (entry point prefix, module) for Gymnasium's environments that need an optional physics engine.
PHYSICS_ENGINES = (("gymnasium.envs.box2d", "Box2D"), ("gymnasium.envs.mujoco", "mujoco"))


class UserEnvFactory(EnvFactory):
    """Base class for users' environments, which are wrapped in an `EnvAdapter` and checked for determinism."""

    def make_env(self, evaluation: bool = False, render_mode: str | None = None) -> AdaptedEnv:
        """Create and warm up the environment, with the global RNGs seeded from `self.seed`.

        The warm-up is one reset and one step, which triggers lazy initialization. `render_mode` is passed to the
        environment only if it is set. `evaluation` has no effect.
        """
        with use_global_seed(0):  # import-time sampling must not depend on which run imports a module first
            self.find_modules()
        was_torch_imported = "torch" in sys.modules
        with use_global_seed(self.seed), ExitStack() as on_failure:
            env = self.build_adapter({"render_mode": render_mode} if render_mode else {}, on_failure)
            env.warm_up_env(self.seed)
            if was_torch_imported or "torch" not in sys.modules:
                on_failure.pop_all()
                return env
        # The environment imported torch after the global RNGs were seeded. Create it again with torch seeded too.
        return self.make_env(evaluation, render_mode)

    def build_adapter(self, render_kwargs: dict[str, str], on_failure: ExitStack) -> AdaptedEnv:
        """Return the adapter of what `make_wrapped_env` creates for `render_kwargs` and `on_failure`."""
        adapter_class = IsolatedEnvAdapter if self.should_isolate_rngs else EnvAdapter
        return adapter_class(self.make_wrapped_env(render_kwargs, on_failure))

    def get_evaluation_env(self, training_env: Env) -> Env:
        """Return `training_env`, because a second instance might have a different layout or fail to open."""
        return training_env

    def inspect_spaces(self) -> Spaces:
        """Create a temporary instance and return its spaces."""
        with use_global_seed(0), closing(self.make_env()) as env:
            return Spaces.from_env(env)

    def check_env(self) -> None:
        """Raise InvalidEnvError if equally seeded rollouts differ. Store their result for `check_hash_order`."""
        with use_global_seed(0):  # restores the caller's global RNG states on exit
            self._check_result = check_env_determinism(self.make_env)

    def check_hash_order(self) -> None:
        """Repeat `check_env` in subprocesses if the environment's code may depend on PYTHONHASHSEED."""
        if self._check_result and may_depend_on_hash_order([*self.find_modules(), *self._check_result.modules]):
            check_hash_seeds(self.make_env, self._check_result)

    def build_monitor(self, env: Env) -> DeterminismMonitor:
        """Return a monitor that runs the periodic determinism check on `env`."""
        assert isinstance(env, AdaptedEnv)
        return DeterminismMonitor(env)

    def make_wrapped_env(self, render_kwargs: dict[str, str], on_failure: ExitStack) -> Env:
        """Create the environment, with `render_kwargs` among its arguments, and apply the user's wrappers.

        Implementations must register its `close` with `on_failure` as soon as it exists.
        """
        raise NotImplementedError


@dataclass
class GymEnvFactory(UserEnvFactory):
    """Any Gymnasium environment whose action space is Discrete, MultiDiscrete, MultiBinary or a bounded Box."""

    id: str
    """The registered environment id. 'my_module:MyEnv-v0' imports my_module first."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the environment, as in env.kwargs.is_slippery=false."""
    wrappers: tuple[dict[str, Any], ...] = ()
    """The wrappers to apply, innermost first, each as {_target_: import path, argument: value}."""
    max_steps: PositiveInt | None = None
    """The maximum episode length. null: the registered limit. With no limit, a million-step episode fails the run."""
    rescale: bool = declare_added_field(False)
    """Map each bounded element of a Box observation to [−1, 1], also inside a Dict or Tuple. Images are unchanged."""

    def make_wrapped_env(self, render_kwargs: dict[str, str], on_failure: ExitStack) -> Env:
        """Call `gym.make` with `render_kwargs`, then apply the wrappers, observation rescaling and the time limit.

        The environment's `close` is registered with `on_failure`.
        """
        spec = self._resolve_spec()
        validate_boolean_arguments(_resolve_entry_point(spec), self.kwargs, "env.kwargs.")
        if "max_episode_steps" in self.kwargs:
            max_steps = self.kwargs["max_episode_steps"]
            raise UsageError(f"env.kwargs.max_episode_steps is not supported. Set env.max_steps={max_steps} instead.")
        max_episode_steps = -1 if self.max_steps else None  # -1 disables the registered TimeLimit
        arguments: dict[str, Any] = self.kwargs | render_kwargs | {"disable_env_checker": True}
        env = gym.make(spec, max_episode_steps=max_episode_steps, **arguments)
        on_failure.callback(env.close)
        if spec.namespace == "MinAtar":
            env = _ResetStickyAction(env)
        if self.max_steps and self.wrappers:
            env = _UnenforcedTimeLimit(env, self.max_steps)
        for wrapper, options in resolve_wrappers(self.wrappers):
            validate_boolean_arguments(wrapper, options, "env.wrappers: ")
            env = wrapper(env, **options)
        if self.rescale and has_box(env.observation_space) and not is_image(get_wrapper_chain(env)):
            env = rescale_observations(env)
        return gym.wrappers.TimeLimit(env, self.max_steps) if self.max_steps else env

    def find_modules(self) -> list[str]:
        """Import the modules of the environment's id prefix, entry point and wrappers, and return their names."""
        constructors = [
            _resolve_entry_point(self._resolve_spec()),
            *(wrapper for wrapper, _ in resolve_wrappers(self.wrappers)),
        ]
        modules = [constructor.__module__ for constructor in constructors]
        registering_module = self.id.rpartition(":")[0]
        return [registering_module, *modules] if registering_module else modules

    def _resolve_spec(self) -> EnvSpec:
        """Return the registry entry for `self.id`. An id without a version selects the latest version."""
        module, _, env_id = self.id.rpartition(":")
        if module:
            _import_env_module(module)
        if env_id not in gym.registry:
            _register_env_family(env_id)
        namespace, name, version = parse_env_id(env_id)
        if version is None:
            version = find_highest_version(namespace, name)
        try:
            return gym.spec(get_env_id(namespace, name, version))
        except (gym.error.NameNotFound, gym.error.NamespaceNotFound) as error:
            suggestion = "".join(str(error).partition(" Did you mean")[1:])
            hint = "" if module else f" If a module registers it, set env.id=the_module:{env_id}"
            raise UsageError(f"No environment is registered as {env_id}.{suggestion}{hint}") from None


@dataclass
class PluginEnvFactory(UserEnvFactory):
    """An environment plug-in: `constructor` is a user's class or function, which is called with `options`."""

    constructor: Callable[..., Env]
    options: dict[str, Any]

    def make_wrapped_env(self, render_kwargs: dict[str, str], on_failure: ExitStack) -> Env:
        """Call the constructor with the options and `render_kwargs`, and register `close` with `on_failure`.

        The option `max_steps` adds a TimeLimit, unless the constructor has a parameter of that name.
        """
        options, max_steps = dict(self.options), None
        parameters = inspect.signature(self.constructor).parameters
        if "max_steps" not in parameters:
            accepts_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            max_steps = options.get("max_steps") if accepts_kwargs else options.pop("max_steps", None)
        if max_steps is not None and not (isinstance(max_steps, int | float) and max_steps >= 1):
            raise UsageError(f"env.max_steps={max_steps} is invalid. It must be a number of steps, 1 or more.")
        env = self.constructor(**options | render_kwargs)
        if not isinstance(env, gym.Env):
            remedy = " For a PettingZoo environment, set env=pettingzoo and env.id." * hasattr(env, "possible_agents")
            raise UsageError(
                f"env._target_ must return a gymnasium.Env, but it returned a {type(env).__qualname__}.{remedy}"
            )
        on_failure.callback(env.close)
        return gym.wrappers.TimeLimit(env, int(max_steps)) if max_steps else env


def resolve_wrappers(specs: Sequence[dict[str, Any]]) -> list[tuple[Callable[..., Any], dict[str, Any]]]:
    """Return the constructor and the keyword arguments of each wrapper in `specs`, the value of `env.wrappers`."""
    wrappers = []
    for spec in specs:
        options = dict(spec)
        if "_target_" not in options:
            raise UsageError(f"env.wrappers: {spec} has no _target_. Set it to the wrapper's import path.")
        wrappers.append((pkgutil.resolve_name(options.pop("_target_")), options))
    return wrappers


def _resolve_entry_point(spec: EnvSpec) -> Callable[..., Env]:
    assert spec.entry_point is not None
    for prefix, module in PHYSICS_ENGINES:
        if str(spec.entry_point).startswith(prefix):
            require_module(module)
    return pkgutil.resolve_name(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point


def _import_env_module(module: str) -> None:
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:  # the module exists, but one of its imports is missing
            raise
        raise UsageError(
            f"env.id: cannot find the module {module}. Install it, or pass its directory as --config-dir."
        ) from None


def _register_env_family(env_id: str) -> None:
    """Import the package that registers `env_id`, if its prefix is in `REGISTERING_MODULES`."""
    for prefix, module in REGISTERING_MODULES:
        if env_id.startswith(prefix):
            require_module(module)
            import_module(module)
    if env_id.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gym.registry:
        import_module("minatar.gym").register_envs()


class _UnenforcedTimeLimit(gym.wrappers.TimeLimit[Any, Any]):
    """Exposes the time limit to the user's wrappers, but truncates no episode.

    `env.max_steps` counts the agent's steps, so the TimeLimit that enforces it is outside all wrappers.
    """

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        return self.env.step(action)


class _ResetStickyAction(gym.Wrapper[Any, Any, Any, Any]):
    """Clears MinAtar's sticky action on reset, so that the seed alone determines an episode."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.get_wrapper_attr("game").last_action = 0
        return self.env.reset(**kwargs)
