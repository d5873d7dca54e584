"""Context entries as JSON: the shared static encoding, and torch's own three value types."""

from typing import Any

import torch

from leafwise._encoding import dumps, loads
from leafwise.torch._statics import freeze, thaw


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
    value: Any
    match saved:
        case ["Size", list(sizes)]:
            value = torch.Size(sizes)
        case ["device", str(name)]:
            value = torch.device(name)
        case ["dtype", str(name)] if type(vars(torch).get(name)) is torch.dtype:
            value = vars(torch)[name]
        case _:
            value = loads(saved)
    return freeze(value, where)
