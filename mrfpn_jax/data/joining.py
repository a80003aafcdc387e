"""Several splits as one."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mrfpn_jax.data.records import ImageId, Objects, Split
from mrfpn_jax.errors import UserError, some_of


def join(name: str, parts: Mapping[str, Split]) -> Split:
    """Classes are matched by name. If image ids clash, all become "PART/ID"."""
    splits = list(parts.values())
    if len(splits) == 1:
        return replace(splits[0], name=name)
    if unlabelled := [part for part, split in parts.items() if not split.labelled]:
        raise UserError(f"{unlabelled[0]} has no labels, so it cannot be joined in {name}.")
    files = [file for split in splits for file in split.files]
    if repeated := [file for file, count in Counter(files).items() if count > 1]:
        raise UserError(
            f"{name} would count images twice: {some_of(repeated)}. Leave out one part."
        )
    ids: list[ImageId] = [image_id for split in splits for image_id in split.image_ids]
    if len(set(map(str, ids))) < len(ids) or len(set(map(type, ids))) > 1:
        ids = [
            f"{part}/{image_id}" for part, split in parts.items() for image_id in split.image_ids
        ]

    classes = tuple(dict.fromkeys(name for split in splits for name in split.classes))
    starts = np.cumsum([0, *map(len, splits)])
    objects = [
        split.with_classes(classes, None).objects._replace(image=split.objects.image + start)
        for split, start in zip(splits, starts, strict=False)
    ]

    def read(position: int) -> bytes:
        part = int(np.searchsorted(starts, position, "right")) - 1
        return splits[part].read(position - int(starts[part]))

    years = {split.voc_year for split in splits}
    return Split(
        name=name,
        classes=classes,
        class_ids=_shared_class_ids(splits, classes),
        image_ids=ids,
        files=files,
        sizes=np.concatenate([split.sizes for split in splits]),
        objects=Objects(*map(np.concatenate, zip(*objects, strict=True))),
        read=read,
        voc_year=years.pop() if len(years) == 1 else None if None in years else 0,
    )


def _shared_class_ids(
    splits: list[Split], classes: tuple[str, ...]
) -> tuple[int | None, ...] | None:
    """The parts' own ids, if they all agree on them."""
    pairs = {pair for s in splits for pair in zip(s.classes, s.class_ids or (), strict=False)}
    ids = dict(pairs)
    agree = len(pairs) == len(ids) == len(set(ids.values())) == len(classes)
    return tuple(ids[name] for name in classes) if agree else None
