"""Data of the sizes that users bring, made up from a seed."""

import json
import os
from pathlib import Path

import cv2
import numpy as np

CLASSES, HEIGHT, WIDTH = 80, 480, 640
# COCO's polygons have 25 corners on average, which makes its train2017 file 450 MB.
_CORNERS = 25
_PICTURES = 256


def picture(random: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Smooth, with as much grain as gives a photo's file size."""
    coarse = random.integers(0, 256, (9, 12, 3), np.uint8)
    smooth = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)
    return cv2.add(smooth, random.integers(0, 20, smooth.shape, np.uint8))


def write_coco(folder: Path, split: str, images: int, objects: int, with_files: bool) -> Path:
    """In the official layout. The image files are links to a few hundred pictures."""
    random = np.random.default_rng(images)
    sides = np.exp(random.uniform(np.log(8), np.log(300), (objects, 2)))
    starts = random.uniform(0, 1, (objects, 2)) * ((WIDTH, HEIGHT) - sides)
    owners, labels = random.integers(images, size=objects), random.integers(CLASSES, size=objects)
    angles = np.linspace(0, 2 * np.pi, _CORNERS, endpoint=False)
    ellipse = 0.5 + 0.5 * np.stack([np.cos(angles), np.sin(angles)], 1)
    annotations = (
        {
            "segmentation": [(starts[n] + ellipse * sides[n]).round(2).ravel().tolist()],
            "area": float(sides[n].prod() * np.pi / 4),
            "iscrowd": int(n % 100 == 99),
            "image_id": int(owners[n]) + 1,
            "bbox": [*starts[n].round(2).tolist(), *sides[n].round(2).tolist()],
            "category_id": int(labels[n]) + 1,
            "id": n + 1,
        }
        for n in range(objects)
    )
    names = [f"{n:012}.jpg" for n in range(1, images + 1)]
    rest = {
        "info": {},
        "images": [
            {
                "license": 1,
                "file_name": name,
                "coco_url": f"http://images.example.org/{split}/{name}",
                "height": HEIGHT,
                "width": WIDTH,
                "date_captured": "2013-11-14 11:18:45",
                "flickr_url": f"http://photos.example.org/4153/{name}",
                "id": n,
            }
            for n, name in enumerate(names, 1)
        ],
        "categories": [{"id": n, "name": f"class {n}"} for n in range(1, CLASSES + 1)],
    }
    file = folder / "annotations" / f"instances_{split}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(
        f'{json.dumps(rest)[:-1]},"annotations":[{",".join(map(json.dumps, annotations))}]}}'
    )
    if with_files:
        (folder / split).mkdir()
        for n, name in enumerate(names):
            if n < _PICTURES:
                cv2.imwrite(str(folder / split / name), picture(random, HEIGHT, WIDTH))
            else:
                os.link(folder / split / names[n % _PICTURES], folder / split / name)
    return file


def write_detections(truth_file: Path, file: Path, each: int) -> None:
    """For every image: near misses of its objects, and then boxes at random."""
    truth, random, found = json.loads(truth_file.read_bytes()), np.random.default_rng(0), []
    objects: dict[int, list[dict]] = {image["id"]: [] for image in truth["images"]}
    for annotation in truth["annotations"]:
        objects[annotation["image_id"]].append(annotation)
    for image_id, own in objects.items():
        for n in range(each):
            if n < 3 * len(own):
                near = own[n % len(own)]
                box = near["bbox"] + random.normal(0, 0.07, 4) * np.tile(near["bbox"][2:], 2)
                label, score = near["category_id"], random.uniform(0.2, 1)
            else:
                box = random.uniform(5, 300, 4)
                label, score = int(random.integers(CLASSES)) + 1, random.uniform(0, 0.5)
            found.append(
                {
                    "image_id": image_id,
                    "category_id": label,
                    "bbox": box.round(2).tolist(),
                    "score": round(score, 3),
                }
            )
    file.write_text(json.dumps(found))


def write_photos(folder: Path, count: int, height: int, width: int, suffix: str = "jpg") -> None:
    """With a YOLO label beside each."""
    from PIL import Image

    import mrfpn_jax.data.images  # noqa: F401  (lets Pillow write HEIC)

    random = np.random.default_rng(0)
    folder.mkdir(parents=True)
    (folder / "classes.txt").write_text("thing\n")
    options = (
        {"quality": 92}
        if suffix == "jpg"
        else {"quality": 50, "enc_params": {"preset": "ultrafast"}}
    )
    for n in range(count):
        Image.fromarray(picture(random, height, width)).save(
            folder / f"IMG_{n}.{suffix}", None, **options
        )
        (folder / f"IMG_{n}.txt").write_text(
            "0 {:.3f} {:.3f} 0.3 0.3\n".format(*random.uniform(0.2, 0.8, 2))
        )
