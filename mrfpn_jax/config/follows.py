"""A config value that follows others until it is set."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ml_collections import FieldReference


class Follows(FieldReference):
    """`rule` takes the values of `sources`. Setting None makes it follow them again."""

    def __init__(self, kind: type, rule: Callable[..., Any], *sources: FieldReference) -> None:
        super().__init__(None, kind)
        self._rule, self._sources = rule, sources

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state  # the base class would copy only its own attributes

    def get(self) -> Any:
        own = super().get()
        return self._rule(*(source.get() for source in self._sources)) if own is None else own


def from_table(
    table: Mapping[str, Mapping[str, Any]], name: FieldReference, key: str, kind: type
) -> Follows:
    """Follows `table[name][key]`. A name that is not in the table gets the first row."""
    return Follows(kind, partial(_look_up, table, key), name)


def _look_up(table: Mapping[str, Mapping[str, Any]], key: str, name: str) -> Any:
    return table.get(name, next(iter(table.values())))[key]
