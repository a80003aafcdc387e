"""Ultralytics' data.yaml: where it is, and where its splits lie on this machine."""

import os
import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from mrfpn_jax.data import limits
from mrfpn_jax.data.findings import Finding
from mrfpn_jax.data.sources.listing import folded, only, path_parts, paths
from mrfpn_jax.data.sources.tree import Tree
from mrfpn_jax.data.sources.yolo_files import YAML, labels_path, read_yaml
from mrfpn_jax.data.split_names import named_in, role
from mrfpn_jax.errors import UserError, some_of

_UNSET = ("", "null", "~", "None")


def settings_file(tree: Tree) -> str | None:
    """Under any name: the topmost YAML file that names classes."""
    if tree.path.is_file():
        return str(tree.path) if tree.path.suffix.lower() in YAML else None
    files = paths(only(tree.listing, YAML))
    for depth in sorted({file.count(os.sep) for file in files}):
        level = [file for file in files if file.count(os.sep) == depth]
        usual = [file for file in level if Path(file).stem.lower() == "data"]
        if len(found := usual or list(filter(_names_classes, level))) > 1:
            raise UserError(
                f"Set data.source to one of these, or join them with +: {some_of(found)}."
            )
        if found:
            return found[0]
    return None


def _names_classes(file: str) -> bool:
    with open(file, "rb") as opened:
        text = opened.read(limits.CLASS_FILE_BYTES).replace(b"\0", b"")
    return bool(re.search(rb"\bnames[\"']?\s*:", text))


class Settings:
    def __init__(self, file: str, tree: Tree) -> None:
        self.file, self.values = file, read_yaml(file)
        self._tree, self._home = tree, os.path.dirname(file)

    def splits(self, on_disk: Collection[str]) -> tuple[dict[str, list[str]], list[Finding]]:
        """Each one's folders and list files. `on_disk` are the splits that name folders."""
        entries, findings = {}, []
        for name, value in self.values.items():
            if not (role(name) and value) or value in _UNSET:
                continue
            written = value if isinstance(value, list) else [value]
            if not all(isinstance(path, str) for path in written):
                raise UserError(f"{self.file}: {name} must be a path, or a list of paths.")
            if all(found := list(map(self._resolve, written))):
                entries[name] = found
                continue
            cause = (
                f"{name} is {written[found.index('')]}, but nothing like that lies in {self._home}"
            )
            # Roboflow names splits that it did not export.
            if role(name) in ("train", "trainval", *map(role, on_disk)) or any(found):
                raise UserError(f"{self.file}: {cause}. Correct the path.")
            findings.append(Finding("source", self.file, cause))
        return entries, findings

    def _resolve(self, entry: str) -> str:
        """A copy beside data.yaml comes before the place that it was copied from."""
        base = self.values.get("path")
        base, entry = (
            p.strip().replace("\\", "/") if isinstance(p, str) else "" for p in (base, entry)
        )
        # Without the images, which may lie elsewhere, the labels' folder will do.
        for form in (entry, labels_path(entry)):
            parts = path_parts(form if re.match(r"/|\w:", form) else f"{base}/{form}")
            # Of train/images, images alone could be any split's.
            telling = [n for n in range(len(parts))[-3:] if named_in([parts[n]])]
            last_start = telling[-1] if telling and named_in(path_parts(form)) else len(parts) - 1
            for start in range(last_start + 1):
                if found := self._local(parts[start:]):
                    return found
        written = os.path.normpath(os.path.join(self._home, os.path.expanduser(base), entry))
        return next(filter(os.path.exists, (written, labels_path(written))), "")

    def _local(self, parts: tuple[str, ...]) -> str:
        """The folder or file that has this path below data.yaml's own folder, in any case."""
        if folder := self._folders.get(parts):
            return folder
        folder = self._folders.get(parts[:-1], "")
        names = self._tree.listing.get(folder, ())
        return next((os.path.join(folder, name) for name in names if folded(name) == parts[-1]), "")

    @cached_property
    def _folders(self) -> dict[tuple[str, ...], str]:
        inside = (
            folder for folder in self._tree.listing if Path(folder).is_relative_to(self._home)
        )
        return {path_parts(os.path.relpath(folder, self._home)): folder for folder in inside}
