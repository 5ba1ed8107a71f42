"""The Mario tables for conditions that differ only in their evaluation variants."""

from dataclasses import replace
from pathlib import Path

from grouplearn.report.data.condition_results import ConditionResults
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.papers import mario


def test_evaluation_variants_do_not_repeat_the_tables():
    dataset = RunDataset(Path(__file__).parents[1] / "data/format4", ["env=mario"])
    (stored,) = dataset.conditions.values()
    expected = mario._group_by_settings(dataset)
    settings = replace(stored.settings, eval=replace(stored.settings.eval, env_overrides=({"level": "2-1"},)))
    dataset.conditions["variant"] = ConditionResults(unfinished_runs=[replace(stored.first_run, condition=settings)])
    assert len(expected) == 1
    assert mario._group_by_settings(dataset) == expected
