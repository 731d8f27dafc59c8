"""What cutting costs inside onnxruntime: fusions lost, and a device's time beside an export's."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx
import onnxruntime as ort

import shardwright as sw
from benchmarks._runners import one_thread
from benchmarks.harness import python, race
from models import real, tiny

MODELS = "minilm bert bert-frozen gpt2 smollm2 vit whisper smollm2-cache smollm2-int4 minilm-int8"


def kernels(path: Path, scratch: Path) -> Counter[tuple[str, str]]:
    """The nodes that are left after onnxruntime's optimizer, by domain and op."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(scratch / "optimized.onnx")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "w")
    ort.InferenceSession(path, options)
    graph = onnx.load(options.optimized_model_filepath, load_external_data=False).graph
    return Counter((node.domain, node.op_type) for node in graph.node)


def count_fusions(name: str, scratch: Path) -> None:
    sw.partition(real.path(name), devices=2, strategy="tensor").save(scratch / "out")
    segments = (scratch / "out" / "device_0").glob("*.onnx")
    whole = kernels(real.path(name), scratch)
    cut = sum((kernels(path, scratch) for path in segments), Counter())
    fused = [key for key in whole | cut if key[0] or key[1] == "Gemm"]
    changes = [f"{key[1]} {whole[key]} to {cut[key]}" for key in fused if whole[key] != cut[key]]
    totals = (f"{side.total():>6} ({sum(side[key] for key in fused):>3})" for side in (whole, cut))
    print(f"  {name:<14}", *totals, " ", ", ".join(changes), flush=True)


_LLAMA = """
import pathlib, sys, transformers
from models import real
devices, folder = int(sys.argv[1]), pathlib.Path(sys.argv[2])
config = transformers.LlamaConfig(
    num_hidden_layers=6,
    hidden_size=768,
    head_dim=64,
    num_attention_heads=12 // devices,
    num_key_value_heads=4 // devices,
    intermediate_size=3072 // devices,
    vocab_size=8192 // devices,
)
real.export(transformers.LlamaForCausalLM(config), "input_ids attention_mask", "logits", folder)
"""


def llama(devices: int, folder: Path) -> Path:
    """A decoder with random weights, exported with one device's heads, MLP and vocabulary."""
    folder.mkdir()
    python(_LLAMA, devices, folder)
    return folder / "model.onnx"


def first_device(folder: Path, feeds: dict) -> Callable[[], object]:
    """Runs the first device's segments alone, on the inputs that they had in a true call."""
    calls = []

    def intercept(device, segment, path, opened):
        run = opened()
        if device:
            return run
        return lambda inputs: calls.append((run, inputs)) or run(inputs)

    with sw.Session(folder, threads=1, intercept=intercept) as session:
        session.run(None, feeds)

    def replay() -> None:
        for run, inputs in calls:
            run(inputs)

    return replay


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        print("\nKernels (and fused ones) unsplit, and on the first of two devices")
        for name in MODELS.split():
            count_fusions(name, scratch)
        whole = llama(1, scratch / "1")
        for devices in (2, 4):
            sw.partition(whole, devices=devices, strategy="tensor").save(scratch / "out")
            exported = one_thread(str(llama(devices, scratch / str(devices))))
            for tokens in (1, 128):
                feeds = tiny.tokens(1, tokens)
                contenders = {
                    "one device's segments": first_device(scratch / "out", feeds),
                    "exported at that size": partial(exported.run, None, feeds),
                }
                race(f"A Llama on {devices} devices, length {tokens}", contenders, rounds=41)
