"""The tfds route, on data that tfds's own builders prepared from local archives."""

import importlib.util
import json
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

from mrfpn_jax import UserError
from mrfpn_jax.data.catalog import Catalog
from mrfpn_jax.evaluation.coco import METRICS
from mrfpn_jax.main import main
from tests.datasets import write_devkit
from tests.helpers import cli, flags, pycocotools_figures, read_json, read_metrics

VOC = "tfds:voc/2007+tfds:voc/2012"


def prepare(peer, source, folder, status=0):
    """The archives lie where our message about a failed download says to put them."""
    arguments = ("prepare", source, f"--config.data.tfds_dir={folder}")
    return peer("prepare_offline", folder / "downloads/manual", *arguments, status=status)


@pytest.fixture(scope="module")
def coco_dir(data, peer, tmp_path_factory):
    folder, coco = tmp_path_factory.mktemp("tfds"), data / "tiny_coco"
    val = read_json(coco / "annotations/instances_val2017.json")
    test = {"images": val["images"][:3], "categories": val["categories"]}
    (manual := folder / "downloads/manual").mkdir(parents=True)
    for name, inside in (
        ("train2017",) * 2,
        ("val2017",) * 2,
        ("annotations_trainval2017", "annotations"),
    ):
        shutil.make_archive(manual / name, "zip", coco, inside)
    with zipfile.ZipFile(manual / "image_info_test2017.zip", "w") as archive:
        archive.writestr("annotations/image_info_test2017.json", json.dumps(test))
    with zipfile.ZipFile(manual / "test2017.zip", "w") as archive:
        for image in test["images"]:
            archive.write(coco / "val2017" / image["file_name"], f"test2017/{image['file_name']}")
    prepare(peer, "tfds:coco/2017", folder)
    return folder


@pytest.fixture(scope="module")
def voc_dir(data, peer, tmp_path_factory):
    """A devkit with 2007's first real images, and the same through tfds."""
    folder = tmp_path_factory.mktemp("tfds")
    devkit, real = write_devkit(folder / "VOCdevkit"), data / "voc2007_small/VOC2007"
    for split in ("train", "val", "test"):
        names = (real / f"ImageSets/Main/{split}.txt").read_text().split()[:40]
        (devkit / f"VOC2007/ImageSets/Main/{split}.txt").write_text("\n".join(names))
        for file in (f for n in names for f in (f"JPEGImages/{n}.jpg", f"Annotations/{n}.xml")):
            shutil.copyfile(real / file, devkit / "VOC2007" / file)
    (manual := folder / "downloads/manual").mkdir(parents=True)
    names = (
        "VOCtrainval_06-Nov-2007",
        "VOCtest_06-Nov-2007",
        "VOCtrainval_11-May-2012",
        "VOC2012test",
    )
    for name in names:
        year = "VOCdevkit/VOC2007" if "2007" in name else "VOCdevkit/VOC2012"
        with tarfile.open(manual / f"{name}.tar", "w") as archive:
            archive.add(folder / year, year)
    prepare(peer, VOC, folder)
    return folder


def assert_same_labels(records, files):
    assert sorted(records.image_ids) == sorted(files.image_ids)
    files = files.with_classes(records.classes, None)
    for position, image_id in enumerate(records.image_ids):
        other = files.image_ids.index(image_id)
        assert records.sizes[position].tolist() == files.sizes[other].tolist()
        assert records.read(position) == files.read(other)
        ours, theirs = records.objects.of_image(position), files.objects.of_image(other)
        # tfds sorts an image's COCO objects by id.
        tables = [
            np.column_stack([o.boxes, o.labels, o.crowd, o.difficult, o.areas // 1])
            for o in (ours, theirs)
        ]
        np.testing.assert_allclose(*(sorted(t.round(4).tolist()) for t in tables), atol=1e-3)


def test_coco_records_hold_the_labels_of_the_json(coco_dir, data):
    catalog, folder = Catalog("tfds:coco/2017", str(coco_dir)), Catalog(str(data / "tiny_coco"))
    for name, original in (("train", "train2017"), ("validation", "val2017")):
        records, files = catalog.load(name), folder.load(original)
        assert (records.classes, records.class_ids) == (files.classes, files.class_ids)
        assert_same_labels(records, files)
        assert catalog.load(name).fingerprint() == records.fingerprint(), "from the cache"
    assert not catalog.load("test").labelled


def test_voc_records_hold_the_labels_of_the_xml(voc_dir):
    catalog, folder = Catalog(VOC, str(voc_dir)), Catalog(str(voc_dir / "VOCdevkit"))
    paper = catalog.load(catalog.usual.pair("07++12")[0])
    assert len(paper) == 3 * 40 + 3
    assert paper.objects.difficult.any()
    assert_same_labels(paper, folder.load("train+val+VOC2007/test"))
    server = catalog.load(catalog.usual.pair("07++12")[1])
    assert (server.name, server.labelled, server.voc_year) == ("voc/2012/test", False, 2012)
    assert len(catalog.load(catalog.usual.pair("07+12")[0])) == 2 * 40 + 3
    assert catalog.load(catalog.usual.pair("07+12")[1]).voc_year == 2007


@pytest.mark.long
@pytest.mark.parametrize("route", ["folder", "tfds"])
def test_mrfpn_d1_at_its_own_size(route, request, data, hub, tmp_path, record_property):
    settings = {"train.batch_size": 2, "train.steps": 100}
    settings |= {"train.optimizer": "adamw", "train.learning_rate": 5e-3}
    if route == "tfds":
        settings["data.tfds_dir"] = request.getfixturevalue("coco_dir")
    else:
        settings["data.source"] = data / "tiny_coco"
    done = cli("--config=configs/mrfpn_d1.py", *flags(settings), f"--workdir={tmp_path}", "--json")
    report = json.loads(done.stdout)
    assert (report["images"], report["pretrained"]) == (50, "timm/tf_efficientnet_b1.ns_jft_in1k")
    assert read_metrics(tmp_path)[-1]["skipped_steps"] == 0
    # So short a run finds little in val, and agreeing on 0 would show nothing: score train too.
    seen = {"data.eval_split": "train" if route == "tfds" else "train2017"}
    cli("eval", f"--workdir={tmp_path}", *flags(seen), f"--output={tmp_path}/seen")
    for folder, split in ((tmp_path, "val2017"), (tmp_path / "seen", "train2017")):
        truth = data / f"tiny_coco/annotations/instances_{split}.json"
        expected = pycocotools_figures(truth, folder / "detections.json")
        printed = [read_json(folder / "eval.json")[name] for name in METRICS]
        record_property(split, (printed[0], expected[0]))
        assert printed == pytest.approx(expected, rel=1e-9)
    assert expected[0] > 0


def test_absent_data_says_what_to_run(tmp_path, capsys):
    folder = tmp_path / "my data"
    assert main(["--config=mrfpn_d1_voc", f"--config.data.tfds_dir={folder}"]) == 2
    assert f"prepare {VOC} --config.data.tfds_dir='{folder}'" in capsys.readouterr().err


def test_tfrecords_are_refused_with_the_way_out(tmp_path):
    (version := tmp_path / "coco/2017/1.1.0").mkdir(parents=True)
    (version / "dataset_info.json").write_text('{"fileFormat": "tfrecord"}')
    with pytest.raises(UserError, match=r"(?s)holds tfrecord files.*prepare tfds:coco/2017"):
        Catalog("tfds:coco/2017", str(tmp_path))


def test_preparing_without_tensorflow_names_the_extra(tmp_path, capsys):
    if importlib.util.find_spec("tensorflow"):
        pytest.skip("TensorFlow is installed")
    assert main(["prepare", "tfds:voc/2007", f"--config.data.tfds_dir={tmp_path}"]) == 2
    assert "'.[prepare]'" in capsys.readouterr().err


def test_a_failed_download_says_which_files_to_put_where(peer, tmp_path):
    message = prepare(peer, "tfds:voc/2007", tmp_path, status=2).stderr.split("Error: Could")[-1]
    assert f"{tmp_path}/downloads/manual" in message
    assert [line.split("/")[-1] for line in message.splitlines() if line.endswith(".tar")] == [
        "VOCtest_06-Nov-2007.tar",
        "VOCtrainval_06-Nov-2007.tar",
    ]


def test_records_are_read_from_a_bucket(coco_dir, bucket, tmp_path):
    for file in coco_dir.glob("coco/2017/*/*"):
        bucket.write(f"tfds/{file.relative_to(coco_dir)}", file.read_bytes())
    env = bucket.env | {"XDG_CACHE_HOME": str(tmp_path)}
    image = Catalog("tfds:coco/2017", str(coco_dir)).load("validation")
    found = [{"image_id": image.image_ids[0], "category_id": 1, "bbox": [0, 0, 99, 99], "score": 1}]
    (results := tmp_path / "found.json").write_text(json.dumps(found))
    command = "score", "tfds:coco/2017", results, "--json"
    remote, again = (cli(*command, "--config.data.tfds_dir=gs://tests/tfds", env=env) for _ in "ab")
    assert (
        remote.stdout == again.stdout == cli(*command, f"--config.data.tfds_dir={coco_dir}").stdout
    )
    assert ("Copying validation" in remote.stderr, "Copying" in again.stderr) == (True, False)
    assert not list(tmp_path.rglob("*-train.*")), "only the splits in use are copied"
    missing = cli(*command, "--config.data.tfds_dir=gs://tests/other", env=env, status=2)
    assert "not found in gs://tests/other" in missing.stderr
