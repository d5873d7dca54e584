"""Find every difference between two trees."""

import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal

from jax.tree_util import keystr

from leafwise._compare._leaf_diff import (
    Found,
    Kind,
    UnreadableError,
    defined_twice,
    leaf_differences,
    static_differences,
    type_detail,
)
from leafwise._core.fields import has_layout
from leafwise._core.leaves import MAX_DEPTH, Role, is_enum, is_node, open_node, step_of
from leafwise._core.traversal import Part, parts_of, refuse_endless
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


def diff(a: Any, b: Any, rtol: float = 0, atol: float = 0) -> list[Difference]:
    """List every difference in type, structure, static value, shape, dtype or value.

    ```python
    import jax.numpy as jnp
    from leafwise import tree

    [difference] = tree.diff({"w": jnp.ones(2)}, {"w": jnp.ones(3)})
    assert str(difference) == "['w']: shape differs: f32[2] != f32[3]"
    ```

    Values match where `abs(a - b) <= atol + rtol * abs(b)`, and NaN matches NaN. A
    Python number matches the array that JAX makes of it. Statics, enums, bools and keys
    must match exactly.
    """
    return list(Comparison(rtol, atol).differences(a, b))


def equal(a: Any, b: Any, rtol: float = 0, atol: float = 0) -> bool:
    """Tell whether [`diff`][leafwise.tree.diff] would find nothing.

    ```python
    from leafwise import tree

    assert tree.equal({"x": 1.0, "unit": "m"}, {"x": 1.001, "unit": "m"}, rtol=0.01)
    ```
    """
    return next(Comparison(rtol, atol).differences(a, b), None) is None


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How closely to compare two trees."""

    rtol: float = 0.0
    atol: float = 0.0
    leaves: Literal["values", "types", "ignore"] = "values"
    """How much of the leaves counts: all, the shapes and dtypes, or nothing."""
    parts: Callable[[Any, Role], list[Part] | None] = parts_of
    """Opens a node, or gives `None` to have it compared as a whole."""

    def __post_init__(self) -> None:
        if not (self.rtol >= 0 and self.atol >= 0):
            raise ValueError(f"Tolerances must not be negative: {self.rtol}, {self.atol}.")

    def differences(self, a: Any, b: Any) -> Iterator[Difference]:
        """Yield the differences in tree order."""
        return self.between([Part(None, a, True)], [Part(None, b, True)], a)

    def between(self, ours: list[Part], theirs: list[Part], root: Any) -> Iterator[Any]:
        """Yield the differences between two lists of parts. `root` holds the first."""
        # A part without a key is a whole tree.
        pairs = _paired(ours, theirs)
        pending: list[Any] = [((x.key,) if x.key else (), x, y) for x, y in reversed(pairs)]
        while pending:
            path, left, right = pending.pop()
            if len(path) > MAX_DEPTH:
                raise refuse_endless(root, path)
            pairs = []
            try:
                for kind, detail in self._at(left, right, pairs):
                    yield Difference(keystr(path), kind, detail)
            except UnreadableError as error:
                raise TypeError(
                    f"The array at {keystr(path) or 'the root'} is {error}, so its values can't "
                    "be compared. Compare concrete trees, or leaves with jnp.array_equal."
                ) from None
            pending += [((*path, x.key), x, y) for x, y in reversed(pairs)]

    def _at(self, left: Part, right: Part, pairs: list[tuple[Part, Part]]) -> Found:
        """Yield the differences at one place, and add the places below it to `pairs`."""
        a, b = left.value, right.value
        if left.role is _MISSING or right.role is _MISSING:
            side, value = ("second", b) if left.role is _MISSING else ("first", a)
            yield "structure", f"only the {side} tree has it ({brief(value)})"
        elif left.role is False and right.role is False:
            yield from static_differences(a, b)
        elif left.role is False or right.role is False:
            first, second = ("static", "data") if left.role is False else ("data", "static")
            yield "structure", f"{first} {brief(a)} != {second} {brief(b)}"
        elif not (is_node(a) or is_node(b)):
            yield from self._of_leaves(a, b, (self.rtol, self.atol))
        else:
            if type(a) is not type(b):
                yield "type", type_detail(a, b)
            if type(a) is type(b) or defined_twice(type(a), type(b)):
                yield from self._of_nodes(left, right, pairs)

    def _of_leaves(self, a: Any, b: Any, tolerances: tuple[float, float]) -> Found:
        if self.leaves != "ignore":
            with_values = self.leaves == "values"
            yield from leaf_differences(a, b, tolerances if with_values else None)

    def _of_nodes(self, left: Part, right: Part, pairs: list[tuple[Part, Part]]) -> Found:
        a, b = left.value, right.value
        if is_enum(a):
            for kind, detail in self._of_leaves(a.value, b.value, (0, 0)):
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
    if ours == theirs or any(_MISSING is part.role for pair in pairs for part in pair):
        return
    if any(x.role is False and any(static_differences(x.value, y.value)) for x, y in pairs):
        return
    if pairs and not isinstance(a, types.MethodType):
        a, b = ours.node_data()[1], theirs.node_data()[1]
    yield "static", f"{brief(a)} != {brief(b)}"


def mismatch(heading: str, a: Any, b: Any) -> str:
    """Give a message that lists how the structures of two trees differ."""
    return listing(heading, list(Comparison(leaves="ignore").differences(a, b)))


def listing(heading: str, found: list[Difference], most: int = 20) -> str:
    """Give `heading`, and below it one line per difference."""
    lines = [f"  {difference}" for difference in found[:most]]
    if len(found) > most:
        lines.append(f"  and {len(found) - most} more")
    return "\n".join([heading, *lines])
