"""Times a trained run in use: one image, a folder, and its ONNX export."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import psutil

import mrfpn_jax
from mrfpn_jax.commands.predict import predict
from mrfpn_jax.data.augment import fit, place_image
from mrfpn_jax.data.canvases import canvases
from mrfpn_jax.exporting.onnx import runner
from mrfpn_jax.prediction.inputs import files
from mrfpn_jax.prediction.outputs import Drawings
from mrfpn_jax.prediction.program import Program
from mrfpn_jax.trained.opening import open_for_use

_ROUNDS, _IMAGES, _PARTS = 5, 100, 5


def _seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("pictures", help="a folder")
    parser.add_argument("--size", default="512")
    parser.add_argument("--long", type=int, default=5000, help="images for the memory's trend")
    args = parser.parse_args()
    size, pictures = {"data.image_size": args.size}, files([args.pictures])
    names = [str(picture.file) for picture in pictures]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "mrfpn_jax.main", "predict", f"--workdir={args.run}"]
        command += [names[0], f"--output={folder}/one", f"--config.data.image_size={args.size}"]
        starts = [
            _seconds(lambda: subprocess.run(command, check=True, capture_output=True))
            for _ in range(1 + _ROUNDS)
        ]
        print(f"One image: {starts[0]:.1f} s at first, then {statistics.median(starts[1:]):.1f} s")

        detector = mrfpn_jax.load(args.run, overrides=size)
        program = Program(open_for_use(args.run, "last", size, None))
        canvas, pixels = canvases(detector.config.data.image_size)[0], pictures[0].pixels()
        image, shown = place_image(pixels, fit(pixels.shape, canvas.frame), canvas.shape)
        mrfpn_jax.export(args.run, Path(folder, "model.onnx"), overrides=size)
        session = runner(Path(folder, "model.onnx").read_bytes())

        def bare() -> None:
            with program.devices.reusing_memory():
                for _ in range(_IMAGES):
                    jax.block_until_ready(program([image], [shown]))

        def over(chosen: list[str], draw: bool) -> None:
            predict(lambda: detector, chosen, f"{folder}/many", None, None, draw)

        ways: dict[str, Callable[[], Any]] = {
            "the bare model": bare,
            "a folder, drawn": lambda: over(names[:_IMAGES], True),
            "a folder, JSON only": lambda: over(names[:_IMAGES], False),
            "ONNX Runtime": lambda: [session(image[None], shown[None]) for _ in range(_IMAGES)],
        }
        rounds = [list(map(_seconds, ways.values())) for _ in range(1 + _ROUNDS)][1:]
        for name, seconds in zip(ways, np.transpose(rounds), strict=True):
            share = np.median(np.transpose(rounds)[0] / seconds)
            print(f"{name}: {1000 * np.median(seconds) / _IMAGES:.1f} ms an image, {share:.0%}")

        resident, process, add = list[int](), psutil.Process(), Drawings.add

        def sampled(*arguments: Any) -> None:
            resident.append(process.memory_info().rss)
            add(*arguments)

        with mock.patch.object(Drawings, "add", sampled):
            over(names[: args.long], True)
    medians = (f"{np.median(part) / 1e6:.0f}" for part in np.array_split(resident, _PARTS))
    print(f"Resident MB in each fifth of {len(resident):,} images: {' '.join(medians)}")


if __name__ == "__main__":
    main()
