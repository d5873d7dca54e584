"""Change parts of a tree, leaving the original as it was."""

from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import numpy as np

from leafwise._core.fields import declared_fields
from leafwise._core.leaves import is_inexact, path_text, step_of
from leafwise._core.traversal import flatten, steps_of, suggestion
from leafwise._select._parameters import settings_of
from leafwise._select._places import Place, editable_parts
from leafwise._select._rebuild import check_statics, with_fields, with_parts, with_places
from leafwise._select._selector import covering, data_steps, select, select_groups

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

    `obj` may be any attrs class, dataclass or pytree with named parts. Neither
    `__init__` nor `__attrs_post_init__` runs, so a derived field keeps its value.
    """
    cls = type(obj)
    fields = {field.name: field for field in declared_fields(cls)}
    known = set(fields) or {step_of(part.key) for part in editable_parts(obj, True) or ()}
    aliases = {getattr(field, "alias", name): name for name, field in fields.items()}
    values: dict[Any, Any] = {}
    for given, value in changes.items():
        name = given if given in known else aliases.get(given)
        if name is None:
            hint = suggestion(given, aliases or sorted(known, key=str))
            raise TypeError(f"{cls.__name__} has no field {given!r}. {hint}")
        if name in values:
            raise TypeError(f"{cls.__name__}.{name} is given twice. Keep one of its names.")
        values[name] = value
    if not attrs.has(cls):
        for name in values.keys() & fields.keys():
            # Equinox keeps a field's converter here.
            if converter := fields[name].metadata.get("converter"):
                values[name] = converter(values[name])
        return with_parts(obj, values, values)
    result = with_fields(obj, values, values)
    changed = [field for name, field in fields.items() if name in values]
    for field in changed:
        converted = attrs.setters.convert(result, field, values[field.name])
        object.__setattr__(result, field.name, converted)
    for field in changed:
        attrs.setters.validate(result, field, getattr(result, field.name))
    check_statics(result, values)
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
    anything else goes to all. No converter or validator runs.
    """
    places: list[Place] = []
    values: list[Any] = []
    for group, several in select_groups(tree, selector):
        one_each = several and type(value) in (list, tuple)
        if one_each and len(value) != len(group):
            listed = ", ".join(path_text(place.path) for place in group[:8])
            raise ValueError(
                f"The selector lists {len(group)} parts ({listed}), but {len(value)} "
                "values are given. Give one for each."
            )
        places += group
        values += value if one_each else [value] * len(group)
    return with_places(tree, places, values)


def apply(tree: T, selector: Any, function: Callable[[Any], Any]) -> T:
    """Copy `tree` with each selected part replaced by `function(part)`.

    ```python
    from leafwise import tree

    assert tree.apply({"step": 1}, lambda s: s["step"], lambda n: n + 1) == {"step": 2}
    ```
    """
    places = select(tree, selector)
    return with_places(tree, places, [function(place.value) for place in places])


def mask(tree: T, selector: Any, selected: Any = True, rest: Any = False) -> T:
    """Give a tree like `tree` whose leaves say whether they are selected.

    ```python
    from leafwise import tree

    model = {"w": 1.0, "b": 0.0}
    assert tree.mask(model, lambda m: m["w"]) == {"w": True, "b": False}
    assert tree.mask(model, lambda m: m["w"], 0, None) == {"w": 0, "b": None}
    ```

    The result serves as an Optax mask or labels, as `in_axes`, or as shardings. With
    `None` as the selector, it marks the leaves that `filter_grad` differentiates.
    """
    leaves, form = flatten(tree)
    if selector is None:
        pairs = zip(settings_of(form, None), leaves, strict=True)
        chosen = [setting.free and is_inexact(leaf) for setting, leaf in pairs]
    else:
        masks = data_steps(tree, selector).items()
        roots = {steps: True if entries is None else entries for steps, entries in masks}
        chosen = [covering(roots, steps_of(path)) for path in form.paths()]
    return form.unflatten(
        np.where(each, selected, rest) if np.ndim(each) else selected if each else rest
        for each in chosen
    )
