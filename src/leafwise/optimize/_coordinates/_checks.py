"""Refuse parameters that a fit would treat otherwise than the user means."""

from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.fields import declared_fields
from leafwise._core.leaves import is_array, path_text
from leafwise._core.traversal import Path, Steps, steps_of, walk
from leafwise.optimize._coordinates._embedding import Template


def check_leaves(template: Template, settings: Any, free: Any, selected: Any) -> None:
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
        raise ValueError(
            "There is nothing to optimize: no float or complex leaf is free. Check free=, "
            "trainable=False and tie=. For params, give a dict, an array or a pytree class."
        )


def check_nodes(params: Any, free: Sequence[Path], selected: Container[Steps]) -> None:
    """Refuse a node that occurs twice, and a derived field, among the `free` leaves."""
    fitted = {path[:n] for path in map(steps_of, free) for n in range(len(path) + 1)}
    seen: dict[int, tuple[Path, Any]] = {}  # It holds each node, so that no id comes twice.
    for path, node, _, parts in walk(params):
        if not parts or (steps := steps_of(path)) not in fitted:
            continue
        cls, first = type(node), seen.setdefault(id(node), (path, node))[0]
        # Python shares equal tuples of its own accord.
        if first != path and not isinstance(node, tuple):
            raise ValueError(
                f"{path_text(first)} and {path_text(path)} are the same {cls.__name__}. To keep "
                "them equal, pass a tie= that copies one. To fit them apart, make two instances."
            )
        if hasattr(cls, "__attrs_post_init__") or hasattr(cls, "__post_init__"):
            fields = [f for f in declared_fields(cls) if (*steps, f.name) in fitted]
            derived = [f for f in fields if not f.init and (*steps, f.name) not in selected]
            if derived and any(f.init for f in fields):
                name = path_text((*path, jax.tree_util.GetAttrKey(derived[0].name)))
                raise ValueError(
                    f"{name} has init=False, and a fit does not derive it again. Make it a "
                    "property, or compute it in tie=. To fit it on its own, name it in free=."
                )
