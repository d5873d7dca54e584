"""Choose how a fit's functions are evaluated: traced, and in which precision, or by NumPy."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import describe, is_key
from leafwise.optimize._coordinates import Coordinates
from leafwise.optimize._modes import ignoring, x64_is_on
from leafwise.optimize._objective._call import Call
from leafwise.optimize._objective._data import (
    check_plain,
    check_rows,
    explained,
    is_table,
    without_tables,
)
from leafwise.optimize._objective._differenced import Differenced
from leafwise.optimize._objective._function import Function
from leafwise.optimize._objective._narrowing import loses_values, overflows, range_of
from leafwise.optimize._objective._traced import Traced


class _LostError(ValueError):
    """The dtypes of a trace can't hold its data."""


def functions_of(
    calls: Sequence[Call], coordinates: Coordinates, jac: str | None = None
) -> Sequence[Function]:
    """Give the calls as functions of the vector, all in one precision."""
    if jac is not None:
        return [Differenced(call, coordinates, jac) for call in calls]
    for call in calls:
        check_plain(call.leaves, call.name)
    with explained():
        if coordinates.x64:
            return _in_double(calls, coordinates)
        wide, is_usable = [], False
        # A fit in single precision needs this trace too, to see what the function closes over.
        if coordinates.prefers_double or not x64_is_on():
            with contextlib.suppress(
                Exception
            ):  # Any other cause than doubles comes again.
                wide = _in_double(calls, coordinates)
                is_usable = coordinates.x64 is None and all(map(_is_the_same, wide))
        if is_usable and coordinates.prefers_double:
            return wide
        try:
            single = [_traced(call, coordinates, is_double=False) for call in calls]
            for n, function in enumerate(() if x64_is_on() else single):
                _check_data(function, wide[n] if wide else None)
        except _LostError:
            if not is_usable:
                raise
            return wide
        return single


def _in_double(calls: Sequence[Call], coordinates: Coordinates) -> list[Traced]:
    # JAX warns when it stores a double in a float32 array. `eps` takes that into account.
    with jax.enable_x64(True), ignoring("scatter inputs have incompatible types"):
        return [_traced(call, coordinates, is_double=True) for call in calls]


def _is_the_same(wide: Traced) -> bool:
    """Tell whether the function computes in double what the user's call would compute."""
    if wide.trace.survey.holds_objects and not wide.call.mapped:
        wide.value(wide.coordinates.start)  # A callback's dtypes show only when it runs.
    return x64_is_on() or not wide.trace.survey.wide_draws


def _traced(call: Call, coordinates: Coordinates, *, is_double: bool) -> Traced:
    """Trace the call with its data as they are, or else with arrays for its tables."""
    try:
        return _without_overflow(call, coordinates, is_double)
    except Exception:
        if not any(map(is_table, call.leaves)):
            raise
    check_rows(call.leaves, call.name)
    call = dataclasses.replace(call, args=without_tables(call.args))
    return _without_overflow(call, coordinates, is_double)


def _without_overflow(call: Call, coordinates: Coordinates, is_double: bool) -> Traced:
    """Trace the call with its integer arrays in the first dtypes that hold all results."""
    if call.floats is not None and (floats := _as_floats(call, call.integers(call.floats))):
        with contextlib.suppress(Exception):  # An index can't be a float.
            if not _overflows(function := Traced(call, coordinates, is_double, floats)):
                return function
    first = Traced(call, coordinates, is_double, {})
    if not (found := _overflows(first)):
        return first
    for dtypes in _wider(call):
        with contextlib.suppress(Exception):
            if not _overflows(function := Traced(call, coordinates, is_double, dtypes)):
                return function
    # Unsigned integers that can't be anything else are bits, and meant to wrap around.
    if all(dtype.kind == "u" for dtype in found):
        return first
    raise _LostError(
        f"The function computes integers that {found[0].name} may not hold. Convert the data "
        "to floats in NumPy, subtract an offset, or pass x64=True."
    )


def _as_floats(call: Call, indices: list[int]) -> dict[int, Any]:
    dtype = jax.dtypes.canonicalize_dtype(float)
    exact = 2 ** (np.finfo(dtype).nmant + 1)
    ranges = {index: range_of(call.leaves[index]) or (0, 0) for index in indices}
    return {
        index: dtype for index, (low, high) in ranges.items() if max(-low, high) <= exact
    }


def _wider(call: Call) -> Iterator[dict[int, Any]]:
    if integers := call.integers():
        yield _as_floats(call, integers)
        yield dict.fromkeys(integers, jax.dtypes.canonicalize_dtype(int))


def _overflows(function: Traced) -> list[Any]:
    jaxpr, found = function.trace.jaxpr, list[Any]()
    arrays = zip(
        [*function.trace.constants[:-1], *function.inputs.values()],
        jaxpr.invars,
        strict=False,
    )
    ranges = [
        None if is_key(array) or var.aval.dtype.kind not in "iu" else range_of(array)
        for array, var in arrays
    ]
    if any(ranges):
        overflows(jaxpr, ranges, found)
    return found


def _check_data(single: Traced, wide: Traced | None) -> None:
    """Refuse 64-bit data that lose their values in a trace in single precision."""
    call = single.call
    names = [
        call.name(index)
        for index, array in single.inputs.items()
        if any(map(loses_values, array if index in call.mapped else [array]))
    ]
    if wide is not None:
        # JAX has constants of its own that differ by mode, so ask if this one was narrowed.
        narrow = {each.tobytes() for each in _constants(single)}
        names += [
            f"An array {describe(each)} that the function reads"
            for each in _constants(wide)
            if loses_values(each) and each.astype(f"{each.dtype.kind}4").tobytes() in narrow
        ]
    if names:
        raise _LostError(
            f"{names[0]} has values that 32 bits can't hold or keep apart, and this fit runs "
            "in single precision. Subtract an offset or change the unit in NumPy first, or "
            "pass x64=True."
        )


def _constants(function: Traced) -> list[np.ndarray]:
    arrays = (*function.trace.constants[:-1], *function.trace.survey.data)
    return [each for each in arrays if isinstance(each, np.ndarray)]
