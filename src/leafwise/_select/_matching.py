"""Search a tree for the parts that match a class or a predicate."""

import contextlib
import types
import typing
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_enum, is_node, is_traced
from leafwise._core.statics import is_frozen
from leafwise._select._places import Place, search

_NUMBERS = {"b": bool, "i": int, "f": float, "c": complex}


def is_type(match: Any) -> bool:
    """Tell whether `isinstance` takes `match`."""
    if typing.get_origin(match) in (typing.Union, types.UnionType):
        match = typing.get_args(match)
    return all(map(is_type, match)) if type(match) is tuple else isinstance(match, type)


def matching(match: Any, root: Place) -> list[Place]:
    """List the outermost places that match."""
    test = (lambda value: isinstance(value, match)) if is_type(match) else match
    found = []

    def enters(place: Place) -> bool:
        value = place.value
        if _matches(test, value, place):
            found.append(place)
            return False
        return not is_enum(value) if is_node(value) else is_frozen(type(value))

    list(search(root, enters))
    return found


def _matches(test: Any, value: Any, place: Place) -> bool:
    try:
        answers = [bool(test(value))]
    except Exception as error:
        raise TypeError(
            f"The predicate of find failed on the {type(value).__name__} at {place}: {error}\n"
            "It sees every part of the tree, so test the type first. Under jit it can read "
            "an array's shape, but not its values."
        ) from error
    if isinstance(value, jax.ShapeDtypeStruct) and not answers[0]:
        # It stands for an array, so the test sees it as it would see that under `jit`.
        jax.eval_shape(lambda array: answers.append(_matches(test, array, place)), value)
    elif is_traced(value) and (origin := _doubtful_origin(test, value, answers[0])):
        raise TypeError(
            f"find can't tell whether {place} matches: it is traced, and may have been a "
            f"{origin.__name__}. Search outside the trace, match both as in "
            f"find(({origin.__name__}, jax.Array)), or give the leaf an explicit dtype."
        )
    return answers[-1]


def _doubtful_origin(test: Any, tracer: Any, answer: bool) -> type | None:
    """Give a type that JAX traces like this, and for which the answer may be another."""
    kind = _NUMBERS.get(getattr(tracer.dtype, "kind", ""))
    if kind and not tracer.ndim and (kind is bool or jax.typeof(tracer).weak_type):
        # The second has the number's class but no value, so a test that reads it fails.
        for number in (kind(), type("Number", (), {"__class__": kind, "__eq__": None})()):
            try:
                if bool(test(number)) != answer:
                    return kind
            except AttributeError:  # A test that needs an array would fail outside too.
                break
            except TypeError:
                return kind
    with contextlib.suppress(Exception):
        if not answer and test(np.broadcast_to(np.zeros((), tracer.dtype), tracer.shape)):
            return np.ndarray
    return None
