"""Which leaves are parameters, and which values they may take."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from leafwise._core.fields import Field, Layout, Mixed, layout_of
from leafwise._core.leaves import step_of
from leafwise._core.traversal import Form, Path, Steps, Wrapper
from leafwise._select._selector import data_steps

Selection: TypeAlias = frozenset[tuple[Steps, tuple[tuple[int, ...], bytes] | None]]
"""A resolved `free=`, fit for a cache key: each place, and the shape and bytes of its mask."""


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


def free_steps(tree: Any, free: Any, *, tell_ints: bool = False) -> Selection | None:
    """Resolve a `free=` argument. `None` stays `None`, which means the default."""
    if free is None:
        return None
    return frozenset(
        (steps, None if entries is None else (entries.shape, entries.tobytes()))
        for steps, entries in data_steps(tree, free, tell_ints=tell_ints).items()
    )


def _layout_behind(cls: Any, aux: Any) -> Layout | None:
    """Give the layout of a node, or of the class that a proxy shows in its place."""
    if cls is Mixed:
        cls = aux[0].node_data()[0]
    elif issubclass(cls, Wrapper):
        cls = cls._self_class(aux)
    return layout_of(cls)


def settings_of(form: Form, selected: Selection | None) -> list[Setting]:
    """Give the setting of each leaf.

    The innermost choice wins: selecting a place frees it even if it is marked
    `trainable=False`, but leaves the marked fields below it fixed.
    """
    paths = form.paths()
    chosen = {(): None} if selected is None else dict(selected)
    settings: list[Setting] = []
    pending: list[tuple[Any, ...]] = [(form.treedef, 0, (), False, (), None)]
    while pending:
        node, first, steps, free, bounds, domain = pending.pop()
        free = free or steps in chosen
        node_data = node.node_data()
        if node_data is None:
            mask = chosen.get(steps)
            entries = np.frombuffer(mask[1], bool).reshape(mask[0]) if mask else None
            settings.append(Setting(paths[first], free, bounds, domain, entries))
            continue
        layout = _layout_behind(*node_data)
        fields: dict[Any, Field] = {f.name: f for f in layout.fields} if layout else {}
        below = []
        for child in node.children():
            if not child.num_leaves:
                continue
            inner = (*steps, step_of(paths[first][len(steps)]))
            field = fields.get(inner[-1])
            is_free = free and (field is None or field.trainable)
            limits = (*bounds, field.bounds) if field and field.bounds else bounds
            own = getattr(field, "domain", None)
            below.append(
                (child, first, inner, is_free, limits, domain if own is None else own)
            )
            first += child.num_leaves
        pending += reversed(below)
    return settings
