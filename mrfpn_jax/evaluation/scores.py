"""All the figures that suit a split."""

from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from mrfpn_jax.data.masks import Rle
from mrfpn_jax.data.records import Split
from mrfpn_jax.evaluation.coco import score_coco
from mrfpn_jax.evaluation.results import Results


def scores(
    results: Results, split: Split, settings: ConfigDict, masks: Sequence[Rle] | None = None
) -> dict[str, Any]:
    """`settings` is the config's `eval` section."""
    report = score_coco(results, split, settings.scorer)
    if masks is not None:
        figures = score_coco(results, split, settings.scorer, masks)
        report |= {f"mask_{name}": value for name, value in figures.items()}
    if split.voc_year is not None or settings.voc_metric:
        from mrfpn_jax.evaluation.voc import score_voc  # imports JAX

        report |= score_voc(results, split, settings.voc_metric)
    return report
