"""Trace one call of a user's function on the tree, in one precision."""

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import (
    describe,
    is_array,
    is_enum,
    is_inexact,
    is_key,
    is_numeric,
    path_text,
)
from leafwise._core.support import warn
from leafwise._core.traversal import flatten_with_paths
from leafwise._text import brief
from leafwise._vectors import Buffer, concatenate
from leafwise.optimize._coordinates._embedding import Embedding, Template, paired
from leafwise.optimize._modes import unjitted
from leafwise.optimize._tracing._data import (
    as_input,
    check_plain,
    check_rows,
    explained,
    has_tables,
    without_small_integers,
    without_tables,
)
from leafwise.optimize._tracing._derivatives import Pieces, Programs
from leafwise.optimize._tracing._trace import Trace


@dataclasses.dataclass(frozen=True)
class Subject:
    """The tree that a function is called on, and the leaves of it that vary."""

    template: Template
    embedding: Embedding
    tie: Callable[[Any], Any] | None
    widens: bool


class Arguments(NamedTuple):
    """The arguments of `curve_fit`'s residuals. Messages use these names, and `x` is widened."""

    model: Any
    x: Any
    y: Any = None
    sigma: Any = None


def split_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    """Give a function's main result, and its auxiliary one or `None`."""
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError("With has_aux=True, the function must return (value, aux).")
    return (result[0], result[1]) if has_aux else (result, None)


class Call:
    """`function(params, *args)` as a trace, with the arrays that go into it.

    Attributes:
        inputs: The arrays and floats of the call that don't vary.
        places: For each input, its tree (0 for `params`, 1 for the rest) and its position.
        outputs: The path, shape and dtype of each leaf of the function's main result.
    """

    def __init__(
        self, function: Any, subject: Subject, args: Any, *, has_aux: bool, scalar: bool
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"Expected a function first, then the parameters; got {brief(function)}."
            )
        function = unjitted(function)
        self._labels = args._fields if isinstance(args, Arguments) else None
        self.scalar, self.has_aux, self.embedding = scalar, has_aux, subject.embedding
        args = tuple(args) if type(args) is tuple or self._labels else (args,)
        self._with_tables: Template | None = None
        xs = without_small_integers(args[1]) if self._labels else ()
        if self._traces_any(subject, ((function, (args[0], x, *args[2:])) for x in xs)):
            return
        with explained():
            try:
                self._trace(subject, (function, args))
            except Exception:
                if not has_tables(args):
                    raise
                self._with_tables, args = Template((function, args)), without_tables(args)
                self._trace(subject, (function, args))
        if self.trace.survey.may_overflow:
            wider = list(without_small_integers((function, args)))
            if wider and not self._traces_any(subject, wider):
                self._trace(subject, (function, args))

    def _traces_any(self, subject: Subject, calls: Iterable[Any]) -> bool:
        """Trace the first call that works. If integers are no cause, an error comes again."""
        for call in calls:
            with contextlib.suppress(Exception):
                self._trace(subject, call)
                return True
        return False

    def _trace(self, subject: Subject, call: Any) -> None:
        embedding, widens = subject.embedding, subject.widens
        self._subject = subject
        self._templates = templates = subject.template, Template(call)
        self.argument_leaves = len(templates[1].leaves)
        self.places = [
            (which, index)
            for which, template in enumerate(templates)
            for index, leaf in enumerate(template.leaves)
            if (is_array(leaf) or is_inexact(leaf) or is_enum(leaf))
            and (which or index not in embedding.spans)
        ]
        self.inputs = [
            as_input(templates[which].leaves[index], widens, self.namer(n))
            for n, (which, index) in enumerate(self.places)
        ]
        arrays, treedef = jax.tree.flatten(self.inputs)
        starts = [subject.template.leaves[index] for index in embedding.indices]
        dtypes = [_traced_dtype(leaf, widens) for leaf in starts]
        reals = tuple(jnp.finfo(dtype).dtype for dtype in dtypes)
        widest = max(np.dtype(np.float32), *reals, key=lambda dtype: dtype.itemsize)
        self.buffer = Buffer(embedding.real_shapes, reals, widest)

        def flat(*traced: Any) -> list[Any]:
            new: tuple[dict[int, Any], dict[int, Any]] = ({}, {})
            held = jax.tree.unflatten(treedef, traced[: len(arrays)])
            for (which, index), leaf in zip(self.places, held, strict=True):
                new[which][index] = leaf
            new[0].update(zip(embedding.indices, traced[len(arrays) :], strict=True))
            params, (function, args) = (
                each.tree(leaves, leaves.values())
                for each, leaves in zip(templates, new, strict=True)
            )
            return self._flat(
                function(subject.tie(params) if subject.tie else params, *args)
            )

        shapes = list(map(jax.ShapeDtypeStruct, embedding.shapes, dtypes))
        self.trace = Trace.of(flat, [*arrays, *shapes], len(shapes))

    def namer(self, number: int) -> Callable[[], str]:
        """Give a function that spells where an input came from."""
        which, index = self.places[number]
        return functools.partial(self._name, self._templates[which], index)

    def _name(self, template: Template, index: int) -> str:
        if template is self._templates[0]:
            return template.name("params", index)
        path, spell = template.form.paths()[index], jax.tree_util.keystr
        if self._labels:
            return self._labels[path[1].idx] + spell(path[2:])
        return ("args" if path[0].idx else "the function") + spell(path[1:])

    def check_arguments(self) -> None:
        """Warn of a parameter or an argument that means something else as a plain array."""
        # `curve_fit` has checked its own data.
        for template in self._templates[: 1 if self._labels else 2]:
            check_plain(template.leaves, functools.partial(self._name, template))
        if tables := self._with_tables:
            check_rows(tables.leaves, functools.partial(self._name, tables))

    def check_wrapping(self) -> None:
        """Warn if JAX has wrapped 64-bit integers that the function closes over.

        The trace holds only what is left of them, so it is compared with one in x64 mode.
        """
        narrow = {each.tobytes() for each in self.trace.large_integers()}
        if not narrow:
            return
        wide = copy.copy(self)
        with (
            contextlib.suppress(Exception),
            jax.enable_x64(True),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            wide._trace(self._subject, self._templates[1].tree((), ()))
        for each in wide.trace.large_integers():
            wrapped = each.astype(f"{each.dtype.kind}4")
            if np.any(wrapped != each) and wrapped.tobytes() in narrow:
                warn(
                    f"The function reads {describe(each)} with the value "
                    f"{each[wrapped != each][0]}, which JAX wraps around to 32 bits in a fit in "
                    "single precision. Pass x64=True, or subtract an offset in NumPy and "
                    "convert it to floats."
                )
                return

    def original(self, number: int) -> Any:
        """Give an input as the user gave it."""
        which, index = self.places[number]
        return self._templates[which].leaves[index]

    def _flat(self, result: Any) -> list[Any]:
        result, aux = split_aux(result, self.has_aux)
        paths, leaves = ([()], [_loss(result)]) if self.scalar else _residuals(result)
        pairs = zip(paths, leaves, strict=True)
        self.outputs = [(path, leaf.shape, leaf.dtype) for path, leaf in pairs]
        self._aux = Template(aux)
        self._aux_places = [
            n for n, leaf in enumerate(self._aux.leaves) if is_array(leaf) or is_enum(leaf)
        ]
        arrays, self._aux_treedef = jax.tree.flatten(
            [self._aux.leaves[index] for index in self._aux_places]
        )
        for index in self._aux_places:  # No tracer may outlive the trace.
            self._aux.leaves[index] = None
        return [*leaves, *arrays]

    def aux_tree(self, arrays: Sequence[Any]) -> Any:
        """Give the auxiliary result that has these arrays."""
        return self._aux.tree(
            self._aux_places, jax.tree.unflatten(self._aux_treedef, arrays)
        )

    def programs(self, constants: Sequence[Any], inputs: Any) -> Programs:
        """Give the pure function of the vector, for traced `constants` and `inputs`."""
        count = len(self.outputs)

        def run(pieces: Pieces) -> list[jax.Array]:
            pairs = zip(pieces, self.embedding.is_complex, strict=True)
            leaves = [paired(piece) if both else piece for piece, both in pairs]
            return self.trace(constants, [*jax.tree.leaves(inputs), *leaves])

        def function(pieces: Pieces) -> jax.Array:
            parts = [
                jnp.stack([part.real, part.imag], -1) if part.dtype.kind == "c" else part
                for part in map(jnp.asarray, run(pieces)[:count])
            ]
            joined = concatenate(parts, jnp.result_type(0.0, *parts))
            return joined.reshape(()) if self.scalar else joined

        return Programs(function, lambda pieces: run(pieces)[count:], self.buffer)


def _traced_dtype(leaf: Any, widens: bool) -> np.dtype[Any]:
    if widens or not is_array(leaf):
        return jax.dtypes.canonicalize_dtype(complex if np.iscomplexobj(leaf) else float)
    return jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("="))


def _loss(value: Any) -> jax.Array:
    if is_numeric(value) and not is_key(value):
        loss = jnp.asarray(value)
        if loss.size == 1 and loss.dtype.kind != "c":
            return loss
        found, repair = describe(loss), "Sum it, or use least_squares for residuals."
        if loss.size == 1:
            repair = "Take its real part or its magnitude."
    else:
        found, repair = brief(value), "For a result (loss, aux), pass has_aux=True."
    raise TypeError(f"The loss must be a real scalar, but is {found}. {repair}")


def _residuals(tree: Any) -> tuple[list[Any], list[jax.Array]]:
    paths, leaves, _ = flatten_with_paths(tree)
    arrays = []
    for path, leaf in zip(paths, leaves, strict=True):
        if not is_numeric(leaf) or is_key(leaf):
            raise TypeError(
                f"The residual at {path_text(path)} is {brief(leaf)}, not a number. "
                "For a result (residuals, aux), pass has_aux=True."
            )
        arrays.append(jnp.asarray(leaf))
        if arrays[-1].dtype == bool:
            raise TypeError(
                f"The result at {path_text(path)} is a bool, which has no slope. "
                "Write a difference: `2 - x` for `x < 2`, and `x - 2` for `x == 2`."
            )
    if not sum(array.size for array in arrays):
        raise ValueError("The function gives no residuals. Return at least one number.")
    return paths, arrays
