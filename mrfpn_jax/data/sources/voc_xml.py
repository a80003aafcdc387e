"""One image's VOC XML file."""

from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from mrfpn_jax.data import limits
from mrfpn_jax.data.sources.cvat import around_rotated
from mrfpn_jax.data.sources.text import number
from mrfpn_jax.errors import UserError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class Annotation(NamedTuple):
    file_name: str = ""
    size: tuple[int, int] = (0, 0)
    # Each one's name, corners and difficult flag.
    objects: tuple[tuple[str, tuple[float, ...], bool], ...] = ()
    fault: str = ""


def from_inclusive_pixels(boxes: np.ndarray) -> np.ndarray:
    """VOC counts pixels from 1 and includes both ends. Some tools write 0 for the border."""
    first, second = boxes[:, :2], boxes[:, 2:]
    is_start = np.concatenate([first <= second, first > second], 1)
    return np.where(is_start & (boxes >= 0), np.maximum(boxes - 1, 0), boxes)


def looks_like_voc(file: str) -> bool:
    try:
        with open(file, "rb") as opened:
            start = opened.read(4096).replace(b"\0", b"")
    except OSError:
        return False
    return b"<annotation" in start.replace(b"<annotations", b"")  # the latter is CVAT's own


def read_xml(file: str) -> Annotation:
    try:
        limits.require_size(file, limits.IMAGE_LABEL_BYTES)
        return _annotation(_root(Path(file).read_bytes()))
    except UserError as error:
        return Annotation(fault=str(error).removeprefix(f"{file} "))


def _root(contents: bytes) -> ElementTree.Element:
    # Without its zero bytes, UTF-16 shows the word too.
    if b"<!ENTITY" in contents.replace(b"\0", b""):
        raise UserError("it declares XML entities, which are not expanded. Write their text out")
    try:
        root = ElementTree.fromstring(contents.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"not well-formed UTF-8 XML: {error}") from None
    if root.tag.startswith("{"):
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
    if root.tag != "annotation":
        raise UserError(f"not a VOC file: it starts with <{root.tag}>, not <annotation>")
    return root


def _text(parent: ElementTree.Element | None, tag: str) -> str:
    return "" if parent is None else (parent.findtext(tag) or "").strip()


def _number(parent: ElementTree.Element | None, tag: str, default: str = "") -> float:
    try:
        return number(text := _text(parent, tag) or default)
    except ValueError:
        raise UserError(f"<{tag}> must be a number like 12 or 12.5, not {text[:40]!r}") from None


def _annotation(root: ElementTree.Element) -> Annotation:
    objects = []
    # Direct children only: the <part> boxes inside a person are not objects.
    for element in root.findall("object") or root.findall("objects/object"):
        if not (name := _text(element, "name")):
            raise UserError("an <object> has no <name>")
        if not (boxes := element.findall("bndbox")):
            raise UserError("an <object> has no <bndbox>")
        difficult = _text(element, "difficult").lower() in ("1", "1.0", "true", "yes")
        angles = [
            _number(attribute, "value", "0")
            for attributes in element.findall("attributes")
            for attribute in attributes
            if _text(attribute, "name") == "rotation" and _text(attribute, "value")[-1:].isdigit()
        ]
        for box in boxes:
            corners = tuple(_number(box, tag) for tag in _CORNERS)
            objects.append(
                (name, around_rotated(corners, angles[0]) if any(angles) else corners, difficult)
            )
    height, width = (
        min(max(round(_number(root.find("size"), side, "0")), 0), limits.PIXELS)
        for side in ("height", "width")
    )
    return Annotation(_text(root, "filename"), (height, width), tuple(objects))
