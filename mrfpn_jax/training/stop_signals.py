"""Ctrl-C and SIGTERM as a request to stop at the next step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Yields a list that gets the number of the first signal. A second one acts as usual."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if is_main}

    def put_back() -> None:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def note(number: int, _frame: object) -> None:
        received.append(number)
        put_back()

    for number in usual:
        signal.signal(number, note)
    try:
        yield received
    finally:
        put_back()
