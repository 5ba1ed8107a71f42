"""The built-in metrics. docs/how-to/diagnostics.md defines them.

They are computed from copies of real updates' minibatches, TD errors and weights. Nothing here calls a plug-in or draws
a random number, so training is unchanged.
"""

import bisect
import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from grouplearn.learners.architecture import Architecture
from grouplearn.learners.base import Weights, select_network_weights
from grouplearn.learners.inference import run_forward_pass
from grouplearn.replay.batch import find_illegal_actions
from grouplearn.state import Array, State
from grouplearn.training.agent import Agent, LatestUpdate
from grouplearn.training.agent_handle import copy_observations
from grouplearn.training.evaluation import Evaluator
from grouplearn.training.metrics import MetricCollector
from grouplearn.training.progress import Progress
from grouplearn.training.records import EvaluationRecord

MAX_SAMPLED_UPDATES = 8  # per learner and interval
# The probe observations from each sampled update: as many as keep one forward pass within the multiply-add limit.
MIN_PROBE_ROWS, MAX_PROBE_ROWS, MAX_PROBE_MULTIPLY_ADDS = 4, 32, 200_000_000
DORMANT_THRESHOLD = 0.025  # τ of Sokar et al. 2023
NO_MASKS = np.zeros(0, bool)


class UpdateSample(NamedTuple):
    """A copy of what one update used and computed."""

    source_agents: Array
    td_errors: Array
    gradient_norm: float
    observations: Array  # some of the minibatch's, to probe networks with
    masks: Array  # the action mask of each of `observations`. It is empty without masks


@dataclass
class AgentMonitor:
    """The data about `agent` since the last measurement. `architecture` is None if only a plug-in can evaluate it."""

    agent: Agent
    architecture: Architecture | None
    list_latest_updates: Callable[[], list[LatestUpdate]]
    samples: list[list[UpdateSample]] = field(default_factory=list)  # by sampled update, then by learner
    previous_weights: list[Weights] = field(default_factory=list)  # by learner, before the interval's last update step
    overestimation: float | None = None

    def __post_init__(self) -> None:
        multiply_add_count = self.architecture.multiply_add_count if self.architecture else 1
        row_limit = MAX_PROBE_MULTIPLY_ADDS // (MAX_SAMPLED_UPDATES * multiply_add_count)
        row_count = min(max(row_limit, MIN_PROBE_ROWS), MAX_PROBE_ROWS)
        self._stride = math.ceil(self.agent.settings.learner.batch_size / row_count)

    def get_policy_weights(self) -> list[Weights]:
        """Return a copy of the weights of each learner's Q-network or actor."""
        weights = [learner.get_weights() for learner in self.agent.learners]
        is_actor = self.architecture and self.architecture.is_actor
        return [select_network_weights("actor", weights[0])] if is_actor else weights

    def sample_update(self) -> None:
        """Copy the data of each learner's latest update."""
        updates = self.list_latest_updates()
        if updates and len(updates[0].td_errors):  # a joint minibatch may have no step in which this agent acted
            self.samples.append(list(map(self._copy_update, updates)))

    def _copy_update(self, update: LatestUpdate) -> UpdateSample:
        # Strided, since a sampler may order its rows by source or by priority.
        start = len(self.samples) % min(self._stride, len(update.td_errors))
        batch, rows = update.batch, slice(start, None, self._stride) if self.architecture else slice(0)
        has_masks = batch.next_mask.size > 0  # a row has the mask of next_obs only
        return UpdateSample(
            batch.source_agent.copy(),
            update.td_errors.copy(),
            update.gradient_norm,
            copy_observations(batch, rows, is_next=has_masks),
            batch.next_mask[rows] != 0 if has_masks else NO_MASKS,
        )


def count_dormant_units(activations: Array) -> int:
    """Return the number of columns of `activations` whose mean magnitude is at most τ times that of all columns."""
    magnitudes = np.abs(activations).sum(0)
    return int(np.count_nonzero(magnitudes <= DORMANT_THRESHOLD / len(magnitudes) * magnitudes.sum()))


def _select_actions(architecture: Architecture, outputs: Array, masks: Array) -> Array:
    """Return the greedy action of each head for each row of `outputs`, among those that its row of `masks` allows."""
    if architecture.is_actor:
        return outputs
    if masks.size:
        outputs = np.where(find_illegal_actions(masks, architecture.head_sizes), -np.inf, outputs)
    return np.concatenate([head.argmax(1) for head in architecture.split_heads(outputs)])


def _compute_action_distance(first: Array, second: Array) -> float:
    """Return the fraction of differing discrete actions, or the mean absolute difference of continuous ones."""
    return np.count_nonzero(first != second) / len(first) if first.ndim == 1 else float(np.abs(first - second).mean())


class Diagnostics:
    """Logs the built-in metrics of the agents in `monitors` to `metrics`, at each multiple of `interval` steps.

    `progress` is that of the run, and `evaluator` measures the overestimation in its periodic evaluations.
    """

    def __init__(
        self,
        monitors: list[AgentMonitor],
        interval: int,
        progress: Progress,
        evaluator: Evaluator,
        metrics: MetricCollector,
    ) -> None:
        self._monitors, self._interval, self._progress = monitors, interval, progress
        self._evaluator, self._metrics = evaluator, metrics
        self._trainable_monitors = [monitor for monitor in monitors if not monitor.agent.settings.frozen]
        self._plan_interval(0)

    def _plan_interval(self, start_step: int) -> None:
        """Choose the steps after `start_step`, a multiple of the interval, at which to copy updates and weights."""
        self._end_step = start_step + self._interval
        self._monitors_to_sample: dict[int, list[AgentMonitor]] = defaultdict(list)
        self._monitors_to_copy: dict[int, list[AgentMonitor]] = defaultdict(list)
        for monitor in self._trainable_monitors:
            update_every = monitor.agent.settings.learner.update_every
            update_steps = range(self._end_step - self._end_step % update_every, start_step, -update_every)
            for step in update_steps[:: max(1, len(update_steps) // MAX_SAMPLED_UPDATES)][:MAX_SAMPLED_UPDATES]:
                self._monitors_to_sample[step].append(monitor)
            if update_steps and monitor.architecture:
                self._monitors_to_copy[update_steps[0] - 1].append(monitor)
        self._due_steps = sorted({self._end_step, *self._monitors_to_sample, *self._monitors_to_copy})
        self._request_biases()

    def _request_biases(self) -> None:
        """Have the next periodic evaluation measure the overestimation of each agent that has none in this interval."""
        self._evaluator.periodic_bias_agents = {
            monitor.agent.index for monitor in self._monitors if monitor.architecture and monitor.overestimation is None
        }

    def get_next_step(self) -> int:
        """Return the next value of `progress.steps` at which `observe_step` has work to do."""
        return self._due_steps[bisect.bisect(self._due_steps, self._progress.steps)]

    def observe_step(self) -> None:
        """Copy or measure what is due after the updates of the current step."""
        step = self._progress.steps
        for monitor in self._monitors_to_sample.get(step, ()):
            if self._progress.updates[monitor.agent.index]:  # after its warm-up, an agent never skips an update step
                monitor.sample_update()
        if step == self._end_step:
            self._log_metrics()
            self._plan_interval(step)
        for monitor in self._monitors_to_copy.get(step, ()):
            monitor.previous_weights = monitor.get_policy_weights()

    def observe_evaluations(self, evaluations: list[EvaluationRecord]) -> None:
        """Keep the mean overestimation bias of each of `evaluations`, which starts with one record per agent."""
        for monitor, record in zip(self._monitors, evaluations, strict=False):
            if record.overestimation_biases:
                monitor.overestimation = statistics.fmean(record.overestimation_biases)
        # One attempt per interval, so that truncated episodes, which give no value, do not add to the cost.
        self._evaluator.periodic_bias_agents = set()

    def _log_metrics(self) -> None:
        """Log each agent's metrics for the interval that ends now, and discard its data."""
        weights = [monitor.get_policy_weights() if monitor.architecture else [] for monitor in self._monitors]
        for monitor in self._monitors:
            values = self._measure_updates(monitor) if monitor.samples else {}
            if monitor.samples and monitor.architecture:
                with np.errstate(all="ignore"):  # a diverged run fails with a clearer message at its episode's end
                    values |= self._measure_networks(monitor, monitor.architecture, weights)
            if monitor.overestimation is not None:
                values["overestimation"] = monitor.overestimation
            for name, value in values.items():
                self._metrics.add_record(name, value, monitor.agent.name)
            monitor.samples, monitor.previous_weights, monitor.overestimation = [], [], None

    def _measure_updates(self, monitor: AgentMonitor) -> dict[str, float]:
        """Return the metrics of the minibatches, TD errors and gradients that `monitor` sampled."""
        samples, names = [sample for samples in monitor.samples for sample in samples], self._progress.agents
        # Bin 0 is for an unknown source, which is −1.
        bins = np.concatenate([sample.source_agents for sample in samples]).astype(np.int64) + 1
        td_errors = np.abs(np.concatenate([sample.td_errors for sample in samples]))
        counts = np.bincount(bins, minlength=len(names) + 1).tolist()
        totals = np.bincount(bins, td_errors, len(names) + 1).tolist()
        values = {f"batch_fraction/{name}": count / len(bins) for name, count in zip(names, counts[1:], strict=False)}
        for name, total, count in zip(["unknown", *names], totals, counts, strict=False):
            if count:
                values[f"td_error/{name}"] = total / count
        return values | {"gradient_norm": sum(sample.gradient_norm for sample in samples) / len(samples)}

    def _measure_networks(
        self, monitor: AgentMonitor, architecture: Architecture, weights: list[list[Weights]]
    ) -> dict[str, float]:
        """Return the metrics of the agent of `monitor` on its probe observations, as means over its learners.

        `architecture` is that agent's, and `weights` has those of each agent's learners.
        """
        values: dict[str, list[float]] = defaultdict(list)
        for index, samples in enumerate(zip(*monitor.samples, strict=True)):
            observations = np.concatenate([sample.observations for sample in samples])
            masks = np.concatenate([sample.masks for sample in samples])
            outputs, activations = run_forward_pass(architecture, weights[monitor.agent.index][index], observations)
            actions = _select_actions(architecture, outputs, masks)
            unit_count = sum(layer.shape[1] for layer in activations)
            values["dormant_fraction"].append(sum(map(count_dormant_units, activations)) / unit_count)
            if monitor.previous_weights:
                outputs = run_forward_pass(architecture, monitor.previous_weights[index], observations).outputs
                previous_actions = _select_actions(architecture, outputs, masks)
                values["policy_churn"].append(_compute_action_distance(actions, previous_actions))
            for other, other_weights in zip(self._monitors, weights, strict=True):
                if other is not monitor and other.architecture and architecture.has_same_spaces(other.architecture):
                    outputs = run_forward_pass(other.architecture, other_weights[index], observations).outputs
                    distance = _compute_action_distance(actions, _select_actions(other.architecture, outputs, masks))
                    if architecture.is_actor:
                        values[f"action_distance/{other.agent.name}"].append(distance)
                    else:
                        values[f"action_agreement/{other.agent.name}"].append(1 - distance)
        return {name: sum(learner_values) / len(learner_values) for name, learner_values in values.items()}

    def state(self) -> State:
        """Return the checkpoint state: the data of the current interval."""
        return {
            "start_step": self._end_step - self._interval,
            "bias_agents": sorted(self._evaluator.periodic_bias_agents),
            "agents": [
                [monitor.samples, monitor.previous_weights, monitor.overestimation] for monitor in self._monitors
            ],
        }

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`."""
        self._plan_interval(state["start_step"])
        self._evaluator.periodic_bias_agents = set(state["bias_agents"])
        for monitor, agent_state in zip(self._monitors, state["agents"], strict=True):
            updates, monitor.previous_weights, monitor.overestimation = agent_state
            monitor.samples = [[UpdateSample(*sample) for sample in samples] for samples in updates]
