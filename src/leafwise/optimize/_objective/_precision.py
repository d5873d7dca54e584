"""Choose how a fit's functions are evaluated: traced, and in which precision, or by NumPy."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import describe
from leafwise.optimize._modes import ignoring, x64_is_on
from leafwise.optimize._objective import _data, _internals
from leafwise.optimize._objective._call import Call
from leafwise.optimize._objective._differenced import Differenced
from leafwise.optimize._objective._function import Function
from leafwise.optimize._objective._narrowing import loses_values, overflows, range_of
from leafwise.optimize._objective._traced import Traced

ORDERS = {"2-point": 1, "3-point": 2}
"""The order of accuracy of each of SciPy's schemes."""


class _LostError(ValueError):
    """The dtypes of a trace can't hold its data."""


def function_of(call: Call, jac: str | None = None) -> Function:
    """Give the call as a function of the vector.

    Without `jac`, it is traced in double precision if the coordinates prefer that, or if single
    precision would lose its data. That is, unless it would then be another function.
    """
    if jac is not None:
        return _without_overflow(Differenced, call, ORDERS[jac])
    _data.check_plain(call.leaves, call.name)
    with _data.explained():
        return _in_double(call).keep_data() if call.coordinates.x64 else _in_either(call)


def _in_either(call: Call) -> Traced:
    wide, prefers_double = None, call.coordinates.prefers_double
    # A fit in single precision needs this trace too, to see what the function closes over.
    if prefers_double or not x64_is_on():
        with contextlib.suppress(Exception):  # Any other cause than doubles comes again.
            wide = _in_double(call)
    if wide and prefers_double and _is_the_same(wide):
        return wide
    try:
        single = _traced(call, False)
        return (single if x64_is_on() else _checked(single, wide)).keep_data()
    except _LostError:  # Doubles are then worth their price, even in a large fit.
        if wide and call.coordinates.x64 is None and _is_the_same(wide):
            return wide
        raise


def _in_double(call: Call) -> Traced:
    try:
        # JAX warns when it stores a double in a float32 array. `eps` takes that into account.
        with jax.enable_x64(True), ignoring("scatter inputs have incompatible types"):
            return _traced(call, True)
    except Exception:
        _internals.forget_all_conversions()
        raise


def _is_the_same(wide: Traced) -> bool:
    """Tell whether the function computes in double what the user's call would compute."""
    survey = wide.keep_data().trace.survey
    if survey.holds_objects:
        try:  # A callback's dtypes show only when it runs.
            with _internals.unlogged_callbacks():
                wide.lane(0).value(wide.coordinates.start)
        except Exception:
            return False
    return x64_is_on() or not survey.wide_draws


def _traced(call: Call, is_double: bool) -> Traced:
    """Trace the call with its data as they are, or else with arrays for its tables."""
    try:
        return _without_overflow(Traced, call, is_double)
    except Exception:
        if not any(map(_data.is_table, call.leaves)):
            raise
    _data.check_rows(call.leaves, call.name)
    call = dataclasses.replace(call, args=_data.without_tables(call.args))
    return _without_overflow(Traced, call, is_double)


def _without_overflow(cls: Any, call: Call, option: Any) -> Any:
    """Make the function, with its integer arrays in the first dtypes that hold all results."""
    is_wide = cls is Differenced or x64_is_on()
    real, widest = map(np.dtype, ("f8", "i8") if is_wide else ("f4", "i4"))
    ranges = {i: limits for i, a in enumerate(call.leaves) if (limits := range_of(a))}
    # A float holds every integer up to this size.
    exact = [i for i in ranges if np.abs(ranges[i]).max() <= 2 / np.finfo(real).eps]

    def attempt(indices: Iterable[int], dtype: Any) -> Any:
        with contextlib.suppress(Exception):  # An index can't be a float.
            function: Any = indices and cls(call, option, dict.fromkeys(indices, dtype))
            return None if _overflows(function) else function

    # The `x` of `curve_fit` is tried as floats at once. Other integers change only if they must.
    if function := attempt([i for i in exact if call.places[i][0] == call.floats], real):
        return function
    if not (found := _overflows(plain := cls(call, option, {}))):
        return plain
    if function := attempt(exact, real) or attempt(ranges, widest):
        return function
    # Unsigned integers that can't be anything else are bits, and meant to wrap around.
    if all(dtype.kind == "u" for dtype in found):
        return plain
    raise _LostError(
        f"The function computes integers that {found[0].name} may not hold. Convert the data "
        "to floats in NumPy, subtract an offset, or pass x64=True."
    )


def _overflows(function: Function) -> list[Any]:
    found: list[Any] = []
    if isinstance(function, Traced):
        numbers, *constants = function.trace.constants
        ranges = list(map(range_of, [*numbers, *constants, *function.inputs.values()]))
        if any(ranges):
            overflows(function.trace.jaxpr, ranges, found)
    return found


def _checked(single: Traced, wide: Traced | None) -> Traced:
    """Refuse 64-bit data that lose their values in a trace in single precision."""
    call, names = single.call, []
    for index, leaf in enumerate(call.leaves):
        rows = single.inputs.get(index, ()) if index in call.mapped else [leaf]
        if any(map(loses_values, rows)):
            names.append(call.name(index))
    for array in filter(loses_values, _constants(wide) if wide else ()):
        # JAX has constants of its own that differ by mode, so ask if this one was narrowed.
        narrowed = array.astype(f"{array.dtype.kind}4")
        if any(np.array_equal(narrowed, a, equal_nan=True) for a in _constants(single)):
            names.append(f"An array {describe(array)} that the function reads")
    if names:
        raise _LostError(
            f"{names[0]} has values that 32 bits can't hold or keep apart, and this fit runs in "
            "single precision. Subtract an offset or change the unit in NumPy, or pass x64=True."
        )
    return single


def _constants(function: Traced) -> list[np.ndarray]:
    """Give the arrays that a trace holds. Numbers inside JAX's own functions are left out."""
    trace = function.trace
    atoms = (atom for eqn in trace.jaxpr.eqns for atom in eqn.invars)
    numbers = [np.asarray(atom.val) for atom in atoms if hasattr(atom, "val")]
    arrays = (*trace.constants[1:], *trace.survey.data, *numbers)
    return [each for each in arrays if isinstance(each, np.ndarray)]
