"""Finding a dropped bias in MiniLM, against Polygraphy's comparison of all layers."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

import onnx

from benchmarks import harness
from models import real

_SHAPES = [f"{name}:[3,7]" for name in ("input_ids", "attention_mask", "token_type_ids")]


def drop_a_bias(source: Path, target: Path) -> str:
    """Write the model without the bias of its third layer's output, and name the value."""
    model = onnx.load(source.resolve())
    node = next(n for n in model.graph.node if n.name == "/encoder/layer.2/output/dense/Add")
    weights = {tensor.name for tensor in model.graph.initializer}
    node.op_type, node.input[:] = "Identity", [name for name in node.input if name not in weights]
    onnx.save(model, target)
    return node.output[0]


def main() -> None:
    source = real.path("minilm")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        broken, inputs, outputs = (folder / n for n in ("broken.onnx", "in.json", "out.json"))
        planted = drop_a_bias(source, broken)

        def ours() -> harness.Measured:
            with tempfile.TemporaryDirectory() as reproducer:
                options = "--json", "--reproducer", reproducer
                run = harness.command(
                    harness.SHARDWRIGHT, "validate", source, broken, *options, codes=(1,)
                )
            if (found := json.loads(run.output)["first_divergence"]["value"]) != planted:
                raise RuntimeError(f"validate blamed {found}, not {planted}")
            return run

        def polygraphy() -> harness.Measured:
            tool, every = (
                (harness.BIN / "polygraphy", "run"),
                ("--onnxrt", "--onnx-outputs", "mark", "all"),
            )
            save = "--input-shapes", *_SHAPES, "--save-inputs", inputs, "--save-outputs", outputs
            load = "--load-inputs", inputs, "--load-outputs", outputs, "--fail-fast"
            first = harness.command(*tool, source, *every, *save)
            second = harness.command(*tool, broken, *every, *load, codes=(1,))
            if planted not in second.output:
                raise RuntimeError(f"Polygraphy did not reach {planted}")
            peak = max(first.peak_bytes, second.peak_bytes)
            return harness.Measured(first.seconds + second.seconds, peak)

        contenders = {"shardwright validate": ours, "polygraphy run --fail-fast": polygraphy}
        harness.race("Finding the first divergence in MiniLM", contenders)


if __name__ == "__main__":
    main()
