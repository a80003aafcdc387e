"""What CVAT's exports mean beyond their formats."""

import math
from collections.abc import Sequence


def around_rotated(box: Sequence[float], degrees: float) -> tuple[float, ...]:
    """CVAT writes a rotated box unrotated, with its angle as an attribute. This encloses it."""
    x0, y0, x1, y1 = box
    cosine, sine = (abs(part(math.radians(degrees))) for part in (math.cos, math.sin))
    width, height = abs(x1 - x0), abs(y1 - y0)
    reach_x, reach_y = (width * cosine + height * sine) / 2, (width * sine + height * cosine) / 2
    x, y = (x0 + x1) / 2, (y0 + y1) / 2
    return x - reach_x, y - reach_y, x + reach_x, y + reach_y
