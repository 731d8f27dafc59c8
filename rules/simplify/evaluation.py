"""Running one node on constants, with the kernel that would have run it in the model."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardwright.graph.nodes import opset

Results = list[NDArray[Any] | None]

_NUMPY_TYPES = frozenset(ir.DataType.from_numpy(np.dtype(code)) for code in "?bhiqBHIQefd")


def evaluate(node: ir.Node, operands: Sequence[ir.TensorProtocol | None]) -> Results | None:
    """The node's results, or None if they cannot be had, or could differ from the model's own."""
    types = [x.dtype for x in operands if x is not None] + [x.dtype for x in node.outputs if x.name]
    if not _NUMPY_TYPES.issuperset(types) or _traps(node, operands):
        return None
    message = _as_model(node, operands)
    arrays = (_run_remembered if len(message) < 4096 else _run)(message)
    # onnxruntime passes float16 between nodes as float32, where a huge value does not overflow.
    if arrays is None or any(x.dtype == np.float16 and np.isinf(x).any() for x in arrays):
        return None
    remaining = iter(arrays)
    return [next(remaining) if value.name else None for value in node.outputs]


def _traps(node: ir.Node, operands: Sequence[ir.TensorProtocol | None]) -> bool:
    """Whether an integer division could end the process, perhaps in a branch that never runs."""
    if node.op_type not in ("Div", "Mod"):
        return False
    top, bottom = (tensor.numpy() for tensor in operands if tensor is not None)
    if bottom.dtype.kind not in "iu":
        return False
    overflows = bottom.dtype.kind == "i" and (top == np.iinfo(top.dtype).min).any()
    return bool(overflows or not bottom.all())


def _as_model(node: ir.Node, operands: Sequence[ir.TensorProtocol | None]) -> bytes:
    inputs = [
        None if x is None else ir.Value(name=f"x{i}", const_value=ir.Tensor(x.numpy(), x.dtype))
        for i, x in enumerate(operands)
    ]
    outputs = [ir.Value(name=f"y{i}" if x.name else "") for i, x in enumerate(node.outputs)]
    alone = ir.Node("", node.op_type, inputs, list(node.attributes.values()), outputs=outputs)
    graph = ir.Graph(
        [],
        [value for value in outputs if value.name],
        nodes=[alone],
        initializers=list(filter(None, inputs)),
        opset_imports={"": opset(node)},
        name="fold",
    )
    return ir.serde.serialize_model(ir.Model(graph, ir_version=10)).SerializeToString()


def _run(model: bytes) -> list[NDArray[Any]] | None:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = False
    try:
        session = ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)
        results = session.run(None, {})
    except Exception:  # It has no kernel, or the node is invalid: either way the node stays.
        return None
    return list(results) if all(isinstance(x, np.ndarray) for x in results) else None


_run_remembered = lru_cache(maxsize=1024)(_run)
