"""Callbacks that see trees, and the progress bar."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.optimize

from leafwise._core import needs_extra
from leafwise.optimize._objective import Objective
from leafwise.optimize._space import Space


def tree_callback(
    callback: Callable[..., Any] | None,
    space: Space,
    describe: Callable[[np.ndarray], dict[str, Any]],
) -> Callable[..., Any] | None:
    """Adapt a callback of a tree, or of SciPy's `intermediate_result`, to one of a vector."""
    if callback is None:
        return None
    try:
        parameters = inspect.signature(callback).parameters
    except ValueError:
        parameters = {}  # type: ignore[assignment]
    required = sum(
        p.default is p.empty and p.kind.name.startswith("POSITIONAL")
        for p in parameters.values()
    )

    def on_iteration(x: np.ndarray, *more: Any) -> Any:
        if set(parameters) != {"intermediate_result"}:
            return callback(space.tree(x), *more[: max(required - 1, 0)])
        state = scipy.optimize.OptimizeResult(
            x=np.array(x), params=space.tree(x), **describe(x)
        )
        return callback(intermediate_result=state)

    return on_iteration


@contextlib.contextmanager
def progress_bar(objective: Objective, name: str, enabled: bool) -> Iterator[None]:
    """Count evaluations and show the lowest loss, since not every method reports steps."""
    if not enabled:
        yield
        return
    with needs_extra("optimize", "progress=True"):
        from tqdm.auto import tqdm
    lowest = np.inf
    with tqdm(desc=name, unit=" evaluations") as bar:

        def watch(value: np.ndarray) -> None:
            nonlocal lowest
            lowest = np.fmin(lowest, 0.5 * value @ value if value.ndim else value)
            bar.set_postfix_str(f"loss={lowest:.6g}", refresh=False)
            bar.update()

        objective.watcher = watch
        try:
            yield
        finally:
            objective.watcher = None
