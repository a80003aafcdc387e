"""Images that pass the audit, and then cannot be read."""

import threading

from mrfpn_jax.console import printable, say
from mrfpn_jax.data.records import Split
from mrfpn_jax.errors import UserError, some_of

_ALWAYS_FEW, _SHARE = 5, 0.005


class UnreadableImages:
    """Names each once, and stops the job when they are more than a stray few."""

    def __init__(self, split: Split) -> None:
        self._split, self._lock = split, threading.Lock()
        self._quota = min(max(_ALWAYS_FEW, int(_SHARE * len(split))), len(split) // 2)
        self.positions: set[int] = set()

    def add(self, position: int, cause: Exception) -> None:
        with self._lock:
            if position not in self.positions:
                self.positions.add(position)
                say(printable(f"Skipping {self._split.files[position]}: {cause}"), on_any_host=True)
            if len(self.positions) > self._quota:
                files = (printable(self._split.files[n]) for n in sorted(self.positions))
                raise UserError(
                    f"Stopped, because over {self._quota:,} images of {self._split.name} cannot be "
                    f"read: {some_of(files)}. Restore them, and run the same command again."
                )
