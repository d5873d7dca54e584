"""Trees as flat dicts of arrays."""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from leafwise._core.leaves import is_enum, is_jax_array
from leafwise.checkpoint._entries import Source, leaf_entry, stored
from leafwise.checkpoint._matching import Rename
from leafwise.checkpoint._outline import NUMBERS, Outline
from leafwise.checkpoint._restore import Request, restore

T = TypeVar("T")


def to_dict(tree: Any) -> dict[str, Any]:
    """Give the arrays of `tree`, under the names that torch would give them.

    ```python
    import jax.numpy as jnp
    from leafwise import checkpoint

    model = {"layers": [{"weight": jnp.ones(2), "activation": "relu"}]}
    assert list(checkpoint.to_dict(model)) == ["layers.0.weight"]
    ```

    A Python number becomes a NumPy array, and an enum gives its values. Static values are
    left out. Two parts with one name, such as `{"a.b": x, "a": {"b": y}}`, are refused.
    """
    return {name: _array(leaf) for name, leaf in Outline(tree).leaves.items()}


def _array(leaf: Any) -> Any:
    if is_enum(leaf):
        return np.array(leaf.value, np.int32) if type(leaf.value) is int else leaf.value
    return np.array(leaf) if type(leaf) in NUMBERS else leaf


def from_dict(
    like: T, arrays: Mapping[str, Any], *, only: Any = None, rename: Rename = None
) -> T:
    """Give `like` with the values of `arrays`, which may be of JAX, NumPy or torch.

    ```python
    import jax.numpy as jnp
    from leafwise import checkpoint

    like = {"layers": [{"w": jnp.zeros(2)}]}
    arrays = {"net.0.weight": jnp.ones(2)}
    model = checkpoint.from_dict(like, arrays, rename={"net.0.weight": "layers.0.w"})
    assert model["layers"][0]["w"].tolist() == [1, 1]
    ```

    Names, shapes and dtypes are checked, and `only` and `rename` work, as in
    [`load`][leafwise.checkpoint.load]. Static values are those of `like`.
    """
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"Expected a dict of arrays, got a {type(arrays).__name__}. Give the tree first, "
            "and then a dict such as a state_dict()."
        )
    given = {name: _readable(array, name) for name, array in arrays.items()}
    entries = {name: leaf_entry(array, name) for name, array in given.items()}

    def read(names: Mapping[str, Any]) -> dict[str, Any]:
        # JAX may share the memory of a NumPy array, which its owner can still change.
        return {name: stored(given[name], entries[name], name).copy() for name in names}

    source = Source("The dict", entries, read, is_described=False)
    return restore(source, Request(like, only=only, rename=rename))


def _readable(array: Any, name: str) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        # Through bytes, since torch gives no bfloat16 to NumPy.
        flat = array.detach().cpu().resolve_conj().resolve_neg().flatten().contiguous()
        dtype = str(array.dtype).removeprefix("torch.")
        return flat.view(torch.uint8).numpy().view(dtype).reshape(array.shape)
    if is_jax_array(array):
        return array
    if type(array) in (*NUMBERS, np.ndarray, np.memmap) or isinstance(array, np.generic):
        return np.asarray(array)
    raise TypeError(
        f"{name} is a {type(array).__name__}, not a plain array. Give one flat dict of "
        "arrays, such as a state_dict() or the result of to_dict."
    )
