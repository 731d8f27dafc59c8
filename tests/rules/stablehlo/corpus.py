"""Runs the StableHLO project's test programs through the lowering and onnxruntime.

    python -m tests.rules.stablehlo.corpus [PATTERN...]

Each program's inputs become arguments, so that nothing is folded, and its own check decides:
equality, 3 units in the last place, or an absolute difference of 0.001.
"""

import collections
import ctypes
import fnmatch
import re
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

import shardwright as sw
from shardwright.graph import editing

ARCHIVE = Path(__file__).parents[3].parent / "shared/stablehlo/testdata.tar.xz"


def programs():
    """The text of each program, by name."""
    with tarfile.open(ARCHIVE) as archive:
        files = (member for member in archive if member.name.endswith(".mlir"))
        found = {Path(file.name).stem: archive.extractfile(file).read().decode() for file in files}
    return dict(sorted(found.items()))


def run_onnx(path, feeds, optimize=False):
    """onnxruntime's outputs, passed as OrtValues so that bfloat16 and float8 can be."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    arrays = {name: np.array(array, order="C") for name, array in feeds.items()}
    values = {name: _to_ort(array) for name, array in arrays.items()}
    session = ort.InferenceSession(str(path), options)
    return [_from_ort(value) for value in session.run_with_ort_values(None, values)]


def _to_ort(array):
    if array.dtype.isbuiltin == 1:
        return ort.OrtValue.ortvalue_from_numpy(array)
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), kind)


def _from_ort(value):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    size = int(np.prod(value.shape())) * dtype.itemsize
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return np.frombuffer(data, dtype).reshape(value.shape())


@dataclass
class Case:
    model: ir.Model
    feeds: dict
    expected: list
    checks: list


def _constants(model, name):
    outputs = model.functions["func", name, ""].outputs
    nodes = [value.producer() for value in outputs]
    nodes = [n.inputs[0].producer() if n.op_type == "Identity" else n for n in nodes]
    return [node.attributes["value"].value.numpy() for node in nodes]


def prepare(text, folder):
    """The program with arguments in the place of its inputs, returning what it checks."""
    (folder / "case.mlir").write_text(text)
    model = sw.load(folder / "case.mlir")
    graph, feeds, expected, checks, checked = model.graph, {}, [], [], []
    for node in list(graph):
        if node.op_type == "inputs":
            for value, array in zip(node.outputs, _constants(model, "inputs"), strict=True):
                argument = ir.Value(name=f"x{len(feeds)}", type=value.type, shape=value.shape)
                value.replace_all_uses_with(argument, replace_graph_outputs=True)
                graph.inputs.append(argument)
                feeds[argument.name] = array
            editing.remove(node)
        elif node.op_type == "custom_call" and "check." in (
            target := node.attributes["call_target_name"].value
        ):
            actual, wanted = node.inputs
            if wanted.producer().op_type != "expected":
                actual, wanted = wanted, actual
            expected.append(_constants(model, "expected")[wanted.index()])
            checks.append(target.strip('"').removeprefix("check.expect_"))
            alias = ir.Value(name=f"y{len(checked)}", type=actual.type, shape=actual.shape)
            graph.append(ir.Node("", "Identity", [actual], outputs=[alias], name=alias.name + "_"))
            checked.append(alias)
            editing.remove(node)
    graph.outputs[:] = checked
    return Case(model, feeds, expected, checks)


def _places(array):
    """Floats as integers that count the representable numbers from 0."""
    bits = np.array(array).view(f"i{array.itemsize}").astype(object)
    return np.where(bits < 0, -(bits + (1 << 8 * array.itemsize - 1)), bits)


def difference(actual, expected, check):
    """None if the check holds, and otherwise how far off the result is."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)} for {expected.dtype}{list(expected.shape)}"
    if actual.dtype.kind in "iub":
        return None if np.array_equal(actual, expected) else "other integers"
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return "other NaNs or infinities"
    error = np.abs(got[finite] - want[finite]).max(initial=0)
    places = np.abs(_places(actual[finite]) - _places(expected[finite])).max(initial=0)
    if {"eq": error == 0, "close": places <= 3, "almost_eq": error <= 0.001}[check]:
        return None
    scale = np.abs(want[finite]).max()
    return f"{check}: {places} units in the last place, {error / scale:.1e} of the largest value"


def judge(text, folder):
    """`right`, `refused` or `differs`, and the details."""
    case = prepare(text, folder)
    try:
        sw.save(case.model, folder / "case.onnx")
    except sw.ShardwrightError as error:
        return "refused", str(error)
    onnx.checker.check_model(folder / "case.onnx", full_check=True)
    for optimize in (False, True):
        outputs = run_onnx(folder / "case.onnx", case.feeds, optimize)
        for problem in map(difference, outputs, case.expected, case.checks):
            if problem:
                return "differs", problem + " when optimized" * optimize
    return "right", ""


def has_complex(text):
    return "complex<" in text


def main(patterns):
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for name, text in programs().items():
            if patterns and not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
                continue
            try:
                verdict, details = judge(text, Path(folder))
            except Exception as error:
                verdict, details = "crashed", repr(error)
            kind = "complex" if has_complex(text) else "real"
            counts[kind, verdict] += 1
            if verdict != "right" and (kind, verdict) != ("complex", "refused"):
                print(name, verdict, re.sub(r"\s+", " ", details)[:300], flush=True)
    for (kind, verdict), count in sorted(counts.items()):
        print(f"{kind}: {count} {verdict}")
    return any(verdict in ("differs", "crashed") for _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
