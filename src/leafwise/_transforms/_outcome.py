"""How a result that holds more than arrays leaves `jax.jit`."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.tree_util as jtu

from leafwise._core import Form, entries_of, flatten, is_array, merge
from leafwise._transforms._options import Shardings

Build: TypeAlias = Callable[[list[Any], Any], Any]
"""Makes the result from the arrays that `jax.jit` gave, and the caller's arguments."""


@jtu.register_static
class Ticket:
    """Stands for a `Build` in the result's treedef, which JAX's global caches keep for long.

    The `Build` holds the user's statics, so it lives in `keeper`, and goes with that.
    """

    def __init__(self, build: Build, keeper: list[Build]) -> None:
        self.redeem: Callable[[], Any] = weakref.ref(build)
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            self.redeem = lambda: build  # Nothing is cached, and each call comes here.
        else:
            keeper.append(build)


class Outcome(NamedTuple):
    """A result whose structure is known before the trace, as `out_shardings` needs."""

    arrays: list[Any]
    placed: tuple[list[Any], ...]
    """More arrays: those that each of the `out_shardings` covers."""
    ticket: Ticket


def finish(result: Any, call: Any) -> Any:
    """Give what the user's function returned, from what the compiled function did."""
    if type(result) is not Outcome:
        return result
    arrays, placed, ticket = result
    if placed:
        arrays = [*itertools.chain(*placed), *arrays]
    return ticket.redeem()(arrays, call)


def placed_arrays(result: Any, shardings: Shardings | None) -> tuple[list[Any], ...]:
    """Give the arrays of `result` that each of the shardings covers."""
    parts = shardings.covered(result) if shardings else ()
    return tuple(list(filter(is_array, flatten(part)[0])) for part in parts)


def packed(result: Any, shardings: Shardings | None, keeper: list[Build]) -> Any:
    """Give what the compiled function returns in place of `result`."""
    leaves, form = flatten(result)
    arrays = list(filter(is_array, leaves))
    if len(arrays) < len(leaves):
        build = _builder(form, entries_of(leaves, form, is_array))
    elif form.classes or shardings:
        build = _builder(form, None)
    else:
        return result
    placed = placed_arrays(result, shardings)
    return Outcome([] if shardings else arrays, placed, Ticket(build, keeper))


def _builder(form: Form, entries: tuple[Any, ...] | None) -> Build:
    unflatten = form.treedef.unflatten
    if entries is None:
        return lambda arrays, _: unflatten(arrays)
    return lambda arrays, _: unflatten(merge(entries, arrays))
