"""Sharded JAX programs on a 2 x 4 mesh, and what Shardy and XLA make of them.

`python -m models.jax_sharded DIR` writes them out. It is a process of its own, because JAX fixes
its number of devices once, and because Shardy's passes may abort.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright as sw

OPEN = P.UNCONSTRAINED
WIDTH, HEADS, BATCH, LENGTH = 64, 8, 4, 16


@dataclass
class Program:
    """A function, with a shape (or an array) and a spec (or None) for each argument."""

    function: Callable[..., Any]
    arguments: list[tuple[Any, P | None]]
    results: Any = None

    def inputs(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [
            (rng.normal(size=given) / 4).astype(np.float32) if isinstance(given, tuple) else given
            for given, _ in self.arguments
        ]

    def jitted(self) -> Any:
        given = [None if spec is None else placed(spec) for _, spec in self.arguments]
        results = None if self.results is None else placed(self.results)
        return jax.jit(self.function, in_shardings=given, out_shardings=results)

    def lowered(self) -> Any:
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.inputs()]
        return self.jitted().lower(*shapes)


def use_eight_devices() -> None:
    """Call this before JAX computes anything."""
    jax.config.update("jax_num_cpu_devices", 8)


def placed(spec: P) -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.devices("cpu")).reshape(2, 4), ("dp", "tp")), spec)


def pinned(x: Any, *spec: Any) -> Any:
    return jax.lax.with_sharding_constraint(x, placed(P(*spec)))


def norm(x: Any) -> Any:
    centered = x - x.mean(-1, keepdims=True)
    return centered * jax.lax.rsqrt((centered**2).mean(-1, keepdims=True) + 1e-5)


def mlp(x: Any, up: Any, down: Any) -> Any:
    return jax.nn.gelu(x @ up) @ down


def attention(x: Any, *weights: Any) -> Any:
    q, k, v = ((x @ w).reshape(*x.shape[:2], HEADS, -1) for w in weights[:3])
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(WIDTH // HEADS)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape) @ weights[3]


TOKENS = (BATCH, LENGTH, WIDTH), P("dp")
UP, DOWN = ((WIDTH, 4 * WIDTH), P(None, "tp")), ((4 * WIDTH, WIDTH), P("tp"))
ATTENTION = [((WIDTH, WIDTH), spec) for spec in (*[P(None, "tp")] * 3, P("tp"))]


def transformer(layers: int, *, split_weights_twice: bool = False) -> Program:
    def function(x: Any, *weights: Any) -> Any:
        for at in range(0, len(weights), 6):
            x = x + attention(norm(x), *weights[at : at + 4])
            x = x + mlp(norm(x), *weights[at + 4 : at + 6])
        return x

    weights = [*ATTENTION, UP, DOWN]
    if split_weights_twice:
        weights = [(s, P("tp", "dp") if spec[0] else P("dp", "tp")) for s, spec in weights]
    return Program(function, [TOKENS, *weights * layers])


def _scanned(x: Any, ups: Any, downs: Any) -> Any:
    return jax.lax.scan(lambda h, w: (h + mlp(h, *w), None), x, (ups, downs))[0]


def _convolved(x: Any, first: Any, second: Any) -> Any:
    for kernel in (first, second):
        x = jax.nn.relu(jax.lax.conv(x, kernel, (1, 1), "SAME"))
    return x.mean((2, 3))


def _experts(x: Any, up: Any, down: Any) -> Any:
    routed = pinned(x, None, "tp")
    return jnp.einsum("geth,ehd->getd", jnp.tanh(jnp.einsum("getd,edh->geth", routed, up)), down)


def _gradients(x: Any, up: Any, down: Any) -> Any:
    return jax.grad(lambda *w: (jnp.tanh(x @ w[0]) @ w[1]).sum() ** 2, (0, 1))(up, down)


def _fused(x: Any, w: Any, out: Any) -> Any:
    q, k, v = jnp.split(x @ w, 3, -1)
    return (jnp.tanh(q * k) * v) @ out


def _cached(cache: Any, new: Any, q: Any, at: Any) -> Any:
    cache = jax.lax.dynamic_update_slice(cache, new, (0, 0, at, 0))
    return cache, jnp.einsum("bhd,bhkd->bhk", q, cache)


def _loss(x: Any, w: Any, labels: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ w), labels[..., None], -1).mean()


def _iterated(x: Any, up: Any, down: Any) -> Any:
    x = jax.lax.fori_loop(0, 3, lambda _, h: jnp.tanh(h @ up) @ down, x)
    return jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x)


def programs() -> dict[str, Program]:
    ids = (np.arange(BATCH * LENGTH, dtype=np.int32) * 7 % 32).reshape(BATCH, LENGTH)
    stacked = [((3, *shape), P(None, *spec)) for shape, spec in (UP, DOWN)]
    kernels = [((8, 3, 3, 3), P("tp")), ((8, 8, 3, 3), None)]
    return {
        "data-parallel": Program(mlp, [(TOKENS[0], P("dp", "tp")), (UP[0], P()), (DOWN[0], P())]),
        "mlp": Program(mlp, [TOKENS, UP, DOWN]),
        "one-weight-given": Program(mlp, [TOKENS, UP, (DOWN[0], None)]),
        "from-the-result": Program(
            lambda x, w: jnp.tanh(x @ w), [(TOKENS[0], None), (UP[0], None)], P("dp", None, "tp")
        ),
        "open-constraint": Program(
            lambda x, a, b: pinned(jnp.tanh(x @ a), OPEN, OPEN, "tp") @ b,
            [TOKENS, (UP[0], None), (DOWN[0], None)],
        ),
        "sharded-weights": Program(mlp, [TOKENS, (UP[0], P("dp", "tp")), (DOWN[0], P("tp", "dp"))]),
        "sequence-parallel": Program(
            lambda x, a, b: x + mlp(pinned(norm(x), "dp"), a, b),
            [(TOKENS[0], P("dp", "tp")), UP, DOWN],
            P("dp", "tp"),
        ),
        "attention": Program(attention, [TOKENS, *ATTENTION]),
        "transformer": transformer(2),
        "scan": Program(_scanned, [TOKENS, *stacked]),
        "embedding": Program(lambda t, i: t[i], [((32, WIDTH), P("tp")), (ids, P("dp"))]),
        "batched-gather": Program(
            jax.vmap(lambda t, i: t[i]), [((BATCH, 32, WIDTH), P("dp", None, "tp")), (ids, None)]
        ),
        "vocabulary-softmax": Program(lambda x, w: jax.nn.log_softmax(x @ w), [TOKENS, UP]),
        "convolution": Program(_convolved, [((BATCH, 3, 8, 8), P("dp")), *kernels]),
        "experts": Program(
            _experts, [((4, 4, 8, 16), P("tp")), ((4, 16, 32), P("tp")), ((4, 32, 16), P("tp"))]
        ),
        "sub-axes": Program(lambda x: jnp.tanh(x.reshape(2, 8, 4)) * 2, [((16, 4), P("tp"))]),
        "sharded-transformer": transformer(2, split_weights_twice=True),
        "two-axis-product": Program(
            jnp.matmul, [((32, 64), P("dp", "tp")), ((64, 16), P("dp", "tp"))], P("dp", "tp")
        ),
        "joined-axes": Program(
            lambda x, w: (x @ w).T.sum(0), [((32, 64), P(("dp", "tp"))), ((64, 16), None)]
        ),
        "fused-projection": Program(
            _fused, [TOKENS, ((WIDTH, 3 * WIDTH), P(None, "tp")), ((WIDTH, WIDTH), P("tp"))]
        ),
        "cache": Program(
            _cached,
            [
                ((4, 8, 16, 8), P("dp", "tp")),
                ((4, 8, 1, 8), None),
                ((4, 8, 8), None),
                (np.array(3, np.int32), None),
            ],
        ),
        "loss": Program(_loss, [TOKENS, UP, (ids, None)]),
        "control-flow": Program(_iterated, [TOKENS, UP, DOWN]),
        "rows": Program(
            lambda x: jnp.concatenate([jnp.cumsum(x, 2), jnp.sort(x)[..., ::2]], 2).argmax(2),
            [(TOKENS[0], P("dp", "tp"))],
        ),
        "scatter": Program(
            jax.vmap(lambda t, i, u: t.at[i].add(u)),
            [((BATCH, 32, WIDTH), P("dp", None, "tp")), (ids, None), (TOKENS[0], None)],
        ),
        "ranges": Program(
            lambda x, i: x[jnp.arange(BATCH), i], [TOKENS, (ids[:, 0] % LENGTH, None)]
        ),
        "gradients": Program(_gradients, [((8, WIDTH), P("dp")), UP, DOWN]),
    }


def parsed(text: str) -> Any:
    from jax._src.interpreters.mlir import make_ir_context
    from jaxlib.mlir import ir

    return ir.Module.parse(text, make_ir_context())


def run_shardy(module: Any) -> None:
    """Shardy's own propagation, in place."""
    from jaxlib.mlir.passmanager import PassManager

    pipeline = "builtin.module(sdy-propagation-pipeline)"
    PassManager.parse(pipeline, module.context).run(module.operation)


def compile_for_mesh(text: str) -> str:
    """XLA's partitioned form of a program's text."""
    from jaxlib import _jax

    options, devices = _jax.CompileOptions(), jax.devices("cpu")
    options.num_partitions = len(devices)
    build = options.executable_build_options
    build.use_spmd_partitioning = build.use_shardy_partitioner = True
    build.device_assignment = _jax.DeviceAssignment.create(np.arange(len(devices))[None])
    return devices[0].client.compile_and_load(text, devices, options).hlo_modules()[0].to_string()


def write(name: str, program: Program, folder: Path) -> None:
    """The program, Shardy's and our propagation, XLA's compiled forms, and JAX's results."""
    source, lowered = folder / f"{name}.mlir", program.lowered()
    source.write_text(lowered.as_text())
    sw.save(source, source)  # Now every op has a location of its own, to find it by.
    run_shardy(module := parsed(source.read_text()))
    (folder / f"{name}.shardy.mlir").write_text(module.operation.get_asm(enable_debug_info=True))
    compiled = lowered.compile()
    (folder / f"{name}.hlo").write_text(compiled.as_text())
    sw.save(sw.annotate(source), ours := folder / f"{name}.ours.mlir")
    (folder / f"{name}.ours.txt").write_text(compile_for_mesh(ours.read_text()))
    np.savez(folder / f"{name}.inputs.npz", *program.inputs())
    np.savez(folder / f"{name}.outputs.npz", *jax.tree.leaves(compiled(*program.inputs())))


if __name__ == "__main__":
    use_eight_devices()
    for each, made in programs().items():
        write(each, made, Path(sys.argv[1]))
