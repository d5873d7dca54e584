"""Auto fields as torch sees them. The pins that keep a role are the ones JAX reads."""

from typing import Any

import numpy as np
import torch

from leafwise._classes import Enum
from leafwise._core.fields import CHILD, Layout, Rule, current_role, has_layout, keep_role
from leafwise._core.leaves import MAX_DEPTH, Role, endless, is_container, is_data
from leafwise.torch._callbacks import Callbacks, dump_entry, load_entry
from leafwise.torch._containers import key_of, places, refilled
from leafwise.torch._statics import freeze, thaw
from leafwise.torch._torch_internals import NODES, get_pin, set_pin, show, untraced


class Mixed:
    """Stands in for `[tensor, "relu"]` between a flatten and an unflatten callback.

    Its context is the field's name, the container with `None` for each child, and the
    places of the children.
    """

    def __init__(self, children: Any, context: tuple[Any, ...]) -> None:
        self.children = list(children)
        self.context = context

    def __repr__(self) -> str:
        return repr(_from_child(self)[0])


def _flatten_mixed(mixed: Mixed) -> tuple[list[Any], Any]:
    return list(mixed.children), mixed.context


def _flatten_mixed_with_keys(mixed: Mixed) -> tuple[list[Any], Any]:
    # The keys are those of the real container, since export's guards name the children so.
    _, skeleton, shown = map(thaw, mixed.context)
    keys = [key_of(skeleton, place) for place in shown]
    return list(zip(keys, mixed.children, strict=True)), mixed.context


def _dump_mixed(context: Any) -> Any:
    where = context[0]
    container, shown = (dump_entry(entry, where) for entry in context[1:])
    return {"field": where, "container": container, "places": shown}


def _load_mixed(saved: Any) -> Any:
    where = saved["field"]
    return where, load_entry(saved["container"], where), load_entry(saved["places"], where)


MIXED = Callbacks(_flatten_mixed, Mixed, _flatten_mixed_with_keys, _dump_mixed, _load_mixed)


def rule_of(layout: Layout) -> Rule:
    """Give the function that decides the roles of the auto fields in `layout`."""
    chosen = layout.filter_spec
    if chosen is is_data:
        return role_of
    return lambda value: isinstance(value, torch.Tensor) or bool(chosen(value))


def role_of(value: Any, depth: int = 0) -> Role:
    """Decide which parts of `value` an auto field shows to torch.

    Tensors and torch's own nodes are data too. `None` is not: it would be a leaf, which
    `torch.func` refuses.
    """
    if isinstance(value, torch.Tensor):
        return True
    if value is None:
        return False
    if is_container(value):
        if depth > MAX_DEPTH:
            raise endless(f"A {type(value).__name__}")
        roles = tuple([role_of(value[place], depth + 1) for place in places(value)])
        if all(role is False for role in roles):
            return False
        return all(role is True for role in roles) or roles
    if type(value) in NODES:
        return type(value) is not torch.Size
    if torch.compiler.is_dynamo_compiling():
        return isinstance(value, np.ndarray) or _is_ours(type(value))
    return is_data(value)


@untraced
def _is_ours(cls: type) -> bool:
    return has_layout(cls) or issubclass(cls, Enum)


def split(owner: Any, name: str, value: Any, rule: Rule, where: str) -> tuple[Any, Any]:
    """Give a field's context entry and, if that is `CHILD`, the child."""
    if torch.compiler.is_dynamo_compiling():
        show(owner, value)
        pinned = get_pin(name)
        role = rule(value) if pinned is None else pinned
    else:
        role = current_role(owner, name, value, rule, where)
    if role is False:
        return freeze(value, where), None
    return CHILD, _to_child(value, role, where)


def join(owner: Any, name: str, entry: Any, child: Any, rule: Rule) -> Any:
    """Undo `split`: give the field's value, and make it keep its role."""
    value, role = _from_child(child) if entry is CHILD else (thaw(entry), False)
    if not torch.compiler.is_dynamo_compiling():
        keep_role(owner, name, value, role, rule)
    elif not isinstance(value, torch.Tensor):
        show(owner, value)
        set_pin(name, role)
    return value


def _to_child(value: Any, role: Role, where: str) -> Any:
    if isinstance(role, bool):
        return value
    shown = {
        place: _to_child(value[place], own, where)
        for place, own in zip(places(value), role, strict=True)
        if own is not False
    }
    skeleton = freeze(refilled(value, dict.fromkeys(shown)), where)
    return Mixed(list(shown.values()), (where, skeleton, freeze(tuple(shown), where)))


def _from_child(child: Any) -> tuple[Any, Role]:
    if type(child) is not Mixed:
        return child, True
    skeleton, shown = thaw(child.context[1]), thaw(child.context[2])
    items, roles = {}, {}
    for place, item in zip(shown, child.children, strict=True):
        items[place], roles[place] = _from_child(item)
    return refilled(skeleton, items), tuple([roles.get(p, False) for p in places(skeleton)])
