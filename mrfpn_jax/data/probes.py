"""What the audit learns of image files without decoding them all."""

import os
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np
import xxhash

from mrfpn_jax.data.cache import cached_for_each
from mrfpn_jax.data.images import JPEG_END, JPEG_START, TooLarge, Unreadable, decode, read_header

_SAMPLE_BYTES = 8192
_PNG_END = b"IEND\xaeB`\x82"


class Probe(NamedTuple):
    height: int = 0  # as stored
    width: int = 0
    orientation: int = 1
    digest: int = 0
    fault: str = ""  # a kind of finding
    cause: str = ""


class Probes(NamedTuple):
    sizes: np.ndarray  # [N, 2] as stored; 0 where there is a fault
    orientations: np.ndarray  # [N]
    digests: np.ndarray  # [N]
    faults: dict[int, tuple[str, str]]  # by position: the kind of finding, and its cause


def _ends_well(file: IO[bytes], sample: bytes, size: int) -> bool:
    """Whether the file is surely not cut short. Any other has to be decoded to tell."""
    if sample[4:8] == b"ftyp":  # HEIC and AVIF: boxes that each start with their length
        end = 0
        while end < size:
            file.seek(end)
            start = file.read(16)
            length = int.from_bytes(start[8:] if start[:4] == b"\0\0\0\1" else start[:4])
            if length < 8:
                return False
            end += length
        return end == size
    if sample.startswith(b"RIFF"):  # WebP
        return int.from_bytes(sample[4:8], "little") + 8 == size
    return sample.endswith(JPEG_END if sample.startswith(JPEG_START) else _PNG_END)


def _probe(path: str) -> Probe:
    with open(path, "rb") as file:
        try:
            header = read_header(file)
            file.seek(0)
            sample, size = file.read(_SAMPLE_BYTES), file.seek(0, os.SEEK_END)
            file.seek(max(size - _SAMPLE_BYTES, 0))
            sample += file.read()
            if not _ends_well(file, sample, size):
                file.seek(0)
                decode(sample := file.read(), shrink=8)
        except Unreadable as error:
            kind = "too_many_pixels" if isinstance(error, TooLarge) else "unreadable_image"
            return Probe(fault=kind, cause=str(error))
    return Probe(*header, xxhash.xxh3_64_intdigest(sample, size))


def probe(files: Sequence[str]) -> Probes:
    found = [
        result
        if isinstance(result, Probe)
        else Probe(fault="missing_image")
        if isinstance(result, FileNotFoundError | NotADirectoryError)
        else Probe(fault="unreadable_image", cause=result.strerror or "")
        for result in cached_for_each("Checking images", files, Probe, _probe)
    ]
    table = np.array([item[:3] for item in found], np.int32).reshape(-1, 3)
    return Probes(
        sizes=table[:, :2],
        orientations=table[:, 2].astype(np.int8),
        digests=np.array([item.digest for item in found], np.uint64),
        faults={n: (item.fault, item.cause) for n, item in enumerate(found) if item.fault},
    )
