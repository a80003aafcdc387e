"""The most that is read. Each lies above real use; docs/data.md lists them."""

import os

from mrfpn_jax.errors import UserError

PIXELS = 250_000_000
OBJECTS_IN_AN_IMAGE = 10_000
SPLIT_FILE_BYTES = 8 << 30  # COCO JSON, results and image lists
IMAGE_LABEL_BYTES = 32 << 20  # one image's XML or text file
CLASS_FILE_BYTES = 2 << 20  # data.yaml and lists of names


def require_size(file: str | os.PathLike[str], limit: int) -> None:
    if (size := os.stat(file).st_size) > limit:
        raise UserError(
            f"{file} has {size / 2**20:,.0f} MiB, and such a file may have {limit >> 20:,} MiB. "
            "Check that it is the right file, or divide it."
        )
