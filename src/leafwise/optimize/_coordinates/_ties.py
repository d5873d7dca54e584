"""Find out which leaves a `tie=` function overwrites."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from leafwise._core.leaves import is_enum, is_inexact, path_text
from leafwise._core.traversal import flatten
from leafwise._text import brief
from leafwise.optimize._coordinates._embedding import Template


def tied_leaves(
    tie: Callable[[Any], Any], template: Template, *, traces: bool
) -> tuple[list[int], list[int]]:
    """Give the leaves that `tie` changes, and those of them whose old value it ignores.

    A leaf that is changed but also read, as in `w / w.sum()`, stays a parameter.
    """
    if not callable(tie):
        raise TypeError(
            f"tie= must be a function from the tree to a tree, got {brief(tie)}."
        )
    floats = [index for index, leaf in enumerate(template.leaves) if is_inexact(leaf)]
    convert: Any = jax.device_put if traces else lambda array: array[()]

    def after(*new: Any) -> list[Any]:
        leaves = _checked(tie(template.tree(floats, new)), template)
        return [leaves[index] for index in floats]

    starts = [convert(np.array(template.leaves[index])) for index in floats]
    if traces:
        sources = _sources(jax.make_jaxpr(after)(*starts).jaxpr)
        changed = [n for n, source in enumerate(sources) if source != n]
    else:
        changed = [n for n, leaf in enumerate(after(*starts)) if leaf is not starts[n]]

    def is_read(n: int) -> bool:
        # NaN spreads to whatever is computed from it.
        marked = convert(np.full(starts[n].shape, np.nan, starts[n].dtype))
        return bool(np.isnan(after(*starts[:n], marked, *starts[n + 1 :])[n]).any())

    return [floats[n] for n in changed], [floats[n] for n in changed if not is_read(n)]


def _sources(jaxpr: Any) -> list[int | None]:
    """Tell which input each output is, if any, also where `jax.jit` hands one through."""
    sources: dict[Any, int | None] = {var: n for n, var in enumerate(jaxpr.invars)}

    def source(atom: Any) -> int | None:
        return None if isinstance(atom, core.Literal) else sources.get(atom)

    for eqn in jaxpr.eqns:
        if eqn.primitive is core.primitives.jit_p:
            for var, n in zip(
                eqn.outvars, _sources(eqn.params["jaxpr"].jaxpr), strict=True
            ):
                sources[var] = None if n is None else source(eqn.invars[n])
    return list(map(source, jaxpr.outvars))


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
