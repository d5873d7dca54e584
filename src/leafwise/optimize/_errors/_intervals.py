"""`FitResult.interval`: from a selector to the ends of each selected entry, and back."""

from collections.abc import Callable
from typing import Any

import numpy as np

from leafwise._core.leaves import path_text
from leafwise._core.support import warn
from leafwise._core.traversal import steps_of
from leafwise._select import select_groups
from leafwise.optimize._coordinates._embedding import Template
from leafwise.optimize._coordinates._space import Coordinates
from leafwise.optimize._errors._profile import Profile
from leafwise.optimize._modes import solver_modes


@solver_modes()
def intervals(
    fit: Any,
    space: Coordinates,
    profile_of: Callable[[tuple[int, ...]], Profile],
    errors: np.ndarray,
    selector: Any,
    level: float,
) -> tuple[Any, Any]:
    """Give the low and the high ends, each a part of the tree, or a tuple of the selected parts."""
    if not 0 < level < 1:
        raise ValueError(f"level is {level!r}. Give a probability, such as 0.95 for 95%.")
    if not np.ndim(fit.success) and not fit.success:
        raise ValueError(f"An interval needs a minimum, but the fit failed: {fit.message}")
    groups = select_groups(fit.params, selector)
    places = [place for group, _ in groups for place in group]
    chosen = [_leaves_below(place.path, space) for place in places]
    spans = [
        space.free.spans[i] for leaves in chosen for i in leaves if i in space.free.spans
    ]
    entries = sorted({entry for span in spans for entry in range(span.start, span.stop)})
    ends = np.full((2, *fit.x.shape), np.nan)
    remarks: dict[str, None] = {}
    for lane in np.ndindex(fit.x.shape[:-1]):
        if np.asarray(fit.success)[lane]:
            profile = profile_of(lane)
            for entry, (side, sign) in (
                (e, s) for e in entries for s in enumerate((-1, 1))
            ):
                ends[(side, *lane, entry)], remark = profile.end(
                    entry, sign, level, errors[(*lane, entry)]
                )
                if remark:
                    name, where = (
                        space.names[entry] or "the parameter",
                        f" in lane {lane[0]}" if lane else "",
                    )
                    remarks[
                        f"The {('low', 'high')[side]} end of {name}{where} {remark}."
                    ] = None
    if remarks:
        more = f" {len(remarks) - 6} more ends are like these." if len(remarks) > 6 else ""
        warn(" ".join(list(remarks)[:6]) + more)

    def shaped(vector: np.ndarray) -> Any:
        arrays = dict(zip(space.free.indices, space.free.arrays(vector), strict=True))
        parts = [
            _part(place.value, leaves, arrays, space)
            for place, leaves in zip(places, chosen, strict=True)
        ]
        return (
            parts[0]
            if len(groups) == len(parts) == 1 and not groups[0][1]
            else tuple(parts)
        )

    return shaped(ends[0]), shaped(ends[1])


def _leaves_below(path: Any, space: Coordinates) -> list[int]:
    steps = steps_of(path)
    below = [
        index
        for index, setting in enumerate(space.plan.settings)
        if steps_of(setting.path)[: len(steps)] == steps
    ]
    if not any(index in space.free.spans and index not in space.tied for index in below):
        repair = (
            "tie= changes it, and propagate gives its error"
            if set(below) & set(space.tied)
            else "select a free one"
        )
        raise ValueError(
            f"{path_text(path)} is not a free parameter, so it has no profile: {repair}."
        )
    return below


def _part(value: Any, leaves: list[int], arrays: dict[int, Any], space: Coordinates) -> Any:
    """Give a selected part with its ends. A held leaf keeps its value, and a tied one is NaN."""
    template = Template(value)
    new = {}
    for position, index in enumerate(leaves):
        leaf = template.leaves[position]
        if index in space.tied:
            new[position] = np.full(np.shape(leaf), np.nan)[()]
        elif index in arrays:
            new[position] = arrays[index][()]
    return template.tree(new, new.values())
