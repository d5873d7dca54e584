import math

import diffrax
import jax
import jax.numpy as jnp
import pytest

import leafwise as lw
from tests.support import A, Lazy, P

DECAYED = pytest.approx(math.exp(-2), rel=1e-3)


@lw.frozen
class Decay:
    rate: object

    def field(self, t, y, args):
        return -self.rate * y


def solve(field, start, args=None, solver=None, **options):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        solver or diffrax.Heun(),
        t0=0.0,
        t1=1.0,
        dt0=0.01,
        y0=start,
        args=args,
        **options,
    ).ys


def state(x):
    return A(jnp.float32(x), [jnp.float32(x), "relu"])


@pytest.mark.parametrize("solver", [diffrax.Tsit5, diffrax.Kvaerno3])
def test_our_class_as_the_state(solver):
    ys = solve(
        lambda t, y, args: jax.tree.map(lambda leaf: -2 * leaf, y),
        state(1),
        solver=solver(),
        saveat=diffrax.SaveAt(ts=[0.0, 1.0]),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-6),
    )
    first, last = lw.tree.unstack(ys)
    assert first == state(1)
    assert (last.x, *last.s) == (DECAYED, DECAYED, "relu")


@pytest.mark.parametrize(
    "adjoint", [diffrax.RecursiveCheckpointAdjoint, diffrax.BacksolveAdjoint]
)
def test_the_gradient_by_args_with_an_auto_field_and_an_enum(adjoint):
    def field(t, y, a):
        return -jnp.where(a.x == P.B, a.s[0], 0.0) * y

    def final(a):
        return solve(field, jnp.float32(1), a, adjoint=adjoint())[0]

    value, gradient = lw.filter_value_and_grad(final)(A(P.B, [jnp.float32(2), "rate"]))
    assert (value, -gradient.s[0], gradient.s[1]) == (DECAYED, DECAYED, "rate")


@pytest.mark.parametrize("cls", [P, Lazy])
def test_an_enum_as_args(cls):
    def field(t, y, mode):
        return mode.switch({m: lambda m=m: -2.0 * m.value * y for m in cls})

    assert solve(field, 1.0, cls.A)[0] == 1
    assert solve(field, 1.0, cls.B)[0] == DECAYED


def test_a_batch_of_enums_as_args():
    def final(mode):
        return solve(lambda t, y, mode: -2.0 * (mode == P.B) * y, 1.0, mode)[0]

    assert jax.vmap(final)(P(jnp.array([0, 1]))).tolist() == [1, DECAYED]


@pytest.mark.parametrize(
    "bind",
    [lambda rate: Decay(rate).field, lambda rate: lw.partial(Decay.field, Decay(rate))],
    ids=["method", "partial"],
)
def test_a_method_or_a_partial_as_the_vector_field(bind):
    def final(rate):
        # This adjoint refuses arrays that a function closes over.
        return solve(bind(rate), jnp.float32(1), adjoint=diffrax.BacksolveAdjoint())[0]

    assert -jax.grad(final)(2.0) == DECAYED


def test_a_plain_objects_method_as_the_vector_field():
    class Plain:
        rate = 2.0

        def field(self, t, y, args):
            return -self.rate * y

    assert solve(Plain().field, 1.0)[0] == DECAYED


def test_the_vector_field_must_keep_the_statics():
    with pytest.raises(ValueError, match="same structure as `y0`"):
        solve(lambda t, y, args: A(y.x, [y.s[0], "other"]), state(1))
