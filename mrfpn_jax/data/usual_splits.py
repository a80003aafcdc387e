"""The splits that are used when none is named. Each choice is `a+b`, or "" if no name suits."""

import re
from collections.abc import Mapping

from mrfpn_jax.data.records import Source
from mrfpn_jax.data.split_names import role
from mrfpn_jax.errors import UserError


class UsualSplits:
    """`sources` maps the prefix of each one's splits to it."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources = sources

    def pair(self, voc_recipe: str) -> tuple[str, str]:
        """Those to train and to evaluate on."""
        years = {source.voc_year: prefix for prefix, source in self._sources.items()}
        if len(self._sources) == 2 and years.keys() == {2007, 2012}:
            train = [name for year in (2007, 2012) for name in self._trainval(years[year])]
            if voc_recipe == "07++12":
                return "+".join([*train, f"{years[2007]}test"]), f"{years[2012]}test"
            return "+".join(train), f"{years[2007]}test"
        train, evaluation = [], []
        for prefix, source in self._sources.items():
            # By VOC's custom, where the test labels are public.
            year, names = source.voc_year, source.splits
            is_custom = year == 2007 or (year == 0 and "trainval" in names)
            if is_custom and "test" in names and self._trainval(prefix):
                train += self._trainval(prefix)
                evaluation.append(f"{prefix}test")
            else:
                unnamed = [prefix + name for name in names if not role(name)]
                alone = unnamed if len(unnamed) == 1 else []
                train += self._named(prefix, "train", "trainval") or alone
                evaluation += self._named(prefix, "val", "test")
        return "+".join(train), "+".join(evaluation)

    def with_role(self, wanted: str) -> str:
        return "+".join(name for prefix in self._sources for name in self._named(prefix, wanted))

    def to_train_on(self, voc_recipe: str) -> list[str]:
        """The default, then smaller ones that leave more images free for evaluation."""
        choices = (self.pair(voc_recipe)[0], self.pair("07+12")[0], self.with_role("train"))
        return list(dict.fromkeys(filter(None, choices))) or [self._only_split("data.train_split")]

    def to_score(self, voc_recipe: str) -> str:
        return self.pair(voc_recipe)[1] or self._only_split("data.eval_split")

    def _only_split(self, key: str) -> str:
        names = [prefix + name for prefix, own in self._sources.items() for name in own.splits]
        if len(names) > len(self._sources):
            raise UserError(
                f"Set {key}: no split has a usual name for it. There are: {', '.join(names)}."
            )
        return "+".join(names)

    def _trainval(self, prefix: str) -> list[str]:
        separate = self._named(prefix, "train") + self._named(prefix, "val")
        return self._named(prefix, "trainval") or separate

    def _named(self, prefix: str, *roles: str) -> list[str]:
        """The splits with the first of these roles that any has. Of two years, the later."""
        for wanted in roles:
            if names := [name for name in self._sources[prefix].splits if role(name) == wanted]:
                dated = [name for name in names if re.search(r"20\d\d$", name)]
                return [prefix + name for name in ([max(dated)] if dated else names)]
        return []
