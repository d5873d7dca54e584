"""Let `flax.serialization` take our pytrees apart, once the user has imported it."""

import contextlib
import functools
from typing import Any

import jax
import wrapt

from leafwise._core.fields import Mixed
from leafwise._core.leaves import (
    describe,
    is_enum,
    is_shaped,
    open_node,
    path_text,
    step_of,
)
from leafwise._vectors import Packed

_LEGEND = "__legend__"


def register_with_flax(cls: type) -> None:
    """Register `cls` now if Flax is loaded, and otherwise when it is."""

    def register(flax: Any) -> None:
        with contextlib.suppress(ValueError):  # The class has a handler already.
            handlers = (functools.partial(each, flax) for each in (_to_state, _from_state))
            flax.register_serialization_state(cls, *handlers)

    wrapt.register_post_import_hook(register, "flax.serialization")


def _to_state(flax: Any, node: Any) -> dict[str, Any]:
    state = {name: flax.to_state_dict(child) for name, child in _open(node)[0].items()}
    legend = _legend(node)
    return {**state, _LEGEND: legend} if legend else state


def _from_state(flax: Any, target: Any, state: Any) -> Any:
    children, treedef = _open(target)
    where = f"The {type(target).__name__} at {flax.current_path()}"
    saved = sorted(state.keys() - {_LEGEND}) if isinstance(state, dict) else None
    if saved != sorted(children):
        raise ValueError(
            f"{where} has the parts {sorted(children)}, but {saved} were saved. "
            "Give a target like the tree that was saved."
        )
    if changed := state.get(_LEGEND, {}).items() - _legend(target).items():
        raise ValueError(
            f"{where} numbers {sorted(dict(changed))} otherwise than when it was saved. "
            "Restore the old order, or use leafwise.checkpoint, which goes by names."
        )
    return treedef.unflatten(
        flax.from_state_dict(c, state[n], n) for n, c in children.items()
    )


def _open(node: Any) -> tuple[dict[str, Any], Any]:
    keys, children, treedef = open_node(node)
    names = [str(step_of(key)) for key in keys]
    if len(set(names)) < len(names):
        raise ValueError(
            f"Flax needs keys that differ as strings, not {names}. Rename one."
        )
    return dict(zip(names, children, strict=True)), treedef


def _legend(node: Any) -> dict[str, int]:
    """Say what the bare numbers of an enum or the positions in a `Packed` stand for."""
    if is_enum(node):
        return {name: member.value for name, member in type(node).__members__.items()}
    legend = {}

    def read(packed: Any) -> None:
        for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(packed.unpack())):
            legend[f"{path_text(path)} {describe(leaf) if is_shaped(leaf) else ''}"] = index

    if type(node) is Packed:
        with contextlib.suppress(TypeError, ValueError):  # A mask can't be unpacked.
            jax.eval_shape(read, node)
    return legend


register_with_flax(Mixed)
register_with_flax(Packed)
