"""Several splits as one."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from mrfpn_jax.data.class_names import class_key
from mrfpn_jax.data.records import NO_MASK, ClassId, ImageId, Objects, Split
from mrfpn_jax.errors import UserError, some_of


def join(name: str, parts: Mapping[str, Split]) -> Split:
    """Classes are matched by name. If image ids clash, all become "PART/ID"."""
    splits = list(parts.values())
    if len(splits) == 1:
        return replace(splits[0], name=name)
    if unlabelled := [part for part, split in parts.items() if not split.labelled]:
        raise UserError(f"{unlabelled[0]} has no labels, so it cannot be joined in {name}.")
    uses = Counter(file for split in splits for file in dict.fromkeys(split.files))
    if repeated := [file for file, count in uses.items() if count > 1]:
        raise UserError(
            f"{name} would count images twice: {some_of(repeated)}. Leave out one part."
        )
    every_id = [key for split in splits for key in (*split.image_ids, *split.left_out)]
    clash = len(set(map(str, every_id))) < len(every_id) or len(set(map(type, every_id))) > 1

    def ids(field: str) -> list[ImageId]:
        return [
            f"{part}/{key}" if clash else key
            for part, split in parts.items()
            for key in getattr(split, field)
        ]

    classes = splits[0].with_classes([n for split in splits for n in split.classes], None).classes
    class_ids = _shared_class_ids(splits, classes)
    splits = [split.with_classes(classes, None) for split in splits]
    starts, count = np.cumsum([0, *map(len, splits)]), len(splits)
    objects = [
        split.objects._replace(
            image=split.objects.image + starts[part],
            masks=np.where(
                split.objects.masks == NO_MASK, NO_MASK, split.objects.masks * count + part
            ),
        )
        for part, split in enumerate(splits)
    ]

    def read(position: int) -> bytes:
        part = int(np.searchsorted(starts, position, "right")) - 1
        return splits[part].read(position - int(starts[part]))

    years = {split.voc_year for split in splits}
    return Split(
        name=name,
        classes=classes,
        class_ids=class_ids,
        categories={k: v for s in splits for k, v in s.categories.items()} if class_ids else {},
        image_ids=ids("image_ids"),
        files=[file for split in splits for file in split.files],
        objects=Objects(*map(np.concatenate, zip(*objects, strict=True))),
        read_record=read if any(split.read_record for split in splits) else None,
        read_mask=lambda key: splits[key % count].read_mask(key // count),
        voc_year=years.pop() if len(years) == 1 else None if None in years else 0,
        findings=tuple(finding for split in splits for finding in split.findings),
        left_out=tuple(ids("left_out")),
        sizes=np.concatenate([split.sizes for split in splits]),
        turns=np.concatenate([split.turns for split in splits]),
        digests=np.concatenate([split.digests for split in splits]),
    )


def _shared_class_ids(
    splits: Iterable[Split], classes: tuple[str, ...]
) -> tuple[ClassId, ...] | None:
    """The parts' own ids, if they all agree on them."""
    pairs = {
        (class_key(name), key)
        for split in splits
        for name, key in zip(split.classes, split.class_ids or (), strict=False)
        if key is not None
    }
    ids = dict(pairs)
    agree = len(pairs) == len(ids) == len(set(ids.values())) == len(classes)
    return tuple(ids[class_key(name)] for name in classes) if agree else None
