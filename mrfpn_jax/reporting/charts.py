"""Line charts, laid out for the page to draw as SVG."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

WIDTH, HEIGHT = 400, 220
_MOST_POINTS, _MARKED_POINTS, _TICKS = 400, 30, 5
# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#1d232b", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8a8f98")
MOST_LINES = len(_COLOURS)


class Line(NamedTuple):
    name: str
    colour: str
    points: list[list[float]]  # in the chart's pixels
    is_marked: bool


class Chart(NamedTuple):
    title: str
    x_name: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]  # a pixel and its label
    y_ticks: list[tuple[float, str]]


def series(rows: Iterable[Mapping[str, Any]], key: str) -> np.ndarray:
    """[N, 2] the steps and values of the rows that have one."""
    return np.reshape(
        [(row["step"], row[key]) for row in rows if row.get(key) is not None], (-1, 2)
    )


def chart(
    title: str, x_name: str, curves: Iterable[tuple[str, np.ndarray]], ends: Any = None
) -> Chart | None:
    """Both axes start at 0, and go to `ends` or as far as they need."""
    thinned = [(name, _thinned(points)) for name, points in curves if len(points)]
    if not thinned:
        return None
    every = np.concatenate([points for _, points in thinned])
    # A spike at the start of a run would flatten all the rest.
    top = min(every[:, 1].max(), 1.5 * np.quantile(every[:, 1], 0.97))
    xs, ys = map(_ticks, ends or (every[:, 0].max(), top))

    def pixels(points: np.ndarray) -> list[list[float]]:
        shares = (points / (xs[-1], ys[-1])).clip(0, 1)
        return (shares * (WIDTH, -HEIGHT) + (0, HEIGHT)).round(1).tolist()

    lines = [
        Line(name, colour, pixels(points), len(points) <= _MARKED_POINTS and not ends)
        for (name, points), colour in zip(thinned, _COLOURS, strict=False)
    ]
    x_ticks = [(WIDTH * x / xs[-1], f"{x:,.10g}") for x in xs]
    return Chart(
        title, x_name, lines, x_ticks, [(HEIGHT * (1 - y / ys[-1]), f"{y:.3g}") for y in ys]
    )


def _thinned(points: np.ndarray) -> np.ndarray:
    if len(points) <= _MOST_POINTS:
        return points
    return np.array([part.mean(0) for part in np.array_split(points, _MOST_POINTS)])


def _ticks(end: float) -> list[float]:
    """Round numbers from 0 to at least `end`."""
    rough = (end if end > 0 else 1) / _TICKS
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough * 0.999)
    return [step * n for n in range(math.ceil(rough * _TICKS / step - 1e-6) + 1)]
