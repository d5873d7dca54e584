import functools

import attrs

from leafwise._core.support import _attrs_internals


def test_the_hooks_of_assignment_are_where_we_expect():
    @attrs.define
    class C:
        x: int = attrs.field(converter=int)

    field, hook, is_generator = _attrs_internals.setattr_hooks(C.__setattr__)["x"]
    assert (field.name, hook(C(0), field, "3"), is_generator) == ("x", 3, False)
    assert _attrs_internals.setattr_hooks(object.__setattr__) is None


def test_generated_code_is_recognized():
    @attrs.define
    class C:
        x: int

    class Child(C):
        pass

    assert _attrs_internals.is_generated(C.__eq__)
    assert not _attrs_internals.is_generated(functools.wraps(C.__eq__)(lambda a, b: True))
    assert _attrs_internals.is_attrs_class(C)
    assert not _attrs_internals.is_attrs_class(Child)


def test_the_cached_hash_is_where_we_expect():
    @attrs.frozen(cache_hash=True)
    class C:
        x: int

    c = C(1)
    assert _attrs_internals.caches_hash(C)
    assert hash(c) == getattr(c, _attrs_internals.CACHED_HASH)
