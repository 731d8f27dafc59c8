"""Small transformers with random weights, laid out as real exports are.

python -m models.tiny model.onnx [in.npz]
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class _Graph:
    def __init__(self, seed: int | None) -> None:
        self.rng = None if seed is None else np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.scope = ""

    def weight(self, name: str, *shape: int, mean: float = 0) -> str:
        if self.rng is None:
            absent = TensorProto(name=self.scope + name, data_type=TensorProto.FLOAT, dims=shape)
            absent.data_location = TensorProto.EXTERNAL
            absent.external_data.add(key="location", value="absent.data")
            self.weights.append(absent)
            return absent.name
        scale = shape[0] ** -0.5 if len(shape) > 1 else 0.1
        array = mean + scale * self.rng.standard_normal(shape, np.float32)
        self.weights.append(numpy_helper.from_array(array, self.scope + name))
        return self.scope + name

    def __call__(self, op_type: str, *inputs, outputs: int = 1, **attributes):
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        name = f"{self.scope}{op_type.lower()}_{len(self.nodes)}"
        results = [name] if outputs == 1 else [f"{name}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, f"{name}_node", **attributes))
        return name if outputs == 1 else results

    def _constant(self, value) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        return self("Constant", value=numpy_helper.from_array(array))

    def linear(self, name: str, x: str, rows: int, columns: int) -> str:
        product = self("MatMul", x, self.weight(f"{name}.weight", rows, columns))
        return self("Add", product, self.weight(f"{name}.bias", columns))

    def norm(self, name: str, x: str, width: int) -> str:
        scale, bias = (
            self.weight(f"{name}.weight", width, mean=1),
            self.weight(f"{name}.bias", width),
        )
        return self("LayerNormalization", x, scale, bias)


def transformer(
    layers: int = 2,
    width: int = 64,
    heads: int = 4,
    kv_heads: int | None = None,
    vocabulary: int = 251,
    *,
    fused: bool = False,
    cache: bool = False,
    mlp: int | None = None,
    seed: int | None = 0,
) -> onnx.ModelProto:
    """A decoder whose embedding is tied to its head, with a symbolic batch and sequence.

    `fused` packs Q, K and V into one matrix. `cache` adds past and present keys and values, and
    the mask then covers both the past and the new tokens. Without a `seed`
    there are no weights, only their shapes.
    """
    g, kv_heads, head = _Graph(seed), kv_heads or heads, width // heads
    info = helper.make_tensor_value_info
    inputs = [
        info("input_ids", TensorProto.INT64, ["batch", "seq"]),
        info("attention_mask", TensorProto.INT64, ["batch", "total" if cache else "seq"]),
    ]
    outputs = [info("logits", TensorProto.FLOAT, ["batch", "seq", vocabulary])]
    batch, seq = (g("Shape", "input_ids", start=i, end=i + 1) for i in (0, 1))
    total = g("Shape", "attention_mask", start=1)
    keys = g("Range", 0, g("Squeeze", total), 1)
    queries = g("Range", g("Squeeze", g("Sub", total, seq)), g("Squeeze", total), 1)
    present = g("Unsqueeze", g("Cast", "attention_mask", to=TensorProto.BOOL), [1, 2])
    visible = g("And", g("LessOrEqual", keys, g("Unsqueeze", queries, [1])), present)
    mask = g("Where", visible, 0.0, -1e9)

    def shape(*sizes) -> str:
        return g("Concat", *(s if isinstance(s, str) else [s] for s in sizes), axis=0)

    def by_head(x: str) -> str:
        return g("Transpose", g("Reshape", x, shape(batch, seq, -1, head)), perm=[0, 2, 1, 3])

    def remembered(x: str, name: str) -> str:
        if cache:
            past, now = f"past_key_values.{name}", f"present.{name}"
            inputs.append(info(past, TensorProto.FLOAT, ["batch", kv_heads, "past", head]))
            outputs.append(info(now, TensorProto.FLOAT, ["batch", kv_heads, "total", head]))
            g("Concat", past, x, axis=2)
            g.nodes[-1].output[0] = x = now
        if kv_heads == heads:
            return x
        length = g("Shape", x, start=2, end=3)
        groups = shape(batch, kv_heads, heads // kv_heads, length, head)
        return g(
            "Reshape",
            g("Expand", g("Unsqueeze", x, [2]), groups),
            shape(batch, heads, length, head),
        )

    table = g.weight("embedding.weight", vocabulary, width)
    x = g("Gather", table, "input_ids")
    widths = {"q": width, "k": kv_heads * head, "v": kv_heads * head}
    for layer in range(layers):
        g.scope = f"layers.{layer}."
        h = g.norm("attention_norm", x, width)
        if fused:
            packed = g.linear("attention.qkv", h, width, sum(widths.values()))
            projected = g("Split", packed, list(widths.values()), axis=-1, outputs=3)
        else:
            projected = [g.linear(f"attention.{n}", h, width, size) for n, size in widths.items()]
        q, k, v = map(by_head, projected)
        k, v = remembered(k, f"{layer}.key"), remembered(v, f"{layer}.value")
        scores = g("Mul", g("MatMul", q, g("Transpose", k, perm=[0, 1, 3, 2])), head**-0.5)
        h = g("MatMul", g("Softmax", g("Add", scores, mask)), v)
        h = g("Reshape", g("Transpose", h, perm=[0, 2, 1, 3]), shape(batch, seq, width))
        x = g("Add", x, g.linear("attention.out", h, width, width))
        h = g("Gelu", g.linear("mlp.up", g.norm("mlp_norm", x, width), width, mlp or 4 * width))
        x = g("Add", x, g.linear("mlp.down", h, mlp or 4 * width, width))
    g.scope = ""
    g("MatMul", g.norm("norm", x, width), g("Transpose", table))
    g.nodes[-1].output[0] = "logits"
    graph = helper.make_graph(g.nodes, "transformer", inputs, outputs, g.weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


def tokens(batch: int, seq: int, vocabulary: int = 251, seed: int = 0) -> dict[str, np.ndarray]:
    """Inputs for a text model, with the last row padded."""
    mask = np.ones((batch, seq), np.int64)
    mask[-1, seq - seq // 3 :] = 0
    ids = np.random.default_rng(seed).integers(0, vocabulary, (batch, seq))
    return {"input_ids": ids, "attention_mask": mask}


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(transformer(layers=4, width=128, heads=8, vocabulary=1001), target)
    for inputs in sys.argv[2:]:
        np.savez(inputs, **tokens(batch=2, seq=16))
