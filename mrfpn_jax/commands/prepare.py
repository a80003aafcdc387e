"""`prepare`: has tensorflow-datasets download a data set and write it as ArrayRecord files."""

import contextlib
import importlib.util
import sys
from typing import Any

from mrfpn_jax.console import say
from mrfpn_jax.data.sources import tfds as tfds_source
from mrfpn_jax.errors import UserError


def prepare(source: str, tfds_dir: str | None, archives: str | None = None) -> dict[str, str]:
    """The folder of each data set in `source`. Files in `archives` are not downloaded again."""
    names = [tfds_source.dataset_name(part) for part in source.split("+")]
    for name in names:
        if tfds_source.prepared_folder(name, tfds_dir) is None:
            _build(name, tfds_dir, archives)
    return {name: str(tfds_source.prepared_folder(name, tfds_dir)) for name in names}


def _build(name: str, tfds_dir: str | None, archives: str | None) -> None:
    if importlib.util.find_spec("tensorflow") is None:
        raise UserError(
            f"Preparing tfds data needs TensorFlow. Run:\n  {tfds_source.INSTALL_EXTRA}"
        )
    import requests
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download.download_manager import NonMatchingChecksumError

    folder = tfds_source.data_folder(tfds_dir)
    manual = archives or str(folder / "downloads" / "manual")
    builder = tfds.builder(name, data_dir=folder, file_format="array_record")
    files = "\n".join(f"  {url}" for url in _archive_urls(builder))
    say(f"Preparing {name} in {folder}, from:\n{files}")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            builder.download_and_prepare(
                download_config=tfds.download.DownloadConfig(manual_dir=manual)
            )
    except (
        requests.RequestException,
        tfds.download.DownloadError,
        NonMatchingChecksumError,
    ) as error:
        raise UserError(
            f"Could not download {name}: {str(error).splitlines()[0][:300]}\n"
            f"Get these files, from any mirror, put them unchanged in {manual}, "
            f"and run this again:\n{files}"
        ) from error


def _archive_urls(builder: Any) -> list[str]:
    config = builder.builder_config
    if builder.name == "voc":
        files = set(config.filenames.values())
    else:
        files = {
            f"{stem}.zip" for split in config.splits for stem in (split.images, split.annotations)
        }
    return sorted(url for url, info in builder.url_infos.items() if info.filename in files)
