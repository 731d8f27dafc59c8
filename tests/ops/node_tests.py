"""The ONNX standard's node tests that onnxruntime passes, and where they are independent.

Nothing here uses shardwright.
"""

import itertools
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnx
import onnxruntime as ort
from onnx.backend.test.case.node import collect_testcases

SETTINGS = {
    *("axes", "axis", "shape", "starts", "ends", "steps", "pads", "repeats", "split", "K", "depth"),
    *("roi", "scales", "sizes", "size", "image_shape", "block_shape", "output_shape"),
    *("dft_length", "frame_step", "frame_length", "training_mode"),
}
"""The standard's names for the inputs that say what an op does, rather than to what."""


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    """Empty if the case has several nodes."""
    form: str
    """`plain` if it has no settings; else they are `given` as inputs, or `stored`."""
    model: onnx.ModelProto
    feeds: dict
    outputs: list

    def dimensions(self):
        """Each dimension of each tensor input."""
        tensors = [v for v in self.model.graph.input if v.type.tensor_type.HasField("shape")]
        return [(v.name, axis) for v in tensors for axis in range(self.feeds[v.name].ndim)]


def session(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(model.SerializeToString(), options)


def agree(got, want, rtol=1e-4, atol=None):
    """Whether two outputs, or lists of them, are alike."""
    if isinstance(want, list):
        return len(got) == len(want) and all(
            agree(a, b, rtol, atol) for a, b in zip(got, want, strict=True)
        )
    if not isinstance(want, np.ndarray):
        return got == want
    got = np.asarray(got)
    if got.shape != want.shape or want.dtype.kind != "f":
        return got.shape == want.shape and bool((got == want).all())
    if atol is None:
        scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
        atol = scale * (2e-3 if want.dtype == np.float16 else 1e-5)
    return got.dtype == want.dtype and np.allclose(got, want, rtol, atol, equal_nan=True)


def _plain(value):
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _copy(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


@cache
def _newest_opset():
    """The last that onnxruntime loads."""
    for version in range(onnx.defs.onnx_opset_version(), 0, -1):
        text = f'<ir_version: 10, opset_import: ["": {version}]> g (float x) => (float y)'
        try:
            session(onnx.parser.parse_model(text + " { y = Neg(x) }"))
        except Exception:
            continue
        return version


@cache
def standard_tests():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def _settings(model):
    names = set()
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for node in model.graph.node:
        formals = onnx.defs.get_schema(node.op_type, versions[node.domain], node.domain).inputs
        sized = node.op_type in ("ConstantOfShape", "Range")
        names |= {
            n for n, f in zip(node.input, formals, strict=False) if sized or f.name in SETTINGS
        }
    return names


def forms(test):
    """The cases of one of the standard's tests: none, unless onnxruntime passes it.

    A test at an opset too new for onnxruntime is tried at the newest that it has.
    """
    model = _copy(test.model)
    for entry in model.opset_import:
        entry.version = entry.version if entry.domain else min(entry.version, _newest_opset())
    inputs, expected = _plain(test.data_sets[0])
    feeds = dict(zip([value.name for value in model.graph.input], inputs, strict=True))
    try:
        outputs = session(model).run(None, feeds)
    except Exception:
        return []
    if not agree(outputs, expected, test.rtol, test.atol):
        return []
    lone = len(model.graph.node) == 1 and "expanded" not in test.name
    case = Case(test.name, model.graph.node[0].op_type * lone, "plain", model, feeds, outputs)
    if not (settings := _settings(model) & feeds.keys()):
        return [case]
    stored = _copy(model)
    for value in [value for value in stored.graph.input if value.name in settings]:
        stored.graph.input.remove(value)
        stored.graph.initializer.append(onnx.numpy_helper.from_array(feeds[value.name], value.name))
    try:
        session(stored)
    except Exception:  # onnx's inference refuses some settings that the op takes at run time.
        return [replace(case, form="given")]
    rest = {name: feed for name, feed in feeds.items() if name not in settings}
    return [replace(case, form="given"), replace(case, form="stored", model=stored, feeds=rest)]


def all_cases(ops=()):
    """Every case, those of one node first; or just the single nodes of these ops."""
    for test in sorted(standard_tests(), key=lambda test: len(test.model.graph.node)):
        if not ops or [node.op_type for node in test.model.graph.node] in ([op] for op in ops):
            yield from forms(test)


def with_every_output(model):
    """A copy in which the results of all nodes are outputs."""
    model = _copy(model)
    made = {name for node in model.graph.node for name in node.output if name}
    for name in sorted(made - {value.name for value in model.graph.output}):
        model.graph.output.add(name=name)
    return model


def _resized(model, feeds):
    """A copy whose inputs have the sizes of these feeds, or any size."""
    model = _copy(model)
    for value in (*model.graph.input, *model.graph.output):
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            dim.Clear()
            if value.name in feeds:
                dim.dim_value = feeds[value.name].shape[axis]
    return model


def _runner(model):
    """Runs a model on inputs of other sizes than it declares."""
    try:
        running = session(_resized(model, {}))
    except Exception:  # onnxruntime spells some ops out, and only at fixed sizes.
        return lambda feeds: session(_resized(model, feeds)).run(None, feeds)
    return lambda feeds: running.run(None, feeds)


def _joins_to(pieces, whole):
    """The number of dimensions along which two pieces make up an output."""
    if not all(isinstance(x, np.ndarray) and x.ndim == whole.ndim for x in (whole, *pieces)):
        return 0
    count = 0
    for axis in range(whole.ndim):
        try:
            count += agree(np.concatenate(pieces, axis), whole)
        except ValueError:
            continue
    return count


def is_independent(case, name, axis):
    """Whether cutting an input in two there, and joining the two runs' outputs, changes nothing.

    Other inputs may be cut along with it, each at one dimension of the same size.
    """
    size = case.feeds[name].shape[axis]
    if size < 2 or not all(isinstance(x, np.ndarray) and x.size for x in case.outputs):
        return False
    if name in _settings(case.model):
        return False
    others = defaultdict(lambda: [None])
    for other, along in case.dimensions():
        if other != name and case.feeds[other].shape[along] == size:
            others[other].append(along)
    run = _runner(case.model)
    for choice in itertools.islice(itertools.product(*others.values()), 256):
        cuts = {name: axis} | {n: a for n, a in zip(others, choice, strict=True) if a is not None}
        halves = {n: np.array_split(case.feeds[n], 2, along) for n, along in cuts.items()}
        try:
            runs = [run(case.feeds | {n: halves[n][i].copy() for n in cuts}) for i in (0, 1)]
        except Exception:
            continue
        if all(map(_joins_to, zip(*runs, strict=True), case.outputs)):
            return True
    return False
