"""Stands in for the private modules that pickles of release 0.1 name, and that have moved."""

import sys
import types
from typing import NoReturn

from leafwise._classes import _define, _registry
from leafwise._core.traversal import Form as Form
from leafwise._text import Table as Table
from leafwise._transforms import filter_grad as filter_grad
from leafwise._transforms import filter_jit as filter_jit
from leafwise._transforms import filter_value_and_grad as filter_value_and_grad
from leafwise._vectors import Packing
from leafwise._vectors import Plan as Plan
from leafwise.tree import *  # noqa: F403


class _Discarded:
    """What a stored plan had computed and cached. It is computed again."""

    def __new__(cls, *_: object) -> "_Discarded":
        return super().__new__(cls)


Buffer = Cuts = Setting = _Discarded
_Packing = Packing

_IN_TREE = (
    "buffers compare cuts define edit enum fields filters flatten pack parameters partial "
    "partition plan ravel register stack summary table where"
)
for _name in ("_grad", "_jit", *(f"tree._{name}" for name in _IN_TREE.split())):
    sys.modules[f"leafwise.{_name}"] = sys.modules[__name__]


def _refuse_class_by_value(name: str) -> NoReturn:
    """Give the cause for a class that cloudpickle sent from 0.1, which names one of these first."""
    if name in ("ArrayDefault", "_Snapshot", "_adopt", "_settle"):
        _registry.ReleaseCheck("0.1")
    raise AttributeError(name)


_defaults = sys.modules["leafwise._core._defaults"] = types.ModuleType("_defaults")
for _module in (_defaults, _define, _registry):
    vars(_module)["__getattr__"] = _refuse_class_by_value
