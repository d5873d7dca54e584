"""Assertions for your own tests."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from leafwise._compare import diff, listing, mismatch, same_static
from leafwise._core.fields import attributes
from leafwise._core.leaves import (
    is_array,
    is_container,
    is_enum,
    is_jax_array,
    is_node,
    open_node,
    path_text,
)
from leafwise._core.traversal import flatten, flatten_with_paths, walk
from leafwise._text import brief
from leafwise._transforms import filter_jit

__all__ = ["assert_equal", "check_pytree"]

_LAWS = {1: "any leaves", 2: "jitted equals eager", 3: "nothing is lost"}
_PLACEHOLDERS: dict[str, Callable[[int], Any]] = {
    "ints": lambda index: index,
    "object()": lambda _: object(),
    "ShapeDtypeStruct": lambda index: jax.ShapeDtypeStruct((index,), np.float32),
    "shardings": lambda _: jax.device_put(0).sharding,
    "NumPy arrays": lambda index: np.full((2, 1), -index - 0.5),
}


def assert_equal(a: Any, b: Any, rtol: float = 0, atol: float = 0) -> None:
    """Raise an `AssertionError` that lists the [`diff`][leafwise.tree.diff], if there is one.

    ```python
    from leafwise.testing import assert_equal

    assert_equal({"x": 1.0}, {"x": 1.001}, rtol=0.01)
    ```
    """
    __tracebackhide__ = True
    if found := diff(a, b, rtol, atol):
        raise AssertionError(listing("The trees differ:", found, most=200))


def check_pytree(obj: Any) -> None:
    """Hold `obj` to the three laws, however its classes were registered.

    ```python
    import jax.numpy as jnp
    import leafwise as lw
    from leafwise.testing import check_pytree

    check_pytree(lw.partial(jnp.add, jnp.ones(2)))
    ```

    It tests this one value. A class that runs its `__init__` in unflatten passes, as long as
    that changes nothing. It can't tell whether another library's class would share
    compiled code between statics that are `==`, such as `2` and `2.0`.

    Raises:
        AssertionError: With the law, the path and what broke it.
    """
    __tracebackhide__ = True
    if not is_node(obj):
        raise AssertionError(
            f"{type(obj).__name__} is no pytree: JAX takes it as one opaque leaf. "
            "Decorate it with @leafwise.define, or call register_generic."
        )
    with _law(3, "Flattening"):
        flatten(obj)
        visits = list(walk(obj))
    # Children first, so that the innermost culprit is named.
    for path, node, role, _ in reversed(visits):
        if role is True and is_node(node) and not is_container(node):
            name = f"{type(node).__name__} at {path_text(path)}"
            with _law(2, f"The treedef of {name}"):
                _check_statics(node)
            for kind, make in _PLACEHOLDERS.items():
                with _law(1, f"Rebuilding {name} with {kind} as leaves"):
                    _check_any_leaves(node, make)
            if not is_enum(node):  # A member may come back unresolved.
                with _law(3, f"A round trip of {name}"):
                    _check_round_trip(node)
    with jax.disable_jit(False):  # Or every call would count as a trace.
        _check_jit(obj)


class _BrokenError(Exception):
    """The end of a sentence whose subject `_law` knows."""


@contextlib.contextmanager
def _law(number: int, subject: str) -> Iterator[None]:
    """Report a fault that a check finds, or any error of the user's class, as a broken law."""
    heading = f"Law {number} ({_LAWS[number]}) is broken. {subject}"
    try:
        yield
    except _BrokenError as fault:
        raise AssertionError(f"{heading} {fault}") from None
    except Exception as error:
        raise AssertionError(f"{heading} raised {type(error).__name__}: {error}") from error


def _check_any_leaves(node: Any, make: Callable[[int], Any]) -> None:
    treedef = flatten(node)[1].treedef
    if flatten_with_paths(node)[2] != treedef:
        raise _BrokenError("is ambiguous: its two flatten callbacks disagree.")
    given = list(map(make, range(treedef.num_leaves)))
    paths, leaves, again = flatten_with_paths(rebuilt := treedef.unflatten(given))
    if again != treedef:
        raise _BrokenError(mismatch("changed its structure:", node, rebuilt))
    for path, before, after in zip(paths, given, leaves, strict=True):
        if before is not after:
            raise _BrokenError(
                f"turned {path_text(path)} from {brief(before)} into {brief(after)}. "
                "Unflatten must store each child as given, in the order of flatten."
            )


def _check_round_trip(node: Any) -> None:
    leaves, form = flatten(node)
    rebuilt = form.unflatten(leaves)
    if type(rebuilt) is not type(node):
        raise _BrokenError(f"gives a {type(rebuilt).__name__}.")
    after = attributes(rebuilt)
    for name, value in attributes(node).items():
        if name not in after:
            raise _BrokenError(f"drops its attribute {name!r}.")
        if value is not after[name] and (found := diff(value, after[name])):
            raise _BrokenError(listing(f"changes its attribute {name!r}:", found))


def _check_statics(node: Any) -> None:
    treedef, own = open_node(node)[2], attributes(node)
    for part in _contents(treedef.node_data()[1]):
        holder = next((f" ({key})" for key, value in own.items() if value is part), "")
        if is_jax_array(part) or (is_array(part) and part.size > 1):
            raise _BrokenError(f"holds the array {brief(part)}{holder}. Make it a child.")
        if holder and isinstance(part, (list, dict, set, np.ndarray)):
            raise _BrokenError(
                f"aliases a {type(part).__name__}{holder}, so a change in place would reuse "
                "stale compiled code. Store a tuple."
            )
    if open_node(node)[2] != treedef:
        raise _BrokenError("differs at each flatten, so every call retraces.")
    for name, value in own.items():
        if type(value) in (str, int, float) and _goes_unseen(node, name, value):
            raise _BrokenError(f"carries {name!r}, but its == ignores it.")


def _contents(aux: Any) -> Iterator[Any]:
    yield aux
    if isinstance(aux, (tuple, list, dict)):
        for item in aux.values() if isinstance(aux, dict) else aux:
            yield from _contents(item)


def _goes_unseen(node: Any, attribute: str, value: Any) -> bool:
    """Tell whether a changed attribute reaches unflatten through an equal treedef."""
    other = value + ("x" if type(value) is str else 1)
    # The class need not accept a value that it never gets.
    with contextlib.suppress(Exception):
        if (changed := copy.copy(node)) is not node and not same_static(value, other):
            object.__setattr__(changed, attribute, other)
            _, children, treedef = open_node(node)
            theirs = open_node(changed)[2]
            carried = getattr(theirs.unflatten(children), attribute)
            return bool(theirs == treedef) and same_static(carried, other)
    return False


def _check_jit(obj: Any) -> None:
    traces: list[None] = []

    @filter_jit
    def identity(tree: Any) -> Any:
        traces.append(None)
        return tree

    leaves, form = flatten(obj)
    with _law(2, "A jit call on a rebuilt copy"):
        # Both are rebuilt, since that sorts the keys of dicts, and their order is static.
        results = [identity(form.unflatten(leaves)) for _ in range(2)]
        if len(traces) > 1:
            raise _BrokenError("caused a second trace.")
    expected = form.unflatten([jax.device_put(x) if is_array(x) else x for x in leaves])
    with _law(3, "A jitted identity"):
        if found := diff(expected, results[1]):
            raise _BrokenError(listing("changes the tree:", found))
