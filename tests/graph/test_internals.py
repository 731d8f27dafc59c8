"""The shortcuts agree with onnx-ir's public API, which a new release could change."""

import onnx_ir as ir

from models import tiny
from shardwright.graph import internals


def graph_and_middle():
    graph = ir.from_proto(tiny.transformer(1, 16)).graph
    return graph, next(node for node in graph if node.op_type == "Softmax")


def test_reading_sees_what_the_public_api_sees():
    graph, softmax = graph_and_middle()
    graph.remove(softmax)
    assert internals.listed(graph) == list(graph)
    for node in graph:
        assert internals.attributes_of(node) == dict(node.attributes)
        assert internals.use_count(node.outputs[0]) == len(node.outputs[0].uses())
    assert not internals.notes(softmax) and internals.forget(softmax, "key") is None
    softmax.meta["key"] = 1
    assert internals.notes(softmax) == {"key": 1} and internals.forget(softmax, "key") == 1
    assert "key" not in softmax.meta


def test_a_subclass_of_value_is_a_value():
    things = [ir.Value(), type("Own", (ir.Value,), {})(), 1, None, ir.tensor(1)]
    assert list(map(internals.is_value, things)) == [True, True, False, False, False]


def test_editing_leaves_what_the_public_api_leaves():
    def short(graph, old, new):
        internals.link_before(old, new)
        internals.move_readers(old.outputs[0], new[-1].outputs[0])
        internals.detach_inputs(old)
        internals.unlink(old)

    def public(graph, old, new):
        graph.insert_before(old, new)
        old.outputs[0].replace_all_uses_with(new[-1].outputs[0])
        graph.remove(old, safe=True)

    outcomes = []
    for edit in (short, public):
        graph, softmax = graph_and_middle()
        first = ir.node("Neg", softmax.inputs)
        edit(graph, softmax, [first, ir.node("Exp", first.outputs)])
        uses = [[(n.name, i) for n, i in node.outputs[0].uses()] for node in (*graph, softmax)]
        outcomes.append((ir.to_proto(graph), uses, len(graph), softmax.graph, softmax.inputs))
    assert outcomes[0] == outcomes[1]
