import math
import tarfile
from dataclasses import replace

import numpy as np
import pytest

from mrfpn_jax.data.catalog import Catalog
from mrfpn_jax.data.records import Objects, Split
from mrfpn_jax.evaluation.coco import score_coco
from mrfpn_jax.evaluation.results import Results
from mrfpn_jax.evaluation.submissions import write_voc_submission
from mrfpn_jax.evaluation.voc import score_voc


def split_of(objects, classes=("a",), images=1):
    """From rows of (image, x0, y0, x1, y1, label, difficult)."""
    rows = [(*row[:6], math.nan, False, row[6]) for row in objects]
    ids = [f"image{n}" for n in range(images)]
    sizes = np.full((images, 2), 999)
    return Split("test", classes, None, ids, ids, sizes, Objects.from_rows(rows), None, voc_year=0)


def results_of(rows):
    """From rows of (image, x0, y0, x1, y1, label, score)."""
    table = np.array(rows, float).reshape(-1, 7)
    return Results(table[:, 0].astype(int), table[:, 1:5], table[:, 6], table[:, 5].astype(int))


def test_the_voc_fixture(data):
    files = sorted(path.name for path in (data / "scoring/voc/ground-truth").iterdir())
    truth, found = (
        [
            (image, *line.split())
            for image, file in enumerate(files)
            for line in (data / "scoring/voc" / folder / file).read_text().splitlines()
        ]
        for folder in ("ground-truth", "detection-results")
    )
    classes = tuple(sorted({row[1] for row in truth + found}))

    def row(image, name, corners, last):
        return (image, *(np.float64(corners) - (1, 1, 0, 0)), classes.index(name), float(last))

    split = split_of(
        [row(*r[:2], r[2:6], r[6:] == ("difficult",)) for r in truth], classes, len(files)
    )
    report = score_voc(results_of([row(*r[:2], r[3:], r[2]) for r in found]), split)
    assert report["voc_mAP"] == pytest.approx(0.31048, abs=5e-6)
    assert report["voc_protocol"] == "VOC2010+ all-point"


@pytest.mark.parametrize(
    ("name", "part"), [("bccd", "test"), ("tiny_coco", "val2017"), ("chess", "valid")]
)
def test_perfect_detections_score_one(data, name, part):
    split = Catalog(str(data / name)).load(part)
    objects = split.objects
    perfect = Results(objects.image, objects.boxes, np.ones(len(objects.image)), objects.labels)
    assert score_coco(perfect, split)["AP"] == pytest.approx(1)
    if split.voc_year is not None:
        for metric in ("11-point", "all-point"):
            assert score_voc(perfect, split, metric)["voc_mAP"] == pytest.approx(1)


def test_voc_by_hand():
    first, second, hard, missed = ((x, 0, x + 10, 10) for x in (0, 20, 40, 60))
    split = split_of([(0, *first, 0, 0), (0, *second, 0, 0), (0, *hard, 0, 1), (0, *missed, 0, 0)])
    ranked = [first, hard, first, hard, second]  # hit, ignored, duplicate, ignored, hit
    results = results_of([(0, *box, 0, 0.9 - rank / 10) for rank, box in enumerate(ranked)])
    assert score_voc(results, split)["voc_mAP"] == pytest.approx((1 + 2 / 3) / 3)
    report = score_voc(results, replace(split, voc_year=2007))
    assert report["voc_mAP"] == pytest.approx((4 + 3 * 2 / 3) / 11)
    assert report["voc_protocol"] == "VOC2007 11-point"


def test_voc_takes_the_closest_object_even_if_it_is_used():
    split = split_of([(0, 0, 0, 10, 10, 0, 0), (0, 1, 0, 11, 10, 0, 0)])
    results = results_of([(0, 0, 0, 10, 10, 0, 0.9), (0, 0.1, 0, 10.1, 10, 0, 0.8)])
    assert score_voc(results, split)["voc_mAP"] == 0.5


@pytest.mark.parametrize("found_difficult", [[], [(0, 20, 0, 30, 10, 0, 0.9)]])
def test_coco_ap_neither_needs_nor_punishes_a_difficult_object(found_difficult):
    split = split_of([(0, 0, 0, 10, 10, 0, 0), (0, 20, 0, 30, 10, 0, 1)])
    results = results_of([*found_difficult, (0, 0, 0, 10, 10, 0, 0.5)])
    assert score_coco(results, split)["AP"] == pytest.approx(1)


def test_no_detections_score_zero_and_absent_classes_have_no_score():
    split = split_of([(0, 0, 0, 10, 10, 0, 0)], classes=("a", "b"))
    report = score_coco(results_of([]), split) | score_voc(results_of([]), split)
    assert (report["AP"], report["APl"], report["voc_mAP"]) == (0, None, 0)
    assert report["per_class"] == report["voc_per_class"] == {"a": 0, "b": None}


def test_the_voc_servers_files(tmp_path):
    split = replace(split_of([], classes=("cat", "../x")), name="VOC2012/test", voc_year=2012)
    write_voc_submission(results_of([(0, 0, 9, 20, 30.5, 0, 0.25)]), split, tmp_path / "r.tar.gz")
    with tarfile.open(tmp_path / "r.tar.gz") as archive:
        files = {entry.name: archive.extractfile(entry).read() for entry in archive}
    assert files == {
        "results/VOC2012/Main/comp4_det_test_cat.txt": b"image0 0.250000 1.00 10.00 20.00 30.50\n",
        "results/VOC2012/Main/comp4_det_test_..%2Fx.txt": b"",
    }
