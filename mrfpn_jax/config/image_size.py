"""`data.image_size`: one canvas, as (height, width), or a short and a long side, as "800/1333"."""

import math
import re
from typing import Any

from mrfpn_jax.errors import UserError

ImageSize = tuple[int, int] | str
SIDE_STEP, _TOP_STRIDE, MAX_SIDE = 32, 128, 8192


def checked_image_size(given: Any) -> ImageSize:
    if isinstance(given, str) and re.fullmatch(r" *[0-9]+ */ *[0-9]+ *", given):
        short, long = short_and_long(given)
        if not _TOP_STRIDE <= short <= long <= MAX_SIDE:
            raise UserError(
                f"data.image_size={given} must give the short side first, like 800/1333, "
                f"with both from {_TOP_STRIDE} to {MAX_SIDE}."
            )
        return f"{short}/{long}"
    size = given if isinstance(given, tuple) else (given, given)
    if len(size) != 2 or not all(isinstance(side, int) and side > 0 for side in size):
        raise UserError(
            "data.image_size must be like 256, or 256,384 (height, width), or the text "
            f'"800/1333" (short side, longest long side), not {given!r}.'
        )
    for side in size:
        if side % SIDE_STEP or not _TOP_STRIDE <= side <= MAX_SIDE:
            neighbours = (side // SIDE_STEP, -(-side // SIDE_STEP))
            fits = {min(max(n * SIDE_STEP, _TOP_STRIDE), MAX_SIDE) for n in neighbours}
            other = f' For a short and a long side, write "{min(size)}/{max(size)}".'
            raise UserError(
                f"The pyramid cannot take data.image_size={given}: each side must be a multiple of "
                f"{SIDE_STEP}, from {_TOP_STRIDE} to {MAX_SIDE}. "
                f"Use {' or '.join(map(str, sorted(fits)))} in place of {side}."
                + (other if size[0] != size[1] else "")
            )
    return size


def short_and_long(image_size: str) -> tuple[int, int]:
    short, long = map(int, image_size.split("/"))
    return short, long


def enlarged(image_size: ImageSize, growth: float) -> str | None:
    """As a user would type it, or None if that is past the limit."""
    is_free = isinstance(image_size, str)
    sides = short_and_long(image_size) if isinstance(image_size, str) else image_size
    wanted = [math.ceil(side * growth / SIDE_STEP) * SIDE_STEP for side in sides]
    if max(wanted) > MAX_SIDE:
        return None
    return "/".join(map(str, wanted)) if is_free else ",".join(map(str, dict.fromkeys(wanted)))
