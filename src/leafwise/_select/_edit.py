"""Change parts of a tree, leaving the original as it was."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs
import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.fields import FieldType, check_annotations, declared_fields, layout_of
from leafwise._core.leaves import is_inexact, is_node
from leafwise._core.statics import freeze
from leafwise._core.traversal import flatten, steps_of, suggestion
from leafwise._select._derived import derive_again
from leafwise._select._parameters import settings_of
from leafwise._select._places import Place, covering, refuse_overlap
from leafwise._select._rebuild import with_parts, with_places
from leafwise._select._selector import select, select_groups

T = TypeVar("T")


def replace(obj: T, /, **changes: Any) -> T:
    """Copy `obj` with some fields changed. Only those are converted and validated.

    ```python
    import leafwise as lw

    @lw.frozen
    class Body:
        mass: float = lw.array(converter=lambda grams: grams / 1000)
        name: str = lw.static(default="")

    assert lw.replace(Body(2000.0), name="probe").mass == 2.0
    ```

    `obj` may be any attrs class, dataclass or pytree with named parts.

    An `init=False` field that `__attrs_post_init__` or its default computes from a changed
    field is derived again, unless you give it too. Any other keeps its value. If such a field
    holds something else than its derivation gave, the call is refused rather than lose that.
    A trace can't see this, so there the field is derived again.
    """
    cls = type(obj)
    fields = {field.name: field for field in declared_fields(cls)}
    known = fields or Place(obj).parts()
    aliases = {getattr(field, "alias", name): name for name, field in fields.items()}
    values: dict[Any, Any] = {}
    for given, value in changes.items():
        name = given if given in known else aliases.get(given)
        if name is None:
            hint = suggestion(given, aliases or known)
            raise TypeError(f"{cls.__name__} has no field {given!r}. {hint}")
        if name in values:
            raise TypeError(f"{cls.__name__}.{name} is given twice. Keep one of its names.")
        values[name] = value
    changed = [field for name, field in fields.items() if name in values]
    for field in () if attrs.has(cls) else changed:
        if convert := field.metadata.get("converter"):  # As Equinox declares it.
            values[field.name] = convert(values[field.name])
    result = with_parts(obj, values, values)
    if attrs.has(cls):
        # On the copy, since a converter or a validator may read the other new values.
        for field in changed:
            converted = attrs.setters.convert(result, field, values[field.name])
            object.__setattr__(result, field.name, converted)
        for field in changed:
            attrs.setters.validate(result, field, getattr(result, field.name))
    check_annotations(_finish(Place(obj), result, values))
    return result


def update(tree: T, selector: Any, value: Any) -> T:
    """Copy `tree` with the selected parts, of any depth and role, set to `value`.

    ```python
    from leafwise import tree

    model = {"layers": [1.0, 2.0], "name": "a"}
    new = tree.update(model, lambda m: (m["layers"][0], m["name"]), (5.0, "b"))
    assert new == {"layers": [5.0, 2.0], "name": "b"}
    ```

    If the selector lists several parts, a tuple or list gives one value to each, and
    anything else goes to all. No converter or validator runs. Derived fields follow, as in
    [`replace`][leafwise.tree.replace].

    A selector function selects what it returns for `tree`. It also runs on copies, to tell
    apart the places that hold one object. It is refused if it changes the tree, returns what
    is no part of it, or tests with `is` the very object that it returns, as
    `[x.bias for x in m if x.bias is None]` does. If it tests with `is` an object that it
    returns from another place, at most 1,000 places may hold the returned objects. If `m.a` and
    `m.b` are one object, `m.a if m.a is m.b else m.b` selects `m.b`: for every tree, it returns
    the same object as `lambda m: m.b`.
    """
    places: list[Place] = []
    values: list[Any] = []
    for group, several in select_groups(tree, selector):
        one_each = several and type(value) in (list, tuple)
        if one_each and len(value) != len(group):
            raise ValueError(
                f"The selector lists {len(group)} parts ({', '.join(map(str, group[:8]))}), "
                f"but {len(value)} values are given. Give one for each."
            )
        places += group
        values += value if one_each else [value] * len(group)
    refuse_overlap(places)
    return with_places(Place(tree), dict(zip(places, values, strict=True)), _finish)


def apply(tree: T, selector: Any, function: Callable[[Any], Any]) -> T:
    """Copy `tree` with each selected part replaced by `function(part)`.

    ```python
    from leafwise import tree

    assert tree.apply({"step": 1}, lambda s: s["step"], lambda n: n + 1) == {"step": 2}
    ```
    """
    places = select(tree, selector)
    refuse_overlap(places)
    return with_places(Place(tree), {p: function(p.value) for p in places}, _finish)


def _finish(old: Place, node: Any, changed: Mapping[Any, Any]) -> Any:
    """Refuse a JAX array in a changed static field, and bring derived fields up to date."""
    statics: list[Any] = []
    if layout := layout_of(type(node)):
        statics = layout.names(FieldType.META)
    elif is_node(node) and declared_fields(type(node)):
        statics = [step for step, part in Place(node).parts().items() if part.role is False]
    for name in changed.keys() & statics:
        freeze(getattr(node, name), f"{type(node).__name__}.{name}")
    derive_again(old, node, changed)
    return node


def mask(tree: T, selector: Any, selected: Any = True, rest: Any = False) -> T:
    """Give a tree like `tree` whose leaves say whether they are selected.

    ```python
    from leafwise import tree

    model = {"w": 1.0, "b": 0.0}
    assert tree.mask(model, lambda m: m["w"]) == {"w": True, "b": False}
    assert tree.mask(model, lambda m: m["w"], 0, None) == {"w": 0, "b": None}
    ```

    The result serves as an Optax mask or labels, as `in_axes`, or as shardings. With
    `None` as the selector, it marks the leaves that `filter_grad` differentiates. `tree` may
    be the result of `jax.eval_shape`.
    """
    leaves, form = flatten(tree)
    if selector is None:
        pairs = zip(settings_of(form, None), leaves, strict=True)
        chosen = [setting.free and _is_inexact(leaf) for setting, leaf in pairs]
    else:
        places = select(tree, selector, data_only=True)
        roots = {p.steps: True if p.entries is None else p.entries for p in places}
        chosen = [covering(roots, steps_of(path)) for path in form.paths()]
    return form.unflatten(
        np.where(each, selected, rest) if np.ndim(each) else selected if each else rest
        for each in chosen
    )


def _is_inexact(leaf: Any) -> bool:
    is_abstract = isinstance(leaf, jax.ShapeDtypeStruct)
    return jnp.issubdtype(leaf.dtype, jnp.inexact) if is_abstract else is_inexact(leaf)
