"""The manual's table of ops is that of the code. Run this module to write it."""

from pathlib import Path

import onnx

import shardwright.rules.stablehlo.raising  # noqa: F401  # it fills the table
from shardwright.rules.stablehlo.from_onnx.registry import RAISINGS
from tests.rules.stablehlo.op_tables import with_table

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


def page():
    schemas = [schema for schema in onnx.defs.get_all_schemas() if not schema.domain]
    docs = {s.name: BY_BODY for s in schemas if s.has_function or s.has_context_dependent_function}
    docs |= WITHOUT_RULES | {name: raising.doc for name, raising in RAISINGS.items()}
    refused = {schema.name for schema in schemas} - docs.keys()
    return with_table(PAGE, MARK, sorted(docs.items()), refused)


def test_the_table_is_current():
    assert PAGE.read_text() == page()


if __name__ == "__main__":
    PAGE.write_text(page())
