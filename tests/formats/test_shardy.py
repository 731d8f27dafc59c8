"""Shardy's annotations: read, kept, propagated and written."""

import re

import numpy as np
import onnx
import pytest

import shardwright as sw
from shardwright.graph.nodes import all_graphs, all_values
from shardwright.graph.values import mesh_of, sharding_of
from shardwright.sharding.spec import format_spec
from tests.support import assert_close, parse, shardwright

jax = pytest.importorskip("jax")

T = "tensor<8x8xf32>"
MESH = 'sdy.mesh @mesh = <["x"=2, "y"=4]>'


def on(dims, rest="", mesh="@mesh"):
    return f"{{sdy.sharding = #sdy.sharding<{mesh}, [{dims}]{rest}>}}"


def added(a="", b="", result="", mesh=MESH):
    return f"""{mesh}
    func.func @main(%a: {T} {a}, %b: {T} {b}) -> ({T} {result}) {{
      %0 = stablehlo.add %a, %b : {T}
      return %0 : {T}
    }}"""


EVERYTHING = f"""{MESH}
sdy.mesh @line = <["z"=8], device_ids=[7, 6, 5, 4, 3, 2, 1, 0]>
func.func @main(%a: {T} {on('{"x"}p1, {?}', ', replicated={"y"}')},
                %b: {T} {on('{"y":(1)2}, {"y":(2)2, ?}')})
    -> ({T} {on('{"z"}, {}', mesh="@line")}) {{
  %0 = stablehlo.add %a, %b
      {{sdy.sharding = #sdy.sharding_per_value<[<@mesh, [{{"x", "y"}}, {{}}]>]>}} : {T}
  %1 = sdy.sharding_constraint %0 <@mesh, [{{}}, {{"y", ?}}p2]> : {T}
  %2 = sdy.named_computation<"block">(%1) in_shardings=[<@mesh, [{{"y"}}, {{}}]>]
      out_shardings=[<@mesh, [{{"x"}}, {{?}}]>] (%in: {T}) {{
    %t = stablehlo.tanh %in : {T}
    sdy.return %t : {T}
  }} : ({T}) -> {T}
  %3 = func.call @negated(%2) : ({T}) -> {T}
  return %3 : {T}
}}
func.func private @negated(%v: {T} {on('{}, {"x"}')}) -> ({T} {on('{"y"}, {"x"}')}) {{
  %0 = stablehlo.negate %v : {T}
  return %0 : {T}
}}"""


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "in.mlir").write_text(text)
        return tmp_path / "in.mlir"

    return write


def text_of(model, tmp_path):
    sw.save(model, tmp_path / "out.mlir")
    return (tmp_path / "out.mlir").read_text()


def said(text):
    return sorted(re.findall(r"<@\w+, \[[^\]]*\][^>]*>", text))


def spec(value):
    return sharding_of(value) and format_spec(sharding_of(value))


def specs(model):
    return [spec(value) for value in (*model.graph.inputs, *model.graph.outputs)]


def assert_splits(path, function, tmp_path):
    rng = np.random.default_rng(0)
    feeds = {v.name: rng.normal(size=(8, 8)).astype("f") for v in sw.load(path).graph.inputs}
    parts = sw.partition(path)
    parts.save(tmp_path / "parts")
    with sw.Session(tmp_path / "parts", threads=1) as session:
        assert_close(session.run(None, feeds), [function(*feeds.values())])
    return parts


def test_every_kind_is_read(file):
    model = sw.load(file(EVERYTHING))
    assert mesh_of(model).sizes == {"x": 2, "y": 4}
    found = {spec(v) for graph in all_graphs(model) for v in all_values(graph)}
    assert found >= {"x, ?", "x+y, _", "_, y?", "y, _", "_, x", "y, x"}
    rows, columns = sharding_of(model.graph.inputs[1]).dims
    held = [[d.indices(8, {"y": y})[0] for d in (rows, columns)] for y in range(4)]
    assert held == [[0, 0], [0, 4], [4, 0], [4, 4]]
    backwards = sharding_of(model.graph.outputs[0]).dims[0]
    assert list(backwards.indices(8, {"x": 0, "y": 1})) == [6]


def test_a_round_trip_keeps_every_word(file, tmp_path):
    assert said(text_of(file(EVERYTHING), tmp_path)) == said(EVERYTHING)
    assert sw.validate(file(EVERYTHING), tmp_path / "out.mlir").passed


def test_partition_needs_no_options(file, tmp_path):
    parts = assert_splits(file(EVERYTHING), lambda a, b: -np.tanh(a + b), tmp_path)
    assert parts.mesh == {"x": 2, "y": 4}


def test_a_named_computation_takes_its_operand_as_it_says(file, tmp_path):
    text = f"""{MESH}
    func.func @main(%a: {T}) -> {T} {{
      %0 = sdy.named_computation<"f">(%a) in_shardings=[<@mesh, [{{"y"}}, {{}}]>] (%in: {T}) {{
        %t = stablehlo.tanh %in : {T}
        %u = stablehlo.sine %t : {T}
        sdy.return %u : {T}
      }} : ({T}) -> {T}
      return %0 : {T}
    }}"""
    annotated = sw.annotate(file(text))
    assert specs(annotated) == ["y?, ?"] * 2
    assert re.search(r'tanh .*\[\{"y", \?\}, \{\?\}\]', text_of(annotated, tmp_path))


@pytest.mark.parametrize(("first", "second", "wins"), [(0, 1, "x?, ?"), (1, 0, "?, x?")])
def test_the_earlier_priority_wins(file, first, second, wins):
    text = added(on(f'{{"x"}}p{first}, {{}}'), on(f'{{}}, {{"x"}}p{second}'))
    assert specs(sw.annotate(file(text))) == ["x, _", "_, x", wins]


def test_a_replicated_axis_is_not_added(file):
    text = added(on('{"x"}, {"y"}'), on("{?}, {?}", ', replicated={"y"}'))
    assert specs(sw.annotate(file(text)))[1].replace("?", "") in ("x, ", "x, _")


def test_sub_axes_that_a_reshape_makes_are_written(file, tmp_path):
    text = f"""{MESH}
    func.func @main(%a: tensor<8xf32> {on('{"y"}')}) -> tensor<2x4xf32> {{
      %0 = stablehlo.reshape %a : (tensor<8xf32>) -> tensor<2x4xf32>
      return %0 : tensor<2x4xf32>
    }}"""
    assert '[{"y":(1)2, ?}, {"y":(2)2, ?}]' in text_of(sw.annotate(file(text)), tmp_path)


def test_a_layout_that_shardy_lacks_survives(file, tmp_path):
    shard = {"arg0": "(2, 4:tp), _", "arg1": "(8:tp[5,3]), _"}
    annotated = sw.annotate(file(added(mesh="")), mesh={"tp": 2}, shard=shard)
    assert 'sdy.mesh @mesh = <["tp"=2]>' in text_of(annotated, tmp_path)
    assert specs(sw.load(tmp_path / "out.mlir")) == specs(annotated)
    again = text_of(tmp_path / "out.mlir", tmp_path)
    assert "(2, 4:tp)" in again


def test_axis_names_that_we_reserve(file, tmp_path):
    text = added(on('{"pp"}, {"my axis"}'), mesh='sdy.mesh @mesh = <["pp"=2, "my axis"=2]>')
    assert assert_splits(file(text), np.add, tmp_path).mesh == {"axis_pp": 2, "my_axis": 2}
    assert '[{"pp", ?}, {"my axis", ?}]' in text_of(sw.annotate(file(text)), tmp_path)


def test_a_mesh_written_in_place(file, tmp_path):
    text = added(on('{"a"}, {}', mesh='mesh<["a"=2]>'), mesh="")
    assert 'mesh<["a"=2]>, [{"a", ?}, {?}]' in text_of(sw.annotate(file(text)), tmp_path)


def test_another_mesh_replaces_the_programs(file, tmp_path):
    annotated = sw.annotate(file(EVERYTHING), mesh={"dp": 2}, shard={"arg0": "dp, _"})
    text = text_of(annotated, tmp_path)
    assert '"x"' not in text and "@line" not in text and '<["dp"=2]>' in text
    assert sw.validate(file(EVERYTHING), tmp_path / "out.mlir").passed


def test_close_and_clear(file, tmp_path):
    closed = text_of(sw.rewrite(file(EVERYTHING), ["close-shardings"]), tmp_path)
    assert "?" not in closed and '[{"y":(1)2}, {"y":(2)2}]' in closed
    cleared = text_of(sw.rewrite(file(EVERYTHING), ["clear-shardings"]), tmp_path)
    assert "sdy.sharding" not in cleared and "sdy.mesh" not in cleared


def test_inlining_keeps_a_functions_shardings(file, tmp_path):
    text = text_of(sw.rewrite(file(EVERYTHING), ["inline"]), tmp_path)
    assert "call" not in text and set(said(text)) == set(said(EVERYTHING))


def test_the_command_keeps_the_program_and_the_split(file, tmp_path):
    done = shardwright("annotate", file(EVERYTHING), "-o", tmp_path / "out.mlir")
    assert done.code == 0, done.err
    text = (tmp_path / "out.mlir").read_text()
    assert "named_computation" in text and "call @negated" in text
    before, after = (sw.partition(tmp_path / name) for name in ("in.mlir", "out.mlir"))
    assert [(c.kind, c.axes) for c in before.collectives] == [
        (c.kind, c.axes) for c in after.collectives
    ]


def test_annotations_reach_onnx(file, tmp_path):
    sw.save(file(added(on('{"x"}, {"y", ?}'))), tmp_path / "out.onnx")
    assert specs(sw.load(tmp_path / "out.onnx"))[0] == "x, y?"


def test_a_mesh_past_the_limit_is_refused_only_for_splitting(file, tmp_path):
    path = file(added(on('{"x"}, {}'), mesh='sdy.mesh @mesh = <["x"=8192]>'))
    assert said(text_of(path, tmp_path)) == said(path.read_text())
    with pytest.raises(sw.ShardwrightError, match=r"in\.mlir .* limit is 4096"):
        sw.partition(path)


def test_a_wrong_axis_is_one_error(file, tmp_path):
    done = shardwright("partition", file(added(on('{"q"}, {}'))), "-o", tmp_path / "parts")
    assert done.code == 2 and "in.mlir" in done.err and '"q"' in done.err


def test_each_call_is_annotated_as_it_lies(file, tmp_path):
    text = f"""{MESH}
    func.func @main(%a: {T} {on('{"x"}, {}')}, %b: {T} {on('{}, {"y"}')}) -> ({T}, {T}, {T}) {{
      %0 = func.call @outer(%a) : ({T}) -> {T}
      %1 = func.call @outer(%b) : ({T}) -> {T}
      %2 = func.call @outer(%0) : ({T}) -> {T}
      return %0, %1, %2 : {T}, {T}, {T}
    }}
    func.func private @outer(%v: {T}) -> {T} {{
      %0 = func.call @inner(%v) : ({T}) -> {T}
      return %0 : {T}
    }}
    func.func private @inner(%v: {T}) -> {T} {{
      %0 = stablehlo.sine %v : {T}
      %1 = stablehlo.tanh %0 : {T}
      return %1 : {T}
    }}"""
    closed = sw.rewrite(sw.annotate(file(text)), ["close-shardings"])
    assert text_of(closed, tmp_path).count("func.func private") == 4
    assert sw.validate(file(text), tmp_path / "out.mlir").passed
    assert not sw.partition(tmp_path / "out.mlir").collectives


SOFTMAX = "(float[n,8] x) => (float[n,8] y) { h = MatMul(x, w) y = Softmax(h) }"


def test_an_onnx_model_is_annotated_in_shardys_words(tmp_path):
    onnx.save(parse(SOFTMAX, w=(8, 8)), tmp_path / "in.onnx")
    options = "--mesh", "dp=2", "--shard", "x=dp,_", "--dim", "n=4"
    done = shardwright("annotate", tmp_path / "in.onnx", "-o", tmp_path / "out.mlir", *options)
    assert done.code == 0, done.err
    assert re.search(r'exponential .*\[\{"dp", \?\}, \{\?\}\]', (tmp_path / "out.mlir").read_text())
    assert not sw.partition(sw.rewrite(tmp_path / "out.mlir", ["close-shardings"])).collectives


def test_what_is_implied_does_not_stand_in_the_way_of_fusion(tmp_path):
    exported = jax.export.export(jax.jit(lambda x: jax.nn.softmax(x * 2)))(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), "float32")
    )
    annotated = sw.annotate(exported, mesh={"dp": 2}, shard={"x": "dp, _"})
    assert re.search(r'exponential .*\[\{"dp", \?\}, \{\?\}\]', text_of(annotated, tmp_path))
    sw.save(tmp_path / "out.mlir", tmp_path / "out.onnx")
    assert "Softmax" in [node.op_type for node in sw.load(tmp_path / "out.onnx").graph]


@pytest.mark.parametrize("seed", range(12))
def test_any_sub_axes_spread_and_split(seed, file, tmp_path):
    rng = np.random.default_rng(seed)
    # No two of these can be joined into one, which Shardy would demand.
    pieces = list(rng.permutation(['"x"', '"y":(1)2', '"y":(4)2']))[: rng.integers(1, 4)]
    cut = rng.integers(len(pieces) + 1)
    dims = [", ".join(pieces[:cut]), ", ".join(pieces[cut:])]
    mesh = 'sdy.mesh @mesh = <["x"=2, "y"=8]>'
    path = file(added(on(", ".join(f"{{{d}}}" for d in dims)), mesh=mesh))
    opened = ", ".join(f"{{{d}, ?}}" if d else "{?}" for d in dims)
    assert text_of(sw.annotate(path), tmp_path).count(f"[{opened}]") == 3
    assert not assert_splits(path, np.add, tmp_path).collectives


def test_an_unused_constraint_is_about_its_operand(file):
    constraint = f'%1 = sdy.sharding_constraint %0 <@mesh, [{{"x"}}, {{}}]> : {T}\nreturn'
    assert specs(sw.annotate(file(added().replace("return", constraint))))[0] == "x?, ?"
