"""A change of the code moves no exact answer, and no sampled one beyond its error."""

import json

import numpy as np
import pytest

from tests.recorded.cases import ANSWERS, CASES, answers_of, array, rounding_of, values_of

RECORDED = json.loads(ANSWERS.read_text())
# Four standard errors of the difference between two independent estimates.
STANDARD_ERRORS = 4 * np.sqrt(2)


@pytest.mark.parametrize("case", CASES)
def test_the_answers_are_the_recorded_ones(case):
    answers = answers_of(case)
    assert answers.keys() == RECORDED[case].keys()
    for name, recorded in RECORDED[case].items():
        found = values_of(answers[name])
        expected = array(recorded["values"])
        allowed = rounding_of(expected) + STANDARD_ERRORS * array(recorded.get("stderr", 0))
        assert found.shape == expected.shape, name
        assert np.isclose(found, expected, 0, allowed).all(), f"{name}: {found} for {expected}"
