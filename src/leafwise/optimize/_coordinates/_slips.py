"""Tell of parameters that are probably not what the user meant."""

from typing import Any

import jax
import jax.numpy as jnp

from leafwise._core.fields import declared_fields
from leafwise._core.leaves import is_array, path_text
from leafwise._core.support import warn
from leafwise._core.traversal import Path, Steps, steps_of, walk
from leafwise._select import settings_of
from leafwise._text import brief
from leafwise._vectors import Plan
from leafwise.optimize._coordinates._embedding import Template
from leafwise.optimize._modes import refuse_tracers


def check_parameters(
    params: Any, template: Template, plan: Plan, selected: frozenset[Steps] | None
) -> None:
    """Refuse a tree with nothing to fit, and warn of likely slips."""
    refuse_tracers(jax.tree.leaves(template.leaves))
    for index in plan.free:
        if hasattr(leaf := template.leaves[index], "mask") and leaf.mask.any():
            raise TypeError(
                f"{template.name('params', index)} is a masked "
                "array, and a mask holds no entry fixed. Give each a start with .filled(value)."
            )
    if len(plan.free) < len(template.leaves) or not plan.buffer.size:
        _check_integers(template, plan, selected)
    inner_nodes = template.form.treedef.num_nodes - len(template.leaves)
    if len(plan.free) > 1 and (inner_nodes > 1 or template.form.classes):
        _check_nodes(params, plan, selected or frozenset())


def _check_integers(
    template: Template, plan: Plan, selected: frozenset[Steps] | None
) -> None:
    suspects, arrays = [], []
    settings = settings_of(template.form, selected)
    for leaf, (path, free, bounds) in zip(template.leaves, settings, strict=True):
        # An integer array is a counter, unless it is selected by name or has bounds.
        meant = bounds or steps_of(path) in (selected or ()) or not plan.buffer.size
        integers = is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer)
        if free and (type(leaf) is int or (integers and meant)):
            suspects.append(path_text(path) if path else "params")
            arrays.append(integers)
    advice = (
        f"{', '.join(suspects[:8])} {'are ints' if suspects[1:] else 'is an int'}"
        f"{' array' if arrays == [True] else ''}, and so not optimized. To fit one, make it "
        f"a float: write 1.0 for 1{', or call .astype(float)' if any(arrays) else ''}. To keep "
        "it fixed, declare it static() or array(trainable=False), or leave it out with free=."
    )
    if not plan.buffer.size:
        other = "Check free=, trainable=False, tie=, and that the class is a pytree."
        if template.form.treedef.num_nodes == 1 and template.leaves and not suspects:
            other += (
                f" params is {brief(template.leaves[0])}: give a dict, an array or a class."
            )
        raise ValueError(
            "There is nothing to optimize: no float or complex leaf is free. "
            + (advice if suspects else other)
        )
    if suspects:
        warn(advice)


def _check_nodes(params: Any, plan: Plan, selected: frozenset[Steps]) -> None:
    paths = [steps_of(plan.settings[index].path) for index in plan.free]
    fitted = {steps[:length] for steps in paths for length in range(len(steps) + 1)}
    seen: dict[int, tuple[Path, Any]] = {}
    told: set[Any] = set()
    for path, node, _, parts in walk(params):
        if not parts or (steps := steps_of(path)) not in fitted:
            continue
        cls = type(node)
        first = seen.setdefault(id(node), (path, node))[0]
        if first != path and not isinstance(node, tuple) and "twice" not in told:
            told.add("twice")
            warn(
                f"{path_text(first)} and {path_text(path)} are the same {cls.__name__}, but "
                "are fitted apart. To keep them equal, pass a tie= that copies one to the "
                "other. To fit them apart, give each its own instance."
            )
        if hasattr(cls, "__attrs_post_init__") or hasattr(cls, "__post_init__"):
            fields = [f for f in declared_fields(cls) if (*steps, f.name) in fitted]
            derived = [f for f in fields if not f.init and (*steps, f.name) not in selected]
            if derived and any(f.init for f in fields) and cls not in told:
                told.add(cls)
                name = path_text((*path, jax.tree_util.GetAttrKey(derived[0].name)))
                warn(
                    f"{name} has init=False, and is fitted as a parameter of its own: a fit "
                    "does not run __attrs_post_init__ again. If it is derived, make it a "
                    "property or compute it in tie=. To fit it, name it in free=."
                )
