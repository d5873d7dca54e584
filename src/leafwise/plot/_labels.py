"""The words in a row of the picture."""

import contextlib
from typing import Any, NamedTuple

from leafwise._core.leaves import describe, is_array, is_node, is_shaped, path_text
from leafwise._text import brief, counted
from leafwise.plot._fold import Row
from leafwise.plot._outline import Place, Span, Totals, totals


class Labels(NamedTuple):
    """A row, from left to right."""

    key: str
    type_name: str
    kind: str = "node"
    badge: str = ""
    path: str = ""
    value: str = ""
    place: str = ""
    spans: tuple[Span, ...] = ()


def labels(row: Row) -> Labels:
    """Spell a row."""
    first, last = row.places[0], row.places[-1]
    if row.folded:
        return _fold_labels(row, first, last)
    key, path = _key(first), path_text(first.path)
    if first.kind == "node":
        return Labels(key, first.type_name)
    root = "array" if is_array(first.value) else first.type_name
    name = "" if first.path or first.is_aux else root
    badge = first.kind if first.index is None else f"leaf {first.index:,}"
    spans = (first.span,) if first.span else ()
    place = {"left out": f"left out: {first.reason}", "static": "in the treedef"}
    text = _spans_text(spans) or place.get(first.kind, "")
    return Labels(key, name, first.kind, badge, path, _value_text(first.value), text, spans)


def contents(found: Totals) -> str:
    """Count leaves and statics in words."""
    statics = f", {counted(found.statics, 'static')}" if found.statics else ""
    return counted(found.leaves, "leaf", "leaves") + statics


def _fold_labels(row: Row, first: Place, last: Place) -> Labels:
    found = totals(row.places)
    if first is last:
        key, name = _key(first), first.type_name
        path = f"{path_text(first.path)} …"
        levels = f" in {found.levels - 1:,} levels" if found.levels > 2 else ""
        value = contents(found) + levels
    else:
        key, name = f"… {len(row.places):,} more", ""
        path, value = f"{path_text(first.path)} … {_key(last)}", contents(found)
    left_out = f"{found.left_out:,} left out" if found.left_out else ""
    place = ", ".join(filter(None, [_spans_text(tuple(found.spans)), left_out]))
    return Labels(key, name, "folded", "folded", path, value, place, tuple(found.spans))


def _key(place: Place) -> str:
    if place.is_aux:
        return "(aux data)"
    return path_text(place.path[-1:]) if place.path else ""


def _spans_text(spans: tuple[Span, ...]) -> str:
    if len(spans) > 1:
        return f"{len(spans):,} stretches"
    return "".join(f"[{start}:{stop}]" for start, stop in spans)


def _value_text(value: Any) -> str:
    with contextlib.suppress(Exception):  # A broken `repr` is no reason to draw nothing.
        if is_shaped(value) and not is_node(value):
            return f"{type(value).__name__} " * (not is_array(value)) + describe(value)
        if (text := brief(value, 1000)) != object.__repr__(value):
            return text
    return f"<{type(value).__name__}>"
