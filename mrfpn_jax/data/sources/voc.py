"""PASCAL VOC folders: Annotations/, JPEGImages/ and ImageSets/Main/."""

import math
import re
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from mrfpn_jax.data.images import checked_sizes, file_reader
from mrfpn_jax.data.records import Objects, Source, Split
from mrfpn_jax.errors import UserError, some_of

_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"}
_FIRST_YEAR_WITH_PRIVATE_TEST_LABELS = 2008
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def from_inclusive_pixels(boxes: np.ndarray) -> np.ndarray:
    """VOC counts pixels from 1 and includes both ends. Some tools write 0 for the border."""
    return np.maximum(boxes - (1, 1, 0, 0), 0)


def find(folder: Path) -> list[Source]:
    """One source for a year's folder, or one for each year of a VOCdevkit."""
    for pattern in ("ImageSets/Main", "*/ImageSets/Main", "VOCdevkit/*/ImageSets/Main"):
        if lists := sorted(folder.glob(pattern)):
            return [_source(path.parents[1]) for path in lists]
    return []


def _source(root: Path) -> Source:
    named_year = re.search(r"VOC[ _-]?(20(?:0[5-9]|1[0-2]))", root.name, re.IGNORECASE)
    year = int(named_year[1]) if named_year else 0
    lists = {path.stem: path for path in sorted(root.glob("ImageSets/Main/[!.]*.txt"))}
    # Leave out the classification task's lists, such as cat_train.txt.
    names = [name for name in lists if "_" not in name or not _has_class_flags(lists[name])]
    return Source(
        root.name, {name: partial(_read, root, lists[name], year) for name in names}, year
    )


def _lines(image_list: Path) -> list[str]:
    try:
        lines = image_list.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UserError(f"{image_list} is not UTF-8 text. Save it as UTF-8.") from None
    return list(dict.fromkeys(filter(None, map(str.strip, lines))))


def _has_class_flags(image_list: Path) -> bool:
    return all(re.search(r"\s(-1|0|1)$", line) for line in _lines(image_list)[:20])


def _read(root: Path, image_list: Path, year: int) -> Split:
    ids = _lines(image_list)
    folder = root / "JPEGImages"
    images = {
        p.stem: str(p) for p in sorted(folder.glob("*")) if p.suffix.lower() in _IMAGE_SUFFIXES
    }
    if missing := [name for name in ids if name not in images]:
        raise UserError(
            f"{image_list} lists images that are not in {folder}: {some_of(missing)}. "
            "Put them there, or take them off the list."
        )
    files = [images[name] for name in ids]
    annotations = [root / "Annotations" / f"{name}.xml" for name in ids]
    absent = [path.name for path in annotations if not path.is_file()]
    # The later challenges' test archives hold a few XML files, from other tasks.
    labelled = not absent or not (
        image_list.stem == "test"
        and (len(absent) == len(ids) or year >= _FIRST_YEAR_WITH_PRIVATE_TEST_LABELS)
    )
    if labelled and absent:
        raise UserError(
            f"{image_list} lists images with no labels in {root / 'Annotations'}: "
            f"{some_of(absent)}. Put the files there, or take the images off the list."
        )

    sizes, found = [], []
    for position, annotation in enumerate(annotations):
        size, entries = _parse(annotation) if labelled else ((0, 0), [])
        sizes.append(size)
        found += [(position, *entry) for entry in entries]
    classes = tuple(sorted({name for _, name, _, _ in found}))
    label = {name: index for index, name in enumerate(classes)}
    boxes = from_inclusive_pixels(np.array([box for _, _, box, _ in found]).reshape(-1, 4))
    rows = [
        (position, *box, label[name], math.nan, False, difficult)
        for (position, name, _, difficult), box in zip(found, boxes.tolist(), strict=True)
    ]
    return Split(
        name=image_list.stem,
        classes=classes,
        class_ids=None,
        image_ids=ids,
        files=files,
        sizes=checked_sizes(files, sizes),
        objects=Objects.from_rows(rows),
        read=file_reader(files),
        labelled=labelled,
        voc_year=year,
    )


def _parse(path: Path) -> tuple[tuple[int, int], list[tuple[str, list[float], bool]]]:
    """The labelled size (0 where absent), and each object's name, corners and difficult flag."""

    def number(parent: ElementTree.Element, tag: str, default: str = "") -> float:
        text = (parent.findtext(tag) or "").strip() or default
        try:
            if math.isfinite(value := float(text)):
                return value
        except ValueError:
            pass
        raise UserError(f"{path}: <{tag}> must be a number like 12 or 12.5, not {text!r}.")

    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not well-formed XML: {error}.") from None
    if root.tag != "annotation":
        raise UserError(f"{path} is not a VOC file: it starts with <{root.tag}>, not <annotation>.")
    entries = []
    # Direct children only: the <part> boxes inside a person are not objects.
    for element in root.findall("object"):
        if not (name := (element.findtext("name") or "").strip()):
            raise UserError(f"{path}: an <object> has no <name>.")
        corners = [number(element, f"bndbox/{corner}") for corner in _CORNERS]
        difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "1.0", "true")
        entries.append((name, corners, difficult))
    return (
        round(number(root, "size/height", "0")),
        round(number(root, "size/width", "0")),
    ), entries
