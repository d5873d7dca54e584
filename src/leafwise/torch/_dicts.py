"""Callbacks for a subclass of `dict`: its values are children, and the rest is static."""

import collections
from typing import Any

from leafwise._core.fields import disposable_names, slot_names
from leafwise.torch._callbacks import Callbacks, dump_entry, load_entry
from leafwise.torch._statics import freeze, thaw
from leafwise.torch._torch_internals import MappingKey


def dict_callbacks(cls: Any) -> Callbacks:
    """Make the callbacks for a dict subclass, whose own methods they never run.

    The context is the keys, the names of the attributes that repeat the item of the same
    name (or `None`, where the dict is its own `__dict__`), and the other attributes.
    """
    is_ordered = issubclass(cls, collections.OrderedDict)
    base: Any = collections.OrderedDict if is_ordered else dict
    owner, with_dict = cls.__name__, cls.__dictoffset__ != 0
    slots, disposable = slot_names(cls), disposable_names(cls)
    if issubclass(cls, collections.defaultdict):
        slots.append("default_factory")

    def flatten_with_keys(obj: Any) -> tuple[list[Any], Any]:
        values, context = flatten(obj)
        keys = [MappingKey(key) for key in base.keys(obj)]
        return list(zip(keys, values, strict=True)), context

    def flatten(obj: Any) -> tuple[list[Any], Any]:
        items = dict(base.items(obj))
        own_dict = with_dict and obj.__dict__ is obj
        found = {name: getattr(obj, name) for name in slots if hasattr(obj, name)}
        if with_dict and not own_dict:
            found.update({k: v for k, v in obj.__dict__.items() if k not in disposable})
        aliases = tuple([k for k in sorted(found) if k in items and items[k] is found[k]])
        others = [
            (k, freeze(found[k], f"{owner}.{k}")) for k in sorted(found) if k not in aliases
        ]
        keys = freeze(tuple(items), f"A key of {owner}")
        return list(items.values()), (keys, None if own_dict else aliases, tuple(others))

    def unflatten(values: Any, context: Any) -> Any:
        keys, aliases, others = context
        items = dict(zip(thaw(keys), values, strict=True))
        obj = base.__new__(cls)
        for key, value in items.items():
            base.__setitem__(obj, key, value)
        if aliases is None:
            object.__setattr__(obj, "__dict__", obj)
        for name in aliases or ():
            object.__setattr__(obj, name, items[name])
        for name, entry in others:
            object.__setattr__(obj, name, thaw(entry))
        return obj

    def dump(context: Any) -> Any:
        keys, aliases, others = context
        return {
            "keys": dump_entry(keys, f"A key of {owner}"),
            "aliases": aliases,
            "attributes": {k: dump_entry(entry, f"{owner}.{k}") for k, entry in others},
        }

    def load(saved: Any) -> Any:
        aliases, others = saved["aliases"], saved["attributes"].items()
        return (
            load_entry(saved["keys"], f"A key of {owner}"),
            None if aliases is None else tuple(aliases),
            tuple((k, load_entry(text, f"{owner}.{k}")) for k, text in others),
        )

    return Callbacks(flatten, unflatten, flatten_with_keys, dump, load)
