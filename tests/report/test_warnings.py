"""Warnings about the runs behind each table and figure, stale figures, and the statistics of curves."""

import json
import shutil
from types import SimpleNamespace

import jinja2
import numpy as np
import pandas as pd
import pytest
from conftest import train_short_run, update_checksums

import grouplearn
from grouplearn.report import table_formats, writer
from grouplearn.report.__main__ import main as run_report
from grouplearn.report.data import curves
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.model import Table
from grouplearn.report.papers.mario_data import make_greedy_milestone_metric
from grouplearn.report.plots import learning_curves, render_pool
from grouplearn.report.sections import builder
from grouplearn.report.stats.estimates import estimate_mean


def write_tables(output_directory, *options):
    run_report([str(output_directory), "--tables-only", *options])


def read_report_file(output_directory, filename):
    return (output_directory / "report" / filename).read_text(encoding="utf-8")


def read_table(output_directory, name):
    return pd.read_csv(output_directory / "report" / f"{name}.csv")


def test_score_tables_warn_about_an_agent_that_never_updated(tmp_path, capsys):
    train_short_run(tmp_path, "roster=a8,a16_a8", "replay.warmup=33,5000", "seed=0,1")
    capsys.readouterr()
    write_tables(tmp_path)
    scores = read_table(tmp_path, "scores_cartpole_code").astype(object).fillna("")
    assert set(zip(scores["replay.warmup"], scores.never_updated, strict=True)) == {(33, ""), (5000, "2 of 2")}
    assert "never updated" in capsys.readouterr().out
    for name in ("scores_cartpole_code.md", "scores_cartpole_code.tex", "comparisons_cartpole_code.md", "index.html"):
        assert "a8 in 2 of 2 seeds" in read_report_file(tmp_path, name)
    write_tables(tmp_path, "--where=replay.warmup=33")
    assert "never updated" not in read_report_file(tmp_path, "index.html").lower()


@pytest.fixture(scope="module")
def two_tasks(tmp_path_factory):
    """Two seeds each of a solo agent and its group, and of a solo agent under another protocol."""
    output_directory = tmp_path_factory.mktemp("two_tasks")
    train_short_run(output_directory, "roster=a8,a16_a8", "seed=0,1")
    train_short_run(output_directory, "roster=a8", "protocol=text", "replay.warmup=33", "seed=0,1")
    return output_directory


def edit_metadata(run_directory, edit):
    metadata = json.loads((run_directory / "run.json").read_text())
    edit(metadata)
    (run_directory / "run.json").write_text(json.dumps(metadata))
    update_checksums(run_directory)


def mark_as_failed(run_directory):
    (run_directory / "result.json").unlink()
    (run_directory / "error.txt").write_text("It diverged.")


def mark_as_unfinished(run_directory):
    (run_directory / "result.json").rename(run_directory / "checkpoint.npz")


def corrupt_episode_log(run_directory):
    content = (run_directory / "episodes.csv").read_bytes()
    (run_directory / "episodes.csv").write_bytes(content[:-40] + bytes(40))


def duplicate_condition(run_directory):
    shutil.copytree(run_directory.parent, f"{run_directory.parent} copy")


def change_backend(run_directory):
    edit_metadata(run_directory, lambda metadata: metadata.update(backend="torch", fingerprint="0123456789"))
    run_directory.rename(run_directory.with_name("seed1-0123456789"))


def change_numpy_version(run_directory):
    edit_metadata(run_directory, lambda metadata: metadata["versions"].update(numpy="1.0"))


UNUSABLE_RUN_CASES = [(mark_as_failed, "Failed seeds are excluded"), (corrupt_episode_log, "is corrupt")]


@pytest.mark.parametrize(
    ("modify_run", "expected_warning"),
    [
        *UNUSABLE_RUN_CASES,
        (mark_as_unfinished, "Unfinished seeds"),
        (duplicate_condition, "repeat a seed"),
        (change_backend, "mix backends"),
        (change_numpy_version, "mix versions"),
    ],
)
def test_only_affected_tables_warn_about_excluded_or_mismatched_runs(
    two_tasks, tmp_path, capsys, modify_run, expected_warning
):
    shutil.copytree(two_tasks / "runs", tmp_path / "runs")
    modify_run(next(tmp_path.glob("runs/cartpole-code-a8-*/seed1-*")))
    write_tables(tmp_path)
    for name in ("scores_cartpole_code.md", "comparisons_cartpole_code.md", "scores_cartpole_code.tex", "index.html"):
        assert expected_warning in read_report_file(tmp_path, name)
    assert expected_warning in " ".join(capsys.readouterr().out.split())
    assert expected_warning not in read_report_file(tmp_path, "scores_cartpole_text.md")
    write_tables(tmp_path, "--where=roster=a16_a8")
    assert expected_warning not in read_report_file(tmp_path, "index.html")


@pytest.mark.parametrize(("modify_run", "expected_warning"), UNUSABLE_RUN_CASES)
def test_task_tables_warn_about_a_condition_without_usable_runs(two_tasks, tmp_path, modify_run, expected_warning):
    shutil.copytree(two_tasks / "runs", tmp_path / "runs")
    for run_directory in tmp_path.glob("runs/cartpole-code-a8-*/seed*"):
        modify_run(run_directory)
    write_tables(tmp_path)
    assert expected_warning in read_report_file(tmp_path, "scores_cartpole_code.md")
    assert expected_warning not in read_report_file(tmp_path, "scores_cartpole_text.md")


def test_runs_that_predate_a_setting_are_still_compared(two_tasks, tmp_path):
    def delete_newer_settings(metadata):
        del metadata["condition"]["eval"]["every_steps"], metadata["condition"]["per_agent"]

    shutil.copytree(two_tasks / "runs", tmp_path / "runs")
    for run_directory in tmp_path.glob("runs/cartpole-code-a8-*/seed*"):
        edit_metadata(run_directory, delete_newer_settings)
    write_tables(tmp_path)
    comparisons = read_table(tmp_path, "comparisons_cartpole_code")
    assert comparisons[["agent", "n", "baseline_n"]].values.tolist() == [["a8", 2, 2]]
    assert "eval.every_steps" not in comparisons


def test_tables_show_per_agent_learning_rates(tmp_path):
    train_short_run(tmp_path, "roster=a16_a8", "learner.lr=2e-4", "agents.a8.learner.lr=0.007")
    write_tables(tmp_path)
    assert read_table(tmp_path, "scores_cartpole_code")["learner.lr"].tolist() == [2e-4, 0.007]
    assert "agents.a8.learner.lr=0.007" in read_report_file(tmp_path, "index.html")
    results = train_short_run(tmp_path, "roster=a8", "learner.lr=1e-4,0.007")
    write_tables(tmp_path, "--where=learner.lr=0.007")
    (row,) = read_table(tmp_path, "comparisons_cartpole_code").to_dict("records")
    assert (row["agent"], row["learner.lr"], row["baseline"]) == ("a8", 0.007, results.score.iloc[1])
    conditions = RunDataset(tmp_path, ["learner.lr=1e-4"]).conditions.values()
    assert [condition.labels["roster"] for condition in conditions] == ["a8"]


def test_tables_only_keeps_figures_and_reports_stale_ones(tmp_path, capsys, monkeypatch):
    def write_stub_images(figures, dataset, report_directory):
        for figure in figures:
            for suffix in writer.IMAGE_SUFFIXES:
                (report_directory / f"{figure.name}{suffix}").write_text("image")

    def read_figure_state():
        """Return the image filenames, whether the page has images, and whether the page and the terminal warn."""
        filenames = sorted(path.name for path in tmp_path.glob("report/*.p[nd][gf]"))
        page = read_report_file(tmp_path, "index.html")
        return filenames, "<img" in page, "out of date" in page, "out of date: curves" in capsys.readouterr().out

    monkeypatch.setattr(render_pool, "render_figures", write_stub_images)
    expected_files = [name + suffix for name in ("curves_cartpole_code_1", "summary") for suffix in (".pdf", ".png")]
    train_short_run(tmp_path, "roster=a8")
    run_report([str(tmp_path)])
    write_tables(tmp_path)
    assert read_figure_state() == (expected_files, True, False, False)
    train_short_run(tmp_path, "roster=a8", "seed=1")
    for _ in range(2):
        write_tables(tmp_path)
        assert read_figure_state() == (expected_files, False, True, True)
    run_report([str(tmp_path)])
    assert read_figure_state() == (expected_files, True, False, False)
    shutil.rmtree(tmp_path / "runs")
    run_report([str(tmp_path)])
    assert read_figure_state() == ([], False, False, False)


def test_page_template_raises_on_an_undefined_attribute(tmp_path):
    section_without_title = SimpleNamespace(
        items=[], csv_exports={}, display="open", summary_text=[], missing_run_commands=[]
    )
    report = builder.Report("title", [section_without_title])
    with pytest.raises(jinja2.UndefinedError, match="title"):
        writer.write_report(report, RunDataset(tmp_path), tmp_path / "report", tables_only=True)


def test_ties_at_a_bound_are_marked_and_explained_in_every_format(tmp_path):
    rows = [
        {"Mean": estimate_mean(np.array(scores))} for scores in ([200, 200, 200, 180, 90.0], [10, 20, 30, 40, 50.0])
    ]
    table = Table("", "", rows)
    table.warnings = builder.build_item_warnings(table, RunDataset(tmp_path))
    assert [cell.endswith("‡") for (cell,) in table_formats.format_cells(table)] == [True, False]
    for format_table in (table_formats.format_text_table, table_formats.format_markdown, table_formats.format_latex):
        assert "tie at a ceiling" in format_table(table)
    last_column = [line.split(",")[-1] for line in table_formats.format_csv(rows).splitlines()]
    assert last_column == ["mean_piled", "True", "False"]
    assert builder.build_item_warnings(Table("", "", rows[1:]), RunDataset(tmp_path)) == []


def test_milestone_metric_ignores_later_evaluations():
    steps = np.arange(1, 8) * 100
    log = {"agent": np.full(7, "luigi"), "env_steps": steps, "reward": steps / 100, "final": np.zeros(7, bool)}
    assert [make_greedy_milestone_metric(step)(log, "luigi") for step in (150, 500, 599)] == [1, 3.5, 3.5]
    assert np.isnan(make_greedy_milestone_metric(99)(log, "luigi"))


def test_band_is_the_confidence_interval_of_the_mean(tmp_path):
    train_short_run(tmp_path, "roster=a8", "seed=0,1,2")
    (condition,) = RunDataset(tmp_path).conditions.values()
    extractor = curves.make_training_extractor("length", "episode", 1)
    (line,) = learning_curves.build_series_lines(("", condition, "a8"), condition.complete_episode_logs, extractor)
    first_lengths = [log["length"][0] for log in condition.complete_episode_logs.values()]
    assert [bound[0] for bound in line.band] == pytest.approx(estimate_mean(np.array(first_lengths, float))[1:])


def test_auc_covers_the_same_step_range_for_every_seed(tmp_path):
    budget_overrides = ["train.episodes=null", "train.max_steps=600", "eval.every=0"]
    train_short_run(tmp_path, "roster=a8", "seed=0,1", *budget_overrides, "eval.every_steps=100,250")
    write_tables(tmp_path)
    results = grouplearn.load_results(tmp_path).query("`eval.every_steps` == 100")
    expected_aucs, evaluation_steps = [], set()
    for run in results.itertuples():
        log = grouplearn.load_evaluations(tmp_path).query("run_id == @run.run_id and not final")
        curve = np.interp(np.linspace(100, 600, 50_000), [*log.env_steps, 600.001], [*log.length, run.score])
        expected_aucs.append(curve.mean())
        evaluation_steps.add(tuple(log.env_steps))
    assert len(evaluation_steps) == 2
    aucs = read_table(tmp_path, "scores_cartpole_code").set_index("eval.every_steps").auc
    assert aucs[100] == pytest.approx(np.mean(expected_aucs), rel=1e-3)
    assert np.isnan(aucs[250])  # two evaluations are fewer than MIN_EVALUATION_COUNT


def test_greedy_curve_uses_the_evaluation_steps_of_each_seed():
    def make_log(steps):
        steps = np.array(steps)
        return {"agent": np.full(3, "a"), "final": np.zeros(3, bool), "env_steps": steps, "reward": steps / 10}

    logs = {"0": make_log([1000, 2050, 3400]), "1": make_log([1300, 2600, 3000])}
    runs = [SimpleNamespace(run_id=run_id, result={"run": {}}) for run_id in logs]
    condition = SimpleNamespace(
        finished_runs=runs, unfinished_runs=[], list_averaged_agents=lambda agent: [agent], stops_when_solved=False
    )
    extractor = curves.make_greedy_extractor("reward", "env_steps")
    (line,) = learning_curves.build_series_lines(("", condition, "a"), logs, extractor)
    are_both_running = line.x <= 3000
    assert line.x[0] == 1300
    assert line.y[are_both_running] == pytest.approx(line.x[are_both_running] / 10)
