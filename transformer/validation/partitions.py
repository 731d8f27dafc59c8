"""A partition folder as a subject: its own segments and collectives, run by the runtime."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.manifest import read_manifest
from shardwright.validation.sessions import Level, RunFailed, Values
from shardwright.validation.subjects import Subject


class PartitionSubject(Subject):
    """A folder that `partition` wrote."""

    def __init__(self, folder: Path, label: str) -> None:
        self.folder, self.label, self.manifest = folder, label, read_manifest(folder)
        self.inputs = dict.fromkeys(port.name for port in self.manifest.inputs)
        self.outputs = list(dict.fromkeys(port.name for port in self.manifest.outputs))
        self._open: tuple[Level, Any] | None = None

    def run(self, feeds: Values, level: Level = Level.PLAIN) -> Values:
        from shardwright.runtime.session import Session

        try:
            if self._open is None or self._open[0] is not level:
                self.close()
                self._open = level, Session(self.folder, threads=1, optimize=level != Level.PLAIN)
            return dict(zip(self.outputs, self._open[1].run(self.outputs, feeds), strict=True))
        except ShardwrightError as error:
            raise RunFailed(str(error).rstrip(".")) from None

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None
