import multiprocessing
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import leafwise as lw
from leafwise.optimize import Problem
from tests.optimize.classics import distance


@lw.frozen
class Point:
    x: object = lw.array(bounds=(-4, 4))
    label: str = lw.static(default="p")


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def wells(p):
    return jnp.sum((p.x - 1) ** 2 - 3 * jnp.cos(5 * (p.x - 1)))


@pytest.mark.parametrize("count", [3, 40])
def test_derivatives_match_those_of_scipy(count):
    problem = Problem(lambda p: rosenbrock(jnp.stack(p)), [0.5] * count, x64=True)
    x, p = np.random.default_rng(0).normal(size=(2, count))
    assert type(problem.fun(x)) is float
    assert problem.fun(x) == pytest.approx(scipy.optimize.rosen(x), rel=1e-12)
    np.testing.assert_allclose(problem.jac(x), scipy.optimize.rosen_der(x), rtol=1e-10)
    np.testing.assert_allclose(
        problem.hessp(x, p), scipy.optimize.rosen_hess_prod(x, p), rtol=1e-10
    )


def test_results_are_float64_and_belong_to_the_caller():
    problem = Problem(wells, Point(jnp.zeros(2)))
    x = problem.x0
    gradient = problem.jac(x)
    assert (x.dtype, gradient.dtype) == (np.float64, np.float64)
    expected = gradient.copy()
    gradient *= 0
    assert problem.jac(x).tolist() == expected.tolist()
    x += 1
    assert problem.fun(x) == -6
    assert problem.x0.tolist() == [0, 0]


def test_global_solvers():
    problem = Problem(wells, Point(jnp.full(2, -3.0)))
    evolved = scipy.optimize.differential_evolution(problem.fun, problem.bounds, rng=0)
    options = {"jac": problem.jac, "bounds": problem.bounds}
    hopped = scipy.optimize.basinhopping(
        problem.fun, problem.x0, stepsize=2, minimizer_kwargs=options, rng=0
    )
    for found in (evolved, hopped):
        np.testing.assert_allclose(problem.unravel(found.x).x, 1, atol=1e-2)
    assert problem.unravel(evolved.population).x.shape == evolved.population.shape
    assert problem.names == [".x[0]", ".x[1]"]


def test_a_loss_without_derivatives_gets_differences():
    problem = Problem(lambda x: jax.pure_callback(np.abs, x, x), -2.0)
    assert problem.fun([-3.0]) == 3
    assert problem.jac([1.0]) == pytest.approx(1)


def test_errors():
    with pytest.raises(TypeError, match="real scalar"):
        Problem(lambda p: p, np.ones(2))
    with pytest.raises(ValueError, match="length 2"):
        Problem(wells, Point(jnp.zeros(2))).fun(np.zeros(3))


def held_problem():
    start = {"x": np.full(2, -1.0), "held": 7.0}
    return Problem(
        distance, start, (np.array([0.5, 2]),), bounds=(-3, 3), free=lambda p: p["x"]
    )


def test_a_problem_pickles():
    problem = held_problem()
    again = pickle.loads(pickle.dumps(problem))
    assert again.fun([1, 2]) == problem.fun([1, 2]) > again.fun([0.5, 2])
    assert (again.unravel([1, 2])["held"], again.bounds.ub.tolist()) == (7, [3, 3])


@pytest.mark.exhaustive
def test_a_problem_serves_worker_processes():
    problem = held_problem()
    options = {"rng": 0, "maxiter": 3, "popsize": 4, "updating": "deferred"}
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        found = scipy.optimize.differential_evolution(
            problem.fun, problem.bounds, workers=pool.map, **options
        )
    assert found.x == pytest.approx([0.5, 2], abs=1e-5)
