"""YOLO's three kinds of file: an image's labels, a list of names, and data.yaml."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from mrfpn_jax.data import limits
from mrfpn_jax.data.sources.text import number, read_lines, read_text
from mrfpn_jax.errors import UserError

_PLAIN_TAGS = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)")
_DEEPEST = 20
_NUMBER = r"[-+]?[\d.,]*\d([eE][-+]?\d+)?"
_LABEL_LINE = re.compile(rf"[^\s,;]+([\s;]+{_NUMBER}){{4}}|\d+(,\s*[\d.]+){{4}}")


class Labels(NamedTuple):
    """A file's lines. What their values mean depends on the data set."""

    classes: tuple[str, ...] = ()  # each line's first word
    lines: tuple[int, ...] = ()
    lengths: tuple[int, ...] = ()  # of each line's values
    values: bytes = b""  # float64
    fault: str = ""


def looks_like_labels(file: str) -> bool:
    try:
        with open(file, "rb") as opened:
            start = opened.read(512).replace(b"\0", b"").decode("ascii", "ignore")
    except OSError:
        return False
    return any(_LABEL_LINE.match(line.strip()) for line in start.splitlines())


def _words(line: str) -> list[str]:
    words = line.partition("#")[0].replace(";", " ").replace(", ", " ").split()
    # Without spaces, commas part the values. With them, they are decimal commas.
    return words[0].rstrip(",").split(",") if len(words) == 1 else words


def read_labels(file: str) -> Labels:
    try:
        text = read_text(file, limits.IMAGE_LABEL_BYTES)
    except UserError as error:
        return Labels(fault=str(error).removeprefix(f"{file} "))
    classes, lines, lengths, values = [], [], [], list[float]()
    for line_number, line in enumerate(text.splitlines(), 1):
        if words := _words(line):
            try:
                values += map(number, words[1:])
            except ValueError:
                return Labels(fault=f"line {line_number} is not a class and numbers: {line[:60]!r}")
            classes.append(words[0])
            lines.append(line_number)
            lengths.append(len(words) - 1)
    return Labels(tuple(classes), tuple(lines), tuple(lengths), np.array(values).tobytes())


def read_names(file: str) -> dict[int, str]:
    if not (names := read_lines(file, limits.CLASS_FILE_BYTES)):
        raise UserError(f"{file} is empty. Put the class names in it, one on each line.")
    return dict(enumerate(names))


def read_yaml(file: str) -> dict[str, Any]:
    """Every scalar stays text, so that a class named `no` or `010` keeps its name."""
    # YAML forbids the tabs and no-break spaces that editors and web pages leave.
    text = read_text(file, limits.CLASS_FILE_BYTES).replace("\xa0", " ").expandtabs(2)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > _DEEPEST:
                raise yaml.YAMLError("it is nested too deeply")
            if (tag := getattr(event, "tag", None)) and not _PLAIN_TAGS.fullmatch(tag):
                raise UserError(f"{file}: the YAML tag {tag} is not read. Write plain values.")
        settings = yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UserError(f"{file} is not valid YAML: {cause}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{file} must have the keys train, val and names.")
    return {key.strip().lower(): value for key, value in settings.items()}


class _Loader(yaml.BaseLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {key.value}:")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def names_in(settings: dict[str, Any], file: str) -> dict[int, str]:
    """data.yaml's `names`: a list, a map from numbers, or a file of them."""
    names = settings.get("names")
    if isinstance(names, str) and (listed := Path(file).parent / Path(names).name).is_file():
        return read_names(str(listed))
    pairs = list(enumerate(names) if isinstance(names, list) else ())
    if isinstance(names, dict) and all(key.strip().isdecimal() for key in names):
        pairs = sorted(((int(key), name) for key, name in names.items()), key=lambda p: p[0])
    if not pairs or not all(isinstance(name, str) and name.strip() for _, name in pairs):
        raise UserError(f"{file}: names must be a list like [cat, dog], or a map like 0: cat.")
    count = settings.get("nc")
    if (
        isinstance(count, str)
        and count.isdecimal()
        and int(count) not in (len(pairs), pairs[-1][0] + 1)
    ):
        raise UserError(
            f"{file}: nc is {count}, but there are {len(pairs)} names. A name that is missing "
            "would shift the others, so correct one of the two."
        )
    return dict(pairs)
