import random

import networkx as nx
import pytest

from models import tiny
from shardwright.api.models import load_with_shapes
from shardwright.graph.repeats import find_repeats
from shardwright.graph.view import dependencies
from tests.support import parse


def found(model):
    graph = load_with_shapes(model).graph
    return [[[n.outputs[0].name for n in x] for x in r.layers] for r in find_repeats(graph)]


def chain(*steps):
    """Each step reads the last one's result as `$`."""
    nodes = [f"v{i + 1} = {step.replace('$', f'v{i}')}" for i, step in enumerate(steps)]
    return parse(f"(float[n,4] v0) => (float[n,4] v{len(steps)}) {{ {' '.join(nodes)} }}", w=(4, 4))


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"cache": True, "kv_heads": 2}])
def test_a_transformer_is_cut_between_its_layers(options):
    ((*layers,),) = found(tiny.transformer(layers=5, **options))
    assert len(layers) == 5
    for index, names in enumerate(layers):
        assert all(name.startswith((f"layers.{index}.", f"present.{index}.")) for name in names)


def test_the_order_of_the_file_does_not_matter():
    model = tiny.transformer(layers=3)
    expected = [sorted(layer) for layer in found(model)[0]]
    graph, rng = load_with_shapes(model).graph, random.Random(0)
    ranks = {node: rng.random() for node in graph}
    order = nx.lexicographical_topological_sort(dependencies(graph), key=ranks.get)
    protos = {node.name: node for node in tiny.transformer(layers=3).graph.node}
    del model.graph.node[:]
    model.graph.node.extend(protos[node.name] for node in order)
    assert [sorted(layer) for layer in found(model)[0]] == expected


def test_a_layer_with_another_attribute_is_not_a_copy():
    steps = [x for a in (1, 1, 2, 1, 1) for x in ("MatMul($, w)", f"Elu<alpha={a}.0>($)")]
    assert found(chain(*steps)) == [[["v1", "v2"], ["v3", "v4"], ["v7", "v8"], ["v9", "v10"]]]


def test_the_same_ops_wired_otherwise_are_not_a_copy():
    steps = ["Relu($)", "Sub($, v0)", "Relu($)", "Sub(v0, $)"]
    assert found(chain(*steps)) == []


def test_subgraphs_are_compared():
    def branch(op):
        then = f"then_branch = t() => (float[n,4] a) {{ a = {op}($) }}"
        return f"If<{then}, else_branch = e() => (float[n,4] b) {{ b = Abs($) }}>(c)"

    def model(*ops):
        made = chain(*(x for op in ops for x in (branch(op), "MatMul($, w)")))
        made.graph.input.extend(parse("(bool c) => (bool c) {}").graph.input)
        return made

    assert len(found(model("Neg", "Neg"))) == 1
    assert found(model("Neg", "Exp")) == []


def test_each_of_two_towers_has_its_layers():
    towers = [
        f"{t}m{i} = MatMul({f'{t}{i - 1}' if i else 'x'}, w) {t}{i} = {op}({t}m{i})"
        for t, op in (("a", "Relu"), ("b", "Tanh"))
        for i in range(3)
    ]
    text = f"(float[n,4] x) => (float[n,4] y) {{ {' '.join(towers)} y = Add(a2, b2) }}"
    assert [len(layers) for layers in found(parse(text, w=(4, 4)))] == [3, 3]


def test_a_graph_without_nodes_has_no_layers():
    assert found(parse("(float[2] x) => (float[2] x) {}")) == []
