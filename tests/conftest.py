"""Pytest hooks and fixtures, and the helpers that tests use to plan, train and read runs."""

import contextlib
import functools
import gc
import io
import logging
import os
import re
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from hydra.core.config_store import ConfigStore
from hypothesis import settings

import grouplearn
from grouplearn import api
from grouplearn.cli import main
from grouplearn.config.compose import Composer
from grouplearn.store import integrity, layout
from grouplearn.sweep import hardware
from grouplearn.sweep.resources import ResourceEstimator
from grouplearn.training.factory import build_trainer
from grouplearn.utils.atomic_io import read_json
from grouplearn.utils.extras import EXTRA_BY_MODULE
from grouplearn.worker.fingerprint import record_loaded_modules

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Without bytecode files, each command and worker under test would parse the entire package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

REPOSITORY_ROOT = Path(__file__).parents[1]
PLUGINS_DIRECTORY = Path(__file__).parent / "user_code"
SHORT_RUN_OVERRIDES = ["train.episodes=8", "eval.episodes=2", "eval.every=4"]


def pytest_sessionstart(session):
    """Compile the kernels in two processes before the xdist workers start, so that none is compiled twice."""
    if not session.config.pluginmanager.has_plugin("dsession"):  # only the xdist controller has this plugin
        return
    files = [
        path
        for path in sorted(REPOSITORY_ROOT.glob("grouplearn/**/*.py"))
        if b"\n@compile_entry_point(" in path.read_bytes()
    ]
    modules = [".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts) for path in files]
    halves = [", ".join(modules[offset::2]) for offset in (0, 1)]
    for process in [subprocess.Popen([sys.executable, "-c", f"import {half}"], cwd=REPOSITORY_ROOT) for half in halves]:
        process.wait()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Send the tests that share a module-scoped fixture to one xdist worker, so that it is created once."""
    for item in items:
        for name, definitions in item._fixtureinfo.name2fixturedefs.items():
            if definitions[-1].scope == "module":
                item.add_marker(pytest.mark.xdist_group(name))


def pytest_collection_finish():
    gc.freeze()  # each torch run ends with a garbage collection, which would scan everything that the tests import


@pytest.fixture(scope="session", autouse=True)
def cached_composers():
    """Reuse the composers of this repository's config files, which no test changes. Reading them dominates planning."""
    # A launcher that runs a job in this process replaces Hydra's ConfigStore, so the store is in the cache key.
    get_cached_composer = functools.cache(lambda config_dir, _store: Composer(config_dir))

    def get_composer(config_dir):
        is_in_repository = config_dir in (None, str(PLUGINS_DIRECTORY))
        return get_cached_composer(config_dir, ConfigStore.instance()) if is_in_repository else Composer(config_dir)

    with mock.patch.object(api, "Composer", get_composer):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not hardware.list_gpus():
        pytest.skip("needs a GPU")


def skip_if_extra_is_missing(report, error_text):
    """Turn a failed `report` into a skip if `error_text` says that an extra is missing, and it really is."""
    for module, extra in EXTRA_BY_MODULE.items() if report.failed else ():
        if re.search(f"{module} is not installed|No module named '{module}'", error_text) and not find_spec(module):
            report.outcome = "skipped"
            report.longrepr = (report.fspath, 0, f"Skipped: needs {module}, of the '{extra}' extra")
            break
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    error = call.excinfo.value if call.excinfo else ""
    return skip_if_extra_is_missing((yield), f"{error} {getattr(error, 'stderr', '')}")  # stderr: of a subprocess


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return skip_if_extra_is_missing(report, report.longreprtext)


def combine_overrides(*override_lists):
    """Concatenate `override_lists`. A later override replaces an earlier one with the same key."""
    return list(
        {
            override.lstrip("+").partition("=")[0]: override for overrides in override_lists for override in overrides
        }.values()
    )


def compose_run_config(*overrides, config_dir=None):
    """Return the config of the single run that `overrides` request."""
    (config,) = grouplearn.plan(overrides, config_dir)
    return config


def make_trainer(*overrides, config_dir=None):
    """Return the trainer of the single run that `overrides` request."""
    config = compose_run_config(*overrides, config_dir=config_dir)
    return build_trainer(config, ResourceEstimator().estimate_resources(config).placement)


def train_short_run(output_directory, *overrides, config_dir=None):
    """Train into `output_directory` and return the results. `overrides` replace the short, in-process defaults."""
    return grouplearn.run(
        combine_overrides(SHORT_RUN_OVERRIDES, ["workers=0", f"output_dir={output_directory}"], overrides), config_dir
    )


def start_cli(*arguments, module="grouplearn", **popen_options):
    """Start `python -m module` with `arguments`, with stdout and stderr in one pipe."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **popen_options)


def run_cli(*arguments, expect=0, **popen_options):
    """Run the CLI in a subprocess, assert that its exit status is `expect`, and return its output."""
    process = start_cli(*arguments, **popen_options)
    output = process.communicate(timeout=200)[0]
    assert process.returncode == expect, output
    return output


def run_cli_in_process(*arguments, expect=0, main=main.main):
    """Do what `run_cli` does, but in this process. This saves two seconds if the test needs no separate process."""
    output, status = io.StringIO(), 0
    record_loaded_modules()  # otherwise a plug-in that a test just wrote counts as edited since its import
    with (
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        # hydra.main modifies sys.argv and the root logger.
        mock.patch.object(sys, "argv", ["grouplearn"]),
        mock.patch.multiple(logging.root, handlers=[], level=logging.root.level),
    ):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as system_exit:
            status = system_exit.code
    assert status == expect, output.getvalue()
    return output.getvalue()


def read_run_contents(run_directory):
    """Return the logs and arrays in `run_directory` that the run's config and seed determine, by name."""
    run_directory = Path(run_directory)
    contents = {name: (run_directory / name).read_text() for name in ("episodes.csv", "evaluations.csv")}
    for name in ("weights.safetensors", "samples.safetensors"):
        contents |= {
            f"{name}/{key}": np.ascontiguousarray(value).tobytes()
            for key, value in safetensors.numpy.load_file(run_directory / name).items()
        }
    return contents


def update_checksums(run_directory):
    """Recompute the checksums in `run_directory`, so that a test's edits are not detected as corruption."""
    integrity.write_result(Path(run_directory), read_json(Path(run_directory) / layout.RESULT_FILE))


def read_all_run_contents(output_directory):
    """Return `read_run_contents` of each run in `output_directory`, by condition id and seed."""
    runs = grouplearn.load_results(output_directory).drop_duplicates("run_id")
    return {(run.condition_id, run.seed): read_run_contents(run.run_dir) for run in runs.itertuples()}


def build_interrupt_overrides(tmp_path, fault="SIGINT"):
    """Return overrides that trigger `fault` in episode 4, once, if the file `tmp_path / "flag"` exists."""
    return ["epsilon=faulty", f"epsilon.fault={fault}", "epsilon.episode=4", f"epsilon.flag_file={tmp_path / 'flag'}"]


def interrupt_training(tmp_path, *overrides):
    """Train into `tmp_path / "resumed"` until the injected interrupt, and return the path of the checkpoint."""
    (tmp_path / "flag").touch()
    with pytest.raises(KeyboardInterrupt):
        train_short_run(tmp_path / "resumed", *overrides, config_dir=PLUGINS_DIRECTORY)
    (checkpoint,) = tmp_path.glob("resumed/runs/*/*/checkpoint.npz")
    return checkpoint
