"""Choose the rows that stand for a tree of any size."""

from collections.abc import Iterator
from typing import NamedTuple

from leafwise.plot._outline import Place

_MAX_LEVELS = 12
_FEW = 12
"""Up to this many children are more likely fields than items, and are all worth a row."""
_ENDS = 3


class Row(NamedTuple):
    """One place, or a run of siblings."""

    places: list[Place]
    level: int
    folded: bool


def fold(root: Place, max_rows: int) -> list[Row]:
    """Open the tree level by level, and then widen it, for as long as rows are left."""
    shown: dict[Place, int] = {}
    spare = max_rows - 1

    def show(place: Place, count: int) -> bool:
        nonlocal spare
        total = len(place.children)
        # A fold of one child would take the row that the child needs.
        count = total if count >= total - 1 else count
        before = min(shown[place] + 1, total) if place in shown else 0
        cost = min(count + 1, total) - before
        if cost > spare:
            return False
        shown[place], spare = count, spare - cost
        return True

    def open_(place: Place) -> bool:
        few = len(place.children) <= _FEW
        return (few and show(place, _FEW)) or show(place, _ENDS)

    while True:
        rows = list(_rows(root, 0, shown))
        closed = [
            row.places[0]
            for row in sorted(rows, key=lambda row: row.level)
            if row.folded and len(row.places) == 1 and row.level < _MAX_LEVELS
        ]
        if sum(map(open_, closed)):
            continue
        narrow = [place for place, count in shown.items() if count < len(place.children)]
        if closed or not sum(show(place, shown[place] + 1) for place in narrow):
            return rows


def _rows(place: Place, level: int, shown: dict[Place, int]) -> Iterator[Row]:
    children = place.children
    yield Row([place], level, bool(children) and place not in shown)
    if place not in shown:
        return
    head = len(children) if shown[place] == len(children) else shown[place] - 1
    for child in children[:head]:
        yield from _rows(child, level + 1, shown)
    if head < len(children):
        yield Row(children[head:-1], level + 1, True)
        yield from _rows(children[-1], level + 1, shown)
