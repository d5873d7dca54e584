"""The data of a fit: copies in its precision, and what to say when they are unfit."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import check_narrowing, is_array, is_enum, is_inexact
from leafwise._core.support import warn
from leafwise.optimize._coordinates._doubles import in_double
from leafwise.optimize._coordinates._embedding import Template
from leafwise.optimize._modes import refuse_tracers, x64_is_on

_MASKED = (
    "Use curve_fit, which leaves masked points out, or select the others yourself, as in "
    "`x[~y.mask], y.compressed()`."
)
_CLOSE = "Data are not traced if the function closes over them, instead of taking them."


def mask_of(leaf: Any) -> Any:
    """Give the mask of an array from NumPy, astropy or elsewhere, or `None`."""
    mask = getattr(leaf, "mask", None) if hasattr(leaf, "__array__") else None
    return None if callable(mask) else mask  # pandas has a method of that name.


def as_input(leaf: Any, widens: bool, name: Callable[[], str]) -> Any:
    """Give an array of the call as the fit's own, so that no later change reaches it."""
    if is_enum(leaf):
        return leaf
    refuse_tracers([leaf])
    if not is_array(leaf):
        return leaf
    if hasattr(leaf, "mask"):
        raise TypeError(f"{name()} is a masked array, and JAX has no masks. {_MASKED}")
    check_narrowing(leaf, name)
    dtype = leaf.dtype
    if widens and is_inexact(leaf):
        leaf = in_double(leaf)
        dtype = np.dtype(complex if dtype.kind == "c" else float)
    if isinstance(leaf, jax.Array):
        return leaf if dtype == leaf.dtype else leaf.astype(dtype)
    return np.array(leaf, jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))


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


def _is_table(leaf: Any) -> bool:
    return hasattr(type(leaf), "to_numpy")


def has_tables(tree: Any) -> bool:
    """Tell whether `tree` holds a Series or a DataFrame."""
    return any(map(_is_table, jax.tree.leaves(tree)))


def without_tables(tree: Any) -> Any:
    """Turn each Series into an array, and each DataFrame into its `Columns`."""

    def converted(leaf: Any) -> Any:
        if hasattr(type(leaf), "columns"):
            return Columns({name: converted(leaf[name]) for name in leaf.columns})
        return leaf.to_numpy()

    template = Template(tree)
    tables = [index for index, leaf in enumerate(template.leaves) if _is_table(leaf)]
    return template.tree(tables, [converted(template.leaves[index]) for index in tables])


def check_plain(leaves: list[Any], name: Callable[[int], str]) -> None:
    """Warn of a leaf that means something else as the plain array that JAX makes of it."""
    for n, leaf in enumerate(leaves):
        cls = type(leaf)
        if cls is np.ndarray:
            continue
        # A mask is honoured or refused elsewhere, and changes no other arithmetic.
        if isinstance(leaf, np.ndarray) and any(
            "__mul__" in vars(base) and base not in (np.ndarray, np.ma.MaskedArray)
            for base in cls.__mro__
        ):
            return warn(
                f"{name(n)} is a {cls.__name__}, but the function gets a plain array, "
                "which has no unit, and multiplies element by element. Convert it yourself, "
                "with np.asarray or .to_value(unit)."
            )
        if hasattr(cls, "has_masked_values") and leaf.has_masked_values:
            return warn(
                f"{name(n)} is a {cls.__name__} with masked cells, and JAX reads the values "
                "under a mask. Drop those rows, or give curve_fit a dict of the columns."
            )
    return None


def check_rows(leaves: list[Any], name: Callable[[int], str]) -> bool:
    """Warn of pandas objects that have the same labels in different orders, and say if so."""
    first: dict[int, int] = {}
    for n, leaf in enumerate(leaves):
        if _is_table(leaf) and hasattr(leaf, "reindex") and hasattr(type(leaf), "index"):
            other = first.setdefault(len(leaf), n)
            labels = leaves[other].index
            if not leaf.index.equals(labels) and set(leaf.index) == set(labels):
                warn(
                    f"{name(other)} and {name(n)} have their rows in different orders. "
                    "pandas would pair the rows by label, but the fit gets arrays, "
                    "which pair by position. Write b.loc[a.index], or call .to_numpy()."
                )
                return True
    return False


def without_small_integers(tree: Any) -> Iterator[Any]:
    """Yield `tree` with its integer arrays as floats, and then as wide integers, if it has any.

    Powers of integers overflow, and unsigned ones wrap around. Indices can't be floats.
    """
    template, exact = Template(tree), 2 ** (53 if x64_is_on() else 24)
    integers = {
        index: np.asarray(leaf)
        for index, leaf in enumerate(template.leaves)
        if is_array(leaf)
        and jnp.issubdtype(leaf.dtype, jnp.integer)
        and not hasattr(leaf, "mask")
    }
    if floats := {
        n: a.astype(float) for n, a in integers.items() if np.all(abs(a * 1.0) <= exact)
    }:
        yield template.tree(floats, floats.values())
    if wide := {n: a.astype(int) for n, a in integers.items() if a.dtype.itemsize < 8}:
        yield template.tree(wide, wide.values())


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Add the cause and the repair to JAX's errors about NumPy, pandas, `if` and masks."""
    try:
        yield
    except jax.errors.TracerArrayConversionError as error:
        error.args = (
            "The function hands a parameter, or an array from `args`, to NumPy, SciPy or "
            "pandas, which JAX can't differentiate. Write jnp.exp for np.exp, with "
            "`import jax.numpy as jnp`, and use jax.scipy for SciPy's functions. If the "
            f"function reads a pandas Series, call .to_numpy() on it. {_CLOSE} The traceback "
            f"shows the line.\n\nJAX said: {error}",
        )
        raise
    except (
        jax.errors.ConcretizationTypeError,
        jax.errors.NonConcreteBooleanIndexError,
    ) as error:
        error.args = (
            "The function needs the value of a parameter, or of a float or an array from "
            "`args`, as `if`, `math`, `float` and a mask do. JAX traces these without values. "
            f"Write jnp.where for `if` and for a mask, and jnp.sqrt for math.sqrt. {_CLOSE} "
            f"The traceback shows the line.\n\nJAX said: {str(error).splitlines()[0]}",
        )
        raise
    except (ValueError, np.ma.MaskError) as error:
        if "masked array" not in str(error) or _MASKED in str(error):
            raise
        message = f"The function reads a masked array, and JAX has no masks. {_MASKED}"
        raise ValueError(message) from None


def check_resolution(array: Any, name: Callable[[], str]) -> bool:
    """Warn if single precision merges values of `array`, which may be rounded already."""
    if not is_array(array) or array.dtype not in (np.float32, float) or array.size < 3:
        return False
    came_rounded = isinstance(array, jax.Array) and array.dtype == np.float32
    if came_rounded and not array.is_fully_addressable:
        return False
    array = np.asarray(array)
    low, high = np.fmin.reduce(array, None), np.fmax.reduce(array, None)
    size = np.float32(max(abs(low), abs(high)))
    # Any long array loses a few values. It matters only if the spread is small.
    if not 1e-13 * size < high - low < 1e5 * np.spacing(size):
        return False
    kept = np.unique(array.astype(np.float32))
    if array.dtype == np.float64:
        had = np.unique(array).size
    else:  # The originals are gone, but neighbours one spacing apart give them away.
        had = array.size if np.median(np.diff(kept)) <= np.spacing(size) else 0
    if kept.size >= 0.99 * had:
        return False
    repair = "Subtract an offset from it in NumPy first, or pass x64=True."
    if came_rounded:
        # A few values in no order are a constant with rounding errors, such as a norm of 1.
        if kept.size <= 16 and np.any(np.diff(array.ravel()) < 0):
            return False
        repair = "JAX rounded it before the fit. Keep it as a NumPy array of doubles."
    warn(
        f"{name()} has values from {low:.10g} to {high:.10g}, and single precision keeps "
        f"only {kept.size} of {had} apart. {repair}"
    )
    return True


def first_not_finite(array: Any) -> str | None:
    """Say what and where the first NaN or infinity of `array` is, if it has one."""
    if not is_inexact(array) or np.isfinite(array := np.asarray(array)).all():
        return None
    bad = np.isnan(array) if np.isnan(array).any() else ~np.isfinite(array)
    at = np.unravel_index(np.argmax(bad), array.shape)
    kind = "NaN" if jnp.isnan(array[at]) else "an infinity"
    return f"{kind} at [{','.join(map(str, at))}]" if at else kind
