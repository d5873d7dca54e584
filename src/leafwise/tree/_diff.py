"""Find every difference between two trees."""

import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.tree._arrays import (
    describe,
    is_array,
    is_jax_array,
    is_key,
    is_numeric,
    is_shaped,
    why_unreadable,
)
from leafwise.tree._filters import Role
from leafwise.tree._layout import has_layout
from leafwise.tree._nodes import MAX_DEPTH, is_enum, is_node, open_node, path_text, step_of
from leafwise.tree._paths import Part, Path, parts_of, refuse_endless
from leafwise.tree._repr import brief
from leafwise.tree._static import StaticFieldError, freeze

Kind = Literal["type", "structure", "static", "shape", "dtype", "value"]
_Found = Iterator[tuple[Kind, str]]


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
class Comparison:
    """How closely to compare two trees."""

    rtol: float = 0.0
    atol: float = 0.0
    leaves: Literal["values", "types", "ignore"] = "values"
    """How much of the leaves counts: all, the shapes and dtypes, or nothing."""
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
            except _UnreadableError as error:
                raise TypeError(
                    f"The array at {path_text(path)} is {error}, so its values can't be "
                    "compared. Compare concrete trees, or leaves with jnp.array_equal."
                ) from None
            pending += [((*path, x.key), x, y) for x, y in reversed(pairs)]

    def _at(self, left: Part, right: Part, pairs: list[tuple[Part, Part]]) -> _Found:
        """Yield the differences at one place, and add the places below it to `pairs`."""
        a, b = left.value, right.value
        if left.role is _MISSING or right.role is _MISSING:
            side, value = ("second", b) if left.role is _MISSING else ("first", a)
            yield "structure", f"only the {side} tree has it ({brief(value)})"
            return
        if left.role is False and right.role is False:
            yield from _static_differences(a, b)
            return
        if left.role is False or right.role is False:
            first, second = ("static", "data") if left.role is False else ("data", "static")
            yield "structure", f"{first} {brief(a)} != {second} {brief(b)}"
            return
        if not (is_node(a) or is_node(b)):
            yield from self._leaf_differences(a, b)
            return
        if type(a) is not type(b):
            yield "type", _type_detail(a, b)
            if not _defined_twice(type(a), type(b)):
                return
        if is_enum(a):
            for kind, detail in self._leaf_differences(a.value, b.value):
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

    def _leaf_differences(self, a: Any, b: Any) -> _Found:
        if self.leaves == "ignore":
            return
        both_python = not (is_shaped(a) or is_shaped(b))
        if not (_is_arraylike(a) and _is_arraylike(b)):
            if both_python and not (is_numeric(a) or is_numeric(b)):
                yield from _static_differences(a, b)
            elif a is not b:
                yield "type", _type_detail(a, b)
            return
        if self.leaves == "values" and type(a) is not type(b):
            if not (is_numeric(a) and is_numeric(b)):
                yield "type", _type_detail(a, b)
                return
        exact = both_python and self.leaves == "values"
        x, y = _as_array(a, exact=exact), _as_array(b, exact=exact)
        if x.shape != y.shape:
            yield "shape", f"{describe(x)} != {describe(y)}"
        if x.dtype != y.dtype:
            yield (
                "dtype",
                _type_detail(a, b) if exact else f"{describe(x)} != {describe(y)}",
            )
        if self.leaves == "values" and x.shape == y.shape and a is not b:
            if not isinstance(a, jax.ShapeDtypeStruct) and is_key(a) == is_key(b):
                # Concrete arrays must stay concrete when `jit` compares two instances.
                with jax.ensure_compile_time_eval():
                    detail = self._value_detail(x, y)
                if detail:
                    yield "value", f"{a!r} != {b!r}" if both_python else detail

    def _value_detail(self, a: Any, b: Any) -> str | None:
        x, y = _readable(a), _readable(b)
        with np.errstate(all="ignore"):
            same = (x == y) | ((x != x) & (y != y))
            if same.all():
                return None
            x, y = _subtractable(x), _subtractable(y)
            gap = abs(x - y)
            if (self.rtol or self.atol) and not is_key(a):
                same = same | ((gap <= self.atol + self.rtol * abs(y)) & (gap < np.inf))
                if same.all():
                    return None
            if is_key(a):
                return "the keys differ"
            if a.shape == ():
                return f"{brief(a)} != {brief(b)}"
            count, total = int((~same).sum()), int(np.prod(a.shape))
            return f"{count} of {total} entries, by up to {float(gap[~same].max()):.3g}"


class _UnreadableError(Exception):
    """An array's values are out of reach. The caller knows the path."""


_MISSING: Role = (False,)
_NO_METADATA = frozenset({list, tuple, dict})


def _paired(ours: list[Part], theirs: list[Part]) -> list[tuple[Part, Part]]:
    others: dict[Any, Any] = {step_of(part.key): part for part in theirs}
    pairs = [
        (part, others.pop(step_of(part.key), None) or Part(part.key, None, _MISSING))
        for part in ours
    ]
    return pairs + [(Part(part.key, None, _MISSING), part) for part in others.values()]


def _metadata_differences(a: Any, b: Any, pairs: list[tuple[Part, Part]]) -> _Found:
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


def same_static(a: Any, b: Any) -> bool:
    """Tell whether two values would share compiled code as static fields."""
    if a is b:
        return True
    try:
        return bool(freeze(a) == freeze(b))
    except StaticFieldError:
        return False


def _static_differences(a: Any, b: Any) -> _Found:
    if not same_static(a, b):
        ours, theirs = brief(a), brief(b)
        if _defined_twice(type(a), type(b)):
            yield "type", _type_detail(a, b)
        elif ours == theirs:
            yield "static", f"two objects that are not equal both print as {ours}"
        else:
            yield "static", f"{ours} != {theirs}"


def _defined_twice(ours: type, theirs: type) -> bool:
    names = [(cls.__module__, cls.__qualname__) for cls in (ours, theirs)]
    return ours is not theirs and names[0] == names[1]


def _type_detail(a: Any, b: Any) -> str:
    if _defined_twice(type(a), type(b)):
        return (
            f"the class {type(a).__name__} was defined twice, as when a notebook cell "
            "runs again. Rebuild the older instance"
        )
    names = [
        describe(x) if is_array(x) and not is_node(x) else type(x).__name__ for x in (a, b)
    ]
    return " != ".join("None" if name == "NoneType" else name for name in names)


def _is_arraylike(value: Any) -> bool:
    """Tell numbers and numeric arrays, torch's and abstract ones too, from the rest."""
    return is_numeric(value) or (
        is_shaped(value) and not isinstance(value, (np.ndarray, np.generic))
    )


def _as_array(value: Any, *, exact: bool) -> Any:
    """Give a Python number the dtype that JAX would give it, or its own if `exact`."""
    if is_shaped(value):
        return value
    if exact:
        return np.asarray(value)
    try:
        with np.errstate(over="ignore"):
            return np.asarray(value, jnp.result_type(type(value)))
    except (OverflowError, TypeError):
        return np.asarray(value)


def _readable(array: Any) -> Any:
    if reason := why_unreadable(array):
        raise _UnreadableError(reason)
    if is_key(array):
        array = jax.random.key_data(array)
    return np.asarray(array) if is_jax_array(array) else array


def _subtractable(array: Any) -> Any:
    """Widen, so that a difference neither wraps around nor overflows."""
    if isinstance(array, (np.ndarray, np.generic)):
        return np.asarray(array, complex if array.dtype.kind == "c" else float)
    return array * 1.0


def mismatch(heading: str, a: Any, b: Any) -> str:
    """Give a message that lists how the structures of two trees differ."""
    return listing(heading, list(Comparison(leaves="ignore").differences(a, b)))


def listing(heading: str, found: list[Difference], most: int = 20) -> str:
    """Give `heading`, and below it one line per difference."""
    lines = [f"  {difference}" for difference in found[:most]]
    if len(found) > most:
        lines.append(f"  and {len(found) - most} more")
    return "\n".join([heading, *lines])
