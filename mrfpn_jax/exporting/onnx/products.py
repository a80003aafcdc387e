"""Convolutions and matrix products."""

import math
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from mrfpn_jax.exporting.onnx.attributes import array, integers, result_shape
from mrfpn_jax.exporting.onnx.graph import Graph, Value


def convolution(graph: Graph, op: Any, x: Value, kernel: Value) -> Value:
    axes = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    source = [
        axes.input_batch_dimension,
        *axes.input_spatial_dimensions,
        axes.input_feature_dimension,
    ]
    target = [
        axes.output_batch_dimension,
        *axes.output_spatial_dimensions,
        axes.output_feature_dimension,
    ]
    if len(source) != 4 or set(integers(op, "lhs_dilation", [1])) != {1}:
        raise NotImplementedError("a transposed convolution, or one that is not 2-D")
    features = [axes.kernel_output_feature_dimension, axes.kernel_input_feature_dimension]
    padding = (
        array(op.attributes["padding"]) if "padding" in op.attributes else np.zeros((2, 2), int)
    )
    batch, height, width, channels = (result_shape(op)[n] for n in target)
    planes = graph.op(
        "Conv",
        [
            graph.to_planar(x if source == sorted(source) else graph.transpose(x, source)),
            graph.transpose(kernel, [*features, *axes.kernel_spatial_dimensions]),
        ],
        (batch, channels, height, width),
        strides=integers(op, "window_strides", [1, 1]),
        dilations=integers(op, "rhs_dilation", [1, 1]),
        pads=np.broadcast_to(padding, (2, 2)).T.ravel().tolist(),
        group=op.attributes["feature_group_count"].value,
    )
    result = graph.from_planar(planes)
    return (
        result if target == sorted(target) else graph.transpose(result, np.argsort(target).tolist())
    )


def dot_general(graph: Graph, op: Any, a: Value, b: Value) -> Value:
    axes = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])

    def as_matrices(x: Value, batch: list[int], summed: list[int], is_left: bool) -> Value:
        free = [n for n in range(len(x.shape)) if n not in batch + summed]
        groups = [batch, free, summed] if is_left else [batch, summed, free]
        order = [n for group in groups for n in group]
        x = x if order == sorted(order) else graph.transpose(x, order)
        sides = dict(zip(order, x.shape, strict=True))
        return graph.reshape(x, [math.prod(sides[n] for n in group) for group in groups])

    a = as_matrices(a, axes.lhs_batching_dimensions, axes.lhs_contracting_dimensions, True)
    b = as_matrices(b, axes.rhs_batching_dimensions, axes.rhs_contracting_dimensions, False)
    (batch, rows, _), outputs = a.shape, b.shape[2]
    if batch == 1 and a.planar:  # a 1x1 convolution, which keeps the map in its layout
        kernel = graph.reshape(graph.transpose(b, (2, 1, 0)), (outputs, b.shape[1], 1, 1))
        shape = (a.planar.shape[0], outputs, *a.planar.shape[2:])
        result = graph.from_planar(graph.op("Conv", [a.planar, kernel], shape))
    else:
        b = graph.reshape(b, b.shape[1:]) if batch == 1 else b
        result = graph.op("MatMul", [a, b], (batch, rows, outputs))
    return graph.reshape(result, result_shape(op))
