"""A loss on a tree, in the form that any NumPy solver takes."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import Bounds

from leafwise._select import mask
from leafwise.optimize._coordinates import Coordinates
from leafwise.optimize._modes import solver_modes, x64_is_on
from leafwise.optimize._objective import Call, Values, function_of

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

    @solver_modes()
    def __init__(
        self,
        loss: Callable[..., Any],
        params: T,
        args: Any = (),
        *,
        bounds: Any = None,
        free: Any = None,
        has_aux: bool = False,
        x64: bool | None = None,
        tie: Callable[[T], T] | None = None,
    ) -> None:
        options = {"bounds": bounds, "has_aux": has_aux, "x64": x64, "tie": tie}
        self._given = loss, params, args, options | {"free": free}, x64_is_on()
        self._coordinates = coordinates = Coordinates(params, free, bounds, tie, x64)
        self._start = coordinates.checked_start(coordinates.start)
        args = args if type(args) is tuple else (args,)
        call = Call(loss, coordinates, args, scalar=True, has_aux=has_aux)
        self._function = function_of(call)
        self._function.check_start(self._start, needs_slope=False, fits=False)
        self._values = Values(self._function)

    def __getstate__(self) -> tuple[Any, ...]:
        """Give the arguments, so that another process can trace the loss for itself."""
        loss, params, args, options, is_x64_on = self._given
        if callable(options["free"]):  # A mask stands for the selector, often a lambda.
            options = options | {"free": mask(params, options["free"])}
        return loss, params, args, options, is_x64_on

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        loss, params, args, options, is_x64_on = state
        with jax.enable_x64(is_x64_on):
            Problem.__init__(self, loss, params, args, **options)

    def _checked(self, x: ArrayLike, *, batches: bool = False) -> np.ndarray:
        vector = np.array(x, float)
        if vector.shape[-1:] != self._start.shape or (vector.ndim > 1 and not batches):
            raise ValueError(
                f"Expected a vector of length {self._start.size}, got the shape {vector.shape}."
            )
        return vector

    @property
    def x0(self) -> np.ndarray:
        """The start. A complex parameter takes two entries."""
        return self._start.copy()

    @property
    def bounds(self) -> Bounds:
        """The bounds, with the vectors `lb` and `ub`. They are infinite where none is set."""
        return Bounds(self._coordinates.low.copy(), self._coordinates.high.copy())

    @property
    def names(self) -> list[str]:
        """A name for each entry of the vector."""
        return list(self._coordinates.names)

    @solver_modes()
    def fun(self, x: ArrayLike) -> float:
        """Give the loss."""
        return float(self._function.value(self._checked(x)))

    def jac(self, x: ArrayLike) -> np.ndarray:
        """Give the gradient."""
        return self.value_and_grad(x)[1]

    @solver_modes()
    def value_and_grad(self, x: ArrayLike) -> tuple[float, np.ndarray]:
        """Give the loss and the gradient, as SciPy's `jac=True` expects."""
        gradient = self._function.derivative(x := self._checked(x)).copy()
        return float(self._function.value(x)), gradient

    @solver_modes()
    def hessp(self, x: ArrayLike, p: ArrayLike) -> np.ndarray:
        """Give the product of the Hessian at `x` with the vector `p`."""
        return self._function.hessp(self._checked(x), self._checked(p))

    @solver_modes()
    def unravel(self, x: ArrayLike) -> T:
        """Give the tree at `x`. Leading axes, as of a population, become those of leaves."""
        return self._values.tree(self._checked(x, batches=True))
