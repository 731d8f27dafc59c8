"""Plans: a mesh, and annotations by name, as a person writes them."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardwright.errors import ShardwrightError, nearest
from shardwright.files import PathLike, staged
from shardwright.graph.values import ANY_STAGE
from shardwright.sharding.mesh import PIPELINE_AXIS, Mesh

VERSION = 1
_KEYS = ("version", "mesh", "shard", "stages")
_ANY = "any"
_LARGEST_FILE = 64 << 20


@dataclass(frozen=True)
class Forecast:
    """What the planner predicts for one mesh. Bytes of memory are those of the fullest device."""

    mesh: dict[str, int]
    weight_bytes: int
    memory_bytes: int
    collectives: int
    traffic_bytes: int
    seconds: float
    calls_per_second: float


@dataclass(frozen=True)
class Plan:
    """How to split a model. Names are exact or globs."""

    mesh: Mesh
    shard: Mapping[str, str] = field(default_factory=dict)
    """A spec for each value."""
    stages: Mapping[str, int] = field(default_factory=dict)
    """A pipeline stage, or `ANY_STAGE`, for each node."""
    comments: Mapping[str, str] = field(default_factory=dict, compare=False)
    """What the file says above each name; above everything, for the empty name."""
    origin: str = field(default="", compare=False)
    """The file that it came from, for errors."""
    forecasts: tuple[Forecast, ...] = field(default=(), compare=False)
    """If the planner made it: its own forecast, then those of the runners-up."""
    sizes: Mapping[str, int] = field(default_factory=dict, compare=False)
    """The sizes that the forecasts are for."""

    def to_toml(self) -> str:
        """The plan as a file."""
        lines = [*self._heading(), *self._comment(""), f"version = {VERSION}", "", "[mesh]"]
        lines += [f"{_key(name)} = {size}" for name, size in self.mesh.sizes.items()]
        stages = {name: _ANY if at == ANY_STAGE else at for name, at in self.stages.items()}
        for title, table in (("shard", self.shard), ("stages", stages)):
            lines += ["", f"[{title}]"] if table else []
            for name, setting in table.items():
                lines += [*self._comment(name), f"{_toml(name)} = {_toml(setting)}"]
        return "\n".join(lines) + "\n"

    def _heading(self) -> list[str]:
        return [
            f"# Predicted: {own.memory_bytes / 1e6:,.0f} MB on the fullest device, "
            f"{own.collectives} collectives and {own.seconds * 1e3:,.1f} ms a call."
            for own in self.forecasts[:1]
        ]

    def _comment(self, name: str) -> list[str]:
        lines = self.comments.get(name, "").splitlines()
        return [
            f"# {''.join(c if c.isprintable() else '?' for c in line)}".rstrip() for line in lines
        ]

    def save(self, path: PathLike, *, force: bool = True) -> None:
        """Write the plan as a TOML file."""
        with staged(path, force=force) as draft:
            draft.write_text(self.to_toml(), encoding="utf-8")


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


def _key(name: str) -> str:
    return name if name.isascii() else _toml(name)


def read_plan(source: PathLike) -> Plan:
    """The plan in a TOML file."""
    path = Path(source)
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ShardwrightError(f"{path} is too large to be a plan: the limit is 64 MiB.")
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ShardwrightError(f"cannot read the plan {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ShardwrightError(f"{path} is not UTF-8 text. Save the plan as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ShardwrightError(
            f'{path} is not TOML: {error}.\nPut names and specs in quotes: "*.weight" = "_, tp".'
        ) from None
    try:
        return _plan(table, str(path))
    except ShardwrightError as error:
        raise ShardwrightError(f"{path}: {error}") from None


def _plan(table: dict[str, Any], origin: str) -> Plan:
    version = _unquoted(table.get("version", VERSION))
    if type(version) is not int or version < 1:
        raise ShardwrightError(f"the version is {version!r}. Write version = {VERSION}.")
    if version > VERSION:
        raise ShardwrightError(
            f"the plan has version {version}, and this release reads up to {VERSION}. "
            "Upgrade shardwright."
        )
    for key, content in table.items():
        if key not in _KEYS:
            raise ShardwrightError(f"a plan has no key {key!r}. {nearest(key, _KEYS)}")
        if key != "version" and not isinstance(content, dict):
            raise ShardwrightError(f"{key} must be a table: put its entries under [{key}].")
    shard = _flat(table.get("shard", {}))
    stages = {name: _unquoted(stage) for name, stage in _flat(table.get("stages", {})).items()}
    for name, spec in shard.items():
        if not isinstance(spec, str):
            raise ShardwrightError(
                f'the spec of {name!r} is {spec!r}. Write text, such as "_, tp".'
            )
    for name, stage in stages.items():
        if stage != _ANY and (type(stage) is not int or stage < 0):
            raise ShardwrightError(
                f'the stage of {name!r} is {stage!r}. Give a number or "{_ANY}".'
            )
    stages = {name: ANY_STAGE if stage == _ANY else stage for name, stage in stages.items()}
    mesh = table.get("mesh") or ({PIPELINE_AXIS: max(0, *stages.values()) + 1} if stages else None)
    if not mesh:
        raise ShardwrightError("the plan has no mesh. Add [mesh], with a line such as tp = 2.")
    sizes = {axis: _unquoted(size) for axis, size in mesh.items()}
    return Plan(Mesh.of(sizes), shard, stages, origin=origin)


def _unquoted(setting: Any) -> Any:
    """A number, where one was written in quotes as the specs are."""
    quoted = isinstance(setting, str) and re.fullmatch("[0-9]{1,9}", setting)
    return int(setting) if quoted else setting


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads a name with dots, when it has no quotes, as tables within tables."""
    flat = {}
    for key, content in table.items():
        name = prefix + key
        flat.update(_flat(content, f"{name}.") if isinstance(content, dict) else {name: content})
    return flat
