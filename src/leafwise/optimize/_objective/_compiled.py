"""Compiled code, shared between fits whose computation is the same."""

import collections
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from leafwise.optimize._modes import standard_promotion
from leafwise.optimize._objective._trace import Trace


class _Recent:
    """The executables used last. They hold no trace, and so none of the user's arrays."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, function: Callable[..., Any], arguments: Any) -> Any:
        """Give `function` compiled for `arguments`, which `key` must identify."""
        leaves = jax.tree.leaves(arguments)
        key = (
            key,
            tuple([(x.shape, x.dtype, getattr(x, "sharding", None)) for x in leaves]),
            # Any of JAX's settings may change how it differentiates or compiles.
            tuple(jax.config.values.values()),
        )
        with self._lock:
            found = self._entries.pop(key, None)
        if found is None:
            # The lambda is new, so JAX has no trace of it to reuse.
            found = jax.jit(lambda *each: function(*each)).lower(*arguments).compile()
        with self._lock:
            self._entries[key] = found
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        return found


_PLAIN = _Recent(128)
# These keys hold callbacks, and with them whatever the callbacks close over.
_WITH_OBJECTS = _Recent(6)


def compiled(
    trace: Trace, kind: Hashable, program: Callable[..., Sequence[Any]], arguments: Any
) -> Callable[..., Any]:
    """Compile a `program` that is built on `trace` alone, in the way that `kind` names."""
    with standard_promotion():
        if not trace.survey.hides_rules:
            return _cache_for(trace).get((trace.survey.key, kind), program, arguments)
        # Custom rules show only once they have been applied, so trace the program too.
        leaves, treedef = jax.tree.flatten(arguments)
        whole = Trace.of(
            lambda *each: program(*jax.tree.unflatten(treedef, each)), leaves, 0
        )
        constants = jax.device_put(whole.constants)
        run = _cache_for(whole).get(whole.survey.key, whole, (constants, leaves))
    return lambda *each: run(constants, jax.tree.leaves(each))


def _cache_for(trace: Trace) -> _Recent:
    return _WITH_OBJECTS if trace.survey.holds_objects else _PLAIN
