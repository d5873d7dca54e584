"""JAX's control flow, for operands, carries and results that hold more than arrays.

Each function has the signature of its namesake in `jax.lax`. Arrays and Python numbers
are traced, and all other leaves are static. Where a carry or a branch changes
structure, the error lists the differences.

A branch or a body is traced once, however often it runs. So it may assign only to its own
arguments, and must return what it has changed. Any other assignment to a field is a
`TypeError`, as is a change to a static value, other than filling a memo: setting an attribute
that was missing or `None`, or adding to a dict. A NumPy integer that JAX would wrap around is
a `ValueError`.

As in JAX, dicts come sorted. A member of an `enum.IntEnum` stays static unless a loop changes
it or the branches differ in it. Then it is traced as an int.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from leafwise._batch import Batch, with_axis
from leafwise._compare import Comparison, listing
from leafwise._core.leaves import is_array, is_enum, is_numeric, refuse_wrapping
from leafwise._core.traversal import entries_of, flatten
from leafwise._transforms import (
    Watch,
    build,
    hand_back,
    has_repeats,
    is_eager,
    name_after,
    path_to,
    per_function,
    record,
    split,
)

__all__ = ["cond", "first_true_index", "fori_loop", "scan", "switch", "while_loop"]

T = TypeVar("T")
Y = TypeVar("Y")

_ABSENT: Any = object()
_TYPES = Comparison(leaves="types")


def cond(
    pred: ArrayLike,
    true_fun: Callable[..., T],
    false_fun: Callable[..., T],
    *operands: Any,
    operand: Any = _ABSENT,
) -> T:
    """Call `true_fun` or `false_fun` with `operands`.

    ```python
    from leafwise import lax

    result = lax.cond(True, lambda x: (x + 1, "m"), lambda x: (x - 1, "m"), 1.0)
    assert result == (2.0, "m")
    ```
    """
    branches = {"true_fun": true_fun, "false_fun": false_fun}
    flow = functools.partial(jax.lax.cond, pred)
    return _branch(flow, branches, _operands(operands, operand))


def switch(
    index: ArrayLike,
    branches: Sequence[Callable[..., T]],
    *operands: Any,
    operand: Any = _ABSENT,
) -> T:
    """Call `branches[index]` with `operands`. The index is clamped to the branches."""
    if is_enum(index):
        raise TypeError(
            f"lax.switch takes an integer, not a {type(index).__name__}. Write "
            "phase.switch({member: branch, ...}, *operands), or pass phase.value."
        )
    named = {f"branches[{number}]": branch for number, branch in enumerate(branches)}
    operands = _operands(operands, operand)
    return _branch(lambda *xs: jax.lax.switch(index, xs[:-1], xs[-1]), named, operands)


def while_loop(cond_fun: Callable[[T], Any], body_fun: Callable[[T], T], init_val: T) -> T:
    """Apply `body_fun` to the carry for as long as `cond_fun` holds.

    ```python
    from leafwise import lax

    state = lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1]), (0, "steps"))
    assert state == (3, "steps")
    ```
    """
    functions = [_adapted(cond_fun, _as_test), _adapted(body_fun, _as_body)]
    return _loop(jax.lax.while_loop, functions, init_val)[0]


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: Callable[[Any, T], T],
    init_val: T,
    *,
    unroll: int | bool | None = None,
) -> T:
    """Apply `body_fun(i, carry)` for each `i` from `lower` up to `upper`."""
    loop = functools.partial(jax.lax.fori_loop, lower, upper, unroll=unroll)
    return _loop(loop, [_adapted(body_fun, _as_body)], init_val)[0]


def scan(
    f: Callable[[T, Any], tuple[T, Y]],
    init: T,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[T, Y]:
    """Run `f(carry, x)` along the leading axis of `xs`; give the carry and stacked results.

    Leaves of `xs` that are no arrays, and single enum members, go to every step.
    """
    step, (steps, constants) = _adapted(f, _as_step), _steps(xs, length)
    loop = functools.partial(jax.lax.scan, xs=steps, length=length, reverse=reverse)
    carry, (_, ys), objects = _loop(functools.partial(loop, unroll=unroll), [step], init)
    stacked = ys.outcome(objects + constants, (), ys.arrays)
    hand_back(xs, (carry, stacked), step.assigned)
    return carry, stacked


def first_true_index(condlist: Sequence[ArrayLike]) -> jax.Array:
    """Give the index of the first condition that holds, or `len(condlist)` if none does.

    ```python
    import jax.numpy as jnp
    from leafwise import lax

    x = jnp.array([-1.0, 0.0, 1.0])
    assert lax.first_true_index([x < 0, x < 1]).tolist() == [0, 1, 2]
    ```

    The conditions broadcast against each other.
    """
    return _first_true_index([jnp.asarray(condition) for condition in condlist])


@jax.jit
def _first_true_index(conditions: list[jax.Array]) -> jax.Array:
    index = jnp.asarray(len(conditions), jnp.int32)
    for number, condition in reversed(list(enumerate(conditions))):
        index = jnp.where(condition, number, index)
    return index


def _is_traced(leaf: Any) -> bool:
    # Inside `custom_vjp` and the like, a Python int comes as a subclass of JAX's.
    return is_numeric(leaf) or (_is_named_int(leaf) and type(leaf).__module__[:4] == "jax.")


def _is_named_int(leaf: Any) -> bool:
    """Tell whether `leaf` is such as an `IntEnum`, which is static for as long as it can be."""
    return issubclass(type(leaf), int) and type(leaf) not in (int, bool)


def _is_scanned(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.Ref)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(unsafe_hash=True)
class _Packed:
    """Trees as JAX takes them: the traced leaves, and the rest in the treedef."""

    graph: Any
    # JAX compares the treedefs of the branches' results, and each has its own outcome.
    arrays: Any = dataclasses.field(compare=False)
    outcome: Any = dataclasses.field(compare=False, default=None)

    def tree_flatten(self) -> tuple[Any, "_Packed"]:
        return self.arrays, _Packed(self.graph, (), self.outcome)

    @classmethod
    def tree_unflatten(cls, aux: "_Packed", arrays: Any) -> "_Packed":
        return cls(aux.graph, arrays, aux.outcome)

    def tree(self) -> Any:
        """Give a new copy of the first tree."""
        return build(self.graph, self.arrays)[0][0]


def _pack(
    trees: Sequence[Any], is_dynamic: Any = _is_traced, repeats: bool = True
) -> tuple[_Packed, list[Any]]:
    """Give `trees` packed for JAX, and their objects."""
    try:
        arrays, objects, graph = split(trees, is_dynamic, ordered=False, repeats=repeats)
    except (TypeError, ValueError):
        entries_of(*flatten(trees), is_dynamic)  # The same error, with its path.
        raise
    refuse_wrapping(arrays, lambda i: path_to(arrays[i], [("value", x) for x in trees]))
    if is_eager():  # JAX would pass NumPy arrays on, and `+=` would change the caller's.
        arrays = [jnp.array(x) if type(x) is np.ndarray else x for x in arrays]
    return _Packed(graph, arrays), objects


def _steps(xs: Any, length: int | None) -> tuple[_Packed, list[Any]]:
    """Pack the inputs of `scan`, with the scalars that a batch shares repeated per step."""
    inputs, objects = _pack([xs], _is_scanned)
    for column in (x for x in objects if isinstance(x, np.ndarray) and x.ndim):
        raise TypeError(
            f"{path_to(column, [('xs', xs)])} holds {column.dtype}, which JAX can't scan "
            "over. Scan over codes or an enum, or make it a tuple to give it to every step."
        )
    if length is None and not inputs.arrays:
        raise ValueError(
            "xs holds no array to scan over. A list is a tree, so make an array of it, or "
            "a batch with tree.stack. Or else give length=."
        )
    if not all(leaf.ndim for leaf in inputs.arrays):
        batch = Batch(xs, 0, "xs")  # It refuses a scalar that the rows can't share.
        size = batch.size if length is None else length
        inputs.arrays = [with_axis(leaf, size, 0) for leaf in inputs.arrays]
    return inputs, objects


def _with_plain_ints(tree: Any) -> Any:
    leaves, form = flatten(tree)
    return form.unflatten([int(x) if _is_named_int(x) else x for x in leaves])


def _has_named_ints(tree: Any) -> bool:
    return any(_is_named_int(leaf) and not _is_traced(leaf) for leaf in flatten(tree)[0])


class _SeparatedError(Exception):
    """What was one object in a carry has become two, so the loop must start with two."""


class _FilledMemoError(Exception):
    """A trace has changed a static value, so JAX must not keep it."""


def _run(flow: Any, functions: list[Any], trees: Any, repeats: bool = True) -> Any:
    """Give `flow(*functions, packed)`, the packed `trees`, and their objects.

    It starts again when one of the functions has filled a memo.
    """
    filled = set()
    while True:
        packed, objects = _pack(trees, repeats=repeats)
        try:
            result = flow(*functions, packed)
        except _FilledMemoError as error:
            function, watch = error.args
        else:
            assigned = collections.ChainMap(*(each.assigned for each in functions))
            return hand_back(trees, result, assigned), packed, objects
        if function in filled:  # A memo is full the second time.
            watch.refuse_shared_changes(memos=False)
        filled.add(function)


def _loop(flow: Any, functions: list[Any], init: Any, repeats: bool = True) -> Any:
    """Give the last carry, all that `flow` gives, and the objects of `init`."""
    try:
        result, first, objects = _run(flow, functions, [init], repeats)
    except _SeparatedError:
        repeats = False
    except (AttributeError, TypeError):
        if not _has_named_ints(init):
            raise
        init = _with_plain_ints(init)
    else:
        last = result if type(result) is _Packed else result[0]  # `scan` gives a pair.
        # A cached trace has the statics of an earlier call, which are only equal to these.
        return _Packed(first.graph, last.arrays).tree(), result, objects
    return _loop(flow, functions, init, repeats)


def _adapted(function: Any, adapt: Callable[..., Any]) -> Any:
    if not callable(function):
        raise TypeError(f"Expected a function, got {function!r}. Check the argument order.")
    return per_function(function, adapt, functools.partial(_adapter, adapt))


def _adapter(adapt: Callable[..., Any], function: Any) -> Any:
    """Give a function for JAX to trace, which its errors take for the user's."""
    assigned: dict[type, str] = {}  # It is kept, since JAX may reuse a trace.

    def traced(*arrays: Any) -> Any:
        # Only the index of `fori_loop` is not packed.
        parts = [x if type(x) is _Packed else _pack([x])[0] for x in arrays]

        def copy() -> Any:
            built = [build(each.graph, each.arrays) for each in parts]
            args, objects = ([x for each in built for x in each[i]] for i in (0, 1))
            return (None, args, None), objects

        watch = Watch(function, copy, arrays)
        watch.refuse_lost(memos=False)
        assigned.update(watch.assigned)
        watch.refuse_shared_changes(memos=True)
        if watch.changed_statics:
            raise _FilledMemoError(id(function), watch)
        return adapt(watch, watch.result, *arrays)

    vars(traced).update(assigned=assigned)
    return name_after(traced, function)


def _as_test(_watch: Watch, result: Any, _carry: _Packed) -> Any:
    return result


def _as_branch(watch: Watch, result: Any, *_: Any, repeats: bool = True) -> _Packed:
    packed = _pack([result], repeats=repeats)[0]
    how: Any = {"is_dynamic": _is_traced, "ordered": False, "repeats": repeats}
    packed.outcome = record(watch, result, **how)[0]
    return packed


def _as_plain_branch(watch: Watch, result: Any, *_: Any) -> _Packed:
    """Give up what branches may differ in: an `IntEnum`, and an object that comes twice."""
    return _as_branch(watch, _with_plain_ints(result), repeats=False)


def _as_step(watch: Watch, result: Any, carry: _Packed, _x: _Packed) -> Any:
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError("The function of scan must return (carry, y). y may be None.")
    return _as_body(watch, result[0], carry), _as_branch(watch, result[1])


def _as_body(_watch: Watch, result: Any, *arguments: Any) -> _Packed:
    carry = arguments[-1]
    before = carry.tree()
    if _has_named_ints(result):  # Where the carry has a number, an `IntEnum` counts as one.
        (old, old_form), (new, form) = flatten(before), flatten(result)
        pairs = zip(old, new, strict=True)
        plain = (int(b) if _is_traced(a) and _is_named_int(b) else b for a, b in pairs)
        result = form.unflatten(plain) if form == old_form else result
    repeats = has_repeats(carry.graph)
    packed = _pack([result], repeats=repeats)[0]
    is_same = packed.graph == carry.graph
    if repeats and not is_same:
        raise _SeparatedError
    if not (is_same and all(map(_can_follow, carry.arrays, packed.arrays))):
        heading = "The carry must keep its structure, statics and types (in != out):"
        raise TypeError(
            f"{listing(heading, list(_TYPES.differences(before, result)))}\n"
            "Start with the final shapes: under filter_vmap, write jnp.asarray(0) for 0. "
            "Declare a changing number with array()."
        )
    return _Packed(carry.graph, packed.arrays)


def _can_follow(before: Any, after: Any) -> bool:
    old, new = jax.typeof(before), jax.typeof(after)
    # JAX promotes a weakly typed carry, and traces again.
    return bool(old.shape == new.shape and (old.dtype == new.dtype or old.weak_type))


def _operands(operands: Any, operand: Any) -> Any:
    if operands and operand is not _ABSENT:
        raise TypeError("Give the operands by position or as operand=, not both.")
    return operands if operand is _ABSENT else (operand,)


def _branch(flow: Any, branches: Any, operands: Any, adapt: Any = _as_branch) -> Any:
    """Call one of the named `branches` through `flow`, or say how their results differ."""
    calls = [_adapted(branch, adapt) for branch in branches.values()]
    try:
        chosen, _, objects = _run(flow, calls, operands)
        return chosen.outcome(objects, (), chosen.arrays)
    except TypeError as error:
        failure = error
    # If a branch itself raised, it does so again here.
    packed = [_run(jax.eval_shape, [call], operands)[0] for call in calls]
    results = {name: each.tree() for name, each in zip(branches, packed, strict=True)}
    if _has_named_ints(results) or any(has_repeats(each.graph) for each in packed):
        return _branch(flow, branches, operands, _as_plain_branch)
    (first_name, first), *others = results.items()
    for name, result in others:
        if found := list(_TYPES.differences(first, result)):
            heading = f"All branches must give the same types ({first_name} != {name}):"
            raise TypeError(listing(heading, found))
    raise failure
