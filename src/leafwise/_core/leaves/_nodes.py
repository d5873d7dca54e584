"""One level of a pytree, as JAX sees it."""

import collections
import enum
import itertools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax.tree_util as jtu

if TYPE_CHECKING:
    TreeDef: TypeAlias = Any
else:
    TreeDef = jtu.PyTreeDef

Key: TypeAlias = Any
"""One of JAX's path entries, such as `GetAttrKey`."""

MAX_DEPTH = 256
"""The deepest nesting that leafwise walks. JAX itself fails near 1,000."""

_CONTAINERS = frozenset(
    {list, tuple, dict, collections.OrderedDict, collections.defaultdict}
)


def endless(what: str) -> ValueError:
    """Give the error for `what`, in which a walk went past `MAX_DEPTH`."""
    return ValueError(
        f"{what} holds a cycle, or nests deeper than {MAX_DEPTH} levels. "
        "Refer to a parent by name or index, and keep a long chain in a list."
    )


def is_node(value: object) -> bool:
    """Tell whether JAX looks inside `value`."""
    return jtu.is_tree_node(type(value))


def is_container(value: object) -> bool:
    """Tell whether `value` is a list, tuple or dict that JAX looks inside."""
    cls = type(value)
    return cls in _CONTAINERS or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def is_enum(value: object) -> bool:
    """Tell whether `value` is an enum that is a pytree, as `leafwise.Enum` is."""
    return isinstance(type(value), enum.EnumType) and is_node(value)


def open_node(node: object) -> tuple[list[Key], list[Any], TreeDef]:
    """Give the keys and children of `node`, and a treedef that rebuilds it from them."""
    # `flatten_one_level_with_keys` gives wrong keys for named tuples in JAX 0.10.
    visits = itertools.count()
    keyed, treedef = jtu.tree_flatten_with_path(node, lambda _: next(visits) > 0)
    return [path[0] for path, _ in keyed], [child for _, child in keyed], treedef


def step_of(key: Key) -> Hashable:
    """Give the name, index or dict key that `key` stands for."""
    if isinstance(key, jtu.GetAttrKey):
        return key.name
    if isinstance(key, jtu.SequenceKey):
        return key.idx
    if isinstance(key, (jtu.DictKey, jtu.FlattenedIndexKey)):
        return key.key
    return key


def path_text(path: Sequence[Key]) -> str:
    """Spell a path for a message, as JAX does: `.layers[0].w`."""
    return jtu.keystr(tuple(path)) or "the root"
