"""Numba's cache never serves an outdated kernel, and never fails a run."""

import importlib
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from numba.core import config

from grouplearn.utils.jit.cache import compute_cache_key

SOURCES = {
    "limits.py": "SCALE = 2\nOFFSETS = (10, 20)\n",
    "helpers.py": "from grouplearn.utils.jit import compile_kernel\nfrom lab import limits\n"
    "@compile_kernel\ndef shift(x):\n    return x + limits.OFFSETS[0]\n",
    "kernels/main.py": "from numba import int64\nfrom grouplearn.utils.jit import compile_entry_point\n"
    "from lab.helpers import shift\nfrom lab.limits import SCALE\n"
    "def scale(x):\n    return shift(x) * SCALE\nkernel = compile_entry_point(int64)(scale)\n",
}


def unload_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
        del sys.modules[name]


def run_kernel():
    unload_package()
    return importlib.import_module("lab.kernels.main").kernel(1)


def list_cache_files(directory):
    return {path: path.stat().st_ino for path in directory.rglob("*.nb?")}


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "lab/kernels").mkdir(parents=True)
    for name, source in SOURCES.items():
        (tmp_path / "lab" / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("NUMBA_CACHE_DIR", "")  # Numba rereads its settings when it compiles
    monkeypatch.setattr(config, "CACHE_DIR", "")
    yield tmp_path / "lab"
    unload_package()


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [("limits.py", "= 2", "= 3", 33), ("limits.py", "10", "15", 32), ("helpers.py", "x +", "x -", -18)],
)
def test_edit_in_another_directory_triggers_recompilation(package, file, old, new, expected):
    assert run_kernel() == 22
    files = list_cache_files(package)
    assert (run_kernel(), list_cache_files(package), len(files)) == (22, files, 2)
    (package / file).write_text(SOURCES[file].replace(old, new))
    assert run_kernel() == expected


@pytest.mark.parametrize("setting", ["ENABLE_AVX", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK"])
def test_code_generation_settings_change_the_key(monkeypatch, setting):
    key = compute_cache_key(run_kernel, ())
    monkeypatch.setattr(config, setting, not getattr(config, setting))
    assert compute_cache_key(run_kernel, ()) != key


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("content", [b"", bytes(99)], ids=["empty", "zeroed"])
def test_corrupt_cache_file_is_replaced(package, suffix, content):
    run_kernel()
    (path,) = package.rglob(f"*.{suffix}")
    path.write_bytes(content)
    assert run_kernel() == 22
    files = list_cache_files(package)
    assert (run_kernel(), list_cache_files(package)) == (22, files)


def test_unwritable_installation_and_home_use_a_private_temporary_cache(package, tmp_path, monkeypatch):
    blocker = package / "kernels/__pycache__"
    blocker.touch()  # unlike permissions, a file at the directory's path also blocks root
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(blocker))
    temporary = Path(tempfile.mkdtemp(dir=tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    assert (run_kernel(), len(list_cache_files(temporary))) == (22, 2)

    (cache,) = temporary.iterdir()
    shutil.rmtree(cache)
    cache.mkdir()
    cache.chmod(0o777)
    assert (run_kernel(), list_cache_files(temporary)) == (22, {})
