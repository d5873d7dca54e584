"""A user's function of the solver's vector, with derivatives by finite differences."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import numpy as np

from leafwise.optimize._coordinates import Coordinates
from leafwise.optimize._objective._call import Call
from leafwise.optimize._objective._data import first_not_finite


class Function:
    """Gives a loss, or residuals as one real vector. Don't change the arrays that it gives.

    Attributes:
        outputs: The shape and dtype of each leaf of the function's main result, by path.
        eps: The relative spacing of the coarsest numbers in the computation.
        order: That of the finite differences, 1 or 2, or 0 if derivatives are exact.
        step: The relative step of the differences, if the user chose one.
        sizes: A typical size of each entry, or 0, for the steps of the differences.
        trouble: Once it is a list, an error in the function goes there and counts as NaN.
        watcher: Is called with each new value.
    """

    outputs: dict[Any, tuple[tuple[int, ...], np.dtype[Any]]]
    eps: float
    is_double = True

    def __init__(self, call: Call, coordinates: Coordinates) -> None:
        self.call, self.coordinates = call, coordinates
        self.order, self.sizes = 0, np.zeros_like(coordinates.start)
        self.step: Any = None
        self.trouble: list[str] | None = None
        self.watcher: Callable[[np.ndarray], None] | None = None
        self._last: tuple[bytes, Any, Any] = b"", None, None

    def _compute(self, x: np.ndarray, derivative: bool) -> tuple[np.ndarray, Any]:
        """Give the value, and the exact derivative if it is asked for or comes cheaply."""
        raise NotImplementedError

    def _take(self, lane: int) -> None:
        """Keep one row of the mapped leaves."""
        raise NotImplementedError

    def aux(self, x: np.ndarray) -> Any:
        """Give the auxiliary result."""
        raise NotImplementedError

    def data(self) -> Iterable[tuple[str, Any]]:
        """Give the arrays that the function reads, each with its name."""
        raise NotImplementedError

    def lane(self, lane: int) -> Self:
        """Give the function of one fit of a batch."""
        other = copy.copy(self)
        other._last, other.trouble = (b"", None, None), None
        other._take(lane)
        return other

    @property
    def size(self) -> int:
        """The number of real outputs."""
        return sum(math.prod(s) * (1 + (d.kind == "c")) for s, d in self.outputs.values())

    @property
    def slope_eps(self) -> float:
        """The relative error of a derivative."""
        return self.eps ** (self.order / (self.order + 1) if self.order else 1)

    def _undefined(self, error: str) -> np.ndarray:
        if self.trouble is not None:
            self.trouble[:] = [error]
        return np.full(() if self.call.scalar else self.size, np.nan)

    def _evaluate(self, x: np.ndarray, derivative: bool) -> tuple[bytes, Any, Any]:
        # Solvers ask for the value and the derivative at one point in separate calls.
        last, where = self._last, x.tobytes()
        if last[0] != where or (derivative and last[2] is None):
            last = self._last = where, *self._compute(x, derivative)
            if self.watcher:
                self.watcher(last[1])
        return last

    def value(self, x: np.ndarray) -> np.ndarray:
        """Give the loss or the residuals."""
        return self._evaluate(x, False)[1]

    def derivative(self, x: np.ndarray) -> np.ndarray:
        """Give the gradient or the Jacobian."""
        where, value, slopes = self._evaluate(x, not self.order)
        if slopes is None:
            slopes = self._differences(x, value, range(x.size))
            self._last = where, value, slopes
        return slopes

    def lengths(self, x: np.ndarray) -> np.ndarray:
        """Give the size of each entry, of which a finite difference takes a share."""
        sizes = np.maximum(np.abs(x), self.sizes)
        return np.where(sizes > 0, sizes, 1.0)

    def _steps(self, lengths: np.ndarray) -> np.ndarray:
        # This share balances the errors of truncation and of rounding.
        share = self.eps ** (1 / (1 + (self.order or 2)))
        return lengths * (share if self.step is None else self.step)

    def _change(self, x: np.ndarray, value: Any, step: np.ndarray) -> np.ndarray:
        """Give the derivative times `step`, from points within the bounds."""
        low, high = self.coordinates.low, self.coordinates.high

        def rise(share: float) -> Any:
            return self._compute(x + share * step, False)[0] - value

        room = np.inf, np.inf
        if self.coordinates.bounded_name:
            shares = np.array([high - x, low - x])[:, step != 0] / step[step != 0]
            room = (
                shares.max(axis=0).min(initial=np.inf),
                -shares.min(axis=0).max(initial=-np.inf),
            )
        if self.order != 1 and min(room) >= 1:
            if np.isfinite((central := (rise(1) - rise(-1)) / 2).sum()):
                return central
        # Beside a bound, or where the function ends, only one side will do.
        change = 0 * value
        for sign, space in sorted(
            zip((1, -1), room, strict=True), key=lambda each: -each[1]
        ):
            if share := sign * min(1, space / 2):
                change = (
                    rise(share)
                    if self.order == 1
                    else 2 * rise(share) - rise(2 * share) / 2
                )
                change = change / share
                if np.isfinite(change.sum()):
                    break
        return change

    def _differences(self, x: np.ndarray, value: Any, entries: Iterable[int]) -> np.ndarray:
        """Give the derivatives by some `entries`, on a last axis."""
        slopes, lengths = np.zeros((x.size, *value.shape)), self.lengths(x)
        if not np.isfinite(value.sum()):
            return np.nan * slopes.T
        # Beyond this, a step would say nothing of an entry that has no effect.
        longest = np.maximum(np.maximum(np.abs(self.coordinates.start), lengths), 1.0)
        while len(entries := np.fromiter(entries, int)):
            steps = (x + self._steps(lengths)) - x  # This much is added after rounding.
            for entry in entries:
                step = np.zeros(x.size)
                step[entry] = steps[entry]
                slopes[entry] = self._change(x, value, step) / steps[entry]
            # An entry near zero is no measure of its own size. If its step was lost in the
            # rounding of the other terms, take a longer one.
            effects = np.abs(slopes).reshape(x.size, -1).max(axis=1)
            terms = np.abs(value).max() + effects @ np.abs(x)
            is_lost = (effects * lengths <= 1e-3 * terms) & (lengths < longest)
            lengths = np.minimum(np.fmin(0.1 * terms / effects, 1e4 * lengths), longest)
            entries = entries[is_lost[entries]]
        return slopes.T

    def along(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Give the slope along each row of `directions`, on a last axis."""
        value, steps = self.value(x), self._steps(self.lengths(x))
        slopes = []
        for direction in directions:
            length = np.abs(direction / steps).max() or 1.0
            slopes.append(length * self._change(x, value, direction / length))
        return np.stack(slopes, axis=-1)

    def hessp(self, x: np.ndarray, p: np.ndarray, weights: Any = 1.0) -> np.ndarray:
        """Multiply `p` by the Hessian of the outputs' weighted sum."""
        step = self.slope_eps ** (1 / 3) / (np.abs(p / self.lengths(x)).max() or 1.0)
        after, before = (self.derivative(x + each * p) for each in (step, -step))
        return np.dot(weights, after - before) / (2 * step)

    def hessian(self, x: np.ndarray, weights: Any = 1.0) -> np.ndarray:
        """Give that Hessian itself."""
        columns = np.array([self.hessp(x, p, weights) for p in np.eye(x.size)])
        return (columns + columns.T) / 2

    def check_start(self, x: np.ndarray, *, needs_slope: bool) -> None:
        """Refuse a start at which the function, or a derivative that is needed, is not finite."""
        slopes = self.derivative(x) if needs_slope else 0.0
        if not np.isfinite(value := self.value(x)).all():
            what = f"The loss is {value}" if self.call.scalar else self._first_bad(value)
            for name, array in self.data():
                if found := first_not_finite(array):
                    raise ValueError(
                        f"{what} at the start. {name} has {found}. Leave such points "
                        'out, or use curve_fit with nan_policy="omit".'
                    )
            raise ValueError(
                f"{what} at the start. Start where every log, root and quotient is defined, "
                "and no exponential overflows."
            )
        if not np.isfinite(slopes).all():
            by = self.coordinates.first_name(
                ~np.isfinite(np.atleast_2d(slopes)).all(axis=0)
            )
            raise ValueError(
                f"The derivative by {by} is not finite at the start, as that of sqrt, "
                "log or a norm is at 0. Start elsewhere."
            )
        self.trouble = []

    def _first_bad(self, value: np.ndarray) -> str:
        entry, place = int(np.argmin(np.isfinite(value))), ""
        for path, (shape, dtype) in self.outputs.items():
            parts = 1 + (dtype.kind == "c")
            if 0 <= entry < math.prod(shape) * parts:
                index = ",".join(map(str, np.unravel_index(entry // parts, shape)))
                place = jax.tree_util.keystr(path) + (f"[{index}]" if shape else "")
            entry -= math.prod(shape) * parts
        return f"The residual{' at ' if place else ''}{place} is not finite"
