"""`score`, against pycocotools."""

import json

import numpy as np
import pytest
from pycocotools import mask as reference

import mrfpn_jax
from mrfpn_jax import UserError
from mrfpn_jax.config.keys import override
from mrfpn_jax.evaluation.coco import METRICS
from tests.datasets import CAT, DOG, coco, data_for, write_coco, write_files, write_voc
from tests.helpers import cli, pycocotools_figures, random_boxes

BOTH = pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])


def score(truth, detections, folder, **settings):
    config = mrfpn_jax.get_config("mrfpn_d0")
    override(config, {key.replace("__", "."): value for key, value in settings.items()})
    if isinstance(truth, dict):
        truth = write_files(folder, {"truth.json": truth}) / "truth.json"
    return mrfpn_jax.score(
        truth, write_files(folder, {"found.json": detections}) / "found.json", config
    )


def twelve(report, prefix=""):
    return [-1 if report[prefix + name] is None else report[prefix + name] for name in METRICS]


def perfect(truth):
    return [{**annotation, "score": 0.9} for annotation in truth["annotations"]]


@BOTH
def test_the_published_fixtures(data, scorer):
    folder, flags = data / "scoring/coco", ("--json", f"--config.eval.scorer={scorer}")
    boxes, masks = (
        json.loads(cli("score", folder / "instances_val2014_100.json", file, *flags).stdout)
        for file in sorted(folder.glob("*_results.json"))
    )
    box_figures = (
        "504581 696973 572982 585626 519400 501398 386813 593680 595353 639811 566421 564291"
    )
    mask_figures = (
        "319545 562288 298927 387374 310183 326934 268230 415449 416839 469450 376759 381472"
    )
    assert twelve(boxes) == pytest.approx([int(n) / 1e6 for n in box_figures.split()], abs=1e-6)
    assert twelve(masks, "mask_") == pytest.approx(
        [int(n) / 1e6 for n in mask_figures.split()], abs=1e-6
    )
    assert np.mean([ap for ap in boxes["per_class"].values() if ap is not None]) == pytest.approx(
        boxes["AP"]
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_results_score_as_in_pycocotools(tmp_path, seed):
    """Coarse coordinates and scores, so that IoUs lie on thresholds and scores tie."""
    random, with_masks, step = np.random.default_rng(seed), seed % 3 == 0, (0.1, 8, 3.3)[seed % 3]

    def entry(image, box):
        x, y, x1, y1 = (np.round(box / step) * step).round(2).tolist()
        width, height = round(max(x1 - x, step), 2), round(max(y1 - y, step), 2)
        (rle,) = reference.frPyObjects([[x, y, x + width, y, x + width / 3, y + height]], 400, 400)
        mask = {"segmentation": {**rle, "counts": rle["counts"].decode()}} if with_masks else {}
        label = int(random.choice([0, 3, 9], p=[0.8, 0.15, 0.05]))
        return {"image_id": image, "category_id": label, "bbox": [x, y, width, height], **mask}

    truth = coco({}, {9: "c", 0: "a", 3: "b", 4: "unused"}, info={})
    found = []
    for image in random.permutation(1000)[:15].tolist():
        truth["images"].append(
            {"id": image, "file_name": f"{image}.jpg", "height": 400, "width": 400}
        )
        for box in random_boxes(random, random.integers(12), side=380).astype(float):
            extra = {"iscrowd": int(random.random() < 0.05), "area": random.uniform(1, 15000)}
            truth["annotations"].append(
                entry(image, box) | extra | {"id": len(truth["annotations"]) + 1}
            )
            found += [
                entry(image, box + random.normal(0, 4, 4)) for _ in range(random.integers(25))
            ]
    found = [{**one, "score": round(random.random(), 1)} for one in found]
    report = score(truth, found, tmp_path)
    files = tmp_path / "truth.json", tmp_path / "found.json"
    assert twelve(report) == pytest.approx(pycocotools_figures(*files), abs=1e-12)
    assert report["AP"] > 0.02
    if with_masks:
        # Given boxes too, pycocotools would size each mask by its box.
        write_files(
            tmp_path, {"found.json": [{k: v for k, v in f.items() if k != "bbox"} for f in found]}
        )
        assert twelve(report, "mask_") == pytest.approx(
            pycocotools_figures(*files, "segm"), abs=1e-12
        )


@BOTH
def test_what_pycocotools_gets_wrong_or_refuses(tmp_path, scorer):
    """Annotation id 0, text ids, no info and no area; then no detections."""
    truth = coco({"a.jpg": [{}], "b.jpg": [{"category_id": 2}]})
    for image, annotation in zip(truth["images"], truth["annotations"], strict=True):
        image["id"] = annotation["image_id"] = image["file_name"][0]
    report = score(truth, perfect(truth), tmp_path, eval__scorer=scorer)
    assert (report["AP"], report["APm"], report["APs"]) == (
        pytest.approx(1),
        pytest.approx(1),
        None,
    )
    report = score(truth, [], tmp_path, eval__scorer=scorer, eval__voc_metric="11-point")
    assert (report["AP"], report["AR100"], report["voc_mAP"], report["detections"]) == (0, 0, 0, 0)


@BOTH
def test_over_100_objects_in_an_image(tmp_path, scorer):
    boxes = [{"bbox": [10 * (n % 20), 10 * (n // 20), 8, 8]} for n in range(250)]
    truth = coco({"a.jpg": boxes}, size=(400, 400))
    report = score(truth, perfect(truth), tmp_path, eval__scorer=scorer)
    assert [report[key] for key in ("AP", "AR100", "AR400", "ARs")] == pytest.approx([1, 0.4, 1, 1])


@pytest.mark.parametrize("image_id", ["000007", 7, "000007.jpg"])
@pytest.mark.parametrize("with_images", [True, False])
def test_a_voc_folder_as_the_truth(tmp_path, image_id, with_images):
    root = write_voc(
        tmp_path / "VOC2007", {"trainval": {"1": [CAT]}, "test": {"000007": [DOG, DOG]}}
    )
    for file in () if with_images else root.glob("JPEGImages/*"):
        file.unlink()
    found = [{"image_id": image_id, "category_id": 2, "bbox": [0, 0, 80, 60], "score": 1}]
    report = score(root, found, tmp_path)
    assert (report["split"], report["voc_protocol"]) == ("test", "VOC2007 11-point")
    assert report["voc_per_class"] == {"dog": pytest.approx(6 / 11)}
    assert score(root, found, tmp_path, eval__voc_metric="all-point")["voc_mAP"] == 0.5


def test_joined_sources_that_disagree_on_ids_are_numbered_as_in_a_run(tmp_path):
    for source, name in (("a", "cat"), ("b", "dog")):
        write_coco(tmp_path / source / "train", {"1.jpg": [{}]}, {1: name})
    write_coco(tmp_path / "a/val", {"1.jpg": [{}]}, {1: "dog"})
    write_coco(tmp_path / "b/val", {"1.jpg": [{}]}, {1: "cat"})
    joined = f"{tmp_path}/a+{tmp_path}/b"
    assert data_for(joined).eval.classes == ("cat", "dog")
    found = [{"image_id": "a/val/0", "category_id": 2, "bbox": [10, 20, 40, 35], "score": 1}]
    assert score(joined, found, tmp_path)["per_class"] == {"cat": 0, "dog": pytest.approx(1)}


def test_classes_that_the_truth_lacks_are_ignored_with_a_note(tmp_path, capsys):
    truth = coco({"a.jpg": [{}]})
    found = [*perfect(truth), perfect(truth)[0] | {"category_id": 77}]
    assert score(truth, found, tmp_path)["AP"] == pytest.approx(1)
    assert "lacks: 77" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 5}, "image ids 5, which are not in truth"),
        ({"category_id": 0}, "numbered in another way. Use 1 for 'cat'"),
        ({"bbox": [1, 2]}, "detection 1 needs"),
        ({"score": None}, r"\$\[1\]\.score"),
        (
            {"segmentation": {"size": [6, 8], "counts": "0"}},
            "its mask is 8x6, but the image is 80x60",
        ),
        ({"segmentation": {"size": [60, 80], "counts": "oooo1"}}, "detection 1 cannot be scored"),
        ({"segmentation": [[0, 0, 1e12, 0, 5, 5]]}, "far outside the image"),
    ],
)
def test_results_that_cannot_be_meant_are_refused(tmp_path, change, message):
    truth = coco({"a.jpg": [{}]})
    with pytest.raises(UserError, match=message):
        score(truth, [*perfect(truth), perfect(truth)[0] | change], tmp_path)
