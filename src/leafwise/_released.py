"""Stands in for the private modules that pickles of release 0.1 name, and that have moved."""

import sys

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
