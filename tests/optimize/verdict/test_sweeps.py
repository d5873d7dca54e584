"""NIST's and the classic problems, with judges that use only NumPy and SciPy."""

import numpy as np
import pytest

from tests.optimize import sweeps
from tests.optimize.classics import CONSTRAINED, UNCONSTRAINED


@pytest.mark.parametrize("solver", ["least_squares", "minimize"])
@pytest.mark.parametrize("name", ["BoxBOD", "Misra1a", "Thurber"])
def test_a_sample_of_nist_in_far_units(solver, name):
    assert sweeps.nist_outcome(solver, sweeps.Case(name, 0, True, True)) == "right"


@pytest.mark.parametrize("name", ["Wood", "Powell badly scaled", "HS36", "HS71"])
def test_a_sample_of_classic_problems(name):
    assert sweeps.classic_outcome((UNCONSTRAINED | CONSTRAINED)[name], 1e-12) == "right"


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("solver", "least"), [("least_squares", 142), ("curve_fit", 142), ("minimize", 140)]
)
def test_all_of_nist(solver, least):
    counts = sweeps.nist_counts(solver)
    assert not counts["false"]
    assert counts["right"] >= least


@pytest.mark.exhaustive
def test_all_classic_problems():
    counts = sweeps.classic_counts(UNCONSTRAINED | CONSTRAINED)
    assert not counts["false"]
    assert counts["right"] >= 79


def test_the_judge_of_the_sweeps_finds_a_false_success():
    case = sweeps.Case("BoxBOD", 0, True, False)
    with np.errstate(all="ignore"):
        assert case.can_be_lowered(case.start)
    assert not case.can_be_lowered(case.data.certified * case.units)
