"""`vmap` for functions whose arguments and results hold more than arrays."""

import contextlib
import functools
import re
import types
from collections.abc import Callable, Hashable
from typing import Any, overload

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np

from leafwise._batch import Batch, Leaves, is_axis, is_inner, is_numpy, refuse_foreign
from leafwise._core.leaves import is_array, is_inexact, is_numeric, is_traced, refuse_lossy
from leafwise._core.statics import freeze, thaw
from leafwise._core.traversal import flatten, steps_of
from leafwise._select import covering, prefix_places
from leafwise._transforms._callables import is_model, note_recipe
from leafwise._transforms._graph import rejoin
from leafwise._transforms._naming import parameter_names, spelled
from leafwise._transforms._outcome import call_on_copies
from leafwise._transforms._transformed import Transformed, check_callable
from leafwise._transforms._watch import hand_back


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

    Every row gets the same statics, Python and NumPy scalars, and single enum members. A
    `jax.Ref` and a sparse matrix are mapped as `jax.vmap` maps them.

    The result is what [`tree.stack`][leafwise.tree.stack] makes of the rows' results: arrays,
    enums and Python floats get the axis. A Python int or bool stays a setting, unless it is a
    data field, or is computed from a number among the arguments. To tell that, `fun` may be
    traced once more. A shared number that comes back under its own name stays shared, so the
    result can be the carry of a loop. Outside a trace, a NumPy leaf that `fun` returns
    untouched stays exact.

    `fun` works on copies of its arguments. An assignment to a field that it does not return
    is refused. Under `jax.set_mesh`, if one mapped array has its rows split over explicit
    mesh axes, the others and the results are split alike. That needs JAX 0.10.2.

    Args:
        fun: Any callable. Its own arrays, if it has any, are not mapped. If it is a
            pytree, such as a model, so is the result.
        in_axes: An int, `None` for no axis, or a tuple with one entry per positional
            argument. An entry may be a prefix tree of these, in which a dict may stand
            for a class. It is matched by path, so it works for `auto()` fields. Keyword
            arguments are mapped over axis 0, as in `jax.vmap`.
        out_axes: An int, `None`, or such a prefix tree of the result.
        axis_name: A name for collectives such as `jax.lax.psum`.
        axis_size: The number of rows, if no argument is mapped.
    """
    options: dict[str, Any] = {"in_axes": in_axes, "out_axes": out_axes}
    options |= {"axis_name": axis_name, "axis_size": axis_size}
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
        count = len(in_axes) if type(in_axes) in (tuple, list) else None
        if not _is_axis(in_axes) and count != len(args):
            fault = "is no tuple" if count is None else f"has {count} entries"
            raise ValueError(
                f"in_axes {fault}, but the call has {len(args)} positional arguments. Give "
                f"one entry for each. For a single argument, that is in_axes=({in_axes!r},)."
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
            raise ValueError(f"axis_size is {size}, but {batch.size_text()}. Leave it out.")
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
    in_axes = tuple(batch.axes.values())
    returned: list[Any] = []
    assigned: dict[type, str] = {}
    arrays = [_mappable(batch, index) for index in batch.axes]
    size = batch.size if arrays else options["axis_size"]
    is_concrete = not any(map(is_traced, arrays))

    def run(new: dict[int, Any]) -> Any:
        row = dict(enumerate(batch.leaves)) | new
        tree = rejoin(batch.rebuilt([*row.values()]), call, list(map(batch.axes.get, row)))
        return call_on_copies(fun, tree[1], tree[2], assigned)

    def of_row(*rows: Any) -> tuple[dict[int, Any], dict[int, Any]]:
        """Give the leaves of the result that get the axis, and the tracers that don't."""
        mapped = dict(zip(batch.axes, rows, strict=True))
        result = Leaves(tree := run(mapped))
        axes = _leaf_axes(tree, options["out_axes"], "out_axes")
        for index in _still_shared(batch, result, axes, lambda new: run(mapped | new)):
            axes[index] = None
        # A NumPy leaf that `fun` did not touch goes around JAX, which would round it.
        sources = {id(row): i for i, row in mapped.items() if is_numpy(batch.leaves[i])}
        stacked, shared, exact = {}, {}, {}
        for index, (leaf, axis) in enumerate(zip(result.leaves, axes, strict=True)):
            where = functools.partial(result.form.leaf_name, index)
            if axis is None:
                if is_traced(leaf):
                    shared[index] = leaf
            elif is_concrete and (source := sources.get(id(leaf))) is not None:
                exact[index] = np.moveaxis(batch.leaves[source], batch.axes[source], 0)
            elif is_numpy(leaf) and (is_concrete or not is_array(leaf)):
                refuse_foreign(leaf, where)
                exact[index] = np.broadcast_to(leaf, (size, *leaf.shape))
            elif is_numeric(leaf):
                refuse_lossy(leaf, where)
                stacked[index] = leaf
        # No tracer may outlive its trace.
        result.leaves = [jax.typeof(x) if is_traced(x) else x for x in result.leaves]
        returned.extend([result, axes, exact])
        return stacked, shared

    split = functools.partial(_split, _mesh_axes_of_rows(arrays, in_axes))
    mapped = jax.vmap(of_row, in_axes or None, (0, None), options["axis_name"], size)
    try:
        stacked, new = mapped(*map(split, arrays, in_axes))
    except ValueError as error:
        # JAX names an output that varies by its key in `shared`.
        if returned and (varying := re.search(r"out_axes\[1\]\[(\d+)\]", str(error))):
            where = returned[0].form.leaf_name(int(varying[1]))
            fault = f"The result differs between rows at {where}, but out_axes has None"
            raise ValueError(f"{fault} there. Give it an axis.") from None
        raise
    result, axes, exact = returned
    for index, leaf in (stacked | exact).items():
        if not -leaf.ndim <= (axis := axes[index]) < leaf.ndim:
            raise ValueError(
                f"The rows form the shape {leaf.shape} at {result.form.leaf_name(index)}, "
                f"which has no axis {axis}. Give this leaf another entry in out_axes."
            )
        if index in exact:
            new[index] = np.moveaxis(leaf, 0, axis).copy()
        else:
            new[index] = jnp.moveaxis(split(leaf, 0), 0, axis) if axis else split(leaf, 0)
    leaves = [new.get(index, leaf) for index, leaf in enumerate(result.leaves)]
    return hand_back((fun, call), result.rebuilt(leaves, axes), assigned)


def _mappable(batch: Batch, index: int) -> Any:
    leaf, where = batch.leaves[index], functools.partial(batch.leaf_name, index)
    if isinstance(leaf, (jax.Array, jax.Ref)):
        return leaf
    if not is_array(leaf):
        raise TypeError(
            f"{where()} is a {type(leaf).__name__} that JAX can't map. Convert it to a JAX "
            "array or a leafwise.Enum, or share it by None in in_axes."
        )
    refuse_lossy(leaf, where)
    return jnp.asarray(leaf)


def _still_shared(batch: Batch, result: Leaves, axes: list[Any], run: Any) -> set[int]:
    """Find the scalars in one row's result that get no axis. `run` replaces some leaves."""
    given = {(id(batch.leaves[index]), batch.steps[index]) for index in batch.shared}
    passed, kept, settings = {key for key, _ in given}, set(), set()
    for index, (leaf, axis) in enumerate(zip(result.leaves, axes, strict=True)):
        if axis is None or getattr(leaf, "ndim", 0) > 0 or result.is_enum(index):
            continue
        # Under `jax.jit`, a Python number that is passed through is an array.
        is_number = id(leaf) in passed or not is_array(leaf)
        is_in_place = id(leaf) in passed and (id(leaf), result.steps[index]) in given
        if is_in_place or not is_numeric(leaf) or (is_number and is_inner(axis)):
            kept.add(index)
        elif is_number and not is_inexact(leaf) and not result.is_declared(index):
            settings.add(index)
    numbers = {i: x for i, x in enumerate(batch.leaves) if type(x) in (bool, int, float)}

    def drop_computed(traced: dict[int, Any]) -> None:
        old = passed.union(map(id, traced.values()))
        for index, leaf in enumerate(flatten(run(traced))[0]):
            if is_traced(leaf) and id(leaf) not in old:
                settings.discard(index)

    # `jax.jit` would trace the numbers, and what is computed from them would get the axis.
    if numbers and any(not is_array(result.leaves[index]) for index in settings):
        with contextlib.suppress(Exception):  # A number that is a shape can't be traced.
            jax.eval_shape(drop_computed, numbers)
    return kept | settings


def _mesh_axes_of_rows(arrays: list[Any], axes: tuple[int, ...]) -> Any:
    """Give the explicit mesh axes over which the rows of some array are split, or `None`."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return None
    specs = (jax.typeof(x).sharding.spec[n] for x, n in zip(arrays, axes, strict=True))
    return next(filter(None, specs), None)


def _split(over: Any, array: Any, axis: int) -> Any:
    """Split the rows alike, as `jax.vmap` needs. It does not for a constant that it repeats."""
    if over is None or (spec := list(jax.typeof(array).sharding.spec))[axis] is not None:
        return array
    spec[axis] = over
    return jax.sharding.reshard(array, jax.P(*spec))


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
    # In a list, since `None` is an entry too.
    given = {place.steps: [axis] for place, axis in places}
    leaves, form = flatten(tree)
    entries = [covering(given, steps_of(path)) for path in form.paths()]
    for index, entry in enumerate(entries):
        if not entry and is_array(leaves[index]):
            where = form.leaf_name(index)
            raise ValueError(f"{option} has no entry for {where}. Give an int or None.")
    return [entry and entry[0] for entry in entries]
