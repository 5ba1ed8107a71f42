"""The typed settings of a run. `--help` and docs/options.md show the docstring under each field.

The defaults here belong to no protocol. conf/setup/ has the values for each environment and protocol.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Interval, MinLen

PositiveInt = Annotated[int, Ge(1)]
NonNegativeInt = Annotated[int, Ge(0)]
PositiveFloat = Annotated[float, Gt(0)]
Fraction = Annotated[float, Interval(ge=0, le=1)]
DecayRate = Annotated[float, Interval(ge=0, lt=1)]


def declare_added_field[T](default: T) -> T:
    """Return a dataclass field that condition ids omit while it equals `default`.

    Use it for a new setting, with the `default` that keeps the earlier behavior, so that existing ids do not change.
    """
    return field(default=default, metadata={"added": True})


def declare_unhashed_field[T](default: T) -> T:
    """Return a dataclass field, with `default`, that condition ids always omit.

    Use it for a setting that changes how results are computed, but leaves them bit-identical.
    """
    return field(default=default, metadata={"same_results": True})


@dataclass(frozen=True)
class ComponentSpec:
    """The description of a swappable component, such as a selector.

    `kind` is a built-in type name or a plug-in's import path, and `options` are its keyword arguments.
    """

    kind: str
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_plugin(self) -> bool:
        """Whether `kind` is an import path."""
        return "." in self.kind


DQN, SAC = ComponentSpec("dqn"), ComponentSpec("sac")
TEAM_NAME = "team"  # of a voting ensemble, and of all simultaneous agents together
SharingGroups = Literal["all", "equal_spaces"]


@dataclass(frozen=True)
class Roster:
    """The network size and name of each agent in a run (config section `roster`)."""

    widths: Annotated[tuple[PositiveInt | Annotated[tuple[PositiveInt, ...], MinLen(1)], ...], MinLen(1)] = (64,)
    """One entry per agent: the width of its hidden layers, or a list with the width of each hidden layer."""
    depth: Annotated[int, Interval(ge=1, le=100)] = 2
    """Number of hidden layers of an agent whose entry in roster.widths is a single width."""
    channels: tuple[Annotated[tuple[PositiveInt, ...], MinLen(1)], ...] = ()
    """Each agent's convolution channels per layer, for image observations. Empty: chosen from the image size."""
    names: tuple[str, ...] = ()
    """Each agent's name. Empty: named after its width, such as a64 or a16."""

    @property
    def hidden_sizes(self) -> list[tuple[int, ...]]:
        """The widths of each agent's hidden layers."""
        return [(width,) * self.depth if isinstance(width, int) else width for width in self.widths]

    @property
    def base_names(self) -> list[str]:
        """The agents' names, without the suffix that distinguishes duplicates."""
        default_names = [
            "a" + "x".join(map(str, sizes[:1] if len(set(sizes)) == 1 else sizes)) for sizes in self.hidden_sizes
        ]
        return list(self.names) or default_names


@dataclass(frozen=True)
class LearnerSettings:
    """Hyperparameters of the gradient update and the target network (config section `learner`)."""

    lr: PositiveFloat = 1e-3
    """Learning rate."""
    gamma: Fraction = 0.99
    """Discount factor."""
    batch_size: PositiveInt = 32
    """Number of transitions in each agent's minibatch."""
    double: bool = False
    """Use Double DQN: the online network selects the next action and the target network evaluates it."""
    loss: Literal["squared", "huber"] = "squared"
    """Loss function applied to the TD error."""
    optimizer: Literal["adam", "rmsprop", "centered_rmsprop"] = "adam"
    """Optimizer, as defined by torch.optim."""
    beta1: DecayRate = 0.9
    """Adam's decay rate for the moving average of the gradient."""
    beta2: DecayRate = 0.999
    """Adam's decay rate for the moving average of the squared gradient."""
    alpha: DecayRate = 0.99
    """RMSprop's smoothing constant: the decay rate for the moving average of the squared gradient."""
    eps: PositiveFloat = 1e-8
    """Term added to the optimizer's denominator, for numerical stability."""
    target: Literal["episodes", "steps", "polyak", "none"] = "episodes"
    """Target network update. episodes, steps: a hard update every learner.target_every episodes or steps. polyak: a
    Polyak update after each gradient update. none: no target network."""
    target_every: PositiveInt = 1
    """Number of episodes or environment steps between hard updates of the target network."""
    tau: Annotated[float, Interval(gt=0, le=1)] = 1e-3
    """Polyak coefficient: the weight of the online network in each target update."""
    update_every: PositiveInt = 1
    """Number of environment steps between updates (train_freq in Stable-Baselines3)."""
    updates_per_step: PositiveInt = 1
    """Number of gradient updates per agent each time it updates (gradient_steps in Stable-Baselines3)."""
    n_step: PositiveInt = declare_added_field(1)
    """Number of rewards in each n-step TD target."""
    dueling: bool = declare_added_field(False)
    """Use a dueling head: the last layer outputs a state value and advantages, and Q = V + A - mean(A)."""
    clip_norm: PositiveFloat | None = declare_added_field(None)
    """Maximum gradient norm. A larger gradient is scaled down to it. null: no clipping."""


@dataclass(frozen=True)
class ReplaySettings:
    """Hyperparameters of the replay buffer and its sampler (config section `replay`)."""

    capacity: PositiveInt = 10_000
    """Maximum number of transitions in a replay buffer (buffer_size in Stable-Baselines3)."""
    warmup: PositiveInt = 1
    """Number of transitions that an agent's replay buffer must hold before its updates start."""
    prioritized: bool = declare_added_field(False)
    """Use prioritized replay, which samples by TD error. Each agent has its own priorities."""
    alpha: Fraction = declare_added_field(0.6)
    """Priority exponent of prioritized replay."""
    beta: Fraction = declare_added_field(0.4)
    """Initial importance-sampling exponent of prioritized replay. It is annealed linearly to 1."""
    beta_steps: PositiveInt | None = declare_added_field(None)
    """Environment step at which beta reaches 1. Annealing starts at the first update. null: the end of the budget, so
    the run cannot be extended to a larger one."""


@dataclass(frozen=True)
class Budget:
    """The limits that end training (config section `train`)."""

    episodes: PositiveInt | None = 100
    """Budget in training episodes. null: no limit."""
    max_steps: PositiveInt | None = None
    """Budget in environment steps. It truncates the last episode. The run ends at the first budget that it reaches."""
    max_updates: PositiveInt | None = declare_added_field(None)
    """Budget in gradient updates, summed over all agents. The run ends after the step that reaches it."""
    stop_when_solved: bool = True
    """End the run early when the `solved` criterion, if there is one, is met."""


@dataclass(frozen=True)
class EvaluationSettings:
    """Settings of the final and periodic evaluations (config section `eval`)."""

    episodes: PositiveInt = 10
    """Number of greedy evaluation episodes per agent after training. Their mean is the agent's score."""
    every: NonNegativeInt | None = None
    """Number of training episodes between periodic evaluations, in which each agent runs one greedy episode. 0: never.
    null: 10, or never if eval.every_steps is set."""
    every_steps: NonNegativeInt = declare_added_field(0)
    """Run a periodic evaluation at the first episode end after each multiple of this many steps. 0: never."""
    measure: Literal["return", "length"] = "return"
    """Quantity that the score averages: episode return or episode length."""
    epsilon: Fraction = declare_added_field(0.0)
    """Probability of a random discrete action during evaluation. It keeps a greedy policy from getting stuck."""
    env_overrides: tuple[dict[str, Any], ...] = declare_added_field(())
    """Variants of the environment for the final evaluation, each as `env` options, as in [{level:2-1},{level:4-1}]."""


@dataclass(frozen=True)
class SavedAgent:
    """A reference to a pretrained agent in one finished run, or in each finished run of one condition."""

    condition_id: str
    agent: str
    seed: int | None  # None: each seed starts from the run that has the same seed
    path: str = declare_unhashed_field("")

    def __str__(self) -> str:
        return (
            f"{self.condition_id}:{self.agent}"
            if self.seed is None
            else f"{self.condition_id}-seed{self.seed}:{self.agent}"
        )


@dataclass(frozen=True)
class SavedWeights:
    """The exact pretrained weights that one run's agent starts from. The fields are stored in `run.json`."""

    run_dir: str
    agent: str
    digest: str  # hash of the source run's weights file
    fingerprint: str  # code fingerprint of the source run
    env_steps: int  # environment steps of the source run
    updates: int  # gradient updates of `agent` in the source run


@dataclass(frozen=True)
class AgentSettings:
    """The settings that `agents.NAME.KEY` can override for one agent. `Roster` has its network size."""

    algorithm: ComponentSpec
    network: ComponentSpec
    epsilon: ComponentSpec
    learner: LearnerSettings
    replay: ReplaySettings
    weights: SavedAgent | None = None
    """Initialize from a pretrained agent: PATH or PATH:agent. PATH is a run directory, or a directory with the runs of
    one condition."""
    frozen: bool = False
    """Never update this agent. It still acts in its episodes, and the other agents learn from its transitions."""

    @property
    def has_custom_algorithm(self) -> bool:
        """Whether the algorithm is a plug-in, or a registered kind other than DQN and SAC."""
        return self.algorithm.kind not in (DQN.kind, SAC.kind)

    @property
    def has_custom_network(self) -> bool:
        """Whether the network is a plug-in, or a registered kind other than the standard one."""
        return self.network.kind != "standard"

    @property
    def needs_torch(self) -> bool:
        """Whether the agent has a custom algorithm or network, both of which are written in torch."""
        return self.has_custom_algorithm or self.has_custom_network


AGENT_SECTIONS = ("algorithm", "network", "epsilon", "learner", "replay")


@dataclass(frozen=True)
class Condition:
    """Everything that determines a run's results, except the seed and the code.

    Read an agent's settings from `agent_settings`. If the agents differ, the sections named in `AGENT_SECTIONS` are
    those of the first agent that is not frozen.
    """

    env: ComponentSpec
    roster: Roster
    network: ComponentSpec
    selector: ComponentSpec | None
    epsilon: ComponentSpec
    sharing: ComponentSpec
    decision: ComponentSpec | None
    solved: ComponentSpec | None
    learner: LearnerSettings
    replay: ReplaySettings
    train: Budget
    eval: EvaluationSettings
    algorithm: ComponentSpec = declare_added_field(DQN)
    per_agent: tuple[AgentSettings, ...] = declare_added_field(())  # empty if all agents have `common_settings`
    callback: ComponentSpec | None = declare_added_field(None)
    dataset: str | None = declare_added_field(None)  # the id of a Minari dataset, for offline training
    mixer: ComponentSpec | None = declare_added_field(None)
    communication: ComponentSpec | None = declare_added_field(None)
    parameter_sharing: bool = declare_added_field(False)
    sharing_groups: SharingGroups = declare_added_field("all")

    @property
    def is_simultaneous(self) -> bool:
        """Whether all agents act at each step, instead of taking turns by episode."""
        return self.env.kind == "pettingzoo"

    @property
    def is_joint(self) -> bool:
        """Whether one loss trains all simultaneous agents, or all voters."""
        return self.mixer is not None or self.communication is not None

    @property
    def scored_names(self) -> list[str]:
        """The names under which a run stores scores: its agents' and, if they are simultaneous, "team"."""
        return [*self.agent_names, TEAM_NAME] if self.is_simultaneous else self.agent_names

    @property
    def is_voting(self) -> bool:
        """Whether the agent is a CS-DQN voting ensemble. `decision` is None in every other condition."""
        return self.decision is not None

    @property
    def stops_when_solved(self) -> bool:
        """Whether the run has a `solved` criterion, and ends when it is met."""
        return self.solved is not None and self.train.stop_when_solved

    @property
    def agent_names(self) -> list[str]:
        """The agents' unique names. Duplicates get the suffixes _2, _3 and so on. A voting ensemble is named "team"."""
        if self.is_voting:
            return [TEAM_NAME]
        names, base_names = [], self.roster.base_names
        for index, base_name in enumerate(base_names):
            occurrence = base_names[: index + 1].count(base_name)
            names.append(base_name if occurrence == 1 else f"{base_name}_{occurrence}")
        return names

    @property
    def common_settings(self) -> AgentSettings:
        """The run-level sections, as the settings of one agent."""
        return AgentSettings(self.algorithm, self.network, self.epsilon, self.learner, self.replay)

    @property
    def agent_settings(self) -> tuple[AgentSettings, ...]:
        """Each agent's settings, in roster order."""
        return self.per_agent or (self.common_settings,) * len(self.roster.widths)

    @property
    def components(self) -> list[tuple[str, ComponentSpec]]:
        """The (config group, spec) pair of each distinct component that a run builds, including per-agent ones."""
        components: list[tuple[str, ComponentSpec]] = []
        for owner in (self, *self.per_agent):
            components += [
                pair for pair in vars(owner).items() if isinstance(pair[1], ComponentSpec) and pair not in components
            ]
        return components


@dataclass(frozen=True)
class TeamSettings:
    """The top-level keys for simultaneous agents. `Condition` stores their values."""

    parameter_sharing: bool = False
    """Simultaneous agents with equal spaces share one network, whose input includes the agent's index."""
    sharing_groups: SharingGroups = "all"
    """Which simultaneous agents share transitions. all: every agent, so their spaces must be equal. equal_spaces: each
    set of agents with equal spaces, separately."""


@dataclass(frozen=True)
class TrialSettings:
    """Settings of each trial of a tuning sweeper (config section `trial`)."""

    seeds: Annotated[int, Interval(ge=1, le=10_000)] = 10
    """Number of seeds that each trial of a tuning sweeper trains, starting at `seed`."""
    agent: str | None = None
    """Agent whose mean score is the trial's objective. Required if several agents take turns. For simultaneous
    agents, the default is team."""


@dataclass(frozen=True)
class ExecutionSettings:
    """Settings of how runs are executed. Condition ids include none of them."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Device to train on. auto: a GPU, if one is available and a step is estimated to be faster on it."""
    backend: Literal["auto", "compiled", "torch"] = "auto"
    """Learner implementation. auto: compiled (Numba) for the standard network on the CPU, otherwise torch."""
    workers: Annotated[int, Interval(ge=0, le=1024)] | None = None
    """Number of worker processes. null: as many as cores and memory allow. 0: train in this process, for debugging."""
    output_dir: Annotated[str, MinLen(1)] = "outputs"
    """Directory for runs and reports."""
    dry_run: bool = False
    """List the runs that would be trained, and write nothing."""
    checkpoint_seconds: Annotated[float, Ge(0)] | None = None
    """Seconds between checkpoints. null: 60, or 100 times the duration of the last checkpoint if that is longer."""
    keep_state: Literal["auto", True, False] = "auto"
    """Keep a finished run's final checkpoint, so that the run can be extended to a larger budget. auto: only if the run
    trained for at least a minute."""
    reuse: Literal["same", "any", "none"] = "same"
    """Which finished runs to reuse instead of retraining. same: those with the current code fingerprint. any: stale
    runs too. none: no runs."""
    cuda_graphs: bool = True
    """Replay GPU work from CUDA graphs. Plug-ins are included if they keep no state and can be captured."""
    tensorboard: bool = False
    """Also write TensorBoard logs to each run directory."""
    diagnostics: bool = False
    """Log the built-in metrics, such as TD error by source agent and gradient norm. Training is unchanged."""
    diagnostics_every_steps: PositiveInt = 1000
    """Steps between two measurements of the built-in metrics."""
    snapshot_every_steps: NonNegativeInt = 0
    """Steps between two snapshots of the weights, which load_policy and load_network open with `step`. 0: none."""
    config_dir: str | None = None
    """Directory of your config files and plug-ins. Set it with --config-dir."""
    expected_fingerprint: str | None = None
    """Raise an error if the code has a different fingerprint. The sweeper sets this for a launcher's jobs."""
    trial: TrialSettings = TrialSettings()


@dataclass(frozen=True)
class RunConfig:
    """The complete description of one run: a condition, a seed and the execution settings."""

    condition: Condition
    seed: int = 0
    protocol: str = "code"
    execution: ExecutionSettings = ExecutionSettings()
    overrides: tuple[str, ...] = field(default=(), compare=False)  # the overrides that produced `condition`
    saved_weights: dict[str, SavedWeights] = field(default_factory=dict)  # by the name of the agent that loads them
