"""Match the names in a file with the places of `like`, and list what differs."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import is_enum
from leafwise._core.traversal import steps_of, suggestion
from leafwise._select import select_groups
from leafwise.checkpoint._entries import HOSTED, LEAVES, NARROWED, Entry, fits_jax
from leafwise.checkpoint._outline import ORDER, joined

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None] | None


def prefixes(name: str) -> Iterator[str]:
    """Give `name`, and then the names above it, down to the root's empty one."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def within(like: Any, only: Any, *tables: dict[str, Any]) -> list[dict[str, Any]]:
    """Keep the names in each table that lie at or under a part which `only` selects."""
    paths = [place.path for group, _ in select_groups(like, only) for place in group]
    if not paths:
        raise ValueError("only= selects no part of `like`, so nothing would be loaded.")
    roots = {functools.reduce(joined, steps_of(path), "") for path in paths}
    return [{n: t[n] for n in t if not roots.isdisjoint(prefixes(n))} for t in tables]


def ends(entries: Mapping[str, Entry]) -> set[str]:
    """Give the names of the entries that have no parts."""
    return {name for name, e in entries.items() if e.kind != "node" or e.shape == (0,)}


def origins(saved: Mapping[str, Entry], rename: Rename) -> dict[str, str]:
    """Give the name in the file for each new name."""
    if rename is None:
        return {name: name for name in saved}
    change = rename if callable(rename) else _by_prefix(rename, saved)
    new = {name: change(name) for name in ends(saved)}
    # A node above a renamed part has been rewritten, so its class is not compared.
    rewritten = {above for old in new if new[old] != old for above in prefixes(old)}
    found: dict[str, str] = {}
    for old in saved:
        name = new.get(old, None if old in rewritten else old)
        if name is not None and found.setdefault(name, old) != old:
            raise ValueError(
                f"rename= gives the name {name!r} to both {found[name]!r} and {old!r}. "
                "Map one of them to another name, or to None."
            )
    return found


def _by_prefix(rename: Mapping[str, Any], saved: Iterable[str]) -> Callable[[str], Any]:
    table = {old.strip("."): new for old, new in rename.items()}
    known = {prefix for name in saved for prefix in prefixes(name)}
    for old in table.keys() - known:
        hint = suggestion(old, sorted(known))
        raise ValueError(f"rename= has the old name {old!r}, which was not saved. {hint}")

    def change(name: str) -> str | None:
        old = next((prefix for prefix in prefixes(name) if prefix in table), None)
        if old is None:
            return name
        new, rest = table[old], name.removeprefix(old).removeprefix(".")
        return None if new is None else ".".join(filter(None, [new.strip("."), rest]))

    return change


def as_wanted(entry: Entry, wanted: Entry | None) -> Entry:
    """Fill in from `like` what a bare array does not say of itself."""
    if wanted is None:
        return entry
    if wanted.kind == "key" and entry.dtype == "uint32":
        return wanted._replace(shape=entry.shape[:-1])
    if "key" in (entry.kind, wanted.kind):
        return entry
    if np.dtype(entry.dtype).kind in "iu":  # Integers may be the values of an enum.
        entry = entry._replace(cls=wanted.cls)
    if (entry.dtype, wanted.dtype) == NARROWED and not fits_jax(entry):
        entry = entry._replace(
            dtype=wanted.dtype
        )  # Reading makes sure that the values fit.
    kind = "scalar" if wanted.kind == "python" else wanted.kind
    return entry._replace(kind=kind if kind in HOSTED or fits_jax(entry) else "numpy")


def differences(
    saved: dict[str, Entry], wanted: dict[str, Entry], like: dict[str, Any], statics: str
) -> list[str]:
    """List the places where the file and `like` disagree, with both values."""
    found = []
    own_ends = ends(saved) | ends(wanted)
    for name in {**wanted, **saved}:
        old, new = saved.get(name), wanted.get(name)
        where, kinds = name or "the root", {entry.kind for entry in (old, new) if entry}
        # Whoever wins, the order in a buffer must be the saved one.
        side = "check" if name.endswith(ORDER) else statics
        if side == "like" and kinds in ({"static"}, {"node"}):
            continue
        if old is None or new is None:
            agrees = name not in own_ends  # A node is told by its parts.
        elif kinds == {"static"}:
            agrees = side == "saved" or old.text == new.text
        elif kinds == {"node"}:
            agrees = old.cls == new.cls
            if agrees and old.text != new.text:
                found += _retyped_keys(where, old, new)
        else:
            same_class = old.cls == new.cls or (statics == "like" and old.cls and new.cls)
            agrees = bool(same_class) and kinds <= {*LEAVES} and _fits(old, new, like[name])
        if not agrees:
            found.append(f"{where}: saved {old or 'nothing'}, like has {new or 'nothing'}")
    return found


def _retyped_keys(name: str, old: Entry, new: Entry) -> list[str]:
    """List the keys that differ and yet give one name, such as `1` and `"1"`."""
    saved, wanted = ({str(k): k for k in json.loads(e.text)[1][1:]} for e in (old, new))
    return [
        f"{name}: saved the key {key!r}, like has {wanted[step]!r}"
        for step, key in saved.items()
        if wanted.get(step, key) != key
    ]


def _fits(old: Entry, new: Entry, leaf: Any) -> bool:
    """Tell whether a leaf of `like` stands for the saved one."""
    if old.shape != new.shape or (old.kind == "key") != (new.kind == "key"):
        return False
    if old.dtype == new.dtype or is_enum(leaf):
        return True
    if old.kind == "key":
        return False
    is_abstract = type(leaf) is jax.ShapeDtypeStruct
    # A counter starts as a Python number, and the first jitted step makes it an array.
    if new.kind == "python" or (is_abstract and new.kind == "weak" and not new.shape):
        return _number_kind(old.dtype) == _number_kind(new.dtype)
    # `eval_shape` narrows a NumPy double, which nevertheless comes back whole.
    is_host = old.kind in HOSTED
    return is_abstract and is_host and jax.dtypes.canonicalize_dtype(old.dtype) == new.dtype


def _number_kind(dtype: str) -> list[bool]:
    kinds = np.bool_, np.integer, np.floating, np.complexfloating
    return [jnp.issubdtype(np.dtype(dtype), kind) for kind in kinds]
