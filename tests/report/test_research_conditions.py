"""The report's labels, baselines and curves for offline runs, noisy networks and callbacks."""

import pytest
from conftest import REPOSITORY_ROOT, run_cli_in_process, train_short_run

from grouplearn.cli.export import main as export_main
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.data.scales import estimate_scale
from grouplearn.report.data.task_results import group_by_task
from grouplearn.report.plots import learning_curves, shared_axes
from grouplearn.report.sections.builder import OFFLINE_WARNING, build_report
from grouplearn.report.sections.equal_budgets import build_equal_budget_table


def load_task(output_directory):
    (task,) = group_by_task(RunDataset(output_directory).conditions.values(), {})
    return task


def list_label_pairs(task):
    return [(series.label, baseline.label) for series, baseline in task.baseline_pairs.items()]


@pytest.mark.filterwarnings("ignore:(`\\w+` is set to|env_spec is) None")
def test_offline_epochs_are_not_reported_as_episodes(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    overrides = ["roster=a16", "train.episodes=null", "train.max_steps=2000", "eval.every=0", "eval.every_steps=1000"]
    online_results = train_short_run(tmp_path / "study", *overrides, "keep_state=true")
    run_cli_in_process(online_results.run_dir[0], "--minari", "test/data-v0", main=export_main)
    train_short_run(tmp_path / "study", *overrides, "dataset=test/data-v0")

    task = load_task(tmp_path / "study")
    ((offline, online),) = task.baseline_pairs.items()
    assert offline.label == "offline on test/data-v0"
    assert [line.label for line in learning_curves.build_training_panel(task.series, "episode", 1).lines] == [
        online.label
    ]
    panel = shared_axes.build_learning_panel(task)
    assert (panel.x_label, panel.y_label) == ("Environment or training steps", "Greedy episode length")
    assert learning_curves.build_greedy_panel([offline], "episode").x_label == "Epoch"
    assert estimate_scale([offline]) is None
    assert estimate_scale(task.series).low == estimate_scale([online]).low
    table = build_equal_budget_table(task)
    assert "updates" in {row["At equal"] for row in table.rows} <= {"updates", "processor time"}
    assert any("equal steps are omitted where some runs are offline" in warning for warning in table.warnings)
    assert OFFLINE_WARNING in build_report(RunDataset(tmp_path / "study"), {}).sections[0].items[0].warnings


def test_standard_network_is_default_baseline(tmp_path):
    train_short_run(tmp_path, "roster=a16", "network=noisy,standard", "train.episodes=1", "device=cpu")
    assert list_label_pairs(load_task(tmp_path)) == [("noisy network", "standard network")]


def test_identical_agents_are_not_averaged_under_callback(tmp_path):
    train_short_run(tmp_path, "roster=a16_a16", "callback=none,pbt", config_dir=REPOSITORY_ROOT / "examples/my_lab")
    assert list_label_pairs(load_task(tmp_path)) == [
        (f"{agents}, pbt.PopulationBasedTraining callback", "a16 with a16_2, no callback")
        for agents in ("a16 with a16_2", "a16_2 with a16")
    ]
