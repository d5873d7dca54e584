"""What torch needs to know about one class, and the JSON for the entries of a context.

That is the shared encoding of statics, and torch's own three types of value.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from leafwise._encoding import dumps, loads
from leafwise.torch._statics import freeze, thaw

Flatten = Callable[[Any], tuple[list[Any], Any]]
Unflatten = Callable[[Any, Any], Any]


class Callbacks(NamedTuple):
    """The three pytree callbacks, and the two that turn a context into JSON and back."""

    flatten: Flatten
    unflatten: Unflatten
    flatten_with_keys: Flatten
    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]


def dump_entry(entry: Any, where: str) -> Any:
    """Give the JSON data for an entry, or raise a `TypeError` that names `where`."""
    value = thaw(entry)
    if type(value) is torch.Size:
        return ["Size", list(value)]
    if type(value) is torch.dtype or type(value) is torch.device:
        return [type(value).__name__, str(value).removeprefix("torch.")]
    return dumps(value, where)


def load_entry(saved: Any, where: str) -> Any:
    """Undo `dump_entry`."""
    match saved:
        case ["Size", list(sizes)]:
            return freeze(torch.Size(sizes), where)
        case ["device", str(name)]:
            return freeze(torch.device(name), where)
        case ["dtype", str(name)] if type(vars(torch).get(name)) is torch.dtype:
            return freeze(vars(torch)[name], where)
    return freeze(loads(saved), where)
