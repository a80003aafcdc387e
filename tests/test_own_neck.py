"""The worked example of docs/own-neck.md, as the page has it."""

import json
import re
import shutil

import pytest

import mrfpn_jax
from mrfpn_jax.main import main
from tests.helpers import ROOT, flags, read_json, read_metrics

pytestmark = pytest.mark.usefixtures("small_backbones")

EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/own-neck.md").read_text(), re.S)[1]
SETTINGS = flags(
    {"model.neck.options.gate_size": 5, "train.checkpoint_every": 45, "train.log_every": 5}
)


def config_flag(folder, old="", new=""):
    assert old in EXAMPLE
    (folder / "gated.py").write_text(EXAMPLE.replace(old, new))
    return f"--config={folder}/gated.py"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neck")
    assert main([config_flag(folder), *SETTINGS, f"--workdir={folder}/run"]) == 0
    return folder / "run"


def test_it_learns_and_stores_its_keys(run):
    assert read_json(run / "eval.json")["AP"] > 0.2
    neck = read_json(run / "config.json")["config"]["model"]["neck"]
    assert (neck["name"], neck["options"]) == ("GatedNeck", {"gate_size": 5, "gate_bias": 1.0})


def test_it_resumes_from_a_moved_and_tidied_file(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(copy / "checkpoints/100")
    assert main([config_flag(tmp_path, "levels", "maps"), *SETTINGS, f"--workdir={copy}"]) == 0
    assert "Resuming from step 90" in capsys.readouterr().err
    losses = [[line["loss"] for line in read_metrics(folder)] for folder in (copy, run)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_it_is_evaluated_with_its_file_and_not_without(run, tmp_path, capsys):
    command = ["eval", f"--workdir={run}", f"--output={tmp_path}/scores", "--json"]
    assert main([*command, config_flag(tmp_path)]) == 0
    assert json.loads(capsys.readouterr().out) == read_json(run / "eval.json")
    assert main(command) == 2
    assert "--config=FILE" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["train", "eval"])
def test_a_neck_that_computes_something_else_is_refused(run, tmp_path, capsys, command):
    changed = config_flag(tmp_path, "nn.sigmoid", "nn.tanh")
    assert main([command, changed, *SETTINGS, f"--workdir={run}"]) == 2
    assert "GatedNeck computed something else" in capsys.readouterr().err


def test_another_option_is_another_run(run, tmp_path, capsys):
    assert main([config_flag(tmp_path), f"--workdir={run}"]) == 2
    assert "model.neck.options.gate_size: 5 there, 3 now" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gate_bias=1.0", "gate_bais=1.0", "Did you mean gate_bias?"),
        ("gate_bias=1.0", "gate_bias=nn.relu", "a value that config.json can hold"),
        ("config, GatedNeck,", "config, GatedNeck(8),", "takes a linen module's class"),
        ("levels[n].shape[1:3]", "(3, 3)", r"gated\.py, line 20"),
        ("pyramid, train)", "pyramid)", r"called as neck\(pyramid, train\)"),
        ('halve(levels[n - 1], "symmetric")', "levels[5]", "gave level 6 the shape"),
    ],
)
def test_a_mistake_in_it_is_named(tmp_path, old, new, message):
    config_flag(tmp_path, old, new)
    with pytest.raises(mrfpn_jax.UserError, match=message):
        mrfpn_jax.summary(mrfpn_jax.get_config(tmp_path / "gated.py"))
