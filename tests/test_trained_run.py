"""What users do with a finished run: predict, report, export and fine-tune."""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
from xml.etree import ElementTree

import cv2
import jax
import numpy as np
import pytest
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

import mrfpn_jax
from mrfpn_jax import UserError
from mrfpn_jax.config.keys import override
from mrfpn_jax.data.images import decode
from mrfpn_jax.data.sources import shapes
from mrfpn_jax.exporting import onnx as onnx_export
from mrfpn_jax.main import main
from mrfpn_jax.prediction import video
from mrfpn_jax.trained.opening import open_trained
from tests import tiny
from tests.datasets import write_coco
from tests.helpers import digests, plain_iou, read_json, read_metrics

pytestmark = pytest.mark.usefixtures("small_backbones")

VAL = shapes.source().splits["val"]()
SETTINGS = tiny.SETTINGS | {"train.steps": 120, "eval.every": 60, "model.stochastic_depth": 0}
# As another program would use the file, in a process that cannot import jax.
ONNX_ALONE = """
import json, sys
sys.modules["jax"] = sys.modules["mrfpn_jax"] = None
import numpy as np, onnxruntime
session, images = onnxruntime.InferenceSession(sys.argv[1]), np.load(sys.argv[2])
sizes = np.full((len(images), 2), 128, np.int32)
outputs = session.run(["boxes", "scores", "labels"], {"images": images, "sizes": sizes})
print(json.dumps([session.get_modelmeta().custom_metadata_map, *(x.tolist() for x in outputs)]))
"""


def pixels(n):
    return decode(VAL.read(n))[0]


def request(**settings):
    config = mrfpn_jax.get_config("quickstart")
    override(config, SETTINGS | {key.replace("__", "."): x for key, x in settings.items()})
    return config


@pytest.fixture(scope="module")
def run(tmp_path_factory, small_backbones):
    first = tmp_path_factory.mktemp("run") / "first"
    assert mrfpn_jax.train(request(), first)["AP50"] > 0.6
    return first.rename(first.with_name("<b>moved"))


@pytest.fixture(scope="module")
def detector(run):
    return mrfpn_jax.load(run)


def test_predictions_are_the_detections_that_were_scored(run, tmp_path):
    for n in range(len(VAL)):
        (tmp_path / f"{VAL.image_ids[n]}.bmp").write_bytes(VAL.read(n))
    result = mrfpn_jax.predict(run, tmp_path, tmp_path / "out", batch_size=5)
    threshold = read_json(run / "eval.json")["threshold"]
    scored = [x for x in read_json(run / "detections.json") if x["score"] >= threshold]
    found = read_json(tmp_path / "out/predictions.json")
    assert (result["images"], result["threshold"], len(found)) == (128, threshold, len(scored))
    for ours, theirs in zip(found, scored, strict=True):
        x, y, w, h = theirs["bbox"]
        assert ours == {
            "file": f"{tmp_path}/{theirs['image_id']}.bmp",
            "label": shapes.CLASSES[theirs["category_id"] - 1],
            "score": pytest.approx(theirs["score"], abs=1e-4),
            "box": pytest.approx([x, y, x + w, y + h], abs=0.02),
        }
    assert mrfpn_jax.predict(run, tmp_path, tmp_path / "out", batch_size=5) == result


def test_every_kind_of_input_gives_the_same(detector, tmp_path):
    picture, wanted = pixels(0), detector(pixels(0))
    assert len(wanted) > 0
    assert wanted.masks is None
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(picture)).save(turned := tmp_path / "a[1].png", exif=exif)
    opaque = np.dstack([picture, np.full(picture.shape[:2], 255, np.uint8)])
    singles = [turned, str(turned), turned.read_bytes(), Image.open(turned), opaque]
    singles += [picture / 255, picture.astype("f"), picture.astype(np.uint16) * 257]
    lists = [detector(x) for x in (singles, tmp_path, f"{tmp_path}/*.png", picture[None])]
    assert list(map(len, lists)) == [len(singles), 1, 1, 1]
    for found in [*map(detector, singles), *(x for part in lists for x in part)]:
        assert (found.boxes.tolist(), found.labels) == (wanted.boxes.tolist(), wanted.labels)
    assert detector([]) == []
    drawing = np.asarray(wanted.draw())
    assert 0.005 < (drawing != picture).any(2).mean() < 0.5
    assert (picture == pixels(0)).all()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.zeros((3, 50, 60)), "channels first"),
        (np.full((50, 60, 3), -1.5), "normalises them itself"),
        (7, "not a int"),
        ("missing.jpg", "No such file"),
        ("missing/*.jpg", "no pictures or videos"),
    ],
)
def test_bad_input_is_named(detector, given, message):
    with pytest.raises(UserError, match=message):
        detector(given)


def test_any_size_costs_no_further_compile(detector):
    detector(pixels(0))
    events = []

    def listen(name, *_, **__):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    sizes = [(1, 1), (3, 900), (700, 5), (301, 203)]
    found = detector([np.zeros((*size, 3), np.uint8) for size in sizes], threshold=0)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert events == []
    for one, (height, width) in zip(found, sizes, strict=True):
        assert (one.boxes <= (width, height, width, height)).all()
        assert one.draw().size == (width, height)


def test_odd_images_predict(detector, data):
    found = detector(data / "odd_images", threshold=0)
    assert len(found) > 20
    assert [one.file for one in found if one.error] == []
    assert all(one.draw().size == one.size[::-1] for one in found)


def test_names_never_collide_and_inputs_are_never_overwritten(run, tmp_path, capsys):
    names = ["a/x.jpg", "b/x.jpg", "b/X.JPG", "b/x.png", "b/x.png.jpg", "-é $(x).webp"]
    for n, name in enumerate(names):
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(n)).save(path)
    (tmp_path / "in/broken.jpg").write_bytes(b"no picture")
    before = digests(tmp_path / "in")
    command = ["predict", f"--workdir={run}", str(tmp_path / "in"), "--json"]
    assert main([*command, f"--output={tmp_path}/out"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["unreadable"] == {f"{tmp_path}/in/broken.jpg": "not an image"}
    assert len({str(x).lower() for x in (tmp_path / "out").rglob("*.jpg")}) == len(names)
    for inputs, output in (
        ("in", "in"),
        ("in/a/x.jpg", "in/a"),
        ("in/a", "in/b"),
        ("out/a/x.jpg", "out/a"),
    ):
        with pytest.raises(UserError, match="--output"):
            mrfpn_jax.predict(run, tmp_path / inputs, tmp_path / output)
    assert digests(tmp_path / "in") == before


def test_a_video_comes_back_drawn(run, detector, tmp_path):
    writer = cv2.VideoWriter(
        str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 12, (128, 128)
    )
    for n in range(5):
        writer.write(pixels(n)[..., ::-1])
    writer.release()
    (tmp_path / "empty.mp4").touch()
    result = mrfpn_jax.predict(run, tmp_path, tmp_path / "out")
    assert (result["images"], len(result["unreadable"])) == (5, 1)
    wanted = [(n, box) for n in range(5) for box in detector(pixels(n)).boxes.tolist()]
    assert [(x["frame"], x["box"]) for x in read_json(tmp_path / "out/predictions.json")] == wanted
    assert detector(tmp_path / "clip.avi")[3].draw() == detector(pixels(3)).draw()
    drawn = str(tmp_path / "out/clip.avi.mp4")
    assert len(list(video.read_frames(drawn))) == 5
    assert cv2.VideoCapture(drawn).get(cv2.CAP_PROP_FPS) == 12
    assert mrfpn_jax.predict(run, tmp_path, tmp_path / "out") == result


def test_tiles_find_what_the_whole_picture_is_too_small_for(detector):
    mosaic = np.vstack([np.hstack([pixels(5 * y + x) for x in range(5)]) for y in range(4)])
    own = VAL.objects.where(VAL.objects.image < 20)
    truth = own.boxes + 128 * np.tile(np.column_stack([own.image % 5, own.image // 5]), 2)

    def hits(found):
        return np.array([[plain_iou(box, x) > 0.5 for x in found.boxes] for box in truth], bool)

    tiled = detector(mosaic, tile=128)
    assert hits(tiled).any(1).mean() > 0.75 > 0.3 > hits(detector(mosaic)).any(1).mean()
    times = (hits(tiled) & (own.labels[:, None] == tiled.class_indices)).sum(1)
    assert 1 <= times[times > 0].mean() < 1.1, "each object is seen by up to four tiles"
    one_by_one = sum(len(detector(pixels(n))) for n in range(20))
    assert len(tiled) < 1.5 * one_by_one, "tiles add few false ones to the model's own"


def test_onnx_runtime_alone_reproduces_the_model(run, detector, tmp_path):
    result = mrfpn_jax.export(run, tmp_path / "model.onnx")
    assert result["files"][str(tmp_path / "model.onnx")]["compared"] > 50
    np.save(tmp_path / "images.npy", images := np.stack([pixels(7), pixels(8), 0 * pixels(9)]))
    command = [sys.executable, "-c", ONNX_ALONE, tmp_path / "model.onnx", tmp_path / "images.npy"]
    about, *outputs = json.loads(subprocess.check_output(command))
    assert json.loads(about["classes"]) == list(shapes.CLASSES)
    for ours, boxes, scores, labels in zip(detector(images, 0), *outputs, strict=True):
        assert scores[: len(ours)] == pytest.approx(ours.scores, abs=1e-3)
        sure = int((ours.scores > 0.1).sum())
        assert labels[:sure] == ours.class_indices[:sure].tolist()
        np.testing.assert_allclose(np.array(boxes)[:sure], ours.boxes[:sure], atol=0.5)


def test_a_wrong_export_is_not_written(run, tmp_path, monkeypatch):
    def shifted(contents, runner=onnx_export.runner):
        session = runner(contents)
        return lambda *inputs: (found := session(*inputs)) | {"boxes": found["boxes"] + 1}

    monkeypatch.setattr(onnx_export, "runner", shifted)
    with pytest.raises(UserError, match="was not written"):
        mrfpn_jax.export(run, tmp_path / "model.onnx", batch_size=2)
    assert os.listdir(tmp_path) == []
    with pytest.raises(UserError, match="would be overwritten"):
        mrfpn_jax.export(run, run / "config.json", "onnx")


def test_stablehlo_takes_any_batch(run, detector, tmp_path):
    mrfpn_jax.export(run, file := tmp_path / "model.stablehlo")
    exported = jax.export.deserialize(bytearray(file.read_bytes()))
    assert "stablehlo.convolution" in exported.mlir_module()
    assert os.fsencode(os.path.dirname(mrfpn_jax.__file__)) not in file.read_bytes()
    assert str(exported.in_avals[0].shape) == "(batch, 128, 128, 3)"
    assert read_json(f"{file}.json")["threshold"] == detector.threshold


def test_safetensors_load_from_a_file_a_folder_and_the_hub(run, detector, tmp_path, monkeypatch):
    mrfpn_jax.export(run, file := tmp_path / "model.safetensors")
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *x: asked.append(x) or file)
    for source in (file, tmp_path, "someone/shapes"):
        again = mrfpn_jax.load(source)
        assert (again.classes, again.threshold) == (detector.classes, detector.threshold)
        assert again(pixels(1)).boxes.tolist() == detector(pixels(1)).boxes.tolist()
    with pytest.raises(UserError, match="holds no run"):
        mrfpn_jax.load("runs/private")
    assert asked == [("someone/shapes", "model.safetensors")]
    report = mrfpn_jax.evaluate(file, {"data.source": "shapes"}, output=tmp_path / "scores")
    assert report["AP"] == pytest.approx(read_json(run / "eval.json")["AP"])
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(UserError, match="is damaged"):
        mrfpn_jax.load(file)


def test_init_from_alone_names_the_model(run, tmp_path, capsys):
    command = ["predict", "shapes", f"--output={tmp_path}"]
    assert main([*command, f"--config.model.init_from={run}"]) == 0
    assert len(list(tmp_path.glob("*.jpg"))) == 8
    assert main([*command, "--config.model.init_from=other.pth", f"--workdir={run}"]) == 2
    assert "was not trained from other.pth" in capsys.readouterr().err


def test_the_report_holds_its_figures_and_nothing_to_fetch(run, tmp_path):
    result = mrfpn_jax.report(run, tmp_path)
    page, report = (tmp_path / "report.html").read_text(), read_json(run / "eval.json")
    assert result["notes"] == []
    assert "&lt;b&gt;moved" in page
    assert "<b>moved" not in page
    assert "<script" not in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    assert all(f"{report[key]:.3f}" in page for key in ("AP", "threshold", "F1"))
    assert page.count("<polyline") == 3 + 4 + 4
    assert (page.count('title="P7"'), page.count("<rect")) == (3, 3 * 16)
    table = ElementTree.fromstring(re.search(r'(?s)<table class="matrix">.*?</table>', page)[0])
    counts = np.array([[int(x.text or 0) for x in row.iter("td")] for row in table.findall("tr")])
    assert counts[:3].sum(1).tolist() == VAL.class_counts().tolist()
    assert counts.trace() / counts[:, :3].sum() == pytest.approx(report["precision"])


def test_tensorboard_gets_each_step_once(run):
    (file,), events = (run / "tensorboard").iterdir(), []
    contents = file.read_bytes()
    while contents:
        (length,) = struct.unpack_from("<Q", contents)
        events.append(Event.FromString(contents[12 : 12 + length]))
        contents = contents[16 + length :]
    values = [(x.tag, event.step, x.simple_value) for event in events for x in event.summary.value]
    losses = [(x["step"], pytest.approx(x["loss"])) for x in read_metrics(run)]
    assert [x[1:] for x in values if x[0] == "train/loss"] == losses
    assert [x[1] for x in values if x[0] == "eval/AP"] == [60, 120]


def test_fine_tuning_freezes_stops_early_and_resumes_without_its_source(run, tmp_path, capsys):
    source, classes = shutil.copytree(run, tmp_path / "source"), {1: "<i>dog", 2: "Triangle"}
    for split in ("train", "valid"):
        images = {f"{n}.png": [{"category_id": 1 + n % 2}] for n in range(4)}
        write_coco(tmp_path / "data" / split, images, classes)
    config = request(data__source=str(tmp_path / "data"), train__batch_size=2, eval__every=2)
    config.model.update(init_from=source, freeze="backbone+neck")
    config.train.update(learning_rate=1e-12, patience=2, ema_decay=0.0)
    config.model.bn_momentum = 1 - 1e-9
    tuned = tmp_path / "tuned"
    assert mrfpn_jax.train(config, tuned)["step"] == 6
    said = capsys.readouterr().err
    assert re.search("(?s)keep their weights: Triangle.*start afresh: <i>dog.*Stopping early", said)
    before, after = (open_trained(x).variables for x in (source, tuned))
    for part in ("backbone", "neck"):
        for collection in before:
            np.testing.assert_equal(after[collection][part], before[collection][part])
    old, new = (x["params"]["class_head"]["output"]["kernel"] for x in (before, after))
    np.testing.assert_allclose(new[:, 1::2], old[:, 2::3], atol=1e-8)

    shutil.rmtree(source)
    assert mrfpn_jax.train(config, tuned)["step"] == 6
    assert "finished" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "data")
    assert "does not exist" in mrfpn_jax.report(tuned)["notes"][0]
    assert "&lt;i&gt;dog" in (tuned / "report.html").read_text()
    assert open_trained(tuned).classes == ("<i>dog", "Triangle")
