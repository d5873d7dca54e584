"""Find out which leaves a `tie=` function overwrites."""

from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_enum, is_inexact, path_text
from leafwise._core.traversal import flatten
from leafwise._text import brief
from leafwise.optimize._coordinates._embedding import Template


def tied_leaves(tie: Any, template: Template, traces: bool) -> tuple[list[int], list[int]]:
    """Give the leaves that `tie` changes, and those of them whose old value it ignores.

    A leaf that is changed but also read, as in `w / w.sum()`, stays a parameter.
    """
    if not callable(tie):
        raise TypeError(f"tie= must be a function from tree to tree, got {brief(tie)}.")
    floats = [index for index, leaf in enumerate(template.leaves) if is_inexact(leaf)]

    def given(leaf: Any) -> Any:
        # The view is read-only, since a change in place would go unnoticed.
        return jax.device_put(leaf) if traces else np.broadcast_to(leaf, np.shape(leaf))[()]

    def after(leaves: dict[int, Any]) -> list[Any]:
        with jax.disable_jit():  # A jitted tie would give a copy of each leaf.
            return _checked(tie(template.tree(leaves, leaves.values())), template)

    starts = {index: given(np.array(template.leaves[index])) for index in floats}
    ends = after(starts)
    changed = [index for index in floats if ends[index] is not starts[index]]

    def is_ignored(index: int) -> bool:
        # NaN changes whatever is computed from it.
        others = after(starts | {index: given(np.full_like(starts[index], np.nan))})
        return all(np.array_equal(ends[i], others[i], equal_nan=True) for i in changed)

    return changed, list(filter(is_ignored, changed))


def _checked(tree: Any, template: Template) -> list[Any]:
    leaves, form = flatten(tree, is_enum)
    if form != template.form:
        raise TypeError(
            f"tie= must return a tree like the one it gets, {template.form.treedef}, but "
            f"returned {form.treedef}. Return a copy with new leaves, as leafwise.replace "
            "and tree.update make. Give each tied field a float to start with."
        )
    for index, (old, new) in enumerate(zip(template.leaves, leaves, strict=True)):
        if not is_inexact(old) and is_inexact(new):
            found, repair = brief(old), "Give it a float to start with."
        elif is_inexact(old) and np.shape(old) != np.shape(new):
            found, repair = f"of shape {np.shape(old)}", "Broadcast the new value to it."
        else:
            continue
        where = path_text(form.paths()[index])
        raise TypeError(f"tie= puts {brief(new)} at {where}, which is {found}. {repair}")
    return leaves
