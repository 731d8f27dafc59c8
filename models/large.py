"""Write a stack of residual MLP layers of any size, with external data, in little memory.

    python -m models.large 3.5e9 /tmp/large/model.onnx

The input is `x` and the output `y`, both float32[batch, width]. Layer i reads the weights
`layers.i.up.weight` and `layers.i.down.weight`, and its result is `layers.i.output`.
"""

from __future__ import annotations

import math
import sys
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import helper

_FLOAT = onnx.TensorProto.FLOAT
_BLOCK = 1 << 20
"""Numbers written at a time."""


def build(path: Path | str, nbytes: float = 3.5e9, *, width: int = 2048, seed: int = 0) -> Path:
    """Write a model with at least `nbytes` of weights to `path` and `<path>.data`."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    inner = 4 * width
    count = max(1, math.ceil(nbytes / (2 * width * inner * 4)))
    rng = np.random.default_rng(seed)
    # Drawing every number would take longer than writing it: blocks are windows on one pool.
    pool = rng.standard_normal(4 * _BLOCK, np.float32)

    def weight(data: BinaryIO, name: str, rows: int, columns: int, gain: float) -> onnx.TensorProto:
        tensor = onnx.TensorProto(name=name, data_type=_FLOAT, dims=[rows, columns])
        tensor.data_location = onnx.TensorProto.EXTERNAL
        size, scale = rows * columns, np.float32(gain / math.sqrt(rows))
        place = {"location": f"{path.name}.data", "offset": data.tell(), "length": 4 * size}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        for done in range(0, size, _BLOCK):
            start = rng.integers(len(pool) - _BLOCK)
            data.write(pool[start : start + min(_BLOCK, size - done)] * scale)
        return tensor

    nodes, weights, x = [], [], "x"
    with path.with_name(f"{path.name}.data").open("wb") as data:
        for index in range(count):
            layer = f"layers.{index}"
            weights.append(weight(data, f"{layer}.up.weight", width, inner, 1))
            weights.append(weight(data, f"{layer}.down.weight", inner, width, count**-0.5))
            nodes += _layer(layer, x)
            x = f"{layer}.output"
    nodes.append(helper.make_node("Identity", [x], ["y"], name="/Identity"))
    ends = [[helper.make_tensor_value_info(name, _FLOAT, ["batch", width])] for name in "xy"]
    graph = helper.make_graph(nodes, "large", *ends, weights)
    opsets = [helper.make_opsetid("", 20)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def _layer(layer: str, x: str) -> list[onnx.NodeProto]:
    up, act, down = (f"{layer}.{part}.output" for part in ("up", "act", "down"))
    return [
        helper.make_node("MatMul", [x, f"{layer}.up.weight"], [up], f"/{layer}/up/MatMul"),
        helper.make_node("Relu", [up], [act], f"/{layer}/act/Relu"),
        helper.make_node("MatMul", [act, f"{layer}.down.weight"], [down], f"/{layer}/down/MatMul"),
        helper.make_node("Add", [x, down], [f"{layer}.output"], f"/{layer}/Add"),
    ]


if __name__ == "__main__":
    print(build(sys.argv[2], float(sys.argv[1])))
