"""Keep the `init=False` fields of a changed copy in step with the fields they come from."""

import contextlib
import copy
from collections.abc import Collection
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.fields import attributes, build, declared_fields
from leafwise._core.leaves import is_inexact, is_numeric, is_traced
from leafwise._core.statics import freeze
from leafwise._core.traversal import flatten
from leafwise._select._places import Place


def derive_again(old: Place, new: Any, changed: Collection[Any]) -> None:
    """Set each `init=False` field of `new` whose derivation gives another value than before."""
    fields = declared_fields(type(new))
    names = [f.name for f in fields if not f.init and f.name not in changed]
    if not names:
        return
    # If the derivation gets by without the changed fields, it does not read them. A
    # dataclass would fall back on the defaults in its class.
    if attrs.has(type(new)) or not any(hasattr(type(new), name) for name in changed):
        with contextlib.suppress(Exception):
            _derived(new, changed)
            return
    refusal = (
        f"The {type(new).__name__} at {old} derives {', '.join(names)} from other fields, "
        "but {}. Give the init=False fields their new values too, or call the constructor."
    )
    try:
        before, after = _derived(old.value), _derived(new)
    except Exception as error:
        raise ValueError(refusal.format(f"that fails here with {error!r}")) from error
    for name in filter(after.__contains__, names):
        # A counter, or another field that the change has no bearing on, keeps its state.
        if name in before and _agree(before[name], after[name], exactly=True):
            continue
        if not _agree(before.get(name), getattr(old.value, name, None), exactly=False):
            raise ValueError(refusal.format(f"the value that {name} holds would be lost"))
        value = after[name]
        if name in before and any(map(is_traced, flatten([before[name], value])[0])):
            value = _unless_state(getattr(old.value, name), before[name], value)
        object.__setattr__(new, name, value)


def _unless_state(held: Any, before: Any, after: Any) -> Any:
    """Decide at run time what a trace hides: whether the change has no bearing on `held`."""
    if not _agree(before, after, exactly=False):
        return after

    def same(a: Any, b: Any) -> Any:
        pairs = zip(flatten(a)[0], flatten(b)[0], strict=True)
        return jnp.array([jnp.all(x == y) for x, y in pairs if is_numeric(x)]).all()

    def choose(own: Any, x: Any, y: Any) -> Any:
        if not is_traced(y) or jnp.result_type(own) != y.dtype:
            return y
        # The difference is zero, but has the gradient if a field got its old value again.
        return jnp.where(keeps, own + jnp.nan_to_num(y - x) if is_inexact(y) else own, y)

    keeps = same(before, after) & ~same(held, before)
    return jax.tree.map(choose, held, before, after)


def _derived(obj: Any, without: Collection[Any] = ()) -> dict[str, Any]:
    """Run the steps of `__init__` that follow the arguments, on a scratch copy of `obj`."""
    fields, scratch = declared_fields(type(obj)), build(type(obj), {})
    # Constants stay concrete under `jit`, so that they can be compared.
    with jax.ensure_compile_time_eval():
        for field in (field for field in fields if field.name not in without):
            if field.init:
                value = getattr(obj, field.name)
                value = copy.copy(value) if type(value) in (list, dict, set) else value
            elif isinstance(field, attrs.Attribute) and field.default is not attrs.NOTHING:
                make: Any = field.default
                value = make
                if isinstance(make, attrs.Factory):  # type: ignore[arg-type]
                    value = make.factory(scratch) if make.takes_self else make.factory()
                value = attrs.setters.convert(scratch, field, value)
            elif callable(make := getattr(field, "default_factory", None)):
                value = make()
            else:
                continue
            object.__setattr__(scratch, field.name, value)
        hook = "__attrs_post_init__" if attrs.has(type(obj)) else "__post_init__"
        getattr(type(obj), hook, id)(scratch)
    return attributes(scratch)


def _agree(a: Any, b: Any, *, exactly: bool) -> bool:
    """Tell whether two trees are known to be equal, or else whether they may be close."""
    (ours, our_form), (theirs, their_form) = flatten(a), flatten(b)

    def agree(x: Any, y: Any) -> bool:
        if x is y or is_traced(x) or is_traced(y):
            return x is y or (not exactly and np.shape(x) == np.shape(y))
        if not (is_numeric(x) and is_numeric(y)):
            # Two closures can't be compared, however alike they are.
            return (callable(x) and not exactly) or freeze(x) == freeze(y)
        if exactly or not is_inexact(x) or np.shape(x) != np.shape(y):
            return np.shape(x) == np.shape(y) and bool(np.all(x == y))
        # Half the digits allow for a pass through `jit`, which rounds to 32 bits or fewer.
        slack = max(float(jnp.finfo(jnp.result_type(y, float)).eps), 2.0**-23) ** 0.5
        scale = np.nan_to_num(np.abs(x), posinf=0).max(initial=0)
        return np.allclose(x, y, 0, float(slack * scale), equal_nan=True)

    with jax.ensure_compile_time_eval():
        return our_form == their_form and all(map(agree, ours, theirs))
