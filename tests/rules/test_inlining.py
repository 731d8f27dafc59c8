import numpy as np
import pytest

import shardwright as sw
from shardwright.graph.values import STAGE, sharding_of
from shardwright.rewriting.scopes import infer_everywhere
from shardwright.rules.inlining import inline
from shardwright.sharding.mesh import Mesh
from tests.rewriting.support import annotate, ops, proto, rewritten, values
from tests.support import parse

HEADER = '<domain: "local", opset_import: ["": 20, "local": 1]>'
NESTED = f"""
    {HEADER} leaky <slope: float = 0.5> (x) => (y) {{ y = LeakyRelu<alpha: float = @slope>(x) }}
    {HEADER} block <amount> (x, low) => (y, same) {{
        h = local.leaky<slope: float = @amount>(x)
        y = Clip(h, low)
        same = Identity(x) }}"""


def test_nested_calls_attribute_references_and_omitted_operands():
    model = parse(
        """(float[n,3] x, float low) => (float[n,3] y, float[n,3] z) {
            h, z = local.block<amount = 0.25>(x, low)
            g = local.leaky(h)
            y, unused = local.block<amount = 2.0>(g) }""",
        functions=NESTED,
    )
    result = rewritten(model, ["inline"])
    assert not result.functions and "local" not in result.opset_imports
    alphas = [n.attributes["alpha"].value for n in result.graph if n.op_type == "LeakyRelu"]
    assert alphas == [0.25, 0.5, 2.0]
    assert proto(result) == proto(sw.rewrite(model, ["inline"]))


def test_calls_in_subgraphs_and_subgraphs_in_functions():
    model = parse(
        """(float[3] x, bool c) => (float[3] y) {
            t = local.pick(x, c)
            y = If(c) <then_branch = a () => (float[3] p) { p = local.pick(t, c) },
                       else_branch = b () => (float[3] q) { q = local.pick(x, c) }> }""",
        functions=f"""{HEADER} pick (x, c) => (y) {{
            t = Exp(x)
            y = If(c) <then_branch = a () => (float[3] p) {{ p = Neg(t) }},
                       else_branch = b () => (float[3] q) {{ q = Add(t, x) }}> }}""",
    )
    for condition in (True, False):
        result = rewritten(model, ["inline"], feeds={"c": np.array(condition)})
    assert ops(result).count("Exp") == 3


def test_shardings_and_stages_survive():
    model = sw.load(
        parse(
            "(float[4,4] x) => (float[4,4] y) { y = local.f(x) }",
            functions=f"{HEADER} f (a) => (b) {{ h = Exp(a)  b = Neg(h) }}",
        )
    )
    infer_everywhere(model)
    mesh, (function,) = Mesh.of({"u": 2, "v": 2}), model.functions.values()
    named = values(model.graph) | values(function.graph)
    specs = {"x": "u, _", "a": "_, u", "h": "v, _", "b": "_, v", "y": "u, v"}
    wanted = {name: annotate(model, mesh, named[name], spec) for name, spec in specs.items()}
    model.graph[0].meta[STAGE] = 1
    assert inline(model) == 1
    assert {name: sharding_of(value) for name, value in values(model.graph).items()} == wanted
    assert {node.meta[STAGE] for node in model.graph} == {1}


def test_calls_that_multiply_past_the_limit_are_refused():
    levels = [
        f"{HEADER} f{i} (a) => (c) {{ b = local.f{i + 1}(a)  c = local.f{i + 1}(b) }}"
        for i in range(40)
    ]
    functions = "\n".join([*levels, f"{HEADER} f40 (a) => (b) {{ b = Neg(a) }}"])
    model = parse("(float[3] x) => (float[3] y) { y = local.f0(x) }", functions=functions)
    with pytest.raises(sw.ShardwrightError, match="limit"):
        sw.rewrite(model, ["inline"])
