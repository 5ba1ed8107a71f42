"""The classification of a run directory, which the run planner, the loaders and the status command share."""

import shutil
from pathlib import Path

import pytest

from grouplearn.store.run_index import classify_run_directory
from grouplearn.utils.atomic_io import read_json


@pytest.fixture
def run_directory(tmp_path):
    (result_file,) = (Path(__file__).parents[1] / "data/format3").glob("runs/*/*/result.json")
    return shutil.copytree(result_file.parent, tmp_path / "run")


@pytest.mark.parametrize(
    ("files", "expected_state", "has_checkpoint"),
    [
        ({}, "unfinished", False),
        ({"checkpoint.npz": ""}, "unfinished", True),
        ({"error.txt": ""}, "failed", False),
        ({"error.txt": "", "checkpoint.npz": ""}, "failed", True),
        ({"weights.safetensors": ""}, "corrupt", False),
        ({"result.json": "{"}, "corrupt", False),
        ({"run.json": '{"format": 99}', "error.txt": "", "checkpoint.npz": ""}, "newer format", False),
    ],
)
def test_run_without_a_valid_result_is_classified_by_its_files(tmp_path, files, expected_state, has_checkpoint):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    classification = classify_run_directory(tmp_path)
    assert classification[:3] == (expected_state, None, has_checkpoint)
    assert bool(classification.error_message) == (expected_state in ("corrupt", "newer format"))


def test_modified_log_is_corrupt_only_with_verify(run_directory):
    (run_directory / "episodes.csv").write_text("modified")
    assert classify_run_directory(run_directory).state == "corrupt"
    assert classify_run_directory(run_directory, verify=False).state == "finished"


def test_finished_run_must_match_expected_run(run_directory):
    metadata = read_json(run_directory / "run.json")
    condition_id, seed = metadata["condition_id"], metadata["seed"]
    expected_result = read_json(run_directory / "result.json")
    assert classify_run_directory(run_directory, expected_run=(condition_id, seed))[:2] == ("finished", expected_result)
    assert classify_run_directory(run_directory, expected_run=(condition_id, seed + 1)).state == "corrupt"
