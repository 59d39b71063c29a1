"""Converts Ctrl-C and SIGTERM into a request to stop after the current step."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class TrainingInterrupted(KeyboardInterrupt):
    """Raised after a run that received `signal` has saved its checkpoint."""

    def __init__(self, signal: int) -> None:
        super().__init__()
        self.signal = signal


@contextlib.contextmanager
def capture_stop_signals() -> Iterator[list[int]]:
    """Yields the signals received so far. A second Ctrl-C interrupts immediately."""
    received: list[int] = []

    def handle_signal(signal_number: int, frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            raise KeyboardInterrupt
        received.append(signal_number)

    names = [name for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]
    if threading.current_thread() is not threading.main_thread():
        names = []  # only the main thread can set signal handlers
    previous_handlers = {
        name: signal.signal(getattr(signal, name), handle_signal) for name in names
    }
    try:
        yield received
    finally:
        for name, handler in previous_handlers.items():
            signal.signal(getattr(signal, name), handler)
