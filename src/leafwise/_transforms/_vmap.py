"""`vmap` for functions whose arguments and results hold more than arrays."""

import functools
import re
import types
from collections.abc import Callable, Hashable
from typing import Any, overload

import jax
import jax.numpy as jnp
import jax.tree_util as jtu

from leafwise._batch import Batch, is_axis
from leafwise._core.leaves import check_narrowing, describe, is_array, path_text
from leafwise._core.statics import freeze, thaw
from leafwise._core.traversal import flatten, flatten_with_paths, steps_of
from leafwise._select import covering, prefix_places
from leafwise._transforms._graph import rejoin
from leafwise._transforms._naming import parameter_names, spelled
from leafwise._transforms._outcome import call_on_copies
from leafwise._transforms._per_function import is_model, note_recipe
from leafwise._transforms._transformed import Transformed, check_callable


@overload
def filter_vmap(
    fun: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
) -> Callable[..., Any]: ...
@overload
def filter_vmap(
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def filter_vmap(
    fun: Callable[..., Any] | None = None,
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
) -> Any:
    """Map `fun` over the arrays among its arguments, and keep the rest static.

    ```python
    import jax
    import leafwise as lw

    def make(key, width):
        return {"w": jax.random.normal(key, (width,)), "activation": "relu"}

    ensemble = lw.filter_vmap(make)(jax.random.split(jax.random.key(0), 8), 3)
    assert ensemble["w"].shape == (8, 3) and ensemble["activation"] == "relu"
    ```

    Every row gets the same statics, Python numbers and single enum members. In the
    result, arrays and enums get the axis, and all other leaves come back as they are.

    Args:
        fun: Any callable. Its own arrays, if it has any, are not mapped. If it is a
            pytree, such as a model, so is the result.
        in_axes: An int, `None` for no axis, or a tuple with one entry per positional
            argument. An entry may be a prefix tree of these, in which a dict may stand
            for a class. Keyword arguments are mapped over axis 0, as in `jax.vmap`.
        out_axes: An int, `None`, or such a prefix tree of the result.
        axis_name: A name for collectives such as `jax.lax.psum`.
        axis_size: The number of rows, if no argument is mapped.
    """
    options: dict[str, Any] = {
        "in_axes": in_axes,
        "out_axes": out_axes,
        "axis_name": axis_name,
        "axis_size": axis_size,
    }
    if fun is None:
        return functools.partial(filter_vmap, **options)
    check_callable("filter_vmap", fun)
    if is_model(fun):
        return MappedTree(fun, options)
    return note_recipe(Mapped(fun, options), filter_vmap, **options)


class Mapped(Transformed):
    """What `filter_vmap` gives. In a class body it becomes a method, as a function does."""

    def __init__(self, fun: Any, options: dict[str, Any]) -> None:
        self._options = options
        functools.update_wrapper(self, fun, updated=())

    def _recipe(self) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
        return filter_vmap, self.__wrapped__, self._options

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        note_recipe(self, filter_vmap, **self._options)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fun, in_axes = self.__wrapped__, self._options["in_axes"]
        if type(in_axes) in (tuple, list) and len(in_axes) != len(args):
            raise ValueError(
                f"in_axes has {len(in_axes)} entries, but the call has {len(args)} "
                "positional arguments. Give one entry for each."
            )
        axes = _leaf_axes(args, in_axes, "in_axes") + _leaf_axes(kwargs, 0, "in_axes")
        batch = Batch(
            (None, args, kwargs),
            axes,
            spell=lambda path: spelled(path, parameter_names(fun)),
            repair="For an array that all rows share, pass its argument by position, with "
            "None in in_axes. For a random key, split it into one for each row.",
        )
        size = self._options["axis_size"]
        if batch.axes and size not in (None, batch.size):
            raise ValueError(
                f"axis_size is {size}, but {batch.leaf_name(next(iter(batch.axes)))} has "
                f"{batch.size} rows. Leave axis_size out."
            )
        if not batch.axes and size is None:
            raise ValueError(
                "No argument holds an array to map. A list is a tree, so make an array of "
                "it, or a batch with tree.stack. Or else give axis_size=."
            )
        return _map(fun, (None, args, kwargs), batch, self._options)


class MappedTree(Mapped):
    """A mapped pytree. `filter_jit` traces its arrays, and reuses the code for others."""


jtu.register_pytree_node(
    MappedTree,
    lambda mapped: ([mapped.__wrapped__], freeze(mapped._options)),
    lambda options, children: MappedTree(children[0], thaw(options)),
)


def _map(fun: Any, call: Any, batch: Batch, options: dict[str, Any]) -> Any:
    out_axes, name, size = options["out_axes"], options["axis_name"], options["axis_size"]
    returned: list[Any] = []
    # A Python number that is passed through stays shared, also if a loop has traced it.
    numbers = set(map(id, batch.shared_numbers))

    def of_row(*arrays: Any) -> tuple[dict[int, Any], dict[int, Any]]:
        row = dict(enumerate(batch.leaves)) | dict(zip(batch.axes, arrays, strict=True))
        row_axes = [batch.axes.get(index) for index in row]
        _, args, kwargs = rejoin(batch.form.unflatten(row.values()), call, row_axes)
        result = call_on_copies(fun, args, kwargs)
        leaves, form = flatten(result)
        axes = _leaf_axes(result, out_axes, "out_axes")
        stacked: dict[int, Any] = {}
        shared: dict[int, Any] = {}
        for index, (leaf, axis) in enumerate(zip(leaves, axes, strict=True)):
            if id(leaf) in numbers:
                shared[index], axes[index] = leaf, None
            elif is_array(leaf):
                _check_result(leaf, axis, functools.partial(form.leaf_name, index))
                (shared if axis is None else stacked)[index] = leaf
        returned.extend([[None if is_array(leaf) else leaf for leaf in leaves], form, axes])
        return stacked, shared

    in_axes = tuple(batch.axes.values()) or None
    arrays = [jnp.asarray(batch.leaves[index]) for index in batch.axes]
    split = _split_of_rows(arrays, in_axes or ())
    arrays = list(map(split, arrays, in_axes or ()))
    try:
        stacked, shared = jax.vmap(of_row, in_axes, (0, None), name, size)(*arrays)
    except ValueError as error:
        # JAX names an output that varies by its key in `shared`.
        if returned and (varying := re.search(r"out_axes\[1\]\[(\d+)\]", str(error))):
            raise ValueError(
                f"The result differs between rows at {returned[1].leaf_name(int(varying[1]))}, "
                "but out_axes has None there. Give it an axis."
            ) from None
        raise
    leaves, form, axes = returned
    stacked = {index: split(leaf, 0) for index, leaf in stacked.items()}
    for index, leaf in (stacked | shared).items():
        leaves[index] = jnp.moveaxis(leaf, 0, axes[index]) if axes[index] else leaf
    return form.unflatten(leaves)


def _split_of_rows(arrays: list[Any], axes: tuple[int, ...]) -> Callable[[Any, int], Any]:
    """Give a function that splits an array's rows over the explicit mesh axes of the batch.

    `jax.vmap` needs all rows split alike, yet does not split a constant that it broadcasts.
    """
    if jax.sharding.get_abstract_mesh().explicit_axes:
        for each, axis in zip(arrays, axes, strict=True):
            if (over := jax.typeof(each).sharding.spec[axis]) is not None:
                return functools.partial(_split, over)
    return lambda array, _: array


def _split(over: Any, array: Any, axis: int) -> Any:
    spec = list(jax.typeof(array).sharding.spec)
    if spec[axis] is not None:
        return array
    spec[axis] = over
    return jax.sharding.reshard(array, jax.P(*spec))


def _check_result(leaf: Any, axis: int | None, where: Callable[[], str]) -> None:
    check_narrowing(leaf, where)
    if axis is not None and not -leaf.ndim - 1 <= axis <= leaf.ndim:
        raise ValueError(
            f"The result has {describe(leaf)} at {where()}, which can't get "
            f"an axis {axis}. Give this leaf another entry in out_axes."
        )


def _is_axis(value: Any) -> bool:
    return value is None or is_axis(value)


def _leaf_axes(tree: Any, axes: Any, option: str) -> list[int | None]:
    """Give the axis of each leaf. Paths are matched, since `auto()` fields hide an int."""
    if _is_axis(axes):
        return [axes] * len(flatten(tree)[0])
    try:
        places = prefix_places(tree, axes, _is_axis, "ints or None", partial=False)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{option} does not fit. {error}") from None
    given = {steps_of(place.path): [axis] for place, axis in places}
    found = []
    for path, leaf in zip(*flatten_with_paths(tree)[:2], strict=True):
        setting = covering(given, steps_of(path))
        if setting is None and is_array(leaf):
            raise ValueError(
                f"{option} has no entry for {path_text(path)}. Give an int or None."
            )
        found.append(setting and setting[0])
    return found
