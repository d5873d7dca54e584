"""A tree as one flat vector."""

import copyreg
import dataclasses
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax.typing import DTypeLike

from leafwise._compare import equal_parts, mismatch
from leafwise._core import (
    Part,
    describe,
    dtype_name,
    flatten,
    freeze,
    is_array,
    is_enum,
    is_inexact,
    is_jax_array,
    is_numeric,
    is_traced,
    path_text,
    thaw,
)
from leafwise._select import free_steps
from leafwise._text import brief
from leafwise._vectors._plan import Flattened, Plan, is_array_slot, plan_for, unpickle_aux

T = TypeVar("T")


def ravel(tree: T, *, free: Any = None) -> "tuple[jax.Array, Structure[T]]":
    """Give the parameters of `tree` as one vector, and the `Structure` that undoes it.

    ```python
    import jax.numpy as jnp
    import leafwise as lw

    vector, structure = lw.ravel({"w": jnp.ones((2, 2)), "b": 0.5, "name": "fit"})
    assert vector.shape == (5,)
    assert structure.unravel(2 * vector)["b"] == 1.0
    ```

    The vector takes numeric arrays, and Python floats and complex numbers. Strings,
    Python ints and bools, enums, typed keys and other objects stay in the structure.

    Args:
        tree: Any pytree.
        free: Which parts go into the vector: a selector such as `lambda m: m.layers[0]`,
            or a prefix tree of bools. The default is all but `trainable=False` fields.
    """
    flattened = Flattened.of(tree)
    plan = plan_for(flattened, free_steps(tree, free))
    return plan.vector(flattened), Structure(plan, [flattened.leaves[i] for i in plan.held])


class Structure(Generic[T]):
    """What [`ravel`][leafwise.tree.ravel] knows of a tree besides its vector.

    It is hashable and picklable. It is also a pytree whose leaves are the arrays that
    were left out, so it crosses `jit`, and new values in them cause no retrace.
    """

    __slots__ = ("__weakref__", "_held", "_plan")

    def __init__(self, plan: Plan, held: Sequence[Any]) -> None:
        self._plan = plan
        self._held = tuple(held)

    @property
    def size(self) -> int:
        """The length of the vector."""
        return self._plan.buffer.size

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the vector."""
        return self._plan.buffer.dtype

    @property
    def is_leaf(self) -> bool:
        """Whether the tree is one bare leaf."""
        return self._plan.form.treedef.node_data() is None

    @property
    def slices(self) -> dict[str, slice]:
        """Each leaf's place in the vector, by its path: `{".w": slice(0, 4)}`."""
        plan, offsets = self._plan, self._plan.buffer.offsets
        return {
            jtu.keystr(plan.settings[index].path): slice(offsets[n], offsets[n + 1])
            for n, index in enumerate(plan.free)
        }

    @property
    def names(self) -> list[str]:
        """A name for each entry of the vector: `[".rate", ".w[0,0]", ...]`."""
        return [name for index in self._plan.free for name in self._plan.names(index)]

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Give the low and the high bound of each entry, as the fields declare them."""
        limits = [self._plan.bounds(index) for index in self._plan.free]
        low, high = ([np.empty(0), *(pair[side] for pair in limits)] for side in (0, 1))
        return np.concatenate(low, axis=None), np.concatenate(high, axis=None)

    def ravel(self, tree: Any) -> jax.Array:
        """Give the vector of a tree with the same structure, statics and shapes.

        A vector of the right length is returned as it is.
        """
        if is_array(tree) and not self._is_own_leaf(tree):
            if tree.shape == (self.size,) or not self.is_leaf:
                return jnp.asarray(self._checked_vector(tree, batches=False))
        return self._plan.vector(self._matching(tree))

    def unravel(
        self, vector: Any, dtype: DTypeLike | None = None, *, like: Any = None
    ) -> T:
        """Rebuild the tree, with each leaf's shape, dtype and sharding.

        Args:
            vector: Any array-like. Leading axes become leading axes of the leaves in the
                vector. A matching tree is accepted in its place.
            dtype: One dtype for all leaves in the vector, in place of their own.
            like: A matching tree from which to take the leaves that were left out.
        """
        plan, held = self._plan, self._held
        if self._is_tree(vector):
            if dtype is None and like is None:
                self._matching(vector)
                return vector
            vector, like = self.ravel(vector), vector if like is None else like
        if like is not None:
            return self._rebased(like).unravel(vector, dtype)
        buffer = plan.buffer
        if dtype is not None:
            dtypes = (jax.dtypes.canonicalize_dtype(dtype),) * len(plan.free)
            buffer = dataclasses.replace(buffer, dtypes=dtypes)
        vector = self._checked_vector(vector, batches=True)
        if dtype is None and vector.dtype.kind == "c" and self.dtype.kind != "c":
            raise TypeError(
                f"The vector is {describe(vector)}, but the leaves are real. "
                "Pass its real part, or dtype=complex."
            )
        return plan.tree(plan.placed(buffer.split(vector), vector.ndim - 1), held)

    def _is_own_leaf(self, array: Any) -> bool:
        slots = self._plan.slots
        return self.is_leaf and is_array_slot(slots[0]) and np.shape(array) == slots[0][0]

    def _is_tree(self, value: Any) -> bool:
        if is_numeric(value):
            return self._is_own_leaf(value) and np.shape(value) != (self.size,)
        if type(value) in (list, tuple):
            return self._is_tree_of_lists(value)
        return not (
            hasattr(value, "__array__")
            or isinstance(value, (range, memoryview))
            or hasattr(value, "buffer_info")
        )

    def _is_tree_of_lists(self, value: Any) -> bool:
        """Tell a tree from a vector, or a batch of them, that is written as lists."""
        leaves, form = flatten(value, is_enum)
        if not all(map(is_numeric, leaves)):
            return True
        shapes = list(map(np.shape, leaves))
        if form != self._plan.form or (
            shapes == [()] * self.size and len(value) == self.size
        ):
            return False
        own = [slot[0] if is_array_slot(slot) else () for slot in self._plan.slots]
        return shapes == own or set(shapes) != {(self.size,)}

    def _checked_vector(self, vector: Any, *, batches: bool) -> Any:
        if not is_jax_array(vector):
            traced = type(vector) in (list, tuple) and any(
                map(is_traced, flatten(vector)[0])
            )
            vector = jnp.asarray(vector) if traced else np.asarray(vector)
        if not is_array(vector):
            raise TypeError(f"Expected a numeric vector, got {brief(vector)}.")
        if vector.shape[-1:] != (self.size,) or (vector.ndim > 1 and not batches):
            raise ValueError(
                f"Expected a vector of length {self.size}, got {describe(vector)}. "
                "Use the vector and the Structure of the same ravel call."
            )
        return vector

    def _matching(self, tree: Any, *, statics: bool = True) -> Flattened:
        """Flatten `tree`, and refuse it unless it matches."""
        plan, given = self._plan, Flattened.of(tree)
        if given.form != plan.form:
            heading = "The tree does not match the one that was raveled (raveled != given):"
            own = plan.tree([np.zeros(()) for _ in plan.free], self._held)
            raise ValueError(mismatch(heading, own, tree))
        if given.slots == plan.slots:
            return given
        for index, (ours, theirs) in enumerate(zip(plan.slots, given.slots, strict=True)):
            leaf = given.leaves[index]
            if is_array_slot(ours):
                fits = (is_array_slot(theirs) or hasattr(leaf, "dtype")) and np.shape(
                    leaf
                ) == ours[0]
                if fits and ours[1] is not None and is_inexact(leaf):
                    kind = jnp.complexfloating if np.iscomplexobj(leaf) else jnp.inexact
                    fits = jnp.issubdtype(self.dtype, kind)
                expected = (
                    f"{dtype_name(ours[1] or 'an array')}[{','.join(map(str, ours[0]))}]"
                )
            elif type(ours) is tuple:
                fits, expected = ours == theirs, f"a {ours[0].__name__}"
            else:
                fits, expected = ours == theirs or not statics, brief(thaw(ours))
            if not fits:
                raise ValueError(
                    f"{path_text(plan.settings[index].path)} was raveled as {expected}, but "
                    f"is {brief(leaf)} here. Call ravel again for a tree of another form."
                )
        return given

    def _rebased(self, like: Any) -> "Structure[T]":
        """Give this structure with the left-out and static leaves of `like`."""
        plan, given = self._plan, self._matching(like, statics=False)
        slots = tuple(
            ours if type(ours) is tuple else theirs
            for ours, theirs in zip(plan.slots, given.slots, strict=True)
        )
        if slots != plan.slots:
            plan = Plan(plan.form, slots, plan.free)
        return Structure(plan, [given.leaves[index] for index in plan.held])

    def _parts(self) -> list[Part]:
        return [Part(jtu.SequenceKey(n), leaf, True) for n, leaf in enumerate(self._held)]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure):
            return NotImplemented
        same_plan = self._plan is other._plan or self._plan == other._plan
        return same_plan and equal_parts(self._parts(), other._parts(), self)

    def __hash__(self) -> int:
        return hash((self._plan.form, self._plan.buffer))

    def __repr__(self) -> str:
        plan = self._plan
        return (
            f"Structure(size={self.size}, dtype={self.dtype}, leaves={len(plan.free)}, "
            f"left_out={len(plan.slots) - len(plan.free)})"
        )

    def __getstate__(self) -> dict[str, Any]:
        # Shardings name devices, which another process does not have.
        plan = self._plan
        slots = [slot[:2] if type(slot) is tuple else [thaw(slot)] for slot in plan.slots]
        return {
            "tree": plan.form.skeleton(),
            "leaves": slots,
            "free": plan.free,
            "held": self._held,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        slots = tuple(
            freeze(slot[0])
            if type(slot) is list
            else (*slot, None)
            if len(slot) == 2
            else slot
            for slot in state["leaves"]
        )
        self._plan = Plan(flatten(state["tree"])[1], slots, state["free"])
        self._held = state["held"]

    def __copy__(self) -> "Structure[T]":
        return self


copyreg.pickle(Plan, lambda plan: (unpickle_aux, (Structure(plan, ()),)))
jtu.register_pytree_node(Structure, lambda node: (node._held, node._plan), Structure)
