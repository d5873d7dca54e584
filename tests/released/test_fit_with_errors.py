"""A stored result with what `propagate` needs: a line through three points, with a tie."""

import pickle

import pytest

from tests.support import ROOT


def test_it_opens_with_its_errors():
    fit = pickle.loads((ROOT / "tests/fixtures/fit_with_errors/result.pkl").read_bytes())
    assert fit.params == pytest.approx({"a": 2, "b": 1, "twice": 4})
    assert (fit.chi2, fit.dof) == (pytest.approx(0.06), 1)
    assert fit.propagate(lambda p: p["twice"]) == pytest.approx((4, 2 * 0.03**0.5))
    assert "tied" in fit.summary()
