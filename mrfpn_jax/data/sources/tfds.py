"""VOC and COCO as tensorflow-datasets prepared them. Reading needs no TensorFlow."""

import io
import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from etils import epath

from mrfpn_jax.console import progress
from mrfpn_jax.data.cache import cached
from mrfpn_jax.data.coco_names import COCO_IDS
from mrfpn_jax.data.images import Header, read_header
from mrfpn_jax.data.records import Objects, Source, Split
from mrfpn_jax.data.sources.voc_xml import from_inclusive_pixels
from mrfpn_jax.errors import UserError
from mrfpn_jax.files import (
    cache_folder,
    children,
    in_bucket,
    storage_errors,
    storage_path,
    write_atomically,
)

PREFIX = "tfds:"
_INFO = "dataset_info.json"
_DOWNLOADS_AT_A_TIME = 8
CLASS_COUNTS = {"coco/2014": 80, "coco/2017": 80, "voc/2007": 20, "voc/2012": 20}
INSTALL_EXTRA = f"{shlex.quote(sys.executable)} -m pip install -e '.[prepare]'  # in the checkout"


def dataset_name(source: str) -> str:
    name = source.removeprefix(PREFIX)
    if name not in CLASS_COUNTS:
        known = ", ".join(PREFIX + known for known in CLASS_COUNTS)
        raise UserError(f"{source} cannot be read. Choose from: {known}.")
    return name


def data_folder(tfds_dir: str | None) -> epath.Path:
    given = tfds_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    return storage_path(given, "data.tfds_dir")


def prepared_folder(name: str, tfds_dir: str | None) -> epath.Path | None:
    """The newest complete version of a data set, if there is one."""
    with storage_errors(parent := data_folder(tfds_dir) / name):
        folders = [folder for folder in children(parent) if (folder / _INFO).exists()]
    versions = {
        tuple(map(int, folder.name.split("."))): folder
        for folder in folders
        if re.fullmatch(r"\d+\.\d+\.\d+", folder.name)
    }
    if not versions:
        return None
    folder = versions[max(versions)]
    found = _info(folder).get("fileFormat", "tfrecord")
    if found != "array_record":
        raise UserError(
            f"{folder} holds {found} files, and training needs the random access of array_record. "
            "Prepare a copy in another folder, and train with the same data.tfds_dir:\n"
            + _prepare_commands([name], f"{data_folder(tfds_dir)}_array_record")
        )
    return folder


def _info(folder: epath.Path) -> dict[str, Any]:
    return json.loads((folder / _INFO).read_bytes())


def _prepare_commands(names: Sequence[str], tfds_dir: str) -> str:
    source = "+".join(PREFIX + name for name in names)
    command = [sys.executable, "-m", "mrfpn_jax.main", "prepare", source]
    return (
        f"  {INSTALL_EXTRA}\n  {shlex.join(command)} --config.data.tfds_dir={shlex.quote(tfds_dir)}"
    )


def require_prepared(sources: Sequence[str], tfds_dir: str | None) -> None:
    names = [dataset_name(source) for source in sources]
    if missing := [name for name in names if prepared_folder(name, tfds_dir) is None]:
        folder = str(data_folder(tfds_dir))
        raise UserError(
            f"{' and '.join(missing)} not found in {folder}. To download and prepare it, run:\n"
            f"{_prepare_commands(missing, folder)}\n"
            "Or point --config.data.tfds_dir at a prepared copy, or --config.data.source at a "
            "COCO or VOC folder."
        )


def source(given: str, tfds_dir: str | None) -> Source:
    name = dataset_name(given)
    folder = prepared_folder(name, tfds_dir)
    assert folder is not None, "require_prepared comes first"
    year = int(name[-4:]) if name.startswith("voc") else None
    splits = [split["name"] for split in _info(folder)["splits"]]
    readers = {split: partial(_read, folder, split, year) for split in splits}
    return Source(name, "tfds", readers, year)


def _local_copy(folder: epath.Path, split: str) -> Path:
    """A split's files in the cache. From a bucket, each record read at random is a request."""
    with storage_errors(folder):
        identity = xxhash.xxh3_64_hexdigest(f"{folder} {_info(folder)}".encode())
        copy = cache_folder() / "tfds" / identity / folder.name
        missing = [
            file
            for file in children(folder)
            if (f"-{split}.array_record-" in file.name or file.suffix in (".json", ".txt"))
            and not (copy / file.name).exists()
        ]

    def download(file: epath.Path) -> None:
        with storage_errors(folder):
            contents = file.read_bytes()
        with storage_errors(copy):
            write_atomically(copy / file.name, contents)

    if missing:
        with ThreadPoolExecutor(_DOWNLOADS_AT_A_TIME) as pool:
            done = pool.map(download, missing)
            list(progress(done, desc=f"Copying {split}, once", total=len(missing), unit="file"))
    return copy


class _Index(NamedTuple):
    ids: list[int | str]
    files: list[str]
    headers: list[Header]
    rows: bytes


def _read(folder: epath.Path, split: str, voc_year: int | None) -> Split:
    import tensorflow_datasets as tfds  # slow to import

    builder = tfds.builder_from_directory(
        _local_copy(folder, split) if in_bucket(folder) else folder
    )
    shards = builder.info.splits[split].filepaths
    if missing := [shard.name for shard in shards if not shard.exists()]:
        raise UserError(f"{folder} lacks {missing[0]}. Delete that folder and prepare it again.")
    records = builder.as_data_source(split, decoders={"image": tfds.decode.SkipDecoding()})

    # The records hold no image sizes, so the index costs a pass over all of them.
    stamps = [(str(shard), os.path.getsize(shard), os.path.getmtime(shard)) for shard in shards]
    version = json.dumps([_info(folder), stamps]).encode()
    make = partial(_index, records, split, is_voc=voc_year is not None)
    index = cached("tfds", f"{folder}/{split}", version, _Index, make)
    headers, rows = np.array(index.headers, np.int32), np.frombuffer(index.rows)
    # COCO and VOC were labelled as their images are stored.
    sizes, turns = headers[:, :2], headers[:, 2]

    return Split(
        name=split,
        classes=tuple(builder.info.features["objects"]["label"].names),
        class_ids=None if voc_year else COCO_IDS,  # the records number them from 0, in order
        image_ids=index.ids,
        files=[f"{folder}/{file}" for file in index.files],
        sizes=sizes,
        turns=turns.astype(np.int8),
        objects=Objects.from_rows(rows),
        read_record=lambda position: records[position]["image"],
        labelled=len(rows) > 0,
        voc_year=voc_year,
    )


def _index(records: Any, split: str, is_voc: bool) -> _Index:
    ids, files, headers, tables = list[int | str](), [], [], []
    for position in progress(range(len(records)), desc=f"Indexing {split}, once", unit="image"):
        record = records[position]
        file, objects = record["image/filename"].decode(), record["objects"]
        headers.append(read_header(io.BytesIO(record["image"])))
        height, width, _ = headers[-1]
        files.append(file)
        ids.append(file.rpartition(".")[0] if is_voc else int(record["image/id"]))
        # Stored as float32 fractions in yxyx order. Labels have two decimals at most.
        fractions = np.asarray(objects["bbox"], np.float64).reshape(-1, 4)[:, [1, 0, 3, 2]]
        boxes = np.round(fractions * (width, height, width, height), 2)
        table = np.zeros((len(boxes), 9))
        table[:, 0], table[:, 5] = position, objects["label"]
        if is_voc:
            table[:, 1:5] = from_inclusive_pixels(boxes)
            table[:, 6], table[:, 8] = np.nan, objects["is_difficult"]
        else:
            # tfds cuts areas to integers. Half a pixel keeps 1024.7 out of "small".
            table[:, 1:5] = boxes
            table[:, 6], table[:, 7] = np.add(objects["area"], 0.5), objects["is_crowd"]
        tables.append(table)
    return _Index(ids, files, headers, np.concatenate(tables).tobytes())
