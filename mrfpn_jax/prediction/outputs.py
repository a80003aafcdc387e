"""The folder that `predict` writes: drawn pictures and videos, and `predictions.json`."""

import io
import json
import os
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from mrfpn_jax.data.sources.listing import suffix
from mrfpn_jax.errors import UserError
from mrfpn_jax.files import common_folder, drafted
from mrfpn_jax.prediction.detections import Detections
from mrfpn_jax.prediction.video import VideoWriter, is_video

PREDICTIONS_FILE = "predictions.json"
# Only a file that bears this is replaced. It is a JPEG's comment, and an MP4's last box.
_MARK = b"drawn by mrfpn_jax"
_MARKED_BYTES, _LONGEST_NAME, _LONGEST_JPEG_SIDE = 128, 200, 65_500


def drawn_paths(files: Sequence[str], folder: Path) -> dict[str, Path]:
    """The inputs' own layout, below what they all share. No two get one name."""
    absolute = [os.path.abspath(file) for file in files]
    start, taken, paths = len(common_folder(absolute)), set[str](), {}
    for file, path in zip(files, absolute, strict=True):
        wanted = ".mp4" if is_video(file) else ".jpg"
        parent, _, name = path[start:].rpartition(os.sep)
        stem = name[: -len(wanted)] if suffix(name) == wanted else name
        while len(os.fsencode(stem)) > _LONGEST_NAME:
            stem = stem[:-1]
        name, number = os.path.join(parent, stem), 1
        # Some file systems take names that differ in case or accents' encoding for one.
        while (key := unicodedata.normalize("NFC", name + wanted).casefold()) in taken:
            name = os.path.join(parent, f"{stem}-{(number := number + 1)}")
        taken.add(key)
        paths[file] = folder / (name + wanted)
    inputs = set(map(os.path.realpath, absolute))
    for target in paths.values():
        if target.exists() and (os.path.realpath(target) in inputs or not _is_ours(target)):
            raise UserError(f"{target} would be overwritten. Pick another --output.")
    return paths


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_MARKED_BYTES)
        file.seek(max(path.stat().st_size - _MARKED_BYTES, 0))
        return _MARK in start + file.read()


def rendered(found: Detections) -> bytes | np.ndarray:
    """A JPEG file, or a video's frame."""
    image = found.draw()
    if found.frame is not None:
        return np.asarray(image)
    image.thumbnail((_LONGEST_JPEG_SIDE,) * 2)
    image.save(contents := io.BytesIO(), "JPEG", quality=90, comment=_MARK)
    return contents.getvalue()


class Drawings:
    """Takes the pictures and frames in order."""

    def __init__(self, paths: dict[str, Path]) -> None:
        self._paths, self._open = paths, ExitStack()
        self._video: VideoWriter | None = None

    def add(self, found: Detections, drawing: bytes | np.ndarray) -> None:
        assert found.file
        path = self._paths[found.file]
        if isinstance(drawing, bytes):
            with drafted(path) as draft:
                draft.write_bytes(drawing)
            return
        if found.frame == 0:
            self.close()
            self._video = self._open.enter_context(_video(path, found.file, found.size))
        assert self._video
        self._video.write(drawing)

    def close(self) -> None:
        self._open.close()


@contextmanager
def _video(path: Path, like: str, size: tuple[int, int]) -> Iterator[VideoWriter]:
    with drafted(path) as draft:
        writer = VideoWriter(draft, like, size)
        try:
            yield writer
        finally:
            writer.close()
        with draft.open("ab") as file:
            file.write((8 + len(_MARK)).to_bytes(4, "big") + b"free" + _MARK)


class JsonList:
    """Written as it grows, an entry to a line."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self.count = file, 0
        file.write("[")

    def add(self, entry: dict[str, Any]) -> None:
        self._file.write("," * bool(self.count) + "\n" + json.dumps(entry))
        self.count += 1

    def close(self) -> None:
        self._file.write("\n]\n")
