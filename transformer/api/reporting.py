"""`report`: one offline page about a model or a partition folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Unpack

from shardwright.api.models import ModelLike, load, load_as_onnx
from shardwright.api.pacing import rare_collections
from shardwright.api.partitioning import partition, propagated
from shardwright.api.planning import SplitOptions
from shardwright.api.preparing import prepare
from shardwright.api.subjects import Source
from shardwright.api.validating import validate
from shardwright.dimensions import check_dims, ends
from shardwright.errors import ShardwrightError
from shardwright.files import PathLike, check_output, staged
from shardwright.graph.nodes import all_values
from shardwright.graph.repeats import find_repeats
from shardwright.graph.values import mesh_of
from shardwright.manifest import read_manifest
from shardwright.reporting.drawing import Drawing
from shardwright.reporting.page import render
from shardwright.reporting.stitching import stitch
from shardwright.summary import summarize


@rare_collections()
def report(
    source: ModelLike,
    path: PathLike | None = None,
    *,
    against: ModelLike | None = None,
    force: bool = True,
    **options: Unpack[SplitOptions],
) -> str:
    """The page's HTML, which is also written to `path` if that is given.

    A model is shown as `partition` would split it with these options, or as it is annotated. With
    `against`, the subject is validated against that model, and the page shows the error by depth.
    """
    if path is not None:
        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise ShardwrightError(f"{path} is no name for a page. End it in .html.")
        check_output(path, force=force)
    location = Path(source) if isinstance(source, str | os.PathLike) else None
    dims = options.get("dims") or {}
    splits = any(setting not in (None, {}) for name, setting in options.items() if name != "dims")
    subject: Source = source
    summary = repeats = None
    if location is not None and location.is_dir():
        if splits:
            raise ShardwrightError(f"{location} is already split. Give a model to split it anew.")
        manifest = read_manifest(location)
        check_dims(dims, manifest.dims)
        summary = summarize(manifest, {name: ends(size)[1] for name, size in dims.items()})
        known = () if against is None else all_values(load_as_onnx(against).graph)
        graph, repeats = stitch(location, manifest, {value.name or "": value for value in known})
    elif splits or mesh_of(load(source)) is not None:
        prepared, plan = propagated(source, options)
        graph, subject = prepared.model.graph, partition(source, plan=plan, dims=dims)
        summary = subject.summary
    else:
        graph = prepare(source, dims).model.graph
    verdict = None if against is None else validate(against, subject, dims=dims, profile=True)
    title = _title(location.absolute()) if location else graph.name or "model"
    drawing = Drawing(graph, find_repeats(graph) if repeats is None else repeats, summary)
    page = render(title, drawing, summary, verdict)
    if path is not None:
        with staged(path, force=force) as draft:
            draft.write_text(page, encoding="utf-8", errors="backslashreplace")
    return page


def _title(path: Path) -> str:
    """A file's name, with its folder's where that alone says nothing."""
    return f"{path.parent.name}/{path.name}" if path.stem == "model" else path.name
