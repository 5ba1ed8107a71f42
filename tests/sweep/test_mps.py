"""The MPS daemon's lifetime, with a fake control program and a fake torch."""

import os
import signal
import subprocess
import sys
import time

import pytest

from grouplearn.sweep import hardware, mps

# As NVIDIA's: `-d` starts a daemon in the pipe directory, and a command fails unless one runs there.
FAKE_CONTROL = """#!/bin/sh
pipe="${CUDA_MPS_PIPE_DIRECTORY:-/nonexistent}/control"
if [ "$1" = -d ]; then
    [ -z "$FAKE_START_FAILS" ] && touch "$pipe" && echo "start $CUDA_VISIBLE_DEVICES" >> "$FAKE_LOG"
    exit
fi
[ -e "$pipe" ] || exit 1
read command
if [ "$command" = quit ]; then echo "quit $CUDA_VISIBLE_DEVICES" >> "$FAKE_LOG"; fi
"""
FAKE_TORCH = """
import os
from types import SimpleNamespace
def ones(size, device):
    if "FAKE_CLIENT_FAILS" in os.environ:
        raise RuntimeError("MPS client failed to connect to the MPS control daemon or the MPS server")
    return SimpleNamespace(sum=lambda: SimpleNamespace(item=int))
cuda = SimpleNamespace(device_count=lambda: 1, mem_get_info=lambda index: (10**11, 0))
cuda.get_device_properties = lambda index: SimpleNamespace(uuid="a")
"""
FIRST, SECOND = {"CUDA_VISIBLE_DEVICES": "3"}, {"CUDA_VISIBLE_DEVICES": "5"}


@pytest.fixture
def log(tmp_path, monkeypatch):
    """The file in which the fake daemons record their starts and stops."""
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text(FAKE_CONTROL)
    control.chmod(0o755)
    (tmp_path / "torch.py").write_text(FAKE_TORCH)
    (tmp_path / "log").touch()
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("FAKE_LOG", str(tmp_path / "log"))
    monkeypatch.delenv("CUDA_MPS_PIPE_DIRECTORY", raising=False)
    gpus = [hardware.Gpu("3", 10**11, 0, "GPU-a"), hardware.Gpu("5", 10**11, 1, "GPU-b")]
    monkeypatch.setattr(hardware, "list_gpus", lambda: gpus)
    return tmp_path / "log"


def test_only_a_gpu_with_several_workers_gets_a_daemon_which_stops_on_an_interrupt(log):
    with pytest.raises(KeyboardInterrupt), mps.share_gpus([FIRST, SECOND, FIRST]) as workers:
        directory = workers[0]["CUDA_MPS_PIPE_DIRECTORY"]
        assert os.stat(directory).st_mode & 0o077 == 0
        assert log.read_text() == "start GPU-a\n"
        raise KeyboardInterrupt
    assert workers[0] == workers[2]
    assert workers[0]["CUDA_VISIBLE_DEVICES"] == "GPU-a"
    assert workers[1] == SECOND
    assert log.read_text() == "start GPU-a\nquit GPU-a\n"
    assert not os.path.exists(directory)


def test_workers_beyond_the_client_limit_do_not_connect(log):
    with mps.share_gpus([FIRST] * 50) as workers:
        assert [worker == FIRST for worker in workers] == [False] * 48 + [True] * 2


@pytest.mark.parametrize("workers", [[{"CUDA_VISIBLE_DEVICES": ""}] * 2, [{}] * 2, [FIRST, SECOND]])
def test_workers_that_share_no_gpu_start_no_daemon(log, workers):
    with mps.share_gpus(workers) as environments:
        assert environments == workers
    assert log.read_text() == ""


def test_a_running_daemon_is_used_and_left_running(log, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    (tmp_path / "control").touch()
    with mps.share_gpus([FIRST] * 2) as workers:
        assert workers == [FIRST] * 2
    assert log.read_text() == ""


@pytest.mark.parametrize(
    ("failure", "expected_log"), [("FAKE_START_FAILS", ""), ("FAKE_CLIENT_FAILS", "start GPU-a\nquit GPU-a\n")]
)
def test_a_sweep_continues_without_a_daemon_that_does_not_work(log, monkeypatch, capsys, failure, expected_log):
    monkeypatch.setenv(failure, "1")
    with mps.share_gpus([FIRST] * 2) as workers:
        assert workers == [FIRST] * 2
        assert log.read_text() == expected_log
    assert "MPS does not work on GPU 3" in capsys.readouterr().err


def test_the_daemon_stops_when_the_sweeps_process_group_is_killed(log):
    script = """
import os, signal
from grouplearn.sweep import hardware, mps
hardware.list_gpus = lambda: [hardware.Gpu("3", 1, 0, "GPU-a")]
with mps.share_gpus([{"CUDA_VISIBLE_DEVICES": "3"}] * 2):
    os.killpg(0, signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script], start_new_session=True).returncode == -signal.SIGKILL
    deadline = time.monotonic() + 30
    while "quit" not in log.read_text() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert log.read_text() == "start GPU-a\nquit GPU-a\n"
