"""Selectors: the one way to point at parts of a tree.

A selector is a function such as `lambda m: (m.rate, m.layers[0])`, or a prefix tree of
bools. The function runs on a stand-in that records paths, so it never sees the values.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from leafwise._core import (
    MAX_DEPTH,
    Steps,
    declared_fields,
    is_node,
    path_text,
    refuse_endless,
    step_of,
    steps_of,
    suggestion,
)
from leafwise._select._recorder import Place, editable_parts, recorded_places
from leafwise._text import brief


def select(tree: Any, selector: Any) -> tuple[list[Place], bool]:
    """Give the selected places, and whether a function listed several of them."""
    if not _is_function(selector):
        chosen = prefix_places(tree, selector, _is_bool, "bools", partial=False)
        return [place for place, wanted in chosen if wanted], False
    return recorded_places(tree, selector)


def data_steps(tree: Any, selector: Any) -> frozenset[Steps]:
    """Give the selected places, for a use that needs their leaves."""
    places = select(tree, selector)[0]
    for place in places:
        if place.role is False and callable(selector):
            raise ValueError(
                f"{path_text(place.path)} is static, so it has no leaf to select. Leave it "
                "out, declare it with array(), or give an auto() field an array."
            )
    return frozenset(steps_of(place.path) for place in places)


def _is_bool(value: Any) -> bool:
    return isinstance(value, (bool, np.bool_))


def _is_function(selector: Any) -> bool:
    # A model may be callable, and so then is a prefix tree of its class.
    return callable(selector) and (
        not is_node(selector) or not declared_fields(type(selector))
    )


def prefix_places(
    tree: Any, prefix: Any, is_setting: Callable[[Any], bool], of: str, *, partial: bool
) -> list[tuple[Place, Any]]:
    """Pair each setting in a prefix tree with the place in `tree` that it covers.

    A dict may stand for a class. The prefix's statics are ignored. With `partial`,
    it may leave parts out.
    """
    found = []
    pending = [(Place((), tree, True), prefix)]
    while pending:
        place, setting = pending.pop()
        if is_setting(setting):
            found.append((place, setting))
            continue
        if setting is None:
            continue
        if len(place.path) > MAX_DEPTH:
            raise refuse_endless(tree, place.path)
        where = path_text(place.path)
        settings = editable_parts(setting, True) if is_node(setting) else None
        if settings is None:
            raise TypeError(
                f"Expected a prefix tree of {of}, got {brief(setting)} at {where}."
            )
        parts = {step_of(p.key): p for p in editable_parts(place.value, place.role) or ()}
        if settings and not is_node(place.value):
            raise TypeError(
                f"The tree has one leaf at {where}, but the prefix tree has {brief(setting)}. "
                f"It holds {of}, each for a whole leaf; a bound may be an array."
            )
        below = []
        for key, inner, role in settings:
            part = parts.pop(step_of(key), None)
            if part is None:
                raise ValueError(
                    f"The prefix tree has {path_text((*place.path, key))}, but the tree "
                    f"does not. {suggestion(step_of(key), _steps(place))}"
                )
            if part.role is not False or (type(setting) is dict and is_setting(inner)):
                if role is not False or is_setting(inner) or is_node(inner):
                    below.append(
                        (Place((*place.path, part.key), part.value, part.role), inner)
                    )
        lacking = [part for part in parts.values() if part.role is not False]
        if lacking and not partial:
            raise ValueError(
                f"The prefix tree lacks {path_text((*place.path, lacking[0].key))}. "
                "Give True or False for each part, or use a selector function."
            )
        pending += reversed(below)
    return found


def covering(settings: Mapping[Steps, Any], steps: Steps) -> Any:
    """Give the setting of a prefix tree that covers the leaf at `steps`, or `None`."""
    above = (steps[:length] for length in range(len(steps) + 1))
    return next((settings[root] for root in above if root in settings), None)


def _steps(place: Place) -> list[Hashable]:
    return [step_of(part.key) for part in editable_parts(place.value, place.role) or ()]
