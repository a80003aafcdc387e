"""YOLO: Ultralytics' data.yaml, Darknet's lists, or just folders of label files."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache, cached_property, partial
from pathlib import Path

from mrfpn_jax.data import images
from mrfpn_jax.data.class_names import class_key
from mrfpn_jax.data.findings import Finding
from mrfpn_jax.data.records import Source, Split
from mrfpn_jax.data.sources.finder import Finder
from mrfpn_jax.data.sources.listing import Listing, folded, only, paths, stem, suffix, walk
from mrfpn_jax.data.sources.text import read_lines
from mrfpn_jax.data.sources.tree import Tree
from mrfpn_jax.data.sources.yolo_files import (
    YAML,
    images_path,
    is_image_list,
    labels_path,
    looks_like_labels,
    names_in,
    read_names,
    read_yaml,
)
from mrfpn_jax.data.sources.yolo_labels import Classes, read_split
from mrfpn_jax.data.sources.yolo_settings import Settings, settings_file
from mrfpn_jax.data.split_names import WHOLE, role
from mrfpn_jax.errors import UserError

_TEXT = {".txt"}
_NAMES_FILE = re.compile(r".*\.names|.*darknet\.labels|(classes|labels)\.txt|data\.yaml", re.I)
_NOT_LABELS = re.compile(r"(readme.*|licen[cs]e|notes|predefined_classes)\.txt", re.I)
_FILES_SAMPLED = 50
# Each image with its label file, or with "".
_Pairs = tuple[dict[str, str], list[Finding]]


def find(tree: Tree) -> list[Source]:
    if tree.path.is_file() and tree.path.suffix.lower() not in {*YAML, ".data", ".names"}:
        return []
    file = settings_file(tree)
    splits, findings = _Reader(tree, Settings(file, tree) if file else None).splits()
    return (
        [Source(Path(tree.root).name, "YOLO", splits, findings=tuple(findings))] if splits else []
    )


def _is_label_file(file: str) -> bool:
    name = os.path.basename(file)
    if _NAMES_FILE.fullmatch(name) or _NOT_LABELS.fullmatch(name):
        return False
    return not (role(stem(name)) and is_image_list(file))


class _Reader:
    def __init__(self, tree: Tree, settings: Settings | None) -> None:
        self._tree, self._settings = tree, settings
        self._classes_of, self._labels_in = cache(self._classes), cache(self._labels_by_stem)

    def splits(self) -> tuple[dict[str, Callable[[], Split]], list[Finding]]:
        folders = defaultdict(list)
        for folder in self._label_folders:
            folders[self._tree.split_of(folder) or WHOLE].append(folder)
        declared, findings = self._settings.splits(folders) if self._settings else ({}, [])
        entries = declared or (self._lists() if folders else {}) or folders
        if entries and not self._settings and not any(map(self._names_file, self._label_folders)):
            hint = "no data.yaml, classes.txt or obj.names was found, so classes go by number"
            findings.append(Finding("source", self._tree.root, hint))
        readers = {
            name: partial(self._read, name, own, bool(declared)) for name, own in entries.items()
        }
        return dict(readers), findings

    @cached_property
    def _label_folders(self) -> Listing:
        def holds_labels(folder: str, names: list[str]) -> bool:
            sample = (
                os.path.join(folder, name) for name in names[:: 1 + len(names) // _FILES_SAMPLED]
            )
            return Path(folder).name.lower() == "labels" or any(map(looks_like_labels, sample))

        return {f: n for f, n in only(self._tree.listing, _TEXT).items() if holds_labels(f, n)}

    def _lists(self) -> dict[str, list[str]]:
        """Darknet's train.txt and valid.txt."""
        lists = defaultdict(list)
        for folder, names in only(self._tree.listing, _TEXT).items():
            for name in names if len(self._tree.parts(folder)) <= 1 else ():
                if role(stem(name)) and is_image_list(file := os.path.join(folder, name)):
                    lists[stem(name)].append(file)
        return lists

    def _read(self, name: str, entries: Sequence[str], with_subfolders: bool) -> Split:
        parts = [self._listed(file, name) for file in filter(os.path.isfile, entries)]
        if folders := list(filter(os.path.isdir, entries)):
            parts.append(self._in_folders(folders, name, with_subfolders))
        labels = {file: label for pairs, _ in parts for file, label in pairs.items()}
        has_keypoints = self._settings is not None and "kpt_shape" in self._settings.values
        split = read_split(name, labels, self._classes_of, has_keypoints)
        return split.noting(finding for _, findings in parts for finding in findings)

    def _listed(self, file: str, split: str) -> _Pairs:
        names, near = read_lines(file), os.path.dirname(file)
        files, findings = self._tree.find_images(names, split, near)
        labels = [
            self._labels_in(folder).get(folded(stem(name)), "")
            for folder, name in map(os.path.split, files)
        ]
        # The images may lie apart. But a test split may well have no labels, only namesakes.
        if not any(labels) and (role(split) != "test" or self._tree.image_folders):
            wanted = [f"{stem(labels_path(name))}.txt" for name in names]
            labels, unclear = Finder(self._label_folders, _TEXT).find(wanted, split, near)
            findings += unclear
        return dict(zip(files, labels, strict=True)), findings

    def _labels_by_stem(self, image_folder: str) -> dict[str, str]:
        for folder in (labels_path(image_folder), image_folder):
            if files := list(filter(_is_label_file, paths(self._files(folder, _TEXT)))):
                return {folded(stem(os.path.basename(file))): file for file in files}
        return {}

    def _in_folders(self, folders: Sequence[str], split: str, with_subfolders: bool) -> _Pairs:
        """Every label file with its image, and every other image there with none."""
        below = partial(self._files, with_subfolders=with_subfolders)
        label_listing: Listing = {}
        image_listing: Listing = {}
        for folder in folders:
            label_listing |= below(labels_path(folder), _TEXT) or below(folder, _TEXT)
            if not self._tree.image_folders:
                image_listing |= below(images_path(folder), images.SUFFIXES) or below(
                    folder, images.SUFFIXES
                )
        self._tree.images.add(image_listing)
        labels = list(filter(_is_label_file, paths(label_listing)))
        names = [
            stem(file if os.path.dirname(file) in image_listing else images_path(file))
            for file in labels
        ]
        files, findings = self._tree.find_images(names, split, folders[0])
        pairs = dict.fromkeys(paths(image_listing), "") | dict(zip(files, labels, strict=True))
        return dict(sorted(pairs.items())), findings

    def _files(
        self, folder: str, suffixes: Collection[str], with_subfolders: bool = False
    ) -> Listing:
        listing = self._tree.listing
        if not (known := self._folders_in_any_case.get(folded(folder))):
            return only(walk(folder) if with_subfolders else walk(folder, depth=0), suffixes)
        folder = folder if folder in listing else known
        below = [f for f in listing if f.startswith(folder + os.sep)] if with_subfolders else []
        return only({f: listing[f] for f in (folder, *below)}, suffixes)

    @cached_property
    def _folders_in_any_case(self) -> dict[str, str]:
        return {folded(folder): folder for folder in self._tree.listing}

    def _names_file(self, folder: str) -> str | None:
        """The nearest list of classes: labelImg leaves one in each folder."""
        top = Path(self._tree.root)
        while top.name.lower() == "labels" or role(top.name):  # a part of a data set
            top = top.parent
        for place in (Path(folder), *Path(folder).parents):
            if place.is_relative_to(top):
                files = paths(
                    self._files(
                        str(place), (".names", ".labels", "classes.txt", "labels.txt", ".yaml")
                    )
                )
                if found := [
                    file for file in files if _NAMES_FILE.fullmatch(os.path.basename(file))
                ]:
                    return found[0]
        return None

    def _classes(self, folder: str) -> Classes:
        file, settings, listed = self._names_file(folder), self._settings, {}
        if file and not (settings and file == settings.file):
            listed = names_in(read_yaml(file), file) if suffix(file) in YAML else read_names(file)
        if not settings or "names" not in settings.values:
            return Classes(listed, file or "")
        names = names_in(settings.values, settings.file)
        pairs = {(key, class_key(name)) for key, name in listed.items()}
        place = {name: key for key, name in pairs}
        for key, name in names.items():
            if class_key(name) in place and (key, class_key(name)) not in pairs:
                raise UserError(
                    f"{name!r} is class {key} in {settings.file}, but {place[class_key(name)]} in "
                    f"{file}. Correct or remove the one that the labels do not follow."
                )
        return Classes(names, settings.file)
