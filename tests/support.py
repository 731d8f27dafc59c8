"""What most tests need: models from text, onnxruntime as the reference, and the command line."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort

from shardwright.cli.main import invoke


def parse(text, opset=20, *, functions="", **weights):
    """A ModelProto from `(inputs) => (outputs) { nodes }`. A weight is an array or a shape."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} main {text} {functions}")
    rng = np.random.default_rng(0)
    for name, weight in weights.items():
        array = rng.normal(size=weight).astype(np.float32) if isinstance(weight, tuple) else weight
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def reference(model, feeds):
    """The outputs of stock onnxruntime, unoptimized, for a ModelProto or a path."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options).run(None, feeds)


def random_feeds(model, seed=0, **sizes):
    """Inputs for a ModelProto. A symbolic size is 5 unless given; integers are 0, 1 or 2."""
    rng, feeds = np.random.default_rng(seed), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [
            sizes.get(d.dim_param, 5) if d.dim_param else d.dim_value for d in tensor.shape.dim
        ]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        drawn = rng.integers(0, 3, shape) if dtype.kind in "iub" else rng.normal(size=shape)
        feeds[value.name] = np.asarray(drawn).astype(dtype)
    return feeds


def assert_close(actual, expected, tolerance=1e-5):
    """Lists of outputs agree: in type and shape, and within a fraction of each one's scale."""
    for got, want in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f":
            scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(got, want)


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def shardwright(*arguments):
    """Run a command line in this process."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            invoke([str(argument) for argument in arguments])
        except SystemExit as end:
            return Outcome(end.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")
