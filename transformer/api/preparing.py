"""The steps that come before any decision on how to split."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from shardwright.api.models import ModelLike, load_as_onnx
from shardwright.dimensions import DimSizes, check_dims, ends
from shardwright.formats.annotations.fitting import fit_to_shapes
from shardwright.graph.liveness import needed_nodes
from shardwright.graph.shapes.inference import infer_shapes
from shardwright.graph.values import DEFAULT_SIZE, dims
from shardwright.ops.factors import FactorRule
from shardwright.ops.registry import factor_rule
from shardwright.rules.inlining import inline
from shardwright.sharding.sizes import symbols

_OLDEST_OPSET = 11
"""Local forms need Range, Where, and a Slice with computed bounds."""


@dataclass
class Prepared:
    """A model of our own, in standard ONNX without functions, with its shapes inferred."""

    model: ir.Model
    sizes: dict[str, int]
    """What each symbol counts as in costs."""
    interface: dict[ir.Value, ir.Shape | None]
    """The source's inputs with their shapes, those that have become weights included."""

    def restore_interface(self) -> None:
        """Make inputs again of those that have defaults."""
        inputs = self.model.graph.inputs
        if len(inputs) < len(self.interface):
            inputs.clear()
            inputs.extend(self.interface)
            for value, shape in self.interface.items():
                value.shape = shape
            infer_shapes(self.model)

    @cached_property
    def rules(self) -> dict[ir.Node, FactorRule]:
        """The rule of each node that computes more than a shape, in order."""
        return {n: factor_rule(n) for n in needed_nodes(self.model.graph, sizes_from_executor=True)}


def prepare(source: ModelLike, given: DimSizes | None = None) -> Prepared:
    """Load a model for splitting. An input that has a default becomes a weight."""
    model = load_as_onnx(source)
    graph = model.graph
    interface = {value: value.shape for value in graph.inputs}
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    old = model.opset_imports.setdefault("", _OLDEST_OPSET) < _OLDEST_OPSET
    if model.functions or old or len(inputs) < len(graph.inputs):
        graph.inputs.clear()
        graph.inputs.extend(inputs)
        inline(model)
        if old:
            from shardwright.rules.opsets import convert_opset

            convert_opset(model, _OLDEST_OPSET)
        infer_shapes(model)
    fit_to_shapes(model)
    names = [name for value in inputs for size in dims(value) or () for name in symbols(size)]
    check_dims(given, names)
    sizes = {name: ends((given or {}).get(name, DEFAULT_SIZE))[1] for name in names}
    return Prepared(model, sizes, interface)
