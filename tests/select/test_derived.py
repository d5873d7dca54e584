"""After a change, derived fields hold what the constructor would give."""

import dataclasses

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import tree
from leafwise.testing import assert_equal

each_transform = pytest.mark.parametrize("transform", [lambda f: f, jax.jit])


@lw.define
class Spring:
    k: float
    m: float = 1.0
    omega: float = lw.array(init=False)
    steps: int = lw.array(init=False)

    def __attrs_post_init__(self):
        self.omega = jnp.sqrt(self.k / self.m)
        self.steps = jnp.zeros((), int)


@lw.frozen
class ByDefault:
    k: float
    m: float = 1.0
    omega: float = lw.field(
        init=False, default=attrs.Factory(lambda s: (s.k / s.m) ** 0.5, takes_self=True)
    )


@dataclasses.dataclass
class Plain:
    k: float = 1.0
    m: float = 1.0
    omega: float = dataclasses.field(init=False)

    def __post_init__(self):
        self.omega = (self.k / self.m) ** 0.5


@each_transform
@pytest.mark.parametrize("cls", [Spring, ByDefault])
def test_a_change_gives_what_the_constructor_gives(cls, transform):
    assert_equal(transform(lambda s: lw.replace(s, k=9.0))(cls(2.0)), cls(9.0))
    nested = transform(lambda t: tree.update(t, lambda t: t["s"].m, 0.25))({"s": cls(4.0)})
    assert_equal(nested, {"s": cls(4.0, 0.25)})
    assert (
        transform(lambda s: tree.apply(s, lambda s: s.k, jnp.square))(cls(4.0)).omega == 4
    )


def test_a_dataclass_that_is_no_pytree():
    assert lw.replace(Plain(4.0), k=9.0) == Plain(9.0)


def test_the_gradient_flows_through_the_derivation():
    spring = Spring(4.0)
    assert jax.grad(lambda k: lw.replace(spring, k=k).omega)(4.0) == 0.25


@each_transform
def test_a_field_that_is_given_or_does_not_depend_on_the_change_is_kept(transform):
    spring = lw.replace(Spring(4.0), steps=jnp.array(7))
    stiffer = transform(lambda s: lw.replace(s, k=9.0))(spring)
    assert (stiffer.omega, stiffer.steps) == (3, 7)
    assert transform(lambda s: lw.replace(s, k=9.0, omega=1.0))(spring).omega == 1


@each_transform
def test_a_change_that_the_derivation_does_not_read_keeps_all_state(transform):
    @lw.define
    class Walker:
        start: float
        time: float
        position: float = lw.array(init=False)

        def __attrs_post_init__(self):
            self.position = 2 * self.start

    walker = lw.replace(Walker(1.0, 0.0), position=5.0)
    assert transform(lambda w: lw.replace(w, time=1.0))(walker).position == 5


@each_transform
def test_state_that_began_as_a_function_of_other_fields_is_kept(transform):
    @lw.define
    class Walker:
        seed: int
        start: float
        mass: float
        key: jax.Array = lw.array(init=False)
        position: float = lw.array(init=False)
        weight: float = lw.array(init=False)

        def __attrs_post_init__(self):
            self.weight = 10 * self.mass
            self.key, self.position = jax.random.key(self.seed), 2 * self.start

    state = {"key": jax.random.key(7), "position": 5.0}
    heavier = transform(lambda w: lw.replace(w, mass=2.0))
    found = heavier(lw.replace(Walker(0, 1.0, 1.0), **state))
    assert_equal(found, lw.replace(Walker(0, 1.0, 2.0), **state))


@pytest.mark.parametrize("omega", [2.0, 2.0000002])
def test_the_gradient_flows_under_jit_if_a_field_gets_its_old_value(omega):
    slope = jax.jit(jax.grad(lambda k, spring: lw.replace(spring, k=k).omega))
    assert slope(4.0, lw.replace(Spring(4.0), omega=omega)) == 0.25


def test_a_value_that_the_derivation_did_not_give_is_not_lost():
    tuned = [lw.replace(Spring(4.0), omega=2.5)]
    with pytest.raises(ValueError, match=r"Spring at \[0\] .* omega holds would be lost"):
        tree.update(tuned, lambda t: t[0].k, 9.0)


def test_a_derivation_that_fails_is_refused_with_a_repair():
    @lw.define
    class Mesh:
        points: np.ndarray
        size: float = lw.array(init=False)

        def __attrs_post_init__(self):
            self.size = np.linalg.norm(self.points)

    mesh = Mesh(np.array([3.0, 4.0]))
    assert lw.replace(mesh, points=2 * mesh.points).size == 10
    with pytest.raises(ValueError, match=r"(?s)derives size .* their new values too"):
        jax.jit(lambda m: lw.replace(m, points=2 * m.points))(mesh)


def test_the_original_is_not_changed_by_the_derivation():
    @lw.define
    class Log:
        values: list
        top: float = lw.field(init=False)

        def __attrs_post_init__(self):
            self.top = self.values.pop()

    values = [1.0, 5.0]
    log = Log([2.0, 2.0])
    assert lw.replace(log, values=values).top == 5
    assert (log.values, values) == ([2.0], [1.0, 5.0])
