"""Callbacks that see trees, and the progress bar. Neither changes a solver's steps."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from leafwise._core.support import needs_extra, signature_of
from leafwise.optimize._objective import Function


class Watch:
    """Shows each iteration to the user's callback, in the user's units.

    Args:
        callback: A function of the tree, or of SciPy's `intermediate_result`.
        tree: Gives the tree at a vector.

    Attributes:
        describe: Gives the fields of an intermediate result at a vector.
        second: Gives the second argument of a callback that takes one, from that result.
    """

    def __init__(
        self, callback: Any = None, tree: Any = None, progress: bool = False
    ) -> None:
        self.callback, self._tree, self._progress = callback, tree, progress
        self.describe: Any = None
        self.second: Callable[[OptimizeResult], Any] | None = None
        self.stopped = self.stops_on_true = False
        self.iterations = self.evaluations = 0
        self.last: Any = None
        self._parameters: Any = {}
        if callback is not None:
            with contextlib.suppress(ValueError):  # Some builtins have no signature.
                self._parameters = signature_of(callback).parameters

    def step(self, x: np.ndarray) -> None:
        """Report an iteration, and raise `StopIteration` if the callback asks to stop."""
        self.iterations, self.last = self.iterations + 1, x
        if self.callback is None:
            return
        state = OptimizeResult(self.describe(x), x=x.copy(), params=self._tree(x))
        state.update(nit=self.iterations, nfev=self.evaluations)
        required = sum(
            p.default is inspect.Parameter.empty and p.kind.name.startswith("POSITIONAL")
            for p in self._parameters.values()
        )
        self.stopped = True  # It stays so if the callback raises.
        if set(self._parameters) == {"intermediate_result"}:
            answer = self.callback(intermediate_result=state)
        else:
            more = [self.second(state)] if self.second and required > 1 else []
            answer = self.callback(state.params, *more)
        if self.stops_on_true and answer:
            raise StopIteration
        self.stopped = False

    @contextlib.contextmanager
    def counting(self, function: Function, name: str) -> Iterator[None]:
        """Count evaluations, and show the lowest loss, since not every method reports steps."""
        lowest = np.inf
        with progress_bar(self._progress, desc=name, unit=" evaluations") as bar:

            def on_value(value: np.ndarray) -> None:
                nonlocal lowest
                self.evaluations += 1
                if bar is not None:
                    lowest = np.fmin(lowest, 0.5 * value @ value if value.ndim else value)
                    bar.set_postfix_str(f"loss={lowest:.6g}", refresh=False)
                    bar.update()

            function.watcher = on_value
            try:
                yield
            finally:
                function.watcher = None


def progress_bar(enabled: bool, **options: Any) -> Any:
    """Give a context with a tqdm bar, or with `None`."""
    if not enabled:
        return contextlib.nullcontext()
    with needs_extra("optimize", "progress=True"):
        from tqdm.auto import tqdm
    return tqdm(**options)
