"""Turn the entries and arrays of any source into a tree."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeAlias

import jax.tree_util as jtu

from leafwise._encoding import UnknownNameError
from leafwise.checkpoint._entries import LEAVES, Entry, Source, described, reading
from leafwise.checkpoint._leaves import as_enum, read_leaves
from leafwise.checkpoint._matching import Rename, as_wanted, differences, origins, within
from leafwise.checkpoint._outline import Outline, assembled, joined, node_fields, packed
from leafwise.tree import Enum, Packed, Partial, PyTreeProxy

Statics: TypeAlias = Literal["check", "saved", "like"]
_TIED = (
    "Of tied weights, torch's safetensors files keep one name. Add the other to the dict "
    "that load(path) gives, and pass that to from_dict."
)


@dataclasses.dataclass
class Request:
    """The arguments of `load`."""

    like: Any = None
    _: dataclasses.KW_ONLY
    only: Any = None
    rename: Rename = None
    statics: Statics = "check"
    allow: Collection[Any] = ()

    def __post_init__(self) -> None:
        if (statics := self.statics) not in ("check", "saved", "like"):
            raise ValueError(f"statics= is 'check', 'saved' or 'like', not {statics!r}.")
        changes = self.only is not None or self.rename is not None or statics == "like"
        if self.like is None and changes:
            raise ValueError("only=, rename= and statics='like' need a tree as like=.")
        if callable(allow := self.allow) or not all(hasattr(f, "__name__") for f in allow):
            raise TypeError(f"allow= takes a list of functions and classes, not {allow!r}.")


def restore(source: Source, request: Request) -> Any:
    """Give the saved tree, or `like` with the saved values."""
    if request.like is not None:
        return _into_like(source, request)
    entries = dict(source.entries)
    with reading(source.title):
        leaves = read_leaves(source, entries, origins(entries, None), {})
        if not source.is_described:
            return leaves
        return _rebuilt("", entries, leaves, request.allow)


def _into_like(source: Source, request: Request) -> Any:
    origin = origins(source.entries, request.rename)
    is_foreign = not source.is_described
    like = Outline(request.like, origin if is_foreign else ())
    names = like.leaves if is_foreign else like.values
    if request.only is not None:
        names, origin = within(request.like, request.only, names, origin)
    wanted = described(like, names)
    # Orbax names the leaf of an enum, where leafwise names the enum.
    for name, entry in wanted.items():
        if is_foreign and entry.cls and joined(name, "value") in origin:
            origin[name] = origin.pop(joined(name, "value"))
    saved = {name: source.entries[old] for name, old in origin.items()}
    if is_foreign:
        saved = {name: as_wanted(entry, wanted.get(name)) for name, entry in saved.items()}
    with reading(source.title):
        found = differences(saved, wanted, like.values, request.statics)
    if found:
        hint = "For static values and classes, statics='saved' or 'like' picks a side."
        if is_foreign:
            hint = _TIED if wanted.keys() - saved.keys() else ""
        listed = "\n  ".join([f"{source.title} differs from `like`:", *found])
        raise ValueError(
            f"{listed}\nChange `like`, load some of its parts with only=, or give rename= "
            f"new names for saved parts, or None to drop them. {hint}".rstrip()
        )
    saved = {name: entry for name, entry in saved.items() if name in wanted}
    with reading(source.title):
        new = read_leaves(source, saved, origin, like.values)
        for name, entry in saved.items():
            if is_foreign and wanted[name].kind == "python":
                new[name] = new[name].item()
            if entry.cls and entry.kind in LEAVES:
                new[name] = as_enum(type(like.values[name]), new[name], entry, name)
            elif request.statics == "saved" and entry.kind == "static":
                # An equal value of `like` stays, and so needs no place in `allow`.
                if entry.text != wanted[name].text:
                    new[name] = entry.value(request.allow)
    return like.replaced(new, {} if is_foreign else {n: i for i, n in enumerate(saved)})


def _rebuilt(
    name: str, entries: dict[str, Entry], leaves: dict[str, Any], allow: Collection[Any]
) -> Any:
    # Each entry serves once, so that no file can describe a tree far larger than itself.
    entry = entries.pop(name)
    if entry.kind == "static":
        value = entry.value(allow)
    elif entry.kind == "node":
        steps, others = entry.value(allow)
        parts = {s: _rebuilt(joined(name, s), entries, leaves, allow) for s in steps}
        roles = dict.fromkeys(steps, True) | others
        value = _node(entry.subclass(object, allow), parts, roles, name)
    elif entry.cls:
        value = as_enum(entry.subclass(Enum, allow), leaves[name], entry, name)
    else:
        value = leaves[name]
    return value if entry.packed < 0 else packed(value, entry.packed)


def _node(cls: type, parts: dict[Any, Any], roles: Mapping[Any, Any], name: str) -> Any:
    if cls is Partial:
        args, keywords, function = parts.values()
        return Partial(function, *args, **keywords)
    fields = node_fields(cls)
    if not jtu.is_tree_node(cls) or issubclass(cls, (Packed, PyTreeProxy)):
        cause = "which can't be rebuilt from its name"
    elif fields is not None and set(fields) != parts.keys():
        cause = f"with the fields {list(parts)}, but here it has {list(fields)}"
    else:
        return assembled(cls, parts, roles)
    raise UnknownNameError(
        f"{name or 'The root'} is a {cls.__name__}, {cause}. Pass like=, with only= or "
        "rename= for the parts that have changed."
    )
