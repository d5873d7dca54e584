"""Data with physical units, such as astropy's. The fit works in the unit of `y`."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np


def unit_of(leaf: Any) -> Any:
    """Give the unit of a quantity or of a table's column, or `None`."""
    return getattr(leaf, "unit", getattr(leaf, "units", None))


def _factor(unit: Any, target: Any, power: int = 1) -> float | None:
    """Give what turns `unit` into that of an error in `target`, if a factor does."""
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        root = unit if power == 1 else unit ** (1 / power)
        if root == target:
            return 1.0
        # The error of an AB magnitude is in plain magnitudes.
        goal = "" if target is None else getattr(target, "function_unit", target)
        zero, one = np.asarray((np.arange(2.0) * root).to(goal))
        if zero == 0:
            return float(one)
    return None


def sigma_factor(sigma: Any, y: Any, names: tuple[str, str], power: int = 1) -> float:
    """Give what brings errors with a unit to that of `y`. For variances, `power` is 2."""
    unit, target = unit_of(sigma), unit_of(y)
    if (factor := 1.0 if unit is None else _factor(unit, target, power)) is None:
        own = "has no unit" if target is None else f"is in {target}"
        raise ValueError(
            f"{names[0]} is in {unit}, but {names[1]} {own}. Give it the unit of {names[1]}"
            f"{', squared' * (power == 2)}, or convert it with .to_value(unit)."
        )
    return factor


def check_same_units(leaves: list[Any], name: Callable[[int], str]) -> None:
    """Refuse data sets that measure the same thing in different units."""
    units = {unit: n for n, unit in enumerate(map(unit_of, leaves)) if unit is not None}
    for (a, first), (b, second) in itertools.combinations(units.items(), 2):
        if _factor(a, b) not in (None, 1):
            raise ValueError(
                f"{name(first)} is in {a} and {name(second)} in {b}, but the model's result "
                "is compared with their plain numbers. Give them one unit, or call .to_value()."
            )
