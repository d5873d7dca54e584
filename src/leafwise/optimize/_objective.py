"""A user's function of a tree, as compiled functions of NumPy vectors."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core import (
    Filtered,
    check_narrowing,
    describe,
    flatten,
    flatten_with_paths,
    is_array,
    is_key,
    is_numeric,
    path_text,
)
from leafwise._text import brief
from leafwise._transforms import per_function
from leafwise._vectors import concatenate
from leafwise.optimize._captured import Captured, is_argument
from leafwise.optimize._derivatives import Traced
from leafwise.optimize._space import Coordinates, Space

_HESSIAN_PRODUCTS = ("mixed_hessp", "reverse_hessp", "forward_hessp")


class Objective:
    """Evaluates `function(params, *args)` and its derivatives at vectors of a space."""

    def __init__(
        self, function: Any, space: Space, args: Any, *, has_aux: bool = False, scalar: bool
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"Expected a function first, then the parameters; got {brief(function)}."
            )
        self._function = function  # The compiled code holds it only weakly.
        self.space = space
        self.has_aux = has_aux
        self.watcher: Callable[[np.ndarray], None] | None = None
        plain = type(function) is types.FunctionType
        arguments = args if type(args) is tuple else (args,)
        with space.mode():
            given = None if plain else function, space.held, space.widened(arguments)
            inputs = Filtered.of(*flatten(given), is_argument)
            _check_integers(arguments, "args")
            _check_integers(space.plan.form.unflatten(space.original), "params")
            # Copies, since JAX remembers its conversion of a NumPy array by identity.
            copies = [
                np.array(a) if isinstance(a, np.ndarray) else a for a in inputs.dynamic
            ]
            self._arrays = jax.device_put(copies)
            self._captured = Captured(function, arguments)
        self._key = _Key(
            (space.coordinates, inputs.aux, has_aux, scalar, self._captured.key)
        )
        self._run = per_function(
            function if plain else type(function), "optimize", _compile
        )
        self._kinds: set[tuple[str, ...]] = set()
        self._modes: dict[Any, Any] = {}
        self._last: tuple[np.ndarray, np.ndarray, np.ndarray | None] | None = None
        self.eps = space.eps

    def _call(self, kind: tuple[str, ...], *vectors: Any) -> Any:
        with self.space.mode():
            result = self._run(self._key, kind, vectors, self._arrays)
            if kind not in self._kinds:
                self._kinds.add(kind)
                self._captured.note_own_changes()
        return result

    def _call_any(self, kinds: tuple[tuple[str, ...], ...], *vectors: Any) -> Any:
        """Use the first mode of differentiation that the function supports."""
        if kinds in self._modes:
            return self._call(self._modes[kinds], *vectors)
        failures = []
        for kind in kinds:
            try:
                result = self._call(kind, *vectors)
            except (TypeError, ValueError, NotImplementedError) as error:
                failures.append(error)
            else:
                self._modes[kinds] = kind
                return result
        raise failures[0]

    def _remember(self, x: np.ndarray, value: Any, gradient: Any) -> tuple[np.ndarray, Any]:
        self.eps = max(self.eps, float(jnp.finfo(value.dtype).eps))
        known = np.array(value, float), gradient
        self._last = x, *known
        if self.watcher:
            self.watcher(known[0])
        return known

    def _known(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray | None] | None:
        last = self._last
        return last[1:] if last is not None and np.array_equal(last[0], x) else None

    def value(self, x: Any) -> np.ndarray:
        """Give the loss, or the residuals as one real vector."""
        x = self.space.checked(x)
        known = self._known(x) or self._remember(x, self._call(("value",), x), None)
        return known[0].copy()

    def value_and_grad(self, x: Any) -> tuple[float, np.ndarray]:
        """Give the loss and its gradient."""
        x = self.space.checked(x)
        known = self._known(x)
        if known is None or known[1] is None:
            known = self._remember(
                x, *self._call_any((("reverse_gradient",), ("forward_gradient",)), x)
            )
        return float(known[0]), np.array(known[1], float)

    def gradient(self, x: Any) -> np.ndarray:
        """Give the gradient of the loss."""
        return self.value_and_grad(x)[1]

    def jacobian(self, x: Any, outputs: int) -> np.ndarray:
        """Give the Jacobian of the residuals, by the mode that needs fewer passes."""
        x = self.space.checked(x)
        kinds = ("forward_jacobian",), ("reverse_jacobian",)
        return np.array(
            self._call_any(kinds if x.size <= outputs else kinds[::-1], x), float
        )

    def hessp(self, x: Any, p: Any) -> np.ndarray:
        """Give the product of the loss's Hessian with `p`."""
        kinds = tuple((name,) for name in _HESSIAN_PRODUCTS)
        return np.array(
            self._call_any(kinds, self.space.checked(x), self.space.checked(p)), float
        )

    def hessian(self, x: Any, weights: np.ndarray | None = None) -> np.ndarray:
        """Give the Hessian of the loss, or of the residuals' sum with `weights`."""
        kinds = tuple(("hessian", name) for name in _HESSIAN_PRODUCTS)
        return np.array(self._call_any(kinds, self.space.checked(x), weights), float)

    def outputs(self, x: Any) -> tuple[Any, Any]:
        """Give the function's own result, and its auxiliary one or `None`."""
        return self._call(("outputs",), self.space.checked(x)).tree()

    def check_start(self, value: Any, derivative: np.ndarray | None = None) -> None:
        """Refuse a start at which the function or its derivative is not finite."""
        if not np.isfinite(value).all():
            what = f"The loss is {value}"
            if np.ndim(value):
                paths, leaves, _ = flatten_with_paths(self.outputs(self.space.x0)[0])
                pairs = zip(paths, leaves, strict=True)
                path = next(
                    path for path, leaf in pairs if not np.isfinite(np.asarray(leaf)).all()
                )
                what = f"A residual at {path_text(path)} is not finite"
            raise ValueError(
                f"{what} at the start. Start elsewhere, or look for NaN in the data."
            )
        if derivative is not None and not np.isfinite(derivative).all():
            name = self.space.first_name(
                ~np.isfinite(np.atleast_2d(derivative)).all(axis=0)
            )
            raise ValueError(
                f"The derivative by {name} is not finite at the start, as that of sqrt, "
                "log or a norm is at 0. Start elsewhere."
            )


def _check_integers(tree: Any, name: str) -> None:
    for path, leaf in zip(*flatten_with_paths(tree)[:2], strict=True):
        check_narrowing(leaf, functools.partial(str, name + jax.tree_util.keystr(path)))


class _Key:
    """Hashes once, and lets `jit` recognize it by identity on every later call."""

    def __init__(self, parts: tuple[Any, ...]) -> None:
        self.parts = parts
        self._hash = hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Key) and self.parts == other.parts)


def _compile(plain_function: Any) -> Any:
    def run(key: _Key, kind: tuple[str, ...], vectors: Sequence[Any], arrays: Any) -> Any:
        coordinates: Coordinates
        coordinates, aux, has_aux, scalar, _ = key.parts
        dynamic = arrays
        owner, held, args = Filtered(aux, dynamic).tree()
        buffer = coordinates.buffer

        def outputs(pieces: list[jax.Array]) -> Any:
            params = coordinates.plan.tree(coordinates.leaves(pieces), held)
            result = (plain_function if owner is None else owner)(params, *args)
            if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
                raise TypeError("With has_aux=True, the function must return (value, aux).")
            return result if has_aux else (result, None)

        split = buffer.split
        if kind == ("outputs",):
            return Filtered.of(*flatten(outputs(split(vectors[0]))), is_array)
        reduce = _as_loss if scalar else _as_residuals
        traced = Traced(lambda pieces: reduce(outputs(pieces)[0]), split, buffer.dtype)
        return getattr(traced, kind[0])(*kind[1:], *vectors)

    return jax.jit(run, static_argnums=(0, 1))


def _as_loss(value: Any) -> jax.Array:
    if is_numeric(value) and not is_key(value):
        loss = jnp.asarray(value)
        if loss.size == 1 and loss.dtype.kind != "c":
            return loss.reshape(()) * 1.0
        found, repair = describe(loss), "Sum it, or use least_squares for residuals."
        if loss.size == 1:
            repair = "Take its real part or its magnitude."
    else:
        found, repair = brief(value), "For a result (loss, aux), pass has_aux=True."
    raise TypeError(f"The loss must be a real scalar, but is {found}. {repair}")


def _as_residuals(tree: Any) -> jax.Array:
    parts = []
    for path, leaf in zip(*flatten_with_paths(tree)[:2], strict=True):
        if not is_numeric(leaf) or is_key(leaf):
            raise TypeError(
                f"The residual at {path_text(path)} is {brief(leaf)}, not a number. "
                "For a result (residuals, aux), pass has_aux=True."
            )
        array = jnp.asarray(leaf)
        if array.dtype == bool:
            raise TypeError(
                f"The result at {path_text(path)} is a bool, which has no slope. "
                "Write a difference: `2 - x` for `x < 2`, and `x - 2` for `x == 2`."
            )
        parts.append(
            jnp.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
        )
    if not sum(part.size for part in parts):
        raise ValueError("The function gives no residuals. Return at least one number.")
    return concatenate(parts, jnp.result_type(0.0, *parts))
