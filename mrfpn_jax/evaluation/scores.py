"""All the figures that suit a split."""

from typing import Any

from ml_collections import ConfigDict

from mrfpn_jax.data.records import Split
from mrfpn_jax.evaluation.coco import score_coco, score_proposals
from mrfpn_jax.evaluation.results import Results


def scores(
    results: Results, split: Split, settings: ConfigDict, as_proposals: bool = False
) -> dict[str, Any]:
    """`settings` is the config's `eval` section."""
    if as_proposals:
        return score_proposals(results, split, settings.scorer)
    report = score_coco(results, split, settings.scorer)
    if results.masks is not None:
        figures = score_coco(results, split, settings.scorer, "segm")
        report |= {f"mask_{name}": value for name, value in figures.items()}
    if split.voc_year is not None or settings.voc_metric:
        from mrfpn_jax.evaluation.voc import score_voc  # imports JAX

        report |= score_voc(results, split, settings.voc_metric)
    return report
