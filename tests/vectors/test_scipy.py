"""SciPy's solvers on `unravel`, as a newcomer would call them."""

import gc
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize as so

import leafwise as lw

REFUSAL = r"finite differences.*\['w'\] in f32.*jac=.*x64"
NEED_A_GRADIENT = [None, "BFGS", "CG", "L-BFGS-B", "SLSQP", "trust-constr"]
TARGET = np.array([0.2, 0.5, 0.1])
STARTS = [[0.0], [2.0], [0.1, 0.1], [2.0, 0.01], [-7.0, 1.0, 9.0]]


def minimizer(method, bound=None, kind=np.float32):
    def solve(residuals, x):
        bounds = bound and [(-bound, bound)] * len(x)
        return so.minimize(
            lambda x: kind(np.sum(residuals(x) ** 2)), x, method=method, bounds=bounds
        )

    return solve


RIGHT_IN_FLOAT32 = {
    "Nelder-Mead": minimizer("Nelder-Mead", 20),
    "Powell": minimizer("Powell"),
    "COBYLA": minimizer("COBYLA"),
    # These choose their steps by the dtype of the result.
    "trust-constr": minimizer("trust-constr"),
    "least_squares": so.least_squares,
    "lm": partial(so.least_squares, method="lm"),
    "root": so.root,
    "krylov": partial(so.root, method="krylov"),
}
SOLVERS = RIGHT_IN_FLOAT32 | {
    "BFGS": minimizer(None),
    "CG": minimizer("CG"),
    "bounds": minimizer(None, 20),
    "SLSQP": minimizer("SLSQP", 20),
    "trust-constr on a float": minimizer("trust-constr", kind=float),
}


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


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Some refusals search the heap. Keep the other tests' objects out of that search."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


class TestFiniteDifferences:
    @pytest.mark.parametrize("start", STARTS, ids=str)
    @pytest.mark.parametrize("convert", [lambda x: x, jnp.asarray], ids=["numpy", "jax"])
    @pytest.mark.parametrize("solver", SOLVERS)
    @pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:delta_grad")
    def test_from_the_vector_itself(self, solver, convert, start):
        vector, structure = lw.ravel({"w": jnp.array(start)})
        target = TARGET[: len(start)].astype("f4")

        def residuals(x):
            return np.asarray(structure.unravel(convert(x))["w"]) - target

        if (solver, convert, start) == ("Powell", jnp.asarray, [2.0]):
            vector = np.asarray(
                vector, float
            )  # It evaluates its start twice, as a probe would.
        for _ in range(2):
            residuals(vector)
            if solver in RIGHT_IN_FLOAT32:
                found = SOLVERS[solver](residuals, vector).x
                np.testing.assert_allclose(found, target, atol=1e-2)
            else:
                with pytest.raises(ValueError, match=REFUSAL):
                    SOLVERS[solver](residuals, vector)

    @pytest.mark.parametrize("leaf", [jnp.float32, float])
    @pytest.mark.parametrize("solve", [so.minimize, so.basinhopping])
    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    def test_a_loss_that_unravels_twice_and_keeps_its_vectors(self, solve, leaf):
        vector, s = lw.ravel({"k": leaf(2), "c": leaf(0.3)})
        history = []

        def loss(x):
            history.append(x)
            return (s.unravel(x)["k"] - 3) ** 2 + (s.unravel(x)["c"] - 0.5) ** 2

        for start in (vector, vector + 1):
            with pytest.raises(ValueError, match="finite differences"):
                solve(loss, start)

    @pytest.mark.parametrize("start", STARTS, ids=str)
    def test_never_in_a_loop_over_one_vector(self, start):
        vector, structure = lw.ravel(jnp.array(start))
        doubles = np.array(vector, float)
        for make in (
            lambda: vector,
            lambda: np.array(vector),
            lambda: np.asarray(vector),
            lambda: jnp.asarray(doubles),
            doubles.copy,
            vector.tolist,
            lambda: lw.ravel(jnp.array(start))[0],
        ):
            for _ in range(8):
                assert structure.unravel(make()).tolist() == vector.tolist()

    @pytest.mark.parametrize("start", STARTS, ids=str)
    @pytest.mark.parametrize("method", ["BFGS", "CG", "L-BFGS-B", "trust-constr"])
    @pytest.mark.filterwarnings("ignore:delta_grad", "ignore:overflow encountered in cast")
    def test_never_from_the_vector_itself_with_a_gradient(self, method, start):
        vector, structure = lw.ravel(jnp.array(start))
        target = TARGET[: len(start)].astype("f4")

        def loss(x):
            return jnp.sum((structure.unravel(x) - target) ** 2)

        def by_hand(x):
            return 2 * (np.asarray(structure.unravel(x)) - target)

        # In one parameter, the loss and `by_hand` look like a point and its probe.
        for jac in [jax.grad(loss), lambda x: 2 * (x - target), by_hand][: len(start) + 1]:
            loss(vector)
            fit = so.minimize(loss, vector, jac=jac, method=method)
            np.testing.assert_allclose(fit.x, target, atol=1e-3)

    def test_never_in_a_chain_that_rejects_and_keeps_its_draws(self):
        structure = lw.ravel(jnp.ones(2))[1]
        chain = np.repeat(np.float32([[1, 1], [2, 3], [4, 5], [6, 7]]), [1, 3, 3, 9], 0)
        draws = [np.asarray(structure.unravel(state.copy())) for state in chain]
        np.testing.assert_array_equal(draws, chain)

    def test_a_long_vector_is_judged_by_all_its_entries(self):
        vector, structure = lw.ravel({"w": jnp.full(300, 2.0)})

        def loss(x):
            return np.sum((np.asarray(structure.unravel(x)["w"]) - 3) ** 2)

        with pytest.raises(ValueError, match=REFUSAL):
            so.minimize(loss, vector)
        # This method sees that its default step is lost, and takes a longer one.
        fit = so.minimize(loss, vector, method="L-BFGS-B", options={"maxiter": 2})
        np.testing.assert_allclose(fit.x, 3, atol=0.1)

    def test_the_repairs_for_the_global_solvers_work(self):
        vector, structure = lw.ravel(jnp.array([0.9, 0.3]))
        box, start = [(0, 1)] * 2, np.asarray(vector, float)

        def slope(x):
            return 2 * (np.asarray(structure.unravel(x)) - TARGET[:2])

        def loss(x):
            return np.sum(slope(x) ** 2) / 4

        for solve, repair in [
            (partial(so.dual_annealing, loss, box, maxiter=400), {"no_local_search": True}),
            (partial(so.differential_evolution, loss, box, maxiter=6), {"polish": False}),
            (
                partial(so.basinhopping, loss, start, 1),
                {"minimizer_kwargs": {"jac": slope}},
            ),
        ]:
            with pytest.raises(ValueError, match=next(iter(repair))):
                solve(rng=0)
            np.testing.assert_allclose(solve(rng=0, **repair).x, TARGET[:2], atol=0.03)

    @pytest.mark.parametrize(
        ("leaf", "start"),
        [(np.array, [2.0]), (jnp.array, [0.0, 0.0]), (jnp.array, [300.0, 1e-3])],
    )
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
