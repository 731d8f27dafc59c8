"""Lowering a StableHLO model to standard ONNX: the order of the steps."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.formats.soundness import check_structure
from shardwright.formats.stablehlo import dialects
from shardwright.graph import editing
from shardwright.graph.builder import Builder
from shardwright.graph.nodes import model_values, stamp_versions
from shardwright.graph.origins import nested_nodes
from shardwright.graph.shapes.inference import infer_node, infer_shapes
from shardwright.graph.values import (
    SMALL,
    Dim,
    drop_implied_sharding,
    mesh_of,
    ranked,
    stored,
)
from shardwright.rewriting.driver import Rewriter, apply_rules
from shardwright.rewriting.rule import ANY_OP, Rule
from shardwright.rules.inlining import inline
from shardwright.rules.stablehlo.to_onnx import (  # noqa: F401  # they register their lowerings
    arithmetic,
    bits,
    calls,
    chlo,
    contractions,
    control,
    functions,
    fusions,
    gathers,
    images,
    layout,
    linear_algebra,
    nans,
    randomness,
    reductions,
    scatters,
    sorting,
    windows,
)
from shardwright.rules.stablehlo.to_onnx.emitter import Emitter, operands
from shardwright.rules.stablehlo.to_onnx.registry import lower_node, unsupported_type
from shardwright.sharding import sizes as sz

_TYPE_OPSETS: dict[ir.DataType | None, int] = {
    ir.DataType.FLOAT4E2M1: 23,
    ir.DataType.FLOAT8E8M0: 24,
    ir.DataType.INT2: 25,
    ir.DataType.UINT2: 25,
}


def lower(model: ir.Model) -> None:
    """Replace every op of a StableHLO model by standard ONNX ops, in place."""
    graph = model.graph
    _drop_implied_shardings(model)
    calls.open_calls(model)
    check_structure(model, "the program")
    inline(model)
    apply_rules(model, [calls.open_tuple])
    editing.remove_dead_code(graph)
    _free_input_sizes(graph)
    infer_shapes(model)
    rewriter = Rewriter(model)
    try:
        rewriter.apply(_lowering_rules(model))
    except ShardwrightError as error:
        # A refusal speaks for itself, without the name of the rule that made it.
        raise error.__cause__ if isinstance(error.__cause__, ShardwrightError) else error from None
    for value in (*graph.inputs, *graph.outputs):
        if problem := unsupported_type(value):
            raise ShardwrightError(f"cannot convert to ONNX: {value.name!r} {problem}")
    editing.remove_dead_code(graph)
    rewriter.apply([*fusions.RULES, *images.RULES])
    rewriter.apply(nans.RULES)
    _finish(model)


def _drop_implied_shardings(model: ir.Model) -> None:
    """They say nothing new, and would keep the ops around them from being fused."""
    for value in model_values(model) if mesh_of(model) else ():
        drop_implied_sharding(value)


def _free_input_sizes(graph: ir.Graph) -> None:
    """A size such as `2*batch` becomes a symbol of that name: ONNX cannot constrain its inputs."""
    for value in graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape([d.value if isinstance(d, Dim) else d for d in value.shape])


def _lowering_rules(model: ir.Model) -> list[Rule]:
    graph = model.graph
    sources = {
        size: (value, axis)
        for value in reversed(graph.inputs)
        if value.dtype is not None and value.shape is not None
        for axis, size in enumerate(ranked(value))
        if sz.symbol_name(size)
    }

    def rewrite(node: ir.Node, builder: Builder) -> list[ir.Value] | None:
        if node.graph is not graph:
            return None  # A region is lowered with the op that holds it.
        op = Emitter(builder)
        op.sources.update(sources)
        results = lower_node(node, op, operands(node))
        for old, new in zip(node.outputs, results, strict=True):
            old.shape = new.shape  # It knows the dynamic sizes by name.
        return results

    def realias(node: ir.Node, builder: Builder) -> None:
        if node.graph is graph:
            infer_node(node)

    domains = sorted({node.domain for node in graph} - {""})
    return [
        Rule("lower-alias", "", "", ("Identity",), realias),
        *(Rule(f"lower-{domain}", "", domain, (ANY_OP,), rewrite) for domain in domains),
    ]


def _finish(model: ir.Model) -> None:
    """Make initializers of the large constants, and leave nothing of MLIR behind."""
    graph = model.graph
    weights: dict[int, ir.Value] = {}
    for node in list(nested_nodes(graph)):
        value = node.outputs[0]
        tensor = stored(value)
        if tensor is None or tensor.nbytes <= SMALL or value.is_graph_output():
            continue
        if id(tensor) not in weights:
            weight = ir.Value(
                name=value.name, type=value.type, shape=value.shape, const_value=tensor
            )
            weight.meta.update(value.meta)
            weights[id(tensor)] = weight
            graph.register_initializer(weight)
        value.replace_all_uses_with(weights[id(tensor)])
        editing.remove(node)
    for key in (dialects.ATTRIBUTES, dialects.RESULT_ATTRIBUTES, dialects.MODULE_ATTRIBUTES):
        graph.meta.pop(key, None)
    graph.meta.pop(dialects.DECLARATIONS, None)
    dtypes = {value.dtype for value in model_values(model)}
    needs = [node.version or 0 for node in nested_nodes(graph)]
    opset = max(dialects.OPSET, *needs, *(_TYPE_OPSETS.get(dtype, 0) for dtype in dtypes))
    model.opset_imports.clear()
    model.opset_imports[""] = opset
    model.functions.clear()
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    stamp_versions(model)
