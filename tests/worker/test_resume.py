"""An interrupted and resumed run gives the same results as an uninterrupted one."""

import contextlib
import os
import random
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
from conftest import (
    PLUGINS_DIRECTORY,
    build_interrupt_overrides,
    interrupt_training,
    read_all_run_contents,
    read_run_contents,
    run_cli_in_process,
    start_cli,
    train_short_run,
)

import grouplearn

UNBUFFERED_ENVIRON = os.environ | {"PYTHONUNBUFFERED": "1"}
CONTINUOUS_ENV_OVERRIDES = "env=gym env.id=continuous_envs:Aim-v0 replay.warmup=8 learner.batch_size=8 device=cpu"
OVERRIDES_BY_CASE = {
    "group": "selector=performance",
    "private": "sharing=private learner.n_step=3 replay.capacity=40",
    "selective": "sharing=selective sharing.window=20 replay.prioritized=true",
    "mixed": "sharing=mixed roster=a16_a16_a16 replay.prioritized=true",
    "plug-in": "sharing._target_=toy_plugins.RandomSharing",
    "per-agent settings": "agents.a16.learner.n_step=3 agents.a16.replay.prioritized=true agents.a64.learner.gamma=0.5",
    "frozen": "agents.a64.frozen=true sharing=selective",
    "plug-in algorithm": "agents.a16.algorithm._target_=algorithms.NoisyTargets",
    "voters": "protocol=cs_dqn sharing=class_specific",
    "maze": "env=maze sharing=class_specific learner.updates_per_step=1",
    "lander": "env=lunar_lander",
    "torch": "backend=torch",
    "torch voters": "backend=torch env=lunar_lander sharing=class_specific learner.update_every=20",
    "dropout": "network=dropout device=cpu",
    "frames": "env=gym env.id=toy_plugins:BrightSide-v0 roster=a8_a8 replay.warmup=8 replay.capacity=30 "
    "learner.batch_size=8 device=cpu",
    "selective frames": "env=gym env.id=toy_plugins:BrightSide-v0 roster=a8_a8 replay.warmup=8 replay.capacity=30 "
    "learner.batch_size=8 device=cpu sharing=selective",
    "torch frames": "env=gym env.id=toy_plugins:BrightSide-v0 replay.warmup=8 replay.capacity=30 learner.batch_size=8 "
    "device=cpu backend=torch",
    "SAC": f"{CONTINUOUS_ENV_OVERRIDES} roster=a16_a8 learner.n_step=2 replay.prioritized=true sharing=selective",
    "torch SAC": f"{CONTINUOUS_ENV_OVERRIDES} roster=a8 network=dropout",
}


@pytest.mark.parametrize("case", OVERRIDES_BY_CASE)
def test_resumed_run_equals_uninterrupted_run(tmp_path, case, capsys):
    interrupt_overrides = build_interrupt_overrides(tmp_path)
    if "SAC" in case:  # SAC has no ε schedule, so a stop criterion sends the signal
        interrupt_overrides = [
            "solved._target_=toy_plugins.InterruptingCriterion",
            "solved.episode=5",
            f"solved.flag_file={tmp_path / 'flag'}",
        ]
    overrides = [*OVERRIDES_BY_CASE[case].split(), *interrupt_overrides]
    uninterrupted = train_short_run(tmp_path / "uninterrupted", *overrides, config_dir=PLUGINS_DIRECTORY)
    checkpoint = interrupt_training(tmp_path, *overrides)
    with pytest.warns(UserWarning, match="unfinished"):
        assert grouplearn.load_results(tmp_path / "resumed").empty
    assert len(grouplearn.load_episodes(tmp_path / "resumed", unfinished=True)) == 5
    with (checkpoint.parent / "episodes.csv").open("a") as log:
        log.write("6,a line written after the checkpoint, cut sho")
    (tmp_path / "flag").touch()  # a run that restarted from scratch would be interrupted again
    resumed = train_short_run(tmp_path / "resumed", *overrides, config_dir=PLUGINS_DIRECTORY)
    assert "1 resumable" in capsys.readouterr().out
    assert read_run_contents(resumed.run_dir[0]) == read_run_contents(uninterrupted.run_dir[0])
    assert not checkpoint.exists()


@pytest.mark.parametrize("file_name", ["checkpoint.npz", "episodes.csv"])
@pytest.mark.parametrize("is_zero_filled", [False, True])
def test_corrupt_checkpoint_is_reported_and_kept(tmp_path, file_name, is_zero_filled, capsys):
    overrides = build_interrupt_overrides(tmp_path)
    run_directory = interrupt_training(tmp_path, *overrides).parent
    size = (run_directory / file_name).stat().st_size
    os.truncate(run_directory / file_name, 200)
    if is_zero_filled:
        os.truncate(run_directory / file_name, size)
    resumed = train_short_run(tmp_path / "resumed", *overrides, config_dir=PLUGINS_DIRECTORY)
    assert "is corrupt" in capsys.readouterr().err
    assert (run_directory / "checkpoint.damaged").exists()
    assert read_run_contents(resumed.run_dir[0]) == read_run_contents(
        train_short_run(tmp_path / "uninterrupted", *overrides, config_dir=PLUGINS_DIRECTORY).run_dir[0]
    )


def test_sigusr2_is_delivered_after_the_checkpoint_and_may_be_ignored(tmp_path):
    checkpoints_at_signal = []
    previous_handler = signal.signal(
        signal.SIGUSR2, lambda *_: checkpoints_at_signal.extend(tmp_path.glob("runs/*/*/checkpoint.npz"))
    )
    try:
        results = train_short_run(tmp_path, "epsilon=faulty", "epsilon.fault=SIGUSR2", config_dir=PLUGINS_DIRECTORY)
    finally:
        signal.signal(signal.SIGUSR2, previous_handler)
    assert (len(checkpoints_at_signal), results.episodes[0]) == (1, 8)


def wait_until(predicate):
    deadline = time.monotonic() + 120
    while not (result := predicate()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def have_exited(processes):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes)


def test_sweep_killed_at_random_times_gives_identical_runs(tmp_path):
    """Set GROUPLEARN_KILLS=50 for the long version."""
    kill_count = int(os.environ.get("GROUPLEARN_KILLS", "4"))
    sweep_overrides = [
        "roster=a16,a32_a16",
        "sharing=shared,selective",
        "train.episodes=60",
        f"seed=range({2 * kill_count})",
    ]
    run_cli_in_process(*sweep_overrides, "workers=0", f"output_dir={tmp_path / 'uninterrupted'}")
    command, rng = [*sweep_overrides, f"output_dir={tmp_path / 'killed'}"], random.Random(0)

    def get_latest_write_time():
        with contextlib.suppress(FileNotFoundError):
            return max((path.stat().st_mtime_ns for path in tmp_path.glob("killed/runs/*/*/run.json")), default=0)

    has_resumed = False
    for _ in range(kill_count):
        previous_write_time = get_latest_write_time()
        process = start_cli(
            *command, "workers=2", "checkpoint_seconds=0.005", start_new_session=True, env=UNBUFFERED_ENVIRON
        )
        wait_until(lambda previous_write_time=previous_write_time: (get_latest_write_time() or 0) > previous_write_time)
        time.sleep(rng.uniform(0.02, 0.15))
        os.killpg(process.pid, signal.SIGKILL)
        has_resumed |= "resumable" in process.communicate()[0]
    assert " new" in run_cli_in_process(*command, "workers=0")
    assert has_resumed  # otherwise, restarting every run from scratch would pass
    assert read_all_run_contents(tmp_path / "killed") == read_all_run_contents(tmp_path / "uninterrupted")


@pytest.fixture
def start_long_sweep(tmp_path):
    """A function that starts an endless sweep, which is killed after the test or after 90 seconds."""
    with contextlib.ExitStack() as cleanup:

        def start_sweep(*extra_overrides):
            sweep_overrides = [
                "train.episodes=1000000",
                "seed=range(3)",
                "workers=2",
                f"output_dir={tmp_path}",
                *extra_overrides,
            ]
            process = start_cli(*sweep_overrides, start_new_session=True)

            def kill_sweep():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

            watchdog = threading.Timer(90, kill_sweep)
            watchdog.start()
            cleanup.callback(kill_sweep)
            cleanup.callback(watchdog.cancel)
            wait_until(lambda: len(list(tmp_path.glob("runs/*/*/episodes.csv"))) == 2)
            return process, psutil.Process(process.pid).children(recursive=True)

        yield start_sweep


@pytest.mark.parametrize("stop_method", ["Ctrl-C", "SIGTERM", "SIGKILL"])
def test_stopping_the_parent_checkpoints_each_run_and_leaves_no_orphan(tmp_path, start_long_sweep, stop_method):
    process, children = start_long_sweep()
    if stop_method == "Ctrl-C":
        os.killpg(process.pid, signal.SIGINT)
    else:
        process.send_signal(getattr(signal, stop_method))
    output = process.communicate(timeout=60)[0]
    wait_until(lambda: have_exited(children))
    assert len(list(tmp_path.glob("runs/*/*/checkpoint.npz"))) == 2
    assert not list(tmp_path.glob("runs/*/*/error.txt"))
    if stop_method != "SIGKILL":
        assert (process.returncode, "same command again" in output, "Traceback" in output) == (130, True, False), output


LONG_EPISODE_OVERRIDES = [
    "env=gym",
    "env.id=toy_plugins:Spaces-v0",
    "env.kwargs.space=discrete",
    "train.max_steps=null",
]


def test_second_sigterm_still_waits_for_the_episode(tmp_path, start_long_sweep):
    """`timeout` and `make` each forward SIGTERM, so one request to stop arrives twice."""
    process, _ = start_long_sweep(*LONG_EPISODE_OVERRIDES, "env.max_steps=20000", f"--config-dir={PLUGINS_DIRECTORY}")
    process.terminate()
    assert any("Ctrl-C again" in line for line in process.stdout)
    process.terminate()
    process.communicate(timeout=60)
    assert len(list(tmp_path.glob("runs/*/*/checkpoint.npz"))) == 2


def test_second_ctrl_c_does_not_wait_for_the_episode(tmp_path, start_long_sweep):
    process, children = start_long_sweep(
        *LONG_EPISODE_OVERRIDES, "env.max_steps=1e9", f"--config-dir={PLUGINS_DIRECTORY}"
    )
    os.killpg(process.pid, signal.SIGINT)
    assert any("Ctrl-C again" in line for line in process.stdout)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=60)[0]
    wait_until(lambda: have_exited(children))
    assert process.returncode == 130
    assert not list(Path(tmp_path).glob("runs/*/*/checkpoint.npz"))
