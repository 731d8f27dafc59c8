"""Whether the installed onnxruntime knows a model's opset and IR version."""

from __future__ import annotations

from functools import cache

import onnx
import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.formats.onnx_reader import SOURCE_FILES

_KNOWN_OPSET, _KNOWN_IR = 23, 11
"""Every onnxruntime that we support has these, so most models need no probe."""


def require_runnable(model: ir.Model) -> None:
    """Refuse a model that is too new to run."""
    where = model.graph.meta.get(SOURCE_FILES, ["the model"])[0]
    opset = model.opset_imports.get("", 1)
    if model.ir_version > _KNOWN_IR and not _loads(_KNOWN_OPSET, model.ir_version):
        lacking, option = f"IR version {model.ir_version}", f"--ir-version {_KNOWN_IR}"
    elif opset > _KNOWN_OPSET and not _loads(opset, _KNOWN_IR):
        lacking, option = f"opset {opset}", f"--opset {_KNOWN_OPSET}"
    else:
        return
    raise ShardwrightError(
        f"{where} has {lacking}, which this onnxruntime lacks. "
        f"Upgrade onnxruntime, or use `shardwright convert {option}`."
    )


@cache
def _loads(opset: int, ir_version: int) -> bool:
    import onnxruntime as ort

    probe = onnx.parser.parse_model("probe (float x) => (float y) { y = Neg(x) }")
    probe.ir_version = ir_version
    probe.opset_import.add(version=opset)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    try:
        ort.InferenceSession(
            probe.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception:  # onnxruntime's errors have no common class.
        return False
    return True
