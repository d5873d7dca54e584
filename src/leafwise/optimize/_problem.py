"""A loss on a tree, in the form that any NumPy solver takes."""

import contextlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
import scipy.optimize
from numpy.typing import ArrayLike

from leafwise.optimize._objective import Objective
from leafwise.optimize._space import Space

T = TypeVar("T")


class Problem(Generic[T]):
    """`loss(params, *args)` as compiled functions of a float64 NumPy vector.

    ```python
    import scipy.optimize
    from leafwise.optimize import Problem

    problem = Problem(lambda p: (p["x"] - 2) ** 2, {"x": 0.0}, bounds=(-5, 5))
    found = scipy.optimize.differential_evolution(problem.fun, problem.bounds, rng=0)
    assert abs(problem.unravel(found.x)["x"] - 2) < 1e-3
    ```

    The arguments are those of [`minimize`][leafwise.optimize.minimize].
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        params: T,
        args: Any = (),
        *,
        bounds: Any = None,
        free: Any = None,
        has_aux: bool = False,
        x64: bool = False,
    ) -> None:
        self._space = Space(params, free, bounds, x64)
        self._objective = Objective(loss, self._space, args, has_aux=has_aux, scalar=True)
        self._uses_gradient = False
        # One compilation then serves both. A loss without a gradient is fine until `jac`.
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            self._objective.value_and_grad(self._space.x0)
        self._objective.check_start(self._objective.value(self._space.x0))

    @property
    def x0(self) -> np.ndarray:
        """The start. A complex parameter takes two entries."""
        return self._space.x0.copy()

    @property
    def bounds(self) -> scipy.optimize.Bounds:
        """The bounds, with the vectors `lb` and `ub`. They are infinite where none is set."""
        return scipy.optimize.Bounds(self._space.low.copy(), self._space.high.copy())

    @property
    def names(self) -> list[str]:
        """A name for each entry of the vector."""
        return list(self._space.names)

    def fun(self, x: ArrayLike) -> float:
        """Give the loss."""
        if self._uses_gradient:  # The solver is about to ask for it at the same point.
            return self.value_and_grad(x)[0]
        return float(self._objective.value(x))

    def jac(self, x: ArrayLike) -> np.ndarray:
        """Give the gradient."""
        return self.value_and_grad(x)[1]

    def value_and_grad(self, x: ArrayLike) -> tuple[float, np.ndarray]:
        """Give the loss and the gradient, as SciPy's `jac=True` expects."""
        result = self._objective.value_and_grad(x)
        self._uses_gradient = True
        return result

    def hessp(self, x: ArrayLike, p: ArrayLike) -> np.ndarray:
        """Give the product of the Hessian at `x` with the vector `p`."""
        return self._objective.hessp(x, p)

    def unravel(self, x: ArrayLike) -> T:
        """Give the tree at `x`. Leading axes, as of a population, become those of leaves."""
        return self._space.tree(x)
