"""Verdicts on two models, or a model and its partition: no false alarm, and no blindness."""

import shutil

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest

import shardwright as sw
from benchmarks import harness
from models import large, real, tiny
from shardwright.validation import programs
from tests.support import parse
from tests.validation import faults


def renamed(model):
    """A copy in which every inner name is some other value's, and nodes have none."""
    copy = sw.load(model)
    inner = [v for node in copy.graph for v in node.outputs if not v.is_graph_output()]
    names = [value.name for value in inner]
    for value, name in zip(inner, np.random.default_rng(0).permutation(names), strict=True):
        value.name, value.producer().name = str(name), None
    return copy


def optimized(path, folder):
    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(folder / "fused.onnx")
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "fused.data"
    )
    ort.InferenceSession(path, options)
    return folder / "fused.onnx"


def quantized_mlp(layers=6, width=256):
    """Each layer quantizes its activations, so a last bit upstream flips whole steps."""
    rng, weights, text = np.random.default_rng(0), {}, ""
    for i in range(layers):
        weights[f"w{i}"] = (rng.normal(size=(width, width)) / width**0.5).astype(np.float32)
        text += f"""
            q{i} = QuantizeLinear(x{i}, scale, zero)  d{i} = DequantizeLinear(q{i}, scale, zero)
            m{i} = MatMul(d{i}, w{i})  x{i + 1} = Tanh(m{i})"""
    head = f"(float[n,64,{width}] x0) => (float[n,64,{width}] x{layers})"
    return parse(f"{head} {{ {text} }}", scale=np.float32(1 / 127), zero=np.int8(0), **weights)


SPLIT_SUMS = {"mesh": {"tp": 2}, "shard": {"w*": "tp, _"}}


def test_an_ignored_mask_is_caught():
    model = sw.load(tiny.transformer())
    ((_, mutant, planted),) = [
        each
        for each in faults.mutants(model, 1, np.random.default_rng(0))
        if each[0] == "ignore_mask"
    ]
    assert sw.validate(model, mutant).first_divergence.value in planted


def test_faults_are_traced_in_a_renamed_candidate():
    model = sw.load(tiny.transformer())
    assert sw.validate(model, renamed(model)).passed
    for kind, mutant, planted in faults.mutants(model, 2, np.random.default_rng(1)):
        index = next(i for i, node in enumerate(mutant.graph) if node.outputs[0].name in planted)
        copy = renamed(mutant)
        report = sw.validate(model, copy)
        if not report.passed:
            node = copy.graph[index]
            # A node that does nothing equals its operand: without names, its reader shows the gap.
            nodes = [node, *node.successors()] if node.op_type == "Identity" else [node]
            names = {value.name for each in nodes for value in each.outputs}
            assert report.first_divergence.value in names, (kind, planted, report)
        assert report.passed == sw.validate(model, mutant).passed


def test_a_fault_is_traced_in_a_fused_candidate(tmp_path):
    sw.save(tiny.transformer(), tmp_path / "model.onnx")
    fused = sw.load(optimized(tmp_path / "model.onnx", tmp_path))
    assert sw.validate(tmp_path / "model.onnx", fused).passed
    node = [node for node in fused.graph if "Norm" in node.op_type][2]
    faults.wrong_epsilon(node)
    found = sw.validate(tmp_path / "model.onnx", fused).first_divergence
    assert found.value == node.outputs[0].name


def test_an_intermediate_that_differs_fails_nothing_and_misleads_no_one():
    text = "(float[n,4] x) => (float[n,4] y) {{ {} c = Tanh(b) d = {}(c) y = Neg(d) }}"
    model = parse(text.format("a = Add(x, u) b = Add(a, v)", "Relu"), u=(4,), v=(4,))
    right = parse(text.format("a = Add(x, v) b = Add(a, u)", "Relu"), u=(4,), v=(4,))
    wrong = parse(text.format("a = Add(x, v) b = Add(a, u)", "Abs"), u=(4,), v=(4,))
    assert sw.validate(model, right).passed
    found = sw.validate(model, wrong).first_divergence
    assert (found.value, found.op) == ("d", "Abs")
    assert "the reference has Relu" in found.detail


def test_a_candidate_with_another_interface():
    model = parse("(float[n] x) => (float[n] y, float[n] z) { y = Relu(x) z = Neg(x) }")
    reordered = parse("(float[n] a) => (float[n] z, float[n] b) { b = Relu(a) z = Neg(a) }")
    assert sw.validate(model, reordered).passed
    for text in (
        "(float[n] x) => (float[n] y) { y = Relu(x) }",
        "(float[3] x) => (float[3] y, float[3] z) { y = Relu(x) z = Neg(x) }",
        "(float[n] x, float[n] w) => (float[n] y, float[n] z) { y = Relu(x) z = Neg(w) }",
        "(float[n] x) => (float[n] y, double[n] z) { y = Relu(x) n = Neg(x) z = Cast<to=11>(n) }",
        "(float[n] x) => (float[n] y, float[n] z) { y = Relu(x) z = local.Unknown(x) }",
    ):
        assert not sw.validate(model, parse(text)).passed


def test_both_branches_and_ties_are_tried():
    branching = """(float[n,64] x) => (float[n,64] y) {{
        m = ReduceMean<keepdims=0>(x)  limit = Constant<value_float=-1.0>()  c = Less(m, limit)
        y = If(c) <then_branch = a () => (float[n,64] p) {{ p = {}(x) }},
                   else_branch = b () => (float[n,64] q) {{ q = Neg(x) }}> }}"""
    ranking = "(float[n,9] x) => (int64[n,1] y) {{ y = ArgMax<axis=1, select_last_index={}>(x) }}"
    for text, right, wrong in ((branching, "Sin", "Cos"), (ranking, 0, 1)):
        assert not sw.validate(parse(text.format(right)), parse(text.format(wrong))).passed


def test_a_size_of_one_that_broadcasts():
    model = parse("(float[n] x, float[m] z) => (float[?] y) { y = Add(x, z) }")
    folded = parse(
        "(float[n] x, float[m] z) => (float[?] y) { a = Add(x, z) s = Shape(x) y = Reshape(a, s) }"
    )
    assert not sw.validate(model, folded).passed


@pytest.mark.parametrize("body", ["y = Sub(x, x)", "z = Sub(x, x) y = Div(z, z)"])
def test_a_comparison_that_shows_nothing_is_no_pass(body):
    model = parse(f"(float[n] x) => (float[n] y) {{ {body} }}")
    assert "shows nothing" in sw.validate(model, model).problems()[0]


@pytest.mark.parametrize("opset", [18, 23])
def test_terms_that_cancel(opset):
    text = """(float[n,512] x) => (float[n,1] y) {{
        axes = Constant<value_ints=[1]>()  m = ReduceMean(x, axes)  d = Sub(x, m)  {} }}"""
    model = parse(text.format("y = ReduceSum(d, axes)"), opset)
    other = parse(text.format("y = MatMul(d, ones)"), ones=np.ones((512, 1), np.float32))
    assert sw.validate(model, other).passed


def test_float16_is_judged_as_float16():
    text = "(float[n,64] x) => (float[n,64] y) {{ {} }}"
    model = parse(text.format("m = MatMul(x, w) y = Relu(m)"), w=(64, 64))
    half = "a = Cast<to=10>(x) b = Cast<to=10>(w) m = MatMul(a, b) r = {}(m) y = Cast<to=1>(r)"
    assert sw.validate(model, parse(text.format(half.format("Relu")), w=(64, 64))).passed
    wrong = sw.validate(model, parse(text.format(half.format("LeakyRelu<alpha=0.1>")), w=(64, 64)))
    assert wrong.first_divergence.value == "r"


def test_bfloat16_is_widened_only_where_it_must_be():
    head = "(float[n,8] x) => (float[n,8] y)"
    rounded = parse(f"{head} {{ h = Cast<to=16>(x) y = Cast<to=1>(h) }}")
    assert not sw.validate(rounded, parse(f"{head} {{ y = Identity(x) }}"), rtol=1e-5).passed
    weight = np.random.default_rng(0).normal(size=(8, 8)).astype(ml_dtypes.bfloat16)
    text = "(bfloat16[n,8] x) => (bfloat16[n,8] y) {{ m = MatMul(x, w) h = {}(m) y = Neg(h) }}"
    model, wrong = (parse(text.format(op), w=weight) for op in ("Tanh", "Sigmoid"))
    assert sw.validate(model, model).passed
    assert sw.validate(model, wrong).first_divergence.value == "h"


def test_a_quantized_partition_is_judged_piece_by_piece(tmp_path):
    model = quantized_mlp()
    sw.partition(model, **SPLIT_SUMS).save(tmp_path)
    report = sw.validate(model, tmp_path)
    assert report.passed, report
    assert report.worst.relative_error > 1e-3
    assert "piece by piece" in report.notes[0]

    place = faults.stored_weights(tmp_path, 1)["w3"]
    slightly = np.frombuffer(faults.read_bytes(place), np.float32) * np.float32(1.001)
    with faults.overwritten(place, slightly.tobytes()):
        found = sw.validate(model, tmp_path).first_divergence
    assert (found.value, found.device) == ("m3", 1)


def test_a_quantized_model_against_its_renamed_copy_with_other_last_bits():
    model, nudged = quantized_mlp(), quantized_mlp()
    for tensor in nudged.graph.initializer[2:]:
        array = np.nextafter(onnx.numpy_helper.to_array(tensor), np.float32(9))
        tensor.raw_data = array.tobytes()
    report = sw.validate(model, renamed(nudged))
    assert report.passed, report
    assert report.worst.relative_error > 1e-3
    assert not sw.validate(model, nudged, rtol=1e-4).passed


def test_a_changed_setting_is_not_put_down_to_rounding():
    def with_epsilon(epsilon):
        model = quantized_mlp()
        model.graph.node[3].CopyFrom(
            onnx.helper.make_node("LayerNormalization", ["m0", "gain"], ["x1"], epsilon=epsilon)
        )
        gain = np.full(256, 0.3, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(gain, "gain"))
        return model

    found = sw.validate(with_epsilon(1e-6), with_epsilon(1e-5)).first_divergence
    assert found.value == "x1" and "epsilon" in found.detail


NOISY = """(float[n,8] x) => (float[n,8] y) {{
    {0} = RandomNormalLike<scale={1}>(x)  m = MatMul(x, w)  s = Add(m, {0})
    u = RandomUniformLike(x)  y = Mul(s, u) }}"""


def test_random_ops_get_a_true_verdict():
    model = parse(NOISY.format("r", 1.0), w=(8, 8))
    assert sw.validate(model).passed
    assert sw.validate(model, parse(NOISY.format("other", 1.0), w=(8, 8))).passed
    assert sw.validate(model, sw.partition(model, mesh={"tp": 2}, shard={"w": "_, tp"})).passed
    wrong = sw.validate(model, parse(NOISY.format("r", 1.01), w=(8, 8)))
    assert wrong.first_divergence.value == "r"


def test_a_batch_split_is_seen_on_each_device(tmp_path):
    model = tiny.transformer()
    sw.partition(model, mesh={"dp": 2}, shard={"input_ids": "dp, _"}).save(tmp_path)
    report = sw.validate(model, tmp_path, profile=True)
    assert report.passed
    assert len(report.profile) > 50
    assert max(entry.error for entry in report.profile) < 1e-4
    place = faults.stored_weights(tmp_path, 1)["layers.1.mlp.up.weight"]
    with faults.overwritten(place, bytes(place[2])):
        found = sw.validate(model, tmp_path).first_divergence
    assert (found.op, found.device, found.index[0]) == ("MatMul", 1, 2)


def test_a_large_model_is_run_in_pieces(monkeypatch, tmp_path):
    monkeypatch.setattr(programs, "LARGE", 1000)
    monkeypatch.setattr(programs, "PIECE", 40_000)
    model = sw.load(tiny.transformer())
    sw.partition(model, devices=2).save(tmp_path)
    assert sw.validate(model, tmp_path).passed
    assert sw.validate(model).passed
    for _, planted in faults.broken_partitions(model, tmp_path, 1, np.random.default_rng(0)):
        assert sw.validate(model, tmp_path).first_divergence.value in planted


def test_stablehlo_is_run_by_xla():
    jax = pytest.importorskip("jax")
    table = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.int32)
    exported = jax.export.export(jax.jit(lambda i: jax.numpy.tanh(jax.numpy.take(table, i, 0))))(
        ids
    )
    text = "(int64[n,3] i) => (float[n,3,4] y) {{ g = Gather(t, i) y = {}(g) }}"
    right, wrong = (parse(text.format(op), t=table) for op in ("Tanh", "Softsign"))
    assert sw.validate(exported).passed
    assert sw.validate(exported, right).passed
    assert sw.validate(right, exported).passed
    assert not sw.validate(exported, wrong).passed
    assert not sw.validate(wrong, exported).passed


def test_static_stablehlo_is_compared_at_its_own_sizes_and_precision():
    jax = pytest.importorskip("jax")
    model = parse("(float[n,8] arg0) => (float[n,8] y) { y = Tanh(arg0) }")
    halved = jax.jit(lambda arg0: jax.numpy.tanh(arg0.astype(np.float16)).astype(np.float32))
    exported = sw.load(jax.export.export(halved)(jax.ShapeDtypeStruct((4, 8), np.float32)))
    exported.graph.inputs[0].name = "arg0"
    report = sw.validate(model, exported)
    assert report.passed, report
    assert "only n=4" in report.notes[0]


def test_assert_equivalent():
    model = parse("(float[n] x) => (float[n] y) { h = Relu(x) y = Neg(h) }")
    sw.testing.assert_equivalent(model, model)
    sw.testing.assert_healthy(model)
    with pytest.raises(AssertionError, match="first divergence: 'h'"):
        sw.testing.assert_equivalent(
            model, parse("(float[n] x) => (float[n] y) { h = Abs(x) y = Neg(h) }")
        )


@pytest.mark.real
@pytest.mark.parametrize("form", ["alone", "itself", "optimized", "simplified", "split"])
@pytest.mark.parametrize("name", [name for name in real.RECIPES if "frozen" not in name])
def test_no_false_alarm_on_real_models(name, form, tmp_path):
    path = real.path(name)
    forms = {
        "alone": lambda: None,
        "itself": lambda: path,
        "optimized": lambda: optimized(path, tmp_path),
        "simplified": lambda: sw.rewrite(path, ["simplify"]),
        "split": lambda: sw.partition(path, devices=2),
    }
    try:
        candidate = forms[form]()
    except sw.Infeasible as reason:
        pytest.skip(str(reason))
    report = sw.validate(path, candidate)
    assert report.passed, report


def test_a_chaotic_model_hides_no_fault():
    def logistic(step, faulty=None):
        text = "".join(
            f"r{i} = Sub(one, x{i}) {step.format(i=i, j=i + 1, k='other' if i == faulty else 'k')}"
            for i in range(60)
        )
        constants = {"one": np.float32(1), "k": np.float32(3.9), "other": np.float32(3.89)}
        return parse(
            f"(float[n,9] x) => (float[n,9] x60) {{ x0 = Sigmoid(x) {text} }}", **constants
        )

    one_way = " a{i} = Mul(x{i}, r{i}) x{j} = Mul(a{i}, {k}) "
    another = " b{i} = Mul(x{i}, {k}) x{j} = Mul(b{i}, r{i}) "
    report = sw.validate(logistic(one_way), logistic(another))
    assert report.passed and report.worst.relative_error > 0.1
    assert sw.validate(logistic(one_way), logistic(another, 40)).first_divergence.value == "b40"


@pytest.mark.real
@pytest.mark.parametrize("strategy", ["tensor", "rows"])
def test_a_partition_of_3_gb_is_validated_in_under_half_that(strategy, tmp_path):
    path = large.build(tmp_path / "model.onnx", 3e9)
    options = (
        {"devices": 2} if strategy == "tensor" else {"mesh": {"dp": 2}, "shard": {"x": "dp, _"}}
    )
    sw.partition(path, **options).save(tmp_path / "parts")
    run = harness.command(harness.SHARDWRIGHT, "validate", path, tmp_path / "parts")
    shutil.rmtree(tmp_path)
    print(f"{strategy}: {run.peak_bytes / 1e6:.0f} MB, {run.seconds:.0f} s")
    assert run.peak_bytes < 1.5e9
