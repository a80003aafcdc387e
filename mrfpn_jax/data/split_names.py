"""What the usual names of splits mean."""

import re
from collections.abc import Iterable

WHOLE = "all"  # the one split of a source that names none
HOLDOUT = "holdout"
_ROLES = {
    "trainval": r"trainval",
    "train": r"train(ing)?",
    "val": r"val(id|idation)?|eval|dev",
    "test": r"test(ing)?",
}
_PATTERN = "|".join(f"(?P<{role}>(?:{words})(?:set)?\\d*)" for role, words in _ROLES.items())
_WHOLE_NAME = re.compile(_PATTERN, re.IGNORECASE)
_WORD = re.compile(rf"(?<![^\W_])(?:{_PATTERN})(?![^\W_])", re.IGNORECASE)


def role(name: str) -> str | None:
    """ "trainval", "train", "val" or "test", if `name` is a usual one for it."""
    match = _WHOLE_NAME.fullmatch(name)
    return match.lastgroup if match else None


def named_in(parts: Iterable[str]) -> str | None:
    """The split that the last such part of a path names, as obj_train_data names train."""
    words = [match[0] for part in parts if (match := _WORD.search(part))]
    return words[-1] if words else None
