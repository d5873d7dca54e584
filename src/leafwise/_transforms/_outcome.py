"""How a result that holds more than arrays leaves `jax.jit`.

The compiled function gives `{ticket: arrays}`. The ticket leads to the function that builds
the result. It is a weak reference, since JAX's global caches keep a result's treedef for long.
With `out_shardings`, it gives `(placed, {ticket: arrays})`, with a list of more arrays for
each of the shardings.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from leafwise._core.leaves import is_array, warn_of_wrapping
from leafwise._core.traversal import Form, entries_of, flatten, merge
from leafwise._transforms._jax_internals import is_eager
from leafwise._transforms._options import Options
from leafwise._transforms._watch import NamedCall, Watch
from leafwise._transforms._write_back import Scribe, returns_a_lookalike

Build: TypeAlias = Callable[[list[Any], Any], Any]
"""Makes the result from the arrays that `jax.jit` gave, and the caller's arguments."""

_REPAIR = "Return the changed object, use filter_jit(mutate=True), or change a copy."


def finish(outcome: Any, call: Any) -> Any:
    """Give what the user's function returned, from what the compiled function did."""
    build, arrays = opened(outcome)
    return build(arrays, call)


def opened(outcome: Any) -> tuple[Any, list[Any]]:
    """Give the function that builds the result, and all the arrays."""
    placed, rest = ((), outcome) if type(outcome) is dict else outcome
    ((ticket, arrays),) = rest.items()
    return ticket(), [*itertools.chain(*placed), *arrays]


def outcome_of(
    watch: Watch, result: Any, options: Options, donated: list[Any], builds: list[Build]
) -> Any:
    """Give what the compiled function returns in place of `result`. `builds` grows by one."""
    leaves, form = flatten(result)
    after = watch.returned(result, leaves, form)
    warn_of_wrapping(leaves, lambda i: f"The result of {watch.name} at {form.leaf_name(i)}")
    arrays = list(filter(is_array, leaves))
    parts = options.outputs.covered(result) if options.outputs else ()
    placed = tuple(list(filter(is_array, flatten(part)[0])) for part in parts)
    if not options.mutate:
        watch.tell(after, _REPAIR)
    build: Build
    if options.mutate or returns_a_lookalike(watch.before, after):
        scribe = Scribe(watch, arrays, in_place=options.mutate)
        if options.mutate:
            _write_back(watch, scribe, donated)
        scribe.script.result = scribe.slot_of(result)
        build, arrays = scribe.script, scribe.arrays
    else:
        build = _unflattener(leaves, form)
    ticket: Any = lambda: build  # noqa: E731
    if not is_eager():  # There, nothing is cached, and each call comes here.
        builds.append(build)
        ticket = weakref.ref(build)
    rest = {ticket: arrays[sum(map(len, placed)) :]}
    return (placed, rest) if options.outputs else rest


def _write_back(watch: Watch, scribe: Scribe, donated: list[Any]) -> None:
    changes = watch.before.changes()
    if opaque := watch.opaque_changes(changes, blanks=False):
        watch.before.restore_opaque()
        raise TypeError(
            f"{watch.name} changes {watch.listed(opaque)}, which can't be written back: "
            f"{watch.why_opaque(opaque[0])}"
        )
    changes = [change for change in changes if not change.spot.opaque]
    # The changed arguments must be as fit to leave the trace as a result is.
    try:
        leaves, form = flatten(watch.call)
    except ValueError:
        flatten(NamedCall(watch.call, watch.function))  # For readable paths.
        raise
    watch.returned(watch.call, leaves, form)
    scribe.repeat(changes)
    scribe.refresh(donated, changes)


def _unflattener(leaves: list[Any], form: Form) -> Build:
    unflatten = form.treedef.unflatten
    if all(map(is_array, leaves)):
        return lambda arrays, _: unflatten(arrays)
    entries = entries_of(leaves, form, is_array)
    return lambda arrays, _: unflatten(merge(entries, arrays))
