"""The extras in pyproject.toml, the error for a missing extra, and the Makefile's check of the Python version."""

import shlex
import subprocess
import sys
import tomllib

import pytest
from conftest import REPOSITORY_ROOT, train_short_run
from packaging.requirements import Requirement

from grouplearn import UsageError
from grouplearn.utils import extras

DECLARED_EXTRAS = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def hide_modules(monkeypatch, *modules):
    find_spec = extras.find_spec
    monkeypatch.setattr(extras, "find_spec", lambda name: None if name in modules else find_spec(name))


def test_every_extra_has_a_module():
    assert set(extras.EXTRA_BY_MODULE.values()) == DECLARED_EXTRAS.keys() - {"dev"}


def test_atari_extra_requires_opencv():
    """Gymnasium's AtariPreprocessing imports cv2, which neither Gymnasium nor ale-py installs."""
    assert "opencv-python-headless" in {Requirement(line).name for line in DECLARED_EXTRAS["atari"]}


@pytest.mark.parametrize(
    ("override", "module"),
    [("env=mario", "gym_super_mario_bros"), ("env=lunar_lander", "Box2D"), ("tensorboard=true", "tensorboardX")],
)
def test_missing_extra_gives_a_command_that_needs_no_checkout(tmp_path, monkeypatch, override, module):
    hide_modules(monkeypatch, module)
    with pytest.raises(UsageError, match=f"^{module} is not installed") as error:
        train_short_run(tmp_path / "out", override)
    declared = [Requirement(line) for line in DECLARED_EXTRAS[extras.EXTRA_BY_MODULE[module]]]
    arguments = shlex.split(str(error.value).partition("un: ")[2])
    assert sys.executable in arguments
    assert {Requirement(argument) for argument in arguments[-len(declared) :]} == set(declared)
    assert not (tmp_path / "out").exists()


def test_environment_without_pip_gets_a_uv_command(monkeypatch):
    hide_modules(monkeypatch, "pip", "minigrid")
    with pytest.raises(UsageError, match=r"Run: uv pip install --python .* minigrid$"):
        extras.require_module("minigrid")


def test_make_rejects_an_old_python_before_creating_the_environment(tmp_path):
    old_python = tmp_path / "old-python"
    old_python.write_text(f'#!/bin/sh\nexec {sys.executable} -c "import sys; sys.version_info = (3, 13, 0); $2"')
    old_python.chmod(0o755)
    command = ["make", "install", f"PYTHON={old_python}", f"VENV={tmp_path / 'venv'}"]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=False)
    assert (result.returncode, "needs Python 3.14 or later" in result.stdout) == (2, True)
    assert not (tmp_path / "venv").exists()
