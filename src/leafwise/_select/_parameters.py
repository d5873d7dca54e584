"""Which leaves are parameters, and within which bounds."""

from collections.abc import Collection
from typing import Any, NamedTuple

from leafwise._core.fields import Field, Layout, Mixed, layout_of
from leafwise._core.leaves import TreeDef, step_of
from leafwise._core.traversal import Form, Path, Steps, Wrapper
from leafwise._select._selector import data_steps


class Setting(NamedTuple):
    """What the fields above a leaf, and the user's selection, say about it."""

    path: Path
    free: bool
    bounds: tuple[tuple[Any, Any], ...]


def free_steps(tree: Any, free: Any, *, tell_ints: bool = False) -> frozenset[Steps] | None:
    """Resolve a `free=` argument. `None` stays `None`, which means the default."""
    return None if free is None else data_steps(tree, free, tell_ints=tell_ints)


def _layout_behind(cls: Any, aux: Any) -> Layout | None:
    """Give the layout of a node, or of the class that a proxy shows in its place."""
    if cls is Mixed:
        cls = aux[0].node_data()[0]
    elif issubclass(cls, Wrapper):
        cls = cls._self_class(aux)
    return layout_of(cls)


def settings_of(form: Form, selected: Collection[Steps] | None) -> list[Setting]:
    """Give the setting of each leaf.

    The innermost choice wins: selecting a place frees it even if it is marked
    `trainable=False`, but leaves the marked fields below it fixed.
    """
    paths = form.paths()
    settings: list[Setting] = []
    everything = selected is None or () in selected
    pending: list[tuple[TreeDef, int, Steps, bool, tuple[Any, ...]]] = [
        (form.treedef, 0, (), everything, ())
    ]
    while pending:
        node, first, steps, free, bounds = pending.pop()
        node_data = node.node_data()
        if node_data is None:
            settings.append(Setting(paths[first], free, bounds))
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
            is_free = is_free or (selected is not None and inner in selected)
            limits = (*bounds, field.bounds) if field and field.bounds else bounds
            below.append((child, first, inner, is_free, limits))
            first += child.num_leaves
        pending += reversed(below)
    return settings
