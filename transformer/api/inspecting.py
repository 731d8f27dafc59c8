"""`inspect`: what a model or a partition folder holds, without reading its weights."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from shardwright.api.pacing import rare_collections
from shardwright.dimensions import DimSizes, check_dims, ends
from shardwright.manifest import read_manifest
from shardwright.summary import PartitionSummary, summarize

if TYPE_CHECKING:
    from shardwright.api.models import ModelLike
    from shardwright.planning.overview import ModelSummary


@rare_collections()
def inspect(source: ModelLike, *, dims: DimSizes | None = None) -> PartitionSummary | ModelSummary:
    """Describe a model, with the directions in which it splits, or a partition folder."""
    if isinstance(source, str | os.PathLike) and Path(source).is_dir():
        manifest = read_manifest(Path(source))
        check_dims(dims, manifest.dims)
        return summarize(manifest, {name: ends(size)[1] for name, size in (dims or {}).items()})
    from shardwright.api.models import load
    from shardwright.api.preparing import prepare
    from shardwright.planning.overview import overview

    model = load(source)
    prepared = prepare(model, dims)
    return overview(model, prepared.model, prepared.rules)
