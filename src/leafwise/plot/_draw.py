"""Lay out the three panels: the tree, its leaves and statics, and the vector."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from leafwise._core.leaves import dtype_name
from leafwise._text import counted
from leafwise.plot._canvas import INK, Canvas, fit
from leafwise.plot._fold import Row
from leafwise.plot._labels import Labels, contents, labels
from leafwise.plot._outline import Outline, totals

_FAINT, _RULE, _PANEL, _TRACK = "#646c7a", "#a9b0bc", "#f4f5f8", "#e0e3e9"
_COLORS = {  # The strong and the pale color of each kind of row.
    "in vector": ("#1d5fa8", "#d6e6f8"),
    "left out": ("#9a5200", "#fce5c4"),
    "static": ("#2a7040", "#d9efdd"),
    "empty": (_FAINT, _TRACK),
    "folded": ("#6b46a8", "#e6ddf6"),
}

# In characters.
_MARGIN, _GAP, _INDENT, _TRACK_WIDTH = 2, 12, 2, 30
_WIDTHS = {"key": 24, "type_name": 24, "path": 40, "value": 44}
# In rows.
_HEADING, _SUBHEADING, _FIRST_ROW = 1.1, 2.1, 3.6


class _Columns(NamedTuple):
    """Where each column starts, and each panel ends."""

    tree: int
    tree_end: int
    badge: int
    path: int
    value: int
    leaves_end: int
    place: int
    track: int
    end: int


def draw(tree: Outline, rows: list[Row]) -> Figure:
    """Draw the chosen rows of a tree."""
    texts = [_fitted(labels(row)) for row in rows]
    found = totals([tree.root])
    vector = "no common dtype"
    if tree.dtype is not None:
        vector = f"{dtype_name(tree.dtype)}[{tree.size}]"
    headings = [
        ("tree", counted(found.levels - 1, "level")),
        ("leaves and statics", contents(found)),
        ("flat vector", vector),
    ]
    notes = _notes(tree, rows, texts[0].type_name)
    at = _columns(rows, texts, headings)
    bottom = _FIRST_ROW + len(rows) - 0.2
    width = max(at.end + 1, at.tree + _widest(notes)) + _MARGIN
    canvas = Canvas(width, bottom + len(notes) * 0.9 + 1)

    panels = [(at.tree, at.tree_end), (at.badge, at.leaves_end), (at.place, at.end)]
    for (left, right), (heading, subheading) in zip(panels, headings, strict=True):
        canvas.box(left - 1, (bottom + 0.4) / 2, right - left + 2, bottom - 0.4, _PANEL)
        canvas.text(left, _HEADING, heading, weight="bold")
        canvas.text(left, _SUBHEADING, subheading, _FAINT)
        canvas.line([left, right], [_FIRST_ROW - 0.75] * 2, _RULE)
    _draw_arrows(canvas, at.tree_end, at.badge, "flatten")
    _draw_arrows(canvas, at.leaves_end, at.place, "ravel")
    if tree.size:
        canvas.text(at.track, _SUBHEADING, "0", _FAINT)
        canvas.text(at.end, _SUBHEADING, str(tree.size), _FAINT, ha="right")
    _draw_tree(canvas, at, rows, texts)
    for number, text in enumerate(texts):
        if text.badge:
            _draw_entry(canvas, at, _FIRST_ROW + number, text, tree.size)
    for number, note in enumerate(notes):
        canvas.text(at.tree, bottom + 0.9 * (number + 1), note, _FAINT)
    return canvas.figure


def _fitted(text: Labels) -> Labels:
    cut: Any = {name: fit(getattr(text, name), width) for name, width in _WIDTHS.items()}
    return text._replace(**cut)


def _notes(tree: Outline, rows: list[Row], name: str) -> list[str]:
    found = totals([tree.root])
    sources = []
    if tree.size:
        sources.append(f"the vector's {counted(tree.size, 'entry', 'entries')}")
    if found.left_out:
        sources.append(counted(found.left_out, "left-out leaf", "left-out leaves"))
    listed = f"{', '.join(sources)} and " if sources else ""
    notes = [f"The way back rebuilds the {name} from {listed}the treedef."]
    if folds := [row for row in rows if row.folded]:
        hidden = totals(place for row in folds for place in row.places)
        notes.append(f"Folded into {counted(len(folds), 'row')}: {contents(hidden)}.")
    if tree.abstract:
        notes.append("Tensors and shapes have the places they would have as JAX arrays.")
    if tree.dtype is None:
        notes.append("ravel refuses this tree, since its leaves share no dtype.")
    return notes


def _widest(texts: Iterable[str]) -> int:
    return max(map(len, texts), default=0)


def _tree_text(text: Labels) -> str:
    return f"{text.key} {text.type_name}".strip()


def _columns(rows: list[Row], texts: list[Labels], headings: list[Any]) -> _Columns:
    least = [_widest(heading) for heading in headings]
    tree = _MARGIN + 1
    lines = zip(rows, map(_tree_text, texts), strict=True)
    tree_end = tree + max(least[0], *(_INDENT * row.level + len(x) for row, x in lines))
    badge = tree_end + _GAP + 2
    path = badge + _widest(text.badge for text in texts) + 3
    value = path + _widest(text.path for text in texts) + 2
    leaves_end = max(value + _widest(text.value for text in texts), badge + least[1])
    place = leaves_end + _GAP + 2
    track = place + max(least[2], _widest(text.place for text in texts if text.spans)) + 2
    end = track + _TRACK_WIDTH
    return _Columns(tree, tree_end, badge, path, value, leaves_end, place, track, end)


def _draw_arrows(canvas: Canvas, left: float, right: float, verb: str) -> None:
    middle = (left + right) / 2
    canvas.text(middle, _HEADING - 0.3, verb, ha="center")
    canvas.arrow(left + 2, right - 2, _HEADING + 0.25, INK)
    canvas.arrow(right - 2, left + 2, _SUBHEADING - 0.25, INK)
    canvas.text(middle, _SUBHEADING + 0.3, f"un{verb}", ha="center")


def _draw_tree(canvas: Canvas, at: _Columns, rows: list[Row], texts: list[Labels]) -> None:
    above: dict[int, float] = {}
    for number, (row, text) in enumerate(zip(rows, texts, strict=True)):
        x, y = at.tree + _INDENT * row.level, _FIRST_ROW + number
        above[row.level] = y
        if row.level:
            stem = x - _INDENT + 0.5
            canvas.line([stem, stem, x - 0.3], [above[row.level - 1] + 0.4, y, y], _RULE)
        color = _COLORS["folded"][0] if row.folded else INK
        canvas.text(x, y, text.key, color)
        end = x + len(_tree_text(text))
        canvas.text(end - len(text.type_name), y, text.type_name, color, weight="bold")
        if text.badge:
            canvas.line([end + 1, at.badge - 0.5], [y, y], _TRACK)


def _draw_entry(canvas: Canvas, at: _Columns, y: float, text: Labels, size: int) -> None:
    strong, pale = _COLORS[text.kind]
    canvas.box(at.badge, y, at.path - at.badge - 1, 0.8, pale)
    canvas.text(at.badge + 1, y, text.badge, strong)
    canvas.text(at.path, y, text.path)
    canvas.text(at.value, y, text.value, strong)
    canvas.text(at.place, y, text.place, strong)
    if text.spans:
        canvas.line([at.value + len(text.value) + 1, at.place - 0.5], [y, y], _TRACK)
        canvas.box(at.track, y, _TRACK_WIDTH, 0.6, _TRACK)
        for start, stop in (span for span in text.spans if span[1] > span[0]):
            # To scale, but even one entry in millions stays visible.
            width = max(_TRACK_WIDTH * (stop - start) / size, 0.25)
            left = min(_TRACK_WIDTH * start / size, _TRACK_WIDTH - width)
            canvas.box(at.track + left, y, width, 0.6, strong)
