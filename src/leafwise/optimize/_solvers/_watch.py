"""Callbacks that see trees, and the progress bar."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from leafwise._core.support import needs_extra, signature_of
from leafwise.optimize._tracing._objective import Objective


class Watch:
    """Shows each iteration to the user's callback, in the user's units.

    Args:
        callback: A function of the tree, or of SciPy's `intermediate_result`.
        tree: Gives the tree at a vector.
        describe: Gives the fields of an intermediate result at a vector.
        second: Gives the second argument of a callback that takes one, from that result.
    """

    def __init__(
        self,
        callback: Callable[..., Any] | None = None,
        tree: Any = None,
        describe: Any = None,
        second: Callable[[OptimizeResult], Any] | None = None,
    ) -> None:
        self.callback, self._tree, self._describe, self._second = (
            callback,
            tree,
            describe,
            second,
        )
        self.stopped, self.stops_on_true = False, False
        self.iterations = self.evaluations = 0
        self._last: np.ndarray | None = None
        parameters: Any = {}
        if callback is not None:
            with contextlib.suppress(ValueError):  # Some builtins have no signature.
                parameters = signature_of(callback).parameters
        self._wants_result = set(parameters) == {"intermediate_result"}
        required = sum(
            p.default is inspect.Parameter.empty and p.kind.name.startswith("POSITIONAL")
            for p in parameters.values()
        )
        self._wants_second = second is not None and required > 1

    def step(self, x: np.ndarray, **fields: Any) -> bool:
        """Report an iteration, and tell whether the callback asks to stop."""
        self.iterations += 1
        self._last = x
        if self.callback is None:
            return False
        arguments = [self._tree(x)]
        if self._wants_result or self._wants_second:
            state = OptimizeResult(
                fields, x=x.copy(), params=arguments[0], **self._describe(x)
            )
            state.update(nit=self.iterations, nfev=self.evaluations)
        try:
            if self._wants_result:
                answer = self.callback(intermediate_result=state)
            else:
                more = [self._second(state)] if self._second and self._wants_second else []
                answer = self.callback(*arguments, *more)
            self.stopped = self.stops_on_true and bool(answer)
        except StopIteration:
            self.stopped = True
        return self.stopped

    def for_scipy(self, to_user: Callable[[np.ndarray], np.ndarray]) -> Any:
        """Give a callback of the solver's vector, or `None` if there is nothing to call."""

        def on_iteration(z: np.ndarray, *_: Any) -> None:
            if self.step(to_user(z)):
                raise StopIteration

        return on_iteration if self.callback else None

    def run(self, solver: Callable[..., OptimizeResult], *arguments: Any) -> OptimizeResult:
        """Run a solver. Some of SciPy's let the callback's `StopIteration` through."""
        iterations, evaluations = self.iterations, self.evaluations
        try:
            return solver(*arguments)
        except StopIteration:
            if not self.stopped:
                raise
        return OptimizeResult(
            x=self._last,
            success=False,
            status=99,
            message="`callback` raised `StopIteration`.",
            nit=self.iterations - iterations,
            nfev=self.evaluations - evaluations,
        )


@contextlib.contextmanager
def progress_bar(enabled: bool, **options: Any) -> Iterator[Any]:
    """Give a tqdm bar, or `None`."""
    if not enabled:
        yield None
        return
    with needs_extra("optimize", "progress=True"):
        from tqdm.auto import tqdm
    with tqdm(**options) as bar:
        yield bar


@contextlib.contextmanager
def watching(
    objective: Objective, watch: Watch, name: str, progress: bool
) -> Iterator[None]:
    """Count evaluations, and show the lowest loss, since not every method reports steps."""
    lowest = np.inf
    with progress_bar(progress, desc=name, unit=" evaluations") as bar:

        def on_value(value: np.ndarray) -> None:
            nonlocal lowest
            watch.evaluations += 1
            if bar is not None:
                lowest = np.fmin(lowest, 0.5 * value @ value if value.ndim else value)
                bar.set_postfix_str(f"loss={lowest:.6g}", refresh=False)
                bar.update()

        objective.watcher = on_value
        try:
            yield
        finally:
            objective.watcher = None
