"""Callbacks for a class with a layout, from the generator that JAX's come from."""

from typing import Any

from leafwise._classes import Emitter
from leafwise._core.fields import CHILD, FieldType, Layout
from leafwise._core.support import store
from leafwise.torch import _auto, _statics
from leafwise.torch._callbacks import Callbacks, dump_entry, load_entry
from leafwise.torch._torch_internals import GetAttrKey


def field_callbacks(layout: Layout) -> Callbacks:
    """Make the callbacks for the class of `layout`."""
    emitter = Emitter(layout, GetAttrKey, shortcuts=False)
    emitter.names.update(freeze=_statics.freeze, thaw=_statics.thaw)
    emitter.names.update(split=_auto.split, join=_auto.join, rule=_auto.rule_of(layout))
    if layout.bypass_setattr is not False:
        emitter.names["assign"] = store
    namespace = emitter.run()
    del namespace["__name__"]  # Dynamo would look for the globals in that module.
    take_apart, rebuild = namespace["flatten"], namespace["unflatten"]
    take_apart_with_keys = namespace["flatten_with_keys"]
    owner = layout.cls.__name__
    names = [field.name for field in layout.fields]
    entries = [field.name for field in layout.fields if field.type is not FieldType.DATA]
    always_static = layout.names(FieldType.META)

    def flatten(obj: Any) -> tuple[list[Any], Any]:
        children, context = take_apart(obj)
        return list(children), context

    def flatten_with_keys(obj: Any) -> tuple[list[Any], Any]:
        children, context = take_apart_with_keys(obj)
        return list(children), context

    def unflatten(values: Any, context: Any) -> Any:
        return rebuild(context, values)

    def dump(context: Any) -> Any:
        statics = {
            name: dump_entry(entry, f"{owner}.{name}")
            for name, entry in zip(entries, context, strict=True)
            if entry is not CHILD
        }
        return {"fields": names, "statics": statics}

    def load(saved: Any) -> Any:
        statics = saved["statics"]
        if saved["fields"] != names or not {*always_static} <= {*statics} <= {*entries}:
            raise ValueError(
                f"{owner} was saved with the fields {saved['fields']}, of which "
                f"{list(statics)} were static. It now has {names}, of which {always_static} "
                "are static. Restore the class, or export the program again."
            )
        return tuple(
            load_entry(statics[name], f"{owner}.{name}") if name in statics else CHILD
            for name in entries
        )

    return Callbacks(flatten, unflatten, flatten_with_keys, dump, load)
