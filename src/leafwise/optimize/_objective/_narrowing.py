"""Find data and integer arithmetic that don't fit in the dtypes of a trace."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core

from leafwise._core.leaves import is_array

Range = tuple[float, float] | None
_BINARY: dict[str, Any] = dict.fromkeys(("mul", "square", "dot_general"), np.multiply)
_BINARY |= {"add": np.add, "sub": np.subtract, "max": np.maximum, "min": np.minimum}


def loses_values(array: Any) -> bool:
    """Tell whether 32 bits would wrap, overflow or merge the values of a 64-bit array."""
    if not isinstance(array, (np.ndarray, np.generic)) or array.dtype.itemsize != 8:
        return False
    if array.dtype.kind in "iu":
        return bool(np.any(array.astype(f"{array.dtype.kind}4") != array))
    array = np.ravel(array)
    if array.dtype.kind != "f" or not (array := array[np.isfinite(array)]).size:
        return False
    low, high = array.min(), array.max()
    size = np.float32(max(-low, high))
    if np.isinf(size) or (size == 0 and array.any()):
        return True
    # Any long array loses a few values. It matters only if they all lie close together.
    if not _is_crowded(low, high):
        return False
    return np.unique(array.astype(np.float32)).size < 0.99 * np.unique(array).size


def _is_crowded(low: float, high: float) -> bool:
    """Tell whether float32 leaves a range under 5 digits. A constant with rounding has none."""
    size = np.float32(max(-low, high))
    return bool(1e-13 * size < high - low < 1e5 * np.spacing(size))


def _is_integer(array: Any) -> bool:
    return getattr(getattr(array, "dtype", None), "kind", None) in ("i", "u")


def range_of(array: Any) -> Range:
    """Give the least and the greatest of an array of integers, and `None` for any other."""
    has_integers = _is_integer(array) and is_array(array) and array.size
    if not (has_integers or isinstance(array, int)):
        return None
    return float(np.min(np.asarray(array))), float(np.max(np.asarray(array)))


def overflows(jaxpr: Any, ranges: Sequence[Range], found: list[Any]) -> list[Range]:
    """Add the dtype of each integer that may be too large to `found`, by interval arithmetic.

    `ranges` are those of the inputs, and the result has those of the outputs.
    """
    # An input that arrives as a float has no range.
    pairs = zip(jaxpr.invars, ranges, strict=False)
    known: dict[Any, Range] = {var: each for var, each in pairs if _is_integer(var.aval)}

    def read(atom: Any) -> Range:
        return range_of(atom.val) if type(atom) is core.Literal else known.get(atom)

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        inner = list(core.jaxprs_in_params(eqn.params))
        # A call, a branch or the first step of a loop takes the last of the operands.
        for each in inner:
            results = overflows(each, operands[len(operands) - len(each.invars) :], found)
            known.update(zip(eqn.outvars, results, strict=False))
        if not inner and eqn.outvars and (ends := _results(eqn, operands)) is not None:
            var, low, high = eqn.outvars[0], float(np.min(ends)), float(np.max(ends))
            dtype, is_large = var.aval.dtype, max(-low, high) > 2**24
            if not _is_integer(var.aval):
                if dtype == np.float32 and is_large and _is_crowded(low, high):
                    found.append(dtype)
            elif np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                known[var] = low, high
            else:
                found.append(dtype)
    return list(map(read, jaxpr.outvars))


def _results(eqn: Any, operands: list[Any]) -> Any:
    """Give numbers that span an operation's results, or `None` if those are not known."""
    name, params, known = eqn.primitive.name, eqn.params, list(filter(None, operands))
    if name in ("select_n", "concatenate", "stack", "pad"):
        return known or None
    if name == "convert_element_type" and eqn.invars[0].aval.dtype == bool:
        return 0, 1
    if name in _BINARY:
        return _BINARY[name].outer(operands[0], operands[-1]) if all(operands) else None
    if not (first := operands and operands[name == "clamp"]):
        return None
    if name == "integer_pow":
        return np.append(first, np.clip(0, *first)) ** params["y"]
    if name in ("reduce_sum", "cumsum", "reduce_prod", "cumprod"):
        shape = eqn.invars[0].aval.shape
        count = np.prod([shape[n] for n in params.get("axes", [params.get("axis")])])
        return (np.multiply if "sum" in name else np.power).outer(first, [1, count])
    return first  # Any other operation picks values from one operand.
