"""Selectors: the one way to point at parts of a tree.

A selector is a function such as `lambda m: (m.rate, m.layers[0])`, a search that `find`
makes, or a prefix tree of bools.
"""

import dataclasses
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from leafwise._core.fields import declared_fields
from leafwise._core.leaves import MAX_DEPTH, is_array, is_node, is_traced
from leafwise._core.traversal import flatten, refuse_endless, suggestion
from leafwise._select._function import selected_by
from leafwise._select._matching import is_type, matching
from leafwise._select._places import Place, refuse_overlap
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

    The search enters pytrees, static containers and frozen records. A mask and `free=` skip
    static matches, which have no leaves. If nothing matches, nothing is selected. Calling the
    selector lists what it selects. In the result of `jax.eval_shape`, each leaf counts as the
    array that it describes.

    A trace makes arrays of Python numbers and NumPy arrays. If that may change the answer,
    as for `find(float)` or `find(jax.Array)` on a traced `0.5`, the search is refused.
    """
    if not is_type(match) and (not callable(match) or typing.get_origin(match)):
        raise TypeError(
            f"find takes a class, a tuple of classes or a predicate, got {brief(match)}. "
            "Write it like find(Layer), or find(lambda part: part is jnp.tanh)."
        )
    _refuse_names(then, False)
    return Find(match, then)


@dataclasses.dataclass(frozen=True)
class Find:
    """The selector that [`find`][leafwise.tree.find] gives."""

    match: Any
    then: Any = dataclasses.field(hash=False)

    def __call__(self, tree: Any) -> list[Any]:
        """List the selected parts of `tree`."""
        return [place.value for place in select(tree, self)]

    def __reduce__(self) -> tuple[Any, ...]:
        return find, (self.match, self.then)


def select_groups(tree: Any, selector: Any, *, data_only: bool = False) -> list[Group]:
    """Give the selected places, in one group for each match of a `find`.

    `data_only` is for a use that needs leaves. It rules out statics, and allows a mask of entries.
    """
    flatten(tree)  # A cycle is refused even where the selector does not reach it.
    return list(_groups(Place(tree), selector, data_only))


def select(tree: Any, selector: Any, *, data_only: bool = False) -> list[Place]:
    """Give the selected places."""
    groups = select_groups(tree, selector, data_only=data_only)
    return [place for group, _ in groups for place in group]


def _groups(root: Place, selector: Any, data_only: bool) -> Iterator[Group]:
    _refuse_names(selector, isinstance(root.value, Mapping))
    if type(selector) is Find:
        for place in matching(selector.match, root):
            if not data_only or place.role is not False:
                then = True if selector.then is None else selector.then
                yield from _groups(place, then, data_only)
    elif is_function(selector):
        places, several = selected_by(selector, root)
        for place in places:
            if data_only and place.role is False:
                raise ValueError(
                    f"{place} is static, so it has no leaf to select. Leave it out, declare "
                    "it with array(), or give an auto() field an array."
                )
        yield places, several
    else:
        marked = _settings(root, selector, _is_bool, "bools", partial=False)
        yield [place for place, mask in marked if _is_marked(place, mask, data_only)], False


def _refuse_names(selector: Any, are_keys: bool) -> None:
    """Refuse `"rate"` or `["rate", "mass"]`, which other libraries take."""
    names = selector if type(selector) in (list, tuple, set) else [selector]
    if names and all(type(name) is str for name in names):
        parts = ", ".join(f"m[{name!r}]" if are_keys else f"m.{name}" for name in names)
        raise TypeError(
            f"A name is no selector, but got {brief(selector)}. Give a function that returns "
            f"the parts, such as `lambda m: {f'({parts})' if len(names) > 1 else parts}`."
        )


def is_function(selector: Any) -> bool:
    """Tell a selector function from a search and a prefix tree."""
    # A model may be callable, and so then is a prefix tree of its class.
    is_model = is_node(selector) and declared_fields(type(selector))
    return callable(selector) and not is_model and type(selector) is not Find


def _is_bool(value: Any) -> bool:
    return type(value) is bool or (is_array(value) and value.dtype == bool)


def _is_marked(place: Place, mask: Any, takes_entries: bool) -> bool:
    """Read a bool, which is for a whole part, or a mask, which goes to `place.entries`."""
    if is_traced(mask):
        raise TypeError(f"The mask for {place} is traced. Close over a NumPy array.")
    mask = np.array(mask)
    if mask.ndim and mask.shape != getattr(place.value, "shape", None):
        raise ValueError(
            f"The mask for {place} has the shape {mask.shape}, but the tree has "
            f"{brief(place.value)} there. Give one bool, or one for each entry."
        )
    if mask.any() and not mask.all():
        if not takes_entries:
            raise TypeError(f"Only free= takes single entries. Select all of {place}.")
        place.entries = mask
    return bool(mask.any())


def prefix_places(
    tree: Any, prefix: Any, is_setting: Callable[[Any], bool], of: str, *, partial: bool
) -> list[tuple[Place, Any]]:
    """Pair each setting in a prefix tree with the place in `tree` that it covers.

    A dict may stand for a class. The prefix's statics are ignored. With `partial`,
    it may leave parts out, and a dict's key may be a selector in place of a name.
    """
    found = list(_settings(Place(tree), prefix, is_setting, of, partial))
    refuse_overlap([place for place, _ in found])  # Selectors as keys may overlap.
    return found


def _settings(
    place: Place, prefix: Any, is_setting: Callable[[Any], bool], of: str, partial: bool
) -> Iterator[tuple[Place, Any]]:
    if is_setting(prefix):
        yield place, prefix
        return
    if prefix is None:
        return
    if len(place.path) > MAX_DEPTH:
        raise refuse_endless(prefix, place.path)
    if not is_node(prefix):
        raise TypeError(f"Expected a prefix tree of {of}, got {brief(prefix)} at {place}.")
    below = []
    if partial and type(prefix) is dict:
        own = place.value if isinstance(place.value, Mapping) else ()
        keys = [k for k in prefix if type(k) in (Find, types.FunctionType) and k not in own]
        for key in keys:
            groups = _groups(place, key, data_only=True)
            below += [(selected, prefix[key]) for group, _ in groups for selected in group]
        prefix = {key: prefix[key] for key in prefix if key not in keys}
    parts, given = place.parts(), Place(prefix, path=place.path).parts()
    if given and not is_node(place.value):
        raise TypeError(
            f"The tree has one leaf at {place}, but the prefix tree has {brief(prefix)}. "
            "A bound or a mask for single entries is a NumPy array."
        )
    for step, inner in given.items():
        if step not in parts:
            hint = suggestion(step, parts)
            raise ValueError(f"The prefix tree has {inner}, but the tree does not. {hint}")
        # A setting is static in an `auto()` field, and counts if the tree has data there.
        counts = inner.role is not False or is_setting(inner.value) or is_node(inner.value)
        is_named = type(prefix) is dict and is_setting(inner.value)
        if counts and (parts[step].role is not False or is_named):
            below.append((parts[step], inner.value))
    for step, part in () if partial else parts.items():
        if step not in given and part.role is not False:
            raise ValueError(
                f"The prefix tree lacks {part}. Give {of} for all parts, or build it with "
                "tree.mask and a selector."
            )
    for part, setting in below:
        yield from _settings(part, setting, is_setting, of, partial)
