"""The two changes that a model may need before it can be compared: seeds, and wider types."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from shardwright.formats.onnx_reader import replace_tensors, tensors
from shardwright.graph.nodes import bodies, is_random, model_values

Seeds = Callable[[ir.Node], int]

_BFLOAT16, _FLOAT = ir.DataType.BFLOAT16, ir.DataType.FLOAT


def random_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes that draw random numbers, in subgraphs too."""
    return [node for node in model.graph.all_nodes() if is_random(node) and not bodies(node)]


class Draws:
    """The seed of each random value, which it shares with its counterpart in the reference.

    Counterparts have one name or, failing that, the same rank among the rest.
    """

    def __init__(
        self, seed: int, model: ir.Model | None = None, reference: Draws | None = None
    ) -> None:
        names = [node.outputs[0].name for node in random_nodes(model)] if model else []
        theirs = reference._numbers if reference else {}
        unused = (number for name, number in theirs.items() if name not in names)
        self._seed = seed
        self._numbers: dict[str | None, int] = {
            name: theirs[name] if name in theirs else next(unused, len(theirs) + index)
            for index, name in enumerate(names)
        }

    def __bool__(self) -> bool:
        return bool(self._numbers)

    def seed(self, node: ir.Node, copy: int = 0) -> int:
        """A node's seed, small enough for a float32. Copies that would draw apart still do."""
        name = node.outputs[0].name
        key = [self._seed, self._numbers.get(name, len(self._numbers))]
        if "seed" not in node.attributes and copy:
            key.append(copy)
        return int(np.random.default_rng(key).integers(1, 1 << 24))


def set_seeds(model: ir.Model, seeds: Seeds) -> None:
    """Make every random op draw the same numbers in each new session."""
    for node in random_nodes(model):
        if node.op_type == "Dropout":
            node.attributes.add(ir.AttrInt64("seed", seeds(node)))
        else:
            node.attributes.add(ir.AttrFloat32("seed", seeds(node)))


def widen_bfloat16(model: ir.Model, loads: Callable[[], bool]) -> bool:
    """Put float32 for bfloat16, unless the model `loads` as it is. True if that changed it."""
    values = model_values(model)
    typed = [value for value in values if value.dtype == _BFLOAT16]
    makers = [
        (node, name)
        for node in model.graph.all_nodes()
        for name in ("to", "dtype", "output_dtype")
        if name in node.attributes and node.attributes[name].value == _BFLOAT16
    ]
    if not typed and not makers and all(t.dtype != _BFLOAT16 for t in tensors(model)):
        return False
    if loads():
        return False
    replace_tensors(model, _wider)
    for value in typed:
        value.dtype = _FLOAT
    for node, name in makers:
        node.attributes.add(ir.AttrInt64(name, _FLOAT))
    return True


def _wider(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.dtype != _BFLOAT16:
        return tensor
    return ir.LazyTensor(
        lambda: ir.Tensor(tensor.numpy().astype(np.float32)),
        _FLOAT,
        ir.Shape(tensor.shape.numpy()),
        name=tensor.name,
    )
