"""Our command line, with tfds's real builders cut off from the network.

The archives in the first argument stand in for the published ones, so their checksums do too.
"""

import sys
from pathlib import Path

import requests
from tensorflow_datasets.core.download import checksums, downloader
from tensorflow_datasets.core.utils import gcs_utils

from mrfpn_jax.main import main

published = checksums.load_url_infos


def with_local_checksums(path):
    infos = dict(published(path))
    for url, info in infos.items():
        if info.filename and (local := Path(sys.argv[1], info.filename)).exists():
            infos[url] = checksums.compute_url_info(local)
    return infos


def unreachable(*arguments, **options):
    raise requests.ConnectionError("no route to the mirror")


if __name__ == "__main__":
    gcs_utils._is_gcs_disabled = True
    checksums.load_url_infos = with_local_checksums
    downloader._open_url = unreachable
    sys.exit(main(sys.argv[2:]))
