"""The failures that the command line reports without a traceback."""

import difflib
from collections.abc import Iterable

_GIST = 100


class UserError(ValueError):
    """A mistake in the config, the data or the workdir. The message names the fix."""

    status = 2


class DivergedError(RuntimeError):
    """Training kept producing non-finite values."""

    status = 1


class HostLostError(RuntimeError):
    """Another process of the job died or stalled. The same command resumes."""

    status = 75  # EX_TEMPFAIL


class Interrupted(KeyboardInterrupt):
    """A signal stopped the job, at a step that all of its hosts agreed on."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def gist(error: BaseException) -> str:
    """A library's message on one line. A long one has its cause at either end."""
    text = " ".join(str(error).split())
    return text if len(text) < 3 * _GIST else f"{text[:_GIST]} ... {text[-_GIST:]}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or lists them all."""
    choices = list(known)
    closest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {closest[0]}?" if closest else f"Choose from: {', '.join(choices)}."


def some_of(names: Iterable[object], limit: int = 3) -> str:
    """The first few names, and a count of the rest."""
    listed = list(names)
    rest = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(map(str, listed[:limit])) + rest
