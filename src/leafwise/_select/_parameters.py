"""Which leaves are parameters, and which values they may take."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from leafwise._core.fields import Field, FieldType, Mixed, layout_of
from leafwise._core.leaves import step_of
from leafwise._core.traversal import Form, Path, Steps, Wrapper
from leafwise._select._selector import is_function, select

Selection: TypeAlias = frozenset[tuple[Steps, tuple[tuple[int, ...], bytes] | None]]
"""A resolved `free=`, fit for a cache key: each place, and the shape and bytes of its mask."""

_UNMARKED = Field("", FieldType.DATA)


class Setting(NamedTuple):
    """What the fields above a leaf, and the user's selection, say about it."""

    path: Path
    free: bool
    bounds: tuple[tuple[Any, Any], ...]
    """The bounds of each field above the leaf, outermost first. All of them hold."""
    domain: Any = None
    """The domain of the innermost field that declares one."""
    entries: np.ndarray | None = None
    """If only some entries of a free leaf are free: a mask with the leaf's shape."""


def free_steps(tree: Any, free: Any) -> Selection | None:
    """Resolve a `free=` argument. `None` stays `None`, which means the default."""
    if free is None:
        return None
    places = select(tree, free, data_only=True)
    # A mask or a search may cover an int in passing, but a function asks for it.
    for place in places if is_function(free) else ():
        if type(place.value) is int:
            raise TypeError(
                f"free= selects {place}, but a Python int is no parameter. Write "
                f"{place.value}.0 for {place.value}, or leave it out."
            )
    return frozenset(
        (p.steps, None if p.entries is None else (p.entries.shape, p.entries.tobytes()))
        for p in places
    )


def _fields_behind(cls: Any, aux: Any) -> dict[Any, Field]:
    """Give the fields of a node, or of the class that a proxy shows in its place."""
    if cls is Mixed:
        cls = aux[0].node_data()[0]
    elif issubclass(cls, Wrapper):
        cls = cls._self_class(aux)
    layout = layout_of(cls)
    return {field.name: field for field in layout.fields} if layout else {}


def settings_of(form: Form, selected: Selection | None) -> list[Setting]:
    """Give the setting of each leaf.

    The innermost choice wins: selecting a place frees it even if it is marked
    `trainable=False`, but leaves the marked fields below it fixed.
    """
    paths = form.paths()
    chosen: dict[Steps, Any] = {(): None} if selected is None else dict(selected)
    settings: list[Setting] = []

    def visit(node: Any, steps: Steps, free: bool, bounds: Any, domain: Any) -> None:
        free = free or steps in chosen
        if (node_data := node.node_data()) is None:
            mask = chosen.get(steps)
            entries = np.frombuffer(mask[1], bool).reshape(mask[0]) if mask else None
            settings.append(Setting(paths[len(settings)], free, bounds, domain, entries))
            return
        fields = _fields_behind(*node_data)
        for child in (child for child in node.children() if child.num_leaves):
            # A treedef has no keys, so they come from the path of the child's first leaf.
            step = step_of(paths[len(settings)][len(steps)])
            field = fields.get(step, _UNMARKED)
            limits = (*bounds, field.bounds) if field.bounds else bounds
            own = domain if field.domain is None else field.domain
            visit(child, (*steps, step), free and field.trainable, limits, own)

    visit(form.treedef, (), False, (), None)
    return settings
