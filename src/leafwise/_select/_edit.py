"""Change parts of a tree, leaving the original as it was."""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import attrs

from leafwise._core import (
    FieldType,
    Role,
    Wrapper,
    attributes,
    build,
    declared_fields,
    flatten,
    freeze,
    is_container,
    is_inexact,
    is_node,
    keep_role,
    layout_of,
    open_node,
    path_text,
    pinned_roles,
    step_of,
    steps_of,
    suggestion,
)
from leafwise._select._parameters import settings_of
from leafwise._select._recorder import Place, editable_parts
from leafwise._select._selector import covering, data_steps, select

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
        return _with_parts(obj, values, values)
    result = _with_fields(obj, values, values)
    changed = [field for name, field in fields.items() if name in values]
    for field in changed:
        converted = attrs.setters.convert(result, field, values[field.name])
        object.__setattr__(result, field.name, converted)
    for field in changed:
        attrs.setters.validate(result, field, getattr(result, field.name))
    _check_statics(result, values)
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
    places, several = select(tree, selector)
    if not (several and type(value) in (list, tuple)):
        return _with_places(tree, places, [value] * len(places))
    if len(value) != len(places):
        listed = ", ".join(path_text(place.path) for place in places[:8])
        raise ValueError(
            f"The selector lists {len(places)} parts ({listed}), but {len(value)} values "
            "are given. Give one for each."
        )
    return _with_places(tree, places, list(value))


def apply(tree: T, selector: Any, function: Callable[[Any], Any]) -> T:
    """Copy `tree` with each selected part replaced by `function(part)`.

    ```python
    from leafwise import tree

    assert tree.apply({"step": 1}, lambda s: s["step"], lambda n: n + 1) == {"step": 2}
    ```
    """
    places = select(tree, selector)[0]
    return _with_places(tree, places, [function(place.value) for place in places])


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
        roots = dict.fromkeys(data_steps(tree, selector), True)
        chosen = [covering(roots, steps_of(path)) for path in form.paths()]
    return form.unflatten([selected if each else rest for each in chosen])


def _with_places(tree: Any, places: list[Place], values: list[Any]) -> Any:
    flatten(tree)  # A cycle is refused even where the selector does not reach it.
    plan: dict[Hashable, Any] = {}
    for place, value in zip(places, values, strict=True):
        level = plan
        *above, last = None, *steps_of(place.path)
        for step in above:
            level = level.setdefault(step, {})
            if not isinstance(level, dict):
                break
        if not isinstance(level, dict) or last in level:
            raise ValueError(
                f"{path_text(place.path)} overlaps another selected part. Select each once."
            )
        level[last] = (value,)
    return _edited(tree, True, plan[None]) if plan else tree


def _edited(node: Any, role: Role, plan: Any) -> Any:
    """Apply a plan: a dict of plans by step, or a new value in a tuple."""
    if isinstance(plan, tuple):
        return plan[0]
    parts = {step_of(part.key): part for part in editable_parts(node, role) or ()}
    values = {}
    for step, inner in plan.items():
        values[step] = _edited(parts[step].value, parts[step].role, inner)
    assigned = {step for step, inner in plan.items() if isinstance(inner, tuple)}
    result = _with_parts(node, values, assigned)
    _check_statics(result, values)
    return result


def _with_parts(node: Any, values: Mapping[Any, Any], assigned: Any) -> Any:
    """Copy one node with new `values`. Those in `assigned` get their roles afresh."""
    if isinstance(node, dict) and is_container(node):
        result = copy.copy(node)  # Unflatten would sort the keys.
        result.update(values)
        return result
    if issubclass(type(node), Wrapper):
        return node._self_with(values)
    if layout_of(type(node)) or not is_node(node):
        return _with_fields(node, values, assigned)
    keys, children, treedef = open_node(node)
    remaining = dict(values)
    for index, key in enumerate(keys):
        if step_of(key) in remaining:
            children[index] = remaining.pop(step_of(key))
    result = treedef.unflatten(children)
    if remaining and result is node:  # As `register_static` rebuilds.
        result = copy.copy(node)
    for name, value in remaining.items():
        freeze(value, f"{type(node).__name__}.{name}")
        object.__setattr__(result, name, value)
    return result


def _with_fields(obj: Any, values: Mapping[Any, Any], assigned: Any) -> Any:
    result = build(type(obj), {**attributes(obj), **values})
    if layout := layout_of(type(obj)):
        for name, role in pinned_roles(obj, lambda name: getattr(obj, name, None)).items():
            if name not in assigned:
                keep_role(result, name, getattr(result, str(name)), role, layout.role_of)
    return result


def _check_statics(obj: Any, changed: Mapping[Any, Any]) -> None:
    if layout := layout_of(type(obj)):
        for name in changed.keys() & layout.names(FieldType.META):
            freeze(getattr(obj, name), f"{type(obj).__name__}.{name}")
