"""Fetch or export the real models that the slow tests and the benchmarks use.

    python -m models.real            # all of them
    python -m models.real gpt2 bert  # some

Each is made once, under $SHARDWRIGHT_MODELS (default ~/.cache/shardwright/models). Exports need
the packages in models/requirements.txt.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

CACHE = Path(os.environ.get("SHARDWRIGHT_MODELS", "~/.cache/shardwright/models")).expanduser()
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

Recipe = Callable[[Path], None]


def _download(repo: str, file: str, folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    (folder / "model.onnx").symlink_to(hf_hub_download(repo, file))


def _silero(folder: Path) -> None:
    packaged = metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    shutil.copy(str(packaged), folder / "model.onnx")


def _export(auto_class: str, repo: str, inputs: str, folder: Path, *, frozen: bool = False) -> None:
    import torch
    import transformers

    model = getattr(transformers, auto_class).from_pretrained(repo, dtype=torch.float32)
    output = "last_hidden_state" if auto_class == "AutoModel" else "logits"
    export(model, inputs, output, folder, frozen=frozen)


def export(model: Any, inputs: str, output: str, folder: Path, *, frozen: bool = False) -> None:
    """Write the first output of a transformers model, as `model.onnx`."""
    import torch

    model.config.use_cache = False
    rows = 1 if frozen else 2
    batch, seq = torch.export.Dim("batch"), torch.export.Dim("seq", max=400)
    tokens = (torch.randint(5, 1000, (rows, 16)), {0: batch, 1: seq})
    examples = {
        "input_ids": tokens,
        "decoder_input_ids": tokens,
        "attention_mask": (torch.ones(rows, 16, dtype=torch.int64), {0: batch, 1: seq}),
        "pixel_values": (torch.randn(rows, 3, 224, 224), {0: batch}),
        "input_features": (torch.randn(rows, 80, 3000), {0: batch}),
    }
    names = inputs.split()

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *values: Any) -> Any:
            return self.model(**dict(zip(names, values, strict=True)))[0]

    torch.onnx.export(
        FirstOutput().eval(),
        tuple(examples[name][0] for name in names),
        folder / "model.onnx",
        input_names=names,
        output_names=[output],
        dynamo=True,
        dynamic_shapes=None if frozen else (tuple(examples[name][1] for name in names),),
    )


def _build_with_cache(precision: str, folder: Path) -> None:
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", SMOLLM2]
    options = ["-o", str(folder), "-p", precision, "-e", "cpu", "-c", str(CACHE / "downloads")]
    subprocess.run([*builder, *options, "--extra_options", "hf_token=false"], check=True)


_TEXT = "input_ids attention_mask"
_bert = partial(_export, "AutoModel", "google-bert/bert-base-uncased", _TEXT)
_classifier = partial(_export, "AutoModelForImageClassification")
_resnet = partial(_classifier, "microsoft/resnet-50", "pixel_values")

RECIPES: dict[str, Recipe] = {
    "minilm": partial(_download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": partial(_download, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "bert": _bert,
    "gpt2": partial(_export, "AutoModelForCausalLM", "openai-community/gpt2", _TEXT),
    "smollm2": partial(_export, "AutoModelForCausalLM", SMOLLM2, _TEXT),
    "smollm2-cache": partial(_build_with_cache, "fp32"),
    "smollm2-int4": partial(_build_with_cache, "int4"),
    "vit": partial(_classifier, "google/vit-base-patch16-224", "pixel_values"),
    "resnet": _resnet,
    "whisper": partial(
        _export,
        "AutoModelForSpeechSeq2Seq",
        "openai/whisper-tiny",
        "input_features decoder_input_ids",
    ),
    "piper": partial(
        _download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
    "kokoro": partial(_download, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "silero": _silero,
    "bert-frozen": partial(_bert, frozen=True),
    "resnet-frozen": partial(_resnet, frozen=True),
}


def path(name: str) -> Path:
    """The model's file, made first if the cache lacks it."""
    folder = CACHE / name
    if not folder.exists():
        unfinished = CACHE / f"{name}.partial"
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        RECIPES[name](unfinished)
        unfinished.rename(folder)
    return folder / "model.onnx"


if __name__ == "__main__":
    for wanted in sys.argv[1:] or RECIPES:
        print(path(wanted))
