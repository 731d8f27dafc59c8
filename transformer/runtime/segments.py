"""Opening ONNX files in onnxruntime, set up for many small sessions in one process."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime as ort

from shardwright import manifest as mf
from shardwright.errors import ShardwrightError

Provider = str | tuple[str, Mapping[str, Any]]
Runner = Callable[[dict[str, Any]], Sequence[Any]]
"""Takes a segment's inputs by name, and gives its outputs in order."""

_CPU = "CPUExecutionProvider"
_WITH_DEVICE_ID = ("CUDA", "Tensorrt", "NvTensorRTRTX", "ROCM", "MIGraphX", "Dml", "CANN")

_SHARING = threading.Lock()


@cache
def _share_one_arena() -> None:
    kind = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = ort.OrtMemoryInfo("Cpu", kind, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))


def complaint(error: BaseException) -> str:
    """What onnxruntime says is wrong, without its codes and source locations."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    return " ".join(
        re.sub(r"/onnxruntime_src/\S+ .*\)(?: const)?(?: \[with [^]]*\])? ", "", text).split()
    )


@dataclass(frozen=True)
class Engine:
    """How one device's sessions are made."""

    threads: int
    providers: Sequence[Provider] = ()
    optimize: bool = True
    local_device: int = 0
    """The device's number on its host, which picks its GPU unless the provider's options do."""

    def open(self, path: Path) -> Any:
        """An onnxruntime session."""
        options = ort.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 4
        if not self.optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        with _SHARING:
            _share_one_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
        # The idle pools of the other segments would spin on the cores that this one needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers = [self._placed(provider) for provider in self.providers or [_CPU]]
        try:
            return ort.InferenceSession(str(path), options, providers, enable_fallback=False)
        except Exception as error:
            raise ShardwrightError(f"onnxruntime cannot load {path}: {complaint(error)}") from error

    def _placed(self, provider: Provider) -> Provider:
        name, options = (provider, {}) if isinstance(provider, str) else provider
        available = ort.get_available_providers()
        known = {p.lower().removesuffix("executionprovider"): p for p in available}
        if (full := known.get(name.lower().removesuffix("executionprovider"))) is None:
            raise ShardwrightError(
                f"this onnxruntime has no provider {name!r}. It has {', '.join(available)}."
            )
        gpu = {"device_id": self.local_device} if full.startswith(_WITH_DEVICE_ID) else {}
        return full, {**gpu, **options}


def open_segment(path: Path, outputs: Sequence[str], stamp: str, engine: Engine) -> Runner:
    """A segment, checked to be the one that the manifest means."""
    session = engine.open(path)
    _check_stamp(path, session.get_modelmeta().custom_metadata_map.get(mf.STAMP_KEY, ""), stamp)
    # `run` checks the inputs in Python before `_sess` does so again, which slows a short call.
    names, run = list(outputs), getattr(session, "_sess", session).run
    return lambda inputs: run(names, inputs, None)


def check_files(home: Path, files: Sequence[str], stamp: str) -> None:
    """Refuse a device's folder if a segment is missing, or its data file is another's."""
    for name in files:
        if not (home / name).is_file():
            raise ShardwrightError(f"{home / name} is missing. Copy the device's folder again.")
    if (data := home / mf.WEIGHTS).is_file():
        with data.open("rb") as file:
            head = file.read(mf.STAMP_LENGTH).rstrip(b"\0")
        _check_stamp(data, head.decode("ascii", "replace"), stamp)


def _check_stamp(path: Path, found: str, expected: str) -> None:
    """A file that another tool has rewritten has no stamp, and is taken as it is."""
    if found == expected or not found.startswith("shardwright "):
        return
    same = found.split()[1:2] == expected.split()[1:2]
    whose = f"this partition's {found.split()[-1]}" if same else "from another partition"
    raise ShardwrightError(f"{path} is {whose}. Copy the partition's folder again.")
