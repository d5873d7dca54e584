"""The coordinates of fits: a box that covers the domain with its edge."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leafwise._vectors import Chart
from leafwise.optimize import minimize
from tests.domains.members import CASES

NAMES = ["simplex", "positive_definite", "correlation", "increasing", "unit_vector"]


def chart_of(name, shape):
    bounds = np.full(shape, -np.inf), np.full(shape, np.inf)
    return Chart((), np.ones(shape, bool), bounds, CASES[name].options["domain"])


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=30)
@given(st.integers(2, 5), st.integers(0, 1000))
def test_each_point_of_the_box_is_a_value_that_gives_it_back(name, n, seed):
    case, rng = CASES[name], np.random.default_rng(seed)
    chart = chart_of(name, (2, *[n] * case.member.ndim))
    # Many entries land on a face.
    x = np.clip(rng.normal(size=(3, *chart.shape)), chart.low, chart.high)
    values = chart.value(x)
    dof = case.entries(values[0]).size - 2 * (name == "unit_vector")
    assert len(chart.names) == x[0].size == dof
    shift = 1e-300 * (name == "simplex")
    assert all(case.holds(each + shift, 1e-12) for pair in values for each in pair)
    back = chart.coordinates(values)
    assert ((chart.low <= back) & (back <= chart.high)).all()
    np.testing.assert_allclose(chart.value(back), values, 0, 1e-7)
    for other in chart.equivalents(x[0].ravel()):
        np.testing.assert_allclose(
            chart.value(other.reshape(chart.shape)), values[0], 0, 1e-6
        )


@pytest.mark.parametrize("name", NAMES)
def test_jax_agrees_with_numpy_and_no_coordinate_is_idle(name):
    member = np.eye(4)[-1] if name == "unit_vector" else CASES[name].member
    chart = chart_of(name, member.shape)
    x = chart.coordinates(member)
    value, slopes = jax.jit(lambda x: (chart.value(x), jax.jacfwd(chart.value)(x)))(x)
    np.testing.assert_allclose(value, member, 1e-5, 1e-6)
    assert np.linalg.matrix_rank(np.reshape(slopes, (-1, x.size)), 1e-3) == x.size


@pytest.mark.parametrize("name", ["positive_definite", "correlation"])
def test_a_singular_matrix_is_on_the_edge_wherever_its_pivot_vanishes(name):
    chart = chart_of(name, (3, 3))
    for pair in ([0, 1], [0, 2], [1, 2]):
        for strength in (1, 0.999999):
            matrix = np.eye(3)
            matrix[pair, pair[::-1]] = strength
            assert chart.is_on_edge(chart.coordinates(matrix).ravel()) == (strength == 1)


@pytest.mark.parametrize("counts", [[0, 30, 10], [345, 190, 0], [40, 0, 0]])
def test_a_count_of_zero_times_the_log_of_its_weight(counts):
    start = CASES["simplex"].model(np.ones(3) / 3)
    fit = minimize(
        lambda p, n: -n @ jax.numpy.log(p.value), start, (np.array(counts, float),)
    )
    assert fit.success, fit.message
    np.testing.assert_allclose(fit.params.value, np.divide(counts, sum(counts)), 1e-6)
    assert "edge" in fit.summary()
