"""Decorators that compile and cache this package's Numba functions."""

import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit
from numba.core import codegen, compiler, config, event

from grouplearn.utils.jit.cache import compute_cache_key, enable_cache

# error_model="numpy" removes the zero-division checks that prevent loop vectorization. No kernel allocates,
# so Numba's reference counting, a malloc for each array of each call, is off.
JIT_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
CPU_FEATURES: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

# Compiled code passes raw addresses and rows of structured arrays, for which Python has no types.
Pointer = Any
Record = Any

# Casts a byte or a literal to int64. Without it, Numba compiles the callee again for each integer type and literal.
to_int64: Callable[[Any], int] = np.int64  # type: ignore[assignment]


class _CalleeLibrary(codegen.JITCodeLibrary):
    """The code library of a function that only compiled code calls. It is optimized and emitted only in entry points.

    By default, Numba also optimizes and emits each intermediate function with all of its callees, which takes over half
    of the compile time.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_specific(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # Numba keeps this copy for the callers
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"  # which emits no machine code
        super()._finalize_specific()


class _CalleeCompiler(compiler.Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _CalleeLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


# The decorator for functions that only compiled code calls.
compile_kernel = njit(**JIT_OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True, pipeline_class=_CalleeCompiler)


class _CompileNotifier(event.Listener):
    """Prints one notice per process when a kernel is not in the cache and must be compiled."""

    is_pending = os.environ.get("GROUPLEARN_WORKER", "0") == "0"

    def on_start(self, _: event.Event) -> None:
        if _CompileNotifier.is_pending:
            _CompileNotifier.is_pending = False
            print("Compiling kernels for this machine (each only once per installation)...", file=sys.stderr)

    def on_end(self, _: event.Event) -> None:
        pass


def compile_entry_point(*argument_types: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that compiles a function for `argument_types`, or loads it from the cache.

    The compiled function skips Numba's dispatch, which costs more than a small network's forward pass. It therefore
    checks neither dtypes nor bounds: pass only arrays that this package allocated.
    """

    def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
        # Numba names the cache file after __qualname__.
        function.__qualname__ += f"_{compute_cache_key(function, (JIT_OPTIONS, CPU_FEATURES))}"
        dispatcher = njit(**JIT_OPTIONS, no_cfunc_wrapper=True)(function)
        enable_cache(dispatcher)
        with event.install_listener("numba:compile", _CompileNotifier()):
            machine_code: Callable[..., Any] = dispatcher.compile(argument_types)
        return machine_code

    return compile_function
