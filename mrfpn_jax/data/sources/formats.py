"""From a name in `data.source` to the data sets there, whatever their format."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mrfpn_jax.data.findings import Finding
from mrfpn_jax.data.records import Source
from mrfpn_jax.data.sources import coco, shapes, tfds, voc, yolo
from mrfpn_jax.data.sources.tree import Tree
from mrfpn_jax.data.split_names import role
from mrfpn_jax.errors import UserError


def absolute_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """The sources or folders that `a+b` joins, with paths made absolute."""
    if "://" in str(given):
        raise UserError(
            f"{given} is not on this machine. Copy or mount it on each host. Only tfds data is "
            "read from a bucket, through data.tfds_dir."
        )
    if isinstance(given, str):
        # A folder may have "+" in its name.
        given = [given] if Path(given).expanduser().exists() else given.split("+")
    return tuple(
        name
        if name == "shapes" or name.startswith(tfds.PREFIX)
        else str(Path(name).expanduser().resolve())
        for name in filter(None, given or ())
    )


def open_source(name: str, tfds_dir: str | None, image_folders: Sequence[str]) -> list[Source]:
    if name == "shapes":
        return [shapes.source()]
    if name.startswith(tfds.PREFIX):
        return [tfds.source(name, tfds_dir)]
    if not (path := Path(name)).exists():
        raise UserError(
            f"data.source: {path} does not exist. Give a folder of COCO, VOC or YOLO labels, "
            "tfds:NAME or shapes."
        )
    tree = Tree(path, image_folders)
    forms, faults = [], []
    for reader in (coco, voc, yolo):
        try:
            forms += [found] if (found := reader.find(tree)) else []
        except UserError as error:  # perhaps in a stray file, beside a sound data set
            faults.append(error)
    if faults and not forms:
        raise faults[0]
    if not forms:
        raise UserError(
            f"data.source: found no data set in {path}. Unpack any archive, and give a folder "
            "with one of:\n"
            "  COCO: JSON files with images, annotations and categories\n"
            "  VOC:  an XML file for each image\n"
            "  YOLO: a text file for each image, or their data.yaml"
        )
    # A stray file in another format has fewer splits than the data set itself.
    (first, *others) = max(forms, key=lambda form: len({role(s) for s in form[0].splits} - {None}))
    hints = [f"its {first.format} labels are read, and not others: {fault}" for fault in faults]
    if len(forms) > 1:
        formats = ", ".join(form[0].format for form in forms)
        hints.append(
            f"it has {formats} labels, and the {first.format} ones are read; for others, give "
            "their folder as data.source"
        )
    first = replace(first, findings=(*first.findings, *(Finding("source", name, h) for h in hints)))
    return [replace(source, images=lambda: tree.images.listing) for source in (first, *others)]
