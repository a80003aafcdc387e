"""Reductions, over whole axes and over windows."""

import math
from typing import Any

import numpy as np

from mrfpn_jax.exporting.onnx.attributes import array, integers, result_shape
from mrfpn_jax.exporting.onnx.graph import Graph, Value

_REDUCERS = {
    "add": "ReduceSum",
    "multiply": "ReduceProd",
    **dict.fromkeys(("maximum", "or"), "ReduceMax"),
    **dict.fromkeys(("minimum", "and"), "ReduceMin"),
}


def _body(op: Any) -> list[Any]:
    return [inner.operation for inner in op.regions[0].blocks[0].operations]


def _combiner(op: Any) -> str:
    return _body(op)[0].name.removeprefix("stablehlo.")


def reduce(graph: Graph, op: Any, x: Value, *others: Value) -> list[Value]:
    axes, shape = integers(op, "dimensions"), result_shape(op)
    if len(op.results) == 2 and "GT" in str(_body(op)[0]):  # this is how JAX spells argmax
        best = graph.op("ArgMax", [x], shape, np.int64, axis=axes[0], keepdims=0)
        return [graph.op("ReduceMax", [x, axes], shape, keepdims=0), graph.cast(best, np.int32)]
    if _combiner(op) not in _REDUCERS:
        raise NotImplementedError(f"a reduction by {_combiner(op)}")
    if not axes:
        return [x]
    dtype, kind = x.dtype, _REDUCERS[_combiner(op)]
    if kind == "ReduceSum" and axes == [1, 2] and len(x.shape) == 4 and x.planar:
        planes, count = graph.to_planar(x), graph.constant(math.prod(x.shape[1:3]), dtype)
        mean = graph.op("GlobalAveragePool", [planes], (*shape, 1, 1))
        return [graph.op("Mul", [graph.reshape(mean, shape), count], shape)]
    x = graph.cast(x, np.int32) if dtype.kind == "b" else x
    return [graph.cast(graph.op(kind, [x, axes], shape, keepdims=0), dtype)]


def reduce_window(graph: Graph, op: Any, x: Value, _: Value) -> Value:
    """A running sum, or the pooling of a map."""
    window, rank, shape = integers(op, "window_dimensions"), len(x.shape), result_shape(op)
    strides, combiner = integers(op, "window_strides", [1] * rank), _combiner(op)
    padding = array(op.attributes["padding"]) if "padding" in op.attributes else 0
    padding, axis = np.broadcast_to(padding, (rank, 2)), int(np.argmax(window))
    is_running = math.prod(window) == x.shape[axis] == padding[axis, 0] + 1 == padding.sum() + 1
    if combiner == "add" and is_running:
        return graph.op("CumSum", [x, axis], shape)
    if rank != 4 or window[0] * window[3] > 1 or combiner not in ("add", "maximum"):
        raise NotImplementedError("this kind of window")
    options = {
        "kernel_shape": window[1:3],
        "strides": strides[1:3],
        "pads": padding[1:3].T.ravel().tolist(),
    }
    planes, shape = [graph.to_planar(x)], tuple(shape[n] for n in (0, 3, 1, 2))
    if combiner == "maximum":
        return graph.from_planar(graph.op("MaxPool", planes, shape, **options))
    mean = graph.op("AveragePool", planes, shape, count_include_pad=1, **options)
    return graph.from_planar(
        graph.op("Mul", [mean, graph.constant(math.prod(window), x.dtype)], shape)
    )
