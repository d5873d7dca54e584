"""Register classes with torch, and undo that."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from leafwise._classes import Enum
from leafwise._core.fields import FieldType
from leafwise._core.support import is_attrs_class
from leafwise.torch import _torch_internals
from leafwise.torch._auto import MIXED, Mixed
from leafwise.torch._callbacks import Callbacks, Flatten, Unflatten
from leafwise.torch._construct import make_traceable
from leafwise.torch._derive import check_class, derive, from_user, read_layout
from leafwise.torch._saving import load_node, save_as_node

_lock = threading.RLock()
_registrations: dict[type, contextlib.ExitStack] = {}
_shared: dict[Hashable, tuple[contextlib.ExitStack, set[contextlib.ExitStack]]] = {}
"""For each change that registrations share: what undoes it, and those that need it."""


def register_class_flattening(
    cls: type,
    f_flatten: Flatten | None = None,
    f_unflatten: Unflatten | None = None,
    f_flatten_with_keys: Flatten | None = None,
) -> bool:
    """Make `cls` a torch pytree. Returns `False`, and does nothing, if it is one already.

    ```python
    import torch
    import leafwise as lw
    from leafwise.torch import register_class_flattening

    @lw.frozen
    class Signal:
        samples: torch.Tensor
        unit: str = lw.static(default="V")

    assert register_class_flattening(Signal)
    peaks = torch.func.vmap(lambda s: Signal(s.samples.max(), s.unit))
    assert peaks(Signal(torch.ones(4, 100))).samples.shape == (4,)
    ```

    Args:
        cls: The class. Callbacks are derived for a class that leafwise made a JAX
            pytree, a `leafwise.Enum`, a dataclass, an attrs class and a dict subclass.
            Subclasses and the classes of its fields need their own registration.
        f_flatten: Gives `(values, context)` for an instance. Pass it with `f_unflatten`.
        f_unflatten: Gives an instance for `(values, context)`.
        f_flatten_with_keys: Like `f_flatten`, with a `(key, value)` pair for each value.
            If left out, the values are keyed by position.
    """
    check_class(cls)
    given = f_flatten, f_unflatten, f_flatten_with_keys
    with _lock, contextlib.ExitStack() as on_error:
        if cls in _torch_internals.NODES:
            return False
        callbacks = derive(cls) if given == (None, None, None) else from_user(cls, *given)
        layout, undo = read_layout(cls), on_error.enter_context(contextlib.ExitStack())
        _share(undo, _torch_internals.add_safe_global, load_node)
        if layout and layout.names(FieldType.AUTO):
            _share(undo, _add_node, Mixed, "leafwise.MixedContainer", MIXED)
        if issubclass(cls, Enum):
            _torch_internals.guard_by_contents(undo, cls)
        for base in filter(is_attrs_class, cls.__mro__):
            _share(undo, make_traceable, base)
        _add_node(undo, cls, f"{cls.__module__}.{cls.__qualname__}", callbacks)
        _registrations[cls] = undo
        on_error.pop_all()
    return True


def unregister_class_flattening(cls: type) -> bool:
    """Undo `register_class_flattening`, and leave torch and the class as they were.

    ```python
    from leafwise.torch import register_class_flattening, unregister_class_flattening

    class Outputs(dict): ...

    assert register_class_flattening(Outputs)
    assert unregister_class_flattening(Outputs)
    assert not unregister_class_flattening(Outputs)
    ```

    Returns `False`, and does nothing, for a class that leafwise did not register.
    """
    check_class(cls)
    with _lock:
        if cls not in _registrations:
            return False
        _registrations.pop(cls).close()
    return True


@contextlib.contextmanager
def registered(*classes: type) -> Iterator[None]:
    """Register `classes` with torch for the length of a `with` block.

    ```python
    import dataclasses
    import torch
    from leafwise.torch import registered

    @dataclasses.dataclass
    class Line:
        slope: torch.Tensor

    with registered(Line):
        gradient = torch.func.grad(lambda line: line.slope**2)(Line(torch.tensor(3.0)))
    assert gradient.slope == 6.0
    ```

    A class that was registered before the block stays registered after it.
    """
    with contextlib.ExitStack() as undo:
        for cls in classes:
            if register_class_flattening(cls):
                undo.callback(unregister_class_flattening, cls)
        yield


def _add_node(
    undo: contextlib.ExitStack, cls: type, name: str, callbacks: Callbacks
) -> None:
    def dump(context: Any) -> Any:
        # Loading would silently give the other class.
        if _torch_internals.class_named(name) is not cls:
            raise TypeError(
                f"{name} can't be saved, because another class of that name was registered "
                "later, as when a notebook cell runs again. Rebuild the older instance, or "
                "rename one of the classes."
            )
        return callbacks.dump(context)

    _torch_internals.add_node(
        undo,
        cls,
        callbacks.flatten,
        callbacks.unflatten,
        flatten_with_keys_fn=callbacks.flatten_with_keys,
        serialized_type_name=name,
        to_dumpable_context=dump,
        from_dumpable_context=callbacks.load,
    )
    save_as_node(undo, cls)


def _share(undo: contextlib.ExitStack, change: Callable[..., None], *args: Any) -> None:
    """Make a change once, and undo it with the last registration that needs it."""
    own, users = _shared.setdefault((change, args), (contextlib.ExitStack(), set()))
    users.add(undo)

    @undo.callback
    def release() -> None:
        users.remove(undo)
        if not users:
            del _shared[change, args]
            own.close()

    if len(users) == 1:
        change(own, *args)
