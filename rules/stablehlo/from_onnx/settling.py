"""Making a model static: its sizes numbers, and its shape arithmetic constants."""

from __future__ import annotations

import onnx_ir as ir

from shardwright.dimensions import DimSizes, check_dims, ends
from shardwright.errors import ShardwrightError
from shardwright.graph.builder import Builder
from shardwright.graph.nodes import bodies, is_random
from shardwright.graph.shapes.inference import infer_shapes
from shardwright.graph.values import SMALL, constant, dims, nbytes, sharding_of
from shardwright.rewriting.driver import apply_rules
from shardwright.rewriting.rule import ANY_OP, Replacement, rule
from shardwright.rules.opsets import convert_opset
from shardwright.rules.opsets.definitions import expand_definition
from shardwright.rules.simplify.evaluation import evaluate
from shardwright.rules.simplify.folding import take_known_branch
from shardwright.rules.sizes import change_dims
from shardwright.rules.stablehlo.from_onnx.registry import RAISINGS, is_static, type_problem
from shardwright.sharding import sizes as sz

_OLDEST_OPSET = 13
"""The rules know each op as it is from this opset on."""
_BODY_OPSET = 18
"""The standard wrote the bodies of most older ops for this one."""


def fix_sizes(model: ir.Model, sizes: DimSizes) -> list[str]:
    """Give the inputs those of the sizes that they have. Return the symbols that remain."""
    names = (sz.symbol_name(size) for value in model.graph.inputs for size in dims(value) or ())
    symbols = list(dict.fromkeys(filter(None, names)))
    given = {name: sizes[name] for name in symbols if name in sizes}
    check_dims(given, symbols)
    for name, (low, high) in zip(given, map(ends, given.values()), strict=True):
        if low != high:
            raise ShardwrightError(
                f"StableHLO is written at one size, but --dim gives {name!r} a range. "
                f"Give one, such as --dim {name}={high}."
            )
    if given:
        change_dims(model, {name: ends(size)[0] for name, size in given.items()}, {})
    return [name for name in symbols if name not in given]


def settle(model: ir.Model) -> None:
    """Fold what sizes follow from, and expand the ops that only the standard's bodies define."""
    version = model.opset_imports.get("", _BODY_OPSET)
    if version < _OLDEST_OPSET:
        convert_opset(model, _OLDEST_OPSET)
        infer_shapes(model)
    while counts := apply_rules(model, [fold_small, take_known_branch, expand]):
        if counts[expand.name]:
            convert_opset(model, max(version, _BODY_OPSET))  # A body has an opset of its own.
        infer_shapes(model)


@rule(ANY_OP)
def fold_small(node: ir.Node, op: Builder) -> Replacement:
    """A small result that is the same on every call becomes a constant, which a rule can read."""
    if not node.inputs or not node.outputs:
        return None
    result, operands = node.outputs[0], [x for x in node.inputs if x is not None]
    if len(node.outputs) == 1 and (array := constant(result)) is not None:
        return op.constant(array, dtype=result.dtype)
    if node.op_type == "Shape" and dims(result) == (0,):
        return op.constant([], dtype=result.dtype)
    if not all(is_static(value) and nbytes(value) <= SMALL for value in node.outputs):
        return None
    if any(constant(x) is None or _is_split(x) for x in operands):
        return None
    if bodies(node) or is_random(node):
        return None
    known = [constant(x) for x in node.inputs]
    if (arrays := evaluate(node, [None if x is None else ir.Tensor(x) for x in known])) is None:
        return None
    return [None if x is None else op.constant(ir.Tensor(x)) for x in arrays]


def _is_split(value: ir.Value) -> bool:
    sharding = sharding_of(value)
    return sharding is not None and not sharding.is_whole


@rule(ANY_OP)
def expand(node: ir.Node, op: Builder) -> Replacement:
    """An op with no rule of its own becomes the body by which the standard defines it."""
    if node.op_type in RAISINGS:
        return None
    if not all(is_static(x) and not type_problem(x) for x in node.inputs if x is not None):
        return None
    return expand_definition(node, op)
