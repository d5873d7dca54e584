"""Ways to make a pytree."""

from leafwise._classes._define import PyTreeType, define, frozen, frozen_static
from leafwise._classes._emit import Emitter
from leafwise._classes._enum import Enum
from leafwise._classes._enum_leaves import UNKNOWN, unresolved
from leafwise._classes._methods import plain_setattr, with_static_check
from leafwise._classes._partial import Partial, partial
from leafwise._classes._pickling import unpickle_with_roles
from leafwise._classes._proxy import CallableProxy, PyTreeProxy
from leafwise._classes._register import register_fieldz, register_generic

__all__ = [
    "UNKNOWN",
    "CallableProxy",
    "Emitter",
    "Enum",
    "Partial",
    "PyTreeProxy",
    "PyTreeType",
    "define",
    "frozen",
    "frozen_static",
    "partial",
    "plain_setattr",
    "register_fieldz",
    "register_generic",
    "unpickle_with_roles",
    "unresolved",
    "with_static_check",
]
