"""The record of what torch needs to know about one class."""

from collections.abc import Callable
from typing import Any, NamedTuple

Flatten = Callable[[Any], tuple[list[Any], Any]]
Unflatten = Callable[[Any, Any], Any]


class Callbacks(NamedTuple):
    """The three pytree callbacks, and the two that turn a context into JSON and back."""

    flatten: Flatten
    unflatten: Unflatten
    flatten_with_keys: Flatten
    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]
