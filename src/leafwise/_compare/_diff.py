"""Find every difference between two trees."""

import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax

from leafwise._compare._leaf_diff import (
    Found,
    Kind,
    LeafComparison,
    UnreadableError,
    defined_twice,
    same_static,
    static_differences,
    type_detail,
)
from leafwise._core.fields import has_layout
from leafwise._core.leaves import (
    MAX_DEPTH,
    Role,
    is_enum,
    is_node,
    open_node,
    path_text,
    step_of,
)
from leafwise._core.traversal import Part, Path, parts_of, refuse_endless
from leafwise._text import brief


@dataclasses.dataclass(frozen=True)
class Difference:
    """One way in which two trees differ. It prints as `path: kind: detail`."""

    path: str
    """Where, as `jax.tree_util.keystr` spells it."""
    kind: Kind
    """`"type"`, `"structure"`, `"static"`, `"shape"`, `"dtype"` or `"value"`."""
    detail: str
    """What each side has."""

    def __repr__(self) -> str:
        kind = "static value" if self.kind == "static" else self.kind
        return f"{self.path or 'the root'}: {kind} differs: {self.detail}"


@dataclasses.dataclass(frozen=True)
class Comparison(LeafComparison):
    """How closely to compare two trees."""

    parts: Callable[[Any, Role], list[Part] | None] = parts_of
    """Opens a node, or gives `None` to have it compared as a whole."""

    def differences(self, a: Any, b: Any) -> Iterator[Difference]:
        """Yield the differences in tree order."""
        return self._search([((), Part(None, a, True), Part(None, b, True))], a)

    def differences_below(
        self, ours: list[Part], theirs: list[Part], root: Any
    ) -> Iterator[Difference]:
        """Yield the differences between the parts of `root` and of another node."""
        return self._search(
            [((x.key,), x, y) for x, y in _paired(ours, theirs)[::-1]], root
        )

    def _search(
        self, pending: list[tuple[Path, Part, Part]], root: Any
    ) -> Iterator[Difference]:
        while pending:
            path, left, right = pending.pop()
            if len(path) > MAX_DEPTH:
                raise refuse_endless(root, path)
            pairs: list[tuple[Part, Part]] = []
            try:
                for kind, detail in self._at(left, right, pairs):
                    yield Difference(jax.tree_util.keystr(path), kind, detail)
            except UnreadableError as error:
                raise TypeError(
                    f"The array at {path_text(path)} is {error}, so its values can't be "
                    "compared. Compare concrete trees, or leaves with jnp.array_equal."
                ) from None
            pending += [((*path, x.key), x, y) for x, y in reversed(pairs)]

    def _at(self, left: Part, right: Part, pairs: list[tuple[Part, Part]]) -> Found:
        """Yield the differences at one place, and add the places below it to `pairs`."""
        a, b = left.value, right.value
        if left.role is _MISSING or right.role is _MISSING:
            side, value = ("second", b) if left.role is _MISSING else ("first", a)
            yield "structure", f"only the {side} tree has it ({brief(value)})"
            return
        if left.role is False and right.role is False:
            yield from static_differences(a, b)
            return
        if left.role is False or right.role is False:
            first, second = ("static", "data") if left.role is False else ("data", "static")
            yield "structure", f"{first} {brief(a)} != {second} {brief(b)}"
            return
        if not (is_node(a) or is_node(b)):
            yield from self.leaf_differences(a, b)
            return
        if type(a) is not type(b):
            yield "type", type_detail(a, b)
            if not defined_twice(type(a), type(b)):
                return
        if is_enum(a):
            for kind, detail in LeafComparison(leaves=self.leaves).leaf_differences(
                a.value, b.value
            ):
                yield kind, f"{a!r} != {b!r}" if kind == "value" else detail
            return
        ours, theirs = self.parts(a, left.role), self.parts(b, right.role)
        if ours is None or theirs is None:
            if a is not b and a != b:
                yield "value", f"{brief(a)} != {brief(b)}"
            return
        pairs += _paired(ours, theirs)
        if type(a) is type(b) and type(a) not in _NO_METADATA and not has_layout(type(a)):
            yield from _metadata_differences(a, b, pairs)


_MISSING: Role = (False,)
_NO_METADATA = frozenset({list, tuple, dict})


def _paired(ours: list[Part], theirs: list[Part]) -> list[tuple[Part, Part]]:
    others: dict[Any, Any] = {step_of(part.key): part for part in theirs}
    pairs = [
        (part, others.pop(step_of(part.key), None) or Part(part.key, None, _MISSING))
        for part in ours
    ]
    return pairs + [(Part(part.key, None, _MISSING), part) for part in others.values()]


def _metadata_differences(a: Any, b: Any, pairs: list[tuple[Part, Part]]) -> Found:
    """Report aux data that differs although no part of the node shows it."""
    ours, theirs = open_node(a)[2], open_node(b)[2]
    if ours != theirs and not any(
        _MISSING is x.role
        or _MISSING is y.role
        or (x.role is False and not same_static(x.value, y.value))
        for x, y in pairs
    ):
        if isinstance(a, types.MethodType) or not pairs:
            yield "static", f"{brief(a)} != {brief(b)}"
        else:
            yield (
                "static",
                f"{brief(ours.node_data()[1])} != {brief(theirs.node_data()[1])}",
            )


def mismatch(heading: str, a: Any, b: Any) -> str:
    """Give a message that lists how the structures of two trees differ."""
    return listing(heading, list(Comparison(leaves="ignore").differences(a, b)))


def listing(heading: str, found: list[Difference], most: int = 20) -> str:
    """Give `heading`, and below it one line per difference."""
    lines = [f"  {difference}" for difference in found[:most]]
    if len(found) > most:
        lines.append(f"  and {len(found) - most} more")
    return "\n".join([heading, *lines])
