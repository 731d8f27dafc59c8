"""The standard's own cases are raised rightly or refused."""

import random

import pytest

pytest.importorskip("jax")

from tests.rules.stablehlo.from_onnx.standard_cases import cases_of_ops, judge


def assert_right_or_refused(chosen):
    outcomes = {case.name: judge(case) for case in chosen}
    assert not {name: told for name, told in outcomes.items() if told[0] in ("wrong", "failed")}
    assert sum(outcome == "right" for outcome, _ in outcomes.values()) > 0.6 * len(outcomes)


def test_a_sample():
    assert_right_or_refused(random.Random(0).sample(cases_of_ops(), 100))


@pytest.mark.real
def test_all():
    assert_right_or_refused(cases_of_ops())
