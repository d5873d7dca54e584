"""`FitResult.interval`: from a selector to the ends of each selected entry, and back."""

import itertools
from typing import Any

import numpy as np

from leafwise._core.support import warn
from leafwise._core.traversal import steps_of
from leafwise._select import select_groups
from leafwise.optimize._coordinates import Template
from leafwise.optimize._errors._profile import NotLeastError, Profile
from leafwise.optimize._modes import solver_modes

_LISTED_REMARKS = 6
_SIDES = "low", "high"


@solver_modes()
def intervals(fit: Any, spread: Any, params: Any, selector: Any, level: float) -> Any:
    """Give the low and the high ends, each a part of the tree, or a tuple of the selected parts."""
    space, success = fit.coordinates, np.asarray(fit.fields.success)
    if not 0 < level < 1:
        raise ValueError(f"level is {level!r}. Give a probability, such as 0.95 for 95%.")
    if not success.ndim and not success:
        raise ValueError(f"There is no interval, as the fit failed: {fit.fields.message}")
    # A mask of entries has the shape of a leaf in one fit.
    one = space.tree(fit.values[0]) if success.ndim else params
    groups = select_groups(one, selector, data_only=True)
    wanted, parts, spans = np.zeros(len(spread.names), bool), [], space.varying.spans
    for place in (place for group, _ in groups for place in group):
        paths = (steps_of(path)[: len(place.steps)] for path in space.paths)
        below = [index for index, steps in enumerate(paths) if steps == place.steps]
        if spans.keys().isdisjoint(below):
            raise ValueError(f"{place} is not a free parameter, so it has no interval.")
        marks = np.ravel(True if place.entries is None else place.entries)
        for own in (wanted[spans[index]] for index in below if index in spans):
            own |= np.repeat(marks, own.size // marks.size)
        parts.append((Template(place.value), below))
    is_one = len(groups) == len(parts) == 1 and not groups[0][1]

    def shaped(values: np.ndarray) -> Any:
        """Give the selected parts with these ends. A held leaf keeps its value."""
        leaves = dict(enumerate(Template(params).leaves))
        leaves |= zip(spans, (a[()] for a in space.varying.arrays(values)), strict=True)
        trees = [part.tree(range(len(own)), map(leaves.get, own)) for part, own in parts]
        return trees[0] if is_one else tuple(trees)

    return tuple(map(shaped, _ends(fit, spread, np.flatnonzero(wanted).tolist(), level)))


def _ends(fit: Any, spread: Any, entries: list[int], level: float) -> np.ndarray:
    """Give the low and the high ends of all values, with NaN for those that are not wanted."""
    errors, scales = spread.errors(), fit.scale
    if spread.slopes is not None:
        scales = np.vecdot(np.abs(spread.slopes), scales[..., None, :])
    ends, remarks = np.full((2, *errors.shape), np.nan), []
    lane: Any
    for lane in map(tuple, np.argwhere(fit.fields.success).tolist()):
        profile = Profile(fit, spread, lane, level)
        where = f" in lane {lane[0]}" if lane else ""
        try:
            for entry, side in itertools.product(entries, (0, 1)):
                at, name = (*lane, entry), spread.names[entry] or "the parameter"
                ends[side][at], remark = profile.end(entry, side, errors[at], scales[at])
                if remark:
                    remarks.append(f"The {_SIDES[side]} end of {name}{where} {remark}.")
        except NotLeastError as error:
            message = f"There is a better minimum{where}: with {name} at {error}"
            if not lane:
                raise ValueError(message) from None
            ends[:, *lane] = np.nan
            remarks.append(f"{message} Its ends are NaN.")
    if remarks:
        more = len(remarks) - _LISTED_REMARKS
        rest = [f"{more} more ends are like these."] * (more > 0)
        warn(" ".join(remarks[:_LISTED_REMARKS] + rest))
    return ends
