"""Runs one learner's computations on its device. On a GPU they are asynchronous, deterministic and graphed."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from grouplearn.learners.torch.capture_check import trace_operations

EAGER_CALL_COUNT = 3  # before a capture, so that cuDNN and the optimizer allocate their state


class Executor:
    """Each learner has its own CUDA stream, so that its update overlaps the environment and the other learners.

    Args:
        device: The torch device.
        use_graphs: Whether to replay each computation from a CUDA graph: one launch instead of a hundred.
        has_user_code: Whether the computations call a plug-in, which may use any torch operation. They are then
            graphed only after `allow_plugin_graphs`, and if their eager calls all ran the same capturable operations.
        has_convolutions: Whether the network is convolutional. Its dense layers then have the precision of its
            convolutions, which torch sets to TF32.
    """

    def __init__(
        self, device: str, use_graphs: bool = False, has_user_code: bool = False, has_convolutions: bool = False
    ) -> None:
        self.device, self.has_user_code = torch.device(device), has_user_code
        self.stream = torch.cuda.Stream() if self.device.type == "cuda" else None
        self.caller_stream = torch.cuda.current_stream() if self.stream else None
        self._supports_graphs, self._has_convolutions = use_graphs, has_convolutions
        self._use_graphs = use_graphs and not has_user_code
        self._traces: dict[tuple[object, ...], list[object] | None] = {}  # None: it cannot be graphed
        self._graphs: dict[tuple[object, ...], torch.cuda.CUDAGraph] = {}
        self._call_counts: Counter[tuple[object, ...]] = Counter()
        self._owner: Executor | None = None

    def use_stream(self) -> AbstractContextManager[Any]:
        """Return the context in which torch queues its work on this learner's stream."""
        return torch.cuda.stream(self.stream) if self.stream else nullcontext()

    def join_executor(self, owner: "Executor") -> None:
        """Queue further work on the stream of `owner`, which trains the same networks, and clear its graphs too."""
        self._owner = owner
        if self.stream and owner.stream:
            owner.stream.wait_stream(self.stream)
            self.stream = owner.stream

    def run_computation(self, function: Callable[..., None], *arguments: object) -> None:
        """Do the work of `function(*arguments)` exactly once. Call this inside `use_stream()`.

        `function` must read and write only tensors that outlive the call. Each value of `arguments` has its own graph.
        """
        if not self.stream:
            function(*arguments)
            return
        # By name: keeping a learner's bound method would make a reference cycle, which holds its GPU memory.
        key = (function.__name__, *arguments)
        if key not in self._graphs:
            self._call_counts[key] += 1
            with self._select_kernels():
                if not self._use_graphs or self._traces.get(key, []) is None:
                    function(*arguments)
                    return
                if self._call_counts[key] <= EAGER_CALL_COUNT:
                    self._run_before_capture(key, partial(function, *arguments))
                    return
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=self.stream):  # records the kernels without running them
                    function(*arguments)
                self._graphs[key] = graph
        self._graphs[key].replay()

    def _run_before_capture(self, key: tuple[object, ...], function: Callable[[], None]) -> None:
        """Call `function` eagerly. Trace a plug-in, except in the first call, which allocates the optimizer's state."""
        if not self.has_user_code or self._call_counts[key] == 1:
            function()
            return
        trace = trace_operations(function, self.device)
        self._traces[key] = trace if trace == self._traces.get(key, trace) else None

    def allow_plugin_graphs(self) -> None:
        """Let computations that call a plug-in be graphed. No plug-in of the run may change its Python state."""
        self._use_graphs = self._supports_graphs

    def clear_graphs(self) -> None:
        """Discard the graphs. Call this after replacing a tensor that they may have captured."""
        self._graphs.clear()
        self._call_counts.clear()
        self._traces.clear()
        if self._owner:
            self._owner.clear_graphs()

    @contextmanager
    def _select_kernels(self) -> Iterator[None]:
        """Make torch choose deterministic kernels. Its flags are global, so the caller's values are restored."""
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        flags: list[tuple[object, str, object]] = [(cudnn, "deterministic", True), (cudnn, "benchmark", False)]
        if self._has_convolutions:
            flags.append((matmul, "fp32_precision", cudnn.conv.fp32_precision))  # type: ignore[attr-defined]
        with ExitStack() as stack:
            for owner, name, value in flags:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            # The built-in operations need no more, and this mode would replace their scatter with a sort.
            if self.has_user_code and not torch.are_deterministic_algorithms_enabled():
                stack.callback(torch.use_deterministic_algorithms, False)
                torch.use_deterministic_algorithms(True, warn_only=True)
            yield
