"""Optional dependencies: the extra of pyproject.toml that provides each module, and the command that installs it."""

import importlib.metadata
import shlex
import sys
import sysconfig
from importlib.machinery import ModuleSpec
from importlib.util import find_spec

from packaging.requirements import Requirement

from grouplearn.utils.errors import UsageError

EXTRA_BY_MODULE = {
    "ale_py": "atari",
    "cv2": "atari",
    "Box2D": "box2d",
    "hydra_plugins.hydra_joblib_launcher": "cluster",
    "hydra_plugins.hydra_submitit_launcher": "cluster",
    "gym_super_mario_bros": "mario",
    "nes_py": "mario",
    "h5py": "minari",
    "minari": "minari",
    "minatar": "minatar",
    "mujoco": "mujoco",
    "mpe2": "pettingzoo",
    "pettingzoo": "pettingzoo",
    "tensorboardX": "tensorboard",
    "hydra_plugins.hydra_optuna_sweeper": "tune",
}


def require_module(module: str) -> ModuleSpec:
    """Return the spec of `module` without importing it, or raise UsageError with the command that installs it.

    A `module` that no extra provides is assumed to have a distribution of the same name.
    """
    if spec := find_spec(module):
        return spec
    extra = EXTRA_BY_MODULE.get(module)
    requirements = get_requirements(extra) if extra else [module]
    if module == "ale_py" and sys.version_info >= (3, 15):
        raise UsageError("ale_py is not installed, and has no build for this Python. Atari needs Python 3.14.")
    source = f" (the '{extra}' extra)" if extra else ""
    if extra == "box2d":
        # Its build runs `swig` without declaring it, so an isolated build fails.
        scripts = shlex.quote(sysconfig.get_path("scripts"))
        build = format_install_command(["--no-build-isolation", *requirements])
        tools = format_install_command(["swig", "setuptools"])
        remedy = f'With a C++ compiler, run: {tools} && PATH={scripts}:"$PATH" {build}'
    else:
        remedy = f"Run: {format_install_command(requirements)}"
    raise UsageError(f"{module} is not installed{source}. {remedy}")


def get_requirements(extra: str) -> list[str]:
    """Return the requirements that `extra` adds on this Python.

    Naming them works however grouplearn was installed, whereas `.[extra]` needs a checkout.
    """
    try:
        requirements = [Requirement(line) for line in importlib.metadata.requires("grouplearn") or []]
    except importlib.metadata.PackageNotFoundError:  # running from a checkout that was never installed
        return [f".[{extra}]"]
    return [
        str(requirement).partition(";")[0].strip()
        for requirement in requirements
        if requirement.marker and requirement.marker.evaluate({"extra": extra}) and not requirement.marker.evaluate()
    ]


def format_install_command(arguments: list[str]) -> str:
    """Return the shell command that passes `arguments` to this environment's installer."""
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *arguments])  # uv creates no pip
