"""Say why `filter_jit` traced again."""

import collections
import dataclasses
import logging
from typing import Any

import jax

from leafwise._compare import Comparison, Difference, listing, same_static
from leafwise._core.leaves import is_array
from leafwise._core.traversal import flatten, flatten_with_paths
from leafwise._text import brief
from leafwise._transforms._graph import any_leaf, build, split
from leafwise._transforms._naming import Arguments

_logger = logging.getLogger("leafwise")

_REMEMBERED = 16


class Explainer:
    """Remembers the recent traces of one function, and logs how a new one differs."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._traces: collections.deque[dict[str, Any]] = collections.deque(
            maxlen=_REMEMBERED
        )

    def record(self, named: Arguments) -> None:
        """Note a trace with these arguments."""
        leaves, _, graph = split([dict(named)], any_leaf)
        (trace,), _ = build(graph, list(map(_abstract, leaves)))
        if self._traces:
            nearest = min((_causes(old, trace) for old in reversed(self._traces)), key=len)
            heading = f"{self._name} is traced again (earlier != now):"
            if not nearest:
                heading += (
                    " the values match, so what changed is the order of a dict, which objects "
                    "are the same, a static object in place, a sharding or JAX's configuration."
                )
            _logger.warning("%s", listing(heading, nearest))
        self._traces.append(trace)


@dataclasses.dataclass(frozen=True, eq=False)
class _StaticLeaf:
    """Keeps a Python number from being compared as an array."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StaticLeaf) and same_static(self.value, other.value)

    def __repr__(self) -> str:
        return brief(self.value)


def _abstract(leaf: Any) -> Any:
    if not is_array(leaf):
        return _StaticLeaf(leaf)
    return jax.ShapeDtypeStruct(
        leaf.shape, leaf.dtype, weak_type=jax.typeof(leaf).weak_type
    )


def _causes(old: dict[str, Any], new: dict[str, Any]) -> list[Difference]:
    causes = []
    for name in {**old, **new}:
        if name not in old or name not in new:
            causes.append(Difference(name, "structure", "only one call passes it"))
            continue
        found = list(Comparison().differences(old[name], new[name]))
        for each in found or _weak_type_changes(old[name], new[name]):
            detail = each.detail.replace("_StaticLeaf", "a static value")
            causes.append(
                Difference(
                    name + each.path,
                    each.kind,
                    detail.replace("ShapeDtypeStruct", "an array"),
                )
            )
    return causes


def _weak_type_changes(old: Any, new: Any) -> list[Difference]:
    paths, leaves, _ = flatten_with_paths(old)
    detail = (
        "one is weakly typed, as an array made from a Python number is. Give it a dtype"
    )
    return [
        Difference(jax.tree_util.keystr(path), "dtype", detail)
        for path, a, b in zip(paths, leaves, flatten(new)[0], strict=True)
        if isinstance(a, jax.ShapeDtypeStruct) and a.weak_type != b.weak_type
    ]
