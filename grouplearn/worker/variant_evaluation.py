"""Evaluates a trained run on the variants in `eval.env_overrides`, and writes their episodes to variants.csv."""

import csv
import statistics
from contextlib import closing
from pathlib import Path

from grouplearn.envs.variants import VARIANT_SCORE_PREFIX, build_variant_specs
from grouplearn.settings import RunConfig
from grouplearn.store.csv_logger import EVALUATION_COLUMNS
from grouplearn.store.layout import VARIANTS_FILE
from grouplearn.training.factory import build_env_factory
from grouplearn.training.records import EvaluationRecord
from grouplearn.training.trainer import Trainer


def evaluate_variants(trainer: Trainer, config: RunConfig, run_directory: Path) -> dict[str, dict[str, float]]:
    """Evaluate the agents of `trainer` on each variant of `config`, and write the episodes to `run_directory`.

    If there are variants, this closes the environments of `trainer`, since a user's environment may allow only one
    instance at a time. Return each agent's additional entries in result.json, by agent name.
    """
    scores: dict[str, dict[str, float]] = {agent: {} for agent in config.condition.scored_names}
    specs = build_variant_specs(config.condition)
    if not specs:
        return scores
    trainer.env.close()
    trainer.evaluator.env.close()
    records_by_label: dict[str, list[EvaluationRecord]] = {}
    for label, spec in specs.items():
        try:
            with closing(build_env_factory(spec, config.seed).make_env(evaluation=True)) as env:
                records = records_by_label[label] = trainer.evaluator.run_variant_evaluation(env, trainer.progress)
        except Exception as error:
            error.add_note(f"This occurred in the variant {label} of eval.env_overrides.")
            raise
        for agent, agent_scores in scores.items():
            agent_scores[VARIANT_SCORE_PREFIX + label] = statistics.fmean(
                record.length if config.condition.eval.measure == "length" else record.reward
                for record in records
                if record.agent == agent
            )
    _write_variant_log(run_directory / VARIANTS_FILE, records_by_label, trainer.evaluator.outcome_keys)
    return scores


def _write_variant_log(
    path: Path, records_by_label: dict[str, list[EvaluationRecord]], outcome_keys: tuple[str, ...]
) -> None:
    """Write `records_by_label` to `path`, with the columns of evaluations.csv and then `variant`."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*EVALUATION_COLUMNS, *outcome_keys, "variant"])
        for label, records in records_by_label.items():
            for record in records:
                row = [get_value(record) for get_value in EVALUATION_COLUMNS.values()]
                writer.writerow([*row, *record.outcomes, label])
