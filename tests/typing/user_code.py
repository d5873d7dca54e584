"""Input for mypy and pyright. Each must reject the lines so marked, and no others."""

import enum
from typing import Generic, TypeVar, assert_type

import jax
import jax.numpy as jnp

import leafwise as lw
from leafwise import checkpoint, optimize

T = TypeVar("T")


class Phase(lw.Enum):
    START = enum.auto()
    DONE = enum.auto()


class Lazy(lw.Enum, resolve=False):
    START = enum.auto()


@lw.define
class State:
    x: jax.Array = lw.array()
    label: str = lw.static()
    extra: object = lw.auto(default=None)
    rate: jax.Array = lw.array(default=1.0, bounds=(0, None))
    history: list[int] = lw.static(factory=list)
    cache: int = lw.field(static=True, init=False, default=0)
    steps: int = lw.static(default=1, kw_only=True)

    @lw.filter_jit
    def scaled(self, factor: float) -> jax.Array:
        return self.x * factor


@lw.frozen(kw_only=True)
class Box(Generic[T]):
    value: T


@lw.frozen_static
class Config:
    size: int


@lw.define(frozen=True, pytree="none")
class Plain:
    size: int


@lw.filter_jit(donate_argnums=0)
def step(state: State, dt: float) -> State:
    return state


def energy(state: State, mass: float) -> jax.Array:
    return mass * state.x.sum()


def accepted(x: jax.Array) -> None:
    state = State(x, "a", steps=2)
    state.label = "b"
    assert_type(state.rate, jax.Array)
    assert_type(Box(value=1).value, int)
    assert_type(lw.replace(state, label="c"), State)
    assert_type(lw.ravel(state)[1].unravel(x), State)
    assert_type(lw.pack(state).unpack(), State)
    assert_type(lw.tree.where(True, state, state), State)
    assert_type(lw.lax.while_loop(lambda s: s.x < 1, lambda s: s, state), State)
    assert_type(checkpoint.load("state", state), State)
    assert_type(checkpoint.from_dict(state, {}), State)
    assert_type(step(state, 0.1), State)
    assert_type(lw.filter_grad(energy)(state, 2.0), State)
    assert_type(lw.filter_grad(energy, has_aux=True)(state, 2.0)[0], State)
    assert_type(lw.filter_value_and_grad(energy)(state, 2.0)[1], State)
    assert_type(lw.filter_grad(free=True)(energy)(state, 2.0), State)
    assert_type(lw.filter_grad(lambda s: s.x.sum())(state), State)
    assert_type(lw.filter_jit(lw.filter_grad(energy))(state, 2.0), State)
    assert_type(state.scaled(2.0), jax.Array)
    phase: Phase = Phase.where(jnp.ones(2) > 0, Phase.START, Phase(1))
    print(phase, Phase(x), Lazy.START)


def fits(state: State) -> None:
    fit = optimize.curve_fit(lambda p, x: p.x * x, state, [1.0], [2.0])
    assert_type(fit.params, State)
    assert_type(fit.stderr, State)
    assert_type(optimize.least_squares(lambda p: p.x, state).stderr, State)
    assert_type(optimize.minimize(lambda p: p.x, state).params, State)
    assert_type(optimize.root(lambda p: p.x, state).params, State)
    print(fit.success, fit.chi2, fit["x"])
    print(fit.params.missing)  # rejected: the class has no such field


def rejected(x: jax.Array, state: State) -> None:
    State(x)  # rejected: a required field is missing
    State(label="a")  # rejected: so is one declared with array()
    State(x, 1)  # rejected: the type is wrong
    State(x, "a", cache=1)  # rejected: init=False
    State(x, "a", None, x, [], 2)  # rejected: kw_only
    State(x, "a", unknown=1)  # rejected
    Box(1)  # rejected: kw_only on the class
    Box(value=1).value = 2  # rejected: frozen
    Config(1).size = 2  # rejected: frozen
    Plain(1).size = 2  # rejected: frozen
    step(state)  # rejected: filter_jit keeps the signature
    lw.filter_grad(energy)(state)  # rejected: so does filter_grad
    state.scaled("a")  # rejected: also of a method
    lw.static(defualt=1)  # rejected: no option of attrs
    lw.define(pytree="leaf")  # rejected
