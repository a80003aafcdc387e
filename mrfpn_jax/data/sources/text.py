"""Text files and the numbers in them."""

import json
import math
import re
from pathlib import Path

from mrfpn_jax.data import limits
from mrfpn_jax.errors import UserError

# 12,5 is a decimal. 1,250 may be one, or over a thousand.
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(?!\d{3}$)\d+)([eE][-+]?\d+)?")


def read_text(file: str | Path, limit: int) -> str:
    limits.require_size(file, limit)
    contents = Path(file).read_bytes()
    try:
        return contents.decode(json.detect_encoding(contents))
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def read_lines(file: str | Path, limit: int = limits.SPLIT_FILE_BYTES) -> list[str]:
    """Stripped, and without the empty ones."""
    return list(filter(None, map(str.strip, read_text(file, limit).splitlines())))


def number(text: str) -> float:
    """Raises ValueError unless it is finite."""
    value = float(
        text.replace(",", ".") if "," in text and _DECIMAL_COMMA.fullmatch(text) else text
    )
    if not math.isfinite(value):
        raise ValueError(text)
    return value
