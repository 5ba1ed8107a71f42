"""The report's sections on stored metrics and on environment variants."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import run_cli_in_process, train_short_run, update_checksums
from scipy import stats

import grouplearn
from grouplearn.report.__main__ import main as run_report
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.model import Figure, Table
from grouplearn.report.plots.panels import compute_shared_range
from grouplearn.report.sections.builder import build_report
from grouplearn.report.table_formats import format_cells
from grouplearn.store import layout

TRAINING = ["replay.warmup=33", "learner.lr=0.01", "seed=range(6)", "eval.env_overrides=[{max_steps:10},{max_steps:9}]"]
SOLO, GROUP = "small alone", "small with large"
STEPS = np.arange(100, 1001, 100)


@pytest.fixture(scope="module")
def trained_runs(tmp_path_factory):
    """An output directory with a solo agent, its group, and a pair of identical agents. No run has metrics."""
    output_directory = tmp_path_factory.mktemp("measured")
    train_short_run(output_directory, *TRAINING, "roster.names=[small]", "roster.widths=[4]")
    train_short_run(output_directory, *TRAINING, "roster.names=[large,small]", "roster.widths=[8,4]")
    train_short_run(output_directory, *TRAINING, "roster=a16_a16", "seed=0,1")
    return output_directory


@pytest.fixture
def study(trained_runs, tmp_path):
    shutil.copytree(trained_runs / "runs", tmp_path / "runs")
    return tmp_path


def store_metrics(output_directory, build_rows):
    """Write each run's metrics file, with the (agent, step, metric, value) rows of `build_rows(roster, seed)`."""
    for run in grouplearn.load_results(output_directory).drop_duplicates("run_id").itertuples():
        if rows := build_rows(run.roster, run.seed):
            frame = pd.DataFrame(rows, columns=["agent", "env_steps", "metric", "value"])
            frame.to_csv(Path(run.run_dir, layout.METRICS_FILE), index=False)
            update_checksums(run.run_dir)


def build_linear_rows(roster, seed, name="loss"):
    """Return rows whose value is step / 100 + seed, plus 20 for the small agent of the group."""
    offsets = {"small": {"small": 0}, "large_small": {"small": 20, "large": seed**2 / 10}}.get(roster, {})
    return [(agent, step, name, step / 100 + seed + offset) for agent, offset in offsets.items() for step in STEPS]


def build_items(output_directory, item_type, **baseline):
    report = build_report(RunDataset(output_directory), {key: [value] for key, value in baseline.items()})
    (section,) = (section for section in report.sections if section.title == "Metrics")
    return [item for item in section.items if isinstance(item, item_type)]


def index_rows(table):
    return {(row["Metric"], row["Condition"]): row for row in table.rows}


def test_report_without_metrics_or_variants_has_neither_section(tmp_path):
    train_short_run(tmp_path, "roster=a16")
    report = build_report(RunDataset(tmp_path), {})
    assert not {"Metrics", "Environment variants"} & {section.title for section in report.sections}


def test_metric_table_and_curves_match_reference_values(study):
    store_metrics(study, build_linear_rows)
    (table,), (figure,) = build_items(study, Table), build_items(study, Figure)
    solo_means = 5.5 + np.arange(6)
    solo, group = (index_rows(table)["loss", label] for label in (SOLO, GROUP))
    assert solo["Mean"] == pytest.approx((8, *stats.ttest_1samp(solo_means, 0).confidence_interval()))
    expected = stats.ttest_ind(solo_means + 20, solo_means, equal_var=False)
    assert group["Difference"] == pytest.approx((20, *expected.confidence_interval()))
    assert (solo["Verdict"], group["Verdict"], group["Against"]) == ("baseline", "higher", SOLO)
    assert any("no metrics" in warning and "a16_a16" in warning for warning in table.warnings)
    ((panel,),) = figure.build_panels().rows
    (line,) = (line for line in panel.lines if line.label == SOLO)
    interior = slice(10, -10)  # the smoothing window is truncated at each end
    assert line.y[interior] == pytest.approx(line.x[interior] / 100 + 2.5)
    assert line.band[1] - line.y == pytest.approx(solo["Mean"].high - 8)


def test_paired_metrics_use_runs_that_have_both_agents(study):
    store_metrics(
        study, lambda roster, seed: [row for row in build_linear_rows(roster, seed) if (row[0], seed) != ("large", 2)]
    )
    (table,) = build_items(study, Table, agent="large")
    expected = stats.ttest_1samp(20 - np.array([0, 1, 3, 4, 5]) ** 2 / 10, 0)
    assert index_rows(table)["loss", GROUP]["p (paired t)"] == pytest.approx(expected.pvalue)
    assert any("loss of large with small in 1 of 6 runs" in warning for warning in table.warnings)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e300])
def test_non_finite_values_are_excluded_and_prevent_verdict(study, value):
    def build_rows(roster, seed):
        extra_rows = [("small", 1100, "loss", value), ("small", 100, "diverged", value)]
        return build_linear_rows(roster, seed) + (extra_rows if (roster, seed) == ("small", 0) else [])

    store_metrics(study, build_rows)
    (table,) = build_items(study, Table)
    rows = index_rows(table)
    assert (rows["loss", SOLO]["Mean"].value, rows["loss", GROUP]["Verdict"]) == (8, "undecided")
    assert rows["diverged", SOLO]["Runs"] == 0
    assert any("loss of small alone in 1 of 6 runs" in warning for warning in table.warnings)


def test_identical_agents_do_not_pool_own_and_partner_metrics(study):
    names = ("a16", "a16_2")
    rows = [(agent, 100, f"td_error/{source}", 1 if source == agent else 3) for agent in names for source in names]
    store_metrics(study, lambda roster, _: rows if roster == "a16_a16" else [])
    (table,) = build_items(study, Table)
    assert [(row["Metric"], row["Runs"], row["Mean"]) for row in table.rows] == [
        ("td_error/a16", 2, (1, None, None)),
        ("td_error/a16_2", 2, (3, None, None)),
    ]


def test_runs_of_unequal_length_are_not_extrapolated(study):
    def build_rows(roster, seed):
        last_step = 300 + 100 * seed if roster == "small" else 1000
        return [row for row in build_linear_rows(roster, seed) if row[1] <= last_step]

    store_metrics(study, build_rows)
    (table,), (figure,) = build_items(study, Table), build_items(study, Figure)
    line_ends = {line.label: line.x[-1] for line in figure.build_panels().rows[0][0].lines}
    assert (line_ends[SOLO], line_ends[GROUP], index_rows(table)["loss", SOLO]["Last step"]) == (300, 1000, 550)
    assert any("different range of steps" in warning for warning in table.warnings)


def test_constant_metric_has_no_interval_and_no_collapsed_axis(study):
    store_metrics(study, lambda _, seed: [("", step, "rate", 0.1) for step in range(1, 4 + 7 * seed)])
    (table,), (figure,) = build_items(study, Table), build_items(study, Figure)
    assert {row["Mean"] for row in table.rows} == {(0.1, None, None)}
    assert compute_shared_range(figure.build_panels().rows[0]) == pytest.approx((0.095, 0.105))


def test_many_metrics_are_split_between_figures(study):
    store_metrics(
        study, lambda roster, seed: [("", 100, f"m{index}", seed) for index in range(50) if roster == "small"]
    )
    (table,), figures = build_items(study, Table), build_items(study, Figure)
    titles = [panel.title for figure in figures for row in figure.build_panels().rows for panel in row]
    assert (titles, len(figures), len(table.rows)) == ([f"m{index}" for index in range(48)], 4, 50)
    assert "Only 48 of 50 metrics" in figures[0].note


def test_small_and_large_metrics_keep_significant_digits(study):
    values = {"a": 2.5e-6, "b": 0.001234, "c": -12.34, "d": 3e12}
    store_metrics(study, lambda roster, _: [("", 1, *item) for item in values.items() if roster == "small"])
    (table,) = build_items(study, Table)
    assert [row[-1] for row in format_cells(table)] == ["2.50e−06", "0.00123", "−12.3", "3.00e+12"]


def test_metric_names_stay_text_in_all_formats(study):
    names = ["=SUM(A1)", "../<b>50% & $x_1^$", "NA", "1"]
    store_metrics(study, lambda roster, seed: [row for name in names for row in build_linear_rows(roster, seed, name)])
    run_cli_in_process(study, "--tables-only", main=run_report)
    report_directory = study / "report"
    assert {path.stem for path in report_directory.glob("metrics*")} == {"metrics_cartpole_code", "metrics_runs"}
    for stem in ("metrics_cartpole_code", "metrics_runs"):
        table = pd.read_csv(report_directory / f"{stem}.csv", keep_default_na=False)
        assert set(table.metric) == {"'=SUM(A1)", *names[1:]}
    assert "../&lt;b&gt;50% &amp; $x_1^$" in (report_directory / "index.html").read_text()
    assert r"50\% \& \$x\_1\^{}\$" in (report_directory / "metrics_cartpole_code.tex").read_text()


def test_variant_table_has_paired_gaps_and_baseline_differences(trained_runs, tmp_path):
    output = run_cli_in_process(trained_runs, "--tables-only", "--to", tmp_path, main=run_report)
    table = pd.read_csv(tmp_path / "variants_cartpole_code.csv").set_index(["scores_on", "roster", "agent"])
    results = grouplearn.load_results(trained_runs).set_index(["roster", "agent"]).sort_index()
    solo, group = results.loc["small", "small"], results.loc["large_small", "small"]
    row, variant = table.loc["max_steps=9", "large_small", "small"], "score/max_steps=9"
    expected = [
        group[variant].mean(),
        (group.score - group[variant]).mean(),
        group[variant].mean() - solo[variant].mean(),
    ]
    assert [row.score, row.generalization_gap, row.difference] == pytest.approx(expected)
    low, high = stats.ttest_rel(group.score, group[variant]).confidence_interval()
    assert row.generalization_gap_low <= low + 1e-9 < high - 1e-9 <= row.generalization_gap_high
    average = group[[variant, "score/max_steps=10"]].to_numpy().mean()
    assert table.score["all variants, averaged", "large_small", "small"] == pytest.approx(average)
    assert table.score["the training environment", "small", "small"] == pytest.approx(solo.score.mean())
    assert "Generalization gap" in output
