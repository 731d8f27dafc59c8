from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright as sw
from shardwright.graph.nodes import all_graphs, all_values
from shardwright.graph.values import MESH, sharding_of
from shardwright.sharding.mesh import Mesh
from shardwright.sharding.spec import format_spec
from tests.rewriting.support import annotate, proto, values
from tests.support import assert_close, parse, random_feeds, reference

MESH_2X2 = Mesh.of("dp=2,tp=2")
STEPS = ["MatMul({0}, w{i})", "Add({0}, {1})", "Tanh({0})", "Mul({0}, half)", "Softmax({0})"]
SPECS = [None, "_, _", "?, ?", "dp, _", "dp, ?", "dp?, tp", "dp, tp", "_, tp", "?, tp?"]


def module(model):
    """All that a saved model says: its nodes, its functions, and the sharding of every value."""
    saved = sw.load(proto(model))
    return [
        (
            [(n.op_type, [v.name for v in (*n.inputs, *n.outputs)]) for n in graph],
            {v.name: (s := sharding_of(v)) and format_spec(s) for v in all_values(graph)},
        )
        for graph in all_graphs(saved)
    ], list(saved.functions)


@st.composite
def annotated_layers(draw):
    """Repeated layers, annotated alike but for a few values."""
    steps = [STEPS[0], *draw(st.lists(st.sampled_from(STEPS[1:]), min_size=1, max_size=3))]
    usual = [draw(st.sampled_from(SPECS)) for _ in range(len(steps) + 1)]
    nodes, specs, last = [], {}, "x"
    count = draw(st.integers(2, 4))
    for i in range(count):
        entry, specs[f"w{i}"] = last, usual[-1]
        for k, step in enumerate(steps):
            nodes.append(f"v{i}_{k} = {step.format(last, entry, i=i)}")
            last = f"v{i}_{k}"
            specs[last] = usual[k]
    odd = st.dictionaries(st.sampled_from(["x", *specs]), st.sampled_from(SPECS), max_size=3)
    half = "half = Constant<value = float {0.5}>()" if STEPS[3] in steps else ""
    text = f"(float[n,8] x) => (float[n,8] {last}) {{ {half} {' '.join(nodes)} }}"
    source = parse(text, **{f"w{i}": (8, 8) for i in range(count)})
    model = sw.rewrite(source, "inline")  # for its shapes
    model.graph.meta[MESH] = MESH_2X2
    for name, spec in (specs | draw(odd)).items():
        if spec is not None:
            annotate(model, MESH_2X2, values(model.graph)[name], spec)
    return source, model


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(annotated_layers())
def test_closing_commutes_with_outlining_and_inlining(models):
    source, model = models
    closed_first = sw.rewrite(model, ["close-shardings", "outline"])
    assert closed_first.functions
    assert module(closed_first) == module(sw.rewrite(model, ["outline", "close-shardings"]))

    folded = proto(sw.rewrite(model, "outline"))
    inlined_last = sw.rewrite(folded, ["close-shardings", "inline"])
    assert module(inlined_last) == module(sw.rewrite(folded, ["inline", "close-shardings"]))

    ((_, restored),), _ = module(inlined_last)
    ((_, direct),), _ = module(sw.rewrite(model, "close-shardings"))
    assert {name: restored[name] for name in direct} == direct
    for graph in all_graphs(closed_first):
        assert all(not sharding_of(value).open for value in all_values(graph))
    feeds = random_feeds(source)
    assert_close(reference(proto(closed_first), feeds), reference(source, feeds))


NESTED = """
<domain: "local", opset_import: ["": 20]> inner(a) => (b) { t = Neg(a) b = Exp(t) }
<domain: "local", opset_import: ["": 20, "local": 1]> outer(c) => (d) { d = local.inner(c) }
"""


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(st.sampled_from([*"xpqytbd"]), st.sampled_from(SPECS[1:]), min_size=1))
def test_closing_commutes_with_inlining_a_users_functions(specs):
    body = "p = local.outer(x) q = Abs(p) y = local.outer(q)"
    source = parse(f"(float[n,8] x) => (float[n,8] y) {{ {body} }}", functions=NESTED)
    model = sw.rewrite(source, "clear-shardings")  # for its shapes
    named = {value.name: value for graph in all_graphs(model) for value in all_values(graph)}
    results = [name for name in "bdpy" if name in specs]
    for name, spec in specs.items():
        if name not in results[1:] or not {"b", "d"} & set(results):
            annotate(model, MESH_2X2, named[name], spec)
    first, second = (["close-shardings", "inline"], ["inline", "close-shardings"])
    assert module(sw.rewrite(model, first)) == module(sw.rewrite(model, second))


def test_closing_keeps_the_splits_and_stops_propagation():
    source = parse("(float[n,8] x) => (float[n,8] y) { y = MatMul(x, w) }", w=(8, 8))
    annotated = sw.annotate(source, mesh="dp=2,tp=2", shard={"w": "?, tp"})
    closed = sw.rewrite(annotated, "close-shardings")
    assert module(closed)[0][0][1] == {"x": "_, _", "w": "_, tp", "y": "_, tp"}
    for model, spec in ((annotated, "dp?, tp?"), (closed, "_, tp")):
        assert module(sw.annotate(model, shard={"x": "dp, _"}))[0][0][1]["y"] == spec


def test_a_model_without_annotations_gets_none():
    source = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
    saved = proto(sw.rewrite(source, "close-shardings"))
    assert (saved.ir_version, list(saved.metadata_props)) == (10, [])
