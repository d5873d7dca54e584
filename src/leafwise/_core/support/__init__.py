"""Plumbing: attrs' internals, generated source, extras and the one warning."""

from leafwise._core.support._annotations import annotations_of, signature_of
from leafwise._core.support._attrs_internals import (
    CACHED_HASH,
    Specifier,
    cached,
    caches_hash,
    init_name,
    is_attrs_class,
    is_generated,
    plain_init,
    setattr_hooks,
    store,
    with_factory,
)
from leafwise._core.support._extras import needs_extra
from leafwise._core.support._public import publish
from leafwise._core.support._source import compile_source, with_globals
from leafwise._core.support._storage import cached_names, native_base, slots_of
from leafwise._core.support._warnings import LeafwiseWarning, warn

__all__ = [
    "CACHED_HASH",
    "LeafwiseWarning",
    "Specifier",
    "annotations_of",
    "cached",
    "cached_names",
    "caches_hash",
    "compile_source",
    "init_name",
    "is_attrs_class",
    "is_generated",
    "native_base",
    "needs_extra",
    "plain_init",
    "publish",
    "setattr_hooks",
    "signature_of",
    "slots_of",
    "store",
    "warn",
    "with_factory",
    "with_globals",
]
