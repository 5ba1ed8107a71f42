"""Plans budget extensions: a new run starts from the checkpoint of a *source run*, which has a smaller budget.

If a run with a smaller budget exists but cannot be extended, the plan says why. A run that differs only in
`eval.env_overrides` is a source run too, also at an equal budget, since its training is the same.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from grouplearn.config.identity import compute_condition_id
from grouplearn.settings import Budget, Condition, ExecutionSettings, RunConfig
from grouplearn.store import checkpoint, layout
from grouplearn.store.layout import RunResult
from grouplearn.store.load_warnings import format_name_list
from grouplearn.store.recording import lacks_recording
from grouplearn.store.run_index import classify_run_directory
from grouplearn.store.stored_run import StoredRun, count_total_updates
from grouplearn.sweep.fingerprint_matching import FingerprintMatcher
from grouplearn.sweep.planned_runs import PlannedCondition, build_mixed_fingerprint_path
from grouplearn.training.progress import TrainingCounters
from grouplearn.utils.errors import UsageError

# In each message, {} is replaced by the number of runs that it applies to.
EXTENDED_MESSAGE = "Runs ({}) extend those of a smaller budget, which are not modified."
SAME_BUDGET_MESSAGE = "Runs ({}) reuse the training of runs with other eval.env_overrides, which are not modified."
EXTENDED_FROM_STALE_MESSAGE = "reuse=any: runs ({}) extend stale runs of a smaller budget."
FROM_SCRATCH_PREFIX = "Runs ({}) train from scratch and do not extend the earlier run, because"
NO_FINAL_CHECKPOINT_MESSAGE = (
    f"{FROM_SCRATCH_PREFIX} it has no final checkpoint. With keep_state=true, even a run of under a minute keeps one."
)
STALE_SOURCE_MESSAGE = f"{FROM_SCRATCH_PREFIX} it was trained with different code or data. reuse=any would extend it."
MISSING_RECORDING_MESSAGE = f"{FROM_SCRATCH_PREFIX} it lacks the requested diagnostics or snapshots."
BETA_ANNEALING_MESSAGE = f"{FROM_SCRATCH_PREFIX} β is annealed over the budget. Set replay.beta_steps to a number."
BUDGET_DEPENDENT_MESSAGE = f"{FROM_SCRATCH_PREFIX} a plug-in reads progress.fraction_done, which depends on the budget."


class BudgetVariant(NamedTuple):
    """The runs of a stored condition that was requested with the same settings as another, except for the budget."""

    directories_by_seed: dict[int, list[Path]]
    changed_sections: list[str]  # the config sections whose settings changed with the budget
    has_same_budget: bool = False  # if true, only `eval.env_overrides` differs


class _StoredCondition(NamedTuple):
    condition: Condition
    condition_directories: list[Path]


class _StartingPoint(NamedTuple):
    """The source run that a new run extends, or the reason why it has none."""

    source_run: Path | None = None
    fraction_done: float = 0.0  # of the new run's budget
    from_scratch_reason: str = ""


class BudgetVariantIndex:
    """Finds the stored conditions that differ from a requested one in their budget.

    It searches only directories with the same label, which does not depend on the budget, and reads each at most once.
    """

    def __init__(self, directories_by_id: dict[str, list[Path]]) -> None:
        """Index `directories_by_id`, as `layout.list_condition_directories` returns it."""
        self._directories_by_label: dict[str, list[list[Path]]] = {}
        for directories in directories_by_id.values():
            self._directories_by_label.setdefault(_parse_directory_label(directories[0]), []).append(directories)
        self._get_index = functools.cache(self._build_index)

    def find_variants(self, config: RunConfig, condition_directory: Path) -> list[BudgetVariant]:
        """Return the budget variants of the condition of `config`, whose directory is `condition_directory`."""
        requested, index = config.condition, self._get_index(_parse_directory_label(condition_directory))
        variants = [
            BudgetVariant(
                layout.list_run_directories(stored.condition_directories), [], stored.condition.train == requested.train
            )
            for stored in index.get(_compute_id_without_budget(requested), [])
            if compute_condition_id(stored.condition) != compute_condition_id(requested)
        ]
        # Equal overrides give different settings only if a value is derived from the budget, or a file was edited.
        for stored in index.get(_strip_budget_overrides(config.overrides), []):
            sections = [
                name
                for name in vars(requested)
                if name != "train" and _is_section_different(name, requested, stored.condition)
            ]
            if sections and stored.condition.train != requested.train:
                variants.append(BudgetVariant(layout.list_run_directories(stored.condition_directories), sections))
        return variants

    def _build_index(self, label: str) -> dict[object, list[_StoredCondition]]:
        """Return the conditions with `label` under two keys each: the id and the overrides, both without the budget."""
        index: dict[object, list[_StoredCondition]] = {}
        for directories in self._directories_by_label.get(label, []):
            for path in (path for directory in directories for path in layout.list_subdirectories(directory)):
                try:
                    run = StoredRun.read(path, verify=False)
                    keys = (
                        _compute_id_without_budget(run.condition),
                        _strip_budget_overrides(run.metadata.get("overrides", [])),
                    )
                except UsageError:  # the run is corrupt, has not started, or has a component that this version lacks
                    continue
                for key in keys:
                    index.setdefault(key, []).append(_StoredCondition(run.condition, directories))
                break
        return index


def _parse_directory_label(condition_directory: Path) -> str:
    return condition_directory.name.rpartition("-")[0]


def _compute_id_without_budget(condition: Condition) -> str:
    return compute_condition_id(replace(condition, train=Budget(), eval=replace(condition.eval, env_overrides=())))


def _strip_budget_overrides(overrides: Sequence[str]) -> frozenset[str]:
    """Return `overrides` without those of the budget, the seed and the execution settings."""
    ignored_keys = {"train", "seed", *vars(ExecutionSettings())}
    return frozenset(override for override in overrides if re.split("[.=]", override)[0] not in ignored_keys)


def _is_section_different(section: str, requested: Condition, stored: Condition) -> bool:
    """Return whether `requested` and `stored` differ in `section`.

    It compares ids, because a stored condition has lists for tuples, and lacks the options that affect no result.
    """
    with_stored_section = replace(requested, **{section: getattr(stored, section)})
    return compute_condition_id(with_stored_section) != compute_condition_id(requested)


def plan_budget_extensions(condition: PlannedCondition, variant_index: BudgetVariantIndex) -> None:
    """Give each new or stale run of `condition` a source run from `variant_index`, or the reason why none is usable."""
    untrained_runs = [run for run in condition.runs if run.status in ("new", "stale")]
    if not untrained_runs:
        return
    config, code = condition.config, condition.resources.code
    # Each variant needs its own matcher, because its current fingerprint depends on the data files that its runs read.
    variants = [
        (variant, FingerprintMatcher(config, code, variant.directories_by_seed))
        for variant in variant_index.find_variants(config, condition.condition_directory)
    ]
    same_budget_paths = {
        path
        for variant, _ in variants
        if variant.has_same_budget
        for paths in variant.directories_by_seed.values()
        for path in paths
    }
    for run in untrained_runs:
        job, rejection_reasons, equivalent_paths = run.job, {}, set()
        for variant, matcher in variants:
            for path in variant.directories_by_seed.get(job.config.seed, []):
                if matcher.is_equivalent(path, job.config):
                    equivalent_paths.add(path)
                if variant.changed_sections:
                    names = format_name_list(variant.changed_sections)
                    rejection_reasons[path] = f"{FROM_SCRATCH_PREFIX} the settings of {names} changed with the budget."
                elif lacks_recording(path, config.execution):
                    rejection_reasons[path] = MISSING_RECORDING_MESSAGE
                elif path in equivalent_paths or config.execution.reuse == "any":
                    rejection_reasons[path] = ""
                else:
                    rejection_reasons[path] = STALE_SOURCE_MESSAGE
        start = _select_starting_point(job.config, rejection_reasons)
        if not start.source_run:
            run.message = run.message or start.from_scratch_reason
            continue
        run.status, run.fraction_done, run.message = "extended", start.fraction_done, EXTENDED_MESSAGE
        run.job = replace(job, source_run=start.source_run)
        if start.source_run in same_budget_paths:
            run.message = SAME_BUDGET_MESSAGE
        if start.source_run not in equivalent_paths:
            run.job = replace(run.job, run_directory=build_mixed_fingerprint_path(start.source_run, job.run_directory))
            run.message = EXTENDED_FROM_STALE_MESSAGE


def _select_starting_point(config: RunConfig, rejection_reasons: dict[Path, str]) -> _StartingPoint:
    """Return the most advanced checkpoint that the run of `config` would also reach if it trained from scratch.

    `rejection_reasons` maps each candidate run directory to the reason why it cannot be extended, or to "".
    """
    budget, starts, reasons = config.condition.train, [], []
    for path, reason in rejection_reasons.items():
        try:
            metadata = checkpoint.read_run_checkpoint_metadata(path)
        except layout.UnreadableRunError as error:
            metadata, reason = {}, reason or f"{FROM_SCRATCH_PREFIX} its checkpoint is corrupt: {error}"
        counters = checkpoint.get_checkpoint_counters(metadata)
        if counters and checkpoint.is_compatible_with_budget(metadata, budget) and not reason:
            starts.append(_StartingPoint(path, counters.compute_budget_fraction(budget)))
            continue
        result = classify_run_directory(path, verify=False).result
        if result and get_final_counters(result).is_within_budget(budget):
            reasons.append(
                _explain_budget_dependence(config.condition, result) or reason or NO_FINAL_CHECKPOINT_MESSAGE
            )
    if starts:
        return max(starts, key=lambda start: start.fraction_done)
    return _StartingPoint(from_scratch_reason=reasons[0] if reasons else "")


def _explain_budget_dependence(condition: Condition, result: RunResult) -> str:
    """Return why training `condition` depends on the budget, given the source run's `result`, or "" if it does not."""
    if any(settings.replay.prioritized and settings.replay.beta_steps is None for settings in condition.agent_settings):
        return BETA_ANNEALING_MESSAGE
    return BUDGET_DEPENDENT_MESSAGE if result.get("used_budget") else ""


def get_final_counters(result: RunResult) -> TrainingCounters:
    """Return the training counters at the end of the run with `result`."""
    totals = result["run"]
    return TrainingCounters(totals["episodes"], totals["env_steps"], count_total_updates(result), totals["solved_at"])
