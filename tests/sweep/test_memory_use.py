"""A run's peak memory, against the estimate that decides how many workers start."""

import subprocess
import sys

import numpy as np
from conftest import compose_run_config

from grouplearn.replay import buffer
from grouplearn.replay.batch import RowLayout
from grouplearn.store import checkpoint
from grouplearn.sweep.resources import ResourceEstimator


def test_estimate_covers_the_libraries_that_minatar_imports(tmp_path):
    overrides = ["env=minatar", "train.max_steps=20", "replay.capacity=1000", "replay.warmup=100", "eval.episodes=1"]
    overrides += ["device=cpu", "workers=0", f"output_dir={tmp_path}"]
    script = f"from grouplearn.cli.main import main; main({overrides}); print(open('/proc/self/status').read())"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    peak_bytes = 1024 * int(result.stdout.split("VmHWM:")[1].split()[0])
    if "Compiling" not in result.stderr:  # the compiler's memory is needed once for each installation
        assert peak_bytes < ResourceEstimator().estimate_resources(compose_run_config(*overrides)).memory_bytes
    assert ResourceEstimator().estimate_resources(compose_run_config(*overrides)).memory_bytes < 2 * peak_bytes


def test_loading_a_replay_buffer_releases_each_chunk_of_the_checkpoint(tmp_path, monkeypatch):
    source, target = (buffer.ReplayBuffer(100, RowLayout(3)) for _ in range(2))
    monkeypatch.setattr(buffer, "CHUNK_BYTES", source.table[:30].nbytes)
    source.table[:95] = np.random.default_rng(0).random(source.table[:95].shape)
    source.added_count = source.size = 95
    checkpoint.save_checkpoint(tmp_path / "checkpoint.npz", source.state())
    state = checkpoint.load_checkpoint(tmp_path / "checkpoint.npz")
    assert [len(chunk) for chunk in state["rows"]] == [30, 30, 30, 5]
    target.load(state)
    assert (state["rows"], target.size) == ([], 95)
    np.testing.assert_array_equal(target.table, source.table)
