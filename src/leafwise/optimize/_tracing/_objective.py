"""A traced call, as compiled functions of NumPy vectors in the user's units."""

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import describe
from leafwise.optimize._modes import x64_is_on
from leafwise.optimize._tracing._call import Call
from leafwise.optimize._tracing._compiled import compiled
from leafwise.optimize._tracing._data import check_resolution, first_not_finite

# What JAX raises for a mode of differentiation that a function does not support.
UNSUPPORTED = (TypeError, ValueError, NotImplementedError)
# Up to this many columns, a Jacobian costs little more than the call that gives the value.
_CHEAP_JACOBIAN = 16
_MAX_MENDED = 200


def _placed(arrays: Any) -> Any:
    """Move data to the device once, unless they are so few that each call does it quicker."""
    leaves = jax.tree.leaves(arrays)
    is_few = len(leaves) <= 6 and all(
        type(x) is np.ndarray and x.size <= 2048 for x in leaves
    )
    return arrays if is_few and jax.default_backend() == "cpu" else jax.device_put(arrays)


class Objective:
    """Evaluates a call and its derivatives.

    Attributes:
        eps: The relative spacing of the coarsest numbers in the computation.
        size: The number of real outputs.
        differences: If set, the steps for finite differences, which replace derivatives.
        trouble: If set, a list that takes the errors of callbacks, which then count as NaN.
    """

    def __init__(self, call: Call) -> None:
        self.call, self.survey, self.x64 = call, call.trace.survey, x64_is_on()
        self._data = _placed((call.trace.constants, call.inputs))
        floats = {*call.buffer.dtypes, *(dtype for _, _, dtype in call.outputs)}
        spacings = [jnp.finfo(d).eps for d in floats if jnp.issubdtype(d, jnp.inexact)]
        self.eps = max(self.survey.narrowest, *map(float, spacings))
        self._sizes = [math.prod(s) * (1 + (d.kind == "c")) for _, s, d in call.outputs]
        self.size = sum(self._sizes)
        self.watcher: Callable[[np.ndarray], None] | None = None
        self.differences: np.ndarray | None = None
        self.trouble: list[str] | None = None
        self._programs: dict[Hashable, Any] = {}
        self._last: tuple[bytes, np.ndarray, np.ndarray | None] | None = None
        self._is_cheap = call.scalar or call.buffer.size <= _CHEAP_JACOBIAN
        forward_first = not call.scalar and call.buffer.size <= self.size
        self.modes = ("forward", "reverse") if forward_first else ("reverse", "forward")

    def with_inputs(self, inputs: list[Any]) -> "Objective":
        """Give the same function on other data of the same shapes."""
        other = copy.copy(self)
        other.call = copy.copy(self.call)
        other.call.inputs, other._last = inputs, None
        with jax.enable_x64(self.x64):
            other._data = self._data[0], _placed(inputs)
        return other

    def compile(self, kind: Hashable, program: Callable[..., Any], *arguments: Any) -> Any:
        """Compile `program(constants, *arguments)`, which `kind` names."""
        call, constants = self.call, self._data[0]
        key = kind, call.scalar, len(call.outputs), call.embedding.is_complex
        with jax.enable_x64(self.x64):
            executable = compiled(call.trace, key, program, (constants, *arguments))

        def run(*arguments: Any) -> Any:
            with jax.enable_x64(self.x64):
                return executable(constants, *arguments)

        return run

    def run(self, program: Callable[..., Any], *arguments: Any) -> Sequence[Any]:
        """Give `program(programs, *arguments)`. The program itself is its key in the cache."""

        def whole(constants: Any, inputs: Any, *arguments: Any) -> Any:
            return program(self.call.programs(constants, inputs), *arguments)

        arguments = self._data[1], *arguments
        return self.compile(program, whole, *arguments)(*arguments)

    def _run(self, modes: tuple[str, ...], *vectors: Any) -> Sequence[Any]:
        """Run the first of the `Programs` that the function supports."""
        vectors = tuple([np.asarray(each, self.call.buffer.dtype) for each in vectors])
        key = modes, vectors[-1].shape
        if key not in self._programs:
            self._programs[key] = self._first_supported(modes, vectors)
        if isinstance(program := self._programs[key], Exception):
            raise program
        return program(self._data[1], *vectors)

    def _first_supported(self, modes: tuple[str, ...], vectors: Sequence[Any]) -> Any:
        call, failures = self.call, []
        for mode in modes:

            def program(
                constants: Any, inputs: Any, *vectors: Any, mode: str = mode
            ) -> Any:
                return getattr(call.programs(constants, inputs), mode)(*vectors)

            try:
                return self.compile(mode, program, self._data[1], *vectors)
            except UNSUPPORTED as error:
                failures.append(error)
        return failures[0]

    def _numbers(self, modes: tuple[str, ...], *vectors: Any) -> list[np.ndarray]:
        return [np.asarray(each, float) for each in self._run(modes, *vectors)]

    def _evaluate(self, x: np.ndarray, derivative: bool) -> tuple[np.ndarray, Any]:
        x, last = x.astype(self.call.buffer.dtype), self._last
        where = x.tobytes()
        if last is None or last[0] != where or (derivative and last[2] is None):
            known = self._programs.get((self.modes, x.shape))
            both = derivative or (self._is_cheap and callable(known))
            try:
                value, *rest = self._numbers(self.modes if both else ("value",), x)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if not self._is_from_callback(error):
                    raise
                value = np.full(() if self.call.scalar else self.size, np.nan)
                rest = [np.full((*value.shape, x.size), np.nan)] * derivative
            slopes = rest[0] if rest else None
            if (
                slopes is not None
                and not np.isfinite(slopes.sum())
                and np.isfinite(value).all()
            ):
                slopes = self._mended(np.asarray(x, float), slopes)
            last = self._last = where, value, slopes
            if self.watcher:
                self.watcher(value)
        return last[1:]

    def _mended(self, x: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Take central differences where the chain rule met 0 times infinity.

        That happens at ordinary data points, such as `t = 0` in `(t / tau) ** 0.5`.
        """
        slopes, is_bad = slopes.copy(), ~np.isfinite(slopes)
        columns = np.flatnonzero(np.atleast_2d(is_bad).any(axis=0))
        for column in columns.tolist() if columns.size <= _MAX_MENDED else ():
            step = (
                np.eye(1, x.size, column)[0]
                * self.eps ** (1 / 3)
                * (abs(x[column]) or 1e-3)
            )
            after, before = (
                self._numbers(("value",), x + each)[0] for each in (step, -step)
            )
            estimate = (after - before) / (2 * step[column])
            is_mended = is_bad[..., column] & np.isfinite(estimate)
            slopes[..., column] = np.where(is_mended, estimate, slopes[..., column])
        return slopes

    def _is_from_callback(self, error: Exception) -> bool:
        text = str(error)
        if self.trouble is None or not self.survey.holds_objects or "allback" not in text:
            return False
        if "KeyboardInterrupt" in text:
            raise KeyboardInterrupt from error
        self.trouble[:] = [next(s for s in reversed(text.splitlines()) if "Error" in s)]
        return True

    def value(self, x: np.ndarray) -> np.ndarray:
        """Give the loss, or the residuals as one real vector. Don't change the result."""
        return self._evaluate(x, False)[0]

    def both(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the value and the derivative."""
        if self.differences is None:
            return self._evaluate(x, True)
        return self.value(x), self.along(x, np.eye(x.size))

    def derivative(self, x: np.ndarray) -> np.ndarray:
        """Give the gradient or the Jacobian. Don't change the result."""
        return self.both(x)[1]

    def along(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Give the slope along each row of `directions`, on a last axis."""
        if self.differences is None:
            return self._numbers(("along",), x, directions)[1]
        steps = 1 / np.abs(directions / self.differences).max(axis=1)
        slopes = [
            (self.value(x + step * p) - self.value(x - step * p)) / (2 * step)
            for step, p in zip(steps, directions, strict=True)
        ]
        return np.stack(slopes, axis=-1)

    def hessp(
        self, x: Any, p: Any, weights: Any = 1.0, *, quick: bool = False
    ) -> np.ndarray:
        """Multiply `p` by the Hessian of the loss, or of the residuals' weighted sum.

        `quick` leaves out reverse over reverse, which can take minutes to compile.
        """
        modes = "mixed_hessp", *(() if quick else ("reverse_hessp",)), "forward_hessp"
        return self._numbers(modes, x, p, weights)[0].copy()

    def hessian(
        self, x: np.ndarray, weights: Any = 1.0, *, quick: bool = False
    ) -> np.ndarray:
        """Give that Hessian itself, column by column."""
        columns = np.array([self.hessp(x, p, weights, quick=quick) for p in np.eye(x.size)])
        return (columns + columns.T) / 2

    def aux(self, x: np.ndarray) -> Sequence[Any]:
        """Give the arrays of the auxiliary result."""
        return self._run(("aux",), x)

    def check_data(self) -> None:
        """Warn of data that lose their meaning, or distinct values, on the way in."""
        self.call.check_arguments()
        if not self.x64:
            self.call.check_wrapping()
        for array, name in self._arrays(originals=True):
            rounded = not self.x64 or getattr(array, "dtype", None) == np.float32
            if rounded and check_resolution(array, name):
                return
        if not self.x64:
            found = self.call.trace.rounded_integers(jax.tree.leaves(self.call.inputs))
            for array, name in self._arrays() if found else ():
                is_rounded = any(array is each for each in found)
                if is_rounded and check_resolution(np.asarray(array, float), name):
                    return

    def _arrays(self, *, originals: bool = False) -> list[tuple[Any, Callable[[], str]]]:
        call = self.call
        inputs = [
            (call.original(n) if originals else each, call.namer(n))
            for n, each in enumerate(call.inputs)
        ]
        if originals:  # A NumPy array in single precision is what the user chose.
            inputs = [
                (each, name)
                for each, name in inputs
                if isinstance(each, jax.Array) or getattr(each, "dtype", None) == np.float64
            ]
        return (
            inputs
            + [
                (
                    each,
                    lambda each=each: f"An array {describe(each)} that the function reads",
                )  # type: ignore[misc]
                for each in call.trace.constants[:-1]
            ]
        )

    def holds_single_data(self, noise: float) -> bool:
        """Tell whether some data are float32 numbers whose rounding exceeds `noise`."""
        for array, _ in self._arrays():
            if np.size(array) > 1 and getattr(array, "dtype", None) in (float, np.float32):
                array = np.asarray(array)
                if noise < 4e-7 * np.abs(array).max() and np.any(array % 2**-8):
                    if np.array_equal(array.astype(np.float32), array):
                        return True
        return False

    def check_start(
        self, x: np.ndarray, derivative: Any, name: Callable[[np.ndarray], str]
    ) -> None:
        """Refuse a start at which the function or its `derivative` is not finite."""
        value = self.value(x)
        if not np.isfinite(value).all():
            what = f"The loss is {value}" if self.call.scalar else self._first_bad(value)
            for array, source in self._arrays():
                if found := first_not_finite(array):
                    raise ValueError(
                        f"{what} at the start. {source()} has {found}. Leave such points "
                        'out, or use curve_fit with nan_policy="omit".'
                    )
            raise ValueError(
                f"{what} at the start. Start where every log, root and quotient is defined, "
                "and no exponential overflows."
            )
        if derivative is not None and not np.isfinite(derivative).all():
            by = name(~np.isfinite(np.atleast_2d(derivative)).all(axis=0))
            raise ValueError(
                f"The derivative by {by} is not finite at the start, as that of sqrt, "
                "log or a norm is at 0. Start elsewhere."
            )

    def _first_bad(self, value: np.ndarray) -> str:
        entry, ends = int(np.argmin(np.isfinite(value))), np.cumsum(self._sizes)
        leaf = int(np.searchsorted(ends, entry, side="right"))
        path, shape, dtype = self.call.outputs[leaf]
        within = (entry - ends[leaf] + self._sizes[leaf]) // (1 + (dtype.kind == "c"))
        index = f"[{','.join(map(str, np.unravel_index(within, shape)))}]" if shape else ""
        place = jax.tree_util.keystr(path) + index
        return f"The residual{' at ' if place else ''}{place} is not finite"
