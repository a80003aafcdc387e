"""VOC XML: a VOCdevkit, a year's folder, or any folders of XML files."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mrfpn_jax.data import images
from mrfpn_jax.data.cache import cached_for_each
from mrfpn_jax.data.class_names import class_key
from mrfpn_jax.data.findings import Finding
from mrfpn_jax.data.records import Objects, Source, Split
from mrfpn_jax.data.sources.finder import Finder
from mrfpn_jax.data.sources.listing import Listing, only, stem, suffix
from mrfpn_jax.data.sources.per_image import image_ids, lacking_labels
from mrfpn_jax.data.sources.text import read_lines
from mrfpn_jax.data.sources.tree import Tree
from mrfpn_jax.data.sources.voc_xml import (
    Annotation,
    from_inclusive_pixels,
    looks_like_voc,
    read_xml,
)
from mrfpn_jax.data.split_names import WHOLE, role

_FIRST_YEAR_WITH_PRIVATE_TEST_LABELS = 2008
_LISTS = re.compile(r"(.*)[/\\]ImageSets([/\\]Main)?", re.IGNORECASE)


class _Members(NamedTuple):
    """A split's images, before any is looked for."""

    names: list[str]  # as the image should be called
    labels: list[str]  # its XML file, or ""
    near: str


def find(tree: Tree) -> list[Source]:
    """One source for each folder with ImageSets, or else one for all the XML files."""
    if tree.path.is_file():
        return []
    xml = {
        folder: names
        for folder, names in only(tree.listing, {".xml"}).items()
        if Path(folder).name == "Annotations"
        or any(looks_like_voc(os.path.join(folder, name)) for name in names[:5])
    }
    sources = {}
    # Main comes after ImageSets itself, and so wins.
    for folder, names in only(tree.listing, {".txt"}).items():
        if match := _LISTS.fullmatch(folder):
            lists = {stem(name): os.path.join(folder, name) for name in names}
            own = {f: n for f, n in xml.items() if Path(f).is_relative_to(match[1])}
            # A test archive has no labels at all.
            if own or ("test" in lists and "train" not in lists):
                sources[match[1]] = _listed_source(tree, match[1], lists, own)
    return list(sources.values()) or ([_folder_source(tree, xml)] if xml else [])


def _listed_source(tree: Tree, root: str, lists: dict[str, str], xml: Listing) -> Source:
    named_year = re.search(r"VOC[ _-]?(20(?:0[5-9]|1[0-2]))", Path(root).name, re.IGNORECASE)
    labels = Finder(xml, {".xml"})

    def members(name: str) -> _Members:
        names = list(dict.fromkeys(read_lines(lists[name])))
        return _Members(names, labels.find(names, name, root)[0], root)

    # Leave out the classification task's lists, such as cat_train.txt.
    names = [name for name in lists if "_" not in name or not _has_class_flags(lists[name])]
    splits = {name: partial(members, name) for name in names}
    return _Reader(tree, splits, int(named_year[1]) if named_year else 0).source(Path(root).name)


def _has_class_flags(image_list: str) -> bool:
    return all(re.search(r"\s(-1|0|1)$", line) for line in read_lines(image_list)[:20])


def _folder_source(tree: Tree, xml: Listing) -> Source:
    files: dict[str, list[str]] = defaultdict(list)
    for folder, names in xml.items():
        files[tree.split_of(folder) or WHOLE] += [os.path.join(folder, name) for name in names]

    def members(name: str) -> _Members:
        return _Members(files[name], files[name], os.path.dirname(files[name][0]))

    splits = {name: partial(members, name) for name in files}
    return _Reader(tree, splits, 0).source(tree.path.name)


class _Reader:
    def __init__(self, tree: Tree, splits: Mapping[str, Callable[[], _Members]], year: int) -> None:
        self._tree, self._year = tree, year
        self._members = {name: cache(members) for name, members in splits.items()}

    def source(self, name: str) -> Source:
        splits = {split: partial(self._read, split) for split in self._members}
        return Source(name, "VOC", splits, self._year)

    @cached_property
    def _annotations(self) -> dict[str, Annotation]:
        files = sorted({file for split in self._members.values() for file in split().labels} - {""})
        parsed = cached_for_each("Reading labels", files, Annotation, read_xml)
        return {
            file: Annotation(fault=found.strerror or "") if isinstance(found, OSError) else found
            for file, found in zip(files, parsed, strict=True)
        }

    @cached_property
    def _class_ids(self) -> dict[str, int]:
        """VOC has no ids, so its classes are counted from 1, by name, over all its splits."""
        names = sorted({name for a in self._annotations.values() for name, _, _ in a.objects})
        keys = list(dict.fromkeys(map(class_key, names)))
        number = {key: position for position, key in enumerate(keys, 1)}
        return {name: number[class_key(name)] for name in names}

    def _read(self, name: str) -> Split:
        names, label_files, near = self._members[name]()
        # The later challenges' test archives hold a few XML files, from other tasks.
        private = self._year >= _FIRST_YEAR_WITH_PRIVATE_TEST_LABELS and not all(label_files)
        labelled = role(name) != "test" or (any(label_files) and not private)
        annotations = [
            self._annotations[file] if file and labelled else Annotation() for file in label_files
        ]
        files, findings = self._tree.find_images(
            [_image_name(*pair) for pair in zip(names, annotations, strict=True)], name, near
        )
        self._follow_file_names(files, annotations, name, near)
        findings += [
            Finding("bad_labels", file, annotation.fault)
            for file, annotation in zip(label_files, annotations, strict=True)
            if annotation.fault
        ]

        found = [(n, *entry) for n, a in enumerate(annotations) for entry in a.objects]
        classes = tuple(sorted({entry[1] for entry in found}))
        label = {class_name: position for position, class_name in enumerate(classes)}
        rows = np.array(
            [(n, *box, label[own], math.nan, False, hard) for n, own, box, hard in found]
        ).reshape(-1, 9)
        rows[:, 1:5] = from_inclusive_pixels(rows[:, 1:5])
        class_ids = self._class_ids
        split = Split(
            name=name,
            classes=classes,
            class_ids=tuple(class_ids[class_name] for class_name in classes),
            categories={key: class_name for class_name, key in class_ids.items()},
            image_ids=image_ids(names),
            files=files,
            sizes=np.array([annotation.size for annotation in annotations], np.int32).reshape(
                -1, 2
            ),
            objects=Objects.from_rows(rows),
            labelled=labelled,
            voc_year=self._year,
        ).noting(findings)
        if not labelled:
            return split
        has_labels = np.array(list(map(bool, label_files)), bool)
        return lacking_labels(split, has_labels, "missing_labels").keeping(has_labels)

    def _follow_file_names(
        self, files: list[str], annotations: list[Annotation], split: str, near: str
    ) -> None:
        """<filename> goes stale when files are renamed, so it counts only as the last resort."""
        lost = [
            n for n, a in enumerate(annotations) if a.file_name and not os.path.exists(files[n])
        ]
        names, taken = [annotations[n].file_name for n in lost], set(files)
        for position, file in zip(lost, self._tree.find_images(names, split, near)[0], strict=True):
            if file not in taken and os.path.exists(file):
                files[position] = file
                taken.add(file)


def _image_name(name: str, annotation: Annotation) -> str:
    """With the extension of <filename>, which tells a.jpg from a.png."""
    if suffix(name) in images.SUFFIXES:
        return name
    known = suffix(annotation.file_name)
    return stem(name) + (known if known in images.SUFFIXES else "")
