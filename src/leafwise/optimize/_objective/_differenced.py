"""A function that is called with NumPy leaves, so that nothing is traced or compiled."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_key
from leafwise.optimize._modes import x64_is_on
from leafwise.optimize._objective._call import Call
from leafwise.optimize._objective._function import Function
from leafwise.optimize._objective._internals import forget_all_conversions
from leafwise.optimize._objective._survey import spacing

# Slopes that differ by a larger share are of no use.
_AGREE = 0.1


class Differenced(Function):
    """Residuals with finite differences of this `order`. Some inputs arrive in other `dtypes`."""

    # The size of each entry, and of its slopes, when the steps were last checked.
    _checked: Any = np.inf
    noise: Any = 0.0
    """The noise of a residual, as the search for a step has measured it."""

    def __init__(self, call: Call, order: int, dtypes: Mapping[int, Any]) -> None:
        super().__init__(call)
        self.order = order
        # These are copies, since the caller may fill the arrays with the next data.
        for index, array in self.inputs.items():
            if not is_key(array):
                self.inputs[index] = np.array(array, dtypes.get(index), subok=True)[()]
        self._x64 = x64_is_on()
        try:
            # Whatever JAX computes from the parameters begins with a transfer.
            with jax.transfer_guard("disallow_explicit"):
                self._learn(self._at_start())
            return
        except Exception:  # Any other cause than JAX comes again.
            # Single precision inside the function could swallow the steps, unseen.
            self._x64 = x64_is_on() or self._is_the_same_in_double()
        self._learn(self._at_start())
        self.eps = max(self.eps, spacing(float if self._x64 else np.float32))

    def _at_start(self) -> dict[Any, Any]:
        return self.call.outputs(self.lane(0)._at(self.coordinates.start)[0], np)

    def _is_the_same_in_double(self) -> bool:
        """Tell whether the function runs in JAX's x64 mode, and draws no random numbers."""
        self._x64, results = True, set()
        forget_all_conversions()
        # The numbers would be others in double. Only they depend on this setting.
        with contextlib.suppress(Exception):
            for setting in (True, False):
                with jax.threefry_partitionable(setting):
                    results.add(tuple(a.tobytes() for a in self._at_start().values()))
        forget_all_conversions()
        return len(results) == 1

    def _at(self, x: np.ndarray) -> tuple[Any, Any]:
        free = self.coordinates.free
        pieces = [a[()] for a in free.arrays(x)] if any(free.real_shapes) else x
        # The function may write `x -= center`, which must not reach its next call.
        inputs = map(copy.copy, self.inputs.values())
        with jax.enable_x64(self._x64):
            return self._call(pieces, inputs)

    def _vector(self, result: Any) -> np.ndarray:
        is_plain = type(result) is np.ndarray and result.dtype == float
        if is_plain and self._outputs.is_complex == (False,):
            return result.flatten()  # This is the usual case, and much quicker.
        arrays = self.call.outputs(result, np).values()
        # Python's `x ** 0.5` gives a complex number where NumPy's gives NaN.
        if sum(map(np.iscomplexobj, arrays)) > sum(self._outputs.is_complex):
            raise ValueError("A residual that was real at the start is complex.")
        return self._outputs.vector(arrays)

    def _compute(self, x: np.ndarray, _: bool) -> tuple[np.ndarray, Any]:
        try:
            value = self._vector(self._at(x)[0])
        except (ArithmeticError, ValueError) as error:  # As from `math.log`.
            if self.trouble is None:
                raise
            return self._undefined(f"{type(error).__name__}: {error}")
        if value.size != self.size:
            raise ValueError(
                f"The function gave {self.size} residuals at the start, and {value.size} "
                "later. Return the same points each time, with np.where for a mask."
            )
        return value, None

    def _differences(self, x: np.ndarray, value: Any, entries: Any) -> tuple[Any, Any]:
        """Check the steps against shorter ones: at first, and whenever the model has changed much.

        A share of an entry's size is too long for a narrow line at a large offset, and too short
        for a noisy model.
        """
        slopes, steps = super()._differences(x, value, entries)
        sizes = np.abs([x, np.abs(slopes).max(axis=0)])
        is_due = ((sizes > 10 * self._checked) | (sizes < self._checked / 10)).any()
        # Noise comes and goes, so once a step had to be chosen, all are checked each time.
        if self.step is not None or not (is_due or np.any(self.chosen)):
            return slopes, steps
        share = np.where(self.chosen, 1, self.eps ** (1 / 2 - 1 / (1 + self.order)))
        # This is one-sided, since a central difference may step over a line on both sides.
        others = self._slopes(
            x, value, entries, (x + 0.4 * share * steps) - x, self.order - 1
        )
        limits = np.where(self.chosen, -1 if is_due else _AGREE, self.eps**0.25)
        if (doubtful := entries[_gaps(slopes, others) > limits]).size:
            if self.order == 1:
                # Noise and curvature show on both sides. A kink ahead needs no other step.
                long, short = (
                    self._slopes(x, value, doubtful, (x - k * steps) - x) for k in (1, 0.4)
                )
                if np.all(_gaps(long, short) <= self.eps**0.25):
                    return slopes, steps
                self.order = 2  # No step gives it many digits by a forward difference.
                return self._differences(x, value, entries)
            self.chosen = self.chosen + np.zeros(x.size)
            self.chosen[doubtful], noises = zip(
                *(self._best_step(x, value, n) for n in doubtful), strict=True
            )
            self.noise = max(*noises, 0 if is_due else self.noise)
            slopes, steps = super()._differences(x, value, entries)
        if is_due:
            self._checked = np.abs([x, np.abs(slopes).max(axis=0)])
        return slopes, steps

    def _best_step(self, x: np.ndarray, value: Any, entry: int) -> tuple[float, float]:
        """Give the step at which successive slopes agree best, or 0, and the noise there."""
        best, least, last, before = (0.0, 0.0), _AGREE, 0.0, np.nan
        for share in np.exp(np.arange(np.log(0.1), np.log(10 * self.eps), -2))[::-1]:
            steps = self._inside(x, share * self._lengths(x))
            slopes = self._slopes(x, value, np.array([entry]), steps, 1)
            [gap], step = _gaps(slopes, before), abs(steps[entry])
            # Stop at a bound, or where truncation takes over: far longer steps may agree again,
            # on the slope of a background. A change far below the residuals may be only noise.
            is_notable = np.abs(slopes).max() * step > 0.1 * np.abs(value).max()
            if step < 2 * last or (
                best[0] and is_notable and gap > min(100 * least, _AGREE)
            ):
                break
            if gap < least:
                best = np.sqrt(step * last), np.std(slopes - before) * last
            # Short steps may agree by chance, if none meets a jump of an adaptive solver.
            least = _AGREE if gap > _AGREE else np.fmin(least, gap)
            last, before = step, slopes
        return best

    def aux(self, x: np.ndarray) -> Any:
        """Give the auxiliary result."""
        return self._at(x)[1]


def _gaps(slopes: np.ndarray, others: Any) -> np.ndarray:
    """Give the relative difference of each pair of columns, which is NaN if both are zero."""
    return np.abs(slopes - others).max(axis=0) / (abs(slopes) + abs(others)).max(axis=0)
