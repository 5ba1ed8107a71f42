"""Defers stop signals until a run has reached the end of an episode and written a checkpoint."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Self

# SIGUSR2 is how submitit announces a timeout or preemption, before it requeues the job.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)

SignalHandler = Callable[[int, FrameType | None], object] | int | None


def _raise_interrupt_once(signal_number: int, frame: FrameType | None) -> None:
    # `timeout` and `make` forward the signal, so it may arrive twice. The second must not force an immediate stop.
    signal.signal(signal_number, lambda *_: None)
    raise KeyboardInterrupt


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise KeyboardInterrupt, as a first Ctrl-C does, unless a launcher has installed a handler."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    should_install_handler = is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if should_install_handler:
        signal.signal(signal.SIGTERM, _raise_interrupt_once)
    try:
        yield
    finally:
        if should_install_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class DeferredSignals:
    """A context manager that queues stop signals in `pending` until `deliver_pending` is called or it exits."""

    def __enter__(self) -> Self:
        self.pending: list[int] = []
        self._original_handlers: dict[int, SignalHandler] = {}
        if threading.current_thread() is threading.main_thread():
            for signal_number in STOP_SIGNALS:
                if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                    self._original_handlers[signal_number] = signal.signal(signal_number, self._defer_signal)
        return self

    def _defer_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if signal_number not in self.pending:
            self.pending.append(signal_number)
        elif signal_number == signal.SIGINT:  # a second Ctrl-C is not deferred
            self.pending.clear()
            raise KeyboardInterrupt

    def deliver_pending(self) -> None:
        """Pass each pending signal to its original handler, which usually does not return."""
        while self.pending:
            signal_number = self.pending.pop(0)
            signal.signal(signal_number, self._original_handlers[signal_number])
            signal.raise_signal(signal_number)
            signal.signal(signal_number, self._defer_signal)

    def __exit__(self, *_: object) -> None:
        try:
            self.deliver_pending()
        finally:
            for signal_number, handler in self._original_handlers.items():
                signal.signal(signal_number, handler)
