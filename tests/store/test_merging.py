"""Output directories that were copied, merged, or written by other versions."""

import json
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pytest
from conftest import compose_run_config, train_short_run, update_checksums

import grouplearn
from grouplearn.config.identity import compute_condition_id
from grouplearn.envs.cartpole import CartPole
from grouplearn.plugins import registry
from grouplearn.settings import ComponentSpec, declare_added_field, declare_unhashed_field
from grouplearn.store.conditions import read_condition
from grouplearn.store.load_warnings import find_run_mismatches
from grouplearn.store.run_index import collect_runs


@pytest.fixture(scope="module")
def originals_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    train_short_run(root / "local", "roster=a16,a8", "seed=0,1")
    train_short_run(root / "coauthor", "roster=a16", "seed=1,2", "backend=torch")
    return root


@pytest.fixture
def output_directory(originals_directory, tmp_path):
    return Path(shutil.copytree(originals_directory / "local", tmp_path / "local"))


def list_seeds_and_backends(directory, roster="a16"):
    """Return (seed, backend) of each current finished run whose condition directory contains `roster`."""
    return [
        (run.metadata["seed"], run.metadata["backend"])
        for run in collect_runs(directory).finished
        if roster in run.path.parent.name
    ]


def get_warning_categories(directory, roster):
    """Return the categories of the load warnings that affect the solo condition `roster`."""
    collection = collect_runs(directory)
    runs = [run for run in collection.finished if run.metadata["agents"] == [roster]]
    exclusions = [
        warning for warning in collection.exclusions if warning.condition_ids & {run.condition_id for run in runs}
    ]
    return {warning.category for warning in exclusions + find_run_mismatches(runs)}


def edit_run_metadata(run_directory, modify):
    metadata = json.loads((run_directory / "run.json").read_text())
    modify(metadata)
    (run_directory / "run.json").write_text(json.dumps(metadata))
    update_checksums(run_directory)


def test_merged_runs_of_another_backend_are_pooled_once_per_seed(originals_directory, output_directory):
    shutil.copytree(originals_directory / "coauthor", output_directory, dirs_exist_ok=True)
    assert list_seeds_and_backends(output_directory) == [(0, "compiled"), (1, "torch"), (2, "torch")]
    assert (get_warning_categories(output_directory, "a16"), get_warning_categories(output_directory, "a8")) == (
        {"duplicate", "mixed backends"},
        set(),
    )
    train_short_run(output_directory, "roster=a16", "seed=0")
    assert list_seeds_and_backends(output_directory) == [(0, "compiled"), (1, "compiled"), (2, "torch")]


def test_request_for_another_backend_excludes_no_run(output_directory):
    run_directory = train_short_run(output_directory, "roster=a16", "seed=5", "backend=torch").run_dir[0]
    assert list_seeds_and_backends(output_directory) == [(0, "compiled"), (1, "compiled"), (5, "torch")]
    shutil.rmtree(run_directory)
    assert list_seeds_and_backends(output_directory) == [(0, "compiled"), (1, "compiled")]


def test_stale_runs_of_another_backend_are_excluded(originals_directory, output_directory):
    shutil.copytree(originals_directory / "coauthor", output_directory, dirs_exist_ok=True)
    for run in collect_runs(output_directory, all_fingerprints=True).finished:
        if run.metadata["backend"] == "compiled":
            edit_run_metadata(run.path, lambda metadata: metadata["code"].update({"grouplearn.settings": "older"}))
    assert list_seeds_and_backends(output_directory) == [(1, "torch"), (2, "torch")]
    assert get_warning_categories(output_directory, "a16") == {"stale"}
    assert "mixed code" in {warning.category for warning in collect_runs(output_directory).load_warnings}


def test_differing_library_versions_cause_a_warning(output_directory):
    edit_run_metadata(
        next(output_directory.glob("runs/*a16*/seed0-*")),
        lambda metadata: metadata["versions"].update(numpy="0.1", torch="0.2"),
    )
    with pytest.warns(UserWarning, match=r"mix versions: numpy 0\.1 and [\d.]+\.$"):
        assert len(grouplearn.load_results(output_directory)) == 4
    assert get_warning_categories(output_directory, "a8") == set()


@pytest.mark.parametrize("copy_name", ["{} copy", "{} (2)", "Copy of {}", "backup"])
@pytest.mark.parametrize("source_pattern", ["runs/*a16*", "runs/*a16*/seed0-*"])
def test_copied_directory_counts_once(output_directory, source_pattern, copy_name):
    source = next(output_directory.glob(source_pattern))
    shutil.copytree(source, source.with_name(copy_name.format(source.name)))
    assert list_seeds_and_backends(output_directory, "") == [(0, "compiled"), (1, "compiled")] * 2
    assert get_warning_categories(output_directory, "a16") == {"duplicate"}


def test_run_renamed_to_another_seed_is_excluded(output_directory):
    source = next(output_directory.glob("runs/*a16*/seed0-*"))
    shutil.copytree(source, source.with_name(source.name.replace("seed0", "seed2")))
    assert (len(list_seeds_and_backends(output_directory)), get_warning_categories(output_directory, "a16")) == (
        2,
        {"misplaced"},
    )
    assert train_short_run(output_directory, "roster=a16", "seed=2").seed.tolist() == [2]


@pytest.mark.parametrize(("source", "destination"), [("runs", "runs/runs"), ("runs/*a16*/seed2-*", "runs/seed2-0")])
def test_misplaced_runs_cause_a_warning(originals_directory, output_directory, source, destination):
    shutil.copytree(next((originals_directory / "coauthor").glob(source)), output_directory / destination)
    for directory in (output_directory, output_directory / "runs"):
        with pytest.warns(UserWarning, match=f"{destination}: they belong in"):
            assert len(grouplearn.load_results(directory)) == 4
    assert (get_warning_categories(output_directory, "a16"), get_warning_categories(output_directory, "a8")) == (
        {"misplaced"},
        set(),
    )


def test_older_runs_get_the_defaults_of_newer_settings(output_directory):
    def delete_newer_settings(metadata):
        del metadata["condition"]["learner"]["n_step"], metadata["condition"]["env"]["options"]["pole_limit"]

    expected = [run.condition for run in collect_runs(output_directory).finished]
    for run_directory in output_directory.glob("runs/*a16*/seed*"):
        edit_run_metadata(run_directory, delete_newer_settings)
    assert [run.condition for run in collect_runs(output_directory).finished] == expected


def test_added_component_options_keep_condition_ids(monkeypatch):
    @dataclass
    class CartPoleWithNewOptions(CartPole):
        winds: tuple[float, ...] = declare_added_field((0.0,))
        engine: str = declare_unhashed_field("plain")

    condition = compose_run_config().condition
    expected, import_built_in = compute_condition_id(condition), registry._import_built_in
    monkeypatch.setattr(
        registry,
        "_import_built_in",
        lambda group, kind: CartPoleWithNewOptions if kind == "cartpole" else import_built_in(group, kind),
    )

    def compute_id_with_options(**options):
        return compute_condition_id(replace(condition, env=ComponentSpec("cartpole", condition.env.options | options)))

    assert (
        expected
        == compute_condition_id(compose_run_config().condition)
        == compute_id_with_options(winds=[0.0], engine="fast")
    )
    assert expected != compute_id_with_options(winds=(1.0,))
    options = read_condition(
        asdict(condition) | {"env": {"kind": "cartpole", "options": {"engine": "fast"}}}
    ).env.options
    assert (options["winds"], "engine" in options) == ((0.0,), False)


def test_score_table_marks_agents_that_never_updated(tmp_path, capsys):
    train_short_run(tmp_path, "roster=a16", "replay.warmup=33,9000")
    rows = [line for line in capsys.readouterr().out.splitlines() if "replay.warmup=" in line]
    assert ["never updated in 1/1" in row for row in rows] == [False, True]
