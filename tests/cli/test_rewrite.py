import onnx
import pytest

import shardwright as sw
from shardwright.graph.values import sharding_of
from shardwright.rewriting.scopes import infer_everywhere
from shardwright.sharding.mesh import Mesh
from tests.rewriting.support import annotate, values
from tests.support import assert_close, parse, random_feeds, reference, shardwright

MODEL = parse(
    """(float[n,3] x) => (float[n,3] y) {
        a = Sub(x, x)  b = Sub(x, w)  c = Add(b, a)  d = Tanh(c)  y = Add(d, w) }""",
    opset=13,
    w=(3,),
)
RULES = '''
import shardwright as sw

@sw.rule("Tanh")
def tanh_as_sigmoid(node, op):
    """Tanh by way of Sigmoid."""
    return 2 * op.Sigmoid(2 * op.CastLike(node.inputs[0], node.inputs[0])) - 1

@sw.rule("Sub")
def wrong_order(node, op):
    x, y = node.inputs
    return op.Add(y, op.Neg(x))

@sw.rule(lambda p, x, w: p.Relu(x) + w)
def never(m, op):
    return m.x
'''


@pytest.fixture
def rewrite(tmp_path):
    for index, node in enumerate(MODEL.graph.node):
        node.name = f"node{index}"
    onnx.save(MODEL, tmp_path / "in.onnx")
    (tmp_path / "mine.py").write_text(RULES)
    files = tmp_path / "in.onnx", "-o", tmp_path / "out.onnx", "--load", tmp_path / "mine.py"
    return lambda *options: shardwright("rewrite", *files, *options)


def test_says_what_each_rule_did(rewrite, tmp_path):
    done = rewrite("--rule", "tanh_as_sigmoid", "--rule", "legalize-broadcast", "--rule", "never")
    assert done.code == 0, done.err
    for line in ("tanh_as_sigmoid: 1 change", "never: matched nothing", "opset from 13 to 15"):
        assert line in done.out
    feeds = random_feeds(MODEL)
    assert_close(reference(tmp_path / "out.onnx", feeds), reference(MODEL, feeds))
    assert "--force" in rewrite("--rule", "simplify").err


def test_json(rewrite):
    answer = rewrite("--rule", "tanh-as-sigmoid", "--rule", "inline", "--json").json
    assert [(r["name"], r["count"]) for r in answer["rules"]] == [
        *(("tanh_as_sigmoid", 1), ("inline", 0))
    ]
    assert answer["validation"]["passed"] and answer["opset"] == {"before": 13, "after": 15}


def test_explain_shows_the_nearest_miss(rewrite):
    out = rewrite("--rule", "never", "--explain").out
    assert "'node2': 'b' is a result of Sub, where the pattern has Relu" in out


def test_the_application_that_broke_the_model_is_named(rewrite, tmp_path):
    rules = "--rule", "legalize-broadcast", "--rule", "wrong_order", "--rule", "simplify"
    done = rewrite(*rules, "--json")
    assert done.code == 1 and "wrong_order, at the Sub node 'node1'" in done.err
    assert done.json["broken_by"]["value"] == "b"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.onnx", "mine.py"]
    assert rewrite(*rules, "--no-validate").code == 0


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (RULES, ["--rule", "simplfy"], "Did you mean 'simplify'"),
        (RULES, ["--rule", "simplify", "--option", "depth=2"], "option 'depth'"),
        (RULES, ["--option", "depth"], "NAME=VALUE"),
        (RULES, ["--load", "absent.py"], "cannot read absent.py"),
        (RULES.replace("def never", "def simplify"), [], "that name is taken"),
        ("x = 1", [], "defines no rule"),
        ("x = (", [], "SyntaxError"),
        ("\nimport no_such_thing", [], "mine.py, line 2"),
    ],
)
def test_wrong_calls(rewrite, tmp_path, source, options, message):
    (tmp_path / "mine.py").write_text(source)
    done = rewrite(*options)
    assert done.code == 2 and message in done.err
    assert not (tmp_path / "out.onnx").exists()


def test_rules_lists_built_in_and_loaded_ones(rewrite, tmp_path):
    listed = shardwright("rules", "--load", tmp_path / "mine.py", "--json").json["rules"]
    docs = {rule["name"]: rule["doc"] for rule in listed}
    assert docs["tanh_as_sigmoid"] == "Tanh by way of Sigmoid."
    assert all(docs[name] for name in ("legalize-broadcast", "inline", "simplify"))
    assert "legalize-broadcast\n    Make every" in shardwright("rules").out


def test_shardings_survive_from_file_to_file(rewrite, tmp_path):
    model, mesh = sw.load(MODEL), Mesh.of({"dp": 2})
    infer_everywhere(model)
    wanted = {name: annotate(model, mesh, values(model.graph)[name], "dp, _") for name in "xbdy"}
    sw.save(model, tmp_path / "in.onnx")
    done = rewrite(
        "--rule", "tanh_as_sigmoid", "--rule", "legalize-broadcast", "--rule", "simplify"
    )
    assert done.code == 0, done.err
    after = values(sw.load(tmp_path / "out.onnx").graph)
    assert {name: sharding_of(after[name]) for name in wanted} == wanted
