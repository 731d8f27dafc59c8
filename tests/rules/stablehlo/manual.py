"""Writes the table of ops in docs/stablehlo.md: python -m tests.rules.stablehlo.manual"""

from pathlib import Path

import shardwright.rules.stablehlo.lowering  # noqa: F401  # it fills the table
from shardwright.formats.stablehlo.bindings import chlo, stablehlo
from shardwright.rules.stablehlo.to_onnx.registry import LOWERINGS
from tests.rules.stablehlo.op_tables import with_table

PAGE = Path(__file__).parents[3] / "docs/stablehlo.md"
MARK = "<!-- The rest is written by `python -m tests.rules.stablehlo.manual`. -->\n"

BEFORE_LOWERING = {
    "stablehlo.composite": "Its decomposition, or the CHLO op that it names",
    "stablehlo.tuple": "Its elements, where it is taken apart or returned",
    "stablehlo.get_tuple_element": "Its elements, where it is taken apart or returned",
}


def page():
    docs = {name: lowering.doc for name, lowering in LOWERINGS.items()} | BEFORE_LOWERING
    ordered = sorted(docs.items(), key=lambda item: item[0].split(".")[::-1])
    classes = [*vars(stablehlo).values(), *vars(chlo).values()]
    defined = {getattr(kind, "OPERATION_NAME", None) for kind in classes}
    return with_table(PAGE, MARK, ordered, defined - {None, "stablehlo.return", *docs})


if __name__ == "__main__":
    PAGE.write_text(page())
