"""Lowering a program and comparing onnxruntime's results with those of JAX or XLA."""

import tempfile
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

import shardwright as sw
from tests.rules.stablehlo.corpus import run_onnx

jax = pytest.importorskip("jax")


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def integers(low, high, *shape, dtype=np.int32):
    return np.random.default_rng(shape).integers(low, high, shape, dtype)


def assert_agree(actual, expected, units=None):
    """Floats agree to `units` in their last place, or else to 16 in that of the largest one."""
    for got, want in zip(actual, map(np.asarray, expected), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind in "iub":
            np.testing.assert_array_equal(got, want)
            continue
        info = ml_dtypes.finfo(want.dtype)
        got, want = got.astype(np.float64), want.astype(np.float64)
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        relative, absolute = (0, 16 * scale) if units is None else (units, 0)
        eps, flushed = float(info.eps), float(info.tiny)  # XLA flushes subnormal numbers to 0
        np.testing.assert_allclose(got, want, relative * eps, absolute * eps + flushed)


def count_ops(graph):
    """How often each op occurs, in subgraphs too."""
    counts = Counter(node.op_type for node in graph.node if node.op_type != "Constant")
    inner = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
    return sum(map(count_ops, inner), counts)


def check(source, cases, units=None):
    """Lower once, and run each pair of inputs and expected outputs. Returns the ops."""
    with tempfile.TemporaryDirectory() as folder:
        sw.save(source, path := Path(folder) / "model.onnx")
        model = onnx.load(path)
        onnx.checker.check_model(model, full_check=True)
        assert [entry.domain for entry in model.opset_import] == [""]
        for inputs, expected in cases:
            feeds = dict(zip((value.name for value in model.graph.input), inputs, strict=True))
            for optimize in (False, True):
                assert_agree(run_onnx(path, feeds, optimize), expected, units)
    return count_ops(model.graph)


def matches_jax(function, *inputs, shapes=None, more=(), units=None):
    """`shapes` makes sizes symbolic, as in `["b, _", None]`, and `more` holds other inputs."""
    with jax.enable_x64(True):
        jitted = jax.jit(function)
        specs = jax.export.symbolic_args_specs(list(inputs), shapes) if shapes else inputs
        cases = [(given, jax.tree.leaves(jitted(*given))) for given in (inputs, *more)]
        return check(jax.export.export(jitted)(*specs), cases, units)


def load_text(text):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "model.mlir").write_text(text)
        return sw.load(path)


def program(inputs, results, body):
    """`@main`, whose arguments are %a, %b and so on and whose results are %0, %1 and so on."""
    from shardwright.formats.stablehlo.tensors import tensor_type

    def kind(x):
        return tensor_type(ir.DataType.from_numpy(x.dtype), x.shape)

    arguments = ", ".join(f"%{name}: {kind(x)}" for name, x in zip("abcdef", inputs, strict=False))
    types = ", ".join(f"tensor<{result}>" for result in results)
    returned = ", ".join(f"%{index}" for index in range(len(results)))
    return load_text(
        f"func.func @main({arguments}) -> ({types}) {{\n{body}\nreturn {returned} : {types}\n}}"
    )


def matches_xla(inputs, results, body, units=None):
    from shardwright.formats.stablehlo.xla import XlaProgram

    model = program(inputs, results, body)
    expected = XlaProgram(model).run({f"arg{i}": x for i, x in enumerate(inputs)})
    return check(model, [(inputs, list(expected.values()))], units)
