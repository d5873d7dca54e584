"""Build and inspect instances without running their `__init__` or `__setattr__`."""

import abc
import functools
import inspect
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, NoReturn

import attrs

from leafwise._core.fields._layout import Layout
from leafwise._core.statics import is_frozen
from leafwise._core.support import CACHED_HASH, caches_hash, is_attrs_class

# Python's and attrs' own bookkeeping, which no user would miss.
_DISPOSABLE = frozenset({"__orig_class__", "__weakref__", "__dict__", CACHED_HASH})


def native_base(cls: type) -> type:
    """Give the built-in class that allocates instances of `cls`."""
    return next(
        base
        for base in cls.__mro__
        if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


def is_plain_class(cls: type) -> bool:
    """Tell whether attributes are all the state that instances of `cls` have."""
    base = native_base(cls)
    if issubclass(base, BaseException) or base is types.SimpleNamespace:
        return True
    # A class written in C inherits `object.__new__` only if it can't be instantiated.
    return base is object and all(map(_is_written_in_python, cls.__mro__[:-1]))


def _is_written_in_python(cls: type) -> bool:
    immutable_type = 1 << 8
    return cls is Generic or not cls.__flags__ & immutable_type  # type: ignore[comparison-overlap]


def blank(cls: type) -> Any:
    """Make an instance of `cls` with no attribute set."""
    obj: Any = native_base(cls).__new__(cls)  # type: ignore[call-overload]
    if caches_hash(cls):
        object.__setattr__(obj, CACHED_HASH, None)
    return obj


def descriptor_of(cls: type, name: str) -> Any:
    """Give the slot or property that stores attribute `name`, or `None`."""
    for base in cls.__mro__:
        if name in vars(base):
            found = vars(base)[name]
            return found if hasattr(type(found), "__set__") else None
    return None


def has_dict(cls: type) -> bool:
    """Tell whether instances of `cls` have a `__dict__`."""
    return cls.__dictoffset__ != 0


def slot_names(cls: type) -> list[str]:
    """List the slots of `cls` that hold state, as opposed to caches."""
    names: list[str] = []
    for base in cls.__mro__:
        if "__slots__" not in vars(base):
            continue
        own = [n for n, v in vars(base).items() if inspect.ismemberdescriptor(v)]
        if is_attrs_class(base):
            # attrs keeps each `cached_property` in a slot.
            fields = attrs.fields_dict(base)
            own = [name for name in own if name in fields]
        names += [name for name in own if name not in _DISPOSABLE]
    return list(dict.fromkeys(names))


def disposable_names(cls: type) -> frozenset[str]:
    """Give the attributes that a round trip may drop: caches and bookkeeping."""
    return _DISPOSABLE | cached_names(cls)


def cached_names(cls: type) -> frozenset[str]:
    """Give the names of the `functools.cached_property` values of `cls`."""
    names: set[str] = set()
    for base in cls.__mro__[:-1]:
        members = vars(base).items()
        names.update(n for n, v in members if isinstance(v, functools.cached_property))
        if is_attrs_class(base):
            # attrs keeps a `cached_property` in a slot, which cloudpickle turns into a dict item.
            names.update(vars(base).get("__slots__", ()) - attrs.fields_dict(base).keys())
    return frozenset(names - _DISPOSABLE)


def attributes(obj: Any) -> dict[str, Any]:
    """Give the state that `obj` stores in its slots and its `__dict__`."""
    cls = type(obj)
    found = {name: getattr(obj, name) for name in slot_names(cls) if hasattr(obj, name)}
    if stored := getattr(obj, "__dict__", None):
        disposable = disposable_names(cls)
        found.update(item for item in stored.items() if item[0] not in disposable)
    return found


def build(cls: type, values: Mapping[str, Any]) -> Any:
    """Make an instance of `cls` that holds `values`."""
    obj = blank(cls)
    for name, value in values.items():
        object.__setattr__(obj, name, value)
    return obj


def unfrozen_twin(cls: type) -> type | None:
    """Make a class with the slots of `cls` and none of its behaviour.

    Filling a twin and then setting its `__class__` is the fastest way past a
    `__setattr__`. Python allows that only between classes with the same bases, so
    there is no twin where a user's base or metaclass would notice it. Python 3.11 also
    refuses it between classes with both slots and weak references.
    """
    if (
        "__slots__" not in vars(cls)
        or type(cls) not in (type, abc.ABCMeta)
        or not {object, Generic, abc.ABC}.issuperset(cls.__bases__)
    ):
        return None
    bases = vars(cls).get("__orig_bases__", cls.__bases__)
    slots = {"__slots__": vars(cls)["__slots__"]}
    twin = types.new_class(cls.__name__, bases, exec_body=lambda body: body.update(slots))
    probe = twin()
    try:
        probe.__class__ = cls
    except TypeError:
        return None
    object.__setattr__(probe, "__class__", twin)
    return twin


def check_buildable(layout: Layout) -> None:
    """Refuse a class whose instances can't be rebuilt from its fields."""
    cls = layout.cls
    if not is_plain_class(cls):
        raise TypeError(
            f"{cls.__name__} derives from the built-in {native_base(cls).__name__}, whose "
            "contents a round trip would drop. Keep them in a field, or write the "
            "callbacks yourself with jax.tree_util.register_pytree_with_keys."
        )
    if layout.bypass_setattr is False and is_frozen(cls):
        raise TypeError(
            f"{cls.__name__} is frozen, so it can't be rebuilt through its __setattr__. "
            "Leave out bypass_setattr=False."
        )
    if layout.bypass_setattr is False:
        return
    for field in layout.fields:
        descriptor = descriptor_of(cls, field.name)
        if isinstance(descriptor, property) and descriptor.fset is None:
            raise TypeError(
                f"{cls.__name__}.{field.name} is a read-only property, so it can't be "
                "restored. List the attribute that it reads instead."
            )
        if descriptor is None and not has_dict(cls):
            raise TypeError(
                f"{cls.__name__} has no slot {field.name!r}. "
                f"Its slots are {slot_names(cls)}."
            )


def refuse_unset(obj: Any, names: Collection[str], error: AttributeError) -> NoReturn:
    """Name the field whose absence raised `error`."""
    for name in names:
        if not hasattr(obj, name):
            raise AttributeError(
                f"{type(obj).__name__}.{name} is not set, so the instance can't be "
                "flattened. Give the field a default, or set it in __attrs_post_init__."
            ) from error
    raise error


def refuse_extras(
    obj: Any, names: Collection[str], assign: Callable[[Any, str, Any], None]
) -> None:
    """Refuse `obj` if it has attributes that assigning its fields would not restore."""
    extras = attributes(obj).keys() - names
    if extras:
        # A property or a `__setattr__` may store a field under another name.
        rebuilt = blank(type(obj))
        for name in names:
            assign(rebuilt, name, getattr(obj, name))
        extras -= attributes(rebuilt).keys()
    if extras:
        listed = ", ".join(f"{type(obj).__name__}.{name}" for name in sorted(extras))
        raise AttributeError(
            f"{listed} is not a field, so a round trip would drop it. Declare it with "
            "array(), static() or auto(), list it in register_generic, or make it a "
            "functools.cached_property."
        )
