"""Callbacks for a `leafwise.Enum`, which crosses torch as it does JAX: as one int32 leaf."""

from typing import Any

import torch

from leafwise._classes import UNKNOWN
from leafwise.torch._callbacks import Callbacks
from leafwise.torch._torch_internals import GetAttrKey, is_readable

_KEY = GetAttrKey("value")


def enum_callbacks(cls: Any) -> Callbacks:
    """Make the callbacks for an enum class."""
    members = {member.value: member for member in cls}
    values = {member.name: member.value for member in cls}

    def flatten(obj: Any) -> tuple[list[Any], None]:
        if obj._name_ == UNKNOWN:  # A traced or batched enum.
            return [obj._value_], None
        return [torch.full((), obj._value_, dtype=torch.int32)], None

    def flatten_with_keys(obj: Any) -> tuple[list[Any], None]:
        return [(_KEY, flatten(obj)[0][0])], None

    def unflatten(values: Any, context: None) -> Any:
        (leaf,) = values
        if cls.__resolve__ and is_readable(leaf) and leaf.dtype == torch.int32:
            if leaf.ndim == 0 and (value := leaf.item()) in members:
                return members[value]
        obj = object.__new__(cls)
        obj._value_, obj._name_ = leaf, UNKNOWN
        return obj

    def load(saved: Any) -> None:
        # The program holds the numbers, which must still mean the same members.
        if not saved.items() <= values.items():
            raise ValueError(
                f"{cls.__name__} was saved with the members {saved}, and now has {values}. "
                "Restore their values, or export the program again."
            )

    return Callbacks(flatten, unflatten, flatten_with_keys, lambda _: values, load)
