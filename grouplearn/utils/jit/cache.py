"""Numba's on-disk cache, keyed by all of a kernel's inputs, and tolerant of corrupt or read-only files."""

import functools
import hashlib
import inspect
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import llvmlite
import numpy as np
from llvmlite import binding
from numba.core import caching, config

CODEGEN_SETTINGS = (
    "OPT",
    "ENABLE_AVX",
    "LOOP_VECTORIZE",
    "SLP_VECTORIZE",
    "BOUNDSCHECK",
    "DEBUGINFO_DEFAULT",
    "EXTEND_VARIABLE_LIFETIMES",
)


def compute_cache_key(function: Callable[..., Any], options: object) -> str:
    """Return a hash of everything that the machine code of `function` depends on. Numba checks only its source file.

    The hash covers `options`, Numba's settings, the CPU, and the source and constants of each module that `function`
    can reach in its package. Including the CPU separates the cache files of cluster nodes that share a home directory.
    """
    settings = [getattr(config, name) for name in CODEGEN_SETTINGS]
    cpu_name = config.CPU_NAME or binding.get_host_cpu_name()
    digest = hashlib.sha256(repr((options, settings, cpu_name, llvmlite.__version__, np.__version__)).encode())
    package, module_names = function.__module__.partition(".")[0], [function.__module__]
    for module_name in module_names:  # the loop appends to this list
        module = sys.modules[module_name]
        digest.update(_read_source(module))
        for name, value in vars(module).items():
            if name.startswith("__"):
                continue
            owner = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
            if isinstance(owner, str) and owner.partition(".")[0] == package and owner not in module_names:
                module_names.append(owner)
            digest.update(repr((name, _describe_constant(value))).encode())
    return digest.hexdigest()[:12]


@functools.cache
def _read_source(module: ModuleType) -> bytes:
    return Path(inspect.getfile(module)).read_bytes()


def _describe_constant(value: object) -> object:
    """Return `value` as Numba would embed it in machine code, or None if it is not a constant."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tuple | list):
        return [_describe_constant(item) for item in value]
    if isinstance(value, dict):
        return _describe_constant(list(value.items()))
    return value if isinstance(value, int | float | str | bytes | np.generic | np.dtype) else None


class _TemporaryLocator(caching.InTreeCacheLocator):
    """Locates the cache in the temporary directory, for when the installation and home directory are read-only.

    There is one directory per user, so that workers and later commands share it.
    """

    def __init__(self, py_func: Callable[..., Any], py_file: str) -> None:
        super().__init__(py_func, py_file)
        self._root = Path(tempfile.gettempdir(), f"grouplearn-kernels-{os.getuid()}")
        self._cache_path = str(self._root / self.get_suitable_cache_subpath(py_file))

    def ensure_cache_path(self) -> None:
        self._root.mkdir(0o700, exist_ok=True)
        status = self._root.lstat()
        if status.st_uid != os.getuid() or status.st_mode & 0o077:  # cache files contain executable code
            raise PermissionError(f"{self._root} is not private to this user.")
        super().ensure_cache_path()


class _CacheImplementation(caching.CompileResultCacheImpl):
    _locator_classes = [*caching.CompileResultCacheImpl._locator_classes, _TemporaryLocator]  # noqa: RUF012


class _TolerantCache(caching.FunctionCache):
    """A cache in which an unreadable or unwritable file causes a recompilation instead of an error."""

    _impl_class = _CacheImplementation

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling a corrupt file can raise anything
            try:
                self.flush()  # or saving would read the corrupt index again
            except OSError:
                self.disable()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # such as a full disk
            super().save_overload(sig, data)


def enable_cache(dispatcher: Any) -> None:
    """Do what `cache=True` does for the Numba `dispatcher`. With no writable directory, it stays uncached."""
    with suppress(RuntimeError):  # "no locator available"
        dispatcher._cache = _TolerantCache(dispatcher.py_func)
