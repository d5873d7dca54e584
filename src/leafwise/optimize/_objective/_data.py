"""Data that JAX can't take as they are: tables, masks and units."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from leafwise._core.leaves import is_inexact
from leafwise.optimize._coordinates import Template

_MASKED = (
    "Use curve_fit, which leaves masked points out, or select the others yourself, as in "
    "`x[~y.mask], y.compressed()`."
)
_BY_NUMPY = (
    'To call it with NumPy values, pass jac="2-point" to curve_fit or least_squares, which also '
    'finds roots. For minimize, pass method="Nelder-Mead" and the loss '
    "`lambda p: jax.pure_callback(loss, jax.ShapeDtypeStruct((), float), p)`."
)
_UNTRACED = (
    "The function needs the value of a parameter, or of an array from `args`, which JAX traces. "
    "Write jnp.exp for np.exp or math.exp, jax.scipy for SciPy, jnp.stack to make an array, and "
    "jnp.where for `if` or a mask, and call .to_numpy() on a Series. Data are not traced if the "
    f"function closes over them. {_BY_NUMPY}"
)
_NEEDS_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def mask_of(leaf: Any) -> Any:
    """Give the mask of an array from NumPy, astropy or elsewhere, or `None`."""
    mask = getattr(leaf, "mask", None) if hasattr(leaf, "__array__") else None
    return None if callable(mask) else mask  # pandas has a method of that name.


@jax.tree_util.register_pytree_with_keys_class
class Columns(dict[Any, Any]):
    """The columns of a DataFrame, as arrays that can be read by key or by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The table has no column {name!r}; it has {list(self)}.")
        return self[name]

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        """Give the columns in their order."""
        return [(jax.tree_util.DictKey(k), v) for k, v in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple[Any, ...], columns: Any) -> "Columns":
        """Undo `tree_flatten_with_keys`."""
        return cls(zip(keys, columns, strict=True))


def is_table(leaf: Any) -> bool:
    """Tell whether `leaf` is a Series or a DataFrame."""
    return hasattr(type(leaf), "to_numpy")


def without_tables(tree: Any) -> Any:
    """Turn each Series into an array, and each DataFrame into its `Columns`."""

    def converted(leaf: Any) -> Any:
        if hasattr(type(leaf), "columns"):
            return Columns({name: converted(leaf[name]) for name in leaf.columns})
        return leaf.to_numpy()

    template = Template(tree)
    tables = [index for index, leaf in enumerate(template.leaves) if is_table(leaf)]
    return template.tree(tables, [converted(template.leaves[index]) for index in tables])


def check_plain(leaves: list[Any], name: Callable[[int], str]) -> None:
    """Refuse a leaf that means something else as the plain array that JAX makes of it."""
    for n, leaf in enumerate(leaves):
        cls, is_array = type(leaf), isinstance(leaf, np.ndarray)
        if is_array and hasattr(leaf, "mask"):
            raise TypeError(f"{name(n)} is a masked array, and JAX has no masks. {_MASKED}")
        if hasattr(cls, "has_masked_values") and leaf.has_masked_values:
            raise TypeError(
                f"{name(n)} is a {cls.__name__} with masked cells, and JAX has no masks. Give "
                "curve_fit a dict of the columns, and it leaves those rows out."
            )
        if is_array and cls.__mul__ is not np.ndarray.__mul__:
            raise TypeError(
                f"{name(n)} is a {cls.__name__}, but the function would get a plain array, with "
                "no unit or matrix product. Convert it with np.asarray or .to_value(unit)."
            )


def check_rows(leaves: list[Any], name: Callable[[int], str]) -> None:
    """Refuse pandas objects that have the same labels in different orders."""
    seen: dict[int, Any] = {}
    for n, leaf in enumerate(leaves):
        is_labelled = hasattr(type(leaf), "reindex") and hasattr(type(leaf), "index")
        if is_labelled and not any(map(leaf.index.equals, seen.values())):
            for other, index in seen.items():
                if len(leaf) == len(index) and set(leaf.index) == set(index):
                    raise ValueError(
                        f"{name(other)} and {name(n)} have their rows in different orders, and a "
                        "fit pairs rows by position. Write b.loc[a.index], or call .to_numpy()."
                    )
            seen[n] = leaf.index


def refuse_jac(jac: Any) -> None:
    """Refuse SciPy's `jac` where only JAX's derivatives are used."""
    if jac is not None:
        raise TypeError(f"Leave out jac=: JAX differentiates the function. {_BY_NUMPY}")


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Add the cause and the repair to JAX's errors about NumPy, pandas, `if` and masks."""
    try:
        yield
    except (TypeError, ValueError, IndexError, np.ma.MaskError) as error:
        if "masked array" in str(error) and _MASKED not in str(error):
            message = f"The function reads a masked array, and JAX has no masks. {_MASKED}"
            raise ValueError(message) from None
        # NumPy raises its own error from JAX's when a tracer is stored in an array.
        if any(isinstance(each, _NEEDS_VALUE) for each in (error, error.__cause__)):
            error.args = (f"{_UNTRACED}\n\nThe error was: {error}",)
        raise


def first_not_finite(array: Any) -> str | None:
    """Say what and where the first NaN or infinity of `array` is, if it has one."""
    if not is_inexact(array) or np.isfinite(array := np.asarray(array)).all():
        return None
    kind = "NaN" if np.isnan(array).any() else "an infinity"
    bad = np.isnan(array) if kind == "NaN" else np.isinf(array)
    index = ",".join(map(str, np.argwhere(bad)[0]))
    return f"{kind} at [{index}]" if index else kind
