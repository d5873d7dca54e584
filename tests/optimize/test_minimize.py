import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from scipy.optimize import LinearConstraint, NonlinearConstraint

import leafwise as lw
from leafwise.optimize import minimize
from leafwise.optimize._solvers._methods import METHODS
from tests.support import P


@lw.frozen
class Params:
    a: float
    b: float


def rosenbrock(p):
    return (1 - p.a) ** 2 + 5 * (p.b - p.a**2) ** 2 + 1


def bowl(p):
    return (p.a - 3) ** 2 + (p.b + 1) ** 2


def values(fit):
    return [float(fit.params.a), float(fit.params.b)]


def test_the_table_has_every_method_of_scipy():
    listed = scipy.optimize.show_options("minimize", disp=False).lower().splitlines()
    titles = {title for title, rule in itertools.pairwise(listed) if rule.startswith("==")}
    assert titles
    assert titles <= set(METHODS)


@pytest.mark.parametrize("x64", [pytest.param(False, marks=pytest.mark.exhaustive), True])
@pytest.mark.parametrize("method", [None, *METHODS])
def test_every_method(method, x64):
    seen = []
    fit = minimize(
        rosenbrock, Params(-0.5, 0.0), method=method, x64=x64, callback=seen.append
    )
    assert fit.success, fit.message
    close = 1e-2 if method == "cobyla" else 1e-5 if x64 else 5e-3
    assert values(fit) == pytest.approx([1, 1], abs=close)
    assert type(seen[-1]) is Params


@pytest.mark.parametrize(
    "method", [None, *(name for name in METHODS if METHODS[name].bounds)]
)
def test_bounds(method):
    fit = minimize(bowl, Params(0.5, 0.5), method=method, bounds=Params((0, 2), None))
    assert fit.success, fit.message
    assert values(fit) == pytest.approx([2, -1], abs=2e-3)


@pytest.mark.parametrize(
    "method",
    [None, "trust-constr", "COBYLA", pytest.param("COBYQA", marks=pytest.mark.exhaustive)],
)
@pytest.mark.parametrize(
    "constraint",
    [
        {"type": "eq", "fun": lambda p, total: p.a + p.b - total, "args": (0.0,)},
        [{"type": "ineq", "fun": lambda p: {"sum": -p.a - p.b, "loose": 100 - p.a**2}}],
        NonlinearConstraint(lambda p: jnp.exp(p.a + p.b), -np.inf, 1),
        LinearConstraint([[1, 1]], -np.inf, 0),
    ],
    ids=["eq", "ineq", "nonlinear", "linear"],
)
def test_constraints_see_trees(method, constraint):
    fit = minimize(bowl, Params(0.0, -1.0), method=method, constraints=constraint)
    assert fit.success, fit.message
    assert values(fit) == pytest.approx([2, -2], abs=5e-3)
    assert minimize(bowl, Params(2.0, -2.0), constraints=constraint).success


def test_scipys_bounds_act_on_the_vector():
    fit = minimize(bowl, Params(0.5, 0.5), bounds=scipy.optimize.Bounds(0, [2, 9]))
    assert values(fit) == [2, 0]


def test_a_custom_method():
    def newton(fun, x0, jac, hess, **_):
        return scipy.optimize.OptimizeResult(
            x=x0 - np.linalg.solve(hess(x0), jac(x0)), success=True
        )

    assert values(minimize(bowl, Params(0.0, 0.0), method=newton)) == [3, -1]


def test_only_free_floats_move():
    key, counter, fixed = jax.random.key(0), jnp.int32(7), np.ones(2)
    start = {
        "z": 0j,
        "h": jnp.float16(0),
        "key": key,
        "n": counter,
        "phase": P.C,
        "s": "text",
        "fixed": fixed,
    }

    def loss(p):
        return abs(p["z"] - (1 + 2j)) ** 2 + (p["h"] - p["n"]) ** 2, {
            "phase": p["phase"],
            "s": p["s"],
        }

    fit = minimize(
        loss, start, has_aux=True, free=lambda p: [p[k] for k in ("z", "h", "key", "phase")]
    )
    assert fit.params["z"] == pytest.approx(1 + 2j, abs=1e-2)
    assert (round(float(fit.params["h"]), 1), fit.params["h"].dtype) == (7, np.float16)
    assert all(
        fit.params[name] is start[name] for name in ("key", "n", "phase", "s", "fixed")
    )
    assert fit.aux == {"phase": P.C, "s": "text"}


def test_many_leaves():
    targets = np.arange(300.0)
    fit = minimize(
        lambda p, t: jnp.sum((jnp.concatenate(p) - t) ** 2), [np.zeros(3)] * 100, (targets,)
    )
    np.testing.assert_allclose(np.concatenate(fit.params), targets, atol=1e-3)


@pytest.mark.parametrize("method", ["BFGS", "trust-exact"])
def test_a_loss_without_reverse_mode(method):
    def loss(x):
        return (
            jax.lax.while_loop(
                lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + x), (0, 0.0)
            )[1]
            - 4
        ) ** 2

    assert minimize(loss, 0.0, method=method).params == pytest.approx(2)


def test_a_callback_may_take_the_intermediate_result_and_stop():
    def stop(intermediate_result):
        assert intermediate_result.fun == pytest.approx(
            rosenbrock(intermediate_result.params)
        )
        raise StopIteration

    fit = minimize(rosenbrock, Params(-0.5, 0.0), callback=stop)
    assert (fit.success, fit.nit) == (False, 1)


def test_options_reach_scipy():
    fit = minimize(rosenbrock, Params(-0.5, 0.0), options={"maxiter": 2})
    assert (fit.success, fit.nit) == (False, 2)
    assert "NOT converged" in fit.summary()


def test_no_iteration_is_none():
    fit = minimize(rosenbrock, Params(-0.5, 0.0), options={"maxiter": 0})
    assert (fit.success, fit.nit, values(fit)) == (False, 0, [-0.5, 0])


@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B"])
def test_a_loose_tolerance_is_no_slower_and_no_less_right(method):
    def fit(tol):
        return minimize(
            lambda p: rosenbrock(p) + 1e6, Params(-1.2, 1.0), (), method, tol=tol
        )

    assert fit(1e-2).nfev <= fit(None).nfev
    assert values(fit(1e-2)) == pytest.approx([1, 1], abs=1e-2)


@pytest.mark.parametrize("method", [name for name in METHODS if METHODS[name].bounds])
def test_equal_bounds_hold_a_parameter(method):
    fit = minimize(bowl, Params(0.5, 0.5), method=method, bounds={"a": (0.5, 0.5)})
    assert fit.success
    assert values(fit) == pytest.approx([0.5, -1])


class TestPrecision:
    def test_float32_with_l_bfgs_b_converges(self):
        fit = minimize(bowl, Params(jnp.float32(100), jnp.float32(100)), method="L-BFGS-B")
        assert values(fit) == pytest.approx([3, -1], abs=1e-4)

    @pytest.mark.parametrize("method", METHODS)
    @pytest.mark.parametrize(
        "loss",
        [
            lambda p: 1e-12 * bowl(p),
            lambda p: 1e12 + bowl(p),
            lambda p: -jnp.exp(-100 * bowl(p)),
        ],
        ids=["tiny", "drowned", "underflowed"],
    )
    def test_never_success_at_an_unmoved_start(self, method, loss):
        fit = minimize(loss, Params(1.0, 1.0), method=method)
        assert not fit.success or values(fit) != pytest.approx([1, 1], abs=1e-4)

    @pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "Nelder-Mead"])
    def test_a_start_at_the_minimum_is_a_success(self, method):
        assert minimize(bowl, Params(3.0, -1.0), method=method).success
        first = minimize(rosenbrock, Params(-0.5, 0.0), method=method)
        assert minimize(rosenbrock, first.params, method=method).success

    def test_a_start_at_a_bound_that_holds_it_is_a_success(self):
        fit = minimize(lambda x: -x, jnp.float32(0.1), bounds=(0, 0.1))
        assert fit.success
        assert "at upper bound" in fit.summary()


def test_an_int_is_refused_with_its_path_and_both_repairs():
    with pytest.raises(TypeError, match=r"\.a is an int.*write 1\.0.*static\(\)"):
        minimize(bowl, Params(a=1, b=2.5))
    assert minimize(bowl, Params(a=1, b=2.5), free=lambda p: p.b).success


@pytest.mark.parametrize(
    ("loss", "start", "options", "message"),
    [
        (bowl, Params(1, 2), {}, r"\.a, \.b are ints"),
        (bowl, Params(1.0, 2.0), {"free": False}, "nothing to optimize"),
        (
            lambda p: bowl(p).sum(),
            Params(1.0, np.array([0.0, 2.0])),
            {"bounds": (0, 1)},
            r"\.b\[1\] starts at 2, outside",
        ),
        (bowl, Params(1.0, np.nan), {}, r"\.b is not finite"),
        (bowl, Params(1.0, 2.0), {"bounds": {"c": (0, 1)}}, r"has \['c'\]"),
        (bowl, Params(1.0, 2.0), {"bounds": {"a": (3, 1)}}, r"bounds= at \.a"),
        (
            bowl,
            Params(1.0, 2.0),
            {"bounds": {"a": (np.zeros(2), 5)}},
            r"bounds of \.a .*broadcast",
        ),
        (bowl, Params(1.0, 2.0), {"bounds": (0, 5), "method": "BFGS"}, r"\.a has bounds"),
        (
            bowl,
            Params(1.0, 2.0),
            {"constraints": {"type": "eq", "fun": bowl}, "method": "CG"},
            "ignore",
        ),
        (bowl, Params(1.0, 2.0), {"constraints": bowl}, r"constraints\[0\]"),
        (bowl, Params(1.0, 2.0), {"method": "LBFGSB"}, "Did you mean 'l-bfgs-b'"),
        (bowl, Params(1.0, 2.0), {"errordef": 1, "ndata": 0}, "ndata is 0"),
        (bowl, Params(1.0, np.ones(2)), {}, r"real scalar, but is f..\[2\]"),
        (
            bowl,
            Params(1.0, 2.0),
            {"constraints": {"type": "ineq", "fun": lambda p: p.a < 2}},
            "is a bool",
        ),
        (
            lambda p, t: bowl(p),
            Params(1.0, 2.0),
            {"args": (np.array([2**40]),), "x64": False},
            r"args\[0\] has values that 32 bits",
        ),
        (jnp.sum, np.ones(2), {"bounds": [(0, 1), (0, 3)]}, "is a NumPy array"),
        (lambda p: (p.a, 1), Params(1.0, 2.0), {}, "has_aux=True"),
        (lambda p: 1j * p.a, Params(1.0, 2.0), {}, "real part"),
        (lambda p: jnp.log(-p.a), Params(1.0, 2.0), {}, "loss is nan"),
        (lambda p: p.a + jnp.sqrt(p.b), Params(1.0, 0.0), {}, r"derivative by \.b"),
    ],
)
def test_errors(loss, start, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        minimize(loss, start, **options)


@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
@pytest.mark.parametrize(
    "fit",
    [
        lambda c: minimize(jnp.square, c),
        lambda c: minimize(lambda x, c: (x - c) ** 2, 0.0, (c,)),
        lambda c: minimize(lambda x: (x - c) ** 2, 0.0),
        lambda c: minimize(
            lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y - c, x) ** 2, 0.0
        ),
    ],
)
def test_a_fit_inside_a_transform_is_refused(transform, fit):
    with pytest.raises(TypeError, match=r"inside jit.*Optimistix"):
        transform(lambda c: fit(c).params)(1.0)


def test_the_repair_for_a_loss_in_numpy_works():
    def loss(p):
        return np.exp(p) - 2 * p

    for solver, jac in itertools.product((minimize, lw.optimize.root), (None, "2-point")):
        with pytest.raises(TypeError, match=r"least_squares.*Nelder-Mead.*pure_callback"):
            solver(loss, 1.0, jac=jac)
    fit = minimize(
        lambda p: jax.pure_callback(loss, jax.ShapeDtypeStruct((), float), p),
        1.0,
        method="Nelder-Mead",
    )
    assert (fit.success, fit.params) == (True, pytest.approx(np.log(2)))
