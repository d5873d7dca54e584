"""A tree as one flat vector."""

import array
import contextlib
import copyreg
import dataclasses
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax.typing import DTypeLike

from leafwise._compare import equal_parts, mismatch
from leafwise._core.leaves import (
    JAX_TYPES,
    TreeDef,
    describe,
    is_array,
    is_enum,
    is_inexact,
    is_jax_array,
    is_numeric,
    is_shaped,
    is_traced,
    path_text,
)
from leafwise._core.statics import freeze, thaw
from leafwise._core.traversal import Form, Part, flatten
from leafwise._select import free_steps
from leafwise._text import brief
from leafwise._vectors._buffers import is_double
from leafwise._vectors._method import equal_by_owner
from leafwise._vectors._plan import Plan, plan_for
from leafwise._vectors._record import unpickle_aux
from leafwise._vectors._slots import ArraySlot, EnumSlot, Flattened, is_python_integer

if TYPE_CHECKING:
    from leafwise._vectors._bounds import Bounds

T = TypeVar("T")

_PLAIN_DTYPES = frozenset({np.dtype(np.float32), np.dtype(np.float64)})


def ravel(
    tree: T, *, free: Any = None, unconstrained: bool = False
) -> "tuple[jax.Array, Structure[T]]":
    """Give the parameters of `tree` as one vector, and the `Structure` that undoes it.

    ```python
    import jax.numpy as jnp
    import leafwise as lw

    vector, structure = lw.ravel({"w": jnp.ones((2, 2)), "b": 0.5, "name": "fit"})
    assert vector.shape == (5,)
    assert structure.unravel(2 * vector)["b"] == 1.0
    ```

    The vector takes numeric arrays, and Python floats and complex numbers. Strings,
    Python ints and bools, enums, typed keys and other objects stay in the structure. So
    does a JAX scalar that `jit` may have made of a Python int or bool: a weakly typed
    integer, or a bool.

    The vector has the leaves' common dtype. If that is float64 because of a NumPy leaf, and
    x64 is off, it is a NumPy array, so that no digit is lost. Integer arrays go into the
    vector too, and must stay exact: `ravel` refuses an integer that the vector can't hold,
    and `unravel` a fraction. Traced numbers can't be checked, and are rounded.

    Args:
        tree: Any pytree.
        free: Which parts go into the vector: a selector such as `lambda m: m.layers[0]`,
            or a prefix tree of bools. The default is all but `trainable=False` fields. In a
            prefix tree, a boolean array marks the free entries of its leaf.
        unconstrained: Map each leaf that has bounds or a [domain][leafwise.domains] to
            coordinates, so that every real vector gives a valid tree.

    Raises:
        TypeError: If `tree` is an object that JAX can't look into, such as a plain dataclass.
        ValueError: With `unconstrained`, if a leaf is outside its bounds or its domain, or on
            the edge. A traced leaf can't be checked, and gives coordinates all the same.
    """
    flattened = Flattened.of(tree, doubles=True).refuse_abstract()
    if (
        flattened.statics
        and flattened.leaves[0] is tree
        and not isinstance(tree, (str, int))
    ):
        raise TypeError(
            f"{type(tree).__name__} is not a pytree, so ravel can't see its parameters. "
            "Declare the class with @leafwise.frozen, or pass a dict of its arrays."
        )
    plan = plan_for(flattened, free_steps(tree, free), unconstrained=unconstrained)
    held = [flattened.leaves[index] for index in plan.layout.held]
    vector = plan.vector(flattened)
    plan.watch.own = weakref.ref(vector)
    return vector, Structure(plan, held)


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
    def treedef(self) -> TreeDef:
        """The structure of the whole tree. An enum counts as one leaf."""
        return self._plan.form.treedef

    @property
    def shapes(self) -> tuple[tuple[int, ...] | None, ...]:
        """The shape of each leaf of `treedef`, or `None` if it is not in the vector."""
        plan = self._plan
        shapes = dict(zip(plan.free, plan.buffer.shapes, strict=True))
        return tuple(map(shapes.get, range(self.treedef.num_leaves)))

    @property
    def offsets(self) -> tuple[int, ...]:
        """Where each leaf of `treedef` ends in the vector. A left-out leaf has no length."""
        sizes = (0 if shape is None else math.prod(shape) for shape in self.shapes)
        return tuple(itertools.accumulate(sizes))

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
        """A name for each entry of the vector: `[".rate", ".w[0,0]", ...]`.

        The coordinates of a domain are numbered in angle brackets: `".weights<0>"`.
        """
        return [name for chart in self._plan.vector_charts() for name in chart.names]

    def bounds(self) -> "Bounds":
        """Give the bounds that the fields declare, as a `scipy.optimize.Bounds`.

        Hand it to any solver as it is, or unpack it: `low, high = structure.bounds()`.
        SciPy's older functions, such as `fmin_tnc` and `linprog`, refuse it. They want
        `list(zip(low, high))`.

        Bounds can't express a domain: use `ravel(unconstrained=True)`, whose vector has none.
        """
        from leafwise._vectors._bounds import Bounds

        limits = [chart.bounds for chart in self._plan.vector_charts()]
        low, high = ([np.empty(0), *(pair[side] for pair in limits)] for side in (0, 1))
        return Bounds(np.concatenate(low, axis=None), np.concatenate(high, axis=None))

    @equal_by_owner
    def ravel(self, tree: Any) -> jax.Array:
        """Give the vector of a tree with the same structure, statics and shapes.

        A leaf that is not in the vector may be `None`, as in a gradient. A vector of the
        right length is returned as it is.

        An unconstrained structure maps values to coordinates, which is wrong for a gradient.
        Differentiate through `unravel` instead.
        """
        if is_array(tree) and not self._is_own_leaf(tree):
            if tree.shape == (self.size,) or not self.is_leaf:
                vector = self._checked_vector(tree, batches=False)
                return vector if is_double(self.dtype) else jnp.asarray(vector)
        self._plan.watch.has_gradient = True
        return self._plan.vector(self._matching(tree))

    @equal_by_owner
    def unravel(
        self, vector: Any, dtype: DTypeLike | None = None, *, like: Any = None
    ) -> T:
        """Rebuild the tree, with each leaf's shape, dtype and sharding.

        Args:
            vector: Any array-like. Leading axes become leading axes of all arrays, as if the
                rows' trees were stacked. A matching tree is accepted in its place.
            dtype: One dtype for all leaves in the vector, in place of their own. An integer
                dtype rounds to the nearest.
            like: A matching tree from which to take the leaves that were left out.

        Raises:
            ValueError: If the vector has a fraction for an integer leaf. Or if successive
                vectors show that a solver is taking finite differences with steps that the
                leaves' precision loses. Given a JAX vector as its start, `minimize` rounds
                those steps away, and passes `size + 1` copies. Other functions that unravel
                as many copies of that start look the same, such as a loss and its
                hand-written derivative in one parameter. Start those from
                `np.asarray(vector, float)`.
        """
        plan, buffer = self._plan, self._plan.buffer
        held: Sequence[Any] = self._held
        # The common case skips the checks, which take as long as cutting a small vector.
        plain = (
            (type(vector) in JAX_TYPES or type(vector) is np.ndarray)
            and vector.shape == (buffer.size,)
            and vector.dtype in _PLAIN_DTYPES
        )
        if not plain and self._is_tree(vector):
            if dtype is None and like is None:
                self._matching(vector)
                return vector
            vector, like = self.ravel(vector), vector if like is None else like
        if like is not None:
            plan, held = self._rebased(like)
        if dtype is not None:
            dtypes = (jax.dtypes.canonicalize_dtype(dtype),) * len(plan.free)
            buffer = dataclasses.replace(buffer, dtypes=dtypes)
        if not plain:
            vector = self._checked_vector(vector, batches=True)
            if dtype is None and vector.dtype.kind == "c" and self.dtype.kind != "c":
                raise TypeError(
                    f"The vector is {describe(vector)}, but the leaves are real. "
                    "Pass its real part, or dtype=complex."
                )
            if vector.ndim > 1:
                held = [_repeated(leaf, vector.shape[:-1]) for leaf in held]
        if plain or (vector.ndim == 1 and vector.dtype in _PLAIN_DTYPES):
            self._plan.watch.see(vector, buffer, plan.name)
        if dtype is None and buffer.integers:
            buffer.refuse_fractions(vector, plan.name)
        leaves = buffer.split(vector, plan.name)
        if plan.layout.charts:
            plan.constrain(leaves, held)
        if plan.layout.shardings:
            plan.place(leaves, vector.ndim - 1)
        return plan.tree(leaves, held)

    @equal_by_owner
    def log_det(self, vector: Any) -> jax.Array:
        """Give the log of the determinant of `unravel`'s Jacobian, one number per vector.

        Add it to the log density of the tree, and you have that of the vector. It is zero
        unless the structure is unconstrained.
        """
        return self._plan.log_det(self._checked_vector(vector, batches=True))

    def _is_tree(self, value: Any) -> bool:
        """Tell a tree from a vector or a batch of them, which may be written as lists."""
        layout, row = self._plan.layout, (self.size,)
        if is_numeric(value):
            # With held entries, a batch of vectors may have the shape of the leaf.
            shape = np.shape(value)[-1:] if layout.masks else np.shape(value)
            return self._is_own_leaf(value) and shape != row
        if type(value) not in (list, tuple):
            is_buffer = isinstance(value, (range, memoryview, array.array))
            return not is_buffer and not hasattr(value, "__array__")
        leaves, form = flatten(value, is_enum)
        if not all(map(is_numeric, leaves)):
            return True
        shapes = list(map(np.shape, leaves))
        own = [getattr(slot, "shape", ()) for slot in layout.slots]
        is_vector = shapes == [()] * self.size and len(value) == self.size
        is_batch = shapes != own and set(shapes) == {row}
        return form == self._plan.form and not is_vector and not is_batch

    def _is_own_leaf(self, leaf: Any) -> bool:
        own = self._plan.layout.slots[0] if self.is_leaf else None
        return type(own) is ArraySlot and np.shape(leaf) == own.shape

    def _checked_vector(self, vector: Any, *, batches: bool) -> Any:
        if not is_jax_array(vector):
            traced = any(map(is_traced, jax.tree.leaves(vector)))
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
        plan, given = self._plan, Flattened.of(tree, doubles=True)
        if given.form != plan.form:
            given = self._filled(tree, given.form, gaps=statics)
        if given.slots == plan.layout.slots and given.statics == plan.statics:
            return given
        for index, ours in enumerate(plan.layout.slots):
            leaf, theirs = given.leaves[index], given.slots[index]
            if type(ours) is ArraySlot:
                fits = self._fits(ours, theirs, leaf)
                expected = describe(ours._replace(dtype=ours.dtype or "an array"))
            elif type(ours) is EnumSlot:
                fits, expected = ours == theirs, f"a {ours.cls.__name__}"
            else:
                entry = plan.statics[index]
                value = thaw(entry)
                same = theirs is None and given.statics[index] in (entry, freeze(value))
                fits = not statics or same or _stands_for(leaf, value)
                expected = "" if fits else brief(value)
            if not fits:
                raise ValueError(
                    f"{path_text(plan.settings[index].path)} was raveled as {expected}, but "
                    f"is {brief(leaf)} here. Call ravel again for a tree of another form."
                )
        return given

    def _filled(self, tree: Any, form: Form, *, gaps: bool) -> Flattened:
        """Refuse a tree of another form, unless it only has `None` outside the vector."""
        blank = np.zeros(())

        def fill(ours: Any, theirs: Any) -> Any:
            return ours if theirs is None and ours is not blank else theirs

        # A static dataclass that both trees share may have been changed in place.
        own = self._plan.tree([blank] * len(self._plan.free), self._held)
        current = flatten(own, is_enum)[1]
        if gaps and form.classes == current.classes:  # JAX may take one class for another.
            with contextlib.suppress(ValueError):
                tree = jax.tree.map(fill, own, tree, is_leaf=is_enum)
        if (given := Flattened.of(tree, doubles=True)).form != current:
            heading = "The tree does not match the one that was raveled (raveled != given):"
            raise ValueError(mismatch(heading, own, tree))
        return given

    def _fits(self, ours: ArraySlot, theirs: Any, leaf: Any) -> bool:
        has_shape = type(theirs) is ArraySlot or hasattr(leaf, "dtype")
        if not has_shape or np.shape(leaf) != ours.shape:
            return False
        if ours.dtype is None or not is_inexact(leaf):
            return True
        kind = jnp.complexfloating if np.iscomplexobj(leaf) else jnp.inexact
        return jnp.issubdtype(self.dtype, kind)

    def _rebased(self, like: Any) -> tuple[Plan, tuple[Any, ...]]:
        """Give the plan and the held leaves, with the left-out and static leaves of `like`."""
        layout, given = self._plan.layout, self._matching(like, statics=False)
        # A leaf that was static may be an array in `like`.
        slots = tuple(a or b for a, b in zip(layout.slots, given.slots, strict=True))
        if slots != layout.slots:
            layout = dataclasses.replace(layout, slots=slots)
        statics = {i: entry for i, entry in given.statics.items() if slots[i] is None}
        held = tuple(given.leaves[index] for index in layout.held)
        return Plan(given.form, statics, layout), held

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure):
            return NotImplemented
        ours, theirs = ([Part(jtu.SequenceKey(0), x._held, True)] for x in (self, other))
        return self._plan == other._plan and equal_parts(ours, theirs, self)

    def __hash__(self) -> int:
        return hash((self._plan.form, self._plan.buffer))

    def __repr__(self) -> str:
        free = len(self._plan.free)
        counts = f"leaves={free}, left_out={self.treedef.num_leaves - free}"
        return f"Structure(size={self.size}, dtype={self.dtype}, {counts})"

    def __getstate__(self) -> dict[str, Any]:
        # Shardings name devices, which another process does not have.
        plan = self._plan
        slots = [slot and slot[:2] for slot in plan.layout.slots]
        charted = {"masks": plan.layout.masks, "unconstrained": plan.layout.unconstrained}
        return dict(plan.stored(slots), free=plan.free, held=self._held, charted=charted)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._plan, self._held = Plan.restored(state), state["held"]

    def __copy__(self) -> "Structure[T]":
        return self


def _stands_for(leaf: Any, number: Any) -> bool:
    """Tell whether `leaf` is what `jit` or `grad` makes of a Python int or bool."""
    if type(number) not in (int, bool) or not is_shaped(leaf) or leaf.shape:
        return False
    return leaf.dtype == jax.dtypes.float0 or is_python_integer(leaf)


def _repeated(held: Any, batch: tuple[int, ...]) -> Any:
    """Give a leaf that is not in the vector once for each row, as `tree.stack` would."""

    def repeat(leaf: Any) -> Any:
        xp = jnp if is_jax_array(leaf) or not is_array(leaf) else np
        return xp.broadcast_to(leaf, batch + np.shape(leaf))

    return jax.tree.map(repeat, held)  # An enum is a tree.


copyreg.pickle(Plan, lambda plan: (unpickle_aux, (Structure(plan, ()),)))
jtu.register_pytree_node(Structure, lambda node: (node._held, node._plan), Structure)
