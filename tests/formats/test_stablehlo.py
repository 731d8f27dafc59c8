"""StableHLO's forms are read alike, written back without loss, and run under XLA."""

import collections
import subprocess
import sys

import numpy as np
import pytest

import shardwright as sw
from shardwright.formats.stablehlo.dialects import is_stablehlo

jax = pytest.importorskip("jax")

from jax._src.interpreters.mlir import make_ir_context  # noqa: E402
from jaxlib.mlir import ir as mlir  # noqa: E402

from shardwright.formats.stablehlo.xla import XlaProgram  # noqa: E402

PROGRAM = """
module @m attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["x"=2]>
  func.func public @main(%x: tensor<4x2xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {?}]>})
      -> (tensor<4xf32> {jax.result_info = "[0]"}, tensor<4x2xf32>, tensor<4xf32>) {
    %b = stablehlo.constant dense<[1.5, 0x7FC1, -0.0]> : tensor<3xbf16>
    %s = stablehlo.constant dense<2.0> : tensor<1000x1000xbf16>
    %q = stablehlo.constant dense<[-8, 7]> : tensor<2xi4>
    %p = stablehlo.constant dense<true> : tensor<9xi1>
    %e = stablehlo.constant dense<> : tensor<0xf32>
    %c = stablehlo.constant dense<[(1.0, 2.0), (3.0, -4.0)]> : tensor<2xcomplex<f32>>
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %0 = sdy.sharding_constraint %x <@mesh, [{"x"}, {}]> : tensor<4x2xf32>
    %1 = sdy.named_computation<"twice">(%0) (%a: tensor<4x2xf32>) {
      %t = func.call @twice(%a) : (tensor<4x2xf32>) -> tensor<4x2xf32>
      sdy.return %t : tensor<4x2xf32>
    } : (tensor<4x2xf32>) -> tensor<4x2xf32>
    %2 = stablehlo.reduce(%1 init: %zero) applies stablehlo.add across dimensions = [1]
        : (tensor<4x2xf32>, tensor<f32>) -> tensor<4xf32>
    return %2, %x, %2 : tensor<4xf32>, tensor<4x2xf32>, tensor<4xf32>
  }
  func.func private @twice(%a: tensor<4x2xf32>) -> tensor<4x2xf32> {
    %0 = stablehlo.add %a, %a {note = [1.0 : f32, "text"]} : tensor<4x2xf32>
    return %0 : tensor<4x2xf32>
  }
}
"""


def printed(data):
    with make_ir_context():
        return str(mlir.Module.parse(data))


def from_text(tmp_path, text):
    (tmp_path / "in.mlir").write_text(text)
    return sw.load(tmp_path / "in.mlir")


def names(values):
    return [value.name for value in values]


@pytest.mark.parametrize("suffix", [".mlir", ".mlirbc"])
def test_a_program_is_written_back_without_loss(tmp_path, suffix):
    model, out = from_text(tmp_path, PROGRAM), tmp_path / f"out{suffix}"
    assert is_stablehlo(model)
    sw.save(model, out)
    assert printed(out.read_bytes()) == printed(PROGRAM)
    sw.save(out, tmp_path / f"again{suffix}")
    assert printed((tmp_path / f"again{suffix}").read_bytes()) == printed(PROGRAM)


def test_xla_runs_a_sharded_program_on_one_device(tmp_path):
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    outputs = XlaProgram(from_text(tmp_path, PROGRAM)).run({"arg0": x})
    assert list(outputs) == ["result[0]", "result[1]", "result[2]"]
    np.testing.assert_array_equal(outputs["result[0]"], 2 * x.sum(1))
    with pytest.raises(sw.ShardwrightError, match=r"'arg0' is float32\[4, 2\]"):
        XlaProgram(from_text(tmp_path, PROGRAM)).run({"arg0": x.T})


@pytest.mark.parametrize("form", ["object", "file", "artifact", "text"])
def test_an_export_keeps_its_names_and_symbolic_sizes(tmp_path, form):
    def model(params, x):
        return {"logits": x @ params["w"]}

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*batch, 3"), np.float32)
    w, x = np.ones((3, 2), np.float32), np.arange(12, dtype=np.float32).reshape(4, 3)
    exported = jax.export.export(jax.jit(model))({"w": w}, spec)
    forms = {"file": exported.serialize(), "artifact": exported.mlir_module_serialized}
    (tmp_path / "model.bin").write_bytes(forms.get(form, exported.mlir_module().encode()))
    sw.save(exported if form == "object" else tmp_path / "model.bin", tmp_path / "copy.mlir")
    loaded = sw.load(tmp_path / "copy.mlir")
    assert names(loaded.graph.inputs) == ["params['w']", "x"]
    assert str(loaded.graph.inputs[1].shape) == "[2*batch,3]"
    program = XlaProgram(loaded)
    np.testing.assert_array_equal(
        program.run({"params['w']": w, "x": x})["result['logits']"], x @ w
    )
    with pytest.raises(sw.ShardwrightError, match="polymorphic shapes"):
        program.run({"params['w']": w, "x": x[:3]})


def test_dropped_arguments_and_the_platform_index_follow_the_python_function(tmp_path):
    pair = collections.namedtuple("Pair", "unused used")
    jax.export.register_namedtuple_serialization(pair, serialized_name="tests.Known")
    x = np.arange(3, dtype=np.float32)
    function = jax.jit(lambda p: p.used * 2)
    data = jax.export.export(function, platforms=["cuda", "cpu"])(pair(np.int32(1), x)).serialize()
    (tmp_path / "f.bin").write_bytes(data.replace(b"tests.Known", b"tests.Other"))
    model = sw.load(tmp_path / "f.bin")
    assert names(model.graph.inputs) == ["arg0", "p.used"]
    outputs = XlaProgram(model).run({"arg0": np.int32(1), "p.used": x})
    np.testing.assert_array_equal(outputs["result"], 2 * x)


RESOURCE = """func.func @forward() -> tensor<2xf32> {
  %0 = stablehlo.constant dense_resource<w> : tensor<2xf32>
  return %0 : tensor<2xf32>
}"""


def test_constants_in_resources_are_read(tmp_path):
    blob = '{-# dialect_resources: {builtin: {w: "0x040000000000803F00000040"}} #-}'
    outputs = XlaProgram(from_text(tmp_path, RESOURCE + blob)).run({})
    assert outputs["result"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"module {}", "no function @main"),
        (b"\nfunc.func @main() { stablehlo.nonsense }", "line 2"),
        (b"\xff\xfe\x00garbage", "not valid StableHLO"),
        (b"ML\xefR\rStableHLO_v1.15.0\x00\x01", "cut short"),
        (b"<\x00\x00\x00ML\xefR", "not a jax.export file"),
        (b"func.func private @f(tensor<!quant.uniform<i8:f32, 0.5>>)", "lacks the dialect 'quant'"),
        (RESOURCE.encode(), "lacks the data of the constant w"),
    ],
)
def test_a_bad_file_is_named(tmp_path, data, message):
    (tmp_path / "bad.mlir").write_bytes(data)
    with pytest.raises(sw.ShardwrightError, match=rf"bad\.mlir.*{message}"):
        sw.load(tmp_path / "bad.mlir")


def test_without_jax_the_error_says_what_to_install(tmp_path):
    (tmp_path / "m.mlir").write_text(PROGRAM)
    code = "import sys; sys.modules['jax'] = None; import shardwright as sw; sw.load('m.mlir')"
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "ShardwrightError: StableHLO needs jax" in run.stderr
    assert "shardwright[stablehlo]" in run.stderr
