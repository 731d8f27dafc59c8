"""Composites, tuples, and the custom calls whose meaning is known."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.formats.stablehlo import dialects
from shardwright.formats.stablehlo.attributes import option
from shardwright.graph.builder import Builder
from shardwright.graph.nodes import all_nodes, bodies
from shardwright.rewriting.rule import rule
from shardwright.rules.stablehlo.to_onnx.arrays import rank, reshape
from shardwright.rules.stablehlo.to_onnx.emitter import Emitter, dtype_of, operands
from shardwright.rules.stablehlo.to_onnx.lengths import entries
from shardwright.rules.stablehlo.to_onnx.registry import LOWERINGS, defined_by, lowers, refuse
from shardwright.rules.stablehlo.to_onnx.sorting import top_k
from shardwright.rules.stablehlo.to_onnx.windows import Window, reduce_window

_MARKERS = (
    "Sharding",
    "LayoutConstraint",
    "annotate_device_placement",
    "xla.sdy.FuncResultSharding",
)
_ASSERTIONS = ("shape_assertion", "check.")
_CHLO_NAMES = {"topk": "top_k"}


def open_calls(model: ir.Model) -> None:
    """Turn what stands for a CHLO op into that op, and any other composite into a call."""
    for node in all_nodes(model):
        if node.domain != dialects.STABLEHLO or node.op_type not in ("composite", "custom_call"):
            continue
        is_composite = node.op_type == "composite"
        dialect, _, name = option(node, "name" if is_composite else "call_target_name").partition(
            "."
        )
        name = _CHLO_NAMES.get(name, name)
        lowering = LOWERINGS.get(f"chlo.{name}") if dialect in ("chlo", "mhlo") else None
        given = option(node, "composite_attributes" if is_composite else "mhlo.attributes", {})
        if lowering and (lowering.is_elementwise(node) or name == "top_k"):
            if given.get("largest", True):
                _become(node, dialects.CHLO, name, {"k": given["k"]} if "k" in given else {})
        elif is_composite:
            _become(node, dialects.CALLS, option(node, "decomposition"), {})
        elif (dialect, name) == ("stablehlo", "dynamic_reduce_window"):
            _attach_reducer(model, node)


def _become(node: ir.Node, domain: str, op_type: str, attributes: dict[str, int]) -> None:
    node.domain, node.op_type = domain, op_type
    node.attributes.clear()
    for name, value in attributes.items():
        node.attributes.add(dialects.attribute(name, value))


def _attach_reducer(model: ir.Model, node: ir.Node) -> None:
    (name,) = option(node, "called_computations")
    reducer = model.functions[dialects.CALLS, name, ""].graph.clone()
    node.attributes.add(dialects.attribute(dialects.REGIONS, [reducer]))


@rule("get_tuple_element", domain=dialects.STABLEHLO)
def open_tuple(node: ir.Node, op: Builder) -> ir.Value | None:
    """An element of a tuple that the program has just made is that element."""
    made = defined_by(operands(node)[0], "tuple")
    return operands(made)[int(option(node, "index"))] if made else None


@lowers("custom_call")
def custom_call(node: ir.Node, op: Emitter, *xs: ir.Value) -> Sequence[ir.Value]:
    """JAX's encodings of CHLO ops and of dynamic `reduce_window` and `top_k` become those ops.
    Placement markers and assertions are dropped. Any other is refused by name"""
    target = option(node, "call_target_name")
    if target in _MARKERS:
        return xs
    if target.startswith(_ASSERTIONS) and not node.outputs:
        return []
    if target == "stablehlo.dynamic_top_k":
        return top_k(op, xs[0], entries(op, xs[1])[0], dtype_of(node.outputs[1]))
    if target == "stablehlo.dynamic_reduce_window":
        sizes, strides, base_dilations, dilations = (entries(op, x) for x in xs[-5:-1])
        edges = entries(op, reshape(op, xs[-1], [2 * rank(xs[0])]))
        columns = sizes, edges[::2], edges[1::2], strides, dilations, base_dilations
        return reduce_window(op, bodies(node)[0], xs[:-5], list(map(Window, *columns)))
    refuse(
        node, f"calls {target!r}, whose meaning is not known. Write it with StableHLO's own ops."
    )
