"""Turn the entries and arrays of any source into a tree."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.tree_util as jtu
import numpy as np

from leafwise._core.traversal import steps_of
from leafwise._encoding import UnknownNameError
from leafwise._select import select_groups
from leafwise.checkpoint._entries import (
    ARRAYS,
    HOSTED,
    LEAVES,
    Entry,
    described,
    fits_jax,
    reading,
)
from leafwise.checkpoint._leaves import as_enum, checked, empty, finished, narrowed
from leafwise.checkpoint._matching import Rename, differences, is_below, origins
from leafwise.checkpoint._outline import (
    Outline,
    assembled,
    field_names,
    joined,
    packed,
    sharding_of,
)
from leafwise.tree import Enum, Packed, Partial, PyTreeProxy

Statics: TypeAlias = Literal["check", "saved", "like"]
_NARROWED = "int64", "int32"
_ADVICE = (
    "\nChange `like`, load some of its parts with only=, or give rename= new names for "
    "saved parts, or None to drop them."
)
_TIED = (
    " Of tied weights, torch's safetensors files keep one name. Add the other to the dict "
    "that load(path) gives, and pass that to from_dict."
)


class Source(NamedTuple):
    """A checkpoint that is open, or a dict of arrays."""

    title: str
    entries: dict[str, Entry]
    read: Callable[[dict[str, Any]], dict[str, Any]]
    """Gives the named arrays. It may use the sharding that comes with each name."""
    is_described: bool = True
    """False if another program wrote it, so that only shapes and dtypes are known."""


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
        if self.statics not in ("check", "saved", "like"):
            raise ValueError(
                f"statics= is 'check', 'saved' or 'like', not {self.statics!r}."
            )
        changes = self.only is not None or self.rename is not None or self.statics == "like"
        if self.like is None and changes:
            raise ValueError("only=, rename= and statics='like' need a tree as like=.")
        if callable(self.allow) or not all(
            hasattr(each, "__name__") for each in self.allow
        ):
            raise TypeError(
                f"allow= takes a list of functions and classes, not {self.allow!r}."
            )


def restore(source: Source, request: Request) -> Any:
    """Give the saved tree, or `like` with the saved values."""
    if request.like is not None:
        return _into_like(source, request)
    entries = dict(source.entries)
    with reading(source.title):
        leaves = _leaves(source, entries, {name: name for name in entries}, {})
        return (
            _rebuilt("", entries, leaves, request.allow) if source.is_described else leaves
        )


def _into_like(source: Source, request: Request) -> Any:
    origin = origins(source.entries, request.rename)
    like = Outline(request.like, () if source.is_described else origin)
    names: Collection[str] = like.values
    if request.only is not None:
        places = [
            p for group, _ in select_groups(request.like, request.only) for p in group
        ]
        if not places:
            raise ValueError("only= selects no part of `like`, so nothing would be loaded.")
        roots = {functools.reduce(joined, steps_of(place.path), "") for place in places}
        names = [name for name in names if is_below(name, roots)]
        origin = {name: old for name, old in origin.items() if is_below(name, roots)}
    if not source.is_described:
        names = [
            name for name in names if name not in like.nodes and name not in like.statics
        ]
    wanted = described(like, names)
    if source.is_described:
        saved = {name: source.entries[old] for name, old in origin.items()}
    else:
        # Orbax names the leaf of an enum, where leafwise names the enum.
        for name, entry in wanted.items():
            if entry.cls and joined(name, "value") in origin:
                origin[name] = origin.pop(joined(name, "value"))
        saved = {n: _as_wanted(source.entries[o], wanted.get(n)) for n, o in origin.items()}
    with reading(source.title):
        found = differences(saved, wanted, like.values, request.statics)
    if found:
        advice = _ADVICE
        if source.is_described:
            advice += (
                " For static values and classes, statics='saved' or 'like' picks a side."
            )
        elif wanted.keys() - saved.keys():
            advice += _TIED
        raise ValueError(
            "\n  ".join([f"{source.title} differs from `like`:", *found]) + advice
        )
    saved = {name: entry for name, entry in saved.items() if name in wanted}
    with reading(source.title):
        new = _leaves(source, saved, origin, like.values)
        for name, entry in saved.items():
            if wanted[name].kind == "python" and not source.is_described:
                new[name] = new[name].item()
            if entry.cls and entry.kind in LEAVES:
                new[name] = as_enum(type(like.values[name]), new[name], entry, name)
            elif request.statics == "saved" and entry.kind == "static":
                if entry.text != wanted[name].text:
                    new[name] = entry.value(request.allow)
    order = {name: n for n, name in enumerate(saved)} if source.is_described else {}
    return like.replaced(new, order)


def _as_wanted(entry: Entry, wanted: Entry | None) -> Entry:
    """Fill in from `like` what a bare array does not say of itself."""
    if wanted is None:
        return entry
    if wanted.kind == "key" and entry.dtype == "uint32":
        return wanted._replace(shape=entry.shape[:-1])
    if wanted.cls and np.dtype(entry.dtype).kind in "iu":
        entry = entry._replace(cls=wanted.cls)
    if "key" in (entry.kind, wanted.kind):
        return entry
    # torch counts in int64, which JAX lacks without x64. `narrowed` makes sure that it fits.
    if (entry.dtype, wanted.dtype) == _NARROWED and not fits_jax(entry):
        entry = entry._replace(dtype=wanted.dtype)
    kind = "scalar" if wanted.kind == "python" else wanted.kind
    return entry._replace(kind=kind if kind in HOSTED or fits_jax(entry) else "numpy")


def _leaves(
    source: Source,
    entries: Mapping[str, Entry],
    origin: Mapping[str, str],
    like: Mapping[str, Any],
) -> dict[str, Any]:
    """Read the arrays and numbers among `entries`, and place them as `like` says."""
    arrays = {name: entry for name, entry in entries.items() if entry.kind in ARRAYS}
    is_jax = functools.cache(fits_jax)
    shardings = {}
    for name, entry in arrays.items():
        sharding = sharding_of(like.get(name))
        is_host = entry.kind in HOSTED
        if is_jax(entry) and (sharding is not None or not is_host):
            shardings[name] = sharding
        elif not is_host:
            raise UnknownNameError(
                f"{name} is a JAX array of {entry.dtype}, which would be cut to 32 bits. "
                "First call jax.config.update('jax_enable_x64', True)."
            )
    # Orbax refuses empty arrays, so it holds only their entries.
    values = {name: empty(entry) for name, entry in arrays.items() if 0 in entry.shape}
    unread = [name for name in arrays if name not in values]
    read = source.read({origin[name]: shardings.get(name) for name in unread})
    for name in unread:
        array = read.pop(origin[name])
        if not source.is_described and (array.dtype, arrays[name].dtype) == _NARROWED:
            array = narrowed(array, name)
        values[name] = checked(array, arrays[name], name)
    values |= {name: np.asarray(values[name]) for name in arrays.keys() - shardings}
    # One call places thousands of small arrays twice as fast as a call for each.
    placed = jax.device_put([values[name] for name in shardings], list(shardings.values()))
    values.update(zip(shardings, placed, strict=True))
    numbers = {name: e.value() for name, e in entries.items() if e.kind == "python"}
    return numbers | {name: finished(values[name], e) for name, e in arrays.items()}


def _rebuilt(
    name: str, entries: dict[str, Entry], leaves: dict[str, Any], allow: Collection[Any]
) -> Any:
    # Each entry serves once, so that no file can describe a tree far larger than itself.
    entry = entries.pop(name)
    if entry.kind == "static":
        value = entry.value(allow)
    elif entry.kind == "node":
        steps, others = entry.value(allow)
        parts = {
            step: _rebuilt(joined(name, step), entries, leaves, allow) for step in steps
        }
        cls = entry.reader(allow).subclass(entry.cls, object)
        value = _node(cls, parts, dict.fromkeys(steps, True) | others, name)
    elif entry.cls:
        cls = entry.reader(allow).subclass(entry.cls, Enum)
        value = as_enum(cls, leaves[name], entry, name)
    else:
        value = leaves[name]
    return value if entry.packed < 0 else packed(value, entry.packed)


def _node(cls: type, parts: dict[Any, Any], roles: Mapping[Any, Any], name: str) -> Any:
    if cls is Partial:
        args, keywords, function = parts.values()
        return Partial(function, *args, **keywords)
    fields = field_names(cls)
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
