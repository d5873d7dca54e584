"""Find out which leaves a `tie=` function overwrites."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import is_enum, is_inexact, path_text
from leafwise._core.traversal import flatten
from leafwise._text import brief
from leafwise.optimize._coordinates._embedding import Template


def tied_leaves(
    tie: Callable[[Any], Any], template: Template
) -> tuple[list[int], list[int]]:
    """Give the leaves that `tie` changes, and those of them whose old value it ignores.

    A leaf that is changed but also read, as in `w / w.sum()`, stays a parameter.
    """
    if not callable(tie):
        raise TypeError(
            f"tie= must be a function from the tree to a tree, got {brief(tie)}."
        )
    floats = [index for index, leaf in enumerate(template.leaves) if is_inexact(leaf)]
    changed: list[int] = []

    def leaves_after(*new: Any) -> list[Any]:
        leaves = _checked(tie(template.tree(floats, new)), template)
        pairs = zip(floats, new, strict=True)
        changed[:] = [index for index, old in pairs if leaves[index] is not old]
        return [leaves[index] for index in changed]

    starts = [jnp.array(template.leaves[index]) for index in floats]
    jax.eval_shape(leaves_after, *starts)
    tied, computed = list(changed), []
    for index in tied:
        # NaN spreads to whatever is computed from it.
        marked = list(starts)
        marked[floats.index(index)] = jnp.full_like(starts[floats.index(index)], np.nan)
        after = flatten(tie(template.tree(floats, marked)), is_enum)[0][index]
        if not np.isnan(after).any():
            computed.append(index)
    return tied, computed


def _checked(tree: Any, template: Template) -> list[Any]:
    leaves, form = flatten(tree, is_enum)
    if form != template.form:
        raise TypeError(
            f"tie= must return a tree like the one it gets, {template.form.treedef}, but "
            f"returned {form.treedef}. Return a copy with new leaves, as leafwise.replace "
            "and tree.update make. Give each tied field a float to start with."
        )
    for index, (old, new) in enumerate(zip(template.leaves, leaves, strict=True)):
        if new is old or is_enum(old):
            continue
        if not is_inexact(old) and is_inexact(new):
            found, repair = brief(old), "Give it a float to start with."
        elif np.shape(old) != np.shape(new):
            found, repair = f"of shape {np.shape(old)}", "Broadcast the new value to it."
        else:
            continue
        where = path_text(form.paths()[index])
        raise TypeError(f"tie= puts {brief(new)} at {where}, which is {found}. {repair}")
    return leaves
