"""The manual's table of ops is that of the code. Run this module to write it."""

from pathlib import Path

import onnx

import shardwright.rules.stablehlo.raising  # noqa: F401  # it fills the table
from shardwright.rules.stablehlo.from_onnx.registry import RAISINGS

PAGE = Path(__file__).parents[4] / "docs/to-stablehlo.md"
MARK = "<!-- The rest is written by `python -m tests.rules.stablehlo.from_onnx.test_manual`. -->\n"

WITHOUT_RULES = {
    "Constant": "`constant`",
    "Shape": "`constant`",
    "Size": "`constant`",
    "Identity": "Nothing",
    "Scatter": "The op that replaced it",
    "Upsample": "The op that replaced it",
}
BY_BODY = "The standard's function body; refused if that needs a refused op"


def _listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def table():
    schemas = [schema for schema in onnx.defs.get_all_schemas() if not schema.domain]
    docs = {s.name: BY_BODY for s in schemas if s.has_function or s.has_context_dependent_function}
    docs |= WITHOUT_RULES | {name: raising.doc for name, raising in RAISINGS.items()}
    rows = {}
    for name, doc in sorted(docs.items()):
        rows.setdefault(doc, []).append(name)
    lines = [f"| {_listed(names)} | {doc} |" for doc, names in rows.items()]
    refused = _listed({schema.name for schema in schemas} - docs.keys())
    return "\n".join(
        ["", "| Op | Becomes |", "| --- | --- |", *lines, "", f"Refused: {refused}.", ""]
    )


def page():
    return PAGE.read_text().partition(MARK)[0] + MARK + table()


def test_the_table_is_current():
    assert PAGE.read_text() == page()


if __name__ == "__main__":
    PAGE.write_text(page())
