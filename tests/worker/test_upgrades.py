"""Stored runs stay finished across releases, unless a declared results change or a user's edit affects them."""

import json
import re
import shutil
import signal
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from conftest import PLUGINS_DIRECTORY, compose_run_config, train_short_run, update_checksums

import grouplearn
from benchmarks import compare_release_cases, release_manifest
from grouplearn.config import identity
from grouplearn.plugins import distributions, source_hashing
from grouplearn.plugins.registry import BUILT_IN_COMPONENTS
from grouplearn.store import checkpoint, provenance
from grouplearn.store.run_index import collect_runs
from grouplearn.sweep.resources import ResourceEstimator
from grouplearn.training.progress import Progress
from grouplearn.worker import fingerprint, results_changes

pytestmark = pytest.mark.filterwarnings("ignore:Excluded", "ignore:These runs")

# Stored by 0.3.1, on Python 3.13 with Gymnasium 1.2.2 and Box2D 2.3.10. Seed 1 was interrupted.
RELEASE_DIRECTORY = Path(__file__).parents[1] / "data/release_0.3.1"
STORED_OVERRIDES = ["roster=a4", "replay.capacity=64"]
EDITED_MODULE = "grouplearn.training.trainer"
MODULE_IN_0_3_1 = "grouplearn.training.loop"  # the trainer's module in that release


@pytest.fixture(autouse=True)
def released_source():
    """Treat the checkout as released. The manifest is out of date during development."""
    with release_manifest.assume_released():
        yield


@pytest.fixture
def output_directory(tmp_path):
    return shutil.copytree(RELEASE_DIRECTORY, tmp_path / "outputs")


@pytest.fixture
def run_command(output_directory, capsys):
    """A function that trains into `output_directory`, and returns the printed plan, starting at its run counts."""

    def train_and_read_plan(*overrides):
        train_short_run(output_directory, *STORED_OVERRIDES, *overrides)
        return capsys.readouterr().out.partition("\n\n")[0].split(": ", 1)[1]

    return train_and_read_plan


def edit_source(monkeypatch, module=EDITED_MODULE):
    read_source = source_hashing.read_source

    def read_edited(name, file):
        return read_source(name, file)._replace(digest="edited") if name == module else read_source(name, file)

    monkeypatch.setattr(source_hashing, "read_source", read_edited)
    monkeypatch.setattr(fingerprint, "_read_source_cached", read_edited)


def publish_release(monkeypatch, *changes):
    """Simulate a later release, which edits one module and declares `changes`."""
    edit_source(monkeypatch)
    manifest = provenance.Manifest("later", provenance.load_manifest().digests | {EDITED_MODULE: "edited"})
    load_manifest = provenance.load_manifest
    monkeypatch.setattr(provenance, "load_manifest", lambda *path: load_manifest(*path) if path else manifest)
    monkeypatch.setattr(results_changes, "RESULTS_CHANGES", [*results_changes.RESULTS_CHANGES, *changes])


def list_finished_seeds(directories):
    condition_id = identity.compute_condition_id(
        compose_run_config(*STORED_OVERRIDES, "train.episodes=8", "eval.episodes=2", "eval.every=4").condition
    )
    return [run.metadata["seed"] for run in collect_runs(directories).finished if run.condition_id == condition_id]


def test_runs_of_0_3_1_are_finished_resume_and_extend(run_command, output_directory, tmp_path):
    assert run_command("seed=0,1,2").startswith("1 finished, 1 resumable, 1 new.")
    assert run_command("seed=0,1,2").startswith("3 finished.")
    assert list_finished_seeds(output_directory) == [0, 1, 2]
    assert not collect_runs(output_directory).exclusions
    assert run_command("train.episodes=10").startswith("1 extended.")
    for overrides in (["seed=1"], ["train.episodes=10"]):
        runs = [
            train_short_run(directory, *STORED_OVERRIDES, *overrides)
            for directory in (output_directory, tmp_path / "uninterrupted")
        ]
        assert "+" not in runs[0].fingerprint[0]
        logs = [pd.read_csv(f"{run.run_dir[0]}/episodes.csv") for run in runs]
        pd.testing.assert_frame_equal(*logs, rtol=1e-3)  # another CPU model may round differently


def test_lunar_lander_runs_are_finished_with_either_box2d_build(run_command):
    pytest.importorskip("Box2D")
    assert run_command("env=lunar_lander", "env.max_steps=10").startswith("1 finished.")


def test_runs_of_equivalent_releases_pool_without_a_command(output_directory, tmp_path):
    train_short_run(tmp_path / "coauthor", *STORED_OVERRIDES, "seed=7")
    assert list_finished_seeds([output_directory, tmp_path / "coauthor"]) == [0, 7]
    shutil.copytree(tmp_path / "coauthor", output_directory, dirs_exist_ok=True)
    assert list_finished_seeds(output_directory) == [0, 7]
    assert "mixed code" not in {warning.category for warning in collect_runs(output_directory).load_warnings}


def test_declared_results_change_makes_only_its_conditions_stale(run_command, output_directory, monkeypatch):
    prioritized = ["replay.prioritized=true", "replay.beta_steps=100000"]
    assert re.match(r"1 stale\..*\nResults changed: prioritized replay", run_command(*prioritized))
    run_command("learner.gamma=0.5,0.6", "seed=0,1")
    publish_release(monkeypatch, results_changes.ResultsChange("γ", lambda run: run.condition.learner.gamma == 0.5))
    assert re.match(r"1 finished, 1 stale\..*\nResults changed: γ\.", run_command("learner.gamma=0.5,0.6"))
    assert run_command(*prioritized).startswith("1 finished.")
    assert run_command().startswith("1 finished.")
    # No command has checked the LunarLander run against these changes.
    with pytest.warns(UserWarning, match="predate a release that may change their results: γ"):
        seeds = grouplearn.load_results(output_directory).groupby("learner.gamma").seed.agg(list)
    assert (seeds[0.5], seeds[0.6]) == ([0], [0, 1])
    shutil.rmtree(next(output_directory.glob("runs/lunar_lander*")))
    assert "mixed code" not in {warning.category for warning in collect_runs(output_directory).load_warnings}


def test_equivalent_release_keeps_the_fingerprint(monkeypatch):
    before = ResourceEstimator().estimate_resources(compose_run_config()).code
    publish_release(monkeypatch, results_changes.ResultsChange("unrelated", lambda run: run.spaces.has_images))
    after = ResourceEstimator().estimate_resources(compose_run_config()).code
    assert (after.fingerprint == before.fingerprint, after.digests == before.digests) == (True, False)


def test_edited_module_makes_runs_stale_and_is_reported(run_command, output_directory, monkeypatch):
    edit_source(monkeypatch)
    assert re.match(rf"1 stale\..*\n{EDITED_MODULE} has changed\.", run_command("seed=1"))
    assert list_finished_seeds(output_directory) == [1]
    with pytest.raises(SystemExit, match=EDITED_MODULE), mock.patch("sys.argv", ["release_manifest", "--check"]):
        release_manifest.main()


@pytest.mark.parametrize("module", [MODULE_IN_0_3_1, "grouplearn.module_that_a_release_renames"])
def test_run_of_an_edited_0_3_1_is_stale(run_command, output_directory, module):
    for result_file in output_directory.glob("runs/*/*/result.json"):
        metadata = json.loads(result_file.with_name("run.json").read_text())
        assert MODULE_IN_0_3_1 in metadata["code"]
        metadata["code"][module] = "edited"
        result_file.with_name("run.json").write_text(json.dumps(metadata))
        update_checksums(result_file.parent)
    for checkpoint_file in output_directory.glob("runs/*/*/checkpoint.npz"):
        shutil.rmtree(checkpoint_file.parent)
    assert re.match(rf"1 stale\..*\n{module} has changed", run_command())


def test_unverified_library_version_makes_runs_stale(run_command, monkeypatch):
    monkeypatch.setattr(distributions, "get_build_id", lambda name: "99.0")
    assert re.match(r"1 stale\..*\ngymnasium 1\.2\.2 is now gymnasium 99\.0\.", run_command())


def test_device_auto_accepts_the_device_that_an_earlier_release_selected(run_command, output_directory):
    for run_file in output_directory.glob("runs/*/*/run.json"):
        run_file.write_text(json.dumps(json.loads(run_file.read_text()) | {"backend": "torch", "device": "cuda"}))
        if run_file.with_name("result.json").exists():
            update_checksums(run_file.parent)
    assert run_command().startswith("1 finished.")
    assert list_finished_seeds(output_directory) == [0]
    assert re.match(r"1 stale\..*\nStored runs used backend=torch device=cuda\.", run_command("device=cpu"))


@pytest.mark.parametrize(
    ("expression", "is_affected"), [("x + self.training", True), ("x  # self.training is not read", False)]
)
def test_only_plugin_networks_that_read_their_mode_are_affected(tmp_path, expression, is_affected):
    (tmp_path / "network.py").write_text(f"def forward(self, x):\n    return {expression}")
    condition = mock.Mock(agent_settings=[mock.Mock(has_custom_network=True)])
    properties = mock.Mock(condition=condition, user_files=[str(tmp_path / "network.py")], libraries=["gymnasium"])
    assert results_changes.RESULTS_CHANGES[1].affects(properties) == is_affected


def test_every_library_version_that_trained_a_run_is_recorded(output_directory):
    end_episode = Progress.end_episode

    def end_episode_and_interrupt(*arguments):
        end_episode(*arguments)
        signal.raise_signal(signal.SIGINT)

    overrides = [*STORED_OVERRIDES, "train.episodes=11"]
    with mock.patch.object(Progress, "end_episode", end_episode_and_interrupt), pytest.raises(KeyboardInterrupt):
        train_short_run(output_directory, *overrides)
    run_directory = train_short_run(output_directory, *overrides).run_dir[0]
    metadata = json.loads(Path(run_directory, "run.json").read_text())
    assert [versions["gymnasium"] for versions in metadata["earlier_versions"]] == ["1.2.2"]
    assert metadata["versions"]["gymnasium"] == distributions.get_version("gymnasium")
    with pytest.warns(UserWarning, match=r"mix versions: gymnasium 1\.2\.2 and"):
        grouplearn.load_results(run_directory)


def test_compare_release_covers_every_environment_algorithm_and_sharing_rule():
    all_overrides = {override for overrides in compare_release_cases.CASES.values() for override in overrides.split()}
    defaults = {"env=cartpole", "sharing=shared", "algorithm=dqn", "algorithm=sac"}  # the last follow from the actions
    assert {
        f"{group}={kind}" for group in ("env", "sharing", "algorithm") for kind in BUILT_IN_COMPONENTS[group]
    } <= all_overrides | defaults | {"algorithm=qr_dqn", "env=pettingzoo"}  # the last release has neither


@pytest.mark.parametrize("file_name", ["checkpoint.npz", "state.npz"])
def test_checkpoint_without_plugin_state_is_not_resumed(tmp_path, capsys, file_name):
    overrides = ["roster=a4", "epsilon=none", "epsilon._target_=stateful.decay_by_module_list", "keep_state=true"]
    run_directory = Path(train_short_run(tmp_path, *overrides, config_dir=PLUGINS_DIRECTORY).run_dir[0])
    saved = checkpoint.load_checkpoint(run_directory / "state.npz")
    del saved["trainer"]["plugins"]  # as 0.3.1 wrote it
    checkpoint.save_checkpoint(run_directory / file_name, saved)
    if file_name == "checkpoint.npz":
        (run_directory / "result.json").unlink()
    else:
        overrides.append("train.episodes=9")
    with mock.patch.object(Progress, "end_episode", autospec=True, side_effect=Progress.end_episode) as end_episode:
        results = train_short_run(tmp_path, *overrides, config_dir=PLUGINS_DIRECTORY)
    assert end_episode.call_count == results.episodes[0]
    assert "did not save the state of decay_by_module_list" in capsys.readouterr().err
