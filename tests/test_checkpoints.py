"""Checkpoints of a few arrays, with every file of one damaged in turn."""

import json
import shutil

import numpy as np
import pytest
from etils import epath

from mrfpn_jax import UserError
from mrfpn_jax.training import checkpoints
from mrfpn_jax.training.checkpoints import Checkpoint

DAMAGE = {
    "lost": lambda data: None,
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "flipped": lambda data: bytes(x ^ (n == len(data) // 2) for n, x in enumerate(data)),
}


def state(step):
    weights = np.random.default_rng(step).standard_normal(4000, np.float32)
    parts = {"model": {"w": weights, "count": np.array(step, np.int32)}}
    return Checkpoint(step, parts, b'{"step": %d}\n' % step)


LIKE = state(0).parts


@pytest.fixture
def folder(tmp_path):
    for step in (9, 10):
        checkpoints.write(epath.Path(tmp_path), state(step))
    return epath.Path(tmp_path)


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_gives_the_checkpoint_before_and_never_wrong_values(folder, tmp_path, kind, capsys):
    steps = []
    for file in (path for path in sorted((tmp_path / "10").rglob("*")) if path.is_file()):
        whole = file.read_bytes()
        file.unlink()
        if (damaged := DAMAGE[kind](whole)) is not None:
            file.write_bytes(damaged)
        found = checkpoints.read_newest(folder, LIKE)
        np.testing.assert_equal(found, state(found.step))
        assert ("Note:" in capsys.readouterr().err) == (found.step == 9)
        steps.append(found.step)
        file.write_bytes(whole)
    assert steps.count(9) >= 4


def test_with_no_whole_checkpoint_a_run_does_not_quietly_start_again(folder, tmp_path):
    for step in (9, 10):
        shutil.rmtree(tmp_path / f"{step}/model")
    with pytest.raises(UserError, match="no whole checkpoint before it"):
        checkpoints.read_newest(folder, LIKE)
    for step in (9, 10):
        (tmp_path / f"{step}/checkpoint.json").unlink()
    assert checkpoints.read_newest(folder, LIKE) is None, "neither was ever finished"


@pytest.mark.parametrize("name", ["run [1]", "a*b?", "50%20 #2", "é 'x\"", "{a}\\b"])
def test_any_folder_name_will_do(tmp_path, name):
    checkpoints.write(folder := epath.Path(tmp_path / name), state(1))
    np.testing.assert_equal(checkpoints.read_newest(folder, LIKE), state(1))


def test_only_the_last_falls_back(folder, tmp_path):
    shutil.rmtree(tmp_path / "10/model")
    assert checkpoints.read_chosen(folder, "last", LIKE).step == 9
    with pytest.raises(UserError, match="10 is damaged"):
        checkpoints.read_chosen(folder, "10", LIKE)


def test_a_later_format_is_not_taken_for_damage(folder):
    manifest = folder / "10/checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match="newer mrfpn_jax"):
        checkpoints.read_newest(folder, LIKE)


def test_pruning_spares_other_files_and_what_the_run_has_not_passed(folder, tmp_path):
    (tmp_path / "notes").mkdir()
    checkpoints.retire(folder, 10)
    checkpoints.write(folder, state(8))
    assert checkpoints.saved_steps(folder) == [8, 9]
    checkpoints.prune(folder, newest=9, kept={9})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["10", "9", "notes"]
