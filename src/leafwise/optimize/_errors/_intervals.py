"""`FitResult.interval`: from a selector to the ends of each selected entry, and back."""

from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_array, path_text
from leafwise._core.support import warn
from leafwise._core.traversal import steps_of
from leafwise._select import data_steps, select_groups
from leafwise.optimize._coordinates import Coordinates, Template
from leafwise.optimize._errors._profile import Profile
from leafwise.optimize._errors._residuals import Noise
from leafwise.optimize._errors._spread import Spread
from leafwise.optimize._modes import solver_modes
from leafwise.optimize._solution import Solution

_LISTED_REMARKS = 6


@solver_modes()
def intervals(
    solution: Solution,
    spread: Spread,
    noise: Noise,
    params: Any,
    selector: Any,
    level: float,
) -> tuple[Any, Any]:
    """Give the low and the high ends, each a part of the tree, or a tuple of the selected parts."""
    space, success = solution.coordinates, np.asarray(solution.fields.success)
    if not 0 < level < 1:
        raise ValueError(f"level is {level!r}. Give a probability, such as 0.95 for 95%.")
    if not success.ndim and not success:
        message = solution.fields.message
        raise ValueError(f"An interval needs a minimum, but the fit failed: {message}")
    masks = {}
    if any(
        map(is_array, jax.tree.leaves(selector))
    ):  # It marks single entries, as free= may.
        masks = data_steps(params, selector)
        selector = jax.tree.map(lambda mask: bool(np.any(mask)), selector)
    groups = select_groups(params, selector)
    places = [place for group, _ in groups for place in group]
    chosen = [_leaves_below(place.path, space) for place in places]
    wanted = np.zeros(len(spread.names), bool)
    for index in space.varying.spans.keys() & set().union(*chosen):
        mask, entries = (
            masks.get(steps_of(space.paths[index])),
            wanted[space.varying.spans[index]],
        )
        entries[:] = True if mask is None else np.repeat(mask, entries.size // mask.size)
    errors, scales = (
        spread.errors(),
        np.broadcast_to(solution.scale, solution.fields.x.shape),
    )
    if spread.slopes is not None:
        scales = (np.abs(spread.slopes) @ scales[..., None])[..., 0]
    ends, remarks = np.full((2, *errors.shape), np.nan), []
    for lane in map(tuple, np.argwhere(success).tolist()):
        profile = Profile(solution, lane, noise, level)
        for entry in np.flatnonzero(wanted).tolist():
            at, name = (*lane, entry), spread.names[entry] or "the parameter"
            for end, side, sign in zip(ends, ("low", "high"), (-1, 1), strict=True):
                end[at], remark = profile.end(entry, sign, errors[at], scales[at])
                if remark:
                    where = f" in lane {lane[0]}" if lane else ""
                    remarks.append(f"The {side} end of {name}{where} {remark}.")
        profile.check_unchanged()
    if remarks:
        more = len(remarks) - _LISTED_REMARKS
        warn(
            " ".join(remarks[:_LISTED_REMARKS])
            + f" {more} more ends are like these." * (more > 0)
        )

    def shaped(values: np.ndarray) -> Any:
        """Give the selected parts with these ends. A held leaf keeps its value."""
        arrays = dict(zip(space.varying.indices, space.varying.arrays(values), strict=True))
        parts = []
        for place, leaves in zip(places, chosen, strict=True):
            new = {
                n: arrays[index][()] for n, index in enumerate(leaves) if index in arrays
            }
            parts.append(Template(place.value).tree(new, new.values()))
        return (
            parts[0]
            if len(groups) == len(parts) == 1 and not groups[0][1]
            else tuple(parts)
        )

    return shaped(ends[0]), shaped(ends[1])


def _leaves_below(path: Any, space: Coordinates) -> list[int]:
    steps = steps_of(path)
    below = [n for n, own in enumerate(space.paths) if steps_of(own)[: len(steps)] == steps]
    if space.varying.spans.keys().isdisjoint(below):
        raise ValueError(
            f"{path_text(path)} is not a free parameter, so it has no profile: select a free one."
        )
    return below
