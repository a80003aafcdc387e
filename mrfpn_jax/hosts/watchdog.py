"""Ends a process that waits for another host for too long. Such a wait cannot be interrupted."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mrfpn_jax.errors import HostLostError


class Watchdog:
    def __init__(self, seconds: int) -> None:
        self._limit, self._waited = seconds, 0

    def reset(self) -> None:
        self._waited = 0

    @contextmanager
    def watching(self, complaint: str) -> Iterator[None]:
        done = threading.Event()
        self.reset()
        threading.Thread(target=self._watch, args=(done, complaint), daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _watch(self, done: threading.Event, complaint: str) -> None:
        # Seconds are counted and not read from a clock, so time spent suspended is left out.
        while not done.wait(1):
            self._waited += 1
            if self._waited > self._limit:
                print(
                    f"\nError: {complaint} in {self._limit} s (train.stall_seconds). "
                    "The same command resumes.",
                    file=sys.stderr,
                    flush=True,
                )
                os._exit(HostLostError.status)
