"""Selectors: the one way to point at parts of a tree.

A selector is a function such as `lambda m: (m.rate, m.layers[0])`, a search that `find`
makes, or a prefix tree of bools.
"""

import dataclasses
import types
import typing
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from leafwise._core.fields import declared_fields
from leafwise._core.leaves import (
    MAX_DEPTH,
    is_array,
    is_node,
    is_traced,
    path_text,
    step_of,
)
from leafwise._core.statics import freeze
from leafwise._core.support import warn
from leafwise._core.traversal import Steps, flatten, refuse_endless, steps_of, suggestion
from leafwise._select._picks import picked_places
from leafwise._select._places import Place, editable_parts, search
from leafwise._text import brief

Group = tuple[list[Place], bool]
"""The places that one run of a selector gave, and whether a function listed them."""


def find(match: Any, then: Any = None) -> "Find":
    """Make a selector for the outermost parts that match a type or a predicate.

    ```python
    import leafwise as lw
    from leafwise import tree

    @lw.frozen
    class Dropout:
        inference: bool = lw.static(default=False)

    model = {"encoder": [1.0, Dropout()], "head": Dropout()}
    model = tree.update(model, tree.find(Dropout, lambda d: d.inference), True)
    assert model["encoder"][1].inference and model["head"].inference
    ```

    `match` is what `isinstance` takes, or a function that tells whether a value matches.
    It sees every part, from the root down and the static ones too, but none inside a
    match. `then` is a selector that picks within each match.
    """
    if not _is_type(match) and (not callable(match) or typing.get_origin(match)):
        raise TypeError(
            f"find takes a class, a tuple of classes or a predicate, got {brief(match)}. "
            "Write it like find(Layer), or find(lambda part: part is jnp.tanh)."
        )
    if then is not None and not (callable(then) or is_node(then) or _is_bool(then)):
        raise TypeError(
            f"find takes a selector as `then`, got {brief(then)}. "
            "Write it like find(Layer, lambda layer: layer.weight)."
        )
    return Find(match, then)


@dataclasses.dataclass(frozen=True, eq=False)
class Find:
    """The selector that [`find`][leafwise.tree.find] gives."""

    match: Any
    then: Any

    def __call__(self, tree: Any) -> list[Any]:
        """List the selected parts of `tree`."""
        return [place.value for place in select(tree, self)]

    def __eq__(self, other: object) -> bool:
        return type(other) is Find and freeze(vars(self)) == freeze(vars(other))

    def __hash__(self) -> int:
        return hash(freeze(self.match))

    def __reduce__(self) -> tuple[Any, ...]:
        return find, (self.match, self.then)

    def __repr__(self) -> str:
        return f"find({brief(self.match)}, {brief(self.then)})"

    def matches(self, root: Place) -> Iterator[Place]:
        """Yield the outermost places that match."""
        test = self._is_instance if _is_type(self.match) else self._holds
        return (place for place, matched in search(root, test) if matched)

    def _is_instance(self, place: Place) -> bool:
        return isinstance(place.value, self.match)

    def _holds(self, place: Place) -> bool:
        try:
            return bool(self.match(place.value))
        except Exception as error:
            raise TypeError(
                f"The predicate of find failed on the {type(place.value).__name__} at "
                f"{path_text(place.path)}: {error}\nIt sees every part of the tree, so test "
                "the type first. Under jit it can read an array's shape, but not its values."
            ) from error


def _is_type(match: Any) -> bool:
    if typing.get_origin(match) in (typing.Union, types.UnionType):
        match = typing.get_args(match)
    return all(map(_is_type, match)) if type(match) is tuple else isinstance(match, type)


def select_groups(tree: Any, selector: Any) -> list[Group]:
    """Give the selected places, in one group for each match of a `find`."""
    flatten(tree)  # A cycle is refused even where the selector does not reach it.
    return list(_groups(Place((), tree, True), selector, data_only=False))


def select(tree: Any, selector: Any) -> list[Place]:
    """Give the selected places."""
    return [place for group, _ in select_groups(tree, selector) for place in group]


def data_steps(
    tree: Any, selector: Any, *, tell_ints: bool = False
) -> dict[Steps, np.ndarray | None]:
    """Give the selected places, for a use that needs their leaves.

    With `tell_ints`, warn of a Python int that a function selects. A mask or a search may
    cover one in passing.
    """
    flatten(tree)
    groups = _groups(Place((), tree, True), selector, data_only=True)
    places = [place for group, _ in groups for place in group]
    ints = [place for place in places if type(place.value) is int] if tell_ints else []
    if ints and type(selector) is not Find and _is_function(selector):
        warn(
            f"free= selects {path_text(ints[0].path)}, but a Python int is no parameter, so "
            f"it stays fixed. Write {ints[0].value}.0 for {ints[0].value}, or leave it out."
        )
    return {steps_of(place.path): place.entries for place in places}


def _groups(root: Place, selector: Any, *, data_only: bool) -> Iterator[Group]:
    if type(selector) is Find:
        for place in selector.matches(root):
            if data_only and place.role is False:
                continue
            if selector.then is None:
                yield [place], False
            else:
                yield from _groups(place, selector.then, data_only=data_only)
    elif _is_function(selector):
        places, several = picked_places(root, selector)
        for place in places:
            if data_only and place.role is False:
                raise ValueError(
                    f"{path_text(place.path)} is static, so it has no leaf to select. Leave "
                    "it out, declare it with array(), or give an auto() field an array."
                )
        yield places, several
    else:
        marked = _prefix_places(root, selector, _is_bool, "bools", partial=False)
        masks = [(place, _checked_mask(place, mask)) for place, mask in marked]
        for place, mask in masks:
            if mask.any() and not mask.all():
                if not data_only:
                    raise TypeError(
                        f"The selector marks single entries of {path_text(place.path)}, as "
                        "only free= may. Select the whole leaf, and use tree.apply."
                    )
                place.entries = mask
        yield [place for place, mask in masks if mask.any()], False


def _is_bool(value: Any) -> bool:
    return type(value) is bool or (is_array(value) and value.dtype == bool)


def _checked_mask(place: Place, mask: Any) -> np.ndarray:
    """Check a bool, which is for a whole part, or a mask, which is for a leaf's entries."""
    if is_traced(mask):
        raise TypeError(
            f"The bools for {path_text(place.path)} are traced, but a selection must be "
            "known while tracing. Close over Python bools or a NumPy array."
        )
    if np.ndim(mask) and mask.shape != getattr(place.value, "shape", None):
        raise ValueError(
            f"The mask for {path_text(place.path)} has the shape {mask.shape}, but the tree "
            f"has {brief(place.value)} there. Give one bool, or one for each entry."
        )
    return np.asarray(mask)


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
    it may leave parts out, and a dict's key may be a selector in place of a name.
    """
    found = _prefix_places(Place((), tree, True), prefix, is_setting, of, partial=partial)
    # Only selectors can reach one leaf twice.
    covered: dict[Steps, Place] = {}
    for place, _ in sorted(found, key=lambda pair: len(pair[0].path)):
        steps = steps_of(place.path)
        if other := covering(covered, steps):
            raise ValueError(
                f"The {of} cover {path_text(place.path)} twice, once through "
                f"{path_text(other.path)}. Select each part once."
            )
        covered[steps] = place
    return found


def _prefix_places(
    root: Place, prefix: Any, is_setting: Callable[[Any], bool], of: str, *, partial: bool
) -> list[tuple[Place, Any]]:
    found = []
    pending = [(root, prefix)]
    while pending:
        place, setting = pending.pop()
        if is_setting(setting):
            found.append((place, setting))
            continue
        if setting is None:
            continue
        if len(place.path) > MAX_DEPTH:
            raise refuse_endless(root.value, place.path)
        if partial and type(setting) is dict:
            selectors = [key for key in setting if _is_selector_key(key, place.value)]
            for key in reversed(selectors):
                for group, _ in _groups(place, key, data_only=True):
                    pending += [(selected, setting[key]) for selected in group]
            setting = {key: setting[key] for key in setting if key not in selectors}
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
                "For single entries of a leaf, give a NumPy array."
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
                    below.append((place.below(part), inner))
        lacking = [part for part in parts.values() if part.role is not False]
        if lacking and not partial:
            raise ValueError(
                f"The prefix tree lacks {path_text((*place.path, lacking[0].key))}. "
                f"Give {of} for all parts, or build it with tree.mask and a selector."
            )
        pending += reversed(below)
    return found


def _is_selector_key(key: Any, value: Any) -> bool:
    if type(key) not in (Find, types.FunctionType):
        return False
    return not (isinstance(value, Mapping) and key in value)


def covering(settings: Mapping[Steps, Any], steps: Steps) -> Any:
    """Give the setting of a prefix tree that covers the leaf at `steps`, or `None`."""
    above = (steps[:length] for length in range(len(steps) + 1))
    return next((settings[root] for root in above if root in settings), None)


def _steps(place: Place) -> list[Hashable]:
    return [step_of(part.key) for part in editable_parts(place.value, place.role) or ()]
