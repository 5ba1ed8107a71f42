"""Launcher jobs that retrain a finished run to add a recording."""

import os
from pathlib import Path

from conftest import train_short_run

from grouplearn.store import layout
from grouplearn.store.recording import get_staging_directory
from grouplearn.sweep import cluster
from grouplearn.sweep.requeue import MAX_STALL_COUNT, Requeuer


def test_retrained_run_counts_stalls_and_records_a_crash(tmp_path):
    run_directory = Path(train_short_run(tmp_path, "roster=a8", "train.episodes=1").run_dir[0])
    assert cluster._fail_unfinished_runs([run_directory], "killed") == []
    staging_directory, stall_file = get_staging_directory(run_directory), tmp_path / "stalls.json"
    os.makedirs(staging_directory)
    for _ in range(MAX_STALL_COUNT):
        requeuer = Requeuer(stall_file, [run_directory])
        assert not requeuer.has_reached_stall_limit(run_directory)
        requeuer._record_timeout(is_stalled=True)
    assert Requeuer(stall_file, [run_directory]).has_reached_stall_limit(run_directory)
    progress = requeuer._read_progress()
    (staging_directory / layout.CHECKPOINT_FILE).touch()
    assert requeuer._read_progress() != progress
    assert [outcome.status for outcome in cluster._fail_unfinished_runs([run_directory], "killed")] == ["failed"]
    assert (run_directory / layout.ERROR_FILE).read_text() == "killed\n"
    assert (run_directory / layout.RESULT_FILE).exists()
