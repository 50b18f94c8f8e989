"""Ctrl-C ends a fit. PyMC, its optimiser and nutpie each swallow it, and return what they have as if it were all."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def interruptible() -> Iterator[None]:
    """Raises a `KeyboardInterrupt` again, whatever the code inside made of it."""
    handler, interrupts = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # no signal can arrive here
        return

    def noting(*arguments: Any) -> None:
        try:
            handler(*arguments)
        except KeyboardInterrupt as interrupt:
            interrupts.append(interrupt)
            raise

    signal.signal(signal.SIGINT, noting)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupts:
            raise interrupts[0] from None
