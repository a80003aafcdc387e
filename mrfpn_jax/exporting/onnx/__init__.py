"""ONNX, translated from StableHLO, which stays the same from one jax to the next."""

import json
import os
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper

import mrfpn_jax
from mrfpn_jax.exporting.onnx.graph import Graph, Value
from mrfpn_jax.exporting.onnx.translation import translate
from mrfpn_jax.exporting.stablehlo import with_weights_as_inputs
from mrfpn_jax.structures import Detections
from mrfpn_jax.trained.model import Trained

_OPSET, _IR_VERSION = 18, 8


def encoded(model: Trained, canvas: tuple[int, int], batch: int | None, about: Any) -> bytes:
    """With no `batch`, it takes any number of images, one after the other."""
    exported = with_weights_as_inputs(model, canvas, batch or 1)
    graph, count = Graph(), batch or "batch"
    given = [Value("images", (count, *canvas, 3), np.uint8), Value("sizes", (count, 2), np.int32)]
    names = jax.tree.unflatten(exported.out_tree, range(len(exported.out_avals)))

    def detect(graph: Graph, inputs: list[Value]) -> list[Value]:
        arguments = [*map(graph.constant, jax.tree.leaves(model.variables)), *inputs]
        used = [arguments[n] for n in exported.module_kept_var_idx]
        found = translate(exported.mlir_module(), graph, used)
        return [found[names[name]] for name in Detections._fields if name in names]

    if batch:
        outputs = detect(graph, given)
    else:
        body = Graph(graph)
        ones = [body.placeholder(x.shape[1:], x.dtype) for x in given]
        found = detect(body, [body.reshape(x, (1, *x.shape)) for x in ones])
        rows = [body.reshape(x, x.shape[1:]) for x in found]
        results = [((count, *x.shape), x.dtype) for x in rows]
        scanned = body.finished(ones, rows)
        outputs = graph.node("Scan", given, results, body=scanned, num_scan_inputs=len(given))
    ordered = [name for name in Detections._fields if name in names]
    proto = helper.make_model(
        graph.finished(given, outputs, ordered),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="mrfpn_jax",
        producer_version=mrfpn_jax.__version__,
    )
    helper.set_model_props(proto, {key: json.dumps(value) for key, value in about.items()})
    onnx.checker.check_model(contents := proto.SerializeToString())
    return contents


def runner(contents: bytes) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(images: np.ndarray, sizes: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(names, session.run(None, {"images": images, "sizes": sizes}), strict=True))

    return run
