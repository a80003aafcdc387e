"""Frames from and to video files, through OpenCV."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from mrfpn_jax.data.images import Unreadable
from mrfpn_jax.data.sources.listing import suffix

SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"})
_USUAL_RATE = 25.0


def is_video(file: str) -> bool:
    return suffix(file) in SUFFIXES


def _opened(file: str) -> cv2.VideoCapture:
    if not os.path.isfile(file):
        raise Unreadable("No such file or directory")
    try:
        file.encode()
    except UnicodeError:  # OpenCV would crash on it
        raise Unreadable("its name is not UTF-8") from None
    # FFmpeg would take a relative name with a colon for a URL.
    capture = cv2.VideoCapture(os.path.abspath(file), cv2.CAP_FFMPEG)
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    return capture


def read_frames(file: str) -> Iterator[np.ndarray]:
    """Upright and RGB."""
    capture, count = _opened(file), 0
    try:
        while (read := capture.read())[0]:
            count += 1
            yield cv2.cvtColor(read[1], cv2.COLOR_BGR2RGB)
    finally:
        capture.release()
    if not count:
        raise Unreadable("not a video, or in a codec that OpenCV lacks")


def read_frame(file: str, number: int) -> np.ndarray:
    """It decodes all those before, since seeking can land on a neighbour."""
    return next(islice(read_frames(file), number, None))


def frame_count(file: str) -> int:
    """As the file states it, which may be a little out."""
    try:
        return max(int(_opened(file).get(cv2.CAP_PROP_FRAME_COUNT)), 1)
    except Unreadable:
        return 1


class VideoWriter:
    """MPEG-4, at the frame rate of `like`, without its sound."""

    def __init__(self, path: Path, like: str, size: tuple[int, int]) -> None:
        rate = _opened(like).get(cv2.CAP_PROP_FPS)
        # The container's clock has 16 bits, which a phone's 29.978... overflows.
        rate = round(rate, 2) if 0 < rate < 600 else _USUAL_RATE
        codec, self._size = cv2.VideoWriter.fourcc(*"mp4v"), size[::-1]
        self._writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, codec, rate, self._size)
        if not self._writer.isOpened():
            raise OSError(f"OpenCV cannot write {path.name}")

    def write(self, pixels: np.ndarray) -> None:
        self._writer.write(cv2.cvtColor(cv2.resize(pixels, self._size), cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        self._writer.release()
