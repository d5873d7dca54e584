"""A tree as a table of dotted names, and the way back to the tree."""

import collections
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from typing import Any

import attrs
import jax
import jax.tree_util as jtu
import numpy as np

from leafwise._core.fields import FieldType, build, keep_role, layout_of
from leafwise._core.leaves import (
    MAX_DEPTH,
    Role,
    dtype_name,
    endless,
    is_container,
    is_enum,
    is_jax_array,
    is_traced,
    open_node,
    step_of,
)
from leafwise._core.traversal import Wrapper, parts_of
from leafwise._encoding import field_names
from leafwise._transforms import filter_vmap
from leafwise.tree import Packed, pack

AUX = "<aux>"
"""The step of the static data that another library's node keeps outside its fields."""
ORDER = "<order>"
"""The step that lists the contents of a `Packed` which is stored as its buffers."""

NUMBERS = (bool, int, float, complex)
_HOST_LEAVES = {*NUMBERS, np.ndarray, np.memmap, jax.ShapeDtypeStruct}


def joined(name: str, step: Hashable) -> str:
    """Give the name of a part, as torch spells it: `layers.0.weight`."""
    return f"{name}.{step}" if name else str(step)


def is_leaf(value: Any) -> bool:
    """Tell whether `value` is loaded from a file, and not compared with it."""
    if is_jax_array(value) or type(value) in _HOST_LEAVES or isinstance(value, np.generic):
        return True
    return is_enum(value) and is_leaf(value.value)


class Outline:
    """Every place of a tree, by name. Each is a node, a leaf or a static value."""

    def __init__(self, tree: Any, buffers: Container[str] = ()) -> None:
        """A `Packed` counts as its tree, unless its buffers are named in `buffers`."""
        self.values: dict[str, Any] = {}
        self.nodes: dict[str, dict[Hashable, Role]] = {}
        self.leaves: dict[str, Any] = {}
        self.packs: dict[str, Packed[Any]] = {}
        self._buffers = buffers
        self._visit("", tree, True, 0)

    def _visit(self, name: str, value: Any, role: Role, depth: int) -> None:
        if name in self.values:
            raise ValueError(
                f"Two parts of the tree have the name {name!r}. Rename a key that holds a "
                "dot, is empty, or prints like another."
            )
        if depth > MAX_DEPTH:
            raise endless(f"The tree at {name[:60]}")
        if type(value) is Packed and role is not False:
            keys, buffers, _ = open_node(value)
            dtypes = list(map(step_of, keys))
            # Unpacking would round a buffer that was cast, as Adam's moments may be.
            is_cast = dtypes != [dtype_name(buffer.dtype) for buffer in buffers]
            if not (is_cast or any(joined(name, each) in self._buffers for each in dtypes)):
                self.packs[name], value = value, _unpacked(value)
        self.values[name] = value
        if role is not False and is_leaf(value):
            self.leaves[name] = value
        elif role is not False and (parts := _parts(value, role)) is not None:
            self.nodes[name] = {step: own for step, _, own in parts}
            for step, part, own in parts:
                self._visit(joined(name, step), part, own, depth + 1)

    def replaced(self, new: dict[str, Any], order: dict[str, int], name: str = "") -> Any:
        """Give the tree with `new` values. The keys of a dict take the given `order`."""
        old = self.values[name]
        value = new.get(name, old)
        if roles := self.nodes.get(name):
            names = {step: joined(name, step) for step in roles}
            # `eval_shape` sorts keys, and a sum over a dict depends on their order.
            if isinstance(old, dict) and all(each in order for each in names.values()):
                names = dict(sorted(names.items(), key=lambda item: order[item[1]]))
            parts = {step: self.replaced(new, order, each) for step, each in names.items()}
            if any(parts[step] is not self.values[each] for step, each in names.items()):
                value = _with_parts(old, parts, roles)
        if (like := self.packs.get(name)) is None or value is old:
            return value if like is None else like
        buffers, treedef = jax.tree.flatten(packed(value, batch_rank(like)))
        shardings = list(map(sharding_of, jax.tree.leaves(like)))
        return jax.tree.unflatten(treedef, jax.device_put(buffers, shardings))


def _parts(node: Any, role: Role) -> list[tuple[Hashable, Any, Role]] | None:
    cls = type(node)
    # Plain containers are most of a large tree, and need none of JAX's keys.
    if role is True and cls in (dict, list, tuple):
        items = node.items() if cls is dict else enumerate(node)
        return [(step, item, True) for step, item in items]
    if is_enum(node):  # It holds a placeholder, such as `None`.
        return [("value", node.value, True)]
    found = parts_of(node, role)
    if found is None:
        return None
    parts = [(step_of(key), value, own) for key, value, own in found]
    if cls in (dict, collections.defaultdict):  # JAX has sorted the keys.
        roles = {step: own for step, _, own in parts}
        parts = [(step, item, roles[step]) for step, item in node.items()]
    if cls is collections.defaultdict:
        return [*parts, (AUX, node.default_factory, False)]
    if cls is Packed:  # Buffers load by position, so their contents must be in one order.
        leaves = jax.tree.leaves_with_path(_unpacked(node))
        return [*parts, (ORDER, [(jtu.keystr(p), np.shape(x)) for p, x in leaves], False)]
    if is_container(node) or issubclass(cls, Wrapper):
        return parts
    if _has_fields(cls, [step for step, _, _ in parts]):
        if hasattr(node, "__dict__"):
            open_node(node)  # Refuses an attribute that is no field, which would be lost.
        return parts
    if not parts and callable(node):  # A method of an object that is no pytree.
        return None
    aux = open_node(node)[2].node_data()[1]
    return parts if aux is None else [*parts, (AUX, aux, False)]


def _with_parts(node: Any, parts: dict[Any, Any], roles: Mapping[Any, Role]) -> Any:
    if issubclass(type(node), Wrapper):
        return node._self_with(parts)
    if type(node) is Packed:  # Its last part is `ORDER`.
        return jax.tree.unflatten(jax.tree.structure(node), list(parts.values())[:-1])
    return assembled(type(node), parts, roles)


def node_fields(cls: type) -> list[str] | None:
    """List the fields of a node that may be built from them, or give `None`."""
    if layout := layout_of(cls):
        return [field.name for field in layout.fields]
    # An attrs class without a layout was registered by hand, with an unflatten of its own.
    return None if attrs.has(cls) else field_names(cls)


def _has_fields(cls: type, steps: Iterable[Any]) -> bool:
    names = node_fields(cls)
    return names is not None and set(steps) == set(names)


def assembled(cls: type, parts: dict[Any, Any], roles: Mapping[Any, Role]) -> Any:
    """Build a node from its parts. No constructor of a class with fields runs."""
    if cls in (list, tuple):
        return cls(parts.values())
    if cls in (dict, collections.OrderedDict):
        return cls(parts)
    if cls is collections.defaultdict:
        return collections.defaultdict(parts.pop(AUX), parts)
    if not _has_fields(cls, parts):
        data = cls, parts.pop(AUX, None)
        leaves = [jax.tree.structure(0)] * len(parts)
        make = jtu.PyTreeDef.from_node_data_and_children
        return make(jtu.default_registry, data, leaves).unflatten(parts.values())
    if issubclass(cls, tuple):
        return tuple.__new__(cls, [parts[name] for name in field_names(cls) or ()])
    node = build(cls, parts)
    if layout := layout_of(cls):
        for name in layout.names(FieldType.AUTO):
            keep_role(node, name, parts[name], roles[name], layout.role_of)
    return node


def sharding_of(leaf: Any) -> Any:
    """Give the devices that a leaf of `like` asks for, or `None` for JAX's default."""
    if is_enum(leaf):
        leaf = leaf.value
    if is_jax_array(leaf):
        # An array that is tied to the default device would make `jit` compile again.
        return leaf.sharding if leaf.committed else None
    sharding = getattr(leaf, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        # `eval_shape` keeps only the names of the axes. The devices are those of `set_mesh`.
        mesh = jax.sharding.get_mesh()
        return None if mesh.empty else sharding.update(mesh=mesh)  # type: ignore[union-attr]
    return sharding


def abstractly(function: Callable[[Any], Any], argument: Any) -> Any:
    """Like `jax.eval_shape`, for a function whose result holds more than arrays."""
    results = []

    def shape(leaf: Any) -> Any:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_traced(leaf) else leaf

    jax.eval_shape(lambda x: results.append(jax.tree.map(shape, function(x))), argument)
    return results[0]


def _unpacked(value: Packed[Any]) -> Any:
    if any(type(leaf) is jax.ShapeDtypeStruct for leaf in jax.tree.leaves(value)):
        return abstractly(Packed.unpack, value)
    return value.unpack()


def batch_rank(value: Packed[Any]) -> int:
    """Count the axes in front of those that were packed."""
    return max((leaf.ndim - 1 for leaf in jax.tree.leaves(value)), default=0)


def packed(tree: Any, rank: int) -> Packed[Any]:
    """Pack a tree, and keep its first `rank` axes in front."""
    return filter_vmap(lambda row: packed(row, rank - 1))(tree) if rank else pack(tree)
