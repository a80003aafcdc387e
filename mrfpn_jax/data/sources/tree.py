"""The files of a data set, and the file that a name in its labels means."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from mrfpn_jax.data import images
from mrfpn_jax.data.findings import Finding
from mrfpn_jax.data.split_names import named_in, role
from mrfpn_jax.files import AUDIT_FILE

Listing = dict[str, list[str]]  # a folder, and the names of its files
_DEPTH = 8
_LITTER = {"__MACOSX", "__pycache__", "@eaDir", "node_modules"}
_IMAGE_FOLDER = re.compile(r"(jpeg)?images?|imgs?|photos|pictures", re.IGNORECASE)
_KNOWN_SUFFIXES = images.SUFFIXES | {".xml", ".txt"}


def walk(root: str | Path, depth: int = _DEPTH) -> Listing:
    """Follows links, and leaves out hidden files, archive litter and our own reports."""
    listing: Listing = {}

    def visit(folder: str, above: tuple[str, ...]) -> None:
        if (real := os.path.realpath(folder)) in above:
            return
        try:
            with os.scandir(folder) as found:
                entries = [e for e in found if e.name[0] != "." and e.name not in _LITTER]
        except OSError:
            return  # what was needed from it will be reported as missing
        names = sorted(entry.name for entry in entries if entry.is_file())
        if above and AUDIT_FILE in names:
            return
        listing[folder] = names
        if len(above) < depth and len(names) < len(entries):
            for path in sorted(entry.path for entry in entries if entry.is_dir()):
                visit(path, (*above, real))

    visit(str(root), ())
    return listing


def suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def only(listing: Listing, suffixes: Collection[str]) -> Listing:
    endings = tuple(suffixes)
    kept = {f: [n for n in names if n.lower().endswith(endings)] for f, names in listing.items()}
    return {folder: names for folder, names in kept.items() if names}


def folded(name: str) -> str:
    """A name without its case, and whichever way its accents and spaces were typed."""
    if name.isascii():
        return name.lower()
    # Outside a UTF-8 locale, Python lists a name's bytes as surrogates.
    text = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFKC", text).casefold()


def stem(name: str) -> str:
    """Without a known extension: a dot may also be part of a name."""
    return name[: name.rfind(".")] if suffix(name) in _KNOWN_SUFFIXES else name


def path_parts(path: str) -> tuple[str, ...]:
    """The folded parts of a path from any system."""
    return tuple(p for p in folded(path).replace("\\", "/").split("/") if p not in ("", ".", ".."))


class Finder:
    """Finds files by the names that labels give them, which may be from another machine.

    All names with the same folder part are looked up in the one folder that suits them best,
    so a missing train/1.jpg is never mistaken for val/1.jpg.
    """

    def __init__(self, listing: Listing, suffixes: Collection[str]) -> None:
        self.listing: Listing = {}
        self._suffixes = suffixes
        self._by_ending: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._stems: dict[str, dict[str, list[str]]] = {}
        self._names: dict[str, set[str]] = {}
        self.add(listing)

    def add(self, listing: Listing) -> None:
        for folder, names in only(listing, self._suffixes).items():
            if folder not in self.listing:
                self.listing[folder], parts = names, path_parts(folder)
                self._names[folder] = set(names)
                for start in range(len(parts)):
                    self._by_ending[parts[start:]].append(folder)

    def _by_stem(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._stems:
            by_stem = self._stems[folder] = dict[str, list[str]]()
            for name in self.listing[folder]:
                by_stem.setdefault(folded(name[: name.rfind(".")]), []).append(name)
        return self._stems[folder]

    def find(self, names: Sequence[str], split: str, near: str) -> tuple[list[str], list[Finding]]:
        """Each name's file, or "" where there is none. `near` is the folder of the labels."""
        by_prefix: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for position, name in enumerate(names):
            prefix, _, base = name.strip().replace("\\", "/").rpartition("/")
            by_prefix[prefix].append((position, base))
        files, findings = [""] * len(names), list[Finding]()
        taken: dict[str, str] = {}
        # Names whose folder is here choose first, so that no others take their files.
        for prefix in sorted(by_prefix, key=lambda p: not self._ending_like(p)):
            wanted = by_prefix[prefix]
            for folder in self._folders(
                prefix, [base for _, base in wanted], split, near, findings
            ):
                exact = self._names[folder]
                for position, base in wanted:
                    if name := base if base in exact else self._closest(folder, base, findings):
                        file = f"{folder}{os.sep}{name}"
                        if taken.setdefault(file, prefix) == prefix or self._ending_like(prefix):
                            files[position] = file
                wanted = [pair for pair in wanted if not files[pair[0]]]
        return files, findings

    def _ending_like(self, prefix: str) -> list[list[str]]:
        """The folders whose paths end as `prefix` does, in groups, the longest match first."""
        parts = path_parts(prefix)
        endings = (parts[start:] for start in range(len(parts)))
        return [self._by_ending[ending] for ending in endings if ending in self._by_ending]

    def _folders(
        self, prefix: str, bases: list[str], split: str, near: str, findings: list[Finding]
    ) -> list[str]:
        """The best folder for `bases`, then any that hold only others of them."""
        groups = (*self._ending_like(prefix), list(self.listing))
        likely = groups[0] if prefix else self._by_ending.get((folded(split),), groups[0])
        if len(likely) == 1 and self._names[likely[0]].issuperset(bases):
            return likely
        keys = {folded(stem(name)) for base in bases for name in (base, unquote(base))}
        for group in groups:
            held = {f: shared for f in group if (shared := keys & self._by_stem(f).keys())}
            if held:
                break
        else:
            return []
        most = max(map(len, held.values()))
        written, own = set(path_parts(prefix)), set(path_parts(near))

        def rank(folder: str) -> tuple[object, ...]:
            parts = path_parts(folder)
            named = named_in(parts)
            return (
                2 * len(held[folder]) >= most,
                folded(split) in parts,
                named is not None and role(named) == role(named_in([split]) or ""),
                len(written.intersection(parts)),
                folder == near,
                len(own.intersection(parts)),
                bool(_IMAGE_FOLDER.fullmatch(parts[-1])),
                len(held[folder]),
            )

        best, *others = sorted(held, key=rank, reverse=True)
        chosen, seen = [best], set(held[best])
        for folder in others:
            if seen.isdisjoint(held[folder]):
                chosen.append(folder)
                seen |= held[folder]
            elif rank(folder) == rank(best):
                findings.append(Finding("unclear_image", best, f"the same names are in {folder}"))
        return chosen

    def _closest(self, folder: str, base: str, findings: list[Finding]) -> str:
        """The file that differs from `base` in case, accents, URL escapes or extension."""
        for wanted in (base, unquote(base)):
            if names := self._by_stem(folder).get(folded(stem(wanted))):
                names = (
                    [name for name in names if folded(name) == folded(wanted)]
                    or [name for name in names if stem(name) == stem(wanted)]
                    or names
                )
                if len(names) > 1:
                    where = os.path.join(folder, names[0])
                    findings.append(Finding("unclear_image", where, f"or {names[1]}"))
                return names[0]
        return ""


class Tree:
    """A data set's folder, and the images that belong to it. Listed only when needed."""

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
            path = name.strip().replace("\\", "/")
            if folder := folders.get(_folder_part(name)):
                return os.path.join(folder, path.rpartition("/")[2])
            # A file that is there after all was turned down, and must not be used.
            path = os.path.normpath(os.path.join(home, path))
            return f"{path} (not found)" if os.path.exists(path) else path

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
                if _IMAGE_FOLDER.fullmatch(name) or role(name) or name == split:
                    yield walk(folder)


def _folder_part(name: str) -> str:
    return name.strip().replace("\\", "/").rpartition("/")[0]
