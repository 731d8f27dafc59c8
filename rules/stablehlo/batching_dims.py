"""Batching dimensions of StableHLO's gather and scatter, from ranges among the indices and back."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.formats.stablehlo import dialects
from shardwright.formats.stablehlo.dialects import STABLEHLO
from shardwright.graph.builder import Builder, copy_attribute
from shardwright.graph.values import dims, ranked
from shardwright.ops.index_dims import IndexDims, range_components
from shardwright.rewriting.rule import Replacement, decline, rule
from shardwright.rules.stablehlo import index_ranges  # noqa: F401  # it registers its ops
from shardwright.rules.stablehlo.making import broadcast, iota, like, maker, setting

# The attribute that describes each op, and its fields in the order of those of IndexDims.
_FIELDS = {
    "gather": (
        "dimension_numbers",
        *("offset_dims", "collapsed_slice_dims", "start_index_map", "index_vector_dim"),
        *("operand_batching_dims", "start_indices_batching_dims"),
    ),
    "scatter": (
        "scatter_dimension_numbers",
        *("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"),
        *("index_vector_dim", "input_batching_dims", "scatter_indices_batching_dims"),
    ),
}
_FIELDS["dynamic_gather"] = _FIELDS["gather"]
_BINDING_NAMES = {"scatter_dims_to_operand_dims": "scattered_dims_to_operand_dims"}


def index_dims(node: ir.Node) -> IndexDims:
    """The description of a gather or a scatter."""
    key, *fields = _FIELDS[node.op_type]
    numbers = setting(node, key)
    offsets, collapsed, addressed, vector, *batching = (
        getattr(numbers, _BINDING_NAMES.get(field, field)) for field in fields
    )
    return IndexDims(
        tuple(offsets), tuple(collapsed), tuple(addressed), vector, *map(tuple, batching)
    )


def _operands(node: ir.Node) -> tuple[ir.Value, ir.Value]:
    """The (first) operand, and the indices. A scatter has an operand for each of its results."""
    operands = [value for value in node.inputs if value is not None]
    return operands[0], operands[len(node.outputs)]


def _rebuilt(node: ir.Node, op: Builder, indices: ir.Value, new: IndexDims) -> Sequence[ir.Value]:
    key, *fields = _FIELDS[node.op_type]
    numbers = (
        *(list(new.offset_dims), list(new.collapsed_dims), list(new.start_index_map)),
        *(new.index_vector_dim, list(new.operand_batching_dims), list(new.indices_batching_dims)),
    )
    entries = ", ".join(f"{f} = {n}" for f, n in zip(fields, numbers, strict=True) if n != [])
    attributes = {name: copy_attribute(a) for name, a in node.attributes.items()}
    attributes[key] = dialects.attribute(
        key, f"#stablehlo.{node.op_type.split('_')[-1]}<{entries}>"
    )
    # The order of the index vectors changes with their components.
    attributes.pop("indices_are_sorted", None)
    operands = list(node.inputs)
    operands[len(node.outputs)] = indices
    made = op.add(STABLEHLO, node.op_type, operands, list(attributes.values()), len(node.outputs))
    for value, old in zip(made.outputs, node.outputs, strict=True):
        value.type, value.shape = old.type, old.shape
    return made.outputs


def _joined(op: Builder, pieces: Sequence[ir.Value], along: int) -> ir.Value:
    if len(pieces) == 1:
        return pieces[0]
    sizes = list(ranked(pieces[0]))
    sizes[along] = sum(ranked(piece)[along] for piece in pieces)
    return like(op, "concatenate", pieces, pieces[0], sizes, dimension=along)


def _component(op: Builder, indices: ir.Value, along: int, index: int) -> ir.Value | None:
    """One component of each index, from where it was made if that can be done."""
    sizes = list(ranked(indices))
    if sizes[along] == 1:
        return indices
    joint = maker(indices, "concatenate")
    if joint and setting(joint, "dimension") == along:
        position = index
        for piece in filter(None, joint.inputs):
            if not isinstance(length := ranked(piece)[along], int):
                break
            if position < length:
                return _component(op, piece, along, position)
            position -= length
    if not all(isinstance(size, int) for size in sizes):
        return None
    starts = [index if d == along else 0 for d in range(len(sizes))]
    limits = [index + 1 if d == along else size for d, size in enumerate(sizes)]
    sizes[along] = 1
    bounds = {"start_indices": starts, "limit_indices": limits, "strides": [1] * len(sizes)}
    return like(op, "slice", [indices], indices, sizes, **bounds)


@rule(*_FIELDS, domain=STABLEHLO)
def remove_iotas(node: ir.Node, op: Builder) -> Replacement:
    """Components that count along one dimension of the indices become batching dimensions."""
    described, (operand, indices) = index_dims(node), _operands(node)
    count, vector = len(described.start_index_map), described.index_vector_dim
    # An index keeps at least one component.
    ranges = dict(list(range_components(described, operand, indices).items())[: count - 1])
    if not ranges:
        return decline("no component of its indices is provably a range along a whole dimension")
    kept = [_component(op, indices, vector, c) for c in range(count) if c not in ranges]
    if None in kept:
        return decline("its indices have a dynamic size, and are not made by a concatenate")
    rest = _joined(op, list(filter(None, kept)), vector)
    return _rebuilt(node, op, rest, described.with_batching(ranges))


@rule(*_FIELDS, domain=STABLEHLO)
def spell_out_iotas(node: ir.Node, op: Builder) -> Replacement:
    """Each batching dimension becomes an iota in front of the other components."""
    described, (_, indices) = index_dims(node), _operands(node)
    if not described.batching:
        return None
    if (sizes := dims(indices)) is None or indices.dtype is None:
        return decline("the rank of its indices is not known")
    vector, source = described.index_vector_dim, indices
    column = [1 if d == vector else d_size for d, d_size in enumerate(sizes)]
    room = 2 ** (indices.dtype.bitwidth - indices.dtype.is_signed())
    lengths = [sizes[d] for d in described.indices_batching_dims]
    if room < 2**31 and not all(isinstance(n, int) and n <= room for n in lengths):
        (indices,) = dialects.build(
            op, "stablehlo.convert", [indices], [(ir.DataType.INT32, sizes)]
        )
    if vector == len(sizes):
        column.append(1)
        indices = broadcast(
            op, indices, range(vector), column, [(source, d) for d in range(vector)]
        )
    origins = [(source, d) for d in range(len(sizes))]
    ranges = [iota(op, indices, column, d, origins) for d in described.indices_batching_dims]
    pieces = [*ranges, indices] if described.start_index_map else ranges
    return _rebuilt(node, op, _joined(op, pieces, vector), described.without_batching())
