"""Short, indented text for trees that hold large arrays."""

import dataclasses
import math
import threading
import types
from typing import Any

import jax
import numpy as np

from leafwise._core.fields import declared_fields
from leafwise._core.leaves import (
    describe,
    is_array,
    is_container,
    is_key,
    is_node,
    is_shaped,
    why_unreadable,
)

_WIDTH = 88
_SMALL_ARRAY = 10
_MAX_LEVELS = 64
_MAX_ITEMS = 100

_printing = threading.local()


class _Text(str):
    """Stands for a value whose text is already decided."""

    __repr__ = str.__str__


_UNSET = _Text("<unset>")


def instance_repr(self: Any) -> str:
    """Show the fields, with large arrays as their dtype and shape."""
    return _format(self, _record_items(self), 0)


def treescope_repr(self: Any, path: str | None, subtree_renderer: Any) -> Any:
    """Render the fields in Treescope."""
    import treescope  # Only Treescope calls this.

    render = treescope.repr_lib.render_object_constructor
    return render(type(self), _shown_fields(self), path, subtree_renderer)


def pretty(value: Any) -> str:
    """Give any value as a field of an instance is shown."""
    return _format(value, _items(value), 0)


def brief(value: Any, limit: int = 60) -> str:
    """Give `value` on one short line, for messages and tables."""
    text = " ".join(line.strip() for line in pretty(value).splitlines())
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def _array_text(array: Any) -> str:
    """Give the dtype and shape, and the values if they are few and at hand."""
    if reason := why_unreadable(array):
        return f"{describe(array)} <{reason}>"
    if is_key(array) or not 0 < math.prod(array.shape) <= _SMALL_ARRAY:
        return describe(array)
    with jax.transfer_guard_device_to_host("allow"):
        return f"{describe(array)} {_values_text(np.asarray(array))}"


def _values_text(values: Any) -> str:
    return f"[{', '.join(map(_values_text, values))}]" if values.ndim else str(values[()])


def _shown_fields(obj: Any) -> dict[str, Any]:
    shown = {}
    for field in (field for field in declared_fields(type(obj)) if field.repr):
        value = getattr(obj, field.name, _UNSET)
        is_custom = callable(field.repr) and value is not _UNSET
        shown[field.name] = _Text(field.repr(value)) if is_custom else value
    return shown


_Items = tuple[str, list[tuple[str, Any]], str]
"""An opening, the labelled values, and a closing."""


def _record_items(obj: Any) -> _Items:
    name = type(obj).__qualname__.rpartition(">.")[2]
    return f"{name}(", [(f"{key}=", item) for key, item in _shown_fields(obj).items()], ")"


def _items(value: Any) -> _Items | None:
    cls: Any = type(value)
    generated = hasattr(cls.__repr__, "__wrapped__") and dataclasses.is_dataclass(cls)
    if cls.__repr__ is instance_repr or (generated and is_node(value)):
        return _record_items(value)
    if not is_container(value):
        return None
    if isinstance(value, dict):
        items = [(f"{key!r}: ", item) for key, item in value.items()]
        return ("{", items, "}") if cls is dict else (f"{cls.__name__}({{", items, "})")
    if cls in (list, tuple):
        items = [("", item) for item in value]
        return ("[", items, "]") if cls is list else ("(", items, ")")
    labels = [f"{name}=" for name in value._fields]
    return f"{cls.__name__}(", list(zip(labels, value, strict=True)), ")"


def _atom(value: Any) -> str:
    if isinstance(value, types.FunctionType) or type(value).__name__ == "custom_jvp":
        return f"<function {getattr(value, '__name__', '')}>"
    if is_node(value) or not is_shaped(value):
        return repr(value)
    is_small = math.prod(value.shape) <= _SMALL_ARRAY
    if is_array(value) or isinstance(value, jax.ShapeDtypeStruct):
        return repr(value) if is_small and _has_own_text(value) else _array_text(value)
    return repr(value) if is_small else f"{type(value).__name__} {describe(value)}"


def _has_own_text(array: Any) -> bool:
    """Tell whether an array is of a subclass that prints more, such as a unit or a mask."""
    cls = type(array)
    own = issubclass(cls, np.ndarray) and cls.__repr__ is not np.ndarray.__repr__
    return own and not cls.__module__.startswith("jax")


def _format(value: Any, items: _Items | None, level: int, label: str = "") -> str:
    if items is None:
        return label + _atom(value)
    opening, labelled, closing = items
    # Per thread, so that a cycle through another class's `repr` is seen too.
    active = vars(_printing).setdefault("ids", set())
    if id(value) in active or len(active) >= _MAX_LEVELS:
        return f"{label}{opening}...{closing}"
    if len(labelled) > _MAX_ITEMS and is_container(value):
        more = f"<{len(labelled) - _MAX_ITEMS} more>"
        labelled = [*labelled[:_MAX_ITEMS], ("", _Text(more))]
    active.add(id(value))
    try:
        texts = [_format(item, _items(item), level + 1, name) for name, item in labelled]
    finally:
        active.discard(id(value))
    comma = "," if opening == "(" and len(texts) == 1 else ""
    line = f"{label}{opening}{', '.join(texts)}{comma}{closing}"
    if not texts or ("\n" not in line and 4 * level + len(line) < _WIDTH):
        return line
    body = "".join(f"\n{text}," for text in texts).replace("\n", "\n    ")
    return f"{label}{opening}{body}\n{closing}"
