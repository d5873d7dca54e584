"""A function that JAX traces, with compiled values and exact derivatives."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import describe, is_array, is_enum, is_inexact, is_jax_array
from leafwise._vectors import Buffer, concatenate
from leafwise.optimize._coordinates import Coordinates, Template
from leafwise.optimize._modes import refuse_tracers, x64_is_on
from leafwise.optimize._objective._call import Call, split_aux
from leafwise.optimize._objective._compiled import compiled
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


class Traced(Function):
    """Traces the call in JAX's present mode.

    Args:
        is_double: Whether to widen every float to a double.
        dtypes: The dtypes in which some integer leaves arrive, by position.

    Attributes:
        inputs: The arrays of the call that don't vary, by position.
        modes: The modes of differentiation, with the cheaper one first.
    """

    def __init__(
        self,
        call: Call,
        coordinates: Coordinates,
        is_double: bool,
        dtypes: Mapping[int, Any],
    ) -> None:
        super().__init__(call, coordinates)
        self.is_double, self.x64 = is_double, x64_is_on()
        free, count = coordinates.free, len(call.params.leaves)
        # A Python float in `args` stays one, so that it may be static or stand in an `if`.
        self.inputs = {
            index: jax.tree.leaves(leaf)[0] if is_enum(leaf) else leaf
            for index, leaf in enumerate(call.leaves)
            if (is_array(leaf) or is_enum(leaf) or (index < count and is_inexact(leaf)))
            and (index not in free.spans or index in coordinates.charts)
        }
        refuse_tracers(self.inputs.values())
        self._dtypes = {i: dtypes.get(i) or self._dtype(a) for i, a in self.inputs.items()}
        reals = [self._dtype(call.params.leaves[index]) for index in free.indices]
        reals = [jnp.finfo(dtype).dtype if dtype.kind == "c" else dtype for dtype in reals]
        widest = max(np.dtype(np.float32), *reals, key=lambda dtype: dtype.itemsize)
        self.buffer = Buffer(free.real_shapes, tuple(reals), widest)
        shapes = [
            *map(self._abstract, self.inputs),
            *map(jax.ShapeDtypeStruct, free.real_shapes, reals),
        ]
        self.trace = Trace.of(self._flat, shapes, len(reals))
        floats = {*reals, *(dtype for _, dtype in self.outputs.values())}
        self.eps = max(self.trace.survey.narrowest, *map(spacing, floats))
        is_tall = not call.scalar and self.buffer.size <= self.size
        self.modes = ("forward", "reverse") if is_tall else ("reverse", "forward")
        self._programs: dict[Hashable, Any] = {}

    def _dtype(self, leaf: Any) -> Any:
        if not is_array(leaf) or (self.is_double and is_inexact(leaf)):
            return jax.dtypes.canonicalize_dtype(
                complex if np.iscomplexobj(leaf) else float
            )
        if is_jax_array(leaf):
            return leaf.dtype
        return jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("="))

    def _abstract(self, index: int) -> jax.ShapeDtypeStruct:
        array, is_mapped = self.inputs[index], index in self.call.mapped
        # Under a mesh with explicit axes, the sharding is part of an array's type.
        sharding = jax.typeof(array).sharding if is_jax_array(array) else None
        sharding = sharding if sharding and any(sharding.spec) and not is_mapped else None
        shape = np.shape(array)[is_mapped:]
        return jax.ShapeDtypeStruct(shape, self._dtypes[index], sharding=sharding)

    def _flat(self, *traced: Any) -> list[Any]:
        """Call the user's function, from and to flat lists of real arrays."""
        call, coordinates, leaves = self.call, self.coordinates, list(self.call.leaves)
        for index, array in zip(self.inputs, traced, strict=False):
            is_member = is_enum(leaves[index])
            leaves[index] = (
                jax.tree.structure(leaves[index]).unflatten([array]) if is_member else array
            )
        pairs = zip(traced[len(self.inputs) :], coordinates.free.is_complex, strict=True)
        pieces = [jax.lax.complex(a[..., 0], a[..., 1]) if both else a for a, both in pairs]
        for index, leaf in coordinates.free_leaves(pieces, leaves).items():
            leaves[index] = leaf
        count = len(call.params.leaves)
        params = call.params.tree(range(count), leaves[:count])
        *args, function = call.rest.tree(range(len(leaves) - count), leaves[count:])
        params = coordinates.tie(params) if coordinates.tie else params
        result, aux = split_aux(function(params, *args), call.has_aux)
        outputs = call.outputs(result, jnp)
        self.outputs = {path: (each.shape, each.dtype) for path, each in outputs.items()}
        parts = [
            jnp.stack([each.real, each.imag], -1) if each.dtype.kind == "c" else each
            for each in outputs.values()
        ]
        return parts + (self._split_aux(Template(aux)) if call.has_aux else [])

    def _split_aux(self, aux: Template) -> list[Any]:
        places = [n for n, leaf in enumerate(aux.leaves) if is_array(leaf) or is_enum(leaf)]
        arrays, treedef = jax.tree.flatten([aux.leaves[index] for index in places])
        for index in places:  # No tracer may outlive the trace.
            aux.leaves[index] = None
        self._aux = aux, places, treedef
        return arrays

    @functools.cached_property
    def arrays(self) -> tuple[list[Any], list[Any]]:
        """The constants and the inputs, as the fit's own, so that no later change reaches them."""
        inputs = [
            each if is_jax_array(each) else np.array(each, self._dtypes[index])
            for index, each in self.inputs.items()
        ]
        *constants, numbers = self.trace.constants
        # Compiled code runs where its committed arguments are. Those are the data if any
        # are committed, and else these numbers, which follow the parameters.
        starts = [self.call.params.leaves[index] for index in self.coordinates.free.indices]
        committed = [
            a for a in (*inputs, *constants, *starts) if getattr(a, "committed", False)
        ]
        with jax.enable_x64(self.x64):
            if committed and len(devices := committed[0].devices()) == 1:
                numbers = jax.device_put(numbers, *devices)
            if self.call.mapped:  # A batch moves its rows chunk by chunk.
                return jax.device_put([*constants, numbers]), inputs
            # A transfer costs as much as five calls with a few small NumPy arrays lose.
            sizes = [each.size for each in (*constants, *inputs) if not is_jax_array(each)]
            if len(sizes) < 6 and sum(sizes) < 8192 and jax.default_backend() == "cpu":
                return [*constants, numbers], inputs
            return jax.device_put(([*constants, numbers], inputs))

    def _take(self, lane: int) -> None:
        constants, inputs = self.arrays
        with jax.enable_x64(self.x64):
            pairs = zip(self.inputs, inputs, strict=True)
            self.arrays = (
                constants,
                [a[lane, ...] if i in self.call.mapped else a for i, a in pairs],
            )

    def data(self) -> Iterable[tuple[str, Any]]:
        """Give the arrays that the function reads, each with its name."""
        constants, inputs = self.arrays
        yield from zip(map(self.call.name, self.inputs), inputs, strict=True)
        for each in constants[:-1]:
            yield f"An array {describe(each)} that the function reads", each

    def programs(self, constants: Sequence[Any], inputs: Sequence[Any]) -> Programs:
        """Give the pure function of the vector, for traced `constants` and `inputs`."""
        count = len(self.outputs)

        def function(pieces: list[jax.Array]) -> jax.Array:
            parts = self.trace(constants, [*inputs, *pieces])[:count]
            joined = concatenate(parts, jnp.result_type(0.0, *parts))
            return joined.reshape(()) if self.call.scalar else joined

        def aux(pieces: list[jax.Array]) -> list[jax.Array]:
            return self.trace(constants, [*inputs, *pieces])[count:]

        return Programs(function, aux, self.buffer)

    def compile(self, kind: Hashable, program: Callable[..., Any], *arguments: Any) -> Any:
        """Compile `program(*arguments)`, which is built on the trace as `kind` names."""
        key, x64 = (kind, self.call.scalar, len(self.outputs)), self.x64
        with jax.enable_x64(x64):
            executable = compiled(self.trace, key, program, arguments)

        def run(*arguments: Any) -> Any:
            with jax.enable_x64(x64):
                return executable(*arguments)

        return run

    def _program(self, modes: tuple[str, ...], vectors: Sequence[Any]) -> Any:
        """Give the first of the `Programs` that the function supports, or JAX's error."""
        key, failures = (modes, vectors[-1].shape), []
        for mode in () if key in self._programs else modes:

            def program(
                constants: Any, inputs: Any, *vectors: Any, mode: str = mode
            ) -> Any:
                return getattr(self.programs(constants, inputs), mode)(*vectors)

            try:
                self._programs[key] = self.compile(mode, program, *self.arrays, *vectors)
                break
            except UNSUPPORTED as error:
                failures.append(error)
                self._programs[key] = failures[0]
        return self._programs[key]

    def _run(self, modes: tuple[str, ...], *vectors: Any) -> Sequence[Any]:
        arrays = self.cast(*vectors)
        if isinstance(program := self._program(modes, arrays), Exception):
            raise program
        return program(*self.arrays, *arrays)

    def _numbers(self, modes: tuple[str, ...], *vectors: Any) -> list[np.ndarray]:
        return [np.asarray(each, float) for each in self._run(modes, *vectors)]

    def _compute(self, x: np.ndarray, derivative: bool) -> tuple[np.ndarray, Any]:
        # One program for both spares a compilation.
        is_cheap = self.call.scalar or x.size <= _CHEAP_JACOBIAN
        both = derivative or (
            is_cheap and callable(self._programs.get((self.modes, x.shape)))
        )
        modes = self.modes if both else ("value",)
        if self.trouble is None or not self.trace.survey.holds_objects:
            value, *rest = self._numbers(modes, x)
        else:
            try:
                with unlogged_callbacks():
                    value, *rest = self._numbers(modes, x)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                return self._undefined(callback_error(error)), None
        slopes = rest[0] if rest else None
        if derivative and not np.isfinite(rest[0].sum()):
            return value, self._mended(x, value, rest[0])
        return value, slopes if slopes is None or np.isfinite(slopes.sum()) else None

    def _mended(self, x: np.ndarray, value: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Take differences where the chain rule met 0 times infinity.

        That happens at ordinary data points, such as `t = 0` in `(t / tau) ** 0.5`.
        """
        entries = np.flatnonzero(np.atleast_2d(np.isnan(slopes)).any(axis=0))
        if not 0 < entries.size <= _MAX_MENDED:
            return slopes
        return np.where(np.isnan(slopes), self._differences(x, value, entries), slopes)

    def along(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Give the slope along each row of `directions`, on a last axis."""
        if not self.order and isinstance(
            self._program(("along",), self.cast(x, directions)), Exception
        ):
            return self.derivative(x) @ directions.T  # It has no forward mode.
        return (
            super().along(x, directions)
            if self.order
            else self._numbers(("along",), x, directions)[1]
        )

    def cast(self, *vectors: Any) -> list[np.ndarray]:
        """Give vectors in the dtype that compiled code takes."""
        return [np.asarray(each, self.buffer.dtype) for each in vectors]

    def hessp(self, x: np.ndarray, p: np.ndarray, weights: Any = 1.0) -> np.ndarray:
        """Multiply `p` by the Hessian of the outputs' weighted sum, exactly if JAX can."""
        modes = "mixed_hessp", "forward_hessp"
        if callable(self._program(modes, self.cast(x, p, weights))):
            if np.isfinite(product := self._numbers(modes, x, p, weights)[0]).all():
                return product.copy()
        return super().hessp(x, p, weights)

    def aux(self, x: np.ndarray) -> Any:
        """Give the auxiliary result."""
        return self.aux_tree(self._run(("aux",), x))

    def aux_tree(self, arrays: Sequence[Any]) -> Any:
        """Give the auxiliary result with these arrays. Those that JAX would narrow are NumPy's."""
        template, places, treedef = self._aux
        is_wide = [a.dtype.name.endswith(("64", "128")) and not x64_is_on() for a in arrays]
        arrays = [
            np.array(a)[()] if wide else a for a, wide in zip(arrays, is_wide, strict=True)
        ]
        return template.tree(places, treedef.unflatten(arrays))

    def check_start(self, x: np.ndarray, *, needs_slope: bool) -> None:
        """Also take finite differences from now on, if no slope is needed and JAX has none."""
        if not needs_slope and self.size * x.size <= 1 << 20:
            if isinstance(self._program(self.modes, self.cast(x)), Exception):
                self.order = 2
        super().check_start(x, needs_slope=needs_slope)
        if "stop_gradient" in self.trace.survey.primitives and needs_slope:
            self._refuse_hidden_entries(x)

    def _refuse_hidden_entries(self, x: np.ndarray) -> None:
        """Refuse entries that change the value, although their derivative is always zero."""
        coordinates = self.coordinates
        step = self._steps(self.lengths(x)) * np.where(
            x + 1e-2 * self.lengths(x) < coordinates.high, 1, -1
        )

        def is_flat(x: np.ndarray) -> np.ndarray:
            return ~np.atleast_2d(self.derivative(x)).any(axis=0)

        def is_hidden(entries: np.ndarray) -> bool:
            move = np.bincount(entries, step[entries], x.size)
            points = [
                np.clip(x + n * move, coordinates.low, coordinates.high) for n in range(3)
            ]
            values = [self.value(each) for each in points]
            # A kink or a jump on the way would change the value in one of the steps only.
            changes = np.any(values[0] != values[1]) and np.any(values[1] != values[2])
            return bool(changes and is_flat(points[2])[entries].all())

        entries = np.flatnonzero(is_flat(x))
        if entries.size:
            entries = entries[
                is_flat(np.clip(x + step, coordinates.low, coordinates.high))[entries]
            ]
        if entries.size and is_hidden(entries):
            while entries.size > 1:
                first, second = np.array_split(entries, 2)
                entries = first if is_hidden(first) else second
            raise ValueError(
                f"The function reads {coordinates.names[entries[0]] or 'the parameter'} only "
                "through stop_gradient, so it can't be fitted. Hold it with free= or "
                "array(trainable=False)."
            )
