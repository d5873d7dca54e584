import numpy as np
import pytest
from scipy.optimize import Bounds, LinearConstraint

from leafwise.optimize import least_squares, minimize


def test_vectors_that_may_follow_the_callers_order():
    def loss(p):
        return (p["line"]["slope"] - 2) ** 2 + (p["line"]["offset"] - 5) ** 2

    start = {"line": {"slope": 1.0, "offset": 1.0, "name": "a"}}
    told = r"entry 0 is for \['line'\]\['offset'\], but you wrote .*\['slope'\]"
    for limit in (
        {"bounds": Bounds(0, [1.5, 9])},
        {"constraints": LinearConstraint([[1, 0]], ub=1.5)},
    ):
        with pytest.raises(ValueError, match=told):
            minimize(loss, start, **limit)
        assert minimize(loss, {"line": {"offset": 1.0, "slope": 1.0}}, **limit).success
    # These have only one reading.
    assert minimize(loss, start, bounds=Bounds(0, [9, 9])).success
    assert minimize(loss, start, constraints=LinearConstraint([[1, 1]], ub=3)).success
    start["line"]["offset"] = 4.0
    assert minimize(loss, start, bounds=Bounds(0, [9, 3])).x == pytest.approx([5, 2])


def test_scipys_forms_of_bounds_get_their_repair():
    pairs = [(0, 1.5), (0, 4), (-np.inf, np.inf)]
    for bounds in (pairs, np.array(pairs)):
        with pytest.raises(TypeError, match=r"Bounds\(\*zip\(\*pairs\)\)"):
            least_squares(lambda p: p - 5, np.ones(3), bounds=bounds)
    fit = least_squares(
        lambda p: p - 5, np.ones(3), bounds=Bounds(*zip(*pairs, strict=True))
    )
    assert fit.x == pytest.approx([1.5, 4, 5])
    for bounds in ((0, [2, 3, 4]), (np.zeros(3), np.full(3, 2))):
        with pytest.raises((TypeError, ValueError), match=r"Bounds\(lows, highs\)"):
            least_squares(lambda p: p, (1.0, 1.0, 1.0), bounds=bounds)


def test_bounds_that_scipy_would_read_otherwise():
    def residuals(p):
        return [p[0] - 3, p[1] - 7]

    with pytest.raises(ValueError, match=r"Bounds\(lows, highs\)"):
        least_squares(residuals, (0.5, 6.0), bounds=((0, 0.7), (5, 9)))
    assert least_squares(residuals, (0.5, 6.0), bounds=((0, 7), (5, 9))).success
    for start, bounds in [
        ((3.0, 6.0), ((0, 1), (5, 9))),
        ((1.0,) * 3, ([0] * 3, [2] * 3)),
    ]:
        with pytest.raises((TypeError, ValueError), match=r"Bounds\(lows, highs\)"):
            least_squares(residuals, start, bounds=bounds)


def test_one_instance_twice():
    peak = {"height": 1.0}
    with pytest.raises(ValueError, match=r"\[0\] and \[1\] are the same dict.*tie="):
        minimize(lambda p: p[0]["height"] ** 2 + p[1]["height"] ** 2, [peak, peak])
    assert minimize(
        lambda p: p[1]["height"] ** 2, [peak, peak], tie=lambda p: [p[0], p[0]]
    ).success
