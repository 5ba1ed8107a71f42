"""The interface between environments and training: factories, monitors and space descriptions."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol, runtime_checkable

import gymnasium as gym

Env = gym.Env[Any, Any]

UNWRAPPED_RETURN_KEY = "own_return"
"""The `info` key of the episode return so far, before any wrapper or clipping changed the rewards."""
AGENT_RETURNS_KEY = "agent_returns"
"""With simultaneous agents, the `info` key of the list of each agent's unwrapped return so far."""
TD_TERMINAL_KEY = "td_terminal"
"""An `info` key. If true, the TD target does not bootstrap from this step, although the episode continues."""


class EnvMonitor(Protocol):
    """Checks periodically during a run that an environment is still deterministic."""

    @property
    def has_seen_mask(self) -> bool:
        """Whether the environment has returned an action mask during this run."""

    def check_if_due(self, episode: int) -> None:
        """Call `check_determinism` if a check is due at the episode index `episode`."""

    def check_determinism(self) -> None:
        """Raise a UsageError if the same seeds and actions no longer give the same episodes."""


@runtime_checkable
class MaskEnforcingEnv(Protocol):
    """An environment that declares the capability flag `enforces_action_mask`. Without it, the flag is false."""

    enforces_action_mask: bool
    """Whether the action mask restricts greedy actions and TD targets, in addition to random actions."""


@runtime_checkable
class MultiAgentEnv(Protocol):
    """An environment in which several agents act at each step."""

    should_read_state: bool
    """Whether each observation includes the global state, which only a mixer's networks need."""

    def describe_spaces(self) -> "Spaces":
        """Return the spaces of all agents."""


class EnvFactory:
    """Holds an environment's options and creates instances of it.

    Observations of those instances are float32 vectors or channels-first uint8 images.
    """

    outcome_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of an episode's last `info` whose values are logged."""
    distributions: ClassVar[tuple[str, ...]] = ()
    """The installed distributions, besides Gymnasium, whose versions are included in a run's fingerprint."""
    seed = 0
    """The run's seed, for an environment that samples random values during construction."""
    should_isolate_rngs = False
    """Whether the environment must preserve the caller's global RNG states. This slows each step."""
    rescale = False
    """Whether bounded observation elements are mapped to [−1, 1]. It is an option of env=gym only."""

    def make_env(self, evaluation: bool = False, render_mode: str | None = None) -> Env:
        """Create an environment with Gymnasium's `render_mode`, for evaluation if `evaluation` is true."""
        raise NotImplementedError

    def get_evaluation_env(self, training_env: Env) -> Env:
        """Return the environment for evaluation episodes: a new instance, or `training_env` if it must be shared."""
        return self.make_env(evaluation=True)

    def inspect_spaces(self) -> "Spaces | None":
        """Return the spaces that select config defaults, or None for one agent with a Discrete action space."""
        return None

    def check_env(self) -> None:
        """Raise a UsageError if the environment is invalid or nondeterministic."""

    def check_hash_order(self) -> None:
        """Raise a UsageError if episodes depend on PYTHONHASHSEED.

        Call `check_env` first. This check is separate because it is slow, and only a command that has runs to train
        needs it.
        """

    def build_monitor(self, env: Env) -> EnvMonitor | None:
        """Return a monitor that checks `env` during a run, or None if it needs none."""
        return None

    def find_modules(self) -> list[str]:
        """Return the names of modules that affect the environment, in addition to those that define its classes."""
        return []


@dataclass(frozen=True)
class ActionBounds:
    """The bounds of a continuous action space.

    Learners and replay buffers see each action component scaled to [−1, 1].
    """

    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]  # flattened
    high: tuple[float, ...]


@dataclass(frozen=True)
class Spaces:
    """Describes an environment's observation and action spaces. The field names are keys of `run.json`."""

    obs_shape: tuple[int, ...]
    actions: int
    """The number of discrete actions, which are indexed from 0, or the dimension of a continuous action. For a
    MultiDiscrete action it is the sum of `action_sizes`."""
    stack: int = 1
    """The number of stacked frames in an image observation."""
    masked: bool = False
    """Whether the action mask restricts greedy actions and TD targets, in addition to random actions."""
    bounds: ActionBounds | None = None
    """The bounds of continuous actions, or None for discrete actions."""
    action_sizes: tuple[int, ...] = ()
    """The number of values in each dimension of a MultiDiscrete action. Empty for any other action."""
    agents: dict[str, "Spaces"] = field(default_factory=dict, hash=False)
    """The spaces of each simultaneous agent, by name. The fields above are then those of the first agent."""
    state_size: int = 0
    """The size of the global state of simultaneous agents, or 0 if the environment has no state vector."""

    @classmethod
    def from_agents(cls, agents: dict[str, "Spaces"], state_size: int) -> "Spaces":
        """Return the spaces of the simultaneous `agents`, whose global state has `state_size` elements."""
        return replace(next(iter(agents.values())), agents=agents, state_size=state_size)

    @classmethod
    def from_env(cls, env: Env) -> "Spaces":
        """Return the description of the spaces of `env`, which an `EnvFactory` created."""
        if isinstance(env, MultiAgentEnv):
            return env.describe_spaces()
        stack_size = env.get_wrapper_attr("stack_size") if env.has_wrapper_attr("stack_size") else 1
        obs_shape = tuple(map(int, env.observation_space.shape or ()))
        action_space = env.action_space
        if isinstance(action_space, gym.spaces.Box):
            low, high = (tuple(bound.ravel().tolist()) for bound in (action_space.low, action_space.high))
            bounds = ActionBounds(action_space.shape, str(action_space.dtype), low, high)
            return cls(obs_shape, action_space.low.size, stack_size, bounds=bounds)
        is_masked = isinstance(env, MaskEnforcingEnv) and env.enforces_action_mask
        if isinstance(action_space, gym.spaces.MultiDiscrete):
            sizes = tuple(action_space.nvec.tolist())
            return cls(obs_shape, sum(sizes), stack_size, is_masked, action_sizes=sizes)
        assert isinstance(action_space, gym.spaces.Discrete)
        return cls(obs_shape, int(action_space.n), stack_size, is_masked)

    def list_agent_spaces(self, agent_count: int) -> list["Spaces"]:
        """Return the spaces of each of `agent_count` agents. Agents that take turns all have these."""
        return list(self.agents.values()) or [self] * agent_count

    @property
    def head_sizes(self) -> tuple[int, ...]:
        """The number of values in each dimension of a discrete action. A Discrete space has one dimension."""
        return self.action_sizes or (self.actions,)

    @property
    def counted_action_count(self) -> int:
        """The number of actions whose frequencies each episode's record has."""
        return 0 if self.is_continuous or self.agents else self.actions

    def format_description(self) -> str:
        """Return a description such as 'observations of shape (4,) and 2 discrete actions'."""
        if self.agents:
            return "; ".join(f"{name} with {spaces.format_description()}" for name, spaces in self.agents.items())
        stack = f" ({self.stack} stacked frames)" if self.stack > 1 else ""
        actions = f"{' × '.join(map(str, self.head_sizes))} discrete actions"
        if bounds := self.bounds:
            actions = f"{bounds.dtype} actions of shape {bounds.shape} from {list(bounds.low)} to {list(bounds.high)}"
        return f"observations of shape {self.obs_shape}{stack} and {actions}"

    @property
    def is_continuous(self) -> bool:
        """Whether actions are continuous."""
        return self.bounds is not None

    @property
    def has_images(self) -> bool:
        """Whether observations are images, of shape (channels, height, width)."""
        return len(self.obs_shape) == 3

    def compute_frame_capacity(self, transition_count: int) -> int:
        """Return the number of single-channel frames to allocate for `transition_count` transitions.

        The result includes a margin for the first observation of each episode.
        """
        return max(1, self.obs_shape[0] // self.stack) * (transition_count * 21 // 20 + 64)


class FastDiscrete(gym.spaces.Discrete[Any]):
    """A Discrete space with a fast `contains`.

    Gymnasium's environments validate each action, and the general check takes 40% of a CartPole step.
    """

    def __init__(self, n: int) -> None:
        super().__init__(n)
        self._n = n

    def contains(self, x: Any) -> bool:
        """Return whether `x` is a valid action."""
        return 0 <= x < self._n if type(x) is int else super().contains(x)
