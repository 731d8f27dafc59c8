"""Models written twice, in JAX and directly in ONNX, with the same weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import onnx


@dataclass
class Twins:
    """One model. The first axis of each input is the batch."""

    function: Callable
    direct: onnx.ModelProto
    inputs: Callable[[int], list[np.ndarray]]

    def export(self, batch: int | None) -> jax.export.Exported:
        """The JAX program for one batch size, or for any."""
        (size,) = (batch,) if batch else jax.export.symbolic_shape("batch")
        specs = [jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype) for x in self.inputs(1)]
        return jax.export.export(jax.jit(self.function))(*specs)


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def _weights(**shapes: tuple[int, ...]) -> dict[str, np.ndarray]:
    fans = (np.prod(shape[:-1]) for shape in shapes.values())
    pairs = enumerate(zip(shapes.items(), fans, strict=True))
    return {name: _normal(i, *shape) / np.float32(fan**0.5) for i, ((name, shape), fan) in pairs}


def _model(text: str, weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> direct {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    return model


def transformer(width: int = 256, layers: int = 4, length: int = 128, heads: int = 4) -> Twins:
    """A causal decoder: an embedding, pre-norm attention and a GELU MLP."""
    shapes = {"table": (1000, width)}
    for i in range(layers):
        shapes |= {f"{name}{i}": (width, width) for name in "qkvo"}
        shapes |= {f"{name}{i}": (width,) for name in ("g", "b", "gg", "bb", "down_b")}
        shapes |= {f"up{i}": (width, 4 * width), f"up_b{i}": (4 * width,)}
        shapes |= {f"down{i}": (4 * width, width)}
    w, depth = _weights(**shapes), width // heads

    def norm(x, gain, bias):
        deviation = jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return (x - x.mean(-1, keepdims=True)) / deviation * gain + bias

    def function(ids):
        x = jnp.asarray(w["table"])[ids]
        for i in range(layers):
            h = norm(x, w[f"g{i}"], w[f"b{i}"])
            q, k, v = ((h @ w[f"{name}{i}"]).reshape(-1, length, heads, depth) for name in "qkv")
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / depth**0.5
            scores = jnp.where(jnp.tril(jnp.ones((length, length), bool)), scores, -1e9)
            mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)
            x += mixed.reshape(-1, length, width) @ w[f"o{i}"]
            h = jax.nn.gelu(norm(x, w[f"gg{i}"], w[f"bb{i}"]) @ w[f"up{i}"] + w[f"up_b{i}"])
            x += h @ w[f"down{i}"] + w[f"down_b{i}"]
        return x

    layer = """
        h# = LayerNormalization(x#, g#, b#)
        qa# = MatMul(h#, q#)  qb# = Reshape(qa#, split)  qc# = Transpose<perm=[0,2,1,3]>(qb#)
        ka# = MatMul(h#, k#)  kb# = Reshape(ka#, split)  kc# = Transpose<perm=[0,2,3,1]>(kb#)
        va# = MatMul(h#, v#)  vb# = Reshape(va#, split)  vc# = Transpose<perm=[0,2,1,3]>(vb#)
        sa# = MatMul(qc#, kc#)  sb# = Div(sa#, root)  sc# = Where(causal, sb#, floor)
        p# = Softmax(sc#)  ma# = MatMul(p#, vc#)  mb# = Transpose<perm=[0,2,1,3]>(ma#)
        mc# = Reshape(mb#, joined)  md# = MatMul(mc#, o#)  r# = Add(x#, md#)
        n# = LayerNormalization(r#, gg#, bb#)  ua# = MatMul(n#, up#)  ub# = Add(ua#, up_b#)
        uc# = Gelu<approximate="tanh">(ub#)  da# = MatMul(uc#, down#)  db# = Add(da#, down_b#)
        x@ = Add(r#, db#)"""
    body = "".join(layer.replace("#", str(i)).replace("@", str(i + 1)) for i in range(layers))
    constants = {
        "split": np.array([-1, length, heads, depth]),
        "joined": np.array([-1, length, width]),
        "root": np.array(depth**0.5, np.float32),
        "causal": np.tril(np.ones((length, length), bool)),
        "floor": np.array(-1e9, np.float32),
    }
    text = f"""(int32[batch, {length}] ids) => (float[batch, {length}, {width}] x{layers})
        {{ x0 = Gather(table, ids) {body} }}"""
    return Twins(
        function,
        _model(text, w | constants),
        lambda batch: [np.random.default_rng(0).integers(0, 1000, (batch, length), np.int32)],
    )


def convolutional(channels: int = 32, side: int = 64) -> Twins:
    """Three stages of two convolutions and a max pool, channels last, then a classifier."""
    widths = [3, *(channels << stage for stage in range(3) for _ in range(2))]
    w = _weights(
        **{f"k{i}": (3, 3, widths[i], widths[i + 1]) for i in range(6)},
        **{f"b{i}": (widths[i + 1],) for i in range(6)},
        head=(widths[-1], 10),
    )

    def function(x):
        for i in range(6):
            x = jax.lax.conv_general_dilated(
                x, w[f"k{i}"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = jax.nn.relu(x + w[f"b{i}"])
            if i % 2:
                x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, *[(1, 2, 2, 1)] * 2, "VALID")
        return x.mean((1, 2)) @ w["head"]

    body = ""
    for i in range(6):
        after = "MaxPool<kernel_shape=[2,2], strides=[2,2]>" if i % 2 else "Identity"
        body += f"c{i} = Conv<pads=[1,1,1,1]>(x{i}, k{i}, b{i})  r{i} = Relu(c{i}) "
        body += f"x{i + 1} = {after}(r{i}) "
    text = f"""(float[batch, {side}, {side}, 3] x) => (float[batch, 10] y) {{
        x0 = Transpose<perm=[0,3,1,2]>(x) {body}
        m = GlobalAveragePool(x6)  f = Flatten(m)  y = MatMul(f, head) }}"""
    kernels = {f"k{i}": w[f"k{i}"].transpose(3, 2, 0, 1) for i in range(6)}
    return Twins(function, _model(text, w | kernels), lambda b: [_normal(0, b, side, side, 3)])


def recurrent(width: int = 256, length: int = 128) -> Twins:
    """A gated recurrence, as a `scan` that returns every state."""
    w = _weights(wx=(width, width), wh=(width, width), wg=(width, width), b=(width,))

    def step(h, x):
        gate = jax.nn.sigmoid(x @ w["wg"])
        h = h + gate * (jnp.tanh(x @ w["wx"] + h @ w["wh"] + w["b"]) - h)
        return h, h

    def function(xs, h):
        return jax.lax.scan(step, h, xs.swapaxes(0, 1))[1].swapaxes(0, 1)

    text = f"""(float[batch, {length}, {width}] xs, float[batch, {width}] h0)
        => (float[batch, {length}, {width}] y) {{
        rows = Transpose<perm=[1,0,2]>(xs)
        last, states = Scan<num_scan_inputs=1, body=step(float[batch, {width}] h,
            float[batch, {width}] x) => (float[batch, {width}] new, float[batch, {width}] out) {{
            ga = MatMul(x, wg)  gate = Sigmoid(ga)  ta = MatMul(x, wx)  tb = MatMul(h, wh)
            tc = Add(ta, tb)  td = Add(tc, b)  t = Tanh(td)  d = Sub(t, h)  m = Mul(gate, d)
            new = Add(h, m)  out = Identity(new) }}>(h0, rows)
        y = Transpose<perm=[1,0,2]>(states) }}"""
    return Twins(
        function, _model(text, w), lambda b: [_normal(0, b, length, width), _normal(1, b, width)]
    )


def indexing(rows: int = 2048, count: int = 512, width: int = 64, *, racy: bool = False) -> Twins:
    """For each table of a batch, under `vmap`: read some rows, and add them to others.

    If `racy`, the ONNX has ScatterND, which is faster but loses repeated rows on several threads.
    """

    def one(table, sources, targets):
        return table.at[targets].add(table[sources])

    def inputs(batch):
        indices = np.random.default_rng(0).integers(0, rows, (2, batch, count), np.int32)
        return [_normal(0, batch, rows, width), *indices]

    table, index = f"float[batch, {rows}, {width}]", f"int32[batch, {count}]"
    by_elements = """to = Unsqueeze(targets, last)  shape = Shape(found)  places = Expand(to, shape)
        y = ScatterElements<axis=1, reduction="add">(tables, places, found)"""
    by_rows = """at = Cast<to=7>(targets)  to = Unsqueeze(at, last)  all = Shape(to)
        first = Constant<value_int=0>()  ones = ConstantOfShape<value=int64[1]{1}>(all)
        own = CumSum<exclusive=1>(ones, first)  places = Concat<axis=2>(own, to)
        y = ScatterND<reduction="add">(tables, places, found)"""
    text = f"""({table} tables, {index} sources, {index} targets) => ({table} y) {{
        wide = Cast<to=7>(sources)  column = Unsqueeze(wide, last)
        found = GatherND<batch_dims=1>(tables, column)  {by_rows if racy else by_elements} }}"""
    return Twins(jax.vmap(one), _model(text, {"last": np.array([-1])}), inputs)
