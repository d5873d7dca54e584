"""Choose the callbacks for a class: derived from its declaration, or a user's own."""

import dataclasses
import re
from collections.abc import MutableSet
from typing import Any

import attrs

from leafwise._classes import Enum
from leafwise._core import fields
from leafwise._core.support import signature_of
from leafwise._encoding import dumps, loads
from leafwise.torch._callbacks import Callbacks, Flatten, Unflatten
from leafwise.torch._dicts import dict_callbacks
from leafwise.torch._enums import enum_callbacks
from leafwise.torch._fields import field_callbacks
from leafwise.torch._torch_internals import SequenceKey

_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_CODEC = "context_codec"


def make_flattening_function_for_dataclass(
    cls: type, supported: MutableSet[type]
) -> tuple[Flatten, Flatten, Unflatten]:
    """Make the three torch callbacks for `cls`, without registering them.

    ```python
    import dataclasses
    import torch
    from leafwise.torch import make_flattening_function_for_dataclass

    @dataclasses.dataclass
    class HiddenState:
        h: torch.Tensor

    flatten, with_keys, unflatten = make_flattening_function_for_dataclass(HiddenState, set())
    assert flatten.__name__ == "flatten_hidden_state"
    assert unflatten(*flatten(HiddenState(torch.ones(2)))).h.shape == (2,)
    ```

    Args:
        cls: A dataclass, or any other class for which
            [`register_class_flattening`][leafwise.torch.register_class_flattening]
            derives callbacks.
        supported: A set, to which `cls` is added.

    Returns:
        Flatten, flatten-with-keys and unflatten. `register_class_flattening` takes the
        last two in the other order.
    """
    check_class(cls)
    made = derive(cls)
    suffix = _WORD_START.sub("_", cls.__name__).lower()
    for name in ("flatten", "flatten_with_keys", "unflatten"):
        function = getattr(made, name)
        function.__name__ = function.__qualname__ = f"{name}_{suffix}"
    # For `from_user`, so that these callbacks save as the derived ones do.
    vars(made.flatten)[_CODEC] = made.dump, made.load
    supported.add(cls)
    return made.flatten, made.flatten_with_keys, made.unflatten


def check_class(cls: object) -> None:
    """Refuse what is no class."""
    if not isinstance(cls, type):
        raise TypeError(f"Expected a class, got {cls!r}. Pass type(obj), not obj.")


def read_layout(cls: type) -> fields.Layout | None:
    """Give the layout that leafwise has for `cls`, or the one that its fields declare."""
    if layout := fields.layout_of(cls):
        return layout
    if issubclass(cls, dict) or not (attrs.has(cls) or dataclasses.is_dataclass(cls)):
        return None
    read = [fields.read_field(cls, each) for each in fields.declared_fields(cls)]
    return fields.Layout(cls, tuple(read))


def derive(cls: type) -> Callbacks:
    """Make the callbacks for `cls` from what it declares."""
    if issubclass(cls, Enum):
        return enum_callbacks(cls)
    if issubclass(cls, dict):
        return dict_callbacks(cls)
    if layout := read_layout(cls):
        fields.check_buildable(layout)
        return field_callbacks(layout)
    raise TypeError(
        f"{cls.__name__} is no attrs class, dataclass, dict subclass or leafwise.Enum, so "
        "its parts are unknown. List them with leafwise.register_generic, or pass "
        "f_flatten and f_unflatten."
    )


def from_user(cls: type, flatten: Any, unflatten: Any, flatten_with_keys: Any) -> Callbacks:
    """Check a user's callbacks, and add the missing ones."""
    _check_callback(cls, "f_flatten", flatten, "obj")
    _check_callback(cls, "f_unflatten", unflatten, "values", "context")

    def by_position(obj: Any) -> tuple[list[Any], Any]:
        values, context = flatten(obj)
        return [(SequenceKey(i), value) for i, value in enumerate(values)], context

    def dump(context: Any) -> str:
        return dumps(context, f"The context of {cls.__name__}")

    if flatten_with_keys is None:
        flatten_with_keys = by_position
    _check_callback(cls, "f_flatten_with_keys", flatten_with_keys, "obj")
    codec = getattr(flatten, _CODEC, (dump, loads))
    return Callbacks(flatten, unflatten, flatten_with_keys, *codec)


def _check_callback(cls: type, name: str, function: Any, *parameters: str) -> None:
    try:
        signature_of(function).bind(*parameters)
    except ValueError:
        pass  # Some built-in functions have no signature.
    except TypeError:
        raise TypeError(
            f"{name} for {cls.__name__} must be a function of ({', '.join(parameters)}), got "
            f"{getattr(function, '__name__', function)!r}. Pass flatten, unflatten and "
            "flatten-with-keys in that order, or no callback at all."
        ) from None
