"""What the formats with a label file for each image have in common."""

from collections.abc import Sequence

import numpy as np

from mrfpn_jax.data.findings import Finding
from mrfpn_jax.data.records import Split
from mrfpn_jax.data.sources.listing import stem
from mrfpn_jax.files import common_folder

# Up to this share of the images may lack a label file, by what that means in the format.
_MAY_LACK = {"missing_labels": 0.1, "background_image": 0.5}
_ALWAYS_FEW = 3


def image_ids(names: Sequence[str]) -> list[str]:
    """Names without extension, and with their folders only where they would clash."""
    paths = [stem(name.replace("\\", "/")) for name in names]
    stems = [path.rpartition("/")[2] for path in paths]
    if len(set(stems)) == len(stems):
        return stems
    start = len(common_folder(paths))
    return [path[start:] for path in paths]


def lacking_labels(split: Split, has_labels: np.ndarray, kind: str) -> Split:
    findings = [Finding(kind, split.files[n]) for n in np.flatnonzero(~has_labels).tolist()]
    if len(findings) > max(_ALWAYS_FEW, _MAY_LACK[kind] * len(split)):
        findings = [finding._replace(kind="many_labels_lost") for finding in findings]
    return split.noting(findings)
