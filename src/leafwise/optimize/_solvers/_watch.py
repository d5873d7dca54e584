"""Callbacks that see trees, and the progress bar. Neither changes a solver's steps."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from leafwise._core.support import needs_extra, signature_of
from leafwise.optimize._objective import Function


class StoppedError(Exception):
    """The callback ends the fit. Only some of SciPy's methods would catch `StopIteration`."""


class Watch:
    """Shows each iteration to the user's callback, in the user's units.

    Args:
        callback: A function of the tree, or of SciPy's `intermediate_result`.
        tree: Gives the user's tree at a vector.
        state: Gives the fields of an intermediate result at a vector.
        method: SciPy's method, on which the forms of a callback depend.
    """

    def __init__(self, callback: Any, tree: Any, state: Any, method: Any) -> None:
        self.callback, self._tree, self._state, self._method = callback, tree, state, method
        self.counts = {"nit": 0, "nfev": 0}
        self.last: Any = None

    def moved(self, x: np.ndarray) -> None:
        """Report an iteration, unless the last one ended at `x` too."""
        if self.callback is not None and not np.allclose(x, self.last, 1e-15, 0):
            self.step(x)

    def step(self, x: np.ndarray) -> None:
        """Report an iteration."""
        self.counts["nit"] += 1
        self.last, state = x, OptimizeResult(self._state(x), **self.counts)
        state.update(x=x.copy(), params=self._tree(x))
        try:
            if self._call(state) and self._method == "trust-constr":
                raise StopIteration
        except StopIteration:
            raise StoppedError from None

    def _call(self, state: OptimizeResult) -> Any:
        parameters: Any = {}
        with contextlib.suppress(ValueError):  # Some builtins have no signature.
            parameters = signature_of(self.callback).parameters
        if set(parameters) == {"intermediate_result"}:
            return self.callback(intermediate_result=state)
        required = [p.kind.name for p in parameters.values() if p.default is p.empty]
        if sum(kind.startswith("POSITIONAL") for kind in required) < 2:
            return self.callback(state.params)
        # SciPy's `root` passes the residuals too, and trust-constr its state.
        return self.callback(state.params, state.fun if np.ndim(state.fun) else state)

    @contextlib.contextmanager
    def counting(self, function: Function, progress: bool) -> Iterator[None]:
        """Count evaluations, and show the lowest loss, since not every method reports steps."""
        lowest: Any = np.inf

        def on_value(value: np.ndarray) -> None:
            nonlocal lowest
            self.counts["nfev"] += 1
            lowest = np.fmin(lowest, 0.5 * value @ value if value.ndim else value)
            advance(1, f"loss={lowest:.6g}")

        function.watcher = on_value if progress or self.callback is not None else None
        with progress_bar(progress, unit=" evaluations") as advance:
            yield
        function.watcher = None


@contextlib.contextmanager
def progress_bar(enabled: bool, **options: Any) -> Iterator[Callable[..., None]]:
    """Give a function that advances a tqdm bar by a count, and may set a note beside it."""
    if not enabled:
        yield lambda *_: None
        return
    with needs_extra("optimize", "progress=True"):
        from tqdm.auto import tqdm

    def advance(count: int, note: str = "") -> None:
        bar.set_postfix_str(note, refresh=False)
        bar.update(count)

    with tqdm(**options) as bar:
        yield advance
