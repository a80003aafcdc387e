"""The one form that every data set takes once it is read."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

ImageId = int | str


class Objects(NamedTuple):
    """Every object of a split, grouped by image. Boxes stay float64 until they are batched."""

    image: np.ndarray  # [M] rising positions in the split
    boxes: np.ndarray  # [M, 4]
    labels: np.ndarray  # [M] positions in the split's classes
    areas: np.ndarray  # [M] the area to score with: a mask's, where there is one
    crowd: np.ndarray  # [M]
    difficult: np.ndarray  # [M]

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[float]] | np.ndarray) -> "Objects":
        """From rows of (image, x0, y0, x1, y1, label, area, crowd, difficult).

        An area of NaN stands for that of the box.
        """
        table = np.array(rows, np.float64).reshape(-1, 9)
        table = table[np.argsort(table[:, 0], kind="stable")]
        boxes, areas = table[:, 1:5], table[:, 6]
        return cls(
            image=table[:, 0].astype(np.int64),
            boxes=boxes,
            labels=table[:, 5].astype(np.int32),
            areas=np.where(np.isnan(areas), (boxes[:, 2:] - boxes[:, :2]).prod(1), areas),
            crowd=table[:, 7] != 0,
            difficult=table[:, 8] != 0,
        )

    def of_image(self, position: int) -> "Objects":
        start, end = np.searchsorted(self.image, (position, position + 1))
        return Objects(*(column[start:end] for column in self))

    @property
    def empty(self) -> np.ndarray:
        return (self.boxes[:, 2] <= self.boxes[:, 0]) | (self.boxes[:, 3] <= self.boxes[:, 1])

    @property
    def trainable(self) -> np.ndarray:
        return ~self.crowd & ~self.empty


@dataclass(frozen=True)
class Split:
    """An index of labelled images, with random access to their bytes."""

    name: str
    classes: tuple[str, ...]
    # The source's id for each class, None for a class that it lacks; or None if it has no ids.
    class_ids: tuple[int | None, ...] | None
    image_ids: Sequence[ImageId]
    files: Sequence[str]
    sizes: np.ndarray  # [N, 2] height and width, as labelled
    objects: Objects
    read: Callable[[int], bytes]
    labelled: bool = True
    # Set on VOC data alone; 0 where it is not one of the challenge's years.
    voc_year: int | None = None

    def __len__(self) -> int:
        return len(self.image_ids)

    def with_classes(self, classes: Sequence[str], ids: Sequence[int | None] | None) -> "Split":
        """Renumbers the labels so that `classes` come first, by name, and its others follow.

        The source's own ids win over `ids`.
        """
        names = tuple(dict.fromkeys((*classes, *self.classes)))
        if self.class_ids is not None:
            own = dict(zip(self.classes, self.class_ids, strict=True))
            new_ids = tuple(own.get(name) for name in names)
        else:
            unused = max((key for key in ids or () if isinstance(key, int)), default=0) + 1
            new_ids = (*(ids or ()), *range(unused, unused + len(names) - len(ids or ())))
        position = {name: index for index, name in enumerate(names)}
        renumber = np.array([position[name] for name in self.classes], np.int32)
        objects = self.objects._replace(labels=renumber[self.objects.labels])
        return replace(self, classes=names, class_ids=new_ids, objects=objects)

    def fingerprint(self) -> str:
        """Changes with the labels and the order of the images, but not with their location."""
        digest = hashlib.sha256(json.dumps([self.classes, list(self.image_ids)]).encode())
        for column in (self.sizes, *self.objects):
            digest.update(np.ascontiguousarray(column, "<f8").tobytes())
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Source:
    """A data set's splits. Each is read only when it is called for."""

    name: str
    splits: Mapping[str, Callable[[], Split]]
    voc_year: int | None = None
