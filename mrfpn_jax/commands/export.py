"""`export`: a trained model as a file, which is run and compared before it is written."""

import importlib.util
import json
import os
import shlex
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mrfpn_jax.commands.evaluate import own_split
from mrfpn_jax.console import say
from mrfpn_jax.data.augment import fit, place_image
from mrfpn_jax.data.canvases import Canvas, canvases
from mrfpn_jax.data.images import Unreadable, load_image
from mrfpn_jax.data.sources import shapes
from mrfpn_jax.errors import UserError
from mrfpn_jax.exporting.agreement import MismatchError, compare
from mrfpn_jax.files import local_path, require_writable, storage_errors, write_atomically
from mrfpn_jax.runs import Workdir
from mrfpn_jax.structures import Detections
from mrfpn_jax.trained import safetensors_file
from mrfpn_jax.trained.model import Trained
from mrfpn_jax.trained.opening import is_run

FORMATS = ("onnx", "stablehlo", "safetensors")
_PICTURES = 2


def export(
    source: str | os.PathLike[str],
    load: Callable[[], Trained],
    output: str | os.PathLike[str],
    kind: str | None,
    batch: int | None,
    canvas: str | None,
) -> dict[str, Any]:
    path = local_path(output, "--output")
    kind = kind or path.suffix[1:].lower()
    _require_possible(source, path, kind, batch)
    model = load()
    model.config.train.precision = "float32"
    choices = _chosen(canvases(model.config.data.image_size), canvas)
    pictures, files = _pictures(source), {}
    for choice in choices[:1] if kind == "safetensors" else choices:
        name = path
        if kind != "safetensors" and len(choices) > 1:
            name = path.with_stem("{}-{}x{}".format(path.stem, *choice.shape))
        say(f"Exporting and checking {name}...")
        about = model.about() | {"canvas": choice.shape, "frame": choice.frame}
        try:
            contents, run = _encoded(model, kind, choice, batch, about)
            files[str(name)] = _checked(model, run, pictures, choice, batch)
        except NotImplementedError as error:
            raise UserError(f"Our ONNX converter lacks {error}. Try --format=stablehlo.") from error
        except MismatchError as error:
            raise UserError(f"{name} was not written: {error}. Try another format.") from error
        with storage_errors(path.parent):
            write_atomically(name, contents)
            if kind == "stablehlo":  # it has no place for them
                write_atomically(Path(f"{name}.json"), json.dumps(about).encode())
    return {"format": kind, "files": files, **model.about()}


def _require_possible(
    source: str | os.PathLike[str], path: Path, kind: str, batch: int | None
) -> None:
    if kind not in FORMATS:
        raise UserError(f"Give --format: one of {', '.join(FORMATS)}.")
    if batch is not None and batch < 1:
        raise UserError(f"--batch must be 1 or more, not {batch}.")
    if path.is_dir():
        raise UserError(f"--output names the file to write, and {path} is a folder.")
    # Otherwise a slip could replace a run's config, a picture or the checkpoint itself.
    if path.exists() and (path.suffix != f".{kind}" or path == Path(source).expanduser().resolve()):
        raise UserError(f"{path} would be overwritten. Pick another --output.")
    require_writable(path.parent, "--output")
    if kind == "onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        python = shlex.quote(sys.executable)
        raise UserError(f"ONNX needs the onnx extra:\n  {python} -m pip install onnx onnxruntime")


def _chosen(choices: list[Canvas], wanted: str | None) -> list[Canvas]:
    named = {"{}x{}".format(*choice.shape): choice for choice in choices}
    if wanted and wanted not in named:
        raise UserError(f"The model has no canvas {wanted}. Choose from: {', '.join(named)}.")
    return [named[wanted]] if wanted else choices


def _pictures(source: str | os.PathLike[str]) -> list[np.ndarray]:
    """The run's own, if they are at hand, since those are where the model finds something."""
    if is_run(source):
        with suppress(UserError, Unreadable):
            split = own_split(workdir := Workdir(source), workdir.read(), {})
            return [load_image(split, n % len(split)) for n in range(_PICTURES)]
    return [load_image(shapes.source().splits["val"](), n) for n in range(_PICTURES)]


def _encoded(
    model: Trained, kind: str, canvas: Canvas, batch: int | None, about: dict[str, Any]
) -> tuple[bytes, Callable[..., Any]]:
    """The file, and what runs it from those very bytes."""
    if kind == "onnx":
        from mrfpn_jax.exporting import onnx

        contents = onnx.encoded(model, canvas.shape, batch, about)
        return contents, onnx.runner(contents)
    if kind == "stablehlo":
        from mrfpn_jax.exporting import stablehlo

        contents = stablehlo.encoded(model, canvas.shape, batch)
        return contents, stablehlo.runner(contents)
    contents = safetensors_file.encoded(model)
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "model.safetensors")).write_bytes(contents)
        again = safetensors_file.read_export(file)
    assert again
    again.config.model.neck.module = model.config.model.neck.module
    return contents, lambda images, sizes: _detected(again, images, sizes)


def _detected(model: Trained, images: np.ndarray, sizes: np.ndarray) -> dict[str, np.ndarray]:
    import jax

    from mrfpn_jax.prediction.program import Program

    program = Program(model, batch_size=1)
    # An accelerator would otherwise round its products.
    with jax.default_matmul_precision(None if program.devices.is_cpu else "highest"):
        found = [program([image], [size]) for image, size in zip(images, sizes, strict=True)]
    return jax.tree.map(lambda *rows: np.concatenate(rows), *found)._asdict()


def _checked(
    model: Trained,
    run: Callable[..., Any],
    pictures: list[np.ndarray],
    canvas: Canvas,
    batch: int | None,
) -> dict[str, Any]:
    """On the pictures and a blank one."""
    pictures = [*pictures, np.zeros((*canvas.frame, 3), np.uint8)]
    placed = [place_image(x, fit(x.shape, canvas.frame), canvas.shape) for x in pictures]
    images, sizes = map(np.stack, zip(*placed, strict=True))
    size = batch or len(images)
    batches = np.resize(np.arange(len(images)), (-(-len(images) // size), size))
    parts = [run(images[rows], sizes[rows]) for rows in batches]
    found = {
        name: np.concatenate([part[name] for part in parts])[: len(images)]
        for name, value in parts[0].items()
        if value is not None
    }
    return compare(Detections(**_detected(model, images, sizes)), Detections(**found))
