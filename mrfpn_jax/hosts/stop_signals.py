"""Ctrl-C and SIGTERM as a request to stop at the next step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def deferred_stop(note: Callable[[int], None]) -> Iterator[None]:
    """Passes each signal's number to `note`. A second Ctrl-C acts as usual.

    A second SIGTERM does not: a scheduler and a launcher may each send one.
    """
    is_main = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if is_main}

    def put_back(number: int) -> None:
        handler = usual[signal.Signals(number)]
        signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def handle(number: int, _frame: object) -> None:
        note(number)
        if number == signal.SIGINT:
            put_back(number)

    for number in usual:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number in usual:
            put_back(number)
