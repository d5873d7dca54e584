import dataclasses

import attrs
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import pytest

import leafwise as lw
from leafwise import tree
from leafwise.testing import check_pytree
from tests.support import S, paths, round_trip


def new_class(*bases, **body):
    def __init__(self, **values):
        for name, value in values.items():
            object.__setattr__(self, name, value)

    return type("C", bases, {"__init__": __init__, **body})


def test_the_three_groups():
    cls = new_class()
    assert lw.register_generic(cls, ["x"], ["m"], ["a", "b"]) is cls
    obj = cls(x=1.0, m=[2], a=jnp.ones(1), b="b")
    assert paths(obj) == [".x", ".a"]
    check_pytree(obj)


@pytest.mark.parametrize(
    "name", ["lambda", "a-b", "a.b", "ﬁ", "__debug__", "x\n'); 1/0 #", "", "{0}"]
)
@pytest.mark.parametrize("group", ["data_fields", "meta_fields", "auto_fields"])
@pytest.mark.parametrize(
    "body", [{}, {"__setattr__": lambda *_: 1 / 0}], ids=["plain", "hooked"]
)
def test_names_are_never_read_as_code(name, group, body):
    cls = lw.register_generic(new_class(**body), **{group: [name]})
    assert vars(round_trip(cls(**{name: 1.5}))) == {name: 1.5}


@pytest.mark.parametrize(
    ("cls", "groups", "message"),
    [
        (
            new_class(),
            (["x"], ["x"]),
            r"C\.x is listed in data_fields and again in meta_fields",
        ),
        (new_class(), ("xy",), "one string"),
        (new_class(), ([1],), "attribute names"),
        (new_class(dict), (["x"],), "built-in dict"),
        (new_class(tuple), (["x"],), "built-in tuple"),
        (new_class(__slots__=("x",)), (["y"],), "no slot 'y'"),
        (new_class(x=property(id)), (["x"],), "read-only"),
    ],
)
def test_a_refusal_registers_nothing(cls, groups, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lw.register_generic(cls, *groups)
    assert not jtu.is_tree_node(cls)


def test_a_second_registration_leaves_the_first():
    with pytest.raises(ValueError, match="already a pytree"):
        lw.register_generic(S, ["s"], ["x"])
    assert paths(S(1, 2)) == [".x"]
    assert tree.summary(S(1, 2)).splitlines()[2].split()[:2] == [".x", "data"]


@pytest.mark.parametrize("body", [{}, {"__slots__": ("x", "y")}])
def test_an_unlisted_attribute_is_reported(body):
    cls = lw.register_generic(new_class(**body), ["x"])
    assert jax.tree.leaves(cls(x=1)) == [1]
    with pytest.raises(AttributeError, match=r"C\.y is not a field"):
        jax.tree.leaves(cls(x=1, y=2))


def test_a_property_may_store_under_another_name():
    x = property(lambda self: self._x, lambda self, value: setattr(self, "_x", value))
    cls = lw.register_generic(new_class(x=x), ["x"])
    assert jax.tree.map(lambda x: x + 1, cls(x=1)).x == 2


@pytest.mark.parametrize(("bypass", "expected"), [(None, []), (True, []), (False, ["x"])])
def test_bypass_setattr(bypass, expected):
    calls = []

    def __setattr__(self, name, value):
        calls.append(name)
        object.__setattr__(self, name, value)

    cls = lw.register_generic(
        new_class(__setattr__=__setattr__), ["x"], bypass_setattr=bypass
    )
    assert round_trip(cls(x=1)).x == 1
    assert calls == expected


def test_filter_spec_keeps_law_1():
    cls = lw.register_generic(
        new_class(), auto_fields=["a", "b"], filter_spec=lambda v: v > 0
    )
    obj = cls(a=1, b=-1)
    assert paths(obj) == [".a"]
    check_pytree(obj)


def test_a_subclass_works_like_its_parent_until_it_is_registered():
    child = new_class(lw.register_generic(new_class(), ["x"]))
    assert paths(child(x=1)) == [".x"]
    lw.register_generic(child, ["x", "y"])
    assert paths(child(x=1, y=2)) == [".x", ".y"]


def test_a_subclass_may_be_older_than_the_registration():
    base = new_class()
    grandchild = new_class(new_class(base))
    lw.register_generic(base, ["x"])
    assert paths(grandchild(x=1)) == [".x"]


@pytest.mark.parametrize("frozen", [False, True])
def test_register_fieldz(frozen):
    @lw.register_fieldz
    @dataclasses.dataclass(frozen=frozen, slots=frozen)
    class D:
        x: float
        s: str = dataclasses.field(metadata={"static": True})
        a: object = dataclasses.field(metadata={"static": "auto"})

    @lw.register_fieldz
    @attrs.define(frozen=frozen, unsafe_hash=True, cache_hash=True)
    class C:
        x: float
        s: str = lw.static()
        a: object = lw.auto()

    for cls in (D, C):
        assert paths(cls(1.0, "s", jnp.ones(1))) == [".x", ".a"]
        check_pytree(cls(1.0, "s", jnp.ones(1)))
    assert hash(round_trip(C(1.0, "s", 2))) == hash(C(1.0, "s", 2))


def test_register_fieldz_refuses_other_classes():
    with pytest.raises(TypeError, match="register_generic"):
        lw.register_fieldz(new_class())


@pytest.mark.parametrize("decorate", [dataclasses.dataclass, attrs.define])
def test_lists_replace_the_roles_in_the_metadata(decorate):
    field = attrs.field if decorate is attrs.define else dataclasses.field

    @decorate
    class C:
        a: object = field(metadata={"static": True})
        b: object = field()
        c: object = field()
        unlisted_static: object = field(metadata={"static": True})
        unlisted_data: object = field()

    lw.register_fieldz(C, data_fields=["a"], meta_fields=["b"], auto_fields=iter("c"))
    assert paths(C(1.0, "b", "c", "s", 2.0)) == [".a", ".unlisted_data"]
    assert paths(C(1.0, "b", jnp.ones(1), "s", 2.0)) == [".a", ".c", ".unlisted_data"]
    check_pytree(C(1.0, "b", jnp.ones(1), "s", 2.0))


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"meta_fields": ["units"]}, "'units', which is no field of C.*unit"),
        ({"meta_fields": "unit"}, "one string"),
        ({"meta_fields": ["unit"], "auto_fields": ["unit"]}, "listed in meta_fields"),
    ],
)
def test_a_bad_list_registers_nothing(lists, message):
    cls = dataclasses.make_dataclass("C", ["x", "unit"])
    with pytest.raises((TypeError, ValueError), match=message):
        lw.register_fieldz(cls, **lists)
    assert not jtu.is_tree_node(cls)


def test_listed_roles_reach_subclasses_and_equality():
    @attrs.frozen
    class Base:
        x: object
        n: object

    lw.register_fieldz(Base, meta_fields=["n"])

    @lw.frozen
    class Child(Base):
        y: object = 0.0

    @lw.frozen
    class Changed(Base):
        n: object = lw.array()

    assert paths(Child(1.0, 2)) == [".x", ".y"]
    assert paths(Changed(1.0, 2)) == [".x", ".n"]
    assert Child(1.0, 0.0) != Child(1.0, -0.0)
