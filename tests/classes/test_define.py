import abc
import copy
import dataclasses
import functools
import gc
import inspect
import sys
import types
from typing import Annotated, ClassVar, Final, Generic, TypeVar, get_type_hints

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import tree
from leafwise._core.fields import layout_of, with_exact_defaults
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


@pytest.mark.parametrize("base", [lw.define, lw.frozen, lambda cls: cls])
def test_a_class_keyword_is_kept(base):
    classes = {}

    @base
    class Base:
        def __init_subclass__(cls, name=None):
            cls.name, classes[name] = name, cls

    @lw.define
    class Child(Base, name="c"):
        x: float

    assert (Child.name, classes) == ("c", {"c": Child})
    check_pytree(Child(1.0))
    with pytest.raises(TypeError, match="Leave out slots=True"):
        lw.define(type("C", (Base,), {}, name="d"), slots=True)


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
    @pytest.mark.parametrize("specifier", [lw.array, lw.auto, lw.field, lw.static])
    def test_a_default_without_its_keyword(self, specifier):
        with pytest.raises(TypeError, match=rf"write {specifier.__name__}\(default=3\)"):
            specifier(3)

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


def with_default(default, decorate=lw.define):
    return decorate(type("C", (), {"__annotations__": {"x": object}, "x": default}))


class TestMutableDefaults:
    @pytest.mark.parametrize(
        "specify", [lw.static, lw.auto, lw.field, lambda default: default]
    )
    @pytest.mark.parametrize(
        ("make", "change"),
        [
            (lambda: [0, 1], lambda v: v.append(2)),
            (lambda: {"b": [], "a": 1}, lambda v: v["b"].append(2)),
            (lambda: ({1}, "a"), lambda v: v[0].add(2)),
            (lambda: np.zeros(3), lambda v: v.fill(1)),
            (lambda: types.SimpleNamespace(a=[]), lambda v: v.a.append(1)),
            (lambda: lw.PyTreeProxy([[0]]), lambda v: v[0].append(1)),
        ],
    )
    def test_no_instance_changes_anothers(self, decorate, specify, make, change):
        default = make()
        cls = with_default(specify(default=default), decorate)
        first, second = cls(), cls()
        change(first.x)
        change(default)
        assert repr(first.x) != repr(make())
        assert repr(second.x) == repr(cls().x) == repr(make())

    def test_a_table_and_a_sparse_matrix(self):
        table = with_default(pytest.importorskip("pandas").DataFrame({"a": [1.0]}))
        table().x.iloc[0, 0] = 2.0
        sparse = with_default(pytest.importorskip("scipy.sparse").eye_array(1).tocsr())
        sparse().x.data[0] = 2.0
        assert table().x.iloc[0, 0] == sparse().x[0, 0] == 1

    def test_a_part_that_occurs_twice_stays_one_object(self):
        part = types.SimpleNamespace()
        part.itself = part
        first, second = with_default([part, part])().x
        assert first is second is first.itself is not part

    def test_a_copy_keeps_its_pinned_roles(self):
        axes = jax.tree.map(lambda _: 0, A(np.ones(1), [np.ones(1), "relu"]))
        copied = with_default(axes)().x
        assert copied.s is not axes.s
        assert jax.tree.structure(copied) == jax.tree.structure(axes)

    def test_parts_that_compare_by_identity_are_shared(self):
        parts = [object(), lambda x: x, P.A]
        cls = with_default(lw.static(default=parts))
        assert cls().x == parts
        assert jax.tree.structure(cls()) == jax.tree.structure(cls())

    def test_jax_arrays_inside_are_spared_by_donation(self):
        cls = with_default({"w": jnp.ones(2), "layer": Layer(jnp.ones(2)), "log": []})
        for leaf in jax.tree.leaves(cls()):
            leaf.delete()
        assert sum(leaf.sum() for leaf in jax.tree.leaves(cls())) == 4
        assert list(cls().x) == ["w", "layer", "log"]

    def test_a_converter_gets_the_copy(self):
        assert with_default(lw.static(default=[1], converter=tuple))().x == (1,)

    def test_one_that_cannot_be_copied_is_refused(self):
        with pytest.raises(TypeError, match=r"C\.x.*factory="):
            with_default(memoryview(bytearray(2)))

    def test_an_unhashable_annotation(self, decorate):
        @decorate
        class C:
            x: Annotated[float, {"unit": "m"}] = 1.0

        assert jax.tree.leaves(C()) == [1.0]


class TestWideDefaults:
    @pytest.mark.parametrize(
        "default",
        [2**40 + 1, [2**40 + 1], np.array([2**40 + 1]), {"n": np.uint64(2**40 + 1)}],
    )
    def test_an_integer_is_exact_or_refused(self, default):
        cls = with_default(lw.array(default=default))
        with pytest.raises(OverflowError, match=r"C\.x.*x64"):
            cls()
        with jax.enable_x64(True):
            assert jax.tree.leaves(cls())[0].item() == 2**40 + 1

    @pytest.mark.parametrize("default", [[2**70], [2**63 + 1, -1], 2**70])
    def test_an_integer_that_nothing_holds(self, default, x64):
        with pytest.raises(OverflowError, match="integer"):
            with_default(lw.array(default=default))()

    def test_the_ends_of_the_range_pass(self):
        ends = [-(2**31), 2**31 - 1]
        assert with_default(lw.array(default=ends))().x.tolist() == ends

    @pytest.mark.parametrize("copier", [*COPIERS, jax.jit(lambda x: x)])
    def test_the_double_is_read_from_the_field(self, copier):
        start = {
            "orbits": [Orbit(), Orbit(epoch=jnp.float32(1), nodes=jnp.array([0.1, 5]))]
        }
        first, second = with_exact_defaults(copier(start))["orbits"]
        assert (first.epoch.item(), first.nodes.tolist()) == (2460000.37, [0.1, 0.2])
        assert (second.epoch.dtype, second.nodes.tolist()) == (np.float32, [0.1, 5])
        assert (first.whole.dtype, first.phase) == (np.float32, P.B)
        batch = with_exact_defaults(Holder(jax.vmap(lambda _: Orbit())(jnp.ones(2))))
        assert batch.x.epoch.tolist() == [2460000.37] * 2


@lw.frozen
class Orbit:
    epoch: object = lw.array(default=2460000.37)
    nodes: object = lw.array(default=[0.1, 0.2])
    whole: object = lw.array(default=2.0)
    phase: P = lw.array(default=P.B)


@lw.frozen
class Holder:
    x: object


def test_a_field_has_bounds_or_a_domain():
    simplex = object()

    @lw.frozen
    class Child(Model):
        rate: float = lw.array(default=1.0, domain=simplex)

    @lw.frozen
    class Same(Child):
        rate: float = 2.0

    @lw.frozen
    class Bounded(Child):
        rate: float = lw.array(default=1.0, bounds=(0, 1))

    found = [layout_of(cls).fields[-1] for cls in (Child, Same, Bounded)]
    assert [(f.bounds, f.domain) for f in found] == [(None, simplex)] * 2 + [((0, 1), None)]
    assert Child([], rate=-3).rate == -3
    with pytest.raises(TypeError, match="both bounds= and domain="):
        lw.array(bounds=(0, 1), domain=simplex)


class TestForeignHooks:
    @pytest.mark.parametrize("hook", ["__post_init__", "__check_init__"])
    def test_one_that_never_runs_is_refused(self, decorate, hook):
        with pytest.raises(TypeError, match=rf"C\.{hook} would never run"):
            decorate(type("C", (), {hook: lambda self: None}))

    def test_one_that_is_called_by_name_or_from_a_classmethod_is_silent(self):
        @lw.define
        class ByName:
            x: int

            def __attrs_post_init__(self):
                getattr(self, "__post_init__", int)()

            def __post_init__(self):
                self.x *= 2

        @lw.define
        class Created:
            x: int

            @classmethod
            def create(cls, x):
                self = cls(x)
                self.__post_init__()
                return self

            def __post_init__(self):
                self.x *= 2

        assert ByName(1).x == Created.create(1).x == 2

    def test_so_is_that_of_a_dataclass_base(self):
        @dataclasses.dataclass
        class Base:
            def __post_init__(self): ...

        with pytest.raises(TypeError, match="__attrs_post_init__"):
            lw.define(type("C", (Base,), {}))

    def test_one_that_runs_is_not(self):
        @lw.define
        class Calling:
            x: int

            def __post_init__(self):
                self.x += 1

            def __attrs_post_init__(self):
                self.__post_init__()

        @lw.define
        class Aliased:
            x: int

            def __post_init__(self):
                self.x += 1

            __attrs_post_init__ = __post_init__

        assert Calling(1).x == Aliased(1).x == 2


def test_a_transformer_may_rename_and_remove_fields(decorate):
    def rename(_, fields):
        return [f.evolve(name=f.name.upper(), alias=f.name.upper()) for f in fields[:2]]

    @decorate(field_transformer=rename)
    class C:
        x: float = lw.array()
        s: str = lw.static()
        gone: str = lw.static()

    assert paths(C(X=1.0, S="s")) == [".X"]
    check_pytree(C(1.0, "s"))


def test_a_specifier_beside_these_is_refused():
    with pytest.raises(TypeError, match=r"C\.k.*these="):
        lw.define(type("C", (), {"k": lw.static()}), these={"x": lw.array()})


class TestSubclasses:
    @pytest.mark.parametrize(
        "decorator",
        [
            lw.define,
            lw.define(slots=False),
            lw.define(pytree="none"),
            attrs.define,
            dataclasses.dataclass(slots=True),
        ],
    )
    def test_each_is_listed_once(self, decorator):
        @lw.define
        class Base:
            x: float

        @decorator
        class Child(Base):
            y: float = 0.0

        class Plain(Base):
            pass

        @decorator
        class Grandchild(Child):
            pass

        gc.collect()
        assert Base.__subclasses__() == [Child, Plain]
        assert Child.__subclasses__() == [Grandchild]

    def test_what_a_mixin_lists_builds_the_class(self):
        class Plugin:
            pass

        @lw.define
        class Child(S, Plugin):
            y: float = lw.array(default=2.0)

        gc.collect()
        assert {type(cls(1.0, "s")) for cls in Plugin.__subclasses__()} == {Child}


class TestConstructor:
    def test_it_looks_like_that_of_attrs(self):
        def body():
            class C:
                x: "int"
                _s: tuple = lw.static(default=())
                k: list = lw.static(factory=list, kw_only=True)

            return C

        ours, theirs = lw.define(body()).__init__, attrs.define(body()).__init__
        assert inspect.signature(ours) == inspect.signature(theirs)
        assert get_type_hints(ours) == get_type_hints(theirs)
        with pytest.raises(TypeError, match=r"C\.__init__\(\) missing 1 required"):
            ours(None)

    def test_statics_are_checked_as_the_constructor_leaves_them(self):
        @lw.define
        class C:
            shape: tuple = lw.static()
            late: object = lw.static(default=None)

            def __attrs_post_init__(self):
                self.shape = tuple(self.shape.tolist())
                if self.late:
                    self.late = [jnp.ones(1)]

        assert C(jnp.array([2, 3])).shape == (2, 3)
        with pytest.raises(lw.StaticFieldError, match=r"C\.late"):
            C(jnp.array([2, 3]), True)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are lazy from 3.14.")
def test_annotations_may_name_what_is_not_defined(decorate):
    @decorate
    class Node:
        value: Missing = lw.static(default=1)  # noqa: F821
        next: Node | None = None  # noqa: F821
        count: ClassVar[Missing] = 0  # noqa: F821

    @decorate
    class Leaf(Node):
        value = 2
        parent: Leaf | None = None  # noqa: F821

    assert jax.tree.leaves(Node(1, 3.0)) == [3.0]
    assert Leaf().value == 2
    check_pytree(Leaf(next=Node()))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are lazy from 3.14.")
@pytest.mark.parametrize(
    "option", [{"donate_argnames": "x"}, {"explain": True}, {"mutate": True}]
)
def test_a_signature_may_name_what_is_not_defined(option):
    def add(step: Missing, x: Missing):  # noqa: F821
        return x + step

    for function in (functools.partial(add, 1), lw.partial(add, 1)):
        assert lw.filter_jit(function, **option)(jnp.ones(())) == 2


@pytest.mark.skipif(sys.version_info < (3, 13), reason="copy.replace is new in 3.13.")
class TestCopyReplace:
    def test_pinned_roles_stay(self):
        @lw.register_fieldz
        @dataclasses.dataclass
        class D:
            x: object
            s: object = dataclasses.field(metadata={"static": "auto"})

        for cls in (A, D, type("Child", (A,), {})):
            axes = jax.tree.map(lambda _: 0, cls(1.0, np.ones(1)))
            assert jax.tree.leaves(copy.replace(axes, x=1)) == [1, 0]
            assert jax.tree.leaves(copy.replace(axes, s=1)) == [0]

    def test_without_pins_derived_fields_are_computed_again(self):
        @lw.define
        class C:
            x: object = lw.auto()
            double: object = lw.auto(init=False)

            def __attrs_post_init__(self):
                self.double = 2 * self.x

        assert copy.replace(C(1), x=2).double == 4


class TestHabitsOfDataclasses:
    def test_the_marker_for_keywords_is_refused_with_the_repair(self):
        with pytest.raises(TypeError, match=r"KW_ONLY.*kw_only=True"):

            @lw.define
            class C:
                _: dataclasses.KW_ONLY
                x: float

    def test_the_fields_of_a_dataclass_base_are_refused(self):
        @dataclasses.dataclass
        class Base:
            mass: float = 1.0
            charge: float = 0.0

        with pytest.raises(TypeError, match=r"Child.*\['charge'\].*no leaves"):

            @lw.define
            class Child(Base):
                mass: float = 2.0

        @lw.define
        class Repaired(Base):
            mass: float = 2.0
            charge: ClassVar[float] = 0.0

        @lw.define
        class Grandchild(Repaired):
            pass

        assert paths(Grandchild()) == [".mass"]

    def test_a_parameter_in_an_undecorated_subclass_is_refused(self):
        class Child(S):
            bias: float = 0.5

        class Constants(S):
            gravity: ClassVar[float] = 9.81
            label: str = "ball"
            scale = 2.0

        with pytest.raises(TypeError, match=r"Child\.bias.*Decorate Child"):
            paths(Child(1.0, "s"))
        assert paths(Constants(1.0, "s")) == [".x"]


def test_a_read_only_mapping_as_a_default():
    @lw.define
    class C:
        units: object = lw.static(default=types.MappingProxyType({"x": "m"}))
        sizes: object = lw.static(default=types.MappingProxyType({"x": [1]}))

    C().sizes["x"].append(2)
    assert (C().units, C().sizes) == ({"x": "m"}, {"x": [1]})
    assert type(C().sizes) is types.MappingProxyType
    assert jax.tree.structure(C()) == jax.tree.structure(C())


@pytest.mark.parametrize("value", [1e-50, [1.0, -2e45], 1e-50j])
def test_a_default_beyond_the_range_of_single_precision_is_refused(value):
    @lw.define
    class C:
        constant: jax.Array = lw.array(default=value)
        tail: jax.Array = lw.array(default=[1.0, 1e-80, np.inf])
        zero: jax.Array = lw.array(default=0.0)

    with pytest.raises(ValueError, match=r"C\.constant.*zero, infinite.*x64"):
        C()
    assert C(1.0).tail.tolist() == [1, 0, np.inf]
    with jax.enable_x64(True):
        assert C().constant.tolist() == value


def call(method):
    return method()


@pytest.mark.parametrize(
    ("decorator", "read", "expected"),
    [
        (lw.filter_jit, call, 6),
        (jax.jit, call, 6),
        (jax.checkpoint, call, 6),
        (lambda f: lw.filter_jit(lw.filter_grad(f)), lambda method: method().x, 2),
        (lambda f: property(jax.jit(f)), float, 6),
        (lambda f: functools.cached_property(lw.filter_jit(f)), float, 6),
    ],
)
def test_super_works_in_a_decorated_method(decorate, decorator, read, expected):
    @decorate
    class Base:
        x: float

        def energy(self):
            return self.x

    @decorate
    class Child(Base):
        @decorator
        def doubled(self):
            return 2 * super().energy()

    assert read(Child(3.0).doubled) == expected


def test_a_subclass_without_the_decorator_may_set_constants():
    @lw.frozen
    class World:
        x: float
        gravity: ClassVar[float]
        drag = 0.5

        @property
        def pressure(self):
            raise NotImplementedError

    class Moon(World):
        gravity: float = 1.5
        drag: float = 0.0
        pressure: float = 0.0
        radius: Final[float] = 2.0

    assert jax.jit(lambda w: w.x * w.gravity * w.radius + w.pressure)(Moon(1.0)) == 3
