"""One description of every gather and scatter, in StableHLO's terms, whatever the op's dialect."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir
from msgspec import Struct
from msgspec.structs import replace

from shardwright.graph.nodes import axis, setting
from shardwright.graph.values import dims, ranked
from shardwright.ops.index_ranges import progression


class IndexDims(Struct, frozen=True):
    """How an operand, its indices and its slices line up.

    The slices are a gather's result, or a scatter's updates. A scatter's `update_window_dims`,
    `inserted_window_dims`, `input_batching_dims` and `scatter_dims_to_operand_dims` are
    `offset_dims`, `collapsed_dims`, `operand_batching_dims` and `start_index_map` here.
    """

    offset_dims: tuple[int, ...]
    """The dimensions of the slices that run along the operand."""
    collapsed_dims: tuple[int, ...]
    """The dimensions of the operand of which a slice has one element, and no dimension."""
    start_index_map: tuple[int, ...]
    """For each component of an index, the dimension of the operand that it addresses."""
    index_vector_dim: int
    """The dimension of the indices that holds the components; their rank, if there is none."""
    operand_batching_dims: tuple[int, ...] = ()
    indices_batching_dims: tuple[int, ...] = ()

    @property
    def batching(self) -> dict[int, int]:
        """Each batching dimension of the operand, with its dimension of the indices."""
        return dict(zip(self.operand_batching_dims, self.indices_batching_dims, strict=True))

    def slice_sources(self, indices_rank: int) -> list[tuple[int | None, int | None]]:
        """For each dimension of the slices: that of the operand, or else that of the indices."""
        without = {*self.collapsed_dims, *self.operand_batching_dims}
        window = (d for d in range(len(without) + len(self.offset_dims)) if d not in without)
        outer = [d for d in range(indices_rank) if d != self.index_vector_dim]
        return [
            (next(window), None) if d in self.offset_dims else (None, outer.pop(0))
            for d in range(len(outer) + len(self.offset_dims))
        ]

    def with_batching(self, ranges: Mapping[int, int]) -> IndexDims:
        """The same op once these components, ranges along those dimensions, are removed."""
        pairs = self.batching | {self.start_index_map[c]: along for c, along in ranges.items()}
        return replace(
            self,
            collapsed_dims=tuple(d for d in self.collapsed_dims if d not in pairs),
            start_index_map=tuple(d for d in self.start_index_map if d not in pairs),
            operand_batching_dims=tuple(sorted(pairs)),
            indices_batching_dims=tuple(pairs[d] for d in sorted(pairs)),
        )

    def without_batching(self) -> IndexDims:
        """The same op once a range along each of `indices_batching_dims` leads the components."""
        collapsed = tuple(sorted(self.collapsed_dims + self.operand_batching_dims))
        addressed = self.operand_batching_dims + self.start_index_map
        return IndexDims(self.offset_dims, collapsed, addressed, self.index_vector_dim)


def range_components(described: IndexDims, operand: ir.Value, indices: ir.Value) -> dict[int, int]:
    """The components that only spell out a batching dimension, each with that of the indices.

    Such a component is provably 0, 1, 2... along one dimension of the indices and constant along
    the others, and that dimension is as long as the one of the operand that the component
    addresses.
    """
    sizes, outer, vector = dims(operand), dims(indices), described.index_vector_dim
    if sizes is None or outer is None:
        return {}
    found: dict[int, int] = {}
    for component, addressed in enumerate(described.start_index_map):
        if addressed not in described.collapsed_dims:
            continue
        known = progression(indices, (vector, component) if vector < len(outer) else None)
        taken = {vector, *described.indices_batching_dims, *found.values()}
        # A range of one element runs along every dimension of size 1: only its own counts.
        for along in [addressed] if sizes[addressed] == 1 else range(len(outer)):
            fits = along < len(outer) and along not in taken and outer[along] == sizes[addressed]
            if fits and known is not None and known.counts_along(along, outer):
                found[component] = along
    return found


def onnx_index_dims(node: ir.Node) -> IndexDims | None:
    """The description of a standard gather or scatter, if its ranks and its index depth are known.

    GatherElements and ScatterElements have every dimension but `axis` as a batching dimension.
    There, unlike in StableHLO, the indices may be shorter than the operand.
    """
    if dims(node.inputs[0]) is None or (outer := dims(node.inputs[1])) is None:
        return None
    rank = len(ranked(node.inputs[0]))
    if node.op_type == "Gather":
        along = axis(node)
        offsets = (*range(along), *range(along + len(outer), rank + len(outer) - 1))
        return IndexDims(offsets, (along,), (along,), len(outer))
    if not node.op_type.endswith("ND"):
        along = axis(node)
        others = tuple(d for d in range(rank) if d != along)
        return IndexDims((), (along,), (along,), rank, others, others)
    batch, vector = tuple(range(setting(node, "batch_dims", 0))), len(outer) - 1
    if not outer or not isinstance(depth := outer[-1], int) or len(batch) + depth > rank:
        return None
    addressed = tuple(range(len(batch), len(batch) + depth))
    offsets = tuple(range(vector, vector + rank - len(batch) - depth))
    return IndexDims(offsets, addressed, addressed, vector, batch, batch)
