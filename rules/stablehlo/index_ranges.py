"""What StableHLO's ops add to the proof that integers are a range."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from shardwright.formats.stablehlo.dialects import SDY, STABLEHLO
from shardwright.graph.shapes.sizes import needed
from shardwright.ops import index_ranges as ranges
from shardwright.ops.index_ranges import Pin, Progression, Proof, Unproved, progresses
from shardwright.rules.stablehlo.making import setting
from shardwright.sharding import sizes as sz

progresses("convert", domain=STABLEHLO)(ranges.repeated)
progresses("sharding_constraint", "reshard", domain=SDY)(ranges.repeated)
progresses("reshape", domain=STABLEHLO)(ranges.reshaped)
progresses("add", domain=STABLEHLO)(ranges.added)
progresses("multiply", domain=STABLEHLO)(ranges.multiplied)


@progresses("constant", domain=STABLEHLO)
@progresses("constant", domain=SDY)
def _stored(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    attribute = node.attributes["value"]
    if attribute.type != ir.AttributeType.TENSOR or attribute.value.nbytes > ranges.MOST_BYTES:
        raise Unproved
    return ranges.fitted(np.asarray(attribute.value.numpy()), pin)


@progresses("iota", "dynamic_iota", domain=STABLEHLO)
def _counted(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    rank = len(needed(node.outputs[0]))
    return ranges.counting(0, 1, setting(node, "iota_dimension"), rank, pin)


@progresses("broadcast_in_dim", "dynamic_broadcast_in_dim", domain=STABLEHLO)
def _broadcast(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    target, placed = needed(node.outputs[0]), setting(node, "broadcast_dimensions", [])
    sources = [placed.index(d) if d in placed else None for d in range(len(target))]
    return proof.moved(node.inputs[0], sources, target, pin)


@progresses("transpose", domain=STABLEHLO)
def _transposed(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    return proof.moved(node.inputs[0], setting(node, "permutation"), needed(node.outputs[0]), pin)


@progresses("concatenate", domain=STABLEHLO)
def _joined(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    if len(node.inputs) == 1:
        return proof.of(node.inputs[0], pin)
    return proof.joined(node, setting(node, "dimension"), pin)


def _is_false(node: ir.Node) -> bool:
    """Whether a node makes only False: JAX compares NumPy's indices while it traces."""
    if node.op_type == "broadcast_in_dim" and (inner := node.inputs[0]) is not None:
        return (source := inner.producer()) is not None and _is_false(source)
    given = node.attributes.get("value") if node.op_type.lower() == "constant" else None
    return (
        given is not None
        and given.type == ir.AttributeType.TENSOR
        and not given.value.numpy().any()
    )


@progresses("select", domain=STABLEHLO)
def _wrapped(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    """`select(i < 0, i + n, i)`, with which JAX allows for negative indices."""
    test = node.inputs[0].producer() if node.inputs[0] else None
    if test is not None and _is_false(test):
        return proof.of(node.inputs[2], pin)
    if test is None or (test.domain, test.op_type) != (STABLEHLO, "compare"):
        raise Unproved
    if setting(test, "comparison_direction") != "LT":
        raise Unproved
    sizes = needed(test.outputs[0])
    a, b = (proof.of(value, pin if sizes else None) for value in test.inputs)
    if not sz.at_most(b.bounds(sizes)[1], a.bounds(sizes)[0]):
        raise Unproved
    return proof.of(node.inputs[2], pin)
