"""Operations on each element alone. They broadcast, so nothing is expanded for them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mrfpn_jax.exporting.onnx.graph import Graph, Value

# Each ONNX operator, with what folds it.
_FOLDS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "Equal": np.equal,
    "Exp": np.exp,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mod": np.fmod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "Where": np.where,
    "Xor": np.logical_xor,
}
_COMPARISONS = {
    "EQ": "Equal",
    "GT": "Greater",
    "GE": "GreaterOrEqual",
    "LT": "Less",
    "LE": "LessOrEqual",
}
# StableHLO's names, where they are not ONNX's in lower case.
_NAMES = {name.lower(): name for name in _FOLDS} | {
    "divide": "Div",
    "exponential": "Exp",
    "logistic": "Sigmoid",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "negate": "Neg",
    "power": "Pow",
    "remainder": "Mod",
    "select": "Where",
    "subtract": "Sub",
}
SUPPORTED = {*_NAMES, "rsqrt", "square", "clamp"}


def apply(graph: Graph, kind: str, *inputs: Value) -> Value:
    dtype = np.dtype(bool) if kind in _COMPARISONS.values() else inputs[-1].dtype
    if all(x.known is not None for x in inputs):
        with np.errstate(all="ignore"):
            return graph.constant(_FOLDS[kind](*(x.known for x in inputs)), dtype)
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    options = {"fmod": 1} if kind == "Mod" else {}
    if len(shape) == 4 and any(x.planar and x.shape == shape for x in inputs):
        planes = [graph.to_planar(x) if x.shape else x for x in inputs]
        shape = tuple(shape[n] for n in (0, 3, 1, 2))
        return graph.from_planar(graph.op(kind, planes, shape, dtype, **options))
    return graph.op(kind, inputs, shape, dtype, **options)


def elementwise(graph: Graph, name: str, inputs: list[Value]) -> Value:
    first, last = inputs[0], inputs[-1]
    if name == "rsqrt":
        return apply(graph, "Reciprocal", apply(graph, "Sqrt", first))
    if name == "square":
        return apply(graph, "Mul", first, first)
    if name == "clamp":
        return apply(graph, "Min", apply(graph, "Max", inputs[1], first), last)
    if name == "select" and first.ordering:  # Where is many times as slow as Min and Max
        chosen, (low, high) = (inputs[1].name, last.name), (x.name for x in first.ordering)
        if low and high and chosen in ((low, high), (high, low)):
            return apply(graph, "Min" if chosen == (low, high) else "Max", *first.ordering)
    if name == "select" and last.dtype == bool:  # ONNX Runtime's Where takes no bool
        numbers = (graph.cast(x, np.int32) for x in inputs[1:])
        return graph.cast(apply(graph, "Where", first, *numbers), bool)
    # These two spellings let ONNX Runtime fold a norm and its activation into the convolution.
    if last.known is not None and last.dtype.kind == "f":
        if name == "subtract":
            return apply(graph, "Add", first, apply(graph, "Neg", last))
        if name == "maximum" and last.known.size == 1 and not last.known.any() and first.shape:
            return apply(graph, "Relu", first)
    return apply(graph, _NAMES[name], *inputs)


def compare(graph: Graph, direction: str, a: Value, b: Value) -> Value:
    if direction == "NE":
        return apply(graph, "Not", apply(graph, "Equal", a, b))
    result = apply(graph, _COMPARISONS[direction], a, b)
    return replace(result, ordering={"LT": (a, b), "GT": (b, a)}.get(direction))
