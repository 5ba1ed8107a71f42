"""End-to-end tests of the report, on output directories of trained runs."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from conftest import PLUGINS_DIRECTORY, train_short_run

import grouplearn
from grouplearn.report import writer
from grouplearn.report.__main__ import main as run_report
from grouplearn.report.data.dataset import RunDataset
from grouplearn.report.papers.published import load_published_results
from grouplearn.report.plots import render_pool
from grouplearn.report.stats.estimates import estimate_mean

SPECIAL_CHARACTERS = "=<b>&$x_1%#{|}\\ [*]"
RENDERED_FIGURES = ["summary", "figure5", "capacity_gap", "cs_dqn_figure3", "curves_mario_code_1"]


def read_table(directory, name):
    return pd.read_csv(directory / "report" / f"{name}.csv")


def load_with_warnings(loader, output_directory):
    """Call `loader` on `output_directory`, which warns of its runs of version 0.1.1 and of its unfinished run."""
    with pytest.warns(UserWarning, match=r"not all made by the same code|unfinished runs \(1\)"):
        return loader(output_directory)


def render_selected_figures(figures, runs, report_directory, render_figures=render_pool.render_figures):
    """Render only `RENDERED_FIGURES`, for speed. For the other `figures`, build the panels and copy an image."""
    render_figures([figure for figure in figures if figure.name in RENDERED_FIGURES], runs, report_directory)
    for figure in figures:
        if figure.name not in RENDERED_FIGURES:
            assert figure.build_panels().rows
            for suffix in writer.IMAGE_SUFFIXES:
                shutil.copy(report_directory / f"summary{suffix}", report_directory / f"{figure.name}{suffix}")


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """A directory with its report: paper runs, a user's sweep with special characters, and runs of other tasks."""
    directory = Path(
        shutil.copytree(Path(__file__).parents[1] / "data/format1", tmp_path_factory.mktemp("report") / "out")
    )
    for overrides in (
        "roster=a16,a64_a16_a16 seed=range(3)",
        "roster=a64_a16 seed=range(2)",
        "roster=a64_a16 sharing=private,mixed seed=0",
        "roster=a16 learner.updates_per_step=2 seed=0",
        "roster=a4,a4_a4,a8_a4,a16_a4 seed=0",
        "roster=a16 protocol=text seed=0",
        "roster=a16 learner.lr=1e-3 seed=5",
        "protocol=cs_dqn sharing=shared,class_specific seed=0,1",
    ):
        grouplearn.run([*overrides.split(), "workers=0", f"output_dir={directory}"])
    (directory / "epsilon").mkdir()
    (directory / "epsilon/noted.yaml").write_text("_target_: noted.epsilon\nnote: plain")
    (directory / "noted.py").write_text("def epsilon(progress, note):\n    return 0.2\n")
    train_short_run(
        directory,
        "epsilon=noted",
        f"epsilon.note=plain,'{SPECIAL_CHARACTERS}'",
        "roster=a8,a16_a8",
        "seed=0,1",
        config_dir=directory,
    )
    with mock.patch.object(render_pool, "render_figures", render_selected_figures):
        run_report([str(directory)])
    return directory


def test_tables_5_and_6_contain_exactly_the_papers_runs(output_directory):
    results = load_with_warnings(grouplearn.load_results, output_directory).query(
        "protocol == 'code' and episodes == 100 and `learner.lr` == 1e-4"
    )
    results = results.query("`learner.updates_per_step` == 1")
    solo, group = (
        results.query(f"roster == '{roster}' and agent != 'a64'").groupby("seed").score.mean()
        for roster in ("a16", "a64_a16_a16")
    )
    table5, table6 = read_table(output_directory, "table5"), read_table(output_directory, "table6")
    assert list(table5.columns) == [*load_published_results("cartpole").columns, "n"]
    assert table5[table5.n > 0][["label", "agent", "n"]].values.tolist() == [
        ["A16-ε", "a16", 3],
        ["A64&A16_rand-ε", "a64", 2],
        ["A64&A16_rand-ε", "a16", 2],
    ]
    assert table5[table5.n == 0]["mean"].isna().all()
    row = table6.iloc[-1]
    cohens_d = (group.mean() - solo.mean()) / np.sqrt((group.var() + solo.var()) / 2)
    expected = [3, group.mean(), group.std(), *estimate_mean(group.to_numpy())[1:], cohens_d]
    assert row[["n", "mean", "sd", "ci_low", "ci_high", "cohens_d"]].tolist() == pytest.approx(expected)
    assert read_table(output_directory, "table6_full").published_mean.iloc[-1] == 196.5
    assert read_table(output_directory, "table5_text").n.sum() == 1


def test_claims_published_values_and_experiments_compare_the_expected_runs(output_directory):
    results = load_with_warnings(grouplearn.load_results, output_directory).query(
        "protocol == 'code' and episodes == 100 and `learner.lr` == 1e-4"
    )
    keys = ["roster", "sharing", "learner.updates_per_step", "agent"]
    means = results.groupby(keys).score.mean()
    solo, group = means["a16", "shared", 1, "a16"], means["a64_a16", "shared", 1, "a16"]
    claims = read_table(output_directory, "verdict_claims").set_index("claim").estimate
    assert claims[["Agent16 gains in a group", "The gain is about twofold"]].tolist() == pytest.approx(
        [group - solo, group / solo]
    )
    sources = read_table(output_directory, "controls_sources").set_index("source").difference
    assert sources["Sharing the memory"] == pytest.approx(group - means["a64_a16", "private", 1, "a16"])
    assert sources["Twice the updates"] == pytest.approx(means["a16", "shared", 2, "a16"] - solo)
    extensions = read_table(output_directory, "extensions").set_index(["change", "agent"]).difference
    assert extensions["sharing=mixed", "a16"] == pytest.approx(means["a64_a16", "mixed", 1, "a16"] - group)
    capacity_gains = read_table(output_directory, "capacity_gap").set_index(["width", "partner"]).difference
    assert capacity_gains[4, 16] == pytest.approx(means["a16_a4", "shared", 1, "a4"] - means["a4", "shared", 1, "a4"])

    solo_runs = results.query("roster == 'a16' and `learner.updates_per_step` == 1")
    first_episode_lengths = (
        load_with_warnings(grouplearn.load_evaluations, output_directory)
        .query("final")
        .groupby("run_id")
        .length.first()
    )
    cells = read_table(output_directory, "verdict_cells").set_index(["source", "measure"]).ours_prediction_interval
    assert cells["Table 5 (code)", "A16-ε, a16"] == pytest.approx(first_episode_lengths[solo_runs.run_id].mean())

    cs_dqn_results = (
        load_with_warnings(grouplearn.load_results, output_directory)
        .query("protocol == 'cs_dqn' and env == 'cartpole'")
        .groupby("agent")
    )
    episode_difference = cs_dqn_results.episodes.mean()["a24"] - cs_dqn_results.episodes.mean()["team"]
    assert claims["CS-DQN converges sooner: CartPole"] == pytest.approx(episode_difference)
    assert read_table(output_directory, "cs_dqn").updates.tolist() == cs_dqn_results.updates.median().tolist()


def test_coverage_is_the_fraction_of_cells_with_positive_q(output_directory):
    fractions = []
    for run in RunDataset(output_directory).find_condition("roster=a16").finished_runs:
        weights, samples = (
            safetensors.numpy.load_file(run.path / f"{name}.safetensors") for name in ("weights", "samples")
        )
        cells = [
            (np.radians(angle), velocity) for angle in np.arange(-11.4, 12, 1.2) for velocity in np.arange(-1.9, 2, 0.2)
        ]
        x = np.array([[*samples["states"].mean(0)[:2], *cell] for cell in cells])
        for layer in range(3):
            weight, bias = (weights[f"a16/0/dense.{layer}.{name}"] for name in ("weight", "bias"))
            x = (np.maximum(x, 0) if layer else x) @ weight.T + bias
        fractions.append((x.max(1) > 0).mean())
    assert read_table(output_directory, "coverage").cells_with_max_q_0[0] == pytest.approx(
        np.mean(fractions), abs=0.002
    )


def test_varied_component_gets_a_column(tmp_path):
    train_short_run(tmp_path, "roster=a16", "network=standard,dropout", "device=cpu", config_dir=PLUGINS_DIRECTORY)
    run_report([str(tmp_path), "--tables-only"])
    assert read_table(tmp_path, "scores_cartpole_code").network.tolist() == [
        "standard",
        "toy_plugins.build_dropout_network",
    ]


def test_report_does_not_overwrite_user_files(tmp_path):
    (tmp_path / "index.html").write_text("user content")
    with pytest.raises(SystemExit):
        run_report([str(tmp_path), "--to", str(tmp_path)])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user content"]


def test_user_sweep_gets_setting_columns_and_solo_baselines(output_directory):
    scores = read_table(output_directory, "scores_cartpole_code")
    assert {"learner.lr", "epsilon.note", "train.episodes"} <= set(scores.columns)
    assert "learner.gamma" not in scores.columns
    results = load_with_warnings(grouplearn.load_results, output_directory).query(
        "epsilon == 'epsilon' and `epsilon.note` == 'plain' and agent == 'a8'"
    )
    means = results.groupby("roster").score.mean()
    (row,) = read_table(output_directory, "comparisons_cartpole_code").query("`epsilon.note` == 'plain'").itertuples()
    assert (row.agent, row.score, row.baseline) == (
        "a8",
        pytest.approx(means["a16_a8"]),
        pytest.approx(means["a8"]),
    )


def test_where_and_baseline_options_select_the_compared_runs(output_directory, tmp_path):
    options = [
        "--where",
        "roster=a16",
        "--where=protocol=code",
        "--where=learner.updates_per_step=1",
        "--baseline",
        "learner.lr=1e-4",
        "--to",
        str(tmp_path / "report"),
    ]
    run_report([str(output_directory), "--tables-only", *options])
    (row,) = read_table(tmp_path, "comparisons_cartpole_code").to_dict("records")
    assert (row["learner.lr"], row["n"], row["baseline_n"]) == (1e-3, 1, 3)
    assert not list(tmp_path.glob("report/*.png"))
    with pytest.raises(grouplearn.UsageError, match=r"Did you mean 'learner\.lr'"):
        RunDataset(output_directory, ["learner.lrr=1"])


def test_filter_matches_a_plugin_by_config_name_and_by_function_name(output_directory):
    by_file, by_function = (
        RunDataset(output_directory, [f"epsilon={name}"]).conditions for name in ("noted", "epsilon")
    )
    assert len(by_file) == 4
    assert by_file.keys() == by_function.keys()
    assert all(condition.matches_filter({"epsilon": ["noted"]}, "a8") for condition in by_file.values())


def test_special_characters_are_escaped_in_html_csv_and_markdown(output_directory):
    page = (output_directory / "report/index.html").read_text(encoding="utf-8")
    assert "=<b>" not in page
    assert "=&lt;b&gt;&amp;$x_1" in page
    assert f"'{SPECIAL_CHARACTERS}" in set(read_table(output_directory, "scores_cartpole_code")["epsilon.note"])
    assert r"=\<b>&$x_1%#{\|}\\ [\*]" in (output_directory / "report/scores_cartpole_code.md").read_text(
        encoding="utf-8"
    )


def test_tables_show_no_undefined_values_and_figures_have_png_and_pdf(output_directory):
    for path in (output_directory / "report").glob("*.md"):
        assert not re.search(r"\b(nan|None|inf)\b", path.read_text(encoding="utf-8")), path
    figures = {path.stem for path in output_directory.glob("report/*.png")}
    assert figures == {path.stem for path in output_directory.glob("report/*.pdf")}
    assert figures >= {
        "figure4",
        "figure5",
        "figure6",
        "cs_dqn_figure3",
        "curves_cartpole_code_1",
        "curves_mario_code_1",
    }
    assert read_table(output_directory, "not_counted").unfinished_seeds.tolist() == [1]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_tables_compile(output_directory, tmp_path):
    tables = "\n\n".join(path.read_text(encoding="utf-8") for path in output_directory.glob("report/*.tex"))
    document = f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{tables}\\end{{document}}"
    (tmp_path / "all.tex").write_text(document, encoding="utf-8")
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "all.tex"], cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True
    )
    assert process.returncode == 0, process.stdout[-1500:]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("width", [1400, 360])
def test_page_is_self_contained_and_fits_the_viewport(output_directory, tmp_path, width):
    page = (output_directory / "report/index.html").read_text(encoding="utf-8")
    assert not re.search(r"<script|<link|(src|href)=\"(?!data:|#)", page)
    probe = """<script>onload = () => { document.querySelectorAll("details").forEach(d => d.open = true);
        const root = document.documentElement, broken = [...document.images].filter(i => !i.naturalWidth).length;
        const overflow = root.scrollWidth - root.clientWidth, first = document.querySelector("h2").innerText;
        parent.document.title = `overflow ${overflow} broken ${broken} ${first}` }</script>"""
    (tmp_path / "page.html").write_text(page + probe, encoding="utf-8")
    # An iframe sets the viewport width, since a browser window cannot be 360 pixels wide.
    (tmp_path / "frame.html").write_text(f'<iframe src="page.html" width="{width}"></iframe>')
    flags = (
        "--headless --disable-gpu --disable-background-networking --disable-component-update --disable-sync "
        "--no-first-run"
    )
    command = [
        "chromium",
        *flags.split(),
        "--allow-file-access-from-files",
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
    ]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    dom = subprocess.run(
        [*command, (tmp_path / "frame.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert "<title>overflow 0 broken 0 Summary</title>" in dom


def test_report_without_runs_prints_commands_and_removes_old_report_files(output_directory, tmp_path, capsys):
    shutil.copytree(output_directory / "report", tmp_path / "report")
    (tmp_path / "report/notes.md").write_text("user content")
    run_report([str(tmp_path)])
    assert "+experiment=cs_dqn_lunar_lander" in capsys.readouterr().out
    assert not list(tmp_path.glob("report/verdict*"))
    assert [(tmp_path / "report" / name).exists() for name in ("notes.md", "table5.csv", "index.html")] == [
        True,
        False,
        True,
    ]
