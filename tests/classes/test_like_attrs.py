"""Generated class bodies give the class that `attrs.define` gives, and a pytree besides."""

import inspect

import attrs
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw
from leafwise.testing import check_pytree
from tests.support import paths

NAMES = ["x", "_hidden", "type", "str", "obj", "cls", "value"]
ROLES = {"data": lw.field, "static": lw.static, "auto": lw.auto}


def refuse_13(instance, field, value):
    if value == 13:
        raise ValueError(f"{field.name} is 13")


def doubled(value):
    return 2 * value


FIELD_OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "default": st.sampled_from([1, "a", (1, 2), [1], 13, attrs.Factory(list)]),
        "converter": st.just(doubled),
        "validator": st.just(refuse_13),
        "kw_only": st.booleans(),
        "init": st.sampled_from([True, True, False]),
        "eq": st.booleans(),
    },
)
BODIES = st.dictionaries(
    st.sampled_from(NAMES),
    st.tuples(st.sampled_from(list(ROLES)), FIELD_OPTIONS),
    max_size=4,
)
CLASS_OPTIONS = st.fixed_dictionaries(
    {"frozen": st.booleans(), "slots": st.booleans(), "kw_only": st.booleans()}
)


def hierarchy(define, specifiers, bodies, options, calls):
    cls = object
    for level, body in enumerate(bodies):
        namespace = {
            name: specifiers[role](**given) for name, (role, given) in body.items()
        }
        namespace["__annotations__"] = dict.fromkeys(body, object)
        namespace["__attrs_post_init__"] = lambda self, level=level: calls.append(level)
        cls = define(type("C", (cls,), namespace), **options)
    return cls


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except (TypeError, ValueError, AttributeError) as error:
        return type(error)


def state(obj):
    return [(f.name, getattr(obj, f.name, "unset")) for f in attrs.fields(type(obj))]


def observe(define, specifiers, bodies, options, values):
    """Use a class as a program would, and list all that the program could see."""
    calls = []
    cls = outcome(hierarchy, define, specifiers, bodies, options, calls)
    if not attrs.has(cls):
        return [cls]
    parameters = inspect.signature(cls).parameters.values()
    seen = [
        [(p.name, p.kind, p.default is p.empty) for p in parameters],
        cls.__match_args__,
    ]
    required = {p.name: 2 for p in parameters if p.default is p.empty}
    every = {p.name: value for p, value in zip(parameters, values, strict=False)}
    for args, kwargs in [((), required), ((), every), (values[:2], {}), ((), {"other": 1})]:
        obj = outcome(cls, *args, **kwargs)
        if not isinstance(obj, cls):
            seen.append(obj)
            continue
        seen.append(state(obj))
        if "unset" not in dict(state(obj)).values():
            seen += [obj == cls(*args, **kwargs), obj == outcome(cls, **required)]
        for field, value in zip(attrs.fields(cls), reversed(values), strict=False):
            seen += [outcome(setattr, obj, field.name, value), state(obj)]
    return [*seen, calls]


@given(
    st.lists(BODIES, min_size=1, max_size=3),
    CLASS_OPTIONS,
    st.lists(st.sampled_from([1, 2, 13, "b", (3,)]), min_size=7, max_size=7),
)
def test_a_class_behaves_as_that_of_attrs(bodies, options, values):
    theirs = observe(
        attrs.define, dict.fromkeys(ROLES, attrs.field), bodies, options, values
    )
    assert observe(lw.define, ROLES, bodies, options, values) == theirs


@given(
    st.lists(
        st.dictionaries(st.sampled_from(NAMES), st.sampled_from(list(ROLES))),
        min_size=1,
        max_size=3,
    ),
    CLASS_OPTIONS,
    st.sets(st.sampled_from(NAMES)),
)
def test_the_leaves_are_those_that_the_roles_name(levels, options, with_array):
    bodies = [{name: (role, {}) for name, role in level.items()} for level in levels]
    cls = hierarchy(lw.define, ROLES, bodies, options, [])
    roles = {}
    for level in levels:
        for name, role in level.items():
            inherited = roles.pop(name, role)  # attrs moves an overridden field to the end.
            roles[name] = inherited if role == "data" else role
    obj = cls(**{n.lstrip("_"): np.ones(1) if n in with_array else "text" for n in roles})
    assert paths(obj) == [
        f".{name}"
        for name, role in roles.items()
        if role == "data" or (role == "auto" and name in with_array)
    ]
    check_pytree(jax.tree.map(lambda _: np.ones(1), obj))


SCALARS = st.sampled_from([None, True, 1, 1.0, -0.0, float("nan"), 1j, "a", b"a", len])
STATIC_VALUES = st.recursive(
    SCALARS | st.builds(np.arange, st.integers(0, 2)) | st.sets(st.integers(0, 3)),
    lambda items: (
        st.lists(items, max_size=3)
        | st.lists(items, max_size=3).map(tuple)
        | st.dictionaries(st.sampled_from("cab"), items)
    ),
    max_leaves=6,
)


def spoil(value):
    """Change every mutable part of `value` in place."""
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            spoil(item)
    if isinstance(value, np.ndarray):
        value += 1
    elif isinstance(value, list):
        value.append(9)
    elif isinstance(value, (set, dict)):
        value.update({9: 9})


@given(STATIC_VALUES, st.booleans())
def test_any_static_value_is_a_default(value, frozen):
    cls = lw.define(type("C", (), {"s": lw.static(default=value)}), frozen=frozen)
    text, treedef = repr(value), jax.tree.structure(cls(value))
    spoil(cls().s)
    assert repr(cls().s) == text
    assert jax.tree.structure(cls()) == treedef
    assert repr(treedef.unflatten([]).s) == text


@lw.frozen
class Holder:
    x: object


@lw.define(eq=False)
class Handle:
    x: object


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: Holder(np.zeros(1)), lambda part: part.x.fill(1)),
        (lambda: (Holder(Holder([0.0])),), lambda part: part[0].x.x.insert(0, 1.0)),
        (lambda: Handle(0.0), lambda part: setattr(part, "x", 1.0)),
        (lambda: [Handle(0.0)], lambda part: setattr(part[0], "x", 1.0)),
    ],
)
def test_a_pytree_default_is_not_shared_for_having_a_hash(make, change):
    cls = lw.define(type("C", (), {"part": lw.field(default=make())}))
    change(cls().part)
    assert jax.tree.leaves(cls()) == [0]


def test_a_static_default_that_compares_by_identity_is_shared():
    handle = Handle([0.0])
    cls = lw.define(type("C", (), {"s": lw.static(default=[handle])}))
    assert cls().s[0] is handle
