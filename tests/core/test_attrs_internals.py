import inspect

import attrs

from leafwise._core import _attrs_internals


def test_the_initializer_is_extended_and_keeps_its_signature():
    @attrs.define
    class C:
        x: int
        y: list = attrs.Factory(list)

    seen, signature = [], inspect.signature(C)
    C.__setattr__ = lambda *_: 1 / 0
    _attrs_internals.extend_init(
        C, ["    _note(self.x)"], {"_note": seen.append}, bypass_setattr=True
    )
    assert C(1).y == []
    assert seen == [1]
    assert inspect.signature(C) == signature
    assert "_note" not in globals()


def test_the_cached_hash_is_where_we_expect():
    @attrs.frozen(cache_hash=True)
    class C:
        x: int

    c = C(1)
    assert _attrs_internals.caches_hash(C)
    assert hash(c) == getattr(c, _attrs_internals.CACHED_HASH)
