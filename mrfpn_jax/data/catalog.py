"""From `data.source` and split names to splits."""

import re
from collections.abc import Sequence
from pathlib import Path

from mrfpn_jax.data.joining import join
from mrfpn_jax.data.records import Source, Split
from mrfpn_jax.data.sources import coco, shapes, tfds, voc
from mrfpn_jax.errors import UserError, did_you_mean

_TRAIN_NAMES = r"train(ing)?\d*"
_EVAL_NAMES = (r"val(id|idation)?\d*", r"test\d*")


def source_names(given: str | Sequence[str]) -> tuple[str, ...]:
    """The sources that `data.source` joins, with paths made absolute."""
    if isinstance(given, str):
        # A folder may have "+" in its name.
        given = [given] if Path(given).expanduser().exists() else given.split("+")
    return tuple(
        name
        if name == "shapes" or name.startswith(tfds.PREFIX)
        else str(Path(name).expanduser().resolve())
        for name in filter(None, given)
    )


def _open(name: str, tfds_dir: str | None) -> list[Source]:
    if name == "shapes":
        return [shapes.source()]
    if name.startswith(tfds.PREFIX):
        return [tfds.source(name, tfds_dir)]
    path = Path(name)
    if not path.exists():
        raise UserError(
            f"data.source: {path} does not exist. Give a VOC or COCO folder, tfds:NAME or shapes."
        )
    if sources := coco.find(path) or voc.find(path):
        return sources
    raise UserError(
        f"data.source: found no data set in {path}. Expected one of:\n"
        "  VOC:  Annotations/*.xml, JPEGImages/*.jpg and ImageSets/Main/SPLIT.txt\n"
        "  COCO: annotations/instances_SPLIT.json and SPLIT/*.jpg\n"
        "  COCO: SPLIT/_annotations.coco.json and SPLIT/*.jpg"
    )


class Catalog:
    """The splits of one or more sources. With several, a split is named SOURCE/SPLIT."""

    def __init__(self, source: str | Sequence[str], tfds_dir: str | None = None) -> None:
        names = source_names(source)
        tfds.require_prepared([name for name in names if name.startswith(tfds.PREFIX)], tfds_dir)
        opened = [part for name in names for part in _open(name, tfds_dir)]
        self._sources: dict[str, Source] = {}
        for number, part in enumerate(opened, 1):
            name = f"{part.name}-{number}" if f"{part.name}/" in self._sources else part.name
            self._sources[f"{name}/" if len(opened) > 1 else ""] = part
        self._splits = {
            prefix + split: read
            for prefix, part in self._sources.items()
            for split, read in part.splits.items()
        }

    def has(self, names: str) -> bool:
        return all(self._matches(name) for name in names.split("+"))

    def load(self, names: str) -> Split:
        """Reads and joins `a+b`. A name without its source picks that split of every source."""
        parts = {}
        for name in names.split("+"):
            if not (matches := self._matches(name)):
                raise UserError(
                    f"The data has no split {name!r}. {did_you_mean(name, self._splits)}"
                )
            parts.update({match: self._splits[match]() for match in matches})
        split = join(names, parts)
        if not len(split):
            raise UserError(f"The split {names} has no images.")
        return split

    def _matches(self, name: str) -> list[str]:
        return [full for full in self._splits if f"/{full}".endswith(f"/{name.strip()}")]

    def default_train_split(self, voc_recipe: str) -> str:
        return self._defaults(voc_recipe)[0] or self._refuse("data.train_split")

    def train_splits(self, voc_recipe: str) -> list[str]:
        """The default, then smaller ones that leave more images free for evaluation."""
        plain = "+".join(
            name for prefix in self._sources for name in self._named(prefix, _TRAIN_NAMES)
        )
        choices = (self.default_train_split(voc_recipe), self.default_train_split("07+12"), plain)
        return list(dict.fromkeys(filter(None, choices)))

    def default_eval_split(self, voc_recipe: str) -> str:
        return self._defaults(voc_recipe)[1] or self._refuse("data.eval_split")

    def _refuse(self, key: str) -> str:
        raise UserError(
            f"Set {key}: no split has a usual name for it. There are: {', '.join(self._splits)}."
        )

    def _defaults(self, voc_recipe: str) -> tuple[str, str]:
        years = {part.voc_year: prefix for prefix, part in self._sources.items()}
        if len(self._sources) == 2 and years.keys() == {2007, 2012}:
            train = [name for year in (2007, 2012) for name in self._trainval(years[year])]
            if voc_recipe == "07++12":
                return "+".join([*train, f"{years[2007]}test"]), f"{years[2012]}test"
            return "+".join(train), f"{years[2007]}test"
        train, evaluation = [], []
        for prefix, part in self._sources.items():
            # By VOC's custom, where the test labels are public.
            if part.voc_year in (0, 2007) and "test" in part.splits and self._trainval(prefix):
                train += self._trainval(prefix)
                evaluation.append(f"{prefix}test")
            else:
                train += self._named(prefix, _TRAIN_NAMES)
                evaluation += self._named(prefix, *_EVAL_NAMES)
        return "+".join(train), "+".join(evaluation)

    def _trainval(self, prefix: str) -> list[str]:
        separate = self._named(prefix, _TRAIN_NAMES) + self._named(prefix, _EVAL_NAMES[0])
        return self._named(prefix, "trainval") or separate

    def _named(self, prefix: str, *patterns: str) -> list[str]:
        """The first split to match a pattern, or none. Of two years, the later comes first."""
        splits = sorted(self._sources[prefix].splits, reverse=True)
        return [
            prefix + s for pattern in patterns for s in splits if re.fullmatch(pattern, s, re.I)
        ][:1]
