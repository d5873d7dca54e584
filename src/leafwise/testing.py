"""Assertions for your own tests."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import jax.tree_util as jtu
import numpy as np

from leafwise._compare import diff, listing, mismatch, same_static
from leafwise._core.fields import attributes
from leafwise._core.leaves import (
    TreeDef,
    is_array,
    is_container,
    is_enum,
    is_jax_array,
    is_node,
    open_node,
    path_text,
)
from leafwise._core.traversal import Visit, flatten, flatten_with_paths, walk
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
    nodes = _attempt(3, "Flattening", lambda: flatten(obj) and list(walk(obj)))
    for visit in reversed(nodes):  # Children first, so that the innermost culprit is named.
        if visit.role is True and is_node(visit.value) and not is_container(visit.value):
            _check_node(visit)
    with jax.disable_jit(False):  # Or every call would count as a trace.
        _check_jit(obj)


def _fail(law: int, message: str) -> NoReturn:
    raise AssertionError(f"Law {law} ({_LAWS[law]}) is broken. {message}")


def _attempt(law: int, what: str, action: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return action(*arguments)
    except Exception as error:
        raise AssertionError(
            f"Law {law} ({_LAWS[law]}) is broken. {what} raised {type(error).__name__}: {error}"
        ) from error


def _check_node(visit: Visit) -> None:
    name = f"{type(visit.value).__name__} at {path_text(visit.path)}"
    _check_statics(visit.value, name)
    _check_any_leaves(visit.value, name)
    if not is_enum(visit.value):  # A member may come back unresolved.
        _check_round_trip(visit.value, name)


def _check_any_leaves(node: Any, name: str) -> None:
    treedef: TreeDef = jtu.tree_structure(node)
    if flatten_with_paths(node)[2] != treedef:
        _fail(1, f"The two flatten callbacks of {name} disagree.")
    for kind, make in _PLACEHOLDERS.items():
        given = list(map(make, range(treedef.num_leaves)))
        what = f"Rebuilding {name} with {kind} as leaves"
        rebuilt = _attempt(1, what, treedef.unflatten, given)
        paths, leaves, again = _attempt(1, what, flatten_with_paths, rebuilt)
        if again != treedef:
            _fail(1, mismatch(f"{what} changed its structure:", node, rebuilt))
        for path, before, after in zip(paths, given, leaves, strict=True):
            if before is not after:
                _fail(
                    1,
                    f"{what} turned {path_text(path)} from {brief(before)} into {brief(after)}. "
                    "Unflatten must store each child as given, in the order of flatten.",
                )


def _check_round_trip(node: Any, name: str) -> None:
    leaves, form = flatten(node)
    rebuilt = _attempt(3, f"Rebuilding {name}", form.unflatten, leaves)
    if type(rebuilt) is not type(node):
        _fail(3, f"{name} comes back as a {type(rebuilt).__name__}.")
    before, after = attributes(node), attributes(rebuilt)
    for attribute, value in before.items():
        if attribute not in after:
            _fail(3, f"A round trip of {name} drops its attribute {attribute!r}.")
        if value is not after[attribute] and (found := diff(value, after[attribute])):
            _fail(
                3,
                listing(
                    f"A round trip of {name} changes its attribute {attribute!r}:", found
                ),
            )


def _check_statics(node: Any, name: str) -> None:
    treedef = open_node(node)[2]
    own = attributes(node)
    for part in _contents(treedef.node_data()[1]):
        holder = next((f" ({key})" for key, value in own.items() if value is part), "")
        if is_jax_array(part) or (is_array(part) and part.size > 1):
            _fail(
                2,
                f"The treedef of {name} holds the array {brief(part)}{holder}. Make it a child.",
            )
        if holder and isinstance(part, (list, dict, set, np.ndarray)):
            _fail(
                2,
                f"The treedef of {name} aliases a {type(part).__name__}{holder}, so a change in "
                "place would reuse stale compiled code. Store a tuple.",
            )
    if _attempt(2, f"Comparing treedefs of {name}", lambda: open_node(node)[2] != treedef):
        _fail(2, f"Flattening {name} twice gives unequal treedefs, so every call retraces.")
    for attribute, value in own.items():
        if type(value) in (str, int, float) and _goes_unseen(node, attribute, value):
            _fail(2, f"The treedef of {name} carries {attribute!r}, but its == ignores it.")


def _contents(aux: Any) -> Iterator[Any]:
    yield aux
    if isinstance(aux, (tuple, list, dict)):
        for item in aux.values() if isinstance(aux, dict) else aux:
            yield from _contents(item)


def _goes_unseen(node: Any, attribute: str, value: Any) -> bool:
    """Tell whether a changed attribute reaches unflatten through an equal treedef."""
    other = value + ("x" if type(value) is str else 1)
    try:
        changed = copy.copy(node)
        if changed is node:
            return False
        object.__setattr__(changed, attribute, other)
        _, children, treedef = open_node(node)
        theirs = open_node(changed)[2]
        carried = getattr(theirs.unflatten(children), attribute)
    except Exception:  # The class need not accept a value that it never gets.
        return False
    return (
        bool(theirs == treedef)
        and same_static(carried, other)
        and not same_static(value, other)
    )


def _check_jit(obj: Any) -> None:
    traces: list[None] = []

    @filter_jit
    def identity(tree: Any) -> Any:
        traces.append(None)
        return tree

    leaves, treedef = flatten(obj)
    # Both are rebuilt, since that sorts the keys of dicts, and their order is static.
    _attempt(2, "A jit call", lambda: identity(treedef.unflatten(leaves)))
    result = _attempt(2, "A second jit call", lambda: identity(treedef.unflatten(leaves)))
    if len(traces) > 1:
        _fail(2, "A rebuilt copy of the tree caused a second trace.")
    expected = treedef.unflatten([jax.device_put(x) if is_array(x) else x for x in leaves])
    if found := diff(expected, result):
        _fail(3, listing("A jitted identity changes the tree:", found))
