import os
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from tests.helpers import ROOT, read_json

SMALL = """
import pytest
from tests import tiny
tiny.shrink_backbones(pytest.MonkeyPatch())
IMAGE_SIZE, FROM_COCO = 128, False
MORE_SETTINGS = tiny.SETTINGS | {"model.pretrained": False, "train.steps": 6, "eval.every": 0}
"""


def execute(folder, settings, monkeypatch, checkpoint=None):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    notebook = nbformat.read(ROOT / "notebooks/train_a_detector.ipynb", 4)
    notebook.cells[1].source += "\n" + settings
    for cell in notebook.cells if checkpoint else ():
        cell.source = cell.source.replace("(COCO_CHECKPOINT,", f"({checkpoint.as_uri()!r},")
    NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
    assert (folder / "runs/first_run/model.onnx").exists()
    return "".join(output.get("text", "") for output in outputs)


def test_the_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    execute(tmp_path, SMALL, monkeypatch)
    assert read_json(tmp_path / "runs/first_run/eval.json")["step"] == 6


@pytest.mark.long
def test_it_starts_from_a_coco_checkpoint_and_runs_again(tmp_path, monkeypatch, peer, data):
    peer("coco_checkpoint", "effdet", checkpoint := tmp_path / "coco.pth")
    settings = f"DATA, IMAGE_SIZE, EPOCHS = {str(data / 'tiny_coco')!r}, 128, 1"
    assert "keep their weights: person" in execute(tmp_path, settings, monkeypatch, checkpoint)
    assert "This run is finished" in execute(tmp_path, settings, monkeypatch, checkpoint)
