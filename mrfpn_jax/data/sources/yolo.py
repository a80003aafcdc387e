"""YOLO: Ultralytics' data.yaml, Darknet's lists, or just folders of label files."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from pathlib import Path

from mrfpn_jax.data import images, limits
from mrfpn_jax.data.class_names import class_key
from mrfpn_jax.data.findings import Finding
from mrfpn_jax.data.records import Source, Split
from mrfpn_jax.data.sources.text import read_lines
from mrfpn_jax.data.sources.tree import (
    Finder,
    Listing,
    Tree,
    folded,
    only,
    path_parts,
    stem,
    suffix,
    walk,
)
from mrfpn_jax.data.sources.yolo_files import looks_like_labels, names_in, read_names, read_yaml
from mrfpn_jax.data.sources.yolo_labels import Classes, read_split
from mrfpn_jax.data.split_names import WHOLE, named_in, role
from mrfpn_jax.errors import UserError, some_of

_YAML = {".yaml", ".yml"}
_NAMES_FILE = re.compile(
    r".*\.names|.*darknet\.labels|(classes|labels)\.txt|data\.yaml", re.IGNORECASE
)
_NOT_LABELS = re.compile(r"(readme.*|licen[cs]e|notes|predefined_classes)\.txt", re.IGNORECASE)
_LAST_IMAGES = re.compile(r"(.*(?:^|/))(?:jpeg)?images(?=/|$)", re.IGNORECASE)
_LAST_LABELS = re.compile(r"(.*(?:^|/))labels(?=/|$)", re.IGNORECASE)


def find(tree: Tree) -> list[Source]:
    if tree.path.is_file() and tree.path.suffix.lower() not in {*_YAML, ".data", ".names"}:
        return []
    reader = _Reader(tree, _settings_file(tree))
    splits = reader.splits()
    name = Path(tree.root).name
    return [Source(name, "YOLO", splits, findings=tuple(reader.findings))] if splits else []


def _settings_file(tree: Tree) -> str | None:
    """The data.yaml, under any name: the topmost YAML file that names classes."""
    if tree.path.is_file():
        return str(tree.path) if tree.path.suffix.lower() in _YAML else None
    listing = only(tree.listing, _YAML)
    for folder in sorted(listing, key=lambda folder: folder.count(os.sep)):
        files = [os.path.join(folder, name) for name in listing[folder]]
        usual = [file for file in files if Path(file).stem.lower() in ("data", "dataset")]
        if len(found := usual[:1] or list(filter(_names_classes, files))) > 1:
            raise UserError(f"Set data.source to one of these: {some_of(found)}.")
        if found:
            return found[0]
    return None


def _names_classes(file: str) -> bool:
    with open(file, "rb") as opened:
        text = opened.read(limits.CLASS_FILE_BYTES).replace(b"\0", b"")
    return bool(re.search(rb"\bnames[\"']?\s*:", text))


def _swap(pattern: re.Pattern[str], name: str, path: str) -> str:
    """Labels lie beside their images, or in a like path with `labels` for `images`."""
    return pattern.sub(rf"\g<1>{name}", path.replace("\\", "/"), count=1)


def _starts_with_an_image(file: str) -> bool:
    with open(file, "rb") as opened:
        lines = opened.read(4096).replace(b"\0", b"").decode("ascii", "ignore").split("\n")
    return suffix(next(filter(None, map(str.strip, lines)), "")) in images.SUFFIXES


def _paths(listing: Listing) -> list[str]:
    return [os.path.join(folder, name) for folder, names in listing.items() for name in names]


class _Reader:
    def __init__(self, tree: Tree, settings_file: str | None) -> None:
        self._tree, self._file, self.findings = tree, settings_file or "", list[Finding]()
        self._settings = read_yaml(settings_file) if settings_file else {}
        self._classes_of = cache(self._classes)

    def splits(self) -> dict[str, Callable[[], Split]]:
        entries = self._declared() or self._lists() or self._folders()
        if entries and not self._file and not any(map(self._names_file, self._label_folders)):
            hint = "no data.yaml, classes.txt or obj.names was found, so classes go by number"
            self.findings.append(Finding("source", self._tree.root, hint))
        return {name: partial(self._read, name, paths) for name, paths in entries.items()}

    @cached_property
    def _label_folders(self) -> Listing:
        def could_be_labels(folder: str, names: list[str]) -> bool:
            return Path(folder).name.lower() == "labels" or any(
                looks_like_labels(os.path.join(folder, name))
                for name in names[:: 1 + len(names) // 50]
            )

        return {
            f: n for f, n in only(self._tree.listing, {".txt"}).items() if could_be_labels(f, n)
        }

    @cached_property
    def _labels(self) -> Finder:
        return Finder(self._tree.listing, {".txt"})

    def _declared(self) -> dict[str, list[str]]:
        """data.yaml's splits, each with its folders and lists as they lie on this machine."""
        entries, lost = {}, {}
        for name, value in self._settings.items():
            if role(name) and value not in ("", "null", "~", "None", []):
                written = value if isinstance(value, list) else [value]
                if not all(isinstance(path, str) for path in written):
                    raise UserError(f"{self._file}: {name} must be a path, or a list of paths.")
                found = [self._resolve(path) for path in written]
                if all(found):
                    entries[name] = found
                else:
                    lost[name] = written[found.index("")]
        for name, path in lost.items():
            cause = f"{name} is {path}, but nothing like that lies in {os.path.dirname(self._file)}"
            # Roboflow names splits that it did not export.
            if role(name) in ("train", "trainval") or role(name) in map(role, self._folders()):
                raise UserError(f"{self._file}: {cause}. Correct the path.")
            self.findings.append(Finding("source", self._file, cause))
        return entries

    def _resolve(self, entry: str) -> str:
        """A copy beside data.yaml comes before the place that it was copied from."""
        home, base = os.path.dirname(self._file), self._settings.get("path")
        base, entry = (
            p.strip().replace("\\", "/") if isinstance(p, str) else "" for p in (base, entry)
        )
        written = os.path.normpath(os.path.join(home, os.path.expanduser(base), entry))
        forms = (entry, _swap(_LAST_IMAGES, "labels", entry))  # the images may lie elsewhere
        for form in forms:
            parts = path_parts(form if re.match(r"/|\w:", form) else f"{base}/{form}")
            telling = [n for n, part in enumerate(parts[-3:], len(parts[:-3])) if named_in([part])]
            last_start = telling[-1] if telling and named_in(path_parts(form)) else len(parts) - 1
            for start in range(last_start + 1):
                if found := self._by_relative_path.get(parts[start:]):
                    return found
        places = (written, _swap(_LAST_IMAGES, "labels", written))
        return next(filter(os.path.exists, places), "")

    @cached_property
    def _by_relative_path(self) -> dict[tuple[str, ...], str]:
        home, listing = os.path.dirname(self._file), self._tree.listing
        lists = {
            f: n
            for f, n in only(listing, {".txt"}).items()
            if f not in self._label_folders or f == home
        }
        return {
            path_parts(os.path.relpath(path, home)): path for path in (*listing, *_paths(lists))
        }

    def _lists(self) -> dict[str, list[str]]:
        """Darknet's train.txt and valid.txt."""
        if not self._label_folders:
            return {}
        lists: dict[str, list[str]] = defaultdict(list)
        for folder, names in only(self._tree.listing, {".txt"}).items():
            for name in names if len(self._tree.parts(folder)) <= 1 else ():
                file = os.path.join(folder, name)
                if role(stem(name)) and _starts_with_an_image(file):
                    lists[stem(name)].append(file)
        return lists

    def _folders(self) -> dict[str, list[str]]:
        folders = defaultdict(list)
        for folder in self._label_folders:
            folders[self._tree.split_of(folder) or WHOLE].append(folder)
        return folders

    def _read(self, name: str, entries: Sequence[str]) -> Split:
        lists, folders = list(filter(os.path.isfile, entries)), list(filter(os.path.isdir, entries))
        parts = [self._listed(file, name) for file in lists]
        parts += [self._in_folders(folders, name)] if folders else []
        labels = {file: label for pairs, _ in parts for file, label in pairs}
        split = read_split(
            name,
            list(labels),
            list(labels.values()),
            self._classes_of,
            "kpt_shape" in self._settings,
        )
        return split.noting(finding for _, findings in parts for finding in findings)

    def _listed(self, file: str, split: str) -> tuple[list[tuple[str, str]], list[Finding]]:
        names, near = read_lines(file), os.path.dirname(file)
        files, findings = self._tree.find_images(names, split, near)
        for folder in {os.path.dirname(image) for image in files} - self._tree.listing.keys():
            for place in (folder, _swap(_LAST_IMAGES, "labels", folder)):
                self._labels.add(walk(place, depth=0))
        wanted = [stem(_swap(_LAST_IMAGES, "labels", name)) + ".txt" for name in names]
        labels, unclear = self._labels.find(wanted, split, near)
        return list(zip(files, labels, strict=True)), findings + unclear

    def _in_folders(
        self, folders: Sequence[str], split: str
    ) -> tuple[list[tuple[str, str]], list[Finding]]:
        """Every label file with its image, and every other image there with none."""
        label_listing: Listing = {}
        image_listing: Listing = {}
        for folder in folders:
            image_folder = _swap(_LAST_LABELS, "images", folder)
            label_folder = _swap(_LAST_IMAGES, "labels", folder)
            below = self._below if self._file else lambda f: self._below(f, depth=0)
            label_listing |= only(below(label_folder), {".txt"}) or only(below(folder), {".txt"})
            image_listing |= only(below(image_folder), images.SUFFIXES) or only(
                below(folder), images.SUFFIXES
            )
        if self._tree.image_folders:
            image_listing = {}
        self._tree.images.add(image_listing)
        labels = [file for file in _paths(label_listing) if _is_label_file(file)]
        beside = {folder for folder in label_listing if folder in image_listing}
        names = [
            stem(file if os.path.dirname(file) in beside else _swap(_LAST_LABELS, "images", file))
            for file in labels
        ]
        files, findings = self._tree.find_images(names, split, folders[0])
        pairs = dict.fromkeys(_paths(image_listing), "") | dict(zip(files, labels, strict=True))
        return sorted(pairs.items()), findings

    def _below(self, folder: str, depth: int | None = None) -> Listing:
        listing = self._tree.listing
        if folder not in listing:
            return walk(folder) if depth is None else walk(folder, depth)
        if depth == 0:
            return {folder: listing[folder]}
        return {f: n for f, n in listing.items() if f == folder or f.startswith(folder + os.sep)}

    def _names_file(self, folder: str) -> str | None:
        """The nearest list of classes: labelImg leaves one in each folder."""
        top = Path(self._tree.root)
        while top.name.lower() == "labels" or role(top.name):  # a part of a data set
            top = top.parent
        for place in (Path(folder), *Path(folder).parents):
            if place.is_relative_to(top):
                names = self._below(str(place), depth=0).get(str(place), [])
                if found := next(filter(_NAMES_FILE.fullmatch, names), None):
                    return str(place / found)
        return None

    def _classes(self, folder: str) -> Classes:
        file = self._names_file(folder)
        listed = {}
        if file and file != self._file:
            listed = names_in(read_yaml(file), file) if suffix(file) in _YAML else read_names(file)
        if "names" not in self._settings:
            return Classes(listed, file or "")
        names = names_in(self._settings, self._file)
        pairs = {(key, class_key(name)) for key, name in listed.items()}
        place = {name: key for key, name in pairs}
        for key, name in names.items():
            if class_key(name) in place and (key, class_key(name)) not in pairs:
                raise UserError(
                    f"{name!r} is class {key} in {self._file}, but {place[class_key(name)]} in "
                    f"{file}. Correct or remove the one that the labels do not follow."
                )
        return Classes(names, self._file)


def _is_label_file(file: str) -> bool:
    name = os.path.basename(file)
    if _NAMES_FILE.fullmatch(name) or _NOT_LABELS.fullmatch(name):
        return False
    return not (role(folded(stem(name))) and _starts_with_an_image(file))
