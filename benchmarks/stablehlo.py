"""JAX programs converted to ONNX, against the same models written in ONNX, in onnxruntime."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

import shardwright as sw
from benchmarks.harness import race
from models import jax_twins

BATCH = 8
MODELS = {
    "A transformer": jax_twins.transformer,
    "A convolutional net": jax_twins.convolutional,
    "A scan": jax_twins.recurrent,
    "A vmapped gather and scatter": jax_twins.indexing,
    "The same, beside a ScatterND that needs one thread": partial(jax_twins.indexing, racy=True),
}


def _caller(source: str | bytes, inputs: list[np.ndarray]) -> partial:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(source, options)
    feeds = dict(zip((value.name for value in session.get_inputs()), inputs, strict=True))
    return partial(session.run, None, feeds)


def main() -> None:
    for title, build in MODELS.items():
        twins = build()
        inputs = twins.inputs(BATCH)
        contenders = {"written in ONNX": _caller(twins.direct.SerializeToString(), inputs)}
        with tempfile.TemporaryDirectory() as folder:
            for name, batch in (("from JAX", BATCH), ("from JAX, symbolic batch", None)):
                sw.save(twins.export(batch), path := Path(folder) / "model.onnx")
                contenders[name] = _caller(str(path), inputs)
        expected = np.asarray(twins.function(*inputs))
        for call in contenders.values():
            np.testing.assert_allclose(call()[0], expected, atol=1e-4 * np.abs(expected).max())
        race(f"{title}: one call, batch {BATCH}, one thread", contenders, 31)
