import abc
import dataclasses
import functools
import inspect
from typing import ClassVar, Generic, TypeVar

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import tree
from leafwise.testing import check_pytree
from tests.support import COPIERS, A, Layer, Model, P, S, counted, model, paths, round_trip

T = TypeVar("T")


@pytest.fixture(
    params=[(d, s) for d in ("define", "frozen") for s in (True, False)], ids=str
)
def decorate(request):
    name, slots = request.param
    return functools.partial(getattr(lw, name), slots=slots)


def test_children_keep_the_order_of_declaration(decorate):
    @decorate
    class C:
        b: object = lw.auto()
        label: str = lw.static()
        _a: object = lw.array()
        c: object = lw.field(static="auto", kw_only=True)
        d: object = attrs.field(default=1, metadata={"static": True})

    c = C(np.ones(1), "l", a=2.0, c=np.ones(2))
    assert paths(c) == [".b", "._a", ".c"]
    check_pytree(c)


def test_unflatten_runs_no_user_code(decorate):
    calls = []

    @decorate
    class C:
        x: object = lw.array(
            converter=lambda v: calls.append("convert") or v,
            validator=lambda *_: calls.append("validate"),
        )

        def __attrs_post_init__(self):
            calls.append("post")

    c = C(1.0)
    assert round_trip(c).x == 1.0
    assert calls == ["convert", "validate", "post"]


def test_frozen_stays_frozen_after_a_round_trip():
    rebuilt = round_trip(Layer(1.0))
    assert type(rebuilt) is Layer
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        rebuilt.w = 2.0


def test_assignment_still_converts_beside_an_auto_field():
    @lw.define
    class C:
        n: int = lw.static(converter=int)
        s: object = lw.auto(default=None)

    c = C("1")
    c.n = "2"
    assert c.n == 2


def test_generics_abcs_and_hooks(decorate):
    seen = []

    class Hooked:
        __slots__ = ()

        def __init_subclass__(cls):
            seen.append(cls.__name__)

    for base in (Generic[T], abc.ABC, Hooked):

        @decorate
        class Box(base):
            value: object

        seen.clear()
        box = Box[int](1) if base == Generic[T] else Box(1)
        assert round_trip(box) == box
        assert seen == []


def test_a_users_init_subclass_still_runs():
    @lw.define
    class Base:
        x: object
        tags: ClassVar[list] = []

        def __init_subclass__(cls, tag=None):
            super().__init_subclass__()
            cls.tags.append(tag)

    class Child(Base, tag="child"):
        pass

    assert Base.tags == ["child"]
    assert jax.tree.leaves(Child(1)) == [1]


def test_cached_property_is_neither_flattened_nor_reported(decorate):
    @decorate
    class C:
        x: float

        @functools.cached_property
        def double(self):
            return 2 * self.x

    c = C(1.0)
    assert c.double == 2
    assert jax.tree.map(lambda x: x + 1, c).double == 4
    assert lw.replace(c, x=3.0).double == 6


def test_custom_init(decorate):
    @decorate
    class C:
        x: object
        n: int = lw.static()

        def __init__(self, n):
            self.__attrs_init__(jnp.zeros(2), n)

    assert jax.jit(lambda c: c)(C(2)) == C(2)
    with pytest.raises(lw.StaticFieldError, match=r"C\.n"):
        C(jnp.ones(1))


@pytest.mark.parametrize("copier", [*COPIERS, attrs.evolve])
def test_copies(copier):
    assert copier(model()) == model()


def test_fields_may_shadow_builtins():
    @lw.define
    class C:
        type: str = lw.static()
        str: object = lw.auto()
        obj: float = 1.0

    check_pytree(C((1, 2), "b"))
    assert list(inspect.signature(C).parameters) == ["type", "str", "obj"]


def test_options_reach_attrs():
    @lw.frozen(
        order=True, kw_only=True, str=True, field_transformer=lambda _, fields: fields[::-1]
    )
    class C:
        a: int
        b: int

    assert paths(C(a=1, b=2)) == [".b", ".a"]
    assert C(a=2, b=1) < C(a=1, b=2)
    plain = lw.define(type("Plain", (), {}), these={"x": lw.array(), "s": lw.static()})
    assert paths(plain(1, 2)) == [".x"]


def test_an_exception_keeps_its_args():
    @lw.define
    class Diverged(Exception):
        residual: float

    assert round_trip(Diverged(2.0)).args == (2.0,)


class TestPyTreeType:
    def test_static_has_no_leaves_and_exact_statics(self):
        @lw.frozen_static
        class Config:
            scale: object

        function, traces = counted(lambda config: jnp.int8(100) * config.scale)
        assert [function(Config(s)) for s in (2, 2.0, 2)] == [-56, 200, -56]
        assert len(traces) == 2
        assert {Config(2): 1}[Config(2)] == 1

    def test_static_refuses_array_fields(self):
        with pytest.raises(TypeError, match=r"C\.x is array\(\)"):

            @lw.frozen_static
            class C:
                x: object = lw.array()

    def test_none_is_an_opaque_leaf_even_below_a_pytree(self):
        @lw.define(pytree=tree.PyTreeType.NONE)
        class C(S):
            pass

        c = C(jnp.ones(2), 1)
        assert jax.tree.leaves(c)[0] is c
        assert c == C(jnp.ones(2), 1)

    def test_unknown_values_are_refused(self):
        with pytest.raises(ValueError, match="'data', 'static' or 'none'"):
            lw.define(pytree="leaf")
        with pytest.raises(ValueError, match="not a field role"):
            lw.field(static="yes")


class TestInheritance:
    def test_roles_survive_a_new_annotation_or_default(self, decorate):
        @decorate
        class Base:
            a: object = lw.static(default="a")
            b: object = lw.static(default="b")
            c: object = lw.auto(default="c")
            d: object = lw.array(default=1.0, trainable=False)
            e: object = lw.static(default=1)

        @decorate
        class Child(Base):
            a: str = "A"
            b = "B"
            c: str = lw.field(default="C")
            d: float = 2.0
            e: object = lw.array(default=3.0)

        child = Child()
        assert (child.a, child.b, child.c) == ("A", "B", "C")
        assert paths(child) == [".d", ".e"]
        assert isinstance(child.d, jax.Array)
        assert lw.ravel(child)[0].tolist() == [3.0]

    def test_an_undecorated_subclass_works_like_its_parent(self):
        class Child(A):
            def double(self):
                return 2 * self.x

        class Grandchild(Child):
            pass

        assert jax.jit(lambda c: c.double())(Grandchild(1.0, "a")) == 2
        assert type(round_trip(Grandchild(1.0, "a"))) is Grandchild
        zeros = jax.tree.map(lambda _: 0, Child(1.0, np.ones(1)))
        assert jax.tree.leaves(COPIERS[0](zeros)) == [0, 0]

    def test_a_plain_attrs_subclass_gets_its_new_fields(self):
        @attrs.define
        class Child(S):
            y: float

        assert paths(Child(1.0, "s", 2.0)) == [".x", ".y"]

    def test_marks_survive_a_new_specifier_until_it_sets_them(self):
        @lw.frozen
        class Child(Model):
            rate: float = lw.array(default=3.0)
            scale: float = lw.array(default=4.0)

        @lw.frozen
        class Grandchild(Child):
            scale: float = lw.array(default=4.0, trainable=True)

        assert lw.ravel(Child([]))[1].bounds()[1].tolist() == [10]
        assert lw.ravel(Grandchild([]))[1].bounds()[1].tolist() == [10, np.inf]

    def test_a_default_in_an_undecorated_subclass_is_refused(self):
        class Child(Layer):
            activation = "relu"

        with pytest.raises(TypeError, match=r"Child\.activation.*Decorate"):
            jax.tree.leaves(Child(1.0))

    def test_a_field_in_an_undecorated_subclass_is_refused(self):
        class Child(S):
            k: int = lw.static(default=1)

        with pytest.raises(TypeError, match=r"Child\.k.*Decorate"):
            jax.tree.leaves(Child(1.0, "s"))


class TestMistakes:
    def test_an_unannotated_specifier(self):
        with pytest.raises(TypeError, match=r"C\.k has no annotation"):

            @lw.define
            class C:
                w: float = 1.0
                k = lw.static()

    @pytest.mark.parametrize(
        ("value", "message"),
        [
            ((lw.static(),), "comma"),
            (lw.static, "parentheses"),
            (dataclasses.field(), "leafwise.field"),
        ],
    )
    def test_slips(self, value, message):
        with pytest.raises(TypeError, match=rf"C\.k.*{message}"):
            lw.define(type("C", (), {"__annotations__": {"k": int}, "k": value}))

    def test_a_jax_array_as_a_static_default(self):
        with pytest.raises(lw.StaticFieldError, match=r"C\.k"):
            lw.define(type("C", (), {"k": lw.static(default=jnp.ones(1))}))

    def test_an_attribute_that_would_be_dropped(self):
        @lw.define(slots=False)
        class C:
            x: float

            def __attrs_post_init__(self):
                self.extra = 1

        with pytest.raises(AttributeError, match=r"C\.extra is not a field"):
            jax.tree.leaves(C(1.0))

    def test_an_unset_field(self, decorate):
        @decorate
        class C:
            x: float = lw.array(init=False)

        with pytest.raises(AttributeError, match=r"C\.x is not set"):
            jax.tree.leaves(C())
        assert repr(C()) == "C(x=<unset>)"


class TestDefaults:
    def test_arguments_are_stored_as_given(self):
        layer = Layer(0, None)
        assert type(layer.w) is int
        assert layer.b is None

    @pytest.mark.parametrize(
        "make",
        [
            lambda: lw.array(default=0.0),
            lambda: lw.array(default=[0.0, 0.0]),
            lambda: lw.array(default=np.zeros(2)),
            lambda: lw.array(default=jnp.zeros(2)),
            lambda: lw.auto(default=jnp.zeros(2)),
            lambda: jnp.zeros(2),
        ],
    )
    def test_donating_one_instance_spares_the_next(self, make):
        @lw.define
        class C:
            x: object = make()

        first = C()
        jax.jit(lambda c: C(c.x + 1), donate_argnums=0)(first)
        assert first.x.is_deleted()
        assert C().x.sum() == 0

    def test_a_default_costs_no_second_trace(self):
        step, traces = counted(lambda layer: Layer(layer.w, layer.b + layer.w))
        step(step(Layer(jnp.float32(1))))
        assert len(traces) == 1

    def test_enums_keys_and_none(self):
        @lw.define
        class C:
            phase: P = lw.array(default=P.B)
            key: object = lw.array(default=jax.random.key(0))
            nothing: object = lw.array(default=None)

        assert C() == C(P.B, jax.random.key(0), None)

    def test_a_default_that_is_no_number_is_refused(self):
        with pytest.raises(TypeError, match=r"static\(\)"):
            lw.array(default="relu")

    @pytest.mark.parametrize("bounds", [(1, 0), 1.0, ("a", "b"), (np.nan, 1)])
    def test_bad_bounds_are_refused(self, bounds):
        with pytest.raises((TypeError, ValueError), match="bounds"):
            lw.array(bounds=bounds)
