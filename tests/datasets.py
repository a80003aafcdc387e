"""Small data sets in every format, and what a run makes of them."""

import json
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

import mrfpn_jax
from mrfpn_jax.commands.resolve import load_data
from mrfpn_jax.config.validation import validated
from mrfpn_jax.data.catalog import Catalog
from mrfpn_jax.runs import Workdir

CAT, DOG = ("cat", 11, 21, 50, 55, 0), ("dog", 1, 1, 80, 60, 0)


def scene(seed, size=(60, 80)):
    coarse = np.random.default_rng(zlib.crc32(str(seed).encode())).integers(0, 256, (6, 8, 3))
    return Image.fromarray(coarse.astype(np.uint8)).resize(size[::-1], Image.BICUBIC)


def write_picture(path, size=(60, 80), seed=None, orientation=1, format=None):
    """Unlike any other, unless it has the same `seed`. `size` is as stored."""
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"exif": exif} if orientation != 1 else {}
    scene(seed or path.parts[-4:], size).save(path, format, **options)
    return path


def write_files(root, files):
    """A value of None stands for a picture."""
    for name, contents in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if contents is None:
            write_picture(root / name)
        elif isinstance(contents, bytes):
            (root / name).write_bytes(contents)
        else:
            (root / name).write_text(
                contents if isinstance(contents, str) else json.dumps(contents)
            )
    return root


def coco(images, categories=None, size=(60, 80), **more):
    """`images` maps a file name to its annotations, each given by what is not usual about it."""
    categories = categories or {1: "cat", 2: "dog"}
    usual = {"category_id": next(iter(categories)), "bbox": [10, 20, 40, 35], "iscrowd": 0}
    entries = [{"image_id": n, **usual, **a} for n, own in enumerate(images.values()) for a in own]
    return {
        "images": [
            {"id": n, "file_name": name, "height": size[0], "width": size[1]}
            for n, name in enumerate(images)
        ],
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
        "annotations": [{"id": n, **entry} for n, entry in enumerate(entries)],
        **more,
    }


def write_coco(folder, images, categories=None, size=(60, 80), **more):
    """As Roboflow does: the file lies among its images."""
    for name in images:
        write_picture(folder / name, size)
    write_files(folder, {"_annotations.coco.json": coco(images, categories, size, **more)})
    return folder


def voc_xml(objects, size=(60, 80), file_name=""):
    elements = "".join(
        f"<object><name>{label}</name><pose>Left</pose><truncated>0</truncated>"
        f"<difficult>{difficult}</difficult><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for label, x0, y0, x1, y1, difficult in objects
    )
    return (
        f"<annotation><filename>{file_name}</filename><size><width>{size[1]}</width>"
        f"<height>{size[0]}</height></size>{elements}</annotation>"
    )


def data_for(source, config="mrfpn_d0", **settings):
    config = mrfpn_jax.get_config(config)
    config.data.update(source=source, **settings)
    return load_data(validated(config), Workdir("unused"), None)


def load(source, split=None, images=None):
    catalog = Catalog(str(source), images=images and str(images))
    return catalog.load(split or "+".join(catalog.split_names))


def contents(split, root=None):
    """{file: [(class, x0, y0, x1, y1)]}"""
    return {
        str(Path(file).relative_to(root)) if root else Path(file).name: [
            (split.classes[label], *box)
            for label, box in zip(own.labels, own.boxes.round(3).tolist(), strict=True)
        ]
        for n, file in enumerate(split.files)
        for own in [split.objects.of_image(n)]
    }


def found(data, kind):
    """The last part of the name in each finding of a kind."""
    return sorted(Path(finding.where).name for finding in data.findings if finding.kind == kind)


def write_voc(root, splits, size=(60, 80)):
    """`splits` maps a split to {image id: [(name, xmin, ymin, xmax, ymax, difficult)] or None}."""
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for split, images in splits.items():
        (root / f"ImageSets/Main/{split}.txt").write_text("".join(f"{name}\n" for name in images))
        for name, objects in images.items():
            write_picture(root / f"JPEGImages/{name}.jpg", size)
            if objects is not None:
                (root / f"Annotations/{name}.xml").write_text(voc_xml(objects, size))
    return root


def write_devkit(root):
    """Both challenge years, with 2012's test labels private."""
    cat, dog = [("cat", 11, 21, 50, 55, 0)], [("dog", 1, 1, 80, 60, 0), ("cat", 5, 5, 30, 30, 1)]
    for year, prefix in ((2007, "00000"), (2012, "2008_00000")):
        train, val = {f"{prefix}1": cat, f"{prefix}2": dog}, {f"{prefix}3": dog}
        test = {f"{prefix}{n}": dog if year == 2007 else None for n in (4, 5)}
        splits = {"train": train, "val": val, "trainval": train | val, "test": test}
        write_voc(root / f"VOC{year}", splits)
    return root


# The same cat in each format.
XML, LINE = voc_xml([CAT]), "0 0.375 0.625 0.5 0.58333333\n"
NAMES = "names: [cat, dog]\n"


def coco_of(*names, **more):
    return coco({name: [{}] for name in names}, **more)
