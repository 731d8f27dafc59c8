"""The manual's table of ops is that of the code."""

import pytest

pytest.importorskip("jax")

from tests.rules.stablehlo import manual


def test_the_table_is_current():
    assert manual.PAGE.read_text() == manual.page()
