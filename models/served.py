"""A small decoder with random weights, in the fused ops of onnxruntime's model builder.

python -m models.served model.onnx
"""

from __future__ import annotations

import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from models.tiny import _Graph

_HEAD, _BLOCK, _POSITIONS = 16, 16, 256


class _Fused(_Graph):
    def __init__(self, seed: int, int4: bool) -> None:
        super().__init__(seed)
        self.int4 = int4

    def fused(self, op_type: str, *inputs, **attributes):
        return self(op_type, *inputs, domain="com.microsoft", **attributes)

    def store(self, name: str, array: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(array, self.scope + name))
        return self.scope + name

    def packed(self, name: str, rows: int, columns: int) -> list[str]:
        """The blocks, scales and zero points of a 4-bit matrix."""
        blocks = rows // _BLOCK
        data = self.rng.integers(0, 256, (columns, blocks, _BLOCK // 2), np.uint8)
        scales = self.rng.uniform(0.1, 0.3, (columns, blocks)) * rows**-0.5
        zeros = self.rng.choice(np.uint8([0x78, 0x87, 0x68, 0x97]), (columns, -(-blocks // 2)))
        parts = {"weight": data, "scales": scales.astype(np.float32), "zero_points": zeros}
        return [self.store(f"{name}.{part}", array) for part, array in parts.items()]

    def project(self, name: str, x: str, rows: int, columns: int, tied=None) -> str:
        if not self.int4:
            return self("MatMul", x, tied or self.weight(f"{name}.weight", rows, columns))
        settings = {"K": rows, "N": columns, "block_size": _BLOCK, "accuracy_level": 4}
        return self.fused("MatMulNBits", x, *tied or self.packed(name, rows, columns), **settings)

    def add_and_norm(self, name: str, x: str, skip: str, width: int) -> tuple[str, str]:
        scale = self.weight(f"{name}.weight", width, mean=1)
        made = self.fused("SkipSimplifiedLayerNormalization", x, skip, scale, outputs=4)
        self.nodes[-1].output[1:3] = "", ""
        return made[0], made[3]

    def embed(self, width: int, vocabulary: int):
        """The tokens' vectors, and the table as the output head reads it."""
        if not self.int4:
            table = self.weight("embedding.weight", width, vocabulary)
            return self("Gather", self("Transpose", table), "input_ids"), table
        data, *parameters = table = self.packed("embedding", width, vocabulary)
        rows = self("Reshape", data, [vocabulary, width // 2])
        x = self.fused("GatherBlockQuantized", rows, "input_ids", *parameters, block_size=_BLOCK)
        return x, table

    def mlp(self, x: str, width: int, experts: int) -> str:
        if experts:
            scores = self(
                "MatMul", self("Flatten", x, axis=2), self.weight("router", width, experts)
            )
            up, down = (
                self.store(name, self.rng.standard_normal(shape, np.float32) / width**0.5)
                for name, shape in [
                    ("up", (experts, 2 * width, width)),
                    ("down", (experts, width, width)),
                ]
            )
            settings = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.0}
            return self.fused("MoE", x, scores, up, "", down, k=2, **settings)
        gate, up = (self.project(f"mlp.{name}", x, width, 3 * width) for name in ("gate", "up"))
        h = self("Mul", self("Mul", gate, self("Sigmoid", gate)), up)
        return self.project("mlp.down", h, 3 * width, width)


def decoder(
    layers: int = 2,
    heads: int = 9,
    kv_heads: int = 3,
    vocabulary: int = 251,
    *,
    int4: bool = False,
    experts: int = 0,
    seed: int = 0,
) -> onnx.ModelProto:
    """Packed QKV, grouped-query attention with a KV cache, and a head tied to the embedding.

    `int4` quantizes the matrices in blocks, with packed zero points. `experts` makes each MLP a
    mixture.
    """
    g, width, info = _Fused(seed, int4), heads * _HEAD, helper.make_tensor_value_info
    inputs = [
        info("input_ids", TensorProto.INT64, ["batch", "seq"]),
        info("attention_mask", TensorProto.INT64, ["batch", "total"]),
    ]
    outputs = [info("logits", TensorProto.FLOAT, ["batch", "seq", vocabulary])]
    lengths = g("ReduceSum", "attention_mask", [1], keepdims=0)
    last = g("Cast", g("Sub", lengths, 1), to=TensorProto.INT32)
    total = g("Cast", g("Gather", g("Shape", "attention_mask"), 1), to=TensorProto.INT32)
    angles = np.outer(np.arange(_POSITIONS), 1e4 ** -np.linspace(0, 1, _HEAD // 2))
    rotary = [g.store(f.__name__, f(angles).astype(np.float32)) for f in (np.cos, np.sin)]
    x, table = g.embed(width, vocabulary)
    h = g("SimplifiedLayerNormalization", x, g.weight("norm.weight", width, mean=1), axis=-1)
    for layer in range(layers):
        g.scope = f"layers.{layer}."
        pasts, presents = (
            [f"{prefix}.{layer}.{kind}" for kind in ("key", "value")]
            for prefix in ("past_key_values", "present")
        )
        inputs += [info(n, TensorProto.FLOAT, ["batch", kv_heads, "past", "head"]) for n in pasts]
        outputs += [info(n, TensorProto.FLOAT, ["batch", kv_heads, None, "head"]) for n in presents]
        qkv = g.project("attention.qkv", h, width, (heads + 2 * kv_heads) * _HEAD)
        settings = {"num_heads": heads, "kv_num_heads": kv_heads, "do_rotary": 1}
        h = g.fused("GroupQueryAttention", qkv, "", "", *pasts, last, total, *rotary, **settings)
        g.nodes[-1].output.extend(presents)
        h, x = g.add_and_norm("mlp_norm", x, g.project("attention.out", h, width, width), width)
        h, x = g.add_and_norm("next_norm", x, g.mlp(h, width, experts), width)
    g.project("head", h, width, vocabulary, tied=table)
    g.nodes[-1].output[0] = "logits"
    graph = helper.make_graph(g.nodes, "decoder", inputs, outputs, g.weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


if __name__ == "__main__":
    onnx.save(decoder(), sys.argv[1])
