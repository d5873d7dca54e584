"""The values of a solution and their errors, in a form that can be stored."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from leafwise.optimize._errors._covariance import Dense, Sparse


@dataclasses.dataclass(frozen=True)
class Spread:
    """The varying leaves of a solution and their errors, without any of the user's functions.

    Stored results hold these fields by name, so a new field needs a default.

    Attributes:
        indices: The positions of those leaves in the tree.
        names: A name for each of their entries.
        sources: For each entry, the entry of `x` that it is, or -1.
        values: The entries, as doubles.
        slopes: Their derivatives by `x`, unless they are `x` itself.
        covariance: Gives that of `x`, if the fit has errors. A large one is computed late.
        is_absolute: Whether the size of the noise was given, and not estimated.
        is_tied: The entries that `tie` computes. By default, all that have no source.
        is_held: The entries that `free` holds.
        edges: The paths of the leaves that lie on the edge of their domain.
        jac: The scheme of differences, if JAX can't trace the user's functions.
        errordef: The rise of the loss at one standard error.
        dof: The degrees of freedom of that estimate. It is infinite if the noise was given.
    """

    indices: tuple[int, ...]
    names: list[str]
    sources: np.ndarray
    values: np.ndarray
    slopes: np.ndarray | None = None
    covariance: Callable[[], Dense | Sparse] | None = None
    is_double: bool = True
    is_absolute: bool = True
    is_robust: bool = False
    is_tied: Any = True
    is_held: Any = False
    edges: tuple[str, ...] = ()
    jac: str | None = None
    errordef: Any = None
    dof: Any = np.inf

    def errors(self, slopes: np.ndarray | None = None) -> np.ndarray:
        """Give the errors of the entries, or of quantities with these `slopes` by the entries."""
        if self.covariance is None:
            return np.full(self.values.shape, np.nan)
        if self.slopes is not None:
            slopes = self.slopes if slopes is None else slopes @ self.slopes
        with np.errstate(all="ignore"):
            return self.covariance().errors(slopes)

    def as_plain(self) -> dict[str, Any]:
        """Give plain data, so that a stored result names no private class."""
        return {**vars(self), "covariance": self.covariance and vars(self.covariance())}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Spread":
        """Undo `as_plain`."""
        if fields := plain["covariance"]:
            kind = Sparse if "jacobian" in fields else Dense
            plain = {**plain, "covariance": functools.partial(kind, **fields)}
        return cls(**plain)
