"""A user's function of the solver's vector, with derivatives by finite differences."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
import numpy as np

from leafwise._core.leaves import describe, is_array, is_enum, is_inexact
from leafwise.optimize._coordinates import Embedding
from leafwise.optimize._objective._call import Call, split_aux
from leafwise.optimize._objective._data import first_not_finite
from leafwise.optimize._objective._survey import spacing

# For each order of accuracy, the formulas to try in turn: multiples of the step, with weights.
# Beside a bound, or where the function ends, only a one-sided formula will do.
_STENCILS: dict[int, Any] = {
    1: [[(1, 1)], [(-1, -1)]],
    2: [[(-1, -0.5), (1, 0.5)], [(1, 2), (2, -0.5)], [(-1, -2), (-2, 0.5)]],
}
# The bytes of a point, its value and its derivative.
_NOWHERE: tuple[bytes, Any, Any] = b"", None, None


class Function:
    """Gives a loss, or residuals as one real vector. Don't change the arrays that it gives.

    A subclass has `_compute(x, derivative)`, which gives the value, and the exact derivative
    if that is asked for or comes cheaply. It also has `aux(x)`, the auxiliary result.

    Attributes:
        inputs: The arrays of the call that don't vary, by position.
        constants: The other arrays that the function is known to read.
        size: The number of real outputs.
        eps: The relative spacing of the coarsest numbers in the computation.
        order: That of the finite differences, 1 or 2, or 0 if derivatives are exact.
        step: The relative step of the differences, if the user chose one.
        sizes: A typical size of each entry, or 0, for the steps of the differences.
        chosen: The step that trials have found for each entry, or 0.
        trouble: Once it is a list, an error in the function goes there and counts as NaN.
        watcher: Is called with each new value.
    """

    _compute: Callable[[np.ndarray, bool], tuple[np.ndarray, Any]]
    aux: Callable[[np.ndarray], Any]
    constants: Sequence[Any] = ()
    is_double, order = True, 0
    step: Any = None
    sizes: Any = 0.0
    chosen: Any = 0.0
    trouble: list[str] | None = None
    watcher: Callable[[np.ndarray], None] | None = None

    def __init__(self, call: Call) -> None:
        self.call, self.coordinates, count = call, call.coordinates, len(call.params.leaves)
        low, high = call.coordinates.low, call.coordinates.high
        # Differences stay in this box. An entry that equal bounds hold has a slope too.
        self._box = low, np.where(high > low, high, np.inf)
        # Solvers ask for the value and the derivative in separate calls, and the verdict goes back
        # to earlier points. These are the latest derivative's, the latest value's and the start.
        self._known = [_NOWHERE] * 3
        # A number or a member in `args` stays as it is, so that it may be static, or in an `if`.
        # A free leaf with a chart is an input too, since it supplies the held entries.
        self.inputs = {
            index: jax.tree.leaves(leaf)[0] if is_enum(leaf) else leaf
            for index, leaf in enumerate(call.leaves)
            if index not in self.coordinates.free.spans or index in self.coordinates.charts
            if index in call.mapped
            or (is_array(leaf) and not isinstance(leaf, np.generic))
            or (index < count and is_inexact(leaf))
        }

    def _call(self, pieces: Iterable[Any], inputs: Iterable[Any]) -> tuple[Any, Any]:
        """Call the user's function, and give its main and its auxiliary result."""
        call, leaves = self.call, list(self.call.leaves)
        for index, array in zip(self.inputs, inputs, strict=False):
            leaves[index] = array
            if index in call.mapped and is_enum(call.mapped[index]):
                leaves[index] = jax.tree.unflatten(
                    jax.tree.structure(call.mapped[index]), [array]
                )
        *args, function = call.rest.unflatten(leaves[len(call.params.leaves) :])
        params = self.coordinates.params(pieces, leaves[: len(call.params.leaves)])
        return split_aux(function(params, *args), call.has_aux)

    def _learn(self, outputs: dict[Any, Any]) -> None:
        """Note the layout and the precision of the main result."""
        self._outputs = Embedding(outputs, list(outputs))
        self.size = self._outputs.offsets[-1]
        self.eps = max(spacing(float), *(spacing(each.dtype) for each in outputs.values()))

    def lane(self, lane: int) -> Self:
        """Give the function of one fit of a batch."""
        other = copy.copy(self)
        other._known, other.trouble = [_NOWHERE] * 3, None
        rows = {i: self.inputs[i][lane] for i in self.call.mapped if i in self.inputs}
        other.inputs = self.inputs | rows
        return other

    @property
    def slope_eps(self) -> float:
        """The relative error of a derivative."""
        order = 1 if np.any(self.chosen) else self.order  # Such steps give fewer digits.
        return self.eps ** (order / (order + 1) if order else 1)

    def _undefined(self, error: str) -> tuple[np.ndarray, None]:
        self.trouble = [error]
        return np.full(() if self.call.scalar else self.size, np.nan), None

    def _evaluate(self, x: np.ndarray, derivative: bool) -> tuple[bytes, Any, Any]:
        where = x.tobytes()
        for known in self._known:
            if known[0] == where and not (derivative and known[2] is None):
                return known
        known = self._known[1] = where, *self._compute(x, derivative)
        if self.watcher:
            self.watcher(known[1])
        return known

    def value(self, x: np.ndarray) -> np.ndarray:
        """Give the loss or the residuals."""
        return self._evaluate(x, False)[1]

    def values(self, points: np.ndarray) -> np.ndarray:
        """Give them at each row of `points`."""
        return np.array([*map(self.value, points)])

    def derivative(self, x: np.ndarray) -> np.ndarray:
        """Give the gradient or the Jacobian."""
        where, value, slopes = self._evaluate(x, not self.order)
        if slopes is None:
            slopes = self._differences(x, value, np.arange(x.size))[0]
        self._known[0] = where, value, slopes
        return slopes

    def _lengths(self, x: np.ndarray) -> np.ndarray:
        """Give the size of each entry, of which a finite difference takes a share."""
        sizes = np.maximum(np.abs(x), self.sizes)
        return np.where(sizes > 0, sizes, 1.0)

    def steps(self, x: np.ndarray, lengths: Any = None) -> np.ndarray:
        """Give a step for each entry. Two of them stay within the bounds."""
        # This share balances the errors of truncation and of rounding.
        share = self.eps ** (1 / (1 + (self.order or 2)))
        share = share if self.step is None else self.step
        steps = share * (self._lengths(x) if lengths is None else lengths)
        return self._inside(x, np.where(self.chosen, self.chosen, steps))

    def _inside(self, x: np.ndarray, steps: np.ndarray) -> np.ndarray:
        if self.coordinates.bounded_name:
            down, up = x - self._box[0], self._box[1] - x
            steps = np.minimum(steps, np.maximum(up, down) / 3) * np.where(up < down, -1, 1)
        return (x + steps) - x  # This much is added after rounding.

    def _changes(self, x: Any, value: Any, steps: Any, of: Any = None, n: int = 0) -> Any:
        """Give the derivative times each row of `steps`, by differences within the bounds.

        It is that `of` another function, or else of this one. `value` is its value at `x`.
        The nth formula is tried first, and then the next for the rows that are not finite.
        """
        low, high = self._box
        box = self.coordinates.bounded_name and (np.minimum(low, x), np.maximum(high, x))

        def at(point: np.ndarray) -> Any:
            if box and np.any((point < box[0]) | (point > box[1])):
                return np.nan * value
            return of(point) if of else self._compute(point, False)[0]

        first, *others = _STENCILS[2 if of else self.order or 2][n:]
        changes: Any = sum(w * ([*map(at, x + k * steps)] - value) for k, w in first)
        if others and not (is_finite := np.isfinite(changes)).all():
            rows = ~is_finite.reshape(len(steps), -1).all(axis=1)
            changes[rows] = self._changes(x, value, steps[rows], of, n + 1)
        return changes

    def _slopes(self, x: Any, value: Any, entries: Any, steps: Any, n: int = 0) -> Any:
        rows = steps * (np.arange(x.size) == entries[:, None])
        return self._changes(x, value, rows, n=n).T / steps[entries]

    def _differences(self, x: np.ndarray, value: Any, entries: Any) -> tuple[Any, Any]:
        """Give the derivatives by some `entries`, on a last axis, and the steps that they took."""
        slopes, lengths = np.zeros((*value.shape, x.size)), self._lengths(x)
        steps = np.zeros(x.size)
        if not math.isfinite(largest := np.abs(value).max()):
            return np.nan * slopes, steps
        while entries.size:
            steps[entries] = self.steps(x, lengths)[entries]
            slopes[..., entries] = self._slopes(x, value, entries, steps)
            # An entry near zero is no measure of its own size. If its step was lost in the
            # rounding of the other terms, take a longer one.
            effects = np.abs(slopes).reshape(-1, x.size).max(axis=0)
            terms = largest + effects @ np.where(self.chosen, 0, np.abs(x))
            if not (is_lost := effects * lengths <= 1e-3 * terms).any():
                break
            # Beyond this, a step would say nothing of an entry that has no effect.
            longest = np.maximum(np.maximum(np.abs(self.coordinates.start), lengths), 1.0)
            entries = entries[(is_lost & (lengths < longest) & (self.chosen == 0))[entries]]
            lengths = np.minimum(np.fmin(0.1 * terms / effects, 1e4 * lengths), longest)
        return slopes, steps

    def along(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Give the slope along each row of `directions`, which are shares of the `steps`."""
        return self._changes(x, self.value(x), directions).T

    def hessp(self, x: np.ndarray, p: np.ndarray, weights: Any = 1.0) -> np.ndarray:
        """Multiply `p` by the Hessian of the outputs' weighted sum."""
        lengths = np.minimum(self._lengths(x), self._box[1] - self._box[0])
        share = self.slope_eps ** (1 / 3) / (np.abs(p / lengths).max() or 1.0)
        [change] = self._changes(x, self.derivative(x), share * p[None], self.derivative)
        return np.dot(weights, change / share)

    def hessian(self, x: np.ndarray, weights: Any = 1.0) -> np.ndarray:
        """Give that Hessian itself."""
        columns = np.array([self.hessp(x, p, weights) for p in np.eye(x.size)])
        return (columns + columns.T) / 2

    def check_start(self, x: np.ndarray, *, needs_slope: bool, fits: bool = True) -> None:
        """Refuse a start at which the function, or a derivative that is needed, is not finite."""
        is_bad = ~np.isfinite(np.atleast_2d(self.derivative(x) if needs_slope else 0.0))
        if not np.isfinite(value := self.value(x)).all():
            what = f"The loss is {value}" if self.call.scalar else self._first_bad(value)
            raise ValueError(f"{what} at the start. {self._cause()}")
        if is_bad.any():
            raise ValueError(
                f"The derivative by {self.coordinates.first_name(is_bad.any(axis=0))} is not "
                "finite at the start, as that of sqrt, log or a norm is at 0. Start elsewhere."
            )
        self.trouble, self._known[2] = [], (x.tobytes(), value, None)

    def _first_bad(self, value: np.ndarray) -> str:
        pairs = zip(self._outputs.indices, self._outputs.arrays(value), strict=True)
        path, array = next(pair for pair in pairs if not np.isfinite(pair[1]).all())
        index = ",".join(map(str, np.argwhere(~np.isfinite(array))[0]))
        place = jax.tree_util.keystr(path) + (index and f"[{index}]")
        return f"The residual{place and ' at '}{place} is not finite"

    def _cause(self) -> str:
        named = [(self.call.name(index), array) for index, array in self.inputs.items()]
        named += [(f"An array {describe(a)} that it reads", a) for a in self.constants]
        for name, array in named:
            if found := first_not_finite(array):
                return f"{name} has {found}. Leave it out, or use curve_fit's nan_policy."
        return "Start where every log, root and quotient is defined, and nothing overflows."
