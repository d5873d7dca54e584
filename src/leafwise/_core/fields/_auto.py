"""The roles of `auto()` fields, and the memory that keeps law 1.

Unflatten may put any object into a field that was a child. Where the value alone
would not show that role, it is pinned until the field is assigned again. Pins live
beside the instances, so that no class needs a slot for them.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from leafwise._core.fields._mixed import CHILD, fits, from_child, to_child
from leafwise._core.leaves import Role
from leafwise._core.statics import freeze, thaw

Rule = Callable[[Any], Role]

pins: dict[int, dict[Hashable, tuple[Any, Role]]] = {}
"""By `id` of the owner: each pinned field's value and role."""

_held: dict[int, Any] = {}
_next_sweep = 64
_sweeping = threading.Lock()


def current_role(
    owner: Any, name: Hashable, value: Any, rule: Rule, where: str = ""
) -> Role:
    """Give the role of `value` in a field: the pinned one, or else the rule's."""
    if (pin := pins.get(id(owner), {}).get(name)) and pin[0] is value:
        if fits(value, pin[1]):
            return pin[1]
    try:
        return rule(value)
    except ValueError as error:
        raise ValueError(f"{where or name}: {error}") from error


def split(
    owner: Any, name: Hashable, value: Any, rule: Rule, where: str
) -> tuple[Any, Any]:
    """Give a field's treedef entry and, if that is `CHILD`, the child."""
    role = current_role(owner, name, value, rule, where)
    if role is False:
        return freeze(value, where), None
    return CHILD, to_child(value, role, where)


def join(owner: Any, name: Hashable, entry: Any, child: Any, rule: Rule) -> Any:
    """Undo `split`: give the field's value, and make it keep its role."""
    value, role = from_child(child) if entry is CHILD else (thaw(entry), False)
    keep_role(owner, name, value, role, rule)
    return value


def keep_role(
    owner: Any, name: Hashable, value: Any, role: Role, rule: Rule | None = None
) -> None:
    """Pin `role` for a field, unless `rule` would decide the same."""
    with contextlib.suppress(Exception):  # A user's filter may refuse JAX's placeholders.
        if rule is not None and rule(value) == role:
            return
    if id(owner) not in pins:
        _watch(owner)
    pins[id(owner)][name] = value, role


def forget_role(owner: Any, name: Hashable) -> None:
    """Let the next flatten decide a field's role afresh."""
    pins.get(id(owner), {}).pop(name, None)


def pinned_roles(
    owner: Any, read: Callable[[Any], Any] | None = None
) -> dict[Hashable, Role]:
    """Give the pins that still hold. `read` gives a part that is no attribute."""
    read = read or (lambda name: getattr(owner, name, None))
    pinned = pins.get(id(owner), {}).items()
    return {name: role for name, (value, role) in pinned if read(name) is value}


def _watch(owner: Any) -> None:
    """Start the pins of `owner`, and arrange to drop them before its `id` is reused."""
    try:
        weakref.finalize(owner, pins.pop, id(owner))
    except TypeError:  # It takes no weak references, so it is kept alive until a sweep.
        _sweep()
        _held[id(owner)] = owner
    pins[id(owner)] = {}


def _sweep() -> None:
    """Release the owners without weak references that only this module holds."""
    global _next_sweep
    # A second sweep could free an `id` for reuse while this one is about to drop its pins.
    if len(_held) < _next_sweep or not _sweeping.acquire(blocking=False):
        return
    try:
        probe = {0: object()}
        alone = sys.getrefcount(probe.get(0))
        for key in list(_held):
            if sys.getrefcount(_held.get(key)) <= alone:
                pins.pop(key, None)
                _held.pop(key, None)
        _next_sweep = 2 * len(_held) + 64
    finally:
        _sweeping.release()
