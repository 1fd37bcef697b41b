"""Reference cases: numbers from the methods' published code, or from float64 formulas."""

import json
from pathlib import Path

import numpy as np
import pytest

from stepcredit import credit


def read(name):
    lines = (Path(__file__).parent / "vectors" / name).read_text().splitlines()
    return [json.loads(line) for line in lines]


CASES = read("expected.jsonl")


def test_every_case_is_here():
    assert len(CASES) == 68


@pytest.mark.parametrize(
    "case", CASES, ids=lambda c: f"{c['estimator']}-{c['rollouts']}-{c['field']}-{c['options']}"
)
def test_matches_reference(case):
    result = credit.estimate(case["estimator"], read(case["rollouts"]), **case["options"])
    np.testing.assert_allclose(getattr(result, case["field"]), case["expected"], rtol=0, atol=1e-4)
