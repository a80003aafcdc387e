"""Progress and notices. They go to stderr, since stdout is for results."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_quiet = False


def set_quiet(quiet: bool) -> None:
    """For all hosts of a job but one, since they would all say the same."""
    global _quiet
    _quiet = quiet


def is_quiet() -> bool:
    return _quiet


def say(message: str, on_any_host: bool = False) -> None:
    if on_any_host or not _quiet:
        tqdm.write(message, file=sys.stderr)


def printable(text: str) -> str:
    """Users' text, with nothing left in it that a terminal would act on."""
    return text if text.isprintable() else repr(text)


def progress(iterable: Iterable[Any] | None = None, **options: Any) -> tqdm:
    # A log file keeps every redraw, so it gets few.
    interval = 0.2 if sys.stderr.isatty() else 10.0
    options["disable"] = _quiet or options.get("disable", False)
    return tqdm(iterable, file=sys.stderr, mininterval=interval, dynamic_ncols=True, **options)
