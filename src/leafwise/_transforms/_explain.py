"""Say why `filter_jit` traced again."""

import collections
import logging
from collections.abc import Iterator
from typing import Any

import jax

from leafwise._compare import Comparison, listing, same_static
from leafwise._core.leaves import is_array
from leafwise._text import brief
from leafwise._transforms._graph import build, split
from leafwise._transforms._naming import Arguments

_REMEMBERED = 16
_WEAK = "one is weakly typed, as an array made from a Python number is. Give it a dtype"
_UNSEEN = (
    " the values match, so what changed is the order of a dict, which objects are the "
    "same, a static object in place, a sharding or JAX's configuration."
)


class Explainer:
    """Remembers the recent traces of one function, and logs how a new one differs."""

    def __init__(self, name: str) -> None:
        self._heading = f"{name} is traced again (earlier != now):"
        self._traces: collections.deque[Arguments] = collections.deque(maxlen=_REMEMBERED)

    def record(self, named: Arguments) -> None:
        """Note a trace with these arguments."""
        leaves, _, graph = split([named])
        (trace,), _ = build(graph, list(map(_abstract, leaves)))
        causes = [list(_AsTraced().differences(old, trace)) for old in self._traces]
        if causes:
            nearest = min(reversed(causes), key=len)
            heading = self._heading + ("" if nearest else _UNSEEN)
            logging.getLogger("leafwise").warning("%s", listing(heading, nearest))
        self._traces.append(trace)


class _AsTraced(Comparison):
    """Compares Python numbers as statics, and tells a weak type from a strong one."""

    def _of_leaves(self, a: Any, b: Any, tolerances: tuple[float, float]) -> Iterator[Any]:
        if type(a) is type(b) is jax.ShapeDtypeStruct:
            found = list(super()._of_leaves(a, b, tolerances))
            yield from found or [("dtype", _WEAK)] * (a.weak_type != b.weak_type)
        elif not same_static(a, b):
            yield "static", f"{brief(a)} != {brief(b)}"


def _abstract(leaf: Any) -> Any:
    if not is_array(leaf):
        return leaf
    aval = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
