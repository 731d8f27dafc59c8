"""Sharded JAX programs: our shardings against Shardy's, and our collectives against XLA's."""

from __future__ import annotations

import math
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import shardwright as sw
from models.jax_sharded import parsed
from shardwright import manifest as mf
from shardwright.sharding.mesh import Mesh, places
from shardwright.summary import PartitionSummary

_COLLECTIVE = re.compile(
    r" = (\(.*?\)|\S+) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)"
    r"(?:-start)?\("
)


@dataclass
class Comparison:
    """Collectives are listed by kind, with the most bytes that a device holds of their value."""

    compared: int
    differences: dict[str, tuple[str, str]]
    """By value: our sharding, and Shardy's."""
    ours: list[tuple[str, int]]
    xla: list[tuple[str, int]]
    outputs: list[np.ndarray]
    expected: list[np.ndarray]


def write_programs(folder: Path) -> None:
    root = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-m", "models.jax_sharded", folder], cwd=root, check=True)


def _closed(attribute: object) -> str:
    """The axes of each dimension of each sharding in an attribute; "" if there are none."""
    text = re.sub(r', \?|\?|"', "", " ".join(re.findall(r"\[\{.*?\]", str(attribute))))
    return text if re.search(r"\w", text) else ""


def shardings(path: Path) -> dict[str, str | None]:
    """What a file says of each argument, result and op on tensors. Read with MLIR alone."""
    from jaxlib.mlir import ir

    module, found = parsed(path.read_text()), {}
    main = ir.SymbolTable(module.operation)["main"]
    for kind, key in (("argument", "arg_attrs"), ("result", "res_attrs")):
        for index, given in enumerate(main.attributes.get(key) or ()):
            found[f"{kind} {index}"] = _closed(given) if "sdy.sharding" in given else None

    def visit(operation: ir.Operation) -> ir.WalkResult:
        is_op = operation.name.startswith("stablehlo.")
        has_rank = is_op and any(getattr(result.type, "rank", 0) for result in operation.results)
        if has_rank and isinstance(operation.location, ir.NameLoc):
            attributes = operation.attributes
            given = attributes.get("sdy.sharding", attributes.get("shardwright.loop_sharding"))
            key = f"{operation.name.removeprefix('stablehlo.')} {operation.location.name_str}"
            found[key] = None if given is None else _closed(given)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def xla_collectives(text: str) -> list[tuple[str, int]]:
    """XLA runs independent all-reduces as one op on a tuple. Each of those counts here."""
    found = []
    for types, kind in _COLLECTIVE.findall(text):
        shapes = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", types)
        sizes = [int(b) // 8 * math.prod(map(int, filter(None, s.split(",")))) for b, s in shapes]
        found += [(kind, size) for size in ([sum(sizes)] if kind == "all-to-all" else sizes)]
    return found


def our_collectives(folder: Path, summary: PartitionSummary) -> list[tuple[str, int]]:
    manifest, found = mf.read_manifest(folder), []
    mesh = Mesh.of(manifest.mesh)
    for step, whole in zip(manifest.collectives, summary.collectives, strict=True):
        shares = []
        for tensor in (manifest.values[step.operand], manifest.values[step.result]):
            sharding, sizes = tensor.sharding(mesh), tensor.sizes()
            held = max(math.prod(sharding.local_shape(sizes, at)) for at in places(mesh.axes))
            shares.append(whole.bytes * held // math.prod(sizes))
        found.append((step.kind, max(shares)))
    return found


def compare(name: str, folder: Path) -> Comparison:
    """Every argument, result and op is compared. One without a sharding counts as whole."""
    source, annotated, parts = (folder / f"{name}.{end}" for end in ("mlir", "ours.mlir", "parts"))
    ours, theirs = shardings(annotated), shardings(folder / f"{name}.shardy.mlir")
    pairs = {key: (ours.get(key) or "", theirs[key] or "") for key in theirs}
    partition = sw.partition(source)
    partition.save(parts)
    inputs, expected = (
        list(np.load(folder / f"{name}.{kind}.npz").values()) for kind in ("inputs", "outputs")
    )
    with sw.Session(parts, threads=1) as session:
        names = [value.name for value in session.get_inputs()]
        outputs = session.run(None, dict(zip(names, inputs, strict=True)))
    return Comparison(
        len(pairs),
        {key: pair for key, pair in pairs.items() if pair[0] != pair[1]},
        our_collectives(parts, partition.summary),
        xla_collectives((folder / f"{name}.hlo").read_text()),
        outputs,
        expected,
    )


def report(folder: Path) -> None:
    print("| Program | Shardings that agree | Our collectives | Bytes | XLA's | Bytes |")
    print("| --- " * 6 + "|")
    for path in sorted(folder.glob("*.hlo")):
        found = compare(path.stem, folder)
        agreed = f"{found.compared - len(found.differences)} of {found.compared}"
        costs = (f"{len(c)} | {sum(size for _, size in c):,}" for c in (found.ours, found.xla))
        print(f"| {path.stem} | {agreed} | {' | '.join(costs)} |")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_programs(Path(folder))
        report(Path(folder))
