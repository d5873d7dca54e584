"""Show JAX the classes that only torch has registered, without importing torch."""

import dataclasses
import sys
from typing import Any

import jax.tree_util as jtu

from leafwise._core.leaves import MAX_DEPTH, Key, endless, is_enum, is_node
from leafwise._core.traversal import flatten


@dataclasses.dataclass(frozen=True, eq=False)
class TorchNode:
    """Stands for an instance of such a class, opened by torch's flatten function."""

    cls: type
    context: Any
    keys: list[Key]
    children: list[Any]


def with_torch_nodes(tree: Any, ancestors: tuple[Any, ...] = ()) -> Any:
    """Give `tree` with a `TorchNode` in place of each such instance."""
    pytree = sys.modules.get("torch.utils._pytree")
    if pytree is None:
        return tree
    leaves, form = flatten(tree, is_enum)
    known = pytree.SUPPORTED_NODES
    wanted = {n: x for n, x in enumerate(leaves) if type(x) in known and not is_node(x)}
    for index, leaf in wanted.items():
        if len(ancestors) >= MAX_DEPTH or any(leaf is above for above in ancestors):
            raise endless(f"A {type(leaf).__name__}")
        keys, children, context = _open(leaf, known[type(leaf)])
        children = with_torch_nodes(children, (*ancestors, leaf))
        leaves[index] = TorchNode(type(leaf), context, keys, children)
    return form.unflatten(leaves) if wanted else tree


def _open(node: Any, callbacks: Any) -> tuple[list[Key], list[Any], Any]:
    if callbacks.flatten_with_keys_fn is None:
        children, context = callbacks.flatten_fn(node)
        return list(map(jtu.SequenceKey, range(len(children)))), list(children), context
    keyed, context = callbacks.flatten_with_keys_fn(node)
    # Torch's keys print as JAX's do.
    return [key for key, _ in keyed], [child for _, child in keyed], context


jtu.register_pytree_with_keys(
    TorchNode,
    lambda node: (list(zip(node.keys, node.children, strict=True)), node),
    lambda node, children: dataclasses.replace(node, children=list(children)),
)
