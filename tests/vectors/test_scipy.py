"""SciPy's solvers on `unravel`, as a newcomer would call them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize as so

import leafwise as lw

REFUSAL = r"finite differences.*\['w'\] in f32.*jac=.*x64"
NEED_A_GRADIENT = [None, "BFGS", "CG", "L-BFGS-B", "SLSQP", "trust-constr"]
TARGET = np.array([0.2, 0.5, 0.1])


def problem(start, leaf=jnp.array):
    vector, structure = lw.ravel({"w": leaf(start)})

    def misfit(tree):
        return jnp.sum(
            (tree["w"] - TARGET[: len(start)]) ** 2 * (1 + np.arange(len(start)))
        )

    def loss(x):
        return misfit(structure.unravel(x))

    def slope(x):
        return np.asarray(structure.ravel(jax.grad(misfit)(structure.unravel(x))), float)

    return loss, slope, vector


class TestFiniteDifferences:
    @pytest.mark.parametrize("start", [[0.0], [0.0, 0.0], [0.1, 0.1], [2.0, 0.0]], ids=str)
    @pytest.mark.parametrize("method", NEED_A_GRADIENT[:-1])
    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    def test_from_the_vector_itself(self, method, start):
        loss, _, vector = problem(start)
        for _ in range(2):
            with pytest.raises(ValueError, match=REFUSAL):
                so.minimize(loss, vector, method=method)

    @pytest.mark.parametrize("start", [[2.0], [0.0, 0.0], [300.0, 1e-3]], ids=str)
    @pytest.mark.parametrize("leaf", [jnp.array, np.array], ids=["jax", "numpy"])
    @pytest.mark.parametrize(
        "solve",
        [
            *(lambda f, x, m=m: so.minimize(f, x, method=m) for m in NEED_A_GRADIENT),
            lambda f, x: so.minimize(f, x, method="TNC"),
            lambda f, x: so.minimize(f, x, bounds=[(None, each) for each in x]),
            lambda f, x: so.approx_fprime(x, f),
            so.least_squares,
            lambda f, x: so.leastsq(lambda x: [f(x)] * 2, x),
            lambda f, x: so.root(lambda x: [f(x)] * len(x), x),
            so.basinhopping,
        ],
    )
    def test_from_doubles(self, solve, leaf, start):
        loss, _, vector = problem(start, leaf)
        with pytest.raises(ValueError, match=REFUSAL):
            solve(lambda x: float(loss(x)), np.asarray(vector, float))

    def test_other_steps_a_converted_vector_and_a_polish(self):
        loss, slope, _ = problem([0.0, 0.0])
        start = np.zeros(2)
        for solve in (
            lambda: so.minimize(loss, start + 2, options={"eps": 1e-10}),
            lambda: so.minimize(lambda x: loss(jnp.asarray(x)), start),
            lambda: so.curve_fit(
                lambda _, *x: [float(loss(x))] * 2, start, start, start + 1
            ),
            lambda: so.minimize(loss, start, bounds=[(0, 0), (0, 1)]),
            lambda: so.differential_evolution(loss, [(0, 1)] * 2, maxiter=1, rng=0),
        ):
            # An earlier solve with a gradient is no excuse.
            assert so.minimize(loss, start, jac=slope).success
            with pytest.raises(ValueError, match=REFUSAL):
                solve()

    @pytest.mark.parametrize("start", [[-0.3], [0.0, 0.5]], ids=str)
    @pytest.mark.parametrize("method", [*NEED_A_GRADIENT, "TNC", "Newton-CG"])
    @pytest.mark.filterwarnings("ignore:delta_grad")
    def test_never_with_a_gradient(self, method, start):
        loss, slope, vector = problem(start)
        exact = jax.grad(loss)
        for jac in (slope, lambda x: np.asarray(exact(x), float)):
            # Newton-CG would take its own differences of the gradient.
            hess = (
                (lambda x: np.diag(2.0 + 2 * np.arange(len(x))))
                if method == "Newton-CG"
                else None
            )
            x = so.minimize(
                loss,
                np.asarray(vector, float),
                jac=jac,
                hess=hess,
                method=method,
                tol=1e-12,
            ).x
            np.testing.assert_allclose(x, TARGET[: len(start)], atol=1e-3)

    def test_never_for_the_curvature_of_tnc(self):
        """With a gradient of size 1, its first step is a default one along an axis."""
        structure = lw.ravel(0.0)[1]

        def loss(x):
            return (structure.unravel(x) - 0.5) ** 2

        fit = so.minimize(loss, [0.0], jac=jax.grad(loss), method="TNC")
        assert fit.x == pytest.approx([0.5], abs=1e-3)

    @pytest.mark.parametrize("start", [[0.0], [1e-6, 1e-6], [0.2, 0.5]], ids=str)
    @pytest.mark.parametrize("dtype", ["f4", "f8"])
    @pytest.mark.parametrize("method", ["Nelder-Mead", "Powell", "COBYLA", "COBYQA"])
    def test_never_without_differences(self, method, dtype, start):
        vector, structure = lw.ravel(jnp.array(start))

        def loss(x):
            return np.sum((np.asarray(structure.unravel(x)) - TARGET[: len(start)]) ** 2)

        x = so.minimize(loss, np.asarray(vector, dtype), method=method, tol=1e-10).x
        np.testing.assert_allclose(x, TARGET[: len(start)], atol=1e-3)

    def test_steps_that_suit_float32_work(self):
        loss, _, vector = problem([0.0, 4.0])
        fit = so.minimize(loss, np.asarray(vector, float), options={"eps": 1e-4})
        np.testing.assert_allclose(fit.x, TARGET[:2], atol=1e-2)
        structure = lw.ravel(vector)[1]
        for solve in (so.least_squares, so.root):  # They go by the dtype of the result.
            fit = solve(lambda x: structure.unravel(x) - TARGET[:2], vector)
            np.testing.assert_allclose(fit.x, TARGET[:2], atol=1e-4)

    def test_double_precision_works(self, x64):
        loss, _, vector = problem([2.0, 5.0])
        np.testing.assert_allclose(so.minimize(loss, vector).x, TARGET[:2], atol=1e-4)


@lw.frozen
class Pair:
    a: float = lw.array(default=2.0, bounds=(0, 5))
    b: float = lw.array(default=4.0, bounds=(1, 9))


class TestBounds:
    """Read as one pair per entry, these bounds would be (0, 1) and (5, 9)."""

    @pytest.mark.parametrize(
        "solve",
        [
            *(
                lambda f, x, b, m=m: so.minimize(f, x, bounds=b, method=m)
                for m in (
                    "Nelder-Mead",
                    "Powell",
                    "L-BFGS-B",
                    "TNC",
                    "SLSQP",
                    "COBYLA",
                    "COBYQA",
                    "trust-constr",
                )
            ),
            lambda f, x, b: so.least_squares(lambda x: x - [3, 2], x, bounds=b),
            lambda f, x, b: so.lsq_linear(np.eye(2), [3, 2], bounds=b),
            lambda f, x, b: so.differential_evolution(f, b, maxiter=5, rng=0),
            lambda f, x, b: so.dual_annealing(f, b, maxiter=5, rng=0),
            lambda f, x, b: so.shgo(f, b),
            lambda f, x, b: so.direct(f, b),
        ],
    )
    @pytest.mark.filterwarnings("ignore:delta_grad")
    def test_a_solver_reads_them_rightly(self, solve):
        bounds = lw.ravel(Pair())[1].bounds()
        fit = solve(lambda x: np.sum((x - [3, 2]) ** 2), np.array([2.0, 4.0]), bounds)
        np.testing.assert_allclose(fit.x, [3, 2], atol=1e-2)

    @pytest.mark.parametrize(
        "solve",
        [
            lambda b: so.fmin_l_bfgs_b(np.sum, [2, 4], approx_grad=True, bounds=b),
            lambda b: so.fmin_tnc(np.sum, [2, 4], approx_grad=True, bounds=b),
            lambda b: so.fmin_slsqp(np.sum, [2, 4], bounds=b),
            lambda b: so.brute(np.sum, b),
            lambda b: so.linprog([1, 1], bounds=b),
        ],
    )
    def test_a_solver_that_wants_pairs_refuses_them(self, solve):
        with pytest.raises((TypeError, ValueError), match=r"one pair per entry|bounds"):
            solve(lw.ravel(Pair())[1].bounds())

    def test_they_still_unpack(self):
        low, high = bounds = lw.ravel(Pair())[1].bounds()
        assert (low.tolist(), high.tolist(), bounds[1].tolist()) == ([0, 1], [5, 9], [5, 9])
        assert list(zip(*bounds, strict=True)) == [(0, 5), (1, 9)]
        assert so.Bounds(*bounds).ub.tolist() == [5, 9]
        assert pickle.loads(pickle.dumps(bounds)).lb.tolist() == [0, 1]
        assert [side.size for side in lw.ravel({})[1].bounds()] == [0, 0]
