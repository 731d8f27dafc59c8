"""Rewriting a model and holding the result against onnxruntime on the original."""

import numpy as np
import onnx
import onnx_ir as ir

import shardwright as sw
from shardwright.formats.onnx_writer import to_proto
from shardwright.graph.values import MESH, SHARDING, dims
from shardwright.sharding.spec import parse_spec
from tests.support import assert_close, parse, random_feeds, reference


def layer_norm(p, x, w, b, eps: sw.Scalar):
    d = x - p.ReduceMean(x, axes=[-1])
    return d / p.Sqrt(p.ReduceMean(d**2, axes=[-1]) + eps) * w + b


@sw.rule(layer_norm)
def fuse_layer_norm(m, op):
    if not m.w.shape == m.b.shape == m.x.shape[-1:]:
        return sw.decline("scale and bias must span the last axis")
    return op.LayerNormalization(m.x, m.w, m.b, epsilon=m.eps)


def spelled_out(opset, *, axis=-1, swap=False, extra="", outputs="", w=(8,), mean=""):
    """A layer norm as older exporters write it."""

    def reduce(x):
        settings = [mean] * bool(mean) + [f"axes=[{axis}]"] * (opset < 18)
        attributes = f"<{', '.join(settings)}>" if settings else ""
        return f"ReduceMean{attributes}({x}{', axes' if opset >= 18 else ''})"

    def pair(a, b):
        return f"{b}, {a}" if swap else f"{a}, {b}"

    return parse(
        f"""(float[n,8,8] x) => (float[n,8,8] y{outputs}) {{
            two = Constant<value = float {{2}}>()
            mean = {reduce("x")}  d = Sub(x, mean)  square = Pow(d, two)
            variance = {reduce("square")}  padded = Add({pair("variance", "eps")})
            deviation = Sqrt(padded)  unit = Div(d, deviation)
            scaled = Mul({pair("unit", "w")})  y = Add({pair("scaled", "b")}) {extra} }}""",
        opset,
        w=w,
        b=(8,),
        eps=np.float32(0.125),
        axes=np.array([axis]),
    )


def proto(model):
    """A model as a ModelProto that the checker accepts."""
    result = to_proto(sw.load(model))
    onnx.checker.check_model(result)
    return result


def rewritten(model, rules, *sizes, tolerance=1e-5, feeds=None):
    """The rewritten model. It gives the original's outputs for each dict of symbolic sizes."""
    result = sw.rewrite(model, rules)
    saved = proto(result)
    assert [v.name for v in saved.graph.input] == [v.name for v in model.graph.input]
    assert [v.name for v in saved.graph.output] == [v.name for v in model.graph.output]
    for bound in sizes or [{}]:
        given = random_feeds(model, **bound) | (feeds or {})
        assert_close(reference(saved, given), reference(model, given), tolerance)
    return result


def ops(model):
    """The op types in the main graph and its subgraphs, other than Constant."""
    return [node.op_type for node in model.graph.all_nodes() if node.op_type != "Constant"]


def values(graph):
    """A graph's values by name."""
    return ir.convenience.create_value_mapping(graph)


def annotate(model, mesh, value, spec):
    """Give a value of a model a sharding, and return that."""
    model.graph.meta[MESH] = mesh
    value.meta[SHARDING] = parse_spec(spec, dims(value), mesh)
    return value.meta[SHARDING]
