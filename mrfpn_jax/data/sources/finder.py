"""The file that a name in the labels means."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from urllib.parse import unquote

from mrfpn_jax.data.findings import Finding
from mrfpn_jax.data.sources.listing import Listing, folded, only, path_parts, stem
from mrfpn_jax.data.split_names import named_in, role

IMAGE_FOLDER = re.compile(r"(jpeg)?images?|imgs?|photos|pictures", re.IGNORECASE)


class Finder:
    """Finds files by the names that labels give them, which may be from another machine.

    All names with the same folder part are looked up in the one folder that suits them best,
    so a missing train/1.jpg is never mistaken for val/1.jpg.
    """

    def __init__(self, listing: Listing, suffixes: Collection[str]) -> None:
        self.listing: Listing = {}
        self._suffixes = suffixes
        self._by_ending: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._by_parent: dict[str, list[str]] = defaultdict(list)
        self._stems: dict[str, dict[str, list[str]]] = {}
        self._names: dict[str, set[str]] = {}
        self.add(listing)

    def add(self, listing: Listing) -> None:
        for folder, names in only(listing, self._suffixes).items():
            if folder not in self.listing:
                self.listing[folder], parts = names, path_parts(folder)
                self._names[folder] = set(names)
                self._by_parent[os.path.dirname(folder)].append(folder)
                for start in range(len(parts)):
                    self._by_ending[parts[start:]].append(folder)

    def has(self, file: str) -> bool:
        folder, name = os.path.split(file)
        return name in self._names.get(folder, ())

    def _by_stem(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._stems:
            by_stem = self._stems[folder] = dict[str, list[str]]()
            for name in self.listing[folder]:
                by_stem.setdefault(folded(name[: name.rfind(".")]), []).append(name)
        return self._stems[folder]

    def find(self, names: Sequence[str], split: str, near: str) -> tuple[list[str], list[Finding]]:
        """Each name's file, or "" where there is none. `near` is the folder of the labels."""
        # The usual case, quickly: a folder that is named for the split has them all.
        own = self._by_ending.get((folded(split),), ())
        if len(own) == 1 and self._names[own[0]].issuperset(names):
            return [f"{own[0]}{os.sep}{name}" for name in names], []
        by_prefix: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for position, name in enumerate(names):
            prefix, _, base = name.strip().replace("\\", "/").rpartition("/")
            by_prefix[prefix].append((position, base))
        files, findings = [""] * len(names), list[Finding]()
        taken: dict[str, tuple[str, ...]] = {}
        # Names whose folders match best choose first, so that no others take their files.
        for prefix in sorted(by_prefix, key=lambda p: -len(self._ending_like(p))):
            wanted, owner = by_prefix[prefix], path_parts(prefix)
            for folder in self._folders(
                prefix, [base for _, base in wanted], split, near, findings
            ):
                exact = self._names[folder]
                for position, base in wanted:
                    if name := base if base in exact else self._closest(folder, base, findings):
                        file = f"{folder}{os.sep}{name}"
                        if taken.setdefault(file, owner) == owner:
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
        beside = self._by_parent.get(os.path.dirname(prefix), [])
        groups = (*self._ending_like(prefix), *([beside] if beside else ()), self.listing)
        if len(groups[0]) == 1 and all(self._names[f].issuperset(bases) for f in groups[0]):
            return list(groups[0])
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
                bool(IMAGE_FOLDER.fullmatch(parts[-1])),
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
