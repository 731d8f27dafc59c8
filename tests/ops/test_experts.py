import numpy as np
import pytest

from tests.ops.each_dimension import integers, largest_share, split_each_dimension
from tests.splitting import assert_same_when_split, kinds
from tests.support import parse, random_feeds

GATED = 'activation_type="swiglu", swiglu_fusion=1'


def routed(node, opset=20, **weights):
    text = f"""(float[n,3,16] x) => (float[n,3,16] y) {{
        rows = Flatten<axis=2>(x)  scores = MatMul(rows, router)  y = com.microsoft.{node} }}"""
    return parse(text, opset, router=(16, 5), **weights)


def mixture(settings, rows=32, opset=20):
    weights = {"w1": (5, rows, 16), "b1": (5, rows), "w2": (5, 16, 32), "b2": (5, 16)}
    return routed(f"MoE<{settings}>(x, scores, w1, b1, w2, b2)", opset, **weights)


@pytest.mark.parametrize(
    ("settings", "rows"),
    [("k=1", 32), ("k=3, normalize_routing_weights=1", 32), (f"k=2, {GATED}", 64)],
)
def test_mixture(settings, rows):
    free = split_each_dimension(mixture(settings, rows), n=3)
    assert free >= {"x:0", "x:1", "w1:0", "w1:1", "w2:0", "w2:2", "b2:0"}


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize(("devices", "opset"), [(3, 11), (6, 21)])
def test_equal_and_extreme_scores(devices, opset, normalize):
    model = mixture(f"k=2, normalize_routing_weights={normalize}", opset=opset)
    x = random_feeds(model)["x"]
    feeds = [{"x": x * scale} for scale in (0, 1, 100)]
    parts = assert_same_when_split(model, *feeds, mesh={"ep": devices}, shard={"w1": "ep, _, _"})
    assert kinds(parts) == ["all_reduce"]


def test_experts_their_width_and_the_batch_at_once():
    shard = {"w1": "ep, tp, _", "x": "dp, _, _"}
    mesh, sizes = {"dp": 2, "ep": 2, "tp": 2}, ({"n": 1}, {"n": 3})
    parts = assert_same_when_split(mixture("k=2"), sizes=sizes, mesh=mesh, shard=shard)
    assert kinds(parts) == ["all_reduce"]


@pytest.mark.parametrize("normalize", [0, 1])
def test_quantized_mixture(normalize):
    settings = f"k=2, normalize_routing_weights={normalize}, expert_weight_bits=4, {GATED}"
    weights = {"w1": integers(np.uint8, 5, 64, 8), "w2": integers(np.uint8, 5, 16, 16)}
    node = f"QMoE<{settings}>(x, scores, w1, s1, , w2, s2, b2)"
    model = routed(node, **weights, s1=(5, 64), s2=(5, 16), b2=(5, 16))
    assert ("w1:0" in split_each_dimension(model, n=2)) == bool(normalize)


def test_devices_finds_the_experts():
    model = mixture("k=2")
    parts = assert_same_when_split(model, devices=5)
    assert kinds(parts) == ["all_reduce"] and largest_share(parts, model) < 0.25


def test_experts_in_standard_ops():
    text = """(float[n,16] x) => (float[n,16] y) {
        two = Constant<value_ints=[2]>()  scores = MatMul(x, router)
        best, chosen = TopK(scores, two)  weights = Softmax(best)
        up = Gather(w1, chosen)  down = Gather(w2, chosen)
        h = Einsum<equation="nd,nkdf->nkf">(x, up)  a = Relu(h)
        y = Einsum<equation="nkf,nkfd,nk->nd">(a, down, weights) }"""
    model = parse(text, router=(16, 4), w1=(4, 16, 32), w2=(4, 32, 16))
    assert split_each_dimension(model, n=3) >= {"w1:0", "w1:2", "w2:0"}


def test_stacked_experts_that_all_run():
    text = """(float[n,16] x) => (float[n,16] y) {
        first = Constant<value_ints=[0]>()  last = Constant<value_ints=[2]>()
        scores = MatMul(x, router)  p = Softmax(scores)  t = Transpose(p)  gate = Unsqueeze(t, last)
        h = MatMul(x, w1)  a = Relu(h)  o = MatMul(a, w2)  weighted = Mul(o, gate)
        y = ReduceSum<keepdims=0>(weighted, first) }"""
    model = parse(text, router=(16, 4), w1=(4, 16, 32), w2=(4, 32, 16))
    parts = assert_same_when_split(model, mesh={"ep": 4}, shard={"w1": "ep, _, _"})
    assert set(kinds(parts)) == {"all_reduce"} and largest_share(parts, model) < 0.27


def test_experts_that_pick_their_tokens():
    """Each has its own weights and a number of rows that depends on the data, perhaps none."""
    experts = "".join(
        f"""n{e} = Constant<value_int={e}>()  mine{e} = Equal(best, n{e})  nz{e} = NonZero(mine{e})
        at{e} = Transpose(nz{e})  x{e} = GatherND(x, at{e})
        h{e} = MatMul(x{e}, up{e})  a{e} = Relu(h{e})  o{e} = MatMul(a{e}, down{e})
        y{e + 1} = ScatterND<reduction="add">(y{e}, at{e}, o{e})\n"""
        for e in range(3)
    )
    weights = {f"up{e}": (16, 64) for e in range(3)} | {f"down{e}": (64, 16) for e in range(3)}
    text = f"""(float[n,16] x) => (float[n,16] y3) {{ scores = MatMul(x, router)
        best = ArgMax<axis=1, keepdims=0>(scores)  y0 = Identity(x)  {experts} }}"""
    model = parse(text, router=(16, 3), **weights)
    parts = assert_same_when_split(model, sizes=({"n": 1}, {"n": 7}), devices=2)
    assert largest_share(parts, model) < 0.52
