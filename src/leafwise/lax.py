"""JAX's control flow, for operands, carries and results that hold more than arrays.

Each function has the signature of its namesake in `jax.lax`. Arrays and Python numbers
are traced, and all other leaves are static. Where a carry or a branch changes
structure, the error lists the differences. A change to an object that JAX can't follow
is refused or warned about, by its path.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from leafwise._batch import Batch, with_axis
from leafwise._compare import Comparison, Difference, listing
from leafwise._core.fields import CHILD
from leafwise._core.leaves import is_array, is_numeric, warn_of_wrapping
from leafwise._core.traversal import Filtered, Form, flatten, walk
from leafwise._transforms import OwnStatics, Watch, is_eager, per_function

__all__ = ["cond", "first_true_index", "fori_loop", "scan", "switch", "while_loop"]

T = TypeVar("T")
Y = TypeVar("Y")
Outcome: TypeAlias = tuple[Filtered, OwnStatics]

_ABSENT: Any = object()
_TYPES = Comparison(leaves="types")
_SIGNATURE = inspect.signature(lambda *arrays: None)
_REPAIR = "Return the changed object from a branch or a loop's body, or change a copy."
_GIVE_THE_AXIS = (
    "\nA scalar can't get an axis inside a loop, so start it with its final shape. For a "
    "batch from filter_vmap, make it an array in each row, as lw.array(default=0) and "
    "jnp.asarray(0) do: Python numbers get no axis there."
)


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
    return _branch(
        lambda calls, given: jax.lax.cond(pred, *calls, given), branches, operands, operand
    )


def switch(
    index: ArrayLike,
    branches: Sequence[Callable[..., T]],
    *operands: Any,
    operand: Any = _ABSENT,
) -> T:
    """Call `branches[index]` with `operands`. The index is clamped to the branches."""
    named = {f"branches[{number}]": branch for number, branch in enumerate(branches)}
    return _branch(functools.partial(jax.lax.switch, index), named, operands, operand)


def while_loop(cond_fun: Callable[[T], Any], body_fun: Callable[[T], T], init_val: T) -> T:
    """Apply `body_fun` to the carry for as long as `cond_fun` holds.

    ```python
    from leafwise import lax

    state = lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1]), (0, "steps"))
    assert state == (3, "steps")
    ```
    """
    test, body = _adapted(cond_fun, _as_test), _adapted(body_fun, _as_body)
    return _loop(lambda carry: (jax.lax.while_loop(test, body, carry), None), init_val)[0]


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: Callable[[Any, T], T],
    init_val: T,
    *,
    unroll: int | bool | None = None,
) -> T:
    """Apply `body_fun(i, carry)` for each `i` from `lower` up to `upper`."""
    body = _adapted(body_fun, _as_body)
    loop = functools.partial(jax.lax.fori_loop, lower, upper, body, unroll=unroll)
    return _loop(lambda carry: (loop(carry), None), init_val)[0]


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
    step, inputs = _adapted(f, _as_step), _steps(xs, length)
    carry, (ys, own) = _loop(
        lambda c: jax.lax.scan(step, c, inputs, length, reverse, unroll), init
    )
    pair = own.model((carry, ys.tree()), init, xs)
    return carry, _with_statics_of(pair and pair[1], ys)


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


def _wrap(tree: Any) -> Filtered:
    return _filtered(*flatten(tree), _is_traced)


def _filtered(leaves: list[Any], form: Form, is_dynamic: Callable[[Any], bool]) -> Filtered:
    warn_of_wrapping(leaves, lambda index: f"The array at {form.leaf_name(index)}")
    if is_eager():  # JAX would pass NumPy arrays on, and `+=` would change the caller's.
        leaves = [
            jnp.array(x) if type(x) is np.ndarray and is_array(x) else x for x in leaves
        ]
    return Filtered.of(leaves, form, is_dynamic)


def _steps(xs: Any, length: int | None) -> Filtered:
    """Wrap the inputs of `scan`, with the scalars that a batch shares repeated per step."""
    inputs = _filtered(*flatten(xs), is_array)
    if length is None and not inputs.dynamic:
        raise ValueError(
            "xs holds no array to scan over. A list is a tree, so make an array of it, or "
            "a batch with tree.stack. Or else give length=."
        )
    if all(leaf.ndim for leaf in inputs.dynamic):
        return inputs
    batch = Batch(xs, 0, "xs")
    size = batch.size if length is None else length
    return Filtered(inputs.aux, [with_axis(leaf, size, 0) for leaf in inputs.dynamic])


def _with_plain_ints(tree: Any) -> Any:
    leaves, form = flatten(tree)
    return form.unflatten([int(x) if _is_named_int(x) else x for x in leaves])


def _has_named_ints(tree: Any) -> bool:
    return any(_is_named_int(leaf) and not _is_traced(leaf) for leaf in flatten(tree)[0])


def _loop(run: Callable[[Filtered], tuple[Filtered, Any]], init: Any) -> tuple[Any, Any]:
    first = _wrap(init)
    try:
        last, outputs = run(first)
    except (AttributeError, TypeError):
        if not _has_named_ints(init):
            raise
    else:
        # A cached trace has the statics of an earlier call, which are only equal to these.
        return Filtered(first.aux, last.dynamic).tree(), outputs
    return _loop(run, _with_plain_ints(init))


def _adapted(function: Any, adapt: Callable[..., Any]) -> Any:
    if not callable(function):
        raise TypeError(f"Expected a function, got {function!r}. Check the argument order.")
    return per_function(function, adapt, functools.partial(_adapter, adapt))


def _adapter(adapt: Callable[..., Any], function: Any) -> Any:
    """Give a function for JAX to trace, which its errors take for the user's."""

    def traced(*arrays: Any) -> Any:
        def call(make_args: Callable[[], Any], kept: Collection[int] = ()) -> Any:
            watch = Watch(function, traced.__name__, lambda: (None, make_args(), None))
            result = watch.run(arrays)
            after = watch.returned(result, *flatten(result))
            watch.tell(after, _REPAIR, kept=kept)
            return result, OwnStatics(watch, result, after)

        return adapt(call, *arrays)

    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    traced.__name__ = traced.__qualname__ = getattr(inner, "__name__", type(inner).__name__)
    vars(traced).update(__signature__=_SIGNATURE, __wrapped__=function)
    return traced


def _as_test(call: Callable[..., Any], carry: Filtered) -> Any:
    return call(lambda: (carry.tree(),), kept=[0])[0]


def _as_branch(call: Callable[..., Any], operands: Filtered) -> Outcome:
    result, own = call(operands.tree, kept=range(len(operands.tree())))
    return _wrap(result), own


def _as_int_branch(call: Callable[..., Any], operands: Filtered) -> Outcome:
    result, own = _as_branch(call, operands)
    return _wrap(_with_plain_ints(result.tree())), own


def _as_body(call: Callable[..., Any], *arguments: Any) -> Filtered:
    *index, carry = arguments
    return _next_carry(carry, call(lambda: (*index, carry.tree()))[0])


def _as_step(call: Callable[..., Any], carry: Filtered, x: Filtered) -> Any:
    result, own = call(lambda: (carry.tree(), x.tree()))
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError("The function of scan must return (carry, y). y may be None.")
    return _next_carry(carry, result[0]), (_wrap(result[1]), own)


def _next_carry(carry: Filtered, result: Any) -> Filtered:
    leaves, form = flatten(result)
    # Read afresh, since the body may have filled a cache in a mutable static object.
    aux = Filtered.of(*flatten(carry.tree()), _is_traced).aux
    if form == aux[0]:
        leaves = [
            int(leaf) if entry is CHILD and _is_named_int(leaf) else leaf
            for leaf, entry in zip(leaves, aux[1], strict=True)
        ]
    wrapped = _filtered(leaves, form, _is_traced)
    if wrapped.aux != aux or not all(map(_can_follow, carry.dynamic, wrapped.dynamic)):
        heading = (
            "The carry must keep its structure, statics, shapes and dtypes (in != out):"
        )
        found = list(_TYPES.differences(carry.tree(), result))
        message = listing(heading, found) + _static_number(carry.tree(), found)
        pairs = zip(carry.dynamic, wrapped.dynamic, strict=False)
        grows = wrapped.aux == aux and any(jnp.ndim(b) > 0 == jnp.ndim(a) for a, b in pairs)
        raise TypeError(message + _GIVE_THE_AXIS * grows)
    return Filtered(carry.aux, wrapped.dynamic)


def _static_number(carry: Any, found: list[Difference]) -> str:
    """Give the repair if one of the differences is at a number in a static or auto field."""
    changed = {difference.path for difference in found}
    for path, value, role, _ in walk(carry):
        name = jax.tree_util.keystr(path)
        if role is False and type(value) in (bool, int, float, complex) and name in changed:
            return (
                f"\n{name} is static, as a Python number in an auto() or static() field is, "
                f"so a loop can't change it. Declare it with lw.array(default={value!r})."
            )
    return ""


def _can_follow(before: Any, after: Any) -> bool:
    old, new = jax.typeof(before), jax.typeof(after)
    # JAX promotes a weakly typed carry, and traces again.
    return bool(old.shape == new.shape and (old.dtype == new.dtype or old.weak_type))


def _with_statics_of(model: Any, result: Filtered) -> Any:
    """Give `result` as a tree, with the statics of `model` if there is one."""
    if model is not None and (aux := _wrap(model).aux) == result.aux:
        return Filtered(aux, result.dynamic).tree()
    return result.tree()


def _branch(
    run: Callable[[list[Any], Filtered], Outcome],
    branches: dict[str, Any],
    operands: Any,
    operand: Any,
    adapt: Callable[..., Any] = _as_branch,
) -> Any:
    if operand is not _ABSENT:
        if operands:
            raise TypeError("Give the operands by position or as operand=, not both.")
        operands = (operand,)
    given = _wrap(operands)
    calls = [_adapted(branch, adapt) for branch in branches.values()]
    try:
        result, own = run(calls, given)
    except TypeError as error:
        failure = error
    else:
        return _with_statics_of(own.model(result.tree(), *operands), result)
    # If a branch itself raised, it does so again here.
    results = {
        name: jax.eval_shape(call, given)[0].tree()
        for name, call in zip(branches, calls, strict=True)
    }
    if _has_named_ints(list(results.values())):
        return _branch(run, branches, operands, _ABSENT, _as_int_branch)
    (first_name, first), *others = results.items()
    for name, result in others:
        if found := list(_TYPES.differences(first, result)):
            heading = f"All branches must give the same types ({first_name} != {name}):"
            raise TypeError(listing(heading, found))
    raise failure
