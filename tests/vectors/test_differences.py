"""Finite differences through `unravel`. Any warning that is not expected fails its test."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize as so

import leafwise as lw


def problem(start, dtype="f4"):
    vector, structure = lw.ravel({"w": np.array(start, dtype)})

    def loss(x):
        return jnp.sum((structure.unravel(x)["w"] - 0.3) ** 2 * (1 + np.arange(len(start))))

    return loss, np.asarray(vector, float)


def told(solve):
    with pytest.warns(lw.LeafwiseWarning, match=r"\['w'\] to f32.*jac=.*x64") as seen:
        solve()
    [warning] = [each for each in seen if each.category is lw.LeafwiseWarning]
    assert warning.filename == __file__


@pytest.mark.parametrize("start", [[2.0], [0.0, 0.0], [1e-3, 300.0]], ids=str)
@pytest.mark.parametrize("method", [None, "L-BFGS-B", "SLSQP", "CG", "TNC"])
@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jax.jit, lambda f: lambda x: f(jnp.asarray(x))],
    ids=["eager", "jit", "converted"],
)
def test_minimize_without_a_jac_is_told(wrap, method, start):
    loss, x0 = problem(start)
    told(lambda: so.minimize(wrap(loss), x0, method=method))


@pytest.mark.parametrize(
    "solve",
    [
        lambda f, x: so.approx_fprime(x, f),
        lambda f, x: so.least_squares(lambda x: float(f(x)), x),
        lambda f, x: so.leastsq(lambda x: [float(f(x))] * 2, x),
        lambda f, x: so.minimize(f, x, options={"eps": 1e-10}),
    ],
)
def test_other_solvers_and_steps_are_told(solve):
    loss, x0 = problem([2.0, 5.0])
    told(lambda: solve(loss, x0))


@pytest.mark.parametrize("start", [[2.0], [0.0, 4.0]], ids=str)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "solve",
    [
        lambda f, x: so.minimize(f, x, jac=jax.grad(f), tol=1e-14),
        lambda f, x: so.minimize(
            jax.value_and_grad(f), x, jac=True, method="L-BFGS-B", tol=0
        ),
        lambda f, x: so.minimize(f, x, method="Nelder-Mead", tol=1e-10),
        lambda f, x: so.minimize(f, x, method="Powell", tol=1e-10),
        lambda f, x: so.minimize(f, x, options={"eps": 1e-4}),
    ],
)
def test_sound_calls_are_silent(solve, wrap, start):
    loss, x0 = problem(start)
    np.testing.assert_allclose(solve(wrap(loss), x0).x, 0.3, atol=1e-2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_double_precision_is_silent(wrap, x64):
    loss, x0 = problem([2.0, 5.0], "f8")
    np.testing.assert_allclose(so.minimize(wrap(loss), x0).x, 0.3, atol=1e-4)
