import numpy as np
import onnx

from shardwright.api.models import load_with_shapes
from shardwright.formats.onnx_writer import to_proto
from shardwright.graph.names import values_by_name
from shardwright.graph.regions import Regions
from tests.support import assert_close, parse, random_feeds, reference

BRANCHING = """(float[n,4] x, float[n,4] mask, bool c) => (float[n,4] y) {
    a = Relu(x)
    m = Neg(mask)
    t = Transpose(w)
    b = MatMul(a, t)
    d = If(c) <then_branch = yes () => (float[n,4] p) { p = Add(b, m) },
               else_branch = no () => (float[n,4] q) { q = Mul(b, v) }>
    y = Tanh(d)
}"""


def opened(proto):
    model = load_with_shapes(proto)
    return model, Regions(model.graph), {k: v[0] for k, v in values_by_name(model).items()}


def names(values):
    return [value.name for value in values]


def test_a_region_follows_captures_and_takes_its_constants_along():
    proto = parse(BRANCHING, w=(4, 4), v=(4,))
    model, regions, value = opened(proto)
    region = regions.between([value["a"]], [value["d"]])
    assert [node.op_type for node in region.nodes] == ["Transpose", "MatMul", "If"]
    assert (names(region.inputs), names(region.weights)) == (["a", "c", "m"], ["w", "v"])
    cut = to_proto(region.to_model(model))
    onnx.checker.check_model(cut, full_check=True)
    for c in True, False:
        feeds = random_feeds(proto) | {"c": np.array(c)}
        inner = {"a": np.maximum(feeds["x"], 0), "m": -feeds["mask"], "c": feeds["c"]}
        assert_close([np.tanh(reference(cut, inner)[0])], reference(proto, feeds))


def test_outputs_are_what_the_rest_reads_or_captures():
    _, regions, value = opened(parse(BRANCHING, w=(4, 4), v=(4,)))
    region = regions.of(value[name].producer() for name in "bma")
    assert (names(region.inputs), names(region.outputs)) == (["x", "mask", "t"], ["m", "b"])
    assert regions.with_constants(region.nodes) == {*region.nodes, value["t"].producer()}


def test_convexity_sees_paths_through_captures():
    _, regions, value = opened(parse(BRANCHING, w=(4, 4), v=(4,)))
    assert not regions.is_convex(value[name].producer() for name in "my")
    assert regions.is_convex(value[name].producer() for name in "mdy")
    assert regions.is_convex(value[name].producer() for name in "am")


def test_a_source_outranks_the_node_that_makes_it():
    text = """(float[4] x) => (float[2] y) { a, b = Split<num_outputs=2>(x)  y = Sub(a, b) }"""
    model, regions, value = opened(parse(text))
    cut = to_proto(regions.between([value["x"], value["b"]], [value["y"]]).to_model(model))
    feeds = {"x": np.float32([1, 2, 3, 4]), "b": np.float32([10, 20])}
    assert reference(cut, feeds)[0].tolist() == [-9, -18]


def test_only_the_functions_that_are_called_come_along():
    header = '<domain: "local", opset_import: ["": 20, "local": 1]>'
    functions = f"""{header} Inner (a) => (b) {{ b = Neg(a) }}
                    {header} Outer (a) => (b) {{ b = local.Inner(a) }}
                    {header} Other (a) => (b) {{ b = Abs(a) }}"""
    text = "(float[2] x) => (float[2] y) { h = local.Other(x)  y = local.Outer(h) }"
    model, regions, value = opened(parse(text, functions=functions))
    cut = to_proto(regions.between([value["h"]], [value["y"]]).to_model(model))
    assert {function.name for function in cut.functions} == {"Inner", "Outer"}
    assert reference(cut, {"h": np.float32([1, -2])})[0].tolist() == [-1, 2]
