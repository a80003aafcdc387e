"""The types and attributes of StableHLO's operations, as NumPy's."""

from typing import Any

import numpy as np
from jax.extend.mlir import ir

_DTYPES = {
    "i1": "bool",
    "f32": "float32",
    "ui8": "uint8",
    "i32": "int32",
    "i64": "int64",
    "ui32": "uint32",
}


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(ir.RankedTensorType(value.type).shape)


def dtype_of(value: Any) -> np.dtype:
    if (name := str(ir.RankedTensorType(value.type).element_type)) not in _DTYPES:
        raise NotImplementedError(f"the type {name}")
    return np.dtype(_DTYPES[name])


def result_shape(op: Any) -> tuple[int, ...]:
    return shape_of(op.results[0])


def integers(op: Any, name: str, default: list[int] | None = None) -> list[int]:
    if default is not None and name not in op.attributes:
        return default
    return list(ir.DenseI64ArrayAttr(op.attributes[name]))


def array(attribute: Any) -> np.ndarray:
    """One that repeats a single value has every axis of length 1."""
    dense: Any = ir.DenseElementsAttr(attribute)
    shape = shape_of(attribute)
    if dense.is_splat:
        return np.full((1,) * len(shape), dense.get_splat_value().value).astype(dtype_of(attribute))
    if dtype_of(attribute).kind == "b":
        dense = ir.DenseIntElementsAttr(attribute)
        return np.array([dense[n] for n in range(len(dense))], np.bool_).reshape(shape)
    return np.array(dense).reshape(shape)
