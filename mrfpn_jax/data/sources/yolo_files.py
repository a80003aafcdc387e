"""Telling YOLO's files apart, and reading those that name its classes."""

import re
from pathlib import Path
from typing import Any

import yaml

from mrfpn_jax.data import images, limits
from mrfpn_jax.data.sources.listing import suffix
from mrfpn_jax.data.sources.text import read_lines, read_text
from mrfpn_jax.errors import UserError

YAML = (".yaml", ".yml")
_LAST_IMAGES = re.compile(r"^(.*/|)(?:jpeg)?images(?=/|$)", re.IGNORECASE)
_LAST_LABELS = re.compile(r"^(.*/|)labels(?=/|$)", re.IGNORECASE)
_PLAIN_TAGS = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)")
_DEEPEST = 20
_NUMBER = r"[-+]?[\d.,]*\d([eE][-+]?\d+)?"
_LABEL_LINE = re.compile(rf"[^\s,;]+([\s;]+{_NUMBER}){{4}}|\d+(,\s*[\d.]+){{4}}")


def labels_path(path: str) -> str:
    """Labels lie beside their images, or in a like path with `labels` for the last `images`."""
    return _LAST_IMAGES.sub(r"\g<1>labels", path.replace("\\", "/"), count=1)


def images_path(path: str) -> str:
    return _LAST_LABELS.sub(r"\g<1>images", path, count=1)


def _first_lines(file: str) -> list[str]:
    """Enough to tell what kind of file it is, whatever its encoding."""
    try:
        with open(file, "rb") as opened:
            start = opened.read(4096).replace(b"\0", b"").decode("ascii", "ignore")
    except OSError:
        return []
    return list(filter(None, map(str.strip, start.splitlines())))


def looks_like_labels(file: str) -> bool:
    return any(map(_LABEL_LINE.match, _first_lines(file)[:5]))


def is_image_list(file: str) -> bool:
    return any(suffix(line) in images.SUFFIXES for line in _first_lines(file)[:5])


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
