import numpy as np
import pytest

from tests.ops.each_dimension import integers, split_each_dimension
from tests.support import parse


@pytest.mark.parametrize("node", ["Gelu(x)", "QuickGelu(x)", "FastGelu(x, b)", "BiasGelu(x, b)"])
def test_gelus(node):
    model = parse(f"(float[n,6] x) => (float[n,6] y) {{ y = com.microsoft.{node} }}", b=(6,))
    assert split_each_dimension(model, n=3) == {"x:0", "x:1", "b:0"}


@pytest.mark.parametrize(
    ("settings", "a", "b"),
    [
        ("alpha=0.5", "2,3,4,5", "5,6"),
        ("transA=1", "2,3,5,4", "3,5,6"),
        ("transB=1", "5", "2,6,5"),
        ("transBatchA=1, transB=1", "4,2,3,5", "2,3,6,5"),
        ("transBatchA=1, transA=1, transBatchB=1", "5,2,3,4", "5,2,3,6"),
    ],
)
def test_fused_product(settings, a, b):
    result = "2,6" if a == "5" else "2,3,4,6"
    text = f"""(float[{a}] a, float[{b}] b) => (float[{result}] y) {{
        y = com.microsoft.FusedMatMul<{settings}>(a, b) }}"""
    assert len(split_each_dimension(parse(text))) == len(f"{a},{b}".split(","))


def test_activated_gemm():
    text = """(float[3,4] x) => (float[3,6] y) {
        y = com.microsoft.FusedGemm<transB=1, activation="Relu">(x, w, b) }"""
    assert split_each_dimension(parse(text, w=(6, 4), b=(6,))) == {"x:0", "w:0", "b:0"}


def test_activated_convolution():
    text = """(float[2,3,6,6] x, float[2,4,4,4] z) => (float[2,4,4,4] y) {
        y = com.microsoft.FusedConv<activation="Relu">(x, w, b, z) }"""
    assert split_each_dimension(parse(text, w=(4, 3, 3, 3), b=(4,))) >= {"x:0", "w:0", "z:1"}


@pytest.mark.parametrize("skip", ["n,3,8", "1,3,8", "3,8"])
@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_skip_norms(op, skip):
    biases = "b" if "Simplified" in op else "g, b"
    text = f"""(float[n,3,8] x, float[{skip}] skip) => (float[n,3,8] y, float[n,3,8] sum) {{
        y, "", "", sum = com.microsoft.{op}(x, skip, g, {biases}) }}"""
    assert split_each_dimension(parse(text, g=(8,), b=(8,)), n=3) >= {"x:0", "x:1", "x:2", "g:0"}


def test_simplified_norm():
    text = (
        "(float[n,3,8] x) => (float[n,3,8] y) { y = SimplifiedLayerNormalization<axis=-1>(x, g) }"
    )
    assert split_each_dimension(parse(text, g=(8,)), n=3) >= {"x:0", "x:1", "x:2", "g:0"}


@pytest.mark.parametrize("rows", [1, 3])
def test_embedding_norm(rows):
    text = """(int32[n,4] ids, int32[n,4] kinds, int32[n,4] mask)
        => (float[n,4,8] y, int32[n] count) {
        y, count = com.microsoft.EmbedLayerNormalization(ids, kinds, words, at, of, g, b, mask) }"""
    model = parse(text, words=(13, 8), at=(6, 8), of=(3, 8), g=(8,), b=(8,))
    feeds = {"ids": np.arange(12, dtype=np.int32).reshape(4, 3).T[:rows]}
    feeds["mask"] = np.tri(rows, 4, 1, np.int32)
    assert split_each_dimension(model, feeds, n=rows) >= {"words:0", *["ids:0"][: rows - 1]}


def test_quantized_embedding_norm():
    text = """(int32[3,4] ids) => (float[3,4,8] y, int32[3] count) {
        y, count = com.microsoft.QEmbedLayerNormalization
            (ids, , words, at, , g, g, , s, s, , s, s, z, z, , z, z) }"""
    tables = {"words": integers(np.uint8, 13, 8), "at": integers(np.uint8, 6, 8)}
    model = parse(text, **tables, g=integers(np.uint8, 8), s=np.float32(0.1), z=np.uint8(99))
    feeds = {"ids": np.arange(12, dtype=np.int32).reshape(4, 3).T}
    assert split_each_dimension(model, feeds) == {"ids:0", "words:0"}
