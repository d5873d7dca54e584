"""A table of what a tree holds."""

import math
from typing import Any

from leafwise._core.leaves import (
    describe,
    is_container,
    is_enum,
    is_numeric,
    is_shaped,
    path_text,
)
from leafwise._core.traversal import walk
from leafwise._text._repr import brief
from leafwise._text._table import table


def summary(tree: Any) -> str:
    """Give a table of the paths, roles, shapes and bytes in `tree`, with totals.

    ```python
    import jax.numpy as jnp
    from leafwise import tree

    text = tree.summary({"w": jnp.ones((64, 2)), "activation": "relu"})
    assert "f32[64,2]" in text and "512 bytes" in text
    ```

    It reads no array's values, so it also takes tracers and `eval_shape` results.
    """
    rows = [["path", "role", "value", "bytes"]]
    leaves = elements = total = statics = 0
    for path, value, role, parts in walk(tree):
        if parts:
            continue
        where = path_text(path)
        leaf = value.value if is_enum(value) else value
        if role is False or parts is not None or not (is_numeric(leaf) or is_shaped(leaf)):
            empty = role is not False and (is_container(value) or value is None)
            statics += not empty
            rows.append([where, "empty" if empty else "static", brief(value, 40), ""])
            continue
        # A Python number takes no memory of JAX's. A member is an int32 to it.
        if not is_shaped(leaf):
            count, size, text = 1, 4 if is_enum(value) else 0, brief(value, 40)
        else:
            count = math.prod(leaf.shape)
            size = count * getattr(leaf.dtype, "itemsize", 0)
            text = f"{type(value).__name__} " * is_enum(value) + describe(leaf)
        rows.append([where, "data", text, f"{size:,}" if size or is_shaped(leaf) else ""])
        leaves, elements, total = leaves + 1, elements + count, total + size
    data = f"{counted(leaves, 'leaf', 'leaves')}, {counted(elements, 'element')}"
    footer = f"total: {data}, {counted(total, 'byte')}; {counted(statics, 'static')}"
    return table(rows, right={3}, footer=footer)


def counted(count: int, one: str, many: str = "") -> str:
    """Give a number with its noun."""
    return f"{count:,} {one if count == 1 else many or f'{one}s'}"
