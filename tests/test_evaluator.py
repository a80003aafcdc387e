"""A detector that reads its answers off the canvas must score 1, whatever the batch or canvas."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle_ops

import mrfpn_jax
from mrfpn_jax.data.catalog import Catalog
from mrfpn_jax.devices import Devices
from mrfpn_jax.evaluation.evaluator import Evaluator
from mrfpn_jax.hosts.group import Hosts
from mrfpn_jax.models.detectors.base import Detector
from mrfpn_jax.structures import Detections
from tests.helpers import pycocotools_figures, read_json


class FindsWhite(Detector):
    scored_on = "masks"

    def detect(self, images, sizes):
        white = images[..., 0] > 127
        columns, rows = white.any(1), white.any(2)
        start = jnp.stack([columns.argmax(1), rows.argmax(1)], 1)
        boxes = jnp.concatenate([start, start + jnp.stack([columns.sum(1), rows.sum(1)], 1)], 1)
        one = jnp.ones((len(images), 1))
        # It answers for blank canvases too, so padding that was counted would show.
        found = Detections(boxes[:, None].astype(float), one, one.astype(int), one > 0)
        places = (
            boxes[:, :2, None] + (jnp.arange(28) + 0.5) / 28 * (boxes[:, 2:] - start)[..., None]
        )
        blue = jax.vmap(lambda image, at: image[at[1][:, None], at[0], 2])(
            images, places.astype(int)
        )
        return found._replace(masks=blue[:, None] / 255)


@pytest.mark.parametrize(
    ("batch_size", "canvas"), [(3, (640, 640)), (16, (512, 768)), (2, "600/1000")]
)
def test_every_image_counts_once_in_its_own_pixels(tmp_path, batch_size, canvas):
    random, ids = np.random.default_rng(0), [90, 4, 0, 17, 33, 8, 51]
    images, annotations = [], []
    for image_id in ids:
        height, width = random.integers(200, 1500, 2).tolist()
        x, y, w, h = width // 5, height // 7, width // 2, 2 * height // 3
        picture = np.zeros((height, width, 3), np.uint8)
        picture[y : y + h, x : x + w] = 255
        picture[y : y + h // 2, x : x + w // 4, 2] = 0  # a corner that the mask lacks
        rle = rle_ops.encode(np.asfortranarray(picture[..., 2]) // 255)
        exif = Image.Exif()
        exif[0x0112] = (1, 3, 6, 1, 8, 5, 7)[len(images)]  # labelled as stored
        Image.fromarray(picture).save(tmp_path / f"{image_id}.png", exif=exif)
        images.append(
            {"id": image_id, "file_name": f"{image_id}.png", "height": height, "width": width}
        )
        box = {"bbox": [x, y, w, h], "area": w * h, "iscrowd": 0}
        box["segmentation"] = {**rle, "counts": rle["counts"].decode()}
        annotations.append({"id": image_id + 1, "image_id": image_id, "category_id": 44, **box})
    categories = [{"id": 44, "name": "white"}, {"id": 3, "name": "other"}]
    truth = tmp_path / "val.json"
    truth.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )

    config = mrfpn_jax.get_config("mrfpn_d0")
    config.data.image_size, config.eval.batch_size = canvas, batch_size
    evaluator = Evaluator(
        FindsWhite(), 2, Catalog(str(truth)).load("val"), config, Devices(), Hosts()
    )
    results, readable = evaluator.detect({})
    report = evaluator.score(results, readable, 0, "model")
    evaluator.write(results, report, tmp_path)
    assert (report["AP"], report["images"]) == (pytest.approx(1), 7)
    assert report["mask_AP"] > 0.97
    assert [found["image_id"] for found in read_json(tmp_path / "detections.json")] == ids
    assert pycocotools_figures(truth, tmp_path / "detections.json")[0] == pytest.approx(1)

    (tmp_path / "17.png").write_bytes(b"")
    report = evaluator.score(*evaluator.detect({}), 0, "model")
    assert (report["AP"], report["images"], report["unreadable_images"]) == (pytest.approx(1), 6, 1)
