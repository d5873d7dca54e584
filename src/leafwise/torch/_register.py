"""Register classes with torch, and undo that."""

import collections
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from leafwise._classes import Enum
from leafwise._core.fields import FieldType
from leafwise._core.support import is_attrs_class
from leafwise.torch import _torch_internals
from leafwise.torch._auto import Mixed
from leafwise.torch._callbacks import Callbacks, Flatten, Unflatten
from leafwise.torch._construct import traceable
from leafwise.torch._derive import check_class, derive, from_user, read_layout
from leafwise.torch._enums import is_member
from leafwise.torch._fields import MIXED
from leafwise.torch._saving import load_node, saved_as_node

_lock = threading.RLock()
_registrations: dict[type, contextlib.ExitStack] = {}
_shared: dict[Hashable, contextlib.ExitStack] = {}
_users: collections.Counter[Hashable] = collections.Counter()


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
    with _lock, contextlib.ExitStack() as undo:
        if cls in _torch_internals.NODES:
            return False
        callbacks = derive(cls) if given == (None, None, None) else from_user(cls, *given)
        layout = read_layout(cls)
        _share(undo, _torch_internals.safe_global, load_node)
        if layout and layout.names(FieldType.AUTO):
            _share(undo, _mixed_node, Mixed)
        if issubclass(cls, Enum):
            undo.enter_context(_torch_internals.guarded_by_contents(cls, is_member))
        for base in cls.__mro__:
            if is_attrs_class(base):
                _share(undo, traceable, base)
        undo.enter_context(_node(cls, f"{cls.__module__}.{cls.__qualname__}", callbacks))
        _registrations[cls] = undo.pop_all()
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


@contextlib.contextmanager
def _node(cls: type, name: str, callbacks: Callbacks) -> Iterator[None]:
    def dump(context: Any) -> Any:
        # Loading would silently give the other class.
        if _torch_internals.class_named(name) is not cls:
            raise TypeError(
                f"{name} can't be saved, because another class of that name was registered "
                "later, as when a notebook cell runs again. Rebuild the older instance, or "
                "rename one of the classes."
            )
        return callbacks.dump(context)

    with (
        _torch_internals.pytree_node(
            cls,
            callbacks.flatten,
            callbacks.unflatten,
            flatten_with_keys_fn=callbacks.flatten_with_keys,
            serialized_type_name=name,
            to_dumpable_context=dump,
            from_dumpable_context=callbacks.load,
        ),
        saved_as_node(cls),
    ):
        yield


def _mixed_node(cls: type) -> contextlib.AbstractContextManager[None]:
    return _node(cls, "leafwise.MixedContainer", MIXED)


def _share(undo: contextlib.ExitStack, change: Callable[[Any], Any], target: Any) -> None:
    """Keep the context `change(target)` open while any registration needs it."""
    key = change, target
    if key not in _shared:
        stack = contextlib.ExitStack()
        stack.enter_context(change(target))
        _shared[key] = stack
    _users[key] += 1

    @undo.callback
    def release() -> None:
        _users[key] -= 1
        if not _users[key]:
            del _users[key]
            _shared.pop(key).close()
