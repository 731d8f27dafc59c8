"""A size-1 dimension is expanded on each device, to that device's share and no further."""

import onnx
import pytest

import shardwright as sw
from tests.rewriting.support import proto
from tests.splitting import assert_same_when_split, kinds
from tests.support import parse

SPLITS = {
    "height": ({"h": 2}, "_, _, h, _"),
    "width": ({"w": 2}, "_, _, _, w"),
    "uneven width": ({"w": 5}, "_, _, _, w"),
    "block": ({"h": 2, "w": 2}, "_, _, h, w"),
    "tiles": ({"h": 2, "w": 2}, "_, _, (2:h, 32), (3:w, 32)"),
    "batch and channel": ({"h": 2, "w": 2}, "h, w, _, _"),
}
NARROW = ["2,3,64,1", "2,3,1,96", "2,1,64,96", "1,3,64,96", "1,1,1,1", "96"]


def legalized(text, **weights):
    return proto(sw.rewrite(parse(text, **weights), ["legalize-broadcast"]))


def expanded_shapes(folder):
    """The shape of each Expand's result on device 0, as ONNX's own inference finds it."""
    for file in (folder / "device_0").glob("*.onnx"):
        segment = onnx.load(file)
        del segment.graph.value_info[:]
        graph = onnx.shape_inference.infer_shapes(segment, data_prop=True).graph
        types = {v.name: v.type.tensor_type for v in [*graph.value_info, *graph.output]}
        for node in (node for node in graph.node if node.op_type == "Expand"):
            yield [dim.dim_value for dim in types[node.output[0]].shape.dim]


@pytest.mark.parametrize("narrow", NARROW)
@pytest.mark.parametrize("split", SPLITS)
def test_no_communication_in_either_order(split, narrow):
    mesh, spec = SPLITS[split]
    model = legalized(
        f"""(float[2,3,64,96] a, float[{narrow}] b) => (float[2,3,64,96] y, float[2,3,64,96] z) {{
            y = Sub(a, b)  z = Sub(b, a) }}"""
    )
    assert [node.op_type for node in model.graph.node].count("Expand") == 2
    shard = dict.fromkeys("ayz", spec)
    assert kinds(assert_same_when_split(model, mesh=mesh, shard=shard)) == []


@pytest.mark.parametrize("split", ["height", "width", "block"])
def test_both_sides_with_symbolic_sizes(split):
    mesh, spec = SPLITS[split]
    model = legalized(
        "(float[1,2,n,1] a, float[1,1,1,m] b) => (float[1,2,n,m] y) { y = Div(a, b) }"
    )
    sizes = {"n": 5, "m": 4}, {"n": 1, "m": 3}
    assert kinds(assert_same_when_split(model, sizes=sizes, mesh=mesh, shard={"y": spec})) == []


def test_a_device_expands_only_to_its_own_tiles(tmp_path):
    mesh, spec = SPLITS["tiles"]
    # Concat needs the expansion done, where an elementwise op could do it implicitly.
    model = legalized(
        """(float[2,3,64,96] a, float[2,3,64,1] b) => (float[4,3,64,96] y) {
            s = Shape(a)  wide = Expand(b, s)  y = Concat<axis=0>(a, wide) }"""
    )
    parts = assert_same_when_split(model, mesh=mesh, shard=dict.fromkeys(["a", "wide", "y"], spec))
    parts.save(tmp_path / "parts")
    assert kinds(parts) == []
    assert list(expanded_shapes(tmp_path / "parts")) == [[2, 3, 32, 64]]


def test_batch_dims_of_a_product():
    model = legalized("(float[n,4,3,8] x) => (float[n,4,3,6] y) { y = MatMul(x, w) }", w=(8, 6))
    shard = {"x": "dp, _, _, _", "w": "_, tp"}
    assert kinds(assert_same_when_split(model, mesh={"dp": 2, "tp": 2}, shard=shard)) == []
