"""The files that the VOC and COCO test servers take, for a split without labels."""

import io
import tarfile
import zipfile
from urllib.parse import quote

import numpy as np

from mrfpn_jax.config.derived import COCO_DETECTIONS
from mrfpn_jax.data.coco_names import COCO_IDS
from mrfpn_jax.data.records import Split
from mrfpn_jax.evaluation.results import Results, coco_results
from mrfpn_jax.files import AnyPath, write_atomically

_VOC_FILE, _COCO_STEM = "voc_results.tar.gz", "detections_test-dev2017_mrfpn_results"


def submission_file(split: Split) -> str | None:
    if split.voc_year:
        return _VOC_FILE
    return f"{_COCO_STEM}.zip" if set(COCO_IDS) <= set(split.class_ids or ()) else None


def write_submission(results: Results, split: Split, folder: AnyPath) -> None:
    if split.voc_year:
        write_voc_submission(results, split, folder / _VOC_FILE)
    else:
        _write_coco_submission(results, split, folder / f"{_COCO_STEM}.zip")


def _write_coco_submission(results: Results, split: Split, path: AnyPath) -> None:
    """One JSON file of the archive's name, with each image's best 100 detections."""
    results = results.where(np.lexsort((-results.scores, results.image)))
    rank = np.arange(len(results.image)) - np.searchsorted(results.image, results.image)
    contents = io.BytesIO()
    with (
        zipfile.ZipFile(contents, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open(f"{_COCO_STEM}.json", "w") as file,
    ):
        file.writelines(coco_results(results.where(rank < COCO_DETECTIONS), split))
    write_atomically(path, contents.getvalue())


def write_voc_submission(results: Results, split: Split, path: AnyPath) -> None:
    """The archive that the VOC server takes. comp4 is its track for ImageNet-trained models."""
    contents = io.BytesIO()
    with tarfile.open(fileobj=contents, mode="w:gz") as archive:
        for label, name in enumerate(split.classes):
            found = results.where(results.labels == label)
            inclusive = found.boxes + (1, 1, 0, 0)
            text = "".join(
                f"{split.image_ids[image]} {score:.6f} {x0:.2f} {y0:.2f} {x1:.2f} {y1:.2f}\n"
                for image, score, (x0, y0, x1, y1) in zip(
                    found.image, found.scores, inclusive, strict=True
                )
            ).encode()
            # A class name must not become a path.
            stem = f"comp4_det_{split.name.rpartition('/')[2]}_{quote(name, safe='')}"
            entry = tarfile.TarInfo(f"results/VOC{split.voc_year}/Main/{stem}.txt")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text))
    write_atomically(path, contents.getvalue())
