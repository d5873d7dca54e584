"""The filters, with jarp's name for their argument."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from leafwise import tree

P = ParamSpec("P")
R = TypeVar("R")


def is_data(obj: object) -> bool:
    """Tell whether an `auto()` field makes `obj` a child."""
    return tree.is_data(obj)


def is_leaf(obj: object) -> bool:
    """Tell whether `obj` is an array or `None`."""
    return tree.is_leaf(obj)


def partition(obj: Any) -> tuple[list[Any], tree.AuxData]:
    """Give the leaves of `obj`, with `None` in static positions, and all the rest."""
    return tree.partition(obj)


def knowing_is_data(function: Callable[P, R], module: str) -> Callable[P, R]:
    """Let `function` take this module's `is_data` for the default of its `filter_spec`.

    Only the default looks inside containers, and it is recognized by identity.
    """

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> R:
        if options.get("filter_spec") is is_data:
            del options["filter_spec"]
        return function(*args, **options)

    call.__module__ = module
    return call
