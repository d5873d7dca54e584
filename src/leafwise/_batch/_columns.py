"""Line up the leaves of several trees that must match."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from leafwise._batch._dtypes import check_promotion
from leafwise._compare import mismatch, same_static
from leafwise._core.leaves import JAX_TYPES, check_narrowing, is_numeric, is_shaped
from leafwise._core.traversal import Form, flatten
from leafwise._text import brief

Column = tuple[Any, ...]
Compute = Callable[[list[Any]], list[Any]]

_CHUNK = 256
_DTYPE = operator.attrgetter("aval.dtype")  # Unlike `.dtype`, this runs no Python code.
_ERRORS = (TypeError, ValueError, OverflowError)


def map_columns(
    trees: Sequence[Any],
    names: Sequence[str],
    compute: Compute,
    is_constant: Callable[[int, Column], bool],
    check_dtypes: Callable[[Column, Callable[[], str]], None] = check_promotion,
) -> Any:
    """Rebuild the trees' common structure from `compute` of their numeric leaves.

    Other leaves must be equal, and pass through, as do those that are `is_constant`. A
    column of JAX arrays can be constant only if it repeats one array.
    """
    flattened = [flatten(tree) for tree in trees]
    form = flattened[0][1]
    for name, tree, (_, other) in zip(names, trees, flattened, strict=True):
        if other != form:
            heading = f"{names[0]} and {name} must have the same structure and statics:"
            raise ValueError(mismatch(heading, trees[0], tree))
    rows = [leaves for leaves, _ in flattened]
    columns = dict(enumerate(zip(*rows, strict=True)))
    all_jax = JAX_TYPES.issuperset(map(type, itertools.chain(*rows)))
    if not all_jax:
        columns = {
            i: each for i, each in columns.items() if _is_numeric(each, names, form, i)
        }
    if not all_jax or any(map(operator.is_, rows[0], rows[-1])):
        columns = {i: each for i, each in columns.items() if not is_constant(i, each)}
    if not (all_jax and _have_the_same_dtypes(rows)):
        for index, column in columns.items():
            check_dtypes(column, functools.partial(form.leaf_name, index))
    return rebuild(form, rows[0], columns, compute)


def rebuild(form: Form, leaves: list[Any], inputs: dict[int, Any], compute: Compute) -> Any:
    """Build a tree from `leaves`, with `compute` of the `inputs` at their positions.

    `compute` gets the inputs in chunks, which keeps compile time linear.
    """
    results, wanted = list(leaves), list(inputs)
    for start in range(0, len(wanted), _CHUNK):
        chunk = wanted[start : start + _CHUNK]
        try:
            computed = compute([inputs[index] for index in chunk])
        except _ERRORS:
            for index in chunk:
                _name_failure(compute, inputs[index], form, index)
            raise
        for index, result in zip(chunk, computed, strict=True):
            results[index] = result
    return form.unflatten(results)


def _have_the_same_dtypes(rows: list[list[Any]]) -> bool:
    first, *others = (list(map(_DTYPE, row)) for row in rows)
    return all(other == first for other in others)


def _is_numeric(column: Column, names: Sequence[str], form: Form, index: int) -> bool:
    for leaf in column:
        check_narrowing(leaf, functools.partial(form.leaf_name, index))
        if is_shaped(leaf) and not isinstance(leaf, (jax.Array, np.ndarray, np.generic)):
            raise TypeError(
                f"{form.leaf_name(index)} is a {type(leaf).__name__}, not a JAX or NumPy "
                "array. Convert the tree first, as leafwise.torch.to_jax does."
            )
    if all(map(is_numeric, column)):
        return True
    for name, leaf in zip(names, column, strict=True):
        if not same_static(column[0], leaf):
            raise ValueError(
                f"At {form.leaf_name(index)}, {names[0]} has "
                f"{brief(column[0])} and {name} has {brief(leaf)}. Leaves that are no "
                "arrays must be equal. For a choice that varies, use a leafwise.Enum."
            )
    return False


def _name_failure(compute: Compute, given: Any, form: Form, index: int) -> None:
    try:
        compute([given])
    except _ERRORS as error:
        where = form.leaf_name(index)
        if isinstance(error, OverflowError):
            raise ValueError(
                f"{where} holds a Python int that JAX's integers can't hold. Make it a "
                "float, or turn on x64 mode."
            ) from error
        if isinstance(error, ValueError) and type(error) is not ValueError:
            error.add_note(f"At {where}.")  # JAX's own, as for strict promotion.
            raise error from None
        raise ValueError(f"At {where}: {str(error).splitlines()[0]}") from error
