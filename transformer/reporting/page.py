"""Filling in the page. Its script gets the model's names as data, and shows them only as text."""

from __future__ import annotations

import jinja2
import msgspec

from shardwright.reporting.drawing import Drawing
from shardwright.summary import PartitionSummary
from shardwright.validation.results import Report


def render(
    title: str, drawing: Drawing, summary: PartitionSummary | None, validation: Report | None
) -> str:
    """The whole page."""
    verdict = None
    if validation is not None:
        verdict = {**validation.to_json(), "text": str(validation), "profile": validation.profile}
    data = {
        "title": title,
        "nodes": drawing.nodes,
        "values": drawing.values,
        "pictures": drawing.pictures,
        "repeats": drawing.repeats,
        "partition": summary,
        "validation": verdict,
    }
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True)
    # The order of the mesh's axes numbers the devices, and `tojson` would sort them.
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    template = environment.get_template("page.html")
    # By way of JSON, an error that is not finite becomes null, which a browser can read.
    return template.render(title=title, data=msgspec.json.decode(msgspec.json.encode(data)))
