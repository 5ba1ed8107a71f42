"""The warning about pretrained agents that were trained by different code."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import train_short_run, update_checksums

from benchmarks import release_manifest
from grouplearn.store.load_warnings import find_run_mismatches
from grouplearn.store.run_index import collect_runs

RELEASE_DIRECTORY = Path(__file__).parents[1] / "data/release_0.3.1"
TEACHER_OVERRIDES = ["roster=a4", "replay.capacity=64"]


def has_pretrained_warning(output_directory):
    runs = collect_runs(output_directory).finished
    assert len(runs) == 2
    return any("pretrained agents" in warning.message for warning in find_run_mismatches(runs))


@pytest.mark.parametrize("change", ["edited_module", "different_backend", "deleted_run"])
def test_teachers_of_different_releases_cause_a_warning_unless_their_provenance_is_equivalent(tmp_path, change):
    teacher_directory, student_directory = shutil.copytree(RELEASE_DIRECTORY, tmp_path / "teachers"), tmp_path / "out"
    with release_manifest.assume_released():
        teachers = train_short_run(teacher_directory, *TEACHER_OVERRIDES, "seed=0,2")
        assert teachers.fingerprint.nunique() == 2  # 0.3.1 trained seed 0
        old_run = Path(teachers.run_dir[0])
        train_short_run(student_directory, "roster=a4", f"agents.a4.weights={old_run.parent}", "seed=0,2")
        assert not has_pretrained_warning(student_directory)

        metadata = json.loads((old_run / "run.json").read_text())
        if change == "edited_module":
            metadata["code"]["grouplearn.settings"] = "edited"
        elif change == "different_backend":
            metadata["backend"] = "torch"
        (old_run / "run.json").write_text(json.dumps(metadata))
        update_checksums(old_run)
        if change == "deleted_run":
            shutil.rmtree(old_run)
        assert has_pretrained_warning(student_directory)
