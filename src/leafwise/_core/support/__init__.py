"""Plumbing: attrs' internals, generated source, extras and the one warning."""

from leafwise._core.support._annotations import annotations_of as annotations_of
from leafwise._core.support._annotations import signature_of as signature_of
from leafwise._core.support._attrs_internals import CACHED_HASH as CACHED_HASH
from leafwise._core.support._attrs_internals import Specifier as Specifier
from leafwise._core.support._attrs_internals import cached as cached
from leafwise._core.support._attrs_internals import caches_hash as caches_hash
from leafwise._core.support._attrs_internals import init_name as init_name
from leafwise._core.support._attrs_internals import is_attrs_class as is_attrs_class
from leafwise._core.support._attrs_internals import is_generated as is_generated
from leafwise._core.support._attrs_internals import plain_init as plain_init
from leafwise._core.support._attrs_internals import setattr_hooks as setattr_hooks
from leafwise._core.support._attrs_internals import store as store
from leafwise._core.support._attrs_internals import with_factory as with_factory
from leafwise._core.support._conversions import forget_conversion as forget_conversion
from leafwise._core.support._conversions import forget_source as forget_source
from leafwise._core.support._extras import needs_extra as needs_extra
from leafwise._core.support._public import publish as publish
from leafwise._core.support._source import compile_source as compile_source
from leafwise._core.support._source import with_globals as with_globals
from leafwise._core.support._storage import cached_names as cached_names
from leafwise._core.support._storage import native_base as native_base
from leafwise._core.support._storage import read_storage as read_storage
from leafwise._core.support._storage import slots_of as slots_of
from leafwise._core.support._warnings import LeafwiseWarning as LeafwiseWarning
from leafwise._core.support._warnings import warn as warn
