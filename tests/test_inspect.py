import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import mrfpn_jax
from mrfpn_jax import UserError
from mrfpn_jax.main import main
from tests.datasets import (
    CAT,
    contents,
    load,
    voc_xml,
    write_coco,
    write_files,
    write_picture,
    write_voc,
)
from tests.helpers import cli, pycocotools_figures, read_json

HOSTILE = ["<b>", "=1+1", '"><script>alert(1)</script>', "../x", "{{ 7 * 7 }}", "\x1b[2Jcat"]


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_on_a_public_set(data, tmp_path):
    done = cli("inspect", data / "tiny_coco", f"--output={tmp_path}", "--json")
    report = json.loads(done.stdout)
    assert report == read_json(tmp_path / "audit.json")
    assert (report["usable"], report["eval_split"]) == (True, "val2017")
    assert [report["splits"]["val2017"][key] for key in ("images", "objects", "masks")] == [
        50,
        382,
        382,
    ]
    assert Image.open(tmp_path / "batch_1.jpg").size == (8 * 384, 384)
    sources = [
        attributes["src"]
        for tag, attributes in Page(tmp_path / "index.html").tags
        if "src" in attributes
    ]
    assert len(sources) > 16
    assert all(source.startswith("data:image/jpeg") for source in sources)

    # The ground truth that it writes serves pycocotools as the original does.
    original = data / "tiny_coco/annotations/instances_val2017.json"
    random = np.random.default_rng(0)
    found = [
        {
            **a,
            "bbox": (a["bbox"] * random.uniform(0.95, 1.05, 4)).tolist(),
            "score": random.random(),
        }
        for a in read_json(original)["annotations"]
    ]
    write_files(tmp_path, {"found.json": found})
    for kind in ("bbox", "segm"):
        figures = [
            pycocotools_figures(f, tmp_path / "found.json", kind)
            for f in (original, tmp_path / "val2017.json")
        ]
        assert figures[0] == figures[1]


def test_the_ground_truth_reads_back_as_it_was_read(tmp_path):
    splits = {
        "train": {"a": [CAT, ("owl", 3, 4, 30, 40, 1)]},
        "audit": {"b": []},
        "val": {"c": [CAT]},
    }
    root = write_voc(tmp_path / "data", splits)
    report = mrfpn_jax.inspect(root, root / "report")
    assert report["ground_truth"] == {
        "audit": "audit_.json",
        "train": "train.json",
        "val": "val.json",
    }
    assert report["classes"]["owl"] == {"audit": 0, "train": 1, "val": 0}
    again = load(root / "report/train.json", images=root)
    assert contents(again) == contents(load(root, "train")), "the report is not taken for data"
    assert again.objects.difficult.tolist() == [False, True]


def test_users_text_stays_text(tmp_path, capsys):
    objects = [{"category_id": n} for n in range(len(HOSTILE))]
    broken = {"<img src=x onerror=alert(1)>.jpg": [{"bbox": [1, 1, 0, 0]}, *objects]}
    for split in ("train", "val"):
        write_coco(tmp_path / "data" / split, broken, dict(enumerate(HOSTILE)))
    assert main(["inspect", str(tmp_path / "data"), f"--output={tmp_path}/out"]) == 0
    page = Page(tmp_path / "out/index.html")
    assert set(HOSTILE) <= set(page.texts)
    assert not [tag for tag, attributes in page.tags if tag == "script" or "onerror" in attributes]
    assert list(read_json(tmp_path / "out/audit.json")["classes"]) == HOSTILE
    truth = tmp_path / "out/val.json"
    write_files(
        tmp_path, {"found.json": [{**a, "score": 1} for a in read_json(truth)["annotations"]]}
    )
    assert main(["score", str(truth), str(tmp_path / "found.json")]) == 0
    output = capsys.readouterr()
    assert re.search(r"(?m)^=1\+1 +1\.000$", output.out)
    assert "\x1b" not in output.out + output.err


def test_every_refusal_is_listed_and_the_report_is_still_written(tmp_path, capsys):
    files = {f"{n}.jpg": None for n in "abcd"} | {f"{n}.xml": voc_xml([CAT]) for n in "cd"}
    root = write_files(tmp_path / "data", files | {"a.xml": "<annotation>", "b.xml": "<annotation"})
    write_picture(root / "c.jpg", (30, 40))
    assert main(["inspect", str(root), f"--output={tmp_path}/out"]) == 2
    assert "A run would be refused" in capsys.readouterr().out
    groups = read_json(tmp_path / "out/audit.json")["findings"]
    assert [(g["kind"], g["count"]) for g in groups if g["action"] == "refused"] == [
        ("bad_labels", 2),
        ("wrong_size", 1),
    ]
    assert "img" in dict(Page(tmp_path / "out/index.html").tags)


def test_the_full_audit_decodes_every_image_and_mask(tmp_path):
    images = {
        f"{n}.png": [{"segmentation": {"size": [60, 80], "counts": [9999]}, "area": 5}]
        for n in range(12)
    }
    file = write_coco(tmp_path / "data", images) / "0.png"
    file.write_bytes(file.read_bytes()[:100] + file.read_bytes()[300:])
    counts = {
        g["kind"]: g["count"]
        for g in mrfpn_jax.inspect(tmp_path / "data", tmp_path / "out")["findings"]
    }
    assert (counts["damaged_image"], counts["bad_mask"]) == (1, 12)


def test_only_an_earlier_report_is_overwritten(tmp_path):
    root = write_coco(tmp_path / "data/train", {f"{n}.jpg": [{}] for n in range(4)}).parent
    with pytest.raises(UserError, match="holds other files"):
        mrfpn_jax.inspect(root, root)
    mrfpn_jax.inspect(root, tmp_path / "out")
    (root / "train").rename(root / "training")
    mrfpn_jax.inspect(root, tmp_path / "out")
    assert sorted(file.name for file in (tmp_path / "out").glob("*.json")) == [
        "audit.json",
        "training.json",
    ]
