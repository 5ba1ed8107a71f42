"""The factory of `env=pettingzoo`."""

import pkgutil
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from gymnasium.envs.registration import EnvSpec

from grouplearn.envs.adapter.validation import InvalidEnvError, validate_boolean_arguments
from grouplearn.envs.checks.determinism import NONDETERMINISTIC_HINT
from grouplearn.envs.gym_factory import UserEnvFactory, resolve_wrappers
from grouplearn.envs.multi_agent.team_env import TeamEnv
from grouplearn.settings import PositiveInt
from grouplearn.utils.errors import UsageError, build_unknown_name_error
from grouplearn.utils.extras import require_module

TURN_BASED_MESSAGE = (
    "env.id={env_id} is an AEC environment, in which agents act in turn, and env=pettingzoo needs a ParallelEnv. If "
    "its agents act once per cycle, set env.id to a function that returns pettingzoo.utils.aec_to_parallel(env). For a "
    "turn-based game, return pettingzoo.utils.turn_based_aec_to_parallel(env)."
)


@dataclass
class PettingZooEnvFactory(UserEnvFactory):
    """A PettingZoo parallel environment, in which all agents act at each step."""

    id: str
    """The import path of a module with a parallel_env function, as in mpe2.simple_spread_v4, or of a class or function.
    Or an id in PettingZoo's registry, as in sisl/pursuit-v6."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the environment, as in env.kwargs.N=3."""
    wrappers: tuple[dict[str, Any], ...] = ()
    """The PettingZoo wrappers to apply, innermost first, each as {_target_: import path, argument: value}."""
    max_steps: PositiveInt | None = None
    """The maximum episode length. null: the environment's own."""
    nondeterministic: bool = False
    """Accept an environment whose episodes do not follow from their seeds. Its runs are then not reproducible."""

    def build_adapter(self, render_kwargs: dict[str, str], on_failure: ExitStack) -> TeamEnv:
        """Create the environment with `render_kwargs`, register its `close` with `on_failure`, and wrap it."""
        constructor = self._resolve_constructor()
        from pettingzoo import AECEnv, ParallelEnv

        from grouplearn.envs.multi_agent.wrappers import ReturnRecorder

        validate_boolean_arguments(constructor, self.kwargs, "env.kwargs.")
        env = constructor(**self.kwargs | render_kwargs)
        if isinstance(env, AECEnv):
            raise UsageError(TURN_BASED_MESSAGE.format(env_id=self.id))
        if not isinstance(env, ParallelEnv):
            raise UsageError(f"env.id={self.id} must give a pettingzoo.ParallelEnv, not a {type(env).__qualname__}.")
        on_failure.callback(env.close)
        raw_returns = None
        if self.wrappers:
            env = ReturnRecorder(env)
            raw_returns = env.returns
        for wrapper, options in resolve_wrappers(self.wrappers):
            validate_boolean_arguments(wrapper, options, "env.wrappers: ")
            env = wrapper(env, **options)
        team_env = TeamEnv(env, self.max_steps, raw_returns)
        team_env.spec = EnvSpec("PettingZoo", nondeterministic=self.nondeterministic)
        return team_env

    def check_env(self) -> None:
        """Raise InvalidEnvError if equally seeded rollouts differ."""
        try:
            super().check_env()
        except InvalidEnvError as error:
            hint = "If this is intended, set env.nondeterministic=true. Its runs will not be reproducible."
            raise type(error)(str(error).replace(NONDETERMINISTIC_HINT, hint)) from None

    def find_modules(self) -> list[str]:
        """Import the modules of the environment and its wrappers, and return their names."""
        constructors = [self._resolve_constructor(), *(wrapper for wrapper, _ in resolve_wrappers(self.wrappers))]
        return ["pettingzoo", *(constructor.__module__ for constructor in constructors)]

    def _resolve_constructor(self) -> Callable[..., Any]:
        require_module("pettingzoo")
        if self.id.startswith(("mpe2.", "mpe/")):
            require_module("mpe2")
            import_module("mpe2")  # it registers its environments
        if "/" in self.id:
            return self._resolve_registered_id()
        if self.id.startswith("mpe2."):
            task_names = [module.name for module in pkgutil.iter_modules(import_module("mpe2").__path__)]
            if (name := re.split("[.:]", self.id)[1]) not in task_names:
                raise build_unknown_name_error("mpe2 task", name, filter(re.compile(r".*_v\d+").fullmatch, task_names))
        try:
            target = pkgutil.resolve_name(self.id)
        except (ModuleNotFoundError, AttributeError, ValueError) as error:
            raise UsageError(
                f"env.id={self.id} cannot be imported ({error}). It must be an import path, such as "
                "mpe2.simple_spread_v4, of an installed package or of a module in --config-dir."
            ) from None
        if not isinstance(target, ModuleType):
            return target
        if not hasattr(target, "parallel_env"):
            is_turn_based = hasattr(target, "env")
            missing = f"env.id={self.id} is a module without a parallel_env function. Name a class or function in it."
            raise UsageError(TURN_BASED_MESSAGE.format(env_id=self.id) if is_turn_based else missing)
        return target.parallel_env

    def _resolve_registered_id(self) -> Callable[..., Any]:
        import pettingzoo
        from pettingzoo.env_registry.exceptions import NameNotFound

        try:
            entry_point = pettingzoo.spec("parallel", self.id).entry_point
        except NameNotFound:
            pettingzoo.spec("aec", self.id)  # raises if this registry lacks it too
            raise UsageError(TURN_BASED_MESSAGE.format(env_id=self.id)) from None
        constructor = partial(pettingzoo.make, "parallel", self.id)
        constructor.__module__ = (
            entry_point.partition(":")[0] if isinstance(entry_point, str) else entry_point.__module__
        )
        return constructor
