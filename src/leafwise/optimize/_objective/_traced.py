"""A function that JAX traces, with compiled values and exact derivatives."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import is_array, is_enum, is_inexact, is_jax_array, is_key
from leafwise._vectors import Buffer, concatenate
from leafwise.optimize._coordinates import Template
from leafwise.optimize._modes import x64_is_on
from leafwise.optimize._objective._call import Call
from leafwise.optimize._objective._compiled import compiled, is_quick
from leafwise.optimize._objective._function import Function
from leafwise.optimize._objective._internals import callback_error, unlogged_callbacks
from leafwise.optimize._objective._programs import Programs
from leafwise.optimize._objective._survey import spacing
from leafwise.optimize._objective._trace import Trace

UNSUPPORTED = (TypeError, ValueError, NotImplementedError)
"""What JAX raises for a mode of differentiation that a function does not support."""
# Up to this many columns, a Jacobian costs little more than the call that gives the value.
_CHEAP_JACOBIAN = 16
# Each column that is mended costs two evaluations.
_MAX_MENDED = 200
_canonical = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)


def _as_real(array: jax.Array) -> jax.Array:
    return jnp.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _explicit_sharding(array: Any) -> Any:
    """Give the sharding that is part of an array's type, as under a mesh with explicit axes."""
    sharding = jax.typeof(array).sharding if is_jax_array(array) else None
    return sharding if sharding and any(sharding.spec) else None


def _gathered(array: Any) -> Any:
    """Free an array from its devices if it has several, unless that would change its type."""
    is_spread = is_jax_array(array) and len(array.devices()) > 1
    return jax.device_get(array) if is_spread and not _explicit_sharding(array) else array


class Traced(Function):
    """Traces the call in JAX's present mode. Call `keep_data` before it is evaluated.

    Args:
        is_double: Whether to widen every float to a double.
        dtypes: The dtypes in which some integer inputs arrive, by position.

    Attributes:
        modes: The programs that give the derivative, with the cheaper one first.
    """

    _gives_both = False

    def __init__(self, call: Call, is_double: bool, dtypes: Mapping[int, Any]) -> None:
        super().__init__(call)
        self.is_double, self.x64, free = is_double, x64_is_on(), self.coordinates.free
        self._dtypes = {i: dtypes.get(i) or self._dtype(a) for i, a in self.inputs.items()}
        reals = [jnp.finfo(self._dtype(call.params.leaves[i])).dtype for i in free.indices]
        widest = max(np.dtype(np.float32), *reals, key=lambda dtype: dtype.itemsize)
        self._buffer = Buffer(free.real_shapes, tuple(reals), widest)
        pieces = map(jax.core.ShapedArray, free.real_shapes, reals)
        shapes = [*map(self._abstract, self.inputs), *pieces]
        self.trace = Trace.of(self._flat, shapes, len(reals))
        self.eps = max(self.eps, self.trace.survey.narrowest, *map(spacing, reals))
        # Forward mode costs one pass per parameter, and reverse mode one per output.
        is_tall = not call.scalar and self._buffer.size <= self.size
        self.modes = (Programs.forward, Programs.reverse)[:: 1 if is_tall else -1]
        self._executables: dict[Any, Any] = {}

    def _dtype(self, leaf: Any) -> Any:
        if not is_array(leaf) or (self.is_double and is_inexact(leaf)):
            return _canonical(complex if np.iscomplexobj(leaf) else float)
        return _canonical(leaf.dtype if is_key(leaf) else leaf.dtype.newbyteorder("="))

    def _abstract(self, index: int) -> jax.core.ShapedArray:
        array, is_mapped = self.inputs[index], index in self.call.mapped
        sharding = None if is_mapped else _explicit_sharding(array)
        shape = np.shape(array)[is_mapped:]
        return jax.core.ShapedArray(shape, self._dtypes[index], sharding=sharding)

    def _flat(self, *traced: Any) -> list[Any]:
        """Call the user's function, from and to flat lists of real arrays."""
        is_complex, count = self.coordinates.free.is_complex, len(self.inputs)
        pairs = zip(traced[count:], is_complex, strict=True)
        pieces = [jax.lax.complex(a[..., 0], a[..., 1]) if both else a for a, both in pairs]
        result, aux = self._call(pieces, traced)
        self._learn(outputs := self.call.outputs(result, jnp))
        aux = Template(aux)
        arrays = {n: a for n, a in enumerate(aux.leaves) if is_array(a) or is_enum(a)}
        # No tracer may outlive the trace.
        aux.leaves = [None if n in arrays else leaf for n, leaf in enumerate(aux.leaves)]
        self._aux = aux, jax.tree.structure(arrays)
        return [*map(_as_real, outputs.values()), *jax.tree.leaves(arrays)]

    def keep_data(self) -> "Traced":
        """Copy the inputs, so that no later change reaches them, and move all to the device."""
        constants = self.trace.constants
        if self.trace.survey.calls_back:
            # If a callback raises on one of several devices, XLA aborts the process.
            constants = list(map(_gathered, constants))
            self.inputs = {index: _gathered(a) for index, a in self.inputs.items()}
        # Compiled code runs where its committed arguments are. The first constant then
        # carries the device of the data, or else that of the parameters.
        arrays = *self.inputs.values(), *constants, *self.call.params.leaves
        places = [a.devices() for a in arrays if is_jax_array(a) and a.committed]
        for i, array in self.inputs.items():
            # Rows are picked in NumPy, since JAX would compile a program to pick them.
            if not is_jax_array(array) or (i in self.call.mapped and not is_key(array)):
                self.inputs[i] = np.array(array, self._dtypes[i])
        with jax.enable_x64(self.x64):
            if places and max(map(len, places)) == 1:
                constants = [jax.device_put(constants[0], *places[0]), *constants[1:]]
            elif not constants[0].size:
                constants = [(), *constants[1:]]
            # A batch moves its rows chunk by chunk.
            shared = {i: a for i, a in self.inputs.items() if i not in self.call.mapped}
            self._constants, shared = jax.device_put((constants, shared))
        self.constants, self.inputs = self._constants[1:], self.inputs | shared
        return self

    def run(self, programs: tuple[Any, ...], *vectors: Any, lanes: Any = None) -> list[Any]:
        """Give the arrays of the first `program(Programs, *vectors)` that JAX supports.

        A program is its own key in caches. With `lanes`, the first vector has a row for each.
        """
        arrays = [np.asarray(each, self._buffer.dtype) for each in vectors]
        mapped = () if lanes is None else self.call.mapped
        with jax.enable_x64(self.x64):
            inputs = [a[lanes] if i in mapped else a for i, a in self.inputs.items()]
            arguments = self._constants, tuple(inputs), *arrays
            if (key := (programs, *[a.shape for a in arrays])) not in self._executables:
                rows = tuple(0 if index in mapped else None for index in self.inputs)
                axes = () if lanes is None else (None, rows, 0, *[None] * len(arrays[1:]))
                self._executables[key] = self._compile(programs, axes, arguments)
            if isinstance(executable := self._executables[key], Exception):
                raise executable
            return executable(*arguments)

    def _compile(self, programs: Sequence[Any], axes: Any, arguments: Any) -> Any:
        """Give the first of the `programs` that compiles, or else JAX's error for the first."""
        first, *others = programs
        count, is_scalar = len(self._outputs.indices), self.call.scalar

        def single(constants: Any, inputs: Any, *vectors: Any) -> Any:
            def function(pieces: Any) -> Any:
                arrays = self.trace(constants, [*inputs, *pieces])
                joined = concatenate(arrays[:count], jnp.result_type(0.0, *arrays[:count]))
                return joined.reshape(()) if is_scalar else joined, arrays[count:]

            return first(Programs(function, self._buffer), *vectors)

        program, lanes = (
            (jax.vmap(single, axes), len(arguments[2])) if axes else (single, 0)
        )
        try:
            return compiled(
                self.trace, (first, axes, count, is_scalar), program, arguments, lanes
            )
        except UNSUPPORTED as error:
            found = self._compile(others, axes, arguments) if others else error
            return error if isinstance(found, Exception) else found

    def _numbers(self, programs: tuple[Any, ...], *vectors: Any) -> list[np.ndarray]:
        return [np.asarray(each, float).T for each in self.run(programs, *vectors)]

    def _compute(self, x: np.ndarray, derivative: bool) -> tuple[np.ndarray, Any]:
        programs = self.modes if derivative or self._gives_both else (Programs.value,)
        # Once the start has passed, a callback that raises only marks a step as too long.
        may_raise = self.trouble is not None and self.trace.survey.holds_objects
        errors = (jax.errors.JaxRuntimeError, ValueError) if may_raise else ()
        try:
            with unlogged_callbacks() if may_raise else contextlib.nullcontext():
                value, *slopes = self._numbers(programs, x)
        except errors as error:
            return self._undefined(callback_error(error))
        # One program for the value and the derivative spares a compilation.
        self._gives_both |= derivative and (self.call.scalar or x.size <= _CHEAP_JACOBIAN)
        if slopes and math.isfinite(slopes[0].sum()):
            return value, slopes[0]
        return value, self._mended(x, value, slopes[0]) if derivative else None

    def values(self, points: np.ndarray) -> np.ndarray:
        """Give the residuals at many points, in one call if that is worth a compilation."""
        if points.shape[1] > _CHEAP_JACOBIAN and is_quick(self.trace) and not self.watcher:
            with contextlib.suppress(*UNSUPPORTED):
                return self._numbers((Programs.values,), points)[0].T
        return super().values(points)

    def _mended(self, x: np.ndarray, value: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Take differences where the chain rule met 0 times infinity.

        That happens at ordinary data points, such as `t = 0` in `(t / tau) ** 0.5`.
        """
        entries = np.flatnonzero(np.atleast_2d(np.isnan(slopes)).any(axis=0))
        if entries.size > _MAX_MENDED:
            return slopes
        return np.where(np.isnan(slopes), self._differences(x, value, entries)[0], slopes)

    def along(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Give the slope along each row of `directions`, on a last axis."""
        if self.order:
            return super().along(x, directions)
        with contextlib.suppress(*UNSUPPORTED):
            return self._numbers((Programs.along,), x, directions)[1]
        return self.derivative(x) @ directions.T  # The function has no forward mode.

    def hessp(self, x: np.ndarray, p: np.ndarray, weights: Any = 1.0) -> np.ndarray:
        """Multiply `p` by the Hessian of the outputs' weighted sum, exactly if JAX can."""
        programs = Programs.mixed_hessp, Programs.forward_hessp
        with contextlib.suppress(*UNSUPPORTED):
            if np.isfinite(product := self._numbers(programs, x, p, weights)[0]).all():
                return product.copy()
        return super().hessp(x, p, weights)

    def aux(self, x: np.ndarray) -> Any:
        """Give the auxiliary result."""
        return self.aux_tree(self.run((Programs.aux,), x))

    def aux_tree(self, arrays: Sequence[Any]) -> Any:
        """Give the auxiliary result with these arrays. Those that JAX would narrow are NumPy's."""
        template, treedef = self._aux
        arrays = [a if _canonical(a.dtype) == a.dtype else np.array(a)[()] for a in arrays]
        leaves = jax.tree.unflatten(treedef, arrays)
        return template.tree(leaves, leaves.values())

    def check_start(self, x: np.ndarray, *, needs_slope: bool, fits: bool = True) -> None:
        """Also take finite differences from now on, if no slope is needed and JAX has none.

        If the function `fits` its parameters, refuse one that `stop_gradient` hides.
        """
        has_slope = needs_slope or self.size * x.size <= 1 << 20
        try:
            if has_slope:
                self.derivative(x)
        except UNSUPPORTED:
            self.order = 0 if needs_slope else 2
        super().check_start(x, needs_slope=needs_slope)
        if fits and has_slope and "stop_gradient" in self.trace.survey.primitives:
            is_flat = self._is_flat(x) & self._is_flat(x + self.steps(x))
            self._refuse_hidden(x, np.flatnonzero(is_flat))

    def _is_flat(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(~np.atleast_2d(self.derivative(x)).any(axis=0))

    def _refuse_hidden(self, x: np.ndarray, entries: np.ndarray) -> None:
        """Refuse one of these `entries` that changes the value, although its slope stays zero."""
        move = np.bincount(entries, self.steps(x)[entries], x.size)
        values = np.array([self.value(x + n * move) for n in range(3)]).reshape(3, -1)
        # A kink or a jump on the way would change the value in one of the steps only.
        changes = np.diff(values, axis=0).all(axis=0).any()
        if changes and self._is_flat(x + 2 * move)[entries].all():
            if entries.size == 1:
                raise ValueError(
                    f"The function reads {self.coordinates.first_name(move != 0)} only through "
                    "stop_gradient, so it can't be fitted. Hold it with free= or trainable=False."
                )
            for half in np.array_split(entries, 2):  # Bisection finds the entry.
                self._refuse_hidden(x, half)
