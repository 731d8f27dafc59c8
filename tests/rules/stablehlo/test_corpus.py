"""A sample of the StableHLO project's own test programs. `corpus.py` runs them all."""

import random

import pytest

from tests.rules.stablehlo import corpus

pytest.importorskip("jax")
if not corpus.ARCHIVE.exists():
    pytest.skip("StableHLO's test programs are not here", allow_module_level=True)


@pytest.fixture(scope="module")
def programs():
    return corpus.programs()


def test_a_sample_gives_the_expected_values(programs, tmp_path):
    real = [name for name, text in programs.items() if not corpus.has_complex(text)]
    verdicts = {n: corpus.judge(programs[n], tmp_path) for n in random.Random(0).sample(real, 80)}
    assert {name: why for name, (verdict, why) in verdicts.items() if verdict != "right"} == {}


def test_complex_numbers_are_refused_by_name(programs, tmp_path):
    verdict, why = corpus.judge(programs["mul_complex128_20_20_complex128_20_20"], tmp_path)
    assert verdict == "refused"
    assert "stablehlo.multiply" in why and "complex numbers" in why
