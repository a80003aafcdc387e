"""A StableHLO module to ONNX nodes, an operation at a time, with its loops and branches."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

from mrfpn_jax.exporting.onnx import elementwise, indexing, layout, products, reductions
from mrfpn_jax.exporting.onnx.attributes import array, dtype_of, integers, result_shape, shape_of
from mrfpn_jax.exporting.onnx.graph import Graph, Value

Scope = dict[Any, Value]
# These take their inputs as they are stored: see `Value`.
_BROADCASTING: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": layout.broadcast_in_dim,
    "compare": lambda graph, op, a, b: elementwise.compare(
        graph, stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value, a, b
    ),
    "constant": lambda graph, op: graph.constant(array(op.attributes["value"])),
    "convert": lambda graph, op, x: graph.cast(x, dtype_of(op.results[0])),
    "iota": layout.iota,
    "optimization_barrier": lambda _graph, _op, *inputs: list(inputs),
    "transpose": lambda graph, op, x: graph.transpose(x, integers(op, "permutation")),
}
_EXPANDING: dict[str, Callable[..., Any]] = {
    "concatenate": layout.concatenate,
    "convolution": products.convolution,
    "dot_general": products.dot_general,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "gather": indexing.gather,
    "pad": layout.pad,
    "reduce": reductions.reduce,
    "reduce_window": reductions.reduce_window,
    "reshape": lambda graph, op, x: graph.reshape(x, result_shape(op)),
    "reverse": layout.reverse,
    "scatter": indexing.scatter,
    "slice": layout.slice_,
    "top_k": layout.top_k,
}


def translate(text: str, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    """Raises NotImplementedError, with its name, for an operation that it does not know."""
    with make_ir_context():
        module: Any = ir.Module.parse(text)
        functions = {
            op.attributes["sym_name"].value: op for op in module.body.operations if op.regions
        }
        return _Translation(functions).whole(graph, functions["main"].regions[0], inputs, {})


class _Translation:
    def __init__(self, functions: dict[str, Any]) -> None:
        self._functions = functions

    def whole(
        self, graph: Graph, region: Any, inputs: Sequence[Value], outer: Scope
    ) -> list[Value]:
        """A region's results, at their full shapes."""
        return _expanded(graph, self._region(graph, region, inputs, outer), _returned(region))

    def _region(
        self, graph: Graph, region: Any, inputs: Sequence[Value], outer: Scope
    ) -> list[Value]:
        block = region.blocks[0]
        scope = outer | dict(zip(block.arguments, inputs, strict=True))
        for op in [view.operation for view in block.operations][:-1]:
            results = self._operation(graph, op, [scope[x] for x in op.operands], scope)
            scope.update(
                zip(op.results, results if isinstance(results, list) else [results], strict=True)
            )
        return [scope[x] for x in _returned(region)]

    def _operation(self, graph: Graph, op: Any, inputs: list[Value], scope: Scope) -> Any:
        name = op.name.rpartition(".")[2]
        if name == "composite" and op.attributes["name"].value == "chlo.top_k":
            name = "top_k"
        if name in ("call", "composite"):
            callee = op.attributes["callee" if name == "call" else "decomposition"].value
            return self._region(graph, self._functions[callee].regions[0], inputs, {})
        if name == "case":
            return self._case(graph, op, inputs[0], scope)
        if name == "while":
            return self._while(graph, op, inputs, scope)
        if name in elementwise.SUPPORTED:
            return elementwise.elementwise(graph, name, inputs)
        if name in _BROADCASTING:
            return _BROADCASTING[name](graph, op, *inputs)
        if name in _EXPANDING:
            return _EXPANDING[name](graph, op, *_expanded(graph, inputs, op.operands))
        raise NotImplementedError(op.name)

    def _case(self, graph: Graph, op: Any, index: Value, scope: Scope) -> list[Value]:
        if index.known is not None:
            return self._region(graph, op.regions[int(index.known)], [], scope)
        if len(op.regions) != 2:
            raise NotImplementedError("a choice among more than two branches")
        branches = {}
        for name, region in zip(("else_branch", "then_branch"), op.regions, strict=True):
            inner = Graph(graph)
            branches[name] = inner.finished([], self.whole(inner, region, [], scope))
        results = [(shape_of(x), dtype_of(x)) for x in op.results]
        return graph.node("If", [graph.cast(index, bool)], results, **branches)

    def _while(self, graph: Graph, op: Any, inputs: list[Value], scope: Scope) -> list[Value]:
        """What the loop passes on unchanged stays outside, so that weights remain constants."""
        (condition, step), body = op.regions, Graph(graph, repeats=True)
        pairs = zip(step.blocks[0].arguments, _returned(step), strict=True)
        carried = [n for n, (before, after) in enumerate(pairs) if before != after]

        def replaced(values: Sequence[Value]) -> list[Value]:
            changes = dict(zip(carried, values, strict=True))
            return [changes.get(n, x) for n, x in enumerate(inputs)]

        kinds = [(shape_of(op.results[n]), dtype_of(op.results[n])) for n in carried]
        own = [body.placeholder(*kind) for kind in [((), np.int64), ((), bool), *kinds]]
        after = self.whole(body, step, replaced(own[2:]), scope)
        after = [after[n] for n in carried]
        loop = body.finished(own, [*self.whole(body, condition, replaced(after), scope), *after])
        first = [graph.expand(inputs[n], kind[0]) for n, kind in zip(carried, kinds, strict=True)]
        go = self.whole(graph, condition, inputs, scope)
        return replaced(graph.node("Loop", [None, *go, *first], kinds, body=loop))


def _returned(region: Any) -> list[Any]:
    return list([*region.blocks[0].operations][-1].operands)


def _expanded(graph: Graph, values: Sequence[Value], like: Any) -> list[Value]:
    return [graph.expand(value, shape_of(x)) for value, x in zip(values, like, strict=True)]
