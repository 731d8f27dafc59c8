"""The contenders of the `running` rows, each run in processes of its own.

    python -m benchmarks._runners NAME PATH TOKENS PAST SIGNALS

prints the median seconds of a call in each turn that it is given. A contender is a generator that
yields after each call. The peers build the layers of `models.tiny.transformer` at the sizes below,
with Megatron's split. Given a past, the contenders on onnxruntime generate: the cache grows by a
token a call. XLA's and DTensor's keeps its size, since each new shape would have them compile or
plan again.
"""

from __future__ import annotations

import atexit
import itertools
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

LAYERS, WIDTH, HEADS, VOCABULARY = 12, 768, 12, 256
HEAD = WIDTH // HEADS
RNG = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32) * np.float32(shape[0] ** -0.5)


def stack(*, cache: bool):
    from models import tiny

    return tiny.transformer(LAYERS, WIDTH, HEADS, vocabulary=VOCABULARY, cache=cache)


def feeds(session, tokens: int, past: int) -> dict[str, np.ndarray]:
    caches = [port for port in session.get_inputs() if port.name.startswith("past")]
    return {
        "input_ids": RNG.integers(0, VOCABULARY, (1, tokens)),
        "attention_mask": np.ones((1, past + tokens), np.int64),
        **{port.name: normal(1, port.shape[1], past, HEAD) for port in caches},
    }


def lengthen(inputs: dict[str, np.ndarray], tokens: int) -> None:
    inputs["attention_mask"] = np.ones((1, inputs["attention_mask"].size + tokens), np.int64)


def repeating(step):
    return lambda: (step() for _ in itertools.count())


def one_thread(model: str | bytes):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model, options)


def unsplit(path: str, tokens: int, past: int):
    session = one_thread(path)
    first = feeds(session, tokens, past)
    caches = [name for name in first if name.startswith("past")]

    def calls():
        inputs = dict(first)
        while True:
            _, *presents = session.run(None, inputs)
            if past:
                inputs.update(zip(caches, presents, strict=True))
                lengthen(inputs, tokens)
            yield

    return calls


def ours(path: str, tokens: int, past: int):
    import shardwright as sw

    session = sw.Session(path, threads=1)
    if session.rank:
        session.serve()
        sys.exit()
    first = feeds(session, tokens, past)
    if not past:
        return repeating(lambda: session.run(None, first))
    return partial(generating, session, first, tokens)


def generating(session, first: dict[str, np.ndarray], tokens: int):
    with session.request() as request:
        yield request.run(None, first)
        inputs = {name: first[name] for name in ("input_ids", "attention_mask")}
        while True:
            lengthen(inputs, tokens)
            yield request.run(None, inputs)


_ATTENTION = """(float[1,s,768] x, float[1,s,768] y, float[1,6,p,64] pk, float[1,6,p,64] pv)
    => (float[1,s,768] r, float[1,s,768] o, float[1,6,t,64] ck, float[1,6,t,64] cv)
    <int64[4] by_head = {1, -1, 6, 64}, int64[3] flat = {1, -1, 384}, float scale = {0.125}> {
    r = Add(x, y)  h = LayerNormalization(r, g, b)
    q0 = MatMul(h, wq)  q1 = Add(q0, bq)  q2 = Reshape(q1, by_head)
    q = Transpose<perm=[0,2,1,3]>(q2)
    k0 = MatMul(h, wk)  k1 = Add(k0, bq)  k2 = Reshape(k1, by_head)
    k = Transpose<perm=[0,2,1,3]>(k2)
    v0 = MatMul(h, wv)  v1 = Add(v0, bq)  v2 = Reshape(v1, by_head)
    v = Transpose<perm=[0,2,1,3]>(v2)
    ck = Concat<axis=2>(pk, k)  cv = Concat<axis=2>(pv, v)  kt = Transpose<perm=[0,1,3,2]>(ck)
    s0 = MatMul(q, kt)  s1 = Mul(s0, scale)  s2 = Softmax(s1)  a0 = MatMul(s2, cv)
    a1 = Transpose<perm=[0,2,1,3]>(a0)  a2 = Reshape(a1, flat)  o = MatMul(a2, wo)
}"""
_MLP = """(float[1,s,768] x, float[1,s,768] y) => (float[1,s,768] r, float[1,s,768] o) {
    r = Add(x, y)  h = LayerNormalization(r, g, b)
    u0 = MatMul(h, wu)  u1 = Add(u0, bu)  u = Gelu(u1)  o = MatMul(u, wd)
}"""


def _block(text: str, **shapes: tuple[int, ...]):
    import onnx

    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> block {text}')
    for name, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(normal(*shape), name))
    return one_thread(model.SerializeToString())


def products(_: str, tokens: int, __: int):
    """The hardware's limit: each rank multiplies by its half of the weights, and does no more."""
    from mpi4py import MPI

    widths = [WIDTH // 2, WIDTH // 2, 2 * WIDTH] * LAYERS
    shapes = [shape for n in widths for shape in ((WIDTH, n), (n, WIDTH))]
    nodes = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(len(shapes)))
    session = _block(
        f"(float[s,{WIDTH}] x0) => (float[s,{WIDTH}] x{len(shapes)}) {{ {nodes} }}",
        **{f"w{i}": shape for i, shape in enumerate(shapes)},
    )
    inputs = {"x0": normal(tokens, WIDTH)}

    def step():
        session.run(None, inputs)
        MPI.COMM_WORLD.Barrier()

    return repeating(step)


def by_hand(_: str, tokens: int, past: int):
    from mpi4py import MPI

    block = partial(_block, g=(WIDTH,), b=(WIDTH,))
    half, wide = (WIDTH, WIDTH // 2), (WIDTH, 2 * WIDTH)
    layers = [
        (
            block(_ATTENTION, wq=half, wk=half, wv=half, wo=half[::-1], bq=half[1:]),
            block(_MLP, wu=wide, wd=wide[::-1], bu=wide[1:]),
            {"pk": normal(1, 6, past, HEAD), "pv": normal(1, 6, past, HEAD)},
        )
        for _ in range(LAYERS)
    ]
    start = normal(1, tokens, WIDTH)

    def calls():
        blocks = [pair for a, mlp, cache in layers for pair in ((a, dict(cache)), (mlp, {}))]
        while True:
            x = y = start
            for session, cache in blocks:
                x, y, *presents = session.run(None, {"x": x, "y": y, **cache})
                if past:
                    cache.update(zip(cache, presents, strict=True))
                MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, y)
            yield

    return calls


def _layer(xp, x, weights, cache, norm, softmax, gelu, whole=lambda part: part):
    """One layer in the operations that JAX and PyTorch share."""
    q, k, v, out, up, down = weights
    h = norm(x)
    q, k, v = ((h @ w).reshape(1, -1, HEADS, HEAD).swapaxes(1, 2) for w in (q, k, v))
    k, v = xp.concatenate([cache[0], k], 2), xp.concatenate([cache[1], v], 2)
    mixed = softmax(q @ k.swapaxes(2, 3) * HEAD**-0.5) @ v
    x = x + whole(mixed.swapaxes(1, 2).reshape(1, -1, WIDTH) @ out)
    return x + whole(gelu(norm(x) @ up) @ down), (k, v)


def _split_weights(put, past: int):
    """Each layer's weights and cache, each given to `put` with the dimension to split."""
    shapes = [*[((WIDTH, WIDTH), 1)] * 3, ((WIDTH, WIDTH), 0)]
    shapes += [((WIDTH, 4 * WIDTH), 1), ((4 * WIDTH, WIDTH), 0)]
    return [
        (
            [put(normal(*s), d) for s, d in shapes],
            [put(normal(1, HEADS, past, HEAD), 1) for _ in "kv"],
        )
        for _ in range(LAYERS)
    ]


def xla(_: str, tokens: int, past: int):
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["tp"])

    def put(array, dimension):
        return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*[None] * dimension, "tp")))

    @jax.jit
    def model(x, layers):
        caches = []
        for weights, cache in layers:
            x, cache = _layer(
                jax.numpy, x, weights, cache, jax.nn.standardize, jax.nn.softmax, jax.nn.gelu
            )
            caches.append(cache)
        return x, caches

    layers, x = _split_weights(put, past), normal(1, tokens, WIDTH)
    return repeating(lambda: jax.block_until_ready(model(x, layers)))


def dtensor(path: str, tokens: int, past: int):
    import torch
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.nn import functional

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = f"file://{path}.{os.getppid()}.store"
    torch.distributed.init_process_group(
        "gloo", store, rank=int(os.environ["PMI_RANK"]), world_size=2
    )
    atexit.register(torch.distributed.destroy_process_group)
    mesh = init_device_mesh("cpu", (2,))
    layers = _split_weights(
        lambda a, d: distribute_tensor(torch.from_numpy(a), mesh, [Shard(d)]), past
    )
    start = distribute_tensor(torch.from_numpy(normal(1, tokens, WIDTH)), mesh, [Replicate()])
    parts = (
        lambda x: functional.layer_norm(x, [WIDTH]),
        lambda x: x.softmax(-1),
        functional.gelu,
        lambda part: part.redistribute(mesh, [Replicate()]),
    )

    def step():
        x = start
        for weights, cache in layers:
            x, _ = _layer(torch, x, weights, cache, *parts)
        return x.to_local().sum()

    return repeating(step)


def take_turns(calls, count: int, signals: str) -> None:
    """For each byte on this rank's pipe, time a series of calls. Between turns, use no core."""
    rank = os.environ.get("PMI_RANK", "0")
    with Path(f"{signals}.{rank}").open("rb", buffering=0) as pipe:
        while pipe.read(1):
            ends = [time.perf_counter() for _ in itertools.islice(calls(), count + 2)]
            if rank == "0":
                print(statistics.median(np.diff(ends[1:])), flush=True)


if __name__ == "__main__":
    name, path, tokens, past, signals = sys.argv[1:]
    take_turns(globals()[name](path, int(tokens), int(past)), 16 if int(past) else 3, signals)
