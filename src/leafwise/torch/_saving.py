"""Save the example inputs of a program in a form that torch's restricted unpickler takes.

`torch.export.save` pickles them. An ordinary pickle of an instance would name its class
and whatever its statics need, and make `torch.export.load` fall back to full pickle.
"""

import contextlib
import copyreg
import json
from typing import Any

from leafwise.torch._torch_internals import NODES, class_named, is_saving_program, saving_of


def load_node(name: str, context: str, children: list[Any]) -> Any:
    """Rebuild an instance of a registered class.

    Saved programs call this as `leafwise.torch.load_node`.
    """
    cls = class_named(name)
    load = None if cls is None else saving_of(cls).from_dumpable_context
    if load is None:
        raise ValueError(
            f"The saved program holds a {name}, which is not registered with torch. "
            "Call register_class_flattening on it before loading."
        )
    return NODES[cls].unflatten_fn(children, load(json.loads(context)))


def save_as_node(undo: contextlib.ExitStack, cls: type) -> None:
    """Pickle `cls` through `load_node` in a saved program, and as before anywhere else."""
    previous = copyreg.dispatch_table.get(cls)

    def reduce(obj: Any) -> Any:
        if cls not in NODES or not is_saving_program():
            return previous(obj) if previous else obj.__reduce_ex__(4)
        children, context = NODES[cls].flatten_fn(obj)
        saving = saving_of(cls)
        text = json.dumps(saving.to_dumpable_context(context))
        return load_node, (saving.serialized_type_name, text, list(children))

    copyreg.pickle(cls, reduce)

    @undo.callback
    def restore() -> None:
        # A reducer that came later stays, and may call this one.
        if copyreg.dispatch_table.get(cls) is reduce:
            del copyreg.dispatch_table[cls]
            if previous:
                copyreg.pickle(cls, previous)
