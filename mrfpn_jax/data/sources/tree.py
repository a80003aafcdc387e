"""A data set's folder, and the images that belong to it."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from mrfpn_jax.data import images
from mrfpn_jax.data.findings import Finding
from mrfpn_jax.data.sources.finder import IMAGE_FOLDER, Finder
from mrfpn_jax.data.sources.listing import Listing, walk
from mrfpn_jax.data.split_names import named_in, role


class Tree:
    """`path` is the folder, or a file in it. Nothing is listed until it is needed."""

    def __init__(self, path: Path, image_folders: Sequence[str] = ()) -> None:
        self.path, self.image_folders = path, image_folders
        self.root = str(path if path.is_dir() else path.parent)

    @cached_property
    def listing(self) -> Listing:
        return walk(self.root)

    @cached_property
    def images(self) -> Finder:
        finder = Finder({} if self.image_folders else self.listing, images.SUFFIXES)
        for folder in self.image_folders:
            finder.add(walk(folder))
        return finder

    def parts(self, folder: str) -> tuple[str, ...]:
        """The names from the root down to `folder`."""
        return Path(os.path.relpath(folder, self.root)).parts

    def split_of(self, folder: str) -> str | None:
        """The split that the path of `folder` names. The root's own name must be just that."""
        name = Path(self.root).name
        return named_in(self.parts(folder)) or (name if role(name) else None)

    def find_images(
        self, names: Sequence[str], split: str, near: str
    ) -> tuple[list[str], list[Finding]]:
        """Each name's image. One that is missing gets the path where it was expected."""
        files, findings = self.images.find(names, split, near)
        if not all(files) and not self.image_folders:
            lost = [name for name, file in zip(names, files, strict=True) if not file]
            for folder in self._folders_outside(lost, split, nothing_found=not any(files)):
                self.images.add(folder)
            files, findings = self.images.find(names, split, near)
        if all(files):
            return files, findings
        folders = {
            _folder_part(n): os.path.dirname(f) for n, f in zip(names, files, strict=True) if f
        }
        home = self.image_folders[0] if self.image_folders else near

        def expected(name: str) -> str:
            path, folder = name.strip().replace("\\", "/"), folders.get(_folder_part(name))
            parts = (folder, path.rpartition("/")[2]) if folder else (home, path)
            path = os.path.normpath(os.path.join(*parts))
            # One that was listed was turned down, and must not be used. One that was not, such
            # as a file without an extension, is used if it is there.
            return f"{path} (taken)" if self.images.has(path) else path

        return [file or expected(name) for name, file in zip(names, files, strict=True)], findings

    def _folders_outside(
        self, names: Sequence[str], split: str, nothing_found: bool
    ) -> Iterable[Listing]:
        """Those that `names` lead to as written, and neighbours that are named for images."""
        above = list(Path(self.root).parents)[:2]
        for prefix in set(map(_folder_part, names)) - {""}:
            for start in map(str, (self.root, *above[:1])):
                if os.path.isdir(folder := os.path.normpath(os.path.join(start, prefix))):
                    yield walk(folder, depth=0)
        for parent in above[: 2 if role(Path(self.root).name) else 1] if nothing_found else ():
            for folder in filter(lambda f: f != str(parent), walk(parent, depth=1)):
                name = os.path.basename(folder)
                if IMAGE_FOLDER.fullmatch(name) or role(name) or name == split:
                    yield walk(folder)


def _folder_part(name: str) -> str:
    return name.strip().replace("\\", "/").rpartition("/")[0]
