import jax
import jax.numpy as jnp
import optimistix as optx
import pytest

import leafwise as lw
from tests.support import A, Lazy, P

TOLERANCES = {"rtol": 1e-5, "atol": 1e-5}


def guess():
    return A(jnp.float32(1), [jnp.float32(1), "relu"])


def problem(target=4.0):
    return A([P.B, Lazy.B], {"target": jnp.float32(target), "name": "sqrt"})


def residual(y, args):
    active = (args.x[0] == P.B) & (args.x[1] == Lazy.B)
    return A(y.x**2 - active * args.s["target"], [y.s[0] - y.x - 1, "relu"])


def squares(y, args):
    return sum(leaf**2 for leaf in jax.tree.leaves(residual(y, args)))


@pytest.mark.parametrize(
    ("solve", "function", "solver"),
    [
        (optx.root_find, residual, optx.Newton),
        (optx.least_squares, residual, optx.LevenbergMarquardt),
        (optx.minimise, squares, optx.BFGS),
    ],
)
def test_our_classes_as_unknowns_residuals_and_args(solve, function, solver):
    found = solve(function, solver(**TOLERANCES), guess(), problem()).value
    assert (found.x, found.s[0]) == pytest.approx((2, 3), abs=1e-3)
    assert found.s[1] == "relu"


def test_the_implicit_gradient_by_args():
    def root(args):
        return optx.root_find(residual, optx.Newton(**TOLERANCES), guess(), args).value.x

    assert lw.filter_grad(root)(problem()).s["target"] == pytest.approx(0.25, abs=1e-4)


def test_a_method_as_the_function():
    @lw.frozen
    class Root:
        target: object

        def step(self, x, args):
            return (x + self.target / x) / 2

    def solve(root):
        return optx.fixed_point(
            root.step, optx.FixedPointIteration(**TOLERANCES), 1.0
        ).value

    assert jax.vmap(solve)(Root(jnp.array([4.0, 9.0]))).tolist() == pytest.approx([2, 3])


@lw.frozen
class Scaled:
    x: object
    scale: object = lw.array(default=2.0, trainable=False)
    phase: P = P.B


def misfit(model):
    return (model.scale * model.x - 6) ** 2


def test_every_leaf_is_an_unknown_to_optimistix():
    start = Scaled(jnp.float32(1))
    found = optx.minimise(lambda m, _: misfit(m), optx.BFGS(**TOLERANCES), start).value
    assert found.scale != 2
    assert found.phase.value.dtype == jnp.float32


def test_ravel_holds_back_what_is_not_trained():
    vector, structure = lw.ravel(Scaled(jnp.float32(1)))
    solution = optx.minimise(
        lambda vector, structure: misfit(structure.unravel(vector)),
        optx.BFGS(**TOLERANCES),
        vector,
        structure,
    )
    found = structure.unravel(solution.value)
    assert (found.x, found.scale) == pytest.approx((3, 2), abs=1e-4)
    assert found.phase is P.B
