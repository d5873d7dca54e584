"""Refuse parameters that a fit would treat otherwise than the user means."""

import itertools
from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.fields import declared_fields
from leafwise._core.leaves import is_array, path_text
from leafwise._core.traversal import Path, Steps, steps_of, walk
from leafwise._select import Setting
from leafwise._text import brief
from leafwise.optimize._coordinates._embedding import Template


def check_leaves(
    template: Template,
    settings: Sequence[Setting],
    free: Sequence[int],
    selected: Container[Steps],
) -> None:
    """Refuse integers that were probably meant as floats, and a tree with nothing to fit."""
    is_empty, names = not any(np.size(template.leaves[index]) for index in free), []
    for leaf, setting in zip(template.leaves, settings, strict=True):
        if not setting.free or type(leaf) is float:
            continue
        name = path_text(setting.path) if setting.path else "params"
        if isinstance(leaf, np.ndarray) and np.any(getattr(leaf, "mask", False)):
            raise TypeError(
                f"{name} is a masked array, and a mask holds no entry fixed. Give each a "
                "start with .filled(value), and hold entries with free=."
            )
        # An integer array is a counter, unless it is selected by name or has bounds.
        is_integer = is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer)
        is_meant = is_empty or setting.bounds or steps_of(setting.path) in selected
        if type(leaf) is int or (is_integer and is_meant):
            names.append(name)
    if names:
        raise TypeError(
            f"{', '.join(names[:8])} {'are ints' if names[1:] else 'is an int'}, and only "
            "floats can be fitted. To fit one, write 1.0 for 1, or call .astype(float). To "
            "hold it, declare it static() or array(trainable=False), or leave it out with free=."
        )
    if is_empty:
        is_bare = template.form.treedef.num_nodes == 1 and template.leaves
        raise ValueError(
            "There is nothing to optimize: no float or complex leaf is free. Check free=, "
            "trainable=False, tie=, and that the class is a pytree."
            + (f" params is {brief(template.leaves[0])}." if is_bare else "")
        )


def check_nodes(params: Any, free: Sequence[Path], selected: Container[Steps]) -> None:
    """Refuse a node that occurs twice, and a derived field, among the `free` leaves."""
    fitted = {path[:n] for path in map(steps_of, free) for n in range(len(path) + 1)}
    seen: list[tuple[Path, Any]] = []
    for path, node, _, parts in walk(params):
        if not parts or (steps := steps_of(path)) not in fitted:
            continue
        cls = type(node)
        if not isinstance(node, tuple):  # Python shares equal tuples of its own accord.
            seen.append((path, node))
        if hasattr(cls, "__attrs_post_init__") or hasattr(cls, "__post_init__"):
            fields = [f for f in declared_fields(cls) if (*steps, f.name) in fitted]
            derived = [f for f in fields if not f.init and (*steps, f.name) not in selected]
            if derived and any(f.init for f in fields):
                name = path_text((*path, jax.tree_util.GetAttrKey(derived[0].name)))
                raise ValueError(
                    f"{name} has init=False, and a fit does not derive it again. Make it a "
                    "property, or compute it in tie=. To fit it on its own, name it in free=."
                )
    seen.sort(key=lambda each: id(each[1]))
    for (first, node), (second, other) in itertools.pairwise(seen):
        if node is other:
            raise ValueError(
                f"{path_text(first)} and {path_text(second)} are the same "
                f"{type(node).__name__}. To keep them equal, pass a tie= that copies one to "
                "the other. To fit them apart, give each its own instance."
            )
